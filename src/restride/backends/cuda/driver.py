"""The CUDA driver, through cuda-bindings: devices, loaded kernels and the order of streams."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from restride.arrays.cuda import LEGACY_STREAM, DevicePointer
from restride.backends.cuda.kernel import KernelSpec, compile_ptx, generate, target_for
from restride.caches import cached
from restride.jit import cache
from restride.locks import locked


class DriverError(RuntimeError):
    """A call into the CUDA driver failed."""


@cached
def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise ImportError("CUDA arrays need cuda-bindings: pip install 'restride[cuda]'") from error


def call(name: str, *arguments: Any) -> Any:
    """The driver function's result, if it has one."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


class CudaDevice:
    """`with device:` makes its primary context current, which is the one that torch and CuPy use."""

    def __init__(self, ordinal: int) -> None:
        call("cuInit", 0)
        handle, attributes = call("cuDeviceGet", ordinal), bindings().CUdevice_attribute
        major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
        minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
        self.target = target_for(10 * major + minor)
        self.context = call("cuDevicePrimaryCtxRetain", handle)
        self._functions: dict[KernelSpec, Any] = {}

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *exception: object) -> None:
        call("cuCtxPopCurrent")

    @locked
    def load(self, kernel: KernelSpec) -> Any:
        """Loading a module may wait for all work that is queued on the device."""
        if kernel not in self._functions:
            image = compile_ptx(generate(kernel, self.target).ir, self.target)
            with self, despite_capture():
                module = call("cuModuleLoadData", image + b"\0")
                self._functions[kernel] = call("cuModuleGetFunction", module, kernel.name.encode())
            cache.loaded_kernels.add((kernel, self.target))
        return self._functions[kernel]

    def allocate_pinned(self, nbytes: int) -> tuple[int, int]:
        """Host memory that kernels can use, and that is never freed: its address on the host and on the device."""
        with self, despite_capture():
            address = int(call("cuMemHostAlloc", nbytes, bindings().CU_MEMHOSTALLOC_DEVICEMAP))
            return address, int(call("cuMemHostGetDevicePointer", address, 0))


@cached
def device_named(name: str) -> CudaDevice:
    return CudaDevice(int(name.removeprefix("cuda:")))


def choose_stream(pointers: Sequence[DevicePointer]) -> int:
    """The current stream of the first array whose library has one. The other libraries are told to catch up with it."""
    stream = next((pointer.stream for pointer in pointers if pointer.stream is not None), LEGACY_STREAM)
    for hand_over in dict.fromkeys(pointer.hand_over for pointer in pointers):
        if hand_over is not None:
            hand_over(stream)
    return stream


@contextmanager
def in_order(gpu: CudaDevice, pointers: Sequence[DevicePointer]) -> Iterator[int]:
    """Gives a stream, and keeps what is launched on it in step with the work of all the pointers' libraries."""
    with gpu:
        streams = list(dict.fromkeys(pointer.stream for pointer in pointers if pointer.stream is not None))
        stream, others = choose_stream(pointers), streams[1:]
        if others:
            _require_one_capture(streams)
        for other in others:
            order_streams(other, stream)
        yield stream
        for other in others:
            order_streams(stream, other)
        wait_if_stream_unknown(stream, pointers)


def _require_one_capture(streams: Sequence[int]) -> None:
    """An event between a stream that is being captured and one that is not would invalidate the graph."""
    # For the default stream beside a blocking stream's capture, the query itself fails, but harms nothing.
    beside_capture = bindings().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    answers = [bindings().cuStreamIsCapturing(stream) for stream in streams]
    if len({not status and bool(int(state)) for status, state in answers}) > 1 or beside_capture in dict(answers):
        raise RuntimeError(
            "the arrays' libraries are on different streams, and only one is being captured in a graph: expected one "
            "current stream for all, as within cupy.cuda.Stream.from_external(torch.cuda.current_stream())"
        )


def wait_if_stream_unknown(stream: int, pointers: Sequence[DevicePointer]) -> None:
    """Wait on the host if an array's library has a stream that is unknown, since DLPack cannot make that one wait."""
    if any(pointer.stream is None for pointer in pointers) and not is_capturing(stream):
        call("cuStreamSynchronize", stream)


def is_capturing(stream: int) -> bool:
    return bool(int(call("cuStreamIsCapturing", stream)))


def new_event() -> Any:
    return call("cuEventCreate", int(bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING))


def has_happened(event: Any) -> bool:
    (status,) = bindings().cuEventQuery(event)
    if status and status != bindings().CUresult.CUDA_ERROR_NOT_READY:
        raise DriverError(f"cuEventQuery failed with {status.name}")
    return not status


def order_streams(earlier: int, later: int) -> None:
    """Make what comes to `later` wait for what `earlier` now holds. The host waits for nothing."""
    event = new_event()
    try:
        call("cuEventRecord", event, earlier)
        call("cuStreamWaitEvent", later, event, 0)
    finally:
        call("cuEventDestroy", event)


@contextmanager
def despite_capture() -> Iterator[None]:
    """Allow calls that a graph need not replay, such as loading a kernel. The driver refuses those during a capture."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", previous)
