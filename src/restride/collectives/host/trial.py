"""Timing a new group's reductions, staged and with single copies."""

from collections.abc import Callable
from time import perf_counter

import numpy as np

from restride.collectives import tuning
from restride.collectives.host.call_specs import call_spec
from restride.collectives.host.records import State


def faster_threshold(state: State, run: Callable[..., object]) -> int:
    """The size from which reductions should take single copies. Every rank calls it, and all get the same."""
    if not tuning.TRIAL_TURNS:
        return tuning.SINGLE_COPY_BYTES
    x = np.zeros(tuning.TRIAL_BYTES // 4, np.float32)
    steps = call_spec("all_reduce", state.world_size, x.dtype, "sum", "auto")
    seconds = np.empty((tuning.TRIAL_TURNS, 2), np.float32)
    for turn in seconds:
        for route, threshold in enumerate((tuning.NEVER, 0)):
            state.single_copy_bytes = threshold
            # The first call leaves the caches as this route does.
            run(steps, x, x)
            start = perf_counter()
            run(steps, x, x)
            turn[route] = perf_counter() - start
    run(steps, seconds, seconds)
    staged, single = seconds.min(0)
    return tuning.SINGLE_COPY_BYTES if single < staged else tuning.NEVER
