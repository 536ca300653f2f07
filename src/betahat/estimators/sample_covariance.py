"""Means and covariances of some variables, from the same pass over the rows that a regression on them would make."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from betahat.design.encoding import fit_encodings
from betahat.design.plan import infer_expression_kind
from betahat.design.sample import Sample, load_sample
from betahat.design.sample_moments import accumulate_moments
from betahat.design.spec import parse_variable_spec
from betahat.errors import BetahatError
from betahat.formula.derivative import build_binary_node, build_call_node, build_number_node
from betahat.formula.model import CONSTANT_OUTCOME, Formula, parse_variable
from betahat.formula.nodes import Node
from betahat.io.source import Source
from betahat.kernels.arrays import Floats

CONSTANT_TOLERANCE = 1e-14
"""A variable is constant if centring reduces its sum of squares about the shift to this fraction."""


class SampleCovariance(NamedTuple):
    sample: Sample
    names: Sequence[str]
    means: Floats
    covariance: Floats


def compute_sample_covariance(
    source: Source, variables: Sequence[str], options: dict[str, str | None]
) -> SampleCovariance:
    """`options` are passed to `parse_model_spec`. Analytic weights are rescaled to mean 1, as in Stata."""
    nodes = tuple(dict.fromkeys(parse_variable(text, source.names, "columns") for text in variables))
    spec = parse_variable_spec(CONSTANT_OUTCOME, source.names, **options)
    sample = load_sample(spec._replace(formula=_build_formula(*nodes)), source)
    kinds = dict(sample.design.plan.kinds)
    for node in nodes:
        is_numeric = infer_expression_kind(node, kinds) not in ("text", "date")
        if not is_numeric or node.is_call_to("poly") or not node.find_column_nodes():
            raise BetahatError(f"{node.label} is not one column of numbers, so it has no moments. Leave it out.")
    sample, moments = accumulate_moments(fit_encodings(sample))

    # Integers from 2^53 on lose digits in float64, so a second pass subtracts their mean in integer arithmetic.
    offsets = [min(int(mean), 2**64 - 1) if 2**52 <= abs(mean) <= 2**64 else 0 for mean in moments.means]
    if any(offsets):
        centered_formula = _build_formula(*map(_subtract_offset, nodes, offsets, strict=True))
        sample = load_sample(spec._replace(formula=centered_formula), source)
        sample, moments = accumulate_moments(fit_encodings(sample))

    assert sample.statistics is not None
    means = moments.means + np.array(offsets, np.float64)
    covariance = _compute_covariance_matrix(moments.gram, sample.statistics.nobs)
    return SampleCovariance(sample, [node.label for node in nodes], means, covariance)


def _compute_covariance_matrix(gram: Floats, nobs: int) -> Floats:
    """From the Gram matrix of the constant and the shifted variables. A constant variable gets exact zeros."""
    total_weight = gram[0, 0]
    sums = gram[0, 1:]
    centered = gram[1:, 1:] - np.outer(sums / total_weight, sums)
    varies = centered.diagonal() > CONSTANT_TOLERANCE * gram.diagonal()[1:]
    scale = nobs / (nobs - 1) / total_weight if nobs > 1 else np.nan
    covariance: Floats = np.where(np.outer(varies, varies), centered, 0.0) * scale
    return covariance


def _subtract_offset(node: Node, offset: int) -> Node:
    return build_call_node("I", build_binary_node(node, "-", build_number_node(offset))) if offset else node


@lru_cache(256)
def _build_formula(first: Node, *others: Node) -> Formula:
    """Cached, because the caches of plans and layouts are keyed by the identity of the formula."""
    return Formula("", first, tuple((node,) for node in others), True)
