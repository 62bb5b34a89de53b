"""The lister of `index_select` and `index_copyto`."""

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
    is_in_range,
    mark_overwritten,
    pack_entries,
)
from restride.backends.cpu.planner.schedule import add_copy
from restride.backends.cpu.pool import count_threads
from restride.backends.cpu.repeated_positions import ENTRY_BYTES, SPARE_ENTRIES, Counts, sum_counts, write_positions
from restride.backends.cuda import tuning
from restride.backends.cuda.jobs import ITEMS, UPLOAD, add_job
from restride.backends.nest import Element, Nest, add_loop, count_moves, merge_loops, start_nest
from restride.jit import externs as c
from restride.jit.arena import reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address, divide_up, local, local_words, python_object
from restride.jit.structs import WORD, Array, Struct
from restride.runtime.native.arrays import Strided, describe, type_of
from restride.runtime.native.assembly import find_fill
from restride.runtime.native.call_state import CallState, add_between, allocate_beside, read_anywhere
from restride.runtime.native.checker import (
    are_equal,
    is_apart_from_out,
    is_empty,
    open_result,
    prepare_elements,
    start_part,
    write_into,
)
from restride.runtime.native.recipe_lookup import integer_of

OPTIMISED = (find_offsets, find_progression, is_in_range, mark_overwritten, sum_counts, write_positions)

INT32, INT64, _BOOL = (python_object(name, np.dtype(name)) for name in ("int32", "int64", "bool"))
# More than any memory holds, and few enough that their bytes cannot overflow.
_MAX_ENTRIES = 1 << 48


class _IndexedArguments(Struct):
    """Without a `destination_index` the call selects, into `out` or a new array. With one it scatters into `out`."""

    dims: Object
    source_index: Object
    destination_index: Object
    ignored: Object


class _IndexArrays(Struct):
    """Null where a side has no index."""

    source: Strided
    destination: Strided


