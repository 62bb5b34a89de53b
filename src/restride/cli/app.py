"""The list of commands."""

import io
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from restride.cli.bench.command import bench
from restride.cli.convert import convert
from restride.cli.executorch import executorch
from restride.cli.explain import explain
from restride.cli.export import export
from restride.cli.info import info
from restride.cli.layout import layout


class _Commands(TyperGroup):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # A pipe may have an encoding that lacks the letters of a file's name, as it usually has on Windows.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # On Windows, typer would replace a quoted `--match "*"` with the names of files.
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)


app = typer.Typer(
    cls=_Commands,
    help="Move tensor data at memory speed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(bench, name="bench")
app.command()(convert)
app.command()(executorch)
app.command()(explain)
app.command()(export)
app.command()(info)
app.command()(layout)
