"""Detect variables whose effect on the predictions is not a function of the coefficients alone."""

from betahat.design.column_means import iter_current_period_nodes, list_differentiable_inputs, list_regressor_inputs
from betahat.errors import format_list
from betahat.estimate import Estimate, LeastSquaresEstimate
from betahat.formula.nodes import Node
from betahat.inference.row_values import list_kept_regressors


def describe_absorption(estimate: Estimate | LeastSquaresEstimate, variable: Node, is_discrete: bool) -> str | None:
    """Return why the absorbed effects contain part of the effect of `variable`, or None if they do not."""
    if estimate.effects is None:
        return None
    absorbed = estimate.spec.formula.absorbed
    find_inputs = iter_current_period_nodes if is_discrete else list_differentiable_inputs
    for effect in absorbed:
        if any(variable in find_inputs(slope) for slope in effect.slopes):
            return f"{variable.label} also acts through the absorbed slopes {effect.label}"
        if any(variable in find_inputs(key) for key in effect.key):
            return f"the main effect of {variable.label} is absorbed by {effect.label}"
    if any(set(list_regressor_inputs(regressor)) == {variable} for regressor in list_kept_regressors(estimate)):
        return None
    # Without a main effect, the variable may be constant within groups, as a person's sex is in a panel.
    is_nested = estimate.effects.find_nested_effects(estimate.sample, [(variable,)])
    labels = [effect.label for effect, nested in zip(absorbed, is_nested, strict=True) if nested]
    return f"the main effect of {variable.label} is absorbed by {format_list(labels)}" if labels else None
