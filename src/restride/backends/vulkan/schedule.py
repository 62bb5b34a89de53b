"""Choosing the shader for a nest, and filling in its uniforms. The files in wgsl/ say what each field means."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from restride.backends.vulkan.nests import Side, coordinates, count_row_loops
from restride.backends.vulkan.packing import LANES
from restride.layout.rounding import ceil_div, round_up
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE, Loop, Nest

# Invocations in a workgroup: the most that every Vulkan device allows.
INVOCATIONS = 128
MAX_LOOPS = 32
# The words of each shader's `Shape`, with padding.
SHAPE_WORDS = 44
# The words of `Copy` before its shape, and of each `Loop`.
_HEAD_WORDS, _LOOP_WORDS = 16, 12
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
# Each side's run takes no more loops once it is this long.
_FULL_RUN = 128


class Shader(NamedTuple):
    """`shares_quads` if another invocation, or another copy, may own part of a quad that this one writes."""

    name: str
    shares_quads: bool


class ShaderSchedule(NamedTuple):
    shader: Shader
    workgroups: int
    loops: tuple[Loop, ...]
    # Its source stride is the distance between neighbouring units of a run.
    step: Loop
    shape: tuple[int, ...]
    summary: str
    # The words of the loops that follow `loops` in a copy through an index.
    digits: tuple[int, ...] = ()

    def uniforms(self, offsets: Sequence[int], source: Side, destination: Side) -> bytes:
        """The struct `Copy`."""
        words = [*_source_words(offsets), *coordinates(offsets[DESTINATION]), len(self.loops)]
        words += [*_source_words(self.step.strides), source.packed_dim or 0, destination.packed_dim or 0]
        words += [self.workgroups, 0, *self.shape, *[0] * (SHAPE_WORDS - len(self.shape))]
        for loop in self.loops:
            words += loop_words(loop)
        words += self.digits
        return struct.pack(f"<{len(words)}i", *words).ljust(
            4 * (_HEAD_WORDS + SHAPE_WORDS + _LOOP_WORDS * MAX_LOOPS), b"\0"
        )


class _Matrix(NamedTuple):
    """A nest as a batch of transpositions, whose elements are cells of `width` units that stay together.

    The source stride of `step` is the distance between the units of a cell.
    """

    width: int
    step: Loop
    columns: list[Loop]
    rows: list[Loop]
    outer: list[Loop]


def shaders_for(writes_texture: bool) -> list[Shader]:
    """All that `make_schedule` chooses among."""
    shaders = [Shader("plain", False), Shader("plain", True), Shader("transpose", False)]
    return shaders if writes_texture else [*shaders, Shader("transpose", True)]


def make_schedule(nest: Nest, source: Side, destination: Side) -> ShaderSchedule:
    matrix = _find_matrix(nest, source)
    if matrix is None:
        return _plain(nest, destination)
    to_buffer = destination.packed_dim is None
    if to_buffer and nest.size // _size(matrix.outer) < LANES * INVOCATIONS:
        # Such a tile would leave invocations idle. Taken one matrix after another, it is transposed in the cache.
        loops = sorted(nest.loops, key=matrix.outer.__contains__)
        return _plain(nest._replace(loops=tuple(loops)), destination)
    transpose = _transpose(nest, matrix, source, destination)
    if matrix.width * _size(matrix.rows) >= _SHORT_ROW and transpose.shader in shaders_for(not to_buffer):
        return transpose
    return _plain(nest, destination)


def _plain(nest: Nest, destination: Side) -> ShaderSchedule:
    count = count_row_loops(nest)
    row, outer = nest.loops[:count] or (Loop(1, (1, 1, 0)),), nest.loops[count:]
    # Neighbouring invocations write texels that are neighbours in x, whichever dim is packed.
    before = [loop for loop in outer if any(coordinates(loop.destination)[1 : -(destination.packed_dim or -1)])]
    outer = (*before, *(loop for loop in outer if loop not in before))
    length = _size(row)
    row_quads = quads_touched(nest, length, outer)
    quads = row_quads * _size(outer)
    return ShaderSchedule(
        Shader("plain", may_share_quads(nest, length, outer, destination)),
        ceil_div(quads * destination.unit_bytes, 4 * INVOCATIONS),
        (*row, *outer),
        row[0],
        (*divisor_words(row_quads), *divisor_words(_size(before)), quads, len(row), length),
        f"plain: invocations fill the quads of rows of {length} units",
    )


def _find_matrix(nest: Nest, source: Side) -> _Matrix | None:
    """None if the source is read well enough in the destination's order."""
    if count_row_loops(nest) == 0 or nest.loops[0].source == 0:
        return None
    outer = list(nest.loops)
    step, *others = sorted((loop for loop in outer if loop.source), key=_distance)
    width, column_step = 1, step
    if _distance(step) == _distance(outer[0]):
        step, width = outer[0], outer.pop(0).extent
        if not others or width > _MAX_WIDTH or width * source.unit_bytes >= _LONG_RUN_BYTES:
            return None
        column_step = others[0]
        if _distance(column_step) > (0, 0, _LONG_RUN_BYTES // source.unit_bytes):
            return None

    def continues(loop: Loop, side: int, cells: int) -> bool:
        if side == DESTINATION:
            return bool(loop.destination == width * cells)
        return (loop.source, loop.coefficient) == (column_step.source * cells, column_step.coefficient * cells)

    # Each side's run takes the loop that continues it, the shorter run first.
    runs: dict[int, list[Loop]] = {DESTINATION: [], SOURCE: []}
    growing = list(runs)
    while growing:
        side = min(growing, key=lambda side: _size(runs[side]))
        cells = _size(runs[side])
        following = [loop for loop in outer if continues(loop, side, cells)]
        if following and width * cells < _FULL_RUN:
            runs[side].append(following[0])
            outer.remove(following[0])
        else:
            growing.remove(side)
    return _Matrix(width, step, runs[SOURCE], runs[DESTINATION], outer) if all(runs.values()) else None


def _transpose(nest: Nest, matrix: _Matrix, source: Side, destination: Side) -> ShaderSchedule:
    width, columns, rows = matrix.width, _size(matrix.columns), _size(matrix.rows)
    # A matrix of few rows fills its tile with longer ones.
    row_units = _TILE_ROW_WORDS * 4 // destination.unit_bytes * (2 if rows <= 32 else 1)
    tile_columns = min(columns, max(LANES, row_units // width // LANES * LANES))
    row_quads = ceil_div(tile_columns * width, LANES)
    # Neighbouring invocations write along a few rows of the tile, and read every fourth row. An odd pitch spreads the
    # writes over the banks of workgroup memory, and the skew spreads the reads. The skew is 2 where 32 invocations take
    # two columns of 16 quads.
    pitch = row_quads * destination.unit_bytes | 1
    fitting = min(4 * TILE_WORDS // (4 * pitch + 2), LANES * _MAX_TILE_QUADS // width)
    tile_rows = min(rows, fitting // 16 * 16)
    others = [*matrix.columns, *matrix.outer]
    column_quads = quads_touched(nest, tile_rows * width, others)
    skew = 2 if column_quads <= 16 else 1
    across, down = ceil_div(columns, tile_columns), ceil_div(rows, tile_rows)
    return ShaderSchedule(
        Shader("transpose", may_share_quads(nest, width * rows, others, destination)),
        across * down * _size(matrix.outer),
        (*matrix.columns, *matrix.rows, *matrix.outer),
        matrix.step,
        (
            *(*divisor_words(across), *divisor_words(down)),
            *(*_share(tile_rows, row_quads, source), *_share(tile_columns, column_quads, destination)),
            *_source_words(matrix.columns[0].strides),
            *(columns, rows, tile_columns, tile_rows, len(matrix.columns), len(matrix.columns) + len(matrix.rows)),
            *(width, _small_inverse(width), pitch, skew),
        ),
        f"transpose: tiles of {tile_rows} x {tile_columns} through workgroup memory"
        + (f", {width} units to a cell" if width > 1 else ""),
    )


def loop_words(loop: Loop, taken: int = 0) -> tuple[int, ...]:
    """The struct `Loop`."""
    return *_source_words(loop.strides), *coordinates(loop.destination), taken, *divisor_words(loop.extent)


def divisor_words(value: int) -> tuple[int, int, int, int]:
    """The struct `Divisor`."""
    shift = (value - 1).bit_length()
    return value, *divmod(ceil_div(1 << 30 + shift, value), 1 << 15), shift


def _small_inverse(value: int) -> int:
    return ceil_div(1 << 20, value)


def _share(runs: int, quads: int, side: Side) -> tuple[int, int, int, int]:
    """The struct `Share`."""
    runs_first = side.packed_dim in (-2, -3)
    period = runs if runs_first else quads
    return runs * quads, period, _small_inverse(period), runs_first


def quads_touched(nest: Nest, length: int, outer: Sequence[Loop]) -> int:
    """The most quads that a destination run of `length` units reaches into."""
    drifts = any(loop.destination % LANES for loop in outer)
    return ceil_div(length + (LANES - 1 if drifts else nest.offsets[DESTINATION] % LANES), LANES)


def may_share_quads(nest: Nest, length: int, outer: Sequence[Loop], destination: Side) -> bool:
    steps, start = [coordinates(loop.destination)[0] for loop in outer], coordinates(nest.offsets[DESTINATION])[0]
    if any(offset % LANES for offset in (start, *steps)):
        return True
    line = round_up(destination.length, LANES)
    ends_in_padding = (start + length) % line == destination.length and not any(step % line for step in steps)
    return length % LANES != 0 and not ends_in_padding


def _size(loops: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def _distance(loop: Loop) -> tuple[int, ...]:
    """Orders loops by how far a step moves in the source."""
    return tuple(map(abs, coordinates(loop.source)[::-1]))


def _source_words(addresses: Sequence[int]) -> tuple[int, ...]:
    """A shader keeps the row of scale and bias as the source's fourth coordinate."""
    return *coordinates(addresses[SOURCE]), addresses[COEFFICIENT]
