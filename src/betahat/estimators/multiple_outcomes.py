"""Least squares for models that differ only in their outcome, such as those of `c(y1, y2) ~ x`.

The outcomes share the encodings, the fixed effects' solver, the factorisation of the regressors and each pass. They are
split into chunks only where their sums would otherwise take too much memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched
from typing import NamedTuple, cast

import numpy as np

from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.degenerate.masking import has_residuals
from betahat.covariance.shared_meats import compute_shared_covariances, count_outcomes_per_pass
from betahat.design.encoding import fit_encodings
from betahat.design.outcome_sample import (
    group_by_missing_outcomes,
    join_outcomes,
    list_model_columns,
    load_outcome_sample,
    rename_dropped_outcome,
    replace_outcome,
    sample_outcome_values,
    select_outcome,
)
from betahat.design.row_filter import SampleStatistics
from betahat.design.sample import Sample
from betahat.design.sample_moments import accumulate_moments, check_identified
from betahat.design.spec import ModelSpec
from betahat.errors import BetahatError
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.estimators.deferred import DeferredResult, ModelResult
from betahat.estimators.least_squares import LeastSquares, solve_normal_equations, wrap_least_squares
from betahat.estimators.pipeline import FitResult, can_square_scores, check_streaming, compute_covariance
from betahat.io.source import Source
from betahat.linalg.moments import Moments
from betahat.linalg.solution import LeastSquaresSolution
from betahat.linalg.solve import solve_outcomes_float64
lazy from betahat.fixed_effects.absorbed_effects import AbsorbedEffects, build_fixed_effects, select_absorbed_columns
lazy from betahat.fixed_effects.demeaning import FixedEffects

MAX_CHUNK_OUTCOMES = 256
MIN_ABSORBED_CHUNK_OUTCOMES = 32
ABSORBED_CHUNK_ELEMENTS = 1 << 21
"""Effects × outcomes that are demeaned together. The solver holds several tables of this size."""


class _OutcomeChunk(NamedTuple):
    """The moments of some outcomes, and of the regressors."""

    specs: Sequence[ModelSpec]
    sample: Sample
    """The joint sample of `specs`."""
    moments: Moments
    effects: AbsorbedEffects | None

    @property
    def statistics(self) -> SampleStatistics:
        return cast(SampleStatistics, self.sample.statistics)


class _OutcomeGroup(NamedTuple):
    """Outcomes that use the same rows."""

    model_sample: Sample
    """The encoded sample of one outcome."""
    chunks: list[_OutcomeChunk]


class _Outcome(NamedTuple):
    """One outcome of a chunk, with its solution."""

    model_sample: Sample
    chunk: _OutcomeChunk
    chunk_index: int
    """The index of the outcome in `chunk`."""
    solution: LeastSquaresSolution

    def build_estimate(self) -> Estimate:
        sample, moments, effects = _extract_outcome(self.model_sample, self.chunk, self.chunk_index)
        layout = sample.design.layout
        return wrap_least_squares(
            LeastSquaresEstimate(
                sample, moments, layout.roles, self.solution, layout.outcome, layout.regressors, effects
            )
        )

    @property
    def has_float64_scores(self) -> bool:
        return self.solution.ss_residual > 0 and not self.solution.is_double_double


def fit_multiple_outcomes(
    estimator: LeastSquares,
    specs: Sequence[ModelSpec],
    source: Source,
    covariance_estimator: CovarianceEstimator,
    level: float,
) -> list[ModelResult]:
    """Return a result for each of `specs`, which come from `select_replaceable_outcomes`, in any order."""
    sample = load_outcome_sample(specs, source)
    check_streaming(sample, covariance_estimator)
    sample.partition.row_filter_cache = {}  # the data cannot change during the fit, so its passes share one row filter
    try:
        results: list[ModelResult] = []
        with sample.design.kernels.prevent_blas_contention():
            for model_sample, chunks in _accumulate_groups(estimator, sample, specs):
                outcomes = [outcome for chunk in chunks for outcome in _solve_chunk(model_sample, chunk)]
                results += _compute_results(estimator, covariance_estimator, level, outcomes)
        return results
    finally:
        sample.partition.row_filter_cache = None


def _accumulate_groups(estimator: LeastSquares, sample: Sample, specs: Sequence[ModelSpec]) -> Iterator[_OutcomeGroup]:
    # Outcomes usually use the same rows, so they are searched for missing values only if their pass drops a row.
    group = None
    with suppress(BetahatError):
        group = _accumulate_group(estimator, sample, specs)
    reasons = [reason for chunk in group.chunks for reason in chunk.statistics.dropped] if group else []
    is_complete = group is not None and not any("missing" in reason or "finite" in reason for reason in reasons)
    spec_groups = [specs] if is_complete else group_by_missing_outcomes(sample, specs)
    if group is not None and len(spec_groups) == 1:
        yield group
    else:
        yield from (_accumulate_group(estimator, sample, members) for members in spec_groups)


def _accumulate_group(estimator: LeastSquares, sample: Sample, specs: Sequence[ModelSpec]) -> _OutcomeGroup:
    """Accumulate the moments of outcomes that use the same rows."""
    model_sample = select_outcome(sample, specs[0])
    if not (absorbed := specs[0].formula.absorbed):
        model_sample = fit_encodings(model_sample)
        check_identified(model_sample.design.layout)

        def accumulate_chunk(members: Sequence[ModelSpec]) -> _OutcomeChunk:
            return _OutcomeChunk(members, *accumulate_moments(join_outcomes(model_sample, members)), None)

        return _OutcomeGroup(model_sample, [*map(accumulate_chunk, batched(specs, MAX_CHUNK_OUTCOMES, strict=False))])

    model_sample, fixed_effects = build_fixed_effects(model_sample, estimator.singletons == "drop")
    structure = fixed_effects.structure
    sampled_values = {**sample_outcome_values(model_sample, specs), **structure.sampled_values}
    fixed_effects = FixedEffects(structure._replace(sampled_values=sampled_values), fixed_effects.solver)
    chunks = []
    for members in batched(specs, _count_absorbed_outcomes(model_sample, fixed_effects), strict=False):
        joint_sample = join_outcomes(model_sample, members)
        chunk_sample, transform, moments, totals = fixed_effects.demean_columns(
            joint_sample, outcome_count=len(members)
        )
        effects = AbsorbedEffects(absorbed, fixed_effects, transform, totals)
        chunks.append(_OutcomeChunk(members, chunk_sample, moments, effects))
    fixed_effects.release_solver_memory()
    return _OutcomeGroup(model_sample, chunks)


def _count_absorbed_outcomes(sample: Sample, fixed_effects: FixedEffects) -> int:
    """Return the size of a chunk. A stream is slow to read, so it always gets the largest."""
    if sample.source.is_streamed:
        return MAX_CHUNK_OUTCOMES
    size = ABSORBED_CHUNK_ELEMENTS // sum(fixed_effects.solver.ranks)
    return min(max(size, MIN_ABSORBED_CHUNK_OUTCOMES, sample.design.layout.column_count), MAX_CHUNK_OUTCOMES)


def _solve_chunk(model_sample: Sample, chunk: _OutcomeChunk) -> Iterator[_Outcome]:
    outcome_count = len(chunk.specs)
    roles = model_sample.design.layout.roles
    columns = list_model_columns(outcome_count, len(chunk.moments.gram))
    grams = chunk.moments.gram[columns[:, :, None], columns[:, None]]
    shifts = chunk.moments.shift[columns[:, 1 : len(chunk.moments.shift) - outcome_count + 2] - 1]
    degrees = np.tile(roles.degrees, (outcome_count, 1))
    if (transform := chunk.sample.design.transform) is not None:
        degrees *= np.append(0, transform.shrinkage)[columns]
    for index, solution in enumerate(
        solve_outcomes_float64(grams, shifts, roles, degrees, chunk.statistics.used_count)
    ):
        if solution is None:
            sample, moments, _ = _extract_outcome(model_sample, chunk, index)
            solution = solve_normal_equations(sample.skip_verification(), moments, roles)
        yield _Outcome(model_sample, chunk, index, solution)


def _extract_outcome(
    model_sample: Sample, chunk: _OutcomeChunk, index: int
) -> tuple[Sample, Moments, AbsorbedEffects | None]:
    """Return the sample, the moments and the effects of the model of outcome `index` of `chunk`."""
    specs, joint_sample, (shift, gram, log_weights), effects = chunk
    columns = np.array([0, 1 + index, *range(1 + len(specs), len(gram))])
    sample = Sample(replace_outcome(model_sample, specs[index]), joint_sample.source, joint_sample.partition)
    if effects is not None:
        sample, effects = select_absorbed_columns(joint_sample, effects, sample, columns.tolist())
    statistics = rename_dropped_outcome(chunk.statistics, specs[0].formula.outcome, specs[index].formula.outcome)
    sample = Sample(sample.design, sample.source, sample.partition, statistics, joint_sample.verify_unchanged)
    moments = Moments(np.append(shift[index], shift[len(specs) :]), gram[columns[:, None], columns], log_weights)
    return sample, moments, effects


def _compute_results(
    estimator: LeastSquares, covariance_estimator: CovarianceEstimator, level: float, outcomes: Sequence[_Outcome]
) -> Iterator[ModelResult]:
    """Yield a result for each of `outcomes`, which use the same rows."""

    def compute_separately(outcome: _Outcome) -> FitResult:
        estimate = outcome.build_estimate()
        covariance = compute_covariance(
            covariance_estimator, estimate.replace_sample(estimate.sample.skip_verification())
        )
        return FitResult(estimate, estimator, covariance, covariance_estimator, level)

    pending = {id(outcome): outcome for outcome in outcomes}
    if first := next((outcome for outcome in outcomes if outcome.has_float64_scores), None):
        template = compute_separately(pending.pop(id(first)))
        yield template
        term_count = len(template.estimate.scores.regressors)
        for outcome, covariance in _iter_shared_covariances(template, [*pending.values()]):
            del pending[id(outcome)]
            formula = outcome.chunk.specs[outcome.chunk_index].formula
            result = DeferredResult(formula, outcome.solution, covariance, template, outcome.build_estimate)
            yield result if len(outcome.solution.kept) == term_count else result.result
    yield from map(compute_separately, pending.values())


def _iter_shared_covariances(
    template: FitResult, outcomes: Sequence[_Outcome]
) -> Iterator[tuple[_Outcome, CovarianceEstimate]]:
    """Yield those of `outcomes` whose scores can share a pass, each with its covariance."""
    estimator = template.covariance_estimator
    scores = template.estimate.scores
    if not has_residuals(scores):
        return
    if not (pass_size := count_outcomes_per_pass(estimator, template.covariance, scores, len(outcomes))):
        return
    kept = scores.solution.kept.tobytes()
    groups: dict[tuple[int, bytes], list[_Outcome]] = {}
    for outcome in outcomes:
        is_regular = outcome.has_float64_scores and can_square_scores(template.estimate, outcome.solution.ss_residual)
        if is_regular and outcome.solution.kept.tobytes() == kept:
            groups.setdefault((id(outcome.chunk), outcome.solution.shift[1:].tobytes()), []).append(outcome)
    for group in groups.values():
        joint_model = scores._replace(sample=group[0].chunk.sample)
        for members in batched(group, min(pass_size, len(group)), strict=False):
            solutions = {outcome.chunk_index: outcome.solution for outcome in members}
            covariances = compute_shared_covariances(estimator, template.covariance, joint_model, solutions)
            yield from zip(members, covariances, strict=True)
