"""The normal form of a copy, which every backend starts from.

Size-1 dims are dropped, destination strides are made positive, dims are sorted by them, and neighbours that are
adjacent on both sides are merged.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from restride.layout.core import Layout
from restride.layout.expression import Size, evaluate, product
from restride.plan.conversion import Conversion, find_conversion
from restride.plan.storage import Access, Leaf, NotALayoutError


class Dim(NamedTuple):
    """One loop of a copy: its byte strides on both sides, and its stride in the table of scales and biases."""

    extent: Size
    source: Size
    destination: Size
    coefficient: Size = 0


class Affine(NamedTuple):
    """Asks for `x * scale + bias`. `dim` is the dim of the destination along which the two vary, if any."""

    dim: int | None


@dataclass(frozen=True)
class Plan:
    """`dims` run from innermost to outermost. An empty copy has one dim, of extent 0."""

    dims: tuple[Dim, ...]
    source_offset: Size
    destination_offset: Size
    coefficient_offset: Size
    source_itemsize: int
    destination_itemsize: int
    conversion: Conversion | None

    @property
    def elements(self) -> Size:
        return product(dim.extent for dim in self.dims)

    @property
    def source(self) -> Layout:
        return Layout(tuple(dim.extent for dim in self.dims), tuple(dim.source for dim in self.dims))

    @property
    def destination(self) -> Layout:
        return Layout(tuple(dim.extent for dim in self.dims), tuple(dim.destination for dim in self.dims))

    def example(self) -> "Plan":
        """The static plan for the example value of each symbol."""
        return replace(
            self,
            dims=tuple(Dim._make(map(evaluate, dim)) for dim in self.dims),
            source_offset=evaluate(self.source_offset),
            destination_offset=evaluate(self.destination_offset),
            coefficient_offset=evaluate(self.coefficient_offset),
        )

    def decisions(self) -> dict[str, str]:
        return {
            "source": f"{self.source} bytes, innermost dim first",
            "destination": f"{self.destination} bytes",
            "element": str(self.conversion or f"{self.source_itemsize} bytes, moved unchanged"),
        }

    def __str__(self) -> str:
        return format_decisions(self.decisions())


def format_decisions(decisions: dict[str, str]) -> str:
    return "\n".join(f"{topic:<12} {decision}" for topic, decision in decisions.items())


def make_plan(source: Access, destination: Access, affine: Affine | None = None) -> Plan:
    """Plan the copy between two views that have the same extents."""
    conversion = find_conversion(source.storage.dtype, destination.storage.dtype, affine is not None)
    source_axes, source_offset = source.fuse()
    destination_axes, destination_offset = destination.fuse()
    coefficient_offset: Size = 0

    dims: list[Dim] = []
    for source_leaves, destination_leaves, axis in zip(source_axes, destination_axes, destination.view.axes):
        coefficient = sum(step for dim, step in axis.steps if affine and dim == affine.dim)
        dims += refine(source_leaves, destination_leaves, coefficient)

    itemsizes = source.storage.dtype.itemsize, destination.storage.dtype.itemsize
    if conversion:
        parts = itemsizes[0] // conversion.source.itemsize
        itemsizes = conversion.source.itemsize, conversion.destination.itemsize
        dims.append(Dim(parts, *itemsizes))
    if itemsizes[0] == 0 or any(dim.extent == 0 for dim in dims):
        return Plan((Dim(0, *itemsizes),), 0, 0, 0, *itemsizes, conversion)

    forward = []
    for dim in dims:
        if evaluate(dim.destination) < 0:
            source_offset += (dim.extent - 1) * dim.source
            destination_offset += (dim.extent - 1) * dim.destination
            coefficient_offset += (dim.extent - 1) * dim.coefficient
            dim = Dim(dim.extent, -dim.source, -dim.destination, -dim.coefficient)
        if dim.extent != 1:
            forward.append(dim)
    forward.reverse()  # so that the dims of a C-ordered result stay in order where dynamic strides tie
    merged = merge_adjacent(sorted(forward, key=lambda dim: evaluate(dim.destination)))
    return Plan(
        merged or (Dim(1, *itemsizes),), source_offset, destination_offset, coefficient_offset, *itemsizes, conversion
    )


def merge_adjacent(dims: Iterable[Dim]) -> tuple[Dim, ...]:
    merged: list[Dim] = []
    for dim in dims:
        if merged and all(outer == inner * merged[-1].extent for outer, inner in zip(dim[1:], merged[-1][1:])):
            merged[-1] = Dim(merged[-1].extent * dim.extent, *merged[-1][1:])
        else:
            merged.append(dim)
    return tuple(merged)


def refine(source: list[Leaf], destination: list[Leaf], coefficient: Size) -> Iterator[Dim]:
    """Split one axis until its two nestings agree: (16,4) and (64) meet in (16,4), but (2,3) and (3,2) never do."""
    source, destination = source[::-1], destination[::-1]
    while source and destination:
        (source_extent, source_stride), (destination_extent, destination_stride) = source.pop(), destination.pop()
        extent = source_extent
        if source_extent != destination_extent:
            extent = min(evaluate(source_extent), evaluate(destination_extent))
            if source_extent % extent != 0 or destination_extent % extent != 0:
                raise NotALayoutError(f"extents {source_extent} and {destination_extent} split one dim differently")
            if source_extent != extent:
                source.append((source_extent // extent, source_stride * extent))
            else:
                destination.append((destination_extent // extent, destination_stride * extent))
        yield Dim(extent, source_stride, destination_stride, coefficient)
        coefficient = coefficient * extent
