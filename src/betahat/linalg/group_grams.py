"""The Gram matrix Z′WZ of each group of a block's rows."""

from betahat.kernels.arrays import Floats, Ints
from betahat.linalg.block import Block


def add_group_grams(block: Block, codes: Ints, out: Floats) -> None:
    """Add the flattened Gram matrix of the rows with code g to `out[g]`. `block` must have no sparse terms."""
    grams = out.reshape(len(out), block.column_count, block.column_count)
    block.kernels.add_group_grams(block.dense, block.shift, block.get_row_weights(), codes, grams)
