"""Starting values from a subsample, which save about half of the passes over a large sample in memory."""

import numpy as np

from betahat.design.partition import Partition
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.estimators.glm.newton import Tolerance, maximize_likelihood
from betahat.estimators.glm.steps import StepSolver
from betahat.estimators.glm.working import Coefficients
from betahat.io.columns import ColumnTable

SUBSAMPLE_STRIDE = 32
MIN_SUBSAMPLE_ROWS = 1 << 13
MIN_ROWS_PER_COLUMN = 200
SUBSAMPLE_TOLERANCE = Tolerance(0.02, 0.3, 0.3)
MAX_SUBSAMPLE_ITERATIONS = 12
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


def fit_subsample(solver: StepSolver) -> Coefficients | None:
    """Return the estimates of one row in `SUBSAMPLE_STRIDE`; None if they do not exist or would be too imprecise."""
    sample = solver.sample
    design = sample.design
    partition = sample.partition
    row_count = partition.row_count // SUBSAMPLE_STRIDE
    is_large = row_count >= max(MIN_SUBSAMPLE_ROWS, MIN_ROWS_PER_COLUMN * design.layout.column_count)
    if not is_large or sample.source.is_streamed or design.spec.formula.absorbed or design.spec.panel.time:
        return None
    steps = np.arange(row_count)
    # The jitter avoids aliasing with the period of a sorted panel.
    indices = ((steps + steps * _INVERSE_GOLDEN_RATIO % 1) * SUBSAMPLE_STRIDE).astype(np.intp)
    columns = design.kernels.map_items(lambda column: column.take_rows(indices), list(partition.columns.values()))
    table = ColumnTable(dict(zip(partition.columns, columns, strict=True)), row_count)
    subsample = Sample(design, sample.source, Partition(table, partition.panel))
    subsample.partition.row_filter_cache = {}
    try:
        subsample = subsample._replace(statistics=subsample.verify_unchanged())
        return maximize_likelihood(StepSolver(subsample, solver.model), SUBSAMPLE_TOLERANCE, MAX_SUBSAMPLE_ITERATIONS)
    except BetahatError:
        return None
