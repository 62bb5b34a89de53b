"""The shuffle kernel: one long dim, and short ones whose pattern is compiled in.

It serves channels, stereo, flips, steps and pixel shuffles. The short dims whose strides are large on one side become
separate streams there, at run-time offsets. A batch of small permutations needs no long dim at all. The cost grows
with the number of source windows behind each result vector, so past a few the transpose kernel takes over.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from restride.backends.cpu.boxes import Loop, destination_offsets, offsets, source_offsets
from restride.backends.cpu.kernels.fit import Fit, Problem
from restride.backends.cpu.tuning import LINE, WRITE_AHEAD
from restride.backends.cpu.vectors import LANE, Picker, Tap, next_power_of_two, store_bytes
from restride.jit.code import Value
from restride.jit.record import Record
from restride.jit.target import Target

_ARGUMENTS = Record("count", sources=1, destinations=1, outer=2)

MAX_WIDTH = 8
# Result vectors per iteration. Each adds a few milliseconds of compiling.
_MAX_VECTORS = 16
# Past this size a small permutation has sides long enough for the transpose kernel.
_MAX_BATCHED_BYTES = 4 * LINE


@dataclass(frozen=True)
class Shuffle:
    """For each index of the long dim, the source moves `step` bytes and each destination stream gets one period.

    `periods` has, for each destination stream, where each of its elements comes from at index 0. One iteration
    handles `indices` of them. If `batched`, there is no long dim.
    """

    width: int
    step: int
    periods: tuple[tuple[Tap, ...], ...]
    vector_bytes: int
    indices: int
    batched: bool = False
    kind = "shuffle"

    @property
    def sources(self) -> int:
        return 1 + max(tap.stream for tap in self.periods[0])

    @property
    def period_bytes(self) -> int:
        return len(self.periods[0]) * self.width

    def __str__(self) -> str:
        if self.batched:
            return f"the same permutation of {self.period_bytes} bytes, again and again"
        return (
            f"{self.sources} stream(s) stepping {self.step} bytes to {len(self.periods)} stepping {self.period_bytes}, "
            f"in {self.vector_bytes}-byte vectors"
        )

    def generate(self, source: Value, destination: Value, arguments: Value, ahead: Value, target: Target) -> None:
        code, fields = source.code, _ARGUMENTS.read(arguments)
        unit = math.gcd(8, self.width, self.step, *(tap.offset for period in self.periods for tap in period))
        results = [
            [
                Tap(stream, index * self.step + offset + part)
                for index in range(self.indices)
                for stream, offset in period
                for part in range(0, self.width, unit)
            ]
            for period in self.periods
        ]
        touched = [tap.offset for taps in results for tap in taps]
        readable = range(min(touched), max(touched) + unit)
        source_streams = [fields["sources"].row(stream)[0] for stream in range(self.sources)]
        destination_streams = [fields["destinations"].row(stream)[0] for stream in range(len(self.periods))]

        with (
            fields["outer"].each() as (source_offset, destination_offset),
            nullcontext(0) if self.batched else code.overlapping_loop(fields.count, self.indices) as index,
        ):
            streams = [source + source_offset + index * self.step + offset for offset in source_streams]
            for stream in streams:
                for offset in readable[::LINE]:
                    (stream + ahead + offset).prefetch()
            picker = Picker(streams, readable, unit, target)
            written = destination + destination_offset + index * self.period_bytes
            for stream, taps in zip(destination_streams, results):
                for offset in range(0, len(taps) * unit, self.vector_bytes):
                    part = taps[offset // unit : (offset + self.vector_bytes) // unit]
                    padding = [None] * (max(LANE // unit, next_power_of_two(len(part))) - len(part))
                    (written + stream + offset + WRITE_AHEAD).prefetch(write=True)
                    store_bytes(written + stream + offset, picker.pick([*part, *padding]), len(part) * unit, target)


def fit_shuffle(problem: Problem) -> Fit | None:
    if problem.width > MAX_WIDTH:
        return None
    period_bytes = problem.width
    for long in range(problem.contiguous):
        if fit := _fit_along(problem, long, period_bytes):
            return fit
        period_bytes *= problem.loops[long].extent
        if period_bytes > 2 * LINE:
            break
    return next(filter(None, (_fit_batched(problem, far) for far in range(problem.contiguous))), None)


def _max_windows(problem: Problem) -> int:
    """Source windows per result vector. Each costs a shuffle, and a transposition costs about as much as this many."""
    return 7 if problem.width == 1 else 6


def _fit_batched(problem: Problem, far: int) -> Fit | None:
    """Take as the period the first `far` dims, as streams, and the most that then lie close together in the source."""
    loops, width = problem.loops, problem.width
    streams = math.prod(loop.extent for loop in loops[:far])
    # From a lane on, the streams are rows enough for a transposition.
    if streams > _max_windows(problem) or streams * width >= LANE:
        return None
    rank, stream_bytes, span = 0, width, width
    for dim in range(far, problem.contiguous):
        stream_bytes *= loops[dim].extent
        span += (loops[dim].extent - 1) * abs(loops[dim].source)
        if streams * stream_bytes <= _MAX_BATCHED_BYTES and span <= 2 * stream_bytes:
            rank = dim + 1
    period = tuple(Tap(stream, offset) for offset in source_offsets(loops[far:rank]) for stream in range(streams))
    if len(period) * width < LANE // 2 or rank < 2:
        return None

    def pack(piece: Sequence[Loop], width: int) -> list[int]:
        outer = source_offsets(piece[rank:]), destination_offsets(piece[rank:])
        return _ARGUMENTS.pack({"count": 1}, sources=[source_offsets(piece[:far])], destinations=[[0]], outer=outer)

    piece = [loop.extent if dim < rank else 1 for dim, loop in enumerate(loops)]
    return Fit(Shuffle(width, 0, (period,), problem.target.vector_bytes, 1, batched=True), piece, pack)


def _fit_along(problem: Problem, long: int, period_bytes: int) -> Fit | None:
    """Take dim `long` as the long one, and so the dims inside it in the destination as the period."""
    loops = problem.loops
    extent, step = loops[long][:2]
    near = [abs(loop.source) < abs(step) for loop in loops]
    far_inner = [dim for dim in range(long) if not near[dim] and loops[dim].source != 0]
    if math.prod(loops[dim].extent for dim in far_inner) * max(1, abs(step) / period_bytes) > _max_windows(problem):
        return None

    vector_bytes = problem.target.vector_bytes
    while extent < vector_bytes // math.gcd(vector_bytes, period_bytes) and vector_bytes > LANE:
        vector_bytes //= 2
    indices = vector_bytes // math.gcd(vector_bytes, period_bytes)
    vectors = indices * period_bytes // vector_bytes
    if extent < indices or vectors > _MAX_VECTORS or (vectors * vector_bytes < LINE and extent * period_bytes < LINE):
        return None

    # Dims that lie between two steps of the source share its loads.
    shared = []
    for dim in range(long + 1, len(loops)):
        if 0 < loops[dim].extent * abs(loops[dim].source) <= abs(step) and vectors * loops[dim].extent <= _MAX_VECTORS:
            shared.append(dim)
            vectors *= loops[dim].extent

    inner = loops[:long]
    stream_strides = {dim: math.prod(loops[other].extent for other in far_inner if other < dim) for dim in far_inner}
    streams = offsets([at * stream_strides.get(dim, 0) for at in range(loop.extent)] for dim, loop in enumerate(inner))
    within = source_offsets(loop if near[dim] else loop._replace(source=0) for dim, loop in enumerate(inner))
    if max(within) - min(within) > 2 * LINE:
        return None
    periods = tuple(
        tuple(Tap(stream, base + offset) for stream, offset in zip(streams, within))
        for base in source_offsets(loops[dim] for dim in shared)
    )

    def pack(piece: Sequence[Loop], width: int) -> list[int]:
        outer = [loop for dim, loop in enumerate(piece) if dim > long and dim not in shared]
        return _ARGUMENTS.pack(
            {"count": piece[long].extent},
            sources=[source_offsets(piece[dim] for dim in far_inner)],
            destinations=[destination_offsets(piece[dim] for dim in shared)],
            outer=(source_offsets(outer), destination_offsets(outer)),
        )

    piece = [loop.extent if dim < long or dim in shared else 1 for dim, loop in enumerate(loops)]
    piece[long] = indices
    return Fit(Shuffle(problem.width, step, periods, vector_bytes, indices), piece, pack)