def list_indexed(state: CallState) -> bool:
    """One part: the nest of a single item, which is repeated for each entry."""
    given, source = cast(_IndexedArguments, state.given.arguments.items), cast(Strided, state.sources[0])
    indexing, indices, scatters = state.indexing_in_place, local(_IndexArrays), given.destination_index != c.NONE
    indexed = read_anywhere(state, state.given.out, True) if scatters else source
    # A temporary for all of `out` would be far larger than a few items, so Python scatters from an overlap.
    if not indexed or (scatters and state.uses_temporary):
        return False
    if state.given.value != c.NONE:
        # The source is a number, and the index stands in for it as the input.
        fill = 0 if state.gpu else find_fill(state, indexed.dtype)
        source = describe(state, c.NONE, fill, indexed.dtype, 0, NULL, NULL, 1) if fill else NULL
        if not source:
            return False
    indexing.count, indexing.ignores = -1, given.ignored != c.NONE
    dims = local_words(MAX_RANK)
    dim_count = _read_dims(given.dims, indexed.rank, dims)
    if not dim_count:
        return False
    # A mask may stand for the index of the indexed array, unless an entry is to be ignored.
    places = 1
    for position in range(dim_count):
        places *= indexed.shape[dims[position]]
    places = -1 if indexing.ignores else places
    indices.source = _read_index(state, indexing, indexing.source, given.source_index, -1 if scatters else places)
    if not indices.source and given.source_index != c.NONE:
        return False
    indices.destination = _read_index(state, indexing, indexing.destination, given.destination_index, places)
    if not indices.destination and scatters:
        return False
    indexing.ignored = integer_of(given.ignored) if indexing.ignores else 0
    # The copy has a dim for the items, at `place`, and the `kept` dims of the indexed array.
    kept, shape = local_words(MAX_RANK), local_words(MAX_RANK)
    if indexing.ignored == -1 << 63 or indexing.count < 0:
        return False
    rank, place = _keep_others(indexed.rank, dims, dim_count, kept), 0
    for dim in range(rank):
        shape[dim], place = indexed.shape[kept[dim]], dim if kept[dim] == dims[0] else place
    shape[place] = indexing.count

    # An index of several dims has them all in the result, or in a source that has no index of its own.
    index, full = indices.destination if scatters else indices.source, local_words(MAX_RANK)
    added = max(index.rank - 1, 0)
    if rank + added > MAX_RANK or (added and (state.given.scale != c.NONE or state.given.bias != c.NONE)):
        return False
    for dim in range(rank + added):
        is_items = added and place <= dim <= place + added
        full[dim] = index.shape[dim - place] if is_items else shape[dim - added if dim > place else dim]
    if scatters and not indices.source:
        source = _merge_dims(state, _broadcast(state, source, rank + added, full), place, added)
    elif scatters and not _have_one_shape(indices.source, index):
        return False
    if not source:
        return False

    if not scatters:
        is_open = open_result(state, rank + added, full, True)
    else:
        is_open = prepare_elements(state, source.dtype, indexed.dtype, rank, shape) != 0
        is_open = is_open and write_into(state, indexed, True)
    if not is_open:
        return False
    result = state.result if scatters else _merge_dims(state, state.result, place, added)
    if not result:
        return False
    if state.result == state.out and not (
        is_apart_from_out(state, source)
        and is_apart_from_out(state, indices.source)
        and is_apart_from_out(state, indices.destination)
    ):
        return False
    source_merges = not scatters or (indexing.source.entries != 0 and source.rank == result.rank)
    if not source_merges and source.rank != rank:
        return False
    here = local_words(1)
    here[0] = place
    _describe(indexing.source, source, dims if source_merges else here, dim_count if source_merges else 1)
    _describe(indexing.destination, result, dims if scatters else here, dim_count if scatters else 1)

    nest, row_steps, is_hollow = local(Nest), state.factors.row_steps, is_empty(source) or is_empty(result)
    start_part(state, nest, source, result)
    indexing.row_step, nest.origin = row_steps[place], state.sources[0] if state.given.value == c.NONE else 0
    for dim in range(rank - 1, -1, -1):
        read_dim, written_dim = kept[dim] if source_merges else dim, kept[dim] if scatters else dim
        if source.shape[read_dim] != shape[dim] and (dim != place or not indexing.source.entries):
            return False
        if dim != place and not is_hollow:
            add_loop(nest, shape[dim], source.strides[read_dim], result.strides[written_dim], row_steps[dim])
    if state.gpu:
        is_scaled = state.given.scale != c.NONE or state.given.bias != c.NONE
        return indexing.count > 0 and not (is_hollow or is_scaled) and _add_on_gpu(state, indexing, nest, indices)
    if not indexing.count or is_hollow:
        return is_in_range(indexing)
    # A new result can be dropped, so its index is checked during the copy, which saves a pass over that.
    indexing.is_in_range = address(is_in_range) if state.out else 0
    return (not state.out or is_in_range(indexing)) and _add_on_cpu(state, indexing, nest)


def _have_one_shape(first: Strided, second: Strided) -> bool:
    """For two indices with as many entries."""
    if first.rank != second.rank:
        return max(first.rank, second.rank) == 1
    return c.memcmp(address(first.shape), address(second.shape), first.rank * WORD) == 0


def _broadcast(state: CallState, array: Strided, rank: int, shape: Array[int]) -> Strided:
    """A view of `shape`, by NumPy's rules. Null if there is none."""
    strides, added = local_words(MAX_RANK), rank - array.rank
    if added < 0:
        return NULL
    for dim in range(rank):
        extent = array.shape[dim - added] if dim >= added else 1
        if extent != shape[dim] and extent != 1:
            return NULL
        strides[dim] = 0 if extent != shape[dim] or dim < added else array.strides[dim - added]
    return describe(state, array.object, array.data, array.dtype, rank, shape, strides, 1)


def _merge_dims(state: CallState, array: Strided, first: int, added: int) -> Strided:
    """A view in which `added` more dims are merged into `first`. Null if they need several strides, and for null."""
    if not (array and added):
        return array
    view = describe(state, array.object, array.data, array.dtype, array.rank, array.shape, array.strides, 1)
    if not view:
        return NULL
    extent, stride = 1, 0
    for dim in range(first + added, first - 1, -1):
        stride = array.strides[dim] if extent == 1 else stride
        if array.shape[dim] > 1 and extent and array.strides[dim] != stride * extent:
            return NULL
        extent *= array.shape[dim]
    view.rank, view.shape[first], view.strides[first] = array.rank - added, extent, stride
    for dim in range(first + 1, view.rank):
        view.shape[dim], view.strides[dim] = array.shape[dim + added], array.strides[dim + added]
    return view


