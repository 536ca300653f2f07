"""The C function that converts a tuple of Python objects to a kernel's arguments, and its result to an object.

It uses only Python's stable ABI, whereas Numba's own wrappers call into Numba's extension modules.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from betahat.kernels.native.emit import BYTE_POINTER, INT32, INT64, emit_array, emit_buffer_read, emit_call


def build_entry_point(dispatcher: Any, signature: str, release_gil: bool) -> Any:
    """Return a Numba `cfunc` that calls `dispatcher` on a tuple whose items have the types in `signature`."""
    unpack_arguments = _define_unpacking(types.Tuple([_parse_type(text) for text in signature.split()]))
    save_thread = _define_thread_switch("PyEval_SaveThread", release_gil)
    restore_thread = _define_thread_switch("PyEval_RestoreThread", release_gil)

    def run_kernel(argument_tuple: Any) -> Any:
        arguments = unpack_arguments(argument_tuple)
        thread_state = save_thread(argument_tuple)
        try:
            result = dispatcher(*arguments)
        except Exception:
            restore_thread(thread_state)
            return _set_error()
        restore_thread(thread_state)
        return _pack_result(result)

    return numba.cfunc(types.voidptr(types.voidptr), _nrt=False)(run_kernel)


def _parse_type(text: str) -> Any:
    """Parse one item of the result of `format_signature`."""
    dtype_name, _, shape = text.partition(":")
    scalar_type = numba.from_dtype(np.dtype(dtype_name))
    return types.Array(scalar_type, int(shape[:-1]), shape[-1]) if shape else scalar_type


def _define_unpacking(tuple_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = []
        for index, item_type in enumerate(tuple_type):
            item = emit_call(builder, "PyTuple_GetItem", BYTE_POINTER, arguments[0], INT64(index))
            values.append(_emit_conversion(context, builder, item, item_type))
        return context.make_tuple(builder, tuple_type, values)

    return intrinsic(lambda _context, argument_tuple: (tuple_type(types.voidptr), generate_code))


def _emit_conversion(context: Any, builder: Any, item: Any, item_type: Any) -> Any:
    if isinstance(item_type, types.Array):
        return emit_array(context, builder, item_type, *emit_buffer_read(builder, item, item_type.ndim))
    if item_type == types.boolean:
        return builder.trunc(emit_call(builder, "PyObject_IsTrue", INT32, item), ir.IntType(1))
    if item_type == types.float64:
        return emit_call(builder, "PyFloat_AsDouble", ir.DoubleType(), item)
    return emit_call(builder, "PyLong_AsUnsignedLongLongMask", INT64, item)  # Two's complement, if it is negative.


def _define_thread_switch(name: str, is_enabled: bool) -> Any:
    """Define an intrinsic that releases or acquires the GIL, and takes and returns the thread state."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if is_enabled and name == "PyEval_SaveThread":
            return emit_call(builder, name, BYTE_POINTER)
        if is_enabled:
            emit_call(builder, name, ir.VoidType(), *arguments)
        return arguments[0]

    return intrinsic(lambda _context, thread_state: (types.voidptr(types.voidptr), generate_code))


def _type_result_packing(_context: Any, result_type: Any) -> Any:
    is_tuple = isinstance(result_type, types.BaseTuple)
    item_types = list(result_type) if is_tuple else [] if result_type == types.none else [result_type]

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        items = cgutils.unpack_tuple(builder, arguments[0]) if is_tuple else arguments
        format_codes = ""
        values = []
        for item, item_type in zip(items, item_types, strict=False):
            format_code, c_type = _get_result_format(item_type)
            format_codes += format_code
            values.append(context.cast(builder, item, item_type, c_type))
        format_string = context.insert_const_string(builder.module, f"({format_codes})" if is_tuple else format_codes)
        function_type = ir.FunctionType(BYTE_POINTER, [BYTE_POINTER], var_arg=True)
        build_value = cgutils.get_or_insert_function(builder.module, function_type, "Py_BuildValue")
        return builder.call(build_value, [format_string, *values])

    return types.voidptr(result_type), generate_code


def _get_result_format(scalar_type: Any) -> tuple[str, Any]:
    """Return the format code of `Py_BuildValue` for a scalar, and the type that the code expects."""
    if isinstance(scalar_type, types.Boolean):
        return "p", types.int32
    if isinstance(scalar_type, types.Integer):
        return ("L", types.int64) if scalar_type.signed else ("K", types.uint64)
    if isinstance(scalar_type, types.Float):
        return "d", types.float64
    raise numba.TypingError(f"A kernel returns None, a scalar or a tuple of scalars, not {scalar_type}.")


def _type_error_setting(_context: Any) -> Any:
    """An exception in a kernel is a bug, and is reported as a SystemError."""

    def generate_code(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        emit_call(builder, "PyErr_BadInternalCall", ir.VoidType())
        return BYTE_POINTER(None)

    return types.voidptr(), generate_code


_pack_result = intrinsic(_type_result_packing)
_set_error = intrinsic(_type_error_setting)
