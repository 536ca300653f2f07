"""The NIST Statistical Reference Datasets for linear least squares."""

import json
from decimal import Decimal

import pytest
from support import require_reference_path

import betahat as bh

DATASET_NAMES = ["norris", "pontius", "noint1", "noint2", "filip", "longley", *(f"wampler{n}" for n in range(1, 6))]


def count_correct_digits(value, certified):
    certified = Decimal(certified)
    error = abs(Decimal(value) - certified) / (abs(certified) or 1)
    return float(-error.log10()) if error else 15


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_certified_values_match_to_13_digits(name, kernels):
    case = json.loads(require_reference_path("nist/certified.json").read_text())[name]
    terms = "." if name == "longley" else " + ".join(["x", *(f"x^{k}" for k in range(2, case["degree"] + 1))])
    fit = bh.ols(f"y ~ {terms}{'' if case['intercept'] else ' - 1'}", require_reference_path(f"nist/{name}.csv"))
    for column in ("estimate", "std_error"):
        assert min(count_correct_digits(*pair) for pair in zip(fit.tidy()[column], case[column], strict=True)) >= 13
    assert count_correct_digits(fit.r_squared, case["r_squared"]) >= 13
    assert count_correct_digits(fit.glance()["sigma"][0], case["sigma"]) >= 13
