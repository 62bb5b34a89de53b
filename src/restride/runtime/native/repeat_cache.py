"""Repeating a small call. Planning takes a microsecond for each part, in which NumPy would have made the whole copy.

A call's key is its arguments, with each array's dtype, shape and strides. The second time that a key comes, the call's
copies and their schedules are kept in a table, at a slot that the key decides. From then on a call only checks what
depends on addresses and on an index's entries. A thread that finds the slot in use plans afresh.
"""

from typing import Annotated, cast

from restride.backends.cpu.batch import Copy, Schedule, forget_copies
from restride.backends.cpu.indexing import Indexing, has_failed_check
from restride.backends.cpu.pool import run_alone, run_batch
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import Span
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.builtin import allocate_forever
from restride.jit.externs import Float, Object, Tuple
from restride.jit.native import (
    NULL,
    address,
    atomic_store,
    call,
    compare_and_swap,
    local,
    local_words,
    lowest_bit,
    place_of,
    symbol,
)
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.runtime.context import INDEXED, PAIRS
from restride.runtime.native.arrays import DType, Strided, allocate, mark_written, new_tuple, type_of
from restride.runtime.native.call_state import CallState, open_call, read_anywhere
from restride.runtime.native.checker import find_span, is_empty, size_of
from restride.runtime.native.run_parts import plan_and_run

_SLOT_BITS = 9
_KEY_WORDS, _MAX_ARRAYS, _MAX_RANK, _FILL_WORDS = 256, 24, 8, 2
_MAX_ENTRY_BYTES = 24 << 10
# From here on, planning is under a hundredth of the copy.
_LARGEST_BYTES = 4 << 20
# Two to the 64 over the golden ratio, as a signed word: multiplying by it spreads every bit upwards.
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)


class _CallKey(Struct):
    """A call's integers, and the addresses of its other objects."""

    length: int
    hash: int
    words: Annotated[Array[int], Inline(_KEY_WORDS)]
    # The address of a `Strided` for each array that is read: the inputs, and then any indices.
    array_count: int
    arrays: Annotated[Array[int], Inline(_MAX_ARRAYS)]
    # The user's array that is written, or null.
    out: Strided


class _KeptCopy(Copy):
    """`array` is the source's position among the key's arrays, or -1 for the constant."""

    array: int
    source_offset: int
    destination_offset: int


class _Entry(Struct):
    """What the pointers lead to lies after it, in the same allocation."""

    # Keeps the objects in the key alive, so that no others get their addresses.
    objects: Object
    key_length: int
    key: int
    # The result.
    dtype: Object
    rank: int
    nbytes: int
    shape: Annotated[Array[int], Inline(_MAX_RANK)]
    # Counted from each array's own address: the bytes that `out` spans, and those of each array that is read.
    written: Annotated[Span, Inline()]
    read: Array[Span]
    fill: Annotated[Array[int], Inline(_FILL_WORDS)]
    # The batch.
    count: int
    copies: Array[_KeptCopy]
    indexing: Indexing
    work: int
    workspace: int
    most_threads: int
    tuning: Annotated[Tuning, Inline()]


class _Slot(Struct):
    in_use: int
    # The hash of the entry's key, and that of the last other call that came here.
    hash: int
    missed_hash: int
    entry: _Entry


_SLOTS = symbol("repeats", allocate_forever(_Slot.NBYTES << _SLOT_BITS))


def run_or_repeat(_: Object, arguments: Array[int], count: int) -> Object:
    """The builtin `run_parts`, with the table in front of it."""
    state, key = local(CallState), local(_CallKey)
    if not open_call(state, arguments, count):
        return close_arena(state, 0)
    slot = _take_slot(key) if _find_key(state, key) else NULL
    result, is_second_miss = 0, False
    if slot:
        if slot.hash == key.hash and _has_key(slot.entry, key):
            result = _repeat(state, key, slot.entry)
        else:
            is_second_miss, slot.missed_hash = slot.missed_hash == key.hash, key.hash
        atomic_store(place_of(slot.in_use), 0)
    if not result and not c.PyErr_Occurred():
        result = plan_and_run(state)
        if result and is_second_miss and state.can_repeat and not _remember(state, key):
            result = 0
    return close_arena(state, result)


def _take_slot(key: _CallKey) -> _Slot:
    slot = cast(Array[_Slot], _SLOTS)[key.hash >> 64 - _SLOT_BITS & (1 << _SLOT_BITS) - 1]
    return slot if compare_and_swap(place_of(slot.in_use), 0, 1) else NULL


def _has_key(entry: _Entry, key: _CallKey) -> bool:
    return entry.key_length == key.length and c.memcmp(entry.key, address(key.words), key.length * WORD) == 0


