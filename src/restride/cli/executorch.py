"""`restride executorch`."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from restride.cli.errors import one_line_errors
from restride.export.executorch.operators import why_left
from restride.export.executorch.program import Call, read_program


def executorch(
    program: Annotated[Path, typer.Argument(help="A .pte file. It is only read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("restride_kernels"),
    build: Annotated[bool, typer.Option("--build", help="Also build librestride_kernels.so, with CXX.")] = False,
) -> None:
    """Write a kernel library for the data-movement operators of an ExecuTorch program."""
    from restride.export.executorch import library  # loads LLVM, which --help should not wait for

    with one_line_errors():
        calls, delegates = read_program(program)
        covered: list[Call] = []
        rows: Counter[tuple[str, str]] = Counter()
        left = Counter({(name, "it runs in a delegate"): count for name, count in delegates.items()})
        for call, count in calls.items():
            if reason := why_left(call):
                left[call.operator, reason] += count
            else:
                covered.append(call)
                rows[call.operator, _tensors(call)] += count
        files = library.library_files(covered) if covered else {}
        library.require_ours(output, files)

        _print_table("covered", "tensors", rows)
        _print_table("left", "why", left)
        if not covered:
            raise ValueError(f"{program} has no call that restride can take, so nothing was written")
        output.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (output / name).write_bytes(text.encode())
            typer.echo(output / name)
        if build:
            typer.echo(library.build(output))
        elif (stale := output / library.SHARED_LIBRARY).exists():
            typer.echo(f"note: {stale} is from an earlier run, and only --build replaces it", err=True)


def _tensors(call: Call) -> str:
    """Such as "float32, rank 4 to rank 3"."""
    orders = dict.fromkeys(tensor.dim_order for tensor in call.tensors)
    parts = (f"rank {len(order)}" if list(order) == sorted(order) else f"dim order {order}" for order in orders)
    return f"{call.tensors[0].dtype.name}, {' to '.join(parts)}"


def _print_table(title: str, detail: str, rows: Mapping[tuple[str, str], int]) -> None:
    table = Table(Column(title, no_wrap=True), detail, Column("calls", justify="right"), box=box.SIMPLE_HEAD)
    for (name, text), count in sorted(rows.items()):
        table.add_row(Text(name), Text(text), str(count))
    if rows:
        Console().print(table)
