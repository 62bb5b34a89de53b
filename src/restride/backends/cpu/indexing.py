"""Copies through an index. The nest describes one item, and an index shifts its base on either side or both.

The drivers turn a chunk of entries into offsets just before they need them, so no table of offsets is ever whole.
With small items, scalar loops over the entries would cost more than the copy. So each macro here does as many whole
vectors of entries as it can and gives their number, and its caller does the rest.
"""

from collections.abc import Iterator
from typing import Annotated, cast

from restride.backends.nest import MAX_LOOPS
from restride.jit import externs as c
from restride.jit.arena import Arena, reserve
from restride.jit.code import BIT, Code, Value, Variable, integers
from restride.jit.native import address, macro, place_of, pointer
from restride.jit.structs import WORD, Array, Inline, Int32, Struct

# The most items in a chunk, with those after it that are prefetched.
MAX_CHUNK = 4096
_LANES = 8
_NARROW_LIMIT = 1 << 31
_WORDS = integers(WORD, _LANES)


class Index(Struct):
    """One side's entries, `step` bytes apart. If `entries` is 0, each item's entry is its own position."""

    entries: int
    step: int
    # Not 0 once `find_offsets` has met an entry that is out of range.
    has_stray_entry: int
    # Whether entries have 64 bits, and not 32.
    is_wide: int
    # The indexed dims, the fastest first, and the product of their extents.
    extent: int
    rank: int
    extents: Annotated[Array[int], Inline(MAX_LOOPS)]
    strides: Annotated[Array[int], Inline(MAX_LOOPS)]


class Indexing(Struct):
    # The addresses of the functions with these names. `is_in_range` is 0 if the entries are checked during the copy.
    find_offsets: int
    is_in_range: int
    count: int
    # How many rows of the table of scale and bias lie between two items.
    row_step: int
    # Whether items with the entry `ignored` are skipped.
    ignores: int
    ignored: int
    # Null, or a bit for each item, set if a later item writes the same place.
    overwritten: Array[int]
    source: Annotated[Index, Inline()]
    destination: Annotated[Index, Inline()]


class _Narrow(Struct):
    value: Int32


def is_in_range(indexing: Indexing) -> bool:
    """Whether every entry on both sides is in range or ignored."""
    source, destination, count = indexing.source, indexing.destination, indexing.count
    if source.entries and first_out_of_range(indexing, source, destination) < count:
        return False
    return not destination.entries or first_out_of_range(indexing, destination, source) == count


def has_failed_check(indexing: Indexing) -> bool:
    """After a copy: whether its entries were checked on the way, and one was out of range. `indexing` may be null."""
    return address(indexing) != 0 and not indexing.is_in_range and indexing.source.has_stray_entry != 0


def first_out_of_range(indexing: Indexing, index: Index, other: Index) -> int:
    """The position of the first entry of `index` that is neither in range nor ignored, or else the count."""
    count, step, is_wide, extent = indexing.count if index.entries else 0, index.step, index.is_wide, index.extent
    checked = count_in_range(index.entries, step, is_wide, count, extent)
    place = index.entries + checked * step
    for position in range(checked, count):
        entry = cast(Array[int], place)[0] if is_wide else cast(_Narrow, place).value
        if not -extent <= entry < extent and not _is_ignored(indexing, index, other, position):
            return position
        place += step
    return indexing.count


def find_progression(indexing: Indexing, index: Index, found: Array[int]) -> bool:
    """Whether the items are evenly spaced. Then `found` has the first one's offset, and the step."""
    first = _wrapped(index, 0) if index.entries else 0
    step = _wrapped(index, 1) - first if index.entries and indexing.count > 1 else 1
    for position in range(indexing.count if index.entries else 0):
        place = _wrapped(index, position)
        if place < 0 or place != first + position * step:
            return False
    found[0], found[1] = first * index.strides[0], step * index.strides[0]
    return index.rank == 1


