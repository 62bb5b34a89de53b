"""From an operation and a layout, which may be dynamic, to the files that firmware builds with."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from restride.arrays.operand import Description
from restride.export.interface import banner, make_program, render_header, require_identifier
from restride.export.job import LIMIT, ExportJob, Machine
from restride.export.render_c import render_c, require_c_cast
from restride.export.render_llvm import find_target, render_llvm
from restride.jit import compiler
from restride.layout.core import Layout, is_static, leaves
from restride.layout.expression import Size, evaluate, maximum, minimum
from restride.plan import changes
from restride.plan.conversion import native, part_of
from restride.plan.pattern import rearrange
from restride.plan.plan import Plan
from restride.plan.view import Guard, View
from restride.runtime.coefficients import Coefficients, coefficient_table
from restride.runtime.request import Request, check


def make_job(
    request: Request, layout: Layout, coefficients: Coefficients | None = None, alignment: int = 1
) -> ExportJob:
    """`request` describes an example input. `layout`, in elements, has a symbol for each size that may differ."""
    example = request.source
    if is_static(layout):
        layout = Layout(example.shape, example.element_strides)
    shape, strides = (tuple(leaf[side] for leaf in leaves(layout)) for side in (0, 1))
    view, plan = _plan(request, shape, strides)
    result_dtype = request.result_dtype
    if part_of(result_dtype) is not None and native(result_dtype) != native(example.dtype):
        raise TypeError(f"cannot export a cast from {example.dtype} to {result_dtype}: expected a real result")
    _require_32_bits(example, shape, strides, view, result_dtype.itemsize)
    usual = _usual_strides(shape, strides)
    _, usual_plan = _plan(request, shape, [usual.get(dim, stride) for dim, stride in enumerate(strides)])
    working = plan.conversion and plan.conversion.working_dtype
    return ExportJob(
        summary=_summary(request),
        shape=shape,
        strides=strides,
        dtype=example.dtype,
        result_dtype=result_dtype,
        view=view,
        plan=plan,
        usual_strides=usual,
        usual_plan=usual_plan,
        coefficients=coefficient_table(coefficients, working) if coefficients and working is not None else None,
        alignment=alignment,
    )


def write_files(job: ExportJob, folder: str | os.PathLike[str], name: str, target: str, cpu: str | None) -> list[Path]:
    for argument, value in (("name", name), ("target", target), ("cpu", "" if cpu is None else cpu)):
        if not isinstance(value, str):
            raise TypeError(f"{argument}={value!r} is a {type(value).__name__}: expected a string")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder={folder!r} is a {type(folder).__name__}: expected a path")
    files = {Path(folder, file): contents for file, contents in _generate(job, name, target, cpu).items()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, contents in files.items():
        path.write_bytes(contents)
    return list(files)


def _summary(request: Request) -> str:
    parts = list(map(repr, request.arguments))
    if request.change is rearrange:
        parts[1:] = (f"{axis}={length}" for axis, length in cast(Any, request.arguments[1]))
    name = "contiguous" if request.change is changes.unchanged else request.change.__name__
    return f"{name}({', '.join(parts)})" + (", then scale and bias" if request.coefficient_shapes else "")


def _plan(request: Request, shape: Sequence[Size], strides: Sequence[Size]) -> tuple[View, Plan]:
    extents, steps, guards = list(shape), [stride * request.source.dtype.itemsize for stride in strides], []
    if request.change is changes.expand:
        # Whether a dynamic dim is repeated is known only at run time: if its extent is 1, its stride becomes 0.
        size = cast(tuple[int, ...], request.arguments[0])
        for dim, (extent, wanted) in enumerate(zip(shape, size[len(size) - len(shape) :])):
            if wanted != -1 and not isinstance(extent, int):
                guards.append(Guard(maximum(_agreement(extent, 1), _agreement(extent, wanted)), ValueError))
                extents[dim], steps[dim] = wanted, steps[dim] * minimum(extent - 1, 1)
    source = Description(cast(Any, tuple(extents)), cast(Any, tuple(steps)), request.source.dtype)
    scalars = request.coefficient_shapes and ((), ())
    transfer = check(request._replace(source=source, coefficient_shapes=scalars))
    view = transfer.source.view
    if request.coefficient_shapes:
        example = check(request)
        transfer = transfer._replace(affine=example.affine)
        for dim, row_step in enumerate(example.affine.row_steps if example.affine else ()):
            if row_step:
                guards.append(Guard(_agreement(view.shape[dim], example.shape[dim]), ValueError))
    return replace(view, guards=(*view.guards, *guards)), transfer.plans()[0]


def _agreement(left: Size, right: Size) -> Size:
    """A margin that is negative unless the two are equal."""
    return minimum(left - right, right - left)


def _usual_strides(shape: Sequence[Size], strides: Sequence[Size]) -> dict[int, int]:
    """The dynamic strides that would be constants if the array had no gaps, in the example's order of dims."""
    usual, span = {}, 1
    for dim in sorted(range(len(shape)), key=lambda dim: (abs(evaluate(strides[dim])), -dim)):
        extent, stride = shape[dim], strides[dim]
        if extent == 1 or stride == 0:
            continue
        if evaluate(stride) != span:
            break
        if str(stride) == f"stride{dim}":
            usual[dim] = span
        if not isinstance(extent, int):
            break
        span *= extent
    return usual


def _require_32_bits(
    example: Description, shape: Sequence[Size], strides: Sequence[Size], view: View, size: int
) -> None:
    """Refuse a kernel that no arguments could satisfy."""
    least = [extent if isinstance(extent, int) else 2 for extent in shape]
    reach = sum((extent - 1) * abs(stride) for extent, stride in zip(least, strides) if isinstance(stride, int))
    result = math.prod(extent for extent in view.extents if isinstance(extent, int) and extent) * size
    if max((reach + 1) * example.dtype.itemsize, result, *example.shape) > LIMIT:
        raise ValueError(f"the input ({example}) or its result is too large to export: expected under 2^31 bytes")


def _generate(job: ExportJob, name: str, target: str, cpu: str | None) -> dict[str, bytes]:
    """The contents of the code's file and of the header, by their names."""
    require_identifier(name)
    if target.strip().lower() == "c":
        if cpu is not None:
            raise ValueError(f"cpu={cpu!r} is for object targets: with target='c', give it to your own compiler")
        require_c_cast(job)
        suffix, described = "c", "C99"
        code = render_c(make_program(job, name, Machine()), banner(job, described), job).encode()
    else:
        found = find_target(target, cpu)
        program = make_program(job, name, found.machine(casts=job.plan.conversion is not None))
        suffix, described = "o", found.name
        code = compiler.object_code(render_llvm(program, job, found), found.llvm)
    return {f"{name}.{suffix}": code, f"{name}.h": render_header(job, name, described).encode()}
