"""Meta and empty tensors, and default devices: a recorded call does what a plain one does."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import restride as r


def scattered(dst, *arguments, **keywords):
    r.index_copyto(dst := dst.clone(), *arguments, **keywords)
    return dst


def meta(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="meta")


META_INDEX = meta(2, dtype=torch.int64)
WITH_META = {
    "scale": lambda x: r.contiguous(x, scale=meta(3)),
    "bias": lambda x: r.rearrange(x, "a b -> b a", bias=meta()),
    "scale of pad": lambda x: r.pad(x, (1, 1), scale=meta()),
    "bias of index_select": lambda x: r.index_select(x, 0, [0], bias=meta()),
    "value": lambda x: r.pad(x, (1, 1), value=meta()),
    "index": lambda x: r.index_select(x, 0, META_INDEX),
    "cat": lambda x: r.cat([x, meta(2, 3)]),
    "first of stack": lambda x: r.stack([meta(2, 3), x]),
    "collate": lambda x: r.collate([x, meta(1, 1)]),
    "pattern": lambda x: r.repeat([x, meta(2, 3)], "n a b -> a b n 2"),
    "index of index_copyto": lambda x: scattered(x, 0, META_INDEX, x),
    "src_index": lambda x: scattered(x, 0, [0, 1], x, src_index=META_INDEX),
    "src": lambda x: scattered(x, 0, [0, 1], meta(2, 3)),
    "scale of index_copyto": lambda x: scattered(x, 0, [0, 1], x, scale=meta()),
}


@pytest.mark.parametrize("name", WITH_META)
def test_a_meta_argument_is_refused(name):
    call, x = WITH_META[name], torch.ones(2, 3)
    for attempt in (
        lambda: call(x.clone().requires_grad_()),
        lambda: torch.func.vmap(call)(x[None]),
        lambda: torch.func.jvp(call, (x,), (x,)),
        lambda: make_fx(call)(x),
    ):
        with pytest.raises(TypeError, match="is on device meta"):
            attempt()


def test_quantising_refuses_meta_arguments_and_tangents():
    data, scale = r.quantize(x := torch.ones(2, 3), "int8")
    with pytest.raises(TypeError, match="scale is on device meta"):
        make_fx(lambda data: r.dequantize(data, scale.to("meta"), "int8"))(data)
    with pytest.raises(TypeError, match="data is on device meta"):
        make_fx(lambda x: r.quantize(x, "int8", out=(data.to("meta"), scale)))(x)
    with pytest.raises(TypeError, match="input is on device meta"):
        make_fx(lambda x: r.quantize(x.to("meta"), "int8", out=(data, scale)))(x)
    with pytest.raises(ValueError, match="tangent"):
        torch.func.jvp(lambda scale: r.dequantize(data, scale, "int8"), (scale,), (scale,))


def assigned(x, src):
    r.copyto(dst := torch.empty_like(x), src)
    return dst + x


@pytest.mark.parametrize("recorder", [lambda call: call, lambda call: lambda x: make_fx(call)(x)(x)])
def test_the_default_device_plays_no_part(recorder):
    three = torch.tensor(3.0)

    def calls(x):
        return (
            *(r.pad(x, (1, 1), value=value) for value in (np.float32(3), np.array(3), 3, 3.0, three)),
            r.collate([x, x[:1]], value=np.int8(3), scale=np.float32(2), bias=[1, 2, 3]),
            r.roll(x, 1),
            r.unfold_copy(x, 1, 2, 1),
            r.expand_copy(x[:0], (2, 0, 3)),
            r.contiguous(x[None, None], memory_format="channels_last", scale=(1, 2, 3)),
            r.cat([x, x]),
            r.index_select(x, 0, np.array([1, 1])),
            scattered(x, 0, [1, -1], x, src_index=range(2), ignore_index=-1, scale=2),
            r.dequantize(*r.quantize(x.detach(), "int8"), "int8", dtype="float32"),
            *(assigned(x.detach(), src) for src in (3, np.float32(3), np.ones(3))),
        )

    def with_derivatives(x):
        results = recorder(calls)(x)
        return results, torch.autograd.grad(sum(result.sum() for result in results), x)

    x = torch.arange(6.0).reshape(2, 3).requires_grad_()
    expected = with_derivatives(x)
    with torch.device("meta"):
        results = with_derivatives(x)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def outcome(call, *tensors):
    try:
        return call(*tensors)
    except (IndexError, ValueError) as error:
        return type(error)


def check_like_a_plain_call(call, *shapes):
    """The last of the call's tensors is a scale."""
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in (*shapes, ())]
    expected, leaves = outcome(call, *tensors), [tensor.clone().requires_grad_() for tensor in tensors]
    result = outcome(call, *leaves)
    if isinstance(expected, type):
        assert result is expected
        return
    assert torch.equal(result, expected)
    assert torch.equal(torch.func.vmap(call)(*(tensor[None] for tensor in tensors))[0], expected)
    # Each call is linear in all but the scale, so the two modes must agree with the call itself.
    tangents = *tensors[:-1], torch.zeros_like(tensors[-1])
    torch.testing.assert_close(torch.func.jvp(call, tuple(tensors), tangents)[1], expected)
    *grads, _ = torch.autograd.grad(result.sum(), leaves, allow_unused=True)
    torch.testing.assert_close(sum((grad * tensor).sum() for grad, tensor in zip(grads, tensors)), expected.sum())


