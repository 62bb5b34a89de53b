"""`restride bench sweep`: random everyday calls, each beside the line of NumPy or torch that it replaces."""

import importlib
import importlib.util
import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import restride
from restride.cli.bench.timing import compile_at_once, time_in_turns

_DTYPES = ("uint8", "int16", "float16", "float32", "int32", "float64", "int64")
_CASTS = {
    "uint8": ("float32", "float16", "int64"),
    "int16": ("float32", "int32"),
    "float16": ("float32",),
    "float32": ("float16", "float64"),
    "int32": ("int64", "float32"),
    "float64": ("float32",),
    "int64": ("int32", "float32"),
}
# Below this many bytes, a call's time is all overhead.
SMALL_BYTES = 4096


class EverydayCall(NamedTuple):
    """`ours` and `theirs` each return the result. `nbytes` is about the size of the input."""

    name: str
    nbytes: int
    ours: Callable[[], Any]
    theirs: Callable[[], Any]


class _Draw:
    """One array's shape and dtype, and the library that holds it. Each operation draws its arguments from here."""

    def __init__(self, generator: random.Random, library: Any, smallest: int, largest: int) -> None:
        self.random, self.library, self.is_numpy = generator, library, library is np
        self.dtype = generator.choice(_DTYPES)
        nbytes = smallest * (largest / smallest) ** generator.random()
        self.shape = _draw_shape(generator, max(2, nbytes / np.dtype(self.dtype).itemsize))
        self.dim = generator.randrange(len(self.shape))
        self.extent = self.shape[self.dim]

    def hold(self, array: np.ndarray) -> Any:
        return array if self.is_numpy else self.library.from_numpy(array).clone()

    def array(self, extent: int | None = None) -> Any:
        """With `extent` in place of that of `dim`."""
        shape = [extent or each if dim == self.dim else each for dim, each in enumerate(self.shape)]
        values = np.random.default_rng(self.random.getrandbits(32)).integers(0, 250, 10_007).astype(self.dtype)
        return self.hold(np.resize(values, shape))

    def index(self, repeats: bool) -> Any:
        count = self.random.randint(max(1, self.extent // 4), self.extent)
        return self.hold(np.random.default_rng(self.random.getrandbits(32)).choice(self.extent, count, repeats))


def _draw_shape(generator: random.Random, elements: float) -> tuple[int, ...]:
    """Rank 1 to 4. About a third of the dims are short, and the others share what is left."""
    rank = generator.randint(1, min(4, int(math.log2(elements))))
    long = generator.randrange(rank)
    short = {dim: generator.randint(2, 8) for dim in range(rank) if dim != long and generator.random() < 0.4}
    weights = {dim: generator.uniform(0.3, 1) for dim in range(rank) if dim not in short}
    left, total = elements / math.prod(short.values()), sum(weights.values())
    return tuple(short.get(dim) or max(2, round(left ** (weights[dim] / total))) for dim in range(rank))


# What was drawn, in words, and the two calls.
_Lines = tuple[str, Callable[[], Any], Callable[[], Any]]


def _permute(draw: _Draw) -> _Lines:
    if len(draw.shape) == 1:
        draw.shape = (rows := draw.random.randint(2, max(2, math.isqrt(draw.extent))), max(2, draw.extent // rows))
    x, dims = draw.array(), tuple(range(len(draw.shape)))
    while list(dims) == sorted(dims):
        dims = tuple(draw.random.sample(dims, len(dims)))
    theirs = (lambda: x.transpose(dims).copy()) if draw.is_numpy else lambda: x.permute(dims).contiguous()
    return f"{dims}", lambda: restride.permute_copy(x, dims), theirs


def _slice(draw: _Draw) -> _Lines:
    x, dim, step = draw.array(), draw.dim, draw.random.choice((1, 1, 2, 3))
    start, stop = draw.random.randint(0, draw.extent // 4), draw.extent - draw.random.randint(0, draw.extent // 4)
    index = (*[slice(None)] * dim, slice(start, stop, step))
    theirs = (lambda: x[index].copy()) if draw.is_numpy else lambda: x[index].clone()
    return f"dim {dim} {start}:{stop}:{step}", lambda: restride.slice_copy(x, dim, start, stop, step), theirs


def _flip(draw: _Draw) -> _Lines:
    x, dims = draw.array(), (draw.dim,)
    theirs = (lambda: np.flip(x, dims).copy()) if draw.is_numpy else lambda: x.flip(dims)
    return f"dim {draw.dim}", lambda: restride.flip(x, dims), theirs


def _cast(draw: _Draw) -> _Lines:
    x, name = draw.array(), draw.random.choice(_CASTS[draw.dtype])
    dtype = getattr(draw.library, name)
    theirs = (lambda: x.astype(dtype)) if draw.is_numpy else lambda: x.to(dtype)
    return f"to {name}", lambda: restride.contiguous(x, dtype=dtype), theirs


def _stack(draw: _Draw) -> _Lines:
    count, dim, stack = (
        draw.random.choice((2, 3, 4, 8, 16)),
        draw.random.randint(0, len(draw.shape)),
        draw.library.stack,
    )
    draw.dim = int(np.argmax(draw.shape))
    xs = [draw.array(max(1, max(draw.shape) // count)) for _ in range(count)]
    return f"{count} of {tuple(xs[0].shape)} dim {dim}", lambda: restride.stack(xs, dim), lambda: stack(xs, dim)


def _cat(draw: _Draw) -> _Lines:
    count, dim, cat = (
        draw.random.choice((2, 2, 3, 4, 8)),
        draw.dim,
        np.concatenate if draw.is_numpy else draw.library.cat,
    )
    extents = [draw.random.randint(1, max(1, 2 * draw.extent // count)) for _ in range(count)]
    xs = [draw.array(extent) for extent in extents]
    return f"{extents} dim {dim}", lambda: restride.cat(xs, dim), lambda: cat(xs, dim)


def _roll(draw: _Draw) -> _Lines:
    x, dim, shift, roll = draw.array(), draw.dim, draw.random.randrange(1, draw.extent), draw.library.roll
    return f"{shift} dim {dim}", lambda: restride.roll(x, shift, dim), lambda: roll(x, shift, dim)


def _pad(draw: _Draw) -> _Lines:
    x, rank = draw.array(), len(draw.shape)
    padded = draw.random.randint(1, min(rank, 2))
    # torch reflects and replicates only beside one or two dims that it leaves alone.
    modes = ("constant", "reflect", "replicate") if draw.is_numpy or rank - padded in (1, 2) else ("constant",)
    mode = draw.random.choice(modes)
    pairs = [[draw.random.randint(1, min(4, extent - 1)) for _ in range(2)] for extent in draw.shape[-padded:]]
    flat = tuple(width for pair in reversed(pairs) for width in pair)
    if draw.is_numpy:
        arguments: Any = [(0, 0)] * (rank - padded) + pairs, mode.replace("replicate", "edge")
    else:
        arguments = flat, mode
    pad = np.pad if draw.is_numpy else draw.library.nn.functional.pad
    return f"{flat} {mode}", lambda: restride.pad(x, flat, mode), lambda: pad(x, *arguments)


def _repeat(draw: _Draw) -> _Lines:
    x, dim, times, is_tiled = draw.array(), draw.dim, draw.random.randint(2, 4), draw.random.random() < 0.5
    axes = list("abcd"[: len(draw.shape)])
    repeated = [*axes[:dim], f"(r {axes[dim]})" if is_tiled else f"({axes[dim]} r)", *axes[dim + 1 :]]
    pattern = f"{' '.join(axes)} -> {' '.join(repeated)}"
    if is_tiled:
        tile, counts = draw.library.tile, tuple(times if each == dim else 1 for each in range(len(axes)))
        return f"{pattern} {times}", lambda: restride.repeat(x, pattern, r=times), lambda: tile(x, counts)
    theirs = (lambda: x.repeat(times, dim)) if draw.is_numpy else lambda: x.repeat_interleave(times, dim)
    return f"{pattern} {times}", lambda: restride.repeat(x, pattern, r=times), theirs


def _index_select(draw: _Draw) -> _Lines:
    x, dim, index = draw.array(), draw.dim, draw.index(repeats=True)
    theirs = (lambda: x.take(index, dim)) if draw.is_numpy else lambda: x.index_select(dim, index)
    return f"{len(index)} of dim {dim}", lambda: restride.index_select(x, dim, index), theirs


def _index_copyto(draw: _Draw) -> _Lines:
    x, dim, index = draw.array(), draw.dim, draw.index(repeats=False)
    source, place = draw.array(len(index)), (*[slice(None)] * dim, index)

    def ours() -> Any:
        restride.index_copyto(x, dim, index, source)
        return x

    def assign() -> Any:
        x[place] = source
        return x

    return f"{len(index)} of dim {dim}", ours, assign if draw.is_numpy else lambda: x.index_copy_(dim, index, source)


def _integers(draw: _Draw, end: int, shape: Sequence[int]) -> Any:
    return draw.hold(np.random.default_rng(draw.random.getrandbits(32)).integers(0, end, shape))


def _gather(draw: _Draw) -> _Lines:
    x, dim, index = draw.array(), draw.dim, _integers(draw, draw.extent, draw.shape)
    theirs = (lambda: np.take_along_axis(x, index, dim)) if draw.is_numpy else lambda: x.gather(dim, index)
    return f"dim {dim}", lambda: restride.gather(x, dim, index), theirs


def _embedding(draw: _Draw) -> _Lines:
    draw.shape = (draw.shape[0], math.prod(draw.shape[1:]))
    x, index = draw.array(), _integers(draw, draw.shape[0], (2, (draw.shape[0] + 1) // 2))
    theirs = (lambda: x.take(index, 0)) if draw.is_numpy else lambda: draw.library.embedding(x, index)
    return f"{tuple(index.shape)}", lambda: restride.index_select(x, 0, index), theirs


def _mask(draw: _Draw) -> _Lines:
    x, dim, mask = draw.array(), draw.dim, _integers(draw, 2, (draw.extent,)) > 0
    place = (*[slice(None)] * dim, mask)
    return f"dim {dim}", lambda: restride.index_select(x, dim, mask), lambda: x[place]


def _split(draw: _Draw) -> _Lines:
    x, dim, size = draw.array(), draw.dim, -(-draw.extent // draw.random.choice((2, 3, 4, 8)))
    starts = range(size, draw.extent, size)

    def theirs() -> Any:
        if draw.is_numpy:
            return [piece.copy() for piece in np.split(x, starts, dim)][-1]
        return draw.library.split_copy(x, size, dim)[-1]

    return f"{size} of dim {dim}", lambda: restride.split_copy(x, size, dim)[-1], theirs


def _repeat_interleave(draw: _Draw) -> _Lines:
    x, dim, is_one = draw.array(), draw.dim, draw.random.random() < 0.5
    counts = draw.random.randint(2, 4) if is_one else _integers(draw, 4, (draw.extent,))
    theirs = (lambda: x.repeat(counts, dim)) if draw.is_numpy else lambda: x.repeat_interleave(counts, dim)
    return f"{counts if is_one else 'each'} dim {dim}", lambda: restride.repeat_interleave(x, counts, dim), theirs


def _im2col(draw: _Draw) -> _Lines:
    size, stride, padding = draw.random.choice((2, 3, 3, 5)), draw.random.randint(1, 2), draw.random.randint(0, 1)
    # The result is several times the input, and torch takes only floats.
    elements = math.prod(draw.shape) * np.dtype(draw.dtype).itemsize // 4 * stride**2 // size**2
    channels, draw.dtype = draw.random.choice((1, 3, 16)), "float32"
    draw.shape = (channels, *[max(size, math.isqrt(elements // channels))] * 2)
    x = draw.array()

    def theirs() -> Any:
        if not draw.is_numpy:
            return draw.library.nn.functional.unfold(x, size, 1, padding, stride)
        padded = np.pad(x, ((0, 0), (padding, padding), (padding, padding))) if padding else x
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]
        return windows.transpose(0, 3, 4, 1, 2).copy().reshape(channels * size**2, -1)

    return f"{size} stride {stride} padding {padding}", lambda: restride.im2col(x, size, 1, padding, stride), theirs


# An odd number, so that each meets both libraries.
_OPERATIONS = (
    *(_permute, _slice, _flip, _cast, _stack, _cat, _roll, _pad, _repeat, _index_select, _index_copyto),
    *(_gather, _embedding, _mask, _split, _repeat_interleave, _im2col),
)


def everyday_calls(
    seed: int, count: int, smallest: int = 64, largest: int = 64 << 20, match: str = ""
) -> Iterator[EverydayCall]:
    """Every operation in turn, in NumPy and, if installed, torch. Sizes are even in their logarithm."""
    libraries = [np, *([importlib.import_module("torch")] if importlib.util.find_spec("torch") else [])]
    for library in libraries[1:]:
        library.set_num_threads(1)
    restride.set_num_threads(1)
    for number in range(count):
        operation, library = _OPERATIONS[number % len(_OPERATIONS)], libraries[number % len(libraries)]
        if match in (kind := f"{library.__name__} {operation.__name__[1:]}"):
            draw = _Draw(random.Random(f"{seed} {number}"), library, smallest, largest)
            arguments, ours, theirs = operation(draw)
            nbytes = math.prod(draw.shape) * np.dtype(draw.dtype).itemsize
            yield EverydayCall(f"{kind} {draw.dtype} {draw.shape} {arguments}", nbytes, ours, theirs)


class SweepRow(NamedTuple):
    name: str
    nbytes: int
    seconds: float
    ratio: float


def measure_call(call: EverydayCall, budget: float) -> SweepRow:
    compile_at_once()
    # A copy, since the two lines of `index_copyto` write the same array.
    if not np.array_equal(np.array(np.asarray(call.ours())), call.theirs()):
        raise ValueError(f"restride gave a wrong result for: {call.name}")
    seconds = time_in_turns({"ours": call.ours, "theirs": call.theirs}, budget)
    return SweepRow(call.name, call.nbytes, seconds["ours"], seconds["ours"] / seconds["theirs"])


def summarise_sweep(rows: Sequence[SweepRow]) -> dict[str, float]:
    large = [row.ratio > 1.25 for row in rows if row.nbytes >= SMALL_BYTES] or [False]
    return {
        "time over the rival's, geometric mean": statistics.geometric_mean(row.ratio for row in rows),
        "calls that take over 1.1, percent": 100 * statistics.fmean(row.ratio > 1.1 for row in rows),
        "calls of 4 KB and more that take over 1.25, percent": 100 * statistics.fmean(large),
        "the worst call": max(row.ratio for row in rows),
    }
