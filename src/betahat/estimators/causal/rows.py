"""Load all rows of a sample as one dense block, for the designs that sort or reshape them."""

import numpy as np

from betahat import limits
from betahat.design.blocks import to_dense_block
from betahat.design.encoding import check_rows_remain, fit_encodings
from betahat.design.row_filter import filter_block
from betahat.design.sample import Sample
from betahat.linalg.block import Block
from betahat.linalg.moments import NO_SHIFT


@np.errstate(all="ignore")
def load_dense_block(sample: Sample, operation: str) -> tuple[Sample, Block]:
    """Return `sample` with its encodings and statistics, and its rows. The block's columns may be views of the data.

    Raises:
        BetahatError: If `sample` is a stream, has no usable row, or is too large. The message names `operation`.
    """
    sample.require_in_memory(operation)
    sample = fit_encodings(sample)
    design = sample.design
    filtered = filter_block(design.spec, design.build_row_filter(), design.kernels, sample.rows)
    check_rows_remain(filtered.statistics)
    element_count = max(sample.partition.row_count, filtered.statistics.nobs) * design.layout.column_count
    remedy = "Pass fewer rows or covariates."
    limits.check_element_count(
        element_count, limits.ROW_ELEMENTS, f"{operation} holds observations × columns in memory", remedy
    )
    return sample._replace(statistics=filtered.statistics), to_dense_block(design.build_block(filtered, NO_SHIFT))
