"""Passing data between the host and a device through two buffers: one is filled while the other is emptied."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Description, Operand
from restride.backends.protocol import Bridge, Buffer
from restride.caches import cached
from restride.locks import import_late


class Load(NamedTuple):
    """What a buffer carries at one time. `send` fills the buffer and `receive` empties it.

    Each is given the buffer as an array of bytes, on the host or on the device as it needs.
    """

    nbytes: int
    send: Callable[[Operand], None]
    receive: Callable[[Operand], None]


@cached
def bridge_for(device: str) -> Bridge:
    return cast(Bridge, import_late(f"restride.backends.{device.partition(':')[0]}.bridge"))


def relay(loads: Callable[[int], Iterable[Load]], like: Operand, uploads: bool) -> None:
    """Carry `loads(a buffer's size)` to or from the device of `like`. The host is done with them when this returns."""
    device = like.description.device
    with bridge_for(device).borrow(like.handle, device) as buffers:
        arriving: list[tuple[Load, Buffer]] = []
        for load, buffer in zip(loads(buffers[0].nbytes), _in_turn(buffers)):
            if uploads:
                load.send(_on_host(buffer))
            with buffer.for_device(like.handle, load.nbytes if uploads else 0) as handle:
                bytes_there = Description((buffer.nbytes,), (1,), np.dtype(np.uint8), device)
                (load.receive if uploads else load.send)(like._replace(description=bytes_there, handle=handle))
            if not uploads:
                buffer.download(load.nbytes)
                arriving.append((load, buffer))
            # Empty the oldest buffer only now, so that the device fills the other one meanwhile.
            if len(arriving) == len(buffers):
                _receive(*arriving.pop(0))
        for load, buffer in arriving:
            _receive(load, buffer)


def _in_turn(buffers: list[Buffer]) -> Iterator[Buffer]:
    while True:
        buffers.append(buffers.pop(0))
        yield buffers[-1]


def _on_host(buffer: Buffer) -> Operand:
    return NUMPY.operand(buffer.for_host(), "buffer", write=False)


def _receive(load: Load, buffer: Buffer) -> None:
    load.receive(_on_host(buffer))
