"""The builtin for the results that `plan/assembly.py` describes."""

from typing import cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.planner.interleave_copies import plan_turns, take_turns
from restride.backends.cuda.work import FILL
from restride.backends.nest import Element, Nest, add_loop, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import close_arena, keep, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, local, local_words, python_object
from restride.jit.structs import WORD, Array, Struct
from restride.runtime.coefficients import fill_bytes
from restride.runtime.native.arrays import DType, Strided, call_with, mark_written, new_integers, new_tuple
from restride.runtime.native.checks import (
    add_if_safe,
    find_element,
    find_result,
    is_apart,
    promote_all,
    size_of,
)
from restride.runtime.native.coefficients import read_factors, works_in_double
from restride.runtime.native.devices import DeviceBatch, add_between, open_for, read_all, run_anywhere
from restride.runtime.native.recipe_lookup import OutlineAxis, outline_of

_FILL_BYTES, _EMPTY = python_object("fill_bytes", fill_bytes), python_object("empty_tuple", ())
_MAX_ARGUMENTS = 8


class _Result(Struct):
    array: Strided
    table: int
    row_steps: Array[int]
    # The address of the constant that fills the gaps, or 0 until it is needed.
    fill: int
    value: Object


def assemble(_: Object, arguments: Array[int], count: int) -> Object:
    """`assemble(context, inputs, out, placement, arguments, dtype, scale, bias, value, allocator)` gives the result."""
    batch = local(DeviceBatch)
    return close_arena(batch, _assemble(batch, arguments) if open_for(batch, arguments[0]) else 0)


def _assemble(batch: DeviceBatch, given: Array[int]) -> Object:
    context, count, out, affine = given[0], c.PyTuple_Size(given[1]), given[2], given[6] != c.NONE or given[7] != c.NONE
    sources, element, shape = read_all(batch, given[1]), local(Element), local_words(MAX_RANK)
    outlines = cast(Array[int], reserve(batch, count * WORD) if sources else 0)
    if not outlines or not _outline_all(batch, given, sources, outlines, _EMPTY):
        return 0
    first, rank, is_ragged = cast(Strided, sources[0]), cast(Array[int], outlines[0])[0], False
    for position in range(count):
        outline = cast(Array[int], outlines[position])
        if outline[0] != rank:
            return 0
        for dim in range(rank):
            is_ragged |= position > 0 and shape[dim] != outline[1 + dim]
            shape[dim] = max(shape[dim], outline[1 + dim]) if position else outline[1 + dim]
    if is_ragged and not _outline_all(batch, given, sources, outlines, new_integers(batch, shape, rank)):
        return 0

    result, dtype = local(_Result), promote_all(batch, sources, count) if given[5] == c.NONE else given[5]
    dtype = find_element(batch, context, element, first.dtype, dtype, affine) if dtype else 0
    result.row_steps, result.fill, result.value = local_words(MAX_RANK), 0, given[8]
    is_double = dtype != 0 and works_in_double(first.dtype, dtype)
    result.table = read_factors(batch, given[6], given[7], is_double, rank, shape, result.row_steps) if dtype else 0
    if not result.table or (result.value != c.NONE and not _find_fill(batch, result, dtype)):
        return 0
    result.array = find_result(batch, first, out, given[9], rank, shape, dtype)
    if not result.array or (out != c.NONE and not is_apart(batch, result.array, sources, count)):
        return 0
    if count == 1:
        plan_turns(batch, size_of(result.array))
    last_dtype, other_table = first.dtype, 0
    for position in range(count):
        source = cast(Strided, sources[position])
        if source.dtype != last_dtype and not find_element(batch, context, element, source.dtype, dtype, affine):
            return 0
        last_dtype = source.dtype
        if affine and works_in_double(source.dtype, dtype) != is_double:
            # Inputs of different dtypes may need one table of floats and one of doubles.
            is_double, result.table, other_table = not is_double, other_table, result.table
            if not result.table:
                result.table = read_factors(batch, given[6], given[7], is_double, rank, shape, result.row_steps)
            if not result.table:
                return 0
        if not _add_parts(batch, result, source, element, cast(Array[int], outlines[position] + (1 + rank) * WORD)):
            return 0
    done = take_turns(batch) and run_anywhere(batch, 0, True)
    return result.array.object if done and mark_written(batch, result.array) else 0


def _outline_all(
    batch: DeviceBatch, given: Array[int], sources: Array[int], outlines: Array[int], within: Object
) -> bool:
    count, items, length = c.PyTuple_Size(given[1]), local_words(_MAX_ARGUMENTS), 3 + c.PyTuple_Size(given[4])
    items[1], items[2] = keep(batch, c.PyLong_FromSsize_t(count)) if within else 0, within
    if length > _MAX_ARGUMENTS or not items[1]:
        return False
    for position in range(3, length):
        items[position] = c.PyTuple_GetItem(given[4], position - 3)
    for position in range(count):
        items[0] = keep(batch, c.PyLong_FromSsize_t(position))
        arguments = new_tuple(batch, items, length) if items[0] else 0
        source = cast(Strided, sources[position])
        outlines[position] = address(outline_of(batch, given[0], given[3], arguments, source) if arguments else NULL)
        if not outlines[position]:
            return False
    return True


def _find_fill(batch: DeviceBatch, result: _Result, dtype: Object) -> bool:
    if result.value == c.NONE:
        result.fill = reserve(batch, cast(DType, dtype).itemsize)
        if result.fill:
            c.memset(result.fill, 0, cast(DType, dtype).itemsize)
    else:
        packed = call_with(batch, _FILL_BYTES, result.value, dtype)
        result.fill = c.PyBytes_AsString(packed) if packed else 0
    return result.fill != 0


def _add_parts(batch: DeviceBatch, result: _Result, source: Strided, element: Element, words: Array[int]) -> bool:
    array, nest, plain, at = result.array, local(Nest), local(Element), 1
    plain.source_size = plain.destination_size = cast(DType, array.dtype).itemsize
    plain.conversion = 0
    for _ in range(words[0]):
        is_fill, offset, axis_count = words[at], words[at + 1], words[at + 2]
        # Python finds out whether the host or the GPU should fill in a result on the host.
        if is_fill and source.gpu and not array.gpu:
            return False
        if is_fill and not result.fill and not _find_fill(batch, result, array.dtype):
            return False
        start_nest(nest, plain if is_fill else element, result.fill if is_fill else source.data + offset, array.data)
        nest.table, at = result.table, at + 3
        for dim in range(array.rank):
            nest.destination += words[at + dim] * array.strides[dim]
            nest.coefficient += words[at + dim] * result.row_steps[dim]
        axes, is_empty = cast(Array[OutlineAxis], address(words) + (at + array.rank) * WORD), False
        at += array.rank + 4 * axis_count
        for position in range(axis_count):
            is_empty |= axes[position].extent == 0
        for position in range(-1 if is_empty else axis_count - 1, -1, -1):
            axis = axes[position]
            row_step = 0 if is_fill else axis.step * result.row_steps[axis.dim]
            add_loop(nest, axis.extent, axis.source, axis.step * array.strides[axis.dim], row_step)
        if is_fill:
            merge_loops(nest)
        if not is_empty and not (
            add_between(batch, nest, source, array, FILL) if is_fill else add_if_safe(batch, nest, source, array)
        ):
            return False
    return True
