"""Time every candidate that the CPU's planner could take, and say how far its choice is from the fastest.

python benchmarks/choices.py --count 300 --seed 0
"""

import argparse
import statistics
from collections.abc import Callable, Iterator

import numpy as np

import restride
from restride.backends.cpu.planner.schedule import KERNEL_CHOICES
from restride.backends.cpu.toolbox import host_toolbox
from restride.cli.bench.cases import Case, random_suite
from restride.cli.bench.copies import make_input
from restride.cli.bench.timing import time_in_turns
from restride.plan.changes import unchanged
from restride.runtime import context

STORES = ("direct", "lines", "staged", "streamed")
KERNELS = ("folded shuffle", "folded transpose", "folded moves", "shuffle", "transpose", "moves")
CONTEXTS = {
    "chosen": context.Context(host_toolbox()),
    **{
        f"{stores} {kernel}": context.Context(host_toolbox(forced=row * KERNEL_CHOICES + column))
        for row, stores in enumerate(STORES)
        for column, kernel in enumerate(KERNELS)
    },
}


def candidates(case: Case) -> Iterator[tuple[str, Callable[[], object]]]:
    """Those that fit the case. Each is checked."""
    view, run_parts = case.view(make_input(case)), context.load_parts(context.VIEW)
    expected, out = view.copy(), np.empty(view.shape, view.dtype)
    for name, its_context in CONTEXTS.items():

        def call(its_context: context.Context = its_context) -> object:
            return run_parts(its_context, context.VIEW, view, out, unchanged, ())

        out.fill(0)
        if call() is not None:
            assert np.array_equal(out, expected), (case, name)
            yield name, call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--megabytes", type=int, default=50, help="the largest case")
    options = parser.parse_args()
    restride.set_num_threads(1)
    losses = []
    for case in random_suite(options.seed, options.count, options.megabytes * 10**6):
        seconds = time_in_turns(dict(candidates(case)), budget=0.02)
        chosen, fastest = seconds.pop("chosen"), min(seconds, key=seconds.__getitem__)
        losses.append(max(chosen / seconds[fastest], 1))
        if losses[-1] > 1.2:
            decisions = str(restride.explain(case.view(np.empty(case.shape, case.dtype)))).splitlines()
            taken = "; ".join(line[13:] for line in decisions if line.startswith(("kernel", "stores")))
            print(f"{losses[-1]:.2f} {case.name} {case.nbytes / 1e6:.1f} MB: {fastest} beats {taken}", flush=True)
    within = sum(loss <= 1.1 for loss in losses) / len(losses)
    print(f"over the fastest: mean {statistics.geometric_mean(losses):.3f}, worst {max(losses):.2f}")
    print(f"{within:.0%} of {len(losses)} cases are within a tenth of it")


if __name__ == "__main__":
    main()
