"""Converting a file or a folder: read the headers, apply the rules, check everything, and only then write."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext
from pathlib import Path

import rich.progress
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from restride.files import file_formats
from restride.files.applying import Report, report_on
from restride.files.interrupts import Interrupts
from restride.files.protocol import Options
from restride.files.steps import Rule
from restride.files.writer import Progress, write

PathLike = str | os.PathLike[str]


def convert(
    source: PathLike,
    destination: PathLike | Sequence[PathLike],
    *rules: Rule,
    progress: Progress | bool = True,
    overwrite: bool = False,
) -> None:
    """Write a .npy file, a .safetensors file or a Hugging Face folder anew, changed by `restride.rules` in order.

    A list of destinations is for `rules.shard`, and has one for each rank. `progress` is whether to show a bar in a
    terminal, or a function of the bytes written and their total. `overwrite` admits a folder that holds another model.
    """
    for rule in rules:
        if not isinstance(rule, Rule):
            raise TypeError(f"{rule!r:.100} is not a rule: expected each as an argument, such as rules.cast('float16')")
    if isinstance(destination, str | os.PathLike) and any(rule.name == "shard" for rule in rules):
        raise ValueError(f"shard has only the destination {destination}: expected a list, with one for each rank")
    paths = _paths(destination)
    with Interrupts() as interrupts:
        with progress_bar() if progress is True else nullcontext(progress or (lambda done, total: None)) as advance:
            report = convert_path(_path(source), paths, rules, advance, interrupts, Options(overwrite))
        for note in report.notes:
            warnings.warn(note, stacklevel=2)
    interrupts.release(f"The conversion had already finished: {', '.join(paths)} holds the result.")


def _paths(given: object) -> list[str]:
    # A dict or a set has no order of ranks.
    if isinstance(given, str | bytes | os.PathLike | Mapping | Set) or not isinstance(given, Iterable):
        return [_path(given)]
    if not (paths := list(map(_path, given))):
        raise ValueError("the list of destinations is empty: expected one for each rank")
    return paths


def _path(given: object) -> str:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"{given!r:.100} is a {type(given).__name__}: expected a path, or as destination a list of paths"
        )
    return os.fsdecode(given)


def convert_path(
    source: str,
    destinations: Sequence[str],
    rules: Sequence[Rule],
    progress: Progress,
    interrupts: Interrupts,
    options: Options,
) -> Report:
    if len({Path(os.path.realpath(path)) for path in destinations}) < len(destinations):
        raise ValueError(f"{', '.join(destinations)} has one path twice: expected one for each rank")
    plan = file_formats.plan(file_formats.read(source, options), destinations, rules, options)
    with plan.staged() as files:
        write(files, progress)
        interrupts.hold()
    return report_on(plan.results[0])


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Gives the function that moves a bar, which shows only in a terminal or a notebook."""
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = rich.progress.Progress(*columns, console=console, transient=True)
    # Older releases of rich print an empty line even for a bar that is disabled.
    with bar if console.is_terminal or console.is_jupyter else nullcontext():
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
