"""Measuring one case, and summing up a suite."""

import mmap
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride import arrays
from restride.backends.cpu.toolbox import host_toolbox
from restride.backends.cpu.tuning import LINE
from restride.cli.bench.cases import Case
from restride.cli.bench.rivals import Call, Rival
from restride.cli.bench.timing import time_in_turns
from restride.runtime import context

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


def _streamed_copy(source: np.ndarray, destination: np.ndarray) -> Call:
    """A plain copy with streaming stores. For an array that outgrows the caches, this is the machine's limit."""
    streaming, copy_pairs = context.Context(host_toolbox(stream_bytes=0, stream_rows=1)), context.load("copy_pairs")
    return lambda: copy_pairs(streaming, (destination,), (source,), 1)


def memcpy_operands(nbytes: int) -> tuple[np.ndarray, np.ndarray]:
    """A source and a destination whose offsets in a page differ by half a page.

    malloc may make them differ by 16 bytes, at which memcpy on Zen 3 is 15 times slower than it can be.
    """
    source, room = np.ones(nbytes, np.uint8), np.ones(nbytes + mmap.PAGESIZE, np.uint8)
    start = (source.ctypes.data + mmap.PAGESIZE // 2 - room.ctypes.data) % mmap.PAGESIZE
    return source, room[start : start + nbytes]


def make_input(case: Case) -> np.ndarray:
    """Random values, repeated with an odd period. They hold no NaN, whose bits some rivals change."""
    values = np.random.default_rng(0).uniform(0, 250, 100_003).astype(case.dtype)
    base = np.empty(case.shape, case.dtype)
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
