"""A group's shared memory: how ranks find it, and how they learn that one of them has gone.

The first rank to arrive makes the file and the last one unlinks it. Each rank holds a lock on one byte of it, which the
kernel drops however the process ends. So a file without locks is a crash's leftover, and is replaced.
"""

import contextlib
import hashlib
import mmap
import os
import stat
import struct
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from restride.collectives import tuning
from restride.collectives.errors import CollectiveError, name_ranks
from restride.collectives.host import structs
from restride.collectives.host.structs import (
    ABSENT,
    FAILED,
    JOINED,
    LEFT,
    MAX_RANKS,
    NOTE_BYTES,
    NOTES,
    PARAMETERS,
    STATES,
)
from restride.jit.structs import WORD

FOLDER = Path("/dev/shm")

# The byte whose lock a rank holds while it changes who is in the group. Bytes before it belong to the ranks.
_MEMBERSHIP_BYTE = MAX_RANKS
# struct flock: type, whence, start, length, pid.
_FLOCK = struct.Struct("@hhqqi4x")
# Linux's numbers. This module is also imported where Python's `fcntl` lacks them, or is absent.
F_OFD_GETLK, F_OFD_SETLK, F_WRLCK, F_UNLCK = 36, 37, 1, 2
_POLL_SECONDS = 0.002


def path_for(name: str) -> Path:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
    return FOLDER / f"restride-{os.geteuid()}-{digest}"


def set_lock(descriptor: int, byte: int, kind: int = F_WRLCK) -> bool:
    """The lock belongs to this opening of the file, and lasts until its last descriptor and mapping have gone."""
    try:
        _lock_command(descriptor, F_OFD_SETLK, kind, byte, 1)
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(descriptor: int, byte: int, count: int = 1) -> bool:
    """Whether another opening of the file has a lock on any of these bytes."""
    return _lock_command(descriptor, F_OFD_GETLK, F_WRLCK, byte, count) != F_UNLCK


def _lock_command(descriptor: int, command: int, kind: int, byte: int, count: int) -> int:
    """Gives the kind of lock in the system's answer."""
    from fcntl import fcntl

    return int(_FLOCK.unpack(fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, byte, count, 0)))[0])


