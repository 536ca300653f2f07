"""The path from a formula and data to an estimate with its covariance, which every estimator shares."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from betahat.covariance.base import CovarianceEstimate, CovarianceEstimator
from betahat.covariance.classical import Classical
from betahat.covariance.registry import Vcov, resolve_covariance
from betahat.design.sample import Sample, load_sample
from betahat.design.spec import ModelSpec, Names, parse_model_spec
from betahat.errors import BetahatError
from betahat.estimate import Estimate, Estimator, LeastSquaresEstimate, ScoreModel
from betahat.io.opening import Data, open_source
from betahat.io.read_options import ReadOptions
from betahat.kernels.parallel import limit_blas_threads, use_single_blas_thread
lazy from betahat.covariance.degenerate.masking import ZERO_RESIDUAL_CAUSE, mask_directions, transfer_mask
lazy from betahat.estimators.least_squares import LeastSquares

MAX_SQUARED_SCORES = 1e290
"""Above this, or below its reciprocal, the meat of a sandwich covariance may overflow or underflow."""


def fit_model(
    estimator: Estimator,
    formula: str,
    data: Data,
    *,
    vcov: Vcov = None,
    cluster: Names = None,
    seed: int | None = None,
    level: float = 0.95,
    client: Any = None,
    read_options: ReadOptions | None = None,
    **spec_options: Any,
) -> FitResult:
    """Fit `formula` to `data`. The options are those of `ols`; `spec_options` go to `parse_model_spec`."""
    source = open_source(data, read_options or {}, client)
    column_names = source.names
    spec = parse_model_spec(formula, column_names, **spec_options)
    covariance_estimator = resolve_covariance(vcov, cluster, seed, column_names)
    check_confidence_level(level)
    sample = load_sample(covariance_estimator.add_required_columns(spec), source)
    check_streaming(sample, covariance_estimator)
    sample.partition.row_filter_cache = {}  # the data cannot change during the fit, so its passes share one row filter
    try:
        estimate = estimator.fit_sample(sample)
        if estimate.default_vcov != "classical" and vcov is None and not cluster:
            covariance_estimator = resolve_default_covariance(estimate)
        has_compiled_solves = spec.formula.absorbed and sample.design.kernels.is_compiled
        with use_single_blas_thread() if has_compiled_solves else limit_blas_threads(len(estimate.moments.gram) ** 3):
            covariance = compute_covariance(covariance_estimator, estimate)
    finally:
        sample.partition.row_filter_cache = None
    return FitResult(estimate, estimator, covariance, covariance_estimator, level)


class FitResult(NamedTuple):
    """The state of a Fit, and the argument of everything that analyses or reports one."""

    estimate: Estimate
    estimator: Estimator
    covariance: CovarianceEstimate
    covariance_estimator: CovarianceEstimator
    level: float
    saved_statistics: Mapping[str, float] | None = None
    """For a loaded fit, the result of `compute_extra_statistics`, which can need the rows."""
    saved_smearing_factor: float | None = None

    @property
    def least_squares(self) -> LeastSquaresEstimate:
        """Raises BetahatError if the estimator is not least squares."""
        return self.estimate.require_least_squares("This operation")

    @property
    def least_squares_estimator(self) -> LeastSquares:
        """The estimator for auxiliary regressions. Raises BetahatError if it is not least squares."""
        self.estimate.require_least_squares("This operation")
        assert isinstance(self.estimator, LeastSquares)
        return self.estimator


def resolve_default_covariance(estimate: Estimate) -> CovarianceEstimator:
    return resolve_covariance(estimate.default_vcov, None, None, ())


def compute_covariance(covariance_estimator: CovarianceEstimator, estimate: Estimate) -> CovarianceEstimate:
    """Apply a covariance estimator to the scores of `estimate`."""
    scores = estimate.whitened_scores
    if not (isinstance(covariance_estimator, Classical) or can_square_scores(estimate, scores.solution.ss_residual)):
        raise BetahatError(
            "The products of the weights, regressors and residuals are too large or too small to square in floating "
            "point. Rescale the weights, or the variables with extreme units."
        )
    if not (estimate.least_squares or estimate.whitening):  # GLS is least squares on the whitened rows
        if name := covariance_estimator.get_least_squares_reason():
            estimate.require_least_squares(name)
        scores = scores._replace(is_least_squares=False)
    if estimate.first_step is None or estimate.to_first_step is None:
        return _apply_covariance_estimator(covariance_estimator, scores)
    # A second step spreads a regressor of one row or cluster over others, so only the first step reveals it.
    covariance = _apply_covariance_estimator(covariance_estimator, scores._replace(masks_degenerate=False))
    first_covariance = covariance_estimator.compute_covariance(estimate.first_step.build_score_model())
    covariance = transfer_mask(first_covariance, covariance, estimate.to_first_step)
    if estimate.unidentified_directions is not None and isinstance(covariance_estimator, Classical):
        return mask_directions(covariance, scores, estimate.unidentified_directions, ZERO_RESIDUAL_CAUSE)
    return covariance


def can_square_scores(estimate: Estimate, ss_residual: float) -> bool:
    """Whether the meat is within the range of float64. The outcome's own entry may underflow, since it is unused."""
    total_weight, outcome_squares, *sums_of_squares = estimate.moments.gram.diagonal().tolist()
    mean_square = ss_residual / estimate.nobs
    smallest = min(filter(None, [total_weight, *sums_of_squares])) * mean_square
    largest = max(total_weight, outcome_squares, *sums_of_squares) * mean_square
    return not ss_residual or (smallest > 1 / MAX_SQUARED_SCORES and largest < MAX_SQUARED_SCORES)


