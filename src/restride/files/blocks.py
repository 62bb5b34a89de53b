"""Lazy tensors that are quantised in blocks."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from typing import NamedTuple

import numpy as np

from restride.dtype_names import dtype_named
from restride.files.lazy import Cast, Constant, Joined, Lazy, Narrowed, Permuted, converted
from restride.files.lost_values import largest_magnitude, reaches_limit, require_cast_kept, require_finite_blocks
from restride.files.tiles import Box, dense, extents_of, whole, within
from restride.formats import FLOAT32, FORMATS, load_format
from restride.formats.int4 import ZERO_POINT
from restride.layout.rounding import ceil_div, round_up
from restride.ops.views import contiguous
from restride.runtime.quantization import dequantize_now, quantize_now

# A block is quantised in one call, so it has to fit in memory several times over.
MAX_BLOCK_BYTES = 256 << 20
MX_BLOCK, NVFP4_BLOCK = (1, 32), (1, 16)
# DeepSeek's, and the default of transformers.
USUAL_BLOCK = (128, 128)
# A block's extent that stands for the whole dim: (1, WHOLE) is one scale for each row.
WHOLE = -1
MODELOPT = "ModelOpt"


class Naming(Enum):
    """What the names of the data and of the scales add to the tensor's. Each goes with a `quant_method`."""

    # transformers' "fp8" and "mxfp8".
    FP8 = "", "_scale_inv"
    # "compressed-tensors", with a byte for each value.
    PLAIN = "", "_scale"
    # "compressed-tensors": 4-bit floats as bytes, and integers in int32s, each plus half of their range.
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
        return self.format.startswith("int") and self.naming is Naming.PACKED

    @property
    def is_int4(self) -> bool:
        return self.format.startswith("int4")

    def toggle_offset(self, data: np.ndarray) -> np.ndarray:
        """Between int8 values and what is stored. In a byte, adding 128 and subtracting it both flip the top bit."""
        return data ^ np.int8(-128) if self.is_in_words and not self.is_int4 else data

    @property
    def is_microscaled(self) -> bool:
        return FORMATS[self.format].has_exponent_scales

    def extents(self, shape: Sequence[int]) -> tuple[int, ...]:
        """A block's extent along every dim of a tensor of `shape`."""
        last = (max(extent, 1) if size == WHOLE else size for size, extent in zip(self.block, shape[-2:]))
        return (*[1] * (len(shape) - 2), *last)

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of blocks along each dim."""
        return tuple(ceil_div(extent, size) for extent, size in zip(shape, self.extents(shape)))

    def packed(self, box: Box) -> Box:
        """The items of the data that hold a box of values."""
        items = FORMATS[self.format].data_extent
        return (*box[:-1], range(items(box[-1].start), items(box[-1].stop)))


class Original(NamedTuple):
    """How a layer is stored in a form that restride reads but does not write, so that it can pass through unchanged."""

    # What to call the form.
    maker: str
    # Its tensors, by what takes the place of "weight" at the end of their names.
    tensors: Mapping[str, Lazy]
    # The data that they stand for. A rule that replaces this has made them outdated.
    data: Lazy


class Quantized(NamedTuple):
    """Data and scales, which rules treat as one tensor. If `is_transposed`, they store its last two dims swapped."""

    data: Lazy
    scale: Lazy
    scheme: Scheme
    is_transposed: bool = False
    # The shape that the scales had in the source, where a single one may have any rank. None if they are new.
    source_scale_shape: tuple[int, ...] | None = None
    # int8, with the shape of the scales.
    zero_point: Lazy | None = None
    # NVFP4's, of shape (1,).
    global_scale: Lazy | None = None
    # For int8 whose groups are reordered, the group of each index of the last dim.
    groups: Lazy | None = None
    original: Original | None = None

    @property
    def format(self) -> str:
        """What to call it."""
        return self.original.maker if self.original else self.scheme.format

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
    """Quantises boxes of blocks. Its `shape` and `element_bytes` count blocks. `scale_dtype` is for int8."""

    def __init__(
        self, input: Lazy, scheme: Scheme, name: str, global_scale: Lazy | None, scale_dtype: np.dtype | None = None
    ) -> None:
        self.global_scale = global_scale
        self.scale_dtype = scale_dtype or FORMATS[scheme.format].for_dtype(input.dtype).scale_dtype
        self.input, self.scheme, self.name, self.extents = input, scheme, name, scheme.extents(input.shape)
        self.shape, self.order = scheme.grid(input.shape), input.order
        self.element_bytes = max(math.prod(map(min, self.extents, input.shape)), 1) * input.element_bytes

    def encode(self, blocks: Box) -> list[tuple[Box, np.ndarray]]:
        """Gives (box, array) for the data, the scales and any zero points. A box says where its array lies."""
        box = tuple(
            range(indices.start * size, min(indices.stop * size, extent))
            for indices, size, extent in zip(blocks, self.extents, self.input.shape)
        )
        format, shared = FORMATS[self.scheme.format], self.global_scale and _number(self.global_scale)
        data, scale, *others = quantize_now(self.input.read(box), format, self.extents, None, shared)
        require_finite_blocks(scale, format, self.name)
        if self.scale_dtype != scale.dtype:
            data, scale = self._with_rounded_scales(data, scale)
        planes = [scale] if self.global_scale else [scale, *others]
        return [(self.scheme.packed(box), self.scheme.toggle_offset(data)), *((blocks, plane) for plane in planes)]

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
    """One of an encoder's results: `part` 0 is the data, 1 the scales, and 2 the zero points."""

    def __init__(self, encoder: Encoder, part: int) -> None:
        format, input = FORMATS[encoder.scheme.format], encoder.input
        if part == 0:
            shape = (*input.shape[:-1], format.data_extent(input.shape[-1]))
            super().__init__(shape, format.data_dtype, input.order, input.element_bytes * format.values_extent(1))
            self.block = (*encoder.extents[:-1], format.data_extent(encoder.extents[-1]))
        else:
            # Published checkpoints keep E8M0 as plain bytes.
            dtype = np.dtype(np.uint8) if format.has_exponent_scales else encoder.scale_dtype
            super().__init__(encoder.shape, dtype if part == 1 else ZERO_POINT, input.order, encoder.element_bytes)
            self.block = (1,) * len(input.shape)
        self.encoder, self.part = encoder, part

    def read(self, box: Box) -> np.ndarray:
        cover, array = self.encoder.encode(_blocks_under(box, self.block))[self.part]
        return array[within(box, cover)].view(self.dtype)


