"""Repeating a small call on NumPy arrays. Planning takes a microsecond, in which NumPy would have made the copy.

Recent calls lie in a table, each at a place that its arguments decide. A thread that finds a place in use plans afresh.
"""

from typing import Annotated, cast

from restride.backends.cpu.batch import Copy, Schedule
from restride.backends.cpu.pool import run_batch
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import Span
from restride.jit import externs as c
from restride.jit.arena import keep
from restride.jit.builtin import WRITEABLE, allocate_forever
from restride.jit.externs import Object, Tuple
from restride.jit.native import (
    NULL,
    address,
    atomic_store,
    compare_and_swap,
    local,
    local_words,
    lowest_bit,
    place_of,
    symbol,
)
from restride.jit.structs import WORD, Array, Inline, Struct
from restride.runtime.native.arrays import NumPyArray, Strided, is_plain_subclass, new_tuple, type_of
from restride.runtime.native.call_state import CallArguments, CallState
from restride.runtime.native.numpy_allocator import NDARRAY, new_array

_PLACE_BITS = 8
_KEY_WORDS, _SHAPE_WORDS, _SCHEDULE_WORDS = 48, 8, 1024
# From here on, planning is under a hundredth of the copy.
_LARGEST_BYTES = 4 << 20
# Two to the 64 over the golden ratio, as a signed word: multiplying by it spreads every bit upwards.
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)


class CallKey(Struct):
    """A call's integers, and the addresses of its other objects. `length` is 0 if it cannot be remembered."""

    length: int
    hash: int
    words: Annotated[Array[int], Inline(_KEY_WORDS)]


class _RememberedCall(Struct):
    in_use: int
    # Keeps the objects in the key alive, so that no others get their addresses.
    objects: Object
    dtype: Object
    rank: int
    tuning: Annotated[Tuning, Inline()]
    # Counted from each array's own address.
    source: int
    destination: int
    read: Annotated[Span, Inline()]
    written: Annotated[Span, Inline()]
    shape: Annotated[Array[int], Inline(_SHAPE_WORDS)]
    key: Annotated[CallKey, Inline()]
    schedule: Annotated[Array[int], Inline(_SCHEDULE_WORDS)]


_TABLE = symbol("repeats", allocate_forever(_RememberedCall.NBYTES << _PLACE_BITS))


def find_key(key: CallKey, given: CallArguments) -> bool:
    """Fill in the key of a call on one view. False if it cannot be remembered."""
    input, words = cast(NumPyArray, given.inputs), key.words
    if given.scale != c.NONE or given.bias != c.NONE or given.allocator != c.NONE:
        return False
    if input.header.type != NDARRAY and not is_plain_subclass(input.header.type, NDARRAY):
        return False
    words[0], words[1], words[2], words[3] = given.context, given.operation, given.dtype, lowest_bit(input.data)
    length = _add_array(words, 4, input)
    if given.out != c.NONE:
        out = cast(NumPyArray, given.out)
        is_ndarray = out.header.type == NDARRAY or is_plain_subclass(out.header.type, NDARRAY)
        length = _add_array(words, length, out) if is_ndarray and out.flags & WRITEABLE else _KEY_WORDS
    length = _add_items(words, length, given.arguments)
    if length >= _KEY_WORDS:
        return False
    mixed = 0
    for position in range(length):
        mixed = (mixed + words[position]) * _MIXER
    key.length, key.hash = length, mixed
    return True


def _add_array(words: Array[int], length: int, array: NumPyArray) -> int:
    """Add an array's rank, dtype, shape and strides. Gives the new length, or `_KEY_WORDS` if they do not fit."""
    rank = array.rank
    if length + 2 * rank + 2 > _KEY_WORDS:
        return _KEY_WORDS
    words[length], words[length + 1] = rank, array.dtype
    for dim in range(rank):
        words[length + 2 + 2 * dim], words[length + 3 + 2 * dim] = array.shape[dim], array.strides[dim]
    return length + 2 * rank + 2