def _apply_covariance_estimator(covariance_estimator: CovarianceEstimator, scores: ScoreModel) -> CovarianceEstimate:
    """Compute the covariance, and validate what a user-defined estimator returns."""
    covariance = covariance_estimator.compute_covariance(scores)
    size = len(scores.solution.theta)
    if not isinstance(covariance, CovarianceEstimate) or getattr(covariance.matrix, "shape", None) != (size, size):
        raise BetahatError(
            f"{type(covariance_estimator).__name__}.compute_covariance must return a CovarianceEstimate whose matrix "
            f"is a NumPy array of shape ({size}, {size})."
        )
    return covariance


def refit_model(result: FitResult, spec: ModelSpec) -> FitResult:
    """Fit `spec` to the data of `result`, with the same estimator, covariance and confidence level."""
    sample = load_sample(result.covariance_estimator.add_required_columns(spec), result.estimate.sample.source)
    estimate = result.estimator.fit_sample(sample)
    return result._replace(estimate=estimate, covariance=compute_covariance(result.covariance_estimator, estimate))


def replace_covariance(result: FitResult, covariance_estimator: CovarianceEstimator, spec: ModelSpec) -> FitResult:
    """Keep the coefficients, unless the covariance needs a value that is missing in some of the rows used."""
    estimate = result.estimate
    for option in getattr(result.estimator, "panel_options", ()):
        if getattr(spec.panel, option) != getattr(estimate.spec.panel, option):
            raise BetahatError(f"The {estimate.method} estimates depend on {option}=. To change it, fit again.")
    spec = covariance_estimator.add_required_columns(spec)
    check_streaming(estimate.sample, covariance_estimator)
    if spec != estimate.spec:
        sample = estimate.sample.replace_spec(spec)
        unmeasured_sample = sample._replace(statistics=None)
        if unmeasured_sample.verify_unchanged().used_count == estimate.scores.sample_statistics.used_count:
            estimate = estimate.replace_sample(sample)
        else:
            estimate.sample.verify_unchanged()
            unencoded_sample = unmeasured_sample.replace_design(
                encodings={}, layout=None, filters=(), transform=None, working_model=None
            )
            estimate = result.estimator.fit_sample(unencoded_sample)
    covariance = compute_covariance(covariance_estimator, estimate)
    return FitResult(estimate, result.estimator, covariance, covariance_estimator, result.level)


def check_streaming(sample: Sample, covariance_estimator: CovarianceEstimator) -> None:
    """Raise BetahatError if the sample is streamed and the covariance needs it in memory."""
    if name := covariance_estimator.get_in_memory_reason(sample.design.spec):
        sample.require_in_memory(name)


def resolve_confidence_level(level: float | None, default: float) -> float:
    return default if level is None else check_confidence_level(level)


def check_confidence_level(level: float) -> float:
    if not (isinstance(level, float) and 0 < level < 1):
        raise BetahatError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return level
