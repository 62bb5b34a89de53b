"""A destination that exists: what would be lost in it, and which of its files would hide or belie the result."""

import filecmp
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from restride.files import blocks, conventions, folder, lazy
from restride.files.applying import Result
from restride.files.blocks import Quantized, Tensor
from restride.files.checkpoint import Checkpoint
from restride.files.folder import MISTRAL_STEM, PIPELINE_INDEX, Weights
from restride.files.lazy import Lazy
from restride.files.tiles import dense
from restride.formats import FLOAT32

# Files beside config.json that say how a checkpoint is quantised, such as hf_quant_config.json, which vLLM reads.
_DESCRIPTION = re.compile(r"\w*(quant|angelslim)\w*\.(json|ya?ml)|recipe\.ya?ml", re.IGNORECASE)
_OTHER_WEIGHTS = re.compile(
    r"\.(safetensors|pt|pth|ckpt|onnx|gguf|h5|keras|tflite|nemo|msgpack)$|(model|weights).*\.(bin|npz)"
)


def is_description(name: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(name))


def holds_weights(name: str) -> bool:
    return bool(_OTHER_WEIGHTS.search(Path(name).name))


def is_copy(path: Path, original: Path) -> bool:
    return original.is_file() and filecmp.cmp(path, original, shallow=False)


def replaced_weights(destination: Path, stems: Collection[str]) -> list[str]:
    """The files of an earlier checkpoint with one of these stems, which a loader might take in place of new ones."""
    names = {name: parsed for name, parsed in folder.weight_names(destination).items() if parsed.stem in stems}
    listed = []
    for name in (name for name, parsed in names.items() if parsed.is_index):
        with suppress(ValueError):
            listed += [shard for shard in folder.read_index(destination, name).shards if holds_weights(shard)]
    return list(dict.fromkeys([*names, *listed]))


def mistral_weights(names: Collection[str]) -> list[str]:
    """The files of Mistral's own format among relative paths, with the params.json that describes them."""
    found = [name for name in names if re.fullmatch(rf"{MISTRAL_STEM}.*\.safetensors(\.index\.json)?", Path(name).name)]
    described = {Path(name).with_name("params.json").as_posix() for name in found}
    return [*found, *sorted(described.intersection(names))]


def other_model_in(
    destination: Path, source: Path, made: Sequence[tuple[Checkpoint, Result]], removed: Collection[str]
) -> str | None:
    """A file of `destination` with weights that converting `source` cannot make again.

    `made` has each of the source's checkpoints and its result, and `removed` the files that would go. Two fine-tunes of
    one model have the same headers, so the values are compared.
    """
    names = sorted(os.listdir(destination)) if destination.is_dir() else []
    try:
        found = folder.all_weights(destination)
    except ValueError:
        return next(iter(folder.weight_names(destination)))
    remade = set()
    for _, result in made:
        # Files with names of their own are one checkpoint together.
        files = [name for name, contents in result.files.items() if contents.tensors]
        if len([weights for weights in found if set(weights.shards) <= set(files)]) > 1:
            found = [weights for weights in found if not set(weights.shards) <= set(files)]
            found.append(Weights(destination, "", [name for name in files if name in names], None, {}))
    for weights in found:
        if any(_is_made_from(weights, *each) for each in made):
            remade.update(weights.files)
    # Beside weights that came from this source, the rest is the user's own, and stays unless the result replaces it.
    written = {name for _, result in made for name in result.files}
    replaced = [name for name in names if name in removed or name in written or written.isdisjoint(remade)]
    for name in (name for name in replaced if (holds_weights(name) or name == PIPELINE_INDEX) and name not in remade):
        if not is_copy(destination / name, source / name):
            return name
    return None


def _is_made_from(weights: Weights, source: Checkpoint, result: Result) -> bool:
    """Whether these weights are the result, or the source in another type or format."""
    with suppress(ValueError, TypeError):
        theirs = folder.read_checkpoint(weights, folder.read_config(weights))
        if theirs.entries.keys() == result.stored.keys():
            pairs = [(entry.tensor, result.stored[name].tensor) for name, entry in theirs.entries.items()]
            if all(_is_version_of(*pair) for pair in pairs):
                return True
        source = replace(source, entries=dict(source.entries))
        for checkpoint in (theirs, source):
            conventions.pair_up(checkpoint, None)
        for ours in (source, result.checkpoint):
            if theirs.entries.keys() <= ours.entries.keys() and all(
                _is_version_of(entry.tensor, ours.entries[name].tensor) for name, entry in theirs.entries.items()
            ):
                return True
    return False


def _is_version_of(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.shape != ours.shape:
        return False
    if isinstance(theirs, Lazy):
        values = blocks.dequantized(ours, theirs.dtype, "") if isinstance(ours, Quantized) else ours
        return _has_same_bits(theirs, lazy.converted(values, theirs.dtype, ""))
    if not (isinstance(ours, Quantized) and ours.scheme == theirs.scheme):
        values = blocks.dequantized(ours, FLOAT32, "") if isinstance(ours, Quantized) else ours
        ours = blocks.quantized(values, theirs.scheme, theirs.is_transposed, "", theirs.global_scale)
    if theirs.scheme.is_in_words:
        ours = blocks.with_scale_dtype(ours, theirs.scale.dtype, "")
    return _has_same_bits(theirs.scale, ours.scale) and _has_same_bits(theirs.data, ours.data)


def _has_same_bits(theirs: Lazy, ours: Lazy) -> bool:
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    pairs = lazy.arrays_of(theirs, ours)
    return all(np.array_equal(dense(one).view(np.uint8), dense(other).view(np.uint8)) for one, other in pairs)
