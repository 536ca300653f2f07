"""Kernels convert their arguments and results, load without Numba, and never run stale or damaged machine code."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import betahat
from betahat.kernels.native.object_code import COMPILING_STATUS
from betahat.kernels.numba_backend.jit import compile_kernel, get_addresses, get_column_addresses

PROBE = """
from betahat.kernels.numba_backend.jit import compile_kernel
from betahat.kernels.numba_backend.tiles import TILE_ROWS

@compile_kernel
def get_tile_rows():
    return TILE_ROWS
"""
PROGRAM = "from betahat.kernels.numba_backend.probe import get_tile_rows; print(get_tile_rows())"
KERNELS = """
import numpy as np
from betahat.kernels.arrays import Floats
from betahat.kernels.numba_backend.jit import compile_kernel

@compile_kernel
def get_address(vector: Floats):
    return vector.ctypes.data

@compile_kernel
def scale_corner(matrix, factor, offset, negate, step):
    total = 0.0
    for i in range(0, len(matrix), step):
        total += matrix[i, -1] * factor
    return -total if negate else total, matrix.size + offset, not negate

@compile_kernel
def allocate_vector(out):
    out[0] = np.arange(len(out)).sum()
"""


def fail_to_start(function, arguments):
    raise BlockingIOError("Resource temporarily unavailable")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A module of kernels that is outside betahat, and has an empty cache. No subprocess can start to compile them."""
    (tmp_path / "probe_kernels.py").write_text(KERNELS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("betahat.kernels.native.object_code.call_in_subprocess", fail_to_start)
    monkeypatch.setattr("betahat.kernels.native.object_code._shared.compiled_code", {})
    yield __import__("probe_kernels")
    del sys.modules["probe_kernels"]


def test_arguments_and_results_are_converted(kernels):
    matrix = np.arange(12.0).reshape(4, 3)
    matrix.flags.writeable = False
    result = kernels.scale_corner(matrix, 0.5, np.int32(-20), True, 1)
    assert result == (-13.0, -8, False)
    assert list(map(type, result)) == [float, int, bool]
    assert kernels.scale_corner(matrix.astype(np.int16).T[::-1], 2, 0, np.False_, 2) == (40.0, 12, True)
    with pytest.raises(SystemError):
        kernels.scale_corner(matrix, 0.5, np.int32(0), True, 0)
    with pytest.raises(TypeError, match="arrays and scalars, not NoneType"):
        kernels.scale_corner(None, 0.5, 0, True, 1)


def test_allocation_is_refused(kernels):
    with pytest.raises(TypeError, match="allocate_vector cannot be compiled"):
        kernels.allocate_vector(np.zeros(1))


def test_status_is_shown_only_while_compiling(kernels, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    for kernel in (kernels.scale_corner, compile_kernel(kernels.scale_corner.function)):
        kernel(np.ones((1, 1)), 1.0, 0, True, 1)
    assert terminal.getvalue() == f"\r{COMPILING_STATUS}\r{' ' * len(COMPILING_STATUS)}\r"


def test_addresses_match_numpy():
    vectors = [np.arange(9.0)[3:], np.broadcast_to(np.int32(1), 1), np.empty(0), np.zeros((2, 2), bool)]
    assert get_addresses([None, *vectors]).tolist() == [0, *(vector.ctypes.data for vector in vectors)]


@pytest.mark.parametrize("vector", [np.ones(6)[::2], np.ones(3)[::-1], np.ones(3, np.float32), np.ones(3, ">f8")])
def test_array_that_cannot_be_read_by_address_is_refused(kernels, vector):
    with pytest.raises(TypeError, match="C-contiguous float64 array for vector"):
        kernels.get_address(vector)
    with pytest.raises(TypeError, match="A kernel needs"):
        get_column_addresses([np.ones(3), vector])


def test_columns_of_unequal_length_are_refused():
    with pytest.raises(TypeError, match="columns of 3 rows, not float64 of 2"):
        get_column_addresses([np.ones(3), np.ones(2)])


@pytest.fixture
def package(tmp_path):
    """A copy of betahat with one more kernel, which compiles in a constant from another file."""
    path = tmp_path / "betahat"
    shutil.copytree(Path(betahat.__file__).parent, path, ignore=shutil.ignore_patterns("__pycache__"))
    (path / "kernels" / "numba_backend" / "probe.py").write_text(PROBE)
    return path


def run_probe(package, program=PROGRAM):
    environment = os.environ | {"PYTHONPATH": str(package.parent), "NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", program]
    return subprocess.run(command, env=environment, cwd=package.parent, capture_output=True, text=True, check=False)


def append_line(path, line):
    path.write_text(f"{path.read_text('utf-8')}\n{line}\n", "utf-8")


def test_only_a_change_to_imported_source_recompiles(package):
    cache_directory = package.parent / "cache" / "betahat"
    tile_rows = int(run_probe(package).stdout)
    append_line(package / "kernels" / "numba_backend" / "scatter.py", "# unrelated")
    assert int(run_probe(package).stdout) == tile_rows
    assert len(list(cache_directory.iterdir())) == 1
    append_line(package / "kernels" / "numba_backend" / "tiles.py", "TILE_ROWS *= 2")
    result = run_probe(package)
    assert (int(result.stdout), result.stderr) == (2 * tile_rows, "")
    assert len(list(cache_directory.iterdir())) == 2


def test_upgrade_after_import_is_refused(package):
    upgrade = "open('betahat/kernels/numba_backend/tiles.py', 'a').write('TILE_ROWS = 1')"
    result = run_probe(package, PROGRAM.replace("; ", f"; {upgrade}; "))
    assert "changed since it was imported. Restart Python." in result.stderr
    assert not (package.parent / "cache").exists()
