"""Several models at once. Those that use the same rows are solved from one pass over the data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from betahat.covariance.base import CovarianceEstimator
from betahat.design.joint_sample import (
    extract_model_sample,
    find_incomplete_expressions,
    fit_joint_encodings,
    has_data_dependent_rows,
    list_required_expressions,
    load_joint_samples,
    merge_samples,
)
from betahat.design.outcome_sample import select_replaceable_outcomes
from betahat.design.row_filter import SampleStatistics
from betahat.design.sample import Sample
from betahat.design.sample_moments import accumulate_moments, check_identified
from betahat.design.spec import ModelSpec, bind_time_unit, build_column_request
from betahat.errors import BetahatError
from betahat.estimate import LeastSquaresEstimate
from betahat.estimators.common_rows import require_common_variables, restrict_to_common_rows
from betahat.estimators.deferred import ModelResult, get_formula
from betahat.estimators.least_squares import LeastSquares, solve_normal_equations, wrap_least_squares
from betahat.estimators.multiple_outcomes import fit_multiple_outcomes
from betahat.estimators.pipeline import FitResult, check_confidence_level, check_streaming, compute_covariance
from betahat.formula.model import Formula
from betahat.formula.nodes import Node
from betahat.io.source import ColumnRole, Source, select_execution_mode
from betahat.linalg.moments import Moments
lazy from betahat.fixed_effects.absorbed_effects import AbsorbedEffects, absorb_fixed_effects, select_absorbed_columns

MIN_SHARED_OUTCOMES = 8
"""Fewer outcomes with one right side gain more from a pass that they share with other models."""
SHARED_COLUMNS = 64
"""A pass is quadratic in its column count, so above this count models share one only if most columns are common."""


class _SharedMoments(NamedTuple):
    """The result of one pass over the union of the columns of several models."""

    sample: Sample
    moments: Moments
    effects: AbsorbedEffects | None = None


def fit_multiple_models(
    estimator: LeastSquares,
    specs: Sequence[ModelSpec],
    source: Source,
    covariance_estimator: CovarianceEstimator,
    level: float,
    *,
    common_sample: bool,
) -> list[ModelResult]:
    """Run the steps of `fit_model` that follow parsing for `specs`, which differ only in their formulas."""
    check_confidence_level(level)
    if common_sample:
        specs = require_common_variables(specs)
    specs = [bind_time_unit(covariance_estimator.add_required_columns(spec), source) for spec in specs]
    distinct_specs = [*{spec.formula: spec for spec in specs}.values()]
    if source.is_streamed:
        column_request = {name: role for spec in distinct_specs for name, role in build_column_request(spec).items()}
        source = select_execution_mode(source, column_request)
    results: dict[Formula, ModelResult] = {}
    for outcome_specs in () if common_sample else _group_by_right_side(distinct_specs):
        # After an error, the remaining models are fitted below, where the error names its formula.
        with suppress(BetahatError):
            for result in fit_multiple_outcomes(estimator, outcome_specs, source, covariance_estimator, level):
                results[get_formula(result)] = result
    if remaining_specs := [spec for spec in distinct_specs if spec.formula not in results]:
        for result in _fit_batches(estimator, remaining_specs, source, covariance_estimator, level, common_sample):
            results[get_formula(result)] = result
    return [results[spec.formula] for spec in specs]


def _group_by_right_side(specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
    """Return the groups of models that gain most from sharing their right side, rather than only their columns."""
    groups: dict[object, list[ModelSpec]] = {}
    for spec in specs:
        formula = spec.formula
        key = (formula.terms, formula.has_intercept, formula.absorbed, formula.endogenous, formula.instruments)
        groups.setdefault(key, []).append(spec)
    min_size = 2 if len(groups) == 1 else MIN_SHARED_OUTCOMES
    selections = (select_replaceable_outcomes(members) for members in groups.values() if len(members) >= min_size)
    return [members for members in selections if len(members) >= min_size and not has_data_dependent_rows(members[0])]


def _fit_batches(
    estimator: LeastSquares,
    specs: Sequence[ModelSpec],
    source: Source,
    covariance_estimator: CovarianceEstimator,
    level: float,
    common_sample: bool,
) -> Iterator[FitResult]:
    batches = [load_joint_samples(batch, source) for batch in _group_compatible_specs(specs)]
    check_streaming(batches[0][0], covariance_estimator)
    regressions = _solve_batches(estimator, batches)
    while common_sample and len({regression.sample_statistics.used_count for regression in regressions}) > 1:
        batches = restrict_to_common_rows(batches, regressions)
        regressions = _solve_batches(estimator, batches)
    for estimate in map(wrap_least_squares, regressions):
        with _prefix_errors_with_formula(estimate.spec):
            unverified_estimate = estimate.replace_sample(estimate.sample.skip_verification())
            covariance = compute_covariance(covariance_estimator, unverified_estimate)
        yield FitResult(estimate, estimator, covariance, covariance_estimator, level)


def _group_compatible_specs(specs: Sequence[ModelSpec]) -> list[list[ModelSpec]]:
    """Group the models that absorb the same effects and read their common columns in the same roles."""
    batches: list[tuple[dict[str, ColumnRole], list[ModelSpec]]] = []
    for spec in specs:
        request = build_column_request(spec)
        for batch_request, members in batches:
            if (
                members[0].formula.absorbed == spec.formula.absorbed
                and all(batch_request.get(name, role) == role for name, role in request.items())
                and len(batch_request.keys() | request.keys())
                <= max(SHARED_COLUMNS, 1.5 * len(request), len(batch_request))
                and not (has_data_dependent_rows(spec) or has_data_dependent_rows(members[0]))
            ):
                batch_request.update(request)
                members.append(spec)
                break
        else:
            batches.append((dict(request), [spec]))
    return [members for _, members in batches]


def _solve_batches(estimator: LeastSquares, batches: Sequence[Sequence[Sample]]) -> list[LeastSquaresEstimate]:
    return [estimate for batch in batches for estimate in _solve_batch(estimator, batch)]


def _solve_batch(estimator: LeastSquares, samples: Sequence[Sample]) -> list[LeastSquaresEstimate]:
    """Solve compatible models. They use the same rows if they need the same incomplete variables."""
    if len(samples) == 1:
        return [_solve_separately(estimator, samples[0])]
    # Without fixed effects a pass costs little more than a search for missing values, so it is tried first.
    has_effects = bool(samples[0].design.spec.formula.absorbed)
    shared = None if has_effects else _accumulate_shared_moments(estimator, samples)
    if shared is None or cast(SampleStatistics, shared.sample.statistics).dropped:
        if len(groups := _group_by_missing_values(samples)) > 1:
            return _solve_batches(estimator, groups)
        shared = _accumulate_shared_moments(estimator, samples) if has_effects else shared
    return [
        _solve_from_shared_moments(shared, sample) if shared else _solve_separately(estimator, sample)
        for sample in samples
    ]


def _accumulate_shared_moments(estimator: LeastSquares, samples: Sequence[Sample]) -> _SharedMoments | None:
    """Return None if the shared pass fails. Each model is then solved separately, and raises its own error."""
    joint_sample = merge_samples(samples)
    fit_encodings = partial(fit_joint_encodings, samples)
    with suppress(BetahatError):
        if not joint_sample.design.spec.formula.absorbed:
            return _SharedMoments(*accumulate_moments(fit_encodings(joint_sample)))
        return _SharedMoments(*absorb_fixed_effects(joint_sample, estimator.singletons == "drop", fit_encodings))
    return None


def _group_by_missing_values(samples: Sequence[Sample]) -> list[list[Sample]]:
    groups: dict[frozenset[Node], list[Sample]] = {}
    try:
        incomplete_values = find_incomplete_expressions(merge_samples(samples))
    except BetahatError:
        return [[sample] for sample in samples]
    for sample in samples:
        groups.setdefault(frozenset(incomplete_values.intersection(list_required_expressions(sample))), []).append(
            sample
        )
    return [*groups.values()]


def _solve_separately(estimator: LeastSquares, sample: Sample) -> LeastSquaresEstimate:
    with _prefix_errors_with_formula(sample.design.spec):
        return estimator.solve_sample(sample)


def _solve_from_shared_moments(shared: _SharedMoments, sample: Sample) -> LeastSquaresEstimate:
    joint_sample, moments, effects = shared
    with _prefix_errors_with_formula(sample.design.spec):
        sample, columns = extract_model_sample(joint_sample, sample)
        check_identified(layout := sample.design.layout)
        if effects:
            sample, effects = select_absorbed_columns(joint_sample, effects, sample, columns.tolist())
        sample = sample._replace(statistics=joint_sample.statistics, verify=joint_sample.verify_unchanged)
        shift = moments.shift[columns[(columns > 0) & (columns <= len(moments.shift))] - 1]
        moments = moments._replace(shift=shift, gram=moments.gram[np.ix_(columns, columns)])
        solution = solve_normal_equations(sample.skip_verification(), moments, layout.roles)
        return LeastSquaresEstimate(sample, moments, layout.roles, solution, layout.outcome, layout.regressors, effects)


@contextmanager
def _prefix_errors_with_formula(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except BetahatError as error:
        raise BetahatError(f"In {spec.formula.text[:200]!r}: {error}") from error
