"""`estimate_abnormal_returns` against a regression for each event."""

from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import assert_allclose

import betahat as bh
from betahat.estimators.finance import events as event_estimator

DAYS = np.busday_offset("2020-01-01", np.arange(160))
OPTIONS = {"unit": "ticker", "time": "date", "window": (-1, 2), "estimation_window": (-60, -6)}


def make_returns(seed=0):
    """Daily returns in random order, of which 3% have no row, and an event for each stock on any weekday."""
    rng = np.random.default_rng(seed)
    stock, day = np.indices((25, len(DAYS))).reshape(2, -1)
    market, size = rng.normal(size=(2, len(DAYS)))
    tickers = np.array([f"T{index}" for index in range(25)])
    returns = market[day] + rng.normal(size=len(day)) * (1 + stock / 10)
    stocks = pl.DataFrame(
        {"ticker": tickers[stock], "date": DAYS[day], "ret": returns, "mkt": market[day], "smb": size[day]}
    )
    events = pl.DataFrame({"ticker": tickers, "date": DAYS[70] + rng.integers(0, 100, 25), "group": np.arange(25) % 6})
    return stocks.filter(rng.random(len(day)) > 0.03).sample(fraction=1, shuffle=True, seed=seed), events


def compute_expected_events(stocks, events, factors):
    """Return the abnormal returns, the CAR's standard deviation and the residual df of each complete event."""
    results = []
    for ticker, event_date, _ in events.iter_rows():
        frame = stocks.filter(ticker=ticker).sort("date")
        offsets = DAYS.searchsorted(frame["date"].to_numpy()) - DAYS.searchsorted(np.datetime64(event_date))
        design = np.column_stack([np.ones(frame.height), *(frame[name] for name in factors)])
        returns = frame["ret"].to_numpy()
        before = (offsets >= -60) & (offsets <= -6)
        during = (offsets >= -1) & (offsets <= 2)
        if during.sum() == 4:
            coefficients, (ss_residual,), rank, _ = np.linalg.lstsq(design[before], returns[before])
            df = before.sum() - rank
            covariance = (
                np.eye(4) + design[during] @ np.linalg.inv(design[before].T @ design[before]) @ design[during].T
            )
            std_error = np.sqrt(ss_residual / df * covariance.sum())
            results.append((returns[during] - design[during] @ coefficients, std_error, df))
    return map(np.array, zip(*results, strict=True))


@pytest.mark.parametrize(("seed", "factors"), [(0, ["mkt"]), (1, ["mkt", "smb"]), (2, [])])
@pytest.mark.parametrize("chunk_elements", [1 << 17, 300])
def test_matches_direct_formulas(seed, factors, chunk_elements, monkeypatch):
    monkeypatch.setattr(event_estimator, "CHUNK_ELEMENTS", chunk_elements)
    stocks, events = make_returns(seed)
    study = bh.estimate_abnormal_returns(f"ret ~ {' + '.join(factors) or 1}", stocks, events, **OPTIONS)
    abnormal_returns, std_errors, df = compute_expected_events(stocks, events, factors)
    cars = abnormal_returns.sum(1)
    assert_allclose(study.abnormal_returns["abnormal_return"], abnormal_returns.ravel())
    assert_allclose(study.events["car_std_error"].drop_nulls(), std_errors)
    assert_allclose([*study.coef.values()], [cars.mean(), *abnormal_returns.mean(0)])
    assert_allclose(study.cumulative["std_error"], stats.sem(abnormal_returns.cumsum(1)))
    patell = (cars / std_errors).sum() / np.sqrt((df / (df - 2)).sum())
    expected = [stats.ttest_1samp(cars, 0), (patell, 2 * stats.norm.sf(abs(patell)))]
    expected.append(stats.ttest_1samp(cars / std_errors, 0))
    assert_allclose(study.tests["statistic", "p_value"], [tuple(test) for test in expected])
    assert_allclose(study.p_value["CAR"], study.glance()["cross_sectional_p_value"].item())


def test_clustered_errors_match_ols():
    study = bh.estimate_abnormal_returns("ret ~ mkt", *make_returns(), cluster="group", **OPTIONS)
    assert_allclose(study.tidy()[0, 1:], bh.ols("car ~ 1", study.events, cluster="group").tidy()[:, 1:])
    expected = bh.ols("standardized_car ~ 1", study.events, cluster="group")
    assert_allclose(study.glance()["bmp_p_value"].item(), expected.p_value["(Intercept)"])


def test_each_event_is_used_or_has_a_note():
    stocks, _ = make_returns()
    saturday = datetime(2020, 5, 2)
    monday_afternoon = datetime(2020, 5, 4, 15)
    rows = [
        ("T1", saturday, None),
        ("T2", monday_afternoon, None),
        ("T1", monday_afternoon, "same unit and period"),
        ("X", saturday, "unit is not in the data"),
        ("T3", None, "time is missing"),
        ("T3", datetime(2019, 5, 2), "outside the data"),
        ("T3", datetime(2021, 5, 2), "outside the data"),
        ("T3", datetime(2020, 1, 20), "fewer than min_obs=30"),
        ("T3", datetime(2020, 8, 11), "missing in the event window"),
    ]
    events = pl.DataFrame(rows, ["ticker", "announced", "expected"], orient="row")
    study = bh.estimate_abnormal_returns("ret ~ mkt", stocks, events, event_time="announced", **OPTIONS)
    assert study.events["event_period"].head(2).to_list() == [date(2020, 5, 4)] * 2
    for note, expected, car in study.events["note", "expected", "car"].iter_rows():
        assert (note is None and car is not None) if expected is None else (expected in note and car is None)
    assert "Left out 7 of 9 events" in str(study)
    assert any("Moved 1 event" in note for note in study.notes)


def test_result_does_not_depend_on_the_type_of_ids_and_dates():
    stocks, events = make_returns()
    expected = bh.estimate_abnormal_returns("ret ~ mkt", stocks, events, **OPTIONS)
    columns = [pl.col("ticker").str.slice(1).cast(int), pl.col("date").dt.strftime("%Y%m%d").cast(int)]
    coded_events = events.with_columns(columns).cast({"ticker": float})
    for frames in [(stocks.with_columns(columns), coded_events), (stocks.to_pandas(), events)]:
        assert_allclose(bh.estimate_abnormal_returns("ret ~ mkt", *frames, **OPTIONS).glance(), expected.glance())
    with pytest.raises(bh.BetahatError, match="Convert them to one type"):
        bh.estimate_abnormal_returns("ret ~ mkt", stocks, events.with_columns(columns[1]), **OPTIONS)


def test_plot_shows_the_cumulative_returns():
    study = bh.estimate_abnormal_returns("ret ~ mkt", *make_returns(), **OPTIONS)
    line = study.plot(ax=Figure().subplots()).lines[0]
    assert_allclose(line.get_xydata(), study.cumulative["relative_period", "estimate"])
    assert "BMP p-value" in str(bh.table(study))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimation_window": (-60, -1)}, "overlaps"),
        ({"window": (2, -2)}, "first and the last period"),
        ({"estimation_window": (-900, -800)}, "No event has abnormal returns"),
        ({"event_time": "day"}, "events have no column 'day'"),
        ({"vcov": "HC1"}, "pass cluster="),
    ],
)
def test_invalid_request_raises(options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.estimate_abnormal_returns("ret ~ mkt", *make_returns(), **OPTIONS | options)
