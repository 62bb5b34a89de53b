"""The builtins that take lists of arrays, and copy them all in one launch."""

from typing import cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.planner.interleave_copies import plan_turns, take_turns
from restride.backends.nest import Element, Nest, add_loop, start_nest
from restride.jit import externs as c
from restride.jit.arena import close_arena, reserve
from restride.jit.externs import Object
from restride.jit.native import local, local_words, sum_overflows
from restride.jit.structs import WORD, Array
from restride.runtime.native.arrays import Strided, mark_written
from restride.runtime.native.checks import (
    add_if_safe,
    find_element,
    find_result,
    is_apart,
    is_empty,
    promote_all,
    size_of,
)
from restride.runtime.native.devices import DeviceBatch, open_for, read_all, read_anywhere, run_anywhere

# Inputs whose runs in the result are shorter than this share many of its lines.
_SHORT_RUN_BYTES = 1024


def copy_pairs(_: Object, arguments: Array[int], count: int) -> Object:
    """`copy_pairs(context, dsts, srcs, most_threads)`, for two tuples of one length, gives True."""
    batch = local(DeviceBatch)
    done = open_for(batch, arguments[0]) and _copy_pairs(batch, arguments)
    return close_arena(batch, c.TRUE if done else 0)


def _copy_pairs(batch: DeviceBatch, given: Array[int]) -> bool:
    element, nest, count = local(Element), local(Nest), c.PyTuple_Size(given[1])
    destinations = cast(Array[int], reserve(batch, count * WORD) if count == c.PyTuple_Size(given[2]) else 0)
    if not destinations:
        return False
    for position in range(count):
        destination = read_anywhere(batch, c.PyTuple_GetItem(given[1], position), True)
        source = read_anywhere(batch, c.PyTuple_GetItem(given[2], position), False) if destination else destination
        if not source or not find_element(batch, given[0], element, source.dtype, destination.dtype, False):
            return False
        destinations[position] = cast(int, destination)
        start_nest(nest, element, source.data, destination.data)
        empty = is_empty(destination)
        for from_end in range(1, max(source.rank, destination.rank) + 1):
            extent = destination.shape[destination.rank - from_end] if from_end <= destination.rank else 1
            available = source.shape[source.rank - from_end] if from_end <= source.rank else 1
            if available != extent and available != 1:
                return False
            if extent != 1 and not empty:
                stride = 0 if available == 1 else source.strides[source.rank - from_end]
                add_loop(nest, extent, stride, destination.strides[destination.rank - from_end], 0)
        if not empty and not add_if_safe(batch, nest, source, destination):
            return False
    done = run_anywhere(batch, c.PyLong_AsSsize_t(given[3]), False)
    for position in range(count):
        done = done and mark_written(batch, cast(Strided, destinations[position]))
    return done


def join(_: Object, arguments: Array[int], count: int) -> Object:
    """`join(context, arrays, dim, new_dim, out, dtype, allocator)` gives `stack` or `cat` of a tuple of arrays."""
    batch = local(DeviceBatch)
    return close_arena(batch, _join(batch, arguments) if open_for(batch, arguments[0]) else 0)


def _join(batch: DeviceBatch, given: Array[int]) -> Object:
    context, dim, new_dim, out = given[0], c.PyLong_AsSsize_t(given[2]), given[3] == c.TRUE, given[4]
    if c.PyErr_Occurred():
        c.PyErr_Clear()
        return 0
    count = c.PyTuple_Size(given[1])
    sources = read_all(batch, given[1]) if count > 0 else cast(Array[int], 0)
    if not sources:
        return 0
    first = cast(Strided, sources[0])
    rank = first.rank + new_dim
    if rank > MAX_RANK or not -rank <= dim < rank:
        return 0
    dim += rank if dim < 0 else 0

    total = 0
    for position in range(count):
        source = cast(Strided, sources[position])
        if source.rank != first.rank:
            return 0
        for other in range(first.rank):
            if source.shape[other] != first.shape[other] and (new_dim or other != dim):
                return 0
        length = 1 if new_dim else source.shape[dim]
        if sum_overflows(total, length):
            return 0
        total += length

    element, nest, shape = local(Element), local(Nest), local_words(MAX_RANK)
    for other in range(rank):
        shape[other] = total if other == dim else first.shape[other - (new_dim and other > dim)]
    dtype = promote_all(batch, sources, count) if given[5] == c.NONE else given[5]
    dtype = find_element(batch, context, element, first.dtype, dtype, False) if dtype else 0
    result = find_result(batch, first, out, given[6], rank, shape, dtype) if dtype else cast(Strided, 0)
    if not result or (out != c.NONE and not is_apart(batch, result, sources, count)):
        return 0
    nbytes, row_bytes = size_of(result), abs(result.strides[dim]) * total
    if row_bytes < min(nbytes, count * _SHORT_RUN_BYTES):
        plan_turns(batch, nbytes)
    start, last_dtype = result.data, first.dtype
    for position in range(count):
        source = cast(Strided, sources[position])
        if source.dtype != last_dtype and not find_element(batch, context, element, source.dtype, dtype, False):
            return 0
        last_dtype = source.dtype
        if not is_empty(source):
            start_nest(nest, element, source.data, start)
            for other in range(source.rank - 1, -1, -1):
                written = result.strides[other + (new_dim and other >= dim)]
                add_loop(nest, source.shape[other], source.strides[other], written, 0)
            if not add_if_safe(batch, nest, source, result):
                return 0
        start += (1 if new_dim else source.shape[dim]) * result.strides[dim]
    return result.object if take_turns(batch) and run_anywhere(batch, 0, True) and mark_written(batch, result) else 0
