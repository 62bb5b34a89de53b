"""The command's options, progress and tables."""

import importlib
import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

import restride
from restride.cli.bench.all_reduce import all_reduce
from restride.cli.bench.cases import WORKLOADS, large_suite, random_suite
from restride.cli.bench.copies import Measurement, measure, summarise
from restride.cli.bench.idioms import measure_idioms
from restride.cli.bench.overheads import measure_overheads
from restride.cli.bench.rivals import installed_rivals
from restride.cli.bench.scaling import measure_scaling
from restride.cli.errors import one_line_errors
from restride.cli.info import facts

_QUICK_BYTES = 10_000_000

Quick = Annotated[bool, typer.Option("--quick", help="Fewer and smaller cases, in under a minute.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]

bench = typer.Typer()


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    vulkan = "vulkan"


@bench.callback(invoke_without_command=True)
def copies(
    context: typer.Context,
    quick: Quick = False,
    as_json: AsJson = False,
    seed: Annotated[int, typer.Option(help="Draws the random suite.")] = 0,
    match: Annotated[str, typer.Option(help="Run only the cases whose name contains this.")] = "",
    device: Annotated[Device, typer.Option(case_sensitive=False)] = Device.cpu,
    plot: Annotated[Path | None, typer.Option(help="Also draw the CPU's one-thread figures to this image.")] = None,
) -> None:
    """Time copies beside memcpy, NumPy and the other installed libraries, checking every result."""
    if context.invoked_subcommand:
        return
    if device != Device.cpu:
        with one_line_errors():
            importlib.import_module(f"restride.cli.bench.{device}").run(quick, as_json, match)
        return
    suites = {
        "workloads": [case for case in WORKLOADS if not quick or case.nbytes <= _QUICK_BYTES],
        "random": random_suite(seed, 10, _QUICK_BYTES) if quick else random_suite(seed, 40),
        "large": large_suite(seed, 0 if quick else 10),
    }
    chosen = [(suite, case) for suite, cases in suites.items() for case in cases if match.strip().lower() in case.name]
    groups: dict[tuple[str, str], list[Measurement]] = {}
    with one_line_errors():
        if not chosen:
            raise ValueError(f"--match {match!r} names no case: expected part of a name, such as 'square'")
        chart = importlib.import_module("restride.cli.bench.chart") if plot else None
        machine, rivals, threads = facts(), installed_rivals(), restride.get_num_threads()
        for suite, case in track(chosen, "Measuring", console=Console(stderr=True), transient=True, auto_refresh=False):
            for measurement in measure(suite, case, rivals, threads, budget=0.05 if quick else 0.4):
                groups.setdefault((suite, measurement.mode), []).append(measurement)
        if chart:
            chart.draw([row for rows in groups.values() for row in rows], machine["cpu"], plot)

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
        typer.echo(json.dumps({"machine": machine, "results": results}, indent=2))
        return
    for (suite, mode), rows in groups.items():
        Console().print(_table(f"{suite}: {mode}", rows))
    typer.echo(f"Time over memcpy's, lower is better. {machine['cpu']}, {threads} threads.")


@bench.command()
def calls(as_json: AsJson = False) -> None:
    """Time what is not bulk copying: small calls, new sizes, the first call, and extra memory."""
    with one_line_errors():
        _print_figures(measure_overheads(), as_json)


@bench.command()
def scaling(quick: Quick = False, as_json: AsJson = False) -> None:
    """Time the larger workloads on two threads, and at ten times their size."""
    with one_line_errors():
        _print_figures(measure_scaling(quick), as_json)


@bench.command()
def idioms(as_json: AsJson = False) -> None:
    """Time image preprocessing beside NumPy and torch, and torch code under accelerate()."""
    with one_line_errors():
        _print_figures(measure_idioms(), as_json)


bench.command()(all_reduce)


def _print_figures(figures: dict[str, float], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps({"machine": facts(), "results": figures}, indent=2))
        return
    table = Table("figure", Column("value", justify="right"), box=box.SIMPLE_HEAD)
    for name, value in figures.items():
        table.add_row(name, f"{value:.3g}")
    Console().print(table)


def _table(title: str, rows: Sequence[Measurement]) -> Table:
    summary = summarise(rows)
    numbers = (Column(header, justify="right", no_wrap=True) for header in ("MB", "memcpy GB/s", *summary))
    table = Table(Column("case", overflow="fold"), *numbers, title=title, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for row in rows:
        ratios = (f"{row.ratio(name):.2f}" if name in row.seconds else "-" for name in summary)
        table.add_row(row.case, f"{row.nbytes / 1e6:.1f}", f"{row.nbytes / row.seconds['memcpy'] / 1e9:.1f}", *ratios)
    for figure in summary["restride"]:
        table.add_row(figure, "", "", *(f"{figures[figure]:.2f}" for figures in summary.values()), style="bold")
    return table
