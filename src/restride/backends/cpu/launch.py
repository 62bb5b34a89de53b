"""From a plan to a callable, or to an account of what that callable would do."""

import functools
from collections.abc import Callable, Collection

from restride.backends.cpu import threads, tuning
from restride.backends.cpu.driver import generate_driver
from restride.backends.cpu.entry import load_entry
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.fit import Kernel
from restride.backends.cpu.schedule import make_schedule
from restride.backends.cpu.tables import pack_schedule
from restride.jit import cache, compiler
from restride.jit.code import I64, POINTER, VOID, Code
from restride.jit.lock import compile_lock
from restride.jit.target import Target, host_target
from restride.plan.plan import Plan


def prepare(plan: Plan, available: Collection[object] | None = None) -> Callable[..., bool]:
    """`launch(source, destination, coefficients)` for a static plan. See `load_entry` for its arguments."""
    if plan.dims[0].extent == 0:
        return lambda *pointers: True
    target = host_target()
    schedule = make_schedule(plan, target, tuning.current, available)
    if schedule.threads > 1:
        threads.get_num_threads()
    with compile_lock:
        entry, kernel, driver = _entry(), load_kernel(schedule.fit.kernel, target), load_driver(schedule.flush, target)
    return functools.partial(entry, pack_schedule(schedule, kernel, driver))


def describe(plan: Plan) -> tuple[dict[str, str], Callable[[], str]]:
    """The decisions taken for `plan`, and a function that gives the assembly."""
    if plan.dims[0].extent == 0:
        return {"kernel": "none: there is nothing to copy"}, str
    target = host_target()
    schedule = make_schedule(plan, target, tuning.current)
    thread_count = min(schedule.threads, threads.get_num_threads())

    def source() -> str:
        code = kernel_code(schedule.fit.kernel, target)
        generate_driver(code, schedule.flush, target)
        return compiler.assembly(str(code), target)

    return {**schedule.decisions(), "threads": str(thread_count), "target": str(target)}, source


def kernel_code(kernel: Kernel, target: Target) -> Code:
    code = Code()
    with code.function("fill", VOID, POINTER, POINTER, POINTER, I64) as (source, destination, arguments, ahead):
        kernel.generate(source, destination, arguments, ahead, target)
    return code


@functools.cache
def load_kernel(kernel: Kernel, target: Target) -> int:
    address = compiler.load(str(kernel_code(kernel, target)), target, "fill")
    cache.loaded_kernels.add(address)
    return address


@functools.cache
def load_driver(flush: Flush | None, target: Target) -> int:
    code = Code()
    generate_driver(code, flush, target)
    address = compiler.load(str(code), target, "drive")
    cache.loaded_kernels.add(address)
    return address


@functools.cache
def _entry() -> Callable[..., bool]:
    return load_entry(host_target())
