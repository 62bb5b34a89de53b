"""A folder of torch.distributed.checkpoint, read without torch. Each tensor is in chunks, which several ranks wrote.

A pickle, `.metadata`, says where each chunk lies in the `.distcp` files: in an archive of `torch.save`, or in a
safetensors file that ends its `.distcp`. Hugging Face's writer leaves only .safetensors files, with the offsets.
"""

import io
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from restride.files import folder, safetensors, state_dict
from restride.files.checkpoint import Checkpoint, label, naming
from restride.files.folder import Weights
from restride.files.framing import DISTRIBUTED_FILES, SAFETENSORS_OPENING, SAFETENSORS_SHARDS, require_opening
from restride.files.lazy import Constant, Joined, Lazy
from restride.files.merging import replicated
from restride.files.pickles import Call, Name, unpickle
from restride.files.protocol import Options, Source
from restride.files.safetensors_header import METADATA
from restride.files.state_dict import DTYPES, ZIP_OPENING, StateDict, integers, refusing
from restride.files.tiles import with_dim

_RESULT = "model.safetensors"
_SHARD = re.compile(r"shard-([0-9]+)-model-([0-9]+)-of-([0-9]+)\.safetensors")
_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"
_ALLOWED = frozenset(
    [
        *(f"{_PACKAGE}.metadata.{name}" for name in _RECORDS),
        *(f"{_PACKAGE}.metadata.{kind}StorageMetadata" for kind in ("Tensor", "Chunk", "Bytes")),
        f"{_PACKAGE}.filesystem._StorageInfo",
        # Where two of those were before torch 2.3.
        *(f"torch.distributed._shard.sharded_tensor.metadata.{name}" for name in (_RECORDS[3], _RECORDS[4][1:])),
        *(f"pathlib{module}.{system}Path" for module in ("", "._local") for system in ("Posix", "Windows")),
        *("torch.Size", "torch.serialization._get_layout", *DTYPES),
    ]
)
# Some five million chunks.
_MAX_METADATA_BYTES = 1 << 30
# How often the cuts between a tensor's chunks may change their dim.
_MAX_NESTING = 16


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    tensor: Lazy


class _Item(NamedTuple):
    """The bytes of a file that hold the chunk of `name` at `offsets`. A value that is not a tensor has no `shape`."""

    name: str
    part: range
    offsets: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None


class _Collected:
    def __init__(self) -> None:
        self.forms: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        self.chunks: dict[str, list[_Chunk]] = defaultdict(list)
        self.others = StateDict({}, {})


def read(path: str, options: Options) -> Source:
    root, found, cautions = Path(path), _Collected(), []
    # Ranks that save without talking to each other write a file each.
    described = [*root.glob(".metadata")] or sorted(root.glob("__*.metadata"))
    if shards := sorted(root.glob(SAFETENSORS_SHARDS)):
        _collect_shards(shards, found)
        cautions.append(
            f"{path} has the files of {_count_ranks(path, shards)} ranks. They do not record how many there were: "
            "if there were more, tensors are cut short."
        )
    elif not described:
        raise ValueError(f"{path} has .distcp files but no .metadata: expected a finished save, with its hidden files")
    for file in described:
        for name, items in _read_metadata(file, found).items():
            _collect_items(root / folder.file_inside(root, name), items, found)
    tensors = {}
    for name, (shape, dtype) in found.forms.items():
        with refusing(path), naming(name):
            tensors[name] = _assembled(name, shape, dtype, found.chunks.pop(name, []))
    for name in sorted(tensors.keys() & found.others.tensors.keys()):
        raise ValueError(f"{path} has two tensors named {name!r:.200}: expected distinct names")
    files = [each.name for each in (*described, *shards, *root.glob(DISTRIBUTED_FILES))]
    weights = Weights(root, "model", [_RESULT], None, {}, tuple(files))
    entries, rests = (
        state_dict.entries_of(tensors | found.others.tensors, _RESULT),
        {_RESULT: state_dict.torch_header()},
    )
    checkpoint = Checkpoint(
        path, entries, folder.read_config(weights) or {}, rests, cautions=cautions, values=found.others.values
    )
    return Source(path, "distributed", [checkpoint], [weights])


