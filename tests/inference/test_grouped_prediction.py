"""Predictions of grouped fits match those of separate fits."""

import numpy as np
import polars as pl
import pytest
from support import assert_allclose

import betahat as bh


def make_panel(seed, level_count=3):
    rng = np.random.default_rng(seed)
    firm, month = np.indices((12, 30)).reshape(2, -1)
    x, z, y = rng.normal(size=(3, len(firm)))
    level = (month % 3 + 3 * firm) % level_count
    columns = {"firm": [f"F{code}" for code in firm], "month": month, "x": x, "z": z, "y": y + x, "level": level}
    return pl.DataFrame(columns).with_columns(stamp=1e9 + pl.col("z")).sample(fraction=1, shuffle=True, seed=seed)


@pytest.mark.parametrize("level_count", [3, 36])
@pytest.mark.parametrize("right_side", ["x + stamp", "0 + x + x^2", "scale(x) + poly(z, 2)", "x * factor(level)"])
def test_predictions_match_separate_fits(right_side, level_count):
    data = make_panel(0, level_count)
    new = make_panel(1, level_count).drop("y").filter(pl.col("firm") != "F0")
    predictions = new.hstack(bh.ols_by(f"y ~ {right_side}", data, "firm").predict(new))
    for firm in ("F1", "F7"):
        rows = predictions.filter(firm=firm)
        expected = bh.ols(f"y ~ {right_side}", data.filter(firm=firm)).predict(rows)
        assert_allclose(rows["fitted"], expected["fitted"], 1e-8)


@pytest.mark.parametrize("level_count", [6, 36])
def test_unidentified_predictions_are_null(level_count, tmp_path):
    data = make_panel(0, level_count).with_columns(x=pl.when(firm="F1").then(5.0).otherwise("x"))
    fits = bh.ols_by("y ~ x + factor(level)", data, "firm")
    data.write_csv(tmp_path / "data.csv")
    assert_allclose(fits.predict(tmp_path / "data.csv"), fits.predict())
    rows = [("F1", 5.0, 3), ("F1", 6.0, 3), ("F1", 5.0, 0), ("F0", 1.0, 3), ("F0", None, 0), ("new", 1.0, 0)]
    new = pl.DataFrame(rows, ["firm", "x", "level"], orient="row")
    assert fits.predict(new)["fitted"].is_null().to_list() == [False] + [True] * 5
    assert fits.predict(new.head(0)).is_empty()


@pytest.mark.parametrize("by", ["firm", None])
def test_rolling_prediction_uses_the_latest_eligible_window(by):
    data = make_panel(0) if by else make_panel(0).filter(firm="F2")
    fits = bh.rolling("y ~ x", data, window=10, time="month", by=by)
    assert_allclose(fits.predict(data)["fitted"], fits.fitted)
    forecasts = data.hstack(fits.predict(horizon=1)).filter(firm="F2")
    assert forecasts.filter(pl.col("month") < 10)["fitted"].is_null().all()
    row = forecasts.filter(month=20)
    expected = bh.ols("y ~ x", forecasts, where="10 <= month <= 19").predict(row)
    assert_allclose(row["fitted"], expected["fitted"])
    expected = bh.ols("y ~ x", forecasts, where="month >= 20").predict(row)
    assert_allclose(fits.predict(row.with_columns(month=35)), expected)
