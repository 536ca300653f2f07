"""One table gives the same groups and the same fit from every source, for each kind of key."""

from datetime import date
from decimal import Decimal
from urllib.parse import quote

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh
from betahat.io import file_sets
from betahat.io.formats import base, delimited
from betahat.io.type_inference import rules

GROUP_COUNT = 4
ROW_COUNT = 240
LONG_ID = 89014103211118510720
HOUR = 3600 * 10**9
DST_END = 1_604_203_200 * 10**9
"""Midnight in New York on 1 November 2020, when 01:00 occurred twice."""


def build_timestamps(step, time_zone=None):
    return pl.Series([DST_END + step * index for index in range(GROUP_COUNT)]).cast(pl.Datetime("ns", time_zone))


KEYS = {
    "integers": pl.Series([10, -3, 7, 2**62 + 1]),
    "uint64": pl.Series([1, 2**63, 2**64 - 2, 2**64 - 1], dtype=pl.UInt64),
    "decimal_ids": pl.Series([Decimal(value) for value in (1, 2, LONG_ID, LONG_ID + 1)], dtype=pl.Decimal(38, 0)),
    "long_text_ids": pl.Series([str(LONG_ID + index) for index in range(GROUP_COUNT)]),
    "leading_zeros": pl.Series(["7", "8", "07", "007"]),
    "floats": pl.Series([1.0, 2.0, 0.1, 2.5]),
    "decimal_spellings": pl.Series(["250.10", "250.20", "250.1", "250.2"]),
    "late_text": pl.Series(["250.10", "250.20", "250.30", "V10.1"]),
    "text": pl.Series(["a b", "Köln", "x,y", "d"]),
    "dates": pl.Series([date(2020, month, 1) for month in range(1, GROUP_COUNT + 1)]),
    "nanoseconds": build_timestamps(200),
    "repeated_hour": build_timestamps(HOUR, "America/New_York"),
    "zoned_nanoseconds": build_timestamps(1, "Asia/Kolkata"),
    "booleans": pl.Series([False, True]),
}


def build_table(keys, seed):
    """Return a frame and its group codes, -1 for a missing key. Half of the keys occur only in the second half."""
    rng = np.random.default_rng(seed)
    half = len(keys) // 2
    codes = np.append(rng.integers(0, half, ROW_COUNT // 2), rng.integers(half, len(keys), ROW_COUNT // 2))
    codes[-1] = 0
    x = rng.normal(size=ROW_COUNT) + codes
    y = x + 3 * codes + rng.normal(size=ROW_COUNT)
    missing_rows = rng.choice(ROW_COUNT - 1, 5, replace=False)
    indices = pl.Series(codes).scatter(missing_rows, None)
    return pl.DataFrame({"y": y, "x": x, "key": keys.gather(indices)}), indices.fill_null(-1).to_numpy()


def write_files(frame, directory, suffix):
    directory.mkdir()
    for index, rows in enumerate(frame.iter_slices(ROW_COUNT // 2)):
        getattr(rows, f"write_{suffix}")(directory / f"{index}.{suffix}")
    return directory


def write_hive(frame, directory):
    for (text,), rows in frame.cast({"key": pl.String}).partition_by("key", as_dict=True, include_key=False).items():
        partition = directory / f"key={'__HIVE_DEFAULT_PARTITION__' if text is None else quote(text)}"
        partition.mkdir(parents=True)
        rows.write_parquet(partition / "part.parquet")
    return directory


def convert_to_pandas(frame):
    """Integers with nulls become nullable integers, not floats."""
    return frame.to_pandas(
        types_mapper=lambda dtype: {"int64": pd.Int64Dtype(), "uint64": pd.UInt64Dtype()}.get(str(dtype))
    )


def write_csv(frame, path):
    frame.write_csv(path)
    return path


ROUTES = {
    "polars": lambda frame, _: (frame, {}),
    "pandas": lambda frame, _: (convert_to_pandas(frame), {}),
    "arrow": lambda frame, _: (frame.to_arrow(), {}),
    "short_csv": lambda frame, path: (write_csv(frame, path.with_suffix(".csv")), {}),
    "long_csv": lambda frame, path: (write_csv(frame, path.with_suffix(".csv")), {}),
    "streamed_csv": lambda frame, path: (write_csv(frame, path.with_suffix(".csv")), {"stream": True}),
    "csv_parts": lambda frame, path: (write_files(frame, path, "csv"), {}),
    "streamed_csv_parts": lambda frame, path: (write_files(frame, path, "csv"), {"stream": True}),
    "streamed_parquet": lambda frame, path: (write_files(frame, path, "parquet"), {"stream": True}),
    "hive": lambda frame, path: (write_hive(frame, path), {}),
    "dask": lambda frame, _: (convert_to_dask(frame), {}),
}


def convert_to_dask(frame):

    return dd.from_pandas(convert_to_pandas(frame), npartitions=2)


@pytest.fixture
def small_batches(monkeypatch):
    """Lower the size thresholds, so that ROW_COUNT rows take the routes of a long file."""
    monkeypatch.setattr(rules, "MIN_DEDUPLICATION_ROWS", 50)
    monkeypatch.setattr(base, "HEAD_ROWS", 60)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(delimited, "START_BYTES", 1000)
    monkeypatch.setattr(file_sets, "choose_batch_size", lambda _: 80 * file_sets.TEXT_MEMORY_RATIO)


def compute_expected(frame, codes):
    """Return the within fit's slope and predictions, the slope of each group and the pooled CR1 standard error."""
    is_used = codes >= 0
    x, y = (frame[name].to_numpy()[is_used] for name in "xy")
    dummies = np.eye(codes.max() + 1)[codes[is_used]]
    design = np.column_stack([x, dummies])
    coefficients = np.linalg.lstsq(design, y)[0]
    predictions = np.full(len(codes), np.nan)
    predictions[is_used] = design @ coefficients
    group_slopes = [np.polyfit(x[rows], y[rows], 1)[0] for rows in dummies.T == 1]
    centred = x - x.mean()
    scores = dummies.T @ (centred * (y - np.polyval(np.polyfit(x, y, 1), x)))
    correction = len(scores) / (len(scores) - 1) * (len(x) - 1) / (len(x) - 2)
    return coefficients[0], predictions, group_slopes, np.sqrt(correction * scores @ scores) / (centred @ centred)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KEYS)
def test_groups_and_fit_are_equal_on_every_route(kind, route, tmp_path, request):
    if route in ("long_csv", "streamed_csv"):
        request.getfixturevalue("small_batches")
    frame, codes = build_table(KEYS[kind], seed=list(KEYS).index(kind))
    slope, predictions, group_slopes, std_error = compute_expected(frame, codes)
    data, options = ROUTES[route](frame, tmp_path / "data")

    absorbed = bh.ols("y ~ x | key", data, **options)
    factor = bh.ols("y ~ x + factor(key)", data, **options)
    assert absorbed.fixed_effects()["key"].height == len(group_slopes)
    for index, fit in enumerate((absorbed, factor)):
        assert fit.nobs == np.count_nonzero(codes >= 0)
        assert_allclose(fit.coef["x"], slope)
        fit.save(path := tmp_path / f"{index}.json")
        np.testing.assert_allclose(bh.load(path).predict(frame)["fitted"], predictions, atol=1e-8)
    assert_allclose(bh.ols("y ~ x", data, cluster="key", **options).std_error["x"], std_error)
    assert_allclose(np.sort(bh.ols_by("y ~ x", data, by="key", **options).coef["x"]), np.sort(group_slopes))
