"""Draw repeated samples from a stated model, and fit them with the batched solver."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from math import sqrt
from typing import NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64
from betahat.design.layout import INTERCEPT, Regressor
from betahat.design.partition import PanelSpec, Partition, RowRange
from betahat.estimators.batched.covariance import compute_batch_robust_covariance
from betahat.estimators.batched.solve import SolvedChunk, iter_aliases, iter_chunk_solutions
from betahat.formula.derivative import ONE
from betahat.formula.equation import Equation
from betahat.formula.nodes import Node
from betahat.inference.batched import BatchStatistics, BatchStatisticsBuilder
from betahat.io.columns import Column, ColumnTable
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.backend import NUMPY_BACKEND
from betahat.kernels.double_double import Matrix
from betahat.kernels.parallel import map_in_parallel, split_range
from betahat.linalg.batched.levels import RegressionChunk
from betahat.linalg.batched.ranges import BatchData, PaddedRanges, RowRanges
from betahat.linalg.block import Block
from betahat.linalg.factorization import FLOAT64_ROUNDING, InputRounding
from betahat.linalg.solution import ColumnRoles

CHUNK_ROWS = 1 << 17
"""Samples are drawn and fitted in chunks of about this many rows. Changing it changes the draws of a seed."""
PROJECTED_ROWS = 1 << 13
"""A robust covariance processes this many rows at once, so that its temporary arrays stay in the cache."""
MAX_UNSHIFTED_MEAN = 2.0
"""In standard deviations. It affects only speed, because the solver's error bound guards the accuracy."""
COVARIANCE_KINDS = ("classical", "HC0", "HC1", "HC2", "HC3")
OUTCOME_COLUMN = 1
"""Z holds the constant, the outcome, and then the fitted terms."""


class Experiment(NamedTuple):
    """The validated arguments of `simulate`."""

    equation: Equation
    terms: Sequence[Node]
    """The regressors that are fitted, besides the intercept."""
    sample_size: int
    correlation: float
    endogeneity: float
    heteroskedasticity: float
    vcov: str
    seed: int

    def list_regressors(self) -> list[Regressor]:
        """Return the intercept and the fitted terms, named as `ols` names them."""
        columns = enumerate(self.terms, OUTCOME_COLUMN + 1)
        return [INTERCEPT, *(Regressor(format_term_name(term), column) for column, term in columns)]


class _SampleRanges(RowRanges):
    """Consecutive, unweighted ranges of equal length. Reshaping their columns is faster than gathering their rows."""

    def compute_moments(self, centred: bool) -> tuple[Floats, Floats]:
        """Shifting copies a column, so only those whose mean dominates in the first sample are shifted."""
        shift = self.choose_shifts()
        columns = [np.ones(self._sample_size)]
        for index, column_shift in enumerate(shift):
            samples = self._select_samples(index, slice(None))
            if abs(samples[0].mean()) > MAX_UNSHIFTED_MEAN * samples[0].std():
                samples = samples - column_shift[:, None]
            else:
                column_shift[:] = 0.0
            columns.append(samples)
        gram = np.empty((len(columns), len(columns), len(self.starts)))
        for i, j in combinations_with_replacement(range(len(columns)), 2):
            gram[i, j] = np.vecdot(columns[i], columns[j]) if i else columns[j] @ columns[i]
            gram[j, i] = gram[i, j]
        return shift, gram

    def gather_weighted_rows(
        self, padded: PaddedRanges, shift: Floats, double_double: bool, weighted: bool = True
    ) -> Matrix:
        if double_double or padded.rows.shape[1] < self._sample_size:  # the latter: a segment of a long sample
            return super().gather_weighted_rows(padded, shift, double_double, weighted)
        rows = np.empty((len(shift) + 1, *padded.rows.shape))
        rows[0] = 1.0
        for index, column_shift in enumerate(shift[:, padded.range_indices, None]):
            np.subtract(self._select_samples(index, padded.range_indices), column_shift, out=rows[index + 1])
        return rows

    def _select_samples(self, dense_index: int, range_indices: Ints | slice) -> Floats:
        """Return a dense column with the shape (ranges, rows); a view if all samples are selected."""
        samples = self.block.dense[dense_index].reshape(-1, self._sample_size)
        sample_indices = self.starts[range_indices] // self._sample_size
        return samples if len(sample_indices) == len(samples) else samples[sample_indices]

    @property
    def _max_padded_rows(self) -> int:
        return PROJECTED_ROWS

    @property
    def _sample_size(self) -> int:
        return int(self.stops[0] - self.starts[0])


def format_term_name(term: Node) -> str:
    """Return the name of `term` in a formula, in which arithmetic other than a simple power needs I()."""
    base = term.args[0] if term.is_chain_of("^") else term
    return term.label if base.kind in ("name", "call") else f"I({term.code})"


def compute_true_coefficients(experiment: Experiment) -> Floats:
    """Return the stated coefficients of the intercept and of the fitted terms."""
    return np.array([evaluate_constant(experiment.equation.coefficients[term]) for term in (ONE, *experiment.terms)])


@np.errstate(all="ignore")
def evaluate_constant(node: Node) -> float:
    return evaluate_as_float64(node, _build_rows({}, 1)).item()


@np.errstate(all="ignore")
def draw_first_sample(experiment: Experiment) -> dict[str, Floats]:
    """Return the outcome and the variables of the first repetition."""
    equation = experiment.equation
    variables = _draw_variables(experiment, _create_normal_sampler(experiment.seed, 0), 1)
    outcome = evaluate_as_float64(equation.right_hand_side, _build_rows(variables, experiment.sample_size))
    return {equation.outcome: outcome} | variables


