"""Regression for econometrics and finance, from the file to the finished table.

The exports are lazy, so a program imports only the modules that it uses.
"""

from betahat import forks as _forks  # noqa: F401, imported eagerly to register its fork handler
lazy from betahat.api.compare import anova, omitted_bias
lazy from betahat.api.describe import moments, skim
lazy from betahat.api.did import did
lazy from betahat.api.discontinuity import rdd
lazy from betahat.api.event_study import plot_event_study
lazy from betahat.api.experiments import adjust_p_values, tabulate_balance
lazy from betahat.api.finance import estimate_abnormal_returns, factor_model, sort_portfolios
lazy from betahat.api.glm import logit, poisson, probit
lazy from betahat.api.gls import fgls, prais_winsten, random_effects
lazy from betahat.api.grouped import fama_macbeth, ols_by, rolling
lazy from betahat.api.iv import gmm, liml
lazy from betahat.api.load import load
lazy from betahat.api.many import ols_many
lazy from betahat.api.ols import ols, ols_arrays
lazy from betahat.api.plots import plot_coefficients
lazy from betahat.api.read import read
lazy from betahat.api.regressor import OLSRegressor as OLSRegressor  # not in __all__, since it needs an extra
lazy from betahat.api.simulate import simulate
lazy from betahat.api.table import table
lazy from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
lazy from betahat.covariance.bootstrap.estimator import WildBootstrap
lazy from betahat.covariance.hac import DriscollKraay, NeweyWest
lazy from betahat.covariance.spatial import Conley
lazy from betahat.errors import BetahatError
lazy from betahat.fit import Fit
lazy from betahat.reporting.formats.latex_text import Latex

__version__ = "0.1.0"
__all__ = [
    "BetahatError",
    "Conley",
    "CovarianceEstimate",
    "CovarianceEstimator",
    "DriscollKraay",
    "Fit",
    "Latex",
    "NeweyWest",
    "WildBootstrap",
    "adjust_p_values",
    "anova",
    "did",
    "estimate_abnormal_returns",
    "factor_model",
    "fama_macbeth",
    "fgls",
    "gmm",
    "liml",
    "load",
    "logit",
    "moments",
    "ols",
    "ols_arrays",
    "ols_by",
    "ols_many",
    "omitted_bias",
    "plot_coefficients",
    "plot_event_study",
    "poisson",
    "prais_winsten",
    "probit",
    "random_effects",
    "rdd",
    "read",
    "rolling",
    "simulate",
    "skim",
    "sort_portfolios",
    "table",
    "tabulate_balance",
]


def __dir__() -> list[str]:
    return __all__
