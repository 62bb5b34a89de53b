"""The kernels that find the largest magnitude among floats in one pass. NumPy needs two, or a temporary."""

import ctypes
from collections.abc import Callable

from restride.backends.cpu.tuning import LINE, PAGE
from restride.caches import cached
from restride.jit import compiler
from restride.jit.casts import convert
from restride.jit.code import I64, POINTER, Code, Variable, integers
from restride.jit.target import host_target
from restride.plan.conversion import Conversion

# Each step of the loop takes this much of the floats, which is several vectors on every CPU.
STEP_BYTES = 128
_NAME = "largest_magnitude"


@cached
def load_largest_magnitude(itemsize: int, cast: Conversion | None = None) -> Callable[[int, int, int], int]:
    """Takes an address, at least `STEP_BYTES` bytes there, and a source. Gives the largest bits without the sign.

    With a `cast`, it writes those floats from the source as it goes, which saves reading them back.
    """
    name = f"{_NAME} {itemsize} {cast}"
    address = compiler.load_generated(name, lambda: _generate(itemsize, cast), host_target(), _NAME)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(address)


def _generate(itemsize: int, cast: Conversion | None) -> str:
    code, vector = Code(), integers(itemsize, STEP_BYTES // itemsize)
    with code.function(_NAME, I64, POINTER, I64, POINTER) as (floats, nbytes, source):
        largest = Variable(code.constant(vector, 0))
        with code.overlapping_loop(nbytes, STEP_BYTES) as offset:
            if cast:
                wide = integers(cast.source.itemsize, vector.lanes)
                place = source + offset // itemsize * cast.source.itemsize
                for line in range(0, wide.nbytes, LINE):
                    (place + PAGE + line).prefetch(level=2)
                (floats + offset).store(bits := convert(place.load(wide), cast, host_target()))
            else:
                bits = (floats + offset).load(vector)
            largest.set(largest.get().maximum(bits & (1 << 8 * itemsize - 1) - 1))
        code.finish(code.call(f"llvm.vector.reduce.smax.{vector.suffix}", integers(itemsize), largest.get()).resize(64))
    return str(code)
