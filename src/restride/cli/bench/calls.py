"""`restride bench calls`: the costs around the bulk copy."""

import importlib
import importlib.util
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import restride
from restride.cli.bench.sweep import everyday_calls
from restride.cli.bench.timing import compile_at_once
from restride.system import peak_memory_bytes

# --- Jobs whose time goes into calls: new sizes, and many small arrays. One thread, with the kernels compiled.

_ROUNDS, _CALLS = 9, 100
# Sizes this close cost about the same to copy, so the difference between a new and a repeated one is planning.
_NEAR = range(100, 132)


class _CallCase(NamedTuple):
    """Each rival is called on what `make` gives, which is new each time."""

    name: str
    make: Callable[[], Any]
    ours: Callable[[Any], Any]
    theirs: Callable[[Any], Any]


def measure_sizes() -> dict[str, float]:
    restride.set_num_threads(1)
    compile_at_once()
    generator, figures = np.random.default_rng(0), {}
    for job in (*_numpy_jobs(generator), *(_torch_jobs(generator) if importlib.util.find_spec("torch") else ())):
        for given in (job.make() for _ in range(_CALLS)):
            if not np.array_equal(job.ours(given), job.theirs(given)):
                raise ValueError(f"restride gave a wrong result for: {job.name}")
        rounds = ([job.make() for _ in range(_CALLS)] for _ in range(_ROUNDS))
        figures[job.name] = statistics.median(
            _seconds(job.ours, inputs) / _seconds(job.theirs, inputs) for inputs in rounds
        )
    return figures | _surcharges(generator)


def _seconds(call: Callable[[Any], Any], inputs: list[Any]) -> float:
    """The mean for one call."""
    start = time.perf_counter()
    for given in inputs:
        call(given)
    return (time.perf_counter() - start) / len(inputs)


def _numpy_jobs(generator: np.random.Generator) -> Iterator[_CallCase]:
    pixels, frames = generator.integers(0, 256, (320, 320, 3), np.uint8), generator.random((3000, 80), np.float32)
    scale = np.array([0.5, 0.25, 2], np.float32).reshape(3, 1, 1)

    def image() -> np.ndarray:
        height, width = generator.integers(32, 300, 2)
        return pixels.ravel()[: height * width * 3].reshape(height, width, 3)

    def planar(image: np.ndarray) -> np.ndarray:
        return image.transpose(2, 0, 1).copy()

    dynamic = restride.from_dlpack(pixels).mark_compact_shape_dynamic(0).mark_compact_shape_dynamic(1)
    yield _CallCase(
        "HWC to CHW, uint8 images of 32 to 299 pixels a side, over NumPy's time",
        image,
        lambda image: restride.permute_copy(image, (2, 0, 1)),
        planar,
    )
    yield _CallCase(
        "the same from a crop with reversed channels, to scaled float32",
        lambda: pixels[5 : 5 + generator.integers(32, 300), 7 : 7 + generator.integers(32, 300), ::-1],
        lambda crop: restride.permute_copy(crop, (2, 0, 1), dtype=np.float32, scale=scale),
        lambda crop: np.multiply(crop.transpose(2, 0, 1), scale, order="C"),
    )
    yield _CallCase(
        "HWC to CHW through a compiled kernel",
        image,
        restride.compile(restride.permute_copy, dynamic, (2, 0, 1)),
        planar,
    )
    yield _CallCase(
        "transposing (T, 80) float32, T from 50 to 2999",
        lambda: frames[: generator.integers(50, 3000)],
        lambda frames: restride.transpose_copy(frames, 0, 1),
        lambda frames: frames.T.copy(),
    )
    small = [generator.random((16, 16), np.float32) for _ in range(300)]
    yield _CallCase("stack of 300 arrays of 16 x 16 float32", lambda: small, restride.stack, np.stack)
    yield _CallCase(
        "a repeated 16 x 16 float32 transpose",
        lambda: small[0],
        lambda matrix: restride.permute_copy(matrix, (1, 0)),
        lambda matrix: matrix.transpose((1, 0)).copy(),
    )


