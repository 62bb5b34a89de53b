"""Running a function of a test module as several ranks, each a real process."""

import contextlib
import functools
import multiprocessing
import os
import runpy
import time
import traceback
import uuid
from typing import NamedTuple

import restride

# Generous, because the machine may be busy. No passing test waits for it.
PATIENCE = 120.0

_context = multiprocessing.get_context("forkserver")
# Imported once, in the server that the ranks are forked from.
_context.set_forkserver_preload(
    [
        "pytest",
        "ml_dtypes",
        "restride.collectives",
        "restride.torch.distributed",
        "torch.distributed.fsdp",
        "torch._dynamo",
    ]
)


class Rank(NamedTuple):
    """What a test's function is given. `meet` is a barrier that does not depend on restride."""

    rank: int
    world_size: int
    name: str
    barrier: object

    def group(self, timeout=PATIENCE):
        return restride.Group(self.name, self.rank, self.world_size, timeout)

    def meet(self):
        self.barrier.wait(PATIENCE)


def _serve(path, function, me, arguments, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    try:
        pipe.send((True, runpy.run_path(path)[function](me, *arguments)))
    except BaseException:
        pipe.send((False, f"rank {me.rank}: {traceback.format_exc()}"))


class Ranks(NamedTuple):
    name: str
    processes: list
    pipes: list

    def results(self):
        """What each rank returned, or its exit code if it died. A rank that raised fails the test."""
        deadline, outcomes = time.monotonic() + 2 * PATIENCE, []
        for process, pipe in zip(self.processes, self.pipes):
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                outcomes.append((False, f"{process.name} hangs"))
                continue
            try:
                outcomes.append(pipe.recv())
            except EOFError:
                process.join(PATIENCE)
                outcomes.append((True, process.exitcode))
        failures = [text for succeeded, text in outcomes if not succeeded]
        assert not failures, "\n".join(failures)
        return [result for _, result in outcomes]


@contextlib.contextmanager
def started(function, world_size, *arguments, name=None, only=None):
    """Start `function(me, *arguments)` for every rank, or for those in `only`."""
    name, ranks = name or f"test {uuid.uuid4()}", range(world_size) if only is None else only
    barrier, running = _context.Barrier(len(ranks)), Ranks(name, [], [])
    start = functools.partial(_context.Process, target=_serve)
    try:
        for rank in ranks:
            ours, theirs = _context.Pipe(duplex=False)
            me = Rank(rank, world_size, name, barrier)
            process = start(args=(function.__code__.co_filename, function.__name__, me, arguments, theirs))
            process.start()
            theirs.close()
            running.processes.append(process)
            running.pipes.append(ours)
        yield running
    finally:
        for process in running.processes:
            process.kill()
            process.join()


def run_ranks(function, world_size, *arguments, **options):
    with started(function, world_size, *arguments, **options) as running:
        return running.results()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
