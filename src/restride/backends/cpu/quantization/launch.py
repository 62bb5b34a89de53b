"""From a quantisation's tiles to the schedules that the pool runs."""

import array
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.launch import _address, default_toolbox, load_builtin
from restride.backends.cpu.quantization.driver import JOB, load_driver
from restride.backends.cpu.quantization.entry import launch_schedules
from restride.backends.cpu.quantization.kernel import SCALE_LANES, TileKernel
from restride.backends.cpu.quantization.tiles import Tiling, cut
from restride.backends.cpu.staging import STREAMED_RUN_BYTES, plan_staging, workspace_of
from restride.backends.cpu.tuning import LANE, LINE, Tuning
from restride.backends.cpu.vectors import previous_power_of_two
from restride.caches import Cache
from restride.jit.target import Target
from restride.layout.rounding import ceil_div
from restride.plan.conversion import find_conversion
from restride.plan.nest import Loop, Nest
from restride.plan.plan import Plan
from restride.plan.quantization import AMAX_BYTES, DATA, VALUES, Quantization, Stage, stays_in_block

# The values in one step of the kernel. With 16-byte vectors, more than half of this would spill registers.
STEP_VALUES = 32
# A schedule's tables can take a few hundred kilobytes.
_CACHED_JOBS = 128


class _Part(NamedTuple):
    """A `Schedule` and its job, where its nest begins in each operand, and the memory that it points to."""

    schedule: np.ndarray
    offsets: tuple[int, ...]
    kept: object


def run(job: Quantization, handles: Sequence[Any], device: str, allocate: Callable[[int], Any]) -> None:
    tools, addresses = default_toolbox(), list(map(_address, handles))
    phase = addresses[DATA if job.encodes else VALUES] % LINE
    passes = _passes[job, phase, tools.target, tools.tuning]
    amax = np.zeros(job.block_count if passes[1:] else 0, np.int32)
    for parts in passes:
        starts = np.array([part.offsets for part in parts], np.int64) + np.array([*addresses, numpy_address(amax)])
        words = [numpy_address(each) for part, start in zip(parts, starts) for each in (part.schedule, start)]
        load_builtin(launch_schedules)(tools, array.array("q", words).tobytes())


def _plan(job: Quantization, phase: int, target: Target, tuning: bytes) -> list[list[_Part]]:
    """The parts of each launch. `phase` is where in a line the result begins."""
    measuring, last = [], []
    for nest in job.nests():
        planner = _Planner(job, cut(job, nest), nest.offsets, target, tuning)
        if job.encodes and planner.tiling.splits_blocks:
            measuring.append(planner.part("measure", phase))
            last.append(planner.part("encode", phase))
        else:
            last.append(planner.part("quantize" if job.encodes else "dequantize", phase))
    return [measuring, last] if measuring else [last]


_passes = Cache(lambda key: _plan(*key), _CACHED_JOBS)


