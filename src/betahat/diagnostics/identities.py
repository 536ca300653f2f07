"""Numerical checks of the identities of least squares. Those of P and M use two random vectors."""

from collections.abc import Iterator
from math import isnan, nan, sqrt
from typing import NamedTuple, Protocol

import numpy as np
import polars as pl

from betahat.diagnostics.projection import Projection, compute_coordinates
from betahat.display.untruncated_frame import UntruncatedFrame
from betahat.estimate import LeastSquaresEstimate
from betahat.inference.row_values import list_kept_regressors
from betahat.kernels.arrays import Floats
from betahat.kernels.parallel import use_single_blas_thread

TOLERANCE = 1e-8


class GeometryArrays(Protocol):
    """The members of `Geometry` that the identities are checked on."""

    @property
    def estimate(self) -> LeastSquaresEstimate: ...
    @property
    def y(self) -> Floats: ...
    @property
    def weights(self) -> Floats: ...
    @property
    def coefficients(self) -> Floats: ...
    @property
    def residuals(self) -> Floats: ...
    @property
    def leverage(self) -> Floats: ...
    @property
    def XtX(self) -> Floats: ...
    @property
    def P(self) -> Projection: ...
    @property
    def M(self) -> Projection: ...


class _IdentityCheck(NamedTuple):
    identity: str
    deviation: float
    """Relative to the norms of the identity's operands."""
    exemption: str | None = None
    """The reason why the identity need not hold for this fit."""


def check_identities(geometry: GeometryArrays) -> pl.DataFrame:
    """Build the table of `Geometry.check()`."""
    geometry.estimate.sample.require_in_memory("Checking the identities")
    with np.errstate(all="ignore"), use_single_blas_thread():
        checker = _IdentityChecker(geometry)
        checks = [
            *checker.check_normal_equations(),
            *checker.check_fitted_values(),
            *checker.check_sums_of_squares(),
            *checker.check_operators(),
        ]
    rows = [
        {
            "identity": identity,
            "deviation": None if isnan(deviation) else deviation,
            "holds": None if exemption else deviation < TOLERANCE,
            "note": f"does not apply: {exemption}" if exemption else None,
        }
        for identity, deviation, exemption in checks
    ]
    schema = {"identity": pl.String, "deviation": pl.Float64, "holds": pl.Boolean, "note": pl.String}
    return UntruncatedFrame(rows, schema)


