"""Predictions and residuals are written to a file in batches."""

import json
from functools import partial

import dask.dataframe as dd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from streaming import write_partition_files
from support import assert_allclose, run_cli

import betahat as bh


@pytest.fixture(params=["memory", "stream", "dask"])
def fit(request, trades, tmp_path):
    stream_options = {"client": request.getfixturevalue("client")} if request.param == "dask" else {"stream": True}
    data = trades if request.param == "memory" else write_partition_files(trades, tmp_path)
    return bh.ols("y ~ x + venue", data, where="year > 2000", cluster="firm", **stream_options)


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_in_sample_predictions_include_residuals(fit, trades, tmp_path, name):
    reference_fit = bh.ols("y ~ x + venue", trades, where="year > 2000", cluster="firm")
    fit.write_predictions(tmp_path / name, interval="prediction", keep=["ticker", "year"])
    expected = trades["ticker", "year"].hstack(reference_fit.predict(interval="prediction"))
    expected = expected.with_columns(residual=reference_fit.residuals)
    assert_frame_equal(bh.read(tmp_path / name), expected, check_dtypes=False)


@pytest.mark.parametrize("formula", ["y ~ poly(x, 2) + venue", "y ~ 1"])
@pytest.mark.parametrize("stream", [True, False])
def test_new_rows_need_no_outcome(trades, tmp_path, formula, stream):
    fit = bh.ols(formula, trades)
    glob = write_partition_files(trades.drop("y"), tmp_path)
    fit.write_predictions(tmp_path / "out.parquet", glob, stream=stream)
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), fit.predict(trades))
    assert_frame_equal(fit.predict(glob, stream=stream), fit.predict(trades))


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_an_error_in_a_late_batch_leaves_the_old_file(trades, tmp_path, name):
    fit = bh.ols("y ~ venue", trades[:500])
    (tmp_path / name).write_text("old")
    with pytest.raises(bh.BetahatError, match="'dark'"):
        fit.write_predictions(tmp_path / name, write_partition_files(trades, tmp_path), stream=True)
    assert (tmp_path / name).read_text() == "old"
    assert not list(tmp_path.glob(".*"))


def test_a_prediction_error_reports_the_global_row_number(trades, tmp_path):
    rows = trades.with_columns(twice=(2 * trades["z"]).scatter(500, 9.0))
    fit = bh.ols("y ~ z + twice", rows[:100])
    glob = write_partition_files(rows, tmp_path)
    for predict in (fit.predict, partial(fit.write_predictions, tmp_path / "out.csv")):
        with pytest.raises(bh.BetahatError, match="Row 501 of the data cannot"):
            predict(glob, stream=True)


def test_no_input_is_overwritten(trades, tmp_path):
    glob = write_partition_files(trades, tmp_path, cuts=(0.5, 0.5))
    input_path = tmp_path / "part-002.parquet"
    for data in (glob, tmp_path, pl.scan_parquet(input_path), pl.scan_parquet(glob), dd.read_parquet(glob)):
        for stream in (True, False):
            with pytest.raises(bh.BetahatError, match="is the input"):
                bh.ols("y ~ x", data, stream=stream).write_predictions(input_path)
            with pytest.raises(bh.BetahatError, match="is the input"):
                bh.ols("y ~ x", trades).write_predictions(input_path, data, stream=stream)


def test_csv_output_escapes_spreadsheet_formulas(trades, tmp_path):
    bh.ols("y ~ z", trades).write_predictions(tmp_path / "out.csv", {"z": [-1.0], "name": ["=1+1"]}, keep="name")
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("'=1+1,")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.xlsx", {}, r"\.parquet or \.csv"),
        ("out.csv", {"keep": "tickr"}, "Did you mean 'ticker'"),
        ("out.csv", {"keep": "fitted"}, "cannot be kept"),
        ("out.csv", {"interval": "wide"}, "interval cannot be"),
    ],
)
def test_invalid_options_are_refused(trades, tmp_path, name, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ z", trades.with_columns(fitted=1)).write_predictions(tmp_path / name, **options)


def test_streamed_prediction_with_lags_is_refused(trades, tmp_path):
    rows = trades.with_row_index("t")
    with pytest.raises(bh.BetahatError, match="cannot stream"):
        bh.ols("y ~ lag(z)", rows, time="t").write_predictions(tmp_path / "out.csv", rows.lazy(), stream=True)


def test_the_command_line_saves_and_predicts(trades, tmp_path):
    glob = write_partition_files(trades, tmp_path, suffix="csv")
    model = tmp_path / "model.json"
    expected = bh.ols("y ~ x + venue", trades).predict(trades, "confidence", 0.9)
    assert run_cli("fit", "y ~ x + venue", glob, "--save", model)
    options = "predict", model, glob, "--interval", "confidence", "--level", 0.9, "--keep", "ticker"
    actual = pl.read_csv(run_cli(*options, "--format", "csv", "--stream").encode())
    assert_frame_equal(actual, trades.select("ticker").hstack(expected))
    assert_allclose(
        [row["conf_low"] for row in json.loads(run_cli(*options, "--format", "json"))], expected["conf_low"]
    )
    assert f"{expected['fitted'][0]:.3f}"[:-1] in run_cli(*options)
    assert run_cli(*options, "-o", tmp_path / "out.parquet") == ""
    assert_frame_equal(pl.read_parquet(tmp_path / "out.parquet"), actual)
