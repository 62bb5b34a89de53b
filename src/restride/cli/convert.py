"""`restride convert`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from restride.arrays.dtypes import to_dtype
from restride.cli.errors import one_line_errors
from restride.cli.options import parse_axes
from restride.files.convert import convert_file
from restride.files.job import Options


def convert(
    input: Annotated[Path, typer.Argument(help="A .npy or .safetensors file.", readable=False)],
    output: Annotated[Path, typer.Argument(help="The file to write, which may be the input.", readable=False)],
    pattern: Annotated[str, typer.Argument(help="An einops pattern, such as 'z y x -> x y z'.")],
    cast_to: Annotated[str | None, typer.Option("--cast", help="The result's type.")] = None,
    dtype: Annotated[str | None, typer.Option(help="The input's type, if the file lacks it, such as bfloat16.")] = None,
    axis: Annotated[list[str] | None, typer.Option(help="The length of an axis, such as p=2. Repeatable.")] = None,
    match: Annotated[
        list[str] | None, typer.Option(help="Change only the tensors named like this, such as '*.weight'. Repeatable.")
    ] = None,
) -> None:
    """Rearrange the arrays in a file, which may be larger than memory."""
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with one_line_errors(), _exiting_on_signals(), bar:
        options = Options(
            pattern,
            tuple(parse_axes(axis).items()),
            None if cast_to is None else to_dtype(cast_to, "--cast"),
            None if dtype is None else to_dtype(dtype, "--dtype"),
            tuple(match or ()),
        )
        task = bar.add_task("", total=None)
        job = convert_file(input, output, options, lambda done, total: bar.update(task, completed=done, total=total))
    if len(job.moves) == 1:
        typer.echo(f"{output}: {job.moves[0].dtype} {job.moves[0].shape}")
    else:
        typer.echo(f"{output}: {job.changed} of {len(job.moves)} tensors changed")


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Let `kill` and a closed terminal unwind as Ctrl-C does, so that the partial file is removed."""
    # One that is ignored, as under nohup, stays so.
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda caught, frame: sys.exit(128 + caught))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
