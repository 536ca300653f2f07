"""Phrases that describe a change in one regressor and the resulting change in the prediction."""

from collections.abc import Mapping
from math import expm1, log, log1p
from typing import NamedTuple

from betahat.design.event_bins import Direction, mark_pooled
from betahat.display import format_significant
from betahat.formula.functions import FACTOR_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.reporting.explain.variable_ranges import VariableRange

MAX_LOG_CHANGE_AS_PERCENT = log(1000)
"""A larger increase in a logged outcome is stated in log units."""
_LINK_SCALE_TEMPLATES = {
    None: "{}",
    "log": "the log of predicted {}",
    "logit": "the log-odds of {}",
    "probit": "the probit index of {}",
}


class RegressorComponent(NamedTuple):
    """One multiplicand of a regressor: a power of a variable, or the dummy of a factor's level."""

    node: Node
    power: int = 1
    level: str | None = None


class PhraseBuilder(NamedTuple):
    outcome: Node
    variable_ranges: Mapping[Node, VariableRange]
    """Empty for a loaded fit."""
    pooled_levels: Mapping[Node, Mapping[str, Direction]]
    """For each factor, the levels that are end bins of an event window."""
    link: str | None = None
    """The name of the link function, unless it is the identity."""

    @property
    def scale_label(self) -> str:
        """The quantity that is linear in the coefficients."""
        return _LINK_SCALE_TEMPLATES[self.link].format(self.outcome.label)

    def describe_level(self, factor: Node, label: str) -> str:
        direction = self.pooled_levels[factor].get(label)
        return mark_pooled(f"{label} or {direction}", is_pooled=True) if direction else label

    def is_dummy(self, node: Node) -> bool:
        return node in self.variable_ranges and self.variable_ranges[node].is_dummy

    def is_discrete(self, component: RegressorComponent) -> bool:
        return component.level is not None or self.is_dummy(component.node)

    def describe_condition(self, component: RegressorComponent, value: int = 1) -> str:
        """Return a condition such as "female = 1" or "region is south". `value` does not apply to a factor's level."""
        node = component.node
        if component.level is not None:
            return f"{get_factor_name(node)} is {self.describe_level(node, component.level)}"
        is_boolean_expression = node.kind == "chain" and not node.is_chain_of("+", "-", "*", ":", "/", "^")
        if is_boolean_expression and self.is_dummy(node):
            return f"{node.label} is {'true' if value else 'false'}"
        return f"{node.label} = {value}"

    def describe_effect(self, component: RegressorComponent, slope: float, baseline: str = "") -> str:
        """Describe a change in `component` alone. `baseline` is the condition that a dummy is compared with."""
        node = component.node
        if self.is_discrete(component):
            condition = self.describe_condition(component)
            return f"where {condition}, {self.describe_outcome_change(slope)} than where {baseline}"
        if node.is_call_to("log") and (logged_outcome := self.get_logged_outcome()):
            return (
                f"with {node.args[0].label} 1% higher, predicted {logged_outcome.label} is "
                f"about {format_significant(abs(slope))}% {describe_direction(slope)}: an elasticity"
            )
        if node.is_call_to("log"):
            return f"with {node.args[0].label} 1% higher, {self.describe_outcome_change(slope * log1p(0.01))}"
        if node.is_call_to("scale"):
            return f"with {node.args[0].label} one standard deviation higher, {self.describe_outcome_change(slope)}"
        return f"with {node.label} one unit higher, {self.describe_outcome_change(slope)}"

    def get_logged_outcome(self) -> Node | None:
        """Return the variable whose logarithm the model predicts, if there is one."""
        if self.link is None:
            return self.outcome.args[0] if self.outcome.is_call_to("log") else None
        return self.outcome if self.link == "log" else None

    def describe_outcome_change(self, change: float) -> str:
        """State `change` in percent for a logged outcome, in percentage points for a dummy, and otherwise in units."""
        outcome = self.outcome
        direction = describe_direction(change)
        if (logged_outcome := self.get_logged_outcome()) and change < MAX_LOG_CHANGE_AS_PERCENT:
            return f"predicted {logged_outcome.label} is {_format_log_change_as_percent(change)} {direction}"
        if self.link == "logit" and change < MAX_LOG_CHANGE_AS_PERCENT:
            percent = format_significant(abs(100 * expm1(change)), 3)
            return f"the odds of {outcome.label} are {percent}% {direction}"
        if self.link:
            return f"{self.scale_label} is {format_significant(abs(change))} {direction}"
        if self.is_dummy(outcome):
            event = self.describe_condition(RegressorComponent(outcome))
            percentage_points = format_significant(abs(100 * change))
            return f"the predicted probability that {event} is {percentage_points} percentage points {direction}"
        return f"predicted {outcome.label} is {format_significant(abs(change))} {direction}"


def get_factor_name(node: Node) -> str:
    return node.args[0].label if node.is_call_to(*FACTOR_FUNCTIONS) else node.label


def describe_direction(change: float) -> str:
    return "lower" if change < 0 else "higher"


def _format_log_change_as_percent(change: float) -> str:
    """Return the magnitude of 100(exp(change) − 1), with the approximation 100 × change if that is informative."""
    exact = format_significant(abs(100 * expm1(change)), 3)
    approximate = format_significant(abs(100 * change), 3)
    if exact != approximate and abs(change) < 1:
        return f"approximately {approximate}% (exactly {exact}%)"
    return f"{exact}%"
