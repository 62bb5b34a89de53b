"""The kernels, driver and schedule that the JIT makes on an ARM host, linked into a program for qemu-aarch64."""

import numpy as np
import pytest
from embedded.exports import BLANK, span_of
from embedded.machines import Buffer, start_objects

from restride import arrays
from restride.backends.cpu import launch
from restride.backends.cpu.driver import JOB, SCHEDULE, generate_driver
from restride.backends.cpu.schedule import make_schedule
from restride.backends.cpu.tables import pack_schedule
from restride.jit import compiler
from restride.jit.target import Target
from restride.ops.request import Request, check
from restride.plan.changes import unchanged

from support.casts import assert_same_values, interesting_values, reference_cast
from support.configure import TUNINGS
from support.guarded import Placement, assert_same_bits
from support.patterns import PATTERNS

NEON = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"+neon"}))

# What the call from Python does, on one thread, and the little of libc that the code needs.
CALLER = """
@schedule = internal global [{length} x i64] [{words}]
@heap = internal global [1048576 x i8] zeroinitializer, align 16
declare void @fill()
declare i64 @drive(ptr)
define ptr @malloc(i64 %size) {{ ret ptr @heap }}
define void @free(ptr %memory) {{ ret void }}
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
  store ptr @fill, ptr getelementptr (i64, ptr @schedule, i64 {kernel})
  %job = alloca i64, i64 16
  {stores}
  %status = call i64 @drive(ptr %job)
  %result = trunc i64 %status to i32
  ret i32 %result
}}"""


def copy_on_arm(folder, view, memory, tuned, dtype=None):
    """Gives the kind of kernel, and the results with the arrays against either guard page."""
    plan = check(Request(unchanged, (), arrays.operand(view).description, dtype=dtype)).plan()
    schedule = make_schedule(plan, NEON, TUNINGS[tuned])
    code, record = launch.kernel_code(schedule.fit.kernel, NEON), pack_schedule(schedule, plan, 0, 0)
    generate_driver(code, schedule.flush, NEON)
    job = {"schedule": "ptr @schedule", "source": "ptr %source", "destination": "ptr %destination"}
    job |= {"share": "i64 1", "next_block": "i64 0", "end_block": f"i64 {record[SCHEDULE.index('block_count')]}"}
    caller = CALLER.format(
        length=len(record),
        words=", ".join(f"i64 {word}" for word in record),
        kernel=SCHEDULE.index("kernel"),
        stores="\n".join(
            f"%{name}.at = getelementptr i64, ptr %job, i64 {JOB.index(name)}\nstore {value}, ptr %{name}.at"
            for name, value in job.items()
        ),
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
    return schedule.fit.kernel.kind, results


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


@pytest.mark.parametrize(
    ("source", "destination"),
    [("uint8", "float32"), ("float32", "float16"), ("float64", "bfloat16"), ("float16", "int8"), ("int64", "float32")],
)
def test_casts(tmp_path, source, destination):
    matrix = np.resize(interesting_values(source), (131, 67))
    _, results = copy_on_arm(tmp_path, matrix.T, matrix.reshape(-1).view(np.uint8), "staged", np.dtype(destination))
    for result in results:
        assert_same_values(result, reference_cast(np.ascontiguousarray(matrix.T), destination))
