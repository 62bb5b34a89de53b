"""Converting a file or a folder: read the headers, apply the rules, check everything, and only then write."""

import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from restride.files import conventions, npy, quantization_config, safetensors
from restride.files.applying import Report, apply_rules, report_on
from restride.files.atomic import replacing
from restride.files.checkpoint import Checkpoint
from restride.files.convert_folder import convert_folder
from restride.files.folder import read_folder
from restride.files.framing import FILE_SUFFIXES, recognise
from restride.files.lazy import Lazy
from restride.files.progress import progress_bar
from restride.files.steps import Relayout, Rule
from restride.files.writer import Contents, Progress, write

PathLike = str | os.PathLike[str]


def convert(
    source: PathLike, destination: PathLike | Sequence[PathLike], *rules: Rule, progress: Progress | bool = True
) -> None:
    """Write a .npy file, a .safetensors file or a Hugging Face folder anew, changed by `restride.rules` in order.

    A list of destinations is for `rules.shard`, and has one for each rank. `progress` is whether to show a bar in a
    terminal, or a function of the bytes written and their total.
    """
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"{rule!r:.100} is not a rule: expected each as an argument, such as rules.cast('float16')")
    destinations = [destination] if isinstance(destination, str | os.PathLike) else list(destination)
    if not destinations:
        raise ValueError("the list of destinations is empty: expected one for each rank")
    if isinstance(destination, str | os.PathLike) and any(rule.name == "shard" for rule in rules):
        raise ValueError(f"shard has only the destination {destination}: expected a list, with one for each rank")
    with progress_bar() if progress is True else nullcontext(progress or (lambda done, total: None)) as advance:
        report = convert_path(os.fspath(source), [os.fspath(path) for path in destinations], rules, advance)
    for note in report.notes:
        warnings.warn(note, stacklevel=2)


def convert_path(source: str, destinations: Sequence[str], rules: Sequence[Rule], progress: Progress) -> Report:
    if len({Path(os.path.realpath(path)) for path in destinations}) < len(destinations):
        raise ValueError(f"{', '.join(destinations)} has one path twice: expected one for each rank")
    if os.path.isdir(source):
        return convert_folder(read_folder(Path(source)), destinations, rules, progress)
    kind = recognise(source)
    for path in destinations:
        if Path(path).suffix.lower() in FILE_SUFFIXES - {kind}:
            raise ValueError(f"{path} is named for another format: the result of a {kind} file is a {kind} file")
    if kind == ".npy":
        array = _array(source, rules)
        results, report = [npy.contents(array)] * len(destinations), Report(f"{array.dtype} {array.shape}")
    else:
        results, report = _safetensors_files(source, len(destinations), rules)
    with ExitStack() as stack:
        write({stack.enter_context(replacing(path)): result for path, result in zip(destinations, results)}, progress)
    return report


def _array(path: str, rules: Sequence[Rule]) -> Lazy:
    with open(path, "rb") as file:
        array = npy.read(file)
    for rule in rules:
        if not isinstance(rule.apply, Relayout) or rule.apply.matches:
            option = "--match" if isinstance(rule.apply, Relayout) else rule.name
            raise ValueError(f"{option} is for the tensors of a checkpoint, and {path} is a .npy file of one array")
        array = rule.apply.of(array, path)
    return array


def _safetensors_files(path: str, ranks: int, rules: Sequence[Rule]) -> tuple[list[Contents], Report]:
    with open(path, "rb") as file:
        entries, rest = safetensors.read(file, "")
    before, results = Checkpoint(path, entries, quantization_config.from_metadata(rest)), []
    for after in (checkpoints := apply_rules(rules, before, ranks)):
        config = quantization_config.updated(before, after)
        results.append(
            safetensors.contents(
                conventions.taken_apart(after), quantization_config.in_metadata(rest, before.config, config)
            )
        )
    return results, report_on(checkpoints[0])
