"""CuTe's layouts and their algebra. Each operation keeps the law in its docstring, or raises `ValueError`."""

from restride.layout.algebra import (
    blocked_product,
    coalesce,
    complement,
    composition,
    cosize,
    flat_divide,
    group_modes,
    idx2crd,
    left_inverse,
    local_tile,
    logical_divide,
    logical_product,
    raked_product,
    right_inverse,
    size,
    slice_,
    tiled_divide,
    zipped_divide,
)
from restride.layout.core import Layout, SwizzledLayout, draw
from restride.layout.recast import recast_layout
from restride.layout.swizzle import Swizzle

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
