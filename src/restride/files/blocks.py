"""Lazy tensors that are quantised in blocks."""

import math
from collections.abc import Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from restride.files.lazy import Cast, Constant, Joined, Lazy, Narrowed, Permuted, converted
from restride.files.lost_values import reaches_limit, require_cast_kept, require_finite_blocks
from restride.files.tiles import Box, whole, within
from restride.formats import E8M0, FLOAT32, FORMATS
from restride.layout.rounding import ceil_div
from restride.ops.quantization import dequantize, quantize
from restride.ops.views import contiguous

# A block is quantised in one call, so it has to fit in memory several times over.
MAX_BLOCK_BYTES = 256 << 20
MX_BLOCK = (1, 32)
# DeepSeek's, and the default of transformers.
USUAL_BLOCK = (128, 128)
# A block's extent that stands for the whole dim: (1, WHOLE) is one scale for each row.
WHOLE = -1


class Naming(Enum):
    """What the names of the data and of the scales add to the tensor's. Each goes with a `quant_method`."""

    # transformers' "fp8" and "mxfp8".
    FP8 = "", "_scale_inv"
    # "compressed-tensors", with a byte for each value.
    PLAIN = "", "_scale"
    # "compressed-tensors": MXFP4 as bytes, and int8 as int32s that each hold four values plus 128.
    PACKED = "_packed", "_scale"
    # gpt-oss's "mxfp4".
    GPT_OSS = "_blocks", "_scales"

    @property
    def is_compressed_tensors(self) -> bool:
        return self in (Naming.PLAIN, Naming.PACKED)


