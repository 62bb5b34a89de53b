"""CuTe's layouts and their algebra. Each operation keeps the law in its docstring, or raises `ValueError`."""

from restride.layout.algebra import (
    coalesce,
    complement,
    composition,
    cosize,
    left_inverse,
    logical_divide,
    logical_product,
    right_inverse,
    size,
    zipped_divide,
)
from restride.layout.core import Layout, SwizzledLayout, draw
from restride.layout.recast import recast_layout
from restride.layout.slicing import group_modes, idx2crd, slice_
from restride.layout.swizzle import Swizzle
from restride.layout.tiling import blocked_product, flat_divide, local_tile, raked_product, tiled_divide

__all__ = [
    "Layout",
    "Swizzle",
    "SwizzledLayout",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "cosize",
    "draw",
    "flat_divide",
    "group_modes",
    "idx2crd",
    "left_inverse",
    "local_tile",
    "logical_divide",
    "logical_product",
    "raked_product",
    "recast_layout",
    "right_inverse",
    "size",
    "slice_",
    "tiled_divide",
    "zipped_divide",
]
