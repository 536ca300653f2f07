"""The fast path for the usual rolling regression: an intercept, a few plain regressors and classical standard errors.

The general solver passes each window through memory many times, which takes far longer than its arithmetic.
"""

from betahat.design.layout import ColumnLayout
from betahat.design.sample_moments import MAX_SUM_OF_SQUARES, MIN_SUM_OF_SQUARES
from betahat.estimators.batched.batch import RegressionBatch
from betahat.estimators.batched.solve import BatchModel
from betahat.kernels.arrays import Floats, Ints
from betahat.kernels.types import FitLimits
from betahat.linalg.batched.windows import RollingWindows
from betahat.linalg.error_bounds import AMPLIFICATION_LIMIT, MAX_FLOAT32_AMPLIFICATION

MAX_WINDOW_ELEMENTS = 1 << 17
"""Rows × columns² of the longest window. The kernel's cumulative sums must fit in the cache."""


def suits_window_kernel(batch: RegressionBatch, layout: ColumnLayout) -> bool:
    """Whether `fit_regular_windows` applies to `batch`."""
    regressions = batch.regressions
    if not isinstance(regressions, RollingWindows) or not regressions.block.kernels.get_batch_kernels():
        return False
    has_slopes = layout.roles.has_intercept and len(layout.regressors) > 1
    if not has_slopes or layout.sparse or layout.roles.degrees.max() > 1:
        return False
    max_length = batch.counts.nobs.max(initial=0)  # an overestimate under frequency weights
    return bool(0 < max_length * layout.column_count**2 <= MAX_WINDOW_ELEMENTS)


def fit_regular_windows(model: BatchModel, windows: RollingWindows, nobs: Ints, first_output: int, out: Floats) -> None:
    """Fill `out` as `BatchKernels.fit_windows` does, with the terms in the order of the output."""
    layout = model.sample.design.layout
    block = windows.block
    kernels = block.kernels.get_batch_kernels()
    assert kernels is not None
    indices = [*(regressor.column for regressor in layout.regressors[1:]), layout.roles.outcome]
    columns = [block.dense[index - 1] for index in indices]
    limits = FitLimits(
        model.min_obs, AMPLIFICATION_LIMIT, MAX_FLOAT32_AMPLIFICATION, MIN_SUM_OF_SQUARES, MAX_SUM_OF_SQUARES
    )
    kernels.fit_windows(columns, block.weights, windows, nobs, limits, first_output, out)
