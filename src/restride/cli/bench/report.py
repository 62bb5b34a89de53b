"""Printing measurements, as tables or as JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from restride.cli.bench.copies import Measurement, summarise
from restride.cli.info import facts


def with_progress(cases: Sequence[Any], match: str) -> Iterable[Any]:
    """`cases` are those that `match` chose."""
    if not cases:
        raise ValueError(f"--match {match!r} names no case: expected part of a name, such as 'square'")
    return track(cases, "Measuring", console=Console(stderr=True), transient=True, auto_refresh=False)


def print_measurements(measurements: Sequence[Measurement], as_json: bool, hardware: str, **extra: Any) -> None:
    groups: dict[tuple[str, str], list[Measurement]] = {}
    for row in measurements:
        groups.setdefault((row.suite, row.mode), []).append(row)
    if as_json:
        results = [
            {
                "suite": suite,
                "mode": mode,
                "cases": [{"name": row.case, "bytes": row.nbytes, "seconds": row.seconds} for row in rows],
                "summary": summarise(rows),
            }
            for (suite, mode), rows in groups.items()
        ]
        typer.echo(json.dumps({"machine": facts(), "hardware": hardware, **extra, "results": results}, indent=2))
        return
    for (suite, mode), rows in groups.items():
        Console().print(_table(f"{suite}: {mode}", rows))
    typer.echo(f"Time over {measurements[0].baseline}'s, lower is better. {hardware}.")


def print_figures(figures: dict[str, float], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps({"machine": facts(), "results": figures}, indent=2))
        return
    table = Table("figure", Column("value", justify="right"), box=box.SIMPLE_HEAD)
    for name, value in figures.items():
        table.add_row(name, f"{value:.3g}")
    Console().print(table)


def _table(title: str, rows: Sequence[Measurement]) -> Table:
    summary, baseline = summarise(rows), rows[0].baseline
    numbers = (Column(header, justify="right", no_wrap=True) for header in ("MB", f"{baseline} GB/s", *summary))
    table = Table(Column("case", overflow="fold"), *numbers, title=title, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows:
        ratios = (f"{row.ratio(name):.2f}" if name in row.seconds else "-" for name in summary)
        table.add_row(row.case, f"{row.nbytes / 1e6:.1f}", f"{row.nbytes / row.seconds[baseline] / 1e9:.1f}", *ratios)
    for figure in summary["restride"]:
        table.add_row(figure, "", "", *(f"{figures[figure]:.2f}" for figures in summary.values()), style="bold")
    return table
