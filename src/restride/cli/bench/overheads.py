"""The costs around the bulk copy. Those that depend on a cold start run in a new process with an empty cache."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import restride
from restride.cli.bench.timing import time_in_turns

Figures = dict[str, float]


def measure_overheads() -> Figures:
    figures = _small_call()
    for measure in (_first_call, _many_sizes, _extra_memory):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            figures |= pool.apply(_with_cache, (folder, measure))
    return figures


def _with_cache(folder: str, measure: Callable[[], Figures]) -> Figures:
    os.environ["RESTRIDE_CACHE_DIR"] = folder
    return measure()


def _small_call() -> Figures:
    matrix = np.ones((16, 16), np.float32)
    calls = {
        "restride": lambda: restride.permute_copy(matrix, (1, 0)),
        "numpy": lambda: matrix.transpose((1, 0)).copy(),
    }
    seconds = time_in_turns(calls, budget=0.2)
    return {
        "16 x 16 transpose, microseconds": seconds["restride"] * 1e6,
        "16 x 16 transpose, over NumPy's time": seconds["restride"] / seconds["numpy"],
    }


def _first_call() -> Figures:
    matrix = np.ones((1000, 1000), np.uint8)
    start = time.perf_counter()
    restride.permute_copy(matrix, (1, 0))
    return {"first call, seconds": time.perf_counter() - start}


def _many_sizes() -> Figures:
    generator = np.random.default_rng(0)
    pixels = generator.integers(0, 256, 700 * 700 * 3, dtype=np.uint8)
    ours = theirs = 0.0
    for height, width in generator.integers(300, 701, (1000, 2)):
        image = pixels[: height * width * 3].reshape(height, width, 3)
        start = time.perf_counter()
        result = restride.permute_copy(image, (2, 0, 1))
        middle = time.perf_counter()
        expected = image.transpose(2, 0, 1).copy()
        ours, theirs = ours + middle - start, theirs + time.perf_counter() - middle
        if not np.array_equal(result, expected):
            raise ValueError(f"restride gave a wrong result for an image of {height} x {width}")
    return {
        "1000 images of different sizes to CHW, kernels": restride.cache_info().kernels,
        "1000 images of different sizes to CHW, over NumPy's time": ours / theirs,
    }


def _extra_memory() -> Figures:
    source, out = np.ones((16001, 16003), np.uint8), np.ones((16003, 16001), np.uint8)
    restride.set_num_threads(1)
    # A smaller copy loads the same kernels first, so that LLVM's memory is not counted.
    restride.permute_copy(source[:4000, :4000], (1, 0), out=out[:4000, :4000])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    restride.permute_copy(source, (1, 0), out=out)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return {"256 MB transpose, growth of peak memory in MB": grown / (1e6 if sys.platform == "darwin" else 1e3)}
