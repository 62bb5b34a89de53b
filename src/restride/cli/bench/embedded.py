"""`restride bench embedded`: exported C beside the loop that portable runtimes use, both built for this machine."""

import ctypes
import functools
import json
import math
import os
import shlex
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import restride
from restride.arrays.dtypes import to_dtype
from restride.cli.bench.timing import time_in_turns
from restride.cli.describe import facts
from restride.cli.options import AsJson, one_line_errors

# Extents up to this, such as channels, are compiled in. The others are dynamic, as they are on the command line.
_LONGEST_STATIC = 4
_SMALL_TARGET = "thumbv7em-none-eabi"

# The portable runtimes' loop at its best: a typed move in place of memcpy, and a counter in place of divisions.
_PORTABLE_LOOP = """
#include <stdint.h>

int portable(const ELEMENT *src, ELEMENT *dst, const int32_t *shape, const int32_t *strides, int32_t rank)
{
    int32_t coordinate[16] = {0}, count = 1;
    for (int32_t dim = 0; dim < rank; dim++) count *= shape[dim];
    for (int32_t position = 0; position < count; position++) {
        int32_t index = 0;
        for (int32_t dim = 0; dim < rank; dim++) index += coordinate[dim] * strides[dim];
        dst[position] = src[index];
        for (int32_t dim = rank - 1; dim >= 0 && ++coordinate[dim] == shape[dim]; dim--) coordinate[dim] = 0;
    }
    return 0;
}
"""


