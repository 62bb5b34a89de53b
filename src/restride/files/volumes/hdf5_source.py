"""An HDF5 file, which may be one of netCDF 4, as a source."""

import array
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py._objects import phil

from restride.caches import Cache
from restride.files import chunked
from restride.files.array_info import ArrayInfo, Compression
from restride.files.chunked import Chunked, Codec, Deflate, Index, Shuffle
from restride.files.lazy import InputFile, Lazy, Stored
from restride.files.protocol import Options, Source
from restride.files.tiles import Box, whole, within
from restride.files.volumes.tree import Tree, joined, refusing, source_of
from restride.layout.rounding import ceil_div

DEFLATE, SHUFFLE, FLETCHER32, LZF = 1, 2, 3, 32000
# A dimension scale with this name has no values: it is how netCDF stores a dim that has no coordinates.
BARE_DIM = b"This is a netCDF dimension but not a netCDF variable."
# These tie dims to their scales and labels, and are made anew for a result.
DIM_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST", "DIMENSION_LABELS")
NETCDF_NUMBERS = ("_Netcdf4Dimid", "_Netcdf4Coordinates")
_NETCDF_ATTRIBUTES = (*NETCDF_NUMBERS, "_NCProperties", "_nc3_strict")
_FILTER_NAMES = {DEFLATE: "gzip", LZF: "lzf", 32001: "blosc", 32015: "zstd"}
_WITHIN_BLOSC = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd"}

# A filter's number, its flags and its parameters.
Filter = tuple[int, int, tuple[int, ...]]


class File(NamedTuple):
    # The path of everything in it, in the order in which it lists them.
    order: list[str]
    # For each link, h5py's object if it is soft or external, or else the first path to its target.
    links: dict[str, Any]
    # Named types, and datasets that have no values: empty ones, and netCDF's bare dims.
    others: set[str]
    # For each dim of each dataset, the paths of its scales.
    scales: dict[str, list[list[str]]]
    # What keeps an object from being written anew, such as "references".
    obstacles: dict[str, str]
    # The bytes before HDF5's own, where MATLAB has its header.
    user_block: int


def read(path: str, options: Options) -> Source:
    input = InputFile.of(path, os.stat(path))
    groups, arrays, own_things = {}, {}, []
    with refusing(f"{path} cannot be read as HDF5"), h5py.File(path, "r") as file:
        found = File([], {}, set(), {}, {}, file.userblock_size)
        nodes = dict(_walk(file, found))
        paths = {node.id: name for name, node in nodes.items()}
        is_netcdf = "_NCProperties" in file.attrs or any("_Netcdf4Dimid" in node.attrs for node in nodes.values())
        for name, node in nodes.items():
            attributes = _attributes(name, node, is_netcdf, found)
            if isinstance(node, h5py.Group):
                groups[name] = attributes
            elif isinstance(node, h5py.Datatype) or node.shape is None:
                found.others.add(name)
                own_things += [f"the empty dataset {name!r}"] * isinstance(node, h5py.Dataset)
            elif node.is_scale and bytes(node.attrs.get("NAME", b"")).startswith(BARE_DIM):
                found.others.add(name)
            else:
                found.scales[name] = [[paths[scale.id] for scale in dim.values()] for dim in node.dims]
                arrays[name] = _tensor(input, name, node, found), _info(name, node, attributes, found.scales[name])
        own_things += [f"the link {name!r}" for name in found.links]
        own_things += [f"a user block of {file.userblock_size} bytes"] * bool(file.userblock_size)
    refusals = {name: _refusal(path, name, obstacle) for name, obstacle in found.obstacles.items()}
    return source_of(path, "hdf5", arrays, Tree(groups, own_things, refusals, found))


def _walk(file: Any, found: File) -> Iterator[tuple[str, Any]]:
    first_paths: dict[Any, str] = {}
    pending = [("", file, h5py.HardLink())]
    while pending:
        name, parent, link = pending.pop()
        found.order.append(name)
        if not isinstance(link, h5py.HardLink):
            found.links[name] = link
        elif (first := first_paths.setdefault((node := parent[f"/{name}"]).id, name)) != name:
            found.links[name] = first
        else:
            yield name, node
            if isinstance(node, h5py.Group):
                pending += [(joined(name, child), node, node.get(child, getlink=True)) for child in list(node)[::-1]]


