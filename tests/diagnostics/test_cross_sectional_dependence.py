"""Pesaran's CD test against its definition, pair by pair."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from support import assert_allclose, load_wooldridge

import betahat as bh


def get_cd_row(fit):
    return fit.diagnostics().row(by_predicate=pl.col("test") == "Pesaran CD", named=True)


@pytest.mark.parametrize("min_pattern_units", [1, 8, 1000])
@pytest.mark.parametrize("chunk_elements", [9, 1 << 20])
def test_statistic_omits_the_pairs_without_a_correlation(chunk_elements, min_pattern_units, monkeypatch):
    """Some firms have one year, and some have constant residuals."""
    monkeypatch.setattr("betahat.diagnostics.cross_sectional_dependence.CHUNK_ELEMENTS", chunk_elements)
    monkeypatch.setattr("betahat.diagnostics.cross_sectional_dependence.MIN_PATTERN_UNITS", min_pattern_units)
    data = load_wooldridge("jtrain")[:180].filter(pl.int_range(pl.len()) % 7 > 0)
    fit = bh.ols("hrsemp ~ grant | fcode", data, unit="fcode", time="year", singletons="keep")
    table = data.with_columns(u=fit.residuals).pivot("year", index="fcode", values="u").drop("fcode").to_numpy()
    terms = []
    for pair in map(np.array, combinations(table, 2)):
        common = pair[:, np.isfinite(pair).all(0)]
        if common.size and np.ptp(common, axis=1).min() > 1e-9:
            terms.append(np.sqrt(common.shape[1]) * np.corrcoef(common)[0, 1])
    assert_allclose(get_cd_row(fit)["statistic"], sum(terms) / np.sqrt(len(terms)), 1e-7)


def test_requests_past_a_limit_are_skipped(monkeypatch):
    fit = bh.ols("hrsemp ~ grant", load_wooldridge("jtrain"), unit="fcode", time="year")
    monkeypatch.setattr("betahat.limits.DEPENDENCE_OPERATIONS", 1)
    assert get_cd_row(fit)["note"].startswith("skipped: the units have too many different sets of periods")
    monkeypatch.setattr("betahat.limits.DEPENDENCE_ELEMENTS", 10)
    assert get_cd_row(fit)["note"] == "skipped: units × periods exceeds 10"
