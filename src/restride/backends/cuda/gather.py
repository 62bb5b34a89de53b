"""CUDA's side of `GatheringBackend`: a copy through an index, after the upload of what it needs from the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from restride.arrays.cuda import DevicePointer
from restride.arrays.operand import Operand
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.indexed import Upload, report_of, schedule_gather
from restride.backends.cuda.problem import Launch
from restride.backends.cuda.queue import queue_for
from restride.jit.structs import WORD
from restride.layout.core import Layout
from restride.layout.rounding import round_up
from restride.plan.index import Gather


def walks(layout: Layout, is_indexed: bool) -> bool:
    """An entry is split into a digit for each leaf of a nested dim. Items without an index need a single stride."""
    return is_indexed


def run(
    job: Gather,
    handles: Sequence[Any],
    indices: Sequence[Any],
    table: Any,
    device: str,
    allocate: Callable[[int], Operand | None],
) -> None:
    gpu = driver.device_named(device)
    report = report_of(gpu)
    report.raise_any(device)
    for index, (_, entries) in zip(indices, job.walks):
        if (
            entries
            and isinstance(index, DevicePointer)
            and (index.address | entries.stride) % entries.storage.dtype.itemsize
        ):
            raise ValueError(f"an index on {device} is misaligned: expected each entry at a multiple of its size")
    extras = {f"index{side}": index for side, index in enumerate(indices) if index is not None}
    if job.item.affine and (job.item.affine.on_device or table.nbytes > tuning.TABLE_BYTES):
        job = job._replace(item=job.item._replace(affine=job.item.affine._replace(on_device=True)))
        extras["table"] = table
    phases = [handle.address % tuning.VECTOR for handle in handles]
    if not (launches := schedule_gather(job, *phases)):
        return
    # A schedule's addresses count from the start of the vector that holds each pointer.
    read, written = (handle.address - phase for handle, phase in zip(handles, phases))
    on_host = {name: extra for name, extra in extras.items() if isinstance(extra, np.ndarray)}
    pointers = [*handles, *(extra for name, extra in extras.items() if name not in on_host)]
    with uploaded(device, list(on_host.values()), pointers, allocate) as copies:
        words = {name: pointer.address for name, pointer in (extras | dict(zip(on_host, copies))).items()}
        words["report"] = report.on_device
        rows = words["table"] if "table" in words else b"" if table is None else table.tobytes()
        placed = [
            each._replace(words=each.words | words, source=read + each.source, destination=written + each.destination)
            for each in launches
        ]
        with driver.in_order(gpu, [*pointers, *copies]) as stream:
            queue_for(device, None).submit_planned(stream, placed, rows)


@contextmanager
def uploaded(
    device: str,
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
    with driver.device_named(device):
        address = scratch.address if scratch else int(driver.call("cuMemAllocAsync", len(data), stream))
        try:
            _write(device, stream, address, data)
            yield [DevicePointer(address + sum(map(len, pieces[:at])), stream) for at in range(len(pieces))]
        finally:
            if not scratch:
                driver.call("cuMemFreeAsync", address, stream)


def _write(device: str, stream: int, address: int, data: bytes) -> None:
    starts = range(0, len(data), tuning.UPLOAD_BYTES)
    if len(starts) > tuning.MAX_UPLOAD_LAUNCHES and not driver.is_capturing(stream):
        # The driver has read pageable memory by the time that it returns.
        driver.call("cuMemcpyHtoDAsync", address, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
        return
    for start in starts:
        piece = data[start : start + tuning.UPLOAD_BYTES]
        launch = Launch(Upload(), 1, {"bytes": len(piece)}, 0, address + start)
        queue_for(device, None).submit_planned(stream, [launch], piece)
