"""What the commands share: parsing option values, and printing a refusal as one line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

_MAX_DIGITS = 18

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]


def parse_integers(text: str, option: str) -> tuple[int, ...]:
    """Integers between commas, spaces or x's, in brackets or not."""
    parts = re.findall(r"[^\s,x]+", text.strip().lower().strip("()[]"))
    if not all(re.fullmatch(rf"[+-]?\d{{1,{_MAX_DIGITS}}}", part) for part in parts):
        raise ValueError(f"{option} {text!r} is not a list of integers: expected one such as 2,0,1")
    return tuple(map(int, parts))


def parse_axes(assignments: list[str] | None) -> dict[str, int]:
    """The `--axis name=length` options."""
    lengths: dict[str, int] = {}
    for assignment in assignments or []:
        match = re.fullmatch(rf"\s*(\w+)\s*=\s*(\d{{1,{_MAX_DIGITS}}})\s*", assignment)
        if not match:
            raise ValueError(f"--axis {assignment!r} is not an axis and its length: expected one such as p=2")
        if lengths.setdefault(match[1], int(match[2])) != int(match[2]):
            raise ValueError(f"--axis gives {match[1]} two lengths: expected one")
    return lengths


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        # One of restride's own has no `name`, and says what to install.
        advice = ": install the extra that this command needs (see the README)" if error.name else ""
        typer.echo(f"error: {error}{advice}", err=True)
        raise typer.Exit(1) from None
    except (ValueError, TypeError, IndexError, OSError, EOFError) as error:
        typer.echo(f"error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
