"""Casts, scales and biases, against exact arithmetic and NumPy's."""

import itertools

import numpy as np
import pytest

import restride
from restride.vulkan import upload

from support.casts import assert_same_values, interesting_values, reference_cast, reference_scaled

pytestmark = pytest.mark.usefixtures("device")

TYPES = ["uint8", "float16", "bfloat16", "float32"]


@pytest.mark.parametrize(("source", "destination"), list(itertools.permutations(TYPES, 2)))
def test_every_cast(source, destination):
    values = interesting_values(source)
    result = restride.contiguous(upload(values), dtype=destination)
    assert_same_values(result.numpy(), reference_cast(values, destination))


@pytest.mark.parametrize("packed_dim", [None, -1, -2, -3])
def test_normalising_an_image(packed_dim):
    image = np.random.default_rng(0).integers(0, 256, (37, 45, 3), np.uint8)
    tensor = upload(image, "texture" if packed_dim else "buffer", packed_dim)
    generator = np.random.default_rng(1)
    for dims, shape in itertools.product([(2, 0, 1), (1, 0, 2)], [(-1, 1, 1), (1, -1, 1), (1, 1, -1)]):
        permuted = image.transpose(dims)
        scale, bias = generator.normal(size=(2, permuted.shape[shape.index(-1)])).astype("f4").reshape(2, *shape)
        result = restride.permute_copy(tensor, dims, dtype="float16", scale=scale, bias=bias)
        assert result.packed_dim == packed_dim
        assert_same_values(result.numpy(), np.ascontiguousarray((permuted * scale + bias).astype("f2")))


def test_scale_and_bias_round_twice_for_any_bits():
    generator, count = np.random.default_rng(0), 100_000
    edges = interesting_values("float32")
    values, scale, bias = generator.choice(edges, (3, count))
    everyday = generator.normal(size=(3, count)).astype("f4")
    with np.errstate(all="ignore"):
        nearly_cancelling = ((-values * scale).view("u4") + generator.integers(0, 3, count, "u4")).view("f4")
        for x, factor, term in [
            (values, scale, bias),
            (values, scale, np.float32(-0.0)),
            (values, scale, nearly_cancelling),
            (values, np.float32(1), bias),
            everyday,
            everyday * np.array([[1e-20], [1e-19], [1e-39]], "f4"),
        ]:
            assert_same_values(restride.contiguous(upload(x), scale=factor, bias=term).numpy(), x * factor + term)


def test_scaled_bytes_round_to_even_along_any_dims():
    values = np.concatenate([np.arange(-8, 1100, dtype="f4") / 4, interesting_values("float32")])[:3000].reshape(
        3, 20, 50
    )
    for scale, bias in [(1, None), (np.array([1, 2, 0.5]).reshape(3, 1, 1), np.arange(50))]:
        result = restride.contiguous(upload(values), dtype="uint8", scale=scale, bias=bias)
        assert_same_values(result.numpy(), reference_scaled(values, scale, bias, "uint8"))


def test_quantising_is_refused():
    with pytest.raises(TypeError, match="on the CPU or CUDA"):
        restride.quantize(upload(np.ones(32, "f4")), "int8")


def test_a_join_promotes():
    parts = [np.arange(6, dtype="u1").reshape(2, 3), np.full((2, 2), 0.5, "f2")]
    result = restride.cat([upload(part, "texture") for part in parts], 1)
    assert_same_values(result.numpy(), np.concatenate(parts, 1))


@pytest.mark.parametrize(
    ("source", "destination"),
    [("f4", "float8_e5m2"), ("f4", "c8"), ("f4", "f8"), ("i4", "f4"), ("u1", "i1"), (">f4", "f4")],
)
def test_other_casts_are_refused(source, destination):
    out = upload(np.ones(3, destination))
    with pytest.raises(TypeError, match="uint8, float16, bfloat16 and float32, in the machine's byte order"):
        restride.copyto(out, upload(np.zeros(3, source)))
    assert out.numpy().all()


@pytest.mark.parametrize(("source", "destination"), [("i4", "i4"), ("f8", "f4"), ("u1", "u4")])
def test_a_scale_that_needs_float64_is_refused(source, destination):
    tensor = upload(np.ones(3, source))
    for call in (restride.contiguous, lambda array, **options: restride.index_select(array, 0, [0], **options)):
        with pytest.raises(TypeError, match="with scale and bias on Vulkan"):
            call(tensor, dtype=destination, bias=0)
