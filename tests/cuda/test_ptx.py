"""The PTX, as NVIDIA's assembler sees it."""

import importlib.metadata
import re
import shutil
import subprocess

import numpy as np
import pytest

import restride
from restride.backends.cuda.batch import BatchKernel
from restride.backends.cuda.direct import Direct
from restride.backends.cuda.indexed import Upload, schedule_gather
from restride.backends.cuda.kernel import compile_ptx, generate, target_for
from restride.backends.cuda.problem import ElementKind
from restride.backends.cuda.quantization import plan_launches
from restride.backends.cuda.tile import TileKernel
from restride.cli.bench.cases import WORKLOADS, large_suite, random_suite
from restride.collectives.cuda.kernels import AllReduce, AllReduceRmsNorm
from restride.formats import FORMATS
from restride.formats.quantization import Quantization, scale_shape
from restride.plan.conversion import Conversion
from restride.plan.index import Entries, Indexed, make_gather
from restride.plan.plan import Affine, Storage

from support.tools import require

# The first PTX version for each architecture that has all that the kernels use, so that its oldest driver loads them.
VERSIONS = {70: "6.3", 75: "6.3", 80: "7.0", 86: "7.1", 89: "8.1", 90: "8.1"}
# Workloads with an extent or a step that rules out 16-byte accesses on that side, or a cast that widens.
NARROW_LOADS = {"to_tensor", "yolo_bgr_nchw", "hflip_planar", "batched_transpose_bf16", "step2_slice"}
NARROW_STORES = {"hflip_planar", "batched_transpose_bf16", "ort_reverse_3d", "rotate_rgb"}
ODD = {"square_odd", "short_dims_6d"}


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    """Gives the most registers that a kernel in the PTX takes."""
    # NVIDIA's wheel puts ptxas in site-packages, not on the path.
    wheels = importlib.metadata.distributions(name="nvidia-cuda-nvcc-cu12")
    packaged = (file.locate() for wheel in wheels for file in wheel.files if file.name == "ptxas")
    ptxas = require(next(packaged, None) or shutil.which("ptxas"), "needs ptxas: pip install nvidia-cuda-nvcc-cu12")
    folder = tmp_path_factory.mktemp("ptx")

    def run(source, capability):
        (folder / "kernel.ptx").write_text(source)
        command = [ptxas, "--verbose", f"--gpu-name=sm_{capability}", "kernel.ptx", "--output-file=kernel.cubin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", result.stderr)) == {"0"}, result.stderr
        assert f".version {VERSIONS[capability]}\n" in source
        return max(map(int, re.findall(r"Used (\d+) registers", result.stderr)))

    return run


def source_for(case, capability):
    view = case.view(np.empty(case.shape, case.dtype))
    return restride.explain(view, target=f"cuda:sm_{capability}", dtype=case.cast).source


def kernel_source(kernel, capability):
    target = target_for(capability)
    return compile_ptx(generate(kernel, target).ir, target).decode()


def has_vectors(source, instruction):
    return bool(re.search(rf"{instruction}\.global\.(v4\.[bu]32|v2\.[bu]64)", source))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", WORKLOADS, ids=lambda case: case.name)
def test_workloads(assemble, case, capability):
    source = source_for(case, capability)
    # With 64 registers each, half of a multiprocessor's threads are resident.
    assert assemble(source, capability) <= 64
    assert not re.search(r"\b(div|rem)\.", source)
    assert has_vectors(source, "ld") or case.name in NARROW_LOADS | ODD
    assert has_vectors(source, "st") or case.name in NARROW_STORES | ODD


def test_other_shapes(assemble):
    for case in random_suite(1, 15) + large_suite(1, 5):
        source = source_for(case, 90)
        assert assemble(source, 90) <= 80, case.name
        assert not re.search(r"\b(div|rem)\.", source)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("types", [("u1", "f2"), ("float8_e4m3fn", "bfloat16"), (">i8", "f8"), ("f8", "f2")], ids=str)
