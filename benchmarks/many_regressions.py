"""Compare grouped, rolling, Fama-MacBeth and nested regressions with a baseline.

    python benchmarks/many_regressions.py [CASE ...]

The baselines need polars-ds and linearmodels in betahat's environment. Each `build_*_case` function returns two
callables: betahat's and the baseline's.
"""

import sys
import warnings
from functools import partial
from statistics import median

import numpy as np
import polars as pl
from timing import time_call
lazy import polars_ds as pds
lazy from linearmodels import FamaMacBeth

import betahat as bh

MIN_TOTAL_SECONDS = 0.5
MAX_RUNS = 300


def measure_median_seconds(function):
    function()  # warm-up
    durations = []
    while sum(durations) < MIN_TOTAL_SECONDS and len(durations) < MAX_RUNS:
        durations.append(time_call(function))
    return median(durations)


def generate_panel(unit_count, period_count, regressor_count):
    """Return a balanced panel, sorted by unit and period, and the names of its regressors."""
    rng = np.random.default_rng(7)
    row_count = unit_count * period_count
    regressors = {f"x{index}": rng.normal(index, 1, row_count) for index in range(regressor_count)}
    outcome = sum(regressors.values()) + rng.normal(size=row_count)
    unit, period = np.divmod(np.arange(row_count), period_count)
    return pl.DataFrame({"y": outcome, **regressors, "unit": unit, "t": period}), list(regressors)


def build_formula(regressors):
    return "y ~ " + " + ".join(regressors)


def build_grouped_case(unit_count, period_count, regressor_count, shuffle=False):
    data, regressors = generate_panel(unit_count, period_count, regressor_count)
    if shuffle:
        data = data.sample(fraction=1, shuffle=True, seed=1)
    formula = build_formula(regressors)
    report = pds.lin_reg_report(*regressors, target="y", add_bias=True).alias("fit")
    return (
        lambda: bh.ols_by(formula, data, by="unit").tidy(),
        lambda: data.group_by("unit").agg(report).explode("fit").unnest("fit"),
    )


def build_rolling_case(unit_count, period_count, regressor_count, window):
    """A `window` of None is an expanding window."""
    data, regressors = generate_panel(unit_count, period_count, regressor_count)
    formula = build_formula(regressors)
    if window is None:
        coefficients = pds.recursive_lin_reg(*regressors, target="y", start_with=9, add_bias=True)
    else:
        coefficients = pds.rolling_lin_reg(*regressors, target="y", window_size=window, add_bias=True)
    return (
        lambda: bh.rolling(formula, data, window, time="t", by="unit").coef,
        lambda: data.select(coefficients.over("unit")),
    )


def build_fama_macbeth_case(unit_count, period_count, regressor_count):
    data, regressors = generate_panel(unit_count, period_count, regressor_count)
    formula = build_formula(regressors)
    indexed_data = data.to_pandas().set_index(["unit", "t"]).assign(intercept=1.0)
    return (
        lambda: bh.fama_macbeth(formula, data, time="t").tidy(),
        lambda: FamaMacBeth(indexed_data["y"], indexed_data[["intercept", *regressors]]).fit().std_errors,
    )


def build_nested_case(unit_count, period_count, formula_suffix=""):
    """Twenty nested models. The baseline is betahat's fit of the largest model alone."""
    data, regressors = generate_panel(unit_count, period_count, 20)
    formulas = [build_formula(regressors[:count]) + formula_suffix for count in range(1, len(regressors) + 1)]
    return (
        lambda: [fit.tidy() for fit in bh.ols_many(formulas, data)],
        lambda: bh.ols(formulas[-1], data).tidy(),
    )


CASES = {
    "fama_macbeth": partial(build_fama_macbeth_case, 5000, 600, 3),
    "nested": partial(build_nested_case, 5000, 1000),
    "nested_effects": partial(build_nested_case, 5000, 100, " | unit + t"),
    "fama_macbeth_small": partial(build_fama_macbeth_case, 30, 30, 2),
    "by_small": partial(build_grouped_case, 10, 80, 3),
    "by_shuffled": partial(build_grouped_case, 4000, 250, 3, shuffle=True),
    "by_few": partial(build_grouped_case, 10, 100_000, 5),
    "by_tiny": partial(build_grouped_case, 20_000, 10, 2),
    "by_wide": partial(build_grouped_case, 300, 1000, 30),
    "rolling_small": partial(build_rolling_case, 1, 800, 3, window=60),
    "rolling_small_panel": partial(build_rolling_case, 10, 80, 1, window=24),
    "rolling_mid": partial(build_rolling_case, 100, 300, 3, window=60),
    "rolling_capm": partial(build_rolling_case, 400, 2500, 1, window=250),
    "rolling_wide": partial(build_rolling_case, 200, 1000, 10, window=120),
    "expanding": partial(build_rolling_case, 1, 500_000, 3, window=None),
}


def main():
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or CASES:
        betahat_seconds, baseline_seconds = map(measure_median_seconds, CASES[name]())
        print(
            f"{name:20} betahat {betahat_seconds:9.5f} s   baseline {baseline_seconds:9.5f} s   "
            f"ratio {baseline_seconds / betahat_seconds:6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
