"""Express a short model as linear restrictions on a long one, and check that they are nested and share a sample."""

from math import isclose, sqrt
from typing import NamedTuple

import numpy as np

from betahat.design.layout import Regressor
from betahat.diagnostics.projection import compute_coordinates
from betahat.errors import BetahatError, format_list
from betahat.estimate import AnyEstimate, LeastSquaresEstimate
from betahat.inference.estimability import compute_standard_deviations
from betahat.inference.row_values import check_row_matrix_size, collect_row_weights, list_kept_regressors
from betahat.kernels.arrays import Floats

TOLERANCE = 1e-8
_COMMON_SAMPLE_HINT = (
    "Fit them to the same rows: ols_many([short, long], data, common_sample=True), or --common-sample."
)


class NestedRestrictions(NamedTuple):
    directions: Floats
    """Orthonormal columns in the long model's θ, which the short model restricts to 0."""
    values: Floats
    """The long fit's coordinates along `directions`. Their sum of squares is the reduction in `ss_residual`."""


def check_comparable(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> None:
    """Raise unless both are OLS fits with equal row counts, total weights and outcome means. Reads no rows."""
    if short.is_instrumented or long.is_instrumented:
        raise BetahatError("This compares least squares fits, not 2SLS. To test terms of a 2SLS fit, use fit.test().")
    if short.nobs != long.nobs:
        raise BetahatError(
            f"The fits are on different samples, of {short.nobs:,} and {long.nobs:,} rows. {_COMMON_SAMPLE_HINT}"
        )
    total_weight = long.moments.gram[0, 0]
    has_same_weight_type = short.spec.has_frequency_weights == long.spec.has_frequency_weights
    if not (has_same_weight_type and isclose(short.moments.gram[0, 0], total_weight)):
        raise BetahatError("The fits have different weights. Fit both with the same.")
    short_mean = short.means[short.outcome.column]
    long_mean = long.means[long.outcome.column]
    outcome_scale = sqrt(_compute_outcome_ss(long) / total_weight)
    if not isclose(short_mean, long_mean, rel_tol=1e-12, abs_tol=TOLERANCE * outcome_scale):
        _check_outcome_names(short, long)
        raise build_sample_mismatch_error()


def _check_outcome_names(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> None:
    if short.outcome.name != long.outcome.name:
        raise BetahatError(f"The fits have different outcomes, {short.outcome.name} and {long.outcome.name}.")


def build_sample_mismatch_error() -> BetahatError:
    return BetahatError(
        f"The fits are on different samples: as many rows, but not the same values. {_COMMON_SAMPLE_HINT}"
    )


def build_not_nested_error(
    short: LeastSquaresEstimate, long: LeastSquaresEstimate, missing_terms: list[str]
) -> BetahatError:
    return BetahatError(
        f"The models are not nested: {long.spec.formula.text} does not estimate {format_list(missing_terms)}, "
        f"as {short.spec.formula.text} does. The longer model must have every term of the shorter."
    )


def list_missing_terms(short: AnyEstimate, long: AnyEstimate) -> list[str]:
    names = {regressor.name for regressor in list_kept_regressors(long)}
    return [regressor.name for regressor in list_kept_regressors(short) if regressor.name not in names]


def list_added_columns(short: AnyEstimate, long: AnyEstimate) -> list[int]:
    """Return the columns of `long` for the terms that only it estimates."""
    names = {regressor.name for regressor in list_kept_regressors(short)}
    return [regressor.column for regressor in list_kept_regressors(long) if regressor.name not in names]


def has_same_effects(short: AnyEstimate, long: AnyEstimate) -> bool:
    return set(short.spec.formula.absorbed) == set(long.spec.formula.absorbed)


def derive_restrictions(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> NestedRestrictions:
    """Derive the restrictions between fits with the same absorbed effects: by name if possible, else from the rows."""
    check_comparable(short, long)
    if not list_missing_terms(short, long) and (restrictions := derive_restrictions_by_name(short, long)) is not None:
        return restrictions
    return _derive_restrictions_by_projection(short, long)


def derive_restrictions_by_name(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> NestedRestrictions | None:
    """Restrict the terms that only `long` has to 0. Return None unless that reproduces the RSS of `short`."""
    solution = long.solution
    added = list_added_columns(short, long)
    directions, triangular_factor = np.linalg.qr(solution.to_coefficients[added].T)
    values = np.linalg.solve(triangular_factor.T, solution.coefficients[added])
    ss_residual = solution.ss_residual + values @ values
    is_same = isclose(
        ss_residual, short.solution.ss_residual, rel_tol=TOLERANCE, abs_tol=1e-20 * _compute_outcome_ss(long)
    )
    return NestedRestrictions(directions, values) if is_same else None


def check_within_effects(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> None:
    """Raise unless `short` is nested in `long`, whose additional effects may replace the intercept and dummies."""
    check_comparable(short, long)
    _check_outcome_names(short, long)  # standardized outcomes have the same moments
    columns = {regressor.name: regressor.column for regressor in long.regressors}
    regressors = [regressor for regressor in list_kept_regressors(short) if not _is_absorbed(regressor, long)]
    missing_terms = [effect.label for effect in short.spec.formula.absorbed if effect not in long.spec.formula.absorbed]
    missing_terms += [regressor.name for regressor in regressors if regressor.name not in columns]
    if missing_terms:
        raise build_not_nested_error(short, long, missing_terms)
    short_columns = [regressor.column for regressor in regressors]
    standard_deviations = compute_standard_deviations(short)
    mean_differences = np.abs(
        short.means[short_columns] - long.means[[columns[regressor.name] for regressor in regressors]]
    )
    if (mean_differences > TOLERANCE * (standard_deviations[short_columns] + np.abs(short.means[short_columns]))).any():
        raise build_sample_mismatch_error()


def _is_absorbed(regressor: Regressor, estimate: LeastSquaresEstimate) -> bool:
    """Return whether `regressor` is the intercept, or a dummy for groups of an effect that `estimate` absorbs."""
    factors = {node.args[0] if node.is_call_to("C", "factor") else node for node, _ in regressor.levels}
    return not regressor.powers and any(factors <= set(effect.key) for effect in estimate.spec.formula.absorbed)


def _derive_restrictions_by_projection(short: LeastSquaresEstimate, long: LeastSquaresEstimate) -> NestedRestrictions:
    """Project the basis of `short` on that of `long`. This finds educ in factor(educ), or I(a + b) in a + b."""
    for estimate in (short, long):
        estimate.sample.require_in_memory("Comparing fits whose terms differ")
    if not np.array_equal(collect_row_weights(short), collect_row_weights(long), equal_nan=True):
        raise build_sample_mismatch_error()
    short_rank = len(short.solution.theta)
    check_row_matrix_size(short, short_rank, "The shorter model's columns")
    short_basis = short.concatenate_blocks(lambda block, _: block.multiply_matrix(short.solution.basis))
    coordinates = compute_coordinates(long, long.solution.basis, short_basis)
    if (np.square(coordinates).sum(0) < 1 - 1e-10).any():
        if missing_terms := list_missing_terms(short, long):
            raise build_not_nested_error(short, long, missing_terms)
        raise build_sample_mismatch_error()
    directions = np.linalg.qr(coordinates, "complete").Q[:, short_rank:]
    short_residuals = np.nan_to_num(short.compute_residuals())[None]
    values = directions.T @ compute_coordinates(long, long.solution.basis, short_residuals)[:, 0]
    ss_difference = long.solution.ss_residual + values @ values - short.solution.ss_residual
    if abs(ss_difference) > TOLERANCE * _compute_outcome_ss(short):
        raise build_sample_mismatch_error()
    return NestedRestrictions(directions, values)


def _compute_outcome_ss(estimate: LeastSquaresEstimate) -> float:
    """Return the outcome's sum of squares, which scales the tolerances."""
    return max(float(estimate.centered_sums_of_squares[estimate.outcome.column]), estimate.solution.ss_total)
