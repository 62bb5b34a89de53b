"""From a quantisation to its launches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride.arrays.cuda import DevicePointer
from restride.backends.cuda import driver, tuning
from restride.backends.cuda.block import KernelSpec
from restride.backends.cuda.indexing import divisor_words, loop_words
from restride.backends.cuda.quantization.kernel import Quantizer, VectorLayout
from restride.backends.cuda.schedule import make_schedule
from restride.caches import cached
from restride.layout.rounding import ceil_div
from restride.plan.nest import Loop, Nest
from restride.plan.plan import Plan
from restride.plan.quantization import (
    AMAX_BYTES,
    DATA,
    SCALE,
    VALUES,
    Quantization,
    Stage,
    data_shape,
    stays_in_block,
)

# How many vectors a thread usually holds, and at most. More hide more latency, and take more registers.
USUAL_HELD, MAX_HELD = 4, 8
# With this many threads side by side, one load covers a line.
LEAST_NEIGHBOURS = 8
# A large block is cut into at most this many parts. Each team that encodes one reads the amax of all.
MAX_PARTS = 1024
# From this size on, data whose innermost dim is not the values' goes through a temporary and a transposing copy.
TRANSPOSED_BYTES = 1 << 16


class _Launch(NamedTuple):
    """`offsets` count from each operand's address, rounded down to a vector. That of the amaxes is into a temporary."""

    kernel: Quantizer
    blocks: int
    words: dict[str, int]
    offsets: tuple[int, ...]


def run(
    job: Quantization, handles: Sequence[DevicePointer], device: str, allocate: Callable[[int], DevicePointer]
) -> None:
    gpu, pointers = driver.device_named(device), list(handles)
    addresses = [pointer.address for pointer in handles]
    job, transposition = _in_the_values_order(job)
    copies: list[tuple[KernelSpec, int, dict[str, int], int, int]] = []
    if transposition:
        pointers.append(allocate(transposition.nest.size))
        read, written = (pointers[-1].address, addresses[DATA])[:: 1 if job.encodes else -1]
        copies = [launch[:5] for launch in make_schedule(transposition, read, written)]
        addresses[DATA] = pointers[-1].address
    launches, amax_bytes = plan_launches(job, tuple(address % tuning.VECTOR for address in addresses))
    if amax_bytes:
        pointers.append(allocate(amax_bytes))
    starts = [*(address - address % tuning.VECTOR for address in addresses), pointers[-1].address]
    own = []
    for kernel, blocks, words, offsets in launches:
        values, data, scale, amax = (start + offset for start, offset in zip(starts, offsets))
        own.append((kernel, blocks, words | {"scale": scale, "amax": amax}, values, data))
    in_order = [*own, *copies] if job.encodes else [*copies, *own]
    driver.launch_in_order(gpu, [(gpu.bind(*call[:3]), *call[3:], b"") for call in in_order], pointers)


@cached
def _in_the_values_order(job: Quantization) -> tuple[Quantization, Plan | None]:
    """The job to run, and a transposing copy to go with it or None.

    Threads follow the values' order. If that would scatter their accesses to the data, the job gets a temporary in that
    order, and the copy moves it to or from the data.
    """
    shape = data_shape(job.format, job.shape)
    values, data, scale = job.strides
    dims = sorted((dim for dim, extent in enumerate(shape) if extent > 1), key=lambda dim: abs(values[dim]) or math.inf)
    if math.prod(shape) < TRANSPOSED_BYTES or abs(data[dims[0]]) < tuning.SECTOR:
        return job, None
    strides, size = [0] * len(shape), 1
    for dim in dims:
        strides[dim], size = size, size * shape[dim]
    loops = (Loop(shape[dim], (*(strides[dim], data[dim])[:: 1 if job.encodes else -1], 0)) for dim in dims)
    plan = Plan(Nest(tuple(loops), (0, 0, 0)).normalised(), 1, 1, None)
    return job._replace(strides=(values, tuple(strides), scale)), plan


