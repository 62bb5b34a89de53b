"""Reading another rank's memory with process_vm_readv. Nothing here changes what the system allows.

A pid may be reused once its process has died, so a read has two guards. Just before it, the rank must still hold its
lock on the segment, which the kernel drops before it frees the pid. And the same system call first reads the rank's
token, which no child inherits: in any other process that read fails or gives another value, and the call raises.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import struct
from collections.abc import Callable
from time import perf_counter

import numpy as np

from restride.collectives import tuning
from restride.collectives.host.barrier import call_python, errno, fcntl, process_vm_readv
from restride.collectives.host.kernels import call_spec
from restride.collectives.host.segment import F_OFD_GETLK, F_UNLCK, F_WRLCK
from restride.collectives.host.structs import JOINED, STATES, ChannelState
from restride.jit.native import address, atomic_load, local, local_words
from restride.jit.structs import WORD, Int32, Struct

# The kernel moves under 2 GB in one call.
_MOST_BYTES = 1 << 30
_MADV_WIPEONFORK = 18
_STATES = STATES.start
# A rank's pid, its token's address and value, and the device and inode of its namespace of pids.
_IDENTITY = struct.Struct("3q2Q")


class _Flock(Struct):
    """`struct flock`. Its first two fields are shorts, and the second is always 0."""

    kind: Int32
    start: int
    length: int
    pid: Int32


def new_token() -> np.ndarray:
    """A random word that identifies this process. It is 0, which rules single copies out, if a fork would copy it."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    token = np.frombuffer(page, np.int64, 1)
    with contextlib.suppress(OSError):  # before Linux 4.14
        page.madvise(_MADV_WIPEONFORK)
        token[0] = secrets.randbits(62) + 1
    return token


def probe_peers(state: ChannelState, token: np.ndarray, exchange: Callable[[bytes], list[bytes]]) -> bool:
    """Fill in `state.peers`. Gives whether every rank can read every other, which is the same on all of them."""
    namespace = _pid_namespace()
    identities = exchange(_IDENTITY.pack(os.getpid(), token.ctypes.data, int(token[0]), *namespace))
    can_read = any(namespace) and bool(token[0])
    for rank, (pid, token_at, value, *theirs) in enumerate(map(_IDENTITY.unpack, identities)):
        state.peers[rank].update(pid=pid, token_at=token_at, token=value)
        # In another namespace the pid means another process.
        can_read = can_read and tuple(theirs) == namespace and _read_word(pid, token_at) == value
    return all(answer == b"\1" for answer in exchange(bytes([can_read])))


def _pid_namespace() -> tuple[int, int]:
    try:
        status = os.stat("/proc/self/ns/pid")
    except OSError:
        return 0, 0
    return status.st_dev, status.st_ino


def _read_word(pid: int, place: int) -> int:
    """The word at address `place` in process `pid`, or 0 if the system refuses."""
    word = ctypes.c_int64()
    here, there = ((ctypes.c_size_t * 2)(start, WORD) for start in (ctypes.addressof(word), place))
    ctypes.CDLL(None).process_vm_readv(pid, here, ctypes.c_ulong(1), there, ctypes.c_ulong(1), ctypes.c_ulong(0))
    return word.value


def is_member(state: ChannelState, rank: int) -> bool:
    """Whether `rank` is still in the group. Check after reading its array, which it may reuse once it has left."""
    return atomic_load(state.segment + _STATES + rank * WORD) == JOINED


def read_rank(state: ChannelState, rank: int, destination: int, source: int, nbytes: int) -> bool:
    """Copy from the address `source` in another rank's process. If that fails, gives False with an exception set."""
    peer, lock, token, here, there = state.peers[rank], local(_Flock), local_words(1), local_words(4), local_words(4)
    while nbytes > 0:
        lock.kind, lock.start, lock.length, lock.pid = F_WRLCK, rank, 1, 0
        if fcntl(state.descriptor, F_OFD_GETLK, address(lock)) or lock.kind == F_UNLCK:
            return call_python(state.refuse_read, rank, 0, 0, 0)
        token[0], length = 0, min(nbytes, _MOST_BYTES)
        here[0], here[1], here[2], here[3] = address(token), WORD, destination, length
        there[0], there[1], there[2], there[3] = peer.token_at, WORD, source, length
        moved = process_vm_readv(peer.pid, address(here), 2, address(there), 2, 0)
        if moved != WORD + length or token[0] != peer.token or not is_member(state, rank):
            return call_python(state.refuse_read, rank, errno() if moved < 0 else 0, 0, 0)
        destination, source, nbytes = destination + length, source + length, nbytes - length
    return True


def faster_threshold(state: ChannelState, run: Callable[..., object]) -> int:
    """The size from which reductions should take single copies. Every rank calls it, and all get the same."""
    if not tuning.TRIAL_TURNS:
        return tuning.SINGLE_COPY_BYTES
    x = np.zeros(tuning.TRIAL_BYTES // 4, np.float32)
    spec = call_spec("all_reduce", state.world_size, x.dtype, "sum", "auto")
    seconds = np.empty((tuning.TRIAL_TURNS, 2), np.float32)
    for turn in seconds:
        for route, threshold in enumerate((tuning.NEVER, 0)):
            state.single_copy_bytes = threshold
            # Time the second call, which finds the caches as this route leaves them.
            run(spec, x, x)
            start = perf_counter()
            run(spec, x, x)
            turn[route] = perf_counter() - start
    run(spec, seconds, seconds)
    staged, single = seconds.min(0)
    return tuning.SINGLE_COPY_BYTES if single < staged else tuning.NEVER
