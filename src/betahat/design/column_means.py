"""The means of a model's columns over the rows used, with some variables held at values or differentiated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import add
from typing import Any, NamedTuple

import numpy as np

from betahat.design.evaluate import evaluate_as_float64, evaluate_expression
from betahat.design.groups import Value, to_python_values
from betahat.design.layout import Regressor
from betahat.design.levels import encode_levels
from betahat.design.row_filter import FilteredBlock
from betahat.design.sample import Sample
from betahat.errors import BetahatError
from betahat.formula.derivative import (
    ONE,
    ZERO,
    build_binary_node,
    build_call_node,
    build_number_node,
    differentiate_expression,
)
from betahat.formula.functions import CROSS_ROW_FUNCTIONS, MATH_FUNCTIONS, STATEFUL_TRANSFORMS
from betahat.formula.nodes import Node
from betahat.kernels.arrays import Floats

MeanExpression = tuple[Node, tuple[Node, ...]]
"""An expression, and the factors by whose levels it is summed."""
_TOTAL_WEIGHT: MeanExpression = (ONE, ())


class UndefinedEffectError(BetahatError):
    """The model has no predictions for the requested change in a variable."""


class Counterfactual(NamedTuple):
    fixed_values: Mapping[Node, Value]
    """The value at which each variable is held. A factor is keyed by `get_factor_variable`."""
    derivative_variable: Node | None = None
    """The variable to differentiate by."""
    omitted_factor: Node | None = None
    """A factor whose dummies all count as 1."""


def compute_column_means(sample: Sample, regressors: Sequence[Regressor], setting: Counterfactual) -> Floats:
    """Return the weighted mean of each column of Z under `setting`, and 0 for columns not among `regressors`."""
    entries = locate_column_sums(sample, regressors, setting)
    expressions = list(dict.fromkeys([_TOTAL_WEIGHT, *(expression for expression, _ in entries.values())]))
    if any(node.find_column_nodes() or factors for node, factors in expressions):
        sums, _ = sample.map_reduce(partial(_sum_expressions, expressions), _add_elementwise)
    else:  # the derivative of a linear term is constant, and needs no pass
        sums = [evaluate_as_float64(node, sample.rows) for node, _ in expressions]
    sums_by_expression = dict(zip(expressions, sums, strict=True))
    means = np.zeros(sample.design.layout.column_count)
    for column, (expression, level_indices) in entries.items():
        means[column] = sums_by_expression[expression][level_indices] / sums_by_expression[_TOTAL_WEIGHT]
    return means


def locate_column_sums(
    sample: Sample, regressors: Sequence[Regressor], setting: Counterfactual
) -> dict[int, tuple[MeanExpression, tuple[int, ...]]]:
    """Map each column that is not zero under `setting` to its expression, and its index in that expression's sums."""
    encodings = sample.design.encodings
    factors = {node for regressor in regressors for node, _ in regressor.levels} - {setting.omitted_factor}
    held_labels = {node: _find_held_label(sample, node, setting.fixed_values) for node in factors}
    entries = {}
    for regressor in regressors:
        levels = {node: label for node, label in regressor.levels if node != setting.omitted_factor}
        if all(held_labels[node] in (None, label) for node, label in levels.items()):
            free_factors = tuple(node for node in levels if held_labels[node] is None)
            level_indices = tuple(encodings[node.code].labels.index(levels[node]) for node in free_factors)
            expression = (_build_numeric_expression(regressor, setting), free_factors)
            entries[regressor.column] = (expression, level_indices)
    return entries


def list_differentiable_inputs(node: Node) -> list[Node]:
    """The variables of an expression: its columns, step functions and lags, each of which counts as one variable."""
    is_smooth_call = node.is_call_to("I", "ifelse", *MATH_FUNCTIONS, *STATEFUL_TRANSFORMS)
    is_smooth = (
        node.kind == "group"
        or (node.kind, node.value) == ("prefix", "-")
        or node.is_chain_of("+", "-", "*", ":", "/", "^")
        or (is_smooth_call and not node.is_call_to("floor", "ceil", "mean"))
    )
    if not is_smooth:
        return [node] if node.find_column_nodes() else []
    arguments = node.args[1:] if node.is_call_to("ifelse") else node.args
    return [leaf for argument in arguments for leaf in list_differentiable_inputs(argument)]


def iter_current_period_nodes(node: Node) -> Iterator[Node]:
    """Yield `node` and its descendants, except the arguments of lags, leads, differences and means."""
    yield node
    if not node.is_call_to(*CROSS_ROW_FUNCTIONS):
        for argument in node.args:
            yield from iter_current_period_nodes(argument)


