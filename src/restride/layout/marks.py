"""Marks, which say what may change between the arrays that one compiled kernel serves."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import SupportsIndex

from restride.layout.core import Layout, leaves
from restride.layout.expression import Size, known_divisor, symbol
from restride.layout.notation import bounded, integer

INT32_MAX = 2**31 - 1


class DimError(ValueError, IndexError):
    """A dim that the array lacks. Like NumPy's AxisError, it is caught as either."""


@dataclass(frozen=True)
class Marked:
    """An array's own shape and element strides, with a flat layout that is true of it and may be dynamic.

    Each dynamic leaf is a symbol of its own, `shape{dim}` or `stride{dim}`. The stride of a dim of size 1 addresses
    nothing, so there the layout may differ from the array.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    use_32bit_stride: bool
    layout: Layout
    stride_order: tuple[int, ...] | None = None
    # Tells this array's symbols from those of another.
    origin: object = field(default=None, compare=False, repr=False)

    @staticmethod
    def static(shape: tuple[int, ...], strides: tuple[int, ...], use_32bit_stride: bool = False) -> Marked:
        shape, strides = tuple(shape), tuple(strides)
        return Marked(shape, strides, use_32bit_stride, Layout(shape, strides), origin=object())

    def mark_layout_dynamic(self, leading_dim: SupportsIndex | None = None) -> Marked:
        """Make every extent and stride dynamic, except the leading stride of 1 and strides of 0."""
        self._check_span()
        leading = self._deduced_leading_dim() if leading_dim is None else self._checked_leading_dim(leading_dim)
        shape = tuple(symbol(f"shape{dim}", extent, origin=self.origin) for dim, extent in enumerate(self.shape))
        strides = tuple(
            stride if dim == leading or stride == 0 else self._dynamic_stride(dim, stride, 1)
            for dim, stride in enumerate(self.strides)
        )
        return replace(self, layout=Layout(shape, strides))

    def mark_compact_shape_dynamic(
        self,
        mode: SupportsIndex,
        stride_order: Iterable[SupportsIndex] | None = None,
        divisibility: SupportsIndex = 1,
    ) -> Marked:
        """Make one extent of a compact array dynamic, and with it the strides of the dims outside it."""
        mode, divisibility = integer(mode, "mode"), integer(divisibility, "divisibility")
        self._check_span()
        if stride_order is not None:
            order = self._checked_order(stride_order)
        else:
            order = self._deduced_order() if self.stride_order is None else self.stride_order
        compact = self._compact_strides(order)
        if not 0 <= mode < len(self.shape):
            raise DimError(f"mode={mode} is out of range for {self._own}; it must be in [0, {len(self.shape)})")
        if divisibility < 1:
            raise ValueError(f"divisibility={divisibility} must be 1 or more")
        if self.shape[mode] % divisibility:
            raise ValueError(
                f"divisibility={divisibility} does not divide {self.shape[mode]}, "
                f"the extent of mode {mode} in {self._own}"
            )

        shape = [extent for extent, _ in leaves(self.layout)]
        shape[mode] = symbol(f"shape{mode}", self.shape[mode], divisibility, origin=self.origin)
        strides: list[Size] = [0] * len(shape)
        inside: Size = 1
        for dim in reversed(order):
            if shape[dim] != 1:
                static = isinstance(inside, int)
                strides[dim] = inside if static else self._dynamic_stride(dim, compact[dim], known_divisor(inside))
            inside = inside * shape[dim]
        return replace(self, layout=Layout(shape, strides), stride_order=order)

    @property
    def _own(self) -> Layout:
        return Layout(self.shape, self.strides)

    def _dynamic_stride(self, dim: int, example: int, divisibility: int) -> Size:
        bits = 32 if self.use_32bit_stride else 64
        return symbol(f"stride{dim}", example, divisibility, bits, signed=True, origin=self.origin)

    def _unit_stride_dims(self) -> list[int]:
        return [dim for dim, stride in enumerate(self.strides) if stride == 1]

    def _check_span(self) -> None:
        span = 1 + sum(max(extent - 1, 0) * abs(stride) for extent, stride in zip(self.shape, self.strides))
        if self.use_32bit_stride and span > INT32_MAX:
            raise ValueError(
                f"use_32bit_stride=True allows a span of {INT32_MAX:,} elements before int32 overflows, "
                f"but {self._own} spans {span:,}; leave it False"
            )

    def _deduced_leading_dim(self) -> int | None:
        candidates = self._unit_stride_dims()
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        longer = [dim for dim in candidates if self.shape[dim] > 1]
        if len(longer) != 1:
            raise ValueError(
                f"the leading dim of {self._own} is ambiguous: {_name_dims(candidates)} have stride 1; "
                "pass one of them as leading_dim"
            )
        return longer[0]

    def _checked_leading_dim(self, leading_dim: SupportsIndex) -> int:
        dim, rank = integer(leading_dim, "leading_dim"), len(self.shape)
        if not -rank <= dim < rank:
            raise DimError(f"leading_dim={dim} is out of range for {self._own}; it must be in [{-rank}, {rank})")
        if self.strides[dim] != 1:
            candidates = self._unit_stride_dims()
            accepted = (
                f"only {_name_dims(candidates)} {'has' if len(candidates) == 1 else 'have'} stride 1"
                if candidates
                else "no dim has stride 1, so leave leading_dim out"
            )
            raise ValueError(f"leading_dim={dim} has stride {self.strides[dim]} in {self._own}; {accepted}")
        return dim % rank

    def _deduced_order(self) -> tuple[int, ...]:
        unit_extent_dims = [dim for dim, extent in enumerate(self.shape) if extent == 1]
        for dims, shared in (self._unit_stride_dims(), "stride 1"), (unit_extent_dims, "size 1"):
            if len(dims) > 1:
                raise ValueError(
                    f"the order of the dims of {self._own} is ambiguous: {_name_dims(dims)} have {shared}; "
                    "pass stride_order, from the outermost dim to the innermost"
                )
        return tuple(sorted(range(len(self.shape)), key=lambda dim: (-self.strides[dim], -self.shape[dim])))

    def _checked_order(self, stride_order: Iterable[SupportsIndex]) -> tuple[int, ...]:
        try:
            order = tuple(map(operator.index, bounded(stride_order, "stride_order")))
        except TypeError:
            raise TypeError(f"stride_order={stride_order!r} is not a sequence of integers") from None
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(
                f"stride_order={order} is not a permutation of the dims of {self._own}; "
                f"it must list each of 0 to {len(self.shape) - 1} once"
            )
        if self.stride_order not in (None, order):
            raise ValueError(
                f"stride_order={order} differs from the earlier mark's {self.stride_order}; repeat it or leave it out"
            )
        return order

    def _compact_strides(self, order: tuple[int, ...]) -> dict[int, int]:
        """The stride of each dim when packed in `order`, which must be the array's own unless the dim has size 1."""
        strides, inside = {}, 1
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.strides[dim] != inside:
                advice = (
                    "an empty array's strides are arbitrary, so mark one that has elements"
                    if 0 in self.shape
                    else "mark_layout_dynamic takes any strides"
                )
                raise ValueError(
                    f"{self._own} is not compact in stride_order={order}: dim {dim} has stride {self.strides[dim]}, "
                    f"where that order needs {inside}; {advice}"
                )
            strides[dim] = inside
            inside *= self.shape[dim]
        return strides


def _name_dims(dims: list[int]) -> str:
    *first, last = map(str, dims)
    return f"dims {', '.join(first)} and {last}" if first else f"dim {last}"
