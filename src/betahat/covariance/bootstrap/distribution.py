"""The null distribution of a t statistic under the restricted wild cluster bootstrap, from sums by cluster.

Let the null lie τ standard errors below the estimate. A draw's t* has a numerator that is linear in τ, and a squared
denominator that is quadratic in it. So whether |t*| ≥ |τ| is the sign of a quartic in τ, and one set of draws gives
both the p-value and, by test inversion, the confidence interval.

Reference: Roodman, MacKinnon, Nielsen and Webb (2019), Stata Journal 19, 4-60.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from betahat.kernels.arrays import Bools, Floats, Ints
from betahat.kernels.parallel import map_in_parallel, split_range

WEIGHT_SUPPORTS = {"rademacher": np.array([-1.0, 1.0]), "webb": np.sqrt([0.5, 1, 1.5] * 2) * np.repeat([-1, 1], 3)}
"""The support of each distribution of weights. All points are equally likely."""
DRAWS_PER_CHUNK = 512
"""Each chunk is seeded separately, so changing this changes the results of saved fits."""
CHUNK_ELEMENTS = 1 << 22
TIE_TOLERANCE = 1e-9
"""A draw that reproduces the sample reproduces its t to within this, and counts as extreme."""
MAX_HALF_WIDTH = 2.0**20
"""An interval that extends this many standard errors from the estimate is unbounded."""


class BootstrapDraws(NamedTuple):
    """Determines the weights of every draw."""

    count: int  # type: ignore[assignment]
    weights: str
    seed: int | None
    """None enumerates every possible draw once."""

    def draw_weights(self, start: int, stop: int, cluster_count: int) -> Floats:
        """Return the weights of the draws from `start` to `stop`, as clusters × draws."""
        support = WEIGHT_SUPPORTS[self.weights]
        shape = (cluster_count, stop - start)
        weight_count = prod(shape)
        if self.seed is None:
            indices = np.arange(start, stop) // len(support) ** np.arange(cluster_count)[:, None] % len(support)
        elif len(support) > 2:
            integers = self._generate_bytes(start, 32 * weight_count).view("<u4")
            indices = integers[:weight_count].reshape(shape) % len(support)
        else:  # single bits are faster to draw and to convert to signs
            bits = np.unpackbits(self._generate_bytes(start, weight_count), count=weight_count, bitorder="little")
            return (2 * bits.view(np.int8).reshape(shape) - 1).astype(np.float64)
        return np.asarray(support.take(indices))

    def _generate_bytes(self, start: int, bit_count: int) -> NDArray[np.uint8]:
        """Use the raw stream, which NumPy guarantees not to change, because a saved fit stores only the seed."""
        return np.random.PCG64([self.seed or 0, start]).random_raw(bit_count // 64 + 1).astype("<u8").view(np.uint8)


class WildBootstrapDistribution(NamedTuple):
    """The arrays are clusters × directions × columns. The directions are θ's, and then those of crossed effects."""

    cluster_cross_products: Floats
    """Each cluster's Q′W[û, X]: the change in the fit due to its residuals (column 0) and its regressors."""
    score_jacobians: Floats
    """The derivatives of each cluster's scores along each direction, up to sign."""
    correction: float
    plan: BootstrapDraws

    @property
    def draws(self) -> int:
        return self.plan.count

    def compute_inference(
        self, contrasts: Floats, values: Floats, standard_errors: Floats, level: float
    ) -> tuple[Floats, ...]:
        p_values = np.full(len(values), np.nan)
        critical_values = np.zeros((len(values), 2))
        tested = np.flatnonzero(standard_errors > 0)
        cluster_count, direction_count, _ = self.cluster_cross_products.shape
        elements_per_contrast = max(4 * direction_count * max(cluster_count, DRAWS_PER_CHUNK), 5 * self.draws)
        chunk_size = max(CHUNK_ELEMENTS // elements_per_contrast, 1)
        chunks = split_range(len(tested), chunk_size) if len(tested) else []
        for start, stop in chunks:
            indices = tested[start:stop]
            unit_contrasts = contrasts[indices] / np.linalg.norm(contrasts[indices], axis=1, keepdims=True)
            quartics = self._compute_quartics(unit_contrasts)
            statistics = values[indices] / standard_errors[indices]
            p_values[indices] = _count_draws(_find_extreme_draws(quartics, statistics[:, None]))[:, 0] / self.draws
            critical_values[indices] = _find_critical_values(quartics, round((1 - level) * self.draws, 6))
        positive, negative = critical_values.T
        return p_values, values - positive * standard_errors, values - negative * standard_errors

    def _compute_quartics(self, contrasts: Floats) -> Floats:
        """Return polynomials in τ that are non-negative where |t*| ≥ |τ|, as contrasts × powers of τ × draws.

        In the draw v, cluster g's score is v_g a_g − m_g′ Σ v_h s_h, with a the `scores`, s the `influences` and m the
        `jacobians`. a and s are linear in τ, and their first axis holds the intercept and the slope. The sum of the
        squared scores is Σ (v_g a_g)² + (Σ v_g y_g)′(Σ v_g s_g), with y the `cross_terms`.
        """
        cluster_count = len(self.cluster_cross_products)
        contrast_count, term_count = contrasts.shape
        residual_products = self.cluster_cross_products[:, :, 0]
        regressor_products = self.cluster_cross_products[:, :, 1:]
        score_norms = np.linalg.norm(residual_products[:, :term_count] @ contrasts.T, axis=0)
        standard_errors = np.sqrt(self.correction) * score_norms
        influence_intercepts = residual_products.T / standard_errors[:, None, None]
        influence_slopes = (regressor_products @ contrasts.T).transpose(2, 1, 0)
        influences = np.stack([influence_intercepts, influence_slopes])
        scores = (contrasts[:, None] @ influences[:, :, :term_count])[:, :, 0]
        jacobians = (self.score_jacobians @ contrasts.T).transpose(2, 1, 0)
        if cluster_count < jacobians.shape[1]:  # fewer clusters than directions, so use the clusters as coordinates
            influences = jacobians.mT @ influences
            jacobians = np.eye(cluster_count)
        cross_terms = (jacobians @ jacobians.mT) @ influences - 2 * jacobians * scores[:, :, None]
        linear_forms = np.concatenate([scores[:, :, None], influences, cross_terms], axis=2)
        score_intercepts, score_slopes = scores
        squared_scores = np.array([score_intercepts**2, 2 * score_intercepts * score_slopes, score_slopes**2])
        boundary = 1 + influences.shape[2]
        scale = -self.correction * (1 - TIE_TOLERANCE)
        quartics = np.empty((contrast_count, 5, self.draws))

        def fill_chunk(bounds: tuple[int, int]) -> None:
            start, stop = bounds
            weights = self.plan.draw_weights(start, stop, cluster_count)
            sums = (linear_forms.reshape(-1, cluster_count) @ weights).reshape(2, contrast_count, -1, stop - start)
            if self.plan.weights == "rademacher":
                squares = squared_scores.sum(2, keepdims=True)
            else:
                squares = squared_scores @ weights**2
            products = np.einsum("icjb,kcjb->ikcb", sums[:, :, 1:boundary], sums[:, :, boundary:])
            variance_constant = squares[0] + products[0, 0]
            variance_linear = squares[1] + products[0, 1] + products[1, 0]
            variance_quadratic = squares[2] + products[1, 1]
            varies_with_null = variance_quadratic > 1e-12 * squares[2]
            intercept, slope = sums[:, :, 0]  # of the numerator
            intercept = np.where(np.abs(intercept) > TIE_TOLERANCE, intercept, 0)
            coefficients = (
                intercept * intercept,
                2 * intercept * slope,
                slope * slope + scale * variance_constant,
                scale * variance_linear * varies_with_null,
                scale * variance_quadratic * varies_with_null,
            )
            np.stack(coefficients, axis=1, out=quartics[:, :, start:stop])

        map_in_parallel(fill_chunk, split_range(self.draws, min(DRAWS_PER_CHUNK, CHUNK_ELEMENTS // cluster_count or 1)))
        return quartics


def _find_extreme_draws(quartics: Floats, taus: Floats) -> Bools:
    """Return whether |t*| ≥ |τ|, as contrasts × values of τ × draws."""
    is_extreme: Bools = (taus[:, :, None] ** np.arange(5)) @ quartics >= 0
    return is_extreme


def _count_draws(is_extreme: Bools) -> Ints:
    """Count along the last axis. The loop is much faster than `np.count_nonzero` with `axis`."""
    return np.array([[np.count_nonzero(row) for row in rows] for rows in is_extreme])


def _find_critical_values(quartics: Floats, max_extreme_draws: float) -> Floats:
    """Return each contrast's positive and negative τ beyond which at most `max_extreme_draws` are extreme."""

    def is_accepted(taus: Floats) -> Bools:
        return _count_draws(_find_extreme_draws(quartics, taus)) > max_extreme_draws

    inner = np.zeros((len(quartics), 2))
    outer = np.tile([4.0, -4.0], (len(quartics), 1))
    while True:
        is_unbounded = is_accepted(outer)
        should_expand = is_unbounded & (np.abs(outer) < MAX_HALF_WIDTH)
        if not should_expand.any():
            break
        inner = np.where(should_expand, outer, inner)
        outer = np.where(should_expand, 2 * outer, outer)
    inner, outer = _bisect_brackets(is_accepted, inner, outer, 9)

    # The remaining steps evaluate only the few draws whose quartic changes sign within a bracket.
    is_extreme_at_inner = _find_extreme_draws(quartics, inner)
    is_extreme_at_outer = _find_extreme_draws(quartics, outer)
    constant_counts = _count_draws(is_extreme_at_inner & is_extreme_at_outer)
    brackets, draws = np.divmod(np.flatnonzero(is_extreme_at_inner != is_extreme_at_outer), quartics.shape[2])
    changing_quartics = quartics[brackets // 2, :, draws]

    def is_accepted_in_bracket(taus: Floats) -> Bools:
        is_extreme = np.vecdot(changing_quartics, taus.take(brackets)[:, None] ** np.arange(5)) >= 0
        return constant_counts + np.bincount(brackets, is_extreme, taus.size).reshape(-1, 2) > max_extreme_draws

    inner, _ = _bisect_brackets(is_accepted_in_bracket, inner, outer, 36)
    return np.where(is_unbounded, [np.inf, -np.inf], inner)


def _bisect_brackets(
    predicate: Callable[[Floats], Bools], inner: Floats, outer: Floats, step_count: int
) -> tuple[Floats, Floats]:
    """Halve each bracket `step_count` times, keeping `predicate` true at `inner` and false at `outer`."""
    for _ in range(step_count):
        midpoints = (inner + outer) / 2
        is_inner = predicate(midpoints)
        inner = np.where(is_inner, midpoints, inner)
        outer = np.where(is_inner, outer, midpoints)
    return inner, outer
