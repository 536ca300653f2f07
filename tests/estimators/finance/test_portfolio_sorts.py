"""`sort_portfolios` against a direct loop over the formation periods."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from support import assert_allclose

import betahat as bh
from betahat.estimators.finance import sorts

PANEL = {"unit": "permno", "time": "month"}


def make_stocks(seed=0, stock_count=90, month_count=14):
    """An unsorted panel with absent rows, missing returns and tied values."""
    rng = np.random.default_rng(seed)
    stock, month = np.indices((stock_count, month_count)).reshape(2, -1)
    row_count = len(stock)
    frame = pl.DataFrame(
        {
            "permno": stock,
            "month": month,
            "ret": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "size": rng.lognormal(size=row_count),
            "value": rng.normal(size=row_count).round(1),
            "nyse": stock % 3 > 0,
        }
    )
    return frame.filter(rng.random(row_count) > 0.1).sample(fraction=1, shuffle=True, seed=seed)


def compute_expected_returns(stocks, probabilities, lag=1, weighted=False, nyse=False, dependent=False):
    """Return the portfolio returns, as periods × portfolios. `probabilities` maps each characteristic to its own."""
    next_returns = stocks.select("permno", month=pl.col("month") - lag, next_return="ret")
    formation = stocks.join(next_returns, on=["permno", "month"], how="left")
    portfolio_count = np.prod([len(item) + 1 for item in probabilities.values()])
    rows = []
    for month in range(stocks["month"].max() + 1 - lag):
        frame = formation.filter(month=month)
        is_reference = frame["nyse"].to_numpy() | (not nyse)
        cells = np.zeros(frame.height, int)
        for name, item in probabilities.items():
            values = frame[name].to_numpy()
            groups = cells * dependent
            cells = cells * (len(item) + 1)
            for group in np.unique(groups):
                breakpoints = np.quantile(values[is_reference & (groups == group)], item)
                cells += (groups == group) * (values[:, None] > breakpoints + 1e-12).sum(1)
        returns = frame["next_return"].to_numpy()
        weights = (frame["size"].to_numpy() if weighted else 1.0) * np.isfinite(returns)
        with np.errstate(invalid="ignore"):
            totals = np.bincount(cells, weights * np.nan_to_num(returns), portfolio_count)
            rows.append(totals / np.bincount(cells, weights, portfolio_count))
    return np.array(rows)


@pytest.mark.parametrize(("seed", "lag", "chunk_rows"), [(0, 1, 1 << 16), (1, 3, 1 << 16), (2, 1, 100)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("nyse", [False, True])
def test_single_sort_matches_direct_loop(seed, lag, chunk_rows, weighted, nyse, monkeypatch):
    monkeypatch.setattr(sorts, "CHUNK_ROWS", chunk_rows)
    stocks = make_stocks(seed)
    options = {"weights": f"lag(size, {lag})" if weighted else None, "breakpoints": "nyse" if nyse else None}
    result = bh.sort_portfolios(f"ret ~ lag(size, {lag})", stocks, quantiles=10, **options, **PANEL)
    expected = compute_expected_returns(stocks, {"size": np.arange(1, 10) / 10}, lag, weighted, nyse)
    assert_allclose(result.wide_returns[:, 1:-1], expected)
    assert_allclose(result.returns["ret"], expected.ravel())
    assert_allclose(result.coef["high_minus_low"], np.nanmean(expected[:, -1] - expected[:, 0]))


@pytest.mark.parametrize("dependent", [False, True])
def test_double_sort_matches_direct_loop(dependent):
    stocks = make_stocks()
    options = {"quantiles": (2, [0.3, 0.7]), "weights": "lag(size)", "breakpoints": "nyse", "dependent": dependent}
    result = bh.sort_portfolios("ret ~ lag(size) + lag(value)", stocks, **options, **PANEL)
    expected = compute_expected_returns(stocks, {"size": [0.5], "value": [0.3, 0.7]}, 1, True, True, dependent)
    assert_allclose(result.wide_returns[:, 1:7], expected)
    assert_allclose(result.wide_returns["high_minus_low"], expected @ [-0.5, 0, 0.5, -0.5, 0, 0.5])
    assert_allclose(result.wide_returns["high_minus_low_first"], expected @ np.repeat([-1 / 3, 1 / 3], 3))
    assert_allclose(result.wide_returns["p2_high_minus_low"], expected[:, 5] - expected[:, 3])
    assert result.breakpoints.height == 13 * (5 if dependent else 3)
    assert len(result.plot(ax=Figure().subplots()).get_legend().get_texts()) == 2


def test_high_minus_low_has_newey_west_errors():
    result = bh.sort_portfolios("ret ~ lag(size)", make_stocks(), lags=2, **PANEL)
    spread = result.wide_returns["high_minus_low"].to_numpy()
    errors = spread - spread.mean()
    meat = errors @ errors + sum(2 * (1 - lag / 3) * errors[lag:] @ errors[:-lag] for lag in (1, 2))
    assert_allclose(result.std_error["high_minus_low"], np.sqrt(meat / (13 * 12)))
    assert_allclose(result.test("p5 = p1").p_value, result.p_value["high_minus_low"])


@pytest.mark.parametrize("where", [None, "month >= 5 & lag(value, 2) > -1"])
def test_later_data_do_not_change_the_breakpoints(where):
    stocks = make_stocks()
    is_delisted = (pl.col("month") >= 5) & (pl.col("permno") < 40)
    variants = [stocks, stocks.with_columns(ret=pl.when(~is_delisted).then("ret")), stocks.filter(~is_delisted)]
    results = [bh.sort_portfolios("ret ~ lag(size)", frame, where=where, **PANEL) for frame in variants]
    expected, *others = (result.breakpoints.filter(month=5) for result in results)
    assert expected.height == 4
    assert all(other.equals(expected) for other in others)
    assert results[1].assignments.equals(results[0].assignments)


def test_lead_of_the_return_equals_lag_of_the_characteristic_for_dates():
    stocks = make_stocks().with_columns(month=pl.date(2001 + pl.col("month") // 12, pl.col("month") % 12 + 1, 28))
    lagged = bh.sort_portfolios("ret ~ lag(size)", stocks, weights="lag(size)", period="month", **PANEL)
    led = bh.sort_portfolios("lead(ret) ~ size", stocks, weights="size", period="month", **PANEL)
    assert led.returns.drop("ret").equals(lagged.returns.drop("ret"))
    assert_allclose(led.tidy()[:, 1:], lagged.tidy()[:, 1:])


def test_returns_feed_factor_model():
    result = bh.sort_portfolios("ret ~ lag(size)", make_stocks(), quantiles=3, **PANEL)
    factors = pl.DataFrame({"month": range(14), "mkt": np.random.default_rng(0).normal(size=14)})
    long = bh.factor_model("ret ~ mkt", result.returns.join(factors, on="month"), unit="portfolio", time="month")
    wide = bh.factor_model("c(p1, p2, p3) ~ mkt", result.wide_returns.join(factors, on="month"))
    assert_allclose(long.time_series[:, 1:], wide.time_series[:, 1:])


def test_notes_report_ties_and_unlagged_characteristics():
    result = bh.sort_portfolios("ret ~ nyse", make_stocks(), **PANEL)
    assert result.coef["high_minus_low"] is None
    assert any("write lag(nyse)" in note for note in result.notes)
    assert "leave portfolios empty" in str(bh.table(result))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("ret ~ lead(size)", {}, "look ahead"),
        ("ret ~ I(ret + size)", {}, "look ahead"),
        ("ret ~ lag(size)", {"weights": "lag(size, -1)"}, "look ahead"),
        ("ret ~ lag(size)", {"where": "lead(ret) > 0"}, "look ahead"),
        ("ret ~ scale(size)", {}, "look ahead"),
        ("ret ~ lag(size)", {"quantiles": [0.7, 0.3]}, "must increase"),
        ("ret ~ lag(size)", {"quantiles": (2, 3)}, "does not fit 1 characteristic"),
        ("ret ~ lag(size)", {"quantiles": 200}, "min_obs=200"),
        ("ret ~ lag(size)", {"weights": "lag(value)"}, "negative value"),
        ("ret ~ lag(size)", {"cluster": "permno"}, "pass lags="),
    ],
)
def test_invalid_request_raises(formula, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.sort_portfolios(formula, make_stocks(), **options, **PANEL)