def find_overwritten(arena: Arena, indexing: Indexing) -> bool:
    """Fill in `indexing.overwritten`. False means that there was no memory."""
    item_bytes, place_bytes = (indexing.count // 64 + 1) * WORD, (indexing.destination.extent // 64 + 1) * WORD
    # Untouched pages of `calloc` cost nothing, however large the destination.
    indexing.overwritten, seen = cast(Array[int], reserve(arena, item_bytes)), c.calloc(place_bytes, 1)
    if seen and indexing.overwritten:
        c.memset(address(indexing.overwritten), 0, item_bytes)
        mark_overwritten(indexing, cast(Array[int], seen))
    c.free(seen)
    return (seen != 0 and address(indexing.overwritten) != 0) or c.PyErr_NoMemory() != 0


def pack_entries(index: Index, count: int, is_wide: bool, packed: int) -> None:
    """Write the entries one after another, in 64 or 32 bits."""
    for position in range(count):
        if is_wide:
            cast(Array[int], packed)[position] = _entry(index, position)
        else:
            cast(_Narrow, packed + 4 * position).value = _entry(index, position)


def mark_overwritten(indexing: Indexing, seen: Array[int]) -> None:
    """`seen` has a bit for each place of the destination. It and `indexing.overwritten` must start as zeros."""
    index = indexing.destination
    for position in range(indexing.count - 1, -1, -1):
        place = _wrapped(index, position)
        if place >= 0 and not (indexing.ignores and _is_ignored(indexing, index, indexing.source, position)):
            indexing.overwritten[position >> 6] |= (seen[place >> 6] >> (place & 63) & 1) << (position & 63)
            seen[place >> 6] |= 1 << (place & 63)


def find_offsets(indexing: Indexing, first: int, count: int, offsets: Array[int]) -> int:
    """Write the offsets of up to `count` items, and give their number. Skipped items are left out.

    The source's offsets come first. If the destination has an index, its offsets follow from `MAX_CHUNK` on, and the
    rows of scale and bias from twice that. An entry that is out of range gets the offset 0, and so does no harm.
    """
    end, source, destination = min(first + count, indexing.count), indexing.source, indexing.destination
    if end <= first:
        return 0
    _find_side(source, first, end, offsets)
    if not destination.entries:
        return end - first
    _find_side(destination, first, end, cast(Array[int], address(offsets) + WORD * MAX_CHUNK))
    kept, overwritten, ignores, row_step = 0, indexing.overwritten, indexing.ignores, indexing.row_step
    rows = scale_positions(first, end - first, row_step, address(offsets) + 2 * WORD * MAX_CHUNK)
    for position in range(first + rows, end):
        offsets[2 * MAX_CHUNK + position - first] = position * row_step
    if not (overwritten or ignores):
        return end - first
    for position in range(first, end):
        offsets[kept], offsets[MAX_CHUNK + kept] = offsets[position - first], offsets[MAX_CHUNK + position - first]
        offsets[2 * MAX_CHUNK + kept] = position * row_step
        is_skipped = overwritten[position >> 6] >> (position & 63) & 1 if overwritten else 0
        kept += not (is_skipped or (ignores and _is_ignored(indexing, destination, source, position)))
    return kept


def _find_side(index: Index, first: int, end: int, offsets: Array[int]) -> None:
    entries, step, is_wide, extent = index.entries, index.step, index.is_wide, index.extent
    stride = index.strides[0] if index.rank == 1 else 1
    if entries:
        # AVX2 multiplies 32-bit numbers three times as fast as 64-bit ones.
        count, flag = end - first if extent | abs(stride) < _NARROW_LIMIT else 0, place_of(index.has_stray_entry)
        done = scale_entries(entries + first * step, step, is_wide, count, extent, stride, address(offsets), flag)
    else:
        done = scale_positions(first, end - first, stride, address(offsets))
    place = entries + (first + done) * step
    for item in range(done, end - first):
        entry = (cast(Array[int], place)[0] if is_wide else cast(_Narrow, place).value) if entries else first + item
        entry += extent & entry >> 63
        if not 0 <= entry < extent:
            entry, index.has_stray_entry = 0, True
        offsets[item], place = entry * stride, place + step
    for item in range(end - first if index.rank > 1 else 0):
        rest, offset = offsets[item], 0
        for dim in range(index.rank):
            rest, offset = rest // index.extents[dim], offset + rest % index.extents[dim] * index.strides[dim]
        offsets[item] = offset


def _entry(index: Index, position: int) -> int:
    place = index.entries + position * index.step
    return cast(Array[int], place)[0] if index.is_wide else cast(_Narrow, place).value


def _wrapped(index: Index, position: int) -> int:
    """The entry at `position`, with -1 turned into the last place and so on. Negative if it is out of range."""
    entry = _entry(index, position)
    return entry + index.extent if entry < 0 else entry if entry < index.extent else -1


def _is_ignored(indexing: Indexing, index: Index, other: Index, position: int) -> bool:
    """Whether the item at `position` has the ignored entry in either index."""
    return indexing.ignores != 0 and (
        _entry(index, position) == indexing.ignored
        or (other.entries != 0 and _entry(other, position) == indexing.ignored)
    )


@macro
def count_in_range(code: Code, entries: Value, step: Value, is_wide: Value, count: Value, extent: Value) -> Value:
    """Gives the number of entries checked, or 0 if any of them is out of range."""
    whole, extents = _in_whole_vectors(step, is_wide, count), extent.splat(_LANES)
    outside = Variable(code.constant(_WORDS, 0))
    for _, places in _wrapped_vectors(code, entries, is_wide, whole, extents):
        outside.set(outside.get() | places | (extents - 1 - places))
    return code.call(f"llvm.vector.reduce.or.v{_LANES}i1", BIT, outside.get() < 0).select(code.word(0), whole)


@macro
def scale_entries(code: Code, *arguments: Value) -> Value:
    """Write each entry times `stride` to `offsets`. One that is out of range gets 0, and sets the word at `flag`."""
    entries, step, is_wide, count, extent, stride, offsets, flag = arguments
    whole, extents = _in_whole_vectors(step, is_wide, count), extent.splat(_LANES)
    all_inside = Variable(code.constant(_WORDS, -1))
    for item, places in _wrapped_vectors(code, entries, is_wide, whole, extents):
        inside = places.compare("ult", "", extents).resize(64, signed=True)
        all_inside.set(all_inside.get() & inside)
        factors = (side.resize(32).resize(64, signed=True) for side in (places & inside, stride.splat(_LANES)))
        (pointer(offsets) + item * WORD).store(next(factors) * next(factors))
    with code.when(code.call(f"llvm.vector.reduce.or.v{_LANES}i1", BIT, all_inside.get() >= 0)):
        pointer(flag).store(code.word(1))
    return whole


@macro
def scale_positions(code: Code, first: Value, count: Value, stride: Value, offsets: Value) -> Value:
    """The offsets of items whose entries are their own positions, from `first` on."""
    whole, strides = count & -_LANES, stride.splat(_LANES)
    vector = Variable((first.splat(_LANES) + code.constant(_WORDS, range(_LANES))) * strides)
    with code.loop(whole, step=_LANES) as item:
        (pointer(offsets) + item * WORD).store(vector.get())
        vector.set(vector.get() + strides * _LANES)
    return whole


def _in_whole_vectors(step: Value, is_wide: Value, count: Value) -> Value:
    """How many of `count` entries fill whole vectors: 0 if there are gaps between the entries."""
    return step.equals(is_wide.differs(0).select(step.like(8), 4)).select(count & -_LANES, 0)


def _wrapped_vectors(
    code: Code, entries: Value, is_wide: Value, count: Value, extents: Value
) -> Iterator[tuple[Value, Value]]:
    """Generates a loop for each width of entry. Gives a position and a vector of entries, negative ones wrapped."""
    for wide in code.cases(is_wide.differs(0)):
        width = 8 if wide else 4
        with code.loop(count, step=_LANES) as item:
            vector = (pointer(entries) + item * width).load(integers(width, _LANES)).resize(64, signed=True)
            yield item, (vector < 0).select(vector + extents, vector)