def _fields(record: object, **kinds: Any) -> list[Any]:
    """Attributes of a pickled object, each of its kind."""
    state = record.state if isinstance(record, Call) and isinstance(record.state, dict) else {}
    for field, kind in kinds.items():
        if not isinstance(state.get(field), kind):
            raise ValueError(f"it is damaged: a record has no valid {field}")
    return [state.get(field) for field in kinds]


def _read_metadata(path: Path, found: _Collected) -> dict[str, list[_Item]]:
    """The items in each file. It also adds the tensors' shapes and types to `found`."""
    if not path.is_file() or path.stat().st_size > _MAX_METADATA_BYTES:
        raise ValueError(f"{path} is not a regular file of at most {_MAX_METADATA_BYTES >> 20} MB")
    items = defaultdict(list)
    with refusing(path):
        metadata = unpickle(io.BytesIO(path.read_bytes()), _ALLOWED)
        records, storage = _fields(metadata, state_dict_metadata=dict, storage_data=dict)
        places = dict(_place(*each) for each in storage.items())
        for name, record in records.items():
            if not isinstance(name, str) or not isinstance(record, Call):
                raise ValueError("it is damaged: expected names and records")
            is_value = record.name.endswith("BytesStorageMetadata")
            for offsets, shape in [((), None)] if is_value else _boxes(name, record, found):
                if (place := places.pop((name, offsets), None)) is None:
                    raise ValueError(f"it is damaged: it has no place for {name!r:.200} at {offsets}")
                items[place[0]].append(_Item(name, place[1], offsets, shape))
    return items


def _place(index: object, info: object) -> tuple[tuple[str, tuple[int, ...]], tuple[str, range]]:
    name, offsets = _fields(index, fqn=str, offset=object)
    file, start, length, transforms = _fields(
        info, relative_path=str, offset=int, length=int, transform_descriptors=object
    )
    if transforms:
        raise ValueError("it was written through an extension, such as compression: expected a plain checkpoint")
    start, length = integers([start, length])
    return (name, () if offsets is None else integers(offsets)), (file, range(start, start + length))


def _boxes(name: str, record: Call, found: _Collected) -> list[tuple[tuple[int, ...], tuple[int, ...] | None]]:
    """The offsets and the shape of each chunk. A rank's share of a short tensor may be empty, and is left out."""
    properties, size, chunks = _fields(record, properties=Call, size=object, chunks=list)
    match properties.state:
        case (Name(dtype), *_) | {"dtype": Name(dtype)} if dtype in DTYPES:
            form = integers(size), DTYPES[dtype]
        case _:
            raise ValueError(f"it is damaged: {label(name)} has no valid dtype")
    if found.forms.setdefault(name, form) != form:
        raise ValueError(f"{label(name)} has another shape or type on another rank: expected one")
    boxes = (map(integers, _fields(chunk, offsets=object, sizes=object)) for chunk in chunks)
    return [(offsets, shape) for offsets, shape in boxes if all(shape)]


def _collect_items(path: Path, items: Sequence[_Item], found: _Collected) -> None:
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file: expected a rank's .distcp file")
    # The chunks in a safetensors file all have its position.
    ending: dict[int, dict[str, _Chunk]] = {}
    with open(path, "rb") as file, refusing(path):
        size = os.fstat(file.fileno()).st_size
        for name, part, offsets, shape in items:
            if part.stop > size:
                raise ValueError(f"it is truncated: it ends before {name!r:.200} does")
            if shape is None:
                _collect_value(file, name, part, found)
                continue
            file.seek(part.start)
            if part.start not in ending and file.read(len(ZIP_OPENING)) == ZIP_OPENING:
                tensor = state_dict.read_part(file, part, name, name).tensors.get(name)
                chunk = None if tensor is None else _Chunk(offsets, tensor)
            else:
                if part.start not in ending:
                    file.seek(part.start)
                    ending[part.start] = _safetensors_chunks(file)
                chunk = ending[part.start].get(name)
            if chunk is None or (chunk.offsets, chunk.tensor.shape) != (offsets, shape):
                raise ValueError(f"it does not hold the chunk of {name!r:.200} that .metadata puts there")
            found.chunks[name].append(chunk)


def _collect_value(file: BinaryIO, name: str, part: range, found: _Collected) -> None:
    """A data loader's state may hold any object, so it is refused only if no rule drops it."""
    try:
        with refusing(f"{name!r:.200} in {file.name}"):
            tensors, values = state_dict.read_part(file, part, name, name)
    except ValueError as error:
        tensors, values = {}, {name: ValueError(str(error))}
    found.others.tensors.update(tensors)
    found.others.values.update(values)


