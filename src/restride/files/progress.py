"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

from restride.files import writer


@contextmanager
def progress_bar() -> Iterator[writer.Progress]:
    """Gives the function that moves a bar, which shows only in a terminal or a notebook."""
    console = Console(stderr=True)
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    # Older releases of rich print an empty line even for a bar that is disabled.
    with bar if console.is_terminal or console.is_jupyter else nullcontext():
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
