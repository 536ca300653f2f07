"""Two microkernels that Numba does not vectorize well, written in LLVM IR. Addresses and strides are in bytes."""

import platform
from typing import Any

lazy from llvmlite import ir
lazy from numba import types
lazy from numba.core import cgutils

from betahat.kernels.arrays import CACHE_LINE_BYTES, CACHE_LINE_FLOATS, FLOAT_BYTES
from betahat.kernels.native.machine import get_cpu_features
from betahat.kernels.numba_backend.jit import build_intrinsic, define_intrinsic, emit_prefetch
lazy from betahat.kernels.numba_backend.simd import emit_horizontal_sum, emit_shuffle

_CPU_FEATURES = get_cpu_features()
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
_REGISTER_LANES = 8 if _CPU_FEATURES.get("avx512f") else 4 if _CPU_FEATURES.get("avx") else 2
MICROKERNEL_SIZE = 4 if _IS_ARM or _REGISTER_LANES == 8 else 3
"""The order of a square of accumulators that fits in the vector registers, together with its operands."""


def _emit_load(builder: Any, address: Any, lane_count: int) -> Any:
    vector_type = ir.VectorType(ir.DoubleType(), lane_count)
    return builder.load(builder.inttoptr(address, vector_type.as_pointer()), align=FLOAT_BYTES, typ=vector_type)


def _emit_add_to_memory(builder: Any, address: Any, values: Any) -> None:
    total = builder.fadd(_emit_load(builder, address, values.type.count), values, flags=["contract"])
    builder.store(total, builder.inttoptr(address, values.type.as_pointer()), align=FLOAT_BYTES)


def _emit_strided_addresses(builder: Any, address: Any, stride: Any, count: int) -> list[Any]:
    return [builder.add(address, builder.mul(stride, stride.type(index))) for index in range(count)]


def _build_product_microkernel(is_diagonal: bool, width: int) -> Any:
    """Build the intrinsic for an off-diagonal block of a Gram matrix, or for the upper triangle of a diagonal one."""
    height = width if is_diagonal else MICROKERNEL_SIZE
    entries = [(i, j) for j in range(width) for i in range(j + 1 if is_diagonal else height)]

    def emit_products(
        builder: Any, left: Any, right: Any, stride: Any, line_count: Any, out: Any, out_stride: Any, prefetches: Any
    ) -> Any:
        integer = left.type
        zeros = ir.VectorType(ir.DoubleType(), _REGISTER_LANES)(None)

        def emit_operand_loads(rows: list[Any], offset: Any) -> list[Any]:
            return [_emit_load(builder, builder.add(row, offset), _REGISTER_LANES) for row in rows]

        left_rows = _emit_strided_addresses(builder, left, stride, height)
        right_rows = _emit_strided_addresses(builder, right, stride, width)
        accumulators = {entry: cgutils.alloca_once_value(builder, zeros) for entry in entries}
        with cgutils.for_range(builder, line_count) as loop:
            line_offset = builder.mul(loop.index, integer(CACHE_LINE_BYTES))
            for address in cgutils.unpack_tuple(builder, prefetches):
                emit_prefetch(builder, builder.add(address, line_offset))
            register_bytes = integer(FLOAT_BYTES * _REGISTER_LANES)
            registers_per_line = CACHE_LINE_FLOATS // _REGISTER_LANES
            for offset in _emit_strided_addresses(builder, line_offset, register_bytes, registers_per_line):
                left_values = emit_operand_loads(left_rows, offset)
                right_values = left_values if is_diagonal else emit_operand_loads(right_rows, offset)
                for (i, j), accumulator in accumulators.items():
                    product = builder.fmul(left_values[i], right_values[j], flags=["contract"])
                    builder.store(builder.fadd(builder.load(accumulator), product, flags=["contract"]), accumulator)
        out_rows = _emit_strided_addresses(builder, out, out_stride, height)
        for (i, j), accumulator in accumulators.items():
            target = builder.add(out_rows[i], integer(FLOAT_BYTES * j))
            _emit_add_to_memory(builder, target, emit_horizontal_sum(builder, builder.load(accumulator)))
        return out

    @define_intrinsic
    def add_inner_products(
        _context: Any, left: Any, right: Any, stride: Any, line_count: Any, out: Any, out_stride: Any, prefetches: Any
    ) -> Any:
        """Add the inner products of `height` vectors at `left` and `width` at `right` to the matrix at `out`.

        The vectors are `stride` bytes apart and `line_count` cache lines long. For each line processed, one line is
        prefetched from each address in the tuple `prefetches`. Prefetching them all at once would stall the loop.
        """
        uintp = types.uintp
        return build_intrinsic(uintp(uintp, uintp, uintp, uintp, uintp, uintp, prefetches), emit_products)

    return add_inner_products


add_square = _build_product_microkernel(is_diagonal=False, width=MICROKERNEL_SIZE)
add_triangle = _build_product_microkernel(is_diagonal=True, width=MICROKERNEL_SIZE)
add_wide_rectangle = _build_product_microkernel(is_diagonal=False, width=MICROKERNEL_SIZE + 1)
add_wide_triangle = _build_product_microkernel(is_diagonal=True, width=MICROKERNEL_SIZE + 1)


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a 4 × 4 matrix in two rounds of shuffles."""
    even_upper = emit_shuffle(builder, rows[0], rows[1], [0, 4, 2, 6])
    odd_upper = emit_shuffle(builder, rows[0], rows[1], [1, 5, 3, 7])
    even_lower = emit_shuffle(builder, rows[2], rows[3], [0, 4, 2, 6])
    odd_lower = emit_shuffle(builder, rows[2], rows[3], [1, 5, 3, 7])
    return [
        emit_shuffle(builder, even_upper, even_lower, [0, 1, 4, 5]),
        emit_shuffle(builder, odd_upper, odd_lower, [0, 1, 4, 5]),
        emit_shuffle(builder, even_upper, even_lower, [2, 3, 6, 7]),
        emit_shuffle(builder, odd_upper, odd_lower, [2, 3, 6, 7]),
    ]


@define_intrinsic
def add_scaled_transpose(_context: Any, source: Any, stride: Any, factors: Any, targets: Any) -> Any:
    """Add `factors[k]` × column k of the 4 × 4 matrix at `source` to the vector at the address `targets[k]`.

    The rows of the matrix are `stride` bytes apart.
    """

    def emit_additions(builder: Any, source: Any, stride: Any, factors: Any, targets: Any) -> Any:
        rows = [_emit_load(builder, address, 4) for address in _emit_strided_addresses(builder, source, stride, 4)]
        for k, column in enumerate(_emit_transpose(builder, rows)):
            factor = builder.insert_element(column, builder.extract_value(factors, k), ir.IntType(32)(0))
            product = builder.fmul(emit_shuffle(builder, factor, factor, [0] * 4), column, flags=["contract"])
            _emit_add_to_memory(builder, builder.extract_value(targets, k), product)
        return source

    return build_intrinsic(types.uintp(types.uintp, types.uintp, factors, targets), emit_additions)
