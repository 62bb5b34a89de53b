"""The groups around a volume's arrays, and the part of a plan that is the same for HDF5 and zarr."""

import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from restride.arrays.operand import MAX_RANK
from restride.files import tiles
from restride.files.applying import apply_rules
from restride.files.array_info import ArrayInfo, Compression, info_of
from restride.files.checkpoint import Checkpoint, Entry, label
from restride.files.framing import format_suffix
from restride.files.lazy import Lazy
from restride.files.protocol import Options, Source
from restride.files.steps import Rule
from restride.layout.rounding import ceil_div

# The name of an array that has none: a .npy file's, or one at the root of a zarr store.
BARE_NAME = "data"
USUAL_CHUNK_BYTES = 2 << 20
MAX_CHUNK_BYTES = 1 << 30
MAX_DECODED_BYTES = 4 << 30
MAX_CHUNKS = 1 << 27
MAX_DEPTH = 100
_DESCRIBED_ARRAYS = 20
_LISTED = 10
_RULES = ("rearrange", "cast", "rename", "drop")
# The lowest, default and highest level of each.
_LEVELS = {"none": None, "lzf": None, "gzip": (0, 4, 9), "zstd": (1, 3, 22), "blosc": (0, 5, 9)}
# Attributes in which OME-Zarr, NCZarr, NeXus and others describe the dims.
_ABOUT_DIMS = ("multiscales", "ome", "axes", "axistags", "_nczarr_array", "_NCZARR_ARRAY")


class Tree(NamedTuple):
    """The `details` of a source."""

    # The attributes of each group, parents first. The root's path is "". A lone array is in no group.
    groups: Mapping[str, Mapping[str, Any]] = {}
    # What only the source's own format can hold, such as "the link 'a/b'".
    own_things: Sequence[str] = ()
    # Why the group or the array at a path cannot be written anew.
    refusals: Mapping[str, str] = {}
    # Whatever the destination of that format needs.
    native: Any = None
    # Lists the files in a zarr store that are none of zarr's. That passes every chunk, so only a conversion asks.
    other_files: Callable[[], Iterable[str]] = tuple

    def lost_elsewhere(self) -> list[str]:
        """What a result of another format does not have: the first few things, and how many more."""
        things = [*self.own_things, *(f"the file {name!r:.200}" for name in self.other_files())]
        return [*things[:_LISTED], *[f"{len(things) - _LISTED} more such things"] * (len(things) > _LISTED)]


class Array(NamedTuple):
    """An array of the result."""

    tensor: Lazy
    info: ArrayInfo
    # Whether the source's own codecs are wanted, if the destination is of its format.
    keeps_codecs: bool


class Prepared(NamedTuple):
    result: Checkpoint
    tree: Tree
    arrays: dict[str, Array]

    @property
    def nbytes(self) -> int:
        return sum(array.tensor.nbytes for array in self.arrays.values())


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Make one line of whatever a library raises for metadata that it cannot read or write."""
    try:
        yield
    except (MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        raise ValueError(f"{problem}: {error!s:.300}") from None


def source_of(path: str, format: str, arrays: Mapping[str, tuple[Lazy, ArrayInfo]], tree: Tree) -> Source:
    has_names = any(info.dim_names is not None for _, info in arrays.values())
    entries, auxiliary = {}, {each for name, (_, info) in arrays.items() for each in _coordinates_of(name, info)}
    for name, (tensor, info) in arrays.items():
        _require_limits(tensor, info.chunks, f"{label(name)} of {path}")
        info = info._replace(
            source_dims=tuple(range(len(tensor.shape))),
            dim_names=() if has_names and not tensor.shape else info.dim_names,
            is_coordinate=info.is_coordinate or name in auxiliary or info.dim_names == (name.rpartition("/")[2],),
        )
        entries[name] = Entry(tensor, "", info.header)
    notes = [_storage(name, arrays[name][1]) for name in list(arrays)[:_DESCRIBED_ARRAYS]]
    return Source(path, format, [Checkpoint(path, entries, {}, {"": {}}, notes=notes, holds_weights=False)], tree)


def _coordinates_of(name: str, info: ArrayInfo) -> Iterator[str]:
    """The paths of the arrays that this one names as its coordinates or its cells' bounds, by the CF conventions."""
    for key in ("coordinates", "bounds"):
        text = info.attributes.get(key)
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        for other in text.split() if isinstance(text, str) else ():
            yield posixpath.normpath(posixpath.join(posixpath.dirname(name), other)).lstrip("/")


