"""The chunks of one zarr array on disk."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numcodecs
import numpy as np
import zarr

from restride.files import chunked, tiles
from restride.files.chunked import Chunked, Codec, Deflate, Index
from restride.files.lazy import InputFile, Lazy
from restride.files.tiles import Box, dense, whole, within
from restride.files.volumes.tree import refusing

ZarrFormat = Literal[2, 3]
# In a shard's index, the offset and the length of a chunk that is not there.
_ABSENT = 2**64 - 1
_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_USUAL_INDEX = [_LITTLE_ENDIAN, {"name": "crc32c"}]


class Encoding(NamedTuple):
    """How an array of usual codecs is stored. A file is one chunk, or a shard: chunks, their index, its checksum."""

    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    dtype: np.dtype
    codecs: Sequence[Codec]

    @property
    def chunks_in_shard(self) -> tuple[int, ...]:
        return tuple(shard // chunk for shard, chunk in zip(self.shards or self.chunks, self.chunks))

    def place_of(self, index: Index) -> tuple[Index, Index]:
        """The index of a chunk's file, and that of the chunk in its shard."""
        if self.shards is None:
            return index, ()
        outer, inner = zip(*map(divmod, index, self.chunks_in_shard))
        return outer, inner


def encoding_of(array: Any) -> Encoding | None:
    """None if the chunks need zarr's own pipeline."""
    metadata, dtype = array.metadata, array.dtype
    if dtype.hasobject or dtype.names or not array.shape:
        return None
    limit = 2 * math.prod(array.chunks) * max(dtype.itemsize, 16) + 4096
    if metadata.zarr_format == 2:
        codecs = [*array.filters, *array.compressors]
        codecs = [_deflate(each, limit) if each.codec_id in ("gzip", "zlib") else each for each in codecs]
        return Encoding(array.chunks, None, dtype, codecs) if metadata.order == "C" else None
    described = [codec.to_dict() for codec in metadata.codecs]
    if array.shards:
        sharding = described[0]["configuration"]
        if len(described) > 1 or list(sharding["index_codecs"]) != _USUAL_INDEX or sharding["index_location"] != "end":
            return None
        described = sharding["codecs"]
    first, *rest = described
    if first["name"] != "bytes" or any(each["name"] not in ("gzip", "zstd", "blosc", "crc32c") for each in rest):
        return None
    stored = dtype.newbyteorder(">" if first.get("configuration", {}).get("endian") == "big" else "<")
    return Encoding(array.chunks, array.shards, stored, [_codec(each, limit) for each in rest])


def key_of(array: Any) -> str:
    """The name of a chunk's file, with {} for its index along each dim."""
    return str(array.metadata.encode_chunk_key(("{}",) * array.ndim))


def chunk_names(key: str) -> re.Pattern[str]:
    """Fits every name that `key_of` stands for."""
    return re.compile(re.escape(key).replace(re.escape("{}"), "[0-9]+"))


def _deflate(codec: Any, limit: int) -> Deflate:
    return Deflate(codec.level, codec.codec_id == "gzip", limit)


def _codec(described: dict[str, Any], limit: int) -> Any:
    options = dict(described.get("configuration", {}))
    if described["name"] == "blosc":
        # Each chunk records its own typesize, which numcodecs takes from the array.
        del options["typesize"]
        options["shuffle"] = _BLOSC_SHUFFLES[options["shuffle"]]
    codec = numcodecs.get_codec({"id": described["name"], **options})
    return _deflate(codec, limit) if described["name"] == "gzip" else codec


def _index_codecs() -> list[Any]:
    return [numcodecs.get_codec({"id": "crc32c"})]


