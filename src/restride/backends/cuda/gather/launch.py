"""CUDA's side of `GatheringBackend`."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride.arrays.cuda import DevicePointer
from restride.arrays.operand import Operand
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.gather.report import report_of
from restride.backends.cuda.gather.schedule import schedule_gather
from restride.backends.cuda.upload import uploaded
from restride.layout.core import Layout
from restride.plan.index import Gather


def walks(layout: Layout) -> bool:
    return False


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
    with uploaded(gpu, list(on_host.values()), pointers, allocate) as copies:
        words = {name: pointer.address for name, pointer in (extras | dict(zip(on_host, copies))).items()}
        words["report"] = report.on_device
        if "table" in words:
            rows = struct.pack("Q", words["table"])
        else:
            rows = b"" if table is None else table.tobytes().ljust(tuning.TABLE_BYTES, b"\0")
        calls = [
            (
                gpu.bind(each.kernel, each.blocks, each.words | words),
                read + each.source,
                written + each.destination,
                rows,
            )
            for each in launches
        ]
        driver.launch_in_order(gpu, calls, [*pointers, *copies])
