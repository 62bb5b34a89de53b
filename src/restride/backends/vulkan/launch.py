"""Vulkan's side of the interface that `restride.backends.protocol` describes."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.backends.protocol import PreparedCopy
from restride.backends.vulkan import shaders
from restride.backends.vulkan.device import QUAD_BYTES, Dispatch, Memory, VulkanDevice, open_device
from restride.backends.vulkan.packing import (
    TEXEL_FORMATS,
    BufferLayout,
    as_nchw,
    fits_a_texture,
    packed_dim_of,
)
from restride.backends.vulkan.schedule import Addressing, coordinates, cut, in_words, make_schedule, unit_nests
from restride.backends.vulkan.shaders import ShaderFamily, require_supported
from restride.layout.rounding import ceil_div, round_up
from restride.plan.conversion import find_conversion
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE, Nest
from restride.plan.plan import Transfer

# Every device accepts a binding that starts at a multiple of this.
BINDING_ALIGNMENT = 256


class _ShaderChoice(NamedTuple):
    """The first of `families` runs this copy. Other sizes may need the others, so all are built together."""

    nests: list[Nest]
    source: Addressing
    destination: Addressing
    families: list[ShaderFamily]


class UnboundDispatch(NamedTuple):
    """A dispatch, less the two tensors. The windows are the offset and size to bind, where a side is a buffer."""

    pipeline: Any
    uniforms: Any
    source_window: dict[str, int]
    destination_window: dict[str, int]
    workgroups: int

    def bound(self, source: Memory, destination: Memory, others: Mapping[int, Any]) -> Dispatch:
        bindings = {
            shaders.UNIFORMS: {"buffer": self.uniforms},
            shaders.SOURCE: source.view or {"buffer": source.resource, **self.source_window},
            shaders.DESTINATION: destination.view or {"buffer": destination.resource, **self.destination_window},
            **others,
        }
        if source.packed_dim is None:
            bindings[shaders.SOURCE_WORDS] = bindings[shaders.SOURCE]
        return Dispatch(self.pipeline, bindings, self.workgroups)


class Dispatcher:
    """A prepared copy.

    It is scheduled at the launch, since only the destination's `Memory` says whether it is a texture, and where its
    padding is.
    """

    def __init__(self, transfer: Transfer, device: VulkanDevice) -> None:
        self._transfer, self._device = transfer, device
        self._expected = _expected_packed_dim(transfer)
        self._choice = _choose_shaders(transfer, self._expected)
        # By the destination's packed dim and size. Only the latest is kept, because each holds a buffer.
        self._unbound: dict[tuple[int | None, int], list[UnboundDispatch]] = {}

    def dispatches(self, source: Memory, destination: Memory, coefficients: Any = None) -> list[Dispatch]:
        if not self._choice.nests:
            return []
        key = destination.packed_dim, destination.nbytes
        if (unbound := self._unbound.get(key)) is None:
            unbound = self._schedule(*key)
            self._unbound = {key: unbound}
        table = {shaders.COEFFICIENTS: upload_table(self._device, coefficients)} if self._transfer.affine else {}
        return [each.bound(source, destination, table) for each in unbound]

    def _schedule(self, packed_dim: int | None, nbytes: int) -> list[UnboundDispatch]:
        device = self._device
        nests, source, destination, families = (
            self._choice if packed_dim == self._expected else _choose_shaders(self._transfer, packed_dim)
        )
        if packed_dim is None:
            destination = destination._replace(length=ceil_div(nbytes, destination.unit_bytes))
        pipelines, *_ = [device.pipelines(family) for family in families]
        unbound = []
        for nest in cut(nests, source, destination, device.binding_bytes - BINDING_ALIGNMENT - QUAD_BYTES):
            schedule = make_schedule(nest, source, destination)
            source_origin, source_window = window_of(nest, SOURCE, source)
            destination_origin, destination_window = window_of(nest, DESTINATION, destination)
            data = schedule.uniforms(
                (source_origin, destination_origin, nest.offsets[COEFFICIENT]), source, destination
            )
            uniforms = device.wgpu.create_buffer_with_data(data=data, usage="STORAGE")
            unbound.append(
                UnboundDispatch(
                    pipelines[schedule.shader], uniforms, source_window, destination_window, schedule.workgroups
                )
            )
        return unbound


def upload_table(device: VulkanDevice, table: np.ndarray) -> dict[str, Any]:
    if table.nbytes > device.binding_bytes:
        limit = device.binding_bytes // table[0].nbytes
        raise ValueError(f"scale and bias have {len(table)} values: the limit on {device.name} is {limit}")
    return {"buffer": device.wgpu.create_buffer_with_data(data=table, usage="STORAGE")}


def prepare(transfer: Transfer, device: str, available: Any) -> Dispatcher:
    return Dispatcher(transfer, open_device(device))


def launch(copies: Sequence[PreparedCopy], device: str) -> None:
    if dispatches := [dispatch for prepared, *operands in copies for dispatch in prepared.dispatches(*operands)]:
        open_device(device).submit(dispatches)


def preload(transfers: Sequence[Transfer], device: str) -> Hashable:
    """No size changes a shader, so the first transfer stands for all. `out` may be a buffer or a texture."""
    transfer = transfers[0]
    families = _choose_shaders(transfer, None).families
    if fits_a_texture(transfer.shape, transfer.destination.storage.dtype):
        families += _choose_shaders(transfer, -1).families
    for family in families:
        open_device(device).pipelines(family)
    return tuple(families)


def describe(transfer: Transfer, device: str) -> tuple[dict[str, str], Callable[[], str]]:
    nests, source, destination, (family, *_) = _choose_shaders(transfer, _expected_packed_dim(transfer))
    if not nests:
        return {"kernel": "none: there is nothing to copy"}, str
    schedules = [make_schedule(nest, source, destination) for nest in nests]
    nest, schedule = nests[0], schedules[0]
    itemsize = transfer.source.storage.dtype.itemsize
    decisions = {
        "source": _describe_side(nest, SOURCE, source),
        "destination": _describe_side(nest, DESTINATION, destination),
        "element": str(family.conversion or f"{itemsize} bytes, moved unchanged"),
        "kernel": schedule.summary,
        "stores": "whole quads of four units"
        + (", masked at the ends of rows" if schedule.shader.shares_quads else ""),
        "workgroups": str(sum(each.workgroups for each in schedules)),
        "target": device,
    }
    return decisions, functools.partial(shaders.shader_source, family, schedule.shader)


def _expected_packed_dim(transfer: Transfer) -> int | None:
    """The destination's packed dim. A result that is yet to be allocated will get the source's."""
    _, layout, dtype = transfer.destination.storage
    if packed_dim_of(layout) or isinstance(layout, BufferLayout) or not fits_a_texture(transfer.shape, dtype):
        return packed_dim_of(layout)
    # Any other nesting is a view of a buffer.
    return packed_dim_of(transfer.source.storage.layout) if layout.shape == transfer.shape else None


def _choose_shaders(transfer: Transfer, packed_dim: int | None) -> _ShaderChoice:
    dtype = transfer.destination.storage.dtype
    conversion = find_conversion(transfer.source.storage.dtype, dtype, transfer.affine is not None)
    # The conversion of a complex number is that of its halves, which would hide what was asked for.
    require_supported(conversion and conversion._replace(source=transfer.source.storage.dtype, destination=dtype))
    source_packed_dim = packed_dim_of(transfer.source.storage.layout)
    nests, source_unit, unit = unit_nests(transfer, source_packed_dim, packed_dim)
    families = [ShaderFamily(source_unit, unit, source_packed_dim is not None, packed_dim is not None, conversion)]
    if unit < 4 and not (conversion or source_packed_dim or packed_dim):
        families.append(ShaderFamily(4, 4, False, False, None))
        if widened := in_words(nests, unit):
            nests, source_unit, unit = widened, 4, 4
            families.reverse()
    if packed_dim is None:
        length = ceil_div(math.prod(transfer.shape) * dtype.itemsize, unit)
    else:
        length = as_nchw(transfer.shape)[packed_dim]
    return _ShaderChoice(
        nests, Addressing(source_unit, source_packed_dim), Addressing(unit, packed_dim, length), families
    )


def window_of(nest: Nest, operand: int, side: Addressing) -> tuple[int, dict[str, int]]:
    """The address of the nest within the part of a buffer to bind, and that part."""
    if side.packed_dim is not None:
        return nest.offsets[operand], {}
    low, high = nest.span(operand)
    offset = low * side.unit_bytes // BINDING_ALIGNMENT * BINDING_ALIGNMENT
    size = round_up((high + 1) * side.unit_bytes, QUAD_BYTES) - offset
    return nest.offsets[operand] - offset // side.unit_bytes, {"offset": offset, "size": size}


def _describe_side(nest: Nest, operand: int, side: Addressing) -> str:
    steps = [coordinates(loop.strides[operand]) for loop in nest.loops]
    extents = ",".join(str(loop.extent) for loop in nest.loops)
    if side.packed_dim is None:
        strides = ",".join(str(step[0]) for step in steps)
        return f"buffer, ({extents}):({strides}) in {side.unit_bytes}-byte units, innermost dim first"
    directions = ["x", "y", "z"]
    directions.insert(0, directions.pop(-1 - side.packed_dim))
    strides = ",".join("".join(f"{size:+}{to}" for size, to in zip(step, directions) if size) or "0" for step in steps)
    return f"{TEXEL_FORMATS[side.unit_bytes]} texture with packed_dim={side.packed_dim}, ({extents}):({strides})"
