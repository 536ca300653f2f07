"""Subprocesses are reused, report exceptions, and exit when they are idle."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from betahat import subprocesses
from betahat.subprocesses import call_in_subprocess


def test_process_is_reused_until_its_idle_timeout(monkeypatch):
    (process_id,) = call_in_subprocess(os.getpid, ())
    assert process_id != os.getpid()
    with pytest.raises(ValueError, match="invalid literal"):
        list(call_in_subprocess(int, ("x",)))
    (process,) = (process for process in subprocesses._idle_processes if process.pid == process_id)
    monkeypatch.setattr(subprocesses, "IDLE_TIMEOUT_SECONDS", 0)
    assert list(call_in_subprocess(os.getpid, ())) == [process_id]
    process.wait(timeout=30)
    assert list(call_in_subprocess(os.getpid, ())) != [process_id]


@pytest.fixture
def no_idle_process():
    subprocesses._stop_all_processes()


def test_printed_text_does_not_corrupt_the_messages(no_idle_process, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Banner', end='')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert list(call_in_subprocess(print, ("Banner",))) == [None]


def test_process_starts_if_betahat_is_no_longer_on_the_search_path(no_idle_process, monkeypatch):
    package_parent = Path(subprocesses.__file__).parents[1]
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if not Path(entry, "betahat").exists()])
    (directory,) = call_in_subprocess(eval, ("__import__('betahat').__path__[0]",))
    assert Path(directory).parent == package_parent


def test_idle_process_that_was_killed_is_replaced(no_idle_process):
    (process_id,) = call_in_subprocess(os.getpid, ())
    (process,) = subprocesses._idle_processes
    process.kill()
    process.wait()
    assert list(call_in_subprocess(os.getpid, ())) != [process_id]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_interrupt_ends_the_call_after_polars_is_imported():
    blocked_call = "import os, time; time.sleep(0.2); os.kill(os.getppid(), 2); time.sleep(60)"
    program = f"import polars, betahat.subprocesses as s; list(s.call_in_subprocess(exec, ({blocked_call!r},)))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=50, check=False)
    assert result.stderr.endswith(b"KeyboardInterrupt\n")
