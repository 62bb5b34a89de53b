"""A GGUF file as a source, or all the parts of a split one."""

import os
import re
from typing import NamedTuple

from gguf import Keys

from restride.files.checkpoint import Checkpoint, Entry, label
from restride.files.gguf.header import Metadata, read_header
from restride.files.gguf.tensors import stored_entry
from restride.files.lazy import InputFile
from restride.files.protocol import Options, Source

_SPLIT_KEYS = Keys.Split.LLM_KV_SPLIT_NO, Keys.Split.LLM_KV_SPLIT_COUNT, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT
_PART_NAME = re.compile(r"(.*)-[0-9]{5}-of-[0-9]{5}(\.gguf)", re.IGNORECASE | re.DOTALL)


class Details(NamedTuple):
    metadata: Metadata
    paths: list[str]


class _Part(NamedTuple):
    """One file. `number` counts from 0, and `tensor_count` is that of all `parts` together."""

    metadata: Metadata
    entries: dict[str, Entry]
    number: int
    parts: int
    tensor_count: int


def read(path: str, options: Options) -> Source:
    """Any part of a split file stands for all of them."""
    given = _read_part(path)
    metadata, entries, paths = given.metadata, given.entries, [path]
    if given.parts > 1:
        metadata, entries, paths = _read_parts(path, given)
    # The config gives `dequantize` its default. float16 keeps three more bits of each block's values than bfloat16.
    return Source(path, "gguf", [Checkpoint(path, entries, {"dtype": "float16"}, {"": {}})], Details(metadata, paths))


def _read_part(path: str) -> _Part:
    with open(path, "rb") as file:
        metadata, placed = read_header(file)
        input = InputFile.of(path, os.fstat(file.fileno()))
    number, parts, tensor_count = (metadata.pop(key).integer or 0 if key in metadata else 0 for key in _SPLIT_KEYS)
    entries = {info.name: stored_entry(input, position, info) for info, position in placed}
    return _Part(metadata, entries, number, parts, tensor_count)


def _read_parts(path: str, given: _Part) -> tuple[Metadata, dict[str, Entry], list[str]]:
    if not (named := _PART_NAME.fullmatch(path)):
        raise ValueError(
            f"{path} is one of {given.parts} parts, and its name does not lead to the others: expected one that ends "
            f"in -{given.number + 1:05}-of-{given.parts:05}.gguf"
        )
    metadata, entries, paths = given.metadata, dict[str, Entry](), []
    for number in range(given.parts):
        paths.append(part_path := f"{named[1]}-{number + 1:05}-of-{given.parts:05}{named[2]}")
        if not os.path.isfile(part_path):
            raise ValueError(f"{part_path} does not exist: expected all {given.parts} parts in one folder")
        part = given if part_path == path else _read_part(part_path)
        if (part.number, part.parts, part.tensor_count) != (number, given.parts, given.tensor_count):
            raise ValueError(f"{part_path} is another part, or of another model: expected part {number + 1} of {path}")
        for name in sorted(part.entries.keys() & entries.keys()):
            raise ValueError(f"{label(name)} is in {part_path} and in an earlier part: expected it once")
        metadata = part.metadata if number == 0 else metadata
        entries |= part.entries
    if len(entries) != given.tensor_count:
        raise ValueError(f"the parts of {path} have {len(entries)} tensors: expected {given.tensor_count}")
    return metadata, entries, paths
