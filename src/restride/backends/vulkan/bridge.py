"""Vulkan's side of `Bridge`. Shaders cannot reach host memory, so the queue copies through a buffer on the device."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from restride.backends.vulkan.device import Memory, VulkanDevice, index_errors_of
from restride.caches import cached
from restride.layout.rounding import round_up

HAS_EVERY_CAST = False
# Larger buffers need fewer submissions, and start the first one later.
BUFFER_BYTES = 8 << 20


def map(address: int, span: tuple[int, int], like: Memory, device: str) -> None:
    return None


def settle(handles: Sequence[Any], hosts: Sequence[object], waits: bool, device: str) -> None:
    raise AssertionError("`map` gives no handles")


class _QueueBuffer:
    def __init__(self, device: VulkanDevice) -> None:
        self._device, self.nbytes = device, BUFFER_BYTES
        self._memory = Memory(device, (self.nbytes,), np.dtype(np.uint8), None)
        self._readable = device.wgpu.create_buffer(size=self.nbytes, usage="MAP_READ|COPY_DST")
        self._packed = np.empty(self.nbytes, np.uint8)
        # How many bytes are on their way to `_readable`.
        self._coming = 0

    def for_host(self) -> np.ndarray:
        nbytes, self._coming = self._coming, 0
        if not nbytes:
            return self._packed
        self._readable.map_sync("READ", 0, nbytes)
        index_errors_of(self._device).raise_any()
        return np.frombuffer(self._readable.read_mapped(0, nbytes, copy=False), np.uint8)

    @contextmanager
    def for_device(self, like: Memory, uploaded: int) -> Iterator[Memory]:
        self._memory.write(self._packed[:uploaded])
        yield self._memory

    def download(self, nbytes: int) -> None:
        self.release()
        device, self._coming = self._device.wgpu, round_up(nbytes, 4)
        encoder = device.create_command_encoder()
        encoder.copy_buffer_to_buffer(self._memory.resource, 0, self._readable, 0, self._coming)
        device.queue.submit([encoder.finish()])

    def release(self) -> None:
        self._coming = 0
        if self._readable.map_state == "mapped":
            self._readable.unmap()


@cached
def _buffers_of(device: VulkanDevice) -> tuple[threading.Lock, list[_QueueBuffer]]:
    return threading.Lock(), []


@contextmanager
def borrow(like: Memory, device: str) -> Iterator[list[_QueueBuffer]]:
    lock, buffers = _buffers_of(like.device)
    with lock:
        buffers += [_QueueBuffer(like.device) for _ in range(2 - len(buffers))]
        # An error may have left a download unread.
        for buffer in buffers:
            buffer.release()
        yield buffers