def _find_key(state: CallState, key: _CallKey) -> bool:
    """False if the call cannot be remembered."""
    given, words, count = state.given, key.words, state.source_count
    if given.scale != c.NONE or given.bias != c.NONE or given.allocator != c.NONE or count > _MAX_ARRAYS:
        return False
    out = given.out
    if state.kind == PAIRS:
        if count > 1 or cast(Tuple, out).length != 1:
            return False
        out = cast(Tuple, out).items[0]
    key.out = read_anywhere(state, out, True) if given.out != c.NONE else NULL
    if given.out != c.NONE and not key.out:
        return False
    # The input's alignment is in the key because a compiled `Kernel` refuses one that is less than it assumes.
    words[0], words[1], words[2] = given.context, given.operation, lowest_bit(cast(Strided, state.sources[0]).data)
    # There are at most 8 kinds of call.
    words[3], words[4], key.array_count = given.dtype, count * 8 + state.kind, count
    length = _add_item(state, key, _add_item(state, key, 5, given.value), address(given.arguments))
    for position in range(count):
        key.arrays[position] = state.sources[position]
        length = _add_array(words, length, cast(Strided, state.sources[position]))
    length = _add_array(words, length, key.out) if key.out else length
    if length >= _KEY_WORDS or state.gpu:
        return False
    mixed = 0
    for position in range(length):
        mixed = (mixed << 7) - mixed + words[position]
    # The lowest bit is set, because an empty slot has the hash 0.
    key.length, key.hash = length, mixed * _MIXER | 1
    return True


def _add_array(words: Array[int], length: int, array: Strided) -> int:
    """Add an array's kind, dtype, shape and strides. Gives the new length, or `_KEY_WORDS` if they do not fit."""
    rank = array.rank
    if length + 2 * rank + 2 > _KEY_WORDS:
        return _KEY_WORDS
    words[length], words[length + 1] = 2 * rank + array.is_tensor, array.dtype
    for dim in range(rank):
        words[length + 2 + 2 * dim], words[length + 3 + 2 * dim] = array.shape[dim], array.strides[dim]
    return length + 2 * rank + 2


def _add_item(state: CallState, key: _CallKey, length: int, item: Object) -> int:
    """Add an argument. Gives the new length, or `_KEY_WORDS` if the call cannot be remembered.

    A number or a tuple is written after its type. None, a bool or a string is written as its address.
    """
    kind, words = type_of(item), key.words
    if length + 2 > _KEY_WORDS:
        return _KEY_WORDS
    if item == c.NONE or item == c.TRUE or item == c.FALSE or kind == c.STR:
        words[length] = item
        return length + 1
    if kind == c.INT or kind == c.FLOAT:
        words[length], words[length + 1] = kind, c.PyLong_AsSsize_t(item) if kind == c.INT else cast(Float, item).bits
        if words[length + 1] == -1 and c.PyErr_Occurred():
            c.PyErr_Clear()
            return _KEY_WORDS
        return length + 2
    if kind == c.TUPLE:
        words[length], words[length + 1], length = kind, cast(Tuple, item).length, length + 2
        for position in range(min(cast(Tuple, item).length, _KEY_WORDS)):
            length = _add_item(state, key, length, cast(Tuple, item).items[position])
        return length
    may_be_index = state.kind == INDEXED and key.array_count < _MAX_ARRAYS and not c.PyErr_Occurred()
    index = read_anywhere(state, item, False) if may_be_index else NULL
    if not index:
        return _KEY_WORDS
    key.arrays[key.array_count], key.array_count = address(index), key.array_count + 1
    return _add_array(words, length, index)


def _repeat(state: CallState, key: _CallKey, entry: _Entry) -> Object:
    """The result. 0 if an exception is set, or if the arrays may overlap or an entry of an index is out of range."""
    result, indexing = key.out, entry.indexing
    for position in range(key.array_count if result else 0):
        distance, span = cast(Strided, key.arrays[position]).data - result.data, entry.read[position]
        if distance + span.low < entry.written.high and entry.written.low < distance + span.high:
            return 0
    if indexing:
        # An indexed call has one input, so its arrays are that, any index of the source, and any of the destination.
        if indexing.source.entries:
            indexing.source.entries = cast(Strided, key.arrays[1]).data
        if indexing.destination.entries:
            indexing.destination.entries = cast(Strided, key.arrays[key.array_count - 1]).data
        indexing.source.has_stray_entry = False
        if indexing.is_in_range and not call(indexing.is_in_range, indexing):
            return 0
    if not result:
        like = cast(Strided, key.arrays[0])
        result = allocate(state, like, c.NONE, entry.rank, entry.shape, entry.dtype, entry.nbytes)
        if not result:
            return 0
    for position in range(entry.count):
        copy = entry.copies[position]
        source = cast(Strided, key.arrays[copy.array]).data if copy.array >= 0 else address(entry.fill)
        copy.source, copy.destination = source + copy.source_offset, result.data + copy.destination_offset
    state.tuning, state.first, state.last = entry.tuning, entry.copies[0], entry.copies[entry.count - 1]
    state.count, state.work, state.workspace = entry.count, entry.work, entry.workspace
    is_short = entry.work < entry.tuning.release_gil_bytes
    has_run = run_alone(state) if is_short else run_batch(state, entry.most_threads, True)
    # If this fails, the call is planned afresh, and the planner must not append to the entry's list of copies.
    forget_copies(state)
    if not has_run or has_failed_check(indexing) or (key.out and not mark_written(state, result)):
        return 0
    return c.TRUE if state.kind == PAIRS else result.object


