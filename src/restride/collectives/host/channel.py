"""One rank's end of a group: it runs call specs on dense arrays, watches the other ranks, and closes on any fault."""

import json
import os
import platform
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from restride.arrays.dtypes import has_gaps
from restride.caches import BOUND
from restride.collectives import tuning
from restride.collectives.errors import CollectiveError, lateness, out_of_step
from restride.collectives.host import barrier, single_copy
from restride.collectives.host.algorithms import collective
from restride.collectives.host.barrier import FUTEX_CALLS, load_barrier
from restride.collectives.host.kernels import call_spec
from restride.collectives.host.segment import Segment
from restride.collectives.host.single_copy import faster_threshold
from restride.collectives.host.structs import (
    BROKEN,
    IDLE,
    MAX_RANKS,
    REFUSALS,
    RUNNING,
    WAITS,
    WITHDRAWN,
    ChannelState,
    SlotHeader,
    new_struct,
)
from restride.collectives.host.windows import Windows
from restride.collectives.signature import KINDS, RECV, SEND, CallSignature, mismatch
from restride.jit.target import host_target
from restride.runtime.native.arrays import connect_torch
from restride.system import IS_LINUX, at_fork, cpu_quotas

_NO_DATA = np.empty(0, np.uint8)
_DYING_SECONDS = 1.5

# `pack(address, start, nbytes)` copies bytes `start` to `start + nbytes` of a strided array, counted in C order, to the
# address. One that unpacks copies them from there.
Packer = Callable[[int, int, int], None]

_channels: "weakref.WeakSet[Channel]" = weakref.WeakSet()


def require_supported_system() -> None:
    if not IS_LINUX or platform.machine() not in FUTEX_CALLS:
        raise NotImplementedError(
            f"restride's collectives need Linux on one of {', '.join(FUTEX_CALLS)}: "
            f"this is {sys.platform} on {platform.machine()}"
        )


