"""Tail probabilities of the t, F and chi-square distributions, and critical values of t.

Importing `scipy.special` takes hundreds of times as long as a small fit, so only large batches use it. Each tail is a
regularized incomplete beta function I_x(a, b), where a is half of the (denominator) degrees of freedom and x = exp(−w).

Reference: DiDonato and Morris (1992), "Significant digit computation of the incomplete beta function ratios",
ACM TOMS 18.
"""

from functools import lru_cache
from itertools import repeat
from math import e, erfc, exp, expm1, factorial, gamma, inf, log, log1p, nan, pi, sqrt
from sys import float_info
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtr, stdtrit

VECTORIZE_FROM_VALUES = 64
"""The size from which array operations are faster than a loop."""
SCIPY_FROM_VALUES = 1 << 15
"""The size from which SciPy computes p-values. It releases the GIL, so a large batch can use threads."""
SCIPY_FROM_CRITICAL_VALUES = 256
"""The number of distinct fractional degrees of freedom from which SciPy computes critical values."""
_MIN_SCIPY_STATISTIC = 1e-3
_MAX_SCIPY_STATISTIC = 1e150
"""Outside this range of |t|, SciPy's tail loses digits or overflows at few degrees of freedom."""
_MIN_SCIPY_LEVEL = 0.01
_MAX_SERIES_ARGUMENT = 1e-5
"""Below this value of c²(1 + 1/df), two terms of a series give a critical value c to 11 digits."""
_RESCALING_FACTOR = 2.0**500
_MAX_DF = 1e30
"""Replaces infinite degrees of freedom. The limit is reached to within rounding error."""
_MIN_ASYMPTOTIC_A = 15
_TOLERANCE = 1e-17
_SERIES_TOLERANCE = 1e-15
"""The terms after one of this relative size are below rounding error."""
_ARRAY_STEP_COUNT = 24
"""Raising a by this much leaves a remainder that the asymptotic series approximates well enough for any w."""


def compute_t_p_values(statistics: NDArray[np.float64], df: float | NDArray[np.float64]) -> NDArray[np.float64]:
    """Return P(|T| > |statistic|) for each of `statistics`. An array `df` must broadcast to their shape."""
    if statistics.size >= SCIPY_FROM_VALUES:
        return _compute_t_p_value_batch(np.abs(statistics), df)
    if statistics.size >= VECTORIZE_FROM_VALUES:
        return _compute_t_p_value_array(statistics, np.asarray(df, np.float64))
    dfs = np.broadcast_to(df, statistics.shape).ravel().tolist() if isinstance(df, np.ndarray) else repeat(float(df))
    p_values = map(_compute_t_p_value, statistics.ravel().tolist(), dfs, strict=False)
    return np.array(list(p_values)).reshape(statistics.shape)


def compute_t_critical_values(level: float, df: float | NDArray[np.float64]) -> float | NDArray[np.float64]:
    """Return c such that P(|T| ≤ c) = `level`, for each `df`. For an integer `df`, c does not depend on the others."""
    normal_value = _solve_t_critical_value(level, _MAX_DF)
    min_expansion_df = 200 + 100 * normal_value**2
    if not isinstance(df, np.ndarray):
        if df >= min_expansion_df:
            return float(_expand_t_critical_value(normal_value, float(df)))
        return _solve_t_critical_value(level, float(df))
    distinct_df, indices = np.unique(df, return_inverse=True)  # A batch usually has few distinct df.
    values = _expand_t_critical_value(normal_value, np.maximum(distinct_df, min_expansion_df))
    needs_solver = distinct_df < min_expansion_df
    is_fractional = needs_solver & (distinct_df > 1) & (distinct_df != np.floor(distinct_df))
    if np.count_nonzero(is_fractional) >= SCIPY_FROM_CRITICAL_VALUES and level >= _MIN_SCIPY_LEVEL:
        values[is_fractional] = -stdtrit(distinct_df[is_fractional], (1 - level) / 2)
        needs_solver &= ~is_fractional
    values[needs_solver] = [_solve_t_critical_value(level, float(value)) for value in distinct_df[needs_solver]]
    return np.asarray(values[indices])


