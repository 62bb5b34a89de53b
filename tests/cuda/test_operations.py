"""Every operation on CUDA arrays, against torch, einops and exact arithmetic."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings

import restride

from support.casts import (
    DESTINATIONS,
    SOURCES,
    assert_same_values,
    interesting_values,
    random_factor,
    reference_cast,
    reference_scaled,
)
from support.guarded import Placement, assert_same_bits, bits
from support.operations import NAMES, check_operation, check_view_op_cases, random_operation, shape_for
from support.strategies import generators, random_placement, random_shape

FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
# Nearly every example compiles kernels of its own.
few = settings(max_examples=max(1, settings().max_examples // 10))


def on(gpu):
    return lambda operation, array: operation(gpu.ndarray(array)).get()


def test_outside_cases(gpu):
    check_view_op_cases(on(gpu))


@pytest.mark.parametrize("name", NAMES)
@few
@given(generators)
def test_against_the_reference(gpu, name, random):
    shape = shape_for(random, name, random_shape(random, 8000))
    dtype = np.dtype(random.choice(["u1", "f2", "f4", "f8", "c16", "V3", "V24"]))
    array, _ = random_placement(random, shape, dtype.itemsize).build(dtype)
    operation = random_operation(random, shape, name)
    check_operation(operation, array, on(gpu))
    if (expected := operation.expected(array)) is not None:
        placement = random_placement(random, expected.shape, dtype.itemsize, writable=True)
        (out, memory), (model, model_memory) = placement.build(dtype), placement.build(dtype)
        operation(gpu.ndarray(array), out=gpu.ndarray(out)).get()
        np.copyto(bits(model), bits(expected))
        assert np.array_equal(memory, model_memory)


@pytest.mark.parametrize("source", SOURCES)
def test_every_cast(gpu, source):
    values = interesting_values(source)
    # An odd step keeps some of everything, and a multiple of 16 needs no second kernel for the end.
    values = values[:: 7 if gpu.driver and values.size > 10_000 else 1]
    values = np.resize(values, -(-values.size // 16) * 16)
    for destination in DESTINATIONS:
        expected = values if destination == source else reference_cast(values, destination)
        assert_same_values(restride.contiguous(gpu.ndarray(values), dtype=destination).get(), expected)


@pytest.mark.parametrize("source", FLOATS)
def test_casts_between_floats_have_the_cpus_bits_even_for_nan(gpu, source):
    dtype = np.dtype(source)
    # Every top byte, so both signs, quiet and signalling NaNs, and ties. The bytes below it are random.
    raw = np.random.default_rng(0).integers(0, 256, (4096, dtype.itemsize), np.uint8)
    raw[:, -1] = np.resize([*range(256), *[0x7F, 0xFF] * 128], len(raw))
    raw[::3, :-2], raw[1::2, -2:-1] = 0, raw[1::2, -2:-1] | 0xF0
    values = raw.view(dtype).reshape(-1)
    for destination in FLOATS:
        expected = restride.contiguous(values, dtype=destination)
        assert_same_bits(restride.contiguous(gpu.ndarray(values), dtype=destination).get(), expected)


@settings(max_examples=3 * few.max_examples)
@given(generators)
def test_casts_scales_and_biases_on_any_layout(gpu, random):
    shape, source = random_shape(random, 5000, max_rank=4), np.dtype(random.choice([*SOURCES, ">f4", ">i2"]))
    array, _ = random_placement(random, shape, source.itemsize).build(source)
    if shape and random.random() < 0.5:
        destination, (scale, bias) = random.choice(DESTINATIONS[1:]), (random_factor(random, shape) for _ in range(2))
        expected = reference_scaled(array, scale, bias, destination)
        options = {
            "scale": random.choice([scale, gpu.ndarray(scale)]),
            "bias": random.choice([bias, gpu.ndarray(bias)]),
        }
    else:
        destination = random.choice(
            [name for name in (*DESTINATIONS, "complex64", "complex128") if name != source.name]
        )
        options, expected = {}, reference_cast(array, destination)
    out, _ = random_placement(random, shape, expected.itemsize, writable=True).build(destination)
    result = restride.contiguous(gpu.ndarray(array), out=gpu.ndarray(out), dtype=destination, **options)
    assert_same_values(result.get(), np.asarray(expected))


@pytest.mark.parametrize("destination", ["uint8", "float64"])
def test_scales_that_stay_on_the_device_or_are_spread_out_there(gpu, destination):
    array = np.random.default_rng(0).normal(size=(300, 64)).astype("f4") * 50
    column, row = array[:, 5:6], -np.abs(array[7, ::-1]).astype("f2")
    for scale, bias in [(gpu.ndarray(column), None), (2, gpu.ndarray(row)), (column, row), (gpu.ndarray(array), row)]:
        expected = reference_scaled(array, *(getattr(given, "host", given) for given in (scale, bias)), destination)
        transposed = gpu.ndarray(np.asfortranarray(array))
        assert_same_values(restride.contiguous(transposed, dtype=destination, scale=scale, bias=bias).get(), expected)
        if gpu.driver:
            assert len(gpu.driver.launches) < 12
            gpu.driver.launches.clear()


def test_a_scale_may_be_the_destination_but_not_on_another_device(emulated):
    host = np.arange(12, dtype="f4").reshape(3, 4)
    expected, array = host * host[::-1], emulated.ndarray(host)
    assert_same_bits(restride.contiguous(array, scale=array[::-1], out=array).get(), expected)
    with pytest.raises(TypeError, match="scale is on cuda:1"):
        restride.contiguous(array, scale=emulated.ndarray(host, 1))


def test_complex_casts(gpu):
    values = interesting_values("float64")[:2048].view("c16").reshape(32, 32)
    narrow = restride.permute_copy(gpu.ndarray(values), (1, 0), dtype="complex64")
    assert_same_values(narrow.get(), reference_cast(values.T, "c8"))
    real = values.real
    joined = restride.cat([narrow, gpu.ndarray(real)]).get()
    assert_same_values(joined, np.concatenate([reference_cast(part, "c16") for part in (narrow.get(), real)]))


@pytest.mark.parametrize("shape", [(3, 40, 48), (700, 1, 20), (64, 6, 32)])
@pytest.mark.parametrize("destination", ["float16", "float64"])
def test_normalising_channels_even_more_than_one_launch_holds(gpu, shape, destination):
    random = np.random.default_rng(0)
    image = random.integers(0, 256, (*shape[1:], shape[0]), np.uint8)
    scale, bias = random.normal(size=(2, shape[0], 1, 1))
    result = restride.permute_copy(gpu.ndarray(image), (2, 0, 1), dtype=destination, scale=scale, bias=bias)
    assert_same_values(result.get(), reference_scaled(image.transpose(2, 0, 1), scale, bias, destination))


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_joins(gpu, dim):
    random = np.random.default_rng(0)
    parts = [random.integers(0, 100, (5, 9, 71)).astype(dtype) for dtype in ("u1", "f2", "f2")]
    parts[1] = np.asfortranarray(parts[1])
    on_gpu = [gpu.ndarray(part) for part in parts]
    assert_same_bits(restride.cat(on_gpu, dim).get(), np.concatenate(parts, dim))
    assert_same_bits(restride.stack(on_gpu, dim).get(), np.stack(parts, dim))


@pytest.mark.parametrize(
    ("read", "written"),
    [(np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:]), (np.s_[:, ::2], np.s_[:, 1::2]), (np.s_[:, :75], np.s_[:, 75:])],
)
def test_overlap_is_as_if_the_input_was_copied_first(gpu, read, written):
    host = np.random.default_rng(0).integers(0, 256, (70, 150), np.uint8)
    expected, array = host.copy(), gpu.ndarray(host)
    expected[written] = host[read]
    restride.contiguous(array[read], out=array[written])
    assert_same_bits(array.get(), expected)


def test_the_gaps_of_a_structured_dtype_are_left_alone(gpu):
    whole, _ = Placement((30, 20), (160, 8)).build([("a", "u2"), ("b", "u2"), ("c", "f4")])
    source, _ = Placement((30, 20), (8, 240)).build(whole[["a", "c"]].dtype, seed=1)
    expected = whole.copy()
    expected[["a", "c"]] = source
    restride.contiguous(gpu.ndarray(source), out=gpu.ndarray(whole[["a", "c"]])).get()
    assert_same_bits(whole, expected)


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}])
def test_a_compiled_kernel_serves_any_size_and_alignment_without_compiling(gpu, options):
    example = restride.from_dlpack(gpu.ndarray(np.zeros((32, 48, 3), np.int16))).mark_layout_dynamic()
    kernel = restride.compile(restride.permute_copy, example, (2, 0, 1), **options)
    before = restride.cache_info().kernels
    for shape, slack in [((32, 48, 3), 0), ((7, 5, 3), 0), ((9, 70, 33), 2), ((64, 2, 64), 1), ((0, 4, 3), 0)]:
        array, _ = Placement(shape, (2 * shape[1] * shape[2], 2 * shape[2], 2), slack=slack).build(np.int16)
        expected = array.transpose(2, 0, 1).astype(options.get("dtype", np.int16))
        assert_same_bits(kernel(gpu.ndarray(array)).get(), expected)
    assert restride.cache_info().kernels == before


@pytest.mark.parametrize("on_device", [False, True])
def test_wide_types_are_scaled_in_float64(gpu, on_device):
    def scaled(call, array, bias):
        return call(array, dtype="f4", bias=gpu.ndarray(np.float64([bias])) if on_device else bias).get().tolist()

    times = gpu.ndarray(np.float64([1700000001.25, 1700000002.5]))
    whole, byte = gpu.ndarray(np.int32([2**24 + 1])), gpu.ndarray(np.uint8([1]))
    for _ in range(2):  # the first call is Python's, and the second the builtin's
        assert scaled(restride.contiguous, times, -17e8) == [1.25, 2.5]
        assert scaled(functools.partial(restride.index_select, dim=0, index=[1]), times, -17e8) == [2.5]
        assert scaled(restride.collate, [byte, whole, byte], -(2**24)) == [[1 - 2**24], [1], [1 - 2**24]]
        assert restride.contiguous(whole, bias=0).get().tolist() == [2**24 + 1]


def test_cupy_arrays_promote_as_numpys_do(gpu):
    items = [np.int64([70000]), np.float16([1])]
    for _ in range(2):
        assert_same_bits(restride.cat(list(map(gpu.ndarray, items))).get(), np.concatenate(items))