class Channel:
    """`labels[rank]` is the number by which error messages name that rank."""

    def __init__(self, name: str, rank: int, labels: Sequence[int], timeout: float) -> None:
        require_supported_system()
        self.rank, self.world_size, self.labels, self.timeout = rank, len(labels), labels, timeout
        # A caller whose timeout changes replaces this. It is called only once a wait is long, so it may be slow.
        self.current_timeout: Callable[[], float] = lambda: self.timeout
        # `lock` is held for a collective, and `mail_lock` to advance sends and recvs. Take `lock` first.
        self.lock, self.mail_lock = threading.RLock(), threading.RLock()
        # Keeps the segment open for a thread that only looks for lost ranks. It cannot wait for `lock`: a call that
        # holds that may itself be waiting, in the CUDA driver, for a kernel that only this thread can release.
        self._segment_lock = threading.RLock()
        self.call_specs: dict[Any, dict[np.dtype, np.ndarray]] = {}
        # The running call's strided arrays: key 2r packs what goes to rank r, and 2r + 1 unpacks what comes from it.
        self.packers: dict[int, Packer] = {}
        self.on_close: list[Callable[[], None]] = []
        self._closed_because: str | None = None
        self._waiting_since = (0, 0.0)
        self.segment = Segment(name, rank, labels)
        self.state, memory = new_struct(ChannelState)
        self.state.update(barrier=load_barrier(host_target()))
        # The builtin `algorithms.collective`. Its caller holds the lock, and passes any exception to `after_error`.
        self.attempt = MethodType(barrier.load_builtin(collective), memory)
        _channels.add(self)
        try:
            self.segment.join(timeout)
            self._fill_state()
            if can_all_run_at_once(self.exchange(own_limits())):
                self.state.spins = tuning.SPINS
            self.has_single_copy = self.world_size > 1 and single_copy.probe_peers(
                self.state, self._token, self.exchange
            )
            if self.has_single_copy:
                self.state.single_copy_bytes = faster_threshold(self.state, self.run)
                self.state.single_copy_move_bytes = tuning.SINGLE_COPY_MOVE_BYTES
        except BaseException as error:
            self.abandon(error)
            raise

    def run(self, call_spec: np.ndarray, *arrays: Any, may_postpone: bool = False) -> bool | None:
        """Run a call on arrays whose sizes are checked. Gives None if the builtin declines, as for strided ones.

        With `may_postpone`, gives False if another rank is late. The same call must then be this rank's next.
        """
        with self.lock:
            try:
                result = self.attempt(call_spec, may_postpone, *arrays)
            except BaseException as error:
                self.after_error(error)
                raise
            if result is None:
                self.require_ready()
                return None
            return result is not False

    def remember(self, key: Hashable, dtype: np.dtype, call_spec: np.ndarray) -> np.ndarray:
        """Let `attempt` take `key` in place of the call spec, for dense arrays of this dtype."""
        connect_torch()
        if not has_gaps(dtype):
            self.call_specs.setdefault(key, {}).setdefault(dtype, call_spec)
        if len(self.call_specs) > BOUND:
            del self.call_specs[next(iter(self.call_specs))]  # a norm has a key for each eps
        return call_spec

    def barrier(self, may_postpone: bool = False) -> bool:
        return bool(self.run(call_spec("barrier", self.world_size), _NO_DATA, _NO_DATA, may_postpone=may_postpone))

    def exchange(self, message: bytes) -> list[bytes]:
        """Every rank's message. Their lengths may differ."""
        with self.lock:
            spec, lengths = call_spec("exchange", self.world_size), np.empty(self.world_size, np.int64)
            self.run(spec, np.array([len(message)], np.int64).view(np.uint8), lengths.view(np.uint8))
            rows = np.zeros((self.world_size, lengths.max()), np.uint8)
            rows[self.rank, : len(message)] = np.frombuffer(message, np.uint8)
            self.run(spec, rows[self.rank], rows)
        return [row[:length].tobytes() for row, length in zip(rows, lengths)]

    def together(self, step: Callable[[], bytes], failure: type[Exception], complaint: str) -> list[bytes]:
        """Every rank's result of `step`. If it raises `failure` on one, all raise."""
        try:
            message = b"+" + step()
        except failure as error:
            message = f"-{self.segment.name_ranks([self.rank])} {complaint}: {error}".encode()
        messages = self.exchange(message)
        for message in messages:
            if message.startswith(b"-"):
                raise CollectiveError(message[1:].decode())
        return [message[1:] for message in messages]

    def gone_ranks(self) -> list[int]:
        with self._segment_lock:
            self.require_open()
            return self.segment.gone_ranks()

    def losses(self) -> str:
        """What became of the other ranks that have died, failed or left. Empty if none has."""
        with self._segment_lock:
            return self.segment.explain(self.gone_ranks())

    @property
    def is_open(self) -> bool:
        return self._closed_because is None

    def require_open(self) -> None:
        if self._closed_because is not None:
            raise CollectiveError(f"the group is closed: {self._closed_because}")

    def require_ready(self) -> None:
        """Needs the lock."""
        self.require_open()
        if self.state.status != IDLE:
            raise RuntimeError("a signal handler used a group whose call it interrupted: expected at most close()")

    def after_error(self, error: BaseException) -> None:
        """Close if `error` has left this rank out of step with the others."""
        if self.state.status == BROKEN or isinstance(error, CollectiveError):
            self.abandon(error)

    def after_failed_call(self, error: BaseException) -> None:
        """`after_error`, once for a whole collective. If that leaves the group open, the call was refused."""
        self.after_error(error)
        self.count_refusal()

    def count_refusal(self) -> None:
        """This rank skips a collective. Its next one succeeds only if all the others skip this one too."""
        with self.lock:
            # A call that is refused while another is running came from a signal handler, and does not count.
            if self.is_open and self.state.status == IDLE:
                self.state.refusals += 1
                self.segment.words(REFUSALS.offset(rank=self.rank), 1)[0] = self.state.refusals

    def abandon(self, error: BaseException) -> None:
        with suppress(CollectiveError):  # what closing finds must not hide `error`
            self.close(self._reason(error))

    def close(self, failure: str | None = None) -> None:
        if self._closed_because is None:
            # Set before taking the lock, so that a thread that holds it and is waiting for a rank gives up.
            self._closed_because = failure or "close() was called"
        self.state.closed = 1
        with self.lock, self.mail_lock:
            with self._segment_lock:
                self.segment.leave(failure)
            if self.state.status == BROKEN and self.segment.memory.size:
                # Otherwise a late rank would see this rank's flag, and pass the barrier alone.
                self._header(self.rank).call = WITHDRAWN
            if self.state.status != RUNNING:
                self.segment.memory = np.empty(0, np.uint8)
            with ExitStack() as callbacks:  # runs them all, even if one raises
                while self.on_close:
                    callbacks.callback(self.on_close.pop(0))

    def _disown(self) -> None:
        self._closed_because = "it belongs to the process that this one was forked from"
        self.state.closed, self.state.status = 1, IDLE
        for lock in (self.lock, self.mail_lock, self._segment_lock):
            lock._at_fork_reinit()  # type: ignore[attr-defined]
        self.on_close.clear()
        self.segment.disown()

    def _fill_state(self) -> None:
        segment, slots, address = self.segment, self.segment.slots, self.segment.memory.ctypes.data
        self.windows, self._token = Windows(segment, self.state), single_copy.new_token()
        self._scratch = np.empty((self.world_size, max(segment.chunk_bytes, tuning.SINGLE_COPY_CHUNK_BYTES)), np.uint8)
        self._callbacks = {
            name: getattr(self, f"_{name}") for name in ("inspect", "refuse_read", "refuse_sizes", "move")
        }
        self.state.update(
            **{name: id(callback) for name, callback in self._callbacks.items()},
            rank=self.rank,
            world_size=self.world_size,
            chunk_bytes=segment.chunk_bytes,
            spins=tuning.CROWDED_SPINS,
            segment=address,
            descriptor=segment.descriptor,
            slots=address + slots.start,
            sender_stride=slots.offset(sender=1, parity=0) - slots.start,
            parity_stride=slots.offset(sender=0, parity=1) - slots.start,
            call_specs=id(self.call_specs),
            single_copy_bytes=tuning.NEVER,
            single_copy_move_bytes=tuning.NEVER,
            single_copy_chunk_bytes=tuning.SINGLE_COPY_CHUNK_BYTES,
            window_bytes=tuning.WINDOW_BYTES if self.world_size > 1 else tuning.NEVER,
            scratch=self._scratch.ctypes.data,
        )

    def _header(self, sender: int) -> SlotHeader:
        memory = self.segment.memory
        return SlotHeader(
            memory.ctypes.data + self.segment.slots.offset(sender=sender, parity=self.state.step & 1), memory
        )

    def _inspect(self) -> None:
        """Generated code calls this when a wait is long or the calls differ. Returning means: go on."""
        self.require_open()
        segment, step, now = self.segment, self.state.step, time.monotonic()
        # Read these before the headers: once all have arrived, a rank may leave or have its next call refused.
        gone, refusals = segment.gone_ranks(), segment.words(REFUSALS.start, self.world_size).tolist()
        headers = list(map(self._header, range(self.world_size)))
        late = [rank for rank, header in enumerate(headers) if header.step != step]
        made = [CallSignature(*(getattr(header, name) for name in CallSignature._fields)) for header in headers]
        if not late:
            if withdrawn := [rank for rank, call in enumerate(made) if call.call == WITHDRAWN]:
                raise CollectiveError(segment.explain(withdrawn))
            if len(set(made)) > 1:
                raise CollectiveError(mismatch(dict(zip(self.labels, made))))
            return
        if gone:
            raise CollectiveError(segment.explain(gone))
        if skipping := [rank for rank in late if refusals[rank] > refusals[self.rank]]:
            raise CollectiveError(out_of_step({self.labels[rank]: refusals[rank] for rank in (self.rank, *skipping)}))
        complaint = find_deadlock(segment, self.state, made[self.rank], late)
        if complaint and all(headers[rank].step != step for rank in late):
            raise CollectiveError(complaint)
        if self._waiting_since[0] != step:
            self._waiting_since = (step, now)
        if now - self._waiting_since[1] >= (timeout := self.current_timeout()):
            raise CollectiveError(lateness([self.labels[rank] for rank in late], timeout))

    def _refuse_read(self, rank: int, errno: int, *_: int) -> NoReturn:
        self.require_open()
        # A dying process's memory becomes unreadable before its file lock goes. Wait, so as to report its death.
        deadline = time.monotonic() + _DYING_SECONDS
        while not (gone := self.segment.gone_ranks()) and time.monotonic() < deadline:
            time.sleep(tuning.SLEEP_SECONDS)
        reader, owner = (self.segment.name_ranks([each]) for each in (self.rank, rank))
        cause = os.strerror(errno) if errno else "it is not all there"
        raise CollectiveError(self.segment.explain(gone) or f"{reader} cannot read the array of {owner}: {cause}")

    def _refuse_sizes(self, sender: int, receiver: int, sent: int, expected: int) -> NoReturn:
        raise CollectiveError(
            f"the ranks disagree: rank {self.labels[sender]} sends {sent} elements to rank {self.labels[receiver]}, "
            f"which expects {expected}"
        )

    def _move(self, key: int, place: int, start: int, nbytes: int) -> None:
        self.packers[key](place, start, nbytes)

    def _reason(self, error: BaseException) -> str:
        own = self.segment.name_ranks([self.rank])
        if self._closed_because is not None:
            return f"{own} left the group"
        return str(error) if isinstance(error, CollectiveError) else f"{own} was stopped by {type(error).__name__}"


