"""The builtin behind `index_select` and `index_copyto`."""

from typing import cast

import numpy as np

from restride.arrays.operand import MAX_RANK
from restride.backends.cpu.draft import LINES, STREAMED
from restride.backends.cpu.indexing import (
    Index,
    Indexing,
    find_offsets,
    find_overwritten,
    find_progression,
    first_out_of_range,
    mark_overwritten,
    pack_entries,
)
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import count_threads
from restride.backends.nest import Element, Nest, add_loop, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import NULL, address, local, local_words, python_object
from restride.jit.structs import Array
from restride.runtime.native.arrays import DType, Strided, mark_written, type_of
from restride.runtime.native.checks import are_equal, find_element, find_result, is_apart, is_empty
from restride.runtime.native.coefficients import read_factors, works_in_double
from restride.runtime.native.devices import DeviceBatch, open_for, read_anywhere, run_anywhere
from restride.runtime.native.items import add_items

OPTIMISED = (find_offsets, find_progression, first_out_of_range, mark_overwritten, pack_entries)

_INT32, _INT64 = (python_object(name, np.dtype(name)) for name in ("int32", "int64"))


def copy_indexed(_: Object, arguments: Array[int], count: int) -> Object:
    """`copy_indexed(context, src, out, dim, src_index, dst_index, ignored, dtype, scale, bias, allocator)`.

    It gives the result. Without `dst_index` it selects, into `out` or a new array; with one it scatters into `out`.
    """
    batch = local(DeviceBatch)
    return close_arena(batch, _copy_indexed(batch, arguments) if open_for(batch, arguments[0]) else 0)