class Segment:
    """One rank's hold on the segment. `labels` are the numbers by which error messages name the ranks."""

    def __init__(self, name: str, rank: int, labels: Sequence[int]) -> None:
        self._path, self._rank, self._labels = path_for(name), rank, labels
        # Two openings of the file, one for locks and one for mappings: a mapping keeps its opening alive, locks
        # included, even in a child.
        self.descriptor = self.mappable = -1
        self._is_member = False
        self.chunk_bytes = tuning.CHUNK_BYTES
        self.slots = structs.slots(len(labels), self.chunk_bytes)
        self.rings = structs.rings(len(labels), self.chunk_bytes)
        self.memory: np.ndarray = np.empty(0, np.uint8)

    def join(self, timeout: float) -> None:
        """Return once every rank has joined. The caller must `leave` if this raises."""
        deadline = time.monotonic() + timeout
        try:
            while not self._try_to_enter():
                if time.monotonic() > deadline:
                    raise CollectiveError(f"another process kept {self._path} locked for the timeout of {timeout:g} s")
                time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise CollectiveError(
                f"cannot set up {self.rings.stop} bytes of shared memory in {self._path}: {error.strerror}"
            ) from error
        while True:
            # Look for gone ranks first: once all have joined, a rank may leave without that being an error.
            gone, absent = self.gone_ranks(), self._absent_ranks()
            if not absent:
                return
            if gone:
                raise CollectiveError(self.explain(gone))
            if time.monotonic() > deadline:
                raise CollectiveError(f"{self.name_ranks(absent)} did not join within the timeout of {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def leave(self, failure: str | None) -> None:
        """Tell the others why, and let go of the file. The memory stays mapped."""
        if self._is_member:
            self._is_member = False
            if failure is not None:
                note = failure.encode(errors="replace")[: NOTE_BYTES - 1]
                self.memory[NOTES.offset(rank=self._rank) :][: len(note)] = np.frombuffer(note, np.uint8)
            self._set_state(LEFT if failure is None else FAILED)
            # If another rank holds this lock, it will see this rank's state, and remove the file itself.
            if set_lock(self.descriptor, _MEMBERSHIP_BYTE):
                self._unlink()
        self.disown()

    def disown(self) -> None:
        """Close the file silently, as a forked child must: its copy of the lock would hide its parent's death."""
        descriptors = {self.descriptor, self.mappable} - {-1}
        self.descriptor, self.mappable, self._is_member = -1, -1, False
        for descriptor in descriptors:
            os.close(descriptor)

    def gone_ranks(self) -> list[int]:
        """The other ranks that joined, and have since left, failed or died."""
        return [
            rank
            for rank, state in enumerate(self._states())
            if state != ABSENT
            and not (self._is_member and rank == self._rank)
            and (state != JOINED or not is_locked(self.descriptor, rank))
        ]

    def has_left(self, rank: int) -> bool:
        """Whether the rank closed the group normally, rather than failed or died."""
        return self._states()[rank] == LEFT

    def explain(self, gone: Sequence[int]) -> str:
        """An error message about the ranks in `gone`. For a rank that failed, it repeats the cause that it noted."""
        reasons = []
        for rank in gone:
            note = self.memory[NOTES.offset(rank=rank) :][:NOTE_BYTES].tobytes().partition(b"\0")[0]
            own = {JOINED: "died", LEFT: "left the group"}.get(self._states()[rank])
            reasons += [f"{self.name_ranks([rank])} {own}"] if own else note.decode(errors="replace").split("; ")
        return "; ".join(dict.fromkeys(reasons))

    def name_ranks(self, ranks: Sequence[int]) -> str:
        return name_ranks([self._labels[rank] for rank in ranks])

    def words(self, offset: int, count: int) -> np.ndarray:
        return self.memory[offset : offset + count * WORD].view(np.int64)

    def _try_to_enter(self) -> bool:
        self.disown()
        self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        status = os.fstat(self.descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & 0o077 or not stat.S_ISREG(status.st_mode):
            raise CollectiveError(f"{self._path} is not private to this user: remove it, or choose another name")
        if not set_lock(self.descriptor, _MEMBERSHIP_BYTE) or os.fstat(self.descriptor).st_nlink == 0:
            return False

        parameters = [structs.FORMAT, len(self._labels), self.chunk_bytes]
        if os.fstat(self.descriptor).st_size == 0:
            self._create(parameters)
        elif not is_locked(self.descriptor, 0, MAX_RANKS):
            self._unlink()
            return False
        else:
            self._map()
            if self.gone_ranks():
                # The ranks that are still in it are about to fail.
                self._unlink()
                return False
        self._check_parameters(parameters)
        if not set_lock(self.descriptor, self._rank):
            raise CollectiveError(f"{self.name_ranks([self._rank])} has already joined: expected one process for each")
        self._is_member = True
        if self._absent_ranks() == [self._rank]:
            self._unlink()
        self._set_state(JOINED)
        set_lock(self.descriptor, _MEMBERSHIP_BYTE, F_UNLCK)
        return True

    def _create(self, parameters: list[int]) -> None:
        try:
            # Reserve the pages now. If /dev/shm filled up later, touching one would raise SIGBUS.
            os.posix_fallocate(self.descriptor, 0, self.rings.stop)
            self._map()
        except BaseException:
            self._unlink()
            raise
        self.words(0, len(parameters))[:] = parameters

    def _map(self) -> None:
        self.mappable = os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        self.memory = np.frombuffer(mmap.mmap(self.mappable, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE), np.uint8)

    def _check_parameters(self, parameters: list[int]) -> None:
        format, world_size, chunk_bytes = self.words(0, len(PARAMETERS)).tolist()
        if [format, world_size, chunk_bytes] == parameters:
            return
        own = self.name_ranks([self._rank])
        if world_size == len(self._labels) or format != structs.FORMAT:
            raise CollectiveError(f"{own} runs another version of restride than the ranks before it")
        failure = f"the ranks disagree: {own} has world_size={len(self._labels)}, those before it {world_size}"
        # Note the failure under the number of a rank that the others are waiting for, so that they raise it too.
        self._rank = self._states().index(ABSENT)
        self._is_member = True
        raise CollectiveError(failure)

    def _unlink(self) -> None:
        """Needs the lock on `_MEMBERSHIP_BYTE`. If this file is already unlinked, another group may have its path."""
        if os.fstat(self.descriptor).st_nlink:
            with contextlib.suppress(FileNotFoundError):
                self._path.unlink()

    def _states(self) -> list[int]:
        """ABSENT, JOINED, LEFT or FAILED, for all `MAX_RANKS` ranks whatever the size of the group."""
        states: list[int] = self.words(STATES.start, MAX_RANKS).tolist()
        return states

    def _set_state(self, state: int) -> None:
        self.words(STATES.offset(rank=self._rank), 1)[0] = state

    def _absent_ranks(self) -> list[int]:
        return [rank for rank, state in enumerate(self._states()[: len(self._labels)]) if state == ABSENT]