def _attributes(name: str, node: Any, is_netcdf: bool, found: File) -> dict[str, Any]:
    """Those that mean something in another format too."""
    is_scale = isinstance(node, h5py.Dataset) and node.is_scale
    attributes: dict[str, Any] = {}
    for key in node.attrs:
        if key in DIM_ATTRIBUTES or key in _NETCDF_ATTRIBUTES * is_netcdf + ("CLASS", "NAME") * is_scale:
            continue
        if node.attrs.get_id(key).get_type().detect_class(h5py.h5t.REFERENCE):
            found.obstacles[name] = f"an attribute of references, {key!r},"
        value: Any = NotImplemented
        with suppress(OSError, TypeError):
            value = node.attrs[key]
        # netCDF stores a number as an array of one, and an empty string as an attribute with no shape.
        if is_netcdf and np.shape(value) == (1,):
            value = value[0]
        attributes[key] = "" if isinstance(value, h5py.Empty) and value.dtype.kind == "S" else value
    return attributes


def filters_of(dataset: Any) -> list[Filter]:
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(number)[:3] for number in range(properties.get_nfilters())]


def codecs_of(dataset: Any) -> list[Codec] | None:
    """None if the values need HDF5's own filters, or its conversion between types."""
    type, dtype, filters = dataset.id.get_type(), dataset.dtype, filters_of(dataset)
    is_plain = not dtype.hasobject and (type == h5py.h5t.py_create(dtype, logical=True) or is_padded_with_zeros(type))
    if not is_plain or [number for number, *_ in filters] not in ([], [DEFLATE], [SHUFFLE], [SHUFFLE, DEFLATE]):
        return None
    limit = math.prod(dataset.chunks or ()) * dtype.itemsize
    return [
        Deflate(values[0], False, limit) if number == DEFLATE else Shuffle(dtype.itemsize)
        for number, _, values in filters
    ]


def is_padded_with_zeros(type: Any) -> bool:
    """Whether it is a string with the bytes of NumPy's."""
    is_fixed = isinstance(type, h5py.h5t.TypeStringID) and not type.is_variable_str()
    return is_fixed and type.get_strpad() != h5py.h5t.STR_SPACEPAD


def _fill(dataset: Any) -> np.ndarray | None:
    is_set = dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return np.asarray(dataset.fillvalue, dataset.dtype) if is_set and not dataset.dtype.hasobject else None


def _info(name: str, dataset: Any, attributes: dict[str, Any], scales: list[list[str]]) -> ArrayInfo:
    names = [paths[0].rpartition("/")[2] if paths else dim.label or None for dim, paths in zip(dataset.dims, scales)]
    if dataset.is_scale and names:
        names[0] = name.rpartition("/")[2]
    filters = {number: values for number, _, values in filters_of(dataset)}
    return ArrayInfo(
        name,
        dataset.chunks,
        dim_names=tuple(names) if any(names) else None,
        fill=None if dataset.dtype.shape else _fill(dataset),
        attributes=attributes,
        compression=_compression(filters),
        has_checksum=FLETCHER32 in filters,
        is_coordinate=dataset.is_scale,
    )


def _compression(filters: dict[int, tuple[int, ...]]) -> Compression:
    others = [number for number in filters if number not in (SHUFFLE, FLETCHER32)]
    if not others:
        return Compression()
    name, values = _FILTER_NAMES.get(others[-1], f"HDF5's filter {others[-1]}"), filters[others[-1]]
    if name == "blosc":
        level, shuffle, inner = (*values[4:7], *(5, 1, 0)[len(values[4:7]) :])
        return Compression(name, level, bool(shuffle), _WITHIN_BLOSC.get(inner, "lz4"))
    return Compression(name, values[0] if values and values[0] <= 22 else 3, SHUFFLE in filters)


