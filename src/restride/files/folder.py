"""Hugging Face folders: which files are the checkpoint, and which are only to be copied."""

import fnmatch
import json
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from restride.files.atomic import PARTIAL_NAMES

CONFIG = "config.json"
_SINGLE = "model.safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"
# An index of a million tensors. Parsing takes several times the size in memory.
_MAX_JSON_BYTES = 100 << 20
# The records of git and of the hub's client describe the source's files, and would be untrue of the result.
_NOT_COPIED = ".git", ".cache", PARTIAL_NAMES


@dataclass(frozen=True)
class Folder:
    """All names are relative to `path`. `index` is the contents of the file `index_name`."""

    path: Path
    shards: list[str]
    index_name: str | None
    index: dict[str, Any]
    config: dict[str, Any] | None


def read_folder(path: Path) -> Folder:
    names = sorted(name for name in os.listdir(path) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
    if f"{_SINGLE}.index.json" in indexes:
        indexes = [f"{_SINGLE}.index.json"]
    if len(indexes) > 1:
        raise ValueError(f"{path} has the indexes {' and '.join(indexes)}: expected one checkpoint")
    config = _read_json(path / CONFIG) if CONFIG in names else None
    if not indexes:
        shards = [_SINGLE] if _SINGLE in names else [name for name in names if name.lower().endswith(".safetensors")]
        if not shards:
            raise ValueError(f"{path} is not a regular file, nor a folder with .safetensors files directly in it")
        return Folder(path, shards, None, {}, config)
    index = _read_json(path / indexes[0])
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(type(name) is str for name in weight_map.values()):
        raise ValueError(f"{path / indexes[0]} is damaged: expected a weight_map from tensors' names to files' names")
    tidied = {name: _shard_name(path, name) for name in dict.fromkeys(weight_map.values())}
    if _SINGLE in names and indexes[0].startswith(_SINGLE) and _SINGLE not in tidied.values():
        raise ValueError(f"{path} has both {_SINGLE} and an index of other files: expected one checkpoint")
    index["weight_map"] = {tensor: tidied[name] for tensor, name in weight_map.items()}
    return Folder(path, sorted(set(tidied.values())), indexes[0], index, config)


def _shard_name(folder: Path, name: str) -> str:
    if name.startswith("/") or ".." in name.split("/") or re.search(r"[\\\0]|^\w:", name):
        raise ValueError(f"the index names {name!r:.200}, which points outside {folder}: expected a file inside it")
    if not os.path.lexists(folder / name):
        raise ValueError(f"the index names {name!r:.200}, which does not exist in {folder}: expected a file inside it")
    target = Path(os.path.realpath(folder / name))
    # In the hub's cache, every file is a link to a folder of blobs, and is named for its hash there.
    is_cached = "blobs" in target.parts and re.fullmatch(r"[0-9a-f]{40,}", target.name)
    if not (target.is_relative_to(folder.resolve()) or is_cached):
        raise ValueError(
            f"the index names {name!r:.200}, a link that points outside {folder}: expected a file inside it"
        )
    return posixpath.normpath(name)


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is not a regular file of at most {_MAX_JSON_BYTES >> 20} MB")
    try:
        if isinstance(parsed := json.loads(path.read_bytes()), dict):
            return parsed
        raise ValueError("expected a JSON object")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error!s:.200}") from None


def encode_json(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def files_in(folder: Path, skipped: set[Path], around: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file to copy, through links, and outside the folders `skipped`."""
    if folder.resolve() in around:
        raise ValueError(f"{folder} is a link to a folder around it: expected a tree of files")
    for path in sorted(folder.iterdir()):
        if any(fnmatch.fnmatchcase(path.name, pattern) for pattern in _NOT_COPIED):
            continue
        if path.is_file():
            yield path
        elif not path.is_dir():
            raise ValueError(f"{path} is a broken link or a device, and cannot be copied: expected a regular file")
        elif path.resolve() not in skipped:
            yield from files_in(path, skipped, (*around, folder.resolve()))


def former_weights(destination: Path) -> list[str]:
    """The files of an earlier checkpoint, which a loader might take in place of the new ones."""
    pattern = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    names = os.listdir(destination) if destination.exists() else []
    return [name for name in names if re.fullmatch(pattern, name) and not (destination / name).is_dir()]
