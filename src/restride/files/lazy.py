"""Tensors that are read or computed only when a box of them is asked for, so that none has to fit in memory."""

import io
import math
import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from restride.arrays.operand import MAX_RANK, Description, dense_strides
from restride.caches import cached
from restride.files import tiles
from restride.files.lost_values import cast_into
from restride.files.tiles import Box, dense, extents_of, with_dim, within
from restride.ops.assembly import cat
from restride.plan.conversion import find_conversion
from restride.plan.pattern import rearrange
from restride.runtime.request import Request, check
from restride.system import leases

# A system call costs about as much as reading this much more, so shorter gaps between runs are read and dropped.
SHORT_GAP_BYTES = 32 << 10
# A smaller file is read sooner than it is mapped.
LEAST_MAPPED_BYTES = 256 << 10
# A box that spans more of a file is read, since the system may make the gaps resident too.
MAX_MAPPED_SPAN = 128 << 20
# For each thread. A mapped file takes two file descriptors.
MAX_MAPPED_FILES = 4


class Lazy(ABC):
    """`order` lists the dims as they lie in the input, outermost first. `element_bytes` is the memory that one element
    takes at the widest step of its computation."""

    # The extents of the boxes that its source decodes whole, if there are such.
    chunks: tuple[int, ...] | None = None

    def __init__(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int], element_bytes: int) -> None:
        self.shape, self.dtype, self.order = tuple(shape), dtype, tuple(order)
        self.element_bytes = max(element_bytes, dtype.itemsize, 1)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abstractmethod
    def read(self, box: Box) -> np.ndarray:
        """The elements of a box that is not empty, with any strides."""


class InputFile(NamedTuple):
    """A file to read, with its size and time of modification as `version`, which shows if it changes meanwhile.

    It is opened for each tile, since a checkpoint may have more shards than a process may have open files.
    """

    path: str
    version: tuple[int, int]

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> "InputFile":
        return cls(path, (status.st_size, status.st_mtime_ns))

    def require_unchanged(self, status: os.stat_result) -> None:
        if InputFile.of(self.path, status) != self:
            raise ValueError(f"{self.path} was changed while it was being read")

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker has a current folder of its own.
        return InputFile, (os.path.join(os.getcwd(), self.path), self.version)


class MappedFiles(ExitStack):
    """Within this block, this thread's boxes are views of mapped files. That saves a copy, and touches no gaps."""

    def __init__(self) -> None:
        super().__init__()
        self._pages: dict[InputFile, mmap.mmap | None] = {}

    def __enter__(self) -> Self:
        self.callback(_mapped_files.reset, _mapped_files.set(self))
        return self

    def pages_of(self, input: InputFile) -> mmap.mmap | None:
        """None if the file is to be read."""
        if input not in self._pages and len(self._pages) < MAX_MAPPED_FILES and input.version[0] >= LEAST_MAPPED_BYTES:
            self._pages[input] = None
            file = self.enter_context(io.FileIO(input.path))
            if leases.hold_writers(file):
                self.callback(leases.release_writers, file)
                input.require_unchanged(os.fstat(file.fileno()))
                self.callback(lambda: input.require_unchanged(os.fstat(file.fileno())))
                # The file system may have no mappings, or the process no room for one.
                with suppress(OSError):
                    self._pages[input] = mmap.mmap(file.fileno(), input.version[0], access=mmap.ACCESS_READ)
        return self._pages.get(input)


_mapped_files = ContextVar[MappedFiles | None]("mapped_files", default=None)


