"""Recover the estimates of the absorbed effects, and predict from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from betahat.design.evaluate import evaluate_as_float64, get_group_codes
from betahat.design.groups import combine_masks, to_python_values
from betahat.design.partition import RowRange
from betahat.errors import BetahatError
from betahat.fixed_effects.group_index import match_group_keys
from betahat.fixed_effects.solver.rank import EffectRank
from betahat.fixed_effects.within import WithinTransform
from betahat.forks import needs_polars_threads
from betahat.formula.model import FixedEffectTerm, format_key_label
from betahat.kernels.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class EffectEstimates:
    """One effect. The arrays have a row for each key, and a column for the constant and for each slope."""

    keys: Sequence[pl.Series]
    """The groups of the fit in ascending order, followed by those that lost all rows as singletons."""
    values: Floats
    """NaN for the groups that are not in the fit."""
    null_space_vector: Floats | None
    """This effect's part of a random vector v with Dv = 0; None if it is zero. The prediction for a new row d is
    estimable only if d′v = 0."""


def recover_effect_estimates(
    transform: WithinTransform, solver_order: Sequence[int], ranks: EffectRank, combination: Floats
) -> list[EffectEstimates]:
    """Return the coefficients of Z @ `combination` on each effect, in formula order.

    The first effect includes the intercept. Every other is 0 in the first group of each connected component.

    Args:
        solver_order: The position in the formula of each of `transform.effects`.
    """
    generator = np.random.default_rng(0)
    coefficients = transform.coefficients[:, : len(combination) - 1] @ combination[1:]
    null_vector = (
        np.zeros(len(coefficients))
        if ranks.null_space_vector is None
        else ranks.null_space_vector / ranks.null_space_vector.std()
    )
    term_coefficients = iter(transform.split_by_term(coefficients))
    term_null_vectors = iter(transform.split_by_term(null_vector))

    keys = {}
    sort_orders = {}
    values = {}
    null_vectors = {}
    for position, (groups, _, basis) in zip(solver_order, transform.effects, strict=True):
        keys[position] = groups.keys
        sort_orders[position] = _argsort_keys([series[: groups.size] for series in keys[position]])
        values[position] = np.column_stack(
            basis.to_raw_coefficients([next(term_coefficients) for _ in basis.squared_norms])
        )
        # A term whose norm is 0 in a group is not identified there, so any value belongs to the null space.
        null_terms = [
            np.where(norms, next(term_null_vectors), generator.uniform(1, 2, groups.size + 1))
            for norms in basis.squared_norms
        ]
        null_vectors[position] = np.column_stack(basis.to_raw_coefficients(null_terms))

    values[0][:, 0] += transform.shift @ combination[1:]
    for first, second, (first_labels, second_labels), component_count in reversed(ranks.build_spanning_tree()):
        reference_values = np.zeros(component_count + 1)
        descending = sort_orders[second][::-1]  # the last assignment wins, and is that of the first group
        reference_values[second_labels[descending]] = values[second][descending, 0]
        random_offsets = generator.uniform(1, 2, component_count + 1)
        if component_count <= 1:
            random_offsets[:] = 0
        for tables, offsets in ((values, reference_values), (null_vectors, random_offsets)):
            tables[first][:, 0] += offsets[first_labels]
            tables[second][:, 0] -= offsets[second_labels]
    return [
        _build_sorted_estimates(keys[position], sort_orders[position], values[position], null_vectors[position])
        for position in range(len(solver_order))
    ]


def predict_effects(
    terms: Sequence[FixedEffectTerm],
    estimates: Sequence[EffectEstimates],
    rows: RowRange,
    keep: Bools | None,
    is_strict: bool,
) -> Floats:
    """Return the contribution of the effects to the prediction for each row, or NaN if it is not estimable.

    Raises:
        BetahatError: A row in `keep` has a group that is not in the fit, or is not estimable and `is_strict`.
    """
    predictions = np.zeros(rows.row_count)
    null_products = np.zeros(rows.row_count)
    null_magnitudes = np.zeros(rows.row_count)
    for term, effect in zip(terms, estimates, strict=True):
        indices = _find_estimate_indices(term, effect, rows, keep)
        for column, values in enumerate([1.0, *(evaluate_as_float64(node, rows) for node in term.slopes)]):
            predictions += effect.values[indices, column] * values
            if effect.null_space_vector is not None:
                product = effect.null_space_vector[indices, column] * values
                null_products += product
                null_magnitudes += np.abs(product)
    is_nonestimable = (np.abs(null_products) > 1e-6 + 1e-11 * null_magnitudes) & np.isfinite(predictions)
    if keep is not None:
        is_nonestimable &= keep
    if is_strict and is_nonestimable.any():
        raise BetahatError(
            f"Row {rows.start + int(is_nonestimable.argmax()) + 1:,} cannot be predicted: the fitted data do not "
            "connect its groups with one another, or a group-specific slope that it needs is not identified. "
            "Leave the row out, or absorb fewer effects."
        )
    predictions[is_nonestimable] = np.nan
    return predictions


def _find_estimate_indices(
    term: FixedEffectTerm, estimates: EffectEstimates, rows: RowRange, keep: Bools | None
) -> Ints:
    """Return the index of each row's group in `estimates`, or raise an error for an unseen group in `keep`."""
    groups = get_group_codes(term.key, rows)
    index_by_code = rows.partition.get_or_compute(estimates, partial(match_group_keys, estimates.keys, groups))
    indices = index_by_code.take(groups.codes[rows.row_slice])
    is_unseen = combine_masks([indices < 0, keep, None if groups.present is None else groups.present[rows.row_slice]])
    if is_unseen is not None and is_unseen.any():
        row = [rows.start + is_unseen.argmax()]
        level = ", ".join(repr(to_python_values(column.take_rows(row))[0]) for column in groups.columns)
        raise BetahatError(
            f"{format_key_label(term.key)} has the level {level}, which the fit did not see, so it has no estimated "
            "effect. Leave such rows out."
        )
    return indices


@needs_polars_threads
def _argsort_keys(keys: Sequence[pl.Series]) -> Ints:
    if all(series.dtype in (pl.Int32, pl.Int64) for series in keys):  # a query takes longer than sorting these
        return np.lexsort([series.to_numpy() for series in reversed(keys)])
    frame = pl.DataFrame({str(index): series for index, series in enumerate(keys)})
    return frame.select(pl.arg_sort_by(frame.columns)).to_series().to_numpy().astype(np.intp)


def _build_sorted_estimates(
    keys: Sequence[pl.Series], sort_order: Ints, values: Floats, null_vector: Floats
) -> EffectEstimates:
    """Sort the fitted groups by `sort_order`, and append rows for the other `keys`."""
    key_count = len(keys[0])
    key_order = np.append(sort_order, np.arange(len(sort_order), key_count))
    padding = ((0, key_count - len(sort_order)), (0, 0))
    sorted_null_vector = null_vector[sort_order]
    return EffectEstimates(
        [series[key_order] for series in keys],
        np.pad(values[sort_order], padding, constant_values=np.nan),
        np.pad(sorted_null_vector, padding) if sorted_null_vector.any() else None,
    )
