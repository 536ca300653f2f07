"""Call functions in fresh interpreters, which are reused until they have been idle for `IDLE_TIMEOUT_SECONDS`."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
lazy import pickle
lazy import select
lazy from pathlib import Path
lazy from subprocess import PIPE, Popen
lazy from threading import Timer

IDLE_TIMEOUT_SECONDS = 30
_READY_LINE = b"betahat is ready\n"
"""Precedes a subprocess's messages, since a start-up hook such as `sitecustomize` may print to the same pipe."""
_CREATE_NEW_PROCESS_GROUP = 0x200
"""The Windows equivalent of `process_group=0`."""

_idle_processes: dict[Any, Any] = {}
"""The timer that stops each idle process. The thread that removes a process from here owns it."""
_running_processes: set[Any] = set()


def has_python_executable() -> bool:
    """Whether `sys.executable` is an interpreter. It is the application itself if that embeds or freezes Python."""
    return Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")


def call_in_subprocess(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Iterator[Any]:
    """Yield the return value of the call, or each item if it is an iterator, and re-raise its exception."""
    idle_process = _take_idle_process()
    process = idle_process or _start_process()
    try:
        if idle_process is None:
            _wait_until_ready(process)
        pickle.dump((function, arguments), process.stdin)
        process.stdin.flush()
        _wait_for_output(process)
        while True:
            is_final, payload = pickle.load(process.stdout)
            if is_final:
                break
            yield payload
    except BaseException:
        _stop_process(process)
        raise
    _release_process(process)
    if payload is not None:
        raise payload


def _take_idle_process() -> Any:
    """Return None if there is no idle process that is still alive."""
    with suppress(KeyError):
        while True:
            process, timer = _idle_processes.popitem()
            timer.cancel()
            if process.poll() is None:
                return process
            _stop_process(process)
    return None


def _start_process() -> Any:
    """Start an interpreter that exits when its input closes, and that Ctrl-C does not reach."""
    # betahat may have been found through a relative entry, before the working directory changed.
    search_path = [str(directory) for directory in (*sys.path, Path(__file__).parents[1])]
    program = f"import sys; sys.path[:] = {search_path!r}; from {__name__} import _serve_calls; _serve_calls()"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # Its idle threads would busy-wait after the import.
    process = Popen(
        [sys.executable, "-P", "-c", program],
        stdin=PIPE,
        stdout=PIPE,
        env=environment,
        process_group=0,
        creationflags=_CREATE_NEW_PROCESS_GROUP if sys.platform == "win32" else 0,
    )
    _running_processes.add(process)
    return process


def _wait_until_ready(process: Any) -> None:
    if not any(line.endswith(_READY_LINE) for line in process.stdout):
        raise EOFError(f"{sys.executable} exited during start-up.")


def _wait_for_output(process: Any) -> None:
    """Wait so that Ctrl-C interrupts. Polars' SIGINT handler makes the system restart a `read`, but not a `poll`."""
    if sys.platform != "win32":
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        poller.poll()


def _release_process(process: Any) -> None:
    timer = Timer(IDLE_TIMEOUT_SECONDS, _stop_if_idle, [process])
    timer.daemon = True
    _idle_processes[process] = timer
    with suppress(RuntimeError):  # No thread can start during interpreter shutdown.
        timer.start()


def _stop_if_idle(process: Any) -> None:
    if _idle_processes.pop(process, None):
        _stop_process(process)


def _stop_process(process: Any) -> None:
    _running_processes.discard(process)
    with suppress(OSError), process:  # Closing flushes the input pipe, which may be broken.
        process.kill()


@atexit.register
def _stop_all_processes() -> None:
    """A daemon thread may still be waiting for a call."""
    for process in list(_running_processes):
        process.kill()
        process.wait()
        _stop_if_idle(process)


def _serve_calls() -> None:
    """Answer each pickled call with a message per result, and a final message that holds the exception or None."""
    sys.stdout.flush()
    output = os.fdopen(sys.stdout.fileno(), "wb", closefd=False)
    sys.stdout = sys.stderr  # Printed text would corrupt the messages.

    def send_message(payload: Any, *, is_final: bool) -> None:
        try:
            pickle.dump((is_final, payload), output)
            output.flush()
        except BrokenPipeError:  # The caller has exited.
            os._exit(0)

    with suppress(BrokenPipeError):
        os.write(output.fileno(), _READY_LINE)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments)
            items = result if isinstance(result, Iterator) else [result]
            for item in items:
                send_message(item, is_final=False)
        except Exception as error:
            send_message(error, is_final=True)
        else:
            send_message(None, is_final=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_processes.clear)
    os.register_at_fork(after_in_child=_running_processes.clear)
