"""The interface of an export: the functions `<name>` and `<name>_out_shape`, their header, and the names allowed."""

import re
import textwrap
from collections.abc import Sequence

from restride.export.ir import (
    ADDRESS,
    DESTINATION_POINTER,
    INPUT,
    INTEGERS,
    LOOP_FIELDS,
    OUTPUT,
    SOURCE_POINTER,
    STATUS,
    WRITABLE_INTEGERS,
    Number,
    Program,
    Term,
    all_of,
    any_of,
)
from restride.export.job import LIMIT, ExportJob, Machine, Status
from restride.export.kernel_selection import loop_capacity, write_copy
from restride.export.kernels import TABLE_LENGTH
from restride.export.sizes import Sizes, checked_product, remainder
from restride.layout.core import Layout
from restride.layout.expression import Size, known_divisor
from restride.layout.rounding import round_up

# --- The two functions. Nothing is written until all of their checks have passed.


def make_program(job: ExportJob, name: str, machine: Machine) -> Program:
    program = Program(name)
    out_shape = program.define(
        "_out_shape",
        "",
        STATUS,
        {"shape": INTEGERS, "out_shape": WRITABLE_INTEGERS},
        lambda shape, out_shape: _write_out_shape(program, job, shape, out_shape),
        public=True,
    )

    def write(src: Term, dst: Term, shape: Term, strides: Term) -> None:
        result_shape = program.array("out_shape", WRITABLE_INTEGERS, len(job.view.shape))
        status = program.let("status", out_shape(shape, result_shape))
        with program.when(status.differs(Status.OK.term)):
            program.finish(status)
        if job.plan.nest.size == 0 and 0 in job.shape:
            program.finish(Status.OK.term)
        if job.shape and all(isinstance(extent, int) for extent in job.shape):
            program.assign(shape, program.table("_compiled_shape", job.shape))  # type: ignore[arg-type]
        sizes = _read_shape(program, job, shape)
        steps, below, span = _read_strides(program, job, sizes, shape, strides)
        nbytes = program.let("bytes", sizes(job.plan.nest.size * job.plan.destination_itemsize))
        _refuse(program, nbytes.equals(0), Status.OK)
        _check_pointers(program, job, src, dst, below, span, nbytes)
        usual = all_of(*(steps.at(dim).equals(stride) for dim, stride in job.usual_strides.items()))
        if job.plan.nest.size != 0:
            write_copy(program, job, machine, sizes, usual, src.to(SOURCE_POINTER), dst.to(DESTINATION_POINTER))

    parameters = {"src": INPUT, "dst": OUTPUT, "shape": INTEGERS, "strides": INTEGERS}
    program.define("", "", STATUS, parameters, write, public=True)
    return program


def _refuse(program: Program, condition: Term, status: Status) -> None:
    with program.when(condition):
        program.finish(status.term)


def _read_shape(program: Program, job: ExportJob, shape: Term) -> Sizes:
    sizes = Sizes(program)
    for dim, extent in enumerate(job.shape):
        if not isinstance(extent, int):
            sizes.bind(f"shape{dim}", shape.at(dim))
    sizes.prepare([*job.view.extents, *job.view.origin, *(guard.margin for guard in job.view.guards)])
    return sizes


def _write_out_shape(program: Program, job: ExportJob, shape: Term, out_shape: Term) -> None:
    static = all(isinstance(extent, int) for extent in job.shape)
    needed = [shape] * (not static) + [out_shape] * bool(job.view.shape)
    _refuse(program, any_of(*(pointer.is_null() for pointer in needed)), Status.ERROR_NULL)
    wrong = []
    for dim, extent in enumerate(job.shape):
        found = shape.at(dim)
        if isinstance(extent, int):
            wrong.append(found.differs(extent))
        else:
            wrong += [found < 0, _indivisible(program, found, known_divisor(extent))]
    given = shape.is_null().negated() if static else all_of()
    _refuse(program, all_of(given, any_of(*wrong)), Status.ERROR_LAYOUT)
    sizes = _read_shape(program, job, shape)
    for margin, error in dict.fromkeys(job.view.guards):
        _refuse(program, sizes(margin) < 0, Status.ERROR_INDEX if error is IndexError else Status.ERROR_LAYOUT)
    extents = [
        program.let(f"extent{dim}", checked_product(program, map(sizes, group)))
        for dim, group in enumerate(job.view.grouped_extents())
    ]
    computed = [extent for extent, size in zip(extents, job.view.shape) if size not in job.shape]
    factors: list[Number] = [*extents, job.result_dtype.itemsize]
    nbytes = program.let("bytes", checked_product(program, factors))
    _refuse(program, any_of(*(size < 0 for size in (*computed, nbytes))), Status.ERROR_OVERFLOW)
    for dim, result_extent in enumerate(extents):
        program.assign(out_shape.at(dim), result_extent)
    program.finish(Status.OK.term)