class StoredChunks(Chunked):
    """`marker` is the array's file of metadata."""

    def __init__(self, marker: InputFile, array: Any, encoding: Encoding, fill: np.ndarray) -> None:
        super().__init__(array.shape, array.chunks, fill, bool(encoding.codecs))
        self.marker, self.encoding = marker, encoding
        self.key = key_of(array)

    def read_chunk(self, index: Index, part: Box) -> np.ndarray | None:
        encoding = self.encoding
        outer, inner = encoding.place_of(index)
        path = os.path.join(os.path.dirname(self.marker.path), self.key.format(*outer))
        try:
            file = InputFile.of(path, os.stat(path))
        except FileNotFoundError:
            # Every chunk is missing too if the array has gone, or if a worker cannot see it.
            self.marker.require_unchanged(os.stat(self.marker.path))
            return None
        offset, length = self._place_in_shard(file, inner) if encoding.shards else (0, file.version[0])
        if offset == _ABSENT:
            return None
        found = chunked.read_stored(file, offset, length, encoding.codecs, self.chunk_shape, encoding.dtype, part)
        return found.astype(self.dtype, copy=False)

    def _place_in_shard(self, file: InputFile, inner: Index) -> tuple[int, int]:
        shape = (*self.encoding.chunks_in_shard, 2)
        length = 8 * math.prod(shape) + 4
        start, entry = file.version[0] - length, (*(range(at, at + 1) for at in inner), range(2))
        # The whole index is checked once, with the shard's first chunk.
        codecs, length = ([], length - 4) if any(inner) else (_index_codecs(), length)
        offset, length = (
            chunked.read_stored(file, start, length, codecs, shape, np.dtype("<u8"), entry).ravel().tolist()
        )
        return offset, length


class LibraryRead(Lazy):
    def __init__(self, marker: InputFile, array: Any) -> None:
        super().__init__(array.shape, array.dtype, range(array.ndim), 0)
        self.marker, self.chunks, self.zarr_format = marker, array.chunks or None, array.metadata.zarr_format

    def read(self, box: Box) -> np.ndarray:
        with refusing(f"{(folder := Path(self.marker.path).parent)} is damaged"):
            array = zarr.open_array(folder, mode="r", zarr_format=self.zarr_format)
            found = np.asarray(array[within(box, whole(self.shape))], self.dtype)
        self.marker.require_unchanged(os.stat(self.marker.path))
        return found


class Target(NamedTuple):
    """An array to write. `documents` are its files of metadata. Without a `fill`, every chunk is stored."""

    documents: dict[str, bytes]
    encoding: Encoding | None
    key: str
    fill: np.ndarray | None

    def files(self, tile: np.ndarray, box: Box) -> Iterator[tuple[str, Sequence[np.ndarray]]]:
        """The name and the pieces of each file that holds a part of `box`."""
        if (encoding := self.encoding) is None:
            yield from self._through_library(tile, box)
            return
        files: dict[Index, dict[Index, np.ndarray]] = {}
        for index, data in chunked.encode(tile, box, encoding.chunks, self.fill, encoding.codecs, encoding.dtype):
            outer, inner = encoding.place_of(index)
            files.setdefault(outer, {})[inner] = data
        for outer, held in files.items():
            yield self.key.format(*outer), [*held.values(), *([_index(held, encoding)] if encoding.shards else [])]

    def _through_library(self, tile: np.ndarray, box: Box) -> Iterator[tuple[str, Sequence[np.ndarray]]]:
        buffer = zarr.core.buffer.default_buffer_prototype().buffer
        held = {name: buffer.from_bytes(data) for name, data in self.documents.items()}
        opened: Any = zarr.open_array(zarr.storage.MemoryStore(held), mode="r+")
        array = zarr.Array(zarr.AsyncArray(opened.metadata, opened.store_path, {"write_empty_chunks": True}))
        with refusing("zarr cannot store a value"):
            # HDF5 gives its strings as bytes.
            values = np.frompyfunc(bytes.decode, 1, 1)(tile) if tile.dtype == object != array.dtype else dense(tile)
            array[within(box, whole(array.shape))] = np.asarray(values, array.dtype)
        for name in sorted(held.keys() - self.documents.keys()):
            yield name, [tiles.bytes_of(held[name].to_bytes())]


def _index(held: dict[Index, np.ndarray], encoding: Encoding) -> np.ndarray:
    index, offset = np.full((*encoding.chunks_in_shard, 2), _ABSENT, "<u8"), 0
    for inner, data in held.items():
        index[inner] = offset, len(data)
        offset += len(data)
    return chunked.encoded(tiles.bytes_of(index), _index_codecs())
