"""Choosing the shader for a box, and filling in its uniforms. The files in wgsl/ say what each field means."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from restride.backends.vulkan.boxes import Address, Axis, Box, Side, count_row_axes
from restride.backends.vulkan.packing import LANES, round_up

# The most that every Vulkan device allows.
INVOCATIONS = 128
MAX_AXES = 32
# The words of each shader's `Shape`, with padding.
SHAPE_WORDS = 32
# A tile's rows are 128 bytes, a line of most GPUs' caches.
_TILE_ROW_WORDS = 32
# 64 such rows and their padding: about half of the least workgroup memory that a device may have.
TILE_WORDS = 64 * (_TILE_ROW_WORDS + 1) + 32
# The most quads in a tile's column, and units in a cell. They keep `divide_small` exact.
_MAX_TILE_QUADS, _MAX_WIDTH = 128, 32
# Runs this long, or further apart than this, share too little of a cache line for a tile to gain anything.
_LONG_RUN_BYTES = 64
# Below this many units, destination rows draw on so few streams of the source that the cache does the transposing.
_SHORT_ROW = 16
# Each side's run takes no more axes once it is this long.
_FULL_RUN = 128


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
        words += [*self.shape, *[0] * (SHAPE_WORDS - len(self.shape))]
        for axis in self.axes:
            words += [*axis.source, *axis.destination, *_divisor(axis.extent)]
        return struct.pack(f"<{len(words)}i", *words) + bytes(48 * (MAX_AXES - len(self.axes)))


class _Matrix(NamedTuple):
    """A box as a batch of transpositions. A cell is `width` units, which are `step` apart in the source."""

    width: int
    step: Address
    columns: list[Axis]
    rows: list[Axis]
    outer: list[Axis]


def kernels_for(writes_texture: bool) -> list[Kernel]:
    """All that `make_schedule` chooses among."""
    kernels = [Kernel("gather", False), Kernel("gather", True), Kernel("transpose", False)]
    return kernels if writes_texture else [*kernels, Kernel("transpose", True)]


def make_schedule(box: Box, source: Side, destination: Side) -> Schedule:
    matrix = _find_matrix(box, source)
    if matrix is None:
        return _gather(box, destination)
    to_buffer = destination.packed_dim is None
    if to_buffer and box.units // _size(matrix.outer) < LANES * INVOCATIONS:
        # Such a tile would leave invocations idle. Taken one matrix after another, it is transposed in the cache.
        axes = sorted(box.axes, key=matrix.outer.__contains__)
        return _gather(box._replace(axes=tuple(axes)), destination)
    transpose = _transpose(box, matrix, source, destination)
    if matrix.width * _size(matrix.rows) >= _SHORT_ROW and transpose.kernel in kernels_for(not to_buffer):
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
        -(-quads * destination.unit_bytes // (4 * INVOCATIONS)),
        (*row, *outer),
        row[0].source,
        (*_divisor(row_quads), *_divisor(_size(before)), quads, len(row), length),
        f"gather: invocations fill the quads of rows of {length} units",
    )


def _find_matrix(box: Box, source: Side) -> _Matrix | None:
    """None if the source is read well enough in the destination's order."""
    if count_row_axes(box) == 0 or not any(box.axes[0].source[:3]):
        return None
    outer = list(box.axes)
    step, *others = sorted((axis.source for axis in outer if any(axis.source[:3])), key=_distance)
    width, column_step = 1, step
    if _distance(step) == _distance(outer[0].source):
        step, width = outer[0].source, outer.pop(0).extent
        if not others or width > _MAX_WIDTH or width * source.unit_bytes >= _LONG_RUN_BYTES:
            return None
        column_step = others[0]
        if _distance(column_step) > (0, 0, _LONG_RUN_BYTES // source.unit_bytes):
            return None

    # Each side's run takes the axis that continues it, the shorter run first.
    runs: dict[str, list[Axis]] = {"destination": [], "source": []}
    steps = {"destination": Address(width), "source": column_step}
    growing = list(runs)
    while growing:
        side = min(growing, key=lambda side: _size(runs[side]))
        cells = _size(runs[side])
        following = [axis for axis in outer if getattr(axis, side) == steps[side].times(cells)]
        if following and width * cells < _FULL_RUN:
            runs[side].append(following[0])
            outer.remove(following[0])
        else:
            growing.remove(side)
    return _Matrix(width, step, runs["source"], runs["destination"], outer) if all(runs.values()) else None


def _transpose(box: Box, matrix: _Matrix, source: Side, destination: Side) -> Schedule:
    width, columns, rows = matrix.width, _size(matrix.columns), _size(matrix.rows)
    # A matrix of few rows fills its tile with longer ones.
    row_units = _TILE_ROW_WORDS * 4 // destination.unit_bytes * (2 if rows <= 32 else 1)
    tile_columns = min(columns, max(LANES, row_units // width // LANES * LANES))
    row_quads = -(-tile_columns * width // LANES)
    # Invocations write along a few rows, and read every fourth row. An odd pitch spreads the first over the banks of
    # workgroup memory, and the skew does the second: 2 where 32 invocations take two columns of 16 quads.
    pitch = row_quads * destination.unit_bytes | 1
    fitting = min(4 * TILE_WORDS // (4 * pitch + 2), LANES * _MAX_TILE_QUADS // width)
    tile_rows = min(rows, fitting // 16 * 16)
    others = [*matrix.columns, *matrix.outer]
    column_quads = _quads_touched(box, tile_rows * width, others)
    skew = 2 if column_quads <= 16 else 1
    across, down = -(-columns // tile_columns), -(-rows // tile_rows)
    return Schedule(
        Kernel("transpose", _shares_quads(box, width * rows, others, destination)),
        across * down * _size(matrix.outer),
        (*matrix.columns, *matrix.rows, *matrix.outer),
        matrix.step,
        (
            *(*_divisor(across), *_divisor(down)),
            *(*_share(tile_rows, row_quads, source), *_share(tile_columns, column_quads, destination)),
            *matrix.columns[0].source,
            *(columns, rows, tile_columns, tile_rows, len(matrix.columns), len(matrix.columns) + len(matrix.rows)),
            *(width, _small_inverse(width), pitch, skew),
        ),
        f"transpose: tiles of {tile_rows} x {tile_columns} through workgroup memory"
        + (f", {width} units to a cell" if width > 1 else ""),
    )


def _divisor(value: int) -> tuple[int, int, int, int]:
    shift = (value - 1).bit_length()
    return value, *divmod(-(-(1 << 30 + shift) // value), 1 << 15), shift


def _small_inverse(value: int) -> int:
    return -(-(1 << 20) // value)


def _share(runs: int, quads: int, side: Side) -> tuple[int, int, int, int]:
    runs_first = side.packed_dim in (-2, -3)
    period = runs if runs_first else quads
    return runs * quads, period, _small_inverse(period), runs_first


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
