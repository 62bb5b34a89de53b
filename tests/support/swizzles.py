"""The offsets of a swizzled layout, by arithmetic that shares no code with the library."""

import numpy as np

from restride.layout import Layout, Swizzle, blocked_product, composition
from restride.layout.core import leaves, modes


def indices(swizzled):
    """An array with one dim for each mode, of the element's place in the buffer."""
    offsets = np.array(swizzled.offset)
    for mode in modes(swizzled.layout):
        along = np.zeros(1, np.int64)
        for extent, stride in leaves(mode):
            along = np.add.outer(np.arange(extent) * stride, along).ravel()
        offsets = np.add.outer(offsets, along)
    bits, base, shift = swizzled.swizzle.bits, swizzled.swizzle.base, swizzled.swizzle.shift
    for bit in range(base, base + bits):
        read, changed = (bit + shift, bit) if shift > 0 else (bit, bit - shift)
        offsets = offsets ^ (offsets >> read & 1) << changed
    return offsets


def tiled(row_bytes, itemsize, tiles, rows_first):
    """An atom of 8 rows with the swizzle for their length, repeated over a matrix."""
    swizzle = Swizzle((row_bytes // 16).bit_length() - 1, (16 // itemsize).bit_length() - 1, 3)
    atom = composition(swizzle, Layout((8, row_bytes // itemsize), (row_bytes // itemsize, 1)))
    return blocked_product(atom, Layout(tiles) if rows_first else Layout(tiles, (tiles[1], 1)))
