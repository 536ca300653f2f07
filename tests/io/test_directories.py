"""Directories and globs: which files are read, and which columns their directory names add."""

import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import betahat as bh

FRAME = pl.DataFrame({"x": [0.0, 1.0, 2.0, 4.0], "y": [1.0, 3.0, 4.0, 9.5]})


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(*paths, frame=FRAME):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        {".csv": frame.write_csv, ".arrow": frame.write_ipc}.get(path.suffix, frame.write_parquet)(path)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "arrow"])
@pytest.mark.parametrize("path", ["data", "data/", "data/*/*", "data/id=*/part.*", "data/**"])
@pytest.mark.parametrize("options", [{}, {"text": "id"}, {"stream": True}])
def test_partition_ids_stay_distinct(suffix, path, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 20)) + np.arange(3)[:, None]
    y = x + rng.normal(size=(3, 20)) + 5 * np.arange(3)[:, None]
    for index, key in enumerate(["007", "7", "8"]):
        write_files(f"data/id={key}/part.{suffix}", frame=pl.DataFrame({"x": x[index], "y": y[index]}))
    within = x - x.mean(axis=1, keepdims=True)
    expected = (within * y).sum() / (within**2).sum()
    assert bh.ols("y ~ x | id", path, **options).coef["x"] == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "2", "__HIVE_DEFAULT_PARTITION__"], [1, 2, None]),
        (["1", "2.5"], [1.0, 2.5]),
        (["1.0", "1"], ["1.0", "1"]),
        (["1", "b"], ["1", "b"]),
        (["NA", "Zambia"], ["NA", "Zambia"]),
        (["a%20", "a%2Fb%3D%C3%A9", "a+b", "a"], ["a ", "a/b=é", "a+b", "a"]),
        (["false", "true"], [False, True]),
        (["2020-01-31", "2020-02-01"], [datetime.date(2020, 1, 31), datetime.date(2020, 2, 1)]),
        (["2020-01-31%2009%3A30%3A00"], [datetime.datetime(2020, 1, 31, 9, 30)]),
        (["9007199254740992", "9007199254740993"], [2**53, 2**53 + 1]),
        (["__HIVE_DEFAULT_PARTITION__"], [None]),
    ],
)
def test_partition_values_are_typed_once(texts, expected):
    write_files(*(f"data/key={text}/part.parquet" for text in texts), frame=FRAME.head(1))
    assert [*map(repr, bh.read("data")["key"])] == [*map(repr, expected)]


def test_text_and_missing_apply_to_partition_columns():
    write_files("data/year=-99/a.csv", "data/year=2020/a.csv", frame=FRAME.head(1))
    assert bh.read("data", text="year")["year"].to_list() == ["-99", "2020"]
    assert bh.read("data", missing=-99)["year"].to_list() == [None, 2020]


@pytest.mark.parametrize("stream", [False, True])
def test_partition_columns_serve_as_the_only_variables(stream):
    write_files("data/a=1/_b=3/p.csv", "data/a=2/_b=5/p.csv", "data/a=4/_b=9/p.csv")
    fit = bh.ols("`_b` ~ a", "data", stream=stream)
    assert (fit.nobs, fit.coef["a"]) == (12, pytest.approx(2))


@pytest.mark.parametrize("path", ["run=1/year=2024/data", "run=1/year=2024", "run=1/year=2024/*/*.parquet"])
def test_directories_at_or_above_the_root_add_no_columns(path):
    write_files("run=1/year=2024/data/part.parquet")
    assert bh.read(path).equals(FRAME)


def test_a_stored_column_takes_precedence():
    write_files("data/x=7/part.parquet")
    assert bh.read("data").equals(FRAME)


def test_conflicting_and_absent_keys_are_refused():
    write_files("twice/a=1/a=2/part.parquet", "absent/a=1/part.parquet", "absent/part.parquet")
    with pytest.raises(bh.BetahatError, match="two values for the partition key 'a'"):
        bh.read("twice")
    with pytest.raises(bh.BetahatError, match="has no column 'a'"):
        bh.ols("y ~ x | a", "absent")


def test_every_parquet_file_is_read():
    write_files("data/a.parquet", "data/b.PARQUET", "data/c.pq", "data/000000_0", "volume/d.parquet")
    Path("data/linked").symlink_to("../volume")
    Path("data/cycle").symlink_to(".")
    Path("data/parent").symlink_to("..")
    Path("volume/back").symlink_to("../data")
    Path("data/_SUCCESS").touch()
    Path("data/.a.parquet.crc").touch()
    fit = bh.ols("y ~ x", "data")
    assert fit.nobs == 20
    assert not any("Skipped" in note for note in fit.notes)


@pytest.mark.parametrize("path", ["data", "data/*/*.parquet"])
def test_a_linked_file_is_read_once(path):
    write_files("data/year=2020/a.parquet", "data/year=2021/a.parquet")
    Path("data/latest").symlink_to("year=2021")
    fit = bh.ols("y ~ x + year", path)
    assert fit.nobs == 8
    assert "latest" in fit.notes[0]


@pytest.mark.parametrize("path", ["data", "data/*.parquet"])
def test_a_broken_link_is_refused(path):
    write_files("data/a.parquet")
    Path("data/b.parquet").symlink_to("unmounted")
    with pytest.raises(bh.BetahatError, match=r"b\.parquet"):
        bh.read(path)


@pytest.mark.parametrize("other", ["b.csv", "b.arrow"])
def test_mixed_formats_are_refused_with_a_working_remedy(other):
    write_files("data/a.parquet", f"data/{other}")
    with pytest.raises(bh.BetahatError, match=r"mixed formats.*'data/\*\*'"):
        bh.read("data")
    assert bh.read("data/**").height == 8


def test_skipped_files_are_listed_in_the_notes():
    write_files("data/a.parquet", "data/_temporary/b.parquet")
    Path("data/README.md").write_text("# Trades\n")
    fit = bh.ols("y ~ x", "data")
    assert fit.nobs == 4
    assert all(text in fit.notes[0] for text in ("Skipped 2 files", "README.md", "b.parquet"))


@pytest.mark.parametrize(
    ("table_format", "marker"),
    [("Delta", "_delta_log/0.json"), ("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
@pytest.mark.parametrize("path", ["lake", "lake/table", "lake/table/data", "lake/**/*.parquet", "link"])
def test_tables_with_a_log_are_refused(table_format, marker, path):
    write_files("lake/table/data/a.parquet", f"lake/table/{marker}")
    Path("link").symlink_to("lake/table/data")
    with pytest.raises(bh.BetahatError, match=table_format):
        bh.ols("y ~ x", path)
    assert bh.read("lake/table/data/a.parquet").equals(FRAME)
