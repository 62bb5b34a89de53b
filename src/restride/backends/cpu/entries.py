"""Vector loops over the entries of an index. With small items, scalar ones would cost more than the copy.

Each does as many whole vectors as it can and gives the number of entries in them. Its caller does the rest.
"""

from collections.abc import Iterator

from restride.jit.code import BIT, Code, Value, Variable, integers
from restride.jit.native import macro, pointer
from restride.jit.structs import WORD

_LANES = 8
_WORDS = integers(WORD, _LANES)


@macro
def count_in_range(code: Code, entries: Value, step: Value, is_wide: Value, count: Value, extent: Value) -> Value:
    """Gives the number of entries checked, or 0 if any of them is out of range."""
    whole, extents = _in_whole_vectors(step, is_wide, count), extent.splat(_LANES)
    outside = Variable(code.constant(_WORDS, 0))
    for _, places in _wrapped_vectors(code, entries, is_wide, whole, extents):
        outside.set(outside.get() | places | (extents - 1 - places))
    return code.call(f"llvm.vector.reduce.or.v{_LANES}i1", BIT, outside.get() < 0).select(code.word(0), whole)


@macro
def scale_entries(
    code: Code, entries: Value, step: Value, is_wide: Value, count: Value, extent: Value, stride: Value, offsets: Value
) -> Value:
    """Write each entry times `stride` to `offsets`. An entry out of range gets the offset 0."""
    whole, extents, strides = _in_whole_vectors(step, is_wide, count), extent.splat(_LANES), stride.splat(_LANES)
    for item, places in _wrapped_vectors(code, entries, is_wide, whole, extents):
        is_inside = places.compare("ult", "", extents)
        (pointer(offsets) + item * WORD).store(is_inside.select(places * strides, 0))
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
