"""The one call from Python into generated code."""

import ctypes
import os
from collections.abc import Callable

from restride.backends.cpu import threads
from restride.backends.cpu.driver import SCHEDULE
from restride.backends.cpu.pool import POOL_BYTES, generate_worker, run_blocks
from restride.backends.cpu.tuning import LINE
from restride.jit.builtin import allocate_forever, load_builtin, pointer_argument, return_bool
from restride.jit.code import I64, POINTER, VOID, Code, Variable
from restride.jit.target import Target


def load_entry(target: Target) -> Callable[..., bool]:
    """`copy(schedule, source, destination, coefficients)`, each an address or a NumPy array.

    It returns False, with nothing written, if the two sides' spans overlap. A fifth argument skips that check.
    """
    code = Code()
    generate_worker(code)
    with code.function("copy", POINTER, POINTER, POINTER, I64) as (_, arguments, count):
        pointers = [pointer_argument(arguments, position) for position in range(4)]
        schedule, distance = SCHEDULE.read(pointers[0]), pointers[2].address() - pointers[1].address()
        overlap = (distance + schedule.destination_low < schedule.source_high) & (
            distance + schedule.destination_high > schedule.source_low
        )
        with code.when(overlap & count.equals(4)):
            return_bool(code, False)

        interpreter = Variable(code.constant(POINTER, 0))
        with code.when(schedule.release_gil.differs(0)):
            interpreter.set(code.call("PyEval_SaveThread", POINTER))
        thread_count = schedule.threads.minimum(schedule.block_count).minimum(code.symbol("restride_threads").load())
        status = run_blocks(pointers, thread_count, schedule.block_count)
        with code.when(schedule.release_gil.differs(0)):
            code.call("PyEval_RestoreThread", VOID, interpreter.get())
        with code.when(status.equals(0)):
            code.finish(code.call("PyErr_NoMemory", POINTER))
        return_bool(code, True)

    pool = allocate_forever(POOL_BYTES + LINE)
    pool += -pool % LINE
    # A forked child has none of the workers.
    os.register_at_fork(after_in_child=lambda: ctypes.memset(pool, 0, POOL_BYTES))
    imports = {"restride_pool": pool, "restride_threads": ctypes.addressof(threads.limit)}
    return load_builtin(code, target, "copy", imports)
