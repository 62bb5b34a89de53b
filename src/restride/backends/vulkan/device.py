"""Finding adapters, opening one, and queueing work on it."""

import importlib.util
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from restride.backends.vulkan.schedule import Shader, shaders_for
from restride.backends.vulkan.shaders import ShaderFamily, shader_source
from restride.caches import cached
from restride.jit import cache
from restride.layout.rounding import ceil_div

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