class _Planner(NamedTuple):
    job: Quantization
    tiling: Tiling
    offsets: tuple[int, ...]
    target: Target
    tuning: bytes

    @property
    def written(self) -> int:
        return DATA if self.job.encodes else VALUES

    @property
    def is_large(self) -> bool:
        """Whether results should go past the caches, because the values push all else out of them."""
        return math.prod(self.job.shape) * self.job.dtype.itemsize >= Tuning.unpack(self.tuning).stream_bytes

    def part(self, stage: Stage, phase: int) -> _Part:
        tiling, loops = self.tiling, self.tiling.as_the_kernel_sees()
        most = (STEP_VALUES if self.target.vector_bytes > LANE else STEP_VALUES // 2) // self.job.format.per_byte
        step, varying = min(most, previous_power_of_two(loops[0].extent)), tiling.across == 0
        streams = 0 if stage == "measure" else self._stream_bytes(step, phase)
        kernel = TileKernel(self.job.format, stage, tiling.dtype, step, varying, streams)

        across = Loop(1, (0, 0, 0, 0)) if tiling.across is None else loops[tiling.across]
        others = [loop for at, loop in enumerate(loops) if at not in (0, tiling.across)]
        words = dict(zip(("values_step", "data_step", "scale_step", "amax_step"), across.strides))
        words |= {"run": loops[0].extent, "count": across.extent}
        copies = [self._staging(side) if tiling.staged[side] else None for side in (VALUES, DATA)]
        # The copies' own workspace comes first.
        end = max([0, *(workspace_of(copy) for copy in copies if copy is not None)])
        for side, name in ((VALUES, "values"), (DATA, "data")):
            end = ceil_div(end, LINE) * LINE
            words |= {f"{name}_copy": _address(copies[side]), f"{name}_scratch": end}
            end += tiling.scratch(side)[1] if tiling.staged[side] else 0
        words["numbers"] = ceil_div(end, LINE) * LINE

        tiles = [
            (ceil_div(loop.extent, extent), extent, loop.extent - extent, *loop.strides)
            for loop, extent in zip(tiling.loops, tiling.extents)
            if extent < loop.extent
        ]
        count = math.prod(tile[0] for tile in tiles)
        head = Schedule.pack(
            driver=load_driver(kernel, self.target),
            block_count=count,
            streams_lines=bool(streams),
            work=count * math.prod(tiling.extents) * tiling.width,
            workspace=words["numbers"] + (across.extent + SCALE_LANES) * AMAX_BYTES,
        )
        body = JOB.pack(
            words,
            rows=_offsets([loop for loop in others if stays_in_block(loop)])[:2],
            groups=_offsets([loop for loop in others if not stays_in_block(loop)]),
            tiles=list(zip(*tiles)) or [()],
        )
        return _Part(np.concatenate([np.frombuffer(head, np.int64), np.array(body, np.int64)]), self.offsets, copies)

    def _stream_bytes(self, step: int, phase: int) -> int:
        """The widest streaming store that is aligned everywhere in the result, or 0 for ordinary stores."""
        tiling, side = self.tiling, self.written
        if tiling.staged[side] or not self.is_large:
            return 0
        (first, *outer), size = tiling.loops, 1 if side == DATA else tiling.width
        starts = (phase + self.offsets[side], *(loop.strides[side] for loop in outer))
        run = tiling.run_bytes(side)
        unit = math.gcd(self.target.vector_bytes, step * size, first.extent * size, tiling.extents[0] * size, *starts)
        is_whole = math.gcd(run, *starts) % LINE == 0
        return unit if unit >= LANE and (is_whole or run >= STREAMED_RUN_BYTES) else 0

    def _staging(self, side: int) -> np.ndarray:
        """The copy of one tile from an array to scratch, or the other way for the result."""
        job, tiling = self.job, self.tiling
        dtypes = (job.dtype, tiling.dtype) if side == VALUES else (job.format.data_dtype,) * 2
        pairs = [(loop.strides[side], stride) for loop, stride in zip(tiling.loops, tiling.scratch(side)[0])]
        extents = list(tiling.extents)
        if side == VALUES:
            extents, pairs = [job.format.per_byte, *extents], [(job.packed_stride, tiling.dtype.itemsize), *pairs]
        way = -1 if side == self.written else 1
        source, destination = dtypes[::way]
        loops = tuple(Loop(extent, (*pair[::way], 0)) for extent, pair in zip(extents, pairs))
        nest = Nest(loops, (0, 0, 0)).normalised()
        nest = nest._replace(loops=nest.loops or (Loop(1, (source.itemsize, destination.itemsize, 0)),))
        plan = Plan(nest, source.itemsize, destination.itemsize, find_conversion(source, destination))
        return plan_staging(plan, self.target, self.tuning, self.is_large, side == self.written)


def _offsets(loops: Sequence[Loop]) -> list[list[int]]:
    """For each operand, its offset at every step of the loops."""
    table = np.zeros((1, 4), np.int64)
    for extent, strides in loops:
        table = (np.arange(extent)[:, None, None] * np.array(strides) + table).reshape(-1, 4)
    return table.T.tolist()
