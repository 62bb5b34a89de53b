"""The builtin that runs a swizzled copy that Python has planned, if the arrays are like those it was planned for."""

from typing import Annotated, cast

from restride.backends.cpu.batch import Batch, open_batch
from restride.backends.cpu.tile_driver import run_schedules
from restride.backends.cpu.tuning import LANE
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.externs import Object
from restride.jit.native import address, local, local_words
from restride.jit.structs import Array, Inline, Struct
from restride.runtime.native.arrays import Strided, mark_written, read


class ExpectedArray(Struct):
    """An array, and the bytes around its first element that the copy may touch. `sizes` has the shape, then strides."""

    dtype: Object
    rank: int
    sizes: Array[int]
    low: int
    high: int


class SwizzledCall(Struct):
    source: Annotated[ExpectedArray, Inline()]
    destination: Annotated[ExpectedArray, Inline()]
    # The destination's address modulo `LANE`.
    phase: int
    writes_buffer: int
    # A launch of a `TilePlan`.
    schedules: Array[int]


def copy_swizzled(_: Object, arguments: Array[int], count: int) -> Object:
    """`copy_swizzled(toolbox, plans, dst, src)` gives True. Each plan is a tuple led by a `SwizzledCall`'s bytes."""
    batch = local(Batch)
    done = open_batch(batch, arguments[0]) and _copy(batch, arguments[1], arguments[2], arguments[3])
    return close_arena(batch, c.TRUE if done else 0)


def _copy(batch: Batch, plans: Object, dst: Object, src: Object) -> bool:
    destination = read(batch, dst, True)
    source = read(batch, src, False) if destination else destination
    for position in range(c.PyTuple_Size(plans) if source else 0):
        planned = cast(SwizzledCall, c.PyBytes_AsString(c.PyTuple_GetItem(c.PyTuple_GetItem(plans, position), 0)))
        is_alike = _is_like(source, planned.source) and _is_like(destination, planned.destination)
        if is_alike and destination.data & LANE - 1 == planned.phase:
            return _run(batch, planned, source, destination)
    return False


def _is_like(array: Strided, expected: ExpectedArray) -> bool:
    is_alike = array.dtype == expected.dtype and array.rank == expected.rank
    for dim in range(array.rank if is_alike else 0):
        is_alike &= array.shape[dim] == expected.sizes[dim]
        is_alike &= array.shape[dim] == 1 or array.strides[dim] == expected.sizes[array.rank + dim]
    return is_alike


def _run(batch: Batch, planned: SwizzledCall, source: Strided, destination: Strided) -> bool:
    if (
        source.data + planned.source.low < destination.data + planned.destination.high
        and destination.data + planned.destination.low < source.data + planned.source.high
    ):
        return False
    # The array's address, the buffer's, and the 0 from which positions in the buffer count.
    addresses = local_words(3)
    addresses[1 - planned.writes_buffer], addresses[planned.writes_buffer] = source.data, destination.data
    addresses[2] = 0
    return run_schedules(batch, planned.schedules, address(addresses)) and mark_written(batch, destination)
