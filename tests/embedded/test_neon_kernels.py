"""The kernels, driver and schedule that the JIT makes on an ARM host, linked into a program for qemu-aarch64."""

import ctypes

import numpy as np
import pytest
from embedded.exports import BLANK, span_of
from embedded.machines import Buffer, start_objects

from restride import arrays
from restride.backends.cpu import launch, toolbox
from restride.backends.cpu.batch import Claim, Copy, Schedule
from restride.backends.cpu.copy_driver import generate_driver
from restride.backends.cpu.kernels.stores import Hints
from restride.backends.cpu.kernels.transpose import Interleave
from restride.jit import compiler
from restride.jit.target import Target
from restride.plan.changes import unchanged
from restride.runtime.request import Request, check

from support.casts import assert_same_values, interesting_values, reference_cast
from support.configure import TUNINGS
from support.guarded import Placement, assert_same_bits
from support.patterns import PATTERNS

NEON = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"+neon"}))

# What the call from Python does, on one thread, and the little of libc that the code needs.
CALLER = """
@schedule = internal global {schedule}, align 8
@batch = internal global {copy}, align 8
@claim = internal global {claim}, align 8
@workspace = internal global [1048576 x i8] zeroinitializer, align 64
declare void @fill()
declare void @drive(ptr, ptr, ptr)
define ptr @memcpy(ptr %to, ptr %from, i64 %size) {{
start:
  br label %more
more:
  %at = phi i64 [0, %start], [%next, %move]
  %finished = icmp eq i64 %at, %size
  br i1 %finished, label %done, label %move
move:
  %read = getelementptr i8, ptr %from, i64 %at
  %written = getelementptr i8, ptr %to, i64 %at
  %byte = load i8, ptr %read
  store i8 %byte, ptr %written
  %next = add i64 %at, 1
  br label %more
done:
  ret ptr %to
}}
define i32 @copy(ptr %source, ptr %destination) {{
  store ptr @fill, ptr getelementptr (i8, ptr @schedule, i64 {kernel_at})
  store ptr @schedule, ptr getelementptr (i8, ptr @batch, i64 {schedule_at})
  store ptr %source, ptr getelementptr (i8, ptr @batch, i64 {source_at})
  store ptr %destination, ptr getelementptr (i8, ptr @batch, i64 {destination_at})
  store i64 0, ptr getelementptr (i8, ptr @claim, i64 {block_at})
  call void @drive(ptr @batch, ptr @claim, ptr @workspace)
  ret i32 1
}}"""


def copy_on_arm(folder, view, memory, tuned, dtype=None):
    """Gives the kind of kernel, and the results with the arrays against either guard page."""
    (plan,) = check(Request(unchanged, (), arrays.operand(view).description, dtype=dtype)).plans()
    draft, schedule = launch.schedule_of(plan, toolbox.host_toolbox(NEON, **TUNINGS[tuned]))
    kernel, hints, flush = toolbox.read_key(draft.key)
    return kernel.kind, run_on_arm(folder, view, memory, schedule, kernel, hints, flush, dtype)


def run_on_arm(folder, view, memory, schedule, kernel, hints, flush=None, dtype=None):
    code, blocks = toolbox.kernel_code(kernel, hints, NEON), Schedule.unpack(schedule).block_count
    generate_driver(code, flush, NEON)
    contents = {"schedule": schedule, "copy": Copy.pack(end_block=blocks), "claim": Claim.pack(end_block=blocks)}
    fields = {"kernel": Schedule, "schedule": Copy, "source": Copy, "destination": Copy, "block": Claim}
    caller = CALLER.format(
        **{name: f"[{len(data)} x i8] [{', '.join(f'i8 {byte}' for byte in data)}]" for name, data in contents.items()},
        **{f"{name}_at": struct.FIELDS[name].offset for name, struct in fields.items()},
    )
    objects = folder / "kernel.o", folder / "caller.o"
    for path, ir in zip(objects, (str(code), caller)):
        path.write_bytes(compiler.object_code(ir, NEON))
    result_dtype, results = dtype or view.dtype, []
    with start_objects("aarch64", folder, objects, ["copy"]) as runner:
        for at_end, slack in ((True, 0), (False, 24)):
            blank = Buffer(BLANK * (view.size * result_dtype.itemsize), slack=slack)
            reply = runner.call(0, [span_of(view, memory, 0), blank], at_end)
            assert reply.status == 1
            results.append(np.frombuffer(reply.written, result_dtype).reshape(view.shape))
    return results


@pytest.mark.parametrize("tuned", ["direct", "streamed"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_kernel_kind(tmp_path, pattern, tuned):
    kind, shape, dtype, change = PATTERNS[pattern]
    model = change(np.empty(shape, dtype))
    view, memory = Placement(model.shape, model.strides).build(dtype, seed=1)
    used, results = copy_on_arm(tmp_path, view, memory, tuned)
    for result in results:
        assert_same_bits(result, view)
    assert used == kind


@pytest.mark.parametrize(("width", "count"), [(1, 7), (1, 9), (2, 13), (3, 7), (4, 16), (6, 5), (12, 3), (16, 7)])
def test_interleaving(tmp_path, width, count):
    view, memory = Placement((99, count), (width, 101 * width)).build(f"V{width}")
    # One block with one piece. The tables are a row of zeros, and then the offsets of the planes.
    tables = np.int64([0, 0, 0, 0, *range(0, count * 101 * width, 101 * width)]).tobytes()
    schedule = Schedule.unpack(Schedule.pack(block_count=1) + tables)
    schedule.piece.count, zeros = len(view), schedule.address + Schedule.NBYTES
    for table, start, length in (
        (schedule.pieces, 0, 1),
        (schedule.piece.outer, 0, 1),
        (schedule.piece.reads, 32, count),
    ):
        table.update(distance=zeros + start - table.address, length=length)
    packed = ctypes.string_at(schedule.address, Schedule.NBYTES + len(tables))
    for result in run_on_arm(tmp_path, view, memory, packed, Interleave(width, count, NEON.vector_bytes), Hints()):
        assert_same_bits(result, view)


@pytest.mark.parametrize(
    ("source", "destination"),
    [("uint8", "float32"), ("float32", "float16"), ("float64", "bfloat16"), ("float16", "int8"), ("int64", "float32")],
)
def test_casts(tmp_path, source, destination):
    matrix = np.resize(interesting_values(source), (131, 67))
    _, results = copy_on_arm(tmp_path, matrix.T, matrix.reshape(-1).view(np.uint8), "staged", np.dtype(destination))
    for result in results:
        assert_same_values(result, reference_cast(np.ascontiguousarray(matrix.T), destination))
