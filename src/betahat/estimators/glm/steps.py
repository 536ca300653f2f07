"""Newton steps: the weighted regression of the working residual on the regressors and any absorbed effects."""

from copy import copy
from functools import partial
from math import log, sqrt
from operator import add
from typing import NamedTuple, Self

import numpy as np

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.design.sample_moments import accumulate_moments
from betahat.estimate import EstimatedEffects
from betahat.estimators.glm.families import Poisson
from betahat.estimators.glm.working import (
    Coefficients,
    LikelihoodModel,
    RowObjective,
    allocate_working_values,
    apply_stored_values,
    apply_working_values,
)
from betahat.estimators.least_squares import solve_normal_equations
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.double_double import round_to_float64
from betahat.linalg.block import Block
from betahat.linalg.factorization import invert_cholesky_factor
from betahat.linalg.moments import NO_SHIFT, Moments
from betahat.linalg.solution import LeastSquaresSolution

MIN_INITIAL_PIVOT = 1e-3
"""The first step leaves the rank to the least squares solver if a pivot is below this fraction of a column's sum of
squares about its shift, or below `MIN_UNSHIFTED_PIVOT` of that about zero."""
MIN_UNSHIFTED_PIVOT = 1e-10
MIN_PIVOT = 1e-9
"""Later steps need only a few digits, since each corrects the errors of the one before."""
NO_EFFECTS = np.zeros(0)


class NewtonStep(NamedTuple):
    coefficients: Coefficients
    rms_change: float
    """The root mean square of the change in η, with the working weights."""
    kept: Ints
    """The columns of Z that are not collinear."""


class WorkingRegression(NamedTuple):
    """The working outcome's regression at the estimates."""

    sample: Sample
    moments: Moments
    solution: LeastSquaresSolution
    effects: EstimatedEffects | None


class StepSolver:
    """Computes the steps of a model without absorbed effects, each from one pass over the rows.

    Attributes:
        moments: Z′WZ with the observed outcome and the user's weights, if it is known.
        effect_count: The number of columns of D.
        has_costly_steps: Whether a step costs several times as much as `improve_point`.
    """

    def __init__(self, sample: Sample, model: LikelihoodModel, moments: Moments | None = None) -> None:
        self.moments = moments
        self.sample = sample
        self.model = model
        self._point: Coefficients | None = None
        self._gram = np.zeros((0, 0))
        self.effect_count = 0
        self.has_costly_steps = False

    def move_to_point(self, point: Coefficients | None) -> float:
        """Linearize the likelihood at `point`, or near the outcomes if it is None. Return the log-likelihood."""
        self._point = point
        sum_block = partial(_sum_block, self.model, point)
        (log_likelihood, self._gram), _ = self.sample.reduce_blocks(sum_block, add_pairs, self.model.shift)
        return log_likelihood

    def build_null_point(self) -> Coefficients:
        """Return the point at which Xβ + Dα is the link of the outcome's mean, or 0 in a model without a constant."""
        design = self.sample.design
        columns = np.zeros(design.layout.column_count)
        if design.layout.roles.has_intercept or design.spec.formula.absorbed:
            columns[0] = self.model.family.apply_link(np.array(self.model.outcome.mean))
        return Coefficients(columns, np.zeros(self.effect_count))

    def compute_step(self, previous: NewtonStep | None) -> NewtonStep:
        """Return the step from the current point. It keeps the columns that the `previous` step kept."""
        gram = self._gram
        kept = self.sample.design.layout.roles.regressors if previous is None else previous.kept
        min_pivots = (
            compute_min_pivots(gram.diagonal(), self.model.shift) if previous is None else MIN_PIVOT * gram.diagonal()
        )
        columns = solve_gram(gram, kept, min_pivots)
        if columns is not None:
            rms_change = sqrt(abs(gram[1].dot(columns)) / gram.item(0))
            return NewtonStep(Coefficients(columns, NO_EFFECTS), rms_change, kept)
        solution = self._solve_accurately(self._point, kept, is_final=False).solution
        columns = extract_column_coefficients(solution, self.model.shift)
        mean_square = solution.theta.dot(solution.theta) / gram.item(0)
        if self.sample.design.layout.roles.has_intercept:  # θ omits the outcome's shift, which need not be its mean
            mean_square += solution.shift[0] * (2 * gram.item(1) / gram.item(0) - solution.shift[0])
        return NewtonStep(Coefficients(columns, NO_EFFECTS), sqrt(abs(mean_square)), solution.kept)

    def improve_point(self, point: Coefficients) -> Coefficients | None:
        """Return a point with a higher likelihood than the current `point`, if one costs much less than a step.

        Newton's steps lower a Poisson η by at most 1, so this rescales means whose total is far from the outcome's.
        """
        if not (isinstance(self.model.family, Poisson) and self.sample.design.layout.roles.has_intercept):
            return None
        log_ratio = log(self.model.outcome.outcome_sum) - log(self._gram.item(0))
        if abs(log_ratio) < 1:
            return None
        return point._replace(columns=point.columns + log_ratio * np.eye(1, len(point.columns))[0])

    def replace_objective(self, objective: RowObjective) -> Self:
        """Return an independent solver for the same rows and columns that maximizes `objective`."""
        solver = copy(self)
        solver.model = self.model._replace(objective=objective, offset=None)
        solver.has_costly_steps = False  # `improve_point` applies only to the likelihood
        return solver

    def has_negligible_weights(self) -> bool:
        """Whether the last step may have ignored rows, because their weights are below an iterative solver's error."""
        return False

    def fit_working_regression(self, point: Coefficients) -> WorkingRegression:
        return self._solve_accurately(point, self.sample.design.layout.roles.regressors, is_final=True)

    def _solve_accurately(self, point: Coefficients | None, regressors: Ints, is_final: bool) -> WorkingRegression:
        working_model = partial(self.model.reweight_block, point, is_final)
        if self.sample.is_small_numeric:  # the working values are cheaper to store than to compute in every pass
            values = allocate_working_values(self.sample.partition.row_count)

            def store_block(block: Block, rows: RowRange) -> float:
                return self.model.linearize_block(point, is_final, block, rows, values.slice_rows(rows))

            self.sample.reduce_blocks(store_block, add, NO_SHIFT)
            working_model = partial(apply_stored_values, values)
        sample = self.sample.apply_working_model(working_model)
        sample, moments = accumulate_moments(sample)
        solution = solve_normal_equations(sample, moments, sample.design.layout.roles._replace(regressors=regressors))
        return WorkingRegression(sample, moments, solution, None)


