"""A zarr store in a folder, of format 2 or 3, as a source."""

import base64
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from restride.files.array_info import MASK, ArrayInfo, Compression
from restride.files.lazy import InputFile, Lazy
from restride.files.protocol import Options, Source
from restride.files.volumes.tree import BARE_NAME, Tree, joined, refusing, source_of
from restride.files.volumes.zarr_chunks import LibraryRead, StoredChunks, ZarrFormat, chunk_names, encoding_of, key_of

# Where xarray keeps the names of the dims in format 2.
DIM_NAMES = "_ARRAY_DIMENSIONS"
MARKERS: dict[str, ZarrFormat] = {"zarr.json": 3, ".zarray": 2, ".zgroup": 2}
DOCUMENTS = (*MARKERS, ".zattrs", ".zmetadata")
_CHECKSUMS = ("crc32c", "crc32", "adler32", "fletcher32", "jenkins_lookup3")


class Store(NamedTuple):
    zarr_format: ZarrFormat
    is_consolidated: bool
    # zarr's objects, by their path.
    arrays: dict[str, Any]
    # The paths of files that are in a group and are none of zarr's, such as OME's XML.
    files_in_groups: list[str]

    def other_files(self, root: Path) -> Iterator[str]:
        yield from self.files_in_groups
        for name in self.arrays:
            yield from (Path(name, file).as_posix() for file in self.files_among_chunks(root, name))

    def files_among_chunks(self, root: Path, name: str) -> Iterator[str]:
        """The files in an array's folder that are none of zarr's, relative to that folder."""
        top, chunk = root / name, chunk_names(key_of(self.arrays[name]))
        for folder, _, files in os.walk(top):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
            for path in (prefix + file for file in files):
                if path not in DOCUMENTS and not chunk.fullmatch(path) and (top / path).is_file():
                    yield path


def read(path: str, options: Options) -> Source:
    root, groups, arrays, others = Path(path), {}, {}, []
    zarr_format, pending, read_arrays = MARKERS[_marker(root).name], [""], {}
    while pending:
        folder = root / (name := pending.pop())
        with (
            refusing(f"{folder} is damaged, or not zarr of format {zarr_format}"),
            warnings.catch_warnings(action="ignore"),
        ):
            node = _open(folder, zarr_format)
            if isinstance(node, zarr.Array):
                arrays[name] = node
                read_arrays[name or BARE_NAME] = _array(name, folder, node)
                continue
            groups[name] = dict(node.attrs)
            for child in sorted(set(os.listdir(folder)).difference(DOCUMENTS), reverse=True):
                if _marker(folder / child).is_file():
                    pending.append(joined(name, child))
                else:
                    inside = (folder / child).rglob("*") if (folder / child).is_dir() else [folder / child]
                    others += sorted(file.relative_to(root).as_posix() for file in inside if file.is_file())
    store = Store(zarr_format, is_consolidated(root), arrays, others)
    return source_of(
        path, "zarr", read_arrays, Tree(groups, native=store, other_files=partial(store.other_files, root))
    )


def _marker(folder: Path) -> Path:
    return folder / next((name for name in MARKERS if (folder / name).is_file()), "zarr.json")


def _open(folder: Path, zarr_format: ZarrFormat) -> Any:
    marker = _marker(folder)
    if marker.name == ".zarray" or json.loads(marker.read_bytes()).get("node_type") == "array":
        return zarr.open_array(folder, mode="r", zarr_format=zarr_format)
    # Consolidated metadata is a copy, which may be out of date.
    return zarr.open_group(folder, mode="r", zarr_format=zarr_format, use_consolidated=False)


def is_consolidated(folder: Path) -> bool:
    if (marker := _marker(folder)).name != "zarr.json":
        return (folder / ".zmetadata").is_file()
    with refusing(f"{marker} is damaged"):
        return bool(json.loads(marker.read_bytes()).get("consolidated_metadata"))


def described(codec: Any) -> dict[str, Any]:
    """A codec's options, with its name as "id", in either format."""
    if hasattr(codec, "get_config"):
        return dict(codec.get_config())
    found = codec.to_dict()
    return {**found.get("configuration", {}), "id": found["name"].removeprefix("numcodecs.")}


def _array(name: str, folder: Path, array: Any) -> tuple[Lazy, ArrayInfo]:
    codecs = [described(codec) for codec in (*array.filters, *array.compressors)]
    if any(codec["id"] == "pickle" for codec in codecs):
        raise ValueError("its chunks are pickles, which could run code")
    attributes, dtype = dict(array.attrs), array.dtype
    fill = None if array.fill_value is None or dtype.hasobject else np.asarray(array.fill_value, dtype)
    if array.metadata.zarr_format == 3:
        names = array.metadata.dimension_names
        if MASK in attributes:
            attributes[MASK] = _decoded_mask(attributes[MASK], dtype)
    elif isinstance(names := attributes.get(DIM_NAMES), list) and len(names) == array.ndim:
        del attributes[DIM_NAMES]
        if fill is not None:
            # In format 2, xarray takes the fill value for the mark of a missing one.
            attributes[MASK] = fill[()]
    else:
        names = None
    info = ArrayInfo(
        name,
        array.chunks,
        array.shards,
        None if names is None else tuple(names),
        fill=fill,
        attributes=attributes,
        compression=_compression(codecs),
        has_checksum=any(codec["id"] in _CHECKSUMS for codec in codecs),
    )
    marker = InputFile.of(str(_marker(folder)), _marker(folder).stat())
    if (encoding := encoding_of(array)) is None:
        return LibraryRead(marker, array), info
    return StoredChunks(marker, array, encoding, np.zeros((), dtype) if fill is None else fill), info


def _compression(codecs: list[dict[str, Any]]) -> Compression:
    is_shuffled = any(codec["id"] == "shuffle" for codec in codecs)
    others = [each for each in codecs if each["id"] not in (*_CHECKSUMS, "shuffle", "transpose", "vlen-utf8")]
    if not others:
        return Compression()
    if (last := others[-1])["id"] == "blosc":
        return Compression("blosc", last["clevel"], last["shuffle"] not in (0, "noshuffle"), last["cname"])
    return Compression("gzip" if last["id"] == "zlib" else last["id"], last.get("level"), is_shuffled)


def _decoded_mask(stored: Any, dtype: np.dtype) -> Any:
    """In format 3, xarray writes a float as the base64 of a little-endian double."""
    with suppress(ValueError, TypeError, OverflowError):
        if dtype.kind in "fc":
            parts = b"".join(map(base64.b64decode, stored if dtype.kind == "c" else [stored]))
            return np.frombuffer(parts, "<c16" if dtype.kind == "c" else "<f8").astype(dtype).reshape(())[()]
        if dtype.kind in "iu" and isinstance(stored, int):
            return dtype.type(stored)
    return stored


def encoded_mask(mark: Any) -> Any:
    if isinstance(mark, np.complexfloating):
        return [encoded_mask(mark.real), encoded_mask(mark.imag)]
    return base64.b64encode(np.array(mark, "<f8").tobytes()).decode() if isinstance(mark, np.floating) else mark
