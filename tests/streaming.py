"""Helpers that test streaming by splitting a small frame into partition files."""

from itertools import pairwise

import numpy as np
import polars as pl


def write_partition_files(frame, directory, cuts=(0.2, 0.2, 0.7), suffix="parquet"):
    """Write the rows as files split at the fractions `cuts`, alternating the column order, and return their glob.

    Pass it with `stream=True`, because small inputs are otherwise loaded into memory.
    """
    boundaries = [0, *(round(cut * frame.height) for cut in cuts), frame.height]
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        partition = frame[start:stop].select(frame.columns[:: -1 if index % 2 else 1])
        getattr(pl.DataFrame, f"write_{suffix}")(partition, directory / f"part-{index:03}.{suffix}")
    return str(directory / f"part-*.{suffix}")


def assert_equivalent_fits(actual, expected, tolerance=1e-10):
    """Assert equal metadata, and estimates and standard errors within `tolerance` × max(|estimate|, std_error)."""
    assert (actual.terms, actual.nobs, actual.notes) == (expected.terms, expected.nobs, expected.notes)
    actual_values = actual.tidy().select("estimate", "std_error").to_numpy()
    expected_values = expected.tidy().select("estimate", "std_error").to_numpy()
    scale = np.fmax(np.abs(expected_values[:, :1]), expected_values[:, 1:]) + 1e-300
    np.testing.assert_allclose(actual_values / scale, expected_values / scale, rtol=0, atol=tolerance)
    np.testing.assert_allclose(actual.glance().to_numpy(), expected.glance().to_numpy(), rtol=1e4 * tolerance)
