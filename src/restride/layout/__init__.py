"""CuTe's layouts and their algebra. Each operation keeps the law in its docstring, or raises `ValueError`."""

from restride.layout.algebra import coalesce, complement, composition, cosize, filter, size
from restride.layout.core import Layout, SwizzledLayout, draw
from restride.layout.inverses import left_inverse, max_common_layout, max_common_vector, nullspace, right_inverse
from restride.layout.recast import recast_layout
from restride.layout.selection import dice, flatten, group_modes, idx2crd, slice_
from restride.layout.swizzle import Swizzle
from restride.layout.threads import local_partition, make_layout_tv
from restride.layout.tiling import (
    blocked_product,
    flat_divide,
    flat_product,
    local_tile,
    logical_divide,
    logical_product,
    make_ordered_layout,
    raked_product,
    tile_to_shape,
    tiled_divide,
    tiled_product,
    zipped_divide,
    zipped_product,
)

__all__ = [
    "Layout",
    "Swizzle",
    "SwizzledLayout",
    "blocked_product",
    "coalesce",
    "complement",
    "composition",
    "cosize",
    "dice",
    "draw",
    "filter",
    "flat_divide",
    "flat_product",
    "flatten",
    "group_modes",
    "idx2crd",
    "left_inverse",
    "local_partition",
    "local_tile",
    "logical_divide",
    "logical_product",
    "make_layout_tv",
    "make_ordered_layout",
    "max_common_layout",
    "max_common_vector",
    "nullspace",
    "raked_product",
    "recast_layout",
    "right_inverse",
    "size",
    "slice_",
    "tile_to_shape",
    "tiled_divide",
    "tiled_product",
    "zipped_divide",
    "zipped_product",
]
