"""Detect the storage precision of the inputs, which decides whether a tiny residual means collinearity."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import add, or_

import numpy as np

from betahat.design.evaluate import evaluate_expression
from betahat.design.row_filter import FilteredBlock
from betahat.design.sample import Design, Sample
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.backend import KernelBackend
from betahat.linalg.block import Block
from betahat.linalg.factorization import FLOAT32_ROUNDING, FLOAT64_ROUNDING, InputRounding

_PREFIX_ROWS = 1024
_BITS_BEYOND_FLOAT32 = (1 << 29) - 1
_LAST_FLOAT32_BITS = 0xF << 29


def detect_input_rounding(sample: Sample) -> InputRounding:
    design = sample.design

    def compute_atom_gram() -> Floats:
        gram: Floats
        gram, _ = sample.map_reduce(partial(_accumulate_unweighted_gram, design.kernels), add)
        return gram

    flags, _ = sample.map_reduce(partial(_collect_precision_flags, list_input_columns(design)), or_)
    rounding = adjust_rounding_for_dummies(build_input_rounding(design, flags), design, compute_atom_gram)
    return rounding if design.transform is None else design.transform.scale_rounding(rounding)


def list_input_columns(design: Design) -> list[Node]:
    """The data columns from which the numeric variables are computed."""
    return list(dict.fromkeys(column for atom in design.plan.atoms for column in atom.find_column_nodes()))


def classify_float_precision(values: Floats) -> Bools:
    """Return four flags for each value, with shape (4, *values.shape).

    In order: it is fractional; it has more bits than float32; it uses the last bits of float32; it is at least 2^24.
    """
    bits = values.view(np.int64)
    is_fractional = values != np.rint(values)
    is_large = np.abs(values) >= 2**24
    return np.array([is_fractional, bits & _BITS_BEYOND_FLOAT32 != 0, bits & _LAST_FLOAT32_BITS != 0, is_large])


def build_input_rounding(design: Design, precision_flags: Bools) -> InputRounding:
    """Bound the relative rounding error of each atom.

    Args:
        precision_flags: For each of `list_input_columns`, the flags of `classify_float_precision` that any value has.
            The shape is (inputs, 4), or (inputs, 4, regressions) for a batch.
    """
    is_fractional, exceeds_float32, fills_float32, is_large = precision_flags.swapaxes(0, 1)
    # Halves and quarters fit float32 without having been rounded to it, so its last bits must be in use.
    is_float32 = ~exceeds_float32 & fills_float32 & (is_fractional | is_large)
    input_errors = np.where(is_float32, FLOAT32_ROUNDING, FLOAT64_ROUNDING * is_fractional)
    error_by_input = dict(zip(list_input_columns(design), input_errors, strict=True))

    def bound_atom_error(atom: Node) -> Floats:
        if atom in error_by_input:
            return np.asarray(error_by_input[atom])
        errors = (error_by_input[column] for column in atom.find_column_nodes())
        return reduce(np.maximum, errors, np.asarray(FLOAT64_ROUNDING))

    atoms = design.plan.atoms
    atom_indices = {atom: index for index, atom in enumerate(atoms)}
    regressors = design.layout.list_columns()
    powers = np.zeros((len(atoms), len(regressors)))
    is_rounded_input = np.zeros((len(regressors), *precision_flags.shape[2:]), np.bool_)
    for regressor in regressors:
        for atom, power in regressor.powers:
            powers[atom_indices[atom], regressor.column] = power
            is_linear = len(regressor.powers) == power == 1
            is_rounded_input[regressor.column] = is_linear and error_by_input.get(atom, 0) > 0
    return InputRounding(np.array([bound_atom_error(atom) for atom in atoms]), powers, is_rounded_input)


def adjust_rounding_for_dummies(
    rounding: InputRounding, design: Design, compute_gram: Callable[[], Floats]
) -> InputRounding:
    """Refine `rounding` by each atom's dispersion: its standard deviation divided by its root mean square.

    Args:
        compute_gram: Returns the unweighted cross-products of the constant and the plan's atoms. A third axis, if
            present, runs over regressions. It is called only if needed.
    """
    regressors = design.layout.list_columns()
    interactions = [
        regressor for regressor in regressors if regressor.levels and rounding.may_be_rounded[regressor.column].any()
    ]
    if not interactions and not (rounding.relative_errors == FLOAT32_ROUNDING).any():
        return rounding
    gram = compute_gram()
    count = gram[0, 0]
    sums = gram[0, 1:]
    sums_of_squares = gram.diagonal().T[1:]
    dispersions = np.sqrt(np.fmax(1 - sums / count * sums / sums_of_squares, 0))
    is_exact = _is_float32_by_chance(np.sqrt(sums_of_squares / count), dispersions)
    relative = np.where(is_exact, np.minimum(rounding.relative_errors, FLOAT64_ROUNDING), rounding.relative_errors)
    # Centring removes a variable's offset from its own column, but not from its product with a dummy.
    dispersion_by_atom = dict(zip(design.plan.atoms, dispersions, strict=True))
    stored = rounding.may_be_rounded.astype(np.float64)
    for regressor in interactions:
        ((atom, _),) = regressor.powers
        stored[regressor.column] *= dispersion_by_atom[atom]
    return rounding._replace(relative_errors=relative, may_be_rounded=stored)


def _is_float32_by_chance(magnitudes: Floats, dispersions: Floats) -> Bools:
    """Large values in a narrow range are dates or ids, and a few of them can fit float32 without any rounding.

    From 2^24 that holds for even integers such as 20200102, and from 2^20 for Julian days such as 2459000.75.
    """
    return (magnitudes >= 2**24) & (dispersions < 2**-10) | (magnitudes >= 2**20) & (dispersions < 2**-20)


def _accumulate_unweighted_gram(kernels: KernelBackend, blocks: Iterator[FilteredBlock]) -> Floats:
    def compute_gram(filtered: FilteredBlock) -> Floats:
        block = Block(kernels, 0, filtered.values, np.zeros(len(filtered.values)), keep=filtered.keep)
        return block.compute_gram(block.compute_root_weights())

    return reduce(add, map(compute_gram, blocks))


def _collect_precision_flags(columns: Sequence[Node], blocks: Iterator[FilteredBlock]) -> Bools:
    """For each column, the flags of `classify_float_precision` that any value in the rows used has."""
    flags = np.zeros((len(columns), 4), np.bool_)
    for block in blocks:
        for column_flags, node in zip(flags, columns, strict=True):
            if _is_full_precision(column_flags):
                continue
            values = evaluate_expression(node, block.rows).values
            if values.dtype.kind != "f":
                continue
            for rows in (slice(_PREFIX_ROWS), slice(_PREFIX_ROWS, None)):  # the first rows are usually conclusive
                if len(values[rows]) and not _is_full_precision(column_flags):
                    used_values = values[rows] if block.keep is None else values[rows][block.keep[rows]]
                    column_flags |= classify_float_precision(np.asarray(used_values, np.float64)).any(1)
    return flags


def _is_full_precision(flags: Bools) -> bool:
    """Whether the values are known to be float64 fractions, so that no further value can change the error bound."""
    is_fractional, exceeds_float32, _, _ = flags
    return bool(is_fractional and exceeds_float32)
