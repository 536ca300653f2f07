"""Reject controls and instruments that are functions of an endogenous regressor, and detect lagged outcomes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from betahat.formula.functions import PANEL_FUNCTIONS
from betahat.formula.model import FixedEffectTerm, Formula
from betahat.formula.nodes import Node
from betahat.formula.parser import parse_expression
from betahat.formula.terms import Term, format_term_label

Inputs = frozenset[tuple[str, int]]
"""The columns that an expression reads, each with its lag in periods."""


def check_exogeneity(formula: Formula) -> None:
    """Raise if a term that must be exogenous contains an endogenous regressor: 2SLS would instrument it with itself.

    A term contains an endogenous regressor if it reads all of that regressor's inputs. So the control g is valid
    beside the endogenous p:g, and lag(p) beside p. Each message gives a corrected formula.
    """
    endogenous = {term: inputs for term in formula.endogenous if (inputs := _collect_inputs(term))}
    _check_controls(formula, endogenous)
    for effect in formula.absorbed:
        _check_fixed_effect(formula, effect, endogenous)
    _check_instruments(formula, endogenous)


def has_lagged_outcome(formula: Formula) -> bool:
    """Return whether a regressor is a lag, a lead or a difference of a column of the outcome."""
    outcome_columns = set(formula.outcome.find_column_nodes())
    nodes = (node for term in formula.terms for atom in term for node in atom.iter_nodes())
    return any(node.is_call_to(*PANEL_FUNCTIONS) and outcome_columns & set(node.find_column_nodes()) for node in nodes)


def _check_controls(formula: Formula, endogenous: dict[Term, Inputs]) -> None:
    if controls := _find_dependent_terms(formula.terms, endogenous):
        control, regressor = next(iter(controls.items()))
        corrected = _make_controls_endogenous(formula, controls)
        raise control[0].build_error(
            f"The control {format_term_label(control)} contains the endogenous regressor "
            f"{format_term_label(regressor)}, so it needs an instrument too: {corrected.format()}"
        )


def _check_fixed_effect(formula: Formula, effect: FixedEffectTerm, endogenous: dict[Term, Inputs]) -> None:
    term = (*effect.key, *effect.slopes)
    regressor = _find_contained_regressor(term, endogenous)
    if regressor is None:
        return
    absorbed = tuple(other for other in formula.absorbed if other != effect)
    factors = tuple(parse_expression(f"factor({node.code})") for node in effect.key)
    controls = {factors: regressor}
    if slopes := [slope for slope in effect.slopes if _find_contained_regressor((*effect.key, slope), endogenous)]:
        controls = {(*factors, slope): regressor for slope in slopes}
        exogenous_slopes = tuple(slope for slope in effect.slopes if slope not in slopes)
        absorbed += (effect._replace(slopes=exogenous_slopes),)
    corrected = _make_controls_endogenous(replace(formula, absorbed=absorbed), controls)
    raise term[-1].build_error(
        f"The absorbed effect {effect.label} contains the endogenous regressor {format_term_label(regressor)}, "
        f"so it needs an instrument too: {corrected.format()}"
    )


def _check_instruments(formula: Formula, endogenous: dict[Term, Inputs]) -> None:
    # A predetermined regressor may be instrumented by its own difference: lag(y) by lag(diff(y)).
    contemporaneous = {term: inputs for term, inputs in endogenous.items() if any(lag == 0 for _, lag in inputs)}
    if invalid := _find_dependent_terms(formula.instruments, contemporaneous):
        instrument, regressor = next(iter(invalid.items()))
        valid = tuple(term for term in formula.instruments if term not in invalid)
        remedy = f": {replace(formula, instruments=valid).format()}" if valid else ", as in y ~ x | p ~ z."
        raise instrument[0].build_error(
            f"The instrument {format_term_label(instrument)} contains the endogenous regressor "
            f"{format_term_label(regressor)}. Use only exogenous instruments{remedy}"
        )


def _find_dependent_terms(terms: Iterable[Term], endogenous: dict[Term, Inputs]) -> dict[Term, Term]:
    """Each of `terms` that contains an endogenous regressor, with the first such regressor."""
    return {term: regressor for term in terms if (regressor := _find_contained_regressor(term, endogenous))}


def _find_contained_regressor(term: Term, endogenous: dict[Term, Inputs]) -> Term | None:
    term_inputs = _collect_inputs(term)
    return next((regressor for regressor, inputs in endogenous.items() if inputs <= term_inputs), None)


def _collect_inputs(nodes: Iterable[Node]) -> Inputs:
    return frozenset(item for node in nodes for item in _iter_inputs(node))


def _iter_inputs(node: Node) -> Iterator[tuple[str, int]]:
    if node.kind == "name":
        yield node.value, 0
    elif node.is_call_to(*PANEL_FUNCTIONS) and type(periods := node.get_option("k", 1)) is int:
        shifts = {"lag": [periods], "lead": [-periods], "diff": [0, periods]}[node.value]
        yield from ((name, lag + shift) for name, lag in _collect_inputs(node.args) for shift in shifts)
    elif not node.is_call_to("is_missing"):
        yield from _collect_inputs(node.args)


def _make_controls_endogenous(formula: Formula, controls: dict[Term, Term]) -> Formula:
    """`formula` with `controls` made endogenous, and with an instrument derived for each from its regressor's."""
    derived_instruments = (
        _substitute_instrument(control, regressor, instrument)
        for control, regressor in controls.items()
        for instrument in formula.instruments
    )
    unique_instruments = {frozenset(term): term for term in (*formula.instruments, *derived_instruments)}
    return replace(
        formula,
        terms=tuple(term for term in formula.terms if term not in controls),
        endogenous=(*formula.endogenous, *controls),
        instruments=tuple(unique_instruments.values()),
    )


def _substitute_instrument(control: Term, regressor: Term, instrument: Term) -> Term:
    """`control` with `instrument` for `regressor`: z:g for p:g, and z^2 for p^2."""
    if set(regressor) <= set(control):
        return tuple(dict.fromkeys((*instrument, *(node for node in control if node not in regressor))))
    name = regressor[0].find_column_nodes()[0].value
    code = " * ".join(node.code if node.kind in ("name", "call") else f"({node.code})" for node in instrument)
    replacement = code if len(instrument) == 1 else f"I({code})"
    return tuple(_replace_column(node, name, replacement) for node in control)


def _replace_column(node: Node, name: str, replacement: str) -> Node:
    code = node.code
    for column in reversed(parse_expression(code).find_column_nodes()):
        if column.value == name:
            start, stop = column.source_span
            code = code[:start] + replacement + code[stop:]
    return parse_expression(code)
