"""The data and the options of the cases that fixtures/discontinuity.py runs through rdrobust."""

import csv
from functools import cache
from pathlib import Path

import numpy as np

CASES = {
    "senate": ("senate", "vote ~ margin", {}),
    "senate_covariates": ("senate", "vote ~ margin + class + termshouse + termssenate", {}),
    "senate_clusters": ("senate", "vote ~ margin", {"cluster": "state"}),
    "senate_weights": ("senate", "vote ~ margin", {"weights": "population"}),
    "senate_cutoff": ("senate", "vote ~ margin", {"cutoff": 5}),
    "senate_fixed_bandwidth": ("senate", "vote ~ margin", {"bandwidth": 10}),
    "senate_fixed_clusters": ("senate", "vote ~ margin", {"bandwidth": 10, "cluster": "state"}),
    "senate_narrow_bias": ("senate", "vote ~ margin", {"bandwidth": 20, "bias_bandwidth": 12, "vcov": "HC2"}),
    **{f"degree_{degree}": ("senate", "vote ~ margin", {"degree": degree}) for degree in (0, 2, 3, 4)},
    **{kernel: ("senate", "vote ~ margin", {"kernel": kernel}) for kernel in ("uniform", "epanechnikov")},
    **{kind: ("senate", "vote ~ margin + class", {"vcov": kind}) for kind in ("HC0", "HC1", "HC2", "HC3")},
    "fuzzy": ("simulated", "y ~ x", {"treatment": "takeup"}),
    "fuzzy_one_sided": ("simulated", "y ~ x", {"treatment": "one_sided"}),
    "fuzzy_covariates": ("simulated", "y ~ x + z1 + z2", {"treatment": "takeup", "weights": "w"}),
    "fuzzy_clusters": ("simulated", "y ~ x + z1", {"treatment": "takeup", "cluster": "group", "weights": "w"}),
    "mass_points": ("simulated", "y ~ rounded", {}),
    "mass_points_fuzzy": ("simulated", "y ~ rounded + z1", {"treatment": "takeup"}),
    "few_values": ("simulated", "y ~ coarse", {}),
    "sparse_grid": ("simulated", "y ~ fine", {}),
    "boundary_rows": ("simulated", "y ~ coarse", {"bandwidth": 5, "kernel": "uniform"}),
    "large": ("large", "y ~ x + z1", {}),
    "large_grid": ("large", "y ~ fine", {}),
}


@cache
def load_case_data(name):
    if name == "senate":
        return load_senate()
    return simulate_discontinuity(2_000 if name == "simulated" else 120_000)


def load_senate():
    """U.S. Senate elections, 1914-2010, from Cattaneo, Frandsen and Titiunik (2015), Journal of Causal Inference 3."""
    with (Path(__file__).parent / "fixtures" / "senate.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return {name: np.array([float(row[name] or "nan") for row in rows]) for name in rows[0]}


def simulate_discontinuity(row_count, seed=0):
    """The effect of `takeup` is 2. RandomState's stream is frozen, so the fixtures stay valid."""
    generator = np.random.RandomState(seed)
    x = 2 * generator.beta(2, 3, row_count) - 1
    z1, z2, noise = generator.normal(size=(3, row_count))
    group = generator.randint(0, 80, row_count)
    takeup = generator.uniform(size=row_count) < 0.2 + 0.1 * x + 0.55 * (x >= 0)
    return {
        "y": 3 + np.sin(3 * x) + 2 * takeup + 0.5 * z1 + np.cos(group) / 3 + noise * (1 + x * x) / 2,
        "x": x,
        "takeup": takeup * 1.0,
        "one_sided": (takeup & (x >= 0)) * 1.0,
        "z1": z1 + 4,
        "z2": (z2 > 0) * 1.0,
        "w": generator.uniform(0.5, 3, row_count),
        "group": group,
        "coarse": np.floor(14 * x),
        "rounded": np.floor(100 * x) / 100,
        "fine": np.floor(2 * row_count * x) / 10,
    }
