"""oneDNN's `reorder`, which generates code for strided copies too, through its C API."""

import ctypes
import ctypes.util
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_void_p
from typing import Any

import numpy as np

# From dnnl_types.h and dnnl_common_types.h.
_CPU, _IN_ORDER, _FROM, _TO, _MAX_DIMS = 1, 1, 1, 17, 12
_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


@functools.cache
def library() -> Any:
    """None unless the system's loader finds it."""
    path = ctypes.util.find_library("dnnl")
    return path and ctypes.CDLL(path)


def _create(kind: str, *arguments: Any) -> c_void_p:
    """The objects are small, and last until the benchmark ends."""
    made = c_void_p()
    if getattr(library(), f"dnnl_{kind}")(byref(made), *arguments):
        raise NotImplementedError
    return made


def reorder(source: np.ndarray, like: np.ndarray, threads: int) -> Callable[[np.ndarray], np.ndarray] | None:
    """A function that copies `source` into an array such as `like`, or None if oneDNN cannot."""
    if hasattr(library(), "omp_set_num_threads"):
        library().omp_set_num_threads(threads)
    try:
        engine = _create("engine_create", _CPU, ctypes.c_size_t(0))
        stream = _create("stream_create", engine, _IN_ORDER)
        read, written = (_describe(array, source.dtype != like.dtype) for array in (source, like))
        primitive = _create(
            "primitive_create", _create("reorder_primitive_desc_create", read, engine, written, engine, None)
        )
        memories = [_create("memory_create", side, engine, c_void_p(source.ctypes.data)) for side in (read, written)]
    except NotImplementedError:
        return None
    arguments, last = (_Argument * 2)(_Argument(_FROM, memories[0]), _Argument(_TO, memories[1])), None

    def run(out: np.ndarray) -> np.ndarray:
        nonlocal last
        if out is not last:
            library().dnnl_memory_set_data_handle(memories[1], c_void_p(out.ctypes.data))
            last = out if out is like else None
        library().dnnl_primitive_execute(primitive, stream, 2, arguments)
        return out

    return run


def _describe(array: np.ndarray, casts: bool) -> c_void_p:
    name, unit = array.dtype.name, array.itemsize
    # An element of another type is one more dim, of integers.
    if name not in _TYPES and not casts:
        name, unit = ("uint8", 1) if array.itemsize % 4 else ("int32", 4)
    dims = [(extent, stride // unit) for extent, stride in zip(array.shape, array.strides)]
    dims += [(array.itemsize // unit, 1)] * (unit != array.itemsize)
    is_plain = array.dtype.isnative and min(array.strides) > 0
    if name not in _TYPES or len(dims) > _MAX_DIMS or not is_plain:
        raise NotImplementedError
    extents, strides = ((c_int64 * _MAX_DIMS)(*column) for column in zip(*dims))
    return _create("memory_desc_create_with_strides", len(dims), extents, _TYPES[name], strides)
