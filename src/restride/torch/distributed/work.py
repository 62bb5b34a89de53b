"""Running one group's collectives in order, on the caller's thread where that cannot make it wait."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from restride.collectives import CollectiveError

# `step(may_postpone)` runs a part of a collective and returns True. With `may_postpone` it can return False instead of
# waiting for other ranks, and is then run again on the worker thread.
Step = Callable[[bool], bool]

# Whether torch registers each collective's work, for `wait_tensor` to find. Such calls must pass through its
# dispatcher.
allows_inflight = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input

# At exit, how long the worker gets to notice that its group is closed.
_STOP_SECONDS = 2.0


class Work(dist.Work):
    """`outcome` is None if the collective has already succeeded."""

    def __init__(self, tensors: list[torch.Tensor], outcome: Future[None] | None = None) -> None:
        super().__init__()
        self._tensors, self._outcome = tensors, outcome
        self.handle: Any = None

    def with_handle(self) -> Work:
        """The same work, with a `handle` for C++ to keep.

        If C++ held the Work itself, the Python object with its overrides could be collected meanwhile.
        """
        work = type(self)([])
        vars(work).update(vars(self))
        work.handle = dist.ProcessGroup.send(_HandleMaker(self), [], 0, 0)
        return work

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._outcome is not None:
            try:
                self._outcome.result(timeout.total_seconds() if timeout else None)
            except TimeoutError:
                raise RuntimeError(f"the collective is still running after the wait's timeout of {timeout}") from None
        if self.handle is not None and allows_inflight():
            self.handle.synchronize()  # so that wait_tensor forgets it
        return True

    def is_completed(self) -> bool:
        return self._outcome is None or self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return self._outcome.exception() if self._outcome is not None and self._outcome.done() else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = torch.futures.Future()
        if self._outcome is None:
            future.set_result(self._tensors)
            return future
        # C++ callers such as DDP see an error only if a callback raises it. They take `set_exception` for a value.
        chained = future.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: future.set_result(None))
        return chained


class _HandleMaker(dist.ProcessGroup):
    """A dummy group that turns a Python Work into a C++ one which owns it.

    torch does that only for what a group's override returns.
    """

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._work = work

    def send(self, *_: object) -> Work:
        return self._work


class Runner:
    """An asynchronous call runs at once if the other ranks are there. If not, it and later ones go to a thread."""

    def __init__(self) -> None:
        # Held to run a step on the caller's thread, which only happens while `backlog` is empty.
        self.lock = threading.Lock()
        self.backlog: deque[Future[None]] = deque()
        self._jobs: queue.SimpleQueue[tuple[Iterable[Step], Future[None]] | None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None

    def submit(self, steps: Iterable[Step], tensors: list[torch.Tensor], is_async: bool) -> Work:
        remaining = deque(steps)
        outcome: Future[None]
        if threading.current_thread() is self._worker:
            # From a future's callback, which may well wait for the result.
            for step in remaining:
                step(False)
            return Work(tensors)
        with self.lock:
            try:
                while remaining and not self.backlog and remaining[0](is_async):
                    remaining.popleft()
            except CollectiveError as error:
                if not is_async:
                    raise
                outcome = Future()
                outcome.set_exception(error)
                return Work(tensors, outcome)
            if not remaining:
                return Work(tensors)
            outcome = Future()
            self.backlog.append(outcome)
            self._jobs.put((remaining, outcome))
            if self._worker is None:
                self._worker = threading.Thread(target=self._serve, name="restride-collectives", daemon=True)
                self._worker.start()
        if not is_async:
            outcome.result()
        return Work(tensors, outcome)

    def drain(self) -> None:
        if threading.current_thread() is not self._worker:
            for outcome in list(self.backlog):
                outcome.exception()

    def stop(self) -> None:
        self._jobs.put(None)
        if self._worker is not None and self._worker is not threading.current_thread():
            self._worker.join(_STOP_SECONDS)
        self._worker = None

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._finish(*job)
            # Leave the backlog only after the callbacks have run. A collective that one of them starts then comes
            # before the caller's next, on every rank.
            self.backlog.popleft()
            del job

    def _finish(self, steps: Iterable[Step], outcome: Future[None]) -> None:
        try:
            for step in steps:
                step(False)
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
