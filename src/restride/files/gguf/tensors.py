"""Lazy tensors in GGUF's types, and the entries of a checkpoint that hold them."""

import math
from functools import partial

import numpy as np

from restride.caches import OnDemand
from restride.dtype_names import dtype_named
from restride.files.checkpoint import Entry, Packing, label
from restride.files.gguf.header import BLOCK_SIZES, TensorInfo
from restride.files.gguf.mixes import MIXES
from restride.files.lazy import InputFile, Lazy, Stored, reshaped
from restride.files.lost_values import largest_magnitude, reaches_limit, require_cast_kept
from restride.files.tiles import Box, within
from restride.files.type_names import SAFETENSORS_DTYPES
from restride.layout.rounding import ceil_div
from restride.ops.quantization import dequantize, quantize
from restride.plan.conversion import FLOATS

# The types that have no blocks.
_TYPES = {SAFETENSORS_DTYPES.names[name.upper()]: name for name, (values, _) in BLOCK_SIZES.items() if values == 1}
DTYPES = OnDemand({name: own for own, name in _TYPES.items()}, dtype_named)
# A block's scales are float16. Values below this cannot make them overflow.
_SAFE_MAGNITUDE = 1024
# No scale fits a value of this size, and the result need not show it: from 1e17, q3_k and q6_k give zeros.
_HOPELESS_MAGNITUDE = 1e9


def stored_entry(file: InputFile, position: int, info: TensorInfo) -> Entry:
    if info.type in DTYPES:
        return Entry(Stored(file, position, info.shape, DTYPES[info.type]), "", {})
    data = Stored(file, position, _shape_in_bytes(info), np.dtype(np.uint8))
    return Entry(data, "", {}, packing=_packing(data, info))


def quantized_entry(entry: Entry, values: Lazy, info: TensorInfo) -> Entry:
    """Values that come straight from other blocks are rounded no more than they must be."""
    if not isinstance(values, Decoded):
        data: Lazy = Encoded(reshaped(values, info.shape), info)
    elif values.info.type == info.type:
        data = reshaped(values.data, _shape_in_bytes(info))
    else:
        data = Encoded(reshaped(Decoded(values.data, values.info, DTYPES["f32"]), info.shape), info)
    return entry.holding(data)._replace(packing=_packing(data, info))


def info_of(name: str, entry: Entry) -> TensorInfo:
    if entry.packing:
        return TensorInfo(name, entry.packing.shape, entry.packing.type)
    if not isinstance(entry.tensor, Lazy) or entry.is_packed:
        raise ValueError(f"{label(name)} is quantised in a format that GGUF lacks: expected --dequantize too")
    if str(entry.tensor.dtype) not in _TYPES:
        raise TypeError(f"{label(name)} is {entry.tensor.dtype}: expected a type that GGUF stores, such as float16")
    return TensorInfo(name, entry.tensor.shape, _TYPES[str(entry.tensor.dtype)])


def checked(tensor: Lazy, name: str) -> Lazy:
    """The same bytes, refused while they are read if they are floats and one is not finite."""
    return Finite(reshaped(tensor, tensor.shape or [1]), name) if tensor.dtype in FLOATS else tensor


def _shape_in_bytes(info: TensorInfo) -> tuple[int, ...]:
    values, size = BLOCK_SIZES[info.type]
    return (*info.shape[:-1], info.shape[-1] // values * size)


def _packing(data: Lazy, info: TensorInfo) -> Packing:
    return Packing(info.type, info.shape, partial(Decoded, data, info))


def _covers(box: Box, size: int, other_size: int) -> tuple[Box, Box]:
    """The whole blocks under a box, in its own units, of which a block has `size`, and in the other ones."""
    first, end = box[-1].start // size, ceil_div(box[-1].stop, size)
    return (*box[:-1], range(first * size, end * size)), (*box[:-1], range(first * other_size, end * other_size))


def _values_of(data: np.ndarray, type: str, dtype: np.dtype) -> np.ndarray:
    return dequantize(data, None, type, dtype=dtype)


def _finite_amax(floats: np.ndarray, name: str) -> float:
    if not math.isfinite(amax := largest_magnitude(floats)):
        raise ValueError(f"{label(name)} has a value that is infinite or NaN: expected finite weights")
    return amax


class Finite(Lazy):
    def __init__(self, input: Lazy, name: str) -> None:
        super().__init__(input.shape, input.dtype, input.order, input.element_bytes)
        self.input, self.name = input, name

    def read(self, box: Box) -> np.ndarray:
        _finite_amax(values := self.input.read(box), self.name)
        return values


class Encoded(Lazy):
    """The blocks of `input`, as bytes along the last dim."""

    def __init__(self, input: Lazy, info: TensorInfo) -> None:
        self.input, self.info = input, info
        self.block_values, self.block_bytes = BLOCK_SIZES[info.type]
        element_bytes = ceil_div(self.block_values * input.element_bytes, self.block_bytes)
        super().__init__(_shape_in_bytes(info), np.dtype(np.uint8), input.order, element_bytes)

    def read(self, box: Box) -> np.ndarray:
        cover, values_box = _covers(box, self.block_bytes, self.block_values)
        values = self.input.read(values_box)
        amax = _finite_amax(values, self.info.name)
        data: np.ndarray = quantize(values, self.info.type)[0]
        if amax >= _HOPELESS_MAGNITUDE or (amax >= _SAFE_MAGNITUDE and self._has_overflowed(data)):
            raise ValueError(
                f"{label(self.info.name)} has a value too large for the float16 scales of {self.info.type}: expected "
                "smaller weights, or a file that is not quantised"
            )
        return np.asarray(data[within(box, cover)])

    def _has_overflowed(self, data: np.ndarray) -> bool:
        return not math.isfinite(largest_magnitude(_values_of(data, self.info.type, DTYPES["f32"])))


class Decoded(Lazy):
    """The values of `data`, which is blocks as bytes."""

    def __init__(self, data: Lazy, info: TensorInfo, dtype: np.dtype) -> None:
        if info.type not in MIXES.values():
            raise ValueError(
                f"{label(info.name)} is {info.type}, which is left out, as all IQ types are: expected one of "
                f"{', '.join(dict.fromkeys(MIXES.values()))}. llama-quantize --allow-requantize can make it F16"
            )
        super().__init__(info.shape, dtype, data.order, 0)
        self.data, self.info = data, info

    def read(self, box: Box) -> np.ndarray:
        cover, bytes_box = _covers(box, *BLOCK_SIZES[self.info.type])
        decode = partial(_values_of, self.data.read(bytes_box), self.info.type)
        values = decode(self.dtype)
        # The product is computed in float32, whose range only float16 lacks.
        if self.dtype == np.float16 and reaches_limit(values):
            require_cast_kept(decode(DTYPES["f32"]), values, label(self.info.name), False)
        return np.asarray(values[within(box, cover)])
