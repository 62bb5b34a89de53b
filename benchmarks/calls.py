"""Calls with many inputs, overlaps or unusual arrays, beside their rivals. One thread, and only the public API.

python benchmarks/calls.py [planes] [cat] [overlap] [scale] [subclass] [small]
"""

import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import restride

Timed = Callable[[], object]
ROUNDS = 9
SMALL_CALLS: dict[str, Callable[[Any, Any], object]] = {
    "permute_copy": lambda a, out: restride.permute_copy(a, (1, 0)),
    "flip, out=": lambda a, out: restride.flip(a, (0,), out=out),
    "contiguous, scale=": lambda a, out: restride.contiguous(a, out=out, scale=2.0),
    "rearrange": lambda a, out: restride.rearrange(a, "h w -> w h"),
    "copyto": lambda a, out: restride.copyto(out, a),
    "copyto_many": lambda a, out: restride.copyto_many([out], [a]),
    "cat": lambda a, out: restride.cat([a, a]),
    "stack": lambda a, out: restride.stack([a, a], 2),
    "pad": lambda a, out: restride.pad(a, (1, 1)),
    "roll": lambda a, out: restride.roll(a, 1),
    "collate": lambda a, out: restride.collate([a, a]),
    "index_select": lambda a, out: restride.index_select(a, 0, INDEX),
    "index_copyto": lambda a, out: restride.index_copyto(out, 0, INDEX, a),
}
INDEX = np.random.default_rng(0).permutation(16)


def in_turn(*calls: Timed, repeats: int = 1, rounds: int = ROUNDS) -> list[float]:
    """The least seconds of each call. They take turns, so that a busy moment falls on all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, its_times in zip(calls, times):
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            its_times.append((time.perf_counter() - start) / repeats)
    return [min(its_times[1:]) for its_times in times]


def peak_bytes(call: Timed) -> int:
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def planes() -> None:
    counts = range(2, 17)
    for nbytes in (1 << 20, 8 << 20, 64 << 20):
        print(f"stack of 2 to 16 planes along the last dim into {nbytes >> 20} MB, over memcpy's time")
        ratios = []
        for dtype in map(np.dtype, ("u1", "u2", "u4", "u8", "c16")):
            row = []
            for count in counts:
                shape = nbytes // (count * dtype.itemsize * 1000), 1000
                inputs = [np.full(shape, plane, dtype) for plane in range(count)]
                whole = np.stack(inputs, -1)
                out = np.empty_like(whole)
                stack = partial(restride.stack, inputs, -1, out=out)
                assert np.array_equal(stack(), whole)
                ours, memcpy = in_turn(stack, partial(np.copyto, out, whole), repeats=max(1, (8 << 20) // nbytes))
                row.append(ours / memcpy)
            print(f"  {dtype.itemsize:2} bytes:", *(f"{ratio:4.1f}" for ratio in row))
            ratios += row
        print(f"  mean {statistics.mean(ratios):.2f}, worst {max(ratios):.2f}")


def cat() -> None:
    for count in (1500, 15_000, 150_000):
        inputs = [np.full((4, 128), position, np.float32) for position in range(count)]
        ours, numpy = in_turn(partial(restride.cat, inputs, 1), partial(np.concatenate, inputs, 1), rounds=3)
        print(f"cat of {count} arrays of (4, 128) along dim 1: {ours * 1e3:.1f} ms, {ours / numpy:.2f} of NumPy's time")


def overlap() -> None:
    for blocks in (100, 10_000):
        cache = np.ones((blocks, 16, 4, 128), np.float32)
        move = partial(restride.index_copyto, cache, 0, [5], cache, src_index=[7])
        ours, numpy = in_turn(move, lambda: cache.__setitem__([5], cache[[7]]))  # noqa: B023
        print(
            f"index_copyto of 32 KB within {cache.nbytes / 1e6:.0f} MB: {ours * 1e6:.0f} us (NumPy {numpy * 1e6:.0f}), "
            f"{peak_bytes(move) / 1e3:.0f} KB allocated"
        )


def scale() -> None:
    image, out = np.ones((4, 2048, 2048), np.uint8), np.empty((4, 2048, 2048), np.float32)
    channels = np.float32([1, 2, 3, 4]).reshape(4, 1, 1)
    short, spread = (
        partial(restride.contiguous, image, out=out, scale=it)
        for it in (channels, np.broadcast_to(channels, out.shape))
    )
    seconds = in_turn(spread, short)
    print(
        f"a scale with strides of 0, for 16 MB: {peak_bytes(spread) / 1e3:.0f} KB allocated, "
        f"{seconds[0] / seconds[1]:.2f} of the time with its 4 values"
    )


def subclass() -> None:
    print("16 x 16 float32, us: a plain array, and how much more a memory map and a subclass take")
    with tempfile.TemporaryFile() as file:
        plain = np.ones((2, 16, 16), np.float32)
        kinds = plain, np.memmap(file, np.float32, "w+", shape=plain.shape), plain.view(type("Sub", (np.ndarray,), {}))
        for name, call in SMALL_CALLS.items():
            first, *others = in_turn(*(partial(call, *arrays) for arrays in kinds), repeats=200, rounds=40)
            print(f"  {name:20} {first * 1e6:5.2f}", *(f"{(other - first) * 1e6:+6.2f}" for other in others))


def small() -> None:
    import torch

    print("16 x 16 float32 tensors, us")
    for name, call in SMALL_CALLS.items():
        print(f"  {name:20} {in_turn(partial(call, *torch.ones(2, 16, 16)), repeats=200, rounds=40)[0] * 1e6:5.2f}")


if __name__ == "__main__":
    restride.set_num_threads(1)
    parts = {part.__name__: part for part in (planes, cat, overlap, scale, subclass, small)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
