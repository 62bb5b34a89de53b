"""From a swizzled copy's tiles to the schedules that the pool runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride.arrays.operand import dense_strides, numpy_address
from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.staging import STREAMED_RUN_BYTES, plan_staging, workspace_of
from restride.backends.cpu.swizzling.driver import JOB, Mover, load_driver
from restride.backends.cpu.swizzling.tiles import Tiling, cut
from restride.backends.cpu.tuning import LANE, LINE, Tuning
from restride.jit.target import Target
from restride.layout.rounding import ceil_div, round_up
from restride.layout.swizzle import apply, period
from restride.plan.nest import Loop
from restride.plan.swizzled import ARRAY, BUFFER, SwizzledCopy

# While the arrays fit the caches, a tile is this many times smaller than a block, so it fits in L1 with its table.
_NEAR_TILES = 8
# Limits for one row of the table of moves. Only a source that is mostly gaps would need more prefetches.
_MAX_LOADS, _MAX_PREFETCHES = 16, 4


class Part(NamedTuple):
    """A `Schedule` and its job, and the memory that it points to."""

    schedule: np.ndarray
    kept: object


def plan(copy: SwizzledCopy, phase: int, target: Target, tuning: bytes) -> list[Part]:
    """`phase` is the destination's address modulo `LANE`."""
    tuned, nbytes = Tuning.unpack(tuning), sum(nest.size for nest in copy.nests) * copy.widest
    planner = _Planner(copy, phase, target, tuning, nbytes >= tuned.far_bytes, nbytes >= tuned.stream_bytes)
    tile_bytes = tuned.block_bytes // (1 if planner.is_far else _NEAR_TILES)
    return [planner.part(tiling) for nest in copy.nests for tiling in cut(copy, nest, tile_bytes)]


class _Planner(NamedTuple):
    copy: SwizzledCopy
    phase: int
    target: Target
    tuning: bytes
    is_far: bool
    is_large: bool

    def part(self, tiling: Tiling) -> Part:
        copy, (array_start, buffer_start) = self.copy, tiling.nest.offsets[:2]
        into_period = buffer_start % period(copy.swizzle) if tiling.is_periodic else 0
        mover, moves = self._moves(tiling, into_period)
        staging = self._staging(tiling) if tiling.is_staged else None
        scratch = 0 if staging is None else round_up(workspace_of(staging), LINE)
        between = sorted(tiling.between, key=lambda loop: abs(loop.strides[copy.sides[1]]))
        head = Schedule.pack(
            driver=load_driver(mover, self.target),
            block_count=math.prod(loop.extent for loop in between),
            streams_lines=mover.streams,
            work=tiling.nest.size * copy.widest,
            workspace=0 if staging is None else scratch + math.prod(tiling.extents) * copy.itemsize,
        )
        words = {"array_start": array_start, "buffer_start": buffer_start - into_period, "step": copy.step}
        words |= {"moves": numpy_address(moves), "moves_bytes": moves.nbytes}
        words |= {"staging": 0 if staging is None else numpy_address(staging), "scratch": scratch}
        tiles = [(loop.extent, 1, loop.extent - 1, *loop.strides[:2]) for loop in between]
        body = np.array(JOB.pack(words, tiles=list(zip(*tiles)) or [()]), np.int64)
        return Part(np.concatenate([np.frombuffer(head, np.int64), body]), (moves, staging))

    def _moves(self, tiling: Tiling, into_period: int) -> tuple[Mover, np.ndarray]:
        """The table, in the destination's order, and the code that suits it."""
        copy, loops, unit_bytes = self.copy, tiling.within, tiling.unit * self.copy.itemsize
        units = [loops[0].outside(tiling.unit), *loops[1:]] if loops else []
        swizzled = into_period + _offsets(units, BUFFER)
        if tiling.is_periodic:
            swizzled = apply(copy.swizzle, swizzled) * copy.step
        unswizzled = np.arange(swizzled.size) * unit_bytes if tiling.is_staged else _offsets(units, ARRAY)
        read, written = (unswizzled, swizzled) if copy.writes_buffer else (swizzled, unswizzled)
        order = np.argsort(written)
        read, written = read[order], written[order]

        loads = _loads_per_store(written, unit_bytes) if tiling.is_periodic else 1
        stores, lines = written[::loads], np.empty(0, np.int64)
        if self.is_far and tiling.is_periodic:
            lines = np.unique((_offsets(loops, ARRAY) if copy.writes_buffer and tiling.is_staged else read) // LINE)
            # Unless the source is aligned, each of its runs ends in one more line.
            lines = np.union1d(lines, lines + 1) * LINE
        prefetches = min(ceil_div(lines.size, stores.size), _MAX_PREFETCHES)
        ahead = lines[np.arange(stores.size * prefetches) * lines.size // max(stores.size * prefetches, 1)]
        table = np.column_stack([stores, read.reshape(-1, loads), ahead.reshape(stores.size, prefetches)])
        table = table.astype(np.int32 if np.abs(table).max() < 1 << 31 else np.int64, order="C")
        streams = self._streams(tiling, stores, loads * unit_bytes)
        swizzle = None if tiling.is_periodic else copy.swizzle
        kind = copy.writes_buffer, tiling.is_staged, unit_bytes
        return Mover(*kind, loads, prefetches, table.itemsize, streams, swizzle), table

    def _streams(self, tiling: Tiling, stores: np.ndarray, store_bytes: int) -> bool:
        """Whether the stores of a large copy are all aligned, and come in runs that are long enough."""
        copy, side = self.copy, self.copy.sides[1]
        is_last_step = copy.writes_buffer or not tiling.is_staged
        if not (self.is_large and is_last_step and tiling.is_periodic and Tuning.unpack(self.tuning).stream_rows == 1):
            return False
        scale, first = (copy.step if side == BUFFER else 1), tiling.nest.offsets[side]
        first -= first % period(copy.swizzle) if side == BUFFER else 0
        starts = (self.phase + first * scale, *(loop.strides[side] * scale for loop in tiling.between))
        is_aligned = math.gcd(*starts, int(np.gcd.reduce(stores))) % LANE == 0
        runs = 1 + np.count_nonzero(np.diff(stores) != store_bytes)
        is_vector = LANE <= store_bytes <= LINE and store_bytes.bit_count() == 1
        return bool(is_aligned and is_vector and stores.size * store_bytes >= runs * STREAMED_RUN_BYTES)

    def _staging(self, tiling: Tiling) -> np.ndarray:
        """The copy of a tile between the array and scratch, which holds it in the order of its loops."""
        copy, loops = self.copy, tiling.within
        in_scratch = dense_strides(tiling.extents[::-1], copy.itemsize)[::-1]
        plan = copy.unswizzled(tiling.extents, [loop.strides[ARRAY] for loop in loops], in_scratch)
        # The mover has prefetched the source already.
        return plan_staging(plan, self.target, self.tuning, self.is_large and not copy.writes_buffer, is_result=True)


def _offsets(loops: Sequence[Loop], side: int) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for extent, strides in loops:
        offsets = (np.arange(extent)[:, None] * strides[side] + offsets).ravel()
    return offsets


def _loads_per_store(written: np.ndarray, unit_bytes: int) -> int:
    """How many units always follow one another in the destination, up to a line."""
    if unit_bytes.bit_count() > 1 or unit_bytes > LINE:
        return 1
    run_ends = 1 + np.flatnonzero(np.diff(written) != unit_bytes)
    return math.gcd(LINE // unit_bytes, _MAX_LOADS, written.size, int(np.gcd.reduce(run_ends)))