def _add_on_cpu(state: CallState, indexing: Indexing, nest: Nest) -> bool:
    merge_loops(nest)
    if count_moves(nest) * indexing.count >= state.tuning.sliced_moves and _add_as_slice(indexing, nest):
        state.can_repeat = False
    else:
        indexing.find_offsets, indexing.overwritten, state.indexing = address(find_offsets), NULL, indexing
    if not add_copy(state, nest):
        return False
    if not indexing.destination.entries:
        return True
    # A later call may have more threads, and must then find the items that are overwritten.
    state.most_threads = count_threads(state)
    state.can_repeat &= state.work < 2 * state.tuning.thread_bytes
    return state.most_threads > 0 and _drop_overwritten(state, state.most_threads)


def _add_as_slice(indexing: Indexing, nest: Nest) -> bool:
    """Entries such as [2, 1, 0] need no index: the items are one more loop, for which there are faster kernels."""
    read, written = local_words(2), local_words(2)
    if indexing.ignores or not find_progression(indexing, indexing.source, read):
        return False
    if not find_progression(indexing, indexing.destination, written) or not written[1]:
        return False
    nest.source, nest.destination = nest.source + read[0], nest.destination + written[0]
    # An item of one element has a loop that runs once.
    nest.rank -= nest.loops[0].extent == 1
    add_loop(nest, indexing.count, read[1], written[1], indexing.row_step)
    merge_loops(nest)
    return True


def _read_index(state: CallState, indexing: Indexing, index: Index, item: Object, places: int) -> Strided:
    """Fill in `index` from `item`. Null for None, and for an index that is declined.

    A mask, or counts, must have one entry for each of `places`.
    """
    index.entries = index.step = index.has_stray_entry = 0
    if item == c.NONE:
        return NULL
    array, has_counts = read_anywhere(state, item, False), state.given.operation == c.TRUE
    if array and (has_counts or array.dtype == _BOOL):
        is_taken = array.rank == 1 and array.shape[0] == places and array.dtype == (INT64 if has_counts else _BOOL)
        array = _repeat_positions(state, array, not has_counts) if is_taken and not array.gpu else NULL
    flat = _merge_dims(state, array, 0, max(array.rank - 1, 0)) if array else NULL
    if not flat:
        return NULL
    index.is_wide, count = are_equal(array.dtype, INT64), flat.shape[0] if flat.rank else 1
    if not (index.is_wide or are_equal(array.dtype, INT32)) or (indexing.count >= 0 and count != indexing.count):
        return NULL
    # An empty tensor has no address.
    index.entries, index.step, indexing.count = array.data if count else 1, flat.strides[0] if flat.rank else 0, count
    return array


def _repeat_positions(state: CallState, array: Strided, is_mask: bool) -> Strided:
    counts, shape, strides = local(Counts), local_words(1), local_words(1)
    counts.data, counts.step, counts.length, counts.is_mask = array.data, array.strides[0], array.shape[0], is_mask
    shape[0], strides[0], state.can_repeat = sum_counts(counts), ENTRY_BYTES, False
    entries = reserve(state, (shape[0] + SPARE_ENTRIES) * ENTRY_BYTES) if 0 <= shape[0] < _MAX_ENTRIES else 0
    if not entries or not write_positions(counts, entries, shape[0]):
        return NULL
    return describe(state, array.object, entries, INT32, 1, shape, strides, 1)


def _read_dims(given: Object, rank: int, dims: Array[int]) -> int:
    """Fill in `dims` from an integer or a tuple. Gives their number, or 0 if one is out of range or repeated."""
    count, seen = c.PyTuple_Size(given) if type_of(given) == c.TUPLE else 1, 0
    for position in range(count):
        dim = integer_of(c.PyTuple_GetItem(given, position) if type_of(given) == c.TUPLE else given)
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


