"""`restride bench --device vulkan`: timestamp queries around our shaders, a plain copy and a naive permute."""

from collections.abc import Sequence
from string import Template
from typing import NamedTuple

import numpy as np

import restride
from restride.arrays.dtypes import to_dtype
from restride.backends.vulkan.device import Dispatch, VulkanDevice, open_device
from restride.caches import cached
from restride.cli.bench.cases import WORKLOADS, Case
from restride.cli.bench.copies import Measurement, make_input, require_same_bytes
from restride.cli.bench.report import announced, print_measurements, with_progress
from restride.layout.rounding import ceil_div
from restride.vulkan import Tensor, upload

_QUICK_BYTES = 7_000_000
_INVOCATIONS = 128

_SHADER = Template("""
@group(0) @binding(0) var<storage> source: array<$SOURCE>;
@group(0) @binding(1) var<storage, read_write> destination: array<$DESTINATION>;
$DECLARATIONS
@compute @workgroup_size($INVOCATIONS)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
    let index = id.y * grid.x * $INVOCATIONS + id.x;
    $BODY
}""")
_NAIVE_LOCATE = """
    if index >= dims[0].x { return; }
    var rest = index;
    var offset = 0u;
    for (var dim = dims[0].y; dim > 0; dim--) {
        offset += rest % dims[dim].x * dims[dim].y;
        rest /= dims[dim].x;
    }"""
_NAIVE_PART_OF_A_WORD = Template("""
    let mask = (1u << $BITS) - 1;
    let value = (source[offset / $COUNT] >> (offset % $COUNT * $BITS)) & mask;
    atomicAnd(&destination[index / $COUNT], ~(mask << (index % $COUNT * $BITS)));
    atomicOr(&destination[index / $COUNT], value << (index % $COUNT * $BITS));""")


class _VulkanCase(NamedTuple):
    """A side with a packed dim is a texture."""

    suite: str
    case: Case
    source_packed_dim: int | None = None
    packed_dim: int | None = None


_FEATURES = (1, 64, 128, 128)
_JOBS = (
    *(_VulkanCase("buffers", case) for case in WORKLOADS if case.index == (...,) and to_dtype(case.dtype).isnative),
    _VulkanCase("textures", Case("pack_channels", _FEATURES, "float32", (0, 1, 2, 3)), None, -3),
    _VulkanCase("textures", Case("unpack_channels", _FEATURES, "float32", (0, 1, 2, 3)), -3, None),
    _VulkanCase("textures", Case("width_to_channels", _FEATURES, "float16", (0, 1, 2, 3)), -1, -3),
    _VulkanCase("textures", Case("nchw_nhwc", _FEATURES, "float16", (0, 2, 3, 1)), -3, -3),
    _VulkanCase("textures", Case("square_texture", (1024, 1024), "float32", (1, 0)), -1, -1),
)


def run(quick: bool, as_json: bool, match: str) -> None:
    device = open_device()
    if "timestamp-query" not in device.wgpu.features:
        raise ValueError(f"{device.description} has no timestamp queries, which this benchmark needs")
    # The rivals' shaders take one binding for each side.
    largest = _QUICK_BYTES if quick else device.binding_bytes
    jobs = [job for job in _JOBS if job.case.nbytes <= largest and match in job.case.name]
    rows = [announced(_measure(job, device, rounds=2 if quick else 5)) for job in with_progress(jobs, match)]
    warning = ": this driver runs on the CPU, and says little about a GPU" if device.is_software else ""
    print_measurements(rows, as_json, device.description + warning, software=device.is_software)


def _measure(job: _VulkanCase, device: VulkanDevice, rounds: int) -> Measurement:
    case, base = job.case, make_input(job.case)
    view = case.view(base)
    expected = view.astype(case.result_dtype, order="C")
    moved = (base.nbytes + expected.nbytes) // 2
    source, out = _upload(base, job.source_packed_dim), _upload(np.zeros_like(expected), job.packed_dim)
    plain = [upload(np.zeros(moved, np.uint8)) for _ in range(2)]
    with device.recording() as ours:
        restride.permute_copy(source, case.permutation or (), out=out, dtype=case.cast)
    work = {"copy": [_plain_copy(device, *plain)], "restride": ours}
    outputs = {"restride": out}
    if job.suite == "buffers" and not case.cast:
        outputs["naive"] = upload(np.zeros_like(expected))
        work["naive"] = [_naive_permute(device, source, outputs["naive"], view)]

    seconds = dict.fromkeys(work, float("inf"))
    for _ in range(rounds):
        for name, dispatches in work.items():
            seconds[name] = min(seconds[name], _time(device, dispatches))
    for name, output in outputs.items():
        require_same_bytes(output.numpy(), expected, name, case)
    return Measurement(job.suite, "into an existing tensor", case.name, moved, seconds)


def _upload(array: np.ndarray, packed_dim: int | None) -> Tensor:
    return upload(array, "buffer" if packed_dim is None else "texture", packed_dim)


def _time(device: VulkanDevice, dispatches: Sequence[Dispatch]) -> float:
    gpu = device.wgpu
    timestamps = gpu.create_query_set(type="timestamp", count=2)
    resolved = gpu.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
    device.submit(dispatches, timestamps)
    encoder = gpu.create_command_encoder()
    encoder.resolve_query_set(timestamps, 0, 2, resolved, 0)
    gpu.queue.submit([encoder.finish()])
    start, end = gpu.queue.read_buffer(resolved).cast("Q")
    # WebGPU counts nanoseconds. Where a driver's ticks are longer, the ratios still hold.
    return max(int(end - start), 1) * 1e-9


def _plain_copy(device: VulkanDevice, source: Tensor, destination: Tensor) -> Dispatch:
    pipeline = _pipeline(
        device, "vec4u", "vec4u", "if index < arrayLength(&source) { destination[index] = source[index]; }"
    )
    bindings = {0: {"buffer": source.resource}, 1: {"buffer": destination.resource}}
    return Dispatch(pipeline, bindings, ceil_div(source.resource.size, 16 * _INVOCATIONS))


def _naive_permute(device: VulkanDevice, source: Tensor, destination: Tensor, view: np.ndarray) -> Dispatch:
    """One element for each invocation, found by a division for each dim."""
    size, dims = view.itemsize, "@group(0) @binding(2) var<storage> dims: array<vec2u>;"
    if size < 4:
        body = _NAIVE_PART_OF_A_WORD.substitute(BITS=8 * size, COUNT=4 // size)
        pipeline = _pipeline(device, "u32", "atomic<u32>", _NAIVE_LOCATE + body, dims)
    else:
        element = {4: "u32", 8: "vec2u", 16: "vec4u"}[size]
        pipeline = _pipeline(device, element, element, _NAIVE_LOCATE + "destination[index] = source[offset];", dims)
    table = np.array([(view.size, view.ndim), *zip(view.shape, np.array(view.strides) // size)], np.uint32)
    buffers = source.resource, destination.resource, device.wgpu.create_buffer_with_data(data=table, usage="STORAGE")
    return Dispatch(
        pipeline, {n: {"buffer": buffer} for n, buffer in enumerate(buffers)}, ceil_div(view.size, _INVOCATIONS)
    )


@cached
def _pipeline(device: VulkanDevice, source: str, destination: str, body: str, declarations: str = "") -> object:
    fields = {"SOURCE": source, "DESTINATION": destination, "BODY": body, "DECLARATIONS": declarations}
    return device.build(_SHADER.substitute(fields, INVOCATIONS=_INVOCATIONS))
