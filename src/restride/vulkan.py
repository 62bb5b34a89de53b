"""Tensors on a Vulkan device. Every operation takes them, and leaves its result on the device."""

from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.dtypes import field_ranges, require_plain_bits
from restride.backends.vulkan.device import adapter_names, open_device
from restride.backends.vulkan.packing import PACKED_DIMS, TEXEL_FORMATS, TEXTURE_RANK
from restride.backends.vulkan.tensor import Tensor, fill
from restride.ops.arguments import integer
from restride.runtime.execute import snapshot

__all__ = ["Tensor", "adapter_names", "upload"]

_MAX_ITEMSIZE = 16


def upload(array: Any, storage: str = "buffer", packed_dim: int | None = None, *, device: int | str = 0) -> Tensor:
    """Copy a host array to a "buffer" or a "texture" on one of the adapters that `adapter_names` lists.

    Four neighbours along `packed_dim` share a texel: -1 (width, the default), -2 (height) or -3 (channels).
    """
    source = arrays.operand(array, "array")
    shape, _, dtype, place = source.description
    if place != "cpu":
        raise ValueError(f"array is on {place}: expected a host array (restride.copyto converts on the device)")
    kind = str(storage).strip().lower()
    if kind not in ("buffer", "texture"):
        raise ValueError(f"storage={storage!r} is unknown: expected 'buffer' or 'texture'")
    packed = -1 if packed_dim is None else integer(packed_dim, "packed_dim")
    if packed not in PACKED_DIMS:
        raise ValueError(f"packed_dim={packed} is out of range: expected -1 (width), -2 (height) or -3 (channels)")
    _require_storable(shape, dtype, kind)
    tensor = Tensor(open_device(device), shape, dtype, packed if kind == "texture" else None)
    if 0 not in shape:
        fill(tensor, (source if source.description.is_compact else snapshot(source)).to_numpy())
    return tensor


def _require_storable(shape: tuple[int, ...], dtype: np.dtype, storage: str) -> None:
    require_plain_bits(dtype, "array")
    if not 0 < dtype.itemsize <= _MAX_ITEMSIZE:
        raise TypeError(f"array has dtype {dtype}, of {dtype.itemsize} bytes: expected 1 to {_MAX_ITEMSIZE}")
    if field_ranges(dtype) != [range(dtype.itemsize)]:
        raise TypeError(f"array has dtype {dtype}, with gaps between its fields: expected a packed one")
    if storage == "texture" and dtype.itemsize not in TEXEL_FORMATS:
        raise TypeError(
            f"array has dtype {dtype}, of {dtype.itemsize} bytes: a texture holds elements of 1, 2 or 4 bytes, "
            "so use storage='buffer'"
        )
    if storage == "texture" and len(shape) > TEXTURE_RANK:
        raise ValueError(
            f"array has shape {shape}, of rank {len(shape)}: a texture holds rank 0 to {TEXTURE_RANK}, "
            "so use storage='buffer'"
        )
