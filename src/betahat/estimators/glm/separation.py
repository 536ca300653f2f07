"""Maximize the likelihood, or find a direction in which it has no maximum.

The maximum does not exist if some direction moves η only in rows whose outcome is at a bound, and only towards that
bound. Those rows are *separated*. Newton's steps converge to such a direction: they move the separated rows by about
one unit each, and the others by less and less. Conversely, a step that moves no row by as much as its working residual
proves that there is no separation, by Stiemke's lemma. So a regular sample needs no further test.

Both arguments fail in floating point once working weights vanish. Separation does not depend on the link, so the steps
are then repeated on a logarithmic barrier, whose weights fall only polynomially.

References:
    Albert and Anderson (1984), Biometrika 71, 1-10.
    Correia, Guimarães and Zylkin (2019), Verifying the existence of maximum likelihood estimates, arXiv:1903.01633.
"""

from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.row_filter import RowPredicate, filter_block
from betahat.design.sample import Design, Sample
from betahat.errors import BetahatError, format_list
from betahat.estimators.glm.families import RowLikelihood
from betahat.estimators.glm.newton import (
    CANONICAL_TOLERANCE,
    NONCANONICAL_TOLERANCE,
    SLOW_ITERATIONS,
    SMALL_SAMPLE_ROWS,
    SMALL_SAMPLE_TOLERANCE,
    Iterate,
    Maximum,
    build_convergence_error,
    find_maxima,
    has_converged,
    iter_newton_steps,
    take_first_step,
)
from betahat.estimators.glm.steps import NewtonStep, StepSolver
from betahat.estimators.glm.working import Coefficients, LikelihoodModel
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.block import Block
from betahat.linalg.moments import NO_SHIFT

MIN_SEPARATION_ITERATIONS = 4
LINEAR_RATE = 0.4
"""Under separation, each step has about exp(−1/2) times the root mean square of the one before."""
MIN_SEPARATING_CHANGE = 0.02
"""A separating direction moves the η of the rows that it separates by at least this."""
MAX_CANDIDATE_ERROR = 1e-5
"""A candidate direction moves no row away from its bound by as much as this."""
MAX_SEPARATION_ERROR = 1e-10
"""The same limit after the projections."""
MAX_PROJECTIONS = 4
MAX_PROJECTION_GROWTH = 1e4
"""A projection that enlarges a direction by more has amplified rounding errors in the rows that it leaves free."""
FREE_ROW_WEIGHT = 1e-24
"""The weight of the rows that a projection does not constrain. It is negligible even in an outlier of 10¹⁰. With a much
smaller one, nothing would stop the effects' solver from amplifying rounding errors in those rows."""
MAX_BARRIER_ITERATIONS = 60
SATURATED_SCORE = 1e-16
"""A row is saturated if its outcome is at a bound, and its score is below this fraction of the outcome's mean."""
SATURATION_ITERATIONS = 50
"""From this iteration on, the effects of saturated rows need not converge, since no other estimate depends on them."""


class Separation(NamedTuple):
    direction: Coefficients


@np.errstate(all="ignore")
def find_maximum_or_separation(solver: StepSolver, start: Coefficients | None = None) -> Maximum | Separation:
    """Iterate from `start`, or from the regression of the transformed outcome.

    Raises:
        BetahatError: The iterations do not converge, although no rows are separated.
    """
    tolerance = CANONICAL_TOLERANCE if solver.model.family.is_canonical else NONCANONICAL_TOLERANCE
    is_small = solver.model.outcome.row_count <= SMALL_SAMPLE_ROWS
    early_rms_change = SMALL_SAMPLE_TOLERANCE if is_small else tolerance.rms_change
    saturated_maximum = None
    previous_change = 0.0
    for iteration, iterate in enumerate(iter_newton_steps(solver, take_first_step(solver, start)), 1):
        is_slow = iteration >= SLOW_ITERATIONS
        if (is_slow or iterate.step.rms_change < early_rms_change) and has_converged(solver, iterate.step, tolerance):
            return (solver.has_negligible_weights() and _follow_barrier(solver)) or iterate.to_maximum()
        is_linear = iteration >= MIN_SEPARATION_ITERATIONS and iterate.step.rms_change > LINEAR_RATE * previous_change
        previous_change = iterate.step.rms_change
        if (is_slow or is_linear) and (separation := _verify_separation(solver, iterate.step)):
            return separation
        if is_slow and _moves_only_saturated_effects(solver, iterate):
            saturated_maximum = iterate.to_maximum()
            if iteration >= SATURATION_ITERATIONS:
                break
    if result := _follow_barrier(solver) or saturated_maximum:
        return result
    raise build_convergence_error(solver, iterate.step.coefficients)


def filter_separated_rows(design: Design, solver: StepSolver, separation: Separation, terms: list[str]) -> Sample:
    """`design` has no such filter yet, so evaluating one filter does not evaluate the others."""
    compute_mask = partial(_mask_unseparated_rows, design, solver.model, separation.direction)
    return solver.sample.filter_rows(RowPredicate(f"separated by {format_list(terms)}", compute_mask))


