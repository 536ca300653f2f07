"""Restrictions on coefficients, parsed from text and linearised by the delta method."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64
from betahat.design.layout import Regressor
from betahat.design.partition import PanelSpec, Partition, RowRange
from betahat.errors import BetahatError
from betahat.formula.derivative import ZERO, differentiate_expression
from betahat.formula.hypotheses import (
    Alternative,
    Hypothesis,
    expand_lag_range,
    format_without_backticks,
    parse_hypotheses,
)
from betahat.formula.nodes import Node, build_column_node, quote_column_name
from betahat.formula.terms import format_term_label
from betahat.inference.distribution import CoefficientDistribution
from betahat.io.columns import Column, ColumnTable
from betahat.kernels.arrays import Floats

REDUNDANCY_TOLERANCE = 1e-10
"""A restriction is redundant if its unit gradient is within this distance of the span of the earlier gradients."""
CONSISTENCY_TOLERANCE = 1e-8
"""The relative discrepancy above which a redundant restriction contradicts the earlier ones."""
_LEVEL_SUFFIX_PATTERN = re.compile(r"\[.*?\](?=:|$)")
_EQUALS_ZERO_PATTERN = re.compile(r"==?\s*0\s*$")
_SUM_PATTERN = re.compile(r"(?<![\w.])sum\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)")

type Restrictions = Sequence[str | Sequence[str]]


class LinearizedRestrictions(NamedTuple):
    """Restrictions g(β) = `null_values`, expanded to first order at the estimated coefficients."""

    labels: tuple[str, ...]
    estimates: Floats
    """g at the estimated coefficients."""
    null_values: Floats
    jacobian: Floats
    """The derivatives of g by the coefficients that it involves, with a row for each restriction."""
    contrasts: Floats
    """The derivatives of g by θ."""
    is_linear: bool
    alternative: Alternative

    @property
    def discrepancies(self) -> Floats:
        return self.estimates - self.null_values


def linearize_restrictions(
    distribution: CoefficientDistribution, regressors: Sequence[Regressor], restrictions: Restrictions
) -> LinearizedRestrictions:
    """Parse `restrictions`, and expand them to first order at the coefficients of `distribution`.

    Args:
        distribution: The coefficients, with their Jacobian by θ.
        regressors: One for each coefficient, in the same order.
        restrictions: Equations such as "educ = 0.1", or lists of them.

    Raises:
        BetahatError: If a restriction is malformed or involves a dropped term.
    """
    coefficients, coefficient_jacobian = distribution.extract_coefficients()
    term_indices = {regressor.name: index for index, regressor in enumerate(regressors)}
    hypotheses = [_move_terms_left(item) for item in _parse_restrictions(restrictions, regressors, coefficients)]
    if len(hypotheses) > 1 and any(hypothesis.alternative != "two-sided" for hypothesis in hypotheses):
        raise BetahatError("A one-sided test has one restriction. Test each inequality separately.")
    expressions = [hypothesis.left for hypothesis in hypotheses]
    terms = list(dict.fromkeys(node.value for expression in expressions for node in expression.find_column_nodes()))
    evaluate_node = _build_node_evaluator({term: coefficients[term_indices[term]] for term in terms})
    with np.errstate(all="ignore"):
        jacobian, is_linear = _evaluate_jacobian(expressions, terms, evaluate_node)
        return LinearizedRestrictions(
            labels=tuple(format_without_backticks(expression.unwrapped) for expression in expressions),
            estimates=np.array([evaluate_node(expression) for expression in expressions]),
            null_values=np.array([evaluate_node(hypothesis.right) for hypothesis in hypotheses]),
            jacobian=jacobian,
            contrasts=jacobian @ coefficient_jacobian[[term_indices[term] for term in terms]],
            is_linear=is_linear,
            alternative=hypotheses[0].alternative,
        )


def _parse_restrictions(
    restrictions: Restrictions, regressors: Sequence[Regressor], coefficients: Floats
) -> Iterator[Hypothesis]:
    """Yield the hypotheses. A factor, a polynomial or a range of lags sets each of its coefficients to zero."""
    texts = [text for item in restrictions for text in (item if isinstance(item, list | tuple) else [item])]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise BetahatError('Give restrictions as text, such as fit.test("educ = 0.1") or fit.test("exper", "tenure").')
    terms = [regressor.name for regressor in regressors]
    terms_by_factor: dict[str, list[str]] = {}
    for regressor, coefficient in zip(regressors, coefficients, strict=True):
        if "[" in regressor.name and not np.isnan(coefficient):
            factor_labels = {format_term_label(regressor.term), _LEVEL_SUFFIX_PATTERN.sub("", regressor.name)}
            for label in factor_labels.difference(terms):
                terms_by_factor.setdefault(_remove_whitespace(label), []).append(regressor.name)
    for text in map(str, texts):
        if term_set := _expand_term_set(_EQUALS_ZERO_PATTERN.sub("", text), terms, terms_by_factor):
            yield from (Hypothesis(build_column_node(term), ZERO) for term in term_set)
        else:
            yield from parse_hypotheses(_expand_sums(text, terms, terms_by_factor), terms)


def _expand_term_set(text: str, terms: Sequence[str], terms_by_factor: Mapping[str, list[str]]) -> list[str] | None:
    """Return the terms of the factor, polynomial or range of lags that `text` names, or None if it names none."""
    if text.strip() in terms:
        return None
    return terms_by_factor.get(_remove_whitespace(text)) or expand_lag_range(text.strip(), terms)


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _expand_sums(text: str, terms: Sequence[str], terms_by_factor: Mapping[str, list[str]]) -> str:
    """Replace each call such as sum(lag(x, 0:4)) by the sum of its terms."""

    def expand_sum(match: re.Match[str]) -> str:
        if any(match[0] in term for term in terms):
            return match[0]
        if (summands := _expand_term_set(match[1], terms, terms_by_factor)) is None:
            raise BetahatError(f"{match[0]} is not a sum of terms. Write sum(lag(x, 0:4)), sum(a_factor) or a + b.")
        return f"({' + '.join(map(quote_column_name, summands))})"

    return _SUM_PATTERN.sub(expand_sum, text)


def _evaluate_jacobian(
    expressions: Sequence[Node], terms: Sequence[str], evaluate_node: Callable[[Node], float]
) -> tuple[Floats, bool]:
    """Return the derivatives of `expressions` by `terms`, and whether all of them are constants."""
    term_indices = {term: index for index, term in enumerate(terms)}
    jacobian = np.zeros((len(expressions), len(terms)))
    is_linear = True
    for gradient, expression in zip(jacobian, expressions, strict=True):
        for node in set(expression.find_column_nodes()):
            derivative = differentiate_expression(expression, node)
            gradient[term_indices[node.value]] = evaluate_node(derivative)
            is_linear = is_linear and not derivative.find_column_nodes()
    return jacobian, is_linear


def _move_terms_left(hypothesis: Hypothesis) -> Hypothesis:
    """Return an equivalent hypothesis whose right side is a constant."""
    left, right, alternative = hypothesis
    if not right.find_column_nodes():
        return hypothesis
    subtrahend = f"({right.code})" if right.is_chain_of("+", "-") else right.code
    return Hypothesis(Node(f"{left.code} - {subtrahend}", "chain", ("-",), (left, right)), ZERO, alternative)


def _build_node_evaluator(coefficients: Mapping[str, float]) -> Callable[[Node], float]:
    """Return a function that evaluates an expression in `coefficients`, by treating them as a table of one row."""
    for term, coefficient in coefficients.items():
        if np.isnan(coefficient):
            raise BetahatError(f"{term} was dropped from the fit, so it has no coefficient. The fit's notes say why.")
    columns = {term: Column(np.array([coefficient])) for term, coefficient in coefficients.items()}
    row = RowRange(Partition(ColumnTable(columns, 1), PanelSpec()), 0, 1, {})
    return cache(lambda node: evaluate_as_float64(node, row).item())


def _check_gradients(restrictions: LinearizedRestrictions) -> None:
    """Raise BetahatError unless each restriction has a finite value and a finite, nonzero gradient."""
    rows = zip(restrictions.labels, restrictions.jacobian, restrictions.discrepancies, strict=True)
    for label, gradient, discrepancy in rows:
        if not (np.isfinite(discrepancy) and np.isfinite(gradient).all()):
            raise BetahatError(f"{label} or its derivative is not a finite number at the estimates. Rewrite it.")
        if not gradient.any():
            raise BetahatError(f'{label} does not depend on the coefficients. Name a term, as in "educ = 0.1".')


def find_independent_restrictions(restrictions: LinearizedRestrictions) -> list[int]:
    """Return the indices of the restrictions that earlier ones do not imply.

    Gram-Schmidt orthogonalises the gradients, and applies the same row operations to the discrepancies. A restriction
    whose gradient is eliminated is redundant if its discrepancy is eliminated too, and contradictory otherwise.

    Raises:
        BetahatError: If a restriction is contradictory, or fails `_check_gradients`.
    """
    _check_gradients(restrictions)
    scaled_jacobian = restrictions.jacobian / np.maximum(np.abs(restrictions.jacobian).max(axis=0), 1e-300)
    norms = np.linalg.norm(scaled_jacobian, axis=1)
    gradients = scaled_jacobian / norms[:, None]
    discrepancies = restrictions.discrepancies / norms
    magnitudes = (np.abs(restrictions.estimates) + np.abs(restrictions.null_values)) / norms
    basis = np.zeros_like(gradients)
    basis_discrepancies = np.zeros_like(discrepancies)
    independent_rows = []
    for index, label in enumerate(restrictions.labels):
        projections = basis[:index] @ gradients[index]
        residual_gradient = gradients[index] - projections @ basis[:index]
        residual_discrepancy = discrepancies[index] - projections @ basis_discrepancies[:index]
        residual_norm = np.linalg.norm(residual_gradient)
        if residual_norm > REDUNDANCY_TOLERANCE:
            basis[index] = residual_gradient / residual_norm
            basis_discrepancies[index] = residual_discrepancy / residual_norm
            independent_rows.append(index)
        elif abs(residual_discrepancy) > CONSISTENCY_TOLERANCE * magnitudes[: index + 1].sum():
            relation = "contradicts" if restrictions.is_linear else "cannot be tested together with"
            raise BetahatError(f"The restriction on {label} {relation} those before it. Remove one of them.")
    return independent_rows
