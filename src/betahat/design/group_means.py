"""The encoding of `mean(x, by=g)`: the mean of x in each group, over the rows used."""

from dataclasses import dataclass

import numpy as np

from betahat.design.groups import GroupCodes, Value, to_python_values
from betahat.formula.model import GroupKey
from betahat.kernels.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class GroupMeans:
    key: GroupKey
    """Empty for the overall mean."""
    groups: tuple[list[Value], ...]
    """For each variable of `key`, its value in each group."""
    means: Floats

    def index_by_code(self, groups: GroupCodes) -> Floats:
        """Return the mean for each code of `groups`; NaN for a group that has no row in the fit."""
        mean_by_group = dict(zip(_format_groups(self.groups), self.means.tolist(), strict=True))
        codes = groups.find_observed_codes()
        means = np.full(groups.group_count, np.nan)
        means[codes] = [mean_by_group.get(group, np.nan) for group in _format_groups(decode_groups(groups, codes))]
        return means


def decode_groups(groups: GroupCodes, codes: Ints) -> tuple[list[Value], ...]:
    return tuple(map(to_python_values, groups.decode_keys(codes)))


def compute_means_by_code(values: Floats, weights: Floats, codes: Ints, group_count: int) -> Floats:
    """NaN for a code without rows. The second pass makes the mean of equal values equal to them."""
    totals = np.bincount(codes, weights, group_count)
    with np.errstate(invalid="ignore"):
        means = np.bincount(codes, weights * values, group_count) / totals
        return means + np.bincount(codes, weights * (values - means[codes]), group_count) / totals


def _format_groups(groups: tuple[list[Value], ...]) -> list[tuple[str, ...]]:
    """Groups are compared as text, since new data may store an id in another type."""
    return list(zip(*(map(str, values) for values in groups), strict=True))
