"""The `restride` command."""

import io
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

import typer
from typer.core import TyperGroup

from restride.locks import import_late

# The module of each command. Only the one that is run is imported.
_MODULES = {
    "convert": "convert",
    "executorch": "export",
    "explain": "describe",
    "export": "export",
    "info": "describe",
    "inspect": "inspect",
    "layout": "describe",
    "bench": "bench.command",
}


class _CommandsOnDemand(Mapping[str, Any]):
    def __getitem__(self, name: str) -> Any:
        found = getattr(import_late(f"restride.cli.{_MODULES[name]}"), name)
        holder = typer.Typer(add_completion=False)
        if isinstance(found, typer.Typer):
            holder.add_typer(found, name=name)
        else:
            holder.command()(found)
        return typer.main.get_group(holder).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


class _Commands(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = cast(Any, _CommandsOnDemand())

    def main(self, *arguments: Any, **options: Any) -> Any:
        # A pipe may have an encoding that lacks the letters of a file's name, as it usually has on Windows.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # On Windows, typer would replace a quoted `--match "*"` with the names of files.
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _restride() -> None:
    """Move tensor data at memory speed."""
