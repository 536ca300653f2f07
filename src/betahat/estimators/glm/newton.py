"""Newton's method with step halving, and its test for convergence."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import isfinite
from typing import NamedTuple

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import BlockFunction, MergeFunction
from betahat.errors import BetahatError, format_list
from betahat.estimators.glm.steps import NewtonStep, StepSolver
from betahat.estimators.glm.working import Coefficients, LikelihoodModel
from betahat.kernels.arrays import Floats, Ints
from betahat.linalg.block import Block


class Tolerance(NamedTuple):
    """Limits on the last step's change in η. The error that remains is about half its square."""

    rms_change: float
    regressor_change: float
    """The limit in every row on the change in Xβ."""
    row_change: float
    """The limit in every row on the change in Xβ + Dα."""


CANONICAL_TOLERANCE = Tolerance(6e-4, 1.4e-3, 0.05)
"""With a canonical link, the working regression is one more Newton step, which squares the error again.
The relative error of a standard error is about the square of `rms_change`."""
NONCANONICAL_TOLERANCE = Tolerance(1e-4, 1e-4, 1e-3)
SMALL_SAMPLE_ROWS = 20_000
SMALL_SAMPLE_TOLERANCE = 1e-6
"""A stricter `rms_change`, because a step is cheap. It lapses at `SLOW_ITERATIONS`, since rounding may not allow it."""
SLOW_ITERATIONS = 10
MAX_ITERATIONS = 200
MAX_HALVINGS = 60
LIKELIHOOD_ROUNDING = 1e-11
"""A relative fall in the log-likelihood below this is rounding error."""
MAX_START_ERROR = 0.2
"""Starting values are discarded if the step from them has a larger root mean square."""
MAX_INITIAL_LOSS = 20
"""The initial regression is discarded if it lowers the log-likelihood by more than this per unit of the outcome."""
MIN_IMPROVABLE_CHANGE = 0.02
"""After a step with a larger root mean square, `improve_point` often saves an iteration."""
MIN_LISTED_EFFECT_CHANGE = 0.02


class Maximum(NamedTuple):
    point: Coefficients
    kept: Ints


class Iterate(NamedTuple):
    point: Coefficients
    log_likelihood: float
    step: NewtonStep

    def to_maximum(self) -> Maximum:
        return Maximum(self.point.add_step(self.step.coefficients, 1.0), self.step.kept)


@np.errstate(all="ignore")
def maximize_likelihood(solver: StepSolver, tolerance: Tolerance, max_iterations: int) -> Coefficients | None:
    """Return the maximum, or None if the steps do not converge. Separation is not tested."""
    iterates = islice(iter_newton_steps(solver, take_first_step(solver, None)), max_iterations)
    return next((item.to_maximum().point for item in iterates if has_converged(solver, item.step, tolerance)), None)


def take_first_step(solver: StepSolver, start: Coefficients | None) -> Iterate:
    """Begin at `start` if it is near the maximum, and otherwise at the regression of the transformed outcome."""
    if start is not None:
        log_likelihood = solver.move_to_point(start)
        if isfinite(log_likelihood) and (step := solver.compute_step(None)).rms_change < MAX_START_ERROR:
            return Iterate(start, log_likelihood, step)
    initial_likelihood = solver.move_to_point(None)
    regression = solver.compute_step(None)
    point = regression.coefficients
    log_likelihood = solver.move_to_point(point)
    if not log_likelihood > initial_likelihood - MAX_INITIAL_LOSS * solver.model.outcome.outcome_sum:
        # The regression extrapolates wildly to an outlier, from where each step would lower η by only 1.
        point = solver.build_null_point()
        log_likelihood = solver.move_to_point(point)
    return Iterate(*_improve_point(solver, point, log_likelihood), solver.compute_step(regression))


def iter_newton_steps(solver: StepSolver, iterate: Iterate) -> Iterator[Iterate]:
    """Yield `iterate` and its successors, until no step is possible or `MAX_ITERATIONS` are reached."""
    yield iterate
    for _ in range(MAX_ITERATIONS - 2):
        if (accepted := _search_line(solver, iterate)) is None:
            return
        if solver.has_costly_steps and iterate.step.rms_change > MIN_IMPROVABLE_CHANGE:
            accepted = _improve_point(solver, *accepted)
        try:
            step = solver.compute_step(iterate.step)
        except BetahatError:  # the working weights span too many orders of magnitude for the effects' solver
            return
        if len(step.kept) < len(iterate.step.kept):  # the weights of the rows that identify a term have vanished
            return
        iterate = Iterate(*accepted, step)
        yield iterate


