"""Converting a single .npy or .safetensors file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from restride.files import folder, npy, quantization_config, safetensors
from restride.files.applying import Report, Result, apply_rules, lay_out, report_on
from restride.files.atomic import replacing, replacing_in_folders
from restride.files.checkpoint import Checkpoint
from restride.files.destination import is_description, mistral_weights, replaced_weights
from restride.files.folder import CONFIG, MODEL_STEMS
from restride.files.framing import format_suffix, recognise
from restride.files.lazy import Lazy
from restride.files.quantization_config import Config, description
from restride.files.steps import Relayout, Rule
from restride.files.writer import Contents


@contextmanager
def staged_files(
    source: str, destinations: Sequence[str], rules: Sequence[Rule], overwrite: bool
) -> Iterator[tuple[dict[Path, Contents], Report]]:
    """Gives empty files and what to write in each. They move into place if the block succeeds."""
    kind = recognise(source)
    for path in destinations:
        # A file that already has a misleading name may keep it.
        if format_suffix(path) not in (None, kind) and not (os.path.exists(path) and os.path.samefile(source, path)):
            raise ValueError(f"{path} is named for another format: the result of a {kind} file is a {kind} file")
    if kind == ".npy":
        array = _array(source, rules)
        with ExitStack() as stack:
            files = {stack.enter_context(replacing(path)): npy.contents(array) for path in destinations}
            yield files, Report(f"{array.dtype} {array.shape}")
        return
    with open(source, "rb") as file:
        entries, rest = safetensors.read(file, "")
    configs = [_config_beside(Path(path)) for path in destinations]
    config = _source_config(Path(source), configs[0], rules)
    before = Checkpoint(
        source, entries, config, {"": rest}, reader=folder.other_reader(Path(destinations[0]), configs[0])
    )
    ranks = apply_rules(rules, [before], len(destinations))
    results = [lay_out(before, after, beside is not None) for (after,), beside in zip(ranks, configs)]
    with ExitStack() as stack:
        staged = [_stage(stack, source, *each, overwrite) for each in zip(destinations, configs, results)]
        yield {path: contents for files in staged for path, contents in files.items()}, report_on(ranks[0])


def _array(path: str, rules: Sequence[Rule]) -> Lazy:
    with open(path, "rb") as file:
        array = npy.read(file)
    for rule in rules:
        if not isinstance(rule.apply, Relayout) or rule.apply.matches:
            option = "--match" if isinstance(rule.apply, Relayout) else rule.name
            raise ValueError(f"{option} is for the tensors of a checkpoint, and {path} is a .npy file of one array")
        array = rule.apply.of(array, path)
    return array


def _config_beside(path: Path) -> Config | None:
    """The folder's config.json, if loaders take this file for the model that it describes."""
    parsed, config = folder.parse_name(path.name), path.with_name(CONFIG) if path.name else path
    return folder.read_json(config) if parsed and parsed.stem in MODEL_STEMS and config.is_file() else None


def _source_config(source: Path, at_destination: Config | None, rules: Sequence[Rule]) -> Config:
    """How the source is quantised, from its own folder, and which model will load the result, from the other's."""
    own = _config_beside(source) or {}
    if at_destination is not None:
        return quantization_config.with_description(at_destination, description(own))
    # Away from a config.json no loader reads the result, so none limits what may be quantised.
    unused = ("model_type", "architectures") if any(rule.name == "quantize" for rule in rules) else ()
    return {key: value for key, value in own.items() if key not in unused}


def _stage(
    stack: ExitStack, source: str, destination: str, config: Config | None, result: Result, overwrite: bool
) -> dict[Path, Contents]:
    """The file, and a new config.json if the one beside it would misdescribe it."""
    path = Path(destination)
    files, obsolete = {path.name: result.files[""]}, _hiding(source, destination, overwrite)
    if config is not None and description(config) != description(result.config):
        others = [name for name in replaced_weights(path.parent, MODEL_STEMS) if name not in (path.name, *obsolete)]
        if others:
            raise ValueError(f"{path.with_name(CONFIG)} could not describe {others[0]} too: convert the whole folder")
        files[CONFIG] = Contents(folder.encode_json(result.config))
        obsolete += filter(is_description, os.listdir(path.parent))
        result.checkpoint.notes.append(f"{path.with_name(CONFIG)} now describes the result.")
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
