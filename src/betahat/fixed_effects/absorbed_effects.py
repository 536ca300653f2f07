"""Absorb the fixed effects of a model, and describe them to the fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from betahat.design.encoding import fit_encodings, list_fitted_transforms
from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.design.sample_moments import check_identified
from betahat.fixed_effects.demeaning import ColumnTotals, FixedEffects
from betahat.fixed_effects.nesting import find_nested_effects
from betahat.fixed_effects.solver.normal_equations import EffectSolver
from betahat.fixed_effects.structure import index_fixed_effects
from betahat.fixed_effects.within import WithinTransform
from betahat.formula.model import FixedEffectTerm, GroupKey
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.moments import Moments
lazy from betahat.fixed_effects.estimates import EffectEstimates, predict_effects, recover_effect_estimates
lazy from betahat.fixed_effects.solver.leverage import EffectLeverage, build_effect_leverage

RANK_NOTE = (
    "Some of the fixed effects are redundant, but there are too many to count which. They all cost a degree of "
    "freedom, so the standard errors may be slightly too large."
)


@dataclass(frozen=True, eq=False)
class AbsorbedEffects:
    """The `EstimatedEffects` of a fit that has its data: the fixed effects, with their coefficients for each column."""

    terms: Sequence[FixedEffectTerm]
    fixed_effects: FixedEffects
    transform: WithinTransform
    totals: ColumnTotals
    _estimates_cache: dict[bytes, list[EffectEstimates]] = field(default_factory=dict, init=False)

    @property
    def solver(self) -> EffectSolver:
        return self.fixed_effects.solver

    @property
    def sizes(self) -> Sequence[int]:
        return self.solver.group_counts

    @property
    def rank(self) -> int:
        return self.fixed_effects.ranks.rank

    @property
    def notes(self) -> Sequence[str]:
        return () if self.fixed_effects.ranks.is_exact else (RANK_NOTE,)

    @property
    def centered_sums_of_squares(self) -> Floats:
        return self.totals.centered_sums_of_squares

    @property
    def means(self) -> Floats:
        return self.totals.means

    @property
    def explained(self) -> Sequence[int]:
        return [int(column) + 1 for column in np.flatnonzero(self.transform.is_collinear)]

    def find_nested_effects(self, sample: Sample, clusters: Sequence[GroupKey]) -> list[bool]:
        return find_nested_effects(sample, self.fixed_effects.structure, clusters)

    def compute_non_nested_rank(self, sample: Sample, clusters: Sequence[GroupKey]) -> int:
        """The rank without the effects nested in `clusters`. As in fixest, their slopes and a constant still count."""
        is_nested = np.array(self.find_nested_effects(sample, clusters))
        if not is_nested.any():
            return self.rank
        crossed = np.flatnonzero(~is_nested).tolist()
        crossed_rank = self.fixed_effects.ranks.compute_subset_rank(crossed) if crossed else 1
        slope_counts = np.subtract(self.solver.ranks, self.solver.group_counts)
        return min(crossed_rank + int(slope_counts[is_nested].sum()), self.rank)

    def build_leverage_function(self, sample: Sample) -> Callable[[RowRange], Floats]:
        encoding_only = self.transform._replace(coefficients=np.zeros(0))  # workers do not need the coefficients
        return partial(_compute_leverage, encoding_only, build_effect_leverage(self.solver.system))

    def recover_estimates(self, combination: Floats) -> list[EffectEstimates]:
        """The estimates of each effect in the regression of Z @ `combination` on the effects."""
        key = combination.tobytes()
        if key not in self._estimates_cache:
            ranks = self.fixed_effects.ranks
            self._estimates_cache[key] = recover_effect_estimates(self.transform, self.solver.order, ranks, combination)
        return self._estimates_cache[key]

    def predict_effects(
        self, combination: Floats, rows: RowRange, keep: Bools | None, is_strict: bool = True
    ) -> Floats:
        return predict_effects(self.terms, self.recover_estimates(combination), rows, keep, is_strict)


def build_fixed_effects(
    sample: Sample, drop_singletons: bool, encode_sample: Callable[[Sample], Sample] = fit_encodings
) -> tuple[Sample, FixedEffects]:
    """Index the groups and drop the singletons; then `encode_sample` fits the encodings to the remaining rows."""
    design = sample.design
    has_transforms = bool(list_fitted_transforms(design.spec))
    if not (has_transforms or design.plan.factors):  # the encodings do not depend on which rows remain
        sample, structure = index_fixed_effects(encode_sample(sample), drop_singletons)
    else:
        sample, structure = index_fixed_effects(sample, drop_singletons)
        sample = encode_sample(sample)
    if has_transforms:  # their values, which may be missing, are known only now
        unfiltered_sample = sample.replace_design(filters=design.filters)._replace(statistics=None)
        sample, structure = index_fixed_effects(unfiltered_sample, drop_singletons)
    check_identified(sample.design.layout)
    return sample, FixedEffects(structure)


def absorb_fixed_effects(
    sample: Sample, drop_singletons: bool, encode_sample: Callable[[Sample], Sample] = fit_encodings
) -> tuple[Sample, Moments, AbsorbedEffects]:
    """Return the demeaned sample, its moments and the effects. The arguments are those of `build_fixed_effects`."""
    with sample.design.kernels.prevent_blas_contention():
        sample, fixed_effects = build_fixed_effects(sample, drop_singletons, encode_sample)
        sample, transform, moments, totals = fixed_effects.demean_columns(sample)
    fixed_effects.release_solver_memory()
    return sample, moments, AbsorbedEffects(sample.design.spec.formula.absorbed, fixed_effects, transform, totals)


def select_absorbed_columns(
    joint_sample: Sample, effects: AbsorbedEffects, model_sample: Sample, columns: Sequence[int]
) -> tuple[Sample, AbsorbedEffects]:
    """Reuse the demeaning of `joint_sample` for a model whose column j of Z is the joint column `columns[j]`."""
    transform = effects.transform.select_columns(columns)
    indices = np.array(columns[1:]) - 1
    totals = ColumnTotals(effects.means[indices], effects.centered_sums_of_squares[indices])
    model_sample = model_sample.replace_design(filters=joint_sample.design.filters, transform=transform)
    return model_sample, replace(effects, transform=transform, totals=totals)


def _compute_leverage(transform: WithinTransform, leverage: EffectLeverage, rows: RowRange) -> Floats:
    return leverage(transform.build_terms(rows))
