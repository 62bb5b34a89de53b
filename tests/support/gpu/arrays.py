"""Arrays that say they are on a GPU: the little of CuPy that restride uses, torch tensors, and a DLPack producer."""

import ctypes
import math
import os
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from restride.arrays.abi import capsule_name, capsule_pointer
from restride.runtime import context
from restride.runtime.native import arrays as native_arrays

from support.guarded import guarded_bytes


def admit(driver, array):
    """Let kernels touch exactly the span of `array`, for as long as it lives."""
    driver.regions[id(array)] = (*np.lib.array_utils.byte_bounds(array), array.flags.writeable)
    driver.arrays[id(array)] = array
    weakref.finalize(array, driver.regions.pop, id(array), None)
    return array


class _InPlace:
    """The emulator runs on the host array itself."""

    def __init__(self, driver, host):
        self.address, self.fetch = admit(driver, host).ctypes.data, driver.finish


class _Mirror:
    """A real GPU runs on a copy of the host array's span, with the same alignment and a margin on each side.

    Under the sanitiser, each tensor is an allocation of its own. There a margin would hide reads past the end.
    """

    _MARGIN, _FILL = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 256, 0xA5

    def __init__(self, host):
        low, high = np.lib.array_utils.byte_bounds(host)
        self._host_span = torch.from_numpy(np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8))
        self._start = self._MARGIN + low % (self._MARGIN or 16)
        self._stop = self._start + high - low
        self._whole = torch.full((self._stop + self._MARGIN,), self._FILL, dtype=torch.uint8, device="cuda")
        self._whole[self._start : self._stop] = self._host_span
        self.address = self._whole.data_ptr() + self._start + host.ctypes.data - low

    def fetch(self):
        whole = self._whole.cpu()
        assert (whole[: self._start] == self._FILL).all() and (whole[self._stop :] == self._FILL).all()
        self._host_span.copy_(whole[self._start : self._stop])


@contextmanager
def fake_cupy(driver=None):
    """Unlike CuPy's, its `ndarray` also takes a host array. Without a mock `driver`, its memory is a real GPU's.

    `streams` holds each device's current one.
    """
    current, streams = [0], {}

    class Device:
        def __init__(self, ordinal):
            self.id = ordinal

        def __enter__(self):
            current.append(self.id)

        def __exit__(self, *exception):
            current.pop()

    class ndarray:
        def __init__(self, host, ordinal=0, base=None):
            """With `base`, `host` is a view of the array whose `data` that is.

            CuPy's own arguments are a shape, a dtype and memory."""
            if isinstance(host, tuple):
                host, ordinal = np.ndarray(host, ordinal, base.host), base.device.id
            self.host, self.device, self.base = host, Device(ordinal), base
            self.shape, self.strides, self.dtype = host.shape, host.strides, host.dtype
            if base:
                self._memory, address = base.memory, base.ptr + host.ctypes.data - base.host.ctypes.data
            else:
                self._memory = _InPlace(driver, host) if driver else _Mirror(host)
                address = self._memory.address
            self.data = SimpleNamespace(ptr=address, host=host, device=self.device, memory=self._memory)

        def __getitem__(self, index):
            return ndarray(self.host[index], self.device.id, self.data)

        def get(self):
            self._memory.fetch()
            return self.host

    def empty(shape, dtype):
        if dtype.kind in "SUMm" or dtype.name.startswith("float8"):
            raise ValueError(f"Unsupported dtype {dtype}")
        memory = guarded_bytes(math.prod(shape) * dtype.itemsize, at_end=False)
        memory[:] = 0xA5
        return ndarray(np.ndarray(shape, dtype, memory), current[-1])

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(is_hip=False),
        get_current_stream=lambda: SimpleNamespace(ptr=streams.get(current[-1], 0)),
    )
    before = sys.modules.get("cupy")
    sys.modules["cupy"] = SimpleNamespace(ndarray=ndarray, empty=empty, cuda=cuda, streams=streams, driver=driver)
    try:
        # So that even a first call can take the native path.
        for kind in (context.VIEW, context.PAIRS, context.JOIN, context.PLACEMENT, context.INDEXED):
            context.load_parts(kind)
        yield sys.modules["cupy"]
    finally:
        del sys.modules["cupy"]
        if before:
            sys.modules["cupy"] = before


class Foreign:
    """Exports what NumPy or torch exports for `host`, with the device changed. It notes the `streams` it is given."""

    def __init__(self, host, ordinal=0):
        self.host, self.ordinal, self.streams = host, ordinal, []

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, **options):
        assert type(stream) is int and (stream > 0 or stream == -1), "the standard forbids stream 0 on CUDA"
        self.streams.append(stream)
        capsule = self.host.__dlpack__(**options)
        name = capsule_name(capsule)
        device = capsule_pointer(capsule, name) + (32 if name.endswith(b"versioned") else 0) + 8
        (ctypes.c_int32 * 2).from_address(device)[:] = self.__dlpack_device__()
        return capsule


@contextmanager
def fake_torch_cuda(driver, ordinal=0, stream=0, current=0):
    """Every tensor claims to be on GPU `ordinal`, and kernels may touch any memory. Gives the devices asked for."""
    empty, asked = torch.empty, []

    def allocate(*shape, device="cpu", **options):
        asked.append(str(device))
        return empty(*shape, **options)

    def export(tensor, place):
        status = real_export(tensor, place)
        (ctypes.c_int32 * 2).from_address(place + 8)[:] = 2, ordinal
        return status

    context.load_parts(context.VIEW)
    known, prototype = (
        native_arrays._Torch(native_arrays._TORCH),
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p),
    )
    original, claiming = known.export, prototype(export)
    real_export = prototype(original)
    claims = {"is_cpu": False, "is_cuda": True, "device": torch.device("cuda", ordinal), "cuda": torch.Tensor.clone}
    functions = {"_cuda_getCurrentRawStream": {ordinal: stream}.get, "_cuda_getDevice": lambda: current}
    guards = torch._C._dynamo.guards
    with (
        mock.patch.multiple(torch.Tensor, **claims),
        mock.patch.object(torch, "empty", allocate),
        mock.patch.multiple(torch._C, create=True, **functions),
        mock.patch.object(
            guards,
            "_empty_strided_cuda",
            lambda shape, _, dtype: allocate(shape, dtype=dtype, device=f"cuda:{current}"),
        ),
        mock.patch.dict(driver.regions, {"everything": (0, 1 << 63, True)}),
    ):
        known.export = ctypes.cast(claiming, ctypes.c_void_p).value
        try:
            yield asked
        finally:
            known.export = original