def _drop_overwritten(state: CallState, thread_count: int) -> bool:
    """The last of a repeated entry must win, where threads or streaming could reorder the items."""
    indexing, stores = state.indexing, state.draft.key.stores
    is_in_order = thread_count == 1 and stores != LINES and stores != STREAMED
    if not indexing or is_in_order:
        return True
    state.can_repeat = False
    return find_overwritten(state, indexing)


def _add_on_gpu(state: CallState, indexing: Indexing, nest: Nest, indices: _IndexArrays) -> bool:
    """One job for the items, after those that upload an index. `recipes.read_items` reads the job's numbers."""
    source, result = cast(Strided, state.sources[0]), state.result
    numbers = cast(Array[int], reserve(state, (7 + 2 * (indexing.source.rank + indexing.destination.rank)) * WORD))
    merge_loops(nest)
    if not (numbers and source.gpu | result.gpu):
        return False
    if not _move_indices(state, indexing, indices, source if source.gpu else result):
        return False
    if not add_between(state, nest, source, result, ITEMS):
        return False
    job, count = state.work_on_gpu.last, 3
    numbers[0], numbers[1], numbers[2] = indexing.count, indexing.ignores, indexing.ignored
    for side in range(2):
        index = indexing.destination if side else indexing.source
        job.forms[side].entry_bytes, job.forms[side].rank = 4 << index.is_wide if index.entries else 0, index.rank
        numbers[count], numbers[count + 1], count = index.entries, index.step, count + 2
        for digit in range(index.rank):
            numbers[count], numbers[count + 1], count = index.extents[digit], index.strides[digit], count + 2
    job.numbers, job.number_count, job.forms[1].clears = numbers, count, not state.out
    return True


def _move_indices(state: CallState, indexing: Indexing, indices: _IndexArrays, like: Strided) -> bool:
    """Check and upload each index that is on the host. Python deals with a bad entry, or a place named twice."""
    read, written = indexing.source, indexing.destination
    moves_read = read.entries != 0 and not indices.source.gpu
    moves_written = written.entries != 0 and not indices.destination.gpu
    # Whether an item is ignored depends on both entries, so the host must be able to read both or neither.
    if indexing.ignores and read.entries and moves_read != moves_written:
        return False
    if moves_read and first_out_of_range(indexing, read, written) < indexing.count:
        return False
    if moves_written:
        if first_out_of_range(indexing, written, read) < indexing.count or not find_overwritten(state, indexing):
            return False
        for word in range(divide_up(indexing.count, 64)):
            if indexing.overwritten[word]:
                return False
    return (not moves_read or _upload(state, indexing, read, like)) and (
        not moves_written or _upload(state, indexing, written, like)
    )


def _upload(state: CallState, indexing: Indexing, index: Index, like: Strided) -> bool:
    """Point `index` at a copy on the device, whose memory its library reuses only for later work on the stream."""
    is_wide = index.is_wide != 0 and (indexing.ignores != 0 or index.extent > 1 << 31)
    shape, nest, no_element = local_words(1), local(Nest), local(Element)
    shape[0] = indexing.count if is_wide else divide_up(indexing.count, 2)
    nbytes = shape[0] * WORD
    packed = reserve(state, nbytes) if nbytes <= tuning.MAX_UPLOAD_LAUNCHES * tuning.UPLOAD_BYTES else 0
    if not packed:
        return False
    scratch = allocate_beside(state, like, c.NONE, 1, shape, INT64, nbytes)
    if not scratch:
        return False
    pack_entries(index, indexing.count, is_wide, packed)
    index.entries, index.step, index.is_wide = scratch.data, 4 << is_wide, is_wide
    c.memset(address(no_element), 0, Element.NBYTES)
    for piece in range(divide_up(nbytes, tuning.UPLOAD_BYTES)):
        start = piece * tuning.UPLOAD_BYTES
        start_nest(nest, no_element, 0, scratch.data + start)
        nest.table, numbers = packed + start, cast(Array[int], reserve(state, WORD))
        job = add_job(state, state.work_on_gpu, UPLOAD, nest)
        if not job or not numbers:
            return False
        numbers[0], job.numbers, job.number_count = min(nbytes - start, tuning.UPLOAD_BYTES), numbers, 1
    return True
