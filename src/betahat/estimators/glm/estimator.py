"""The `Estimator` behind `poisson`, `logit` and `probit`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np

from betahat.design.encoding import fit_encodings
from betahat.design.partition import RowRange
from betahat.design.sample import Sample
from betahat.design.sample_moments import accumulate_moments
from betahat.errors import BetahatError, format_list, validate_choice
from betahat.estimate import Estimate, LeastSquaresEstimate, Predictor
from betahat.estimators.glm.dense import maximize_dense_likelihood
from betahat.estimators.glm.families import Binomial, Family
from betahat.estimators.glm.newton import Maximum, build_convergence_error, list_moving_terms
from betahat.estimators.glm.outcome import check_numeric_outcome, summarize_outcome
from betahat.estimators.glm.separation import Separation, filter_separated_rows, find_maximum_or_separation
from betahat.estimators.glm.statistics import compute_likelihood_statistics
from betahat.estimators.glm.steps import StepSolver, WorkingRegression
from betahat.estimators.glm.subsample import fit_subsample
from betahat.estimators.glm.working import Coefficients, LikelihoodModel, add_effects
from betahat.kernels.arrays import Floats
from betahat.linalg.block import Block
from betahat.linalg.solution import LeastSquaresSolution
lazy from betahat.estimators.glm.bounded_groups import prepare_absorbed_solver
lazy from betahat.fixed_effects.within import WithinTransform

SHORT_GROUP_ROWS = 30
"""With fewer rows per group on average, the bias of logit and probit, of order 1/rows, gets a note."""


@dataclass(frozen=True)
class GeneralizedLinear:
    """Maximum likelihood for one `family`, on the rows for which the maximum exists."""

    family: Family
    singletons: str = "drop"
    """Whether to "drop" or "keep" the rows that are alone in a group of a fixed effect."""

    def __post_init__(self) -> None:
        validate_choice("singletons", self.singletons, ("drop", "keep"))

    def fit_sample(self, sample: Sample) -> Estimate:
        formula = sample.design.spec.formula
        if formula.endogenous:
            raise BetahatError(
                f"{self.family.method.lower()} takes no instruments. Use ols for 2SLS, or add the first-stage residual "
                "as a regressor (a control function)."
            )
        check_numeric_outcome(sample, self.family)
        with sample.design.kernels.prevent_blas_contention():
            solver = self._prepare_solver(fit_encodings(sample))
            if solver.sample.design.filters != sample.design.filters and solver.sample.design.encodings:
                solver = self._prepare_solver(fit_encodings(solver.sample), solver)  # as if the rows had never existed
            solver, maximum, separating_terms = self._maximize_without_separated_rows(solver)
            regression = solver.fit_working_regression(maximum.point)
        if len(regression.solution.kept) < len(maximum.kept):
            raise build_convergence_error(solver, maximum.point)
        notes = (*_iter_separation_notes(regression, separating_terms), *_iter_bias_notes(regression, self.family))
        return _build_estimate(solver, maximum.point, regression)._replace(notes=notes)

    def _prepare_solver(self, sample: Sample, previous: StepSolver | None = None) -> StepSolver:
        """Check the outcome, and drop the groups that have no estimate."""
        spec = sample.design.spec
        if spec.formula.absorbed:
            return prepare_absorbed_solver(sample, self.family, self.singletons == "drop", previous)
        sample, moments = accumulate_moments(sample)
        sample, outcome = summarize_outcome(sample, self.family)
        shift = moments.means * sample.design.layout.roles.has_intercept
        shift[0] = 0.0
        return StepSolver(sample, LikelihoodModel(self.family, spec.offset, outcome, shift), moments)

    def _maximize_without_separated_rows(self, solver: StepSolver) -> tuple[StepSolver, Maximum, list[str]]:
        """Return the solver of the remaining rows, their maximum, and the terms that separate the others."""
        design = solver.sample.design
        separating_terms: list[str] = []
        result = maximize_dense_likelihood(solver) or find_maximum_or_separation(solver, fit_subsample(solver))
        while isinstance(result, Separation):
            terms = list_moving_terms(solver, result.direction)
            separating_terms += terms
            try:
                solver = self._prepare_solver(filter_separated_rows(design, solver, result, terms), solver)
            except BetahatError as error:
                raise _build_separation_error(solver, separating_terms) from error
            result = find_maximum_or_separation(solver)
        return solver, result, separating_terms


def _iter_separation_notes(regression: WorkingRegression, separating_terms: list[str]) -> Iterator[str]:
    if not separating_terms:
        return
    layout = regression.sample.design.layout
    terms = dict.fromkeys(separating_terms)
    yield (
        f"Separation: {layout.outcome.name} is predicted perfectly in some rows by {format_list(terms, 20)}, so the "
        "likelihood has no maximum. Those rows are dropped, and so is any term that the other rows do not identify."
    )
    kept_columns = set(regression.solution.kept.tolist())
    if names := [item.name for item in layout.regressors if item.name in terms and item.column in kept_columns]:
        yield (
            f"The estimates for {format_list(names, 20)} are relative to the dropped terms, since only those "
            "differences are finite. If the reference level of a factor is separated, choose another with ref=."
        )


def _iter_bias_notes(regression: WorkingRegression, family: Family) -> Iterator[str]:
    sample = regression.sample
    if not (regression.effects and isinstance(family, Binomial) and sample.statistics):
        return
    sizes = list(regression.effects.sizes)
    rows_per_group = sample.statistics.nobs / max(sizes)
    if rows_per_group < SHORT_GROUP_ROWS:
        label = sample.design.spec.formula.absorbed[sizes.index(max(sizes))].label
        yield (
            f"{label} has only {rows_per_group:.1f} rows per group, so the estimates have incidental-parameter bias, "
            "usually away from zero. A linear probability model (ols) does not."
        )


def _build_separation_error(solver: StepSolver, terms: list[str]) -> BetahatError:
    name = solver.sample.design.layout.outcome.name
    return BetahatError(
        f"Complete separation: {name} is predicted perfectly by {format_list(dict.fromkeys(terms))}, so the "
        f"{solver.model.family.method.lower()} estimates do not exist. Remove a term, or check that none is derived "
        "from the outcome."
    )


def _build_estimate(solver: StepSolver, point: Coefficients, regression: WorkingRegression) -> Estimate:
    model = solver.model
    sample, working_moments, solution, effects = regression
    layout = sample.design.layout
    least_squares = LeastSquaresEstimate(
        sample, working_moments, layout.roles, solution, layout.outcome, layout.regressors, effects
    )
    scores = least_squares.build_score_model()._replace(dispersion=1.0, is_asymptotic=True)
    transform = cast("WithinTransform | None", sample.design.transform)
    predictor = Predictor(solution, model.family, partial(_compute_fitted_eta, model, solution, transform))
    compute_statistics = partial(compute_likelihood_statistics, model, point)
    has_trials = scores.spec.weights is not None and not scores.spec.has_frequency_weights
    # The classical variance holds by definition only for a binary outcome, or for proportions with their trials.
    has_known_variance = isinstance(model.family, Binomial) and (not model.outcome.has_proportions or has_trials)
    default_vcov = "classical" if has_known_variance else "HC1"
    moments = solver.moments or working_moments
    return Estimate(
        model.family.method,
        scores,
        predictor,
        moments,
        compute_statistics,
        default_vcov=default_vcov,
        response_mean=model.outcome.mean,
    )


def _compute_fitted_eta(
    model: LikelihoodModel,
    solution: LeastSquaresSolution,
    transform: WithinTransform | None,
    block: Block,
    rows: RowRange,
) -> Floats:
    """Return η for a block of the working regression. Subtracting the residual would lose digits in outliers."""
    without_outcome = block._replace(dense=[np.zeros(block.row_count), *block.dense[1:]])
    eta = Predictor(solution).compute_linear_predictor(without_outcome)
    if transform is not None:  # the regressors are demeaned, so the effects are those of the working outcome
        eta = add_effects(eta + transform.shift[0], transform, transform.coefficients[:, 0], block, rows)
    offset = model.evaluate_offset(block, rows)
    return block.fill_excluded_rows(eta if offset is None else eta + offset, np.nan)