def _require_limits(tensor: Lazy, chunks: Sequence[int] | None, name: str) -> None:
    if len(tensor.shape) > MAX_RANK or tensor.nbytes >> 50:
        raise ValueError(f"{name} has the shape {tensor.shape}: expected at most {MAX_RANK} dims and 1 PB")
    if chunks and (not all(chunks) or math.prod(map(ceil_div, tensor.shape, chunks)) > MAX_CHUNKS):
        raise ValueError(f"{name} has chunks of {tuple(chunks)}: expected at most {MAX_CHUNKS} of them")
    if math.prod(tensor.chunks or ()) * tensor.dtype.itemsize > MAX_DECODED_BYTES:
        raise ValueError(f"{name} has chunks of {tensor.chunks}: expected at most {MAX_DECODED_BYTES >> 30} GB in each")


def _storage(name: str, info: ArrayInfo) -> str:
    facts = {"dims": info.dim_names, "chunks": info.chunks, "shards": info.shards}
    words = [f"{key} {value}" for key, value in facts.items() if value]
    return f"{name:.100}: {', '.join(words or ['no chunks'])}, compression {info.compression.name}"


def _changed(source: Source, destinations: Sequence[str], rules: Sequence[Rule]) -> Checkpoint:
    """A volume after the rules."""
    if len(destinations) > 1 or source.checkpoints[0].peers:
        raise ValueError(f"{source.path} has no ranks: expected one source and one destination")
    for rule in rules:
        if rule.name not in _RULES:
            raise ValueError(f"{rule.name} is for checkpoints, and {source.path} takes only {', '.join(_RULES)}")
    ((result,),) = apply_rules(rules, source.checkpoints, 1)
    return result


def prepare(
    source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options, suffixes: Sequence[str]
) -> Prepared:
    path = destinations[0]
    if source.checkpoints[0].holds_weights:
        raise ValueError(f"{path} is named for another format: a checkpoint does not become a {suffixes[0]} volume")
    if format_suffix(path) not in (None, *suffixes) and not is_same(source.path, path):
        raise ValueError(f"{path} is named for another format: expected a name that ends in .h5, .zarr or .npy")
    result, tree = _changed(source, destinations, rules), source.details or Tree()
    if source.details is None and result.entries.keys() == source.checkpoints[0].entries.keys():
        result.entries = dict(zip([BARE_NAME], result.entries.values()))
    picked = set(result.choose(options.matches) if options.matches else result.entries)
    compression = None if options.compression is None else _parse_compression(options.compression)
    arrays = {}
    for name, entry in result.entries.items():
        assert isinstance(entry.tensor, Lazy)
        info, is_recompressed = info_of(entry) or ArrayInfo(), compression is not None and name in picked
        if compression is not None and is_recompressed:
            info = info._replace(compression=compression)
        info = _within_memory(name, entry.tensor, info, result.notes)
        arrays[name] = Array(entry.tensor, info, not is_recompressed)
    if options.chunks is not None:
        fitting = [name for name in arrays if name in picked and len(arrays[name].tensor.shape) == len(options.chunks)]
        if not fitting or (options.matches and len(fitting) < len(picked)):
            shapes = [f"{name!r} {arrays[name].tensor.shape}" for name in sorted(picked.difference(fitting))]
            raise ValueError(
                f"--chunks {options.chunks} does not fit {', '.join(shapes[:3])}: expected one for each dim"
            )
        arrays |= {name: _with_chunks(name, arrays[name], options.chunks, result.notes) for name in fitting}
    for name, array in arrays.items():
        if not array.keeps_codecs or array.info.chunks != (info_of(result.entries[name]) or ArrayInfo()).chunks:
            result.entries[name] = result.entries[name].holding(array.tensor)
    _require_paths(arrays, tree.groups)
    for origin in (*tree.groups, *(array.info.origin for array in arrays.values())):
        if origin in tree.refusals:
            raise ValueError(tree.refusals[origin])
    if any(array.info.is_rearranged for array in arrays.values()):
        described = [*tree.groups.values(), *(each.info.attributes for each in arrays.values())]
        result.notes += [
            f"The attribute {key!r} is unchanged, and may describe the dims as they were."
            for key in _ABOUT_DIMS
            if any(key in attributes for attributes in described)
        ]
    return Prepared(result, tree, arrays)


def is_same(source: str, destination: str) -> bool:
    return os.path.exists(destination) and os.path.samefile(source, destination)