def _safetensors_chunks(file: BinaryIO) -> dict[str, _Chunk]:
    entries, rest = safetensors.read(file, "")
    chunks = {}
    for name, entry in entries.items():
        if entry.is_packed:
            raise ValueError(f"{label(name)} has dtype {entry.header['dtype']}: expected elements of whole bytes")
    try:
        described = json.loads(rest[METADATA]["DCP_SHARDING_INFO"])
        for name, entry in entries.items():
            chunks[name] = _Chunk(integers(described[name]["saved_offsets"]), cast(Lazy, entry.tensor))
    except (LookupError, TypeError, ValueError, RecursionError):
        raise ValueError("it does not say where its chunks belong: expected valid DCP_SHARDING_INFO") from None
    return chunks


def _count_ranks(path: str, shards: Sequence[Path]) -> int:
    """The names number the ranks and the parts of the model from 1. Only the parts have a total."""
    numbers = [tuple(map(int, found.groups())) for shard in shards if (found := _SHARD.fullmatch(shard.name))]
    if len(numbers) < len(shards) or len({total for _, _, total in numbers}) > 1:
        raise ValueError(f"{path} has shard-* files that are not numbered alike: expected those of one save")
    ranks, parts, totals = map(set, zip(*numbers))
    for pattern, present, last in (("shard-{:05}-*", ranks, max(ranks)), ("*-model-{:05}-of-*", parts, max(totals))):
        if absent := next((number for number in range(1, last + 1) if number not in present), None):
            raise ValueError(f"{path} has no file {pattern.format(absent)}: expected all the files of every rank")
    return len(ranks)


def _collect_shards(paths: Sequence[Path], found: _Collected) -> None:
    """Nothing records the whole shapes, so each tensor ends where its last chunk does."""
    for path in paths:
        require_opening(path, SAFETENSORS_OPENING, "a .safetensors file")
        with open(path, "rb") as file, refusing(path):
            for name, chunk in _safetensors_chunks(file).items():
                ends = tuple(map(sum, zip(chunk.offsets, chunk.tensor.shape)))
                shape, dtype = found.forms.get(name, (ends, chunk.tensor.dtype))
                found.forms[name] = tuple(map(max, shape, ends)), dtype
                found.chunks[name] += [chunk] * all(chunk.tensor.shape)


def _assembled(name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: Sequence[_Chunk]) -> Lazy:
    if not all(shape):
        return Constant(np.empty(shape, dtype))
    copies = defaultdict(list)
    for offsets, tensor in chunks:
        if tensor.dtype != dtype or not len(offsets) == len(tensor.shape) == len(shape):
            raise ValueError(f"it has a chunk of {tensor.dtype} {tensor.shape}: expected a part of {dtype} {shape}")
        copies[offsets, tensor.shape].append(tensor)
    complaint = "has two chunks at one place, with different values"
    distinct = [_Chunk(offsets, replicated(same, label(name), complaint)) for (offsets, _), same in copies.items()]
    return _joined(distinct, [range(extent) for extent in shape], _MAX_NESTING)


def _joined(chunks: Sequence[_Chunk], box: Sequence[range], nesting: int) -> Lazy:
    """Cut `box` along a dim wherever no chunk lies across the cut, and do the same with each piece."""
    if len(chunks) == 1 and list(box) == [range(at, at + size) for at, size in zip(chunks[0][0], chunks[0][1].shape)]:
        return chunks[0].tensor
    for dim, indices in enumerate(box if nesting else ()):
        pieces: dict[int, list[_Chunk]] = {}
        start = end = indices.start
        for chunk in sorted(chunks, key=lambda chunk: chunk.offsets[dim]):
            start = end if chunk.offsets[dim] == end else start
            pieces.setdefault(start, []).append(chunk)
            end = max(end, chunk.offsets[dim] + chunk.tensor.shape[dim])
        if len(pieces) > 1 and end == indices.stop and indices.start in pieces:
            spans = itertools.starmap(range, itertools.pairwise([*pieces, end]))
            boxes = [with_dim(tuple(box), dim, span) for span in spans]
            return Joined([_joined(*each, nesting - 1) for each in zip(pieces.values(), boxes)], dim)
    raise ValueError("its chunks leave a gap, overlap or interlock: expected the files of every rank, from one save")
