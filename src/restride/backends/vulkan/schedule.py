"""Planning a copy for the shaders: its nests in their addresses, the cuts into dispatches, and each one's uniforms.

Shaders move *units* of 1, 2 or 4 bytes. A *quad* is four units: a texel, or as many bytes of a buffer. A wider element
is several units, and a buffer's address counts units.

A packed texture is not affine in bytes, but it is in three coordinates, of which the first counts units along the
packed dim. So a texture's address here is the integer `first + second * 2**64 + third * 2**128`. Every view of a
texture then has plain strides, even one that no nested layout describes, such as a stepped slice.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from restride.backends.vulkan.packing import LANES, as_nchw
from restride.layout.core import Layout
from restride.layout.rounding import ceil_div, round_up
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop, Nest
from restride.plan.plan import Access, Transfer

# The size of each coordinate's field in a texture's address.
_FIELD = 1 << 64
# The most units in one dispatch. Every index in a shader then fits an i32, and a nest has at most 30 loops.
_MAX_UNITS = 1 << 30


class Addressing(NamedTuple):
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


def cut(nests: Iterable[Nest], source: Addressing, destination: Addressing, binding_bytes: int) -> Iterator[Nest]:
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


def _smaller(nest: Nest, source: Addressing, destination: Addressing, binding_bytes: int) -> list[Nest]:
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


# --- Choosing the shader for a nest, and filling in its uniforms. The files in wgsl/ say what each field means.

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
# A destination row of fewer units than this reads so few source streams that they stay cached, and needs no tile.
_SHORT_ROW = 16
# A run of this many units is long enough, so no more loops are added to it.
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

    def uniforms(self, offsets: Sequence[int], source: Addressing, destination: Addressing) -> bytes:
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


def make_schedule(nest: Nest, source: Addressing, destination: Addressing) -> ShaderSchedule:
    matrix = _find_matrix(nest, source)
    if matrix is None:
        return _plain(nest, destination)
    to_buffer = destination.packed_dim is None
    if to_buffer and nest.size // _size(matrix.outer) < LANES * INVOCATIONS:
        # The matrices are too small to fill a workgroup. Copy one after another, so that each stays in the cache.
        loops = sorted(nest.loops, key=matrix.outer.__contains__)
        return _plain(nest._replace(loops=tuple(loops)), destination)
    transpose = _transpose(nest, matrix, source, destination)
    if matrix.width * _size(matrix.rows) >= _SHORT_ROW and transpose.shader in shaders_for(not to_buffer):
        return transpose
    return _plain(nest, destination)


def _plain(nest: Nest, destination: Addressing) -> ShaderSchedule:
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


def _find_matrix(nest: Nest, source: Addressing) -> _Matrix | None:
    """None if no tile is needed: the source is contiguous, or nearly, in the destination's order."""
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

    # Grow a contiguous run on each side, by adding the loop whose stride equals the run's length. The shorter run has
    # first choice.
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


def _transpose(nest: Nest, matrix: _Matrix, source: Addressing, destination: Addressing) -> ShaderSchedule:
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


def _share(runs: int, quads: int, side: Addressing) -> tuple[int, int, int, int]:
    """The struct `Share`."""
    runs_first = side.packed_dim in (-2, -3)
    period = runs if runs_first else quads
    return runs * quads, period, _small_inverse(period), runs_first


def quads_touched(nest: Nest, length: int, outer: Sequence[Loop]) -> int:
    """The most quads that a destination run of `length` units reaches into."""
    drifts = any(loop.destination % LANES for loop in outer)
    return ceil_div(length + (LANES - 1 if drifts else nest.offsets[DESTINATION] % LANES), LANES)


def may_share_quads(nest: Nest, length: int, outer: Sequence[Loop], destination: Addressing) -> bool:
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
