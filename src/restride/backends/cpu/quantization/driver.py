"""The loop that a thread runs on a quantisation's tiles. To the pool they are the blocks of a copy."""

from restride.backends.cpu.batch import Schedule
from restride.backends.cpu.copy_driver import box_origin, driving
from restride.backends.cpu.quantization.kernel import TileKernel, TileWriter
from restride.backends.cpu.staging import run_copy
from restride.jit import cache, compiler
from restride.jit.code import POINTER, Code, Value
from restride.jit.native import pointer
from restride.jit.record import Fields, Record
from restride.jit.structs import WORD
from restride.jit.target import Target
from restride.plan.quantization import DATA, VALUES

# The driver's arguments, stored just after the `Schedule`. The `Copy`'s `table` points to the four operands' addresses.
JOB = Record(
    # The kernel's loops: see `kernel.py`.
    *("run", "count", "values_step", "data_step", "scale_step", "amax_step"),
    # For a side that is staged, the address of the `Copy` that moves a tile, or else 0; and its place in the workspace.
    *("values_copy", "data_copy", "values_scratch", "data_scratch"),
    "numbers",
    rows=2,
    groups=4,
    # For each loop: the number of tiles, their extent, where the last begins, and the four strides.
    tiles=7,
)


def load_driver(kernel: TileKernel, target: Target) -> int:
    address = compiler.load_generated(repr(kernel), lambda: str(driver_code(kernel, target)), target, "drive")
    cache.loaded_kernels.add(address)
    return address


def driver_code(kernel: TileKernel, target: Target) -> Code:
    code = Code()
    with driving(code, None, target) as (copy, _, tile, _, workspace):
        _run_tile(kernel, JOB.read(copy.schedule + Schedule.NBYTES), pointer(copy.table), tile, workspace, target)
    return code


def _run_tile(kernel: TileKernel, job: Fields, arrays: Value, tile: Value, workspace: Value, target: Target) -> None:
    code = tile.code
    read, written = (DATA, VALUES) if kernel.stage == "dequantize" else (VALUES, DATA)
    copies, scratch = (job.values_copy, job.data_copy), (workspace + job.values_scratch, workspace + job.data_scratch)
    origin = box_origin(job["tiles"], tile)
    places = [(arrays + operand * WORD).load(POINTER) + offset for operand, offset in enumerate(origin)]
    seen = [copies[side].differs(0).select(scratch[side], places[side]) for side in (VALUES, DATA)]
    ahead = copies[read].equals(0).select(box_origin(job["tiles"], tile + 1)[read] - origin[read], 0)
    with code.when(copies[read].differs(0)):
        run_copy(pointer(copies[read]), places[read], scratch[read], workspace)
    TileWriter(kernel, job, workspace + job.numbers, target).write([*seen, *places[2:]], ahead)
    if kernel.stage != "measure":
        with code.when(copies[written].differs(0)):
            run_copy(pointer(copies[written]), scratch[written], places[written], workspace)
