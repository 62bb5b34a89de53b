"""CUDA's side of `Bridge`. A buffer is pinned memory, which the kernels read and write where it is."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from restride.arrays.cuda import LEGACY_STREAM, DevicePointer
from restride.backends.cuda import driver, pinned, tuning
from restride.caches import cached

HAS_EVERY_CAST = True


def map(address: int, span: tuple[int, int], like: DevicePointer, device: str) -> DevicePointer | None:
    if span[0] >= span[1]:
        # Nothing is touched, so any address will do.
        return like
    mapping = pinned.locate(driver.device_named(device), *span)
    return mapping and like._replace(address=address + mapping.shift)


def settle(handles: Sequence[DevicePointer], hosts: Sequence[object], waits: bool, device: str) -> None:
    for stream in dict.fromkeys(_stream_of(handle) for handle in handles):
        pinned.settle(driver.device_named(device), stream, hosts, waits)


def _stream_of(pointer: DevicePointer) -> int:
    """A stream that comes after every launch on `pointer`.

    If its library's stream is unknown, the host has already waited for those launches, so any stream will do.
    """
    return LEGACY_STREAM if pointer.stream is None else pointer.stream


class _Buffer:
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
def _buffers_of(gpu: driver.CudaDevice) -> tuple[threading.Lock, list[_Buffer]]:
    return threading.Lock(), []


@contextmanager
def borrow(like: DevicePointer, device: str) -> Iterator[list[_Buffer]]:
    gpu = driver.device_named(device)
    with gpu:
        if driver.is_capturing(_stream_of(like)):
            raise RuntimeError(
                f"a copy between {device} and pageable memory cannot be captured in a graph: expected pinned memory"
            )
    lock, buffers = _buffers_of(gpu)
    with lock:
        buffers += [_Buffer(gpu) for _ in range(2 - len(buffers))]
        yield buffers
