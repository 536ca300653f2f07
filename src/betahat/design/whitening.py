"""The transformation of generalised least squares, after which the errors are uncorrelated with variances σ²/w."""

from typing import NamedTuple, Protocol

import numpy as np

from betahat.design.partition import RowRange
from betahat.kernels.arrays import Floats
from betahat.kernels.double_double import Matrix
from betahat.linalg.block import Block


class ErrorModel(Protocol):
    """An estimated covariance structure of the errors. It must be picklable."""

    def whiten_columns(self, columns: Floats, block: Block, rows: RowRange) -> Floats:
        """Transform `columns`, of shape (variables, rows of `block`). It may overwrite them."""


class WhiteningTransform(NamedTuple):
    """Replaces a block of Z by [1, whitened Z @ `coordinates`]. The whitened constant is among the latter columns."""

    coordinates: Matrix
    error_model: ErrorModel

    def transform_block(self, block: Block, rows: RowRange) -> Block:
        parts = []
        for chunk in block.iter_chunks(4 * block.column_count):  # so that the temporaries fit the cache
            chunk_rows = rows._replace(start=chunk.row_slice.start, stop=chunk.row_slice.stop)
            parts.append(self.error_model.whiten_columns(chunk.multiply_matrix(self.coordinates), chunk, chunk_rows))
        columns = np.hstack(parts)
        return block._replace(dense=list(columns), shift=np.zeros(len(columns)), sparse=(), low=())