def _read_strides(
    program: Program, job: ExportJob, sizes: Sizes, shape: Term, strides: Term
) -> tuple[Term, Term, Term]:
    """Gives the strides, the bytes of the input that lie below its pointer, and all the bytes that it spans."""
    _refuse(program, any_of(*(sizes(extent).equals(0) for extent in job.shape)), Status.OK)
    if job.shape:
        program.comment("Find the strides, and the bytes that the input spans.")
    steps = program.array("steps", WRITABLE_INTEGERS, len(job.shape))
    below, span = program.variable("below", 0), program.variable("span", job.dtype.itemsize)
    if not job.shape:
        return steps, below, span
    packed, dim = program.variable("packed", 1), program.variable("dim", len(job.shape))
    with program.repeat(dim > 0):
        program.assign(dim, dim - 1)
        step = program.variable("step", packed)
        with program.when(strides.is_null().negated()):
            program.assign(step, strides.at(dim))
        program.assign(steps.at(dim), step)
        with program.when(shape.at(dim) > 1):
            _refuse(program, step < -LIMIT, Status.ERROR_OVERFLOW)
            factors: list[Number] = [step.magnitude(), shape.at(dim) - 1, job.dtype.itemsize]
            reach = program.let("reach", checked_product(program, factors))
            _refuse(program, any_of(reach < 0, reach > span.like(LIMIT) - span), Status.ERROR_OVERFLOW)
            program.assign(span, span + reach)
            program.assign(below, below + (step < 0).select(reach, 0))
            with program.when(strides.is_null()):
                program.assign(packed, packed * shape.at(dim))
    for position, (extent, stride) in enumerate(zip(job.shape, job.strides)):
        found = steps.at(position)
        if str(stride) == f"stride{position}":
            sizes.bind(str(stride), found)
            wrong = _indivisible(program, found, known_divisor(stride))
        else:
            wrong = found.differs(sizes(stride))
        # The stride of a dim of size 1 addresses nothing, so any is accepted.
        _refuse(program, all_of(sizes(extent) > 1, wrong), Status.ERROR_LAYOUT)
    return steps, below, span


def _check_pointers(
    program: Program, job: ExportJob, src: Term, dst: Term, below: Term, span: Term, nbytes: Term
) -> None:
    program.comment("The last checks are of the pointers.")
    _refuse(program, any_of(src.is_null(), dst.is_null()), Status.ERROR_NULL)
    if job.alignment > 1:
        _refuse(program, (src.to(ADDRESS) & job.alignment - 1).differs(0), Status.ERROR_ALIGNMENT)
    lowest = program.let("lowest", src.to(ADDRESS) - below.to(ADDRESS))
    inside = dst.to(ADDRESS) - lowest < span.to(ADDRESS), lowest - dst.to(ADDRESS) < nbytes.to(ADDRESS)
    _refuse(program, any_of(*inside), Status.ERROR_OVERLAP)


def _indivisible(program: Program, number: Term, divisor: int) -> Term:
    return any_of() if divisor <= 1 else remainder(program, number, divisor).differs(0)


# --- The header, which is the same for C and for an object file.

_MEANINGS = {
    Status.OK: "",
    Status.ERROR_LAYOUT: "an extent or a stride does not fit the compiled layout or the operation",
    Status.ERROR_INDEX: "the operation's index is out of range for this shape",
    Status.ERROR_OVERFLOW: "the input spans, or the result holds, more than INT32_MAX bytes",
    Status.ERROR_NULL: "a pointer that is needed is null",
    Status.ERROR_ALIGNMENT: "a pointer is not aligned as promised, or not for the types of a cast",
    Status.ERROR_OVERLAP: "dst overlaps the bytes that the input spans",
}
# Saved and spilled registers in three nested calls, and what each dim adds to them. The tests measure both.
_FRAME_BYTES, _CAST_FRAME_BYTES, _SPILL_BYTES_PER_DIM = 512, 1024, 16


