"""One FixedEffects object demeans several sets of columns. The reference is least squares on explicit dummies."""

import numpy as np
import polars as pl
import pytest
from fixed_effect_helpers import build_dummy_matrix, make_random_panel

from betahat.design.encoding import fit_encodings
from betahat.design.sample import load_sample
from betahat.design.spec import parse_model_spec
from betahat.fixed_effects.absorbed_effects import build_fixed_effects
from betahat.io.frames import InMemorySource


@pytest.mark.parametrize("reads_rank_first", [False, True])
@pytest.mark.parametrize("effects", [["a"], ["a", "b"], ["a", "b", "c"]])
def test_fixed_effects_demean_other_columns_of_the_same_rows(effects, reads_rank_first):
    generator = np.random.default_rng(0)
    groups = {name: generator.integers(6, size=200) for name in "abc"}
    data = pl.DataFrame(groups | {name: generator.normal(size=200) for name in "wxyz"})
    dummies = np.hstack([np.eye(6)[groups[name]] for name in effects])

    def load_columns(outcome, regressor):
        spec = parse_model_spec(f"{outcome} ~ {regressor} | {' + '.join(effects)}", data.columns)
        return fit_encodings(load_sample(spec, InMemorySource(data, data.columns)))

    _, fixed_effects = build_fixed_effects(load_columns("y", "x"), drop_singletons=True)
    if reads_rank_first:
        assert fixed_effects.ranks.rank == np.linalg.matrix_rank(dummies)
    for names in (["y", "x"], ["z", "w"]):
        values = data[names].to_numpy()
        residuals = values - dummies @ np.linalg.pinv(dummies) @ values
        moments = fixed_effects.demean_columns(load_columns(*names)).moments
        actual = moments.with_shift(np.zeros(2)).gram[1:, 1:]
        np.testing.assert_allclose(actual, residuals.T @ residuals, rtol=1e-10)
    assert fixed_effects.ranks.rank == np.linalg.matrix_rank(dummies)


@pytest.mark.parametrize("effects", ["a", "a + b", "a + b + c", "a[s] + b", "a + b[s]"])
def test_reweighted_solves_with_warm_starts_match_dummies(effects, kernels):
    data = make_random_panel(size=900, sizes=(60, 30, 5))
    spec = parse_model_spec(f"y ~ x | {effects}", data.columns)
    _, fixed_effects = build_fixed_effects(load_sample(spec, InMemorySource(data, data.columns)), drop_singletons=False)
    dummies = build_dummy_matrix(data, effects)
    values = data["y", "x"].to_numpy()
    start = None
    for weights in np.random.default_rng(0).lognormal(size=(3, data.height)):
        fixed_effects = fixed_effects.reweight(weights)
        weighted_data = data.with_columns(w=weights)
        spec = parse_model_spec(f"y ~ x | {effects}", data.columns, weights="w")
        sample = fit_encodings(load_sample(spec, InMemorySource(weighted_data, data.columns)))
        _, transform, moments, _ = fixed_effects.demean_columns(sample, start)
        start = transform.coefficients
        root_weights = np.sqrt(weights)[:, None]
        residuals = values - dummies @ np.linalg.lstsq(dummies * root_weights, values * root_weights, rcond=1e-10)[0]
        actual = moments.with_shift(np.zeros(2)).gram[1:, 1:]
        np.testing.assert_allclose(actual, residuals.T * weights @ residuals, rtol=1e-9)
