"""Casts, scales and biases in the same pass as the copy."""

import numpy as np
import pytest
import torch
from hypothesis import given

import restride

from support.casts import DESTINATIONS, FLOATS, SOURCES, assert_same_values, interesting_values, reference_cast
from support.configure import CPU_LEVELS, TUNINGS, configured
from support.guarded import assert_same_bits, bits
from support.strategies import generators, random_placement, random_shape


# The baseline has no F16C, so it takes the integer forms of the half conversions.
@pytest.mark.parametrize("level", sorted({CPU_LEVELS[0], CPU_LEVELS[-1]}))
@pytest.mark.parametrize("source", SOURCES)
def test_every_pair(level, source):
    values = interesting_values(source)
    with configured(level=level):
        for destination in DESTINATIONS:
            if destination != source:
                assert_same_values(restride.contiguous(values, dtype=destination), reference_cast(values, destination))


@pytest.mark.parametrize("name", ["i2", "f2", "u4", "f4", "f8", "c8", "c16", "M8[s]", "U2"])
def test_byte_order_alone_keeps_every_bit(name):
    little, big = np.dtype(f"<{name}"), np.dtype(f">{name}")
    array = np.frombuffer(np.random.default_rng(0).bytes(600 * big.itemsize), big).reshape(20, 30)
    swapped = restride.permute_copy(array, (1, 0), dtype=little)
    assert_same_bits(swapped, array.byteswap().view(little).T)
    assert_same_bits(restride.permute_copy(swapped, (1, 0), dtype=big), array)


PAIRS = [("u1", "f4"), ("u1", "bfloat16"), (">f4", "f2"), ("f8", "i1"), ("i2", ">f8")]


@pytest.mark.parametrize("tuned", TUNINGS)
def test_any_layout_with_a_cast(cpu_level, tuned):
    @given(generators)
    def copies(random):
        shape, (source_dtype, dtype) = random_shape(random, 8000), map(np.dtype, random.choice(PAIRS))
        source, _ = random_placement(random, shape, source_dtype.itemsize).build(source_dtype)
        placement = random_placement(random, shape, dtype.itemsize, writable=True)
        (out, memory), (model, model_memory) = placement.build(dtype), placement.build(dtype)
        with configured(tuned=tuned, thread_count=random.choice([1, 3])):
            restride.copyto(out, source)
        assert_same_values(
            out.astype(dtype.newbyteorder("=")), np.asarray(reference_cast(source, dtype.newbyteorder("=")))
        )
        np.copyto(bits(model), bits(out))
        assert np.array_equal(memory, model_memory)

    copies()


@pytest.mark.parametrize("tuned", TUNINGS)
@given(generators)
def test_scale_and_bias(tuned, random):
    shape, source_dtype = random_shape(random, 8000), np.dtype(random.choice(["u1", "u1", "f4"]))
    dtype = np.dtype(random.choice(FLOATS) if source_dtype == "u1" else "f4")
    source, _ = random_placement(random, shape, source_dtype.itemsize).build(source_dtype)
    dim, generator = random.randint(0, len(shape)), np.random.default_rng(0)
    varying = (*shape[dim : dim + 1], *[1] * (len(shape) - dim - 1))
    scale, bias = (random.choice([None, 0.1, generator.normal(size=varying)]) for _ in range(2))
    working = np.float64 if dtype == "f8" else np.float32
    with np.errstate(all="ignore"):
        exact = source.astype(working)
        exact = exact if scale is None else exact * working(scale)
        exact = exact if bias is None else exact + working(bias)
    out, _ = random_placement(random, shape, dtype.itemsize, writable=True).build(dtype)
    with configured(tuned=tuned, thread_count=random.choice([1, 3])):
        for destination in (None, out):
            result = restride.contiguous(source, out=destination, dtype=dtype, scale=scale, bias=bias)
            assert_same_values(result, np.asarray(reference_cast(np.asarray(exact), dtype)))


def test_normalising_images_of_many_sizes():
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    scale, bias = (1 / (255 * deviation)).view(3, 1, 1), (-mean / deviation).view(3, 1, 1)
    for height in (200, 201, 211):
        image = torch.randint(0, 256, (height, 190, 3), dtype=torch.uint8)
        result = restride.rearrange(image, "h w c -> c h w", dtype=torch.float32, scale=scale, bias=bias)
        assert torch.equal(result, image.permute(2, 0, 1).float() * scale + bias)


def test_a_scale_may_vary_along_a_merged_dim():
    array, scale = np.arange(120, dtype=np.float32).reshape(4, 5, 6), np.arange(24, dtype=np.float32)[:, None]
    result = restride.rearrange(array, "a b c -> (c a) b", scale=scale)
    assert_same_bits(result, array.transpose(2, 0, 1).reshape(24, 5) * scale)


@pytest.mark.parametrize("spelling", ["float16", " Float16 ", "torch.float16", "half", "<f2", np.float16, torch.half])
def test_spellings_of_a_dtype(spelling):
    assert restride.contiguous(np.ones(2), dtype=spelling).dtype == np.float16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": "float8_e4m3fn"}, TypeError, "cannot cast"),
        ({"dtype": "complex64"}, TypeError, "cannot cast"),
        ({"dtype": "m8[s]"}, TypeError, "cannot cast"),
        ({"dtype": object}, TypeError, "cannot cast"),
        ({"dtype": "float"}, TypeError, "float32 or float64"),
        ({"dtype": "int32", "scale": 2}, TypeError, "floating result"),
        ({"scale": np.ones(3)}, ValueError, "does not broadcast"),
        ({"scale": np.ones((1, 1, 1))}, ValueError, "does not broadcast"),
        ({"scale": np.ones((3, 4))}, ValueError, "at most one"),
        ({"scale": np.ones(4), "bias": np.ones((3, 1))}, ValueError, "at most one"),
        ({"bias": np.ones(4, complex)}, TypeError, "real numbers"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        restride.contiguous(np.ones((3, 4), np.float32), **options)
