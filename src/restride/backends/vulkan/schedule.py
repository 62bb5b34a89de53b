"""Choosing the shader for a box, and filling in its uniforms. The files in wgsl/ say what each field means."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from restride.backends.vulkan.boxes import Address, Axis, Box, Side, count_row_axes
from restride.backends.vulkan.packing import LANES, round_up

# The most that every Vulkan device allows.
INVOCATIONS = 128
# 64 rows of 32 units and one of padding: about half of the least workgroup memory that a device may have.
TILE_UNITS = 64 * 33
MAX_AXES = 32
_TILE_WIDTH = 32
# A run this long is read efficiently wherever it lies, so a tile would gain nothing.
_LONG_RUN_BYTES = 64
# Below this many units, destination rows draw on so few streams of the source that the cache does the transposing.
_SHORT_ROW = 16
# The words of each shader's `Shape`, with padding.
_SHAPE_WORDS = 16


class Kernel(NamedTuple):
    """`shares_quads` if another invocation, or another copy, may own part of a quad that this one writes."""

    name: str
    shares_quads: bool


class Schedule(NamedTuple):
    kernel: Kernel
    workgroups: int
    axes: tuple[Axis, ...]
    # Between the units of a run in the source.
    step: Address
    shape: tuple[int, ...]
    summary: str

    def uniforms(self, source_origin: Address, destination_origin: Address, source: Side, destination: Side) -> bytes:
        """The struct `Copy`."""
        words = [*source_origin, *destination_origin[:3], len(self.axes), *self.step]
        words += [source.packed_dim or 0, destination.packed_dim or 0, self.workgroups, 0]
        words += [*self.shape, *[0] * (_SHAPE_WORDS - len(self.shape))]
        for axis in self.axes:
            words += [*axis.source, *axis.destination[:3], axis.extent]
        return struct.pack(f"<{len(words)}i", *words) + bytes(32 * (MAX_AXES - len(self.axes)))


def kernels_for(writes_texture: bool) -> list[Kernel]:
    """All that `make_schedule` chooses among."""
    kernels = [Kernel("gather", False), Kernel("gather", True), Kernel("transpose", False)]
    return kernels if writes_texture else [*kernels, Kernel("transpose", True)]


def make_schedule(box: Box, source: Side, destination: Side) -> Schedule:
    transpose = _transpose(box, source, destination)
    if transpose and transpose.kernel in kernels_for(destination.packed_dim is not None):
        return transpose
    return _gather(box, destination)


def _gather(box: Box, destination: Side) -> Schedule:
    count = count_row_axes(box)
    row, outer = box.axes[:count] or (Axis(1, Address(1), Address(1)),), box.axes[count:]
    # Neighbouring invocations write texels that are neighbours in x, whichever dim is packed.
    before = [axis for axis in outer if any(axis.destination[1 : -(destination.packed_dim or -1)])]
    outer = (*before, *(axis for axis in outer if axis not in before))
    length = _size(row)
    row_quads = _quads_touched(box, length, outer)
    quads = row_quads * _size(outer)
    return Schedule(
        Kernel("gather", _shares_quads(box, length, outer, destination)),
        -(-quads // INVOCATIONS),
        (*row, *outer),
        row[0].source,
        (quads, len(row), length, row_quads, _size(before)),
        f"gather: each invocation fills one quad of a row of {length} units",
    )


def _transpose(box: Box, source: Side, destination: Side) -> Schedule | None:
    if count_row_axes(box) == 0:
        return None
    outer, step, width = list(box.axes), box.axes[0].source, 1
    if step[:3] == (1, 0, 0):
        width = outer.pop(0).extent
        if width > _TILE_WIDTH or width * source.unit_bytes >= _LONG_RUN_BYTES:
            return None
    elif any(step[:3]):
        step = min((axis.source for axis in outer if any(axis.source[:3])), key=_distance)
        if _distance(step) == _distance(box.axes[0].source):
            return None
    else:
        return None

    # Each side's run takes the axis that continues it, the shorter run first, until it fills a tile.
    runs: dict[str, list[Axis]] = {"destination": [], "source": []}
    steps = {"destination": Address(1), "source": step}
    growing = list(runs)
    while growing:
        side = min(growing, key=lambda side: _size(runs[side]))
        length = width * _size(runs[side])
        following = [axis for axis in outer if getattr(axis, side) == steps[side].times(length)]
        if following and length < 4 * _TILE_WIDTH:
            runs[side].append(following[0])
            outer.remove(following[0])
        else:
            growing.remove(side)
    columns, rows = _size(runs["source"]), _size(runs["destination"])
    if columns == 1 or rows == 1 or width * rows < _SHORT_ROW:
        return None

    tile_columns = min(columns, max(LANES, _TILE_WIDTH // width // LANES * LANES))
    # An odd pitch spreads a column over the banks of workgroup memory.
    pitch = tile_columns * width | 1
    tile_rows = min(rows, TILE_UNITS // pitch // 16 * 16)
    across, down = -(-columns // tile_columns), -(-rows // tile_rows)
    others = [*runs["source"], *outer]
    return Schedule(
        Kernel("transpose", _shares_quads(box, width * rows, others, destination)),
        across * down * _size(outer),
        (*runs["source"], *runs["destination"], *outer),
        step,
        (
            *(columns, rows, tile_columns, tile_rows, across, down),
            *(len(runs["source"]), len(runs["source"]) + len(runs["destination"])),
            *(-(-tile_columns * width // LANES), _quads_touched(box, tile_rows * width, others)),
            *(width, -(-(1 << 16) // width), pitch),
        ),
        f"transpose: tiles of {tile_rows} x {tile_columns} through workgroup memory"
        + (f", {width} units to a cell" if width > 1 else ""),
    )


def _quads_touched(box: Box, length: int, outer: Sequence[Axis]) -> int:
    """The most quads that a destination run of `length` units reaches into."""
    drifts = any(axis.destination.along % LANES for axis in outer)
    return -(-(length + (LANES - 1 if drifts else box.destination.along % LANES)) // LANES)


def _shares_quads(box: Box, length: int, outer: Sequence[Axis], destination: Side) -> bool:
    steps, start = [axis.destination.along for axis in outer], box.destination.along
    if any(offset % LANES for offset in (start, *steps)):
        return True
    line = round_up(destination.length, LANES)
    ends_in_padding = (start + length) % line == destination.length and not any(step % line for step in steps)
    return length % LANES != 0 and not ends_in_padding


def _size(axes: Sequence[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


def _distance(step: Address) -> tuple[int, int, int]:
    return abs(step.third), abs(step.second), abs(step.along)
