"""A zarr store as a destination. zarr makes all of its metadata in memory, and so checks it, before any is written."""

import io
import itertools
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import zarr

from restride import system
from restride.files import passes, tiles, writer
from restride.files.array_info import MASK, Compression
from restride.files.atomic import replacing_folder
from restride.files.checkpoint import label
from restride.files.file_formats import ZARR_SUFFIXES
from restride.files.lazy import Lazy
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Rule
from restride.files.tiles import Box
from restride.files.volumes.tree import BARE_NAME, Array, Prepared, is_same, parents, prepare, refusing, usual_chunks
from restride.files.volumes.zarr_chunks import Target, ZarrFormat, chunk_names, encoding_of, key_of
from restride.files.volumes.zarr_source import (
    DIM_NAMES,
    DOCUMENTS,
    MARKERS,
    Store,
    described,
    encoded_mask,
    is_consolidated,
)
from restride.files.workers import Task, Workers

_FILES_IN_A_SYNC = 32
# Each file's sync waits for the disk. From this many on, it is sooner to wait once, for other programs' files too.
_MANY_FILES = 256


class _Output(NamedTuple):
    folder: str
    tensor: Lazy
    target: Target
    # The extents of what one file holds.
    unit: tuple[int, ...]


class _NewStore(NamedTuple):
    documents: Mapping[str, bytes]
    copies: Mapping[str, Path]
    outputs: Sequence[_Output]
    data_bytes: int

    def fill(self, path: Path, workers: Workers) -> None:
        for name in (*self.documents, *self.copies):
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            # Where names have no letter case, two may be one.
            (path / name).touch(exist_ok=False)
        for name, data in self.documents.items():
            (path / name).write_bytes(data)
        for name, original in self.copies.items():
            shutil.copyfile(original, path / name)
        for output in self.outputs:
            if output.tensor.nbytes:
                with passes.tiled(output.tensor, output.unit, workers, path) as (tensor, boxes):
                    _submit(output._replace(tensor=tensor), boxes, path, workers)
        workers.drain()
        # An executor's workers have synced what they wrote.
        if workers.is_remote:
            _sync([os.path.join(path, name) for name in (*self.documents, *self.copies)])
            return
        names: Iterator[str] = (os.path.join(folder, name) for folder, _, files in os.walk(path) for name in files)
        first = list(itertools.islice(names, _MANY_FILES))
        if len(first) == _MANY_FILES and system.sync_file_system(path):
            return
        names = itertools.chain(first, names)
        while batch := list(itertools.islice(names, _FILES_IN_A_SYNC)):
            workers.submit(Task(partial(list, batch), _sync, 0, 0))


def _submit(output: _Output, boxes: Iterator[Box], root: Path, workers: Workers) -> None:
    tensor, folder = output.tensor, root / output.folder
    # An executor takes some milliseconds to hand out a task.
    for batch, count in passes.batched(
        boxes, tensor.element_bytes, tiles.LONG_RUN_BYTES * (8 if workers.is_remote else 1)
    ):
        write, nbytes = partial(_write, tensor, output.target, batch, workers.is_remote), count * tensor.dtype.itemsize
        if workers.is_remote:
            workers.submit_files(write, folder, root, nbytes)
        else:
            workers.submit(Task(partial(write, folder), len, nbytes, count * tensor.element_bytes))


def _write(tensor: Lazy, target: Target, boxes: Sequence[Box], syncs: bool, folder: Path) -> list[str]:
    names = []
    for box in boxes:
        for name, pieces in target.files(tensor.read(box), box):
            with _created(folder, name) as file:
                size = 0
                for piece in pieces:
                    tiles.write_at(file, piece.data, size)
                    size += len(piece)
                if syncs:
                    system.sync(file)
                elif size >= writer.EARLY_FLUSH_BYTES:
                    system.start_flushing(file, 0, size)
            names.append(name)
    return names


def _created(folder: Path, name: str) -> io.FileIO:
    try:
        return io.FileIO(f"{folder}/{name}", "x")
    except FileNotFoundError:
        # Unlike `os.makedirs`, this does not bring `folder` back once it has been removed.
        for parent in parents([name])[1:]:
            (folder / parent).mkdir(exist_ok=True)
        return io.FileIO(f"{folder}/{name}", "x")