class _IdentityChecker:
    """Evaluates each identity in the fit's inner product, a′Wb."""

    def __init__(self, geometry: GeometryArrays) -> None:
        estimate = geometry.estimate
        self.geometry = geometry
        self.estimate = estimate
        self.columns = [regressor.column for regressor in list_kept_regressors(estimate)]
        self.weights = geometry.weights if estimate.spec.weights else None
        self.weight_symbol = "" if self.weights is None else "W"
        self.total_weight = float(estimate.moments.gram[0, 0])
        self.y = geometry.y
        self.residuals = geometry.residuals
        self.y_norm = self.compute_norm(self.y)
        self.residual_norm = self.compute_norm(self.residuals)
        self.oblique_exemption = "2SLS projects obliquely" if estimate.is_instrumented else None
        self.constant_exemption = "no constant" if estimate.solution.constant is None and not estimate.effects else None

    def compute_inner_product(self, left: Floats, right: Floats) -> float:
        return float((left if self.weights is None else left * self.weights) @ right)

    def compute_norm(self, vector: Floats) -> float:
        return sqrt(self.compute_inner_product(vector, vector))

    def compute_mean(self, vector: Floats) -> float:
        return float(np.average(vector, weights=self.weights))

    def check_normal_equations(self) -> Iterator[_IdentityCheck]:
        estimate = self.estimate
        solution = estimate.solution
        input_residuals = np.nan_to_num(estimate.compute_residuals())[None]
        unshift = np.eye(len(estimate.moments.gram))
        unshift[0, 1 : 1 + len(solution.shift)] = solution.shift
        products = compute_coordinates(estimate, unshift[:, self.columns], input_residuals)[:, 0]
        products = products / np.sqrt(self.geometry.XtX.diagonal())
        deviation = _scale_deviation(np.abs(products).max(initial=0), self.residual_norm)
        exemption = "X is endogenous" if estimate.is_instrumented else None
        yield _IdentityCheck(f"X′{self.weight_symbol}û = 0", deviation, exemption)
        if estimate.is_instrumented:
            products = compute_coordinates(estimate, solution.basis, input_residuals)
            deviation = _scale_deviation(np.abs(products).max(), self.residual_norm)
            yield _IdentityCheck(f"X̂′{self.weight_symbol}û = 0", deviation)

        deviation = _scale_deviation(self.compute_mean(self.residuals) * sqrt(self.total_weight), self.residual_norm)
        yield _IdentityCheck(f"Σ{self.weight_symbol.lower()}û = 0", deviation, self.constant_exemption)
        means = np.zeros(len(unshift)) if estimate.effects else estimate.means
        summands = np.append(means[self.columns] * self.geometry.coefficients, -self.compute_mean(self.y))
        deviation = _scale_deviation(summands.sum(), np.abs(summands).sum() + self.y_norm / sqrt(self.total_weight))
        yield _IdentityCheck("ȳ = x̄′β̂", deviation, self.constant_exemption)

    def check_fitted_values(self) -> Iterator[_IdentityCheck]:
        fitted = self.y - self.residuals
        product = self.compute_inner_product(fitted, self.residuals)
        deviation = _scale_deviation(product, self.y_norm * self.residual_norm)
        yield _IdentityCheck(f"ŷ′{self.weight_symbol}û = 0", deviation, self.oblique_exemption)
        error = self.compute_norm(self.geometry.P @ self.y - fitted)
        yield _IdentityCheck("Py = ŷ", _scale_deviation(error, self.y_norm))
        error = self.compute_norm(self.geometry.M @ self.y - self.residuals)
        yield _IdentityCheck("My = û", _scale_deviation(error, self.y_norm))

    def check_sums_of_squares(self) -> Iterator[_IdentityCheck]:
        solution = self.estimate.solution
        exemption = self.oblique_exemption or self.constant_exemption
        centered_y = self.y - self.compute_mean(self.y)
        centered_y -= self.compute_mean(centered_y)  # removes the rounding error of a large mean
        centered_fitted = centered_y - self.residuals
        ss_total = self.compute_inner_product(centered_y, centered_y)
        ss_explained = self.compute_inner_product(centered_fitted, centered_fitted)
        deviation = _scale_deviation(ss_total - ss_explained - self.residual_norm**2, ss_total)
        yield _IdentityCheck("Σ(y − ȳ)² = Σ(ŷ − ȳ)² + Σû²", deviation, exemption)

        identity = "R² = cos²(y − ȳ, ŷ − ȳ)"
        if not (solution.ss_total and ss_total):
            yield _IdentityCheck(identity, nan, "y is constant")
            return
        cosine = 0.0
        if ss_explained > 1e-20 * ss_total:
            product = self.compute_inner_product(centered_y, centered_fitted)
            cosine = _scale_deviation(product, sqrt(ss_total) * sqrt(ss_explained))
        yield _IdentityCheck(identity, abs(solution.ss_explained / solution.ss_total - cosine**2), exemption)

    def check_operators(self) -> Iterator[_IdentityCheck]:
        operators = {"P": self.geometry.P, "M": self.geometry.M}
        left, right = np.random.default_rng(0).random((2, len(self.y))) - 0.5
        left_norm = self.compute_norm(left)
        images = {name: operator @ left for name, operator in operators.items()}
        for name, operator in operators.items():
            image = images[name]
            asymmetry = self.compute_inner_product(image, right) - self.compute_inner_product(left, operator @ right)
            deviation = _scale_deviation(asymmetry, left_norm * self.compute_norm(right))
            yield _IdentityCheck(f"{self.weight_symbol}{name} is symmetric", deviation, self.oblique_exemption)
            error = self.compute_norm(operator @ image - image)
            yield _IdentityCheck(f"{name}{name} = {name}", _scale_deviation(error, left_norm))
        yield _IdentityCheck("PM = 0", _scale_deviation(self.compute_norm(operators["P"] @ images["M"]), left_norm))

        identity = "Σ leverage = columns of X"
        if self.oblique_exemption:
            yield _IdentityCheck(identity, nan, self.oblique_exemption)
            return
        leverage = self.geometry.leverage
        has_frequency_weights = self.estimate.spec.has_frequency_weights
        trace = self.compute_mean(leverage) * self.total_weight if has_frequency_weights else leverage.sum()
        yield _IdentityCheck(identity, _scale_deviation(trace - len(self.columns), len(self.columns)))


def _scale_deviation(deviation: float, scale: float) -> float:
    """Return |deviation| / scale, or |deviation| if `scale` is 0."""
    return float(abs(deviation) / scale if scale else abs(deviation))
