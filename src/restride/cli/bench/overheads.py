"""The costs around the bulk copy. Those that depend on a cold start run in a new process with an empty cache."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable

import numpy as np

import restride
from restride.cli.bench.sizes import measure_sizes
from restride.system import peak_memory_bytes

Figures = dict[str, float]


def measure_overheads() -> Figures:
    figures = measure_sizes()
    for measure in (_first_call, _many_sizes, _extra_memory):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            figures |= pool.apply(_with_cache, (folder, measure))
    return figures


def _with_cache(folder: str, measure: Callable[[], Figures]) -> Figures:
    os.environ["RESTRIDE_CACHE_DIR"] = folder
    return measure()


def _first_call() -> Figures:
    matrix = np.ones((1000, 1000), np.uint8)
    start = time.perf_counter()
    restride.permute_copy(matrix, (1, 0))
    return {"first call, seconds": time.perf_counter() - start}


def _many_sizes() -> Figures:
    pixels = np.ones(700 * 700 * 3, np.uint8)
    for height, width in np.random.default_rng(0).integers(32, 701, (1000, 2)):
        restride.permute_copy(pixels[: height * width * 3].reshape(height, width, 3), (2, 0, 1))
    return {"1000 images of 32 to 700 pixels a side to CHW, kernels": restride.cache_info().kernels}


def _extra_memory() -> Figures:
    source, out = np.ones((16001, 16003), np.uint8), np.ones((16003, 16001), np.uint8)
    restride.set_num_threads(1)
    # A smaller copy loads the same kernels first, so that LLVM's memory is not counted.
    restride.permute_copy(source[:4000, :4000], (1, 0), out=out[:4000, :4000])
    before = peak_memory_bytes()
    restride.permute_copy(source, (1, 0), out=out)
    grown = peak_memory_bytes() - before
    return {"256 MB transpose, growth of peak memory in MB": grown / 1e6}
