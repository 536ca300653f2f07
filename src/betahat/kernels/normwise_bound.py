"""The test that `linalg.error_bounds` derives. It is here because kernels inline it too."""

from typing import Any


def passes_normwise_bound(condition: Any, cancellation: Any, ss_residual: Any, row_count: Any, limit: float) -> Any:
    """The normwise bound on κ = `condition` and c = `cancellation`, for scalars or elementwise for arrays."""
    max_cancellation = limit * ss_residual
    has_accurate_coefficients = condition * cancellation * row_count <= limit * max_cancellation
    return (condition <= limit) & (cancellation <= max_cancellation) & has_accurate_coefficients
