"""The `restride` command."""

import io
import sys
from typing import Any

import typer
from typer.core import TyperGroup

from restride.cli import convert, describe, export, inspect
from restride.cli.bench import command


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
app.add_typer(command.bench, name="bench")
app.command()(convert.convert)
app.command()(export.executorch)
app.command()(describe.explain)
app.command()(export.export)
app.command()(describe.info)
app.command()(inspect.inspect)
app.command()(describe.layout)
