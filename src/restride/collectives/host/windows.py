"""The memory of `Group.empty`. As in MPI, a window is one array for each rank, all of which every rank maps.

Windows extend the group's segment, which has no name any more, so nothing can outlive the ranks. A rank unmaps a window
and frees its own part when its array is dropped. So a call uses a window only if every rank's array is in that one.

A forked child shares the rank's part, so whichever of them drops it last frees it. They can tell, because a lock on
the part's first byte lasts as long as the mapping does, in any process.
"""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Callable

import numpy as np

from restride.arrays.operand import Description, view_memory
from restride.collectives.host.segment import Segment, is_locked, set_lock
from restride.collectives.host.structs import ChannelState, Window
from restride.collectives.signature import BYTE
from restride.jit.native import NULL
from restride.system import libc

MAX_WINDOWS = 4096
# FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE: give the pages back.
_PUNCH_HOLE = 3


def _call_libc(name: str, *words: int) -> int:
    function = libc[name]
    function.restype = ctypes.c_ssize_t
    return int(function(*map(ctypes.c_ssize_t, words)))


class _WindowOwner:
    """The owner of an array's memory."""


class _SegmentFile:
    """A descriptor of the segment that stays open while any window needs it, even after the group has closed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class Windows:
    def __init__(self, segment: Segment, state: ChannelState) -> None:
        self._segment, self._state = segment, state
        self._table = np.zeros((MAX_WINDOWS, len(Window.FIELDS)), np.int64)
        self._end, self._made = segment.rings.stop, 0
        self._file: Callable[[], _SegmentFile | None] = lambda: None
        # The offset and length of each part that this process has dropped, and that a forked relative may still use.
        self._dropped: set[tuple[int, int]] = set()
        state.update(windows=self._table.ctypes.data)

    def add(self, nbytes: int) -> np.ndarray:
        """This rank's bytes of the next window. Every rank calls it with the same size."""
        state, stride = self._state, max(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
        offset, length = self._end + -self._end % mmap.PAGESIZE, stride * state.world_size
        self._end, self._made = offset + length, self._made + 1
        row = int(self._table[:, 1].argmin())
        if self._table[row, 1]:
            raise OSError(errno.EMFILE, f"{MAX_WINDOWS} of the group's shared arrays are in use, which is the limit")
        file, part = self._file() or _SegmentFile(self._segment.mappable), (offset + state.rank * stride, stride)
        self._file = weakref.ref(file)
        _free_unused(file, self._dropped)
        start = _map_with_lock(file, offset, length, locked_byte=part[0])
        owner, own = _WindowOwner(), start + state.rank * stride
        self._table[row] = own, stride, stride, self._made
        release = weakref.finalize(owner, _release, self._table[row], start, length, file, part, self._dropped)
        release.atexit = False
        try:
            # Reserve the pages now. If /dev/shm filled up later, touching one would raise SIGBUS.
            os.posix_fallocate(file.descriptor, *part)
        except BaseException:
            release()
            raise
        state.window_count = int(np.flatnonzero(self._table[:, 1])[-1]) + 1
        return view_memory(own, Description((nbytes,), (1,), BYTE), owner, write=True)


def _map_with_lock(file: _SegmentFile, offset: int, length: int, locked_byte: int) -> int:
    """Map through a new opening of the file. Its lock then lasts while any process has the mapping."""
    descriptor = os.open(f"/proc/self/fd/{file.descriptor}", os.O_RDWR)
    try:
        set_lock(descriptor, locked_byte)
        # Not Python's mmap, which keeps a file open for each mapping.
        start = _call_libc("mmap", 0, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)
        if start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return start
    finally:
        os.close(descriptor)


def _release(
    row: np.ndarray, start: int, length: int, file: _SegmentFile, part: tuple[int, int], dropped: set[tuple[int, int]]
) -> None:
    row[1] = 0
    _call_libc("munmap", start, length)
    dropped.add(part)
    _free_unused(file, dropped)


def _free_unused(file: _SegmentFile, dropped: set[tuple[int, int]]) -> None:
    for offset, length in list(dropped):
        if not is_locked(file.descriptor, offset):
            dropped.discard((offset, length))
            _call_libc("fallocate", file.descriptor, _PUNCH_HOLE, offset, length)


def window_of(state: ChannelState, start: int, nbytes: int) -> Window:
    """The window that holds these bytes. NULL if none does, or if they are too few to be worth reading in place."""
    for row in range(state.window_count if nbytes >= state.window_bytes else 0):
        window = state.windows[row]
        if window.start <= start and start + nbytes <= window.start + window.nbytes:
            return window
    return NULL


def mapped_address(state: ChannelState, window: Window, rank: int, offset: int) -> int:
    return window.start + (rank - state.rank) * window.stride + offset
