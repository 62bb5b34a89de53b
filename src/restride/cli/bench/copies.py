"""`restride bench` on the CPU, and `restride bench scaling`: single copies beside memcpy and other libraries."""

import dataclasses
import functools
import importlib
import importlib.util
import mmap
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

import restride
from restride import arrays
from restride.arrays.dtypes import to_dtype, to_torch
from restride.backends.cpu.toolbox import host_toolbox
from restride.backends.cpu.tuning import LINE
from restride.cli.bench import onednn
from restride.cli.bench.cases import WORKLOADS, Case, as_tensor
from restride.cli.bench.timing import compile_at_once, time_in_turns
from restride.runtime import context

# --- How each library does a case. A rival gives None for a case that it cannot do.

# A call to time. It returns its result, so that this can be checked.
Timed = Callable[[], Any]
Rival = Callable[[Case, np.ndarray, np.ndarray | None, int], Timed | None]


def _restride(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed:
    restride.set_num_threads(threads)
    view, dtype = case.view(base), case.result_dtype if case.cast else None
    return lambda: restride.contiguous(view, out=out, dtype=dtype)


def _numpy(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed:
    view, dtype = case.view(base), case.result_dtype

    def into_out() -> np.ndarray | None:
        np.copyto(out, view, casting="unsafe")  # type: ignore[arg-type]
        return out

    return into_out if out is not None else lambda: view.astype(dtype, order="C")


def _torch(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed | None:
    torch = importlib.import_module("torch")
    torch.set_num_threads(threads)
    if not base.dtype.isnative:
        return None

    # torch has no negative strides, so reversing is a copy of its own.
    reverses = case.index == np.s_[..., ::-1]
    tensor, dtype = as_tensor(base) if reverses else as_tensor(base)[case.index], to_torch(case.result_dtype)
    destination = None if out is None else as_tensor(out)
    permuted = tensor.permute(case.permutation) if case.permutation else tensor

    def call() -> Any:
        view = permuted
        if reverses:
            view = tensor.flip(-1).permute(case.permutation) if case.permutation else tensor.flip(-1)
        if destination is not None:
            return destination.copy_(view)
        return view.to(dtype, memory_format=torch.contiguous_format).contiguous()

    return call


def _opencv(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed | None:
    cv2 = importlib.import_module("cv2")
    cv2.setNumThreads(threads)
    shape = case.view(base).shape
    if case.cast or base.itemsize > 8:
        return None
    kept = [dim for dim, extent in enumerate(base.shape) if extent > 1]
    order = tuple(kept.index(dim) for dim in case.permutation or range(base.ndim) if dim in kept)
    image = base.squeeze().view({1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}[base.itemsize])
    identity = tuple(range(image.ndim))

    def into(write: Callable[[np.ndarray], object]) -> Timed:
        def call() -> np.ndarray:
            result = np.empty(shape, base.dtype) if out is None else out
            write(result.squeeze().view(image.dtype))
            return result

        return call

    if case.index == np.s_[..., ::-1] and order == identity:
        if image.shape[2:] == (3,) and image.itemsize < 8:
            return into(lambda result: cv2.cvtColor(image, cv2.COLOR_BGR2RGB, result))
        rows = image.reshape(-1, image.shape[-1])
        return into(lambda result: cv2.flip(rows, 1, result.reshape(rows.shape)))
    if case.index != (...,):
        return None
    if order == (2, 0, 1) and image.shape[2] <= 4:
        return into(lambda result: cv2.split(image, list(result)))
    if order == (1, 2, 0) and image.shape[0] <= 4:
        return into(lambda result: cv2.merge(list(image), result))
    if order == (1, 0) or (order == (1, 0, 2) and image.shape[2] <= 4):
        return into(lambda result: cv2.transpose(image, result))
    return None


def _ducc0(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed | None:
    transpose = importlib.import_module("ducc0").misc.transpose
    view = case.view(base)
    if case.cast or base.dtype.name not in ("float32", "float64", "complex128"):
        return None
    return lambda: transpose(view, np.empty(view.shape, view.dtype) if out is None else out, threads)


def _xla(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed | None:
    """XLA allocates its own results, and takes every core."""
    if out is not None or not base.dtype.isnative:
        return None
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    array = jax.device_put(base, jax.devices("cpu")[0])
    copy = jax.jit(lambda base: case.view(base).astype(case.result_dtype))
    return lambda: np.asarray(copy(array))


def _onednn(case: Case, base: np.ndarray, out: np.ndarray | None, threads: int) -> Timed | None:
    view = case.view(base)
    allocate = functools.partial(np.empty, view.shape, case.result_dtype)
    if not (run := onednn.reorder(view, allocate() if out is None else out, threads)):
        return None
    return lambda: run(allocate() if out is None else out)


def installed_rivals() -> dict[str, Rival]:
    optional = {
        "torch": ("torch", _torch),
        "opencv": ("cv2", _opencv),
        "ducc0": ("ducc0", _ducc0),
        "xla": ("jax", _xla),
    }
    found = {name: rival for name, (module, rival) in optional.items() if importlib.util.find_spec(module)}
    return {"restride": _restride, "numpy": _numpy, **found, **({"onednn": _onednn} if onednn.library() else {})}


# --- Measuring one case, and summing up a suite.

INTO_EXISTING, ALLOCATING = "one thread, into an existing array", "all threads, allocating the result"
STREAMED = "streamed"


class Measurement(NamedTuple):
    suite: str
    mode: str
    case: str
    nbytes: int
    # By rival. The first entry is the baseline: a plain copy of as many bytes.
    seconds: dict[str, float]

    @property
    def baseline(self) -> str:
        return next(iter(self.seconds))

    def ratio(self, rival: str, over: str | None = None) -> float:
        return self.seconds[rival] / self.seconds[over or self.baseline]


def measure(suite: str, case: Case, rivals: Mapping[str, Rival], threads: int, budget: float) -> list[Measurement]:
    compile_at_once()
    base = make_input(case)
    view = case.view(base)
    expected = view.astype(case.result_dtype, order="C")
    moved = (bytes_read(view) + expected.nbytes) // 2
    (plain, plain_copy), existing = memcpy_operands(moved), np.empty_like(expected)

    measurements = []
    for mode, out, thread_count in ((INTO_EXISTING, existing, 1), (ALLOCATING, None, threads)):
        calls: dict[str, Any] = {"memcpy": plain.copy if out is None else lambda: np.copyto(plain_copy, plain)}
        if out is not None:
            calls[STREAMED] = _streamed_copy(plain, plain_copy)
        for name, rival in rivals.items():
            if call := rival(case, base, out, thread_count):
                existing.view(np.uint8).fill(0)
                require_same_bytes(call(), expected, name, case)
                calls[name] = call
        measurements.append(Measurement(suite, mode, case.name, moved, time_in_turns(calls, budget)))
    return measurements


def bytes_read(view: np.ndarray) -> int:
    """Memory is read in lines, so a gap that is shorter than one counts too."""
    span, count = view.itemsize, 1
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape)):
        if count == 1 and stride - span < LINE:
            span += (extent - 1) * stride
        else:
            count *= extent
    return count * (span if count == 1 else max(span, LINE))


def _streamed_copy(source: np.ndarray, destination: np.ndarray) -> Timed:
    """A plain copy with streaming stores. For an array that outgrows the caches, this is the machine's limit."""
    streaming = context.Context(host_toolbox(stream_bytes=0, stream_rows=1))
    run_parts = context.load_parts(context.PAIRS)
    return lambda: run_parts(streaming, context.PAIRS, (source,), (destination,), None, (1,))


def memcpy_operands(nbytes: int) -> tuple[np.ndarray, np.ndarray]:
    """A source and a destination whose offsets in a page differ by half a page.

    malloc may make them differ by 16 bytes, at which memcpy on Zen 3 is 15 times slower than it can be.
    """
    source, room = np.ones(nbytes, np.uint8), np.ones(nbytes + mmap.PAGESIZE, np.uint8)
    start = (source.ctypes.data + mmap.PAGESIZE // 2 - room.ctypes.data) % mmap.PAGESIZE
    return source, room[start : start + nbytes]


def make_input(case: Case) -> np.ndarray:
    """Random values, repeated with an odd period. They hold no NaN, whose bits some rivals change."""
    values = np.random.default_rng(0).uniform(0, 250, 100_003).astype(to_dtype(case.dtype))
    base = np.empty(case.shape, values.dtype)
    flat = base.reshape(-1)
    for start in range(0, flat.size, values.size):
        flat[start : start + values.size] = values[: flat.size - start]
    return base


def summarise(measurements: Sequence[Measurement]) -> dict[str, dict[str, float]]:
    """For each rival, its time over the baseline's on the cases it can do, and restride's worst time over its own."""
    names = dict.fromkeys(name for measurement in measurements for name in list(measurement.seconds)[1:])
    summary = {}
    for name in names:
        done = [measurement for measurement in measurements if name in measurement.seconds]
        summary[name] = {
            "geometric mean": statistics.geometric_mean(measurement.ratio(name) for measurement in done),
            "worst": max(measurement.ratio(name) for measurement in done),
            "restride over it, worst": max(measurement.ratio("restride", name) for measurement in done),
        }
    return summary


def require_same_bytes(result: Any, expected: np.ndarray, rival: str, case: Case) -> None:
    found, wanted = (arrays.operand(array).to_numpy().reshape(-1).view(np.uint8) for array in (result, expected))
    if not np.array_equal(found, wanted):
        raise ValueError(f"{rival} gave a wrong result for {case.name}")


# --- How the large workloads scale with threads and with size.

_SMALLEST_BYTES = 16_000_000
# Ten times this, read and written, still fits in a laptop's memory.
_LARGEST_TO_GROW = 70_000_000
_SCALING_BUDGET = 0.3


def measure_scaling(quick: bool) -> dict[str, float]:
    cases = [case for case in WORKLOADS if case.nbytes >= _SMALLEST_BYTES][: 1 if quick else None]
    threaded = [_two_threads(case) for case in cases]
    grown = [_ten_times(case) for case in cases if case.nbytes <= _LARGEST_TO_GROW]
    return {
        "two threads over a two-thread memcpy, geometric mean": statistics.geometric_mean(threaded),
        "two threads over a two-thread memcpy, worst": max(threaded),
        "time per byte at ten times the size, geometric mean": statistics.geometric_mean(grown),
        "time per byte at ten times the size, worst": max(grown),
    }


def _checked_copy(case: Case) -> tuple[Callable[[], object], int]:
    """The call, and half the bytes that it reads and writes."""
    view = case.view(make_input(case))
    out = restride.contiguous(view, dtype=case.result_dtype)
    if not np.array_equal(out[..., -1], view[..., -1].astype(out.dtype)):
        raise ValueError(f"restride gave a wrong result for {case.name}")
    return lambda: restride.copyto(out, view), (bytes_read(view) + out.nbytes) // 2


def _two_threads(case: Case) -> float:
    restride.set_num_threads(2)
    copy, moved = _checked_copy(case)
    sources, destinations = (np.array_split(np.ones(moved, np.uint8), 2) for _ in range(2))
    with ThreadPoolExecutor(1) as other:

        def memcpy() -> None:
            half = other.submit(np.copyto, destinations[0], sources[0])
            np.copyto(destinations[1], sources[1])
            half.result()

        seconds = time_in_turns({"restride": copy, "memcpy": memcpy}, _SCALING_BUDGET)
    return seconds["restride"] / seconds["memcpy"]


def _ten_times(case: Case) -> float:
    restride.set_num_threads(1)
    longest = case.shape.index(max(case.shape))
    shape = tuple(extent * (10 if dim == longest else 1) for dim, extent in enumerate(case.shape))
    calls = {"usual": _checked_copy(case)[0], "grown": _checked_copy(dataclasses.replace(case, shape=shape))[0]}
    seconds = time_in_turns(calls, _SCALING_BUDGET)
    return seconds["grown"] / seconds["usual"] / 10
