"""Reading and writing a buffer through a swizzled layout, on the CPU."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride import arrays
from restride.arrays.dtypes import has_gaps
from restride.arrays.numpy import NUMPY
from restride.arrays.operand import Description, Operand, numpy_address, require_distinct_elements
from restride.arrays.torch import has_lazy_bit
from restride.backends.cpu.tuning import LANE
from restride.caches import Cache, cached
from restride.layout.core import span
from restride.layout.swizzle import Swizzle
from restride.locks import import_late
from restride.plan.swizzled import SwizzledCopy
from restride.runtime import context as native
from restride.runtime.context import Context
from restride.runtime.dispatch import assign_now, assignment, source_for
from restride.runtime.execute import run
from restride.runtime.request import Request, check

# How many plans the builtin tries for one storage and direction, and for how many storages they are remembered.
_RECENT_PLANS, _RECENT_STORAGES = 4, 64


class SwizzledStorage(NamedTuple):
    """`unswizzled` is the tensor as it would be without the swizzle, in a dense buffer, from element `offset` on.

    The buffer's elements are `step` bytes apart, and the first `length` of them include all that the tensor has.
    """

    buffer: Description
    unswizzled: Description
    swizzle: Swizzle
    offset: int
    step: int
    length: int


class Swizzled:
    """A buffer and its storage. `plans[False]` has the plans of the last few reads, and `plans[True]` of writes."""

    def __init__(self, array: Any, storage: SwizzledStorage) -> None:
        self.array, self.storage, self.plans = array, storage, _recent_plans[storage]

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold addresses.
        return Swizzled, (self.array, self.storage)

    def buffer(self, name: str, write: bool) -> Operand:
        buffer, original = arrays.operand(self.array, name, write), self.storage.buffer
        if buffer.description != original:
            raise ValueError(f"{name} was made from an array of {original}, which is now {buffer.description}")
        if write:
            require_distinct_elements(original, name)
        if write and has_lazy_bit(self.array):
            raise ValueError(f"the buffer of {name} is a lazy conjugate or negative: expected a resolved tensor")
        return buffer


def read_out(source: Swizzled, name: str) -> Operand:
    """The values of `source` in a C-ordered temporary.

    It keeps the buffer's adapter, so a result that is allocated like it is of the buffer's library.
    """
    buffer, temporary = source.buffer(name, write=False), _empty_like(source.storage.unswizzled)
    assign_swizzled(native.shared, [temporary.handle], [source], (name, "result"))
    return buffer._replace(description=temporary.description, handle=temporary.handle)


def assign_swizzled(context: Context, dsts: Sequence[Any], srcs: Sequence[Any], names: tuple[str, str]) -> None:
    """`assign_now`, where some of the arrays are `Swizzled`. All pairs are checked first, and then copied in turn."""
    pairs = [(dst, src, [name.format(at) for name in names]) for at, (dst, src) in enumerate(zip(dsts, srcs))]
    for position, (dst, src, its_names) in enumerate(pairs):
        try:
            _check_pair(dst, src, *its_names)
        except (ValueError, TypeError) as error:
            raise error if len(pairs) == 1 else type(error)(f"pair {position}: {error}") from None
    for dst, src, (src_name, dst_name) in pairs:
        if isinstance(dst, Swizzled):
            buffer = dst.buffer(dst_name, write=True)
            source = read_out(src, src_name) if isinstance(src, Swizzled) else source_for(src, buffer, src_name, True)
            _copy(dst, buffer, source, writes_buffer=True)
            buffer.adapter.written(buffer)
        elif isinstance(src, Swizzled):
            destination = arrays.operand(dst, dst_name, write=True)
            _copy(src, src.buffer(src_name, write=False), destination, writes_buffer=False)
            destination.adapter.written(destination)
        else:
            assign_now(context, (dst,), (src,))


def _check_pair(dst: Any, src: Any, src_name: str, dst_name: str) -> None:
    def described(side: Swizzled, name: str, write: bool) -> Operand:
        return side.buffer(name, write)._replace(description=side.storage.unswizzled)

    destination = (described if isinstance(dst, Swizzled) else arrays.operand)(dst, dst_name, True)
    source = (
        described(src, src_name, False) if isinstance(src, Swizzled) else source_for(src, destination, src_name, True)
    )
    if isinstance(dst, Swizzled) or isinstance(src, Swizzled):
        for name, side in (dst_name, destination), (src_name, source):
            if side.description.device != "cpu":
                raise ValueError(f"{name} is on {side.description.device}: expected the CPU, as the other is swizzled")
        if has_gaps(destination.description.dtype):
            raise TypeError(f"{dst_name} has gaps between its fields, which a swizzled copy would overwrite")
    _checked[assignment(destination, source).request]


def _copy(swizzled: Swizzled, buffer: Operand, array: Operand, writes_buffer: bool) -> None:
    if isinstance(array.description.strides, tuple) and _copy_if_apart(swizzled, buffer, array, writes_buffer):
        return
    temporary = _empty_like(array.description)
    if writes_buffer:
        _assign(temporary, array)
    is_done = _copy_if_apart(swizzled, buffer, temporary, writes_buffer)
    assert is_done
    if not writes_buffer:
        _assign(array, temporary)


def _assign(destination: Operand, source: Operand) -> None:
    run([assignment(destination, source)], known_apart=True)


def _empty_like(description: Description) -> Operand:
    return NUMPY.operand(np.empty(description.shape, description.dtype), "temporary", write=True)


def _copy_if_apart(swizzled: Swizzled, buffer: Operand, array: Operand, writes_buffer: bool) -> bool:
    storage, copy_swizzled = swizzled.storage, native.load("copy_swizzled")
    unswizzled, way = buffer._replace(description=storage.unswizzled), 1 if writes_buffer else -1
    destination, source = (buffer, array)[::way]
    dst, src = destination.to_numpy(write=True), source.to_numpy()
    tools: Any = native.shared.toolbox
    request, phase = assignment(*(unswizzled, array)[::way]).request, destination.address % LANE
    swizzle, tiles = (import_late(f"restride.backends.cpu.{name}") for name in ("swizzle", "tile_driver"))
    tiled = tiles.plan_tiles(swizzle.plan_passes, _as_nests(request, storage, writes_buffer), phase, tools)

    spans = _span((storage.length,), (storage.step,), storage.buffer.dtype), _span(*array.description[:3])
    sizes = [np.array(side.shape + side.strides, np.int64) for side in (src, dst)]
    schedules = np.frombuffer(tiled.launches[0], np.int64)
    # The words of a `SwizzledCall` in `native/swizzled.py`. The plan keeps alive all that they point to.
    words = [
        word
        for side, its_sizes, span in zip((src, dst), sizes, spans[::-way])
        for word in (id(side.dtype), side.ndim, numpy_address(its_sizes), *span)
    ] + [phase, writes_buffer, numpy_address(schedules)]
    plan = struct.pack(f"{len(words)}q", *words), src.dtype, dst.dtype, sizes, tiled
    if not copy_swizzled(tools, (plan,), dst, src):
        return False
    swizzled.plans[writes_buffer] = (plan, *swizzled.plans[writes_buffer][: _RECENT_PLANS - 1])
    return True


def _span(shape: Any, strides: Any, dtype: np.dtype) -> tuple[int, int]:
    low, high = span(zip(shape, strides))
    return (0, 0) if 0 in shape else (low, high + dtype.itemsize)


@cached
def _as_nests(request: Request, storage: SwizzledStorage, writes_buffer: bool) -> SwizzledCopy:
    return SwizzledCopy.of(_checked[request], storage.swizzle, storage.offset, storage.step, writes_buffer)


_checked = Cache(check)
_recent_plans = Cache(lambda storage: [(), ()], _RECENT_STORAGES)
