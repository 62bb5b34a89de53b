"""A few cases of each command of `python -m stress`, so that they keep working. test_leaks.py has the one for leaks."""

import os
import signal

import numpy as np
import pytest

from stress import caches, gguf_mutations, mutations, operations, parsers, torch_mutations
from stress.capped import BYTES, run_capped
from stress.copies import KINDS, Draw, Types


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_copy(name):
    """The kind's check holds the assertions."""
    KINDS[name].check(Draw(0, 0), Types(*map(np.dtype, ("V4", "u1", "f4")), "f4"))


@pytest.mark.parametrize(
    ("command", "options", "printed"),
    [
        (operations.operations, {"count": 10, "variants": 2}, "10 passed"),
        (operations.large, {"count": 1}, "1 passed"),
        (parsers.parsers, {"count": 100}, "100 passed"),
        (mutations.checkpoints, {"count": 20}, "20 passed"),
        (gguf_mutations.gguf, {"count": 20}, "20 passed"),
        (torch_mutations.pickles, {"count": 40}, "40 passed"),
        (mutations.programs, {"count": 10}, "10 passed"),
        (caches.shapes, {"count": 10}, "10 shapes"),
        (caches.cache, {"processes": 2, "rounds": 1}, "1 passed"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_short_run(command, options, printed, capsys):
    command(**options)
    assert printed in capsys.readouterr().out


def test_a_case_that_raises_dies_or_meets_a_cap_is_reported_and_the_rest_still_run():
    cases = [
        lambda: 1 / 0,
        lambda: os._exit(3),
        lambda: bytes(2 * BYTES),
        # Stands for the timer running out, without the wait.
        lambda: signal.raise_signal(signal.SIGALRM),
        lambda: signal.getitimer(signal.ITIMER_REAL)[0] > 0,
    ]
    outcomes, failures = run_capped(lambda seed: cases[seed](), range(len(cases)))
    assert outcomes == {True: 1} and list(failures) == [0, 1, 2, 3]
    for failure, words in zip(failures.values(), ["ZeroDivisionError", "exited with 3", "MemoryError", "took over"]):
        assert words in failure
