"""What repeated calls of the public functions leave behind, on each backend."""

import gc
import itertools
import mmap
import statistics
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import restride
import restride.torch
import restride.vulkan
from restride.vulkan import upload

from support.gpu.arrays import Foreign, admit, fake_cupy
from support.gpu.driver import installed

_ROUNDS = 3


class Growth(NamedTuple):
    """For one call."""

    resident_bytes: float
    python_objects: float


def growth(call, count):
    """The median of a few rounds of `count` calls, after one that fills the caches. Each call gets a new number."""
    numbers, levels = itertools.count(), []
    # Spares each collection a walk through all of torch's objects.
    gc.freeze()
    try:
        for _ in range(1 + _ROUNDS):
            for number in itertools.islice(numbers, count):
                call(number)
            gc.collect()
            resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
            levels.append((resident_pages * mmap.PAGESIZE, sys.getallocatedblocks()))
    finally:
        gc.unfreeze()
    return Growth(*(statistics.median(np.diff(series).tolist()) / count for series in zip(*levels)))


def _images():
    return np.arange(2 * 3 * 16 * 16, dtype="f4").reshape(2, 3, 16, 16)


def _calls(place):
    """The calls that every backend takes. `place` turns a NumPy array into one of that backend's."""
    images, out, cube = place(_images()), place(_images()), place(np.zeros((48, 48, 48), "f4"))
    kernel = restride.compile(restride.transpose_copy, images, 2, 3)

    def new_shape(number):
        rows, columns, length = (8 + number // 40**dim % 40 for dim in range(3))
        part = restride.slice_copy(restride.slice_copy(cube, 0, 0, rows), 1, 0, columns)
        restride.slice_copy(part, 2, 0, length)

    return {
        "new result": lambda _: restride.permute_copy(images, (0, 2, 3, 1)),
        "out=": lambda _: restride.transpose_copy(images, 2, 3, out=out),
        "overlap": lambda _: restride.flip(out, (2,), out=out),
        "scale and bias": lambda number: restride.contiguous(images, dtype="float16", scale=number, bias=1),
        "cat": lambda _: restride.cat([images, out], 1),
        "compiled": lambda _: kernel(images),
        "new shapes": new_shape,
    }


class _HostForeign:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


@contextmanager
def _numpy():
    yield {**_calls(np.array), "DLPack": lambda _: restride.copyto(_HostForeign(_images()), _HostForeign(_images()))}


@contextmanager
def _torch():
    leaf = torch.ones(20, 30, requires_grad=True)
    yield {**_calls(torch.tensor), "gradient": lambda _: restride.transpose_copy(leaf, 0, 1).sum().backward()}


@contextmanager
def _accelerated():
    matrix = torch.ones(256, 256)
    with restride.torch.accelerate():
        yield {"taken": lambda _: matrix.T.contiguous(), "left to torch": lambda _: matrix.double()}


def _vulkan(storage):
    @contextmanager
    def calls():
        tensor = upload(_images(), storage)
        yield {
            **_calls(lambda array: upload(array, storage)),
            "upload": lambda _: upload(_images(), storage),
            "download": lambda _: tensor.numpy(),
        }

    return calls


@contextmanager
def _cuda():
    with installed() as driver, fake_cupy(driver) as cupy:
        source, destination = (Foreign(admit(driver, _images())) for _ in range(2))

        def unlogged(call):
            def run(number):
                call(number)
                for log in (driver.calls, driver.launches, driver.traffic, driver.waits):
                    log.clear()
                source.streams.clear()
                destination.streams.clear()

            return run

        calls = {**_calls(cupy.ndarray), "DLPack": lambda _: restride.copyto(destination, source)}
        yield {name: unlogged(call) for name, call in calls.items()}


# Each is a context manager that gives the backend's calls by name.
BACKENDS = {
    "numpy": _numpy,
    "torch": _torch,
    "accelerate": _accelerated,
    "vulkan-buffer": _vulkan("buffer"),
    "vulkan-texture": _vulkan("texture"),
    "cuda": _cuda,
}


def leaks(count: int = 5000, match: str = ""):
    """No kind of call may leave memory behind: NumPy, torch, Vulkan, and CUDA on the mock driver.

    `--match` picks by name, such as "vulkan" or "new shapes". With a smaller `--count`, caches that are still
    filling look like a leak.
    """
    leaking = []
    for backend, opened in BACKENDS.items():
        if backend.startswith("vulkan") and not restride.vulkan.adapter_names():
            print(f"{backend}: skipped, for want of wgpu or a driver")
            continue
        with opened() as calls:
            for name, call in calls.items():
                if match in (title := f"{backend}, {name}"):
                    nbytes, objects = growth(call, count)
                    print(f"{title}: {nbytes:.0f} bytes and {objects:.2f} Python objects a call", flush=True)
                    if nbytes > 100 or objects > 0.5:
                        leaking.append(title)
    assert not leaking, leaking
