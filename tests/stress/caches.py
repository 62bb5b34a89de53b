"""The caches in memory and on disk, under pressure."""

import multiprocessing
import os
import random
import resource
import tempfile
import time
from unittest import mock

import numpy as np

import restride

from support.strategies import random_shape


def shapes(count: int = 100_000):
    """Memory must level off as distinct shapes go by."""
    generator, memory, seen = random.Random(0), np.zeros(1 << 20, np.uint8), set()
    while len(seen) < count:
        shape, dtype = random_shape(generator, 50_000), generator.choice(["u1", "u2", "u4", "u8"])
        if shape not in seen:
            seen.add(shape)
            restride.permute_copy(np.ndarray(shape, dtype, memory), generator.sample(range(len(shape)), len(shape)))
            if len(seen) % (count // 10) == 0:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
                print(f"{len(seen)} shapes, {restride.cache_info()}, peak {peak} MB", flush=True)


def cache(processes: int = 8, rounds: int = 10):
    """Processes start together on an empty cache, and half of them are killed while they fill it."""
    context = multiprocessing.get_context("fork")
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RESTRIDE_CACHE_DIR=folder):
            workers = [context.Process(target=_fill_cache) for _ in range(processes)]
            for worker in workers:
                worker.start()
            for victim in workers[::2]:
                time.sleep(random.uniform(0, 0.3))
                victim.kill()
            latecomer = context.Process(target=_fill_cache)
            latecomer.start()
            for worker in (*workers, latecomer):
                worker.join()
            assert [worker.exitcode for worker in (*workers[1::2], latecomer) if worker.exitcode] == []
    print(f"{rounds} passed")


def _fill_cache():
    for channels in range(2, 10):
        array = np.arange(3000 * channels, dtype=np.uint16).reshape(-1, channels)
        assert np.array_equal(restride.permute_copy(array, (1, 0)), array.T)