def _disown_all() -> None:
    for channel in list(_channels):
        channel._disown()


at_fork(after_in_child=_disown_all)


# --- Whether ranks may spin. With too few CPUs, a spinning rank takes the CPU from the rank that it waits for.


def own_limits() -> bytes:
    """What a rank tells the others: the cores that it may run on, and its quotas."""
    return json.dumps([sorted(os.sched_getaffinity(0)), cpu_quotas()]).encode()


def can_all_run_at_once(limits: Sequence[bytes]) -> bool:
    """Ranks may share one container and its quota, or each have their own."""
    cores, quotas = zip(*map(json.loads, limits))
    ranks_under = Counter(key for its_quotas in quotas for key in its_quotas)
    has_time = all(cpus >= ranks_under[key] for its_quotas in quotas for key, cpus in its_quotas.items())
    return has_time and len(set().union(*cores)) >= len(limits)


# --- Detecting deadlock, as when two ranks both send first.
#
# A rank that has waited long in a send or a recv publishes that call, and how many messages it has finished with each
# rank. While its peer's count is the same, the peer has not answered. A blocked rank follows these records to find all
# ranks that wait for it, directly or through others. If it waits for one of them, that is a cycle.


def publish_wait(segment: Segment, state: ChannelState, kind: int, peer: int) -> None:
    row = segment.words(WAITS.offset(rank=state.rank, word=0), 1 + MAX_RANKS)
    row[1:] = list(state.finished)  # type: ignore[call-overload]
    # Written last, and atomically. While this word is current the rank is blocked, so the counts above are stable.
    row[0] = state.finished[peer] << 16 | peer << 8 | kind


