"""Satterthwaite's degrees of freedom for CR2: tr(P)² / tr(P²), where P is clusters × clusters and is never formed.

For each contrast, P_gh = f_g′ C f_h, plus d_g on the diagonal. C is the coupling matrix defined in `estimator`.

Reference: Bell and McCaffrey (2002), Survey Methodology 28, 169-181.
"""

from typing import NamedTuple

import numpy as np

from betahat.kernels.arrays import Bools, Floats
from betahat.kernels.parallel import split_range

CHUNK_ELEMENTS = 1 << 20


class Traces(NamedTuple):
    """Sums over clusters that determine tr(P) and tr(P²). The first axis of each array indexes contrasts."""

    trace: Floats
    diagonal_squares: Floats
    """Σ P_gg², less the squares that `factor_gram` contributes for the same entries."""
    factor_gram: Floats | None
    """Σ f_g f_g′ over the clusters that are not separate."""
    separate_factors: tuple[Floats, ...]
    """f_g for the clusters that would cause cancellation in `factor_gram`, or take more memory there."""

    def __add__(self, other: Traces) -> Traces:  # type: ignore[override]
        if self.factor_gram is None:
            factor_gram = other.factor_gram
        elif other.factor_gram is None:
            factor_gram = self.factor_gram
        else:
            factor_gram = self.factor_gram + other.factor_gram
        return Traces(
            self.trace + other.trace,
            self.diagonal_squares + other.diagonal_squares,
            factor_gram,
            self.separate_factors + other.separate_factors,
        )

    def compute_df(self, coupling: Floats) -> Floats:
        trace_of_square = self.diagonal_squares.copy()
        if self.factor_gram is not None:
            coupled_gram = self.factor_gram @ coupling
            trace_of_square += np.einsum("cij,cji->c", coupled_gram, coupled_gram)
        if self.separate_factors:
            factors = np.concatenate(self.separate_factors, axis=1)
            coupled_factors = factors @ coupling
            for index in range(len(factors)):
                off_diagonal = coupled_factors[index] @ factors[index].T
                np.fill_diagonal(off_diagonal, 0)
                trace_of_square[index] += np.vdot(off_diagonal, off_diagonal)
            if self.factor_gram is not None:
                trace_of_square += 2 * np.einsum("cgi,cgi->c", coupled_factors @ self.factor_gram, coupled_factors)
        return self.trace**2 / trace_of_square


def compute_traces(diagonals: Floats, factors: Floats, coupling: Floats, is_separate: Bools) -> Traces:
    """Sum the contributions of some clusters.

    Args:
        diagonals: d, as contrasts × clusters.
        factors: f, as contrasts × clusters × columns of `coupling`.
        coupling: C.
        is_separate: The clusters to keep in `Traces.separate_factors`.
    """
    low_rank_diagonal = np.einsum("cgi,cgi->cg", factors @ coupling, factors)
    diagonal = diagonals + low_rank_diagonal
    pooled_factors = factors[:, ~is_separate] if is_separate.any() else factors
    return Traces(
        trace=diagonal.sum(1),
        diagonal_squares=(diagonal**2 - np.where(is_separate, 0, low_rank_diagonal**2)).sum(1),
        factor_gram=None if is_separate.all() else pooled_factors.mT @ pooled_factors,
        separate_factors=(factors[:, is_separate],) if is_separate.any() else (),
    )


class ClusterForms(NamedTuple):
    """The quadratic and linear forms that give d_g and f_g for any contrast c, without the rows."""

    diagonal_forms: Floats
    """Clusters × terms × terms: D_g, such that d_g = c′D_g c."""
    factor_forms: Floats
    """Clusters × terms × columns of `coupling`: F_g, such that f_g = F_g′c."""
    is_separate: Bools
    """The clusters to keep in `Traces.separate_factors`."""
    coupling: Floats

    def compute_df(self, contrasts: Floats) -> Floats:
        rank = len(self.coupling)
        chunk_size = CHUNK_ELEMENTS // (rank * (rank + len(self.diagonal_forms))) + 1
        df = []
        for start, stop in split_range(len(contrasts), chunk_size):
            chunk = contrasts[start:stop]
            diagonals = np.einsum("gci,ci->cg", chunk @ self.diagonal_forms, chunk)
            factors = (chunk @ self.factor_forms).transpose(1, 0, 2)
            df.append(compute_traces(diagonals, factors, self.coupling, self.is_separate).compute_df(self.coupling))
        return np.concatenate(df)
