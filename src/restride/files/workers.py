"""Running a conversion's tasks on this process's threads, or on an executor whose workers share our file system.

An executor's task may be lost, run twice, or outlive the conversion. So it never opens a file of the result. It either
returns its data, or writes files in a folder that is new for each attempt, and this process moves them into place.
"""

import operator
import os
import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from restride import system
from restride.backends.cpu.threads import get_num_threads
from restride.files import tiles
from restride.files.atomic import scratch_folder
from restride.layout.rounding import ceil_div

# Beside a thread for each core: one that waits for the disk to read, and one that waits for it to write.
WAITING_THREADS = 2
# An executor does not say how many workers it has. This many tasks keep a large cluster busy.
MAX_SUBMITTED = 1024

# Is told of the bytes written so far, and of how many there will be.
Progress = Callable[[int, int], object]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Task(NamedTuple):
    """`compute` may be pickled and run anywhere. `store` takes its result, in this process."""

    compute: Callable[[], Any]
    store: Callable[[Any], object]
    # What it adds to the progress, and what it takes of this process's memory.
    nbytes: int
    memory: int
    # Whether it is stored by the submitting thread, after every such task that was submitted earlier.
    is_ordered: bool = False


class _RunsWhenLoaded:
    """Its pickle is opened by the task itself, so a library that a worker lacks is an error that comes back.

    A Dask worker that cannot unpickle a message shuts down instead, and the conversion would wait for ever.
    """

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (self._compute,)


class Workers:
    def __init__(self, executor: Executor, is_remote: bool, stack: ExitStack, progress: Progress, total: int) -> None:
        self.is_remote, self.total = is_remote, total
        self._executor, self._stack, self._progress, self._done = executor, stack, progress, 0
        self._running: dict[Future[Any], Task] = {}
        self._scratch: dict[Path, Path] = {}
        self._most = MAX_SUBMITTED if is_remote else get_num_threads() + WAITING_THREADS
        # Room for a usual tile on each of up to 64 cores. Cores beyond those help with the tiles that are under way.
        self._room = min(max(self._most * tiles.LONG_RUN_BYTES, tiles.TILE_BYTES), 2 * tiles.TILE_BYTES)

    def submit(self, task: Task) -> None:
        while self._running and (
            len(self._running) > self._most
            or sum(each.memory for each in self._running.values()) + task.memory > self._room
        ):
            self._collect()
        if not self.is_remote and 2 * task.memory > tiles.TILE_BYTES:
            # A large tile spreads itself over the cores. It needs no thread, nor the address space of one.
            self.drain()
            _run(task)
            self._advance(task.nbytes)
        elif self.is_remote:
            self._running[self._executor.submit(pickle.loads, pickle.dumps(_RunsWhenLoaded(task.compute)))] = task
        elif task.is_ordered:
            self._running[self._executor.submit(task.compute)] = task
        else:
            self._running[self._executor.submit(_run, task)] = task

    def submit_files(self, write: Callable[[Path], Iterable[str]], folder: Path, beside: Path, nbytes: int) -> None:
        """Have a worker `write` files in an empty folder and name them. They then move to `folder`."""
        scratch = self.scratch(beside)
        self.submit(Task(partial(_attempt, write, scratch.absolute()), partial(_adopt, scratch, folder), nbytes, 0))

    def drain(self) -> None:
        while self._running:
            self._collect()

    def scratch(self, beside: Path) -> Path:
        """A folder on the file system of `beside`, which is removed before the result moves into place."""
        if beside.parent not in self._scratch:
            self._scratch[beside.parent] = self._stack.enter_context(scratch_folder(beside.parent))
        return self._scratch[beside.parent]

    def abandon(self) -> None:
        futures.wait([future for future in self._running if not future.cancel() and not self.is_remote])

    def _collect(self) -> None:
        waiting = [future for future, task in self._running.items() if not task.is_ordered]
        waiting += [future for future, task in self._running.items() if task.is_ordered][:1]
        for future in futures.wait(waiting, return_when=FIRST_COMPLETED).done:
            if self.is_remote and isinstance(error := future.exception(), ImportError):
                raise OSError(f"a worker failed to import what it needs: {error}")
            task, result = self._running.pop(future), future.result()
            if self.is_remote or task.is_ordered:
                task.store(result)
            self._advance(task.nbytes)

    def _advance(self, nbytes: int) -> None:
        self._done += nbytes
        self._progress(self._done, self.total)


@contextmanager
def working(executor: Executor | None, progress: Progress, total: int) -> Iterator[Workers]:
    """When the block ends, every task has been stored. A given executor stays open."""
    progress(0, total)
    system.keep_freed_memory(3 * tiles.LONG_RUN_BYTES)
    with ExitStack() as stack:
        pool = executor or stack.enter_context(
            ThreadPoolExecutor(get_num_threads() + WAITING_THREADS, "restride-convert")
        )
        workers = Workers(pool, executor is not None, stack, progress, total)
        try:
            yield workers
            workers.drain()
        except (futures.BrokenExecutor, futures.CancelledError) as error:
            raise OSError(f"the executor gave up a task: {error!r}") from None
        finally:
            workers.abandon()


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], nbytes: int) -> list[Result]:
    """Work on the chunks of a tile of `nbytes`, with as many threads as the usual tiles whose room it takes."""
    threads = min(ceil_div(nbytes, tiles.LONG_RUN_BYTES), len(items))
    if threads < 2 or (threads := min(threads, get_num_threads())) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(threads, "restride-chunks") as pool:
        return list(pool.map(function, items))


def _run(task: Task) -> None:
    task.store(task.compute())


def _attempt(write: Callable[[Path], Iterable[str]], scratch: Path) -> tuple[str, list[str]]:
    try:
        (folder := scratch / secrets.token_hex(8)).mkdir()
    except FileNotFoundError:
        raise OSError(f"a worker cannot see {scratch.parent}: expected a file system that all share") from None
    return folder.name, list(write(folder))


def _adopt(scratch: Path, folder: Path, attempt: tuple[str, list[str]]) -> None:
    made, names = attempt
    for name in names:
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        # An empty file that is waiting there has the permissions of the one that it will replace.
        if target.exists():
            os.chmod(scratch / made / name, target.stat().st_mode)
        os.replace(scratch / made / name, target)
