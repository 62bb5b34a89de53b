"""CUDA's side of `Bridge`. Kernels read and write pinned host memory where it is, and so the staging buffers too."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.cuda import LEGACY_STREAM, DevicePointer
from restride.backends.cuda import driver, tuning
from restride.caches import cached

HAS_EVERY_CAST = True


def map(address: int, span: tuple[int, int], like: DevicePointer, device: str) -> DevicePointer | None:
    if span[0] >= span[1]:
        # Nothing is touched, so any address will do.
        return like
    mapping = find_pinned(driver.device_named(device), *span)
    return mapping and like._replace(address=address + mapping.shift)


def settle(handles: Sequence[DevicePointer], hosts: Sequence[object], waits: bool, device: str) -> None:
    for stream in dict.fromkeys(_stream_of(handle) for handle in handles):
        wait_or_keep(driver.device_named(device), stream, hosts, waits)


def _stream_of(pointer: DevicePointer) -> int:
    """A stream that comes after every launch on `pointer`.

    If its library's stream is unknown, the host has already waited for those launches, so any stream will do.
    """
    return LEGACY_STREAM if pointer.stream is None else pointer.stream


class _PinnedBuffer:
    def __init__(self, gpu: driver.CudaDevice) -> None:
        self._gpu, self.nbytes = gpu, tuning.BUFFER_BYTES
        address, self._on_device = gpu.allocate_pinned(self.nbytes)
        self._bytes = np.ctypeslib.as_array((ctypes.c_uint8 * self.nbytes).from_address(address))
        with gpu:
            self._last_use = driver.new_event()

    def for_host(self) -> np.ndarray:
        with self._gpu:
            driver.call("cuEventSynchronize", self._last_use)
        return self._bytes

    @contextmanager
    def for_device(self, like: DevicePointer, uploaded: int) -> Iterator[DevicePointer]:
        if not uploaded:
            # An upload on another stream may still be reading it.
            self.for_host()
        try:
            yield like._replace(address=self._on_device)
        finally:
            with self._gpu:
                driver.call("cuEventRecord", self._last_use, _stream_of(like))

    def download(self, nbytes: int) -> None:
        pass


@cached
def _buffers_of(gpu: driver.CudaDevice) -> tuple[threading.Lock, list[_PinnedBuffer]]:
    return threading.Lock(), []


@contextmanager
def borrow(like: DevicePointer, device: str) -> Iterator[list[_PinnedBuffer]]:
    gpu = driver.device_named(device)
    with gpu:
        if driver.is_capturing(_stream_of(like)):
            raise RuntimeError(
                f"a copy between {device} and pageable memory cannot be captured in a graph: expected pinned memory"
            )
    lock, buffers = _buffers_of(gpu)
    with lock:
        buffers += [_PinnedBuffer(gpu) for _ in range(2 - len(buffers))]
        yield buffers


_ATTRIBUTES = ("MEMORY_TYPE", "DEVICE_POINTER", "RANGE_START_ADDR", "RANGE_SIZE")


class PinnedRange(NamedTuple):
    """An allocation on the host, which the device sees `shift` bytes further on."""

    low: int
    high: int
    shift: int


def find_pinned(gpu: driver.CudaDevice, low: int, high: int) -> PinnedRange | None:
    """None unless the span lies within one pinned allocation. A program may have pinned only part of an array."""
    cuda = driver.bindings()
    attributes = [getattr(cuda.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in _ATTRIBUTES]
    with gpu:
        # For memory that it does not know, the driver gives zeros.
        found = driver.call("cuPointerGetAttributes", len(attributes), attributes, low)
    kind, on_device, start, size = (int(value) for value in found)
    if kind != int(cuda.CUmemorytype.CU_MEMORYTYPE_HOST) or not on_device:
        return None
    # The documentation leaves open which of the two addresses `start` is, where they differ.
    start = start if start <= low < start + size else start - (on_device - low)
    return PinnedRange(start, start + size, on_device - low) if start <= low and high <= start + size else None


def wait_or_keep(gpu: driver.CudaDevice, stream: int, hosts: Sequence[object], waits: bool) -> None:
    """After queueing work on `hosts`, wait for it or else keep them alive. Under graph capture, the user must."""
    with gpu:
        if driver.is_capturing(stream):
            return
        if waits:
            driver.call("cuStreamSynchronize", stream)
        _in_use_on(gpu).update(stream, None if waits else hosts)


class _ArraysInUse:
    """Host arrays that the device may still be using, each with an event that follows that use."""

    def __init__(self, gpu: driver.CudaDevice) -> None:
        self._lock = threading.Lock()
        # By stream, the oldest first.
        self._open: dict[int, list[tuple[Any, Sequence[object]]]] = {}

    def update(self, stream: int, hosts: Sequence[object] | None) -> None:
        """Let go of the arrays that the device is done with, and hold `hosts` until the work now on `stream` ends."""
        # An array's finaliser may call back here, so `ended` keeps the arrays alive until the lock is released.
        ended = []
        with self._lock, driver.despite_capture():
            for its_stream, uses in list(self._open.items()):
                while uses and driver.has_happened(uses[0][0]):
                    ended.append(uses.pop(0))
                    driver.call("cuEventDestroy", ended[-1][0])
                if not uses:
                    del self._open[its_stream]
            if hosts is not None:
                event = driver.new_event()
                self._open.setdefault(stream, []).append((event, hosts))
                driver.call("cuEventRecord", event, stream)


_in_use_on = cached(_ArraysInUse)
