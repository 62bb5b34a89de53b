"""Cutting a swizzled copy into tiles."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from restride.backends.cpu.tuning import LINE
from restride.layout.swizzle import period
from restride.plan.nest import Loop, Nest
from restride.plan.swizzled import ARRAY, BUFFER, SwizzledCopy

# Bounds on a tile: its table has an entry for each unit, and its scratch should stay in L2.
_MAX_UNITS, _MAX_BYTES = 1 << 14, 256 << 10


class Tiling(NamedTuple):
    """A nest that tiles of `extents` fill exactly."""

    nest: Nest
    extents: list[int]
    # How many elements always stay together in the buffer.
    unit: int
    is_staged: bool
    # Whether all tiles are swizzled alike.
    is_periodic: bool

    @property
    def within(self) -> list[Loop]:
        return [Loop(extent, loop.strides) for loop, extent in zip(self.nest.loops, self.extents)]

    @property
    def between(self) -> list[Loop]:
        return [loop.outside(extent) for loop, extent in zip(self.nest.loops, self.extents) if extent < loop.extent]


def cut(copy: SwizzledCopy, nest: Nest, tile_bytes: int) -> Iterator[Tiling]:
    """`nest` is normalised. What whole tiles leave over is cut again, so that nothing is written twice."""
    tiling = _tile(copy, nest, tile_bytes)
    for position, (loop, extent) in enumerate(zip(nest.loops, tiling.extents)):
        if left := loop.extent % extent:
            yield from cut(copy, nest.part(position, range(loop.extent - left)), tile_bytes)
            yield from cut(copy, nest.part(position, range(loop.extent - left, loop.extent)), tile_bytes)
            return
    yield tiling


def _tile(copy: SwizzledCopy, nest: Nest, tile_bytes: int) -> Tiling:
    loops, unit = nest.loops, _unit(copy, nest)
    is_staged = copy.is_cast or (unit > 1 and loops[0].strides[ARRAY] != copy.itemsize)
    most = min(_MAX_UNITS * unit, _MAX_BYTES // copy.widest)
    steps = math.lcm(period(copy.swizzle), unit)
    extents = [min(loop.extent, steps // math.gcd(steps, loop.strides[BUFFER])) for loop in loops]
    is_periodic = math.prod(extents) <= most
    if not is_periodic:
        extents = [1 if position else unit for position in range(len(loops))]
    # A staged tile is twice as large, to spread the cost of starting its copy through scratch.
    wanted = min(most, tile_bytes * (2 if is_staged else 1) // copy.widest)
    while 2 * math.prod(extents) <= wanted and math.prod(extents) < nest.size:
        (read, along_source), (written, along_destination) = (_run(loops, extents, side) for side in copy.sides)
        # A line that is half written costs more than one that is half read.
        position = along_source if 2 * read < written else along_destination
        extents[position] = min(2 * extents[position], loops[position].extent)
    return Tiling(nest, extents, unit, is_staged, is_periodic)


def _unit(copy: SwizzledCopy, nest: Nest) -> int:
    if not nest.loops or nest.loops[0].strides[BUFFER] != 1 or copy.step != copy.itemsize:
        return 1
    first, *others = nest.loops
    in_a_line = 1 << max(0, (LINE // copy.itemsize).bit_length() - 1)
    starts = (nest.offsets[BUFFER], *(loop.strides[BUFFER] for loop in others))
    return math.gcd(1 << copy.swizzle.base, in_a_line, first.extent, *starts)


def _run(loops: tuple[Loop, ...], extents: list[int], side: int) -> tuple[int, int]:
    """How many elements of a tile are neighbours on one side, and the loop along which more would be."""
    length = 1
    for position in sorted(range(len(loops)), key=lambda position: abs(loops[position].strides[side]) or math.inf):
        length *= extents[position]
        if extents[position] < loops[position].extent:
            break
    return length, position
