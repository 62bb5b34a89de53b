"""Timing on a noisy machine: the rivals take turns, and each keeps its best."""

import time
from collections.abc import Callable, Mapping

from restride.backends.cpu.launch import default_toolbox
from restride.backends.cpu.toolbox import host_toolbox
from restride.runtime.native.run_parts import add_repeat_cache

# Calls are timed in batches of about this length, so that the clock's own cost vanishes.
_BATCH_SECONDS = 0.0005
# It takes a few batches to evict the previous rival's arrays from the caches.
_BATCHES_PER_TURN = 6
_MIN_ROUNDS, _MAX_ROUNDS = 2, 12


def compile_at_once() -> None:
    """From now on, take the best kernel at once. A long program gets there too, but a short timing may not."""
    default_toolbox().tuning = host_toolbox(compile_nanoseconds=0).tuning
    add_repeat_cache()


def time_in_turns(calls: Mapping[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """The best seconds per call. Each rival stops once it has used `budget` seconds, but gets at least two turns."""
    compile_at_once()
    best = dict.fromkeys(calls, float("inf"))
    spent = dict.fromkeys(calls, 0.0)
    for round in range(_MAX_ROUNDS):
        for name, call in calls.items():
            if round >= _MIN_ROUNDS and spent[name] > budget:
                continue
            turn_start = time.perf_counter()
            for _ in range(_BATCHES_PER_TURN):
                repeats = max(1, int(_BATCH_SECONDS / best[name]))
                start = time.perf_counter()
                for _ in range(repeats):
                    call()
                end = time.perf_counter()
                best[name] = min(best[name], (end - start) / repeats)
                if end - turn_start > budget / 4:
                    break
            spent[name] += end - turn_start
    return best
