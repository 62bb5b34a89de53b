"""The command's options, progress and tables."""

import importlib
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import restride
from restride.cli.bench.calls import measure_overheads
from restride.cli.bench.cases import WORKLOADS, cached_suite, large_suite, random_suite, short_suite
from restride.cli.bench.collectives import all_reduce, exchange, rms_norm
from restride.cli.bench.copies import installed_rivals, measure, measure_scaling
from restride.cli.bench.embedded import embedded
from restride.cli.bench.idioms import measure_idioms
from restride.cli.bench.quantize import measure_quantize
from restride.cli.bench.report import draw_chart, print_figures, print_measurements, print_overview, with_progress
from restride.cli.bench.sweep import everyday_calls, measure_call, summarise_sweep
from restride.cli.describe import facts
from restride.cli.options import AsJson, one_line_errors

_QUICK_BYTES = 10_000_000

Quick = Annotated[bool, typer.Option("--quick", help="Fewer and smaller cases, in under a minute.")]
Match = Annotated[str, typer.Option(help="Run only the cases whose name contains this.")]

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
    seed: Annotated[int, typer.Option(help="Draws the random suites.")] = 0,
    match: Annotated[str, typer.Option(help="Run only this suite, or the cases whose name contains this.")] = "",
    device: Annotated[Device, typer.Option(case_sensitive=False)] = Device.cpu,
    plot: Annotated[Path | None, typer.Option(help="Also draw the CPU's one-thread figures to this image.")] = None,
) -> None:
    """Time copies beside memcpy, NumPy and the other installed libraries, checking every result."""
    if context.invoked_subcommand:
        return
    match = match.strip().lower()
    with one_line_errors():
        if device != Device.cpu:
            importlib.import_module(f"restride.cli.bench.{device}").run(quick, as_json, match)
            return
        suites = {
            "workloads": [case for case in WORKLOADS if not quick or case.nbytes <= _QUICK_BYTES],
            "random": random_suite(seed, 10, _QUICK_BYTES) if quick else random_suite(seed, 40),
            "cached": cached_suite(seed, 0 if quick else 30),
            "short dims": short_suite(seed, 0 if quick else 30),
            "large": large_suite(seed, 0 if quick else 10),
        }
        chosen = [
            (suite, case) for suite, cases in suites.items() for case in cases if match == suite or match in case.name
        ]
        if plot:
            importlib.import_module("matplotlib.figure")  # fail before measuring, if it is missing
        cpu, rivals, threads = facts()["cpu"], installed_rivals(), restride.get_num_threads()
        rows = [
            row
            for suite, case in with_progress(chosen, match)
            for row in measure(suite, case, rivals, threads, budget=0.05 if quick else 0.4)
        ]
        hardware = f"{cpu}, {threads} threads"
        print_overview(rows, hardware) if quick and not as_json else print_measurements(rows, as_json, hardware)
        if plot:
            draw_chart(rows, cpu, plot)


@bench.command()
def calls(as_json: AsJson = False) -> None:
    """Time what is not bulk copying: small calls, new sizes, the first call, and extra memory."""
    with one_line_errors():
        print_figures(measure_overheads(), as_json)


@bench.command()
def sweep(
    quick: Quick = False,
    as_json: AsJson = False,
    seed: Annotated[int, typer.Option(help="Draws the calls.")] = 0,
    match: Annotated[str, typer.Option(help="Run only one kind of call, such as 'roll' or 'torch cat'.")] = "",
) -> None:
    """Time random everyday calls on one thread, beside the same line in NumPy or torch."""
    with one_line_errors():
        count, largest = (66, 1 << 20) if quick else (440, 64 << 20)
        calls = everyday_calls(seed, count, largest=largest, match=match.strip().lower())
        if not (rows := [measure_call(call, budget=0.06) for call in calls]):
            raise ValueError(f"--match {match!r} names no call: expected a kind, such as 'roll' or 'torch cat'")
        slowest = sorted(rows, key=lambda row: -row.ratio)[: None if as_json else 10]
        print_figures(summarise_sweep(rows) | {row.name: row.ratio for row in slowest}, as_json)


@bench.command()
def scaling(quick: Quick = False, as_json: AsJson = False) -> None:
    """Time the larger workloads on two threads, and at ten times their size."""
    with one_line_errors():
        print_figures(measure_scaling(quick), as_json)


@bench.command()
def idioms(as_json: AsJson = False) -> None:
    """Time image preprocessing beside NumPy and torch, and torch code under accelerate()."""
    with one_line_errors():
        print_figures(measure_idioms(), as_json)


@bench.command()
def programs(as_json: AsJson = False, match: Match = "") -> None:
    """Time indexed, padded and repeated copies beside torch, einops and NumPy. Needs torch."""
    with one_line_errors():
        rows = list(importlib.import_module("restride.cli.bench.programs").measure_programs(match.strip().lower()))
        if not rows:
            raise ValueError(f"--match {match!r} names no case: expected part of a name, such as 'roll'")
        print_measurements(rows, as_json, facts()["cpu"])


@bench.command()
def quantize(quick: Quick = False, as_json: AsJson = False) -> None:
    """Time quantising and dequantising on one thread, beside memcpy, torch and torch.compile."""
    with one_line_errors():
        print_figures(measure_quantize(quick), as_json)


bench.command()(all_reduce)
bench.command()(rms_norm)
bench.command()(exchange)
bench.command()(embedded)