def _tensor(input: InputFile, name: str, dataset: Any, found: File) -> Lazy:
    missing = [number for number, *_ in filters_of(dataset) if not h5py.h5z.filter_avail(number)]
    obstacles = {
        "references": dataset.id.get_type().detect_class(h5py.h5t.REFERENCE),
        # HDF5 gives the fill value in place of a file that it cannot find.
        "values that lie in other files": dataset.is_virtual or dataset.external,
        "elements that are arrays": dataset.dtype.shape,
        f"the filter {', '.join(map(str, missing))}, for which HDF5_PLUGIN_PATH has no plugin,": missing,
    }
    if obstacle := next((text for text, is_there in obstacles.items() if is_there), None):
        found.obstacles[name] = obstacle
        return _LibraryRead(input, name, dataset, obstacle)
    # Releases of HDF5 differ in whether an address counts the user block.
    if (codecs := codecs_of(dataset)) is not None and not dataset.file.userblock_size:
        if dataset.chunks:
            fill = _fill(dataset)
            return _StoredChunks(input, name, dataset, codecs, np.zeros((), dataset.dtype) if fill is None else fill)
        if (offset := dataset.id.get_offset()) is not None:
            return Stored(input, offset, dataset.shape, dataset.dtype)
    return _LibraryRead(input, name, dataset, None)


class _LibraryRead(Lazy):
    def __init__(self, file: InputFile, name: str, dataset: Any, obstacle: str | None) -> None:
        super().__init__(
            dataset.shape + dataset.dtype.shape, dataset.dtype.base, range(dataset.ndim + dataset.dtype.ndim), 0
        )
        self.file, self.name, self.obstacle = file, name, obstacle
        self.chunks = None if obstacle else dataset.chunks

    def read(self, box: Box) -> np.ndarray:
        if self.obstacle:
            raise ValueError(_refusal(self.file.path, self.name, self.obstacle))
        with refusing(f"{self.file.path} has a damaged dataset, {self.name!r}"), h5py.File(self.file.path, "r") as file:
            values: np.ndarray = file[self.name][within(box, whole(self.shape))]
        self.file.require_unchanged(os.stat(self.file.path))
        return values


def _refusal(path: str, name: str, obstacle: str) -> str:
    return f"{path} has {obstacle} in {name or '/'!r}, which cannot carry over: --drop leaves out an array"


class _StoredChunks(Chunked):
    def __init__(self, file: InputFile, name: str, dataset: Any, codecs: Sequence[Codec], fill: np.ndarray) -> None:
        super().__init__(dataset.shape, dataset.chunks, fill, bool(codecs))
        self.file, self.name, self.codecs = file, name, codecs

    def read_chunk(self, index: Index, part: Box) -> np.ndarray | None:
        with _listing:
            numbers, places = _chunk_tables[os.path.abspath(self.file.path), self.file.version, self.name]
        row = int(numbers.searchsorted(number := _number(index, self.shape, self.chunk_shape)))
        if row == len(numbers) or numbers[row] != number:
            return None
        offset, length, skipped = places[row].tolist()
        codecs = [codec for bit, codec in enumerate(self.codecs) if not skipped >> bit & 1]
        return chunked.read_stored(self.file, offset, length, codecs, self.chunk_shape, self.dtype, part)


def _number(index: Sequence[int], shape: Sequence[int], chunks: Sequence[int]) -> int:
    number = 0
    for at, extent, size in zip(index, shape, chunks):
        number = number * ceil_div(extent, size) + at
    return number


def _list_chunks(key: tuple[str, tuple[int, int], str]) -> tuple[np.ndarray, np.ndarray]:
    """The sorted numbers of a dataset's chunks, and for each its offset, its length and the filters that it skipped."""
    (path, version, name), rows = key, array.array("q")
    with refusing(f"{path} has a damaged dataset, {name!r}"), h5py.File(path, "r") as file:
        shape, chunks = (dataset := file[name]).shape, dataset.chunks

        def add(chunk: Any) -> None:
            index = [start // size for start, size in zip(chunk.chunk_offset, chunks)]
            rows.extend([_number(index, shape, chunks), chunk.byte_offset, chunk.size, chunk.filter_mask])

        # Other threads run during `add`, and must stay out of HDF5.
        with phil:
            dataset.id.chunk_iter(add)
    InputFile(path, version).require_unchanged(os.stat(path))
    table = np.frombuffer(rows, np.int64).reshape(-1, 4)
    order = table[:, 0].argsort()
    return table[order, 0], table[order, 1:]


# Each process lists a dataset's chunks once, so that no task has to carry the list.
_chunk_tables, _listing = Cache(_list_chunks, 128), threading.Lock()
