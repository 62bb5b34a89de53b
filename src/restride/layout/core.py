"""The `Layout` type, and one with a swizzle after it."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, runtime_checkable

from restride.layout.drawing import picture, svg
from restride.layout.expression import Expression, Size, product
from restride.layout.notation import MAX_NESTING, format_nested, integer, parse_notation
from restride.layout.notation import Nested as Nested
from restride.layout.notation import flatten as flatten
from restride.layout.swizzle import Swizzle

NestedLike: TypeAlias = "SupportsIndex | Expression | Sequence[NestedLike]"
Coordinate: TypeAlias = "SupportsIndex | Sequence[Coordinate]"

_ONLY_INT = frozenset({int})


@runtime_checkable
class LaidOut(Protocol):
    """What the algebra can rearrange: a layout, a swizzled layout or a tensor."""

    def _plain(self) -> Layout:
        """The layout that takes its coordinates."""

    def _through(self, layout: Layout, offset: Size) -> Self:
        """A copy with `layout` in place of `_plain()`. A swizzled layout or a tensor also moves on by `offset`."""


LayoutT = TypeVar("LayoutT", bound=LaidOut)


@dataclass(frozen=True, init=False, repr=False)
class Layout:
    """A function from coordinates to offsets, written `shape:stride`. The leftmost mode varies fastest.

    `shape` and `stride` are integers, or tuples that are nested alike. Without a stride the layout is compact.

    >>> layout = restride.Layout((4, 8), (8, 1))
    >>> print(layout)
    (4,8):(8,1)
    >>> layout(2, 3), layout(14)
    (19, 19)
    """

    shape: Nested
    stride: Nested

    def __init__(self, shape: NestedLike, stride: NestedLike | None = None) -> None:
        # The planner makes flat layouts of plain integers on every new call, so those skip the recursive checks.
        if not (
            type(shape) is tuple
            and type(stride) is tuple
            and len(shape) == len(stride)
            and _ONLY_INT.issuperset(map(type, shape + stride))
            and (not shape or min(shape) >= 0)
        ):
            shape, stride = _checked(shape, stride)
        fields = self.__dict__
        fields["shape"], fields["stride"] = shape, stride

    @staticmethod
    def parse(text: str) -> Layout | Any:
        """The layout, swizzled or not, that prints as `text`. Spaces, and C++'s `_` before integers, are ignored."""
        shape, stride, swizzling = parse_notation(text)
        layout = Layout(shape, stride)
        return SwizzledLayout(Swizzle(*swizzling[:3]), swizzling[3], layout) if swizzling else layout

    def __call__(self, *coordinate: Coordinate) -> int:
        """The offset of an index or a coordinate. An integer in place of a tuple counts through it, leftmost first."""
        require_static(self, "computing an offset")
        whole = nested(coordinate[0] if len(coordinate) == 1 else coordinate, "coordinate")

        def offset(part: Nested, mode: Layout) -> int:
            if isinstance(part, tuple):
                if len(part) != len(modes(mode)):
                    raise ValueError(
                        f"coordinate {format_nested(whole)} does not fit {self}: {format_nested(part)} has "
                        f"{len(part)} entries where {mode} takes {len(modes(mode))}, or one index"
                    )
                return sum(map(offset, part, modes(mode)))
            index, total = operator.index(part), 0  # type: ignore[arg-type]
            for extent, stride in static_leaves(mode):
                if extent == 0:
                    raise IndexError(f"{self} is empty, so it has no offset at {format_nested(whole)}")
                index, digit = divmod(index, extent)
                total += digit * stride
            if index:
                raise IndexError(
                    f"{format_nested(whole)} is outside {self}: {part} is not in [0, {product(flatten(mode.shape))})"
                )
            return total

        return offset(whole, self)

    def __str__(self) -> str:
        return f"{format_nested(self.shape)}:{format_nested(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout({self.shape!r}, {self.stride!r})" if is_static(self) else f"<Layout {self}>"

    def _repr_svg_(self) -> str | None:
        return picture(self)

    def _plain(self) -> Layout:
        return self

    def _through(self, layout: Layout, offset: Size) -> Any:
        return layout


@dataclass(frozen=True)
class SwizzledLayout:
    """The function `swizzle(offset + layout(coordinate))`. `composition(swizzle, layout)` makes one.

    >>> rows = restride.layout.composition(restride.layout.Swizzle(2, 0, 2), restride.Layout((4, 4), (4, 1)))
    >>> print(rows)
    Sw<2,0,2> o 0 o (4,4):(4,1)
    >>> [rows(1, column) for column in range(4)]
    [5, 4, 7, 6]
    """

    swizzle: Swizzle
    offset: Size
    layout: Layout

    def __post_init__(self) -> None:
        if not isinstance(self.swizzle, Swizzle):
            raise TypeError(f"swizzle={reprlib.repr(self.swizzle)} is not a Swizzle")
        if not isinstance(self.offset, Expression):
            self.__dict__["offset"] = integer(self.offset, "offset")
        require_layout(self.layout, "a swizzle")

    @property
    def shape(self) -> Nested:
        return self.layout.shape

    def __call__(self, *coordinate: Coordinate) -> int:
        return self.swizzle(static_offset(self, "computing an offset") + self.layout(*coordinate))

    def __str__(self) -> str:
        return f"{self.swizzle} o {format_nested(self.offset)} o {self.layout}"

    def _repr_svg_(self) -> str | None:
        return picture(self)

    def _plain(self) -> Layout:
        return self.layout

    def _through(self, layout: Layout, offset: Size) -> SwizzledLayout:
        return SwizzledLayout(self.swizzle, self.offset + offset, layout)