class _ExportCase(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    operation: str
    arguments: tuple[Any, ...]


_CASES = (
    _ExportCase("to_planar", (1, 96, 96, 3), "uint8", "permute_copy", ((0, 3, 1, 2),)),
    _ExportCase("features_int32", (1, 28, 28, 32), "int32", "permute_copy", ((0, 3, 1, 2),)),
    _ExportCase("features_float32", (1, 28, 28, 32), "float32", "permute_copy", ((0, 3, 1, 2),)),
    _ExportCase("features_int8", (1, 64, 25, 5), "int8", "permute_copy", ((0, 2, 3, 1),)),
    _ExportCase("to_packed", (1, 3, 96, 96), "uint8", "permute_copy", ((0, 2, 3, 1),)),
    _ExportCase("stereo", (16000, 2), "int16", "transpose_copy", (0, 1)),
    _ExportCase("spectrogram", (101, 257), "float32", "transpose_copy", (0, 1)),
    _ExportCase("complex_matrix", (128, 129), "complex64", "transpose_copy", (0, 1)),
    _ExportCase("attention_heads", (1, 50, 8, 32), "int8", "permute_copy", ((0, 2, 1, 3),)),
    _ExportCase("rotate_rgb", (120, 160, 3), "uint8", "transpose_copy", (0, 1)),
    _ExportCase("mirror", (120, 160), "uint8", "flip", ((1,),)),
    _ExportCase("decimate", (8, 4000), "int16", "slice_copy", (1, 0, None, 2)),
    _ExportCase("last_step", (64, 20, 128), "float32", "select_copy", (1, -1)),
    _ExportCase("frames", (16000,), "int16", "unfold_copy", (0, 400, 160)),
    _ExportCase("rank_6", (5, 6, 7, 5, 6, 7), "float32", "permute_copy", ((4, 1, 5, 0, 3, 2),)),
    _ExportCase("rank_14", (2,) * 14, "int16", "permute_copy", ((*range(1, 14, 2), *range(0, 14, 2)),)),
)


def embedded(
    quick: Annotated[bool, typer.Option("--quick", help="Three cases, timed briefly.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time exported C beside the JIT, and a loop that computes an index for each element. CC builds both, at -O2."""
    restride.set_num_threads(1)
    with one_line_errors(), tempfile.TemporaryDirectory() as folder:
        rows = [_measure(case, Path(folder), 0.02 if quick else 0.3) for case in (_CASES[:3] if quick else _CASES)]
        machine = {**facts(), "compiler": _run(*_compiler(), "--version").partition("\n")[0]}
    mean = statistics.geometric_mean(row["speedup"] for row in rows)
    if as_json:
        typer.echo(json.dumps({"machine": machine, "results": rows, "summary": {"geometric mean": mean}}, indent=2))
        return
    headers = ("KB", "portable us", "exported us", "JIT us", "speedup", "C code", "Cortex-M4")
    table = Table(Column("case", no_wrap=True), *(Column(h, justify="right") for h in headers), box=box.SIMPLE_HEAD)
    for row in rows:
        figures = row["bytes"] / 1e3, *(seconds * 1e6 for seconds in row["seconds"].values()), row["speedup"]
        table.add_row(row["name"], *(f"{figure:.1f}" for figure in figures), *map(str, row["code bytes"].values()))
    table.add_row("geometric mean", "", "", "", "", f"{mean:.1f}", style="bold")
    Console().print(table)
    typer.echo(f"Code sizes are in bytes. {machine['cpu']}, {machine['compiler']}. No real DSP has run this code.")


def _measure(case: _ExportCase, folder: Path, budget: float) -> dict[str, Any]:
    operation, count = getattr(restride, case.operation), math.prod(case.shape)
    noise = np.random.default_rng(0).bytes(count * to_dtype(case.dtype).itemsize)
    array = np.frombuffer(noise, case.dtype).reshape(case.shape).copy()
    example = restride.from_dlpack(array)
    for dim, extent in enumerate(case.shape):
        if extent > _LONGEST_STATIC:
            example = example.mark_compact_shape_dynamic(dim, tuple(range(array.ndim)))
    kernel = restride.compile(operation, example, *case.arguments)
    source, _ = kernel.export(folder, case.name)
    small, _ = kernel.export(folder / _SMALL_TARGET, case.name, _SMALL_TARGET)
    portable_source = folder / f"{case.name}_portable.c"
    portable_source.write_text(_PORTABLE_LOOP.replace("ELEMENT", f"uint{8 * array.itemsize}_t"))

    # The operation's result for a ramp shows the start and the strides that the portable loop needs.
    indices = operation(np.arange(count).reshape(case.shape), *case.arguments)
    first, out = int(indices.flat[0]), np.empty(indices.shape, case.dtype)
    strides = [indices.take(min(1, extent - 1), dim).flat[0] - first for dim, extent in enumerate(out.shape)]
    src, start, dst = (ctypes.c_void_p(part.ctypes.data) for part in (array, array.reshape(-1)[first:], out))
    portable, exported = _build(portable_source)["portable"], _build(source)[case.name]
    calls = {
        "portable": functools.partial(portable, start, dst, _integers(out.shape), _integers(strides), out.ndim),
        "exported": functools.partial(exported, src, dst, _integers(case.shape), None),
    }
    for name, call in calls.items():
        out.fill(0)
        if call() != 0 or out.tobytes() != array.reshape(-1)[indices].tobytes():
            raise ValueError(f"the {name} code gave a wrong result for {case.name}")
    seconds = time_in_turns({**calls, "jit": functools.partial(operation, array, *case.arguments, out=out)}, budget)
    return {
        "name": case.name,
        "bytes": out.nbytes,
        "seconds": seconds,
        "speedup": seconds["portable"] / seconds["exported"],
        "code bytes": {"c": _code_bytes(source.with_suffix(".o")), _SMALL_TARGET: _code_bytes(small)},
    }


def _build(source: Path) -> ctypes.CDLL:
    compiled, library = source.with_suffix(".o"), source.with_suffix(".so")
    _run(*_compiler(), "-std=c99", "-O2", "-fPIC", "-fno-asynchronous-unwind-tables", "-c", source, "-o", compiled)
    _run(*_compiler(), "-shared", compiled, "-o", library)
    return ctypes.CDLL(str(library))


def _code_bytes(compiled: Path) -> int:
    """Instructions and constants: the first column of what `size` prints."""
    return int(_run("size", compiled).splitlines()[1].split()[0])


def _integers(values: Any) -> ctypes.Array[ctypes.c_int32]:
    return (ctypes.c_int32 * len(values))(*values)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC", "")) or ["cc"]


def _run(program: str, *arguments: str | Path) -> str:
    if not shutil.which(program):
        raise OSError(f"{program} is not installed: this benchmark needs a C compiler (cc, or set CC) and binutils")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{program} failed: {done.stderr}")
    return done.stdout
