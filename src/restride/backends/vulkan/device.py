"""Finding adapters and opening one; its queue, its buffers and textures, and the errors that its shaders report."""

import importlib.util
import math
import os
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np

from restride.backends.vulkan.packing import LANES, TEXEL_FORMATS, texture_size
from restride.backends.vulkan.schedule import Shader, shaders_for
from restride.backends.vulkan.shaders import ShaderFamily, shader_source
from restride.caches import cached
from restride.jit import cache
from restride.layout.rounding import ceil_div, round_up
from restride.plan.index import bad_entry_error

_PREFERRED_TYPES = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
# Lets a shader read the texture that it writes. wgpu offers it on every Vulkan adapter.
_READ_WRITE_TEXTURES = "texture-adapter-specific-format-features"
_RUNTIME_FOLDER = "XDG_RUNTIME_DIR"

_lock = threading.RLock()
_devices: dict[str, "VulkanDevice"] = {}


class Dispatch(NamedTuple):
    """`bindings` gives wgpu's resource for each binding number."""

    pipeline: Any
    bindings: Mapping[int, Any]
    workgroups: int


class VulkanDevice:
    def __init__(self, name: str, adapter: Any) -> None:
        self.name, self.description = name, _describe(adapter)
        self.is_software: bool = adapter.info["adapter_type"] == "CPU"
        features = [_READ_WRITE_TEXTURES, *adapter.features & {"timestamp-query"}]
        self._wgpu = adapter.request_device_sync(required_features=features, required_limits=adapter.limits)
        self._process = os.getpid()
        self._families: dict[ShaderFamily, dict[Shader, Any]] = {}
        self._recorded: list[Dispatch] | None = None
        limits = self._wgpu.limits
        self.max_bytes: int = limits["max-buffer-size"]
        self.max_texels: int = limits["max-texture-dimension-3d"]
        self.max_workgroups: int = limits["max-compute-workgroups-per-dimension"]
        # Shaders count a binding's bytes in an i32.
        self.binding_bytes: int = min(limits["max-storage-buffer-binding-size"], 1 << 30)

    @property
    def wgpu(self) -> Any:
        """wgpu's `GPUDevice`."""
        if os.getpid() != self._process:
            raise RuntimeError(f"{self.name} was opened before this process forked: use the 'spawn' start method")
        return self._wgpu

    def pipelines(self, family: ShaderFamily) -> dict[Shader, Any]:
        """The pipeline of each shader in `family`. All are built at once, so that no later size has to wait for one."""
        if family not in self._families:
            with _lock:
                if family not in self._families:
                    shaders = shaders_for(family.writes_texture)
                    self._families[family] = {shader: self.build(shader_source(family, shader)) for shader in shaders}
                    cache.loaded_kernels.update((self.name, family, shader) for shader in shaders)
        return self._families[family]

    def build(self, source: str) -> Any:
        module = self.wgpu.create_shader_module(code=source)
        return self.wgpu.create_compute_pipeline(layout="auto", compute={"module": module, "entry_point": "main"})

    @contextmanager
    def recording(self) -> Iterator[list[Dispatch]]:
        """For the benchmark: collects what any thread submits meanwhile, and runs none of it."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    def submit(self, dispatches: Sequence[Dispatch], timestamps: Any = None) -> None:
        """Queue the dispatches, without waiting. `timestamps` is a query set for the times before and after them."""
        if self._recorded is not None:
            self._recorded += dispatches
            return
        device = self.wgpu
        encoder = device.create_command_encoder()
        writes = timestamps and {
            "query_set": timestamps,
            "beginning_of_pass_write_index": 0,
            "end_of_pass_write_index": 1,
        }
        work = encoder.begin_compute_pass(timestamp_writes=writes)
        for pipeline, bindings, workgroups in dispatches:
            entries = [{"binding": number, "resource": resource} for number, resource in bindings.items()]
            work.set_pipeline(pipeline)
            work.set_bind_group(0, device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries))
            rows = ceil_div(workgroups, self.max_workgroups)
            work.dispatch_workgroups(ceil_div(workgroups, rows), rows)
        work.end()
        device.queue.submit([encoder.finish()])


def adapter_names() -> list[str]:
    """A line for each Vulkan adapter, best first. There are none without wgpu or without a driver."""
    found = adapters() if importlib.util.find_spec("wgpu") else []
    return [f"vulkan:{index} {_describe(adapter)}" for index, adapter in enumerate(found)]


@cached
def adapters() -> list[Any]:
    try:
        import wgpu
    except ModuleNotFoundError as error:
        raise RuntimeError("Vulkan needs wgpu: pip install 'restride[vulkan]'") from error
    with _without_wayland_complaints():
        found = [adapter for adapter in wgpu.gpu.enumerate_adapters_sync() if adapter.info["backend_type"] == "Vulkan"]
    return sorted(found, key=lambda adapter: _PREFERRED_TYPES.index(adapter.info["adapter_type"]))


@contextmanager
def _without_wayland_complaints() -> Iterator[None]:
    """Mesa looks for a Wayland display while it lists adapters, and libwayland prints an error if XDG_RUNTIME_DIR is
    not an absolute path, as in most containers. Under /dev/null it finds no display either, and says nothing.
    """
    with _lock:
        given = os.environ.get(_RUNTIME_FOLDER)
        if given and os.path.isabs(given):
            yield
            return
        os.environ[_RUNTIME_FOLDER] = os.devnull
        try:
            yield
        finally:
            if given is None:
                del os.environ[_RUNTIME_FOLDER]
            else:
                os.environ[_RUNTIME_FOLDER] = given


def open_device(device: int | str = 0) -> VulkanDevice:
    """`device` is an adapter's index, "vulkan:<index>" or "vulkan"."""
    if isinstance(device, str) and device in _devices:
        return _devices[device]
    text = "".join(str(device).lower().split())
    index = "0" if text == "vulkan" else text.removeprefix("vulkan:")
    with _lock:
        found = adapters()
        if not found:
            raise RuntimeError(
                "no Vulkan driver was found: install your GPU's, or a software one "
                "(on Debian and Ubuntu, mesa-vulkan-drivers and libvulkan1)"
            )
        if index not in map(str, range(len(found))):
            raise ValueError(f"device={device!r} is not a Vulkan adapter: there is {'; '.join(adapter_names())}")
        name = f"vulkan:{index}"
        if name not in _devices:
            _devices[name] = VulkanDevice(name, found[int(index)])
        return _devices[name]


