"""Host memory that a kernel can read and write where it is."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from restride.backends.cuda import driver
from restride.caches import cached

_ATTRIBUTES = ("MEMORY_TYPE", "DEVICE_POINTER", "RANGE_START_ADDR", "RANGE_SIZE")


class Mapping(NamedTuple):
    """An allocation on the host, which the device sees `shift` bytes further on."""

    low: int
    high: int
    shift: int


def locate(gpu: driver.CudaDevice, low: int, high: int) -> Mapping | None:
    """None unless the span lies within one pinned allocation. A program may have pinned only part of an array."""
    cuda = driver.bindings()
    attributes = [getattr(cuda.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in _ATTRIBUTES]
    with gpu:
        # For memory that it does not know, the driver gives zeros.
        kind, on_device, start, size = map(int, driver.call("cuPointerGetAttributes", len(attributes), attributes, low))
    if kind != int(cuda.CUmemorytype.CU_MEMORYTYPE_HOST) or not on_device:
        return None
    # The documentation leaves open which of the two addresses `start` is, where they differ.
    start = start if start <= low < start + size else start - (on_device - low)
    return Mapping(start, start + size, on_device - low) if start <= low and high <= start + size else None


def settle(gpu: driver.CudaDevice, stream: int, hosts: Sequence[object], waits: bool) -> None:
    """After queueing work on `hosts`, wait for it or else keep them alive. Under graph capture, the user must."""
    with gpu:
        if driver.is_capturing(stream):
            return
        if waits:
            driver.call("cuStreamSynchronize", stream)
        _loans_of(gpu).update(stream, None if waits else hosts)


class _Loans:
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
            for its_stream, loans in list(self._open.items()):
                while loans and driver.has_happened(loans[0][0]):
                    ended.append(loans.pop(0))
                    driver.call("cuEventDestroy", ended[-1][0])
                if not loans:
                    del self._open[its_stream]
            if hosts is not None:
                event = driver.new_event()
                self._open.setdefault(stream, []).append((event, hosts))
                driver.call("cuEventRecord", event, stream)


_loans_of = cached(_Loans)