def draw(
    layout: Layout | SwizzledLayout | tuple[NestedLike, Layout],
    *,
    banks: SupportsIndex | None = None,
    tile: NestedLike | None = None,
) -> str:
    """An SVG document of the offsets. `banks`, the bits in an element, colours them by shared-memory bank.

    With `tile`, a shape, it shows which thread and value `layout` puts at each place there, with a colour for each
    thread. So does the pair that `make_layout_tv` returns.
    """
    if tile is None and isinstance(layout, tuple) and len(layout) == 2 and isinstance(layout[1], Layout):
        tile, layout = layout
    if not isinstance(layout, Layout | SwizzledLayout):
        raise _not_a_layout(layout)
    return svg(layout, banks, None if tile is None else Layout(tile).shape)


def plain_layout(given: object, grows: bool = False) -> Layout:
    """The layout under any swizzle. `grows` says that the caller's result may have offsets that `given` lacks."""
    if isinstance(given, Layout | SwizzledLayout):
        return given._plain()
    if not isinstance(given, LaidOut) or isinstance(given, type):
        raise _not_a_layout(given)
    if grows:
        raise TypeError(f"the result could reach outside {given}: expected its .layout, to pass to restride.view")
    return given._plain()


def modes(layout: Layout) -> list[Layout]:
    """The top-level modes. A layout with a plain integer for its shape is its own only mode."""
    if isinstance(layout.shape, tuple) and isinstance(layout.stride, tuple):
        return [Layout(shape, stride) for shape, stride in zip(layout.shape, layout.stride)]
    return [layout]


def from_modes(parts: Sequence[Layout]) -> Layout:
    """The layout whose top-level modes are `parts`."""
    return Layout(tuple(part.shape for part in parts), tuple(part.stride for part in parts))


def leaves(layout: Layout) -> list[tuple[Size, Size]]:
    """Each extent with its stride, whatever the nesting."""
    return list(zip(flatten(layout.shape), flatten(layout.stride)))


def is_static(layout: Layout) -> bool:
    return _ONLY_INT.issuperset(map(type, flatten((layout.shape, layout.stride))))


def require_layout(layout: object, purpose: str) -> None:
    if isinstance(layout, SwizzledLayout):
        raise TypeError(f"{layout} is swizzled, and {purpose} takes only a plain layout, such as its .layout")
    if not isinstance(layout, Layout):
        raise _not_a_layout(layout)


def require_static(layout: Layout, purpose: str) -> None:
    if not is_static(layout):
        raise ValueError(f"layout={layout} is dynamic, and {purpose} needs the value of every extent and stride")


def static_offset(swizzled: SwizzledLayout, purpose: str) -> int:
    """Its offset, unless that or its layout is dynamic."""
    if not isinstance(swizzled.offset, int) or not is_static(swizzled.layout):
        raise ValueError(f"layout={swizzled} is dynamic, and {purpose} needs the value of every extent and stride")
    return swizzled.offset


def _not_a_layout(given: object) -> TypeError:
    return TypeError(f"layout={reprlib.repr(given)} is not a Layout; use Layout(shape, stride) or Layout.parse")


def static_leaves(layout: Layout) -> list[tuple[int, int]]:
    """`leaves`, for a layout that has passed `require_static`."""
    return leaves(layout)  # type: ignore[return-value]


def span(dims: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    """The lowest and the highest offset that dims, each an extent of 1 or more and a stride, reach from offset 0."""
    low = high = 0
    for extent, stride in dims:
        low, high = (low + (extent - 1) * stride, high) if stride < 0 else (low, high + (extent - 1) * stride)
    return low, high


def row_major(shape: Sequence[Size], unit: int = 1) -> Layout:
    """The layout of a C-ordered array whose elements are `unit` apart."""
    return Layout(tuple(shape), tuple(product(shape[dim + 1 :]) * unit for dim in range(len(shape))))


def _checked(shape_like: object, stride_like: object) -> tuple[Nested, Nested]:
    shape = nested(shape_like, "shape")
    if any(isinstance(extent, int) and extent < 0 for extent in flatten(shape)):
        raise ValueError(f"shape={format_nested(shape)} has a negative extent; extents are 0 or more")
    stride = _compact_stride(shape, 1) if stride_like is None else nested(stride_like, "stride")
    if not _congruent(shape, stride):
        raise ValueError(
            f"stride={format_nested(stride)} is not nested like shape={format_nested(shape)}; "
            "each extent takes one stride"
        )
    return shape, stride


def nested(value: object, name: str, depth: int = 0) -> Nested:
    """`value` in plain tuples and integers, so that equal layouts hash and print alike."""
    if type(value) is int or isinstance(value, Expression):
        return value
    if isinstance(value, tuple | list):
        if depth == MAX_NESTING:
            raise ValueError(f"{name} is nested more than {MAX_NESTING} deep, which is the limit")
        return tuple([nested(part, name, depth + 1) for part in value])
    if not isinstance(value, bool):
        try:
            return operator.index(value)  # type: ignore[arg-type]
        except TypeError:
            pass
    hint = "; Layout.parse reads text" if isinstance(value, str) and name == "shape" else ""
    raise TypeError(f"{name} holds {reprlib.repr(value)}, which is neither an integer nor a tuple{hint}")


def _compact_stride(shape: Nested, step: Size) -> Nested:
    if not isinstance(shape, tuple):
        return step
    strides = []
    for part in shape:
        strides.append(_compact_stride(part, step))
        step = step * product(flatten(part))
    return tuple(strides)


def _congruent(shape: Nested, stride: Nested) -> bool:
    if isinstance(shape, tuple) and isinstance(stride, tuple):
        return len(shape) == len(stride) and all(map(_congruent, shape, stride))
    return not isinstance(shape, tuple) and not isinstance(stride, tuple)
