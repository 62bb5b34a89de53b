"""Random calls on the CPU, in rounds that each have an instruction set, a tuning, a thread count and dtypes."""

import itertools
import random
import traceback
from collections import Counter

import numpy as np

import restride

from stress.copies import KINDS, Draw, Types, same_place_in
from support.configure import CPU_LEVELS, TUNINGS, configured
from support.guarded import Placement

_CASES_IN_A_ROUND = 1000


def operations(count: int = 200_000, first_seed: int = 0, variants: int = 20):
    """`count` calls between guard pages: views, casts, indices, pads, joins, swizzles and quantisation.

    Compiling a kernel takes as long as 50 calls, so each case runs in `--variants` placements that mostly share theirs.
    """
    passed, failed_seeds = Counter(), []
    for number, seeds in itertools.groupby(itertools.count(first_seed), lambda seed: seed // _CASES_IN_A_ROUND):
        generator = random.Random(f"round {number}")
        level, tuning = generator.choice(CPU_LEVELS), generator.choice(list(TUNINGS))
        thread_count, types = generator.choice([1, 1, 1, 2, 3]), Types.draw(generator)
        # A crash leaves no seed, only this line.
        print(f"round {number}: {level}, {tuning}, {thread_count} threads, {', '.join(map(str, types))}", flush=True)
        # With the usual limit, all but the first rounds would make do with the kernels that are loaded.
        with configured(level, TUNINGS[tuning] | {"max_kernels": 1 << 30}, thread_count):
            for seed in seeds:
                try:
                    passed.update(_one_case(seed, types, variants))
                except Exception:
                    print(f"{traceback.format_exc()}repeat with --first-seed {seed} --count 1", flush=True)
                    failed_seeds.append(seed)
                if is_done := passed.total() + len(failed_seeds) >= count:
                    break
        print(f"{passed.total()} passed with {restride.cache_info().kernels} kernels: {dict(passed)}", flush=True)
        if is_done:
            break
    assert not failed_seeds, f"these seeds failed: {failed_seeds}"


def _one_case(seed, types, variants):
    (name,) = random.Random(f"kind {seed}").choices(list(KINDS), [kind.weight for kind in KINDS.values()])
    kind = KINDS[name]
    for variant in range(variants):
        kind.check(Draw(seed, variant), types)
    return {name: variants * kind.calls}


def large(count: int = 1000, first_seed: int = 0):
    """Permutations of 2 to 40 MB with the machine's own tuning: these are peeled and streamed."""
    for seed in range(first_seed, first_seed + count):
        generator = random.Random(seed)
        dtype, rank = np.dtype(f"V{generator.choice([1, 2, 3, 4, 8, 16])}"), generator.randint(2, 5)
        shape = [generator.choice([3, 7, 32, 64, 100, 256, 1024, generator.randint(2, 3000)]) for _ in range(rank)]
        while not 2e6 < (nbytes := np.prod(shape, dtype=float) * dtype.itemsize) < 40e6:
            dim = generator.randrange(rank)
            shape[dim] = shape[dim] * 4 if nbytes <= 2e6 else max(shape[dim] // 2, 2)
        view = np.empty(shape, dtype).transpose(generator.sample(range(rank), rank))
        source, out = (
            Placement(view.shape, strides, generator.random() < 0.5, slack).build(dtype, seed)
            for strides, slack in zip(
                (view.strides, np.empty(view.shape, dtype).strides), generator.choices([0, 0, 16, 48, 5], k=2)
            )
        )
        before = out[1].copy()
        with configured(generator.choice(CPU_LEVELS), thread_count=generator.choice([1, 2, 3])):
            restride.copyto(out[0], source[0])
        np.copyto(same_place_in(before, *out), source[0])
        assert np.array_equal(out[1], before), f"repeat with --first-seed {seed} --count 1"
    print(f"{count} passed")
