"""The statistics that `skim` computes, and their headings."""

import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from betahat.errors import BetahatError, validate_choice

BRIEF_PERCENTILES = {"min": 0, "median": 50, "max": 100}
PERCENTILES = {"min": 0, "p1": 1, "p5": 5, "p10": 10, "p25": 25, "median": 50}
PERCENTILES |= {"p75": 75, "p90": 90, "p95": 95, "p99": 99, "max": 100}
HEADINGS = {
    "count": "N",
    "missing": "Missing",
    "missing_percent": "Missing %",
    "unique": "Unique",
    "mean": "Mean",
    "sd": "SD",
    "variance": "Variance",
    "sum": "Sum",
    "skewness": "Skewness",
    "kurtosis": "Kurtosis",
    "min": "Min",
    "median": "Median",
    "max": "Max",
    "iqr": "IQR",
    "histogram": "Histogram",
}
_ALIASES = {"n": "count", "nobs": "count", "std": "sd", "var": "variance"}
_PERCENTILE_PATTERN = re.compile(r"p(100|\d\d?(?:\.\d{1,6})?)")


class StatisticRequest(NamedTuple):
    chosen_names: Sequence[str]
    """Empty for the standard layouts."""
    detail: bool
    percentiles: Mapping[str, int | Fraction]

    @property
    def needs_shape(self) -> bool:
        """Whether to compute skewness and kurtosis."""
        return self.detail or "skewness" in self.chosen_names or "kurtosis" in self.chosen_names

    @property
    def needs_unweighted_statistics(self) -> bool:
        """Whether the table shows an extreme, the distinct values or the histogram's bins, which ignore weights."""
        extremes = [name for name, percent in self.percentiles.items() if percent in (0, 100)]
        return any(map(self.includes, ["unique", "histogram", *extremes]))

    def includes(self, name: str) -> bool:
        """Whether the table shows `name`, which must be a statistic of the standard layouts."""
        return not self.chosen_names or name in self.chosen_names


def parse_statistic_request(stats: Sequence[object], detail: bool) -> StatisticRequest:
    """Validate the options `stats` and `detail` of `skim`."""
    if stats and detail:
        raise BetahatError('Pass stats= or detail=True, not both. stats= takes percentiles, such as "p25".')
    names = list(dict.fromkeys(_ALIASES.get(str(name).lower(), str(name).lower()) for name in stats))
    percentiles: dict[str, int | Fraction] = dict(PERCENTILES if detail else BRIEF_PERCENTILES)
    for name in names:
        if match := _PERCENTILE_PATTERN.fullmatch(name):
            percentiles[name] = int(match[1]) if match[1].isdecimal() else Fraction(match[1])
        else:
            validate_choice("stats", name, [*HEADINGS, "p25", "p75"])
    if "iqr" in names:
        percentiles |= {"p25": 25, "p75": 75}
    return StatisticRequest(names, detail, percentiles)
