"""Vector loads, stores and shuffles that touch exactly the bytes they may."""

import functools
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from restride.backends.cpu.tuning import LANE
from restride.jit.code import I32, VOID, Type, Value, integers
from restride.jit.target import Target


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def previous_power_of_two(number: int) -> int:
    return 1 << number.bit_length() - 1


def concatenate(vectors: Sequence[Value]) -> Value:
    while len(vectors) > 1:
        vectors = [low.shuffle(range(2 * low.type.lanes), high) for low, high in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def byte_range(vector: Value, start: int, count: int) -> Value:
    return vector.as_units(1).shuffle(range(start, start + count))


def store_or_stream(pointer: Value, vector: Value, stream_bytes: int) -> None:
    """With streaming stores of `stream_bytes` each, to which `pointer` is aligned. 0 gives an ordinary store."""
    if not stream_bytes:
        pointer.store(vector)
        return
    # LLVM would fold a narrowing into the store, and make that an ordinary one.
    vector = vector.fenced()
    for offset in range(0, vector.type.nbytes, stream_bytes):
        (pointer + offset).stream(byte_range(vector, offset, stream_bytes))


def masked_load(pointer: Value, mask: Value) -> Value:
    type = integers(1, mask.type.lanes)
    alignment, rest = pointer.code.constant(I32, 1), Value(pointer.code, type, "zeroinitializer")
    return pointer.code.call(f"llvm.masked.load.{type.suffix}.p0", type, pointer, alignment, mask, rest)


def masked_store(pointer: Value, vector: Value, mask: Value) -> None:
    alignment = pointer.code.constant(I32, 1)
    pointer.code.call(f"llvm.masked.store.{vector.type.suffix}.p0", VOID, vector, pointer, alignment, mask)


def first_bytes(count: Value, size: int) -> Value:
    """A mask of `size` lanes, true in the first `count`, which is at most `size`."""
    indices = count.code.constant(integers(1, size), range(size))
    return indices < count.resize(8).splat(size)


def _constant_mask(pointer: Value, count: int, size: int) -> Value:
    return pointer.code.constant(Type("i1", size), [int(lane < count) for lane in range(size)])


def load_bytes(pointer: Value, count: int, size: int, target: Target) -> Value:
    """Load `count` bytes into the front of a vector of `size`."""
    whole = previous_power_of_two(count)
    if count != whole and target.has_byte_masks:
        return masked_load(pointer, _constant_mask(pointer, count, size))
    padding: list[int | None] = [None] * (size - count)
    front = pointer.load(integers(1, whole))
    if count == whole:
        return front.shuffle([*range(count), *padding])
    back = (pointer + (count - whole)).load(integers(1, whole))
    return front.shuffle([*range(whole), *range(3 * whole - count, 2 * whole), *padding], back)


def store_bytes(pointer: Value, vector: Value, count: int, target: Target) -> None:
    """Store the first `count` bytes of a vector."""
    whole = previous_power_of_two(count)
    if count != whole and target.has_byte_masks:
        masked_store(pointer, vector.as_units(1), _constant_mask(pointer, count, vector.type.nbytes))
        return
    for start in sorted({0, count - whole}):
        (pointer + start).store(byte_range(vector, start, whole))


def moves_in_halves(count: int, target: Target) -> bool:
    """Whether `count` bytes take two overlapping moves that fit one lane. Shuffling them unjoined saves work."""
    return count < LANE and count != previous_power_of_two(count) and not target.has_byte_masks


def load_halves(pointer: Value, count: int, size: int) -> Value:
    """The two overlapping halves of `count` bytes, side by side in the front of a vector of `size`."""
    half = previous_power_of_two(count)
    front, back = ((pointer + start).load(integers(half, 1)) for start in (0, count - half))
    return front.shuffle([0, 1, *[None] * (size // half - 2)], back).as_units(1)


def store_halves(pointer: Value, vector: Value, count: int) -> None:
    """Undoes `load_halves`."""
    half = previous_power_of_two(count)
    for index, start in enumerate((0, count - half)):
        (pointer + start).store(vector.as_units(half).shuffle([index]))


class Tap(NamedTuple):
    """Where one unit of a result comes from: a byte offset in one of a `Picker`'s streams."""

    stream: int
    offset: int


class Picker:
    """Builds vectors from a static map of source offsets, with a few wide loads and shuffles.

    Each stretch of a result that one shuffle can reach draws on a few windows of the source. The n-th windows of all
    stretches are loaded side by side as one layer, so no shuffle has to cross a stretch. Results share layers.
    """

    def __init__(self, streams: Sequence[Value], readable: range, unit: int, target: Target) -> None:
        self._streams, self._readable, self._unit, self._target = streams, readable, unit, target
        self._in_halves = moves_in_halves(len(readable), target)
        self._layers: dict[tuple[tuple[Tap, ...], int], Value] = {}

    def pick(self, taps: Sequence[Tap | None]) -> Value:
        size = len(taps) * self._unit
        reach = min(size, self._target.shuffle_reach(self._unit))
        units = reach // self._unit
        stretches = [taps[start : start + units] for start in range(0, len(taps), units)]
        windows = [choose_windows(stretch, self._readable, reach) for stretch in stretches]
        result, placed = None, [False] * len(taps)
        for layer_windows in zip_longest(*windows):
            indices: list[int | None] = [None] * len(taps)
            for position, tap in enumerate(taps):
                window = layer_windows[position // units]
                if tap and window and tap.stream == window.stream and 0 <= tap.offset - window.offset < reach:
                    indices[position] = position // units * units + self._place(tap.offset - window.offset)
            spare = next(filter(None, layer_windows))
            layer = self._layer(tuple(window or spare for window in layer_windows), reach)
            if result is None:
                result = layer.shuffle(indices)
            else:
                result = layer.shuffle(
                    [len(taps) + at if placed[at] else index for at, index in enumerate(indices)], result
                )
            placed = [done or index is not None for done, index in zip(placed, indices)]
        assert result is not None
        return result

    def _place(self, byte: int) -> int:
        """Which unit of a loaded window holds its `byte`."""
        half = previous_power_of_two(len(self._readable))
        if self._in_halves and byte >= half:
            byte += 2 * half - len(self._readable)
        return byte // self._unit

    def _layer(self, windows: tuple[Tap, ...], reach: int) -> Value:
        if (windows, reach) not in self._layers:
            self._layers[windows, reach] = self._load(windows, reach).as_units(self._unit)
        return self._layers[windows, reach]

    def _load(self, windows: tuple[Tap, ...], reach: int) -> Value:
        size, (stream, first), last = reach * len(windows), min(windows), max(windows)
        span = last.offset + reach - first
        close = last.stream == stream and reach < span <= size and all((at - first) % 4 == 0 for _, at in windows)
        if close and (span == size or self._target.has_byte_masks):
            words = load_bytes(self._streams[stream] + first, span, size, self._target).as_units(4)
            return words.shuffle(
                [(at - first + byte) // 4 for _, at in windows for byte in range(0, reach, 4)]
            ).fenced()
        count = min(reach, len(self._readable))
        load = load_halves if self._in_halves else functools.partial(load_bytes, target=self._target)
        loaded = {tap: load(self._streams[tap.stream] + tap.offset, count, reach) for tap in windows}
        return concatenate([loaded[window] for window in windows]).fenced()


def choose_windows(taps: Sequence[Tap | None], readable: range, reach: int) -> list[Tap]:
    """The starts of few windows of `reach` bytes that hold all `taps`. A regular grid wins a tie: results share it."""
    wanted = sorted(set(filter(None, taps)))
    last = max(readable.stop - reach, readable.start)
    on_grid = {Tap(stream, min(offset - (offset - readable.start) % reach, last)) for stream, offset in wanted}
    greedy: list[Tap] = []
    for stream, offset in wanted:
        if not greedy or greedy[-1].stream != stream or offset >= greedy[-1].offset + reach:
            greedy.append(Tap(stream, min(offset, last)))
    return greedy if len(greedy) < len(on_grid) else sorted(on_grid)
