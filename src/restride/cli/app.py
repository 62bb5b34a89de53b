"""The list of commands."""

import typer

from restride.cli.bench.command import bench
from restride.cli.convert import convert
from restride.cli.executorch import executorch
from restride.cli.explain import explain
from restride.cli.export import export
from restride.cli.info import info
from restride.cli.layout import layout

app = typer.Typer(
    help="Move tensor data at memory speed.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.add_typer(bench, name="bench")
app.command()(convert)
app.command()(executorch)
app.command()(explain)
app.command()(export)
app.command()(info)
app.command()(layout)
