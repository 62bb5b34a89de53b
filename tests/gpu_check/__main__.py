"""Run the stages in `parts.py`, and write their report. `python3 tests/gpu_check` works with nothing installed."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [str(ROOT / "src"), str(ROOT / "tests")]
sys.path[:0] = FOLDERS

from gpu_check.parts import STAGES, run_stages  # noqa: E402


def main(
    report: Annotated[Path, typer.Option(help="The Markdown file to write.")] = Path("build/gpu-report.md"),
    match: Annotated[str, typer.Option(help="Run only the parts whose name contains this.")] = "",
):
    stages = [[part for part in stage if match.strip().lower() in part.name.lower()] for stage in STAGES]
    if not any(stages):
        raise typer.BadParameter(f"{match!r} names no part: expected part of a name, such as 'sweep'")
    report = report.resolve()
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join([*FOLDERS, *map(os.path.abspath, given)])
    os.chdir(ROOT)
    # With a cache of its own, restride does not need platformdirs.
    with tempfile.TemporaryDirectory() as kernels:
        os.environ.update(RESTRIDE_CACHE_DIR=kernels, PYTHONUNBUFFERED="1", COLUMNS="140")
        passed = run_stages(stages, report)
    typer.echo(f"The report is in {report}.")
    raise typer.Exit(0 if passed else 1)


typer.run(main)
