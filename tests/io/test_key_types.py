"""Long ids, timestamps, period labels and keys whose type differs between rows, files or new data."""

import subprocess
import sys
from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_allclose, assert_same_fit

import betahat as bh

LONG_ID = 89014103211118510720
HOURS = pd.date_range("2020-11-01", periods=6, freq="h", tz="America/New_York")
"""01:00 occurs twice."""


def build_frame(keys, rows_per_key=5):
    rng = np.random.default_rng(0)
    codes = np.arange(len(keys)).repeat(rows_per_key)
    x = rng.normal(size=len(codes)) + codes
    y = x + 3 * codes + rng.normal(size=len(codes))
    return pl.DataFrame({"y": y, "x": x, "key": pl.Series(keys).gather(codes), "code": codes})


def write_files(directory, frames, suffix="csv"):
    for index, frame in enumerate(frames):
        getattr(frame, f"write_{suffix}")(directory / f"{index}.{suffix}")
    return directory


def count_groups(data, **options):
    return bh.ols("y ~ x | key", data, **options).fixed_effects()["key"].height


@pytest.mark.parametrize("storage", ["int128", "decimal", "scaled_decimal", "objects", "text", "csv", "stream"])
def test_conditions_on_long_ids_are_exact(storage, tmp_path):
    frame = build_frame(pl.Series([LONG_ID + index for index in range(6)], dtype=pl.Int128))
    data = {
        "int128": frame,
        "decimal": frame.cast({"key": pl.Decimal(38, 0)}),
        "scaled_decimal": frame.cast({"key": pl.Decimal(38, 2)}),
        "objects": pd.DataFrame(frame.to_dict(as_series=False)),
        "text": frame.cast({"key": pl.String}),
    }.get(storage, write_files(tmp_path, [frame]))
    options = {"stream": True} if storage == "stream" else {}
    assert bh.ols("y ~ x", data, where=f"key == {LONG_ID + 1}", **options).nobs == 5
    assert bh.ols("y ~ x", data, where=f"key in [{LONG_ID}, {LONG_ID + 2}]", **options).nobs == 10
    actual = bh.ols("y ~ x | key", data, where=f"key > {LONG_ID + 1}", **options)
    assert_same_fit(actual, bh.ols("y ~ x | code", frame, where="code > 1"))
    if storage != "text":
        actual = bh.ols("y ~ x | key", data, where="key % 2 == 0", **options)
        assert_same_fit(actual, bh.ols("y ~ x | code", frame, where="code % 2 == 0"))


def test_condition_keeps_leading_zeros_distinct(tmp_path):
    assert count_groups(write_files(tmp_path, [build_frame(["0", "007", "7", "08"])]), where="key > 0") == 3


def test_key_that_is_also_a_value_keeps_its_spellings(tmp_path):
    frame = build_frame(["2.10", "2.1", "3.5", "4.5"])
    expected = bh.ols("y ~ key", frame.cast({"key": pl.Float64}), cluster="code")
    for data in (frame, write_files(tmp_path, [frame])):
        assert count_groups(data, where="abs(key) < 4") == 3
        assert_same_fit(bh.ols("y ~ key", data, cluster="key"), expected)
        assert_same_fit(bh.ols("y ~ key", data).with_vcov(cluster="key"), expected)
        filtered = bh.ols("y ~ x", data, where="key > 0")
        assert_same_fit(filtered.with_vcov(cluster="key"), bh.ols("y ~ x", frame, cluster="code"))
    with pytest.raises(bh.BetahatError, match="several spellings"):
        bh.ols("y ~ key", tmp_path, cluster="key", stream=True)


def test_long_missing_code_matches_one_id():
    frame = build_frame(pl.Series([LONG_ID + index for index in range(4)], dtype=pl.Int128))
    assert count_groups(frame, missing=str(LONG_ID)) == 3


def test_long_integers_beside_floats_stay_distinct(tmp_path):
    frames = [build_frame([2**60, 2**60 + 1]), build_frame([1.0, 2.0])]
    assert count_groups(write_files(tmp_path, frames, "parquet")) == 4
    assert count_groups(tmp_path, stream=True) == 4
    assert count_groups({**build_frame(range(3)).to_dict(), "key": [2**60] * 5 + [2**60 + 1] * 5 + [1.0] * 5}) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("late_key", ["V10", "007"])
def test_late_row_makes_a_key_text(late_key, stream, tmp_path):
    frame = build_frame(["5", "6", "7", late_key], 50_000)
    fit = bh.ols("y ~ x", write_files(tmp_path, [frame]), cluster="key", stream=stream)
    assert_same_fit(fit, bh.ols("y ~ x", frame, cluster="code"))


