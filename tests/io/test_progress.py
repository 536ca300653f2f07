"""The progress bar appears on a terminal or in a notebook, after a delay, and nowhere else."""

import io
import subprocess
import sys
from contextvars import ContextVar
from itertools import count
from math import inf

import pytest
import tqdm.std
from streaming import write_partition_files

import betahat as bh
from betahat.io import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def capture_progress(monkeypatch, stream_name, output, tick_seconds, data):
    """Fit `data` in several passes, with a clock that advances by `tick_seconds` on each call."""
    clock = count(0, tick_seconds)
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    monkeypatch.setattr(tqdm.std, "time", lambda: next(clock))
    monkeypatch.setattr(progress, "_busy_interval", ContextVar("busy_interval", default=(0.0, -inf)))
    monkeypatch.setattr(sys, stream_name, output)
    bh.ols("y ~ x + scale(z)", data, stream=True)
    return output.getvalue()


@pytest.mark.parametrize(("stream_name", "output_class"), [("stderr", Terminal), ("stdout", Notebook)])
def test_the_bar_completes_and_is_erased(trades, tmp_path, monkeypatch, stream_name, output_class):
    text = capture_progress(monkeypatch, stream_name, output_class(), 0.11, write_partition_files(trades, tmp_path))
    *_, last_bar, erased_line, end = text.split("\r")
    assert last_bar.startswith("100%")
    assert "600/600" in last_bar
    assert (erased_line, end) == (" " * len(last_bar.rstrip()), "")


@pytest.mark.parametrize(("gap_seconds", "is_shown"), [(0.1, True), (0.3, False)])
def test_consecutive_passes_share_one_delay(monkeypatch, gap_seconds, is_shown):
    now = 0.0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    monkeypatch.setattr(tqdm.std, "time", lambda: now)
    monkeypatch.setattr(progress, "_busy_interval", ContextVar("busy_interval", default=(0.0, -inf)))
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for _ in range(2):
        with progress.show_progress(2, "row") as update_progress:
            now += 0.6
            update_progress(1)
        now += gap_seconds
    assert bool(terminal.getvalue()) == is_shown


def test_fast_fits_and_logs_get_no_bar(trades, monkeypatch):
    assert capture_progress(monkeypatch, "stderr", Terminal(), 0.001, trades.lazy()) == ""
    assert capture_progress(monkeypatch, "stderr", io.StringIO(), 5, trades.lazy()) == ""


def test_an_unknown_total_shows_the_rows_so_far(trades, monkeypatch):
    assert "600 rows [" in capture_progress(monkeypatch, "stderr", Terminal(), 1.2, trades.lazy())


def test_the_bar_starts_no_thread_and_leaves_the_start_method_unset():
    program = """
import io, multiprocessing, sys, threading
from betahat.io.progress import show_progress
class Terminal(io.StringIO):
    def isatty(self):
        return True
sys.stderr = Terminal()
with show_progress(1, "row"):
    print(threading.active_count(), multiprocessing.get_start_method(allow_none=True))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "None"]
