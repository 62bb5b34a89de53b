"""Rearranging n vectors into n others in about n log n permutes of two sources, where one by one it would take n².

The results are split into halves. For one half, only half of each source matters, so the sources can be merged in
pairs. The same is then done within each half.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from restride.backends.cpu.vectors import Tap, choose_windows, load_bytes
from restride.jit.code import Value, integers
from restride.jit.target import Target

_Taps = Sequence[Tap | None]


@dataclass(frozen=True, eq=False)
class _Vector:
    """What each lane holds. It is a permute of `parents`, or if there are none, a load from `start`."""

    taps: _Taps
    parents: tuple["_Vector", ...] = ()
    start: Tap = Tap(0, 0)  # noqa: RUF009


class Network:
    """The permutes that make `results`, each of at most `size` bytes, from streams of which `readable` may be read."""

    def __init__(self, results: Sequence[_Taps], readable: range, unit: int, size: int) -> None:
        self._readable, self._unit, self._size, self._lanes = readable, unit, size, size // unit
        self._results, self._permutes = results, 0
        unplaced = {tap for taps in results for tap in taps}
        loads = []
        for start in choose_windows(list(unplaced), readable, size):
            taps = [Tap(start.stream, start.offset + at) for at in range(0, size, unit)]
            loads.append(_Vector([tap if tap in unplaced else None for tap in taps], start=start))
            unplaced -= set(taps)
        self._outputs = list(self._route(loads, results))

    def is_shorter(self) -> bool:
        """Whether the network takes fewer permutes than a `Picker`, which builds each result from its own loads."""
        return self._permutes < sum(len(choose_windows(taps, self._readable, self._size)) - 1 for taps in self._results)

    def generate(self, streams: Sequence[Value], target: Target) -> Iterator[Value]:
        @cache
        def value_of(vector: _Vector) -> Value:
            if not vector.parents:
                place, count = streams[vector.start.stream] + vector.start.offset, min(self._size, len(self._readable))
                return load_bytes(place, count, self._size, target).bitcast(integers(self._unit, self._lanes))
            lane_of = {tap: lane for lane, tap in enumerate(tap for parent in vector.parents for tap in parent.taps)}
            first, *second = map(value_of, vector.parents)
            return first.shuffle([tap and lane_of[tap] for tap in vector.taps], *second).fenced()

        for output, taps in zip(self._outputs, self._results):
            yield value_of(output).shuffle(range(len(taps)))

    def _route(self, sources: list[_Vector], results: Sequence[_Taps]) -> Iterator[_Vector]:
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

    def _permute(self, taps: _Taps, parents: tuple[_Vector, ...]) -> _Vector:
        self._permutes += 1
        return _Vector([*taps, *[None] * (self._lanes - len(taps))], parents)
