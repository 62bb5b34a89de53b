"""Converting a single .npy or .safetensors file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from restride.files import folder, npy, quantization_config, safetensors
from restride.files.applying import Report, Result, apply_rules, lay_out, report_on
from restride.files.atomic import replacing, replacing_in_folders
from restride.files.checkpoint import Checkpoint
from restride.files.destination import replaced_weights
from restride.files.folder import CONFIG, MODEL_STEMS
from restride.files.framing import format_suffix, recognise
from restride.files.lazy import Lazy
from restride.files.quantization_config import KEY, Config, description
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
        contents, report = [npy.contents(array)] * len(destinations), Report(f"{array.dtype} {array.shape}")
    else:
        with open(source, "rb") as file:
            entries, rest = safetensors.read(file, "")
        before = Checkpoint(source, entries, _facts_from_folder(Path(source)), {"": rest})
        results = [lay_out(before, after, False) for (after,) in apply_rules(rules, [before], len(destinations))]
        for path, result in zip(destinations, results):
            _check_folder_config(Path(path), result)
        contents, report = [result.files[""] for result in results], report_on([results[0].checkpoint])
    with ExitStack() as stack:
        yield {_stage(stack, source, path, overwrite): each for path, each in zip(destinations, contents)}, report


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


def _facts_from_folder(path: Path) -> Config:
    """A file of a quantised model cannot be read without the block in its config.json."""
    config = _config_beside(path) or {}
    return {KEY: description(config), "dtype": quantization_config.model_dtype(config)} if description(config) else {}


def _check_folder_config(path: Path, result: Result) -> None:
    if not result.is_described_anew or (config := _config_beside(path)) is None:
        return
    if description(config):
        raise ValueError(f"{path.with_name(CONFIG)} would no longer describe {path}: convert the whole folder")
    if result.checkpoint.quantized:
        result.checkpoint.notes.append(
            f"Loaders need a {KEY} in {path.with_name(CONFIG)}. Converting the folder adds it."
        )


def _stage(stack: ExitStack, source: str, destination: str, overwrite: bool) -> Path:
    """An index of earlier shards would be loaded in place of a single file with the same stem, so it has to go."""
    path = Path(destination)
    parsed, names = folder.parse_name(os.path.basename(destination)), folder.weight_names(path.parent)
    indexes = [name for name, found in names.items() if parsed and found == parsed._replace(is_index=True)]
    if not (parsed and indexes) or parsed.is_index or path.name in folder.read_index(path.parent, indexes[0]).shards:
        return stack.enter_context(replacing(destination))
    earlier = replaced_weights(path.parent, [parsed.stem])
    earlier = [name for name in earlier if name not in names or names[name].variant == parsed.variant]
    if not overwrite or Path(source).resolve() in [(path.parent / name).resolve() for name in earlier]:
        raise ValueError(
            f"{path.with_name(indexes[0])} belongs to another model, which would be loaded in place of the result: "
            "expected another destination, or --overwrite if the input is not part of that model"
        )
    stages = stack.enter_context(replacing_in_folders({path.parent: [path.name]}, {path.parent: earlier}))
    return stages[path.parent] / path.name
