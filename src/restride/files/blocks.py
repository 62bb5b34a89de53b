"""Lazy tensors that are quantised in blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride.files.lazy import Joined, Lazy, Narrowed, Permuted
from restride.files.tiles import Box, within
from restride.layout.rounding import ceil_div
from restride.ops.quantization import dequantize, quantize
from restride.plan.formats import E8M0, FORMATS

# A block is quantised in one call, so it has to fit in memory several times over.
MAX_BLOCK_BYTES = 256 << 20
MX_BLOCK = (1, 32)
# A block's extent that stands for the whole dim: (1, WHOLE) is one scale for each row.
WHOLE = -1


class Scheme(NamedTuple):
    """A format, the extents of a block in the last two dims, and what the scales' name adds to the tensor's."""

    format: str
    block: tuple[int, int]
    scale_suffix: str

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
        per_byte = FORMATS[self.format].per_byte
        return (*box[:-1], range(box[-1].start // per_byte, box[-1].stop // per_byte))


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
        return (*self.data.shape[:-1], self.data.shape[-1] * FORMATS[self.scheme.format].per_byte)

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
    """Quantises boxes of blocks. Its `shape` and `element_bytes` count blocks."""

    def __init__(self, input: Lazy, scheme: Scheme) -> None:
        self.input, self.scheme, self.extents = input, scheme, scheme.extents(input.shape)
        self.shape, self.order = scheme.grid(input.shape), input.order
        self.element_bytes = max(math.prod(map(min, self.extents, input.shape)), 1) * input.element_bytes

    def encode(self, blocks: Box) -> tuple[tuple[Box, np.ndarray], tuple[Box, np.ndarray]]:
        """Gives (box, array) for the data and for the scales. Each box says where its array lies in the whole."""
        box = tuple(
            range(indices.start * size, min(indices.stop * size, extent))
            for indices, size, extent in zip(blocks, self.extents, self.input.shape)
        )
        data, scale = quantize(self.input.read(box), self.scheme.format, block=self.extents)
        return (self.scheme.packed(box), data), (blocks, scale)


class Encoded(Lazy):
    """One of an encoder's two results: `part` 0 is the data, and 1 the scales."""

    def __init__(self, encoder: Encoder, part: int) -> None:
        format, input = FORMATS[encoder.scheme.format], encoder.input
        if part == 0:
            shape = (*input.shape[:-1], input.shape[-1] // format.per_byte)
            super().__init__(shape, format.data_dtype, input.order, input.element_bytes * format.per_byte)
            self.block = (*encoder.extents[:-1], encoder.extents[-1] // format.per_byte)
        else:
            # Published checkpoints keep E8M0 as plain bytes.
            dtype = np.dtype(np.uint8) if format.scale_dtype == E8M0 else format.scale_dtype
            super().__init__(encoder.shape, dtype, input.order, encoder.element_bytes)
            self.block = (1,) * len(input.shape)
        self.encoder, self.part = encoder, part

    def read(self, box: Box) -> np.ndarray:
        cover, array = self.encoder.encode(_blocks_under(box, self.block))[self.part]
        return array[within(box, cover)].view(self.dtype)


class Decoded(Lazy):
    def __init__(self, input: Quantized, dtype: np.dtype) -> None:
        super().__init__(input.stored_shape, dtype, input.data.order, input.data.element_bytes)
        self.input, self.extents = input, input.scheme.extents(input.stored_shape)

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
        return dequantize(data, scale, scheme.format, block=self.extents, dtype=self.dtype)[within(box, cover)]


def quantized(tensor: Lazy, scheme: Scheme, is_transposed: bool) -> Quantized:
    input = Permuted(tensor, _dims(len(tensor.shape), True)) if is_transposed else tensor
    if scheme.is_microscaled and input.shape[-1] % MX_BLOCK[1]:
        raise ValueError(f"it has rows of {input.shape[-1]} values: {scheme.format} needs a multiple of {MX_BLOCK[1]}")
    encoder = Encoder(input, scheme)
    if encoder.element_bytes > MAX_BLOCK_BYTES:
        raise ValueError(f"a block takes {encoder.element_bytes >> 20} MB: expected at most {MAX_BLOCK_BYTES >> 20}")
    return Quantized(Encoded(encoder, 0), Encoded(encoder, 1), scheme, is_transposed)


def dequantized(tensor: Quantized, dtype: np.dtype) -> Lazy:
    return Permuted(Decoded(tensor, dtype), tensor.dims)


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
    format, block, suffix = tensor.scheme
    return f"{'transposed ' * tensor.is_transposed}{format} in blocks of {block} with {tensor.scale.dtype} {suffix}"


def _require_block_edges(edges: Sequence[int], size: int) -> None:
    for edge in edges:
        if edge % size:
            raise ValueError(f"index {edge} is inside a quantised block of {size}: dequantize first, and quantize last")
