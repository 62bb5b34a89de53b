"""Picking and grouping modes."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

from restride.layout.core import (
    Coordinate,
    Layout,
    LayoutT,
    Nested,
    NestedLike,
    flatten,
    from_modes,
    modes,
    nested,
    plain_layout,
)
from restride.layout.expression import Size, product
from restride.layout.notation import format_nested, integer
from restride.layout.proofs import at_most, below, floor_quotient

# A coordinate in which None keeps a mode, as `_` does in C++.
Selection: TypeAlias = "SupportsIndex | Sequence[Selection] | None"


def idx2crd(index: Coordinate, shape: NestedLike) -> Any:
    """The coordinate, nested like `shape`, at which every layout of that shape has the offset that it has at `index`.

    >>> restride.layout.idx2crd(16, (3, (2, 3)))
    (1, (1, 2))
    """
    return _coordinate(nested(index, "index"), Layout(shape).shape)


def slice_(layout: LayoutT, coordinate: Selection) -> LayoutT:
    """The modes at which `coordinate` has None, side by side.

    A `Layout` has no offset, so its slice begins at 0. A swizzled layout's or a tensor's begins at `coordinate`.
    """
    whole = plain_layout(layout)
    if coordinate is None:
        return layout
    kept, offset = _select(whole, coordinate)
    return layout._through(from_modes(kept), offset)


def group_modes(layout: LayoutT, begin: SupportsIndex, end: SupportsIndex | None = None) -> LayoutT:
    """The same function of an index, with modes `begin` to `end - 1` nested as one. They count as in a slice."""
    parts = modes(plain_layout(layout))
    first, stop, _ = slice(integer(begin, "begin"), None if end is None else integer(end, "end")).indices(len(parts))
    if first >= stop:
        raise ValueError(f"begin={begin} and end={end} take none of the {len(parts)} modes of {layout}")
    return layout._through(from_modes([*parts[:first], from_modes(parts[first:stop]), *parts[stop:]]), 0)


def _select(layout: Layout, selection: Selection) -> tuple[list[Layout], Size]:
    """The modes that are kept, and the offset of the entries that are fixed."""
    if selection is None:
        return [layout], 0
    if not isinstance(selection, tuple | list):
        digits = flatten(_coordinate(nested(selection, "coordinate"), layout.shape))
        return [], sum(digit * stride for digit, stride in zip(digits, flatten(layout.stride)))
    parts = modes(layout)
    if len(selection) != len(parts):
        raise ValueError(
            f"coordinate {reprlib.repr(selection)} has {len(selection)} entries where {layout} takes {len(parts)}, "
            "one index, or None"
        )
    if not isinstance(layout.shape, tuple) and isinstance(selection[0], tuple | list):
        raise ValueError(f"coordinate {reprlib.repr(selection)} is nested more deeply than {layout}")
    selected = list(map(_select, parts, selection))
    return [mode for kept, _ in selected for mode in kept], sum(offset for _, offset in selected)


def _coordinate(index: Nested, shape: Nested) -> Nested:
    if isinstance(index, tuple):
        if not isinstance(shape, tuple) or len(index) != len(shape):
            raise ValueError(f"index {format_nested(index)} is not nested like shape {format_nested(shape)}")
        return tuple(map(_coordinate, index, shape))
    count = product(flatten(shape))
    if below(index, 0) or at_most(count, index):
        raise IndexError(f"index {index} is outside shape {format_nested(shape)}: it is not in [0, {count})")
    if not isinstance(shape, tuple):
        return index
    parts = []
    for part in shape[:-1]:
        rest = floor_quotient(index, extent := product(flatten(part)))
        parts.append(_coordinate(index - rest * extent, part))
        index = rest
    return (*parts, _coordinate(index, shape[-1])) if shape else ()