class Stored(Lazy):
    def __init__(self, file: InputFile, offset: int, shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(shape, dtype, range(len(shape)), 0)
        self.file, self.offset = file, offset

    def read(self, box: Box) -> np.ndarray:
        if len(box) > MAX_RANK:
            raise ValueError(f"{self.file.path} has a tensor of {len(box)} dims: expected at most {MAX_RANK}")
        if (files := _mapped_files.get()) and (view := self._mapped(box, files)) is not None:
            return view
        if extents_of(box) == self.shape:
            self.read_into(array := np.empty(self.shape, self.dtype), box)
            return array
        cover = self._with_short_gaps(box)
        self.read_into(array := np.empty(extents_of(cover), self.dtype), cover)
        return array[within(box, cover)]

    def read_into(self, array: np.ndarray, box: Box) -> None:
        """`array` is C-ordered."""
        with open(self.file.path, "rb", buffering=0) as file:
            for position, run in tiles.runs(array, box, self.shape):
                tiles.read_at(file, run, self.offset + position)
            self.file.require_unchanged(os.fstat(file.fileno()))

    def _mapped(self, box: Box, files: MappedFiles) -> np.ndarray | None:
        strides = dense_strides(self.shape, self.dtype.itemsize)
        first, last = (self.offset + sum(at[end] * stride for at, stride in zip(box, strides)) for end in (0, -1))
        if last - first >= MAX_MAPPED_SPAN or (pages := files.pages_of(self.file)) is None:
            return None
        return np.ndarray(extents_of(box), self.dtype, pages, first, strides)

    def _with_short_gaps(self, box: Box) -> Box:
        length, dim = tiles.run_of(extents_of(box), self.shape, self.order)
        gap = length // len(box[dim]) * (self.shape[dim] - len(box[dim])) * self.dtype.itemsize
        wider = with_dim(box, dim, range(self.shape[dim]))
        fits = math.prod(extents_of(wider)) * self.dtype.itemsize <= tiles.TILE_BYTES // 2
        return wider if gap <= SHORT_GAP_BYTES and fits else box


class Permuted(Lazy):
    def __init__(self, input: Lazy, dims: Sequence[int]) -> None:
        order = [dims.index(dim) for dim in input.order]
        super().__init__([input.shape[dim] for dim in dims], input.dtype, order, input.element_bytes)
        self.input, self.dims = input, tuple(dims)
        self.chunks = input.chunks and tuple(input.chunks[dim] for dim in dims)

    def read(self, box: Box) -> np.ndarray:
        return self.input.read(tuple(box[self.dims.index(dim)] for dim in range(len(box)))).transpose(self.dims)


class Cast(Lazy):
    """Refuses a value that `dtype` cannot hold. `name` is what the refusal calls the tensor."""

    def __init__(self, input: Lazy, dtype: np.dtype, name: str, allows_truncation: bool) -> None:
        super().__init__(input.shape, dtype, input.order, input.element_bytes)
        self.input, self.name, self.allows_truncation = input, name, allows_truncation
        self.chunks = input.chunks

    def read(self, box: Box) -> np.ndarray:
        source = self.input.read(box)
        cast_into(result := np.empty(source.shape, self.dtype), source, self.name, self.allows_truncation)
        return result


class Constant(Lazy):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype, range(array.ndim), 0)
        self.array = array

    def read(self, box: Box) -> np.ndarray:
        return self.array[within(box, tiles.whole(self.shape))]


