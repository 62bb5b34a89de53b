"""Arrays that are stored as a grid of equal chunks, each of which is decoded or encoded whole."""

import itertools
import math
import zlib
from abc import abstractmethod
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol

import numpy as np

from restride.files import tiles
from restride.files.lazy import InputFile, Lazy, Stored
from restride.files.tiles import Box, bytes_of, dense, extents_of, whole, within
from restride.files.workers import in_parallel
from restride.ops.assembly import copyto

# A chunk's place in the grid.
Index = tuple[int, ...]


class Codec(Protocol):
    """As in numcodecs. Both take and give any contiguous buffer."""

    def encode(self, buffer: Any, /) -> Any: ...

    def decode(self, buffer: Any, /) -> Any: ...


class Deflate(NamedTuple):
    """Unlike Python's gzip, it writes no time into the header, so that every run gives the same bytes."""

    level: int
    has_gzip_header: bool
    # The most that a chunk may inflate to.
    limit: int

    def encode(self, buffer: Any) -> bytes:
        return zlib.compress(bytes_of(buffer).data, self.level, zlib.MAX_WBITS + 16 * self.has_gzip_header)

    def decode(self, buffer: Any) -> bytes:
        stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * self.has_gzip_header)
        inflated = stream.decompress(bytes_of(buffer).data, self.limit + 1)
        if not stream.eof:
            raise ValueError("its compressed data is cut short, or too long")
        return inflated


class Shuffle(NamedTuple):
    """Stores the first byte of every element, then the second, and so on."""

    itemsize: int

    def encode(self, buffer: Any) -> np.ndarray:
        return dense(bytes_of(buffer).reshape(-1, self.itemsize).T)

    def decode(self, buffer: Any) -> np.ndarray:
        return dense(bytes_of(buffer).reshape(self.itemsize, -1).T)


def encoded(chunk: np.ndarray, codecs: Sequence[Codec]) -> np.ndarray:
    buffer: Any = chunk.reshape(-1)
    for codec in codecs:
        buffer = codec.encode(buffer)
    return bytes_of(buffer)


def read_stored(
    file: InputFile, offset: int, length: int, codecs: Sequence[Codec], shape: Sequence[int], dtype: np.dtype, part: Box
) -> np.ndarray:
    """A part of the chunk that takes `length` bytes from `offset` on."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not 0 <= offset <= file.version[0] - length or not length or (length != nbytes and not codecs):
        raise ValueError(f"{file.path} is truncated or damaged: a chunk does not have the bytes that it should")
    if not codecs:
        return Stored(file, offset, shape, dtype).read(part)
    buffer = Stored(file, offset, [length], np.dtype(np.uint8)).read((range(length),))
    try:
        for codec in reversed(codecs):
            buffer = codec.decode(buffer)
        return bytes_of(buffer).view(dtype).reshape(shape)[within(part, whole(shape))]
    except MemoryError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise ValueError(f"{file.path} has a damaged chunk: {error!s:.200}") from None


class _Cut(NamedTuple):
    """What a box and a chunk share along one dim: the chunk's number, and the indices in each."""

    number: int
    in_chunk: range
    in_box: slice


def _pieces(box: Box, chunks: Sequence[int]) -> list[tuple[_Cut, ...]]:
    """For each chunk under `box`, its cut along each dim."""
    return list(itertools.product(*map(_cuts, box, chunks)))


def _in_box(piece: Sequence[_Cut]) -> tuple[slice | EllipsisType, ...]:
    return (*[cut.in_box for cut in piece], ...)


def _cuts(indices: range, size: int) -> list[_Cut]:
    cuts = []
    for corner in range(indices.start - indices.start % size, indices.stop, size):
        start, stop = max(corner, indices.start), min(corner + size, indices.stop)
        in_box = slice(start - indices.start, stop - indices.start)
        cuts.append(_Cut(corner // size, range(start - corner, stop - corner), in_box))
    return cuts


def box_of(index: Index, chunks: Sequence[int]) -> Box:
    """A chunk's box, which may reach past the array's end."""
    return tuple(range(at * size, (at + 1) * size) for at, size in zip(index, chunks))


def overlap(one: Box, other: Box) -> Box:
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other))


def encode(
    tile: np.ndarray,
    box: Box,
    chunks: Sequence[int],
    fill: np.ndarray | None,
    codecs: Sequence[Codec],
    stored_dtype: np.dtype | None = None,
) -> list[tuple[Index, np.ndarray]]:
    """The bytes of each chunk of a `tile` that holds `box`, but for those that have only `fill`, if there is one."""
    padding = np.zeros((), tile.dtype) if fill is None else fill

    def encode_one(piece: Sequence[_Cut]) -> np.ndarray | None:
        chunk = _padded(tile[_in_box(piece)], chunks, padding)
        if fill is not None and _is_filled(chunk, fill):
            return None
        return encoded(chunk if stored_dtype is None else chunk.astype(stored_dtype, copy=False), codecs)

    made = zip(pieces := _pieces(box, chunks), in_parallel(encode_one, pieces, tile.nbytes))
    return [(tuple([cut.number for cut in piece]), data) for piece, data in made if data is not None]


def _padded(part: np.ndarray, chunks: Sequence[int], fill: np.ndarray) -> np.ndarray:
    """A whole chunk in C order. Past the array's end it has `fill`."""
    if part.shape == tuple(chunks):
        return dense(part)
    _copy(chunk := np.empty(chunks, part.dtype), fill)
    _copy(chunk[tuple(map(slice, part.shape))], part)
    return chunk


def _is_filled(chunk: np.ndarray, fill: np.ndarray) -> bool:
    """Whether every element has the bits of `fill`: the first has, and each is like the one before it."""
    data, size = bytes_of(chunk), chunk.itemsize
    if not data[:size].tobytes() == data[-size:].tobytes() == fill.tobytes():
        return False
    return np.array_equal(data[size:], data[:-size])


def _copy(destination: np.ndarray, source: np.ndarray) -> None:
    """Whole elements are moved, so that the gaps between fields travel too."""
    element = f"V{source.itemsize}"
    copyto(destination.view(element), source.view(element))


class Chunked(Lazy):
    """Unless it `is_encoded`, a part of a chunk can be read alone."""

    def __init__(self, shape: Sequence[int], chunk_shape: Sequence[int], fill: np.ndarray, is_encoded: bool) -> None:
        super().__init__(shape, fill.dtype, range(len(shape)), 0)
        self.chunk_shape, self.fill = tuple(chunk_shape), fill
        if is_encoded or math.prod(chunk_shape) * fill.itemsize <= tiles.TILE_BYTES:
            self.chunks = self.chunk_shape

    @abstractmethod
    def read_chunk(self, index: Index, part: Box) -> np.ndarray | None:
        """A box of one chunk, counted from the chunk's corner. None if the chunk was never written."""

    def read(self, box: Box) -> np.ndarray:
        def read_part(piece: Sequence[_Cut]) -> np.ndarray:
            index, part, _ = zip(*piece) if piece else ((), (), ())
            found = self.read_chunk(index, part)
            return np.broadcast_to(self.fill, extents_of(part)) if found is None else found

        def place(piece: Sequence[_Cut]) -> None:
            _copy(tile[_in_box(piece)], read_part(piece))

        if len(pieces := _pieces(box, self.chunk_shape)) == 1:
            return read_part(pieces[0])
        tile = np.empty(extents_of(box), self.dtype)
        in_parallel(place, pieces, tile.nbytes)
        return tile
