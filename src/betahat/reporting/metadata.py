"""The description of a model that summaries, tables and coefficient plots use, for any estimator."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import NamedTuple

from betahat.design.event_bins import find_pooled_terms
from betahat.design.sample import Sample
from betahat.design.spec import ModelSpec
from betahat.estimators.pipeline import FitResult
from betahat.formula.terms import format_term_label
from betahat.inference.notes import collect_fit_notes

_RATIO_NAMES = {"log": "Rate ratio", "logit": "Odds ratio"}


class ModelMetadata(NamedTuple):
    """The value of `about` on a result."""

    method: str
    """Such as "OLS" or "2SLS"."""
    formula: str
    outcome: str
    outcome_mean: float
    covariance: str
    weights: str | None = None
    fixed_effects: Mapping[str, int] = {}
    """Each absorbed effect, with its number of groups."""
    instruments: Sequence[str] = ()
    notes: Sequence[str] = ()
    caveats: Sequence[str] = ()
    """The notes about the covariance, which a table must repeat."""
    labels: Mapping[str, str] = {}
    """Variable labels from the data file."""
    inputs: Sequence[str] = ()
    """The paths of the data files, which no output may overwrite."""
    endogenous: Sequence[str] = ()
    centred: bool = True
    """Whether R² compares the fit with the mean, rather than with zero."""
    level: float = 0.95
    """The default confidence level of `tidy`."""
    min_p_value: float = 0.0
    """The resolution of the p-values: the reciprocal of the number of draws for a bootstrap, and otherwise 0."""
    pooled_terms: Sequence[str] = ()
    """The terms that include an end bin of an event window."""
    link: str = "identity"
    """The link function: "identity", "log", "logit" or "probit"."""
    statistic_name: str = "t"
    """The symbol of `tidy`'s statistic: "z" if its reference distribution is the normal."""
    offset: str | None = None
    lists_fixed_effects: bool = True
    """False if the model may control for effects that `fixed_effects` omits, as difference-in-differences does."""

    @property
    def ratio_name(self) -> str:
        """The name of an exponentiated coefficient."""
        return _RATIO_NAMES.get(self.link, "Antilog")


def build_model_metadata(result: FitResult) -> ModelMetadata:
    estimate = result.estimate
    formula = estimate.spec.formula
    source = estimate.sample.source
    group_counts = estimate.effects.sizes if estimate.effects else ()
    return ModelMetadata(
        method=estimate.method,
        formula=formula.text,
        outcome=estimate.outcome.name,
        outcome_mean=estimate.outcome_mean,
        covariance=result.covariance.name,
        weights=_format_weights_label(estimate.spec),
        fixed_effects={effect.label: count for effect, count in zip(formula.absorbed, group_counts, strict=True)},
        instruments=list(map(format_term_label, formula.instruments)) if estimate.scores.is_instrumented else (),
        notes=collect_fit_notes(result),
        caveats=result.covariance.notes,
        labels=source.labels.variables,
        inputs=source.paths,
        endogenous=list(map(format_term_label, formula.endogenous)),
        centred=estimate.scores.has_constant,
        level=result.level,
        min_p_value=1 / getattr(result.covariance.reference, "draws", inf),
        pooled_terms=find_pooled_terms(estimate.sample.design, estimate.regressors),
        link=estimate.predictor.link.name if estimate.predictor.link else "identity",
        offset=estimate.spec.offset.label if estimate.spec.offset else None,
        statistic_name="z" if result.covariance.df == inf else "t",
    )


def build_sample_metadata(sample: Sample, method: str, outcome_mean: float, covariance: str) -> ModelMetadata:
    """Return the metadata of a result that is not a `Fit`, with the fields that `sample` determines."""
    design = sample.design
    return ModelMetadata(
        method=method,
        formula=design.spec.formula.text,
        outcome=design.layout.outcome.name,
        outcome_mean=outcome_mean,
        covariance=covariance,
        weights=_format_weights_label(design.spec),
        labels=sample.source.labels.variables,
        inputs=sample.source.paths,
    )


def _format_weights_label(spec: ModelSpec) -> str | None:
    if spec.weights is None:
        return None
    return f"{spec.weights.label} (frequencies)" if spec.has_frequency_weights else spec.weights.label
