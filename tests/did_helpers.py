"""Panels for the tests of `did`."""

from functools import cache

import numpy as np
import polars as pl
from support import REPOSITORY_ROOT

import betahat as bh

METHODS = ("callaway_santanna", "sun_abraham", "imputation")


@cache
def load_did_panel(name):
    """Load "castle" or "simulated", with the columns y, unit, year and first."""
    frame = pl.read_csv(REPOSITORY_ROOT / "tests" / "fixtures" / f"did_{name}.csv")
    return frame.rename({"sid": "unit", "l_homicide": "y"}, strict=False)


def fit_did(data, formula="y ~ 1", **options):
    return bh.did(formula, data, **{"unit": "unit", "time": "year", "cohort": "first", **options})


def simulate_staggered_panel(rng, unit_count, noise=1.0):
    """Six years, with effects that differ by cohort and by event time. The column `effect` has the true ones."""
    unit = np.repeat(np.arange(unit_count), 6)
    year = np.tile(np.arange(1, 7), unit_count)
    first = rng.choice([0, 3, 4, 6], unit_count)[unit]
    effect = np.where((first > 0) & (year >= first), 3 - 0.5 * first + 0.3 * (year - first), 0)
    errors = noise * rng.normal(size=(unit_count, 6)).cumsum(1).ravel()
    y = rng.normal(size=unit_count)[unit] + first + 0.1 * year**2 + effect + errors
    return pl.DataFrame({"unit": unit, "year": year, "first": first, "effect": effect, "y": y})