def get_factor_variable(factor: Node) -> Node:
    """Return the variable whose values are the levels of `factor`: g for both g and factor(g)."""
    return factor.args[0].unwrapped if factor.is_call_to("C", "factor") else factor.unwrapped


def list_regressor_inputs(regressor: Regressor) -> list[Node]:
    """Return the variables of a regressor, numeric ones first."""
    numeric = [leaf for atom, _ in regressor.powers for leaf in list_differentiable_inputs(atom)]
    return [*numeric, *(get_factor_variable(factor) for factor, _ in regressor.levels)]


def _find_held_label(sample: Sample, factor: Node, fixed: Mapping[Node, Value]) -> str | None:
    """Return the level that `fixed` implies for `factor`, or None if the factor does not depend on `fixed`."""
    variable = get_factor_variable(factor)
    held_input = next((node for node in iter_current_period_nodes(variable) if node in fixed), None)
    if held_input is None:
        return None
    if variable in fixed:
        value = fixed[variable]
    elif _is_determined(variable, fixed):
        column = evaluate_expression(_substitute_values(variable, fixed), sample.rows)
        (value,) = to_python_values(column._replace(values=np.ravel(column.values), present=None))
    else:
        raise UndefinedEffectError(f"setting {held_input.label} also changes the level of {factor.label}")
    levels = sample.design.encodings[factor.code]
    if value not in levels.values:
        raise UndefinedEffectError(f"{factor.label} has no level {value!r}")
    return str(levels.labels[levels.values.index(value)])


def _is_determined(node: Node, fixed: Mapping[Node, Value]) -> bool:
    if node in fixed:
        return True
    return (
        node.kind != "name"
        and not node.is_call_to(*CROSS_ROW_FUNCTIONS)
        and all(_is_determined(argument, fixed) for argument in node.args)
    )


def _build_numeric_expression(regressor: Regressor, setting: Counterfactual) -> Node:
    """The product of the numeric variables of `regressor`, differentiated and substituted as `setting` says."""
    node = ONE
    for atom, power in regressor.powers:
        factor = atom if power == 1 else build_binary_node(atom, "^", build_number_node(power))
        node = factor if node is ONE else build_binary_node(node, "*", factor)
    if setting.derivative_variable is not None:
        node = _differentiate_node(node, setting.derivative_variable)
    return _substitute_values(node, setting.fixed_values) if setting.fixed_values else node


def _differentiate_node(node: Node, variable: Node) -> Node:
    def differentiate_special(call: Node) -> Node:
        """The rules for ifelse(), % and stateful transforms. Any other function is piecewise constant."""
        if call.is_call_to("ifelse"):
            condition, *branches = call.args
            return build_call_node("ifelse", condition, *(_differentiate_node(branch, variable) for branch in branches))
        if call.is_chain_of("%") and not any(variable in divisor.iter_nodes() for divisor in call.args[1:]):
            return _differentiate_node(call.args[0], variable)
        if call.is_call_to(*STATEFUL_TRANSFORMS) and not call.is_call_to("mean"):
            return build_binary_node(build_call_node("slope", call), "*", _differentiate_node(call.args[0], variable))
        return ZERO

    return differentiate_expression(node, variable, differentiate_special)


def _substitute_values(node: Node, fixed: Mapping[Node, Any]) -> Node:
    """Replace the `fixed` variables by literals. Nodes keep their code, which is the key of their encoding."""
    if node in fixed:
        if isinstance(value := fixed[node], str):
            return Node(repr(value), "text", value, (node,))  # comparisons look up the declared order of `node`
        return build_number_node(value + 0)  # booleans become integers
    if node.is_call_to(*CROSS_ROW_FUNCTIONS):
        return node
    return replace(node, args=tuple(_substitute_values(argument, fixed) for argument in node.args))


def _sum_expressions(expressions: Sequence[MeanExpression], blocks: Iterator[FilteredBlock]) -> list[Any]:
    """The weighted sum of each expression: a scalar, or an array with an axis for each of its factors."""
    totals: list[Any] = [0.0] * len(expressions)
    for block in blocks:
        rows = block.rows
        weights = 1.0 if block.weights is None else block.weights
        for index, (node, factors) in enumerate(expressions):
            values = np.broadcast_to(evaluate_as_float64(node, rows) * weights, rows.row_count)
            if block.keep is not None:
                values = np.where(block.keep, values, 0.0)
            if factors:
                shape = [len(rows.encodings[factor.code].labels) for factor in factors]
                codes = np.ravel_multi_index([encode_levels(factor, rows, block.keep) for factor in factors], shape)
                totals[index] += np.bincount(codes, values, prod(shape)).reshape(shape)
            else:
                totals[index] += values.sum()
    return totals


def _add_elementwise(first: list[Any], second: list[Any]) -> list[Any]:
    return list(map(add, first, second, strict=True))
