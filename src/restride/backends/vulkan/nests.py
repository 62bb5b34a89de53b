"""A copy's nests in the addresses that shaders use, and cutting them into parts that one dispatch can copy.

Shaders move units of 1, 2 or 4 bytes, four to a quad: a texel, or as much of a buffer. A wider element is several
units, and a buffer's address counts them. Packed storage is not affine in bytes, but it is in three coordinates, of
which the first counts units along the packed dim. A texture's address is one integer with a field for each of those.
So every view of a texture has strides here, even one that is no layout, such as a stepped slice.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from restride.backends.vulkan.packing import LANES, as_nchw
from restride.layout.core import Layout
from restride.layout.rounding import round_up
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop, Nest
from restride.plan.plan import Transfer
from restride.plan.storage import Access

# The size of each coordinate's field in a texture's address.
_FIELD = 1 << 64
# Keeps every index in a shader inside an i32, and a nest to 30 loops.
_MAX_UNITS = 1 << 30


class Side(NamedTuple):
    """`packed_dim` is None for a buffer. Each line along the packed dim has `length` units, and then padding."""

    unit_bytes: int
    packed_dim: int | None
    length: int = 0


def coordinates(address: int) -> list[int]:
    """The three fields of an address or a stride.

    The first runs along the buffer or the packed dim. The others are a texture's other two dims, in x, y, z order.
    """
    fields = []
    for _ in range(3):
        address, lowest = divmod(address + _FIELD // 2, _FIELD)
        fields.append(lowest - _FIELD // 2)
    return fields


def unit_nests(
    transfer: Transfer, source_packed_dim: int | None, destination_packed_dim: int | None
) -> tuple[list[Nest], int, int]:
    """The copy's nests, less empty ones, and the bytes in a unit of its source and of its destination."""
    plans = Transfer(
        with_strides(transfer.source, source_packed_dim),
        with_strides(transfer.destination, destination_packed_dim),
        transfer.affine,
    ).plans()
    nests = [plan.nest.merged() for plan in plans if plan.nest.size]
    _, source_unit, destination_unit, conversion = plans[0]
    if not conversion:
        # Only a host array, which `explain` may ask about, has strides that are not whole elements.
        unit = math.gcd(4, source_unit, *(stride for nest in nests for loop in nest.loops for stride in loop.strides))
        nests = [nest.in_units(source_unit, unit) for nest in nests]
        source_unit = destination_unit = unit
    return [_divided(nest, source_unit, destination_unit) for nest in nests], source_unit, destination_unit


def in_words(nests: list[Nest], unit_bytes: int) -> list[Nest] | None:
    """The same copy between buffers in units of 4 bytes, if it moves nothing but whole, aligned words."""
    count = 4 // unit_bytes
    for loops, offsets in nests:
        row, *outer = loops or (ONCE,)
        strides = (stride for loop in outer for stride in loop.strides)
        if row.strides != (1, 1, 0) or math.gcd(row.extent, *offsets, *strides) % count:
            return None
    return [_divided(nest.in_units(1, count), count, count) for nest in nests]


def cut(nests: Iterable[Nest], source: Side, destination: Side, binding_bytes: int) -> Iterator[Nest]:
    """Parts that span at most `binding_bytes` of each buffer, and in which no two rows share a texel."""
    for nest in nests:
        parts = _smaller(nest, source, destination, binding_bytes)
        if not parts and destination.packed_dim is not None:
            parts = _rows_apart(nest)
        yield from cut(parts, source, destination, binding_bytes) if parts else [nest]


def count_row_loops(nest: Nest) -> int:
    """How many of the innermost loops make a row: a run of units that are consecutive in the destination."""
    length = 1
    for count, loop in enumerate(nest.loops):
        if loop.destination != length:
            return count
        length *= loop.extent
    return len(nest.loops)


def _divided(nest: Nest, source_unit: int, destination_unit: int) -> Nest:
    def divided(column: tuple[int, ...]) -> tuple[int, ...]:
        return column[SOURCE] // source_unit, column[DESTINATION] // destination_unit, column[COEFFICIENT]

    return Nest(tuple(Loop(extent, divided(strides)) for extent, strides in nest.loops), divided(nest.offsets))


def _smaller(nest: Nest, source: Side, destination: Side, binding_bytes: int) -> list[Nest]:
    """Two halves, if the nest is too large for one dispatch."""
    for operand, side in ((SOURCE, source), (DESTINATION, destination)):
        low, high = nest.span(operand)
        if side.packed_dim is None and (high + 1 - low) * side.unit_bytes > binding_bytes:
            reaches = [(loop.extent - 1) * abs(loop.strides[operand]) for loop in nest.loops]
            return halves(nest, reaches.index(max(reaches)))
    return halves(nest, len(nest.loops) - 1) if nest.size > _MAX_UNITS else []


def halves(nest: Nest, position: int) -> list[Nest]:
    extent = nest.loops[position].extent
    middle = round_up(extent // 2, LANES) if extent > 2 * LANES else extent // 2
    return [nest.part(position, range(middle)), nest.part(position, range(middle, extent))]


def _rows_apart(nest: Nest) -> list[Nest]:
    """Texels have no atomics, so rows that could meet in one go to different dispatches.

    Such rows arise only from cutting a large copy, or from a view of part of a nested dim.
    """
    row_loops = count_row_loops(nest)
    # The last unit that the loops so far reach along the packed dim, counted from the start of the first texel.
    reach = nest.offsets[DESTINATION] % LANES
    for position, (extent, strides) in enumerate(nest.loops):
        step = coordinates(strides[DESTINATION])[0]
        if position >= row_loops and (step % LANES or 0 < step <= reach):
            return [nest.part(position, range(first, extent, LANES)) for first in range(min(LANES, extent))]
        reach += (extent - 1) * step
    return []


def with_strides(access: Access, packed_dim: int | None) -> Access:
    """`access` with a texture's nested layout replaced by plain strides, in the addresses that `coordinates` reads."""
    if packed_dim is None:
        return access
    shape, _, dtype = access.storage
    channels = as_nchw(cast(tuple[int, ...], shape))[-3]
    steps = [_FIELD, _FIELD**2]
    steps.insert(-1 - packed_dim, 1)
    width, height, depth = (step * dtype.itemsize for step in steps)
    batch = depth * (round_up(channels, LANES) if packed_dim == -3 else channels)
    strides = (batch, depth, height, width)[4 - len(shape) :]
    return access._replace(storage=access.storage._replace(layout=Layout(shape, strides)))
