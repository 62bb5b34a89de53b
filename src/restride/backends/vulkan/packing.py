"""ExecuTorch's 3-D textures: the shape is left-padded to (N, C, H, W), and four neighbours along one dim share a texel.

Texels run along W in x, along H in y, and along C and then N in z.
"""

from dataclasses import dataclass
from typing import cast

import numpy as np

from restride.layout.core import Layout
from restride.layout.rounding import ceil_div

LANES = 4
PACKED_DIMS = (-1, -2, -3)
TEXTURE_RANK = 4
# Float formats would change the bits of a NaN.
TEXEL_FORMATS = {1: "rgba8uint", 2: "rgba16uint", 4: "rgba32uint"}


class BufferLayout(Layout):
    """Marks the layout of an existing buffer. A result with a plain `Layout` may yet be allocated as a texture."""


@dataclass(frozen=True, init=False, repr=False)
class TextureLayout(Layout):
    """Where each element lies, in bytes, among the texels taken row by row. The packed dim is nested and padded."""

    packed_dim: int

    def __init__(self, shape: tuple[int, ...], itemsize: int, packed_dim: int) -> None:
        batch, channels, height, width = _texel_counts(shape, packed_dim)
        texel = LANES * itemsize
        steps = (channels * height * width * texel, height * width * texel, width * texel, texel)
        extents = (batch, channels, height, width)
        dims = range(-len(shape), 0)
        super().__init__(
            tuple((LANES, extents[dim]) if dim == packed_dim else extents[dim] for dim in dims),
            tuple((itemsize, steps[dim]) if dim == packed_dim else steps[dim] for dim in dims),
        )
        self.__dict__["packed_dim"] = packed_dim


def packed_dim_of(layout: Layout) -> int | None:
    return layout.packed_dim if isinstance(layout, TextureLayout) else None


def fits_a_texture(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return len(shape) <= TEXTURE_RANK and dtype.itemsize in TEXEL_FORMATS


def as_nchw(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    return cast(tuple[int, int, int, int], (1,) * (TEXTURE_RANK - len(shape)) + shape)


def texture_size(shape: tuple[int, ...], packed_dim: int) -> tuple[int, int, int]:
    """Texels along x, y and z."""
    batch, channels, height, width = _texel_counts(shape, packed_dim)
    return width, height, batch * channels


def _texel_counts(shape: tuple[int, ...], packed_dim: int) -> list[int]:
    counts = list(as_nchw(shape))
    counts[packed_dim] = ceil_div(counts[packed_dim], LANES)
    return counts
