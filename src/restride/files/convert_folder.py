"""A Hugging Face folder as a source and as a destination."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from restride.files import folder, quantization_config
from restride.files.applying import Result, apply_rules, lay_out
from restride.files.atomic import replacing_in_folders
from restride.files.checkpoint import Checkpoint
from restride.files.destination import (
    holds_weights,
    is_copy,
    is_description,
    mistral_weights,
    other_model_in,
    replaced_weights,
)
from restride.files.folder import ADAPTER_STEM, CONFIG, MISTRAL_STEM, MODEL_STEMS, Weights, encode_json
from restride.files.framing import format_suffix
from restride.files.lazy import InputFile, Stored
from restride.files.protocol import Options, Plan, Source
from restride.files.steps import Rule
from restride.files.writer import Contents


class _Model(NamedTuple):
    """One of the folder's checkpoints. `prefix` is the subfolder that holds it, such as "unet/", or is empty."""

    prefix: str
    weights: Weights
    before: Checkpoint
    result: Result


def read(path: str, options: Options) -> Source:
    """The `details` are the `Weights` of each checkpoint."""
    found = folder.checkpoints_in(Path(path))
    return Source(path, "folder", [folder.read_checkpoint(each, folder.read_config(each)) for each in found], found)


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    root = Path(source.path)
    paths = [_destination_folder(root, path) for path in destinations]
    if source.format == "distributed" and root.resolve() in map(Path.resolve, paths):
        raise ValueError(f"{root} holds the ranks' files, which training resumes from: expected another destination")
    names = [path.relative_to(root).as_posix() for path in folder.files_in(root, {*map(Path.resolve, paths)})]
    ranks, files, obsolete = apply_rules(rules, source.checkpoints, len(paths)), {}, {}
    for path, checkpoints in zip(paths, ranks):
        models = [
            _Model(_prefix(root, weights), weights, before, lay_out(before, after, folder.has_config(weights)))
            for weights, before, after in zip(source.details, source.checkpoints, checkpoints)
        ]
        files[path], obsolete[path] = _changes(root, names, models, path, options.overwrite)

    @contextmanager
    def staged() -> Iterator[dict[Path, Contents]]:
        with replacing_in_folders({path: list(files[path]) for path in paths}, obsolete) as stages:
            yield {stages[path] / name: contents for path in paths for name, contents in files[path].items()}

    nbytes = sum(len(each.header) + each.data_bytes for path in paths for each in files[path].values())
    return Plan(ranks, nbytes, staged)


def _prefix(source: Path, weights: Weights) -> str:
    return "" if weights.folder == source else f"{weights.folder.name}/"


def _destination_folder(source: Path, path: str) -> Path:
    if os.path.isdir(path) and os.path.samefile(source, path):
        return Path(path)
    if suffix := format_suffix(path):
        raise ValueError(
            f"{path!r} is named as {suffix}, which is not a folder of a model: the result of a folder is one"
        )
    if not os.path.isdir(path) and (not path or os.path.lexists(Path(path))):
        raise ValueError(f"{path!r} is not a folder: the result of a folder is a folder")
    return Path(path)


