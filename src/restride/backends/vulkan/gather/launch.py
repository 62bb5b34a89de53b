"""Vulkan's side of `GatheringBackend`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from restride.arrays.operand import Operand
from restride.backends.vulkan import shaders
from restride.backends.vulkan.device import QUAD_BYTES, Dispatch, Memory, VulkanDevice, index_errors_of, open_device
from restride.backends.vulkan.gather.schedule import GatherSchedule
from restride.backends.vulkan.launch import BINDING_ALIGNMENT, Dispatcher, UnboundDispatch, upload_table, window_of
from restride.backends.vulkan.packing import BufferLayout, packed_dim_of
from restride.backends.vulkan.schedule import Shader
from restride.caches import cached
from restride.jit import cache
from restride.layout.core import Layout
from restride.layout.rounding import round_up
from restride.plan.index import Entries, Gather
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE
from restride.plan.plan import Access, Storage, Transfer
from restride.plan.view import View


def walks(layout: Layout) -> bool:
    return packed_dim_of(layout) is not None


def run(
    job: Gather,
    handles: Sequence[Any],
    indices: Sequence[Any],
    table: Any,
    device: str,
    allocate: Callable[[int], Operand | None],
) -> None:
    gpu, walks = open_device(device), list(job.walks)
    dispatches: list[Dispatch] = []
    errors, buffers = index_errors_of(gpu), list(indices)
    for side, (index, (_, entries)) in enumerate(zip(indices, job.walks)):
        if entries and job.items and isinstance(index, Memory) and index.packed_dim:
            unpacked, buffers[side], unpacking = _unpack(gpu, entries, index)
            walks[side], dispatches = walks[side]._replace(entries=unpacked), dispatches + unpacking
    if not (unbound := _schedule(job._replace(walks=(walks[0], walks[1])), gpu, gpu.binding_bytes)):
        return
    read, written = (None if index is None else _binding(gpu, index) for index in buffers)
    # The shader binds two indices, whether or not it reads both.
    extras = {shaders.SOURCE_INDEX: read or written, shaders.DESTINATION_INDEX: written or read}
    extras[shaders.REPORT] = {"buffer": errors.buffer}
    if table is not None:
        extras[shaders.COEFFICIENTS] = upload_table(gpu, table)
    gpu.submit([*dispatches, *(each.bound(handles[SOURCE], handles[DESTINATION], extras) for each in unbound)])
    if any(isinstance(index, Memory) for index in indices):
        errors.is_due = True


@cached
def _schedule(job: Gather, device: VulkanDevice, binding_bytes: int) -> list[UnboundDispatch]:
    gather, unbound = GatherSchedule(job, binding_bytes - BINDING_ALIGNMENT - QUAD_BYTES), []
    for nest, schedule in gather.cuts:
        origins, windows = zip(*(window_of(nest, operand, side) for operand, side in enumerate(gather.sides)))
        data = schedule.uniforms((*origins, nest.offsets[COEFFICIENT]), *gather.sides)
        uniforms = device.wgpu.create_buffer_with_data(data=data, usage="STORAGE")
        pipeline = _pipeline(device, gather.family, schedule.shader)
        unbound.append(UnboundDispatch(pipeline, uniforms, windows[SOURCE], windows[DESTINATION], schedule.workgroups))
    return unbound


@cached
def _pipeline(device: VulkanDevice, family: shaders.ShaderFamily, shader: Shader) -> Any:
    pipeline = device.build(shaders.shader_source(family, shader))
    cache.loaded_kernels.add((device.name, family, shader))
    return pipeline


def _unpack(device: VulkanDevice, entries: Entries, index: Memory) -> tuple[Entries, Memory, list[Dispatch]]:
    """Shaders read an index only from a buffer. For one in a texture: its new entries, buffer and dispatches."""
    shape, _, dtype = entries.storage
    storage, whole = Storage(shape, BufferLayout(shape, (dtype.itemsize,) * len(shape)), dtype), View.whole(shape)
    buffer = Memory(device, shape, dtype, None)  # type: ignore[arg-type]
    dispatcher = Dispatcher(Transfer(Access(whole, entries.storage), Access(whole, storage)), device)
    return entries._replace(storage=storage), buffer, dispatcher.dispatches(index, buffer)


def _binding(device: VulkanDevice, index: np.ndarray | Memory) -> dict[str, Any]:
    if round_up(index.nbytes, QUAD_BYTES) > device.binding_bytes:
        raise ValueError(f"an index has {index.nbytes} bytes: the limit on {device.name} is {device.binding_bytes}")
    if isinstance(index, Memory):
        return {"buffer": index.resource}
    return {"buffer": device.wgpu.create_buffer_with_data(data=index, usage="STORAGE")}
