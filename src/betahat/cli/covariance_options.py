"""The options that select the covariance estimator, converted to the API's `vcov=`."""

from dataclasses import MISSING, fields

import betahat as bh
from betahat.cli.decorators import (
    KeywordArguments,
    add_option,
    add_repeatable_option,
    combine_decorators,
    convert_options,
    drop_unset_options,
)
from betahat.errors import BetahatError, format_list
lazy from betahat.covariance.registry import normalize_covariance_name


def _convert_covariance_options(
    vcov: str | None,
    lags: int | None,
    lat: str | None,
    lon: str | None,
    cutoff: float | None,
    kernel: str | None,
    draws: int | None,
    bootstrap_weights: str | None,
) -> KeywordArguments:
    conley_parameters = {"lat": lat, "lon": lon, "cutoff": cutoff, "kernel": kernel}
    bootstrap_parameters = {"draws": draws, "weights": bootstrap_weights}
    return {"vcov": _build_vcov_argument(vcov, {"lags": lags, **conley_parameters, **bootstrap_parameters})}


def _convert_grouped_covariance_options(vcov: str | None, lags: int | None) -> KeywordArguments:
    return {"vcov": _build_vcov_argument(vcov, {"lags": lags})}


def _build_vcov_argument(vcov: str | None, parameters: KeywordArguments) -> object:
    """Return an instance such as `NeweyWest(lags=4)` if the estimator `vcov` has parameters, and otherwise `vcov`.

    Raises:
        BetahatError: If a parameter that is not None belongs to another estimator, or a required one is None.
    """
    parameters = drop_unset_options(parameters)
    if not vcov and not parameters:
        return vcov
    class_name = normalize_covariance_name(vcov or "classical")
    class_fields = fields(getattr(bh, class_name)) if class_name in bh.__all__ else ()

    supported_names = {field.name for field in class_fields}
    if unsupported_names := [name for name in parameters if name not in supported_names]:
        estimator = f"--vcov {vcov}" if vcov else "the default standard errors"
        raise BetahatError(
            f"{_format_option_flags(unsupported_names)} cannot be used with {estimator}. "
            "See --help for the --vcov that takes each option."
        )
    required_names = [field.name for field in class_fields if field.default is MISSING]
    if missing_names := [name for name in required_names if name not in parameters]:
        raise BetahatError(f"--vcov {vcov} needs {_format_option_flags(missing_names)}.")
    return getattr(bh, class_name)(**parameters) if class_fields else vcov


def _format_option_flags(parameter_names: list[str]) -> str:
    return format_list("--bootstrap-weights" if name == "weights" else f"--{name}" for name in parameter_names)


add_covariance_options = combine_decorators(
    add_option(
        "--vcov",
        help="The covariance estimator: classical (the default); HC0 to HC3; NW (Newey-West); DK (Driscoll-Kraay); "
        "Conley; or with --cluster, CR2, CR3 or bootstrap.",
    ),
    add_repeatable_option("--cluster", help="A column to cluster by; repeat it for multiway clustering."),
    add_option("--lags", type=int, help="For NW and DK: the maximum lag, in periods of --time."),
    add_option("--lat", help="For Conley: the latitude column."),
    add_option("--lon", help="For Conley: the longitude column."),
    add_option("--cutoff", type=float, help="For Conley: the cutoff distance in km."),
    add_option("--kernel", help="For Conley: uniform (the default) or bartlett."),
    add_option("--draws", type=int, help="For the bootstrap: the number of draws; 9999 by default."),
    add_option("--bootstrap-weights", help="For the bootstrap: rademacher (the default) or webb."),
    add_option("--seed", type=int, help="For the bootstrap: the random seed."),
    convert_options(_convert_covariance_options),
)
add_grouped_covariance_options = combine_decorators(
    add_option("--vcov", help="The covariance estimator: classical (the default), HC0 to HC3, or NW (Newey-West)."),
    add_repeatable_option("--cluster", help="A column to cluster by, within each regression."),
    add_option("--lags", type=int, help="For NW: the maximum lag, in periods of --time."),
    convert_options(_convert_grouped_covariance_options),
)
