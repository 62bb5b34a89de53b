"""`restride layout`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from restride.cli.errors import one_line_errors
from restride.layout import Layout, drawing


def layout(
    text: Annotated[str, typer.Argument(metavar="LAYOUT", help='Such as "(4,8):(8,1)" or "Sw<2,0,3> o (4,8):(8,1)".')],
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the drawing to this SVG file.")] = None,
    banks: Annotated[
        int | None, typer.Option(metavar="BITS", help="Colour by shared-memory bank, for elements of so many bits.")
    ] = None,
) -> None:
    """Draw the offsets of a layout as a coloured grid, with mode 0 down and the other modes across."""
    with one_line_errors():
        parsed = Layout.parse(text)
        if svg is not None:
            svg.write_text(drawing.svg(parsed, banks), encoding="utf-8")
            return
        console = Console()
        grid = drawing.terminal_text(parsed, console.width, banks)
    console.print(grid, soft_wrap=True)
