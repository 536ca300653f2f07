"""Specification tests of a random-effects fit: whether there are unit effects, and whether they are exogenous.

References:
    Breusch and Pagan (1980), Review of Economic Studies 47, 239-253.
    Baltagi and Li (1990), Econometric Reviews 9, 103-107.
    Hausman (1978), Econometrica 46, 1251-1271.
    Mundlak (1978), Econometrica 46, 69-85.
"""

from collections.abc import Iterator
from math import isnan
from typing import NamedTuple

import numpy as np

from betahat.covariance.base import is_inestimable
from betahat.covariance.clustered import Clustered
from betahat.design.partition import RowRange
from betahat.diagnostics.specification import DiagnosticResult, make_skipped_result
from betahat.distributions import compute_chi_square_p_value
from betahat.errors import format_count
from betahat.estimate import Estimate, LeastSquaresEstimate, Whitening
from betahat.estimators.gls.random_effects import ErrorComponents
from betahat.formula.model import format_key_label
from betahat.inference.coefficients import compute_f_test
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block

EXOGENEITY_NOTE = "H0: the unit effects are uncorrelated with the regressors"


class _Decomposition(NamedTuple):
    """The regressors in directions that are orthogonal both within and between units, after quasi-demeaning."""

    within_basis: Floats
    """Maps demeaned V to orthonormal regressors, of shape (K + 1, within rank). The shared directions come first."""
    between_basis: Floats
    """The same for the remaining part of the unit means. The shared directions come last."""
    within_theta: Floats
    """The coefficients of the GLS residual on `within_basis`."""
    between_theta: Floats
    within_scales: Floats
    """For each direction that varies both within and between units, its GLS norm divided by its within norm."""
    between_scales: Floats


class _MundlakColumns(NamedTuple):
    """An `ErrorModel` that returns the within and the between part of quasi-demeaned V as separate columns."""

    components: ErrorComponents

    def whiten_columns(self, columns: Floats, _: Block, rows: RowRange) -> Floats:
        means = self.components.means
        row_means = means.expand_to_rows(means.values, rows)
        return np.vstack([columns - row_means, row_means * means.expand_to_rows(self.components.between_scales, rows)])


def run_random_effects_tests(estimate: Estimate, components: ErrorComponents) -> Iterator[DiagnosticResult]:
    """Yield the tests for `estimate`, whose error model is `components`."""
    assert estimate.first_step and estimate.whitening
    yield _run_lagrange_multiplier_test(estimate.first_step, components)
    decomposition = _decompose_regressors(estimate.whitening, components)
    if not len(decomposition.within_scales):
        reason = "no regressor varies both within and between units"
        yield from (make_skipped_result(test, reason) for test in ("Hausman", "Mundlak"))
        return
    yield _run_hausman_test(decomposition, components.idiosyncratic_variance, estimate.scores.dispersion)
    yield _run_mundlak_test(estimate, estimate.whitening, components, decomposition)


def _run_lagrange_multiplier_test(pooled: LeastSquaresEstimate, components: ErrorComponents) -> DiagnosticResult:
    """Compare the squared unit sums of the pooled residuals with their expectation without unit effects."""
    weights = components.means.weights
    unit_sums = weights * components.means.values[:, -1] / np.sqrt(pooled.solution.ss_residual / pooled.nobs)
    score = unit_sums @ unit_sums - weights.sum()
    statistic = float(score**2 / (2 * (weights @ weights - weights.sum() ** 2 / pooled.nobs)))
    p_value = compute_chi_square_p_value(statistic, 1)
    return DiagnosticResult("Breusch-Pagan LM", None, statistic, 1, p_value=p_value, note="H0: no unit effects")