def test_scale_and_bias_round_twice_and_stay_among_the_parameters(assemble, types, capability):
    source, destination = map(np.dtype, types)
    element = ElementKind(source.itemsize, destination.itemsize, Conversion(source, destination, affine=True))
    for kernel in (TileKernel(element, 2, 2, 2, 1, 64), Direct(element, (), 1, 1, 3, 64)):
        text = kernel_source(kernel, capability)
        assemble(text, capability)
        # The assembler may fuse a multiplication and an addition unless they name their rounding.
        assert "mul.rn.f" in text and not re.search(r"fma\.|(mul|add)\.f|\.ftz", text)


@pytest.mark.parametrize("encodes", [True, False])
@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("float8_e4m3fn", (128, 128)),
        ("float8_e4m3fn", (1, 128)),
        ("int8", (-1, 1)),
        ("mxfp4", (1, 32)),
        ("int4", (1, 128)),
        ("int4_asymmetric", (1, 128)),
        ("nvfp4", (1, 16)),
    ],
)
def test_quantising(assemble, name, block, encodes):
    dtype, shape = np.dtype("bfloat16"), (4096, 7168)
    format, grid = FORMATS[name].for_dtype(dtype), scale_shape(shape, block)
    planes = [(0, 0) if plane.is_per_tensor else np.empty(grid, plane.dtype).strides for plane in format.planes]
    strides = (2 * shape[1], 2), np.empty((2, format.data_extent(shape[1])), format.data_dtype).strides, *planes
    launches, _ = plan_launches(Quantization(format, encodes, dtype, shape, block, strides), (0,) * len(strides))
    for launch in launches:
        source = kernel_source(launch.kernel, 90)
        assert assemble(source, 90) <= 80
        assert has_vectors(source, "ld" if encodes else "st")
        assert not re.search(r"\b(div|rem)\.[su]|fma\.|(mul|add)\.f|\.ftz|\.approx|\.full", source)


@pytest.mark.parametrize("capability", [70, 80, 90])
@pytest.mark.parametrize("casts", [(), (("u1", "f4"), ("f8", "f2"), ("u1", "float8_e4m3fn"))], ids=["plain", "casts"])
def test_a_batch_reads_its_table_among_the_parameters(assemble, casts, capability):
    conversions = [Conversion(*map(np.dtype, pair)) for pair in casts]
    kinds = (ElementKind(cast.source.itemsize, cast.destination.itemsize, cast) for cast in conversions)
    source = kernel_source(BatchKernel(tuple(kinds)), capability)
    assert assemble(source, capability) <= 64
    assert has_vectors(source, "ld") and has_vectors(source, "st")
    assert not re.search(r"\b(div|rem)\.|\.local", source)


@pytest.mark.parametrize("capability", [70, 90])
@pytest.mark.parametrize(
    ("shape", "order", "dims", "result"),
    [
        ((1024, 16, 8, 128), (0, 2, 1, 3), 0, "f2"),
        ((1024, 8, 16, 16, 8), (0, 1, 2, 3, 4), (0, 3), "f2"),
        ((1 << 20, 7168), (0, 1), 0, "f2"),
        ((64, 128, 128), (0, 2, 1), 0, "f2"),
        ((64, 3, 16, 16), (0, 2, 3, 1), 0, "f4"),
        ((4096, 4096), (0, 1), 1, "f2"),
    ],
    ids=["blocks", "slots", "long offsets", "transposed", "scaled pixels", "columns"],
)
def test_copies_through_an_index(assemble, shape, order, dims, result, capability):
    compact = Storage.compact(shape, np.dtype("f2"))
    shape, strides = (tuple(each[dim] for dim in order) for each in (shape, compact.layout.stride))
    read = Indexed.of(shape, dims)
    copied = read.copied_shape(1000)
    sides = [
        (Storage(shape, restride.Layout(shape, strides), compact.dtype), read, Entries.of(np.zeros(1000, "i8"))),
        (Storage.compact(copied, np.dtype(result)), Indexed.of(copied, read.place), None),
    ]
    job = make_gather(sides, 1000, Affine((0,) * 4) if result == "f4" else None)
    (launch,) = schedule_gather(job._replace(clears=True), 0, 0)
    source = kernel_source(launch.kernel, capability)
    assert assemble(source, capability) <= 64
    assert not re.search(r"\b(div|rem)\.|\.local", source)
    assert (has_vectors(source, "ld") and has_vectors(source, "st")) or dims == 1 or result == "f4"


