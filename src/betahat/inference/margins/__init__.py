"""Average marginal effects on the scale of the outcome.

In a linear model each effect is one contrast of the coefficients. With a link function, it is a mean response.
"""

from collections.abc import Mapping
from math import isfinite, nan
from typing import Any, NamedTuple

import numpy as np

from betahat import limits
from betahat.design.event_bins import describe_pooled_bin, find_pooled_levels
from betahat.design.layout import format_dummy_name
from betahat.design.spec import Names
from betahat.estimate import Estimate
from betahat.estimators.pipeline import FitResult
from betahat.formula.nodes import Node
from betahat.inference.coefficients import compute_inference, run_t_tests
from betahat.inference.estimability import (
    COEFFICIENT_ROUNDING,
    EXACT_TOLERANCE,
    compute_alias_residual,
    compute_standard_deviations,
    is_exact_alias,
)
from betahat.inference.margins.linear import compute_linear_effects
from betahat.inference.margins.mean_response import (
    MeanResponse,
)
from betahat.inference.margins.nonlinear import compute_response_effects
from betahat.inference.margins.variables import EffectsOrReason, find_factor, resolve_variables
from betahat.kernels.arrays import Floats
lazy from betahat.inference.margins.absorbed_errors import compute_absorbed_errors, supports_absorbed_errors

ESTIMABILITY_TOLERANCE = 1e-6
"""A gradient is estimable if its product with each alias is below this fraction of the sum of the absolute terms."""
ABSORBED_EFFECTS_NOTE = (
    "no standard error: with absorbed effects, it needs a covariance other than HC2 and HC3, and at most "
    f"{limits.MARGIN_ELEMENTS:,} groups × marginal effects"
)


class _MarginalEffect(NamedTuple):
    term: str
    response: MeanResponse
    """NaN if the effect is null."""
    note: str | None = None


def compute_marginal_effects(result: FitResult, variables: Names, at: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns of `tidy`, and a `note` column if any effect is null or pooled."""
    estimate = result.estimate
    estimate.predictor.require_link_derivatives("margins()")
    solution = estimate.solution
    selected_variables, fixed_values = resolve_variables(estimate, variables, at)
    is_linear = estimate.predictor.link is None
    compute_effects = compute_linear_effects if is_linear else compute_response_effects
    effects_by_variable = compute_effects(estimate, selected_variables, fixed_values)
    effects = [
        effect
        for variable in selected_variables
        for effect in _label_effects(estimate, variable, effects_by_variable[variable])
    ]
    shape = (len(effects), len(solution.coefficients))
    values = np.array([effect.response.value for effect in effects])
    gradients = np.reshape([effect.response.gradient for effect in effects], shape)
    displacements = np.reshape([effect.response.displacement for effect in effects], shape)
    notes = [effect.note for effect in effects]
    for index, reason in _find_inestimable(estimate, displacements).items():
        values[index] = np.nan
        gradients[index] = np.nan
        notes[index] = reason
    if is_linear or not estimate.effects:
        inference = compute_inference(result, values, gradients @ solution.to_coefficients)
    else:
        std_errors = np.full(len(effects), nan)
        indices = [index for index in np.flatnonzero(~np.isnan(values)) if effects[index].response.effect_gradient.size]
        if indices and supports_absorbed_errors(result):
            effect_gradients = np.array([effects[index].response.effect_gradient for index in indices])
            std_errors[indices] = compute_absorbed_errors(result, gradients[indices], effect_gradients)
        else:
            notes = [note or ABSORBED_EFFECTS_NOTE for note in notes]
        inference = run_t_tests(values, std_errors, result.covariance.df, result.level)
    columns = {"term": [effect.term for effect in effects], **inference._asdict()}
    return columns | {"note": notes} if any(notes) else columns


def _label_effects(estimate: Estimate, variable: Node, responses: EffectsOrReason) -> list[_MarginalEffect]:
    """Name the effects of `variable`, and replace those that are undefined or not finite by NaN."""
    notes = _build_effect_notes(estimate, variable)
    undefined_gradient = np.full(len(estimate.solution.coefficients), nan)
    undefined = MeanResponse(nan, undefined_gradient, undefined_gradient)
    if isinstance(responses, str):
        return [_MarginalEffect(term, undefined, responses) for term in notes]
    effects = []
    for (term, note), response in zip(notes.items(), responses, strict=True):
        if isfinite(response.value) and np.isfinite(response.gradient).all():
            effects.append(_MarginalEffect(term, response, note))
        else:
            effects.append(_MarginalEffect(term, undefined, "a term or its derivative is not finite in some rows"))
    return effects


def _build_effect_notes(estimate: Estimate, variable: Node) -> dict[str, str | None]:
    """Map the name of each effect of `variable` to a note if its level pools several periods, and else to None."""
    factor = find_factor(estimate, variable)
    if factor is None:
        return {variable.label: None}
    design = estimate.sample.design
    levels = design.encodings[factor.code]
    pooled = find_pooled_levels(design, factor)
    notes = {}
    for index, label in enumerate(levels.labels):
        if index != levels.reference:
            note = f"pooled: {describe_pooled_bin(label, pooled[label])}" if label in pooled else None
            notes[format_dummy_name(factor, label)] = note
    return notes


def _find_inestimable(estimate: Estimate, gradients: Floats) -> dict[int, str]:
    """Map the index of each gradient that depends on which collinear term was dropped to the reason."""
    if not estimate.solution.aliases:
        return {}
    deviations = compute_standard_deviations(estimate)
    magnitudes = np.abs(estimate.means)
    column_scales = np.where(deviations <= EXACT_TOLERANCE * magnitudes, magnitudes, deviations)
    reasons: dict[int, str] = {}
    for regressor in estimate.regressors:
        if (alias := estimate.solution.aliases.get(regressor.column)) is None:
            continue
        contributions = np.abs(alias) * column_scales
        is_exact = is_exact_alias(estimate, alias, deviations)
        if is_exact:
            is_noise = contributions <= COEFFICIENT_ROUNDING * contributions.max()
        else:
            residual = compute_alias_residual(estimate, alias)
            is_noise = contributions < max(ESTIMABILITY_TOLERANCE * contributions.max(), residual)
        is_noise[regressor.column] = False
        alias = np.where(is_noise, 0, alias)
        scales = np.abs(gradients) @ np.abs(alias)
        tolerances = ESTIMABILITY_TOLERANCE * scales
        if is_exact:  # A gradient is a difference of means, so its error also grows with their magnitudes.
            tolerances = np.minimum(tolerances, EXACT_TOLERANCE * (scales + (magnitudes + deviations) @ np.abs(alias)))
        for index in np.flatnonzero(np.abs(gradients @ alias) > tolerances).tolist():
            reasons.setdefault(index, f"it depends on the coefficient of {regressor.name}, which was dropped")
    return reasons
