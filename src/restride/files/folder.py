"""Hugging Face folders: which files are checkpoints, and which are only to be copied."""

import fnmatch
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from restride.files import safetensors, state_dict
from restride.files.atomic import PARTIAL_NAMES
from restride.files.checkpoint import Checkpoint, Entry
from restride.files.framing import SAFETENSORS_OPENING, require_opening
from restride.files.quantization_config import KEY, description

CONFIG = "config.json"
PIPELINE_INDEX = "model_index.json"
# The stems of the files that transformers and diffusers load.
MODEL_STEMS = "model", "diffusion_pytorch_model"
# Mistral's own format, often published beside the other. vLLM prefers it, even from a subfolder.
MISTRAL_STEM = "consolidated"
ADAPTER_STEM = "adapter_model"
# The libraries have put a variant, such as ".fp16", on either side of a shard's number and of ".index".
_WEIGHTS_NAME = re.compile(r"([^.].*?)\.safetensors((?:\.[^.]+)?\.index(?:\.[^.]+)?\.json)?", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"-[0-9]+-of-[0-9]+")
# The names under which transformers, diffusers and peft saved with torch.
_PICKLED_NAME = re.compile(
    r"(pytorch_model|diffusion_pytorch_model|adapter_model)(\.\w+)?\.bin((\.\w+)?\.index(\.\w+)?\.json)?"
)
# After any other stem than the libraries' own, a dot starts a variant only before one of these.
_USUAL_VARIANT = re.compile(r"(fp|bf)[0-9]+|(non_)?ema")
# An index of a million tensors. Parsing takes several times the size in memory.
_MAX_JSON_BYTES = 100 << 20
# The records of git and of the hub's client describe the source's files, and would be untrue of the result.
_NOT_COPIED = ".git", ".cache", PARTIAL_NAMES


class WeightsName(NamedTuple):
    """What the name of a .safetensors file or of an index says. Those of one checkpoint share a stem and a variant."""

    stem: str
    variant: str
    is_numbered: bool
    is_index: bool


class Weights(NamedTuple):
    """The files of one checkpoint, relative to `folder`. `index_json` is the contents of the file `index_name`."""

    folder: Path
    stem: str
    shards: list[str]
    index_name: str | None
    index_json: dict[str, Any]
    # Where the source is torch's, its files, with each shard's at the same place. The names above are the result's.
    originals: tuple[str, ...] = ()

    @property
    def files(self) -> list[str]:
        return list(self.originals) or [*self.shards, *filter(None, [self.index_name])]


def parse_name(name: str) -> WeightsName | None:
    if not (found := _WEIGHTS_NAME.fullmatch(name)):
        return None
    head, numbers = _SHARD_NUMBER.subn("", found[1])
    stem, _, variant = head.rpartition(".")
    if not (stem in (*MODEL_STEMS, MISTRAL_STEM, ADAPTER_STEM) or (stem and _USUAL_VARIANT.fullmatch(variant))):
        stem, variant = head, ""
    variant += "".join(part for part in (found[2] or "").split(".") if part not in ("index", "json"))
    return WeightsName(stem, variant, bool(numbers), bool(found[2]))


def weight_names(folder: Path) -> dict[str, WeightsName]:
    parsed = {name: parse_name(name) for name in sorted(os.listdir(folder))} if folder.is_dir() else {}
    return {name: found for name, found in parsed.items() if found and not (folder / name).is_dir()}


def all_weights(folder: Path) -> list[Weights]:
    """Every checkpoint directly in a folder, with the main variant first."""
    names, groups = weight_names(folder), defaultdict(list)
    found = [(parsed.variant, read_index(folder, name)) for name, parsed in names.items() if parsed.is_index]
    listed = {name for _, weights in found for name in weights.files}
    indexed = {(weights.stem, variant) for variant, weights in found}
    for name, (stem, variant, is_numbered, _) in names.items():
        if name in listed or (is_numbered and (stem, variant) in indexed):
            continue
        if (stem, variant) in indexed:
            raise ValueError(f"{folder} has both {name} and an index of other files: expected one checkpoint")
        groups[stem, variant, is_numbered].append(name)
    for (stem, variant, is_numbered), shards in groups.items():
        if not (is_numbered and (stem, variant, False) in groups):
            found.append((variant, Weights(folder, stem, shards, None, {})))
    return [weights for _, weights in sorted(found, key=lambda each: each[0])]


def model_weights(folder: Path) -> list[Weights]:
    """The checkpoints that are the folder's model: its main one, and the variants of that."""
    if not (found := all_weights(folder)):
        return _pickled_weights(folder)
    indexed = sorted({weights.stem for weights in found if weights.index_name} - {MISTRAL_STEM})
    for stem in (*MODEL_STEMS, *indexed[:1], MISTRAL_STEM, ADAPTER_STEM):
        if chosen := [weights for weights in found if weights.stem == stem]:
            if stem in indexed and stem not in MODEL_STEMS and len(indexed) > 1:
                raise ValueError(f"{folder} has indexes for {' and '.join(indexed)}: expected one checkpoint")
            return chosen
    # Files with names of their own are the shards of one checkpoint.
    variants, names = defaultdict(list), weight_names(folder)
    for name in (name for weights in found for name in weights.shards):
        variants[names[name].variant].append(name)
    return [Weights(folder, "", shards, None, {}) for shards in variants.values()]