def _sync(paths: Sequence[str]) -> None:
    for path in paths:
        writer.sync(path)


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    prepared, path = prepare(source, destinations, rules, options, ZARR_SUFFIXES), destinations[0]
    _require_replaceable(source.path, path, options.overwrite)
    own = prepared.tree.native if isinstance(prepared.tree.native, Store) else None
    if own is None and prepared.tree.own_things:
        raise ValueError(
            f"{source.path} has {prepared.tree.own_things[0]}, which zarr cannot hold: expected a .h5 result"
        )
    zarr_format: Any = (own.zarr_format if own else 3) if options.zarr_format is None else options.zarr_format
    if zarr_format not in (2, 3):
        raise ValueError(f"--zarr-format {zarr_format!r} is unknown: expected 2 or 3")
    # zarr warns of each type and codec that its specification lacks, and the source has already chosen those.
    with warnings.catch_warnings(action="ignore"):
        documents, outputs = _describe(prepared, own, zarr_format)
    copies = _copies(Path(source.path), own, prepared, outputs) if own else {}

    @contextmanager
    def staged() -> Iterator[dict[Path, writer.Filler]]:
        with replacing_folder(path) as folder:
            yield {folder: _NewStore(documents, copies, outputs, prepared.nbytes)}

    return Plan([[prepared.result]], prepared.nbytes, staged, may_compress=True)


def _copies(root: Path, own: Store, prepared: Prepared, outputs: Sequence[_Output]) -> dict[str, Path]:
    """The source's files that are none of zarr's, by their new paths. Those in an array's folder follow the array."""
    copies = {name: root / name for name in own.files_in_groups}
    for array, output in zip(prepared.arrays.values(), outputs):
        origin = array.info.origin
        for name in own.files_among_chunks(root, origin):
            if chunk_names(output.target.key).fullmatch(name):
                raise ValueError(f"{root / origin / name} is no chunk, but the result would take it for one: move it")
            copies[Path(output.folder, name).as_posix()] = root / origin / name
    return copies


def _require_replaceable(source: str, path: str, overwrite: bool) -> None:
    target, origin = Path(os.path.realpath(path)), Path(os.path.realpath(source))
    if not path or target in origin.parents or origin in target.parents:
        raise ValueError(f"one of {source} and {path!r} is inside the other: expected a destination elsewhere")
    for parent in itertools.takewhile(_is_store, target.parents):
        if is_consolidated(parent):
            raise ValueError(f"the consolidated metadata of {parent} would misdescribe {path}: expected a new store")
    if target.is_dir() and os.listdir(target) and not is_same(source, path):
        if not _is_store(target):
            raise ValueError(f"{path} holds other files, which would be lost: expected a new folder or a zarr store")
        if not overwrite:
            raise ValueError(f"{path} is a zarr store already: expected a new path, or --overwrite to replace it whole")


def _is_store(folder: Path) -> bool:
    return any((folder / name).is_file() for name in MARKERS)


def _describe(prepared: Prepared, own: Store | None, zarr_format: ZarrFormat) -> tuple[dict[str, bytes], list[_Output]]:
    """The files of metadata, and the arrays to write."""
    tree, notes, held = prepared.tree, prepared.result.notes, dict[str, Any]()
    store, is_bare = zarr.storage.MemoryStore(held), not tree.groups and list(prepared.arrays) == [BARE_NAME]
    for name in (*tree.groups, *prepared.arrays):
        if not {"..", *DOCUMENTS}.isdisjoint(name.split("/")) or "\\" in name or os.path.splitdrive(name)[0]:
            raise ValueError(f"{name!r:.200} cannot be a path in a zarr store: rename it, or write HDF5")
    for name in [] if is_bare else dict.fromkeys(["", *tree.groups, *parents(prepared.arrays)]):
        with refusing(f"zarr cannot store the group {name!r:.200}"):
            attributes = _as_json(tree.groups.get(name, {}))
            zarr.create_group(store, path=name, zarr_format=zarr_format, attributes=attributes)
    outputs = []
    for name, array in prepared.arrays.items():
        folder, former = "" if is_bare else name, own.arrays[array.info.origin] if own else None
        with refusing(f"zarr cannot store {label(name)} of type {array.tensor.dtype}"):
            options = _array_options(label(name), array, former, zarr_format, notes)
            made = zarr.create_array(store, name=folder or None, zarr_format=zarr_format, **options)
        dim = array.info.origin.rpartition("/")[2]
        if array.info.dim_names == (dim,) and name.rpartition("/")[2] != dim:
            notes.append(f"{label(name)} is no longer the coordinate of its dim, which is still named {dim!r:.100}.")
        prefix, encoding = f"{folder}/".lstrip("/"), encoding_of(made)
        documents = {key: held[prefix + key].to_bytes() for key in DOCUMENTS if prefix + key in held}
        fill = None if made.fill_value is None or encoding is None else np.asarray(made.fill_value, array.tensor.dtype)
        target = Target(documents, encoding, key_of(made), fill)
        outputs.append(_Output(folder, array.tensor, target, made.shards or made.chunks))
    # Without this, xarray warns that it had to look for the arrays.
    has_names = any(array.info.dim_names for array in prepared.arrays.values())
    if not is_bare and (own.is_consolidated if own else has_names):
        zarr.consolidate_metadata(store, zarr_format=zarr_format)
    return {name: data.to_bytes() for name, data in held.items()}, outputs


