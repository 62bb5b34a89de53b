"""Allocating NumPy results. A large one starts on a line, where malloc gives only 16 bytes.

That takes an allocator of NumPy's own kind (NEP 49), which wraps the default one. Slicing a larger array would be
simpler, but the result would not own its data, and could not be resized.
"""

import ctypes
from typing import Annotated, cast

import numpy as np

from restride.arrays.abi import capsule_pointer, numpy_api
from restride.backends.cpu.tuning import LINE
from restride.jit import externs as c
from restride.jit.builtin import allocate_forever
from restride.jit.externs import Object
from restride.jit.native import NULL, address, call, python_object, round_up, symbol
from restride.jit.structs import Array, Inline, Struct

# From here on, changing the allocator costs under a hundredth of the copy.
_ALIGNED_BYTES = 1 << 20
_SLACK = 2 * LINE


class _Handler(Struct):
    """`PyDataMem_Handler`. Its name fills 127 bytes, and its version the next."""

    name: Annotated[Array[int], Inline(16)]
    context: int
    malloc: int
    calloc: int
    realloc: int
    free: int


class _Prefix(Struct):
    """What lies just before the aligned memory."""

    start: int
    nbytes: int


def _make_handler() -> tuple[int, object]:
    handler, kind = allocate_forever(_Handler.NBYTES), allocate_forever(LINE)
    ctypes.memmove(handler, b"restride_aligned".ljust(127, b"\0") + b"\1", 128)
    ctypes.memmove(kind, b"mem_handler", 11)
    _Handler(handler).context = capsule_pointer(_default_handler, b"mem_handler")
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return handler, new_capsule(handler, kind, None)


NDARRAY = python_object("ndarray", np.ndarray)
_NEW_FROM_DESCR, _SET_HANDLER, _GET_HANDLER = (symbol(f"numpy{at}", numpy_api()[at]) for at in (94, 304, 305))
_default_handler = ctypes.py_object.from_address(numpy_api()[306]).value
_handler, _capsule = _make_handler()
_DEFAULT, _ALIGNED = python_object("default_handler", _default_handler), python_object("aligned_handler", _capsule)
_HANDLER = symbol("handler", _handler)


def new_array(dtype: Object, rank: int, shape: Array[int], nbytes: int) -> Object:
    """A new reference. An allocator that the program has chosen is left in place."""
    current = call(_GET_HANDLER) if nbytes >= _ALIGNED_BYTES else 0
    if current:
        c.Py_DecRef(current)
    if current == _DEFAULT:
        handler = cast(_Handler, _HANDLER)
        handler.malloc, handler.calloc = address(_malloc), address(_calloc)
        handler.realloc, handler.free = address(_realloc), address(_free)
        c.Py_DecRef(call(_SET_HANDLER, _ALIGNED))
    c.Py_IncRef(dtype)
    made = call(_NEW_FROM_DESCR, NDARRAY, dtype, rank, shape, NULL, NULL, 0, NULL)
    if current == _DEFAULT:
        c.Py_DecRef(call(_SET_HANDLER, _DEFAULT))
    return made


def _malloc(default: _Handler, nbytes: int) -> int:
    start = call(default.malloc, default.context, nbytes + _SLACK)
    if not start:
        return 0
    aligned = round_up(start + _Prefix.NBYTES, LINE)
    prefix = cast(_Prefix, aligned - _Prefix.NBYTES)
    prefix.start, prefix.nbytes = start, nbytes
    return aligned


def _calloc(default: _Handler, count: int, size: int) -> int:
    memory = _malloc(default, count * size)
    if memory:
        c.memset(memory, 0, count * size)
    return memory


def _realloc(default: _Handler, old: int, nbytes: int) -> int:
    memory = _malloc(default, nbytes)
    if memory and old:
        c.memcpy(memory, old, min(nbytes, cast(_Prefix, old - _Prefix.NBYTES).nbytes))
        _free(default, old, 0)
    return memory


def _free(default: _Handler, memory: int, nbytes: int) -> None:
    if memory:
        prefix = cast(_Prefix, memory - _Prefix.NBYTES)
        call(default.free, default.context, prefix.start, prefix.nbytes + _SLACK)
