"""Irregular rows beyond the sample used for type inference, read in one call and in batches."""

import gzip

import numpy as np
import polars as pl
import pytest
from support import assert_same_fit

import betahat as bh
from betahat.io.files import open_file
from betahat.io.formats import delimited

ROW_COUNT = 110_000
LATE_ROW = 100_000
RNG = np.random.default_rng(5)
CLEAN = pl.DataFrame(
    {"y": RNG.normal(size=ROW_COUNT).round(4), "x": RNG.integers(0, 99, ROW_COUNT), "g": RNG.integers(1, 9, ROW_COUNT)}
)
LINES = CLEAN.write_csv().splitlines()


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 1 << 18)

    def write_content(row, footer="", encoding="utf-8"):
        path = tmp_path / "long.csv"
        path.write_text("\n".join([*LINES[:LATE_ROW], row, *LINES[LATE_ROW + 1 :], footer]), encoding)
        return path

    return write_content


def build_expected_frame(y, x, g):
    row = pl.DataFrame({"y": [y], "x": [x], "g": [g]})
    return pl.concat([CLEAN[: LATE_ROW - 1], row, CLEAN[LATE_ROW:]], how="vertical_relaxed")


def read_in_batches(path, request):
    file = open_file(str(path), {})
    _, types = file.read_head(request, {})
    batches = list(file.iter_batches(request, types, 20_000))
    assert len(batches) > 3
    return pl.concat(batches, how="vertical_relaxed")


@pytest.mark.parametrize(
    ("row", "footer", "x"),
    [
        ("1,900.5,1", "", 900.5),
        ("1,NA,1", "", None),
        ('1,"1,234",1', "", 1234),
        ("\n,,\n1,5,1", "", 5),
        ("1,5,1,", "\nSource: the office\n", 5),
    ],
)
def test_irregular_late_rows_are_parsed(write_file, row, footer, x):
    path = write_file(row, footer)
    expected = build_expected_frame(1, x, 1)
    assert_same_fit(bh.ols("y ~ x", path), bh.ols("y ~ x", expected))
    assert bh.read(path).equals(expected)
    assert read_in_batches(path, {"y": "value", "x": "value", "g": "key"}).equals(expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,oops,1", r"'x' has 'oops' in row 100000 \(line 100001\)"),
        ("1,1,234,1", "Row 100000 .*4 cells"),
        ('1,5,"1', "quote in row 100000"),
    ],
)
def test_errors_report_the_number_of_a_late_row(write_file, row, message):
    for read in (
        bh.read,
        lambda path: bh.ols("y ~ x + g", path),
        lambda path: bh.ols("y ~ x", path),
        lambda path: read_in_batches(path, {"x": "value"}),
    ):
        with pytest.raises(bh.BetahatError, match=message):
            read(write_file(row))


@pytest.mark.parametrize(("label", "encoding"), [("07", "utf-8"), ("Köln", "cp1252")])
def test_a_late_label_makes_a_key_text(write_file, label, encoding):
    path = write_file(f"1,5,{label}", encoding=encoding)
    assert_same_fit(bh.ols("y ~ x + factor(g)", path), bh.ols("y ~ x + factor(g)", build_expected_frame(1, 5, label)))
    with pytest.raises(bh.BetahatError, match=rf"'{label}' in row 100000.*text=\['g'\]"):
        read_in_batches(path, {"g": "key"})


def test_long_text_columns_follow_the_same_inference_rules(tmp_path):
    columns = {"sector": ["mining", " mining ", "NA", "retail"], "flag": ["true", "False", "", "TRUE"]}
    pl.concat([pl.DataFrame(columns)] * 10_000).write_csv(path := tmp_path / "labels.csv")
    assert bh.read(path).rows() == [("mining", True), ("mining", False), (None, None), ("retail", True)] * 10_000
    path.write_text(path.read_text() + "mining,maybe\nretail,true\n")
    with pytest.raises(bh.BetahatError, match="'maybe' in row 40001"):
        bh.read(path)


def test_batches_end_between_records(tmp_path):
    frame = CLEAN[:30_000].with_columns(note=pl.format('a "b",\nc\n{}', "x"))
    (path := tmp_path / "notes.csv.gz").write_bytes(gzip.compress(frame.write_csv().encode(), 1))
    file = open_file(str(path), {})
    assert pl.concat(file.iter_batches({"note": "key", "y": "value"}, {}, 5000)).equals(frame["note", "y"])


def test_a_file_that_changes_is_refused(write_file):
    fit = bh.ols("y ~ x", write_file("1,5,1"))
    write_file("1,55,1")
    assert len(fit.residuals) == ROW_COUNT
    with pytest.raises(bh.BetahatError, match="has changed"):
        fit.augment()