def _array_options(name: str, array: Array, former: Any, zarr_format: ZarrFormat, notes: list[str]) -> dict[str, Any]:
    """`former` is zarr's object for the source's array, if there is one."""
    (tensor, info, keeps_codecs), attributes = array, dict(array.info.attributes)
    is_same_type = former is not None and former.dtype == tensor.dtype
    options: dict[str, Any] = {
        "shape": tensor.shape,
        "dtype": former.metadata.dtype if is_same_type else _data_type(tensor.dtype),
        "chunks": info.chunks or usual_chunks(tensor),
        "fill_value": former.fill_value if is_same_type else None if info.fill is None else info.fill[()],
    }
    if zarr_format == 3:
        options |= {"shards": info.shards, "dimension_names": info.dim_names or None}
        if MASK in attributes:
            attributes[MASK] = encoded_mask(attributes[MASK])
    else:
        if info.shards:
            notes.append(f"{name} is no longer sharded: zarr's format 2 has no shards.")
        if info.dim_names is not None:
            attributes[DIM_NAMES] = [dim or f"dim_{at}_of_{tensor.shape[at]}" for at, dim in enumerate(info.dim_names)]
            # xarray would take any other fill value for the mark of a missing one.
            fill = options["fill_value"]
            options["fill_value"] = attributes.pop(MASK, fill if fill != fill else None)
            if fill and fill == fill and fill != options["fill_value"]:
                notes.append(f"{name} loses its fill value, {fill}: in zarr's format 2, xarray would hide such values.")
    options["attributes"] = _as_json(attributes)
    if former is not None and former.metadata.zarr_format == zarr_format:
        separator = {"name": "v2", "separator": getattr(former.metadata, "dimension_separator", None)}
        options["chunk_key_encoding"] = former.metadata.chunk_key_encoding if zarr_format == 3 else separator
        if keeps_codecs and is_same_type:
            filters = [codec for codec in former.filters if described(codec)["id"] != "transpose"]
            serializer = {"serializer": former.serializer} if zarr_format == 3 else {}
            return options | {"filters": filters or None, "compressors": former.compressors or None, **serializer}
    options |= _codecs(name, array, zarr_format, notes)
    return options


def _data_type(dtype: np.dtype) -> Any:
    # h5py describes the types that NumPy lacks in a dtype's metadata.
    of_h5py = dict(dtype.metadata or ())
    if of_h5py.get("vlen") in (str, bytes):
        return str
    if dtype.hasobject or "enum" in of_h5py:
        raise TypeError("it is an enumeration, or its elements vary in length")
    if dtype.type.__module__ != "numpy":
        raise TypeError("expected --cast to a type of NumPy's own")
    return dtype if dtype.names else np.dtype(dtype.str)


def _codecs(name: str, array: Array, zarr_format: ZarrFormat, notes: list[str]) -> dict[str, Any]:
    compression, itemsize = array.info.compression, array.tensor.dtype.itemsize
    if compression.name not in ("none", "gzip", "zstd", "blosc"):
        if not array.keeps_codecs:
            raise ValueError(f"--compression {compression.name} is for HDF5: expected zstd, blosc, gzip or none")
        notes.append(f"{name} is compressed with zstd, in place of {compression.name}.")
        compression = Compression("zstd", 3, compression.is_shuffled)
    kind, level, is_shuffled, inner = compression
    options: dict[str, Any] = {"level": level}
    if kind == "blosc":
        shuffle = int(is_shuffled) if zarr_format == 2 else "shuffle" if is_shuffled else "noshuffle"
        options = {"cname": inner, "clevel": level, "shuffle": shuffle, "blocksize": 0}
    is_shuffled &= kind != "blosc" and not array.tensor.dtype.hasobject and itemsize > 1
    if zarr_format == 2:
        filters = [numcodecs.Shuffle(itemsize)] * is_shuffled + [numcodecs.CRC32()] * array.info.has_checksum
        compressor = None if kind == "none" else numcodecs.get_codec({"id": kind, **options})
        return {"compressors": compressor, "filters": "auto" if array.tensor.dtype.hasobject else filters or None}
    if is_shuffled:
        notes.append(f"{name} may compress less well: zarr's format 3 shuffles bytes only with --compression blosc.")
    options |= {"typesize": itemsize} if kind == "blosc" else {"checksum": False} if kind == "zstd" else {}
    codecs = [{"name": kind, "configuration": options}] * (kind != "none") + [
        {"name": "crc32c"}
    ] * array.info.has_checksum
    return {"compressors": codecs or None}


def _as_json(attributes: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any, key: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSUO":
            value = value.tolist()
        if isinstance(value, list):
            return [plain(item, key) for item in value]
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        is_bad_text = isinstance(value, str) and value.encode(errors="replace").decode() != value
        if is_bad_text or not isinstance(value, str | int | float | dict | None):
            raise TypeError(f"JSON cannot hold its attribute {key!r:.100}, {value!r:.60}")
        return value

    return {key: plain(value, key) for key, value in attributes.items()}
