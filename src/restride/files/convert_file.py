"""A single file of weights as a source, and a .safetensors file as a destination."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from restride.files import folder, quantization_config, safetensors, state_dict
from restride.files.applying import Result, apply_rules, lay_out
from restride.files.atomic import replacing, replacing_in_folders
from restride.files.checkpoint import Checkpoint
from restride.files.destination import is_description, mistral_weights, replaced_weights
from restride.files.folder import CONFIG, MODEL_STEMS
from restride.files.framing import require_named_for
from restride.files.protocol import Options, Plan, Source
from restride.files.quantization_config import Config, description
from restride.files.steps import Rule
from restride.files.writer import Contents


class _Change(NamedTuple):
    """The files to write in the folder of `destination`, and those to remove from it."""

    destination: str
    files: dict[str, Contents]
    obsolete: list[str]


def read(path: str, options: Options) -> Source:
    with open(path, "rb") as file:
        entries, rest = safetensors.read(file, "")
    return Source(path, "safetensors", [Checkpoint(path, entries, _config_beside(Path(path)) or {}, {"": rest})])


def read_pickled(path: str, options: Options) -> Source:
    tensors, values = state_dict.read(Path(path))
    config = _config_beside(Path(path).with_name(folder.as_safetensors(Path(path).name))) or {}
    entries, rests = state_dict.entries_of(tensors, ""), {"": state_dict.torch_header()}
    return Source(path, "torch", [Checkpoint(path, entries, config, rests, values=values)])


def plan(source: Source, destinations: Sequence[str], rules: Sequence[Rule], options: Options) -> Plan:
    if source.format == "folder":
        raise ValueError(f"{destinations[0]!r} is named as a file, and is not a folder: the result of a folder is one")
    if source.format not in ("safetensors", "torch", "distributed"):
        raise ValueError(f"{destinations[0]} is named for another format: {source.format} does not become safetensors")
    for path in destinations if source.format == "torch" else ():
        if os.path.exists(path) and os.path.samefile(source.path, path):
            raise ValueError(f"{path} would no longer load in torch: expected a new name, such as model.safetensors")
    require_named_for(".safetensors", source.path, destinations)
    configs, (before,) = [_config_beside(Path(path)) for path in destinations], source.checkpoints
    config = _source_config(before.config, configs[0], rules)
    before = replace(before, config=config, reader=folder.other_reader(Path(destinations[0]), configs[0]))
    ranks = apply_rules(rules, [before], len(destinations))
    results = [lay_out(before, after, beside is not None) for (after,), beside in zip(ranks, configs)]
    if source.format != "safetensors" and not results[0].stored:
        raise ValueError(f"the result of {source.path} would have no tensors: expected at least one")
    changes = [_change(source.path, *each, options.overwrite) for each in zip(destinations, configs, results)]

    @contextmanager
    def staged() -> Iterator[dict[Path, Contents]]:
        with ExitStack() as stack:
            yield {path: contents for change in changes for path, contents in _stage(stack, *change).items()}

    files = [contents for change in changes for contents in change.files.values()]
    return Plan(ranks, sum(len(each.header) + each.data_bytes for each in files), staged)


def _config_beside(path: Path) -> Config | None:
    """The folder's config.json, if loaders take this file for the model that it describes."""
    parsed, config = folder.parse_name(path.name), path.with_name(CONFIG) if path.name else path
    return folder.read_json(config) if parsed and parsed.stem in MODEL_STEMS and config.is_file() else None


def _source_config(own: Config, at_destination: Config | None, rules: Sequence[Rule]) -> Config:
    """How the source is quantised, from its own folder, and which model will load the result, from the other's."""
    if at_destination is not None:
        return quantization_config.with_description(at_destination, description(own))
    # Away from a config.json no loader reads the result, so none limits what may be quantised.
    unused = ("model_type", "architectures") if any(rule.name == "quantize" for rule in rules) else ()
    return {key: value for key, value in own.items() if key not in unused}


def _change(source: str, destination: str, config: Config | None, result: Result, overwrite: bool) -> _Change:
    """The file, and a new config.json if the one beside it would misdescribe it."""
    path = Path(destination)
    (contents,) = result.files.values()
    files, obsolete = {path.name: contents}, _hiding(source, destination, overwrite)
    if config is not None and description(config) != description(result.config):
        others = [name for name in replaced_weights(path.parent, MODEL_STEMS) if name not in (path.name, *obsolete)]
        if others:
            raise ValueError(f"{path.with_name(CONFIG)} could not describe {others[0]} too: convert the whole folder")
        files[CONFIG] = Contents(folder.encode_json(result.config))
        obsolete += filter(is_description, os.listdir(path.parent))
        result.checkpoint.notes.append(f"{path.with_name(CONFIG)} now describes the result.")
    return _Change(destination, files, obsolete)


def _stage(stack: ExitStack, destination: str, files: dict[str, Contents], obsolete: list[str]) -> dict[Path, Contents]:
    path = Path(destination)
    if len(files) == 1 and not obsolete:
        return {stack.enter_context(replacing(destination)): files[path.name]}
    stages = stack.enter_context(replacing_in_folders({path.parent: list(files)}, {path.parent: obsolete}))
    return {stages[path.parent] / name: contents for name, contents in files.items()}


def _hiding(source: str, destination: str, overwrite: bool) -> list[str]:
    """The files that a loader would take in place of this one: an index of earlier shards, or Mistral's own copy."""
    path, parsed = Path(destination), folder.parse_name(os.path.basename(destination))
    if parsed is None or parsed.is_index or parsed.is_numbered:
        return []
    names = folder.weight_names(path.parent)
    indexes = [name for name, found in names.items() if found == parsed._replace(is_index=True)]
    hiding = mistral_weights(list(names)) if parsed.stem in MODEL_STEMS else []
    if indexes and path.name not in folder.read_index(path.parent, indexes[0]).shards:
        earlier = replaced_weights(path.parent, [parsed.stem])
        hiding += [name for name in earlier if name not in names or names[name].variant == parsed.variant]
    if hiding and (
        not overwrite
        or Path(source).resolve() in [(path.parent / name).resolve() for name in hiding if name != path.name]
    ):
        raise ValueError(
            f"{path.parent / hiding[-1]} is part of another copy of a model, which would be loaded in place of the "
            "result: expected another destination, or --overwrite if the input is not part of that copy"
        )
    return hiding
