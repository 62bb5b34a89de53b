"""Printing measurements as tables or as JSON, and drawing them."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

from restride.cli.bench.copies import INTO_EXISTING, STREAMED, Measurement, summarise
from restride.cli.describe import facts


def with_progress(cases: Sequence[Any], match: str) -> Iterable[Any]:
    """`cases` are those that `match` chose."""
    if not cases:
        raise ValueError(f"--match {match!r} names no case: expected part of a name, such as 'square'")
    return track(cases, "Measuring", console=Console(stderr=True), transient=True, auto_refresh=False)


def announced(row: Measurement) -> Measurement:
    """Print a result as it comes, to the standard error: a run on a borrowed GPU may be cut short."""
    ratios = ", ".join(f"{name} {row.ratio(name):.2f}" for name in list(row.seconds)[1:])
    typer.echo(
        f"{row.case}: {row.baseline} {row.nbytes / row.seconds[row.baseline] / 1e9:.1f} GB/s, {ratios}", err=True
    )
    return row


def _grouped(measurements: Sequence[Measurement]) -> dict[tuple[str, str], list[Measurement]]:
    groups: dict[tuple[str, str], list[Measurement]] = {}
    for row in measurements:
        groups.setdefault((row.suite, row.mode), []).append(row)
    return groups


def print_overview(measurements: Sequence[Measurement], hardware: str) -> None:
    """For one screen: the first suite's cases on one thread, and every suite's means."""
    groups = _grouped(measurements)
    rivals = [name for name in summarise(measurements) if name != STREAMED]
    numbers = (Column(name, justify="right", no_wrap=True) for name in rivals)
    table = Table(Column("", overflow="fold"), *numbers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for row in next(iter(groups.values())):
        ratios = (f"{row.ratio(name):.2f}" if name in row.seconds else "-" for name in rivals)
        table.add_row(f"{row.case}, {row.nbytes / 1e6:.1f} MB", *ratios)
    for (suite, mode), rows in groups.items():
        means = {name: f"{figures['geometric mean']:.2f}" for name, figures in summarise(rows).items()}
        title = f"{len(rows)} {suite}, {'one thread' if mode == INTO_EXISTING else 'all threads'}"
        table.add_row(title, *(means.get(name, "-") for name in rivals), style="bold")
    Console().print(table)
    typer.echo(f"Time over memcpy's, lower is better. The last {len(groups)} rows are geometric means.")
    typer.echo(f"One thread writes an existing array; all threads allocate the result.\n{hardware}.")


def print_measurements(measurements: Sequence[Measurement], as_json: bool, hardware: str, **extra: Any) -> None:
    groups = _grouped(measurements)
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


_MARKERS = "_os^DvPX"


def draw_chart(measurements: Sequence[Measurement], cpu: str, path: Path) -> None:
    """A column for each case of the first suite, and a dot for each library that can do it."""
    from matplotlib.figure import Figure

    rows = [row for row in measurements if row.mode == INTO_EXISTING and row.suite == measurements[0].suite]
    rows.sort(key=lambda row: row.ratio("restride"))
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    axes = figure.subplots()
    for (name, figures), marker in zip(summarise(rows).items(), _MARKERS):
        done = {column: row.ratio(name) for column, row in enumerate(rows) if name in row.seconds}
        label = f"{name} ({figures['geometric mean']:.2f})"
        axes.scatter(list(done), list(done.values()), marker=marker, label=label, s=44 if name == "restride" else 18)
    axes.axhline(1, color="grey", linewidth=1, zorder=0)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_xticks(range(len(rows)), [row.case for row in rows], rotation=50, horizontalalignment="right", fontsize=8)
    axes.set(ylabel="time over memcpy's", title=f"One thread on {cpu}; lower is better")
    axes.legend(title="geometric mean", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path)
