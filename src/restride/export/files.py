"""The files of an export."""

from restride.export import casts
from restride.export.entry import make_program
from restride.export.header import banner, render_header
from restride.export.job import ExportJob, Machine
from restride.export.names import require_identifier
from restride.export.render_c import render_c
from restride.export.render_llvm import render_llvm
from restride.export.targets import find_target
from restride.jit import compiler


def generate(job: ExportJob, name: str, target: str, cpu: str | None) -> dict[str, bytes]:
    """The contents of the code's file and of the header, by their names."""
    require_identifier(name)
    if target.strip().lower() == "c":
        if cpu is not None:
            raise ValueError(f"cpu={cpu!r} is for object targets: with target='c', give it to your own compiler")
        casts.require_native(job)
        suffix, described = "c", "C99"
        code = render_c(make_program(job, name, Machine()), banner(job, described), job).encode()
    else:
        found = find_target(target, cpu)
        program = make_program(job, name, found.machine(casts=job.plan.conversion is not None))
        suffix, described = "o", found.name
        code = compiler.object_code(render_llvm(program, job, found), found.llvm)
    return {f"{name}.{suffix}": code, f"{name}.h": render_header(job, name, described).encode()}
