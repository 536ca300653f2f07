"""The backend depends only on the size of the problem."""

import pickle

import polars as pl
import pytest

from betahat.design.sample import load_sample
from betahat.design.spec import parse_model_spec
from betahat.io.opening import open_source
from betahat.kernels.backend import select_backend, select_elimination_backend


@pytest.mark.parametrize(
    ("row_count", "require_numba", "expected"),
    [(39_999, False, "NumpyBackend"), (40_000, False, "NumbaBackend"), (0, True, "NumbaBackend")],
)
def test_backend_is_selected_by_row_count(row_count, require_numba, expected):
    backend = select_backend(row_count, require_numba=require_numba)
    assert type(backend).__name__ == expected
    assert backend.is_compiled == (expected == "NumbaBackend")
    assert (backend.get_batch_kernels() is None) == (expected == "NumpyBackend")
    assert pickle.loads(pickle.dumps(backend)) == backend


def test_elimination_is_compiled_from_300_columns():
    assert not select_elimination_backend(299).is_compiled
    assert select_elimination_backend(300).is_compiled


@pytest.mark.parametrize(
    ("formula", "row_count", "expected"),
    [("y ~ x | firm", 7_999, False), ("y ~ x | firm", 8_000, True), ("y ~ x", 8_000, False)],
)
def test_absorbed_effects_are_compiled_from_8000_rows(formula, row_count, expected):
    data = pl.DataFrame(dict.fromkeys(("y", "x", "firm"), range(row_count)))
    sample = load_sample(parse_model_spec(formula, data.columns), open_source(data, {}, None))
    assert sample.design.kernels.is_compiled == expected