def _remember(state: CallState, key: _CallKey) -> bool:
    """Enter the call that has just run, if it is small. False if an exception is set."""
    result = key.out if key.out else state.result
    if not state.count or state.work >= _LARGEST_BYTES or result.rank > _MAX_RANK:
        return True
    nbytes = _entry_bytes(state, key, cast(DType, result.dtype).itemsize)
    objects = _objects_in(state, key, result) if nbytes <= _MAX_ENTRY_BYTES else 0
    entry = cast(_Entry, c.malloc(nbytes) if objects else 0)
    if not entry:
        return not c.PyErr_Occurred()
    c.Py_IncRef(objects)
    entry.objects, entry.dtype, entry.rank, entry.nbytes = objects, result.dtype, result.rank, size_of(result)
    c.memcpy(address(entry.shape), address(result.shape), result.rank * WORD)
    entry.count, entry.work, entry.workspace = state.count, state.work, state.workspace
    entry.most_threads, entry.tuning = state.most_threads, state.tuning
    entry.key_length, entry.key = key.length, address(entry) + _Entry.NBYTES
    c.memcpy(entry.key, address(key.words), key.length * WORD)
    entry.read = cast(Array[Span], entry.key + key.length * WORD)
    _find_own_span(result, entry.written)
    for position in range(key.array_count):
        _find_own_span(cast(Strided, key.arrays[position]), entry.read[position])
    entry.copies = cast(Array[_KeptCopy], entry.read[key.array_count])
    _keep_copies(state, key, entry, result)

    slot = _take_slot(key)
    if slot:
        entry, slot.entry, slot.hash = slot.entry, entry, key.hash
        atomic_store(place_of(slot.in_use), 0)
    if entry:
        c.Py_DecRef(entry.objects)
        c.free(address(entry))
    return True


def _entry_bytes(state: CallState, key: _CallKey, itemsize: int) -> int:
    """The size of the call's entry, or more than `_MAX_ENTRY_BYTES` if it cannot have one.

    Streaming stores need the alignment that the destination had when it was planned, and a constant must fit `fill`.
    """
    nbytes = _Entry.NBYTES + key.length * WORD + key.array_count * Span.NBYTES + state.count * _KeptCopy.NBYTES
    copy, last = state.first, cast(Schedule, 0)
    while copy:
        if copy.schedule.streams_lines or (not copy.origin and itemsize > _FILL_WORDS * WORD):
            return _MAX_ENTRY_BYTES + 1
        nbytes += copy.schedule.nbytes if copy.schedule != last else 0
        copy, last = copy.next, copy.schedule
    return nbytes + (Indexing.NBYTES if state.indexing else 0)


def _objects_in(state: CallState, key: _CallKey, result: Strided) -> Object:
    """A tuple of the objects whose addresses are in the key."""
    given, kept = state.given, local_words(_KEY_WORDS)
    kept[0], kept[1], kept[2], kept[3], kept[4] = given.context, given.operation, given.dtype, given.value, result.dtype
    # An indexed copy has no string among its arguments, and its index must not stay alive.
    kept[5] = c.NONE if state.kind == INDEXED else address(given.arguments)
    for position in range(key.array_count):
        kept[6 + position] = cast(Strided, key.arrays[position]).dtype
    return new_tuple(state, kept, 6 + key.array_count)


def _find_own_span(array: Strided, span: Span) -> None:
    span.low = span.high = array.data
    if not is_empty(array):
        find_span(array, span)
    span.low, span.high = span.low - array.data, span.high - array.data


def _keep_copies(state: CallState, key: _CallKey, entry: _Entry, result: Strided) -> None:
    """Write the batch's copies at `entry.copies`, and after them the index and the schedules."""
    free, copy, last = address(entry.copies[state.count]), state.first, cast(Schedule, 0)
    entry.indexing = cast(Indexing, free if state.indexing else 0)
    if state.indexing:
        c.memcpy(free, address(state.indexing), Indexing.NBYTES)
        free += Indexing.NBYTES
    for position in range(state.count):
        kept = entry.copies[position]
        c.memcpy(address(kept), address(copy), Copy.NBYTES)
        kept.next, kept.indexing = entry.copies[position + 1] if copy.next else NULL, entry.indexing
        if copy.schedule != last:
            c.memcpy(free, address(copy.schedule), copy.schedule.nbytes)
            free, last = free + copy.schedule.nbytes, copy.schedule
        kept.schedule, kept.destination_offset = cast(Schedule, free - last.nbytes), copy.destination - result.data
        kept.array, kept.source_offset = -1, 0
        for array in range(state.source_count):
            if key.arrays[array] == copy.origin:
                kept.array, kept.source_offset = array, copy.source - cast(Strided, copy.origin).data
        if not copy.origin:
            c.memcpy(address(entry.fill), copy.source, cast(DType, result.dtype).itemsize)
        copy = copy.next
