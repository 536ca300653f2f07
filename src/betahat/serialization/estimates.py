"""Serialization of an estimate. For any method, it describes the linear system that `betahat.estimate` defines.

The arrays are indexed by "columns". Loading matches the columns by name, so a release may change their order in Z.
With Z the columns minus their "shift" (null for none), and θ coordinates in which the regressors are orthonormal:

- Z @ "residual" are the residuals, and Z @ "orthonormal" @ "theta" the fitted values minus the outcome's shift.
- Z @ "instrumented" is the projection of Z @ "orthonormal" on the instruments.
- A coefficient's derivative by θ is its row of "orthonormal"; that of the intercept is "intercept".
- "constant" is the θ that gives a column of ones, normalised to length 1.
- Each element of "aliases" is a dropped column, with the linear combination of the columns that is zero.
- "gram" is Z′WZ at the shift of "moments".
- "estimator" is null for least squares, whose method and counts follow from the other keys. Otherwise,
  "statistics" has every column of `glance`. With a "link", the residuals and the outcome are the working ones.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.estimate import ErrorVariance, Estimate, LeastSquaresEstimate, Predictor, ScoreModel, WaldFunction
from betahat.estimators.least_squares import wrap_least_squares
from betahat.kernels.arrays import Floats
from betahat.kernels.double_double import round_to_float64
from betahat.linalg.moments import Moments
from betahat.linalg.solution import LeastSquaresSolution
from betahat.serialization.effects import deserialize_effects, serialize_effects
from betahat.serialization.models import deserialize_sample, serialize_sample
from betahat.serialization.numbers import (
    JsonObject,
    deserialize_array,
    deserialize_matrix,
    deserialize_number,
    deserialize_strings,
    serialize_array,
    serialize_number,
)
lazy from betahat.estimators.glm.families import LINKS


def serialize_estimate(estimate: Estimate) -> JsonObject:
    solution = estimate.solution
    moments = estimate.moments
    columns = estimate.sample.design.layout.list_columns()
    return {
        **serialize_sample(estimate.sample, estimate.sample_statistics),
        "columns": [column.name for column in columns],
        "terms": [[regressor.name, regressor.column] for regressor in estimate.regressors],
        "coefficients": serialize_array(solution.coefficients),
        "kept": solution.kept.tolist(),
        "aliases": [[int(column), serialize_array(alias)] for column, alias in solution.aliases.items()],
        "ss_residual": serialize_array(solution.ss_residual),
        "ss_explained": serialize_array(solution.ss_explained),
        "ss_total": serialize_array(solution.ss_total),
        "shift": _serialize_shift(solution.shift, len(columns)),
        "residual": serialize_array(solution.residual),
        "theta": serialize_array(solution.theta),
        "constant": serialize_array(solution.constant),
        "intercept": serialize_array(solution.to_coefficients[0]),
        "orthonormal": serialize_array(solution.regressors),
        "instrumented": serialize_array(solution.basis) if estimate.is_instrumented else None,
        "moments": {
            "shift": _serialize_shift(moments.shift, len(columns)),
            "gram": serialize_array(moments.gram),
            "log_weights": serialize_array(moments.log_weights),
        },
        "effects": None if estimate.effects is None else serialize_effects(estimate),
        "estimator": None if estimate.least_squares else _serialize_estimator(estimate),
    }


def deserialize_estimate(fields: JsonObject, statistics: Mapping[str, float]) -> Estimate:
    """Restore the estimate. Unless it is least squares, its columns of `glance` are the saved `statistics`."""
    sample = deserialize_sample(fields)
    column_names = [column.name for column in sample.design.layout.list_columns()]
    saved_indices = _match_saved_columns(column_names, fields["columns"])
    system = _deserialize_linear_system(fields, sample, saved_indices)
    estimator_fields = fields["estimator"]
    if estimator_fields is None:
        return wrap_least_squares(system)
    scores = ScoreModel(
        sample=system.sample,
        solution=system.solution,
        regressors=system.regressors,
        effects=system.effects,
        total_weight=float(estimator_fields["total_weight"]),
        rank=int(estimator_fields["rank"]),
        df_residual=int(estimator_fields["df_residual"]),
        dispersion=deserialize_number(estimator_fields["dispersion"]),
        is_instrumented=fields["instrumented"] is not None,
        is_asymptotic=bool(estimator_fields["asymptotic"]),
    )
    link = None if estimator_fields["link"] is None else LINKS[estimator_fields["link"]]
    error_variance = None
    if (variance_fields := estimator_fields["error_variance"]) is not None:
        log_scale = _deserialize_by_column(variance_fields["log_scale"], saved_indices)
        error_variance = ErrorVariance(log_scale, float(variance_fields["unit_variance"]))
    return Estimate(
        method=str(estimator_fields["method"]),
        scores=scores,
        predictor=Predictor(system.solution, link, error_variance=error_variance),
        moments=system.moments,
        compute_statistics=partial(_get_saved_statistics, statistics),
        notes=deserialize_strings(estimator_fields["notes"]),
        response_mean=float(estimator_fields["outcome_mean"]),
    )


def _serialize_estimator(estimate: Estimate) -> JsonObject:
    scores = estimate.scores
    estimate.predictor.require_link_derivatives("save()")
    link = estimate.predictor.link
    if link is not None and LINKS.get(link.name) != link:
        raise BetahatError(
            f"A fit with the user-defined link {type(link).__name__} cannot be saved. Pickle it instead."
        )
    variance_fields = None
    if (variance := estimate.predictor.error_variance) is not None:
        variance_fields = {
            "log_scale": serialize_array(variance.log_scale),
            "unit_variance": serialize_array(variance.unit_variance),
        }
    return {
        "method": estimate.method,
        "link": None if link is None else link.name,
        "asymptotic": scores.is_asymptotic,
        "outcome_mean": serialize_array(estimate.outcome_mean),
        "total_weight": serialize_array(scores.total_weight),
        "rank": int(scores.rank),
        "df_residual": int(scores.df_residual),
        "dispersion": serialize_number(scores.dispersion),
        "error_variance": variance_fields,
        "notes": list(estimate.notes),
    }


def _get_saved_statistics(
    statistics: Mapping[str, float], estimate: Estimate, run_wald_test: WaldFunction
) -> Mapping[str, float]:
    return statistics


def _deserialize_linear_system(fields: JsonObject, sample: Sample, saved_indices: list[int]) -> LeastSquaresEstimate:
    layout = sample.design.layout
    solution = _deserialize_solution(fields, saved_indices)
    regressors_by_saved_index = {saved_indices[regressor.column]: regressor for regressor in layout.regressors}
    effects = None
    if effect_terms := sample.design.spec.formula.absorbed:
        effects = deserialize_effects(fields["effects"], effect_terms, saved_indices, solution)
    return LeastSquaresEstimate(
        sample=sample,
        moments=_deserialize_moments(fields["moments"], saved_indices),
        roles=layout.roles,
        solution=solution,
        outcome=layout.outcome,
        regressors=tuple(regressors_by_saved_index[index]._replace(name=str(name)) for name, index in fields["terms"]),
        effects=effects,
    )


def _deserialize_solution(fields: JsonObject, saved_indices: list[int]) -> LeastSquaresSolution:
    parameter_count = len(fields["theta"])
    column_by_saved_index = np.argsort(saved_indices).tolist()
    regressors = _deserialize_by_column(fields["orthonormal"], saved_indices, parameter_count)
    basis = regressors
    if fields["instrumented"] is not None:
        basis = _deserialize_by_column(fields["instrumented"], saved_indices, parameter_count)
    to_coefficients = np.array(round_to_float64(regressors))
    to_coefficients[0] = deserialize_array(fields["intercept"], parameter_count)
    return LeastSquaresSolution(
        shift=_deserialize_shift(fields["shift"], saved_indices),
        coefficients=_deserialize_by_column(fields["coefficients"], saved_indices),
        to_coefficients=to_coefficients,
        theta=deserialize_array(fields["theta"], parameter_count),
        regressors=regressors,
        basis=basis,
        residual=_deserialize_by_column(fields["residual"], saved_indices),
        kept=np.array([column_by_saved_index[index] for index in fields["kept"]], np.intp),
        aliases={
            column_by_saved_index[index]: _deserialize_by_column(alias, saved_indices)
            for index, alias in fields["aliases"]
        },
        constant=None if fields["constant"] is None else deserialize_array(fields["constant"], parameter_count),
        ss_residual=float(fields["ss_residual"]),
        ss_explained=float(fields["ss_explained"]),
        ss_total=float(fields["ss_total"]),
    )


def _deserialize_moments(fields: JsonObject, saved_indices: list[int]) -> Moments:
    gram = _deserialize_by_column(fields["gram"], saved_indices, len(saved_indices))
    return Moments(
        shift=_deserialize_shift(fields["shift"], saved_indices),
        gram=gram[:, saved_indices],
        log_weights=float(fields["log_weights"]),
    )


def _deserialize_by_column(values: Any, saved_indices: list[int], *trailing_shape: int) -> Any:
    """Return an array whose first axis is reordered from the saved columns to the columns of Z."""
    return deserialize_matrix(values, len(saved_indices), *trailing_shape)[saved_indices]


def _serialize_shift(shift: Floats, column_count: int) -> list[float | None]:
    """Return one entry for each column of Z, with None for the constant and for the trailing sparse columns."""
    sparse_count = column_count - len(shift) - 1
    return [None, *serialize_array(shift), *[None] * sparse_count]


def _deserialize_shift(values: Sequence[Any], saved_indices: list[int]) -> Floats:
    shift: Floats = deserialize_array([values[index] for index in saved_indices if values[index] is not None], None)
    return shift


def _match_saved_columns(column_names: Sequence[str], saved_names: Sequence[str]) -> list[int]:
    """Return the index in `saved_names` of each of `column_names`."""
    index_by_key = {key: index for index, key in enumerate(_enumerate_duplicate_names(saved_names))}
    saved_indices = [index_by_key[key] for key in _enumerate_duplicate_names(column_names)]
    if len(saved_indices) != len(saved_names):
        raise ValueError(f"it has {len(saved_names)} columns, but its formula has {len(saved_indices)}")
    return saved_indices


def _enumerate_duplicate_names(names: Iterable[str]) -> list[tuple[str, int]]:
    """Pair each name with its number of earlier occurrences. A data column may be named like a dummy, "a[b]"."""
    occurrence_counts = Counter[str]()
    keys = []
    for name in names:
        keys.append((name, occurrence_counts[name]))
        occurrence_counts[name] += 1
    return keys
