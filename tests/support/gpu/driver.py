"""A stand-in for `cuda.bindings.driver` that holds each call to the rules in cuda.h, and runs kernels on the host.

Each call first goes to the real binding, which converts its arguments before it misses the driver's library. So a
wrong name, count or type fails here as it would on a GPU.
"""

import collections
import ctypes
import ctypes.util
import functools
import itertools
import mmap
import os
import re
import tempfile
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from cuda.bindings import driver as real

from restride.backends.cuda import driver

from support.configure import forget_plans
from support.gpu import emulator
from support.guarded import guarded_bytes

Result, Mode, Status = real.CUresult, real.CUstreamCaptureMode, real.CUstreamCaptureStatus

_MAX_PARAMETER_BYTES = 4096
_WORD, _UNSIGNED = ctypes.c_uint64, ctypes.c_uint32
# The parameters of the functions that native code calls, as cuda.h has them.
_PROTOTYPES = {
    "cuLaunchKernel": (_WORD, *[_UNSIGNED] * 7, _WORD, _WORD, _WORD),
    "cuCtxGetCurrent": (ctypes.POINTER(_WORD),),
    "cuCtxPushCurrent": (_WORD,),
    "cuCtxPopCurrent": (ctypes.POINTER(_WORD),),
}
_ir_of = {}
# The real bindings search for the library at every call, so each signature goes to them once.
_converted = set()


class Refusal(Exception):
    """The driver returns this status."""


class Function(NamedTuple):
    name: str
    ir: str
    parameter_bytes: list
    context: int


class Launch(NamedTuple):
    function: Function
    blocks: int
    stream: int
    parameters: list


@functools.cache
def _has_real_driver():
    return ctypes.util.find_library("cuda") is not None


def _in_context(method):
    def checked(self, *arguments):
        assert self.contexts, f"{method.__name__} needs a current context"
        return method(self, *arguments)

    return checked


