"""Converting a file or a folder: read the headers, apply the rules, check everything, and only then write."""

import operator
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from rich.filesize import decimal

from restride.arrays.dtypes import to_dtype
from restride.files import file_formats
from restride.files.arguments import PathLike, paths_of, require_rules
from restride.files.interrupts import Interrupts
from restride.files.protocol import Options
from restride.files.steps import Rule
from restride.files.summary import Summary, summarise
from restride.files.writer import Contents, Progress, write
from restride.ops.arguments import integers


class _Rehearsed(Exception):
    """Makes a dry run take back the empty files that it has staged."""


def convert(
    source: PathLike | Sequence[PathLike],
    destination: PathLike | Sequence[PathLike],
    *rules: Rule,
    progress: Progress | bool = True,
    overwrite: bool = False,
    executor: Executor | None = None,
    chunks: Sequence[int] | None = None,
    compression: str | None = None,
    zarr_format: int | None = None,
    match: str | Sequence[str] = (),
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    offset: int = 0,
) -> None:
    """Write a file or a folder of tensors anew, changed by `restride.rules` in order.

    A list of sources is for `rules.merge`, and one of destinations for `rules.shard`. Each has a path for each rank.
    `progress` is whether to show a bar in a terminal, or a function of the bytes written and their total. `overwrite`
    admits a folder that holds another model. An `executor` does the work, on workers that share the file system.

    `chunks`, `compression` and `zarr_format` say how HDF5 or zarr stores the result. `match` picks the arrays for the
    first two, or the one array for a .npy file. `shape`, `dtype` and `offset` describe a source of raw bytes.
    """
    require_rules(rules)
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(f"{executor!r:.100} is not a concurrent.futures.Executor: for Dask, give client.get_executor()")
    if not isinstance(compression, str | None):
        raise TypeError(f"compression={compression!r:.100} is not a name: expected one such as 'zstd' or 'none'")
    if dtype is not None and shape is None:
        raise ValueError("dtype= is for raw input, and needs shape=: rules.cast changes the result's type")
    options = Options(
        overwrite,
        None if chunks is None else tuple(integers(chunks, "chunks")),
        compression,
        zarr_format,
        (match,) if isinstance(match, str) else tuple(match),
        None if shape is None else tuple(integers(shape, "shape")),
        None if dtype is None else to_dtype(dtype),
        operator.index(offset),
    )
    sources, paths = paths_of(source, "source", rules, "merge"), paths_of(destination, "destination", rules, "shard")
    with Interrupts() as interrupts:
        with progress_bar() if progress is True else nullcontext(progress or (lambda done, total: None)) as advance:
            summary = convert_path(sources, paths, rules, advance, interrupts, options, executor)
        for note in summary.notes:
            warnings.warn(note, stacklevel=2)
    interrupts.release(f"The conversion had already finished: {', '.join(paths)} holds the result.")


def convert_path(
    sources: Sequence[str],
    destinations: Sequence[str],
    rules: Sequence[Rule],
    progress: Progress,
    interrupts: Interrupts,
    options: Options,
    executor: Executor | None = None,
) -> Summary:
    source = file_formats.read_ranks(sources, options)
    plan = file_formats.plan(source, destinations, rules, options)
    summary = summarise(source, plan)
    with plan.staged() as files:
        write(files, progress, executor)
        interrupts.hold()
    return summary


def rehearse(path: str, destination: str, rules: Sequence[Rule], options: Options) -> Summary:
    """Make every check of `convert_path` that needs no data, and leave nothing behind."""
    source = file_formats.read(path, options)
    plan = file_formats.plan(source, [destination], rules, options)
    with suppress(_Rehearsed), plan.staged() as files:
        # Only a library that compresses can do with less than the plan's size.
        plain = [file for file, contents in files.items() if isinstance(contents, Contents)]
        if plain and (free := shutil.disk_usage(plain[0].parent).free) < plan.nbytes:
            raise ValueError(f"{destination} needs {decimal(plan.nbytes)}, and its disk has {decimal(free)} free")
        raise _Rehearsed
    return summarise(source, plan)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Gives the function that moves a bar, which shows only in a terminal or a notebook."""
    if not (sys.stderr and sys.stderr.isatty()) and "ipykernel" not in sys.modules:
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = progress.BarColumn, progress.DownloadColumn, progress.TransferSpeedColumn, progress.TimeRemainingColumn
    bar = progress.Progress(*(column() for column in columns), console=console, transient=True)
    # Older releases of rich print an empty line even for a bar that is disabled.
    with bar if console.is_terminal or console.is_jupyter else nullcontext():
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
