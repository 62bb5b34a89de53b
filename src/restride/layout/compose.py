"""Exact composition.

The outer layout reads its index as digits, one for each coalesced mode. It is additive, `outer(x + y) == outer(x) +
outer(y)`, whenever adding x and y carries no digit. So cut each inner mode where its steps first carry, and if even the
largest multiples of all the pieces sum without a carry, the pieces are the answer, whatever their size.

The weak spot: two carries can cancel by a coincidence of strides. Only trying every index shows that, so a
composition that carries and has over `MAX_ENUMERATED` indices is refused untried.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias, cast

from restride.layout.core import Layout, Nested, leaves, span, static_leaves
from restride.layout.expression import Size, at_most, below, product, quotient, same
from restride.layout.rounding import ceil_div

# An extent and its stride.
Leaf: TypeAlias = tuple[int, int]
AnyLeaf: TypeAlias = tuple[Size, Size]

# Trades the time of a refusal, some tens of milliseconds at worst, against finding coincidences in larger layouts.
MAX_ENUMERATED = 1 << 14


def merge(leaves: Iterable[AnyLeaf]) -> list[AnyLeaf]:
    """The fewest leaves with the same function, and at least one."""
    merged: list[AnyLeaf] = []
    for extent, stride in leaves:
        if extent == 0:
            return [(0, 0)]
        if extent == 1:
            continue
        if merged and same(product(merged[-1]), stride):
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        else:
            merged.append((extent, stride))
    return merged or [(1, 0)]


def from_leaves(leaves: Sequence[AnyLeaf]) -> Layout:
    return Layout(*leaves[0]) if len(leaves) == 1 else Layout(*zip(*leaves))


def compose(outer: Layout, inner: Layout, extend: bool) -> Layout:
    """The layout of `outer(inner(i))` in the shape of `inner`, whose extents it may split."""
    leaves = static_leaves(inner)
    count = math.prod(extent for extent, _ in leaves)
    if count == 0:
        return replace_leaves(inner.shape, ([(extent, 0)] for extent, _ in leaves))
    digits = _Digits(cast(list[Leaf], merge(static_leaves(outer))))
    refusal = f"cannot compose {outer} with {inner}"
    lowest, highest = span(leaves)
    if lowest < 0 or digits.size == 0 or (highest >= digits.size and not extend):
        extensible = lowest == 0 and digits.size > 0
        raise ValueError(
            f"{refusal}: the second reaches index {lowest or highest}, outside the first's [0, {digits.size})"
            + ("; pass extend=True to let its last mode run on" if extensible else "")
        )

    pieces = [_cut_at_carries(digits, *leaf) for leaf in leaves]
    if digits.carries([piece for cut in pieces for piece in cut]):
        if count > MAX_ENUMERATED:
            raise ValueError(f"{refusal}: its indices carry between the modes of {from_leaves(digits.leaves)}")
        pieces = [_cut_at_uneven_steps(digits, *leaf) for leaf in leaves]
        if not digits.is_additive([piece for cut in pieces for piece in cut]):
            raise ValueError(
                f"{refusal}: its indices carry between the modes of {from_leaves(digits.leaves)}, "
                "so no layout of the second's shape has that function"
            )
    return replace_leaves(inner.shape, ([digits.image(*piece) for piece in cut] for cut in pieces))


class _Digits:
    """Coalesced leaves as a function on all indices from 0 up: the last digit has no limit."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.leaves = leaves
        *self.boundaries, self.size = itertools.accumulate((extent for extent, _ in leaves), operator.mul)

    def offset(self, index: int) -> int:
        total = 0
        for extent, stride in self.leaves[:-1]:
            index, digit = divmod(index, extent)
            total += digit * stride
        return total + index * self.leaves[-1][1]

    def image(self, extent: int, step: int) -> Leaf:
        if extent > 1:
            return extent, self.offset(step)
        # Any stride would be right here. This one is CuTe's, so that results print alike.
        last_place = self.boundaries[-1] if self.boundaries else 1
        return 1, ceil_div(step, last_place) * self.leaves[-1][1]

    def carries(self, pieces: list[Leaf]) -> bool:
        return any(
            sum((extent - 1) * (step % boundary) for extent, step in pieces) >= boundary for boundary in self.boundaries
        )

    def is_additive(self, pieces: list[Leaf]) -> bool:
        indices, offsets = [0], [0]
        for extent, step in pieces:
            if extent > 1:
                stride = self.offset(step)
                indices = [index + times * step for times in range(extent) for index in indices]
                offsets = [offset + times * stride for times in range(extent) for offset in offsets]
        return all(self.offset(index) == offset for index, offset in zip(indices, offsets))


