import random

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import restride

from support.operations import NAMES, REFUSALS, random_operation, shape_for


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", NAMES)
def test_gradients_are_torchs(name):
    draw = random.Random(name)
    for _ in range(60):
        shape = shape_for(draw, name, tuple(draw.choice([0, 1, 1, 2, 3, 4, 5, 6]) for _ in range(draw.randint(0, 4))))
        operation, x = random_operation(draw, shape, name), leaf(*shape)
        if operation.expected(x.detach().numpy()) is None:
            with pytest.raises(REFUSALS):
                operation(x)
            continue
        result, expected = operation(x), operation.reference(x)
        assert result.is_contiguous() and torch.equal(result, expected)
        # Whole numbers add up exactly in any order. The gradient that arrives is strided.
        grad = torch.randint(-9, 9, (*expected.shape, 2)).double()[..., 0]
        places = operation.reference(torch.arange(x.numel()).reshape(shape)).flatten()
        wanted = torch.zeros(x.numel()).double().index_add(0, places, grad.flatten()).reshape(shape)
        assert torch.equal(torch.autograd.grad(result, x, grad)[0], wanted), operation


CALLS = {
    "contiguous": lambda x: restride.contiguous(x.mT),
    "permute": lambda x: restride.permute_copy(x, (2, 0, 1)),
    "select": lambda x: restride.select_copy(x, 1, -1),
    "slice": lambda x: restride.slice_copy(x, 0, 1, None, 2),
    "transpose": lambda x: restride.transpose_copy(x, 0, -1),
    "narrow": lambda x: restride.narrow_copy(x, 0, 1, 2),
    "expand": lambda x: restride.expand_copy(x[:, :1], (2, -1, 3, 2)),
    "unfold": lambda x: restride.unfold_copy(x, 0, 3, 1),
    "diagonal": lambda x: restride.diagonal_copy(x, -1),
    "flip": lambda x: restride.flip(x, (0, 2)),
    "pixel_shuffle": lambda x: restride.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: restride.pixel_unshuffle(x, 2),
    "rearrange": lambda x: restride.rearrange(x, "(a p) b c -> c (b a) p", p=2, scale=[2.0, 3.0], bias=np.float32(1)),
    "cat": lambda x: restride.cat([torch.ones(4, 1, 2), x, x.new_empty(0), x[:, 1:]], -2),
    "stack": lambda x: restride.stack((x, x.flip(0)), -1),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_to_second_order(name):
    assert gradcheck(CALLS[name], leaf(4, 2, 2))
    assert gradgradcheck(CALLS[name], leaf(4, 2, 2))


@pytest.mark.parametrize("name", ["flip", "unfold", "expand", "stack"])
def test_complex_gradients(name):
    x = torch.randn(4, 2, 2, dtype=torch.complex128, requires_grad=True)
    assert gradcheck(lambda x: CALLS[name](x.conj()).conj(), x)


def test_scale_and_bias_get_gradients():
    def call(x, scale, bias):
        return restride.permute_copy(x, (2, 0, 1), scale=scale, bias=bias)

    assert gradcheck(call, (leaf(2, 2, 3), leaf(3, 1, 1), leaf()))
    assert gradgradcheck(call, (leaf(2, 2, 3), leaf(), leaf(3, 1, 1)))

    image, scale = torch.arange(12, dtype=torch.uint8).reshape(2, 2, 3), leaf(3, 1, 1, dtype=torch.float32)
    restride.permute_copy(image, (2, 0, 1), dtype="bfloat16", scale=scale).sum().backward()
    assert scale.grad.flatten().tolist() == [18, 22, 26]
    with pytest.raises(ValueError, match="scale requires grad"):
        restride.permute_copy(image.numpy(), (2, 0, 1), dtype="float32", scale=scale)


@pytest.mark.parametrize("source", [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("result", [torch.bfloat16, torch.float32, torch.float64])
def test_a_gradient_has_its_inputs_dtype(source, result):
    x = leaf(5, 1, dtype=source)
    for copied, wanted in [
        (restride.flip(x, (0,), dtype=result), [1] * 5),
        (restride.expand_copy(x, (5, 3), dtype=result), [3] * 5),
        (restride.unfold_copy(x, 0, 2, 1, dtype=result), [1, 2, 2, 2, 1]),
        (restride.cat([x], dtype=result), [1] * 5),
    ]:
        (grad,) = torch.autograd.grad(copied.sum(), x)
        assert (copied.dtype, grad.dtype, grad.double().flatten().tolist()) == (result, source, wanted)


def test_an_integer_result_has_no_gradient():
    assert not restride.contiguous(leaf(3), dtype="int32").requires_grad


def test_the_input_may_change_before_the_backward_pass():
    x = leaf(2, 3)
    middle = x * 1
    result = restride.contiguous(middle, scale=2)
    middle.zero_()
    result.sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_out_cannot_record_a_gradient():
    x, out = leaf(2, 3), torch.zeros(2, 3, dtype=torch.float64)
    for call in (
        lambda: restride.contiguous(x, out=out),
        lambda: restride.contiguous(out, out=x),
        lambda: restride.contiguous(out.clone(), out=out, bias=leaf()),
        lambda: restride.cat([out[:1], x[:1]], out=out),
        lambda: restride.copyto(out, x),
        lambda: restride.copyto(x, out),
    ):
        with pytest.raises(ValueError, match="requires grad"):
            call()
    assert not out.any()
    with torch.no_grad():
        assert torch.equal(restride.contiguous(x, out=out), x)


def test_a_recorded_join_takes_only_tensors():
    with pytest.raises(TypeError, match=r"tensors\[1\] is a ndarray"):
        restride.cat([leaf(2), np.ones(2)])


def test_opcheck():
    """On the calls that the operations really make, forwards and backwards."""
    x, scale = leaf(4, 2, 2), leaf(2, 1)

    def step(x, scale):
        results = [CALLS[name](x) for name in ("unfold", "pixel_shuffle", "cat", "stack")]
        results.append(restride.contiguous(x, dtype="float32", scale=scale, bias=1))
        return torch.autograd.grad(sum(result.sum() for result in results), x)

    checked = set()
    for node in make_fx(step)(x, scale).graph.nodes:
        if getattr(node.target, "namespace", None) == "restride":
            arguments = torch.fx.node.map_arg(node.args, lambda given: leaf(*given.meta["val"].shape))
            torch.library.opcheck(node.target, [list(part) if isinstance(part, list) else part for part in arguments])
            checked.add(node.target.name())
    assert checked == {"restride::copy", "restride::adjoint", "restride::join"}
