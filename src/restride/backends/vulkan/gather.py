"""Copies through an index: Vulkan's side of `GatheringBackend`. wgsl/items.wgsl describes the shaders' uniforms.

An entry of an index splits into *digits*, one coordinate for each indexed dim. The whole copy is written as one nest,
with a loop over the items and one over each digit, as if every item went to every place. That nest spans all that the
copy may touch, so it is cut like any other. To tell afterwards which steps of such a loop fell into a part, the loop
gets an extra operand, with a stride of 1 in that loop and 0 in the others.
"""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from restride.arrays.operand import Operand
from restride.backends.vulkan import shaders
from restride.backends.vulkan.device import QUAD_BYTES, Dispatch, Memory, VulkanDevice, index_errors_of, open_device
from restride.backends.vulkan.launch import BINDING_ALIGNMENT, Dispatcher, UnboundDispatch, upload_table, window_of
from restride.backends.vulkan.packing import LANES, BufferLayout, as_nchw, packed_dim_of
from restride.backends.vulkan.schedule import (
    INVOCATIONS,
    MAX_LOOPS,
    Addressing,
    Shader,
    ShaderSchedule,
    coordinates,
    count_row_loops,
    divisor_words,
    halves,
    loop_words,
    may_share_quads,
    quads_touched,
    with_strides,
)
from restride.backends.vulkan.shaders import ShaderFamily, require_supported
from restride.caches import cached
from restride.jit import cache
from restride.layout.core import Layout
from restride.layout.rounding import ceil_div, round_up
from restride.plan.index import Entries, Gather
from restride.plan.nest import COEFFICIENT, DESTINATION, ONCE, SOURCE, Loop, Nest
from restride.plan.plan import Access, Storage, Transfer
from restride.plan.view import View

_SIDES = SOURCE, DESTINATION
_OPERANDS = COEFFICIENT + 1
# A shader divides numbers below this. A dispatch has half as many units, since a short row may reach into two quads.
_MAX_INDEX = 1 << 30
_ALL_LANES = (1 << LANES) - 1


class GatherDispatch(NamedTuple):
    """One dispatch. `nest` spans all that it may touch."""

    nest: Nest
    schedule: ShaderSchedule


