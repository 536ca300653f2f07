"""The fit does not depend on the container or dtype of the input."""

from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_allclose, assert_same_fit

import betahat as bh

RNG = np.random.default_rng(6)
Y = RNG.normal(size=40)
X = RNG.normal(size=40).round(3)
K = np.arange(40)[::-1] % 4
FRAME = pd.DataFrame({"y": Y, "x": X, "k": K})
MEANS = FRAME.groupby("k")["y"].mean().to_numpy()


@pytest.mark.parametrize(
    "column",
    [
        lambda: X[:, None],
        lambda: FRAME[["x"]],
        lambda: iter(X),
        lambda: [*map(Decimal, X)],
        lambda: pa.array([Decimal(str(x)) for x in X], pa.decimal256(40, 3)),
    ],
)
def test_numeric_column_containers_give_same_fit(column):
    fit = bh.ols("y ~ x", {"y": Y, "x": column()})
    assert_allclose([*fit.coef.values()], np.polyfit(X, Y, 1)[::-1])
    assert_allclose(fit.augment()["x"], X)


@pytest.mark.parametrize("column", [pd.Categorical(K), pd.Categorical(1.0 * K), pa.array(K).dictionary_encode()])
def test_numeric_categories_are_factor_levels(column):
    fit = bh.ols("y ~ k", {"y": Y, "k": column})
    assert_allclose([fit.coef[f"k[{level}]"] for level in (1, 2, 3)], MEANS[1:] - MEANS[0])
    assert_allclose(fit.predict({"k": [1.0, 2.0]})["fitted"], MEANS[1:3])


def test_arrow_keeps_a_declared_order():
    table = pa.table(FRAME.assign(g=pd.Categorical.from_codes(K, [*"zyxw"], ordered=True)))
    assert bh.ols("y ~ g", pa.concat_tables([table[:7], table[7:]])).terms[1:] == ["g[y]", "g[x]", "g[w]"]


def test_ids_beyond_64_bits_remain_distinct():
    fit = bh.ols("y ~ 0 + factor(id)", {"y": Y, "id": [10**40 + k for k in K.tolist()]})
    assert_allclose([*fit.coef.values()], MEANS)


def test_pandas_index_is_usable_by_name_but_excluded_from_dot():
    indexed = FRAME.assign(t=np.arange(40) // 4).set_index(["k", "t"])
    options = {"unit": "k", "time": "t", "cluster": "k"}
    assert_same_fit(
        bh.ols("y ~ lag(x) | k", indexed, **options), bh.ols("y ~ lag(x) | k", indexed.reset_index(), **options)
    )
    assert bh.ols("y ~ .", indexed).terms == ["(Intercept)", "x"]


def test_renaming_pandas_index_after_fit_has_no_effect():
    indexed = FRAME.set_index("k")
    fit = bh.ols("y ~ x", indexed)
    indexed.index.name = "other"
    assert_same_fit(fit.with_vcov(cluster="k"), bh.ols("y ~ x", FRAME, cluster="k"))


def test_scalar_is_broadcast_in_prediction_data():
    fit = bh.ols("y ~ x + factor(k)", FRAME)
    assert fit.predict({"x": [1, 2], "k": 3}).equals(fit.predict({"x": [1, 2], "k": [3, 3]}))


def test_decimal_that_is_not_a_number_is_missing():
    assert bh.ols("y ~ x", {"y": Y, "x": [Decimal("NaN"), *map(Decimal, X[1:])]}).nobs == 39


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [*X[1:], date(2020, 1, 1)]}, "'2020-01-01' in row 40"),
        ({"x": K.astype("m8[ns]")}, "holds Duration"),
        ({"x": X, "unused": [1, 2]}, "differ in length"),
    ],
)
def test_invalid_numeric_columns_are_rejected(columns, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ x", {"y": Y, **columns}).augment()