def _add_items(words: Array[int], length: int, items: Tuple) -> int:
    """Add a tuple's items. Gives the new length, or `_KEY_WORDS` if the call cannot be remembered.

    An integer or a tuple is written after its type, and a string or None as its address.
    """
    count = items.length
    if length + 2 > _KEY_WORDS:
        return _KEY_WORDS
    words[length], words[length + 1], length = c.TUPLE, count, length + 2
    for position in range(count):
        item = items.items[position]
        kind = type_of(item)
        if length + 2 > _KEY_WORDS:
            return _KEY_WORDS
        if kind == c.INT:
            words[length], words[length + 1], length = kind, c.PyLong_AsSsize_t(item), length + 2
            if words[length - 1] == -1 and c.PyErr_Occurred():
                c.PyErr_Clear()
                return _KEY_WORDS
        elif kind == c.TUPLE:
            length = _add_items(words, length, cast(Tuple, item))
        elif kind == c.STR or item == c.NONE:
            words[length], length = item, length + 1
        else:
            return _KEY_WORDS
    return length


def _take_entry(key: CallKey) -> _RememberedCall:
    entry = cast(Array[_RememberedCall], _TABLE)[key.hash >> 64 - _PLACE_BITS & (1 << _PLACE_BITS) - 1]
    return entry if compare_and_swap(place_of(entry.in_use), 0, 1) else NULL


def repeat(state: CallState, key: CallKey) -> Object:
    """The result, or 0 if this call is not in the table, or if an exception is set."""
    entry, result, input, out = _take_entry(key), 0, state.given.inputs, state.given.out
    if not entry:
        return 0
    if c.memcmp(address(entry.key), address(key), (key.length + 2) * WORD) == 0:
        source, schedule = cast(NumPyArray, input).data, cast(Schedule, entry.schedule)
        if out == c.NONE:
            result = keep(state, new_array(entry.dtype, entry.rank, entry.shape, entry.written.high))
        else:
            distance = cast(NumPyArray, out).data - source
            if distance + entry.written.low >= entry.read.high or distance + entry.written.high <= entry.read.low:
                result = out
        if result:
            copy = local(Copy)
            copy.source, copy.destination = source + entry.source, cast(NumPyArray, result).data + entry.destination
            copy.next, copy.schedule, copy.first_block, copy.end_block = NULL, schedule, 0, schedule.block_count
            state.tuning, state.first, state.last, state.count = entry.tuning, copy, copy, 1
            state.work, state.workspace = schedule.work, schedule.workspace
            result = result if run_batch(state, 0, True) else 0
    atomic_store(place_of(entry.in_use), 0)
    return result


def remember(state: CallState, key: CallKey) -> None:
    """Enter the batch's one copy, if it is small."""
    copy = state.first
    if (
        state.work >= _LARGEST_BYTES
        or state.count > 1
        or copy.schedule.streams_lines
        or copy.schedule.nbytes > _SCHEDULE_WORDS * WORD
        or state.result.rank > _SHAPE_WORDS
    ):
        return
    given, source, result, kept = state.given, cast(Strided, state.sources[0]), state.result, local_words(6)
    kept[0], kept[1], kept[2], kept[3] = given.context, given.operation, address(given.arguments), given.dtype
    kept[4], kept[5] = source.dtype, result.dtype
    objects = new_tuple(state, kept, 6)
    entry = _take_entry(key) if objects else NULL
    if not entry:
        return
    c.Py_IncRef(objects)
    earlier, entry.objects, entry.dtype, entry.rank = entry.objects, objects, result.dtype, result.rank
    entry.tuning = state.tuning
    entry.source, entry.destination = copy.source - source.data, copy.destination - result.data
    entry.read.low, entry.read.high = copy.read.low - source.data, copy.read.high - source.data
    entry.written.low, entry.written.high = copy.written.low - result.data, copy.written.high - result.data
    c.memcpy(address(entry.shape), address(result.shape), result.rank * WORD)
    c.memcpy(address(entry.key), address(key), (key.length + 2) * WORD)
    c.memcpy(address(entry.schedule), address(copy.schedule), copy.schedule.nbytes)
    atomic_store(place_of(entry.in_use), 0)
    c.Py_DecRef(earlier)
