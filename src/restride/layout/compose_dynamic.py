"""Composition where a size is dynamic.

As in `compose.py`, the outer layout reads its index as digits, and each inner mode is cut where it would carry. But
every division has to be exact, and every bound proved, for all sizes at once.
"""

from __future__ import annotations

from restride.layout.compose import AnyLeaf, merge, replace_leaves
from restride.layout.core import Layout, leaves
from restride.layout.expression import Size
from restride.layout.proofs import at_most, below, quotient


def compose_dynamic(outer: Layout, inner: Layout, extend: bool) -> Layout:
    if any(extent == 0 for extent, _ in leaves(inner)):
        return replace_leaves(inner.shape, ([(extent, 0)] for extent, _ in leaves(inner)))
    radices, strides = zip(*merge(leaves(outer)))
    refusal = f"cannot compose {outer} with {inner} for every value of the dynamic sizes"
    if radices == (0,) or not all(extent == 1 or at_most(0, step) for extent, step in leaves(inner)):
        raise ValueError(f"{refusal}: the second may reach outside the first")

    cuts = [_cut_at_carries(radices, *leaf) for leaf in leaves(inner)]
    pieces = [(extent, _digits(radices, step)) for cut in cuts for extent, step in cut]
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
        return sum(digit * stride for digit, stride in zip(_digits(radices, index), strides))

    return replace_leaves(inner.shape, ([(extent, offset(step)) for extent, step in cut] for cut in cuts))


def _digits(radices: tuple[Size, ...], index: Size) -> list[Size]:
    """Digits that add up to `index`. One may be too large for its place, which the bounds then show."""
    digits: list[Size] = []
    for radix in radices[:-1]:
        rest = index // radix if isinstance(index, int) and isinstance(radix, int) else quotient(index, radix) or 0
        digits.append(index - rest * radix)
        index = rest
    return [*digits, index]


def _cut_at_carries(radices: tuple[Size, ...], extent: Size, step: Size) -> list[AnyLeaf]:
    for digit, radix in zip(_digits(radices, step), radices[:-1]):
        if not below((extent - 1) * digit, radix):
            run = quotient(radix, digit)
            runs = None if run is None or run == 1 else quotient(extent, run)
            if run is not None and runs is not None:
                return [(run, step), *_cut_at_carries(radices, runs, step * run)]
    return [(extent, step)]
