"""Get a kernel's object code from the cache or the compiler. Spare cores compile the likely next kernels."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
lazy from pickle import UnpicklingError

from xxhash import xxh3_64_hexdigest

from betahat.errors import BetahatError
from betahat.kernels.native.cache import CacheEntry, hash_sources
from betahat.kernels.native.definitions import Specialization
from betahat.kernels.native.machine import describe_platform
from betahat.kernels.parallel import get_thread_count
lazy from betahat.kernels.native.compiler import compile_object_code, isolate_numba
lazy from betahat.kernels.native.workloads import predict_specializations
lazy from betahat.subprocesses import call_in_subprocess, has_python_executable
lazy from betahat.terminal import show_status

COMPILING_STATUS = "betahat: compiling kernels (first use only) ..."
MAX_COMPILERS = 4
"""Each is a process of about 200 MB."""


def _count_compilers() -> int:
    return min(get_thread_count(), MAX_COMPILERS)


class _SharedState:
    def __init__(self) -> None:
        self.compiled_code: dict[Specialization, bytes] = {}
        self.reset_locks()

    def reset_locks(self) -> None:
        """A forked child needs new locks, since it inherits none of the threads that hold them."""
        self.locks: dict[Specialization, threading.Lock] = {}
        self.compiler_slots = threading.Semaphore(_count_compilers())


_shared = _SharedState()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.reset_locks)


def get_object_code(specialization: Specialization) -> bytes:
    """Return the object code of `specialization`, and show a status line if that requires a compilation."""
    if (code := _build_cache_entry(specialization).read_code()) is not None:
        return code
    with show_status(COMPILING_STATUS):
        if has_python_executable():
            _start_background_compilation(predict_specializations(specialization))
            with suppress(OSError, EOFError, UnpicklingError):  # The subprocess cannot start, or was killed.
                return _read_or_compile(specialization, _compile_in_subprocess)
        return _read_or_compile(specialization, _compile_specialization)


def _start_background_compilation(specializations: list[Specialization]) -> None:
    """Work backwards from the last kernel, to meet the foreground in the middle."""
    pending = reversed(specializations)

    def compile_pending() -> None:
        with suppress(Exception):  # A failure recurs in the foreground, if it matters.
            for specialization in pending:
                if not _get_lock(specialization).locked():
                    _read_or_compile(specialization, _compile_in_subprocess)

    with suppress(RuntimeError):  # No thread can start.
        for _ in range(min(len(specializations), _count_compilers() - 1)):
            threading.Thread(target=compile_pending, daemon=True).start()


def _get_lock(specialization: Specialization) -> threading.Lock:
    return _shared.locks.setdefault(specialization, threading.Lock())


def _read_or_compile(specialization: Specialization, compile_code: Callable[[Specialization], bytes]) -> bytes:
    entry = _build_cache_entry(specialization)
    with _get_lock(specialization):
        if (code := _shared.compiled_code.get(specialization) or entry.read_code()) is None:
            code = compile_code(specialization)
            _shared.compiled_code[specialization] = code  # The cache may be unwritable.
            entry.write_code(code)
    return code


def _build_cache_entry(specialization: Specialization) -> CacheEntry:
    version = xxh3_64_hexdigest(f"{hash_sources(specialization.module)}{describe_platform()}".encode())
    return CacheEntry(specialization.symbol, version)


def _compile_in_subprocess(specialization: Specialization) -> bytes:
    """A subprocess can change Numba's process-wide settings, run in parallel, and be interrupted safely."""
    with _shared.compiler_slots:
        (code,) = call_in_subprocess(_compile_isolated, (specialization, hash_sources(specialization.module)))
    return bytes(code)


def _compile_isolated(specialization: Specialization, expected_source_hash: str) -> bytes:
    if hash_sources(specialization.module) != expected_source_hash:
        raise BetahatError("The files of betahat have changed since it was imported. Restart Python.")
    isolate_numba()
    return _compile_specialization(specialization)


def _compile_specialization(specialization: Specialization) -> bytes:
    kernel = getattr(import_module(specialization.module), specialization.name)
    return compile_object_code(kernel, specialization.signature, specialization.symbol)
