"""Time every feature and command of betahat and its peers, and print the table of docs/performance.md.

    python benchmarks/run.py [PATTERN] --peers PYTHON --rscript RSCRIPT

Run it on an idle machine, with a Python that has the extra `test`. Each library runs in a separate process.
"""

import argparse
import json
import math
import os
import re
import select
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections import defaultdict
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from string import Template

from panel_data import MAX_EXCEL_ROWS, write_data_files
from timing import time_call

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
BETAHAT_LIBRARIES = ("betahat", "betahat_pandas")
R_LIBRARIES = ("fixest", "estimatr", "car", "stats")
FORMULA = "y ~ x1 + x2 + x3 + x4 + x5"
MIN_COMMAND_TOTAL_SECONDS = 2
MAX_COMMAND_RUNS = 5
# OPENBLAS_* variables may pin a BLAS kernel, which would slow every library.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
ENVIRONMENT["MPLBACKEND"] = "agg"


class ExpressionRunner:
    """Times expressions in one library's worker process, which restarts after a failure or a timeout."""

    def __init__(self, library, options, directory):
        if library in R_LIBRARIES:
            self.command = [options.rscript, BENCHMARK_DIRECTORY / "worker.R", library]
        else:
            python = sys.executable if library in BETAHAT_LIBRARIES else options.peers
            self.command = [python, BENCHMARK_DIRECTORY / "worker.py", library]
        self.directory = directory
        self.timeout = options.timeout
        self.process = None

    def time_case(self, setup, code):
        """Return the worker's result, or None if the case fails."""
        if self.process is None and not self._start_worker():
            self.close()
            return None
        print(json.dumps([setup, code]), file=self.process.stdin, flush=True)
        readable_pipes, _, _ = select.select([self.process.stdout], [], [], 2 * self.timeout)  # a warm-up and one run
        if readable_pipes and (line := self.process.stdout.readline()):
            return json.loads(line)
        self.close()
        return None if readable_pipes else {"seconds": self.timeout, "timed_out": True}

    def _start_worker(self):
        """Return whether the worker imported its library and loaded the data."""
        self.process = subprocess.Popen(
            self.command, cwd=self.directory, env=ENVIRONMENT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        return bool(self.process.stdout.readline())

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        self.process = None


class CommandRunner:
    """Times commands and scripts as entire processes, including start-up."""

    def __init__(self, library, options, directory, row_count):
        self.library = library
        self.options = options
        self.directory = directory
        self.row_count = row_count

    def time_case(self, setup, code):
        """Return the median time after a warm-up, or None if the case fails."""
        durations = []
        try:
            self._time_process(setup or code)
            while sum(durations) < MIN_COMMAND_TOTAL_SECONDS and len(durations) < MAX_COMMAND_RUNS:
                durations.append(self._time_process(code))
        except subprocess.TimeoutExpired:
            return {"seconds": self.options.timeout, "timed_out": True}
        except subprocess.CalledProcessError as error:
            print(error.stderr.decode()[-500:], file=sys.stderr)
            return None
        return {"seconds": median(durations)}

    def _time_process(self, template):
        code = Template(template).substitute(FORMULA=FORMULA, REPETITIONS=self.row_count // 100)
        if self.library in BETAHAT_LIBRARIES:
            command = [sys.executable, "-m", "betahat", *shlex.split(code)]
        elif self.library in R_LIBRARIES:
            command = [self.options.rscript, "-e", code]
        else:
            command = [self.options.peers, "-c", code]
        run_process = partial(subprocess.run, cwd=self.directory, env=ENVIRONMENT, capture_output=True, check=True)
        return time_call(lambda: run_process(command, timeout=self.options.timeout))


def load_cases(file_name, pattern, row_count):
    cases = tomllib.loads((BENCHMARK_DIRECTORY / file_name).read_text(encoding="utf-8"))
    return {
        name: case
        for name, case in cases.items()
        if re.search(pattern, name) and (row_count <= MAX_EXCEL_ROWS or "Excel" not in name)
    }


def list_peers(cases, skipped):
    keys = dict.fromkeys(key for case in cases.values() for key in case)
    return [key for key in keys if key not in ("betahat", "setup", *skipped)]


def run_benchmarks(options, row_count):
    """Return the results by case name and library."""
    results = defaultdict(dict)

    def run_cases(runner, library, cases):
        key = library.removesuffix("_pandas").removesuffix("_polars")
        for name, case in cases.items():
            setup = case.get("setup", {}).get(key, "")
            if key in case and (result := runner.time_case(setup, case[key])):
                results[name][library] = result
                print(f"{row_count:>9,} {name:42} {library:16} {result}", file=sys.stderr)

    expression_cases = load_cases("cases.toml", options.pattern, row_count)
    command_cases = load_cases("commands.toml", options.pattern, row_count)
    with tempfile.TemporaryDirectory() as directory:
        write_data_files(Path(directory), row_count, options.seed)
        for library in [*BETAHAT_LIBRARIES, *list_peers(expression_cases, options.skip), "fereg_polars"]:
            with closing(ExpressionRunner(library, options, directory)) as runner:
                run_cases(runner, library, expression_cases)
        for library in ["betahat", *list_peers(command_cases, options.skip)]:
            run_cases(CommandRunner(library, options, directory, row_count), library, command_cases)
    return results


def format_table_cell(results):
    """Format betahat's milliseconds on the slower of Polars and pandas, and its speedup over the fastest peer."""
    betahat_results = [result for library, result in results.items() if library in BETAHAT_LIBRARIES]
    if not betahat_results:
        return ""
    betahat_result = max(betahat_results, key=lambda result: result["seconds"])
    milliseconds = float(f"{1000 * betahat_result['seconds']:.2g}")
    peers = [library for library in results if library not in BETAHAT_LIBRARIES]
    if not peers:
        return f"{milliseconds:,g}"
    fastest_peer = min(peers, key=lambda library: results[library]["seconds"])
    peer_result = results[fastest_peer]
    speedup = peer_result["seconds"] / betahat_result["seconds"]
    decimals = 1 if speedup < 10 else 0
    prefix = ">" if "timed_out" in peer_result else ""
    values = [betahat_result.get("value"), peer_result.get("value")]
    suffix = "" if None in values or math.isclose(*values, rel_tol=0.02) else ", another answer"
    return f"{milliseconds:,g} ({prefix}{speedup:.{decimals}f}× {fastest_peer.removesuffix('_polars')}{suffix})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 100_000, 5_000_000])
    parser.add_argument("--peers", default=sys.executable, help="the Python interpreter that has the peers")
    parser.add_argument("--rscript", default="Rscript")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PEER", help="peers not to run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=15, help="the time limit of one run, in seconds")
    options = parser.parse_args()
    columns = [run_benchmarks(options, row_count) for row_count in options.rows]
    print("| Feature |", *(f"{row_count:,} rows |" for row_count in options.rows))
    print("|---" * (1 + len(columns)) + "|")
    for name in columns[0]:
        print(f"| {name} |", *(f"{format_table_cell(column[name])} |" for column in columns))


if __name__ == "__main__":
    main()