@np.errstate(all="ignore")
def run_repetitions(experiment: Experiment, repetitions: int) -> BatchStatistics:
    """Fit every sample. Of the result, only the fields that describe coefficients refer to the outcome y.

    The solver's outcome is the composite error y − Xβ, whose coefficients are β̂ − β. This avoids cancellation, so
    float64 suffices however small the error is beside Xβ.
    """
    regressors = experiment.list_regressors()
    column_count = len(regressors) + 1
    columns = np.array([regressor.column for regressor in regressors])
    degrees = np.append(0.0, np.ones(column_count - 1))
    roles = ColumnRoles(OUTCOME_COLUMN, columns, None, degrees, spans_constant=True)
    is_classical = experiment.vcov == "classical"
    sandwich = None if is_classical else partial(compute_batch_robust_covariance, experiment.vcov, False)
    builder = BatchStatisticsBuilder(regressors, roles, column_count, repetitions, sandwich, test_slopes=False)
    expressions = (experiment.equation.build_composite_error(experiment.terms), *experiment.terms)
    true_coefficients = compute_true_coefficients(experiment)
    chunk_size = max(CHUNK_ROWS // max(experiment.sample_size, len(experiment.terms) ** 2), 1)
    row_order = np.arange(min(chunk_size, repetitions) * experiment.sample_size)

    def fit_chunk(bounds: tuple[int, int]) -> None:
        start, stop = bounds
        samples = _draw_samples(experiment, expressions, start, row_order[: (stop - start) * experiment.sample_size])
        chunk = RegressionChunk(slice(start, stop), samples, roles, roles)
        nobs = np.full(stop - start, experiment.sample_size)
        get_rounding = partial(_build_rounding, column_count, len(nobs))
        for solved in iter_chunk_solutions(chunk, nobs, 1, NUMPY_BACKEND, get_rounding):
            _add_true_coefficients(solved, true_coefficients)
            builder.add_chunk(solved)

    later_chunks = [(start + 1, stop + 1) for start, stop in split_range(repetitions - 1, chunk_size) if start < stop]
    map_in_parallel(fit_chunk, [(0, 1), *later_chunks])
    return builder.statistics


def _create_normal_sampler(seed: int, first_repetition: int) -> Callable[[tuple[int, int]], Floats]:
    """Return the source of standard normal draws for the chunk that starts at `first_repetition`.

    The first sample comes from RandomState, whose stream NumPy never changes, so it is reproducible in any version.
    """
    if first_repetition == 0:
        return np.random.RandomState(seed).standard_normal
    return np.random.Generator(np.random.SFC64([seed, first_repetition])).standard_normal


def _draw_variables(
    experiment: Experiment, draw_normals: Callable[[tuple[int, int]], Floats], sample_count: int
) -> dict[str, Floats]:
    """Return each variable, with mean 0 and variance 1, for `sample_count` concatenated samples."""
    names = experiment.equation.variables
    draws = draw_normals((len(names), sample_count * experiment.sample_size))
    regressors = draws[:-1]
    error = draws[-1]
    if correlation := experiment.correlation:
        correlation_matrix = np.eye(len(regressors)) * (1 - correlation) + correlation
        regressors[:] = np.linalg.cholesky(correlation_matrix) @ regressors
    if heteroskedasticity := experiment.heteroskedasticity:
        error *= np.exp(heteroskedasticity * regressors[0] - heteroskedasticity**2)
    if endogeneity := experiment.endogeneity:
        error[:] = endogeneity * regressors[0] + sqrt(1 - endogeneity**2) * error
    return dict(zip(names, draws, strict=True))


def _draw_samples(
    experiment: Experiment, expressions: Sequence[Node], first_repetition: int, row_order: Ints
) -> RowRanges:
    """Draw the rows `row_order`, a range from 0. The `expressions` are the columns of Z after the constant."""
    row_count = len(row_order)
    sample_count = row_count // experiment.sample_size
    variables = _draw_variables(experiment, _create_normal_sampler(experiment.seed, first_repetition), sample_count)
    rows = _build_rows(variables, row_count)
    columns = [evaluate_as_float64(expression, rows) for expression in expressions]
    block = Block(NUMPY_BACKEND, 0, columns, np.zeros(len(columns)))
    data = BatchData(lambda _: block, lambda: columns, block)
    starts = np.arange(0, row_count, experiment.sample_size)
    return _SampleRanges(data, row_order, starts, starts + experiment.sample_size)


def _build_rows(variables: dict[str, Floats], row_count: int) -> RowRange:
    table = ColumnTable({name: Column(values) for name, values in variables.items()}, row_count)
    return RowRange(Partition(table, PanelSpec()), 0, row_count, {})


def _build_rounding(column_count: int, sample_count: int, positions: Ints | None) -> InputRounding:
    """Treat each column after the constant as a variable that was computed in float64, and never exported."""
    count = sample_count if positions is None else len(positions)
    relative_errors = np.full((column_count - 1, count), FLOAT64_ROUNDING)
    return InputRounding(relative_errors, np.eye(column_count)[1:], np.zeros((column_count, count), np.bool_))


def _add_true_coefficients(solved: SolvedChunk, true_coefficients: Floats) -> None:
    """Convert β̂ − β to β̂ in place. The coefficient of a dropped term moves to the terms that it is collinear with."""
    coefficients = solved.solutions.coefficients
    columns = solved.chunk.roles.regressors
    coefficients += true_coefficients[:, None]
    for column, positions, alias in iter_aliases(solved, len(solved.chunk.roles.degrees)):
        alias[0] -= (alias[1:] * solved.solutions.shift[:, positions]).sum(0)
        coefficients[:, positions] -= true_coefficients[columns == column] * alias[columns]