def stack_bytes(job: ExportJob) -> int:
    dims = len(job.shape) + len(job.view.shape)
    arrays = 4 * (TABLE_LENGTH + len(LOOP_FIELDS) * loop_capacity(job) + dims)
    frames = _CAST_FRAME_BYTES if job.plan.conversion else _FRAME_BYTES
    return round_up(arrays + frames + _SPILL_BYTES_PER_DIM * len(job.shape), 64)


def banner(job: ExportJob, target: str) -> str:
    def extents(shape: Sequence[Size]) -> str:
        return f"({', '.join(str(extent) if isinstance(extent, int) else '?' for extent in shape)})"

    facts = {
        "operation": job.summary,
        "input": f"{job.dtype}, shape:strides {Layout(job.shape, job.strides)}".replace("{i64}", ""),
        "result": f"{job.result_dtype}, shape {extents(job.view.shape)}, in C order",
        "target": target,
    }
    lines = ["Generated by restride. A ? is a size that is given at run time.", ""]
    for topic, fact in facts.items():
        # Patterns and field names are the user's text. None of it may end the comment, or make a trigraph.
        safe = re.sub(r"[^ -~]|[/\\]|(?<=\?)\?", "_", " ".join(fact.split()))
        lines += textwrap.wrap(safe, 116, initial_indent=f"{topic:<11}", subsequent_indent=" " * 11)
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])


def render_header(job: ExportJob, name: str, target: str) -> str:
    prefix = name.upper()
    codes = "\n".join(
        f"#define {prefix}_{status.name} {status.value}" + (f" /* {meaning} */" if meaning else "")
        for status, meaning in _MEANINGS.items()
    )
    static = all(isinstance(extent, int) for extent in job.shape)
    return f"""\
{banner(job, target)}

#ifndef RESTRIDE_EXPORT_{name}_H
#define RESTRIDE_EXPORT_{name}_H

#include <stdint.h>

#define {prefix}_IN_RANK {len(job.shape)}
#define {prefix}_OUT_RANK {len(job.view.shape)}
#define {prefix}_IN_ITEMSIZE {job.dtype.itemsize}
#define {prefix}_OUT_ITEMSIZE {job.result_dtype.itemsize}
#define {prefix}_STACK_BYTES {stack_bytes(job)} /* a call takes at most this much stack, in an optimised build */

/* After an error, nothing has been written. */
{codes}

#ifdef __cplusplus
extern "C" {{
#endif

/*
 * Copies the input, whose first element is at src, to dst. shape and strides describe the input, in elements.
 * Null strides mean C order. shape {"may" if static else "must not"} be null.
 */
int {name}(const void *src, void *dst, const int32_t *shape, const int32_t *strides);

/* Gives the shape of the result for an input of this shape. */
int {name}_out_shape(const int32_t *shape, int32_t *out_shape);

#ifdef __cplusplus
}}
#endif

#endif
"""


# --- The names that an exported function can have.

_MAX_NAME_LENGTH = 100

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield compl
concept const const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else
enum explicit export extern false float for friend goto if inline int long mutable namespace new noexcept not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
typeof typeof_unqual union unsigned using virtual void volatile wchar_t while xor xor_eq
"""
# What the two standard headers, the compilers and the generated file define, and the library functions that a
# compiler knows and that a copy might be named after.
_TAKEN = """
main std stddef stdint NULL offsetof linux unix ALIGNED LOAD STORE word16 word32 restride_loop
abort abs bcopy bzero calloc exit free index malloc memcmp memcpy memmove mempcpy memset printf puts realloc rindex
strcat strcmp strcpy strlen ceil conj cos exp floor log pow round sin sqrt tan trunc
"""
_RESERVED = re.compile(r"_.*|.*__.*|.*_t|RESTRIDE_.*|U?INT\w*_(MIN|MAX|C|WIDTH)|(SIZE|PTRDIFF|WCHAR|WINT)_(MIN|MAX)")


def require_identifier(name: str) -> None:
    if not re.fullmatch(rf"[A-Za-z_][A-Za-z0-9_]{{0,{_MAX_NAME_LENGTH - 1}}}", name):
        raise ValueError(
            f"name={name[: 2 * _MAX_NAME_LENGTH]!r} is not a C identifier: expected up to {_MAX_NAME_LENGTH} "
            "ASCII letters, digits and underscores, beginning with a letter"
        )
    if name in (_KEYWORDS + _TAKEN).split() or _RESERVED.fullmatch(name):
        raise ValueError(f"name={name!r} is a keyword or is reserved in C or C++: expected one such as 'to_planar'")