class MockDriver:
    """Launches run at once, unless their stream is being captured. `folder` holds memory that processes share.

    If it `is_lazy`, a launch runs only when the host waits for it, which is as late as a GPU may run it.
    """

    def __init__(self, folder=None, capability=(9, 0), peer_access=True):
        self.folder, self.capability, self.peer_access = folder, capability, peer_access
        self.is_initialised, self.contexts, self.mode = False, [], Mode.CU_STREAM_CAPTURE_MODE_GLOBAL
        self.calls, self.launches, self.traffic, self.waits = [], [], [], []
        self.modules, self.functions, self.events, self.captures = {}, {}, {}, {}
        # By address: what the driver allocated or mapped, and the arrays' (start, stop, writable).
        self.allocations, self.regions, self.owned_by_graphs = {}, {}, set()
        self._numbers = itertools.count(0x1000)
        # By number, the launches that have not run; and the numbers that each stream and each event comes after.
        self.is_lazy, self.queued, self._before = False, {}, collections.defaultdict(frozenset)
        # A library's allocator keeps freed memory for the launches that are already queued.
        self.arrays = weakref.WeakValueDictionary()
        # By the host's address: the size of a pinned allocation, and the device's address.
        self.pinned = {}
        self._callbacks, self._failure = {}, None

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)
        implementation = getattr(type(self), f"_{name}")

        def call(*arguments):
            signature = name, *map(type, arguments)
            if signature not in _converted and not _has_real_driver():
                _converted.add(signature)
                with suppress(RuntimeError):
                    getattr(real, name)(*arguments)
            assert self.is_initialised or name == "cuInit", f"{name} before cuInit"
            self.calls.append(name)
            try:
                result = implementation(self, *arguments)
            except Refusal as refusal:
                return (refusal.args[0],) if name == "cuEventQuery" else (refusal.args[0], None)
            return (Result.CUDA_SUCCESS,) if result is None else (Result.CUDA_SUCCESS, result)

        return call

    @contextmanager
    def capture(self, stream):
        """Gives a function that replays the graph."""
        graph = self.captures[stream] = []
        yield lambda: [self._run(launch) for launch in graph]
        del self.captures[stream]

    def pin(self, nbytes):
        """Pinned bytes. Kernels can touch them only at another address, as on a system without unified addresses."""
        with tempfile.TemporaryFile() as file:
            file.truncate(max(nbytes, 1))
            on_host, on_device = (np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8) for _ in range(2))
        address, key = on_host.ctypes.data, id(on_device)
        self.pinned[address] = nbytes, on_device.ctypes.data
        self.regions[key] = on_device.ctypes.data, on_device.ctypes.data + nbytes, True
        weakref.finalize(on_host, lambda: (self.pinned.pop(address), self.regions.pop(key), on_device))
        return on_host[:nbytes]

    def finish(self, numbers=None):
        """Run the launches that are queued, or those of them that have these numbers."""
        for number in [number for number in self.queued if numbers is None or number in numbers]:
            launch, _arrays = self.queued.pop(number)
            self._run(launch)

    def _cuGetProcAddress(self, symbol, version, flags):
        assert version == 12000 and flags == int(real.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        name = symbol.decode()

        def called(*arguments):
            self.calls.append(name)
            try:
                if _PROTOTYPES[name] == (ctypes.POINTER(_WORD),):
                    arguments[0][0] = int(getattr(self, f"_{name}")())
                else:
                    getattr(self, f"_{name}")(*arguments)
            except Refusal as refusal:
                return int(refusal.args[0])
            except BaseException as failure:  # it cannot pass through native code, so `cuGetErrorName` raises it
                self._failure = failure
                return int(Result.CUDA_ERROR_UNKNOWN)
            return 0

        callback = self._callbacks.setdefault(name, ctypes.CFUNCTYPE(ctypes.c_int, *_PROTOTYPES[name])(called))
        return ctypes.cast(callback, ctypes.c_void_p).value

    def _cuGetErrorName(self, status):
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        return status.name.encode()

    def _cuCtxGetCurrent(self):
        return real.CUcontext(self.contexts[-1] if self.contexts else 0)

    def _cuInit(self, flags):
        assert flags == 0
        self.is_initialised = True

    def _cuDeviceGet(self, ordinal):
        if ordinal >= 8:
            raise Refusal(Result.CUDA_ERROR_INVALID_DEVICE)
        return real.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        part = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return self.capability[("MAJOR", "MINOR").index(part)]

    def _cuDevicePrimaryCtxRetain(self, device):
        return real.CUcontext(100 + int(device))

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))

    @_in_context
    def _cuCtxPopCurrent(self):
        return real.CUcontext(self.contexts.pop())

    @_in_context
    def _cuCtxSynchronize(self):
        assert not self.captures, "synchronising invalidates a capture"
        self.finish()

    @_in_context
    def _cuStreamSynchronize(self, stream):
        assert stream not in self.captures, "synchronising invalidates a capture"
        self.finish(self._before["stream", stream])

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        previous, self.mode = self.mode, mode
        return previous

    @_in_context
    def _cuStreamIsCapturing(self, stream):
        active = stream in self.captures
        return Status.CU_STREAM_CAPTURE_STATUS_ACTIVE if active else Status.CU_STREAM_CAPTURE_STATUS_NONE

    def _require_no_capture(self):
        assert not self.captures or self.mode == Mode.CU_STREAM_CAPTURE_MODE_RELAXED, "unsafe during a capture"

    @_in_context
    def _cuModuleLoadData(self, image):
        self._require_no_capture()
        self.finish()  # loading may synchronise the context
        assert image.index(b"\0") == len(image) - 1, "PTX ends with a null"
        assert int(re.search(rb"\.target sm_(\d+)", image)[1]) <= 10 * self.capability[0] + self.capability[1]
        self.modules[number := next(self._numbers)] = image[:-1], self.contexts[-1]
        return real.CUmodule(number)

    @_in_context
    def _cuModuleGetFunction(self, module, name):
        image, context = self.modules[int(module)]
        declared = re.search(rf"\.visible \.entry {name.decode()}\((.*?)\)", image.decode(), re.DOTALL)[1].split(",")
        sizes = [8 if ".u64" in text else int(re.search(r"\.b8 \w+\[(\d+)\]", text)[1]) for text in declared]
        assert sum(sizes) <= _MAX_PARAMETER_BYTES
        self.functions[number := next(self._numbers)] = Function(name.decode(), _ir_of[image], sizes, context)
        return real.CUfunction(number)

    @_in_context
    def _cuLaunchKernel(self, handle, blocks, *arguments):
        *dims, shared_bytes, stream, pointers, extra = arguments
        function = self.functions[int(handle)]
        assert function.context == self.contexts[-1], "a function belongs to the context that loaded it"
        assert (dims, shared_bytes, extra) == ([1, 1, 256, 1, 1], 0, 0)
        assert 0 < blocks < 1 << 31
        places = (ctypes.c_void_p * len(function.parameter_bytes)).from_address(pointers)
        launch = Launch(function, blocks, stream, list(map(ctypes.string_at, places, function.parameter_bytes)))
        self.launches.append(launch)
        if stream in self.captures:
            self.captures[stream].append(launch)
        elif self.is_lazy:
            self.queued[number := next(self._numbers)] = launch, list(self.arrays.values())
            self._before["stream", stream] |= {number}
        else:
            self._run(launch)

    def _run(self, launch):
        owned = [(start, start + memory.size, True) for start, memory in self.allocations.items()]
        regions = [*owned, *list(self.regions.values())[-1000:]]
        self.traffic.append(emulator.run(launch.function.ir, launch.blocks, launch.parameters, regions))

    @_in_context
    def _cuEventCreate(self, flags):
        assert flags == int(real.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.events[number := next(self._numbers)] = None
        return real.CUevent(number)

    @_in_context
    def _cuEventRecord(self, event, stream):
        assert int(event) in self.events
        self.events[int(event)] = stream
        self._before["event", int(event)] = self._before["stream", stream]

    @_in_context
    def _cuEventSynchronize(self, event):
        assert self.events[int(event)] not in self.captures, "an event in a graph cannot be waited for"
        self.finish(self._before["event", int(event)])

    @_in_context
    def _cuEventQuery(self, event):
        self._require_no_capture()
        assert int(event) in self.events
        if self._before["event", int(event)] & self.queued.keys():
            raise Refusal(Result.CUDA_ERROR_NOT_READY)

    @_in_context
    def _cuStreamWaitEvent(self, stream, event, flags):
        assert flags == 0
        is_inside = self.events[int(event)] in self.captures
        assert is_inside == (stream in self.captures), "an event across the edge of a capture loses the graph"
        self.waits.append((self.events[int(event)], stream, len(self.launches)))
        self._before["stream", stream] |= self._before["event", int(event)]

    @_in_context
    def _cuEventDestroy(self, event):
        del self.events[int(event)]

    @_in_context
    def _cuPointerGetAttributes(self, count, attributes, address):
        assert count == len(attributes)
        found = {}
        for start, (nbytes, on_device) in self.pinned.items():
            if start <= address < start + nbytes:
                found = {"MEMORY_TYPE": int(real.CUmemorytype.CU_MEMORYTYPE_HOST), "RANGE_SIZE": nbytes}
                found |= {"DEVICE_POINTER": on_device + address - start, "RANGE_START_ADDR": start}
        return [found.get(attribute.name.removeprefix("CU_POINTER_ATTRIBUTE_"), 0) for attribute in attributes]

    def _own(self, memory):
        self.allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    @_in_context
    def _cuMemAlloc(self, nbytes):
        self._require_no_capture()
        memory = np.memmap(Path(self.folder, f"{os.getpid()}-{next(self._numbers)}"), mode="w+", shape=nbytes)
        memory[: 1 << 18] = 0xA5
        return real.CUdeviceptr(self._own(memory))

    @_in_context
    def _cuMemFree(self, address):
        path = Path(self.allocations.pop(int(address)).filename)
        assert not list(path.parent.glob(f"{path.name}.open-*")), "freed while another process has it open"
        path.unlink()

    @_in_context
    def _cuMemAllocAsync(self, nbytes, stream):
        address = self._own(guarded_bytes(nbytes, at_end=True))
        if stream in self.captures:
            self.owned_by_graphs.add(address)
        return real.CUdeviceptr(address)

    @_in_context
    def _cuMemFreeAsync(self, address, stream):
        if int(address) not in self.owned_by_graphs:
            self.finish(self._before["stream", stream])
            del self.allocations[int(address)]

    @_in_context
    def _cuMemcpyHtoDAsync(self, address, host, nbytes, stream):
        assert stream not in self.captures, "a replay would read the host's memory again"
        spans = [*self.regions.values(), *((at, at + memory.size, True) for at, memory in self.allocations.items())]
        assert any(start <= address <= stop - nbytes and is_writable for start, stop, is_writable in spans)
        self.finish(self._before["stream", stream])
        ctypes.memmove(address, host, nbytes)

    @_in_context
    def _cuMemHostAlloc(self, nbytes, flags):
        self._require_no_capture()
        assert flags & real.CU_MEMHOSTALLOC_DEVICEMAP
        memory = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        memory[:] = 0xA5
        return self._own(memory)

    @_in_context
    def _cuMemHostGetDevicePointer(self, address, flags):
        assert flags == 0 and address in self.allocations
        return real.CUdeviceptr(address)

    @_in_context
    def _cuMemFreeHost(self, address):
        del self.allocations[address]

    def _device_bytes(self, address, nbytes):
        self._require_no_capture()
        (start,) = (start for start, memory in self.allocations.items() if 0 <= address - start <= memory.size - nbytes)
        return self.allocations[start][address - start :][:nbytes]

    @_in_context
    def _cuMemsetD8(self, address, value, nbytes):
        self._device_bytes(int(address), nbytes)[:] = value

    @_in_context
    def _cuMemcpyDtoH(self, host, address, nbytes):
        host.reshape(-1).view(np.uint8)[:nbytes] = self._device_bytes(int(address), nbytes)

    @_in_context
    def _cuIpcGetMemHandle(self, address):
        handle, name = real.CUipcMemHandle(), Path(self.allocations[int(address)].filename).name
        ctypes.memmove(handle.getPtr(), name.encode().rjust(real.CU_IPC_HANDLE_SIZE, b"\0"), real.CU_IPC_HANDLE_SIZE)
        return handle

    @_in_context
    def _cuIpcOpenMemHandle(self, handle, flags):
        assert flags == int(real.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        name = ctypes.string_at(handle.getPtr(), real.CU_IPC_HANDLE_SIZE).lstrip(b"\0").decode()
        assert not name.startswith(f"{os.getpid()}-"), "a process cannot open its own handle"
        if not self.peer_access:
            raise Refusal(Result.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        Path(self.folder, f"{name}.open-{os.getpid()}").touch()
        return real.CUdeviceptr(self._own(np.memmap(Path(self.folder, name), mode="r+")))

    @_in_context
    def _cuIpcCloseMemHandle(self, address):
        Path(f"{self.allocations.pop(int(address)).filename}.open-{os.getpid()}").unlink()


@contextmanager
def installed(**options):
    """Make a new `MockDriver` the one that restride calls."""
    emulator.runtime()
    mocked, compile_ptx = MockDriver(**options), driver.compile_ptx

    def remember(ir, target):
        _ir_of[image := compile_ptx(ir, target)] = ir
        return image

    def forget():
        driver.device_named.cache.clear()
        forget_plans()

    with mock.patch.object(driver, "bindings", lambda: mocked), mock.patch.object(driver, "compile_ptx", remember):
        forget()
        try:
            yield mocked
        finally:
            forget()
    assert not mocked.contexts, "a context was left current"
    assert mocked.mode == Mode.CU_STREAM_CAPTURE_MODE_GLOBAL