def test_an_upload_reads_its_data_among_the_parameters(assemble):
    source = kernel_source(Upload(), 70)
    assemble(source, 70)
    assert ".local" not in source


@pytest.mark.parametrize(
    ("capability", "dtype", "op", "world_size", "two_shot"),
    [
        *((capability, "float32", "sum", 2, False) for capability in VERSIONS),
        *((capability, dtype, "sum", 8, True) for capability in (80, 90) for dtype in ("float16", "bfloat16")),
        (90, "float64", "avg", 3, False),
        (90, "int8", "max", 4, True),
    ],
)
def test_all_reduce(assemble, capability, dtype, op, world_size, two_shot):
    source = kernel_source(AllReduce(np.dtype(dtype), op, world_size, two_shot), capability)
    assemble(source, capability)
    assert has_vectors(source, "ld") and has_vectors(source, "st")
    assert "st.release.sys" in source and "ld.acquire.sys" in source
    assert not re.search(r"\.nc\b|\.ftz|\.approx", source)


@pytest.mark.parametrize(("dtype", "two_shot"), [("bfloat16", True), ("float32", False)])
def test_all_reduce_rms_norm(assemble, dtype, two_shot):
    source = kernel_source(AllReduceRmsNorm(np.dtype(dtype), "sum", 2, two_shot), 80)
    assemble(source, 80)
    assert not re.search(r"\.nc\b|\.ftz|\.approx|fma\.", source)


@pytest.mark.parametrize(("target", "architecture"), [("cuda", 90), (" CUDA:SM_80 ", 80), ("cuda:sm_120", 90)])
def test_targets_as_people_write_them(target, architecture):
    assert f".target sm_{architecture}\n" in restride.explain(np.empty((64, 64)).T, target=target).source


@pytest.mark.parametrize(("target", "complaint"), [("cuda:sm_60", "too old"), ("cuda:hopper", "such as 'cuda:sm_90'")])
def test_other_targets_are_refused(target, complaint):
    with pytest.raises(ValueError, match=complaint):
        restride.explain(np.empty(3), target=target)


@pytest.mark.parametrize(
    ("dtype", "instruction", "since"),
    [("bfloat16", "cvt.rn.bf16x2.f32", 80), ("float8_e4m3fn", "e4m3x2.f32", 89), ("float8_e5m2", "e5m2x2.f32", 89)],
)
def test_the_hardware_converts_where_it_can(assemble, dtype, instruction, since):
    for capability in (75, 80, 89, 90):
        source = restride.explain(np.empty(4096, np.float32), target=f"cuda:sm_{capability}", dtype=dtype).source
        assert (instruction in source) == (capability >= since)
        assemble(source, capability)


@pytest.mark.parametrize(
    ("format", "global_scale", "capability"),
    [("float8_e4m3fn", "none", 90), ("nvfp4", "array", 70), ("nvfp4", "unknown", 80), ("nvfp4", "measured", 89)],
)
def test_quantised_norms_assemble_without_spills(assemble, format, global_scale, capability):
    dtype, target = np.dtype("bfloat16"), target_for(capability)
    kernel = AllReduceRmsNorm(dtype, "sum", 2, False, True, FORMATS[format].for_dtype(dtype), global_scale)
    assert assemble(compile_ptx(generate(kernel, target).ir, target).decode(), capability) <= 128
