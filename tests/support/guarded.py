"""Arrays that lie against pages which fault when touched."""

import ctypes
import mmap
import sys
from typing import NamedTuple

import numpy as np

_PAGE_NOACCESS = 1
_library = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def _forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert _library.VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(ctypes.c_uint32()))
    else:
        assert _library.mprotect(*page, 0) == 0


def guarded_bytes(nbytes, at_end):
    """`nbytes` of memory that end at an unreadable page, or begin just after one."""
    usable = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, usable + 2 * mmap.PAGESIZE), np.uint8)
    for guard in (0, mmap.PAGESIZE + usable):
        _forbid_page(whole.ctypes.data + guard)
    start = mmap.PAGESIZE + (usable - nbytes if at_end else 0)
    return whole[start : start + nbytes]


class Placement(NamedTuple):
    """A shape and byte strides. `slack` bytes lie between the array and its guard page, and so misalign it."""

    shape: tuple
    strides: tuple
    at_end: bool = True
    slack: int = 0

    def build(self, dtype, seed=0):
        """The array, full of random bits, and all of its memory."""
        dtype = np.dtype(dtype)
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides) if 0 not in self.shape]
        below, above = -sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        memory = guarded_bytes(below + above + dtype.itemsize + self.slack, self.at_end)
        memory[:] = np.frombuffer(np.random.default_rng(seed).bytes(memory.size), np.uint8)
        offset = below + (0 if self.at_end else self.slack)
        return np.ndarray(self.shape, dtype, memory, offset, self.strides), memory


def bits(array):
    return array.view(f"V{array.itemsize}")


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert bits(actual).tobytes() == bits(expected).tobytes()
