"""Panel data for the covariance tests."""

import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def panel():
    """An unbalanced, shuffled panel with gaps. Firms are nested in states; z is an instrument for x."""
    rng = np.random.default_rng(5)
    firm, year = np.divmod(rng.permutation(24 * 9)[:170], 9)
    state = firm**2 // 80
    (z, u, v, control) = rng.normal(size=(4, 170))
    x = z + v + 0.5 * u + rng.normal(size=24)[firm]
    y = 0.2 * x + control + u * (1 + np.abs(control)) + rng.normal(size=24)[firm] + rng.normal(size=9)[year]
    return pl.DataFrame(
        {"y": y, "x": x, "z": z, "control": control, "firm": firm, "year": 2000 + year + (year > 4), "state": state}
        | {"w": rng.uniform(0.2, 3, 170), "count": rng.integers(0, 4, 170), "sector": rng.integers(0, 4, 170)}
        | {"lat": rng.uniform(30, 45, 170), "lon": rng.uniform(-110, -80, 170)}
    )