def _changes(
    source: Path, names: Sequence[str], models: Sequence[_Model], destination: Path, overwrite: bool
) -> tuple[dict[str, Contents], list[str]]:
    """The files to write in one destination, and those to remove from it."""
    notes, files = models[0].result.checkpoint.notes, _model_files(models)
    converted = [model.prefix + name for model in models for name in model.weights.files]
    others = sorted(set(names) - {*converted, *files})
    rivals = _rivals(source, others, models)
    outdated = _outdated_descriptions(others, models)
    if destination.resolve() == source.resolve():
        is_indexed = all(model.weights.index_name for model in models)
        hiding = mistral_weights(rivals) + [name for name in rivals if name.endswith(".safetensors") and not is_indexed]
        if hiding and not overwrite:
            raise ValueError(
                f"{source / hiding[0]} is another copy of the weights, which vLLM would load in place of the result: "
                "expected another destination, or --overwrite to remove it"
            )
        # Loaders prefer safetensors, so torch's files can stay.
        originals = [model.prefix + name for model in models for name in model.weights.originals]
        obsolete = [name for name in (*converted, *outdated, *hiding) if name not in originals]
        kept = [name for name in (*originals, *others) if name not in hiding]
    else:
        kept = [name for name in others if name not in (*rivals, *outdated)]
        if models[0].weights.stem == ADAPTER_STEM and (destination / CONFIG).exists():
            # The config.json there is the base model's.
            kept = [name for name in kept if name != CONFIG]
        files = {name: _copy_of(source / name) for name in kept} | files
        obsolete = _obsolete(destination, models, files, overwrite) + rivals
        _require_source_untouched(source, names, destination, [*files, *obsolete])
        if not overwrite:
            _require_no_other_model(source, others, models, destination, obsolete)
        present = sorted(os.listdir(destination)) if destination.is_dir() else []
        if remaining := [name for name in present if holds_weights(name) and name not in {*files, *obsolete}]:
            notes.append(f"{destination} still holds other weights: {len(remaining)} files, such as {remaining[0]}.")
        if rivals:
            notes.append(f"Other copies of the weights are left out: {len(rivals)} files, such as {rivals[0]}.")
    if unchanged := list(filter(holds_weights, kept)):
        notes.append(f"Other files of weights are unchanged: {len(unchanged)}, such as {unchanged[0]}.")
    return files, obsolete


def _require_no_other_model(
    source: Path, others: Sequence[str], models: Sequence[_Model], destination: Path, obsolete: Sequence[str]
) -> None:
    found = [name for name in others if holds_weights(name) and (destination / name).is_file()]
    found = [name for name in found if not is_copy(destination / name, source / name)]
    for prefix in dict.fromkeys(["", *(model.prefix for model in models)]):
        made = [(model.before, model.result) for model in models if model.prefix == prefix]
        removed = [name.removeprefix(prefix) for name in obsolete if name.startswith(prefix)]
        if found or (name := other_model_in(destination / prefix, source / prefix, made, removed)):
            path = destination / (found[0] if found else f"{prefix}{name}")
            raise ValueError(f"{path} belongs to another model: expected a new folder, or --overwrite")


def _model_files(models: Sequence[_Model]) -> dict[str, Contents]:
    files: dict[str, Contents] = {}
    # Variants share the config of the main checkpoint, which comes first.
    configs: dict[str, quantization_config.Config] = {}
    for prefix, weights, before, result in models:
        if not result.stored:
            raise ValueError(f"the result of {weights.folder} would have no tensors: expected at least one")
        files |= {prefix + shard: contents for shard, contents in result.files.items() if contents.tensors}
        if weights.index_name:
            files[prefix + weights.index_name] = Contents(encode_json(_index(weights, before, result)))
        if result.has_config_file:
            config = configs.setdefault(prefix, result.config)
            if quantization_config.description(config) != quantization_config.description(result.config):
                raise ValueError(f"{weights.folder / weights.files[0]} would not fit the {CONFIG} of its other variant")
            if config != before.config:
                files[prefix + CONFIG] = Contents(encode_json(config))
    return files


def _index(weights: Weights, before: Checkpoint, result: Result) -> dict[str, object]:
    former = weights.index_json.get("metadata")
    outdated = quantization_config.METADATA_KEYS * result.is_described_anew
    metadata = {key: value for key, value in former.items() if key not in outdated} if isinstance(former, dict) else {}
    metadata["total_size"] = sum(contents.data_bytes for contents in result.files.values())
    if "total_parameters" in metadata and _parameters(result.checkpoint) != _parameters(before):
        metadata["total_parameters"] = _parameters(result.checkpoint)
    weight_map = {name: result.stored[name].shard for name in sorted(result.stored)}
    return weights.index_json | {"metadata": metadata, "weight_map": weight_map}


