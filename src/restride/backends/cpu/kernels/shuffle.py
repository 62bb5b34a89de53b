"""The shuffle kernel: one long dim, and short ones whose pattern is compiled in.

It serves channels, stereo, flips, steps and pixel shuffles. The short dims whose strides are large on one side become
separate streams there, at run-time offsets. A batch of small permutations needs no long dim at all. The cost grows
with the number of source windows behind each result vector, so past a few the transpose kernel takes over.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from restride.backends.cpu.batch import table_at
from restride.backends.cpu.draft import FAR, Key
from restride.backends.cpu.kernels.stores import Arguments, Stores
from restride.backends.cpu.tuning import LANE, LINE
from restride.backends.cpu.vectors import Picker, Tap, choose_windows, load_bytes, next_power_of_two
from restride.jit.code import Value, integers
from restride.jit.target import Target

_Taps = Sequence[Tap | None]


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
    batched: bool
    stores: Stores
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

    def generate(self, given: Arguments, target: Target) -> None:
        code, fields, stores = given.source.code, given.piece, self.stores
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
        # Each result vector: its stream, its offset there, its bytes, and its taps, padded to a vector's length.
        parts = [
            (
                stream,
                offset,
                len(part) * unit,
                [*part, *[None] * (max(LANE // unit, next_power_of_two(len(part))) - len(part))],
            )
            for stream, taps in enumerate(results)
            for offset in range(0, len(taps) * unit, self.vector_bytes)
            if (part := taps[offset // unit : (offset + self.vector_bytes) // unit])
        ]
        wanted = [taps for *_, taps in parts]
        network = Network(wanted, readable, unit, self.vector_bytes) if unit >= target.two_source_unit else None
        network = network if network and network.is_shorter() else None
        source_streams = [table_at(fields.reads, 1).row(stream)[0] for stream in range(self.sources)]
        destination_streams = [table_at(fields.writes, 1).row(stream)[0] for stream in range(len(self.periods))]

        outer, spacing = table_at(fields.outer, 2), stores.written(self.period_bytes)

        with code.loop(outer.length) as step:
            read, written = (base + offset for base, offset in zip(given[:2], outer.row(step)))
            factors = [stores.factors(given, step, stream) for stream in range(len(self.periods))]
            steps = (
                [(code.word(0), False)]
                if self.batched
                else stores.steps(given.hints, written, fields.count, self.indices, spacing)
            )
            for index, streams in steps:
                sources = [read + index * self.step + offset for offset in source_streams]
                for source in sources:
                    for offset in readable[::LINE]:
                        given.prefetch(source + offset)
                pick = Picker(sources, readable, unit, target).pick
                vectors = network.generate(sources, target) if network else map(pick, wanted)
                for (stream, offset, nbytes, _), vector in zip(parts, vectors):
                    start = written + index * spacing + destination_streams[stream]
                    if offset == 0 and not stores.streams:
                        given.prefetch_for_writing(start, self.indices * spacing)
                    stores.store(start + stores.written(offset), vector, nbytes, factors[stream], streams, target)


def make_shuffle(key: Key, stores: Stores) -> Shuffle:
    short = [(key.short[dim].extent, key.short[dim].source) for dim in range(key.short_count)]
    period, streams = [Tap(0, 0)], 1
    for extent, stride in short[: key.inner]:
        step, streams = (Tap(streams, 0), streams * extent) if stride == FAR else (Tap(0, stride), streams)
        period = [
            Tap(stream + at * step.stream, offset + at * step.offset)
            for at in range(extent)
            for stream, offset in period
        ]
    starts = [0]
    for extent, stride in short[key.inner :]:
        starts = [start + at * stride for at in range(extent) for start in starts]
    periods = tuple(tuple(Tap(stream, start + offset) for stream, offset in period) for start in starts)
    return Shuffle(key.width, key.step, periods, key.vector_bytes, key.indices or 1, not key.indices, stores)


@dataclass(frozen=True, eq=False)
class _NetworkNode:
    """What each lane holds. It is a permute of `parents`, or if there are none, a load from `start`."""

    taps: _Taps
    parents: tuple["_NetworkNode", ...] = ()
    start: Tap = Tap(0, 0)  # noqa: RUF009


class Network:
    """The permutes that make `results`, each of at most `size` bytes, from streams of which `readable` may be read.

    It rearranges n vectors into n others in about n log n permutes of two sources, where one by one it would take n².
    The results are split into halves. For one half, only half of each source matters, so the sources can be merged in
    pairs. The same is then done within each half.
    """

    def __init__(self, results: Sequence[_Taps], readable: range, unit: int, size: int) -> None:
        self._readable, self._unit, self._size, self._lanes = readable, unit, size, size // unit
        self._results, self._permutes = results, 0
        unplaced = {tap for taps in results for tap in taps}
        loads = []
        for start in choose_windows(list(unplaced), readable, size):
            taps = [Tap(start.stream, start.offset + at) for at in range(0, size, unit)]
            loads.append(_NetworkNode([tap if tap in unplaced else None for tap in taps], start=start))
            unplaced -= set(taps)
        self._outputs = list(self._route(loads, results))

    def is_shorter(self) -> bool:
        """Whether the network takes fewer permutes than a `Picker`, which builds each result from its own loads."""
        return self._permutes < sum(len(choose_windows(taps, self._readable, self._size)) - 1 for taps in self._results)

    def generate(self, streams: Sequence[Value], target: Target) -> Iterator[Value]:
        @cache
        def value_of(vector: _NetworkNode) -> Value:
            if not vector.parents:
                place, count = streams[vector.start.stream] + vector.start.offset, min(self._size, len(self._readable))
                return load_bytes(place, count, self._size, target).bitcast(integers(self._unit, self._lanes))
            lane_of = {tap: lane for lane, tap in enumerate(tap for parent in vector.parents for tap in parent.taps)}
            first, *second = map(value_of, vector.parents)
            return first.shuffle([tap and lane_of[tap] for tap in vector.taps], *second).fenced()

        for output, taps in zip(self._outputs, self._results):
            yield value_of(output).shuffle(range(len(taps)))

    def _route(self, sources: list[_NetworkNode], results: Sequence[_Taps]) -> Iterator[_NetworkNode]:
        wanted = {tap for taps in results for tap in taps if tap}
        queue = [(source, kept) for source in sources if (kept := [tap for tap in source.taps if tap in wanted])]
        while len(queue) > 2:
            queue.sort(key=lambda entry: len(entry[1]))
            (first, first_kept), (second, second_kept) = queue[:2]
            kept = first_kept + second_kept
            if len(kept) > self._lanes:
                break
            queue = [*queue[2:], (self._permute(kept, (first, second)), kept)]
        sources = [source for source, _ in queue]
        if len(results) == 1:
            yield self._permute(results[0], tuple(sources))
            return
        # Of an odd number, the last goes alone: the sources of a larger half would not fit in pairs.
        half = len(results) // 2
        for start in range(0, len(results), half):
            yield from self._route(sources, results[start : start + half])

    def _permute(self, taps: _Taps, parents: tuple[_NetworkNode, ...]) -> _NetworkNode:
        self._permutes += 1
        return _NetworkNode([*taps, *[None] * (self._lanes - len(taps))], parents)
