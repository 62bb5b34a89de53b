"""The commands that only print: `restride info`, `restride explain` and `restride layout`."""

import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, cast

import typer
from rich.console import Console

import restride
from restride.arrays.dtypes import to_dtype
from restride.arrays.operand import MAX_RANK, Description
from restride.cli.options import one_line_errors, parse_integers
from restride.jit.cache import cache_folder
from restride.layout import drawing
from restride.layout.core import Layout, row_major
from restride.ops.explain import explain_request
from restride.plan.plan import format_decisions
from restride.plan.view import View
from restride.runtime.request import Request


def facts() -> dict[str, str]:
    # Imported here, so that the other commands start without LLVM.
    import llvmlite.binding as llvm

    from restride.jit.target import host_target

    return {
        "restride": restride.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "numpy": version("numpy"),
        "llvmlite": f"{version('llvmlite')} (LLVM {'.'.join(map(str, llvm.llvm_version_info))})",
        "cpu": str(host_target()),
        "threads": str(restride.get_num_threads()),
    }


def info() -> None:
    """Show the versions, the CPU that kernels are generated for, the Vulkan adapters and the cache folder."""
    from restride.vulkan import adapter_names

    with one_line_errors():
        adapters = dict(line.split(" ", 1) for line in adapter_names()) or {"vulkan": "no adapter"}
        typer.echo(format_decisions({**facts(), **adapters, "cache": str(cache_folder())}))


def explain(
    shape: Annotated[str, typer.Option(help="The extents of a C-ordered input, such as 1080,1920,3.")],
    dtype: Annotated[str, typer.Option(help="The input's type.")] = "float32",
    permute: Annotated[str | None, typer.Option(help="The new order of the dims, such as 2,0,1.")] = None,
    cast_to: Annotated[str | None, typer.Option("--cast", help="The result's type.")] = None,
    target: Annotated[str, typer.Option(help="The backend to plan for.")] = "cpu",
    source: Annotated[bool, typer.Option("--source", help="Print the generated code too.")] = False,
) -> None:
    """Show a layout before and after a permutation, and the plan for copying it."""
    with one_line_errors():
        extents, element = parse_integers(shape, "--shape"), to_dtype(dtype, "--dtype")
        if min(extents, default=0) < 0 or len(extents) > MAX_RANK or math.prod(extents) >= 1 << 56:
            raise ValueError(f"--shape {shape!r}: expected up to {MAX_RANK} extents of 0 or more, under 2^56 elements")
        dims = tuple(range(len(extents))) if permute is None else parse_integers(permute, "--permute")
        strides = cast(tuple[int, ...], row_major(extents).stride)
        description = Description(extents, tuple(stride * element.itemsize for stride in strides), element)
        result_dtype = None if cast_to is None else to_dtype(cast_to, "--cast")
        explanation = explain_request(Request(View.permute, (dims,), description, dtype=result_dtype), target)
        after = tuple(extents[dim] for dim in dims), tuple(strides[dim] for dim in dims)
        typer.echo(format_decisions({"before": _show(extents, strides), "after": _show(*after)}))
        typer.echo(explanation)
        if source:
            typer.echo(explanation.source)


def _show(shape: tuple[int, ...], strides: tuple[int, ...]) -> str:
    unit = [str(dim) for dim, stride in enumerate(strides) if stride == 1]
    return (
        f"{Layout(shape, strides)}, with stride 1 in {'dims' if len(unit) > 1 else 'dim'} {', '.join(unit) or 'none'}"
    )


def layout(
    text: Annotated[str, typer.Argument(metavar="LAYOUT", help='Such as "(4,8):(8,1)" or "Sw<2,0,3> o (4,8):(8,1)".')],
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the drawing to this SVG file.")] = None,
    banks: Annotated[
        int | None, typer.Option(metavar="BITS", help="Colour by shared-memory bank, for elements of so many bits.")
    ] = None,
    tile: Annotated[
        str | None,
        typer.Option(metavar="SHAPE", help="Colour a tile, such as 8,16, by a thread-value layout's threads."),
    ] = None,
) -> None:
    """Draw the offsets of a layout as a coloured grid, with mode 0 down and the other modes across."""
    with one_line_errors():
        parsed = Layout.parse(text)
        shape = None if tile is None else parse_integers(tile, "--tile")
        if svg is not None:
            svg.write_text(drawing.svg(parsed, banks, shape), encoding="utf-8")
            return
        console = Console()
        grid = drawing.terminal_text(parsed, console.width, banks, shape)
    console.print(grid, soft_wrap=True)
