"""The asset-pricing commands match the Python functions."""

import json

import numpy as np
import polars as pl
import pytest
from support import run_cli

import betahat as bh

PANEL = {"unit": "permno", "time": "month"}
PANEL_ARGUMENTS = ["--unit", "permno", "--time", "month"]


@pytest.fixture
def stocks_path(tmp_path):
    rng = np.random.default_rng(0)
    stock, month = np.indices((30, 50)).reshape(2, -1)
    columns = dict(zip(["ret", "size", "value"], rng.normal(size=(3, len(stock))), strict=True))
    path = tmp_path / "stocks.parquet"
    pl.DataFrame({"permno": stock, "month": month, "mkt": rng.normal(size=50)[month], **columns}).write_parquet(path)
    return path


def test_factor_model_command(stocks_path, tmp_path):
    model = bh.factor_model("ret ~ mkt", stocks_path, risk_free=0.01, constant=True, lags=2, **PANEL)
    arguments = ["factor-model", "ret ~ mkt", stocks_path, *PANEL_ARGUMENTS, "--risk-free", "0.01", "--constant"]
    arguments += ["--lags", "2"]
    assert run_cli(*arguments) == f"{model}\n"
    assert json.loads(run_cli(*arguments, "--format", "json"))["glance"] == model.glance().row(0, named=True)
    run_cli(*arguments, "--show", "time_series", "-o", tmp_path / "betas.parquet")
    assert pl.read_parquet(tmp_path / "betas.parquet").equals(model.time_series)


def test_sort_portfolios_command(stocks_path, tmp_path):
    formula = "ret ~ lag(size) + lag(value)"
    result = bh.sort_portfolios(formula, stocks_path, quantiles=(2, [0.3, 0.7]), dependent=True, **PANEL)
    arguments = ["sort-portfolios", formula, stocks_path, *PANEL_ARGUMENTS, "--dependent"]
    arguments += ["--quantiles", "2", "--quantiles", "0.3,0.7"]
    assert json.loads(run_cli(*arguments, "--show", "returns", "--format", "json")) == result.returns.to_dicts()
    run_cli(*arguments, "-o", tmp_path / "means.md")
    assert (tmp_path / "means.md").read_text().strip() == bh.table(result).to_markdown().strip()


def test_abnormal_returns_command(stocks_path, tmp_path):
    events_path = tmp_path / "events.csv"
    pl.DataFrame({"permno": range(10), "month": range(35, 45)}).write_csv(events_path)
    windows = {"window": (-2, 2), "estimation_window": (-34, -4)}
    study = bh.estimate_abnormal_returns("ret ~ mkt", stocks_path, events_path, **windows, **PANEL)
    arguments = ["abnormal-returns", "ret ~ mkt", stocks_path, events_path, *PANEL_ARGUMENTS]
    arguments += ["--window", "-2,2", "--estimation-window", "-34,-4"]
    assert run_cli(*arguments, "--plot", tmp_path / "car.svg") == f"{study}\n"
    assert "Cumulative abnormal return" in (tmp_path / "car.svg").read_text()
    with pytest.raises(bh.BetahatError, match="input"):
        run_cli(*arguments, "--show", "events", "-o", events_path)