@pytest.mark.parametrize("row_count", [20_000, 20_001])
def test_long_csv_keeps_dates_and_booleans(row_count, tmp_path):
    indices = np.arange(row_count)
    frame = pl.DataFrame({"day": np.datetime64("2020-01-01") + indices % 40, "is_treated": indices % 3 == 0})
    actual = bh.read(write_files(tmp_path, [frame]))
    assert actual.schema == frame.schema
    assert actual.equals(frame)


def test_read_keeps_spellings_across_files(tmp_path):
    frames = [build_frame(["250.10", "250.20"]), build_frame(["250.10", "V10.1"])]
    assert bh.read(write_files(tmp_path, frames))["key"].equals(pl.concat(frames)["key"])


@pytest.mark.parametrize("stream", [False, True])
def test_one_file_fixes_the_date_order_of_all(stream, tmp_path):
    write_files(tmp_path, [build_frame(["01/02/2020", "02/02/2020"]), build_frame(["13/03/2020"])])
    assert bh.ols("y ~ x", tmp_path, where="month(key) == 2", stream=stream).nobs == 10
    assert bh.ols_by("y ~ x", tmp_path, by="key", stream=stream).coef["key"][0] == date(2020, 2, 1)
    assert bh.read(tmp_path)["key"][0] == date(2020, 2, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_parquet_key_is_text_if_it_is_in_one_file(stream, tmp_path):
    write_files(tmp_path, [build_frame([7, 8]), build_frame([7.0]), build_frame(["7", "a"])], "parquet")
    assert count_groups(tmp_path, stream=stream) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_files_in_different_zones_and_units_share_keys(stream, tmp_path):
    instants = pl.Series([0, 3600 * 10**9, 1]).cast(pl.Datetime("ns", "UTC"))
    frames = [build_frame(instants[:2].cast(pl.Datetime("ms", "America/Lima"))), build_frame(instants)]
    write_files(tmp_path, frames, "parquet")
    assert count_groups(tmp_path, stream=stream) == 3
    assert len(bh.ols("y ~ factor(key)", tmp_path, stream=stream).terms) == 3
    assert bh.ols("y ~ x", tmp_path, where="year(key) == 1969", stream=stream).nobs == 10


@pytest.mark.parametrize("stream", [False, True])
def test_mixed_naive_and_zoned_files_are_refused(stream, tmp_path):
    write_files(tmp_path, [build_frame(HOURS), build_frame(HOURS.tz_localize(None))], "parquet")
    with pytest.raises(bh.BetahatError, match="timestamps with a time zone"):
        count_groups(tmp_path, stream=stream)


@pytest.mark.parametrize("route", ["pandas", "polars", "csv", "read"])
def test_repeated_hour_is_two_periods_on_the_local_clock(route, tmp_path):
    frame = build_frame(pd.date_range("2020-10-31 20:00", periods=12, freq="h", tz=HOURS.tz), 1)
    write_files(tmp_path, [frame])
    data = {"pandas": frame.to_pandas(), "polars": frame, "csv": tmp_path, "read": bh.read(tmp_path)}[route]
    assert_same_fit(bh.ols("y ~ lag(x)", data, time="key", period="observed"), bh.ols("y ~ lag(x)", frame, time="code"))
    assert bh.ols("y ~ x", data, where="month(key) == 10").nobs == 4
    assert bh.ols("y ~ x", data, where='key >= "2020-11-01"').nobs == 8
    windows = bh.rolling("y ~ x", data, 4, time="key", period="observed").coef["key"]
    assert windows.dt.epoch().equals(frame["key"].dt.epoch())
    assert windows.dt.hour().equals(frame["key"].dt.hour())


def test_augment_keeps_zone_and_unit():
    frame = build_frame(HOURS.as_unit("ns"))
    assert bh.ols("y ~ x", frame.to_pandas()).augment().schema["key"] == pl.Datetime("ns", "America/New_York")


def test_level_labels_show_the_offset_only_for_a_repeated_hour():
    assert bh.ols("y ~ factor(key)", build_frame(HOURS[:4])).terms[1:] == [
        "key[2020-11-01T01:00 -04:00]",
        "key[2020-11-01T01:00 -05:00]",
        "key[2020-11-01T02:00]",
    ]


def test_fixed_offsets_keep_the_local_date():
    times = [datetime(2020, month, 1, tzinfo=timezone(timedelta(hours=5, minutes=30))) for month in (1, 2)]
    columns = build_frame(range(2)).to_dict(as_series=False) | {"key": np.repeat(times, 5).tolist()}
    for data in (columns, pd.DataFrame(columns), pa.table(columns), pa.table(columns).to_reader()):
        assert bh.ols("y ~ x", data, where="month(key) == 2").nobs == 5


@pytest.mark.parametrize("formula", ["y ~ x | key", "y ~ x + factor(key)"])
def test_prediction_matches_instants_or_unambiguous_local_times(formula):
    frame = build_frame(HOURS)
    fit = bh.ols(formula, frame)
    assert_allclose(
        fit.predict(frame.with_columns(pl.col("key").dt.convert_time_zone("Asia/Tokyo")))["fitted"], fit.fitted
    )
    naive = frame.with_columns(pl.col("key").dt.replace_time_zone(None))
    assert_allclose(fit.predict(naive[-15:])["fitted"], fit.fitted[-15:])
    with pytest.raises(bh.BetahatError, match="2020-11-01T01"):
        fit.predict(naive)


@pytest.mark.parametrize("formula", ["y ~ x | key", "y ~ x + factor(key)"])
def test_prediction_matches_numbers_to_text_keys(formula, tmp_path):
    frame = build_frame(["250.10", "250.20", "V10.1", "3.5", "3.50"])
    fit = bh.ols(formula, frame)
    assert_allclose(fit.predict(write_files(tmp_path, [frame[:10]]))["fitted"], fit.fitted[:10])
    with pytest.raises(bh.BetahatError, match=r"3\.5"):
        fit.predict({"x": [1.0], "key": [3.5]})


def test_unused_arrow_interval_is_ignored():
    frame = build_frame(range(3))
    table = frame.to_arrow().append_column("unused", pa.array([(0, 1, 0)] * 15, pa.month_day_nano_interval()))
    for data in (table, table.to_reader(max_chunksize=4)):
        fit = bh.ols("y ~ x", data)
        assert_same_fit(fit, bh.ols("y ~ x", frame))
        assert fit.augment().height == 15
    with pytest.raises(bh.BetahatError, match="'unused'"):
        bh.ols("y ~ unused", table)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("março 2019", "2019-03-01"),
        ("dez/19", "2019-12-01"),
        ("1º de maio de 2019", "2019-05-01"),
        ("Enero de 2019", "2019-01-01"),
        ("août 2019", "2019-08-01"),
        ("1er févr. 2019", "2019-02-01"),
        ("juil. 2019", "2019-07-01"),
        ("15. März 2019", "2019-03-15"),
        ("giugno 2019", "2019-06-01"),
        ("2019-Q2", "2019-04-01"),
        ("2019M02", "2019-02-01"),
        ("2019M02D03", "2019-02-03"),
        ("2019-S2", "2019-07-01"),
        ("2019-W02", "2019-01-07"),
        ("3º trimestre 2019", "2019-07-01"),
        ("4. Quartal 2019", "2019-10-01"),
        ("nov-dez-jan 2019", "2019-01-01"),
    ],
)
def test_period_labels_are_dates(label, expected):
    assert bh.ols("y ~ x", build_frame([label, "2000-01-01"]), where=f'key == "{expected}"').nobs == 5