def _follow_barrier(solver: StepSolver) -> Separation | None:
    """Maximize the barrier, which has a maximum exactly if the likelihood has one. Each step doubles a separated η."""
    barrier_solver = solver.replace_objective(_evaluate_barrier)
    origin = Coefficients(np.zeros(solver.sample.design.layout.column_count), np.zeros(solver.effect_count))
    first = Iterate(origin, barrier_solver.move_to_point(origin), barrier_solver.compute_step(None))
    for iterate in islice(iter_newton_steps(barrier_solver, first), MAX_BARRIER_ITERATIONS):
        if has_converged(barrier_solver, iterate.step, CANONICAL_TOLERANCE):
            break
        if separation := _verify_separation(solver, iterate.step):
            return separation
    return None


def _verify_separation(solver: StepSolver, step: NewtonStep) -> Separation | None:
    """Project `step` on the directions that are exactly 0 in the rows that it hardly moves, and test what remains.

    Nothing remains of a step that moves only an outlier, because the other rows identify its regressor.
    """
    largest_change, error = find_maxima(solver, partial(_measure_direction, solver.model, step.coefficients))
    scale = min(1.0, MAX_CANDIDATE_ERROR / (2 * error))
    if not largest_change * scale > MIN_SEPARATING_CHANGE:
        return None
    direction = Coefficients(scale * step.coefficients.columns, scale * step.coefficients.effects)
    projector = solver.replace_objective(_evaluate_projection_loss)
    max_change = MAX_PROJECTION_GROWTH * scale * largest_change
    for _ in range(MAX_PROJECTIONS):
        projector.move_to_point(direction)
        try:
            direction = direction.add_step(projector.compute_step(None).coefficients, 1.0)
        except BetahatError:  # the effects' solver failed on these weights; a later step has other free rows
            break
        largest_change, error = find_maxima(solver, partial(_measure_direction, solver.model, direction))
        if not MIN_SEPARATING_CHANGE < largest_change < max_change:
            break
        if error < MAX_SEPARATION_ERROR:
            return Separation(direction)
    return None


def _moves_only_saturated_effects(solver: StepSolver, iterate: Iterate) -> bool:
    if not (solver.effect_count and iterate.step.rms_change < SMALL_SAMPLE_TOLERANCE):
        return False
    changes = find_maxima(solver, partial(_measure_unsaturated_changes, solver.model, iterate))
    return bool(changes.max() < NONCANONICAL_TOLERANCE.regressor_change)


def _evaluate_barrier(signs: Floats, eta: Floats) -> RowLikelihood:
    """log(1 + u) for a movement u towards a row's bound, its Taylor polynomial for u < 0, and −η²/2 without a bound."""
    towards = np.maximum(signs * eta, 0)
    away = eta - signs * towards
    slope = 1 / (1 + towards)
    return RowLikelihood(np.log1p(towards) + away * (signs - away / 2), signs * slope - away, slope * slope)


def _evaluate_projection_loss(signs: Floats, eta: Floats) -> RowLikelihood:
    """−η²/2, except in the rows that move towards their bound."""
    is_free = signs * eta > MAX_CANDIDATE_ERROR
    score = np.where(is_free, 0.0, -eta)
    return RowLikelihood(score * eta / 2, score, np.where(is_free, FREE_ROW_WEIGHT, 1.0))


def _measure_direction(model: LikelihoodModel, direction: Coefficients, block: Block, rows: RowRange) -> Floats:
    """Return the largest change in η, and the largest that is not towards the row's bound."""
    changes = model.multiply_coefficients(direction, block, rows)
    is_error = changes * model.family.compute_bound_signs(block.dense[0]) <= 0
    return np.array([np.abs(changes).max(initial=0), np.abs(changes[is_error]).max(initial=0)])


def _measure_unsaturated_changes(model: LikelihoodModel, iterate: Iterate, block: Block, rows: RowRange) -> Floats:
    """Return the largest change in Xβ, and the largest change in the η of an unsaturated row."""
    step = iterate.step.coefficients
    outcome = block.fill_excluded_rows(block.dense[0])
    scores = model.family.compute_likelihood(outcome, model.compute_eta(iterate.point, block, rows)).score
    is_at_bound = model.family.compute_bound_signs(outcome) != 0
    is_saturated = is_at_bound & (np.abs(scores) < SATURATED_SCORE * model.outcome.mean)
    changes = np.where(is_saturated, 0.0, model.multiply_coefficients(step, block, rows))
    return np.asarray(np.abs([block.combine_columns(step.columns), changes]).max(1, initial=0))


def _mask_unseparated_rows(design: Design, model: LikelihoodModel, direction: Coefficients, rows: RowRange) -> Bools:
    filtered = filter_block(design.spec, design.build_row_filter(), design.kernels, rows)
    block = design.build_block(filtered, NO_SHIFT)
    return np.abs(model.multiply_coefficients(direction, block, rows)) < MIN_SEPARATING_CHANGE