class Scheme(NamedTuple):
    """A format, the extents of a block in the last two dims, and how the data and the scales are named."""

    format: str
    block: tuple[int, int]
    naming: Naming

    def __str__(self) -> str:
        return (
            f"{self.format} in blocks of {self.block}, stored as {' and '.join(f'x{end}' for end in self.naming.value)}"
        )

    @property
    def is_in_words(self) -> bool:
        return self.format == "int8" and self.naming is Naming.PACKED

    def toggle_offset(self, data: np.ndarray) -> np.ndarray:
        """Between int8 values and what is stored. In a byte, adding 128 and subtracting it both flip the top bit."""
        return data ^ np.int8(-128) if self.is_in_words else data

    @property
    def is_microscaled(self) -> bool:
        return FORMATS[self.format].block is not None

    def extents(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A block's extent along every dim of a tensor of `shape`."""
        last = (max(extent, 1) if size == WHOLE else size for size, extent in zip(self.block, shape[-2:]))
        return (*[1] * (len(shape) - 2), *last)

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of blocks along each dim."""
        return tuple(ceil_div(extent, size) for extent, size in zip(shape, self.extents(shape)))

    def packed(self, box: Box) -> Box:
        """The bytes of the data that hold a box of values."""
        items = FORMATS[self.format].data_extent
        return (*box[:-1], range(items(box[-1].start), items(box[-1].stop)))


class Quantized(NamedTuple):
    """Data and scales, which rules treat as one tensor. If `is_transposed`, they store its last two dims swapped."""

    data: Lazy
    scale: Lazy
    scheme: Scheme
    is_transposed: bool = False
    # The shape that the scales had in the source, where a single one may have any rank. None if they are new.
    source_scale_shape: tuple[int, ...] | None = None

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], FORMATS[self.scheme.format].values_extent(self.data.shape[-1]))

    @property
    def dims(self) -> list[int]:
        """For each dim of the tensor, the dim of `data` that stores it."""
        return _dims(len(self.data.shape), self.is_transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[dim] for dim in self.dims)


Tensor = Lazy | Quantized


def _dims(rank: int, is_transposed: bool) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2] if is_transposed else list(range(rank))


def _blocks_under(box: Box, extents: Sequence[int]) -> Box:
    return tuple(range(indices[0] // size, indices[-1] // size + 1) for indices, size in zip(box, extents))


class Encoder:
    """Quantises boxes of blocks. Its `shape` and `element_bytes` count blocks. Only int8 has another `scale_dtype`."""

    def __init__(self, input: Lazy, scheme: Scheme, name: str, scale_dtype: np.dtype = FLOAT32) -> None:
        self.scale_dtype = scale_dtype
        self.input, self.scheme, self.name, self.extents = input, scheme, name, scheme.extents(input.shape)
        self.shape, self.order = scheme.grid(input.shape), input.order
        self.element_bytes = max(math.prod(map(min, self.extents, input.shape)), 1) * input.element_bytes

    def encode(self, blocks: Box) -> tuple[tuple[Box, np.ndarray], tuple[Box, np.ndarray]]:
        """Gives (box, array) for the data and for the scales. Each box says where its array lies in the whole."""
        box = tuple(
            range(indices.start * size, min(indices.stop * size, extent))
            for indices, size, extent in zip(blocks, self.extents, self.input.shape)
        )
        data, scale = quantize(self.input.read(box), self.scheme.format, block=self.extents)
        require_finite_blocks(scale, FORMATS[self.scheme.format], self.name)
        if self.scale_dtype != FLOAT32:
            data, scale = self._with_rounded_scales(data, scale)
        return (self.scheme.packed(box), self.scheme.toggle_offset(data)), (blocks, scale)

    def _with_rounded_scales(self, data: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rounded = Cast(Constant(scale), self.scale_dtype, f"the scale of {self.name}", False).read(whole(scale.shape))
        is_subnormal = scale < np.finfo(np.float16).tiny
        if self.scale_dtype != np.float16 or not is_subnormal.any():
            return data, rounded
        # A subnormal scale has too few bits to be rounded freely. So it is rounded up, and the codes shrink to fit.
        rounded = np.where(is_subnormal & (rounded < scale), np.nextafter(rounded, np.float16(np.inf)), rounded)
        ratio = np.where(is_subnormal, scale / rounded, 1)
        for dim, size in enumerate(self.extents):
            ratio = ratio.take(np.arange(data.shape[dim]) // size, dim)
        return contiguous(data, dtype=data.dtype, scale=ratio), rounded


class Encoded(Lazy):
    """One of an encoder's two results: `part` 0 is the data, and 1 the scales."""

    def __init__(self, encoder: Encoder, part: int) -> None:
        format, input = FORMATS[encoder.scheme.format], encoder.input
        if part == 0:
            shape = (*input.shape[:-1], format.data_extent(input.shape[-1]))
            super().__init__(shape, format.data_dtype, input.order, input.element_bytes * format.values_extent(1))
            self.block = (*encoder.extents[:-1], format.data_extent(encoder.extents[-1]))
        else:
            # Published checkpoints keep E8M0 as plain bytes.
            dtype = np.dtype(np.uint8) if format.scale_dtype == E8M0 else encoder.scale_dtype
            super().__init__(encoder.shape, dtype, input.order, encoder.element_bytes)
            self.block = (1,) * len(input.shape)
        self.encoder, self.part = encoder, part

    def read(self, box: Box) -> np.ndarray:
        cover, array = self.encoder.encode(_blocks_under(box, self.block))[self.part]
        return array[within(box, cover)].view(self.dtype)


class Decoded(Lazy):
    def __init__(self, input: Quantized, dtype: np.dtype, name: str) -> None:
        super().__init__(input.stored_shape, dtype, input.data.order, input.data.element_bytes)
        self.input, self.name, self.extents = input, name, input.scheme.extents(input.stored_shape)

    def read(self, box: Box) -> np.ndarray:
        scheme, blocks = self.input.scheme, _blocks_under(box, self.extents)
        # A box that lies within one block along a dim needs none of the rest of it, unless blocks have a fixed size.
        cover = tuple(
            range(under.start * size, under.stop * size if scheme.is_microscaled else indices.stop)
            if len(under) > 1 or scheme.is_microscaled
            else indices
            for indices, under, size in zip(box, blocks, self.extents)
        )
        data, scale = self.input.data.read(scheme.packed(cover)), self.input.scale.read(blocks)
        if scale.itemsize == 1:
            scale = scale.view(E8M0)
        scale = scale.astype(FORMATS[scheme.format].scale_dtype, copy=False)
        decode = partial(dequantize, scheme.toggle_offset(data), scale, scheme.format, block=self.extents)
        values = decode(dtype=self.dtype)
        # The product is computed in float32, whose range only float16 lacks.
        if self.dtype == np.float16 and reaches_limit(values):
            require_cast_kept(decode(dtype=np.float32), values, self.name, False)
        return values[within(box, cover)]


def quantized(tensor: Lazy, scheme: Scheme, is_transposed: bool, name: str) -> Quantized:
    """`name` is what a refusal of its values calls the tensor."""
    input = Permuted(tensor, _dims(len(tensor.shape), True)) if is_transposed else tensor
    encoder = Encoder(input, scheme, name)
    if encoder.element_bytes > MAX_BLOCK_BYTES:
        raise ValueError(f"a block takes {encoder.element_bytes >> 20} MB: expected at most {MAX_BLOCK_BYTES >> 20}")
    return Quantized(Encoded(encoder, 0), Encoded(encoder, 1), scheme, is_transposed)


def with_scale_dtype(tensor: Quantized, dtype: np.dtype, name: str) -> Quantized:
    if isinstance(tensor.scale, Encoded) and isinstance(tensor.data, Encoded):
        encoder = Encoder(tensor.scale.encoder.input, tensor.scheme, name, dtype)
        return tensor._replace(data=Encoded(encoder, 0), scale=Encoded(encoder, 1))
    return tensor._replace(scale=converted(tensor.scale, dtype, name))


def dequantized(tensor: Quantized, dtype: np.dtype, name: str) -> Lazy:
    return Permuted(Decoded(tensor, dtype, name), tensor.dims)


def narrowed(tensor: Tensor, dim: int, indices: range) -> Tensor:
    if len(indices) == tensor.shape[dim]:
        return tensor
    if isinstance(tensor, Lazy):
        return Narrowed(tensor, dim, indices)
    dim, scheme, shape = tensor.dims[dim], tensor.scheme, tensor.stored_shape
    box = tuple(indices if other == dim else range(extent) for other, extent in enumerate(shape))
    size, scale = scheme.extents(shape)[dim], tensor.scale
    # Where a block spans the whole dim, every part keeps its scale.
    if dim < len(shape) - 2 or scheme.block[dim - len(shape)] != WHOLE:
        _require_block_edges([indices.start, indices.stop % shape[dim]], size)
        scale = Narrowed(scale, dim, range(indices.start // size, indices[-1] // size + 1))
    return tensor._replace(data=Narrowed(tensor.data, dim, scheme.packed(box)[dim]), scale=scale)


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    first, kinds = tensors[0], [_kind(tensor) for tensor in tensors]
    if len(set(kinds)) > 1 or len({(len(t.shape), t.shape[:dim], t.shape[dim + 1 :]) for t in tensors}) > 1:
        found = ", ".join(f"{kind} {tensor.shape}" for kind, tensor in zip(kinds, tensors))
        raise ValueError(f"the parts are {found}: expected one type, and shapes that differ only in dim {dim}")
    if len(tensors) == 1:
        return first
    if isinstance(first, Lazy):
        return Joined([tensor for tensor in tensors if isinstance(tensor, Lazy)], dim)
    parts = [tensor for tensor in tensors if isinstance(tensor, Quantized)]
    sizes, dim = [part.shape[dim] for part in parts], first.dims[dim]
    if (size := (*[1] * (len(first.shape) - 2), *first.scheme.block)[dim]) == WHOLE:
        raise ValueError("each part has a scale of its own along that dim: dequantize first, and quantize last")
    _require_block_edges(sizes[:-1], size)
    data, scale = Joined([part.data for part in parts], dim), Joined([part.scale for part in parts], dim)
    return first._replace(data=data, scale=scale)


def _kind(tensor: Tensor) -> str:
    if isinstance(tensor, Lazy):
        return str(tensor.dtype)
    return f"{'transposed ' * tensor.is_transposed}{tensor.scheme} with {tensor.scale.dtype} scales"


def _require_block_edges(edges: Sequence[int], size: int) -> None:
    for edge in edges:
        if edge % size:
            raise ValueError(f"index {edge} is inside a quantised block of {size}: dequantize first, and quantize last")