def _decompose_regressors(whitening: Whitening, components: ErrorComponents) -> _Decomposition:
    """Diagonalise the within and the between Gram matrix, whose sum is the identity in the coordinates of GLS."""
    within_gram = components.within_gram
    between_gram = components.between_gram
    directions = whitening.basis @ np.linalg.eigh(whitening.basis.T @ within_gram @ whitening.basis).eigenvectors
    first_within = directions.shape[1] - components.within_rank
    shared_count = components.between_rank - first_within

    def normalize_directions(matrix: Floats, gram: Floats) -> tuple[Floats, Floats]:
        scales = 1 / np.sqrt((matrix * (gram @ matrix)).sum(0))
        return matrix * scales, scales

    within_basis, within_scales = normalize_directions(directions[:, first_within:], within_gram)
    between_basis, between_scales = normalize_directions(directions[:, : components.between_rank], between_gram)
    return _Decomposition(
        within_basis,
        between_basis,
        whitening.residual @ within_gram @ within_basis,
        whitening.residual @ between_gram @ between_basis,
        within_scales[:shared_count],
        between_scales[first_within:],
    )


def _run_hausman_test(decomposition: _Decomposition, within_variance: float, gls_variance: float) -> DiagnosticResult:
    """Compare the within and the GLS estimates, each with its own classical covariance.

    They are equal in the directions that vary only within units, such as period dummies, so those count for no df.
    """
    scales = decomposition.within_scales
    differences = decomposition.within_theta[: len(scales)] * scales
    variances = within_variance * scales**2 - gls_variance
    statistic = float(differences**2 @ (1 / variances))
    if not statistic >= 0:
        return make_skipped_result("Hausman", f"the statistic is negative ({statistic:.4g}); use the Mundlak test")
    note = EXOGENEITY_NOTE if variances.min() > 0 else "its covariance is indefinite, so prefer the Mundlak test"
    if uncounted := len(decomposition.within_theta) - len(scales):
        note += f"; df omits {format_count(uncounted, 'term')} with the same mean in every unit"
    p_value = compute_chi_square_p_value(statistic, len(scales))
    return DiagnosticResult("Hausman", None, statistic, len(scales), p_value=p_value, note=note)


def _run_mundlak_test(
    estimate: Estimate, whitening: Whitening, components: ErrorComponents, decomposition: _Decomposition
) -> DiagnosticResult:
    """Add the regressors' unit means to the GLS regression, and test them jointly with errors clustered by unit.

    That regression separates into the within and the between regression, whose coefficients are equal under H0.
    """
    within_basis, between_basis, within_theta, between_theta, within_scales, between_scales = decomposition
    theta = np.append(within_theta, between_theta)
    basis = np.block([[within_basis, np.zeros_like(between_basis)], [np.zeros_like(within_basis), between_basis]])
    residual = np.tile(whitening.residual, 2) - basis @ theta
    transform = whitening.transform._replace(error_model=_MundlakColumns(components))
    scores = Whitening(transform, basis, residual).transform_scores(estimate.scores)
    solution = scores.solution._replace(theta=theta, to_coefficients=np.zeros((0, len(theta))))
    scores = scores._replace(solution=solution, regressors=(), rank=len(theta), df_residual=scores.nobs - len(theta))
    key = components.means.units.key
    covariance = Clustered((key,)).compute_covariance(scores)

    df = len(within_scales)
    contrasts = np.zeros((df, len(theta)))
    contrasts[:, :df] = np.diag(within_scales)
    contrasts[:, -df:] = -np.diag(between_scales)
    statistic, p_value = compute_f_test(contrasts @ theta, contrasts, covariance.matrix, covariance.df)
    directions = covariance.nonestimable_directions
    is_degenerate = directions is not None and is_inestimable(contrasts, directions).any()
    if is_degenerate or isnan(statistic) or df > covariance.df:
        return make_skipped_result("Mundlak", "too few units identify the coefficients for a clustered test")
    note = f"{EXOGENEITY_NOTE}; clustered by {format_key_label(key)}"
    return DiagnosticResult("Mundlak", None, statistic, df, covariance.df, p_value, note)