class Words(Lazy):
    """Bytes, with each four along the last dim taken as an int32."""

    def __init__(self, input: Lazy) -> None:
        super().__init__(
            (*input.shape[:-1], input.shape[-1] // 4), np.dtype("<i4"), input.order, 4 * input.element_bytes
        )
        self.input = input

    def read(self, box: Box) -> np.ndarray:
        return dense(self.input.read((*box[:-1], range(4 * box[-1].start, 4 * box[-1].stop)))).view(self.dtype)


class Narrowed(Lazy):
    def __init__(self, input: Lazy, dim: int, indices: range) -> None:
        shape = extents_of(with_dim(tiles.whole(input.shape), dim, indices))
        super().__init__(shape, input.dtype, input.order, input.element_bytes)
        self.input, self.dim, self.indices = input, dim, indices
        self.chunks = input.chunks

    def read(self, box: Box) -> np.ndarray:
        return self.input.read(with_dim(box, self.dim, self.indices[box[self.dim].start : box[self.dim].stop]))


class Joined(Lazy):
    def __init__(self, inputs: Sequence[Lazy], dim: int) -> None:
        shape = list(inputs[0].shape)
        shape[dim] = sum(input.shape[dim] for input in inputs)
        super().__init__(shape, inputs[0].dtype, inputs[0].order, max(input.element_bytes for input in inputs))
        self.inputs, self.dim = inputs, dim

    def read(self, box: Box) -> np.ndarray:
        parts, start, stop = [], box[self.dim].start, box[self.dim].stop
        for input in self.inputs:
            if indices := range(max(start, 0), min(stop, input.shape[self.dim])):
                parts.append(input.read(with_dim(box, self.dim, indices)))
            start, stop = start - input.shape[self.dim], stop - input.shape[self.dim]
        return parts[0] if len(parts) == 1 else cat(parts, self.dim)


class Reshaped(Lazy):
    """The dims fall into groups with equal products on both sides, as (6)(4) and (2, 3)(4) do. Within a group, a box of
    one side is no box of the other, so a larger one is read."""

    def __init__(self, input: Lazy, shape: Sequence[int]) -> None:
        self.input, self.groups = input, _groups(input.shape, shape)
        depth = {dim: max(map(input.order.index, old), default=0) for old, new in self.groups for dim in new}
        super().__init__(shape, input.dtype, sorted(depth, key=depth.__getitem__), input.element_bytes)

    def read(self, box: Box) -> np.ndarray:
        cover, skipped = zip(*(self._cover(old, new, box) for old, new in self.groups))
        sizes, extents = [math.prod(extents_of(group)) for group in cover], extents_of(box)
        if math.prod(sizes) > max(math.prod(extents), tiles.TILE_BYTES // 4 // self.element_bytes):
            dim = next(dim for dim in self.order if extents[dim] > 1)
            halves = box[dim][: extents[dim] // 2], box[dim][extents[dim] // 2 :]
            return cat([dense(self.read(with_dim(box, dim, half))) for half in halves], dim)
        array = dense(self.input.read(sum(cover, ())))
        steps = dense_strides(sizes, array.itemsize)
        strides = [dense_strides([self.shape[dim] for dim in new], step) for (_, new), step in zip(self.groups, steps)]
        offset = sum(count * step for count, step in zip(skipped, steps))
        return np.ndarray(extents, self.dtype, array.reshape(-1).view(np.uint8), offset, sum(strides, ()))

    def _cover(self, old: range, new: range, box: Box) -> tuple[Box, int]:
        """A contiguous box of one group's dims in the input, and how many of its elements precede the first wanted."""
        steps = dense_strides([self.shape[dim] for dim in new], 1)
        first, last = (sum(box[dim][end] * step for dim, step in zip(new, steps)) for end in (0, -1))
        cover: list[range] = []
        for dim, step in zip(old, dense_strides([self.input.shape[dim] for dim in old], 1)):
            if any(len(indices) > 1 for indices in cover):
                cover.append(range(self.input.shape[dim]))
            else:
                cover.append(range(first // step, last // step + 1))
                first, last = first % step, last % step
        return tuple(cover), first


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    old_ends, new_ends = ({math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new))
    ends = [(old_ends[size], new_ends[size]) for size in old_ends if size in new_ends]
    return [(range(start[0], end[0]), range(start[1], end[1])) for start, end in zip([(0, 0), *ends], ends)]


def reshaped(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    if isinstance(tensor, Reshaped):
        tensor = tensor.input
    if isinstance(tensor, Stored):
        return Stored(tensor.file, tensor.offset, shape, tensor.dtype)
    return tensor if tensor.shape == tuple(shape) else Reshaped(tensor, shape)


def retyped(tensor: Lazy, dtype: np.dtype) -> Lazy:
    """The same bytes as `dtype`."""
    if isinstance(tensor, Permuted):
        return Permuted(retyped(tensor.input, dtype), tensor.dims)
    if not isinstance(tensor, Stored):
        raise TypeError(f"--dtype {dtype} names the type of a .npy file's bytes: convert this array to .npy first")
    return Stored(tensor.file, tensor.offset, tensor.shape, dtype)


def converted(tensor: Lazy, dtype: np.dtype, name: str, allows_truncation: bool = False) -> Lazy:
    if find_conversion(tensor.dtype, dtype) is None:
        return tensor
    if isinstance(tensor, Reshaped):
        return reshaped(converted(tensor.input, dtype, name, allows_truncation), tensor.shape)
    # A box has at least one dim.
    return reshaped(Cast(reshaped(tensor, tensor.shape or [1]), dtype, name, allows_truncation), tensor.shape)


def arrays_of(*tensors: Lazy) -> Iterator[list[np.ndarray]]:
    """Tensors of one shape, a tile of each at a time."""
    flat = [reshaped(tensor, tensor.shape or [1]) for tensor in tensors]
    element_bytes = sum(tensor.element_bytes for tensor in flat)
    shape, last = flat[0].shape, flat[-1]
    for box in tiles.tiles_of(shape, last.order, element_bytes, last.chunks) if all(shape) else ():
        yield [tensor.read(box) for tensor in flat]


def has_nonzero(tensor: Lazy) -> bool:
    if all(tensor.shape) and len(tensor.shape) in range(1, MAX_RANK):
        # The first few elements nearly always settle it.
        corner = (*[range(1)] * (len(tensor.shape) - 1), range(min(tensor.shape[-1], 256)))
        if np.any(tensor.read(corner) != 0):
            return True
    return any(np.any(array != 0) for (array,) in arrays_of(tensor))


def require_not_zeroed(tensor: Lazy, cast: Lazy, name: str, is_weight: bool) -> None:
    """Refuse a cast that leaves only zeros."""
    dtype = cast.dtype
    may_vanish = dtype.kind in "iu" or (dtype.itemsize < 4 and dtype.name not in ("bfloat16", "bool"))
    # A model's vector may rightly be negligible, as the bias of attention's keys is.
    is_data = tensor.dtype.kind not in "biu" and cast is not tensor and (not is_weight or len(tensor.shape) > 1)
    if may_vanish and is_data and not has_nonzero(cast) and has_nonzero(tensor):
        raise ValueError(
            f"{name} has only values that {dtype} would make zeros: expected a wider type. "
            "--quantize stores a checkpoint's weights in few bits, with scales"
        )


def rearranged(tensor: Lazy, pattern: str, axis_lengths: tuple[tuple[str, int], ...], name: str) -> Lazy:
    """Split the dims into the pattern's axes, permute those, and merge them."""
    base, dims = (tensor.input, tensor.dims) if isinstance(tensor, Permuted) else (tensor, range(len(tensor.shape)))
    base_strides = dense_strides(base.shape, tensor.dtype.itemsize)
    source = Description(tensor.shape, tuple(base_strides[dim] for dim in dims), tensor.dtype)
    axes, shape = _axes(source, pattern, axis_lengths, name)
    order = sorted(range(len(axes)), key=lambda axis: -axes[axis][1])
    if order != sorted(order):
        split = reshaped(base, [axes[axis][0] for axis in order])
        base = Permuted(split, [order.index(axis) for axis in range(len(axes))])
    return reshaped(base, shape)


@cached
def _axes(
    source: Description, pattern: str, axis_lengths: tuple[tuple[str, int], ...], name: str
) -> tuple[list[tuple[int, int]], tuple[int, ...]]:
    """The extent and the stride of each axis in the result's order, and its shape. A model's layers repeat them."""
    transfer = check(Request(rearrange, (pattern, axis_lengths), source, names=(name, "the result")))
    view: Any = transfer.source.view
    return [axis for axis in zip(view.extents, view.addresses(source.strides)[1:]) if axis[0] != 1], transfer.shape