@cached
def plan_launches(job: Quantization, phases: tuple[int, ...]) -> tuple[list[_Launch], int]:
    """For operands that begin `phases` bytes into a vector: the launches, and the bytes that they need for amaxes."""
    launches: list[_Launch] = []
    amax_bytes = 0
    for nest in job.nests():
        loops = sorted(nest.merged().loops, key=lambda loop: abs(loop.strides[VALUES]) or math.inf)
        offsets = (*(phase + offset for phase, offset in zip(phases, nest.offsets)), amax_bytes)
        found, needed = _fit(job, Nest(tuple(loops or [Loop(1, (0, 0, 0, 0))]), offsets))
        launches, amax_bytes = [*launches, *found], amax_bytes + needed
    return launches, amax_bytes


def _fit(job: Quantization, nest: Nest) -> tuple[list[_Launch], int]:
    first, size = nest.loops[0], job.dtype.itemsize
    width = size * job.format.per_byte
    # Whether the values that share a byte adjoin.
    is_whole = job.format.per_byte == 1 or job.packed_stride == size
    # A vector is one load of values, or two if they are packed, so that its data is more than a word.
    lanes = math.gcd(first.extent, tuning.VECTOR // max(size, 2)) if is_whole and first.strides[VALUES] == width else 1
    varying = not stays_in_block(first)
    loops = [loop for loop in (first.outside(lanes), *nest.loops[1:]) if loop.extent > 1]
    sides = []
    for operand, element in enumerate((width, 1, job.format.scale_dtype.itemsize)):
        count_of_elements = lanes if operand != SCALE or varying else 1
        is_dense = (count_of_elements == 1 or first.strides[operand] == element) and (operand != VALUES or is_whole)
        steps = [loop.strides[operand] for loop in loops]
        steps += [] if is_dense else [first.strides[operand], job.packed_stride if operand == VALUES else 0]
        sides.append(
            VectorLayout(is_dense, math.gcd(tuning.VECTOR, element * count_of_elements, nest.offsets[operand], *steps))
        )

    inner = [loop for loop in loops if job.encodes and stays_in_block(loop)]
    outer = [loop for loop in loops if not (job.encodes and stays_in_block(loop))]
    vectors, count = (math.prod(loop.extent for loop in group) for group in (inner, outer))
    team, held = _choose_team(vectors, count if varying else 1, varying, ceil_div(lanes * width, tuning.VECTOR))
    parts = min(ceil_div(vectors, team * held), MAX_PARTS)
    items = ceil_div(count, tuning.THREADS // team) * parts
    span = max(high - low for low, high in map(nest.span, (VALUES, DATA, SCALE)))
    bits = 32 if max(items, count, vectors) <= tuning.MAX_32_BIT_COUNT and span < tuning.MAX_32_BIT_SPAN // 2 else 64

    words = {"items": items, "count": count, "vectors": vectors, "packed": job.packed_stride}
    words |= {f"lane.{operand}": stride for operand, stride in enumerate(first.strides)}
    words |= divisor_words("parts", parts, bits) | loop_words("outer", outer, bits) | loop_words("inner", inner, bits)
    stages: list[Stage] = ["dequantize"] if not job.encodes else ["measure", "encode"] if parts > 1 else ["quantize"]
    shape = lanes, varying, (sides[0], sides[1], sides[2]), team, held, len(outer), len(inner), bits
    kernels = [Quantizer(job.format, stage, job.dtype, *shape) for stage in stages]
    launches = [_Launch(kernel, min(items, tuning.MAX_BLOCKS), words, nest.offsets) for kernel in kernels]
    return launches, count * parts * kernels[0].scales * AMAX_BYTES if parts > 1 else 0


def _choose_team(vectors: int, side_by_side: int, varying: bool, loads: int) -> tuple[int, int]:
    """How many threads share a block of `vectors`, and how many vectors each holds. A vector takes `loads` loads."""
    most = tuning.THREADS // min(LEAST_NEIGHBOURS, _power_of_two(side_by_side))
    least = 1 if varying else min(LEAST_NEIGHBOURS, _power_of_two(vectors))
    team = min(max(_power_of_two(ceil_div(vectors * loads, USUAL_HELD)), least), most, _power_of_two(vectors))
    held = ceil_div(vectors, team)
    return team, held if held * loads <= MAX_HELD else USUAL_HELD // loads


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
