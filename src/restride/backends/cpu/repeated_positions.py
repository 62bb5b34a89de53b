"""Turning counts into an index, which has each position as often as its count says. A mask's counts are 0 and 1."""

from typing import cast

from restride.jit.code import integers
from restride.jit.native import macro, pointer
from restride.jit.structs import Array, Struct

ENTRY_BYTES, _LANES = 4, 8
# `write_positions` writes whole vectors, which may reach this many entries past the end.
SPARE_ENTRIES = _LANES
_MAX_COUNT_BITS = 31

_is_set = macro(lambda code, place: pointer(place).load(integers(1)).differs(0).resize(64))
_store_one = macro(lambda code, place, entry: pointer(place).store(entry.resize(32)))
_store_vector = macro(lambda code, place, entry: pointer(place).store(entry.resize(32).splat(_LANES)))


class Counts(Struct):
    """`length` counts, `step` bytes apart: bools if `is_mask`, and otherwise int64s."""

    data: int
    step: int
    length: int
    is_mask: int


def sum_counts(counts: Counts) -> int:
    """Negative if a count is, or if a count or a position needs over 31 bits."""
    data, step, total, all_bits = counts.data, counts.step, 0, counts.length
    if counts.is_mask:
        for position in range(counts.length):
            total += _is_set(data + position * step)
    else:
        for position in range(counts.length):
            count = cast(Array[int], data + position * step)[0]
            total, all_bits = total + count, all_bits | count
    return -1 if all_bits >> _MAX_COUNT_BITS else total


def write_positions(counts: Counts, entries: int, total: int) -> bool:
    """False if the counts no longer add up to `total`, because another thread changed them.

    Each position is written before its count is looked at, so short runs take no branch that could be mispredicted.
    """
    data, step, end = counts.data, counts.step, entries + total * ENTRY_BYTES
    if counts.is_mask:
        for position in range(counts.length):
            _store_one(entries, position)
            entries += _is_set(data + position * step) * ENTRY_BYTES
            if entries > end:
                return False
        return entries == end
    for position in range(counts.length):
        count = cast(Array[int], data + position * step)[0]
        if count >> _MAX_COUNT_BITS or entries + count * ENTRY_BYTES > end:
            return False
        _store_vector(entries, position)
        for vector in range(1, (count + _LANES - 1) // _LANES):
            _store_vector(entries + vector * _LANES * ENTRY_BYTES, position)
        entries += count * ENTRY_BYTES
    return entries == end
