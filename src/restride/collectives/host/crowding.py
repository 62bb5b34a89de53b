"""Whether ranks can afford to spin. With too few CPUs, a waiting rank takes the time that the awaited one needs."""

import json
import os
from collections import Counter
from collections.abc import Sequence

from restride.system import cpu_quotas


def own_limits() -> bytes:
    """What a rank tells the others: the cores that it may run on, and its quotas."""
    return json.dumps([sorted(os.sched_getaffinity(0)), cpu_quotas()]).encode()


def can_all_run_at_once(limits: Sequence[bytes]) -> bool:
    """Ranks may share one container and its quota, or each have their own."""
    cores, quotas = zip(*map(json.loads, limits))
    ranks_under = Counter(key for its_quotas in quotas for key in its_quotas)
    has_time = all(cpus >= ranks_under[key] for its_quotas in quotas for key, cpus in its_quotas.items())
    return has_time and len(set().union(*cores)) >= len(limits)
