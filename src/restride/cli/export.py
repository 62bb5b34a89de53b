"""The commands that write code for other runtimes: `restride export` and `restride executorch`."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import MAX_RANK, Description
from restride.cli.options import one_line_errors, parse_axes
from restride.export.executorch.pte import OPERATORS, KernelCall, read_program, why_left
from restride.layout.core import Layout, row_major
from restride.layout.expression import Size, evaluate, symbol
from restride.plan.pattern import ELLIPSIS, check_lengths, parse_pattern, rearrange
from restride.runtime.request import Request


def export(
    pattern: Annotated[str, typer.Argument(help="An einops pattern, such as 'n h w c -> n c h w'.")],
    name: Annotated[str, typer.Option(help="The name of the function, and of its files.")],
    dtype: Annotated[str, typer.Option(help="The input's type.")] = "float32",
    axis: Annotated[list[str] | None, typer.Option(help="Fixes an axis, as in c=3. The others are dynamic.")] = None,
    cast_to: Annotated[str | None, typer.Option("--cast", help="The result's type.")] = None,
    target: Annotated[str, typer.Option(help="c, or for an object file a target such as thumbv7em-none-eabi.")] = "c",
    cpu: Annotated[str | None, typer.Option(help="The core of an object target, such as cortex-m4.")] = None,
    rank: Annotated[int | None, typer.Option(help="The input's number of dims, if the pattern has '...'.")] = None,
    contiguous: Annotated[bool, typer.Option("--contiguous", help="Take only C-ordered input: less code.")] = False,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path(),
) -> None:
    """Write a kernel as freestanding C or as an object file, with its header."""
    from restride.export.planning import make_job, write_files  # loads LLVM, which --help should not wait for

    with one_line_errors():
        lengths, element = parse_axes(axis), to_dtype(dtype, "--dtype")
        if element.itemsize == 0:
            raise ValueError(f"--dtype {dtype!r} has no size: expected a type such as float32, or V3 for three bytes")
        shape = _input_shape(pattern, lengths, rank)
        packed: Any = row_major(shape).stride
        examples = tuple(map(evaluate, packed))
        strides = packed if contiguous else tuple(symbol(f"stride{dim}", step) for dim, step in enumerate(examples))
        example = Description(tuple(map(evaluate, shape)), tuple(step * element.itemsize for step in examples), element)
        result_dtype = None if cast_to is None else to_dtype(cast_to, "--cast")
        request = Request(rearrange, (pattern, tuple(lengths.items())), example, dtype=result_dtype)
        for path in write_files(make_job(request, Layout(shape, strides)), output, name, target, cpu):
            typer.echo(path)


def _input_shape(pattern: str, lengths: dict[str, int], rank: int | None) -> tuple[Size, ...]:
    parsed = parse_pattern(pattern)
    check_lengths(parsed, lengths)
    open_ended = ELLIPSIS in parsed.inputs
    named = len(parsed.inputs) - open_ended
    if rank is None and open_ended:
        raise ValueError(f"pattern {pattern!r} has '...': expected --rank, the input's number of dims")
    if rank is not None and not named <= rank <= (MAX_RANK if open_ended else named):
        raise ValueError(f"--rank {rank} does not fit {pattern!r}: expected {named}{f' to {MAX_RANK}' * open_ended}")
    shape: list[Size] = []
    for group in parsed.inputs:
        for names in [(ELLIPSIS,)] * ((rank or 0) - named) if isinstance(group, str) else [group]:
            unknown = [axis for axis in names if axis not in lengths]
            if len(unknown) > 1:
                raise ValueError(f"cannot infer the lengths in ({' '.join(names)}): expected --axis for all but one")
            known = math.prod(lengths.get(axis, 1) for axis in names)
            shape.append(symbol(f"shape{len(shape)}", known) if unknown else known)
    return tuple(shape)


def executorch(
    program: Annotated[Path, typer.Argument(help="A .pte file. It is only read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("restride_kernels"),
    build: Annotated[bool, typer.Option("--build", help="Also build librestride_kernels.so, with CXX.")] = False,
) -> None:
    """Write a kernel library for the data-movement operators of an ExecuTorch program."""
    from restride.export.executorch import library  # loads LLVM, which --help should not wait for

    with one_line_errors():
        calls, delegates = read_program(program)
        covered: list[KernelCall] = []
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


def _tensors(call: KernelCall) -> str:
    """Such as "float32, rank 4 to rank 3", or "float32, rank 2 to rank 3, by int64"."""
    tensors = list(call.tensors)
    index = f", by {tensors.pop(1).dtype.name}" if OPERATORS[call.operator].indexed else ""
    dtypes = dict.fromkeys(tensor.dtype.name for tensor in tensors)
    orders = dict.fromkeys(tensor.dim_order for tensor in tensors)
    parts = (f"rank {len(order)}" if list(order) == sorted(order) else f"dim order {order}" for order in orders)
    return f"{' to '.join(dtypes)}, {' to '.join(parts)}{index}"


def _print_table(title: str, detail: str, rows: Mapping[tuple[str, str], int]) -> None:
    table = Table(Column(title, no_wrap=True), detail, Column("calls", justify="right"), box=box.SIMPLE_HEAD)
    for (name, text), count in sorted(rows.items()):
        table.add_row(Text(name), Text(text), str(count))
    if rows:
        Console().print(table)
