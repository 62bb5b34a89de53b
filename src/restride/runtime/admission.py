"""The arrays that a dynamic layout admits: checking one, and making a range of examples to compile for."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from restride.arrays.operand import Description
from restride.layout.core import Layout, leaves, span
from restride.layout.expression import Size, evaluate, known_divisor
from restride.layout.rounding import ceil_div

_INT32_MAX = (1 << 31) - 1
# Extents to try for a dynamic dim. Together they call for each class of kernel: channels, the tile sizes, and the
# widths of a folded element.
_SHORT_EXTENTS = (2, 3, 4, 8, 13, 40)
# Bytes in an example, and what is added to its power-of-two extents. The CPU writes these three directly, through
# scratch, and by streaming.
_SIZES = ((1 << 20, 3), (1 << 22, 0), (1 << 26, 3))


class Admission(NamedTuple):
    """`layout` is in elements, and `example` is the array that it was made from."""

    example: Description
    layout: Layout
    use_32bit_stride: bool = False
    alignment: int = 1

    def require(self, found: Description, address: int) -> None:
        _require_admitted(found, self.example, self.layout, self.use_32bit_stride)
        require_alignment(found, address, self.alignment)


def _require_admitted(found: Description, example: Description, layout: Layout, use_32bit_stride: bool) -> None:
    def refuse(problem: str) -> ValueError:
        return ValueError(f"{problem}: the kernel was compiled for {layout}, and the array is {found}")

    if found.dtype != example.dtype:
        raise TypeError(f"the array has dtype {found.dtype}: the kernel was compiled for {example.dtype}")
    if found.device != example.device:
        raise refuse(f"expected an array on {example.device}, found one on {found.device}")
    if len(found.shape) != len(example.shape):
        raise refuse(f"expected {len(example.shape)} dims, found {len(found.shape)}")
    if not (isinstance(example.strides, tuple) and isinstance(found.strides, tuple)) and found == example:
        return
    if not isinstance(example.strides, tuple):
        raise refuse(f"expected exactly {example}")
    strides = found.element_strides
    # Extents first: a wrong one also makes the strides outside it wrong.
    for dim, (extent, (wanted_extent, _)) in enumerate(zip(found.shape, leaves(layout))):
        if expected := _mismatch(extent, wanted_extent):
            raise refuse(f"dim {dim}: expected extent {expected}, found {extent}")
    for dim, (extent, stride, (_, wanted_stride)) in enumerate(zip(found.shape, strides, leaves(layout))):
        # A stride that is never taken cannot be wrong.
        if (expected := _mismatch(stride, wanted_stride)) and extent > 1 and 0 not in found.shape:
            raise refuse(f"dim {dim}: expected stride {expected}, found {stride}")
    if use_32bit_stride and 0 not in found.shape:
        low, high = span(zip(found.shape, strides))
        if (count := high - low + 1) > _INT32_MAX:
            raise refuse(f"expected at most 2^31 - 1 elements spanned with use_32bit_stride, found {count}")


def require_alignment(description: Description, address: int, alignment: int) -> None:
    if address % alignment and 0 not in description.shape:
        lowest_bit = int(address) & -int(address)
        raise ValueError(f"the array's pointer is aligned to {lowest_bit} bytes: expected {alignment}")


def _mismatch(found: int, wanted: Size) -> str | None:
    if isinstance(wanted, int):
        return None if found == wanted else str(wanted)
    divisor = known_divisor(wanted)
    return None if found % divisor == 0 else f"a multiple of {divisor}"


def spread(example: Description, layout: Layout) -> Iterator[Description]:
    """Arrays like `example`, with other dynamic extents. They only steer which kernels are compiled."""
    if not isinstance(example.strides, tuple):
        return
    extents, strides = zip(*leaves(layout)) if example.shape else ((), ())
    dynamic = [dim for dim, extent in enumerate(extents) if not isinstance(extent, int)]
    inner_first = sorted(range(len(extents)), key=lambda dim: (abs(evaluate(strides[dim])), -dim))
    itemsize = example.dtype.itemsize

    def resized(fixed: dict[int, int], nbytes: int, extra: int) -> Description:
        shape = [fixed.get(dim, 1 if dim in dynamic else extent) for dim, extent in enumerate(example.shape)]
        free = [dim for dim in dynamic if dim not in fixed]
        room = nbytes // (itemsize * max(1, math.prod(shape)))
        for dim in free:
            shape[dim] = (1 << ceil_div(room.bit_length(), len(free))) + extra
        for dim in dynamic:
            shape[dim] += -shape[dim] % known_divisor(extents[dim])
        steps, inner = [0] * len(shape), 1
        for dim in inner_first:
            stride = strides[dim]
            if not isinstance(stride, int):
                # The innermost stride is part of a kernel's pattern. The others follow the extents inside them.
                stride = evaluate(stride) if inner == 1 else inner if evaluate(stride) >= 0 else -inner
            steps[dim], inner = stride * itemsize, max(inner, abs(stride) * shape[dim])
        return example._replace(shape=tuple(shape), strides=tuple(steps))

    if dynamic:
        short = {dim: example.shape[dim] for dim in dynamic if 0 < example.shape[dim] <= _SHORT_EXTENTS[3]}
        for fixed in ({}, *({dim: extent} for dim, extent in short.items()), short):
            yield from (resized(fixed, *size) for size in _SIZES)
        yield from (resized({dim: extent}, *_SIZES[0]) for dim in dynamic for extent in _SHORT_EXTENTS)
