"""Timing on a noisy machine: the rivals take turns, and each keeps its best."""

import time
from collections.abc import Callable, Mapping

_TURN_SECONDS = 0.002
_MIN_ROUNDS, _MAX_ROUNDS = 2, 15


def time_in_turns(calls: Mapping[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """The best seconds per call. Each rival stops once it has used `budget` seconds, but gets at least two turns."""
    best = dict.fromkeys(calls, float("inf"))
    spent = dict.fromkeys(calls, 0.0)
    for round in range(_MAX_ROUNDS):
        for name, call in calls.items():
            if round >= _MIN_ROUNDS and spent[name] > budget:
                continue
            start = time.perf_counter()
            # The first call of a turn finds the caches as the last rival left them.
            call()
            first = time.perf_counter() - start
            best[name] = min(best[name], first)
            if first < budget / 4:
                repeats = max(1, int(_TURN_SECONDS / first))
                warm = time.perf_counter()
                for _ in range(repeats):
                    call()
                best[name] = min(best[name], (time.perf_counter() - warm) / repeats)
            spent[name] += time.perf_counter() - start
    return best