class Decoded(Lazy):
    def __init__(self, input: Quantized, dtype: np.dtype, name: str) -> None:
        format = FORMATS[input.scheme.format]
        # No kernel takes reordered groups, or int8 with zero points. NumPy holds several floats for each value.
        self.is_in_numpy = input.scheme.format == "int8" and bool(input.groups or input.zero_point)
        element_bytes = 12 if self.is_in_numpy else ceil_div(input.data.element_bytes, format.values_extent(1))
        super().__init__(input.stored_shape, dtype, input.data.order, element_bytes)
        self.input, self.name, self.extents = input, name, input.scheme.extents(input.stored_shape)

    def read(self, box: Box) -> np.ndarray:
        if self.is_in_numpy:
            return Cast(Constant(self._products(box)), self.dtype, self.name, False).read(whole(extents_of(box)))
        scheme, blocks = self.input.scheme, _blocks_under(box, self.extents)
        format, packs = FORMATS[scheme.format], (*[1] * (len(box) - 1), FORMATS[scheme.format].packing.codes)
        # A box that lies within one block along a dim needs none of the rest of it, but for whole packs.
        cover = tuple(
            range(under.start * size if len(under) > 1 else indices.start // pack * pack, round_up(indices.stop, pack))
            for indices, under, size, pack in zip(box, blocks, self.extents, packs)
        )
        data, scale = self.input.data.read(scheme.packed(cover)), self.input.scale.read(blocks)
        if scale.itemsize == 1 and not self.input.global_scale:
            scale = scale.view(dtype_named("float8_e8m0fnu")).astype(format.scale_dtype, copy=False)
        planes = [scale, *([self.input.zero_point.read(blocks)] if self.input.zero_point else [])]
        if self.input.global_scale:
            planes.append(np.array(self._global_scale(self.input.global_scale), FLOAT32))
            format = load_format("nvfp4.ModelOptNvfp4") if self.input.format == MODELOPT else format
        decode = partial(dequantize_now, scheme.toggle_offset(data), planes, format, self.extents, out=None)
        values: np.ndarray = decode(self.dtype)
        # The product is computed in float32, whose range only float16 lacks. Small scales spare a pass over the values.
        is_safe = self.dtype != np.float16 or (not format.block and format.largest * largest_magnitude(scale) < 2**14)
        if not is_safe and reaches_limit(values):
            require_cast_kept(decode(FLOAT32), values, self.name, False)
        return values[within(box, cover)]

    def _global_scale(self, plane: Lazy) -> float:
        number = _number(plane)
        if not (0 < number < math.inf or (number == 0 and self.input.format == MODELOPT)):
            raise ValueError(f"{self.name} has the global scale {number}: expected a positive number")
        return number

    def _products(self, box: Box) -> np.ndarray:
        """The values as float32. They are worked out transposed, so that the groups' entries are whole rows to copy."""
        blocks = [
            np.arange(indices.start, indices.stop) // min(size, indices.stop)
            for indices, size in zip(box, self.extents)
        ]
        if self.input.groups:
            blocks[-1] = self.input.groups.read(box[-1:]).astype(np.intp)
        cover = tuple(range(each.min(), each.max() + 1) for each in blocks)

        def spread(plane: Lazy) -> np.ndarray:
            entries = plane.read(cover).astype(FLOAT32)
            for dim, (each, indices) in enumerate(zip(blocks[:-1], cover)):
                entries = entries.take(each - indices.start, dim)
            return dense(entries.T).take(blocks[-1] - cover[-1].start, 0)

        values = contiguous(self.input.data.read(box).T, dtype=FLOAT32)
        if self.input.zero_point:
            values -= spread(self.input.zero_point)
        with np.errstate(all="ignore"):
            values *= spread(self.input.scale)
        return values.T


def _number(single: Lazy) -> float:
    return float(single.read(whole(single.shape))[0])


def quantized(
    tensor: Lazy, scheme: Scheme, is_transposed: bool, name: str, global_scale: Lazy | None = None
) -> Quantized:
    """`name` is what a refusal of its values calls the tensor. NVFP4 needs a `global_scale`."""
    input = Permuted(tensor, _dims(len(tensor.shape), True)) if is_transposed else tensor
    encoder = Encoder(input, scheme, name, global_scale)
    if encoder.element_bytes > MAX_BLOCK_BYTES:
        raise ValueError(f"a block takes {encoder.element_bytes >> 20} MB: expected at most {MAX_BLOCK_BYTES >> 20}")
    return _results_of(encoder)._replace(is_transposed=is_transposed)


def _results_of(encoder: Encoder) -> Quantized:
    zero_point = Encoded(encoder, 2) if encoder.scheme.format == "int4_asymmetric" else None
    data, scale = Encoded(encoder, 0), Encoded(encoder, 1)
    return Quantized(data, scale, encoder.scheme, zero_point=zero_point, global_scale=encoder.global_scale)


def with_scale_dtype(tensor: Quantized, dtype: np.dtype, name: str) -> Quantized:
    """For integers. New codes are fitted to the scales as those will be stored."""
    if isinstance(tensor.scale, Encoded) and isinstance(tensor.data, Encoded):
        input, scheme = tensor.scale.encoder.input, tensor.scheme
        if not scheme.is_int4:
            return _results_of(Encoder(input, scheme, name, None, dtype))._replace(is_transposed=tensor.is_transposed)
        # int4's scales have the type of its values.
        tensor = quantized(converted(input, dtype, name), scheme, False, name)._replace(
            is_transposed=tensor.is_transposed
        )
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
    _require_plain_order(tensor)
    size, edges = scheme.extents(shape)[dim], [indices.start, indices.stop % shape[dim]]
    # Where a block spans the whole dim, every part keeps its scale.
    if dim < len(shape) - 2 or scheme.block[dim - len(shape)] != WHOLE:
        _require_block_edges(edges, size)
        blocks = range(indices.start // size, indices[-1] // size + 1)
        zero_point = tensor.zero_point and Narrowed(tensor.zero_point, dim, blocks)
        tensor = tensor._replace(scale=Narrowed(tensor.scale, dim, blocks), zero_point=zero_point)
    elif dim == len(shape) - 1:
        _require_block_edges(edges, FORMATS[scheme.format].packing.codes)
    return tensor._replace(data=Narrowed(tensor.data, dim, scheme.packed(box)[dim]))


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
    for part in parts:
        _require_plain_order(part)
    shared = {part.global_scale for part in parts if part.global_scale}
    if len(shared) > 1 and len(set(map(_number, shared))) > 1:
        raise ValueError("each part has a global scale of its own: dequantize first, and quantize last")
    zero_points = [part.zero_point for part in parts if part.zero_point]
    return first._replace(data=data, scale=scale, zero_point=Joined(zero_points, dim) if zero_points else None)


def _require_plain_order(tensor: Quantized) -> None:
    if tensor.groups:
        raise ValueError("its groups are reordered by a g_idx: dequantize first, and quantize last")


def _kind(tensor: Tensor) -> str:
    if isinstance(tensor, Lazy):
        return str(tensor.dtype)
    maker, zeros = f"{tensor.format}'s " * bool(tensor.original), " and zero points" * bool(tensor.zero_point)
    return f"{maker}{'transposed ' * tensor.is_transposed}{tensor.scheme} with {tensor.scale.dtype} scales{zeros}"


def _require_block_edges(edges: Sequence[int], size: int) -> None:
    for edge in edges:
        if edge % size:
            raise ValueError(f"index {edge} is inside a quantised block of {size}: dequantize first, and quantize last")
