"""Regress every column of Z on the fixed effects D: one pass for D′WZ, and at most one for the residuals' moments."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from betahat import limits
from betahat.design.blocks import to_dense_block
from betahat.design.layout import ColumnLayout
from betahat.design.row_filter import FilteredBlock
from betahat.design.sample import Design, Sample
from betahat.design.sample_moments import accumulate_moments, check_float_range
from betahat.errors import BetahatError
from betahat.fixed_effects.solver.normal_equations import TOLERANCE, EffectSolver
from betahat.fixed_effects.solver.rank import EffectRank, needs_probe
from betahat.fixed_effects.structure import EffectStructure
from betahat.fixed_effects.within import EffectEncoder, WithinTransform
from betahat.kernels.arrays import Bools, Floats
from betahat.linalg.factorization import EXPORT_ROUNDING, FLOAT32_ROUNDING, are_eigenvalues_above
from betahat.linalg.moments import NO_SHIFT, Moments, sum_logarithms
lazy from betahat.design.rounding import detect_input_rounding

SUBTRACTION_ROUNDING = 2.0**-48
"""The rounding error of subtracting the effects, relative to the norm of the original column."""
REFINEMENT_THRESHOLD = 1e-3
"""A column whose norm shrinks below this fraction is demeaned again: the tolerance was relative to its former norm."""
MIN_SUBTRACTED_EIGENVALUE = 1 / 64
"""The share of its sum of squares that every combination of columns must keep for a subtraction to be accurate."""
MIN_OVERLAPPED_ROWS = 50_000
"""Below this, waking another thread takes longer than the work that it would take over."""


class ColumnTotals(NamedTuple):
    """Weighted statistics of the columns of Z after the constant, before demeaning."""

    means: Floats
    centered_sums_of_squares: Floats


class DemeaningResult(NamedTuple):
    sample: Sample
    """Its design applies `transform` to every block."""
    transform: WithinTransform
    moments: Moments
    """The moments of the demeaned columns."""
    totals: ColumnTotals


class _GroupSums(NamedTuple):
    """D′WZ and Z′WZ, for a shifted Z."""

    by_group: Floats
    gram: Floats


class FixedEffects:
    """The absorbed effects of one set of rows and weights. Build it once, and demean any columns of those rows."""

    def __init__(self, structure: EffectStructure, solver: EffectSolver | None = None) -> None:
        self.structure = structure
        self.solver = solver or EffectSolver(structure.cells, structure.kernels)
        self._ranks: EffectRank | None = None

    def reweight(self, weights: Floats) -> FixedEffects:
        """Return the same effects with a new positive weight for each cell, reusing all that weights do not affect."""
        solver = self.solver.reweight(weights)
        return FixedEffects(self.structure._replace(cells=solver.cells), solver)

    @property
    def ranks(self) -> EffectRank:
        """The rank of D. The first solve determines it as a by-product, so read it after demeaning if possible."""
        if self._ranks is None:
            self.solve_normal_equations(self._allocate_table(1), np.zeros(1))
        assert self._ranks is not None
        return self._ranks

    def solve_normal_equations(
        self,
        right_hand_side: Floats,
        sums_of_squares: Floats,
        start: Floats | None = None,
        tolerance: float = TOLERANCE,
    ) -> Floats:
        """Solve D′WD α = D′WZ, and return α.

        Args:
            right_hand_side: D′WZ, with a row for each group of each term. It may be overwritten.
            sums_of_squares: The diagonal of Z′WZ, to which the convergence tolerance is relative.
        """
        column_count = len(sums_of_squares)
        has_probe = self._needs_rank_probe
        if has_probe and right_hand_side.shape[1] == column_count:
            padded = self._allocate_table(column_count)
            padded[:, :column_count] = right_hand_side
            right_hand_side = padded
        coefficients = self.solver.solve_normal_equations(right_hand_side, sums_of_squares, has_probe, start, tolerance)
        if self._ranks is None:
            self._ranks = EffectRank(self.solver, coefficients[:, column_count] if has_probe else None)
        return coefficients

    def demean_columns(
        self, sample: Sample, start: Floats | None = None, tolerance: float = TOLERANCE, outcome_count: int = 1
    ) -> DemeaningResult:
        """Remove the effects from every column of `sample`, which must have the rows and weights of `structure`.

        `start` and `tolerance` are those of `EffectSolver.solve_normal_equations`. The first `outcome_count` columns
        are the outcomes of separate models, so the moments between them are arbitrary.
        """
        transform = self.build_initial_transform(sample.design)
        sample, group_sums = self._sum_groups_and_prepare_solver(sample, transform)
        raw_moments = Moments(transform.shift, group_sums.gram)
        check_float_range(sample, raw_moments)

        total_weight = group_sums.gram[0, 0]
        shifted_squares = group_sums.gram.diagonal()[1:]
        centered_squares = (shifted_squares - group_sums.gram[0, 1:] ** 2 / total_weight).clip(0)
        totals = ColumnTotals(raw_moments.means, centered_squares)
        centered_norms = np.sqrt(centered_squares)
        raw_norms = np.hypot(centered_norms, totals.means * np.sqrt(total_weight))
        solver_tolerance = tolerance if len(self.solver.order) > 1 else 0.0  # one effect has a closed form
        input_norms = np.sqrt(shifted_squares)
        noise_floor = SUBTRACTION_ROUNDING * raw_norms + solver_tolerance * input_norms

        saved_sums = group_sums._replace(by_group=group_sums.by_group.copy())
        coefficients = self.solve_normal_equations(group_sums.by_group, shifted_squares, start, tolerance)
        transform = transform._replace(coefficients=coefficients)
        moments = (
            self._subtract_explained_moments(saved_sums, coefficients, outcome_count)
            if not sample.source.is_streamed and solver_tolerance <= TOLERANCE
            else None
        )
        if moments is None:
            sample, moments, residual_norms = _accumulate_demeaned_moments(sample, transform)
        else:
            residual_norms = np.sqrt(moments.gram.diagonal()[1:])
        if ((residual_norms < REFINEMENT_THRESHOLD * input_norms) & (residual_norms > noise_floor)).any():
            input_norms = residual_norms
            _, group_sums = accumulate_group_sums(sample, transform, 0 * transform.shift)
            correction = self.solve_normal_equations(group_sums.by_group, input_norms**2, tolerance=tolerance)
            transform = transform._replace(coefficients=transform.coefficients + correction)
            sample, moments, residual_norms = _accumulate_demeaned_moments(sample, transform)

        # An infinite norm marks a column that is collinear with the effects, and makes its ratios 0.
        exported_norms = np.where(_find_short_decimals(sample.design.layout, self.structure), centered_norms, 0.0)
        is_collinear = residual_norms <= noise_floor
        residual_norms = np.where(is_collinear, np.inf, residual_norms)
        is_collinear |= _find_rounding_only_columns(sample, residual_norms, raw_norms, exported_norms, outcome_count)
        residual_norms = np.where(is_collinear, np.inf, residual_norms)
        transform = transform._replace(
            is_collinear=is_collinear,
            shrinkage=raw_norms / residual_norms,
            centered_shrinkage=exported_norms / residual_norms,
            relative_errors=(SUBTRACTION_ROUNDING * raw_norms + 10 * solver_tolerance * input_norms) / residual_norms,
        )
        moments = _clear_columns(moments, is_collinear)
        return DemeaningResult(sample.replace_design(transform=transform), transform, moments, totals)

    def release_solver_memory(self) -> None:
        """Free the Schur system, which is large. It is rebuilt on demand."""
        del self.solver.system

    def _sum_groups_and_prepare_solver(self, sample: Sample, transform: WithinTransform) -> tuple[Sample, _GroupSums]:
        """A pass over a single block leaves the other cores idle, so the solver is set up meanwhile."""
        sum_groups = partial(accumulate_group_sums, sample, transform, transform.shift)
        is_long = sample.partition.row_count >= MIN_OVERLAPPED_ROWS
        if not (is_long and len(self.solver.order) > 1 and sample.is_single_block):
            return sum_groups()
        tasks: list[Callable[[], Any]] = [sum_groups, self.solver.system.build_products]
        result, _ = self.solver.kernels.map_items(lambda task: task(), tasks)
        return cast(tuple[Sample, _GroupSums], result)

    def _subtract_explained_moments(self, sums: _GroupSums, coefficients: Floats, outcome_count: int) -> Moments | None:
        """Return the moments of the demeaned columns as Z′WZ − Z′WDα, without a pass, or None if that is inaccurate.

        Its error is proportional to the norms of the columns, or to those of their effects if these are larger.
        """
        columns = slice(len(sums.gram) - 1)
        system = self.solver.system
        schur_coefficients = coefficients[system.eliminated_block.size :]
        effect_squares = system.kernels.compute_column_products(
            schur_coefficients, schur_coefficients, system.schur_diagonal
        )
        squares = sums.gram.diagonal()[1:]
        if not squares.all():
            return None
        scales = np.sqrt(squares) * np.maximum(effect_squares[columns] / squares, 1) ** 0.25
        explained = system.kernels.multiply_tables(sums.by_group, coefficients)[columns, columns]
        gram = np.zeros(sums.gram.shape)
        gram[0, 0] = sums.gram[0, 0]
        gram[1:, 1:] = sums.gram[1:, 1:] - (explained + explained.T) / 2
        model_grams = gram[1:, 1:] / scales / scales[:, None]
        if outcome_count > 1:
            indices = np.tile(np.arange(outcome_count - 1, len(squares)), (outcome_count, 1))
            indices[:, 0] = np.arange(outcome_count)
            model_grams = model_grams[indices[:, :, None], indices[:, None]]
        if not are_eigenvalues_above(model_grams, MIN_SUBTRACTED_EIGENVALUE):
            return None
        log_weights = 0.0 if system.weights is None else sum_logarithms(system.weights)
        return Moments(np.zeros(len(squares)), gram, log_weights)

    @property
    def _needs_rank_probe(self) -> bool:
        """Whether the next solve needs an extra column for a random null vector of D, which reveals its rank."""
        return self._ranks is None and needs_probe(self.structure.cells, range(len(self.structure.indexes)))

    @property
    def _parameter_count(self) -> int:
        return sum(block.size for block in self.solver.blocks)

    def _get_table_shape(self, column_count: int) -> tuple[int, int]:
        probe_count = 1 if self._needs_rank_probe else 0
        return self._parameter_count, self.solver.kernels.get_table_width(column_count + probe_count)

    def _allocate_table(self, column_count: int) -> Floats:
        return self.solver.kernels.allocate_table(*self._get_table_shape(column_count))

    def build_initial_transform(self, design: Design) -> WithinTransform:
        """A transformation with zero coefficients, and a shift near the median of each numeric column."""
        column_count = design.layout.column_count - 1
        if column_count * self._parameter_count > limits.EFFECT_ELEMENTS:
            raise BetahatError(
                f"Absorbing {self._parameter_count:,} effects from {column_count:,} columns needs more than "
                f"{limits.EFFECT_ELEMENTS:,} numbers, which is the limit. "
                "Absorb the factors among the regressors too: y ~ x | firm + year."
            )
        terms = design.spec.formula.absorbed
        encoders = [
            EffectEncoder(self.structure.indexes[index], terms[index].slopes, self.solver.bases[index])
            for index in self.solver.order
        ]
        medians = {atom: values[len(values) // 2] for atom, values in self.structure.sampled_values.items()}
        shift = np.zeros(column_count)
        for index, column in enumerate(design.layout.list_columns()[1:]):
            if not column.levels:
                shift[index] = prod(medians.get(atom, 0.0) for atom, power in column.powers for _ in range(power))
        return WithinTransform(
            encoders,
            self.solver.kernels,
            shift,
            coefficients=np.broadcast_to(0.0, self._get_table_shape(column_count)),
            is_collinear=np.zeros(column_count, np.bool_),
            shrinkage=np.ones(column_count),
            centered_shrinkage=np.ones(column_count),
            relative_errors=np.zeros(column_count),
        )


def _accumulate_demeaned_moments(sample: Sample, transform: WithinTransform) -> tuple[Sample, Moments, Floats]:
    """Return the transformed sample, its moments, and the norms of its columns after the constant."""
    sample, moments = accumulate_moments(sample.replace_design(transform=transform))
    sums_of_squares = moments.with_shift(0 * moments.shift).gram.diagonal()[1:]
    return sample, moments, np.sqrt(sums_of_squares.clip(0))


def accumulate_group_sums(sample: Sample, transform: WithinTransform, shift: Floats) -> tuple[Sample, _GroupSums]:
    """Sum Z − `shift` over the groups of `transform`. The returned sample has the statistics of this pass."""
    # Each task allocates its own table of sums, so many groups call for few tasks.
    max_tasks = min(max(sample.partition.row_count // (32 * len(transform.coefficients)), 2), 32)
    sum_blocks = partial(_sum_blocks_by_group, sample.design, transform, shift)
    sums, statistics = sample.map_reduce(sum_blocks, _add_group_sums, max_tasks=max_tasks)
    return sample._replace(statistics=statistics), sums


def _sum_blocks_by_group(
    design: Design, transform: WithinTransform, shift: Floats, blocks: Iterator[FilteredBlock]
) -> _GroupSums:
    sums = transform.kernels.allocate_table(*transform.coefficients.shape)
    gram = np.zeros((len(shift) + 1, len(shift) + 1))
    for filtered in blocks:
        block = to_dense_block(design.build_block(filtered, NO_SHIFT))._replace(shift=shift)
        root_weights = block.compute_root_weights()
        gram += block.compute_gram(root_weights)
        weights = root_weights if block.weights is None else block.weights
        terms = transform.build_terms(filtered.rows)
        transform.kernels.accumulate_group_sums(block.dense, shift, weights, terms, transform.split_by_term(sums))
    return _GroupSums(sums, gram)


def _add_group_sums(first: _GroupSums, second: _GroupSums) -> _GroupSums:
    return _GroupSums(np.add(first.by_group, second.by_group, out=first.by_group), first.gram + second.gram)


def _clear_columns(moments: Moments, is_zeroed: Bools) -> Moments:
    if not is_zeroed.any():
        return moments
    is_retained = np.append(True, ~is_zeroed)
    return Moments(moments.shift * ~is_zeroed, moments.gram * np.outer(is_retained, is_retained), moments.log_weights)


def _find_rounding_only_columns(
    sample: Sample, residual_norms: Floats, raw_norms: Floats, exported_norms: Floats, outcome_count: int
) -> Bools:
    """Mark the regressors whose demeaned values are within the rounding error of storage as float32 or as text."""
    layout = sample.design.layout
    is_outcome = np.arange(layout.column_count - 1) < outcome_count
    residual_norms = np.where(is_outcome, np.inf, residual_norms)
    worst_case_errors = (FLOAT32_ROUNDING + EXPORT_ROUNDING) * layout.roles.degrees[1:] * raw_norms
    if (residual_norms > worst_case_errors).all():
        return np.zeros(len(residual_norms), np.bool_)
    rounding = detect_input_rounding(sample.replace_design(transform=None))
    storage_errors = (rounding.relative_errors @ rounding.powers)[1:] * raw_norms
    export_errors = EXPORT_ROUNDING * rounding.may_be_rounded[1:] * exported_norms
    is_rounding_only: Bools = residual_norms <= np.maximum(storage_errors, export_errors)
    return is_rounding_only


def _find_short_decimals(layout: ColumnLayout, structure: EffectStructure) -> list[bool]:
    """Mark the columns whose variables have at most 10 significant digits, as after an export to text."""
    is_short = {
        atom: all(float(f"{value:.10g}") == value for value in values)
        for atom, values in structure.sampled_values.items()
    }
    return [all(is_short.get(atom) for atom, _ in column.powers) for column in layout.list_columns()[1:]]