def find_deadlock(segment: Segment, state: ChannelState, own: CallSignature, awaited: Sequence[int]) -> str | None:
    """The complaint, if this rank's blocking call waits for a rank that is stuck behind it.

    The caller must then see that it is still waiting: that rank may have answered just before it got stuck.
    """
    rows = segment.words(WAITS.start, MAX_RANKS * (1 + MAX_RANKS)).reshape(MAX_RANKS, -1)
    words = rows[: state.world_size, 0].tolist()
    # Each stuck rank's kind of call and peer, and how it came to be stuck.
    stuck = [(state.rank, own.call, awaited[0], f"{segment.name_ranks([state.rank])} called {own}")]
    for blocker, blocked_in, its_peer, account in stuck:
        for rank, word in enumerate(words):
            kind, peer, count = word & 0xFF, word >> 8 & 0xFF, word >> 16
            finished = state.finished[rank] if blocker == state.rank else rows[blocker, 1 + rank]
            is_answered = count != finished or (its_peer == rank and {kind, blocked_in} == {SEND, RECV})
            if word and peer == blocker and not is_answered and all(rank != seen for seen, *_ in stuck):
                towards = f"{'to' if kind == SEND else 'from'} {segment.name_ranks([peer])}"
                longer = f"{account}, but {segment.name_ranks([rank])} called {KINDS[kind]} {towards}"
                if rank in awaited:
                    return f"the ranks disagree, and wait for each other: {longer}"
                stuck.append((rank, kind, peer, longer))
    return None