def _describe(adapter: Any) -> str:
    info = adapter.info
    kind = "software" if info["adapter_type"] == "CPU" else info["adapter_type"]
    return f"{info['device']}, {info['description']}, {kind}"


# --- Buffers and textures on a device.

# Buffers are padded to the widest quad.
QUAD_BYTES = 16
# Uploads and downloads are staged in pieces of this size, which bounds the extra memory of a download.
_STAGING_BYTES = 1 << 26


class Memory:
    """A buffer or a texture. `resource` is None if it is empty, because binding an empty buffer aborts wgpu."""

    def __init__(self, device: VulkanDevice, shape: tuple[int, ...], dtype: np.dtype, packed_dim: int | None) -> None:
        self.device, self.packed_dim = device, packed_dim
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.resource: Any = None
        self.view: Any = None
        if self.nbytes:
            self._allocate(shape, dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        import wgpu

        device, what = self.device, f"a {dtype} tensor of shape {shape}"
        size = round_up(self.nbytes, QUAD_BYTES)
        if self.packed_dim is not None:
            texels = texture_size(shape, self.packed_dim)
            size = round_up(math.prod(texels) * LANES * dtype.itemsize, QUAD_BYTES)
            if max(texels) > device.max_texels:
                raise ValueError(
                    f"{what} with packed_dim={self.packed_dim} needs a texture of {' x '.join(map(str, texels))} "
                    f"texels: the limit on {device.name} is {device.max_texels} to a side, so use a buffer"
                )
        if size > device.max_bytes:
            raise ValueError(f"{what} needs {size} bytes: the limit on {device.name} is {device.max_bytes}")
        try:
            if self.packed_dim is None:
                self.resource = device.wgpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
            else:
                self.resource = device.wgpu.create_texture(
                    size=texels,
                    dimension="3d",
                    format=TEXEL_FORMATS[dtype.itemsize],
                    usage="TEXTURE_BINDING|STORAGE_BINDING|COPY_SRC|COPY_DST",
                )
                self.view = self.resource.create_view()
        except wgpu.GPUError as error:
            raise MemoryError(f"{device.name} has no room for {what}, {size} bytes: {error}") from error

    def write(self, data: np.ndarray) -> None:
        """Queue filling a buffer with these bytes, which are copied before this returns."""
        queue = self.device.wgpu.queue
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            whole = piece.size // 4 * 4
            if whole:
                queue.write_buffer(self.resource, start, piece[:whole])
            if whole < piece.size:
                queue.write_buffer(self.resource, start + whole, piece[whole:].tobytes().ljust(4, b"\0"))
            queue.submit([])

    def read(self) -> np.ndarray:
        """Wait for the queue, and give a buffer's bytes."""
        data = np.empty(self.nbytes, np.uint8)
        for start in range(0, data.size, _STAGING_BYTES):
            piece = data[start : start + _STAGING_BYTES]
            staged = self.device.wgpu.queue.read_buffer(self.resource, start, round_up(piece.size, 4))
            piece[:] = np.frombuffer(staged, np.uint8, piece.size)
        return data

    def __int__(self) -> NoReturn:
        raise TypeError(
            f"a tensor on {self.device.name} has no host address, which scale=, bias= and assumed_align= need: "
            "expected a host array"
        )


# --- How a shader tells the host that an entry of an index is out of range.

# WGSL's struct `Report`: the extent of the indexed dim, or 0 if all is well, and the entry that is out of range.
_REPORT = struct.Struct("<Iq")


class IndexErrors:
    """`is_due` is set when a shader that reads an unchecked index has been queued."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device, self.is_due = device, False
        self.buffer = device.wgpu.create_buffer(size=_REPORT.size, usage="STORAGE|COPY_SRC|COPY_DST")

    def raise_any(self) -> None:
        """Waits for the queue, if a report is due."""
        if self.is_due:
            queue, self.is_due = self._device.wgpu.queue, False
            extent, entry = _REPORT.unpack(queue.read_buffer(self.buffer))
            if extent:
                queue.write_buffer(self.buffer, 0, bytes(_REPORT.size))
                raise bad_entry_error(entry, extent, self._device.name, "index_select or index_copyto")


@cached
def index_errors_of(device: VulkanDevice) -> IndexErrors:
    return IndexErrors(device)
