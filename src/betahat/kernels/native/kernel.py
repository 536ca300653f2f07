"""`Kernel`, which runs a Python function as machine code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from betahat.kernels.native.cache import hash_sources
from betahat.kernels.native.definitions import CompileOptions, KernelDefinition, Specialization, format_signature
from betahat.kernels.native.machine import load_entry_point
from betahat.kernels.native.object_code import get_object_code


class Kernel(KernelDefinition):
    """A function that is compiled once for each signature, and afterwards loaded from the disk cache."""

    def __init__(self, function: Callable[..., Any], options: CompileOptions) -> None:
        super().__init__(function, options)
        hash_sources(function.__module__)  # Memoize it at import, since an upgrade may replace the files later.
        self._entry_points: dict[tuple[Any, ...], Callable[[tuple[Any, ...]], Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        argument_types = tuple(
            [
                (value.dtype, value.ndim, value.flags.c_contiguous) if isinstance(value, np.ndarray) else type(value)
                for value in arguments
            ]
        )
        if (entry_point := self._entry_points.get(argument_types)) is None:
            specialization = Specialization(
                self.function.__module__, self.function.__name__, format_signature(arguments)
            )
            entry_point = load_entry_point(get_object_code(specialization), specialization.symbol)
            self._entry_points[argument_types] = entry_point
        return entry_point(arguments)
