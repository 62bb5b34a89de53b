"""Giving the device a host array that one launch needs, in the order of a stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from restride.arrays.cuda import DevicePointer
from restride.arrays.operand import Operand
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.block import Block
from restride.jit.code import I32, I64
from restride.jit.structs import WORD
from restride.layout.rounding import round_up


@dataclass(frozen=True)
class Upload:
    """Writes its table to the destination. Unlike the driver's copy it never waits, and a graph keeps the data."""

    name = "restride_upload"
    table_bytes = tuning.UPLOAD_BYTES

    def generate(self, block: Block) -> None:
        with block.code.loop(block.word("bytes", I32), start=block.thread * WORD, step=tuning.THREADS * WORD) as at:
            (block.destination + at).store((block.table + at).load(I64, WORD), WORD)


@contextmanager
def uploaded(
    gpu: driver.CudaDevice,
    arrays: Sequence[np.ndarray],
    pointers: Sequence[DevicePointer],
    allocate: Callable[[int], Operand | None],
) -> Iterator[list[DevicePointer]]:
    """A pointer to each array's copy, for launches within the `with` that also use `pointers`."""
    if not arrays:
        yield []
        return
    pieces = [array.tobytes().ljust(round_up(array.nbytes, WORD), b"\0") for array in arrays]
    data = b"".join(pieces)
    # The arrays' library may reuse `scratch` once this function drops it, but only for later work on the same stream.
    scratch = allocate(len(data))
    stream = scratch.handle.stream if scratch else driver.choose_stream(pointers)
    with gpu:
        address = scratch.address if scratch else int(driver.call("cuMemAllocAsync", len(data), stream))
        try:
            _write(gpu, stream, address, data)
            yield [DevicePointer(address + sum(map(len, pieces[:at])), stream) for at in range(len(pieces))]
        finally:
            if not scratch:
                driver.call("cuMemFreeAsync", address, stream)


def _write(gpu: driver.CudaDevice, stream: int, address: int, data: bytes) -> None:
    starts = range(0, len(data), tuning.UPLOAD_BYTES)
    if len(starts) > tuning.MAX_UPLOAD_LAUNCHES and not driver.is_capturing(stream):
        # The driver has read pageable memory by the time that it returns.
        driver.call("cuMemcpyHtoDAsync", address, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
        return
    for start in starts:
        piece = data[start : start + tuning.UPLOAD_BYTES]
        gpu.bind(Upload(), 1, {"bytes": len(piece)})(
            stream, 0, address + start, piece.ljust(tuning.UPLOAD_BYTES, b"\0")
        )
