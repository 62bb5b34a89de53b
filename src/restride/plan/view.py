"""Views: affine maps from the coordinates of a result to the logical coordinates of an array.

A view knows nothing of memory, so the same one serves a strided array and a packed texture. Its extents may be
expressions. A check that cannot be settled for those stays on the view as a `Guard`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from restride.layout.expression import Size, evaluate, maximum, minimum, product
from restride.layout.standin import StandIn


class Axis(NamedTuple):
    """One dim of a view. A step along it moves `step` along `dim` of the array, for each pair in `steps`."""

    extent: Size
    steps: tuple[tuple[int, Size], ...] = ()

    def scaled(self, extent: Size, factor: Size) -> Axis:
        return Axis(extent, tuple((dim, step * factor) for dim, step in self.steps))


class Guard(NamedTuple):
    """`margin` must not be negative at run time."""

    margin: Size
    error: type[Exception]


@dataclass(frozen=True)
class View:
    axes: tuple[Axis, ...]
    origin: tuple[Size, ...]
    guards: tuple[Guard, ...] = ()
    # How many adjacent axes make each dim of the result. Merging is not affine, so it comes last and is carried out
    # by splitting the destination instead.
    groups: tuple[int, ...] | None = None

    @staticmethod
    def whole(shape: Sequence[Size]) -> View:
        return View(tuple(Axis(extent, ((dim, 1),)) for dim, extent in enumerate(shape)), (0,) * len(shape))

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def extents(self) -> tuple[Size, ...]:
        return tuple(axis.extent for axis in self.axes)

    @property
    def shape(self) -> tuple[Size, ...]:
        """The shape of the result."""
        return self.extents if self.groups is None else tuple(map(product, self.grouped_extents()))

    def grouped_extents(self) -> list[list[Size]]:
        """For each dim of the result, the extents of the axes that make it."""
        extents = iter(self.extents)
        return [[next(extents) for _ in range(count)] for count in self.groups or (1,) * self.rank]

    def addresses(self, strides: Sequence[Size]) -> list[Size]:
        """In an array with these `strides`: the offset of the first element, and then the stride of each axis."""
        moves = (enumerate(self.origin), *(axis.steps for axis in self.axes))
        return [sum(distance * strides[dim] for dim, distance in move) for move in moves]

    def wrap(self, dim: int, name: str = "dim") -> int:
        """`dim` counted from the front."""
        if not -self.rank <= dim < self.rank:
            accepted = f"expected {-self.rank} to {self.rank - 1}" if self.rank else "a 0-d array has no dims"
            raise IndexError(f"{name}={dim} is out of range: {accepted}")
        return dim % self.rank

    def require(self, margin: Size, error: type[Exception], message: Callable[[], str]) -> View:
        """Insist that `margin` is not negative: now, and at run time too if it is dynamic."""
        if margin.fails_check() if isinstance(margin, StandIn) else evaluate(margin) < 0:
            raise error(message())
        if isinstance(margin, int):
            return self
        return View(self.axes, self.origin, (*self.guards, Guard(margin, error)), self.groups)

    def require_equal(self, left: Size, right: Size, message: Callable[[], str]) -> View:
        return self.require(left - right, ValueError, message).require(right - left, ValueError, message)

    def with_axes(self, axes: Sequence[Axis]) -> View:
        return View(tuple(axes), self.origin, self.guards)

    def replace(self, dim: int, axes: Sequence[Axis], start: Size = 0) -> View:
        """Move the origin `start` steps along `dim`, then put `axes` in that dim's place."""
        origin = list(self.origin)
        for array_dim, step in self.axes[dim].steps:
            origin[array_dim] += start * step
        return View((*self.axes[:dim], *axes, *self.axes[dim + 1 :]), tuple(origin), self.guards)

    def permute(self, dims: Sequence[int]) -> View:
        if len(dims) != self.rank:
            raise ValueError(f"dims={tuple(dims)} has {len(dims)} entries: expected {self.rank}, one for each dim")
        order = [self.wrap(dim, f"dims[{position}]") for position, dim in enumerate(dims)]
        if len(set(order)) != self.rank:
            raise ValueError(f"dims={tuple(dims)} repeats a dim: expected each of 0 to {self.rank - 1} once")
        return self.with_axes([self.axes[dim] for dim in order])

    def select(self, dim: int, index: int) -> View:
        dim = self.wrap(dim)
        extent = self.axes[dim].extent

        def message() -> str:
            accepted = f"expected {-extent} to {extent - 1}" if extent != 0 else "it is empty"
            return f"index={index} is out of range for dim {dim} of extent {extent}: {accepted}"

        checked = self.require(extent + index if index < 0 else extent - index - 1, IndexError, message)
        return checked.replace(dim, [], extent + index if index < 0 else index)

    def window(self, dim: int, start: Size, extent: Size, step: int = 1) -> View:
        """`extent` elements of `dim`, `step` apart from `start`. The caller has checked the bounds."""
        return self.replace(dim, [self.axes[dim].scaled(extent, step)], start)

    def slice(self, dim: int, start: int | None, end: int | None, step: int) -> View:
        dim = self.wrap(dim)
        if step <= 0:
            raise ValueError(f"step={step} is not positive: expected 1 or more (flip reverses a dim)")
        extent = self.axes[dim].extent

        def clamp(position: int) -> Size:
            if position == 0:
                return 0
            return maximum(extent + position, 0) if position < 0 else minimum(extent, position)

        first, last = clamp(start or 0), extent if end is None else clamp(end)
        length = maximum(last - first, 0) if start else last
        return self.window(dim, first, (length + (step - 1)) // step, step)

    def split(self, dim: int, extents: Sequence[Size]) -> View:
        """Make `dim` several, outermost first. The caller has checked that `extents` multiply to its extent."""
        axis = self.axes[dim]
        return self.replace(dim, [axis.scaled(size, product(extents[at + 1 :])) for at, size in enumerate(extents)])

    def merge(self, groups: Sequence[int]) -> View:
        """Make one dim of the result from each group of adjacent axes. No other change of view may follow."""
        return View(self.axes, self.origin, self.guards, tuple(groups))

    def destination(self) -> View:
        """The view of the result that has the same axes as this one."""
        view = View.whole(self.shape)
        if self.groups is not None:
            for dim, extents in reversed(list(enumerate(self.grouped_extents()))):
                view = view.split(dim, extents)
        return view

    def broadcast(self, shape: Sequence[Size], message: Callable[[], str]) -> View:
        """Repeat dims of extent 1, and add leading ones, to reach `shape`."""
        added = len(shape) - self.rank
        if added < 0:
            raise ValueError(message())
        view, axes = self, [Axis(extent) for extent in shape[:added]]
        for axis, extent in zip(self.axes, shape[added:]):
            if axis.extent == 1:
                axes.append(Axis(extent))
            else:
                view = view.require_equal(axis.extent, extent, message)
                axes.append(Axis(extent, axis.steps))
        return view.with_axes(axes)
