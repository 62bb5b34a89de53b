"""The loop nest of `restride.plan.nest` as a struct, and normalising one in native code."""

import array
from typing import Annotated

from restride.caches import cached
from restride.jit import externs as c
from restride.jit.native import address
from restride.jit.structs import Array, Inline, Struct
from restride.locks import locked
from restride.plan.conversion import Conversion
from restride.plan.plan import Plan

# Each loop runs at least twice, so an array with more loops could not fit in memory.
MAX_LOOPS = 64
# Native code names a conversion by its position in this list. `number_of` adds to it.
conversions: list[Conversion | None] = [None]


class Loop(Struct):
    extent: int
    source: int
    destination: int
    coefficient: int


class Element(Struct):
    """`conversion` is a number from `number_of`, or 0 if the bits move unchanged."""

    source_size: int
    destination_size: int
    conversion: int


class Span(Struct):
    low: int
    high: int


class Stretch(Span):
    is_written: int


class Nest(Struct):
    """`source` and `destination` are the first element's addresses, and `coefficient` its row of `table`."""

    source: int
    destination: int
    coefficient: int
    table: int
    # Stands for the array that is read, so that the copy can be repeated on another. 0 for a constant.
    origin: int
    # The fields from here on, at offset `GEOMETRY`, are all that a schedule depends on.
    element: Annotated[Element, Inline()]
    rank: int
    loops: Annotated[Array[Loop], Inline(MAX_LOOPS)]


GEOMETRY = Nest.FIELDS["element"].offset
FIRST_LOOP = Nest.FIELDS["loops"].offset


@cached
@locked
def number_of(conversion: Conversion | None) -> int:
    if conversion not in conversions:
        conversions.append(conversion)
    return conversions.index(conversion)


def pack_nest(plan: Plan, source: int, destination: int, table: int) -> bytes:
    """The words of a `Nest`, to the end of its last loop."""
    (read, written, row), element = plan.nest.offsets, (*plan[1:3], number_of(plan.conversion))
    loops = (word for extent, strides in plan.loops for word in (extent, *strides))
    words = source + read, destination + written, row, table, 0, *element, len(plan.loops), *loops
    return array.array("q", words).tobytes()


def start_nest(nest: Nest, element: Element, source: int, destination: int) -> None:
    nest.source, nest.destination, nest.coefficient, nest.table = source, destination, 0, 0
    nest.origin, nest.element, nest.rank = 0, element, 0


def add_loop(nest: Nest, extent: int, source: int, destination: int, coefficient: int) -> None:
    """Insert a loop, turned to run forwards in the destination and sorted by that stride. `extent` must not be 0."""
    if extent == 1:
        return
    if destination < 0:
        nest.source += (extent - 1) * source
        nest.destination += (extent - 1) * destination
        nest.coefficient += (extent - 1) * coefficient
        source, destination, coefficient = -source, -destination, -coefficient
    position = nest.rank
    while position and nest.loops[position - 1].destination > destination:
        nest.loops[position] = nest.loops[position - 1]
        position -= 1
    loop = nest.loops[position]
    loop.extent, loop.source, loop.destination, loop.coefficient = extent, source, destination, coefficient
    nest.rank += 1


def merge_loops(nest: Nest) -> None:
    """Join the loops that continue one another, and leave at least one."""
    last = nest.loops[0]
    if nest.rank == 0:
        last.extent, last.coefficient = 1, 0
        last.source, last.destination = nest.element.source_size, nest.element.destination_size
    rank = 1
    for position in range(1, nest.rank):
        loop = nest.loops[position]
        if (
            loop.source == last.source * last.extent
            and loop.destination == last.destination * last.extent
            and loop.coefficient == last.coefficient * last.extent
        ):
            last.extent *= loop.extent
        else:
            nest.loops[rank] = loop
            last, rank = nest.loops[rank], rank + 1
    nest.rank = rank


def count_moves(nest: Nest) -> int:
    """The elements of a normalised nest, with a row that is contiguous on both sides as one."""
    moves, first, element = 1, nest.loops[0], nest.element
    for dim in range(first.source == element.source_size and first.destination == element.destination_size, nest.rank):
        moves *= nest.loops[dim].extent
    return moves


def measure(nest: Nest, read: Span, written: Span) -> bool:
    """Find the bytes that each side spans. False if the destination's loops interleave, and so might collide."""
    low, high, length, is_plain = 0, nest.element.source_size, nest.element.destination_size, True
    for position in range(nest.rank):
        loop = nest.loops[position]
        reach = (loop.extent - 1) * loop.source
        low, high = low + min(reach, 0), high + max(reach, 0)
        is_plain &= loop.destination >= length
        length += (loop.extent - 1) * loop.destination
    read.low, read.high = nest.source + low, nest.source + high
    written.low, written.high = nest.destination, nest.destination + length
    return is_plain


def are_untangled(stretches: Array[Stretch], count: int) -> bool:
    """Whether no stretch that is written meets any other. Sorts `stretches` in place."""
    c.qsort(address(stretches), count, Stretch.NBYTES, address(_by_start))
    touched_end, written_end = 0, 0
    for position in range(count):
        stretch = stretches[position]
        if stretch.low < (touched_end if stretch.is_written else written_end):
            return False
        touched_end = max(touched_end, stretch.high)
        written_end = stretch.high if stretch.is_written else written_end
    return True


def _by_start(first: Stretch, second: Stretch) -> int:
    return (first.low > second.low) - (first.low < second.low)
