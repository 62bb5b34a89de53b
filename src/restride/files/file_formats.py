"""The formats of sources and destinations, and how each is recognised. Its module is imported when it is met."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from restride.files.framing import (
    DISTRIBUTED_FILES,
    NPY_OPENING,
    SAFETENSORS_OPENING,
    SAFETENSORS_SHARDS,
    TORCH_OPENING,
    format_suffix,
    opening_of,
    unknown_format,
)
from restride.files.protocol import Options, Plan, Planner, Reader, Source
from restride.files.steps import Rule
from restride.locks import import_late


class FileFormat(NamedTuple):
    """`reader` and `planner` name functions of `protocol.py`'s kinds, as "module:function" within this package."""

    reader: str
    # Also takes this format's sources to a destination whose name stands for no format.
    planner: str
    # The endings that choose it as a destination, from any source. Its planner refuses those that it cannot store.
    suffixes: tuple[str, ...] = ()
    # A regular expression for a file's first bytes.
    opening: bytes | None = None
    # A folder is of this format if it has a file that fits one of these shell patterns.
    markers: tuple[str, ...] = ()
    # As opposed to arrays of measurements, whose types have NumPy's names.
    holds_weights: bool = True
    # The fields of `Options` that it heeds as a destination, and that others refuse.
    options: tuple[str, ...] = ()


HDF5_SUFFIXES, ZARR_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".nc", ".nc4"), (".zarr",)
# The signature may follow a user block.
_HDF5_OPENING = rb"(|.{512}|.{1024}|.{2048})\x89HDF\r\n\x1a\n"
_STORAGE_OPTIONS = ("chunks", "compression", "zarr_format")
FILE_FORMATS = {
    "npy": FileFormat("convert_array:read", "convert_array:plan", (".npy",), NPY_OPENING, holds_weights=False),
    "safetensors": FileFormat("convert_file:read", "convert_file:plan", (".safetensors",), SAFETENSORS_OPENING),
    "gguf": FileFormat("gguf.source:read", "gguf.destination:plan", (".gguf",), b"GGUF"),
    "raw": FileFormat("convert_array:read_raw", "convert_array:plan", holds_weights=False),
    "hdf5": FileFormat(
        "volumes.hdf5_source:read",
        "volumes.hdf5_destination:plan",
        HDF5_SUFFIXES,
        _HDF5_OPENING,
        holds_weights=False,
        options=("chunks", "compression"),
    ),
    "zarr": FileFormat(
        "volumes.zarr_source:read",
        "volumes.zarr_destination:plan",
        ZARR_SUFFIXES,
        markers=("zarr.json", ".zarray", ".zgroup"),
        holds_weights=False,
        options=_STORAGE_OPTIONS,
    ),
    "torch": FileFormat("convert_file:read_pickled", "convert_file:plan", opening=TORCH_OPENING),
    "distributed": FileFormat(
        "distributed_checkpoint:read", "convert_folder:plan", markers=(DISTRIBUTED_FILES, SAFETENSORS_SHARDS)
    ),
    "folder": FileFormat("convert_folder:read", "convert_folder:plan"),
}
# The extra that brings each library.
_EXTRAS = {"gguf": "gguf", "h5py": "hdf5", "zarr": "zarr", "numcodecs": "zarr"}


def recognise(path: str, options: Options) -> str:
    """A key of `FILE_FORMATS`, going by what is at `path` and not by its name."""
    if options.shape is not None:
        return "raw"
    if options.offset:
        raise ValueError("--offset is for raw input: expected --shape and --dtype with it")
    if os.path.isdir(path):
        marked = (name for name, each in FILE_FORMATS.items() for file in each.markers if any(Path(path).glob(file)))
        return next(marked, "folder")
    opening = opening_of(path)
    for name, format in FILE_FORMATS.items():
        if format.opening and re.match(format.opening, opening, re.DOTALL):
            return name
    raise unknown_format(
        path,
        opening,
        f"a file of one of the formats {', '.join(_names_of_files())}, or --shape and --dtype for raw data",
    )


def _names_of_files() -> list[str]:
    return [name for name, format in FILE_FORMATS.items() if format.opening]


def read(path: str, options: Options) -> Source:
    reader: Reader = _function(FILE_FORMATS[recognise(path, options)].reader)
    return reader(path, options)


def read_ranks(paths: Sequence[str], options: Options) -> Source:
    """The first rank's source, whose checkpoints have the others' as their peers."""
    first, *others = sources = [read(path, options) for path in paths]
    for other in others:
        if len(other.checkpoints) != len(first.checkpoints):
            raise ValueError(f"{first.path} and {other.path} have other variants or components: expected the same")
    for checkpoint, *peers in zip(*(source.checkpoints for source in sources)):
        checkpoint.peers = peers
    return first


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    planners = {_destination_format(source, path).planner for path in destinations}
    if len(planners) > 1:
        raise ValueError(f"{', '.join(destinations)} are named for several formats: expected one for all ranks")
    for option in _STORAGE_OPTIONS:
        if getattr(options, option) is not None and option not in _destination_format(source, destinations[0]).options:
            takers = " or ".join(format.suffixes[0] for format in FILE_FORMATS.values() if option in format.options)
            raise ValueError(
                f"--{option.replace('_', '-')} does not apply to {destinations[0]}: expected a {takers} result"
            )
    changes_storage = options.chunks is not None or options.compression is not None
    if options.matches and not changes_storage and format_suffix(destinations[0]) != ".npy":
        raise ValueError("match= is for chunks=, compression= or a .npy result: each rule takes a match of its own")
    planner: Planner = _function(planners.pop())
    return planner(source, destinations, rules, options)


def _destination_format(source: Source, path: str) -> FileFormat:
    own, suffix = FILE_FORMATS[source.format], format_suffix(path)
    # What is converted in place keeps its format, even under a misleading name.
    if os.path.exists(path) and os.path.samefile(source.path, path):
        return own
    return next((format for format in FILE_FORMATS.values() if suffix in format.suffixes), own)


def _function(name: str) -> Any:
    module, _, function = name.partition(":")
    try:
        return getattr(import_late(f"restride.files.{module}"), function)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        raise ModuleNotFoundError(
            f"this format needs {error.name}: pip install 'restride[{_EXTRAS[error.name]}]'"
        ) from None
