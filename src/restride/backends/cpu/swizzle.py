"""Copies between a swizzled buffer and a strided array, as a body of the tile driver.

The copy is cut into tiles that each begin a whole number of the swizzle's periods after the first. So one table of
offsets, swizzled when it is made, serves them all, and the body only moves vectors. A tile that has to be transposed or
cast is also staged.

The weak spots: a swizzle that keeps less than a vector together is moved in units that small, and where strides share
so little with the period that no such tile fits, the body swizzles each offset itself.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import dense_strides
from restride.backends.cpu.tile_driver import (
    STREAMED_RUN_BYTES,
    ScratchCopy,
    TileAddresses,
    TiledPass,
    Tiling,
    offsets_of,
)
from restride.backends.cpu.tuning import LANE, LINE, Tuning
from restride.backends.cpu.vectors import byte_range, concatenate
from restride.jit.code import BIT, VOID, Value, integers
from restride.jit.native import pointer
from restride.jit.structs import Struct
from restride.jit.target import Target
from restride.layout.rounding import ceil_div
from restride.layout.swizzle import Swizzle, apply, period
from restride.plan.nest import Loop, Nest
from restride.plan.swizzled import ARRAY, BUFFER, SwizzledCopy

# Where tiles are not swizzled alike, this operand counts the buffer's elements before the swizzle, from address 0.
_POSITION = 2
# Bounds on a tile: its table has an entry for each unit, and its scratch should stay in L2.
_MAX_UNITS, _MAX_BYTES = 1 << 14, 256 << 10
# While the arrays fit the caches, a tile is this many times smaller than a block, so it fits in L1 with its table.
_NEAR_TILES = 8
# Limits for one row of the table of moves. Only a source that is mostly gaps would need more prefetches.
_MAX_LOADS, _MAX_PREFETCHES = 16, 4
# Wider stores into NumPy's arrays, which are aligned to 16 bytes, would nearly all straddle two lines.
_STORE_BYTES = 32


class _SwizzleArguments(Struct):
    # The address and the size of the table of moves.
    moves: int
    moves_bytes: int
    # The bytes from one element of the buffer to the next.
    step: int


class SwizzleBody(NamedTuple):
    """Code that follows a table of moves. A row has offsets: of one store, of its `loads`, and of lines to prefetch."""

    sides: tuple[int, int]
    unit_bytes: int
    loads: int
    prefetches: int
    entry_bytes: int
    streams: bool
    # None if the table is swizzled already. Otherwise its offsets in the buffer are in elements, and the code swizzles.
    swizzle: Swizzle | None

    @property
    def operand_count(self) -> int:
        return 3 if self.swizzle else 2

    def generate(self, tile: TileAddresses, target: Target) -> None:
        given, (read, written) = _SwizzleArguments.load(tile.arguments), self.sides

        def place(side: int, entry: Value) -> Value:
            if side == BUFFER and self.swizzle:
                entry = apply(self.swizzle, tile.operands[_POSITION].address() + entry) * given.step
            return tile.operands[side] + entry

        columns, width, upcoming = 1 + self.loads + self.prefetches, self.entry_bytes, tile.input + tile.ahead
        with upcoming.code.loop(given.moves + given.moves_bytes, start=given.moves, step=columns * width) as row:
            store, *entries = (
                (pointer(row) + at * width).load(integers(width)).resize(64, signed=True) for at in range(columns)
            )
            for line in entries[self.loads :]:
                (upcoming + line).prefetch(level=2)
            self._move([place(read, entry) for entry in entries[: self.loads]], place(written, store))

    def _move(self, sources: list[Value], destination: Value) -> None:
        code, size = destination.code, self.unit_bytes
        if len(sources) == 1 and not self.streams:
            code.call("llvm.memcpy.p0.p0.i64", VOID, destination, sources[0], code.word(size), code.constant(BIT, 0))
            return
        word = min(size, 8)
        vector = concatenate([source.load(integers(word, size // word)) for source in sources])
        part_bytes = min(vector.type.nbytes, LANE if self.streams else _STORE_BYTES)
        for start in range(0, vector.type.nbytes, part_bytes):
            store = Value.stream if self.streams else Value.store
            store(destination + start, byte_range(vector, start, part_bytes))


def plan_passes(copy: SwizzledCopy, phase: int, target: Target, tuning: Tuning) -> list[list[TiledPass]]:
    """One launch. `phase` is the destination's address modulo `LANE`."""
    return [[each for nest in copy.nests for each in _cut(copy, nest, phase, tuning)]]


