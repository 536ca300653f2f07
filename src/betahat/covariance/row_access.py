"""Random access to the rows of a sample in memory, for covariances that are not sums over blocks."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from betahat.covariance.score_sums import add_scores_by_group
from betahat.design.row_filter import FilteredBlock, filter_block
from betahat.estimate import ScoreModel, get_score_basis, iter_residual_blocks
from betahat.kernels.arrays import Floats, Ints, allocate_aligned_zeros, round_up
from betahat.kernels.numpy_backend import materialize_block
from betahat.linalg.block import Block, SparseTerm
from betahat.linalg.solution import LeastSquaresSolution


class RandomAccessRows(NamedTuple):
    """All rows as one block. Untransformed columns are not copied, and dummies are stored as codes."""

    block: Block
    solution: LeastSquaresSolution

    def find_used_indices(self) -> Ints:
        return np.arange(self.block.row_count) if self.block.keep is None else np.flatnonzero(self.block.keep)

    def compute_scores(self, indices: Ints) -> Floats:
        """Return weight × residual × row of Z, as columns × `indices`. Multiplying by `get_score_basis` gives θ."""
        chunks = iter_residual_blocks(take_block_rows(self.block, indices), self.solution)
        scores = [_materialize_scores(chunk, residuals) for chunk, residuals in chunks]
        return scores[0] if len(scores) == 1 else np.concatenate(scores, axis=1)

    def build_score_reader(self, order: Ints) -> Callable[[slice], Floats]:
        """Return a function that gives `compute_scores(order[row_slice])`. `order` has the index of every used row.

        Gathering shuffled rows costs a cache miss for each column. Writing their scores to a table in the order of
        `order` costs one for each row, so that is done if the table is no wider than the dense columns.
        """
        block = self.block
        if block.sparse or (order[1:] > order[:-1]).all():
            return lambda row_slice: self.compute_scores(order[row_slice])
        positions = np.zeros(block.row_count, np.int32)
        positions[order] = np.arange(len(order), dtype=np.int32)
        column_count = len(get_score_basis(self.solution))
        table = allocate_aligned_zeros(len(order), round_up(column_count, 4))
        add_scores_by_group(self.solution, block, positions, table)
        return lambda row_slice: table[row_slice, :column_count].T


def take_block_rows(block: Block, indices: Ints) -> Block:
    """Return the rows of `block` at `indices`, all of which must be used rows. Consecutive rows are not copied."""
    row_slice = slice(indices[0], indices[-1] + 1)
    is_consecutive = row_slice.stop - row_slice.start == len(indices) and (indices[1:] > indices[:-1]).all()

    def take_rows(values: Any) -> Any:
        if values is None:
            return None
        return values[row_slice] if is_consecutive else values.take(indices, mode="clip")

    dense = [take_rows(column) for column in block.dense]
    low = [take_rows(column) for column in block.low]
    sparse = [
        SparseTerm(take_rows(term.codes), take_rows(term.values), term.column_count, take_rows(term.low))
        for term in block.sparse
    ]
    return Block(block.kernels, 0, dense, block.shift, sparse, None, take_rows(block.weights), low)


def load_random_access_rows(model: ScoreModel, covariance_name: str) -> RandomAccessRows:
    """Raise BetahatError if the data are streamed, or have changed since the fit."""
    sample = model.sample
    solution = model.solution
    design = sample.design
    sample.require_in_memory(covariance_name)
    filtered, _ = sample.map_reduce(_get_last_block, lambda _, last: last)  # the pass verifies the checksum
    with np.errstate(all="ignore"):
        if filtered.rows.start:
            filtered = filter_block(design.spec, design.build_row_filter(), design.kernels, sample.rows)
        return RandomAccessRows(design.build_block(filtered, solution.shift, solution.is_double_double), solution)


def _get_last_block(filtered_blocks: Iterator[FilteredBlock]) -> FilteredBlock:
    return deque(filtered_blocks, maxlen=1).pop()


def _materialize_scores(block: Block, residuals: Floats) -> Floats:
    row_scales = block.apply_weights(residuals)
    scores = materialize_block(block.dense, block.shift, None)
    scores *= row_scales
    if block.sparse:
        scores = np.pad(scores, ((0, block.column_count - len(scores)), (0, 0)))
        for column_slice, term in block.iter_sparse_terms():
            scores[column_slice.start + term.codes, np.arange(block.row_count)] = term.values * row_scales
    return scores
