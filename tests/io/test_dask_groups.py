import pytest
from streaming import write_partition_files
from support import assert_allclose

import betahat as bh


@pytest.mark.parametrize("formula", ["y ~ x + venue", "y ~ x + stamp + I(2 * x)"])
def test_grouped_fits_on_dask_match_in_memory_fits(formula, trades, client, tmp_path):
    options = {"by": ["ticker", "sector"], "vcov": "HC3", "weights": "w"}
    actual = bh.ols_by(formula, write_partition_files(trades, tmp_path), client=client, **options)
    expected = bh.ols_by(formula, trades, **options)
    assert actual.notes == expected.notes
    assert actual.coef["ticker"].equals(expected.coef["ticker"])
    assert_allclose(actual.tidy().select("estimate", "std_error"), expected.tidy().select("estimate", "std_error"))
    assert_allclose(actual.residuals, expected.residuals, atol=1e-10)
