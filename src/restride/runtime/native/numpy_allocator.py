"""Allocating NumPy results. A large one starts on a line, where malloc gives only 16 bytes.

That takes an allocator of NumPy's own kind (NEP 49), which wraps the default one. Slicing a larger array would be
simpler, but the result would not own its data, and could not be resized.

malloc maps a very large result anew each time, and clearing those pages costs the system as much as the copy. So on
Linux a few freed blocks are kept for later results, marked so that the system may take their pages back at any time.
"""

import ctypes
from typing import Annotated, cast

import numpy as np

from restride import system
from restride.arrays.abi import capsule_pointer, numpy_api
from restride.backends.cpu.tuning import LINE
from restride.jit import externs as c
from restride.jit.builtin import allocate_forever
from restride.jit.code import I32, Code, Value
from restride.jit.externs import Object
from restride.jit.native import (
    NULL,
    address,
    atomic_store,
    call,
    compare_and_swap,
    macro,
    place_of,
    python_object,
    round_up,
    symbol,
)
from restride.jit.structs import Array, Inline, Struct

# From here on, changing the allocator costs under a hundredth of the copy.
_ALIGNED_BYTES = 1 << 20
# Room for the `_Prefix`, and for moving up to the next line.
_SLACK = 2 * LINE
# glibc's malloc reuses smaller blocks itself.
_LEAST_KEPT_BYTES = 32 << 20
_MOST_KEPT_BYTES = 256 << 20
_MOST_BLOCKS = 4
# Advice for part of a huge page would split it.
_HUGE_PAGE = 2 << 20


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
    # What the result may use, which is more than it asked for if the block was kept.
    nbytes: int


class _Kept(Struct):
    """Freed blocks, the oldest first. A thread that finds `in_use` set calls malloc or free instead of waiting."""

    in_use: int
    count: int
    nbytes: int
    blocks: Annotated[Array[int], Inline(_MOST_BLOCKS)]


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
_HANDLER, _KEPT = symbol("handler", _handler), symbol("kept_blocks", allocate_forever(_Kept.NBYTES))


@macro
def _advise_free(code: Code, start: Value, nbytes: Value) -> Value:
    """0 on success. Where there is no such advice, it fails without naming `madvise`, which Windows lacks."""
    return code.call("madvise", I32, start, nbytes, code.word(system.MADV_FREE)) if system.MADV_FREE else code.word(1)


def _free_kept_in_child() -> None:
    """While a child shares the blocks, the parent has to copy each page that it writes."""
    kept, default = _Kept(_KEPT), _Handler(_Handler(_handler).context)
    free = ctypes.PYFUNCTYPE(None, *[ctypes.c_size_t] * 3)(default.free)
    # A thread that was changing the list did not survive the fork.
    for position in range(0 if kept.in_use else kept.count):
        prefix = _Prefix(kept.blocks[position] - _Prefix.NBYTES)
        free(default.context, prefix.start, prefix.nbytes + _SLACK)
    kept.update(in_use=0, count=0, nbytes=0)


system.at_fork(after_in_child=_free_kept_in_child)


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
    reused = _take_kept(nbytes) if _LEAST_KEPT_BYTES <= nbytes <= _MOST_KEPT_BYTES else 0
    if reused:
        return reused
    start = call(default.malloc, default.context, nbytes + _SLACK)
    # Kept blocks count towards a limit on address space, so free them and try again.
    if not start and _release_kept(default):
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
        c.memcpy(memory, old, min(nbytes, _size_of(old)))
        _free(default, old, 0)
    return memory


def _free(default: _Handler, memory: int, nbytes: int) -> None:
    kept = cast(_Kept, _KEPT)
    if not memory:
        return
    size = _size_of(memory)
    if not (_LEAST_KEPT_BYTES <= size <= _MOST_KEPT_BYTES and compare_and_swap(place_of(kept.in_use), 0, 1)):
        _release(default, memory)
        return
    first = round_up(memory, _HUGE_PAGE)
    if _advise_free(first, (memory + size & -_HUGE_PAGE) - first):
        _release(default, memory)
    else:
        while kept.count == _MOST_BLOCKS or kept.nbytes + size > _MOST_KEPT_BYTES:
            _release(default, _remove(kept, 0))
        kept.blocks[kept.count], kept.count, kept.nbytes = memory, kept.count + 1, kept.nbytes + size
    atomic_store(place_of(kept.in_use), 0)


def _size_of(memory: int) -> int:
    return cast(_Prefix, memory - _Prefix.NBYTES).nbytes


def _release(default: _Handler, memory: int) -> None:
    call(default.free, default.context, cast(_Prefix, memory - _Prefix.NBYTES).start, _size_of(memory) + _SLACK)


def _take_kept(nbytes: int) -> int:
    """The newest block that is large enough, and at most a quarter larger. 0 if there is none."""
    kept, found = cast(_Kept, _KEPT), 0
    if not compare_and_swap(place_of(kept.in_use), 0, 1):
        return 0
    for position in range(kept.count - 1, -1, -1):
        if not found and nbytes <= _size_of(kept.blocks[position]) <= nbytes + (nbytes >> 2):
            found = _remove(kept, position)
    atomic_store(place_of(kept.in_use), 0)
    return found


def _release_kept(default: _Handler) -> bool:
    kept = cast(_Kept, _KEPT)
    if not compare_and_swap(place_of(kept.in_use), 0, 1):
        return False
    while kept.count:
        _release(default, _remove(kept, 0))
    atomic_store(place_of(kept.in_use), 0)
    return True


def _remove(kept: _Kept, position: int) -> int:
    memory = kept.blocks[position]
    kept.count, kept.nbytes = kept.count - 1, kept.nbytes - _size_of(memory)
    for later in range(position, kept.count):
        kept.blocks[later] = kept.blocks[later + 1]
    return memory
