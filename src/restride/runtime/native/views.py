"""The builtin behind every operation that has one input."""

from typing import cast

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.batch import clear_batch
from restride.backends.nest import Element, Nest, add_loop, start_nest
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import NULL, address, local, local_words
from restride.jit.structs import WORD, Array
from restride.runtime.native.arrays import Strided, mark_written
from restride.runtime.native.checks import add_if_safe, find_element, find_result, is_empty
from restride.runtime.native.coefficients import read_factors, works_in_double
from restride.runtime.native.devices import DeviceBatch, open_for, read_anywhere, run_anywhere
from restride.runtime.native.recipe_lookup import OutlineAxis, outline_of
from restride.runtime.native.repeat_cache import Signature, remember, repeat, sign


def copy_view(_: Object, arguments: Array[int], count: int) -> Object:
    """`copy_view(context, input, out, change, arguments, dtype, scale, bias, allocator)` gives the result."""
    batch, signature = local(DeviceBatch), local(Signature)
    clear_batch(batch)
    result = repeat(batch, signature, arguments[1], arguments[2]) if sign(signature, arguments) else 0
    if not result and not c.PyErr_Occurred() and open_for(batch, arguments[0]):
        result = _copy_view(batch, arguments, signature)
    return close_arena(batch, result)


def _copy_view(batch: DeviceBatch, given: Array[int], signature: Signature) -> Object:
    context, out, scale, bias = given[0], given[2], given[6], given[7]
    element, nest, affine = local(Element), local(Nest), scale != c.NONE or bias != c.NONE
    source = read_anywhere(batch, given[1], False)
    dtype = find_element(batch, context, element, source.dtype, given[5], affine) if source else 0
    outline = outline_of(batch, context, given[3], given[4], source) if dtype else NULL
    if not outline:
        return 0
    offset, axis_count, rank = outline[0], outline[1], outline[2]
    shape = cast(Array[int], address(outline) + 3 * WORD)
    axes = cast(Array[OutlineAxis], address(shape) + rank * WORD)

    row_steps = local_words(MAX_RANK)
    table = read_factors(batch, scale, bias, works_in_double(source.dtype, dtype), rank, shape, row_steps)
    result = find_result(batch, source, out, given[8], rank, shape, dtype) if table else cast(Strided, 0)
    if not result:
        return 0
    if not is_empty(result):
        start_nest(nest, element, source.data + offset, result.data)
        nest.table = table
        for position in range(axis_count - 1, -1, -1):
            axis = axes[position]
            row_step = axis.step * row_steps[axis.dim]
            add_loop(nest, axis.extent, axis.source, axis.step * result.strides[axis.dim], row_step)
        if not (add_if_safe(batch, nest, source, result) and run_anywhere(batch, 0, True)):
            return 0
        if signature.length and not batch.gpu:
            remember(batch, signature, given, source, result)
    return result.object if mark_written(batch, result) and not c.PyErr_Occurred() else 0
