"""The `Layout` type."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from restride.layout.expression import Size, product

Nested: TypeAlias = "Size | tuple[Nested, ...]"


@dataclass(frozen=True)
class Layout:
    """A function from coordinates to offsets, written `shape:stride`. The leftmost mode varies fastest."""

    shape: Nested
    stride: Nested

    def __str__(self) -> str:
        return f"{_format(self.shape)}:{_format(self.stride)}"


def flatten(nested: Nested) -> Iterator[Size]:
    if isinstance(nested, tuple):
        for part in nested:
            yield from flatten(part)
    else:
        yield nested


def modes(layout: Layout) -> list[Layout]:
    """The top-level modes. A layout with a plain integer for its shape is its own only mode."""
    if isinstance(layout.shape, tuple) and isinstance(layout.stride, tuple):
        return [Layout(shape, stride) for shape, stride in zip(layout.shape, layout.stride)]
    return [layout]


def leaves(layout: Layout) -> list[tuple[Size, Size]]:
    """Each extent with its stride, whatever the nesting."""
    return list(zip(flatten(layout.shape), flatten(layout.stride)))


def row_major(shape: Sequence[Size], unit: int = 1) -> Layout:
    """The layout of a C-ordered array whose elements are `unit` apart."""
    return Layout(tuple(shape), tuple(product(shape[dim + 1 :]) * unit for dim in range(len(shape))))


def _format(nested: Nested) -> str:
    return f"({','.join(map(_format, nested))})" if isinstance(nested, tuple) else str(nested)