def test_read_keeps_local_midnights_as_dates(tmp_path):
    write_files(tmp_path, [build_frame(["2020-01-02 00:00:00-05:00", "2020-07-02 00:00:00-04:00"], 1)])
    assert bh.read(tmp_path)["key"].to_list() == [date(2020, 1, 2), date(2020, 7, 2)]


def test_read_uses_utc_if_no_zone_has_the_offsets(tmp_path):
    write_files(tmp_path, [build_frame(["2020-01-02 10:00:00-05", "2020-01-02 10:00:00+01"], 1)])
    assert bh.read(tmp_path)["key"].to_list() == [datetime(2020, 1, 2, hour, tzinfo=UTC) for hour in (15, 9)]


FORKED_PREDICTION = """
import multiprocessing
import betahat as bh
import polars as pl

keys = pl.Series([0, 1] * 2).cast(pl.Datetime("ns", "Asia/Tokyo"))
frame = pl.DataFrame({"y": [1.0, 12, 3, 14], "x": [1.0, 2, 3, 4], "key": keys})

def predict_rounded():
    return [round(value) for value in bh.ols("y ~ x | key", frame).predict(frame)["fitted"]]

predict_rounded()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(predict_rounded).get(100) == [1, 12, 3, 14]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_prediction_with_zoned_keys_in_a_forked_worker():
    subprocess.run([sys.executable, "-c", FORKED_PREDICTION], check=True)
