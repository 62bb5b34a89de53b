"""The exported `<name>` and `<name>_out_shape`, and their checks. Nothing is written until all checks have passed."""

from restride.export.dispatch import write_copy
from restride.export.job import LIMIT, ExportJob, Machine, Status
from restride.export.program import Program
from restride.export.sizes import Sizes, checked_product, remainder
from restride.export.terms import (
    ADDRESS,
    DESTINATION_POINTER,
    INPUT,
    INTEGERS,
    OUTPUT,
    SOURCE_POINTER,
    STATUS,
    WRITABLE_INTEGERS,
    Number,
    Term,
    all_of,
    any_of,
)
from restride.layout.expression import known_divisor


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
        # A stride that is never taken cannot be wrong.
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