def _parameters(checkpoint: Checkpoint) -> int:
    return sum(math.prod(entry.tensor.shape) for entry in checkpoint.entries.values())


def _rivals(source: Path, others: Sequence[str], models: Sequence[_Model]) -> list[str]:
    """The source's other copies of weights that have changed, if a loader could take them for the result's."""
    found = []
    for prefix, weights, before, result in models:
        entries = result.checkpoint.entries
        if entries.keys() == before.entries.keys() and not any(entry.is_changed for entry in entries.values()):
            continue
        inside = [name for name in others if name.startswith(prefix)]
        found += mistral_weights(inside) if weights.stem != MISTRAL_STEM else []
        for name in (name for name in inside if "/" not in name.removeprefix(prefix)):
            # With a new quantization_config, config.json no longer describes a pickled copy.
            is_pickled = result.is_described_anew and name.removeprefix(prefix).startswith("pytorch_model")
            if is_pickled or _shares_a_tensor(source / name, before):
                found.append(name)
    return list(dict.fromkeys(found))


def _shares_a_tensor(path: Path, checkpoint: Checkpoint) -> bool:
    """Without an index, vLLM reads every .safetensors file in the folder."""
    with suppress(ValueError):
        if path.suffix == ".safetensors":
            theirs = folder.read_checkpoint(Weights(path.parent, "", [path.name], None, {}), None)
            return not theirs.entries.keys().isdisjoint(checkpoint.entries)
    return False


def _outdated_descriptions(others: Sequence[str], models: Sequence[_Model]) -> list[str]:
    found = []
    for prefix, weights, before, result in (model for model in models if model.result.is_described_anew):
        names = [name for name in others if name.startswith(prefix) and is_description(name.removeprefix(prefix))]
        has_former = any(tensor.source_scale_shape is not None for tensor in result.checkpoint.quantized.values())
        if names and has_former and not quantization_config.description(before.config):
            raise ValueError(f"{weights.folder / Path(names[0]).name} would describe other layers: dequantize them all")
        found += names
    return found


def _obsolete(destination: Path, models: Sequence[_Model], files: dict[str, Contents], overwrite: bool) -> list[str]:
    """What the result replaces under other names: earlier shards, indexes and variants, and what described them."""
    found = []
    for prefix, weights, before, result in models:
        path, is_model = destination / prefix, weights.stem != ADAPTER_STEM
        present = sorted(os.listdir(path)) if path.is_dir() else []
        # A new config.json would describe the earlier model's files, whatever the result's are called.
        has_config = is_model and prefix + CONFIG in files
        names = replaced_weights(path, [weights.stem, *MODEL_STEMS * has_config])
        if weights.stem in MODEL_STEMS:
            names += [*mistral_weights(present), *filter(is_description, present)]
            names += [name for name in present if overwrite and _shares_a_tensor(path / name, before)]
            if CONFIG in present and not has_config and (result.checkpoint.quantized or _is_quantized(path / CONFIG)):
                if not overwrite:
                    raise ValueError(
                        f"{path / CONFIG} would misdescribe the result: expected a new folder, or --overwrite"
                    )
                names.append(CONFIG)
        found += [prefix + name for name in names if prefix + name not in files]
    return found


def _is_quantized(config: Path) -> bool:
    return bool(quantization_config.description(folder.read_json(config)))


def _copy_of(path: Path) -> Contents:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
    return Contents(b"", [Stored(InputFile.of(str(path), status), 0, [status.st_size], np.dtype(np.uint8))])


def _require_source_untouched(source: Path, names: Sequence[str], destination: Path, replaced: Sequence[str]) -> None:
    """One folder may lie inside the other, or hold links into it."""
    sources = {(source / name).resolve() for name in names}
    for path in (destination / name for name in replaced):
        if path.parent.resolve() / path.name in sources:
            raise ValueError(f"{path} is also a file of {source}, and would be lost: expected another destination")
