"""Resolve the options `vcov=`, `cluster=` and `seed=` to a covariance estimator."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from numbers import Integral

from betahat.covariance.base import CovarianceEstimator
from betahat.covariance.classical import Classical
from betahat.covariance.corrections import HC_KINDS
from betahat.design.spec import Names
from betahat.errors import BetahatError, suggest_choice
from betahat.formula.model import GroupKey, parse_keys
lazy from betahat.covariance.bias_reduced.estimator import BiasReduced
lazy from betahat.covariance.bootstrap.estimator import BootstrapCovariance, WildBootstrap
lazy from betahat.covariance.clustered import Clustered
lazy from betahat.covariance.hac import DriscollKraay, NeweyWest
lazy from betahat.covariance.robust import Robust

Vcov = str | object | None
"""A covariance's name, or an instance such as `NeweyWest(lags=4)` or a user-defined `CovarianceEstimator`."""

_CLASSICAL = Classical()
_NAMES = ("classical", *HC_KINDS, "CR1", "CR2", "CR3", "NeweyWest", "DriscollKraay", "Conley", "WildBootstrap")
_ALIASES = {
    "iid": "classical", "robust": "HC1", "cluster": "CR1", "NW": "NeweyWest", "DK": "DriscollKraay",
    "bootstrap": "WildBootstrap", "hetero": "HC1", "nonrobust": "classical", "unadjusted": "classical",
    "clustered": "CR1", "CRV1": "CR1", "standard": "classical", "const": "classical",
}  # fmt: skip
_HINTS_BY_PATTERN = {
    r"hacgroupsum|dk\W.*|driscoll.*|kernel": (
        'For HAC errors, pass vcov="DriscollKraay" (across units) or vcov="NeweyWest" (within units), with time=.'
    ),
    r"hac.*|nw\W.*|newey.*": 'Pass vcov="NeweyWest" or vcov=NeweyWest(lags=4), with time=, and unit= for a panel.',
    r"(?:two|three|four)way": 'Name the clusters: cluster=["firm", "year"].',
    r"white|heteroskedastic|stata": 'Pass vcov="HC0" for White\'s errors, or vcov="HC1" for Stata\'s robust errors.',
    r"crv3|jackknife": 'Pass vcov="CR3" with cluster="firm".',
}
"""For names in other programs that have no exact equivalent, by the pattern of the folded name."""
_CANONICAL_NAMES = {alias.casefold(): name for alias, name in ({name: name for name in _NAMES} | _ALIASES).items()}


@lru_cache(64)
def normalize_covariance_name(name: str) -> str:
    """Return the canonical form of `name`, ignoring case, hyphens and underscores. Raise BetahatError if unknown."""
    if (folded := _fold_name(name)) not in _CANONICAL_NAMES:
        hints = (hint for pattern, hint in _HINTS_BY_PATTERN.items() if re.fullmatch(pattern, folded))
        raise BetahatError(f"vcov cannot be {name!r}. {next(hints, None) or suggest_choice(name, _NAMES)}")
    return _CANONICAL_NAMES[folded]


def resolve_covariance(
    vcov: Vcov, cluster: Names, seed: int | None, column_names: Sequence[str]
) -> CovarianceEstimator:
    """Return the estimator that the options select. `seed` applies to the bootstrap only."""
    keys = parse_keys(cluster, column_names, "cluster")
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise BetahatError(f"seed must be a non-negative integer, not {seed!r}.")
    if vcov is None:
        return Clustered(keys) if keys else _CLASSICAL
    kind = _parse_vcov(vcov, column_names)
    if not isinstance(kind, CovarianceEstimator):
        return _resolve_clustered_covariance(vcov, kind, keys, int(seed or 0))
    if keys:
        raise BetahatError(
            f"vcov={vcov!r} does not go with cluster=. Pass cluster= alone, "
            'or with vcov="CR2", "CR3" or WildBootstrap().'
        )
    return kind


def _parse_vcov(vcov: Vcov, column_names: Sequence[str]) -> object:
    """Return an estimator, or else a `WildBootstrap` or a name from "CR1" to "CR3", which still need clusters."""
    if isinstance(vcov, str) and _fold_name(vcov) in _CANONICAL_NAMES:
        return _build_named_covariance(normalize_covariance_name(vcov))
    if isinstance(vcov, CovarianceEstimator) or isinstance(vcov, WildBootstrap):  # noqa: SIM101, defers an import
        return vcov
    if isinstance(vcov, type) and issubclass(vcov, CovarianceEstimator) and vcov.__name__ not in _NAMES:
        raise BetahatError(f"vcov must be an instance, not a class. Pass vcov={vcov.__name__}().")
    _reject_cluster_syntax(vcov, column_names)
    return _build_named_covariance(normalize_covariance_name(vcov.__name__ if isinstance(vcov, type) else str(vcov)))


@cache
def _build_named_covariance(name: str) -> object:
    """Return the default instance for a canonical `name`, and import only its module."""
    match name:
        case "classical":
            return _CLASSICAL
        case "NeweyWest":
            return NeweyWest()
        case "DriscollKraay":
            return DriscollKraay()
        case "WildBootstrap":
            return WildBootstrap()
        case "Conley":
            raise BetahatError(
                'vcov="Conley" requires the arguments lat, lon and cutoff (in km). '
                'Pass vcov=Conley("lat", "lon", cutoff=100).'
            )
    return Robust(name) if name in HC_KINDS else name


def _reject_cluster_syntax(vcov: Vcov, column_names: Sequence[str]) -> None:
    """Raise BetahatError if `vcov` names clusters as fixest and pyfixest do: ~firm or {"CRV1": "firm"}."""
    if isinstance(vcov, Mapping) and len(vcov) == 1:
        ((kind, cluster),) = vcov.items()
        remedy = f'cluster="{cluster}"' + (' with vcov="CR3"' if kind == "CRV3" else "")
    elif isinstance(vcov, str) and (match := re.fullmatch(r"\s*(?:cluster\s*)?~(.+)", vcov)):
        remedy = f'cluster="{match[1].strip()}"'
    elif isinstance(vcov, str) and vcov in column_names:
        remedy = f'cluster="{vcov}"'
    else:
        return
    raise BetahatError(f"vcov cannot be {vcov!r}. For clustered errors, pass {remedy}.")


def _fold_name(name: str) -> str:
    return name.casefold().replace("-", "").replace("_", "")


def _resolve_clustered_covariance(
    vcov: Vcov, kind: object, keys: tuple[GroupKey, ...], seed: int
) -> CovarianceEstimator:
    if not keys:
        raise BetahatError(f"vcov={vcov!r} needs cluster=, the column that names each row's cluster.")
    if kind == "CR1":
        return Clustered(keys)
    if len(keys) > 1:
        raise BetahatError(f"vcov={vcov!r} takes clusters along one dimension. Keep one, or leave vcov= out.")
    (key,) = keys
    if isinstance(kind, WildBootstrap):
        return BootstrapCovariance(kind, key, seed)
    return BiasReduced(str(kind), key)
