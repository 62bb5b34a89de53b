"""Picking, grouping and ungrouping the modes of a layout, or the entries of a tuple."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias, overload

from restride.layout import notation
from restride.layout.algebra import size
from restride.layout.core import (
    Coordinate,
    LaidOut,
    Layout,
    LayoutT,
    Nested,
    NestedLike,
    from_modes,
    modes,
    nested,
    plain_layout,
)
from restride.layout.expression import (
    Expression,
    Size,
    at_most,
    below,
    floor_quotient,
    product,
)
from restride.layout.notation import MAX_NESTING, format_nested, integer

# A coordinate in which None keeps a mode, as `_` does in C++.
Selection: TypeAlias = "SupportsIndex | Sequence[Selection] | None"


def idx2crd(idx: Coordinate, shape: NestedLike) -> Any:
    """The coordinate, nested like `shape`, at which every layout of that shape has the offset that it has at `idx`.

    >>> restride.layout.idx2crd(16, (3, (2, 3)))
    (1, (1, 2))
    """
    return _coordinate(nested(idx, "idx"), Layout(shape).shape)


@overload
def slice_(src: LayoutT, coord: Selection) -> LayoutT: ...
@overload
def slice_(src: tuple[Any, ...], coord: Selection) -> tuple[Any, ...]: ...
def slice_(src: Any, coord: Selection) -> Any:
    """The modes at which `coord` has None, side by side. `src` may also be a tuple, such as a shape.

    A `Layout` has no offset, so its slice begins at 0. A swizzled layout's or a tensor's begins at `coord`.
    """
    if isinstance(src, tuple):
        return src if coord is None else tuple(_select_entries(src, coord, 0))
    whole = plain_layout(src)
    if coord is None:
        return src
    kept, offset = _select(whole, coord)
    return src._through(from_modes(kept), offset)


@overload
def dice(src: LayoutT, dicer: Selection) -> LayoutT: ...
@overload
def dice(src: Selection, dicer: LayoutT) -> LayoutT: ...
@overload
def dice(src: tuple[Any, ...], dicer: Selection) -> tuple[Any, ...]: ...
def dice(src: Any, dicer: Any) -> Any:
    """The modes that `slice_` drops: those at which `dicer` has an integer. `src` may also be a tuple.

    A layout may come second instead, as in C++.

    >>> print(restride.layout.dice(restride.Layout((2, 3, 5)), (1, None, 1)))
    (2,5):(1,6)
    """
    if isinstance(dicer, LaidOut) and not isinstance(src, LaidOut):
        src, dicer = dicer, src
    opposite = _opposite(dicer, 0)
    if isinstance(src, tuple):
        return slice_(src, opposite)
    whole = plain_layout(src)
    if opposite is None:
        return src
    if not isinstance(whole.shape, tuple) and isinstance(opposite, tuple):
        whole = from_modes([whole])
    try:
        kept = Layout(*(_select_entries(half, opposite, 0) for half in (whole.shape, whole.stride)))
    except ValueError:
        raise ValueError(f"dicer={reprlib.repr(dicer)} is not nested like {src}") from None
    # Dropping an empty mode gives offsets that `src` lacks, which a tensor refuses.
    plain_layout(src, grows=size(whole) == 0 and size(kept) != 0)
    return src._through(kept, 0)


@overload
def group_modes(input: LayoutT, begin: SupportsIndex, end: SupportsIndex | None = None) -> LayoutT: ...
@overload
def group_modes(input: tuple[Any, ...], begin: SupportsIndex, end: SupportsIndex | None = None) -> tuple[Any, ...]: ...
def group_modes(input: Any, begin: SupportsIndex, end: SupportsIndex | None = None) -> Any:
    """The same layout or tuple, with modes `begin` to `end - 1` nested as one. They count as in a slice."""
    parts: Any = input if isinstance(input, tuple) else modes(plain_layout(input))
    first, stop, _ = slice(integer(begin, "begin"), None if end is None else integer(end, "end")).indices(len(parts))
    if first >= stop:
        raise ValueError(f"begin={begin} and end={end} take none of the {len(parts)} modes of {input}")
    if isinstance(input, tuple):
        return (*parts[:first], parts[first:stop], *parts[stop:])
    return input._through(from_modes([*parts[:first], from_modes(parts[first:stop]), *parts[stop:]]), 0)


@overload
def flatten(a: LayoutT) -> LayoutT: ...
@overload
def flatten(a: tuple[Any, ...]) -> tuple[Any, ...]: ...
@overload
def flatten(a: int) -> int: ...
def flatten(a: Any) -> Any:
    """The same layout or tuple without nesting. Unlike `coalesce`, it keeps every extent.

    >>> restride.layout.flatten(((2, 3), (4, (None, 6))))
    (2, 3, 4, None, 6)
    """
    if isinstance(a, tuple):
        return _flat_entries(a, 0)
    if isinstance(a, int | Expression):
        return a
    whole = plain_layout(a)
    if not isinstance(whole.shape, tuple):
        return a
    return a._through(Layout(_flat_entries(whole.shape, 0), _flat_entries(whole.stride, 0)), 0)


def _flat_entries(entries: object, depth: int) -> tuple[Any, ...]:
    if not isinstance(entries, tuple):
        return (entries,)
    if depth == MAX_NESTING:
        raise ValueError(f"the tuple is nested more than {MAX_NESTING} deep, which is the limit")
    return tuple([leaf for entry in entries for leaf in _flat_entries(entry, depth + 1)])


def _opposite(dicer: Selection, depth: int) -> Selection:
    """The selection that keeps what `dicer` drops."""
    if dicer is None:
        return 0
    if not isinstance(dicer, tuple | list):
        nested(dicer, "dicer")
        return None
    if depth == MAX_NESTING:
        raise ValueError(f"the dicer is nested more than {MAX_NESTING} deep, which is the limit")
    return tuple([_opposite(entry, depth + 1) for entry in dicer])


def _select_entries(entries: object, selection: Selection, depth: int) -> list[Any]:
    if selection is None:
        return [entries]
    if not isinstance(selection, tuple | list):
        nested(selection, "coordinate")
        return []
    if not isinstance(entries, tuple) or len(entries) != len(selection):
        raise ValueError(f"coordinate {reprlib.repr(selection)} is not nested like {reprlib.repr(entries)}")
    if depth == MAX_NESTING:
        raise ValueError(f"the coordinate is nested more than {MAX_NESTING} deep, which is the limit")
    return [kept for entry, part in zip(entries, selection) for kept in _select_entries(entry, part, depth + 1)]


def _select(layout: Layout, selection: Selection) -> tuple[list[Layout], Size]:
    """The modes that are kept, and the offset of the entries that are fixed."""
    if selection is None:
        return [layout], 0
    if not isinstance(selection, tuple | list):
        digits = notation.flatten(_coordinate(nested(selection, "coordinate"), layout.shape))
        return [], sum(digit * stride for digit, stride in zip(digits, notation.flatten(layout.stride)))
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
    count = product(notation.flatten(shape))
    if below(index, 0) or at_most(count, index):
        raise IndexError(f"index {index} is outside shape {format_nested(shape)}: it is not in [0, {count})")
    if not isinstance(shape, tuple):
        return index
    parts = []
    for part in shape[:-1]:
        rest = floor_quotient(index, extent := product(notation.flatten(part)))
        parts.append(_coordinate(index - rest * extent, part))
        index = rest
    return (*parts, _coordinate(index, shape[-1])) if shape else ()
