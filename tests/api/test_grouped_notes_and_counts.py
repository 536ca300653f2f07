"""Grouped results include the reader's notes, and count observations beyond the range of int64."""

import numpy as np
import polars as pl
import pytest
from streaming import write_partition_files
from support import assert_allclose

import betahat as bh


@pytest.fixture
def panel():
    firm, year = np.indices((6, 5)).reshape(2, -1)
    y, x = np.random.default_rng(0).normal(size=(2, 30))
    return pl.DataFrame({"y": y, "x": x, "firm": firm, "year": year})


def test_notes_include_those_of_the_reader(panel, tmp_path):
    path = tmp_path / "panel.csv"
    path.write_text(f"Annual returns\n\n{panel.write_csv()}\nSource: annual reports\n")
    reader_notes = bh.ols("y ~ x", path).notes
    assert reader_notes
    assert set(reader_notes) <= set(bh.ols_by("y ~ x", path, "firm").notes)
    assert set(reader_notes) <= set(bh.rolling("y ~ x", path, 3, time="year", unit="firm").notes)
    assert set(reader_notes) <= set(bh.fama_macbeth("y ~ x", path, time="year").notes)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("weight", "dtype"), [(2.0**40, pl.Int64), (2.0**61, pl.Float64), (2.0**70, pl.Float64)])
def test_group_counts_do_not_overflow_with_large_frequency_weights(panel, weight, dtype, stream, tmp_path):
    data = panel.with_columns(count=pl.when(firm=0).then(weight).otherwise(3.0)).sort("year")
    source = {"data": write_partition_files(data, tmp_path), "stream": True} if stream else {"data": data}
    fits = bh.ols_by("y ~ x", by="firm", frequency_weights="count", **source)
    assert fits.glance()["nobs"].dtype == dtype
    assert fits.glance()["nobs"].to_list() == [5 * weight, *[15] * 5]
    assert fits.glance()["df_residual"].to_list() == [5 * weight - 2, *[13] * 5]
    unweighted = bh.ols("y ~ x", panel.filter(firm=0))
    assert_allclose(fits.std_error["x"][0], unweighted.std_error["x"] * (3 / (5 * weight - 2)) ** 0.5)


@pytest.mark.parametrize("vcov", [None, "HC1"])
def test_window_counts_do_not_overflow_with_large_frequency_weights(panel, vcov):
    data = panel.filter(firm=0).with_columns(count=2.0**62)
    windows = bh.rolling("y ~ x", data, 3, time="year", frequency_weights="count", vcov=vcov)
    assert windows.glance()["nobs"].to_list() == [rows * 2.0**62 for rows in (1, 2, 3, 3, 3)]
    assert windows.std_error["x"][-1] > 0
