"""A small panel, and one model of it for each estimator other than `ols`."""

from functools import cache

import polars as pl
from support import load_wooldridge

import betahat as bh

ESTIMATOR_CASES = {
    "poisson": ("hours ~ exper + married", {"exposure": "educ"}),
    "logit": ("union ~ exper + married", {}),
    "probit": ("union ~ exper + married", {"offset": "lwage", "cluster": "nr"}),
    "liml": ("lwage ~ exper | married ~ rur + hours", {"fuller": 1}),
    "gmm": ("lwage ~ exper | married ~ rur + hours", {"vcov": "HC1"}),
    "random_effects": ("lwage ~ exper + married", {"unit": "nr"}),
    "prais_winsten": ("lwage ~ exper + married", {"unit": "nr", "time": "year"}),
    "fgls": ("lwage ~ exper + married", {"vcov": "HC1"}),
}


@cache
def load_panel():
    """Return the first 40 men of Wooldridge's wagepan, with hours in thousands."""
    columns = ("nr", "year", "lwage", "union", "exper", "married", "educ", "rur", pl.col("hours") / 1000)
    return load_wooldridge("wagepan")[:320].select(columns)


def fit_estimator_case(name, formula=None, **options):
    default_formula, default_options = ESTIMATOR_CASES[name]
    return getattr(bh, name)(formula or default_formula, load_panel(), **default_options | options)