def _cut_at_carries(digits: _Digits, extent: int, step: int) -> list[Leaf]:
    """Split a leaf into runs without a carry. A run that does not divide it is left in, for `carries` to find."""
    pieces: list[Leaf] = []
    while True:
        runs = (ceil_div(boundary, step % boundary) for boundary in digits.boundaries if step % boundary)
        run = min(runs, default=extent)
        if run >= extent or extent % run:
            return [*pieces, (extent, step)]
        pieces.append((run, step))
        extent, step = extent // run, step * run


def _cut_at_uneven_steps(digits: _Digits, extent: int, step: int) -> list[Leaf]:
    """Split a leaf where its offsets stop being evenly spaced, which is the only split that can be a layout."""
    pieces: list[Leaf] = []
    while True:
        stride = digits.offset(step)
        run = next((times for times in range(2, extent) if digits.offset(times * step) != times * stride), extent)
        if run == extent or extent % run:
            return [*pieces, (extent, step)]
        pieces.append((run, step))
        extent, step = extent // run, step * run


def replace_leaves(shape: Nested, replacements: Iterator[Sequence[AnyLeaf]]) -> Layout:
    """A layout nested like `shape`, in which each extent gives way to the next list of leaves in `replacements`."""

    def replace(part: Nested) -> tuple[Nested, Nested]:
        if not isinstance(part, tuple):
            layout = from_leaves(next(replacements))
            return layout.shape, layout.stride
        pairs = [replace(child) for child in part]
        return tuple(extents for extents, _ in pairs), tuple(strides for _, strides in pairs)

    return Layout(*replace(shape))


# --- Composition where a size is dynamic. The method is the same, but every division has to be exact, and every bound
# proved, for all sizes at once.


def compose_dynamic(outer: Layout, inner: Layout, extend: bool) -> Layout:
    if any(extent == 0 for extent, _ in leaves(inner)):
        return replace_leaves(inner.shape, ([(extent, 0)] for extent, _ in leaves(inner)))
    radices, strides = zip(*merge(leaves(outer)))
    refusal = f"cannot compose {outer} with {inner} for every value of the dynamic sizes"
    if radices == (0,) or not all(extent == 1 or at_most(0, step) for extent, step in leaves(inner)):
        raise ValueError(f"{refusal}: the second may reach outside the first")

    cuts = [_cut_dynamic_at_carries(radices, *leaf) for leaf in leaves(inner)]
    pieces = [(extent, _dynamic_digits(radices, step)) for cut in cuts for extent, step in cut]
    *lower_fit, last_fits = (
        below(sum((extent - 1) * digits[place] for extent, digits in pieces), radix)
        for place, radix in enumerate(radices)
    )
    if not all(lower_fit):
        raise ValueError(f"{refusal}: its indices may carry between the modes of the first")
    if not (last_fits or extend):
        raise ValueError(
            f"{refusal}: the second may reach past the end of the first; "
            "mark a divisibility, or pass extend=True to let its last mode run on"
        )

    def offset(index: Size) -> Size:
        return sum(digit * stride for digit, stride in zip(_dynamic_digits(radices, index), strides))

    return replace_leaves(inner.shape, ([(extent, offset(step)) for extent, step in cut] for cut in cuts))


def _dynamic_digits(radices: tuple[Size, ...], index: Size) -> list[Size]:
    """Digits that add up to `index`. One may be too large for its place, which the bounds then show."""
    digits: list[Size] = []
    for radix in radices[:-1]:
        rest = index // radix if isinstance(index, int) and isinstance(radix, int) else quotient(index, radix) or 0
        digits.append(index - rest * radix)
        index = rest
    return [*digits, index]


def _cut_dynamic_at_carries(radices: tuple[Size, ...], extent: Size, step: Size) -> list[AnyLeaf]:
    for digit, radix in zip(_dynamic_digits(radices, step), radices[:-1]):
        if not below((extent - 1) * digit, radix):
            run = quotient(radix, digit)
            runs = None if run is None or run == 1 else quotient(extent, run)
            if run is not None and runs is not None:
                return [(run, step), *_cut_dynamic_at_carries(radices, runs, step * run)]
    return [(extent, step)]
