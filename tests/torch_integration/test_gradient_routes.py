"""A gradient is the same by every route: with or without the dispatcher, and with sums by our kernel or by torch's."""

import contextlib
import math
import random
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import restride
from restride.ops.torch import adjoint
from restride.runtime.native.run_parts import add_repeat_cache

from support.assemblies import KINDS, random_assembly
from support.configure import configured
from support.operations import NAMES, random_operation, shape_for


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.seen.append(op.name())
        return op(*arguments, **keywords or {})


@pytest.fixture(params=["eager", "dispatcher", "large"])
def route(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "large":
        for name in ("_FEW_FOR_A_VIEW", "_FEW_FOR_A_PAD"):
            monkeypatch.setattr(adjoint, name, 0)
    with Watching() if request.param == "dispatcher" else contextlib.nullcontext():
        yield


def check_both_orders(draw, call, shapes):
    """On inputs that are numbered from 1, the result says where each element came from. Padding is 0."""
    sizes, dtype = [math.prod(shape) for shape in shapes], draw.choice([torch.float32, torch.float64, torch.complex64])
    numbers = torch.arange(1, 1 + sum(sizes)).to(dtype).requires_grad_()
    result = call([part.view(shape) for part, shape in zip(numbers.split(sizes), shapes)])
    origins = result.detach().real.long()
    # Whole numbers add up exactly in any order.
    whole = torch.randint(-9, 9, (*result.shape, 2)).to(dtype)
    grad = draw.choice([whole[..., 0], whole[..., 0].clone(), torch.full((), 3, dtype=dtype).expand(result.shape)])
    expected = torch.zeros(1 + sum(sizes), dtype=dtype).index_add(0, origins.flatten(), grad.flatten())[1:]
    assert torch.equal(torch.autograd.grad(result, numbers, grad, retain_graph=True)[0], expected)
    (first,) = torch.autograd.grad(result, numbers, grad.requires_grad_(), create_graph=True)
    assert torch.equal(first, expected)
    assert torch.equal(torch.autograd.grad(first, grad, numbers.detach())[0], result)


@pytest.mark.parametrize("name", NAMES)
def test_views(name, route):
    draw = random.Random(name)
    for _ in range(20):
        shape = shape_for(draw, name, tuple(draw.choice([1, 2, 3, 4, 7]) for _ in range(draw.randint(0, 4))))
        operation = random_operation(draw, shape, name)
        if operation.expected(torch.zeros(shape).numpy()) is not None:
            check_both_orders(draw, lambda inputs: operation(*inputs), [shape])  # noqa: B023


@pytest.mark.parametrize("kind", KINDS)
def test_assemblies(kind, route):
    draw = random.Random(kind)
    for _ in range(20):
        shapes, call, _ = random_assembly(draw, kind, 200)
        check_both_orders(draw, call, shapes)


def test_indices(route):
    draw = random.Random(0)
    for _ in range(100):
        shape = tuple(draw.choice([1, 2, 3, 5, 19]) for _ in range(draw.randint(1, 3)))
        dims = draw.sample(range(-len(shape), 0), draw.choice([1, draw.randint(1, len(shape))]))
        extent, dtype = math.prod(shape[dim] for dim in dims), draw.choice([torch.int64, torch.int32, torch.int16])
        index = torch.randint(-extent, extent, (draw.randint(0, 30),), dtype=dtype)[:: draw.randint(1, 2)]
        dim = dims if dims[1:] else dims[0] + draw.choice([0, len(shape)])
        check_both_orders(draw, lambda inputs: restride.index_select(*inputs, dim, index), [shape])  # noqa: B023


CALLS = {
    "rearrange": lambda x: restride.rearrange(x, "a b (c p) -> p (b a) c", p=2),
    "scaled": lambda x: restride.permute_copy(x, (2, 0, 1), scale=2.0),
    "cast": lambda x: restride.flip(x, (0, 2), dtype=torch.bfloat16),
    "slice": lambda x: restride.slice_copy(x, 1, 1, None, 2),
    "diagonal": lambda x: restride.diagonal_copy(x, 0, 1, 2),
    "unfold": lambda x: restride.unfold_copy(x, 1, 2, 1),
    "repeat": lambda x: restride.repeat(x, "a b c -> (a 3) b c"),
    "index_select": lambda x: restride.index_select(x, 1, torch.tensor([2, -1, 2])),
    "cat": lambda x: restride.cat([x, x], 1),
    "pad": lambda x: restride.pad(x, (1, -1)),
    "reflect": lambda x: restride.pad(x, (1, 1, 1, 1), "reflect"),
    "roll": lambda x: restride.roll(x, 1, 2),
    "list": lambda x: restride.rearrange([x, x], "n a b c -> c n b a"),
    "collate": lambda x: restride.collate([x, x[1:]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_shape_is_not_planned_in_python(name):
    add_repeat_cache()

    def files_entered(*shape):
        x, entered = torch.ones(shape, requires_grad=True), []
        sys.setprofile(lambda frame, event, _: event == "call" and entered.append(Path(frame.f_code.co_filename)))
        try:
            CALLS[name](x).sum().backward()
        finally:
            sys.setprofile(None)
        return entered

    # The first calls trace the recipes, and load the kernel, which here is the generic one at every size.
    with configured(tuned={"tiny_nanoseconds": 1 << 30}):
        for _ in range(2):
            files_entered(3, 5, 6)
        new = files_entered(4, 5, 6)
    assert len(new) < 120
    assert not [path for path in new if path.name in ("view.py", "_ops.py")]


@pytest.mark.parametrize("name", CALLS)
def test_whoever_watches_only_the_backward_pass_sees_it(name):
    x = torch.randn(3, 5, 6, requires_grad=True)
    result = CALLS[name](x)
    grads = torch.randint(-9, 9, (2, *result.shape)).to(result.dtype)

    def backward(grad, **keywords):
        return torch.autograd.grad(result, x, grad, retain_graph=True, **keywords)[0]

    expected = torch.stack([backward(grad) for grad in grads])
    assert torch.equal(torch.func.vmap(backward)(grads), expected)
    assert torch.equal(backward(torch._neg_view(-grads[0])), expected[0])
    with torch.autograd.forward_ad.dual_level():
        dual = backward(torch.autograd.forward_ad.make_dual(grads[0].clone(), grads[1].clone()))
        assert torch.equal(torch.stack(torch.autograd.forward_ad.unpack_dual(dual)), expected)
    traced = torch.fx.experimental.proxy_tensor.make_fx(lambda grad: backward(grad))(grads[0])
    assert torch.equal(traced(grads[1]), expected[1])


@pytest.mark.parametrize("name", CALLS)
def test_a_result_may_be_recomputed_or_changed_in_place(name):
    x = torch.randint(-9, 9, (3, 5, 6)).float().requires_grad_()
    (expected,) = torch.autograd.grad((CALLS[name](x) * 2).sum(), x)
    for result in (CALLS[name](x).mul_(2), checkpoint(CALLS[name], x, use_reentrant=False) * 2):
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], expected)


def test_an_index_that_changes_before_the_backward_pass_is_noticed():
    x, index = torch.ones(3, requires_grad=True), torch.tensor([0, 1])
    result = restride.index_select(x, 0, index)
    index.numpy()[0] = 1 << 40
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        result.sum().backward(retain_graph=True)
    index.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="grad has shape"):
        torch.ops.restride.adjoint(torch.ones(2, 2), "unchanged", "()", [], [300, 2], torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_short_floats_are_rounded_once(dtype, route):
    x, index = torch.zeros(3, 9, 21, dtype=dtype, requires_grad=True), torch.randint(8, (50,))
    grad = torch.randint(-200, 200, (3, 50, 21)).to(dtype)
    expected = torch.zeros(x.shape).index_add(1, index, grad.float()).to(dtype)
    assert torch.equal(torch.autograd.grad(restride.index_select(x, 1, index), x, grad)[0], expected)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("result", [torch.float16, torch.float32, torch.float64])
def test_a_number_scales_as_a_tensor_does(source, result):
    x, grad = torch.randn(5, 7).to(source).requires_grad_(), torch.randn(7, 5).to(result)
    outcomes = []
    for scale in (0.1, torch.tensor(0.1, dtype=torch.float64)):
        copied = restride.permute_copy(x, (1, 0), dtype=result, scale=scale, bias=3)
        outcomes.append((copied, *torch.autograd.grad(copied, x, grad)))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_many_repeats_keep_their_digits():
    x = torch.ones(1, requires_grad=True)
    (grad,) = torch.autograd.grad(restride.expand_copy(x, (10000,)), x, torch.full((10000,), 0.1))
    torch.testing.assert_close(grad, torch.tensor([1000.0]), rtol=2e-7, atol=0)
