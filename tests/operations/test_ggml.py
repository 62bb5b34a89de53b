"""GGUF's block types, bit for bit against libggml and next to guard pages."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import restride
from restride.backends.cpu import ggml, ggml_body, tile_driver
from restride.formats.ggml import GGML_NAMES, ggml_format
from restride.jit import compiler
from restride.jit.target import Target

from support.configure import CPU_LEVELS, configured
from support.ggml_blocks import RECORDED, RECORDED_COUNT, awkward_values, digest
from support.guarded import Placement, assert_same_bits, bits, guarded_bytes
from support.llama_cpp import block_sizes, reference_dequantize, reference_quantize
from support.quantization import random_placement

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered in cast")
# The host's code, the oldest x86's, and the code for AVX-512's 16 lanes, which LLVM splits for the host.
FORMS = ["host", *({"baseline"} & {*CPU_LEVELS}), "16 lanes"]


@contextmanager
def in_form(form):
    def widened(*arguments):
        return replace(ggml_body.GgmlBody(*arguments), width=16)

    if form != "16 lanes":
        with configured(form):
            yield
        return
    with mock.patch.object(ggml, "GgmlBody", widened), mock.patch.dict(tile_driver._plans, clear=True):
        yield


def guarded(array, at_end=True):
    copy = guarded_bytes(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def assert_same_floats(actual, expected):
    """A NaN may be any NaN."""
    is_nan = np.isnan(expected.astype(np.float32))
    assert np.array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


def check_both_ways(values, name):
    data = reference_quantize(values, name)
    back = reference_dequantize(data, name).astype(values.dtype)
    for at_end in (False, True):
        out, restored = guarded(~data, at_end), guarded(np.ones_like(back), at_end)
        result, scale = restride.quantize(guarded(values, at_end), name, out=(out, None))
        assert result is out and scale is None
        assert_same_bits(out, data)
        assert_same_floats(restride.dequantize(out, None, name, dtype=values.dtype, out=restored), back)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", GGML_NAMES)
def test_the_bytes_are_those_of_libggml(name, form):
    values = awkward_values(65, seed=1)
    with in_form(form):
        # In order, a whole vector takes the short paths. Shuffled, its lanes need different ones.
        check_both_ways(np.concatenate([values, np.random.default_rng(0).permutation(values)[:301]]), name)
        check_both_ways(values[0, : ggml_format(name).block], name)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_values(dtype, form):
    values = awkward_values(8).astype(dtype)
    with in_form(form):
        for name in ("q4_0", "q5_1", "q4_k") if form == "host" else ("q4_0",):
            check_both_ways(values[np.isfinite(values).all(1)], name)


@pytest.mark.parametrize("name", GGML_NAMES)
def test_any_bytes_are_read_as_libggml_reads_them(name):
    data = np.random.default_rng(0).integers(0, 256, (5, 200 * ggml_format(name).nbytes), np.uint8)
    expected = reference_dequantize(data, name)
    for dtype in ("float32", "bfloat16"):
        assert_same_floats(restride.dequantize(guarded(data), None, name, dtype=dtype), expected.astype(dtype))


@pytest.mark.parametrize("name", GGML_NAMES)
def test_the_sizes_and_the_record_for_other_systems_are_right(name):
    assert (ggml_format(name).block, ggml_format(name).nbytes) == block_sizes(name)
    data = reference_quantize(awkward_values(RECORDED_COUNT), name)
    assert (digest(data), digest(reference_dequantize(data, name))) == RECORDED[name]


@pytest.mark.parametrize("name", GGML_NAMES)
def test_a_block_that_is_not_finite_becomes_nan_and_affects_no_other(name):
    block, generator = ggml_format(name).block, np.random.default_rng(0)
    values = generator.standard_normal((70, block), np.float32)
    expected, spoiled = reference_quantize(values, name), [0, 9, 33, 68, 69]
    values[spoiled, generator.integers(0, block, 5)] = np.nan, -np.nan, np.inf, -np.inf, np.nan
    expected[spoiled] = 0
    expected.view(np.float16)[spoiled, ggml_format(name).halves[0] // 2] = np.nan
    data, _ = restride.quantize(values, name)
    assert_same_bits(data, expected)
    assert np.isnan(restride.dequantize(data, None, name, dtype="float32")[spoiled]).all()


@pytest.mark.parametrize("seed", range(30))
def test_any_strides_tiles_and_threads(seed):
    chooser = random.Random(seed)
    name, dtype = chooser.choice(["q4_0", "q8_0", "q6_k"]), np.dtype(chooser.choice(["f4", "f4", ">f4", "f8"]))
    shape = (chooser.choice([1, 3]), chooser.choice([1, 5, 37]), chooser.choice([1, 3, 9]) * ggml_format(name).block)

    def placed(shape, dtype):
        placement = random_placement(chooser, shape, dtype.itemsize, writable=True)
        if chooser.random() < 0.5:
            placement = Placement(shape, np.empty(shape, dtype, chooser.choice("CCF")).strides)
        return (*placement.build(dtype, seed), *placement.build(dtype, seed))

    def check(call, expected):
        out, memory, model, model_memory = placed(expected.shape, expected.dtype)
        call(out)
        np.copyto(bits(model), bits(expected))
        assert np.array_equal(memory, model_memory)
        return out

    values = placed(shape, dtype)[0]
    values[...] = np.random.default_rng(seed).standard_normal(shape)
    expected = reference_quantize(values, name)
    with (
        configured(tuned={"stream_bytes": 0, "thread_bytes": 64, "release_gil_bytes": 0}, thread_count=3),
        mock.patch.multiple(ggml, TILE_VALUES=512, STAGED_TILE_VALUES=1024, STREAMED_RUN_BYTES=0),
        mock.patch.dict(tile_driver._plans, clear=True),
    ):
        data = check(lambda out: restride.quantize(values, name, out=(out, None)), expected)
        back = reference_dequantize(expected, name).astype(dtype)
        check(lambda out: restride.dequantize(data, None, name, dtype=dtype, out=out), back)


def test_repeated_float8_and_empty_inputs():
    row = np.linspace(-2, 3, 64, dtype=np.float32)
    for values in (np.broadcast_to(row, (40, 64)), np.broadcast_to(row[:, None], (64, 32)), row.astype("float8_e5m2")):
        assert_same_bits(restride.quantize(values, "q8_0")[0], reference_quantize(values, "q8_0"))
    for shape, data_shape in (((0, 256), (0, 144)), ((3, 0), (3, 0))):
        data, _ = restride.quantize(np.zeros(shape, np.float32), "q4_k")
        assert (data.shape, restride.dequantize(data, None, "q4_k").shape) == (data_shape, shape)


def test_a_result_may_overlap_its_input():
    values = awkward_values(4)[:12].ravel()
    expected = reference_quantize(values, "q8_0")
    data = values.view(np.uint8)[4000 : 4000 + expected.size]
    assert_same_bits(restride.quantize(values, "q8_0", out=(data, None))[0], expected)
    restride.dequantize(data, None, "q8_0", dtype="float32", out=values)
    assert_same_bits(values, reference_dequantize(expected, "q8_0"))


def test_calls_from_several_threads():
    inputs = [awkward_values(4, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for values, (data, _) in zip(inputs, pool.map(restride.quantize, inputs, [" Q4_K "] * 8)):
            assert_same_bits(data, reference_quantize(values, "q4_k"))


@pytest.mark.parametrize("compiles", [False, True])
def test_tensors(compiles):
    def round_trip(values, out):
        data, scale = restride.quantize(values, "Q4_K", block=(1, 256), out=(out, None))
        return scale, restride.dequantize(data, scale, "Q4_K", dtype=torch.float32)

    values, out = torch.from_numpy(awkward_values(1)[:3]), torch.zeros(3, 144, dtype=torch.uint8)
    scale, back = (torch.compile(round_trip, backend="aot_eager", fullgraph=True) if compiles else round_trip)(
        values, out
    )
    assert scale is None
    assert_same_bits(out.numpy(), reference_quantize(values.numpy(), "q4_k"))
    assert_same_bits(back.numpy(), reference_dequantize(out.numpy(), "q4_k"))


_VALUES, _DATA = np.zeros((2, 256), np.float32), np.zeros((2, 144), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: restride.quantize(_VALUES[:, :96], "q4_k"), ValueError, r"\(2, 96\).*expected a multiple of 256"),
        (lambda: restride.quantize(np.zeros((), "f4"), "q8_0"), ValueError, "expected a multiple of 32"),
        (lambda: restride.quantize(_DATA, "q8_0"), TypeError, "expected floats"),
        (lambda: restride.quantize(_VALUES, "iq4_xs"), ValueError, "expected one of .*q4_k"),
        (lambda: restride.quantize(_VALUES, "q4_k", block=(32,)), ValueError, r"expected None or \(256,\)"),
        (lambda: restride.quantize(_VALUES, "q4_k", out=_DATA), TypeError, r"out=\(data, None\)"),
        (lambda: restride.quantize(_VALUES, "q4_k", out=(_DATA, _DATA)), TypeError, r"out=\(data, None\)"),
        (lambda: restride.quantize(_VALUES, "q6_k", out=(_DATA, None)), ValueError, r"expected \(2, 210\)"),
        (lambda: restride.dequantize(_DATA, _VALUES, "q4_k"), TypeError, "expected None"),
        (lambda: restride.dequantize(_DATA, None, "q6_k"), ValueError, "expected a multiple of 210"),
        (lambda: restride.dequantize(_VALUES, None, "q4_k"), TypeError, "expected uint8"),
        (lambda: restride.dequantize(_DATA, None, "q4_k", dtype="int32"), TypeError, "cannot hold the result"),
        (lambda: restride.dequantize(_DATA, None, "q4_k", out=_VALUES), TypeError, "pass dtype="),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        (
            Target("x86_64-unknown-linux-gnu", "x86-64-v4", frozenset({"+avx512bw", "+avx512vl", "+f16c"})),
            r"vmulps.*zmm",
        ),
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1"), r"fmul\s+v\d+\.4s"),
    ],
    ids=["AVX-512", "NEON"],
)
def test_other_targets_use_whole_vectors_and_fuse_nothing(target, wanted):
    body = ggml_body.GgmlBody(ggml_format("q4_k"), True, np.dtype("float16"), target.vector_bytes // 4, 0)
    assembly = compiler.assembly(str(tile_driver._generate_driver(body, target)), target)
    assert re.search(wanted, assembly)
    assert not re.search(r"\b(vfn?m(add|sub)|fn?m(add|sub)|fml[as])", assembly)