def _copy_indexed(batch: DeviceBatch, given: Array[int]) -> Object:
    indexing, element, scatters = local(Indexing), local(Element), given[5] != c.NONE
    # The arrays that are read: the source, and one index or two.
    inputs, source = local_words(3), read_anywhere(batch, given[1], False)
    result = read_anywhere(batch, given[2], True) if source and scatters else cast(Strided, 0)
    indexed = result if scatters else source
    if not indexed:
        return 0
    inputs[0], indexing.count, indexing.ignores = address(source), -1, given[6] != c.NONE
    inputs[1] = _read_index(batch, indexing, indexing.source, given[4], address(source))
    inputs[2] = _read_index(batch, indexing, indexing.destination, given[5], address(source)) if inputs[1] else 0
    indexing.ignored = _integer(given[6]) if indexing.ignores else 0
    # The copy has a dim for the items, at `place`, and the `kept` dims of the indexed array.
    kept, shape, dims = local_words(MAX_RANK), local_words(MAX_RANK), local_words(MAX_RANK)
    dim_count = _read_dims(given[3], indexed.rank, dims) if inputs[2] and indexing.ignored != -1 << 63 else 0
    if not dim_count or indexing.count < 0:
        return 0
    rank, place = _keep_others(indexed.rank, dims, dim_count, kept), 0
    for dim in range(rank):
        shape[dim], place = indexed.shape[kept[dim]], dim if kept[dim] == dims[0] else place
    shape[place] = indexing.count

    affine = given[8] != c.NONE or given[9] != c.NONE
    dtype = find_element(batch, given[0], element, source.dtype, result.dtype if scatters else given[7], affine)
    row_steps, is_double = local_words(MAX_RANK), dtype != 0 and works_in_double(source.dtype, dtype)
    table = read_factors(batch, given[8], given[9], is_double, rank, shape, row_steps) if dtype else 0
    if table and not scatters:
        result = find_result(batch, source, given[2], given[10], rank, shape, dtype)
    if not table or not result or (given[2] != c.NONE and not is_apart(batch, result, inputs, 3)):
        return 0
    source_merges = not scatters or (indexing.source.entries != 0 and source.rank == result.rank)
    if not source_merges and source.rank != rank:
        return 0
    here = local_words(1)
    here[0] = place
    _describe(indexing.source, source, dims if source_merges else here, dim_count if source_merges else 1)
    _describe(indexing.destination, result, dims if scatters else here, dim_count if scatters else 1)

    nest, size = local(Nest), element.source_size
    start_nest(nest, element, source.data, result.data)
    nest.table, indexing.row_step, is_hollow = table, row_steps[place], is_empty(source) or is_empty(result)
    for dim in range(rank - 1, -1, -1):
        read_dim, written_dim = kept[dim] if source_merges else dim, kept[dim] if scatters else dim
        if source.shape[read_dim] != shape[dim] and (dim != place or not indexing.source.entries):
            return 0
        if dim != place and not is_hollow:
            add_loop(nest, shape[dim], source.strides[read_dim], result.strides[written_dim], row_steps[dim])
    if batch.gpu:
        add_loop(nest, cast(DType, source.dtype).itemsize // size, size, element.destination_size, 0)
        is_taken = indexing.count and not (is_hollow or affine) and add_items(batch, indexing, nest, inputs, result)
        return result.object if is_taken and run_anywhere(batch, 0, True) and mark_written(batch, result) else 0
    if (
        min(
            first_out_of_range(indexing, indexing.source, indexing.destination),
            first_out_of_range(indexing, indexing.destination, indexing.source),
        )
        < indexing.count
    ):
        return 0
    if indexing.count and not is_hollow:
        add_loop(nest, cast(DType, source.dtype).itemsize // size, size, element.destination_size, 0)
        if not _add_as_slice(indexing, nest):
            indexing.find_offsets, indexing.overwritten, batch.indexing = address(find_offsets), NULL, indexing
        merge_loops(nest)
        thread_count = count_threads(batch) if add_copy(batch, nest) else 0
        if not (thread_count and _drop_overwritten(batch, thread_count) and run_anywhere(batch, thread_count, True)):
            return 0
    return result.object if mark_written(batch, result) else 0


def _add_as_slice(indexing: Indexing, nest: Nest) -> bool:
    """Entries such as [2, 1, 0] need no index: the items are one more loop, for which there are faster kernels."""
    read, written = local_words(2), local_words(2)
    if indexing.ignores or not find_progression(indexing, indexing.source, read):
        return False
    if not find_progression(indexing, indexing.destination, written) or not written[1]:
        return False
    nest.source, nest.destination = nest.source + read[0], nest.destination + written[0]
    add_loop(nest, indexing.count, read[1], written[1], indexing.row_step)
    return True


def _integer(item: Object) -> int:
    """The value of `item`, or -2**63 if it is not an `int` that fits in 64 bits."""
    number = c.PyLong_AsSsize_t(item) if type_of(item) == c.INT else -1 << 63
    if number == -1 and c.PyErr_Occurred():
        c.PyErr_Clear()
        return -1 << 63
    return number


def _read_index(batch: DeviceBatch, indexing: Indexing, index: Index, item: Object, otherwise: int) -> int:
    """Fill in `index` from `item`. Gives the address of its `Strided`, `otherwise` for None, or 0 to decline."""
    index.entries = index.step = 0
    if item == c.NONE:
        return otherwise
    array = read_anywhere(batch, item, False)
    if not array or array.rank > 1:
        return 0
    index.is_wide, count = are_equal(array.dtype, _INT64), array.shape[0] if array.rank else 1
    if not (index.is_wide or are_equal(array.dtype, _INT32)) or (indexing.count >= 0 and count != indexing.count):
        return 0
    # An empty tensor has no address.
    index.entries, index.step, indexing.count = array.data if count else 1, array.strides[0] if array.rank else 0, count
    return address(array)


def _read_dims(given: Object, rank: int, dims: Array[int]) -> int:
    """Fill in `dims` from an integer or a tuple. Gives their number, or 0 if one is out of range or repeated."""
    count, seen = c.PyTuple_Size(given) if type_of(given) == c.TUPLE else 1, 0
    for position in range(count):
        dim = _integer(c.PyTuple_GetItem(given, position) if type_of(given) == c.TUPLE else given)
        dim += rank if dim < 0 else 0
        if not 0 <= dim < rank or seen >> dim & 1:
            return 0
        dims[position], seen = dim, seen | 1 << dim
    return count


def _keep_others(rank: int, dims: Array[int], count: int, kept: Array[int]) -> int:
    """List all dims but those that are merged into the first of `dims`, and give their number."""
    merged, length = 0, 0
    for position in range(1, count):
        merged |= 1 << dims[position]
    for dim in range(rank):
        if not merged >> dim & 1:
            kept[length], length = dim, length + 1
    return length


def _describe(index: Index, array: Strided, dims: Array[int], count: int) -> None:
    index.extent, index.rank = 1, 0
    for position in range(count - 1, -1, -1):
        extent, stride, last = array.shape[dims[position]], array.strides[dims[position]], index.rank - 1
        index.extent *= extent
        if index.rank and stride == index.strides[last] * index.extents[last]:
            index.extents[last] *= extent
        else:
            index.extents[index.rank], index.strides[index.rank], index.rank = extent, stride, index.rank + 1


def _drop_overwritten(batch: DeviceBatch, thread_count: int) -> bool:
    """The last of a repeated entry must win, where threads or streaming could reorder the items."""
    indexing, stores = batch.indexing, batch.draft.key.stores
    is_in_order = thread_count == 1 and stores != LINES and stores != STREAMED
    return not indexing or not indexing.destination.entries or is_in_order or find_overwritten(batch, indexing)