def _parse_compression(text: str) -> Compression:
    name, _, level = (part.strip() for part in text.lower().partition(":"))
    if name not in _LEVELS:
        raise ValueError(f"--compression {text!r} is unknown: expected one of {', '.join(_LEVELS)}, or such as gzip:6")
    levels = _LEVELS[name]
    if level and not (levels and level in map(str, range(levels[0], levels[2] + 1))):
        wanted = f"one from {levels[0]} to {levels[2]}" if levels else "none"
        raise ValueError(f"--compression {text!r} has a level that {name} lacks: expected {wanted}")
    return Compression(name, int(level) if level else levels and levels[1], is_shuffled=name == "blosc")


def _with_chunks(name: str, array: Array, given: Sequence[int], notes: list[str]) -> Array:
    if any(extent < 1 and extent != -1 for extent in given):
        raise ValueError(f"--chunks {given} has an extent below 1: expected positive ones, or -1 for a whole dim")
    tensor, shards = array.tensor, array.info.shards
    chunks = tuple(max(1, extent if size == -1 else min(size, extent)) for size, extent in zip(given, tensor.shape))
    if (nbytes := math.prod(chunks) * tensor.dtype.itemsize) > MAX_CHUNK_BYTES:
        raise ValueError(f"--chunks {given} takes {nbytes >> 20} MB a chunk: expected at most {MAX_CHUNK_BYTES >> 20}")
    _require_limits(tensor, chunks, label(name))
    if shards:
        wanted = [ceil_div(shard, chunk) * chunk for shard, chunk in zip(shards, chunks)]
        shards = _halved(wanted, chunks, tensor.element_bytes, tiles.TILE_BYTES)
        if shards != array.info.shards:
            notes.append(f"The shards of {label(name)} are now {shards}, to hold whole chunks.")
    return array._replace(info=array.info._replace(chunks=chunks, shards=shards))


def _within_memory(name: str, tensor: Lazy, info: ArrayInfo, notes: list[str]) -> ArrayInfo:
    """A chunk or a shard is made in memory, so it is at most a tile."""
    if not info.chunks:
        return info
    chunks = _halved(info.chunks, [1] * len(info.chunks), tensor.element_bytes, tiles.TILE_BYTES)
    shards = info.shards and chunks
    if info.shards and chunks == info.chunks:
        shards = _halved(info.shards, chunks, tensor.element_bytes, tiles.TILE_BYTES)
    if (chunks, shards) != (info.chunks, info.shards):
        kind = "shards" if shards else "chunks"
        notes.append(f"The {kind} of {label(name)} are now {shards or chunks}, to stay within the bound on memory.")
    return info._replace(chunks=chunks, shards=shards)


def usual_chunks(tensor: Lazy) -> tuple[int, ...]:
    shape = [max(extent, 1) for extent in tensor.shape]
    return _halved(shape, [1] * len(shape), tensor.dtype.itemsize, USUAL_CHUNK_BYTES)


def _halved(extents: Sequence[int], units: Sequence[int], element_bytes: int, limit: int) -> tuple[int, ...]:
    """Halve the dim that has the most `units`, until a box fits in `limit` bytes."""
    counts = list(map(ceil_div, extents, units))
    while math.prod(counts) > 1 and math.prod(counts) * math.prod(units) * element_bytes > limit:
        counts[counts.index(max(counts))] = ceil_div(max(counts), 2)
    return tuple(count * unit for count, unit in zip(counts, units))


def _require_paths(arrays: Mapping[str, Array], groups: Iterable[str]) -> None:
    for name in arrays:
        if not set(name.split("/")).isdisjoint(["", "."]):
            raise ValueError(f"{name!r:.200} is not a path: expected names between slashes, such as 'group/array'")
    for group in {*groups, *parents(arrays)}.intersection(arrays):
        raise ValueError(f"{group!r:.200} would name both an array and a group: expected distinct names")


def parents(names: Iterable[str]) -> list[str]:
    """The groups around these, outermost first."""
    return list(dict.fromkeys("/".join(name.split("/")[:end]) for name in names for end in range(name.count("/") + 1)))


def joined(group: str, name: str) -> str:
    if group.count("/") >= MAX_DEPTH:
        raise ValueError(f"its groups nest more than {MAX_DEPTH} deep")
    return f"{group}/{name}" if group else name


def fill_of(array: Array) -> np.ndarray:
    return np.zeros((), array.tensor.dtype) if array.info.fill is None else array.info.fill
