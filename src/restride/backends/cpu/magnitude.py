"""The kernel that finds the largest magnitude among floats in one pass. NumPy needs two, or a temporary."""

import ctypes
from collections.abc import Callable

from restride.caches import cached
from restride.jit import compiler
from restride.jit.code import I64, POINTER, Code, Variable, integers
from restride.jit.target import host_target

# Each step of the loop takes this much, which is several vectors on every CPU.
STEP_BYTES = 128
_NAME = "largest_magnitude"


@cached
def load_largest_magnitude(itemsize: int) -> Callable[[int, int], int]:
    """A function of an address and at least `STEP_BYTES` bytes there. It gives the largest bits without the sign."""
    address = compiler.load_generated(f"{_NAME} {itemsize}", lambda: _generate(itemsize), host_target(), _NAME)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(address)


def _generate(itemsize: int) -> str:
    code, vector = Code(), integers(itemsize, STEP_BYTES // itemsize)
    with code.function(_NAME, I64, POINTER, I64) as (floats, nbytes):
        largest = Variable(code.constant(vector, 0))
        with code.overlapping_loop(nbytes, STEP_BYTES) as offset:
            largest.set(largest.get().maximum((floats + offset).load(vector) & (1 << 8 * itemsize - 1) - 1))
        code.finish(code.call(f"llvm.vector.reduce.smax.{vector.suffix}", integers(itemsize), largest.get()).resize(64))
    return str(code)
