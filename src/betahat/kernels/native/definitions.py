"""The kinds of function that the compiler accepts. None of them needs Numba until it is compiled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

SCALAR_TYPE_NAMES = {"b": "bool", "i": "int64", "u": "uint64", "f": "float64"}
"""The type that a kernel receives for a scalar, by the kind of its dtype."""


class CompileOptions(NamedTuple):
    allow_reassociation: bool = False
    """Whether LLVM may reorder floating-point sums, which lets it vectorize them."""
    release_gil: bool = True
    unroll_loops: bool = True
    """Whether LLVM unrolls and interleaves loops, which takes a quarter of the compilation time."""


class Specialization(NamedTuple):
    """A kernel and the types of its arguments, as `format_signature` writes them."""

    module: str
    name: str
    signature: str

    @property
    def symbol(self) -> str:
        """The unique name of its entry point."""
        return f"{self.name}_{xxh3_64_hexdigest(repr(self).encode())}"


class KernelDefinition:
    """A function that Python and other kernels can call.

    It is defined at module level; takes arrays and scalars; returns None, a scalar or a tuple of scalars; and allocates
    nothing.
    """

    def __init__(self, function: Callable[..., Any], options: CompileOptions) -> None:
        self.function = function
        self.options = options


class InlineFunction:
    """A function that is inlined into each kernel that calls it, with that kernel's floating-point options."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Intrinsic:
    """A function for kernels to call, which emits LLVM IR. `typing_function` is as for Numba's `intrinsic`."""

    def __init__(self, typing_function: Callable[..., Any]) -> None:
        self.typing_function = typing_function


def format_signature(arguments: Sequence[Any]) -> str:
    """Such as "float64:2C uint64:1A int64": an array has its dimension count and Numba's code for its layout."""
    return " ".join(map(_format_type, arguments))


def _format_type(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}:{value.ndim}{'C' if value.flags.c_contiguous else 'A'}"
    if (kind := np.dtype(type(value)).kind) not in SCALAR_TYPE_NAMES:
        raise TypeError(f"A kernel takes arrays and scalars, not {type(value).__name__}.")
    return SCALAR_TYPE_NAMES[kind]
