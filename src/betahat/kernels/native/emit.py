"""Helpers for intrinsics, which emit LLVM IR."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
lazy from numba.core import cgutils

BYTE_POINTER = ir.IntType(8).as_pointer()
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

_BUFFER_TYPE = ir.LiteralStructType(
    [BYTE_POINTER, BYTE_POINTER, INT64, INT64, INT32, INT32, BYTE_POINTER, *[INT64.as_pointer()] * 3, BYTE_POINTER]
)
"""`Py_buffer`, which is part of Python's stable ABI."""
_BUFFER_FIELD_INDICES = {"data": 0, "shape": 7, "strides": 8}
_PYBUF_STRIDES = 0x18


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Call the C function `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def emit_fused_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fma.f64", ir.DoubleType(), a, b, c)


def emit_buffer_read(builder: Any, array_object: Any, dimension_count: int) -> tuple[Any, list[Any], list[Any]]:
    """Return the data pointer, shape and strides of a NumPy array, by the buffer protocol. The GIL must be held."""
    buffer = cgutils.alloca_once(builder, _BUFFER_TYPE)
    emit_call(builder, "PyObject_GetBuffer", INT32, array_object, buffer, INT32(_PYBUF_STRIDES))
    fields = builder.load(buffer)
    data, shape, strides = (builder.extract_value(fields, index) for index in _BUFFER_FIELD_INDICES.values())

    def emit_loads(pointer: Any) -> list[Any]:
        return [builder.load(builder.gep(pointer, [INT64(axis)])) for axis in range(dimension_count)]

    result = (data, emit_loads(shape), emit_loads(strides))
    emit_call(builder, "PyBuffer_Release", ir.VoidType(), buffer)  # The caller's reference keeps the data valid.
    return result


def emit_array(
    context: Any, builder: Any, array_type: Any, data: Any, shape: Sequence[Any], strides: Sequence[Any]
) -> Any:
    """Return a Numba array that does not own its `data`."""
    item_count = INT64(1)
    for length in shape:
        item_count = builder.mul(item_count, length)
    array = cgutils.create_struct_proxy(array_type)(context, builder)
    array.nitems = item_count
    array.itemsize = INT64(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    array.data = builder.bitcast(data, array.data.type)
    array.shape = cgutils.pack_array(builder, shape, INT64)
    array.strides = cgutils.pack_array(builder, strides, INT64)
    return array._getvalue()  # Numba's documented accessor, despite the underscore.
