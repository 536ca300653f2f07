"""Compare `betahat fit` on a clean 1 GB CSV file with a process in which Polars only reads the same columns."""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import polars as pl
from timing import time_call

import betahat as bh


class FileLayout(NamedTuple):
    column_count: int
    decimals: int
    model_column_counts: list[int]


COLUMN_NAMES = ["y", *(f"x{index}" for index in range(1, 200))]
LAYOUTS = [FileLayout(3, 4, [3]), FileLayout(11, 17, [4, 11]), FileLayout(200, 5, [4, 50])]
REPEAT_COUNT = 3


def write_csv(path, layout, min_bytes):
    rng = np.random.default_rng(0)
    batch_shape = (1_000_000 // layout.column_count, layout.column_count)
    with path.open("wb") as file:
        while file.tell() < min_bytes:
            values = rng.normal(size=batch_shape).round(layout.decimals)
            batch = pl.DataFrame(values, COLUMN_NAMES[: layout.column_count])
            batch.write_csv(file, include_header=file.tell() == 0)


def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def print_comparison(path, columns):
    """Print the best times of a fit and of a read, as processes and as calls."""
    outcome, *regressors = columns
    formula = f"{outcome} ~ {' + '.join(regressors)}"
    read_script = f"import polars; polars.read_csv({str(path)!r}, columns={columns})"
    comparisons = {
        "command": (partial(run_python, "-m", "betahat", "fit", formula, path), partial(run_python, "-c", read_script)),
        "in Python": (partial(bh.ols, formula, path), partial(pl.read_csv, path, columns=columns)),
    }
    for name, (fit_model, read_columns) in comparisons.items():
        durations = [(time_call(fit_model), time_call(read_columns)) for _ in range(REPEAT_COUNT)]
        fit_seconds, read_seconds = np.min(durations, axis=0)
        print(
            f"{len(columns):2} columns, {name}: {fit_seconds:.2f} s, Polars {read_seconds:.2f} s, "
            f"ratio {fit_seconds / read_seconds:.2f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the minimum size of each file")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        path = Path(directory) / "large.csv"
        for layout in LAYOUTS:
            print(f"A file of {layout.column_count} columns")
            write_csv(path, layout, options.megabytes * 10**6)
            for column_count in layout.model_column_counts:
                print_comparison(path, COLUMN_NAMES[:column_count])


if __name__ == "__main__":
    main()