def has_converged(solver: StepSolver, step: NewtonStep, tolerance: Tolerance) -> bool:
    if not step.rms_change < tolerance.rms_change:
        return False
    regressor_change, row_change = find_maxima(solver, partial(_measure_changes, solver.model, step.coefficients))
    return bool(regressor_change < tolerance.regressor_change and row_change < tolerance.row_change)


def find_maxima(solver: StepSolver, measure_block: BlockFunction[Floats]) -> Floats:
    """Return the elementwise maximum over all blocks."""
    merge: MergeFunction[Floats] = np.maximum
    maxima, _ = solver.sample.reduce_blocks(measure_block, merge, solver.model.shift)
    return maxima


def list_moving_terms(solver: StepSolver, direction: Coefficients) -> list[str]:
    """Return the names of the terms that contribute most to `direction`, the largest first."""
    sample = solver.sample
    moments, _ = sample.accumulate_moments()
    gram = moments.gram
    contributions = np.abs(direction.columns) * np.sqrt(np.abs(gram.diagonal() - gram[0] ** 2 / gram[0, 0]))
    min_contribution = max(0.1 * contributions.max(), 1e-3)
    columns = sample.design.layout.list_columns()
    names = [columns[index].name for index in np.argsort(-contributions) if contributions[index] > min_contribution]
    if not solver.effect_count:
        return names
    # Effects that cancel, or that only stand in for a constant, do not contribute.
    effect_range = find_maxima(solver, partial(_measure_effect_extremes, solver.model, direction)).sum()
    return [*names, "the fixed effects"] if effect_range > MIN_LISTED_EFFECT_CHANGE else names


def build_convergence_error(solver: StepSolver, step: Coefficients) -> BetahatError:
    terms = format_list(list_moving_terms(solver, step) or ["the model"])
    return BetahatError(
        f"The {solver.model.family.method.lower()} estimates did not converge: the coefficients of {terms} are still "
        "changing. They may predict the outcome almost perfectly, or have extreme outliers. Remove or transform them."
    )


def _improve_point(solver: StepSolver, point: Coefficients, log_likelihood: float) -> tuple[Coefficients, float]:
    """`solver` must be at `point`. It is left at the point that is returned."""
    improved_point = solver.improve_point(point)
    return (point, log_likelihood) if improved_point is None else (improved_point, solver.move_to_point(improved_point))


def _search_line(solver: StepSolver, iterate: Iterate) -> tuple[Coefficients, float] | None:
    """Halve the step until it does not lower the log-likelihood. Leave `solver` at the point that is returned."""
    threshold = iterate.log_likelihood - LIKELIHOOD_ROUNDING * abs(iterate.log_likelihood)
    for halving_count in range(MAX_HALVINGS):
        candidate = iterate.point.add_step(iterate.step.coefficients, 0.5**halving_count)
        log_likelihood = solver.move_to_point(candidate)
        if log_likelihood >= threshold:
            return candidate, log_likelihood
    return None


def _measure_changes(model: LikelihoodModel, step: Coefficients, block: Block, rows: RowRange) -> Floats:
    """Return the largest changes in Xβ and in Xβ + Dα."""
    changes = block.combine_columns(step.columns)
    regressor_change = np.abs(changes).max(initial=0)
    if model.effects is None:
        return np.full(2, regressor_change)
    return np.array([regressor_change, np.abs(model.add_effect_values(changes, step, block, rows)).max(initial=0)])


def _measure_effect_extremes(model: LikelihoodModel, step: Coefficients, block: Block, rows: RowRange) -> Floats:
    """Return the maxima of Dα and of −Dα."""
    changes = block.select_used_rows(model.add_effect_values(np.zeros(block.row_count), step, block, rows))
    return np.array([changes.max(initial=-np.inf), -changes.min(initial=np.inf)])