def scaled_scatter(dst, src, scale, dim, index, **keywords):
    return scattered(dst, dim, index, src, scale=scale, **keywords)


@pytest.mark.parametrize("dim", [0, (0, 1)])
def test_index_copyto_with_empty_sides(dim):
    indices = [([], None), ([], []), ([-1], None), ([0], None), ([-1, 0], [0, -1]), ([0], [0]), ([-1], [5])]
    for places, rows, width, (index, src_index), ignored in itertools.product(
        (0, 2), (0, 2), (0, 3), indices, (None, -1)
    ):
        call = functools.partial(scaled_scatter, dim=dim, index=index, src_index=src_index, ignore_index=ignored)
        items = (len(index) if src_index is None else rows, width)
        check_like_a_plain_call(call, (places, width) if dim == 0 else (places, 1, width), items)


WITH_EMPTY = {
    "contiguous": lambda x, scale: r.contiguous(x, scale=scale),
    "flip": lambda x, _: r.flip(x, (0, 1)),
    "slice": lambda x, _: r.slice_copy(x, 0, 5),
    "narrow": lambda x, _: r.narrow_copy(x, 1, 0, 0),
    "select": lambda x, _: r.select_copy(x, 0, 0),
    "expand": lambda x, _: r.expand_copy(x, (0, -1, -1)),
    "unfold": lambda x, _: r.unfold_copy(x, 0, 0, 1),
    "diagonal": lambda x, _: r.diagonal_copy(x, 5),
    "pixel_unshuffle": lambda x, _: r.pixel_unshuffle(x[None], 2),
    "repeat": lambda x, scale: r.repeat([x, x], "n a b -> k (a n) b", k=0, scale=scale),
    "cat": lambda x, _: r.cat([x, x.flatten()[:0], x[:0]]),
    "stack": lambda x, _: r.stack([x, x], 1),
    "pad": lambda x, scale: r.pad(x, (1, 1, 1, 0), scale=scale),
    "crop": lambda x, scale: r.pad(x, (-2, 0), scale=scale),
    "reflect": lambda x, scale: r.pad(x, (1, 1), "reflect", scale=scale),
    "roll": lambda x, scale: r.roll(x, 1, scale=scale),
    "collate": lambda x, scale: r.collate([x, x.T, x[:0]], scale=scale),
    "index_select": lambda x, scale: r.index_select(x, 0, [1, 1], scale=scale),
    "no index": lambda x, scale: r.index_select(x, 0, [], scale=scale),
    "no index of two dims": lambda x, scale: r.index_select(x, (1, 0), [], scale=scale),
}


@pytest.mark.parametrize("name", WITH_EMPTY)
def test_other_operations_with_empty_sides(name):
    for shape in itertools.product((0, 2), repeat=2):
        check_like_a_plain_call(WITH_EMPTY[name], shape)


def test_a_graph_traced_without_gradients_still_records_index_copyto():
    graph = make_fx(lambda src: scattered(torch.zeros(3), 0, [2, 2], src, scale=3))(torch.ones(2))
    src = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad(graph(src).sum(), src)[0].tolist() == [0, 3]
