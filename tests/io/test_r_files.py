"""R's files, written by fixtures/r_files.R. Expected coefficients are those of R's lm."""

import gzip
from datetime import UTC, date, datetime
from pathlib import Path

import polars as pl
import pytest
from support import run_cli

import betahat as bh
from betahat.io.files import open_file

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "r_files"
CARS_SLOPE = 3.93240875912409


@pytest.mark.parametrize("name", ["types.rds", "types_version_2.rds"])
def test_r_column_types_are_converted(name):
    frame = bh.read(FIXTURE_DIRECTORY / name)
    assert frame.to_dict(as_series=False) == {
        "double": [1.5, None, None],
        "integer": [2**31 - 1, None, -1],
        "sequence": [1, 2, 3],
        "logical": [True, None, False],
        "character": ["NA", None, "é"],
        "latin1": ["é", "007", ""],
        "deferred_integer": ["100000", None, "3"],
        "deferred_double": ["1e+05", None, "0.3"],
        "factor": ["low", None, "high"],
        "date": [date(1969, 12, 31), None, date(2020, 2, 29)],
        "integer_date": [date(1970, 1, 1), None, date(1970, 1, 2)],
        "instant": [datetime(2020, 7, 1, 16, 0, 0, 250_000, UTC), None, datetime(2020, 1, 1, 5, tzinfo=UTC)],
        "integer64": [2**53 + 1, None, -1],
        "labelled": [1, 2, None],
        "spss": [1, None, None],
        "scaled": [-1, 0, 1],
    }
    assert frame.schema["factor"] == pl.Enum(["low", "medium", "high"])
    assert frame.schema["instant"] == pl.Datetime("us", "America/New_York")
    labels = open_file(str(FIXTURE_DIRECTORY / name), {}).labels
    assert labels == ({"labelled": "Union member"}, {"labelled": {1: "No", 2: "Yes"}}, {})


@pytest.mark.parametrize("name", ["cars_data_table.rds", "cars_ascii.rds", "cars_workspace.RData", "nested.rds"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_single_frame_needs_no_option(name, stream):
    assert bh.ols("dist ~ speed", FIXTURE_DIRECTORY / name, stream=stream).coef["speed"] == pytest.approx(
        CARS_SLOPE, rel=1e-12
    )


@pytest.mark.parametrize("name", ["two_frames.rda", "two_frames.rds"])
def test_several_frames_need_a_choice(name):
    with pytest.raises(bh.BetahatError, match=r"'cars' and 'warpbreaks'.*dataset="):
        bh.read(FIXTURE_DIRECTORY / name)
    with pytest.raises(bh.BetahatError, match="Did you mean 'cars'"):
        bh.read(FIXTURE_DIRECTORY / name, dataset="car")
    fit = bh.ols("breaks ~ tension", FIXTURE_DIRECTORY / name, dataset="warpbreaks")  # the levels are L, M, H
    assert [*fit.coef.values()] == pytest.approx([36.3888888888889, -10, -14.7222222222222], rel=1e-12)
    assert "3.932" in run_cli("fit", "dist ~ speed", FIXTURE_DIRECTORY / name, "--dataset", "cars")


def test_skipped_columns_are_reported():
    with pytest.warns(UserWarning, match="'items' and 'powers'"):
        assert bh.read(FIXTURE_DIRECTORY / "nested.rds").columns == ["speed", "dist"]


def test_other_objects_are_refused():
    with pytest.raises(bh.BetahatError, match="holds no data frame"):
        bh.read(FIXTURE_DIRECTORY / "vector.rds")


def test_a_truncated_file_is_refused(tmp_path):
    content = gzip.decompress((FIXTURE_DIRECTORY / "types.rds").read_bytes())
    for size in range(1, len(content), 37):
        (tmp_path / "a.rds").write_bytes(content[:size])
        with pytest.raises(bh.BetahatError):
            bh.read(tmp_path / "a.rds")
