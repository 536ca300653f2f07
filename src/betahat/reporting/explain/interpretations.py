"""The interpretation of each coefficient, which depends on the other terms that share its variables."""

from itertools import chain

from betahat.design.column_means import list_differentiable_inputs, list_regressor_inputs
from betahat.design.event_bins import find_pooled_levels
from betahat.design.layout import Regressor
from betahat.display import format_significant
from betahat.errors import format_list
from betahat.estimate import Estimate
from betahat.formula.functions import CROSS_ROW_FUNCTIONS
from betahat.formula.nodes import Node
from betahat.inference.row_values import list_kept_regressors
from betahat.io.source import NoRowsError
from betahat.reporting.explain.phrases import PhraseBuilder, RegressorComponent, describe_direction, get_factor_name
from betahat.reporting.explain.variable_ranges import compute_variable_ranges

MAX_INTERPRETED_TERMS = 40
_MARGINS_HINT = "fit.margins() gives the marginal effect, where it is estimable."

type RegressorComponents = tuple[RegressorComponent, ...]
"""A regressor, as the multiplicands of a product."""


def describe_coefficients(estimate: Estimate) -> list[str]:
    """Return a paragraph that applies to all coefficients, followed by one for each estimated coefficient."""
    interpreter = _CoefficientInterpreter(estimate)
    regressors = list_kept_regressors(estimate)
    paragraphs = [_describe_ceteris_paribus(estimate, slope_count=len(interpreter.slopes))]
    for regressor in regressors[:MAX_INTERPRETED_TERMS]:
        coefficient = format_significant(estimate.solution.coefficients[regressor.column])
        paragraphs.append(f"{regressor.name} = {coefficient}: {interpreter.describe_coefficient(regressor)}")
    if len(regressors) > MAX_INTERPRETED_TERMS:
        paragraphs.append(f"The other {len(regressors) - MAX_INTERPRETED_TERMS:,} terms are not shown.")
    return paragraphs


def _describe_ceteris_paribus(estimate: Estimate, slope_count: int) -> str:
    held_constant = []
    if slope_count > 1:
        held_constant.append("the other regressors")
    if estimate.effects:
        held_constant.append("the fixed effects")
    sentences = [f"Each comparison holds {format_list(held_constant)} constant."] if held_constant else []
    sentences.append("These are differences in prediction. They are causal effects only if assumption 4 holds.")
    if estimate.predictor.link:
        sentences.append("fit.margins() gives the average effects in the units of the outcome.")
    if dropped_terms := _list_collinear_terms(estimate):
        sentences.append(
            f"The coefficients of the terms that are collinear with {format_list(dropped_terms)} also include the "
            "effect of what was dropped."
        )
    return " ".join(sentences)


def _list_collinear_terms(estimate: Estimate) -> list[str]:
    """Return the dropped terms that are collinear with other regressors, rather than with the fixed effects alone."""
    columns = estimate.solution.aliases.keys() - (estimate.effects.explained if estimate.effects else ())
    return [regressor.name for regressor in estimate.regressors if regressor.column in columns]