def _cut(copy: SwizzledCopy, nest: Nest, phase: int, tuning: Tuning) -> Iterator[TiledPass]:
    """A tile that moved back to fit would be swizzled differently, so what whole tiles leave over is cut again."""
    planner = _SwizzlePlanner(copy, nest, phase, tuning)
    for position, (loop, extent) in enumerate(zip(nest.loops, planner.extents)):
        if left := loop.extent % extent:
            for indices in range(loop.extent - left), range(loop.extent - left, loop.extent):
                yield from _cut(copy, nest.part(position, indices), phase, tuning)
            return
    yield planner.tiled()


class _SwizzlePlanner:
    """The tiles of one normalised nest."""

    def __init__(self, copy: SwizzledCopy, nest: Nest, phase: int, tuning: Tuning) -> None:
        self._copy, self._nest, self._phase, self._tuning = copy, nest, phase, tuning
        nbytes = sum(each.size for each in copy.nests) * copy.widest
        self._is_far, self._is_large = nbytes >= tuning.far_bytes, nbytes >= tuning.stream_bytes
        # How many elements always stay together in the buffer.
        self._unit = unit = self._find_unit()
        self._is_staged = copy.is_cast or (unit > 1 and nest.loops[0].strides[ARRAY] != copy.itemsize)
        most, steps = min(_MAX_UNITS * unit, _MAX_BYTES // copy.widest), math.lcm(period(copy.swizzle), unit)
        self.extents = [min(loop.extent, steps // math.gcd(steps, loop.strides[BUFFER])) for loop in nest.loops]
        # Whether all tiles are swizzled alike.
        self._is_periodic = math.prod(self.extents) <= most
        if not self._is_periodic:
            self.extents = [1 if position else unit for position in range(len(nest.loops))]
        # A staged tile is twice as large, to spread the cost of starting its copy through scratch.
        tile_bytes = tuning.block_bytes // (1 if self._is_far else _NEAR_TILES) * (2 if self._is_staged else 1)
        self._grow(min(most, tile_bytes // copy.widest))

    def tiled(self) -> TiledPass:
        copy, within = self._copy, Tiling(self._nest, self.extents).within
        into_period = self._nest.offsets[BUFFER] % period(copy.swizzle) if self._is_periodic else 0
        tiling = self._in_bytes(into_period)
        body, moves = self._moves(within, into_period, tiling)
        fields: dict[str, Any] = {"moves": moves, "moves_bytes": moves.nbytes, "step": copy.step}
        staging = None
        if self._is_staged:
            in_scratch = dense_strides(self.extents[::-1], copy.itemsize)[::-1]
            loops = [Loop(loop.extent, (loop.strides[ARRAY], stride)) for loop, stride in zip(within, in_scratch)]
            # The body prefetches a staged input itself.
            staging = ScratchCopy(loops, copy.dtypes, self._is_large and not copy.writes_buffer)
        stage_in, stage_out = (staging, None) if copy.writes_buffer else (None, staging)
        arguments = _SwizzleArguments, fields
        return TiledPass(body, tiling, arguments, stage_in, stage_out, copy.widest, streams=body.streams)

    def _find_unit(self) -> int:
        copy, nest = self._copy, self._nest
        if not nest.loops or nest.loops[0].strides[BUFFER] != 1 or copy.step != copy.itemsize:
            return 1
        first, *others = nest.loops
        in_a_line = 1 << max(0, (LINE // copy.itemsize).bit_length() - 1)
        starts = (nest.offsets[BUFFER], *(loop.strides[BUFFER] for loop in others))
        return math.gcd(1 << copy.swizzle.base, in_a_line, first.extent, *starts)

    def _grow(self, elements: int) -> None:
        """Double the tile up to `elements`, each time along the side whose contiguous runs are shorter."""
        while 2 * math.prod(self.extents) <= elements and math.prod(self.extents) < self._nest.size:
            (read, along_source), (written, along_destination) = map(self._run, self._copy.sides)
            # A line that is half written costs more than one that is half read.
            position = along_source if 2 * read < written else along_destination
            self.extents[position] = min(2 * self.extents[position], self._nest.loops[position].extent)

    def _run(self, side: int) -> tuple[int, int]:
        """How many elements of a tile are neighbours on one side, and the loop along which more would be."""
        length, loops = 1, self._nest.loops
        for position in sorted(range(len(loops)), key=lambda position: abs(loops[position].strides[side]) or math.inf):
            length *= self.extents[position]
            if self.extents[position] < loops[position].extent:
                break
        return length, position

    def _in_bytes(self, into_period: int) -> Tiling:
        """The tiles in the destination's order. In the buffer, each begins at the start of a period."""

        def column(numbers: tuple[int, ...], less: int = 0) -> tuple[int, ...]:
            if self._is_periodic:
                return numbers[ARRAY], (numbers[BUFFER] - less) * self._copy.step
            return numbers[ARRAY], 0, numbers[BUFFER]

        written = self._copy.sides[1]
        pairs = sorted(zip(self._nest.loops, self.extents), key=lambda pair: abs(pair[0].strides[written] * pair[1]))
        loops = tuple(Loop(loop.extent, column(loop.strides)) for loop, _ in pairs)
        return Tiling(Nest(loops, column(self._nest.offsets, into_period)), [extent for _, extent in pairs])

    def _moves(self, within: list[Loop], into_period: int, tiling: Tiling) -> tuple[SwizzleBody, np.ndarray]:
        """The table, in the destination's order, and the code that suits it."""
        copy, unit_bytes = self._copy, self._unit * self._copy.itemsize
        offsets = offsets_of([within[0].outside(self._unit), *within[1:]] if within else [], 2)
        swizzled = into_period + offsets[:, BUFFER]
        if self._is_periodic:
            swizzled = apply(copy.swizzle, swizzled) * copy.step
        unswizzled = np.arange(swizzled.size) * unit_bytes if self._is_staged else offsets[:, ARRAY]
        read, written = (unswizzled, swizzled) if copy.writes_buffer else (swizzled, unswizzled)
        order = np.argsort(written)
        read, written = read[order], written[order]

        loads = _loads_per_store(written, unit_bytes) if self._is_periodic else 1
        stores, lines = written[::loads], np.empty(0, np.int64)
        if self._is_far and self._is_periodic:
            lines = np.unique((offsets_of(within, 1) if copy.writes_buffer and self._is_staged else read) // LINE)
            # Unless the source is aligned, each of its runs ends in one more line.
            lines = np.union1d(lines, lines + 1) * LINE
        prefetches = min(ceil_div(lines.size, stores.size), _MAX_PREFETCHES)
        ahead = lines[np.arange(stores.size * prefetches) * lines.size // max(stores.size * prefetches, 1)]
        table = np.column_stack([stores, read.reshape(-1, loads), ahead.reshape(stores.size, prefetches)])
        table = table.astype(np.int32 if np.abs(table).max() < 1 << 31 else np.int64)
        streams = self._streams(tiling, stores, loads * unit_bytes)
        swizzle = None if self._is_periodic else copy.swizzle
        return SwizzleBody(copy.sides, unit_bytes, loads, prefetches, table.itemsize, streams, swizzle), table

    def _streams(self, tiling: Tiling, stores: np.ndarray, store_bytes: int) -> bool:
        """Whether the stores of a large copy are all aligned, and come in runs that are long enough."""
        side, is_last_step = self._copy.sides[1], self._copy.writes_buffer or not self._is_staged
        if not (self._is_large and is_last_step and self._is_periodic and self._tuning.stream_rows == 1):
            return False
        pairs = zip(tiling.nest.loops, tiling.extents)
        between = (loop.strides[side] * extent for loop, extent in pairs if extent < loop.extent)
        alignment = math.gcd(self._phase + tiling.nest.offsets[side], *between, int(np.gcd.reduce(stores)))
        runs = 1 + np.count_nonzero(np.diff(stores) != store_bytes)
        is_vector = LANE <= store_bytes <= LINE and store_bytes.bit_count() == 1
        return bool(alignment % LANE == 0 and is_vector and stores.size * store_bytes >= runs * STREAMED_RUN_BYTES)


def _loads_per_store(written: np.ndarray, unit_bytes: int) -> int:
    """How many units always follow one another in the destination, up to a line."""
    if unit_bytes.bit_count() > 1 or unit_bytes > LINE:
        return 1
    run_ends = 1 + np.flatnonzero(np.diff(written) != unit_bytes)
    return math.gcd(LINE // unit_bytes, _MAX_LOADS, written.size, int(np.gcd.reduce(run_ends)))
