"""Compare a streamed fit with clustered standard errors with a Polars scan that sums the same columns.

    python benchmarks/streaming.py DIRECTORY --millions 10 100 [--dask]

The Parquet files, 85 bytes per row, are written to DIRECTORY once and kept. Each size runs in a new process.
"""

import argparse
import pickle
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import numpy as np
import polars as pl
from timing import time_call
lazy from distributed import Client, LocalCluster

import betahat as bh
from betahat.io.columns import to_column_table
from betahat.io.streams import LocalStream

ROWS_PER_FILE = 5_000_000
CLUSTER_COUNT = 10_000
REGRESSORS = [f"x{index}" for index in range(10)]
FORMULA = "y ~ " + " + ".join(REGRESSORS)


def write_data_files(directory, million_rows):
    """Return the glob of a subdirectory with `million_rows` million rows. All sizes hard-link the same files."""
    subdirectory = directory / f"{million_rows}M"
    subdirectory.mkdir(parents=True, exist_ok=True)
    for index in range(million_rows * 10**6 // ROWS_PER_FILE):
        path = directory / f"{index:03}.parquet"
        if not path.exists():
            rng = np.random.default_rng(index)
            columns = {name: rng.standard_normal(ROWS_PER_FILE) for name in REGRESSORS}
            firm = rng.integers(0, CLUSTER_COUNT, ROWS_PER_FILE)
            outcome = sum(columns.values()) + np.sin(firm) + rng.standard_normal(ROWS_PER_FILE)
            pl.DataFrame({"y": outcome, **columns, "firm": firm}).write_parquet(path)
        link = subdirectory / path.name
        if not link.exists():
            link.hardlink_to(path)
    return str(subdirectory / "*.parquet")


def measure_local_fit(glob, repeat_count):
    """Return the best seconds of the scan, of the fit and of each of its passes, and the peak memory in bytes."""
    map_reduce = LocalStream.map_reduce
    pass_durations = []

    def time_pass(*arguments):
        start = perf_counter()
        result = map_reduce(*arguments)
        pass_durations.append(perf_counter() - start)
        return result

    bh.ols(FORMULA, pl.scan_parquet(glob).head(100_000), cluster="firm", stream=True)  # loads the kernels
    measurements = []
    with patch.object(LocalStream, "map_reduce", time_pass):
        for _ in range(repeat_count):
            scan_seconds = time_call(lambda: pl.scan_parquet(glob).select(pl.all().sum()).collect(engine="streaming"))
            pass_durations.clear()
            fit_seconds = time_call(lambda: bh.ols(FORMULA, glob, cluster="firm", stream=True))
            measurements.append((scan_seconds, fit_seconds, *pass_durations))
    scan_seconds, fit_seconds, *pass_seconds = map(min, zip(*measurements, strict=True))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return scan_seconds, fit_seconds, pass_seconds, peak_bytes


def measure_result_sizes(glob, **options):
    """Return the bytes of one partition's result in each pass, pickled as Dask would send it."""
    map_reduce = LocalStream.map_reduce
    sizes = []

    def measure_pass(source, request, map_function, merge):
        first_batch = next(source.iter_batches(request))
        result = map_function(to_column_table(first_batch))
        sizes.append(len(pickle.dumps(result, protocol=5)))
        return map_reduce(source, request, map_function, merge)

    with patch.object(LocalStream, "map_reduce", measure_pass):
        bh.ols(FORMULA, pl.scan_parquet(glob).head(1_100_000), stream=True, **options)
    return sizes


def time_dask_fit(glob):
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "scheduler_kwargs": scheduler_options}
    with LocalCluster(dashboard_address=None, **options) as cluster, Client(cluster) as client:
        bh.ols(FORMULA, glob.replace("*", "00[01]"), cluster="firm", client=client)  # warms up both workers
        return time_call(lambda: bh.ols(FORMULA, glob, cluster="firm", client=client))


def call_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--millions", type=int, nargs="+", default=[10, 100], help="rows, in multiples of 5 million")
    parser.add_argument("--repeats", type=int, default=3, help="0 skips the timing of the local fit")
    parser.add_argument("--dask", action="store_true", help="also time the fit on two worker processes")
    options = parser.parse_args()
    for million_rows in options.millions:
        glob = call_in_new_process(write_data_files, options.directory, million_rows)
        if options.repeats:
            measurement = call_in_new_process(measure_local_fit, glob, options.repeats)
            scan_seconds, fit_seconds, pass_seconds, peak_bytes = measurement
            pass_ratios = [round(seconds / scan_seconds, 2) for seconds in pass_seconds]
            print(
                f"{million_rows}M rows: scan {scan_seconds:.2f} s; fit {fit_seconds:.2f} s, "
                f"{1000 * fit_seconds / million_rows:.0f} ns per row; passes {pass_ratios} times the scan; "
                f"peak memory {peak_bytes / 1e6:.0f} MB"
            )
        if options.dask:
            print(f"{million_rows}M rows on Dask: {time_dask_fit(glob):.2f} s")
    for covariance_options in ({}, {"vcov": "HC1"}, {"cluster": "firm"}):
        sizes = measure_result_sizes(glob, **covariance_options)
        print(f"Bytes from a partition in each pass, {covariance_options or 'classical'}: {sizes}")


if __name__ == "__main__":
    main()
