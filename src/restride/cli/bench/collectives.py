"""The benchmarks of the collectives: each starts the ranks and prints what they measured."""

import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from restride.cli.describe import facts
from restride.cli.options import AsJson, one_line_errors
from restride.system import IS_LINUX

_SIZES = [1024 << doubling for doubling in range(16)]
_QUICK_SIZES = [1 << 10, 16 << 10, 1 << 20]
_SMALL_BYTES = 16 << 10
# Each comparison's rival, and the way of calling restride that it is compared with.
_COMPARED = {
    "Open MPI": ("Open MPI", "Group"),
    "Open MPI, with empty": ("Open MPI", "empty"),
    "gloo": ("gloo", "dist"),
    "torch": ("torch", "fused"),
    "torch.compile": ("compiled", "fused"),
    "the two calls": ("two calls", "fused"),
}
_NORM_SHAPES = [(tokens, hidden) for hidden in (1000, 4096, 8192) for tokens in (1, 16, 128, 2048)]
_QUICK_NORM_SHAPES = [(1, 4096), (128, 4096)]

Quick = Annotated[bool, typer.Option("--quick", help="A few sizes, timed briefly.")]
Ranks = Annotated[int, typer.Option(min=2, max=16, help="The number of processes.")]


def all_reduce(quick: Quick = False, as_json: AsJson = False, ranks: Ranks = 2) -> None:
    """Time all-reduce beside gloo and Open MPI, where they are installed, taking turns in the same processes."""
    legend = "Group, one_shot and two_shot are on NumPy arrays, empty on one of Group.empty; dist is the torch backend."
    _run("all_reduce", _QUICK_SIZES if quick else _SIZES, legend, quick, as_json, ranks)


def rms_norm(
    quick: Quick = False,
    as_json: AsJson = False,
    ranks: Ranks = 2,
    quantized: Annotated[bool, typer.Option("--quantized", help="Only the quantised results.")] = False,
) -> None:
    """Time all_reduce_rms_norm beside an all-reduce and torch's steps, and with quantize= beside the two calls."""
    legend = (
        "fused is Group.all_reduce_rms_norm; torch and compiled follow Group.all_reduce with torch's steps; "
        "two calls follows the plain norm with restride.quantize."
    )
    suite = "quantized_norm" if quantized else "rms_norm"
    _run(suite, _QUICK_NORM_SHAPES if quick else _NORM_SHAPES, legend, quick, as_json, ranks)


def exchange(quick: Quick = False, as_json: AsJson = False, ranks: Ranks = 2) -> None:
    """Time all-to-all, and a send and a recv in each direction, beside gloo and Open MPI."""
    legend = "Group is on NumPy arrays, empty on those of Group.empty; dist is the torch backend."
    _run("exchange", _QUICK_SIZES if quick else _SIZES, legend, quick, as_json, ranks)


def _run(suite: str, sizes: Sequence[object], legend: str, quick: bool, as_json: bool, ranks: int) -> None:
    with one_line_errors():
        rows = _measure(suite, ranks, sizes, turns=2 if quick else 9)
        machine = facts()
    summary = summarise(rows)
    if as_json:
        typer.echo(json.dumps({"machine": machine, "ranks": ranks, "results": rows, "summary": summary}, indent=2))
        return
    for title in dict.fromkeys(row["title"] for row in rows):
        Console().print(_table(title, [row for row in rows if row["title"] == title]))
    typer.echo(f"Microseconds per call, then speed-ups. {ranks} ranks, {machine['cpu']}.\n{legend}")
    for rival, figures in summary.items():
        typer.echo(f"Speed-up over {rival}: {', '.join(f'{name} {value:.2f}' for name, value in figures.items())}")


def summarise(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    summary = {}
    for rival, names in _COMPARED.items():
        if timed := [row for row in rows if set(names) <= set(row["seconds"])]:
            summary[rival] = {
                "geometric mean": statistics.geometric_mean(_speed_up(row, rival) for row in timed),
                "least": min(_speed_up(row, rival) for row in timed),
                "least up to 16 KB": min(_speed_up(row, rival) for row in timed if row["bytes"] <= _SMALL_BYTES),
            }
    return summary


def _speed_up(row: dict[str, Any], rival: str) -> float:
    theirs, ours = (row["seconds"][name] for name in _COMPARED[rival])
    return float(theirs / ours)


def _measure(suite: str, ranks: int, sizes: Sequence[object], turns: int) -> list[dict[str, Any]]:
    if not IS_LINUX:
        raise OSError(f"restride's collectives need Linux: this is {sys.platform}")
    mpiexec = _find_mpiexec()
    with tempfile.TemporaryDirectory(prefix="restride-bench-") as folder:
        job = {"suite": suite, "folder": folder, "world_size": ranks, "sizes": sizes, "turns": turns}
        worker = [sys.executable, "-m", "restride.cli.bench.collectives_rank", json.dumps(job)]
        if mpiexec:
            # Unbound, because gloo's threads would otherwise share their rank's one core.
            options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            options += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
            commands = [[mpiexec, *options, "-n", str(ranks), *worker, "mpi"]]
        else:
            commands = [[*worker, str(rank)] for rank in range(ranks)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        log = Path(folder, "log")
        with log.open("w") as output, Console(stderr=True).status("Measuring", refresh_per_second=1):
            processes = [
                subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
                for command in commands
            ]
            try:
                failed = any([process.wait() for process in processes])  # noqa: C419
            finally:
                for process in processes:
                    process.terminate()
        if failed:
            raise OSError(f"a rank failed: {log.read_text()[-2000:]}")
        rows: list[dict[str, Any]] = json.loads(Path(folder, "results.json").read_text())
    return rows


def _find_mpiexec() -> str | None:
    path = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")
    if path is None or importlib.util.find_spec("mpi4py") is None:
        return None
    version = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    return path if "Open MPI" in version else None


def _table(title: str, rows: Sequence[dict[str, Any]]) -> Table:
    names = list(rows[0]["seconds"])
    rivals = [rival for rival, pair in _COMPARED.items() if set(pair) <= set(names)]
    headers = ["size", *names, *("{1}\nvs {0}".format(*_COMPARED[rival]).replace("Open ", "") for rival in rivals)]
    columns = (Column(header, justify="right", no_wrap=True) for header in headers)
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD, padding=0)
    for row in rows:
        times = (row["seconds"][name] * 1e6 for name in names)
        ratios = (f"{_speed_up(row, rival):.2f}" for rival in rivals)
        table.add_row(row["size"], *(f"{time:.{2 if time < 100 else 0}f}" for time in times), *ratios)
    return table
