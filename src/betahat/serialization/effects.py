"""Serialization of absorbed fixed effects, with the estimate for each group that predictions require."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import polars as pl

from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.estimate import Estimate
from betahat.fixed_effects.estimates import EffectEstimates, predict_effects
from betahat.formula.model import FixedEffectTerm, GroupKey
from betahat.io.source import NoRowsError
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.double_double import round_to_float64
from betahat.linalg.solution import LeastSquaresSolution
from betahat.serialization.numbers import JsonObject, deserialize_array, deserialize_strings, serialize_array
lazy from betahat.fixed_effects.absorbed_effects import AbsorbedEffects

_KEY_DTYPES: dict[str, pl.DataType] = {
    "text": pl.String(),
    "boolean": pl.Boolean(),
    "days": pl.Date(),
    "milliseconds": pl.Datetime("ms"),
    "microseconds": pl.Datetime("us"),
    "nanoseconds": pl.Datetime("ns"),
    "float16": pl.Float16(),
    "float32": pl.Float32(),
    "float64": pl.Float64(),
    "int8": pl.Int8(),
    "int16": pl.Int16(),
    "int32": pl.Int32(),
    "int64": pl.Int64(),
    "int128": pl.Int128(),
    "uint8": pl.UInt8(),
    "uint16": pl.UInt16(),
    "uint32": pl.UInt32(),
    "uint64": pl.UInt64(),
    "uint128": pl.UInt128(),
}
"""The dtype for each "type" of group keys. Dates and times count from 1970, in UTC if there is a "time_zone"."""


@dataclass(frozen=True, eq=False)
class DeserializedFixedEffects:
    """The `EstimatedEffects` of a loaded fit. Members that need the rows raise NoRowsError."""

    effect_terms: Sequence[FixedEffectTerm]
    estimates_by_combination: Mapping[bytes, list[EffectEstimates]]
    """Keyed by the bytes of each array from `_list_prediction_combinations`."""
    sizes: Sequence[int]
    rank: int
    means: Floats
    centered_sums_of_squares: Floats
    notes: Sequence[str]
    explained: Sequence[int]

    def recover_estimates(self, combination: Floats) -> list[EffectEstimates]:
        return self.estimates_by_combination[combination.tobytes()]

    def predict_effects(
        self, combination: Floats, rows: RowRange, keep: Bools | None, is_strict: bool = True
    ) -> Floats:
        return predict_effects(self.effect_terms, self.recover_estimates(combination), rows, keep, is_strict)

    @property
    def solver(self) -> NoReturn:
        raise NoRowsError

    def find_nested_effects(self, sample: Sample, clusters: Sequence[GroupKey]) -> NoReturn:
        raise NoRowsError

    def compute_non_nested_rank(self, sample: Sample, clusters: Sequence[GroupKey]) -> NoReturn:
        raise NoRowsError

    def build_leverage_function(self, sample: Sample) -> NoReturn:
        raise NoRowsError


def serialize_effects(estimate: Estimate) -> JsonObject:
    effects = estimate.effects
    assert isinstance(effects, DeserializedFixedEffects | AbsorbedEffects)
    combinations = _list_prediction_combinations(estimate.solution)
    estimates_by_effect = zip(*map(effects.recover_estimates, combinations), strict=True)
    return {
        "rank": int(effects.rank),
        # The format includes the constant column, whose mean is 1 and whose centred sum of squares is 0.
        "means": serialize_array(np.append(1, effects.means)),
        "spreads": serialize_array(np.append(0, effects.centered_sums_of_squares)),
        "notes": list(effects.notes),
        "explained": list(effects.explained),
        "groups": [
            _serialize_group_estimates(group_count, estimates)
            for group_count, estimates in zip(effects.sizes, estimates_by_effect, strict=True)
        ],
    }


def deserialize_effects(
    fields: JsonObject,
    effect_terms: Sequence[FixedEffectTerm],
    saved_indices: Sequence[int],
    solution: LeastSquaresSolution,
) -> DeserializedFixedEffects:
    """Restore the absorbed effects. `saved_indices` has the index in the file of each column of Z."""
    estimates_by_effect = [
        _deserialize_group_estimates(group_fields, effect_term)
        for effect_term, group_fields in zip(effect_terms, fields["groups"], strict=True)
    ]
    combinations = _list_prediction_combinations(solution)
    estimates_by_combination = {
        combination.tobytes(): estimates
        for combination, *estimates in zip(combinations, *estimates_by_effect, strict=True)
    }
    nonconstant_indices = saved_indices[1:]
    return DeserializedFixedEffects(
        effect_terms=effect_terms,
        estimates_by_combination=estimates_by_combination,
        sizes=[int(group_fields["size"]) for group_fields in fields["groups"]],
        rank=int(fields["rank"]),
        means=deserialize_array(fields["means"], len(saved_indices))[nonconstant_indices],
        centered_sums_of_squares=deserialize_array(fields["spreads"], len(saved_indices))[nonconstant_indices],
        notes=deserialize_strings(fields["notes"]),
        explained=[saved_indices.index(saved_index) for saved_index in fields["explained"]],
    )


def _list_prediction_combinations(solution: LeastSquaresSolution) -> list[Floats]:
    """Return the linear combinations of Z whose effects a prediction requires.

    The first is the residual. The others are the aliases of the dropped terms, which test a new row's estimability.
    """
    return [round_to_float64(solution.residual), *solution.aliases.values()]


def _serialize_group_estimates(group_count: int, estimates: Sequence[EffectEstimates]) -> JsonObject:
    """Serialize one effect, given its estimates for each of the prediction combinations."""
    residual_estimates, *alias_estimates = estimates
    null_space_vector = residual_estimates.null_space_vector
    return {
        "size": int(group_count),
        "keys": [_serialize_keys(keys) for keys in residual_estimates.keys],
        "estimates": serialize_array(residual_estimates.values.T),
        "aliases": [serialize_array(alias.values.T) for alias in alias_estimates],
        "slack": None if null_space_vector is None else serialize_array(null_space_vector.T),
    }


def _deserialize_group_estimates(fields: JsonObject, effect_term: FixedEffectTerm) -> list[EffectEstimates]:
    """Return the estimates of one effect for each of the prediction combinations."""
    keys = [_deserialize_keys(key_fields) for key_fields in fields["keys"]]
    key_lengths = {len(key_column) for key_column in keys}
    if len(keys) != len(effect_term.key) or len(key_lengths) != 1:
        raise ValueError(f"the keys of the fixed effect {effect_term.label} have an invalid shape")
    saved_shape = (1 + len(effect_term.slopes), key_lengths.pop())
    null_space_vector = None if fields["slack"] is None else deserialize_array(fields["slack"], *saved_shape).T
    return [
        EffectEstimates(keys, deserialize_array(values, *saved_shape).T, null_space_vector)
        for values in (fields["estimates"], *fields["aliases"])
    ]


def _serialize_keys(keys: pl.Series) -> JsonObject:
    if isinstance(keys.dtype, pl.Enum | pl.Categorical):
        keys = keys.cast(pl.String)
    dtype = keys.dtype
    values = serialize_array(keys.to_numpy()) if dtype.is_float() else keys.to_physical().to_list()
    time_zone_fields = {}
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        time_zone_fields = {"time_zone": dtype.time_zone}
        dtype = pl.Datetime(dtype.time_unit)
    type_name = next(name for name, key_dtype in _KEY_DTYPES.items() if key_dtype == dtype)
    return {"type": type_name, "values": values, **time_zone_fields}


def _deserialize_keys(fields: JsonObject) -> pl.Series:
    dtype = _KEY_DTYPES[fields["type"]]
    values = fields["values"]
    if isinstance(dtype, pl.Datetime):
        dtype = pl.Datetime(dtype.time_unit, fields.get("time_zone"))
    if dtype.is_float():
        return pl.Series(deserialize_array(values, None)).cast(dtype)
    if dtype.is_temporal():
        return pl.Series(values, dtype=pl.Int64).cast(dtype)
    return pl.Series(values, dtype=dtype)