def compute_min_pivots(sums_of_squares: Floats, shift: Floats) -> Floats:
    """Return, for each column of Z, a pivot above which it is certainly not collinear."""
    min_pivots = MIN_INITIAL_PIVOT * sums_of_squares
    min_pivots[1 : 1 + len(shift)] += MIN_UNSHIFTED_PIVOT * sums_of_squares.item(0) * shift * shift
    return min_pivots


def solve_gram(gram: Floats, regressors: Ints, min_pivots: Floats) -> Floats | None:
    """Regress column 1 of Z on `regressors`, and return a coefficient for each column; None if a pivot is too small."""
    try:
        inverse = invert_cholesky_factor(gram.take(regressors, 0).take(regressors, 1))
    except np.linalg.LinAlgError:
        return None
    if not all((inverse.diagonal() ** 2 * min_pivots.take(regressors) < 1).tolist()):
        return None
    coefficients = np.zeros(len(gram))
    coefficients[regressors] = inverse.dot(gram[1].take(regressors).dot(inverse))
    return coefficients


def extract_column_coefficients(solution: LeastSquaresSolution, shift: Floats) -> Floats:
    """Return the combination of the columns of Z − `shift` that gives the fitted values of `solution`."""
    coefficients = -round_to_float64(solution.residual)
    coefficients[1] = 0.0
    coefficients[0] += solution.shift[0] + coefficients[1 : 1 + len(shift)].dot(shift - solution.shift[: len(shift)])
    return coefficients


def add_pairs[A, B](first: tuple[A, B], second: tuple[A, B]) -> tuple[A, B]:
    return add(first[0], second[0]), add(first[1], second[1])


def _sum_block(
    model: LikelihoodModel, point: Coefficients | None, block: Block, rows: RowRange
) -> tuple[float, Floats]:
    values = allocate_working_values(block.row_count)
    log_likelihood = model.linearize_block(point, False, block, rows, values)
    block = apply_working_values(block, values)
    return log_likelihood, block.compute_gram(block.compute_root_weights())