def compute_f_p_value(statistic: float, numerator_df: int, denominator_df: float) -> float:
    """Return P(F > `statistic`). With an infinite `denominator_df`, `numerator_df` × F is chi-square."""
    if not (statistic >= 0 and numerator_df > 0 and denominator_df > 0):
        return nan
    a = min(float(denominator_df), _MAX_DF) / 2
    ratio = numerator_df / (2 * a) * float(statistic)
    w = log1p(ratio) if ratio < inf else log(numerator_df / (2 * a)) + log(statistic)
    if w in (0, inf):
        return float(w == 0)
    if numerator_df % 2:
        total = _compute_half_beta(a, w) + _sum_increments(a, 0.5, w, _compute_log_increment(a, w), numerator_df // 2)
    else:
        total = _sum_increments(a, 0, w, -a * w, numerator_df // 2)
    return min(total, 1.0)


def compute_chi_square_p_value(statistic: float, df: int) -> float:
    """Return P(χ² > `statistic`)."""
    return compute_f_p_value(statistic / df, df, inf) if df else nan


def _sum_increments(a: float, b: float, w: float, log_first_increment: float, count: int) -> float:
    """Return I_x(a, b + `count`) − I_x(a, b), as a sum of the positive increments I_x(a, b + 1) − I_x(a, b)."""
    complement = -expm1(-w)
    total = 0.0
    increment = 1.0
    rescaling_count = 0
    for step in range(count):
        total += increment
        increment *= complement * (a + b + step) / (b + step + 1)
        if increment > _RESCALING_FACTOR:
            total /= _RESCALING_FACTOR
            increment /= _RESCALING_FACTOR
            rescaling_count += 1
    return exp(log_first_increment + rescaling_count * log(_RESCALING_FACTOR) + log(total)) if count else 0.0


def _expand_t_critical_value(z: float, df: Any) -> Any:
    """Expand the critical value in 1/`df` around the normal one, `z` (Abramowitz and Stegun, 26.7.5)."""
    square = z * z
    first = (square + 1) / 4
    second = ((5 * square + 16) * square + 3) / 96
    third = (((3 * square + 19) * square + 17) * square - 15) / 384
    fourth = ((((79 * square + 776) * square + 1482) * square - 1920) * square - 945) / 92160
    return z * (1 + (first + (second + (third + fourth / df) / df) / df) / df)


@lru_cache(1024)
def _solve_t_critical_value(level: float, df: float) -> float:
    """Apply Newton's method to the log tail, which is concave in log t, from the upper bound that tail ≤ xᵃ gives."""
    if not df > 0:
        return nan
    a = df / 2
    linear_value = level * sqrt(pi * df) / (2 * _compute_gamma_ratio(a))
    if (series_argument := linear_value * linear_value * (1 + 1 / df)) < _MAX_SERIES_ARGUMENT:
        return linear_value * (1 + series_argument / 6)  # The tail is too close to 1 to resolve `level`.
    log_target = log1p(-level)
    log_value = (log(df) - log_target / a + log(-expm1(log_target / a))) / 2
    for _ in range(50):
        w = float(np.logaddexp(0, 2 * log_value - log(df)))
        log_tail = log(_compute_half_beta(a, w))
        step = (log_tail - log_target) * exp(log_tail - _compute_log_increment(a, w))
        log_value += step
        if abs(step) < 1e-9 or abs(log_tail - log_target) < 1e-15:
            break
    return exp(log_value) if log_value < log(float_info.max) else inf


def _compute_t_p_value(statistic: float, df: float) -> float:
    if not df > 0:
        return nan
    df = min(df, _MAX_DF)
    ratio = statistic * statistic / df
    return _compute_half_beta(df / 2, 2 * log(abs(statistic)) - log(df) if ratio == inf else log1p(ratio))


def _compute_t_p_value_batch(magnitudes: NDArray[np.float64], df: float | NDArray[np.float64]) -> NDArray[np.float64]:
    p_values = np.asarray(2 * stdtr(df, -magnitudes))
    is_extreme = (magnitudes < _MIN_SCIPY_STATISTIC) | (magnitudes > _MAX_SCIPY_STATISTIC)
    if is_extreme.any():
        selected_df = np.broadcast_to(df, magnitudes.shape)[is_extreme]
        p_values[is_extreme] = _compute_t_p_value_array(magnitudes[is_extreme], selected_df)
    return p_values


@np.errstate(all="ignore")
def _compute_t_p_value_array(statistics: NDArray[np.float64], df: NDArray[np.float64]) -> NDArray[np.float64]:
    a = np.where(df > 0, np.minimum(df, _MAX_DF) / 2, nan)
    w = np.log1p(np.square(statistics) / (2 * a))
    if (has_overflowed := w == inf).any():  # The limit keeps w finite, so that 0 × w is 0.
        w = np.where(has_overflowed, np.minimum(2 * np.log(np.abs(statistics)) - np.log(2 * a), 1e9), w)
    needs_steps = (a < _MIN_ASYMPTOTIC_A) | (w > 1)
    if needs_steps.all():
        return _compute_half_beta_array(a, w, _ARRAY_STEP_COUNT)
    p_values = _compute_half_beta_array(a, w, 0)
    if needs_steps.any():
        selected_a = np.broadcast_to(a, w.shape)[needs_steps]
        p_values[needs_steps] = _compute_half_beta_array(selected_a, w[needs_steps], _ARRAY_STEP_COUNT)
    return p_values


def _compute_half_beta_array(a: NDArray[np.float64], w: NDArray[np.float64], step_count: int) -> NDArray[np.float64]:
    """`_compute_half_beta` without branches: every element raises a by `step_count`."""
    gamma_ratio = _expand_gamma_ratio(a + step_count)
    rate = a + (step_count - 0.25)
    exponent = rate * w
    scaled_gamma = np.fromiter(map(erfc, np.sqrt(exponent).ravel().data), np.float64, w.size).reshape(w.shape)
    total = _sum_gamma_terms(rate, w, scaled_gamma, np.sqrt(exponent / pi) * np.exp(-exponent), is_scalar=False)
    total *= gamma_ratio / np.sqrt(rate)
    if step_count:
        # Sum the steps by Horner's rule, while the recurrence of Γ lowers the argument of `gamma_ratio` to a.
        x = np.exp(-w)
        steps = np.zeros(w.shape)
        for step in reversed(range(step_count)):
            gamma_ratio = gamma_ratio * ((a + step) / (a + step + 0.5))
            steps *= x
            steps += gamma_ratio / (a + step)
        total += steps * np.sqrt(-np.expm1(-w) / pi) * np.exp(-a * w)
    return np.asarray(np.minimum(total, 1.0))


def _compute_half_beta(a: float, w: float) -> float:
    """Return I_x(a, 1/2), the two-sided tail of t."""
    if not 0 < w < inf:
        return exp(-w)
    total = 0.0
    if a < _MIN_ASYMPTOTIC_A or w > 1:
        # Raise a by adding I_x(a, 1/2) − I_x(a + 1, 1/2). For w > 1, these terms converge quickly by themselves.
        x = exp(-w)
        term = exp(_compute_log_increment(a, w)) / (2 * a)
        while a < _MIN_ASYMPTOTIC_A or w > 1:
            total += term
            if w > 1 and term <= _TOLERANCE * total:
                return total
            term *= x * (a + 0.5) / (a + 1)
            a += 1
    return min(total + _sum_asymptotic_series(a, w), 1.0)


def _sum_asymptotic_series(a: float, w: float) -> float:
    """Return I_x(a, 1/2) for large `a` and w ≤ 1, as a series of incomplete gamma functions Γ(1/2 + 2n, rate × w)."""
    rate = a - 0.25
    exponent = rate * w
    total = _sum_gamma_terms(rate, w, erfc(sqrt(exponent)), sqrt(exponent / pi) * exp(-exponent), is_scalar=True)
    return float(total * _expand_gamma_ratio(a) / sqrt(rate))


def _sum_gamma_terms(rate: Any, w: Any, scaled_gamma: Any, boundary_term: Any, *, is_scalar: bool) -> Any:
    """Sum the series from its first term, by Γ(s + 1, u) = s Γ(s, u) + uˢ exp(−u). A scalar sum ends on convergence."""
    inverse_rate_squared = 1.0 / (rate * rate)
    boundary_term = boundary_term * inverse_rate_squared
    w_squared = w * w
    exponent = rate * w
    tolerance = _SERIES_TOLERANCE * scaled_gamma
    total = scaled_gamma
    for coefficient, order_product, next_order in _SERIES_STEPS:
        scaled_gamma = scaled_gamma * (order_product * inverse_rate_squared) + boundary_term * (exponent + next_order)
        term = coefficient * scaled_gamma
        total = total + term
        if is_scalar and -tolerance <= term <= tolerance:
            break
        boundary_term *= w_squared
    return total


def _compute_log_increment(a: float, w: float) -> float:
    """Return the logarithm of I_x(a, 3/2) − I_x(a, 1/2), which also equals 2t times the density of t."""
    return log(2 * _compute_gamma_ratio(a) * sqrt(-expm1(-w)) / sqrt(pi)) - a * w


def _compute_gamma_ratio(a: float) -> float:
    """Return Γ(a + 1/2) / Γ(a)."""
    return gamma(a + 0.5) / gamma(a) if a < _MIN_ASYMPTOTIC_A else float(_expand_gamma_ratio(a))


def _expand_gamma_ratio(a: Any) -> Any:
    """Return Γ(a + 1/2) / Γ(a) for large `a`, by Stirling's series. A difference of `lgamma` would cancel."""
    z = 1 / (a * a)
    return a**0.5 * e ** ((-1 / 8 + z * (1 / 192 + z * (-1 / 640 + z * (17 / 14336 - z * 31 / 18432)))) / a)


def _expand_series_coefficients(count: int) -> list[float]:
    """Return the coefficients of w², w⁴, ... in (sinh(w/2) / (w/2))^(−1/2), by Miller's recurrence for a power."""
    coefficients = [1.0]
    for n in range(1, count + 1):
        terms = ((k / 2 - n) * coefficients[n - k] / (4**k * factorial(2 * k + 1)) for k in range(1, n + 1))
        coefficients.append(sum(terms) / n)
    return coefficients[1:]


_SERIES_STEPS = [
    (coefficient, (2 * n + 0.5) * (2 * n + 1.5), 2 * n + 1.5)
    for n, coefficient in enumerate(_expand_series_coefficients(12))
]
"""The coefficient of each term after the first, with s(s + 1) and s + 1 for the order s of the term before it."""
