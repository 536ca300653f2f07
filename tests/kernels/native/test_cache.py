"""The cache returns only intact code of the requested version, and never raises."""

import os

import pytest

from betahat.kernels.native import cache
from betahat.kernels.native.cache import CacheEntry

ENTRY = CacheEntry("kernel", "1")
CODE = bytes(range(256))


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path / "betahat"


@pytest.mark.parametrize(
    "damage",
    [lambda content: b"", lambda content: content[:100], lambda content: content[:50] + bytes(9) + content[59:]],
)
def test_damaged_file_is_replaced(directory, damage):
    ENTRY.write_code(CODE)
    (path,) = directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert ENTRY.read_code() is None
    ENTRY.write_code(CODE)
    assert ENTRY.read_code() == CODE


def test_only_expired_versions_of_the_same_kernel_are_removed(directory):
    expired, other_kernel, recent = CacheEntry("kernel", "2"), CacheEntry("other", "1"), CacheEntry("kernel", "3")
    for entry in (expired, other_kernel):
        entry.write_code(CODE)
    for path in directory.iterdir():
        os.utime(path, (0, 0))
    for entry in (recent, ENTRY):
        entry.write_code(CODE)
    assert [entry.read_code() for entry in (expired, other_kernel, recent)] == [None, CODE, CODE]


def test_failed_write_leaves_no_file(directory):
    (blocking_path := directory / "kernel-1.kernel").mkdir(parents=True)
    ENTRY.write_code(CODE)
    assert ENTRY.read_code() is None
    assert list(directory.iterdir()) == [blocking_path]


def test_unwritable_package_falls_back_to_the_user_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "archive.zip").touch()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "archive.zip" / "cache.py"))
    ENTRY.write_code(CODE)
    assert ENTRY.read_code() == CODE
    assert [path.name for path in (tmp_path / "betahat").iterdir()] == ["kernel-1.kernel"]
