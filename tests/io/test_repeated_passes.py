"""Each pass over a stream sees the same rows, and Dask tasks share no Polars frame."""

import gc
import pickle
import tempfile
from datetime import date

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.io.opening import open_source

X = pl.col("x")
QUERIES = {
    "window mean": lambda query: query.with_columns(X - X.mean().over("g")),
    "z-score": lambda query: query.with_columns((X - X.mean()) / X.std()),
    "ordered group_by": lambda query: query.group_by("g", maintain_order=True).mean(),
    "mean imputation": lambda query: query.with_columns(X.fill_null(strategy="mean")),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("parts")
    rng = np.random.default_rng(0)
    for index in range(4):
        y, x = rng.normal(size=(2, 30_000))
        level = pl.Series(rng.choice(["a", "b", "c"], len(x))).cast(pl.Enum(["c", "a", "b"]))
        frame = pl.DataFrame({"y": y + x, "x": x, "g": rng.integers(0, 300, len(x)), "level": level})
        frame.write_parquet(path / f"{index}.parquet", row_group_size=2000)
    return path


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_with_aggregates_streams(name, directory):
    query = QUERIES[name](pl.scan_parquet(directory).drop("level"))
    rows = query.collect()
    fit = bh.ols("y ~ x", query, vcov="HC1", stream=True)
    assert fit.coef["x"] == pytest.approx(np.polyfit(rows["x"], rows["y"], 1)[0], rel=1e-10)


REPEATABLE_QUERIES = {
    "scan": lambda query: query,
    "filter": lambda query: query.filter(X.is_between(-2, 2), ~pl.col("g").is_in([1, 2])).drop_nulls(),
    "projection": lambda query: query.drop("level").rename({"g": "group (id)"}).with_row_index().head(50_000),
    "arithmetic": lambda query: query.with_columns((-(X.abs().log1p() ** 2)).fill_nan(0).fill_null(0).clip(-9, 9)),
    "condition": lambda query: query.with_columns(pl.when(X > 0).then(X.sqrt()).otherwise(X).cast(pl.Float32)),
    "text": lambda query: query.filter(pl.col("level").cast(pl.String).str.contains("a|b")),
    "date": lambda query: query.filter(pl.col("g").cast(pl.Date).dt.month_start() > date(1970, 2, 1)),
    "concatenation": lambda query: pl.concat([query, query.head(9).collect().lazy()]),
}
NONREPEATABLE_QUERIES = QUERIES | {
    "shuffle": lambda query: query.with_columns(X.shuffle()),
    "filter on an aggregate": lambda query: query.filter(X.mean() < X),
    "sort": lambda query: query.sort("g"),
    "unique": lambda query: query.unique("g"),
    "join": lambda query: query.join(pl.LazyFrame({"g": range(300)}), on="g"),
    "frame function": lambda query: query.map_batches(lambda frame: frame),
}


@pytest.mark.parametrize("name", REPEATABLE_QUERIES | NONREPEATABLE_QUERIES)
def test_only_a_nonrepeatable_query_is_copied(name, directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    transform = (REPEATABLE_QUERIES | NONREPEATABLE_QUERIES)[name]
    query = transform(pl.scan_parquet(directory).drop("level") if name in QUERIES else pl.scan_parquet(directory))
    fit = bh.ols("y ~ x", query, vcov="HC1", stream=True)
    assert any(tmp_path.iterdir()) == (name in NONREPEATABLE_QUERIES)
    assert fit.nobs == query.collect().height


def test_a_repeatable_query_evaluates_only_the_model_columns(directory):
    invalid_cast = pl.col("level").cast(pl.String).cast(pl.Int64)
    assert bh.ols("y ~ x", pl.scan_parquet(directory).with_columns(invalid_cast), stream=True).nobs == 120_000


def test_an_elementwise_dask_frame_is_not_persisted_on_a_cluster(directory, client, monkeypatch):
    monkeypatch.setattr(client, "persist", lambda _: pytest.fail("The frame was persisted."))
    frame = dd.read_parquet(directory)
    frame = frame[(frame.x > 0) & frame.g.isin(range(200))].assign(z=lambda rows: rows.x * rows.g).dropna()
    assert bh.ols("y ~ z", frame, vcov="HC1", client=client).nobs == len(frame)


def test_a_query_with_a_python_function_runs_once(directory):
    rng = np.random.default_rng(1)
    noise = X.map_batches(lambda column: column + rng.normal(size=len(column)), pl.Float64, is_elementwise=True)
    fit = bh.ols("y ~ x", pl.scan_parquet(directory).with_columns(noise), vcov="HC1", stream=True)
    assert fit.coef["x"] == pytest.approx(0.5, abs=0.02)


def test_each_dask_task_has_its_own_frames(directory, client):
    frame = pl.DataFrame({"a": [1]})

    def count_previous_uses(_):
        use_count = frame.width - 1
        frame.insert_column(0, pl.Series(f"use {use_count}", [1]))
        return [use_count]

    source = open_source(str(directory), {}, client)
    assert source.map_reduce({"level": "key"}, count_previous_uses, lambda first, second: first + second) == [0] * 4


def test_enum_columns_fit_on_dask(directory, client):
    means = dict(pl.read_parquet(directory).group_by("level").agg(pl.col("y").mean()).iter_rows())
    fit = bh.ols("y ~ level", str(directory), vcov="HC1", client=client)
    expected = [means["c"], means["a"] - means["c"], means["b"] - means["c"]]
    np.testing.assert_allclose(fit.tidy()["estimate"], expected, rtol=1e-9)


def test_a_pickled_query_outlives_its_temporary_file(directory):
    source = open_source(pl.scan_parquet(directory).sort("x"), {"stream": True})
    expected = source.read_frame()
    pickled = pickle.dumps(source)
    del source
    gc.collect()
    assert pickle.loads(pickled).read_frame().equals(expected)


@pytest.mark.parametrize(
    ("transform", "is_persisted"),
    [
        (lambda frame: frame, False),
        (lambda frame: frame[frame.x > frame.y].assign(z=lambda rows: rows.x * rows.y), False),
        (lambda frame: frame.repartition(npartitions=2), False),
        (lambda frame: frame.shuffle("g"), True),
        (lambda frame: frame.shuffle("g").repartition(npartitions=2), True),
        (lambda frame: frame.groupby("g").mean(), True),
    ],
)
@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_a_dask_frame_is_persisted_only_if_it_combines_partitions(
    directory, tmp_path, monkeypatch, file_format, transform, is_persisted
):
    frame = dd.read_parquet(directory, columns=["y", "x", "g"])
    if file_format == "csv":
        frame = dd.read_csv(frame.head(400, compute=False).repartition(npartitions=4).to_csv(tmp_path, index=False))
    persisted_frames = []
    persist = dd.DataFrame.persist
    monkeypatch.setattr(dd.DataFrame, "persist", lambda self: persisted_frames.append(self) or persist(self))
    bh.ols("y ~ x", transform(frame), vcov="HC1")
    assert bool(persisted_frames) == is_persisted