class GatherSchedule:
    def __init__(self, job: Gather, binding_bytes: int) -> None:
        self._job, self._binding_bytes = job, binding_bytes
        accesses = job.item.source, job.item.destination
        packed = [packed_dim_of(access.storage.layout) for access in accesses]
        strided = [with_strides(*pair) for pair in zip(accesses, packed)]
        (plan,) = job.item._replace(source=strided[SOURCE], destination=strided[DESTINATION]).plans()
        shape, _, dtype = accesses[DESTINATION].storage
        conversion = plan.conversion
        require_supported(conversion and conversion._replace(source=accesses[SOURCE].storage.dtype, destination=dtype))
        if (extent := max(map(job.extent, _SIDES))) > _MAX_INDEX:
            raise ValueError(f"the indexed dims have {extent} places: the limit on Vulkan is {_MAX_INDEX}")

        nest, units = plan.nest.merged(), [plan.source_itemsize, plan.destination_itemsize]
        digits = [job.digits(side, strided[side].storage) for side in _SIDES]
        if not conversion:
            steps = [digit.stride for side in digits for digit in side]
            run, *outer = nest.in_units(plan.source_itemsize, 1).loops or (ONCE,)
            steps += [stride for loop in outer for stride in loop.strides]
            # Between buffers, narrow elements move as words where they can.
            is_widened = not any(packed) and run.strides == (1, 1, 0)
            units = [math.gcd(4, run.extent if is_widened else plan.source_itemsize, *steps)] * 2
            nest = nest.in_units(plan.source_itemsize, units[SOURCE])
        # A shader may overwrite the padding past `length`. A buffer is given none, since the array may be a view of a
        # longer one.
        length = as_nchw(cast(tuple[int, ...], shape))[packed[1]] if packed[1] else 1 << 62
        self.sides = (
            Addressing(units[SOURCE], packed[SOURCE]),
            Addressing(units[DESTINATION], packed[DESTINATION], length),
        )
        self.family = ShaderFamily(units[0], units[1], packed[0] is not None, packed[1] is not None, conversion)

        def in_units(extent: int, source: int, destination: int, row: int = 0) -> Loop:
            return Loop(extent, (source // units[SOURCE], destination // units[DESTINATION], row))

        steps = [0 if job.walks[side].entries else digits[side][0].stride for side in _SIDES]
        self._items = in_units(job.items, steps[SOURCE], steps[DESTINATION], job.row_step)
        self._digits = [
            [in_units(extent, stride * (side == SOURCE), stride * (side == DESTINATION)) for extent, stride in each]
            if job.walks[side].entries
            else []
            for side, each in enumerate(digits)
        ]
        counted = [self._items, *self._digits[SOURCE], *self._digits[DESTINATION]]
        if len(nest.loops) + len(counted) > MAX_LOOPS:
            raise ValueError(f"the copy has {len(nest.loops) + len(counted)} dims: the limit on Vulkan is {MAX_LOOPS}")
        loops = [
            Loop(loop.extent, (*loop.strides, *(int(at == own) for own in range(len(counted)))))
            for at, loop in enumerate(
                [*(in_units(loop.extent, *loop.strides) for loop in nest.loops), *counted], start=-len(nest.loops)
            )
        ]
        whole = Nest(tuple(loop for loop in loops if loop.extent != 1), (0,) * (_OPERANDS + len(counted)))
        self.cuts = (
            [GatherDispatch(part, each) for part in self._cut(whole) for each in self._schedules(part)]
            if whole.size
            else []
        )

    def _cut(self, nest: Nest) -> Iterator[Nest]:
        extents = [loop.extent if not any(loop.strides[_OPERANDS + 1 :]) else 1 for loop in nest.loops]
        sizes = extents if math.prod(extents) > _MAX_INDEX // 2 else []
        for operand, side in enumerate(self.sides):
            low, high = nest.span(operand)
            if side.packed_dim is None and (high + 1 - low) * side.unit_bytes > self._binding_bytes:
                sizes = [(loop.extent - 1) * abs(loop.strides[operand]) for loop in nest.loops]
        if not sizes:
            yield nest
            return
        for half in halves(nest, sizes.index(max(sizes))):
            yield from self._cut(half)

    def _schedules(self, part: Nest) -> Iterator[ShaderSchedule]:
        destination = self.sides[DESTINATION]
        spans = [part.span(operand) for operand in range(_OPERANDS, len(part.offsets))]
        (first_item, count), *windows = [(low, high + 1 - low) for low, high in spans]
        items, digits = self._items._replace(extent=count), [*self._digits[SOURCE], *self._digits[DESTINATION]]
        within = (
            Loop(loop.extent, loop.strides[:_OPERANDS]) for loop in part.loops if not any(loop.strides[_OPERANDS:])
        )
        nest = Nest(tuple(within), part.offsets[:_OPERANDS])

        items_make_row = items.destination == 1
        row_loops = 0 if items_make_row else count_row_loops(nest)
        row, outer = nest.loops[:row_loops], nest.loops[row_loops:]
        if not (row or items_make_row):
            row = (Loop(1, (1, 1, 0)),)
        length = count if items_make_row else math.prod(loop.extent for loop in row)
        between = [*outer, *digits, *([] if items_make_row else [items])]
        row_quads, rows = quads_touched(nest, length, between), math.prod(loop.extent for loop in outer)
        quads = row_quads * rows * (1 if items_make_row else count)
        # An item that is skipped leaves a hole in a row of items.
        shares_quads = items_make_row or may_share_quads(nest, length, between, destination)
        may_share_texels = destination.packed_dim and any(coordinates(digit.destination)[0] % LANES for digit in digits)

        loops = (*row, *outer)
        first_digits = len(loops), len(loops) + len(self._digits[SOURCE])
        shape = (
            *(*divisor_words(row_quads), *divisor_words(self._rows_inside(outer))),
            *(quads, len(row), length, first_item),
            *(word for side in _SIDES for word in self._lookup_words(side, first_digits[side])),
            *loop_words(items),
        )
        digit_words = tuple(
            word
            for digit, (first, taken) in zip(digits, windows)
            for word in loop_words(digit._replace(strides=(*digit.strides[:COEFFICIENT], first)), taken)
        )
        for lanes in [1 << lane for lane in range(LANES)] if may_share_texels else [_ALL_LANES]:
            yield ShaderSchedule(
                Shader("item_units" if items_make_row else "item_rows", shares_quads),
                ceil_div(quads * destination.unit_bytes, 4 * INVOCATIONS),
                loops,
                row[0] if row else ONCE,
                (*shape, lanes),
                f"gather: invocations fill the quads of rows of {length} units",
                digit_words,
            )

    def _rows_inside(self, outer: tuple[Loop, ...]) -> int:
        """How many rows of one item come before the next item, going by the side that has no index, if there is one.

        Only on that side are neighbouring items sure to be near each other in memory.
        """
        side = DESTINATION if self._digits[SOURCE] else SOURCE
        items = (self._digits[side] or [self._items])[0]

        def distance(loop: Loop) -> list[int]:
            return list(map(abs, coordinates(loop.strides[side])[::-1]))

        inside = max((at for at, loop in enumerate(outer, start=1) if distance(loop) <= distance(items)), default=0)
        return math.prod(loop.extent for loop in outer[:inside])

    def _lookup_words(self, side: int, first_digit: int) -> tuple[int, ...]:
        """The struct `Lookup`."""
        entries = self._job.walks[side].entries
        if entries is None:
            return (0,) * 8
        sizes = self._job.extent(side), entries.storage.dtype.itemsize // 4, entries.stride // 4
        ignored = struct.unpack("<2i", struct.pack("<q", entries.ignored or 0))
        return first_digit, first_digit + len(self._digits[side]), *sizes, entries.ignored is not None, *ignored


# --- Launching.


def walks(layout: Layout, is_indexed: bool) -> bool:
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
