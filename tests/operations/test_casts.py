"""Casts, scales and biases in the same pass as the copy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given

import restride
from restride.plan.conversion import promote

from support.casts import (
    DESTINATIONS,
    FLOAT8S,
    FLOATS,
    INTEGERS,
    SOURCES,
    assert_same_values,
    interesting_values,
    random_factor,
    reference_cast,
    reference_scaled,
    to_float8,
)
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


@pytest.mark.parametrize("name", FLOAT8S)
@pytest.mark.parametrize("source", FLOATS)
def test_float8_has_torchs_bits(cpu_level, source, name):
    values = interesting_values(source)
    tensor = torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, source))
    ours, theirs = restride.contiguous(tensor, dtype=name), to_float8(tensor, name)
    assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize("destination", ["c8", ">c8", "c16"])
def test_to_complex(destination):
    for source in ("bool", "int64", "bfloat16", "float32", "float64", "float8_e4m3fn"):
        values = interesting_values(source)
        expected = reference_cast(values, destination.lstrip(">"))
        assert_same_values(restride.contiguous(values, dtype=destination).astype(expected.dtype), expected)
    for part, source in (("float32", "c8"), ("float64", "c16")):
        values = interesting_values(part)[:2000].view(source).reshape(20, 50)
        expected = reference_cast(values.T, destination.lstrip(">"))
        assert_same_values(restride.permute_copy(values, (1, 0), dtype=destination).astype(expected.dtype), expected)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_cat_promotes_as_torch_does():
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", *FLOATS, "complex64", "complex128"]
    names += ["complex32"] * hasattr(ml_dtypes, "complex32")
    numbers = torch.tensor([0, 1 + 2j, 100.5 - 3j])
    tensors = [(numbers if "complex" in name else numbers.real).to(getattr(torch, name)) for name in names]
    for pair in itertools.product(tensors, repeat=2):
        ours, theirs = restride.cat(pair), torch.cat(pair)
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def test_a_real_input_gets_the_real_part_of_a_complex_gradient():
    x, weights = torch.randn(3, requires_grad=True), torch.randn(6, dtype=torch.complex64)
    for ours, theirs in [
        (restride.contiguous(x, dtype="complex64").repeat(2), x.to(torch.complex64).repeat(2)),
        (restride.cat([x, weights[:3]]), torch.cat([x, weights[:3]])),
    ]:
        assert torch.equal(*(torch.autograd.grad(result, x, weights)[0] for result in (ours, theirs)))


@pytest.mark.parametrize("name", INTEGERS)
def test_a_scaled_integer_rounds_to_even_and_saturates(cpu_level, name):
    values = np.concatenate([np.arange(-600, 600) / 2, 2.0**23 + np.arange(-9, 9) / 2, interesting_values("float64")])
    assert_same_values(restride.contiguous(values, dtype=name, scale=1), reference_scaled(values, 1, None, name))


def test_indexed_copies_take_these_casts_too():
    values, index = np.random.default_rng(0).normal(size=(9, 40)).astype("f4") * 50, [3, 0, 3]
    for array, dim in itertools.product((values, values.view("c8")), (0, 1)):
        assert_same_bits(restride.index_select(array, dim, index, dtype="c16"), array.take(index, dim).astype("c16"))
    scale, bias = values[:3, :1], values[5]
    result = restride.index_select(values, 0, index, dtype="int8", scale=scale / 50, bias=bias)
    assert_same_bits(result, reference_scaled(values[index], scale / 50, bias, "int8"))


def test_floats_become_an_image():
    planes = torch.rand(3, 70, 90) * 1.2 - 0.1
    image = restride.rearrange(planes, "c h w -> h w c", dtype="uint8", scale=255)
    assert torch.equal(image, (planes * 255).round().clamp(0, 255).to(torch.uint8).permute(1, 2, 0))


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_long_tables(dtype):
    array = np.random.default_rng(0).normal(size=(30, 1500)).astype("f4")
    for scale, bias in [(array[0, ::-1].astype(dtype), 1), (array[:, :1], array[1].astype(dtype)), (None, array)]:
        expected = reference_scaled(array, scale, bias, dtype)
        assert_same_values(restride.contiguous(array, dtype=dtype, scale=scale, bias=bias), expected)


@pytest.mark.parametrize("name", ["i2", "f2", "u4", "f4", "f8", "c8", "c16", "M8[s]", "U2"])
def test_byte_order_alone_keeps_every_bit(name):
    little, big = np.dtype(f"<{name}"), np.dtype(f">{name}")
    array = np.frombuffer(np.random.default_rng(0).bytes(600 * big.itemsize), big).reshape(20, 30)
    swapped = restride.permute_copy(array, (1, 0), dtype=little)
    assert_same_bits(swapped, array.byteswap().view(little).T)
    assert_same_bits(restride.permute_copy(swapped, (1, 0), dtype=big), array)


PAIRS = [("u1", "f4"), ("u1", "bfloat16"), (">f4", "f2"), ("f8", "i1"), ("i2", ">f8"), ("u1", "c16"), ("c8", "c16")]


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
    shape, source_dtype = random_shape(random, 8000), np.dtype(random.choice(["u1", "u1", "f4", "f8"]))
    dtype = np.dtype(random.choice(FLOATS) if source_dtype == "u1" else random.choice(["f4", "u1"]))
    source, _ = random_placement(random, shape, source_dtype.itemsize).build(source_dtype)
    scale, bias = (random.choice([None, 0.1, random_factor(random, shape)]) for _ in range(2))
    is_plain = scale is None and bias is None
    expected = np.asarray(reference_cast(source, dtype)) if is_plain else reference_scaled(source, scale, bias, dtype)
    out, _ = random_placement(random, shape, dtype.itemsize, writable=True).build(dtype)
    with configured(tuned=tuned, thread_count=random.choice([1, 3])):
        for destination in (None, out):
            result = restride.contiguous(source, out=destination, dtype=dtype, scale=scale, bias=bias)
            assert_same_values(result, expected)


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
        ({"dtype": "float8_e4m3fnuz"}, TypeError, "cannot cast"),
        ({"dtype": "complex64", "scale": 2}, TypeError, "real numbers"),
        ({"dtype": "m8[s]"}, TypeError, "cannot cast"),
        ({"dtype": object}, TypeError, "cannot cast"),
        ({"dtype": "float"}, TypeError, "float32 or float64"),
        ({"dtype": "bool", "scale": 2}, TypeError, "floating or integer"),
        ({"scale": np.ones(3)}, ValueError, "does not broadcast"),
        ({"scale": np.ones((1, 1, 1))}, ValueError, "does not broadcast"),
        ({"scale": np.ones(4), "bias": np.ones((4, 1))}, ValueError, "does not broadcast"),
        ({"bias": np.ones(4, complex)}, TypeError, "real numbers"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        restride.contiguous(np.ones((3, 4), np.float32), **options)


NUMPY_TYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
JOINS = [
    restride.stack,
    restride.collate,
    lambda items: restride.cat([item[None] for item in items]),
    lambda items: restride.rearrange(items, "n a -> n a"),
    lambda items: restride.repeat(items, "n a -> n (a 1)"),
]


class Subclass(np.ndarray):
    """No builtin reads one of these, so Python describes it."""


@pytest.mark.parametrize("kind", [np.ndarray, Subclass])
@pytest.mark.parametrize("join", JOINS)
def test_numpy_arrays_promote_as_in_numpy(join, kind):
    for names in [("i8", "f2"), ("i2", "f2"), ("f4", "i4"), ("u8", "i8"), ("i4", "c8"), ("i1", "u1", "f2")]:
        items = [np.array([70000 if name in ("i8", "i4") else 7]).astype(name) for name in names]
        assert_same_bits(join([item.view(kind) for item in items]), np.stack(items))


def test_every_set_of_numpy_types_promotes_as_in_numpy():
    for names in itertools.product(NUMPY_TYPES, repeat=3):
        assert promote(map(np.dtype, names), are_tensors=False) == np.result_type(*names)


@pytest.mark.parametrize("name", ["bfloat16", *FLOAT8S])
def test_the_types_that_numpy_lacks_promote_to_one_that_holds_both(name):
    for other in ["bool", *INTEGERS[:6], *FLOATS, *FLOAT8S]:
        items = [interesting_values(each) for each in (name, other)]
        expected = np.concatenate([reference_cast(item, "float64") for item in items])
        assert_same_values(reference_cast(restride.cat(items), "float64"), expected)


@pytest.mark.parametrize("join", JOINS[:2])
def test_only_lists_of_tensors_promote_as_in_torch(join):
    whole, half = torch.tensor([70000]), torch.ones(1, dtype=torch.float16)
    for wrap in (lambda tensor: tensor, restride.from_dlpack):
        assert join([wrap(whole), wrap(half)]).dtype == torch.float16
        assert join([wrap(whole), half.numpy()]).tolist() == [[70000], [1]]
        assert join([whole.numpy(), wrap(half)]).tolist() == [[70000], [1]]


def scatter(array, dtype, **factors):
    destination = np.zeros(array.shape, dtype)
    restride.index_copyto(destination, 0, range(len(array)), array, **factors)
    return destination


SCALED_CALLS = [
    restride.contiguous,
    scatter,
    lambda array, **options: restride.pad(array, (0, 0), **options),
    lambda array, **options: restride.collate(list(array), **options),
    lambda array, **options: restride.index_select(array[[0, 2, 1]], 0, [0, 2, 1], **options),
    lambda array, **options: restride.compile(restride.contiguous, array, **options)(array),
    lambda array, **options: restride.contiguous(restride.view(array, "(3,(2,2)):(4,(1,2))"), **options),
]


@pytest.mark.parametrize("call", SCALED_CALLS)
@pytest.mark.parametrize(
    ("source", "value", "bias", "dtype", "expected"),
    [
        ("i4", 2**24 + 1, 0, "i4", 2**24 + 1),
        ("f8", 1700000001.25, -1700000000, "f4", 1.25),
        (">u4", 2**32 - 1, 3 - 2**32, "u1", 2),
        ("i8", 2**40 + 1, -(2**40), "f2", 1),
        ("u1", 1, 2**24, "i4", 2**24 + 1),
    ],
)
def test_wide_types_are_scaled_in_float64(call, source, value, bias, dtype, expected):
    for given_bias in (bias, np.full(4, bias), np.full((3, 4), bias)):
        result = call(np.full((3, 4), value, source), dtype=dtype, bias=given_bias)
        assert_same_bits(result, np.full((3, 4), expected, dtype))


@pytest.mark.parametrize("kind", [np.ndarray, Subclass])
def test_each_item_of_a_list_is_scaled_as_its_own_dtype_needs(kind):
    items = [np.array([1]).astype("u1"), np.int32([2**24 + 1])] * 2
    result = restride.collate([item.view(kind) for item in items], dtype="f4", bias=-(2**24))
    assert result.tolist() == [[1 - 2**24], [1]] * 2


@pytest.mark.parametrize("call", SCALED_CALLS)
def test_a_scale_or_bias_that_would_become_infinite_is_refused(call):
    array = np.zeros((3, 4), "f4")
    for name, huge in itertools.product(("scale", "bias"), (10**400, [-(10**400)], 1e39, np.full((3, 4), 1e39))):
        with pytest.raises(ValueError, match=f"{name} is too large for float"):
            call(array, dtype="f4", **{name: huge})
    assert np.isinf(call(array, dtype="f4", bias=np.inf)).all()
    assert (call(array, dtype="f8", bias=[10**39]) == 1e39).all()


@pytest.mark.parametrize(
    "call",
    [
        restride.contiguous,
        lambda tensor, **options: restride.roll(tensor, 0, **options),
        lambda tensor, **options: restride.index_select(tensor, 0, [0], **options),
    ],
)
def test_derivatives_are_as_exact_as_the_arithmetic(call):
    time, scale = (torch.tensor([value], dtype=torch.float64, requires_grad=True) for value in (1700000001.25, 0.1))
    call(time, dtype="f4", scale=scale).backward()
    assert (time.grad.item(), scale.grad.item()) == (0.1, 1700000001.25)

    def scaled(scale, bias):
        return call(torch.tensor([2**24 + 1], dtype=torch.int32), dtype="f4", scale=scale, bias=bias)

    one = torch.ones(1)
    assert torch.func.jvp(scaled, (one, one), (one, one * -(2**24)))[1].item() == 1
