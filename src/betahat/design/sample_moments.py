"""The first pass over a sample: its moments, with the checks that precede every solve."""

from itertools import zip_longest

from betahat.design.encoding import check_rows_remain
from betahat.design.layout import ColumnLayout
from betahat.design.sample import Sample
from betahat.errors import BetahatError, format_count
from betahat.linalg.moments import Moments

MIN_SUM_OF_SQUARES = 1e-250
MAX_SUM_OF_SQUARES = 1e250
"""Outside this range, the solver's products may underflow or overflow."""


def accumulate_moments(sample: Sample) -> tuple[Sample, Moments]:
    """Compute Z′WZ. The returned sample has the statistics against which later passes verify the data."""
    check_identified(sample.design.layout)
    moments, statistics = sample.accumulate_moments()
    check_rows_remain(statistics)
    check_float_range(sample, moments)
    return Sample(sample.design, sample.source, sample.partition, statistics, None, sample.is_small_numeric), moments


def check_identified(layout: ColumnLayout) -> None:
    """Check the order condition: at least as many excluded instruments as endogenous regressors."""
    if len(layout.instruments) < len(layout.endogenous):
        raise BetahatError(
            f"The model is not identified: it has {format_count(len(layout.endogenous), 'endogenous regressor')} but "
            f"{format_count(len(layout.instruments), 'instrument')}. Give at least one instrument for each."
        )


def check_float_range(sample: Sample, moments: Moments) -> None:
    """Raise an error that names the first column whose sum of squares is too small or too large."""
    sums_of_squares = moments.gram.diagonal().tolist()
    if min(sums_of_squares) > MIN_SUM_OF_SQUARES and sum(sums_of_squares) < MAX_SUM_OF_SQUARES:
        return
    shifts = [0.0, *moments.shift]
    for column, (sum_of_squares, shift) in enumerate(zip_longest(sums_of_squares, shifts, fillvalue=0.0)):
        has_underflowed = sum_of_squares == 0 and 0 < abs(shift) < MIN_SUM_OF_SQUARES**0.5
        is_too_small = has_underflowed or 0 < sum_of_squares < MIN_SUM_OF_SQUARES
        if is_too_small or not sum_of_squares < MAX_SUM_OF_SQUARES:
            name = sample.design.layout.list_columns()[column].name if column else "the weights"
            raise build_float_range_error(name, is_too_small)


def build_float_range_error(name: str, is_too_small: bool) -> BetahatError:
    size = "small" if is_too_small else "large"
    return BetahatError(f"The values of {name} are too {size} to square in floating point. Rescale them.")