def _torch_jobs(generator: np.random.Generator) -> Iterator[_CallCase]:
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    cache, token, small = torch.rand(8 * 256 * 64), torch.rand(1, 8, 1, 64), [torch.rand(16, 16) for _ in range(300)]
    yield _CallCase(
        "cat of a (1, 8, T, 64) float32 cache, T from 1 to 255, and a token, over torch's time",
        lambda: [cache[: 8 * 64 * generator.integers(1, 256)].view(1, 8, -1, 64), token],
        lambda parts: restride.cat(parts, 2),
        lambda parts: torch.cat(parts, 2),
    )
    yield _CallCase("stack of 300 tensors of 16 x 16 float32", lambda: small, restride.stack, torch.stack)
    yield _CallCase(
        "a repeated 16 x 16 float32 transpose in torch",
        lambda: small[0],
        lambda matrix: restride.permute_copy(matrix, (1, 0)),
        lambda matrix: matrix.permute((1, 0)).contiguous(),
    )


def _surcharges(generator: np.random.Generator) -> dict[str, float]:
    pixels, scale = np.ones((200, 200, 3), np.uint8), np.ones((3, 1, 1), np.float32)

    def convert(scale: Any) -> Callable[[Any], Any]:
        return lambda crop: restride.permute_copy(crop, (2, 0, 1), dtype=np.float32, scale=scale)

    new, array = [], []
    for _ in range(_ROUNDS):
        crops = [pixels[: generator.choice(_NEAR), : generator.choice(_NEAR)] for _ in range(_CALLS)]
        first = _seconds(convert(2.0), crops)
        new.append(
            first - statistics.fmean(min(_seconds(convert(2.0), [crop] * 3) for _ in range(2)) for crop in crops)
        )
        array.append(_seconds(convert(scale), crops) - _seconds(convert(2.0), crops))
    return {
        "a new size over a repeated one, microseconds": statistics.median(new) * 1e6,
        "an array scale over a scalar one, microseconds": statistics.median(array) * 1e6,
    }


# --- Cold starts. Each runs in a new process with an empty cache.

Figures = dict[str, float]


def measure_overheads() -> Figures:
    figures = measure_sizes()
    for measure in (_first_call, _many_sizes, _extra_memory):
        with tempfile.TemporaryDirectory() as folder:
            figures |= _in_new_process(folder, measure)
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("an empty cache", "the disk cache"):
            name = f"300 varied calls of 10 KB to 10 MB, each made once, with {cache}, over the rival's time"
            figures[name] = _in_new_process(folder, _varied_calls)
    return figures | {"import restride after NumPy, over import numpy": statistics.median(_import() for _ in range(5))}


def _in_new_process(folder: str, measure: Callable[[], Any]) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_with_cache, (folder, measure))


def _with_cache(folder: str, measure: Callable[[], Any]) -> Any:
    os.environ["RESTRIDE_CACHE_DIR"] = folder
    return measure()


def _import() -> float:
    source = "from time import time; a = time(); import numpy; b = time(); import restride; print((time()-b) / (b-a))"
    return float(subprocess.run([sys.executable, "-c", source], capture_output=True, check=True).stdout)


def _varied_calls() -> float:
    """Whoever goes first pays for fresh pages and a cold cache, so the two take turns at that."""
    seconds = [0.0, 0.0]
    for number, call in enumerate(everyday_calls(0, 300, 10_000, 10_000_000)):
        for side in (0, 1) if number // 2 % 2 else (1, 0):
            start = time.perf_counter()
            (call.ours, call.theirs)[side]()
            seconds[side] += time.perf_counter() - start
    return seconds[0] / seconds[1]


def _first_call() -> Figures:
    matrix = np.ones((1000, 1000), np.uint8)
    start = time.perf_counter()
    restride.permute_copy(matrix, (1, 0))
    return {"first call, seconds": time.perf_counter() - start}


def _many_sizes() -> Figures:
    compile_at_once()
    pixels = np.ones(700 * 700 * 3, np.uint8)
    for height, width in np.random.default_rng(0).integers(32, 701, (1000, 2)):
        restride.permute_copy(pixels[: height * width * 3].reshape(height, width, 3), (2, 0, 1))
    return {"1000 images of 32 to 700 pixels a side to CHW, kernels": restride.cache_info().kernels}


def _extra_memory() -> Figures:
    source, out = np.ones((16001, 16003), np.uint8), np.ones((16003, 16001), np.uint8)
    restride.set_num_threads(1)
    compile_at_once()
    # A smaller copy loads the same kernels first, so that LLVM's memory is not counted.
    restride.permute_copy(source[:4000, :4000], (1, 0), out=out[:4000, :4000])
    before = peak_memory_bytes()
    restride.permute_copy(source, (1, 0), out=out)
    grown = peak_memory_bytes() - before
    return {"256 MB transpose, growth of peak memory in MB": grown / 1e6}
