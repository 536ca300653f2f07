"""Detection of the two-part formulas of R's ivreg, whose instruments would be absorbed as fixed effects."""

from dataclasses import replace

from betahat.formula.model import Formula
from betahat.formula.terms import Term, format_term_label


def reject_ivreg_formula(formula: Formula) -> None:
    """Raise a BetahatError with the equivalent betahat formula if `formula` has ivreg's form, `y ~ x + p | x + z`.

    ivreg lists the controls on both sides of the bar, and at least one instrument for each other regressor. The valid
    formula `y ~ x + year | firm + year` has the same form, so call this only if a variable after the bar is continuous.
    """
    if formula.endogenous or any(effect.slopes for effect in formula.absorbed):
        return
    keys = [effect.key for effect in formula.absorbed]
    repeated_terms = [term for term in formula.terms if term in keys]
    controls = tuple(term for term in formula.terms if _remove_factor_calls(term) in keys)
    endogenous = tuple(term for term in formula.terms if term not in controls)
    instruments = tuple(key for key in keys if key not in map(_remove_factor_calls, controls))
    if repeated_terms and 0 < len(endogenous) <= len(instruments):
        term = repeated_terms[0]
        instrumented = replace(formula, terms=controls, absorbed=(), endogenous=endogenous, instruments=instruments)
        raise term[0].build_error(
            f"{format_term_label(term)} is on both sides of the bar, as in R's ivreg, but here fixed effects follow "
            f"the bar. For instrumental variables, write {instrumented.format()}. "
            f"For fixed effects, write {replace(formula, terms=endogenous).format()}."
        )


def _remove_factor_calls(term: Term) -> Term:
    return tuple(node.args[0] if node.is_call_to("C", "factor") else node for node in term)