def _pickled_weights(folder: Path) -> list[Weights]:
    found = {}
    names = [name for name in (sorted(os.listdir(folder)) if folder.is_dir() else ()) if _PICKLED_NAME.fullmatch(name)]
    # Beside a single file, transformers ignores an index.
    for name in names:
        parsed = parse_name(new_name := as_safetensors(name))
        if parsed is None or (parsed.stem, parsed.variant) in found:
            continue
        weights = Weights(folder, parsed.stem, [new_name], None, {}, (name,))
        if parsed.is_index:
            index = _read_index_json(folder, name)
            originals = sorted(set(index["weight_map"].values()))
            head = ".".join(filter(None, [parsed.stem, parsed.variant]))
            shards = {old: f"{head}-{at:05}-of-{len(originals):05}.safetensors" for at, old in enumerate(originals, 1)}
            index["weight_map"] = {tensor: shards[old] for tensor, old in index["weight_map"].items()}
            weights = Weights(folder, parsed.stem, list(shards.values()), new_name, index, (*originals, name))
        found[parsed.stem, parsed.variant] = weights
    stem = next((stem for stem, _ in found if stem in MODEL_STEMS), ADAPTER_STEM)
    return [found[key] for key in sorted(found) if key[0] == stem]


def as_safetensors(name: str) -> str:
    return re.sub(r"^pytorch_model", "model", name).replace(".bin", ".safetensors", 1)


def checkpoints_in(path: Path) -> list[Weights]:
    """What to convert: the folder's model, or in a diffusers pipeline that of each component and each loose file."""
    if (path / PIPELINE_INDEX).is_file():
        components = [path / name for name in sorted(os.listdir(path)) if name in read_json(path / PIPELINE_INDEX)]
        found = [weights for folder in components for weights in model_weights(folder)] + all_weights(path)
    else:
        found = model_weights(path)
    if not found:
        raise ValueError(
            f"{path} is not a regular file, nor a folder with .safetensors files directly in it, "
            "pytorch_model.bin or a distributed checkpoint"
        )
    return found


def read_index(folder: Path, name: str) -> Weights:
    index, parsed = _read_index_json(folder, name), parse_name(name)
    assert parsed is not None
    return Weights(folder, parsed.stem, sorted(set(index["weight_map"].values())), name, index)


def _read_index_json(folder: Path, name: str) -> dict[str, Any]:
    index = read_json(folder / name)
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(type(name) is str for name in weight_map.values()):
        raise ValueError(f"{folder / name} is damaged: expected a weight_map from tensors' names to files' names")
    tidied = {shard: file_inside(folder, shard) for shard in dict.fromkeys(weight_map.values())}
    index["weight_map"] = {tensor: tidied[shard] for tensor, shard in weight_map.items()}
    return index


def has_config(weights: Weights) -> bool:
    """An adapter is not the model that a config.json beside it describes."""
    return os.path.lexists(weights.folder / CONFIG) and weights.stem != ADAPTER_STEM


def read_config(weights: Weights) -> dict[str, Any] | None:
    return read_json(weights.folder / CONFIG) if has_config(weights) else None


def other_reader(file: Path, config: dict[str, Any] | None) -> str | None:
    """The library that loads a file of weights, if it is one that reads none of the quantised formats."""
    parsed, keys = parse_name(file.name), config or {}
    if parsed and parsed.stem == ADAPTER_STEM:
        return "peft"
    if parsed and parsed.stem == MISTRAL_STEM and file.with_name("params.json").exists():
        return "Mistral's own loader"
    if "model_type" in keys:
        return None
    return "diffusers" if "_class_name" in keys else "timm" if "pretrained_cfg" in keys else None


def read_checkpoint(weights: Weights, config: dict[str, Any] | None) -> Checkpoint:
    entries: dict[str, Entry] = {}
    rests, values = {}, dict[str, Any]()
    paths = {shard: weights.folder / name for shard, name in zip(weights.shards, weights.files)}
    for shard, path in paths.items():
        if weights.originals:
            tensors, its_values = state_dict.read(path)
            found, rests[shard] = state_dict.entries_of(tensors, shard), state_dict.torch_header()
            values |= its_values
        else:
            require_opening(path, SAFETENSORS_OPENING, "a .safetensors file")
            with open(path, "rb") as file:
                found, rests[shard] = safetensors.read(file, shard)
        for name in sorted(found.keys() & entries.keys()):
            first = paths[entries[name].shard].name
            raise ValueError(f"tensor {name!r:.200} is in both {first} and {path}: expected it once")
        entries |= found
    for name, shard in weights.index_json.get("weight_map", {}).items():
        if name not in values and (name not in entries or entries[name].shard != shard):
            raise ValueError(f"the index puts tensor {name!r:.200} in {paths[shard]}, which does not hold it")
    reader = other_reader(weights.folder / weights.shards[0], config)
    if config and any(name.endswith(".qweight") for name in entries) and not description(config):
        config = config | _older_description(weights.folder)
    return Checkpoint(str(weights.folder), entries, config or {}, rests, reader, values=values)


def _older_description(folder: Path) -> dict[str, Any]:
    """AutoGPTQ and AutoAWQ once kept their settings only in a file of their own."""
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if (folder / name).exists():
            return {KEY: {"quant_method": method} | read_json(folder / name)}
    return {}


def file_inside(folder: Path, name: str) -> str:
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


def read_json(path: Path) -> dict[str, Any]:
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
