"""The row kernels of Poisson and logit regression. `LikelihoodKernels` documents them.

The exponential and the logarithm are polynomials, because LLVM cannot vectorize a call to the C library.
"""

from collections.abc import Sequence
from math import factorial, log

import numpy as np

from betahat.kernels.arrays import Floats
from betahat.kernels.numba_backend.jit import (
    Addresses,
    compile_fastmath_kernel,
    compile_inline,
    compile_kernel,
    fused_multiply_add,
    get_addresses,
    get_vector_view,
)
from betahat.kernels.types import MAX_EXPONENT, MAX_WORKING_RESIDUAL, EffectTerm

CHUNK_ROWS = 1024
_INVERSE_LOG_2 = 1 / log(2)
_LOG_2_HIGH = log(2)
_LOG_2_LOW = 2.3190468138462996e-17
_ROUNDING_CONSTANT = 1.5 * 2**52
"""Adding this rounds a number to an integer, which is then in the low bits of the sum."""
_EXP_SERIES = tuple(1 / factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(29, 0, -2))


class NumbaLikelihoodKernels:
    def add_effect_values(self, terms: Sequence[EffectTerm], coefficients: Sequence[Floats], out: Floats) -> None:
        for term, term_coefficients in zip(terms, coefficients, strict=True):
            _add_term_values(get_addresses(term), np.ascontiguousarray(term_coefficients), out)

    def compute_working_values(
        self, link: str, outcome: Floats, eta: Floats, weights: Floats | None, residuals: Floats, information: Floats
    ) -> float:
        addresses = get_addresses([outcome, eta, weights])
        return _compute_working_values(link == "logit", addresses, np.empty(CHUNK_ROWS), residuals, information)


@compile_kernel
def _add_term_values(addresses: Addresses, coefficients: Floats, out: Floats) -> None:
    """`addresses` locates the codes and the values, or has 0 for values that are all ones."""
    codes = get_vector_view(addresses[0], 0, len(out), np.uint32)
    values = get_vector_view(addresses[1], 0, len(out), np.float64)
    is_slope = addresses[1] != 0
    for i in range(len(out)):
        out[i] += coefficients[codes[i]] * values[i] if is_slope else coefficients[codes[i]]


@compile_inline
def _compute_exp(x: float) -> float:
    """exp(x) = 2ᵏ exp(r) with |r| ≤ log(2)/2, for |x| < 700, to about one unit in the last place."""
    rounded = x * _INVERSE_LOG_2 + _ROUNDING_CONSTANT
    k = rounded - _ROUNDING_CONSTANT
    r = fused_multiply_add(-k, _LOG_2_LOW, fused_multiply_add(-k, _LOG_2_HIGH, x))
    total = 0.0
    for coefficient in _EXP_SERIES:
        total = fused_multiply_add(total, r, coefficient)
    return total * np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)


@compile_inline
def _compute_log1p(x: float) -> float:
    """log(1 + x) = 2 atanh(x / (2 + x)), for x from 0 to 1."""
    u = x / (2 + x)
    total = 0.0
    for coefficient in _ATANH_SERIES:
        total = fused_multiply_add(total, u * u, coefficient)
    return total * u


@compile_kernel
def _evaluate_poisson(outcome: Floats, eta: Floats, values: Floats, residuals: Floats, information: Floats) -> None:
    for i in range(len(outcome)):
        mean = _compute_exp(min(max(eta[i], -MAX_EXPONENT), 3 * MAX_EXPONENT))
        score = outcome[i] - mean
        weight = max(mean, abs(score) * (1 / MAX_WORKING_RESIDUAL))
        values[i] = outcome[i] * eta[i] - mean
        residuals[i] = score / weight
        information[i] = weight


@compile_kernel
def _evaluate_logit(outcome: Floats, eta: Floats, values: Floats, residuals: Floats, information: Floats) -> None:
    for i in range(len(outcome)):
        odds = _compute_exp(-min(abs(eta[i]), MAX_EXPONENT))
        larger = 1 / (1 + odds)
        smaller = odds * larger
        error = outcome[i] - (1.0 if eta[i] > 0 else 0.0)
        score = error + (smaller if eta[i] > 0 else -smaller)
        weight = max(smaller * larger, abs(score) * (1 / MAX_WORKING_RESIDUAL))
        values[i] = error * eta[i] - _compute_log1p(odds)
        residuals[i] = score / weight
        information[i] = weight


@compile_fastmath_kernel
def _sum_weighted_values(values: Floats, weights: Floats, has_weights: bool) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i] * weights[i] if has_weights else values[i]
    return total


@compile_kernel
def _compute_working_values(
    is_logit: bool, addresses: Addresses, workspace: Floats, residuals: Floats, information: Floats
) -> float:
    """`addresses` locates the outcome, η and the weights, or has 0 for weights that are all ones."""
    total = 0.0
    for start in range(0, len(residuals), CHUNK_ROWS):
        row_count = min(CHUNK_ROWS, len(residuals) - start)
        outcome = get_vector_view(addresses[0], start, row_count, np.float64)
        eta = get_vector_view(addresses[1], start, row_count, np.float64)
        weights = get_vector_view(addresses[2], start, row_count, np.float64)
        values = workspace[:row_count]
        if is_logit:
            _evaluate_logit(outcome, eta, values, residuals[start:], information[start:])
        else:
            _evaluate_poisson(outcome, eta, values, residuals[start:], information[start:])
        total += _sum_weighted_values(values, weights, addresses[2] != 0)
    return total
