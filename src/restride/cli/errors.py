"""Refusals as one line on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        typer.echo(f"error: {error}: install the extra that this command needs (see the README)", err=True)
        raise typer.Exit(1) from None
    except (ValueError, TypeError, IndexError, OSError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