class _CoefficientInterpreter:
    """A `describe_` method returns None if the coefficient has no interpretation in isolation."""

    def __init__(self, estimate: Estimate) -> None:
        design = estimate.sample.design
        pooled_levels = {factor: find_pooled_levels(design, factor) for factor in design.plan.factors}
        try:
            variable_ranges = compute_variable_ranges(estimate)
        except NoRowsError:  # a loaded fit has no rows, so ranges are omitted and dummies are not detected
            variable_ranges = {}
        link = estimate.predictor.link
        self.estimate = estimate
        self.phrases = PhraseBuilder(
            estimate.outcome.term[0].unwrapped, variable_ranges, pooled_levels, link.name if link else None
        )
        self.scale_label = self.phrases.scale_label if link else estimate.outcome.name
        self.slopes = {
            _decompose_regressor(regressor): float(estimate.solution.coefficients[regressor.column])
            for regressor in list_kept_regressors(estimate)
            if regressor.column != 0
        }
        self.variable_names = {components: _collect_variable_names(components) for components in self.slopes}

    def describe_coefficient(self, regressor: Regressor) -> str:
        if regressor.column == 0:
            return self.describe_intercept()
        for effect in self.estimate.spec.formula.absorbed:
            slope_inputs = {node for slope in effect.slopes for node in list_differentiable_inputs(slope)}
            if slope_inputs.issuperset(list_regressor_inputs(regressor)):
                return (
                    "it cannot be interpreted alone, since its variable also enters through the group-specific slopes "
                    f"{effect.label}."
                )
        components = _decompose_regressor(regressor)
        if any(component.node.is_call_to("poly") for component in components):
            return f"a term of an orthogonal polynomial, which cannot be interpreted alone. {_MARGINS_HINT}"
        is_isolated = not regressor.levels and not self.find_related_regressors(components)
        if is_isolated and _compute_total_degree(components) > 1:
            outcome_change = self.phrases.describe_outcome_change(self.slopes[components])
            return f"with {regressor.name} one unit higher, {outcome_change}."
        match components:
            case [component] if component.power == 1:
                text = self.describe_main_effect(component)
            case [component]:
                text = self.describe_curvature(component)
            case [_, _]:
                text = self.describe_interaction(components)
            case _:
                text = None
        return (
            text or f"it cannot be interpreted alone, since other terms depend on the same variables. {_MARGINS_HINT}"
        )

    def describe_intercept(self) -> str:
        outcome = self.scale_label
        if self.phrases.link:
            subject = f"{outcome}, net of the offset," if self.estimate.spec.offset else outcome
        elif self.slopes:
            subject = f"predicted {outcome}"
        else:
            subject = f"the mean of {outcome}" if self.estimate.least_squares else f"the estimated mean of {outcome}"
        if not self.slopes:
            return f"{subject.removesuffix(',')}."
        all_components = [component for components in self.slopes for component in components]
        conditions = []
        if any(component.level is None for component in all_components):
            conditions.append("every regressor is 0")
        if any(component.level is not None for component in all_components):
            conditions.append("each factor is at its reference level")
        text = f"{subject} where {format_list(conditions)}."
        ranges = {
            component.node.label: self.phrases.variable_ranges.get(component.node) for component in all_components
        }
        extrapolated_names = [
            name
            for name, variable_range in ranges.items()
            if variable_range and not variable_range.minimum <= 0 <= variable_range.maximum
        ]
        if extrapolated_names:
            text += (
                f" That is outside the data's range of {format_list(extrapolated_names)}, so it is an extrapolation."
            )
        return text

    def describe_main_effect(self, component: RegressorComponent) -> str | None:
        slope = self.slopes[component,]
        related_regressors = self.find_related_regressors((component,))
        square = (component._replace(power=2),)
        if related_regressors == [square]:
            return self.describe_slope_of_quadratic(component.node, slope, self.slopes[square])
        if not all(component in other or _has_same_factor(component, other) for other in related_regressors):
            return None
        baseline = self.describe_baseline(component)
        if baseline is None:
            return f"the intercept for the rows where {self.phrases.describe_condition(component)}."

        interactions = [other for other in related_regressors if component in other]
        moderators = [moderator for interaction in interactions for moderator in interaction if moderator != component]
        conditions = list(dict.fromkeys(self.describe_baseline(moderator, component) for moderator in moderators))
        if None in conditions:
            return None
        text = f"{self.phrases.describe_effect(component, slope, baseline)}."
        if conditions:
            text += f" This holds only where {format_list(conditions)}, because of the interaction."
        return text

    def describe_slope_of_quadratic(self, node: Node, linear_coefficient: float, square_coefficient: float) -> str:
        sign = "−" if square_coefficient < 0 else "+"
        text = (
            f"the slope at {node.label} = 0 only. With the square, the slope of {self.scale_label} is "
            f"{format_significant(linear_coefficient)} {sign} 2 × {format_significant(abs(square_coefficient))} × "
            f"{node.label}."
        )
        if variable_range := self.phrases.variable_ranges.get(node):
            slope_at_mean = linear_coefficient + 2 * square_coefficient * variable_range.mean
            text += (
                f" At the mean, {format_significant(variable_range.mean)}, it is {format_significant(slope_at_mean)}: "
                f"at that rate, {self.phrases.describe_effect(RegressorComponent(node), slope_at_mean)}."
            )
        return text

    def describe_curvature(self, component: RegressorComponent) -> str | None:
        """Describe the squared term of a quadratic, with its turning point."""
        linear_term = (component._replace(power=1),)
        square_coefficient = self.slopes[component,]
        is_quadratic = component.power == 2 and self.find_related_regressors((component,)) == [linear_term]
        if not is_quadratic or square_coefficient == 0:
            return None
        name = component.node.label
        turning_point = -self.slopes[linear_term] / (2 * square_coefficient)
        shape = "falls, so the curve has a maximum" if square_coefficient < 0 else "rises, so the curve has a minimum"
        text = f"the curvature. As {name} increases its slope {shape} at {name} = {format_significant(turning_point)}"
        if variable_range := self.phrases.variable_ranges.get(component.node):
            position = "inside" if variable_range.minimum < turning_point < variable_range.maximum else "outside"
            text += f", {position} the data's range of {variable_range.minimum:.4g} to {variable_range.maximum:.4g}"
        return f"{text}."

    def describe_interaction(self, components: RegressorComponents) -> str | None:
        """Describe a two-way interaction as the change that a moderator makes in the effect of a focal variable.

        The focal variable is preferably continuous, and then preferably one that has a main effect.
        """
        phrases = self.phrases
        focal, moderator = sorted(
            components, key=lambda component: (phrases.is_discrete(component), (component,) not in self.slopes)
        )
        nodes = {focal.node, moderator.node}
        if any(_compute_total_degree(other) > 2 for other in self.slopes if nodes <= _collect_nodes(other)):
            return None
        coefficient = self.slopes[components]
        change = f"{format_significant(abs(coefficient))} {describe_direction(coefficient)}"
        subject = self.describe_focal_effect(focal, moderator)
        if subject is None:
            return None
        if not phrases.is_discrete(moderator):
            return f"with {moderator.node.label} one unit higher, {subject} is {change}."

        condition = phrases.describe_condition(moderator)
        is_only_moderator = all(
            _collect_nodes(other) <= nodes and _compute_total_degree(other) == len(other)
            for other in self.find_related_regressors((focal,))
        )
        if (focal,) not in self.slopes:
            return f"where {condition}, {phrases.describe_effect(focal, coefficient)}." if is_only_moderator else None
        baseline = self.describe_baseline(moderator, focal)
        if baseline is None:
            return None
        text = f"{subject} is {change} where {condition} than where {baseline}"
        if is_only_moderator:
            text += f", which makes it {format_significant(self.slopes[focal,] + coefficient)}"
        return f"{text}."

    def describe_focal_effect(self, focal: RegressorComponent, moderator: RegressorComponent) -> str | None:
        """Name the slope, or the difference between groups, that an interaction modifies."""
        outcome = self.scale_label
        if not self.phrases.is_discrete(focal):
            return f"the slope of {outcome} in {focal.node.label}"
        baseline = self.describe_baseline(focal)
        if baseline is None or (focal,) not in self.slopes or (moderator,) not in self.slopes:
            return None
        condition = self.phrases.describe_condition(focal)
        return f"a difference in differences. The gap in {outcome} between where {condition} and where {baseline}"

    def describe_baseline(
        self, component: RegressorComponent, interacted_with: RegressorComponent | None = None
    ) -> str | None:
        """Return the condition under which `component` is 0, and for a factor all of its other dummies too.

        The dummies are those of the main effect, or of the interaction with `interacted_with`. Return None if every
        level has a dummy.
        """
        if component.level is None:
            return self.phrases.describe_condition(component, 0)
        factor = component.node
        term_nodes = {factor} if interacted_with is None else {factor, interacted_with.node}
        term_components = set(
            chain.from_iterable(other for other in self.slopes if _collect_nodes(other) == term_nodes)
        )
        omitted_levels = [
            self.phrases.describe_level(factor, label)
            for label in self.estimate.sample.design.encodings[factor.code].labels
            if component._replace(level=label) not in term_components
        ]
        if not omitted_levels:
            return None
        relation = "is one of" if len(omitted_levels) > 1 else "is"
        return f"{get_factor_name(factor)} {relation} {format_list(omitted_levels)}"

    def find_related_regressors(self, components: RegressorComponents) -> list[RegressorComponents]:
        """Return the other regressors that depend on a variable of `components`."""
        names = _collect_variable_names(components)
        return [
            other for other, other_names in self.variable_names.items() if other != components and names & other_names
        ]


def _decompose_regressor(regressor: Regressor) -> RegressorComponents:
    powers = [RegressorComponent(node, power) for node, power in regressor.powers]
    levels = [RegressorComponent(node, level=label) for node, label in regressor.levels]
    return (*powers, *levels)


def _collect_nodes(components: RegressorComponents) -> set[Node]:
    return {component.node for component in components}


def _compute_total_degree(components: RegressorComponents) -> int:
    return sum(component.power for component in components)


def _has_same_factor(component: RegressorComponent, other: RegressorComponents) -> bool:
    """Whether `component` is a level of a factor that also appears in the regressor `other`."""
    return component.level is not None and component.node in _collect_nodes(other)


def _collect_variable_names(components: RegressorComponents) -> set[str]:
    """A lag counts as a separate variable, since it can be held constant while the current value changes."""
    names = set()
    for node in _collect_nodes(components):
        variables = [node] if node.is_call_to(*CROSS_ROW_FUNCTIONS) else node.find_column_nodes()
        names |= {variable.label for variable in variables}
    return names
