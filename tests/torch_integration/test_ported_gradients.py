"""Gradients, `vmap` and `torch.compile` for the operations of `support/ported.py`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import restride

INDEX, MASK, COUNTS = torch.tensor([[2, 0], [3, 1]]), torch.tensor([True, False, True]), torch.tensor([2, 0, 1])
ELEMENTS = torch.arange(40).view(2, 5, 4) % 3


def written(write):
    def call(x):
        write(result := x * 2, x)
        return result

    return call


PAIRS = {
    "gather": (lambda x: restride.gather(x, 1, ELEMENTS), lambda x: x.gather(1, ELEMENTS)),
    "embedding": (lambda x: restride.index_select(x, 2, INDEX), lambda x: x[:, :, INDEX]),
    "mask": (lambda x: restride.index_select(x, 1, MASK), lambda x: x[:, MASK]),
    "broadcast": (
        written(lambda y, x: restride.index_copyto(y, 2, INDEX, x[0, 0, :2])),
        lambda x: x[0, 0, [1, 1, 0, 0]].expand(2, 3, 4),
    ),
    "fill": (
        written(lambda y, x: restride.index_copyto(y, 1, MASK, 5)),
        lambda x: torch.where(MASK[:, None], 5, x * 2),
    ),
    "numpy_scalar": (
        written(lambda y, x: restride.index_copyto(y, 1, MASK, np.float32(5))),
        lambda x: torch.where(MASK[:, None], 5, x * 2),
    ),
    "masked_items": (
        written(lambda y, x: restride.index_copyto(y, 1, MASK, restride.index_select(x, 1, MASK))),
        lambda x: torch.where(MASK[:, None], x, x * 2),
    ),
    "masked_broadcast": (
        written(lambda y, x: restride.index_copyto(y, 1, MASK, x[:, 1:2])),
        lambda x: torch.where(MASK[:, None], x[:, 1:2], x * 2),
    ),
    "split": (lambda x: restride.split_copy(x, 3, 2)[1], lambda x: x[..., 3:]),
    "one_count": (lambda x: restride.repeat_interleave(x, 2), lambda x: x.repeat_interleave(2)),
    "counts": (lambda x: restride.repeat_interleave(x, COUNTS, 1), lambda x: x.repeat_interleave(COUNTS, 1)),
    "im2col": (lambda x: restride.im2col(x, (2, 3), padding=1), lambda x: F.unfold(x, (2, 3), padding=1)),
    "flip": (lambda x: restride.flip(x, 1), lambda x: x.flip(1)),
    "pad": (lambda x: restride.pad(x, ((0, 0), (0, 0), (2, 1)), "symmetric"), lambda x: x[..., [1, 0, 0, 1, 2, 3, 3]]),
    "every_side": (lambda x: restride.pad(x, 1), lambda x: F.pad(x, (1,) * 6)),
    "zeros": (lambda x: restride.pad(x, [[0, 0], [1, 0], [2, 1]]), lambda x: F.pad(x, (2, 1, 1, 0))),
}


@pytest.mark.parametrize("name", PAIRS)
def test_as_in_torch(name):
    (ours, theirs), x = PAIRS[name], torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    expected = theirs(x)
    weights = torch.randn_like(expected)
    gradient = torch.autograd.grad(expected, x, weights)
    torch.compiler.reset()
    for call in (ours, torch.compile(ours, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(result := call(x), expected)
        torch.testing.assert_close(torch.autograd.grad(result, x, weights), gradient)
    batch = torch.stack([x, -x]).detach()
    torch.testing.assert_close(torch.vmap(ours)(batch), torch.stack([theirs(item) for item in batch]))
    torch.testing.assert_close(*(torch.func.jvp(call, (batch[0],), (batch[1],)) for call in (ours, theirs)))


def test_a_graph_checks_src_against_its_mask():
    class Assign(torch.nn.Module):
        def forward(self, x, src):
            restride.index_copyto(result := x.clone(), 0, x > 0, src)
            return result

    x, src = torch.tensor([1.0, -1, 2]), torch.tensor([7.0, 8])
    graph = torch.export.export(Assign(), (x, src)).module()
    assert graph(x, src).tolist() == [7, -1, 8]
    with pytest.raises(RuntimeError, match="assertion failed"):
        graph(x.abs(), src)


def test_a_traced_number_is_scaled_before_it_is_cast():
    dst = torch.zeros(2, dtype=torch.uint8)
    torch.compile(lambda: restride.index_copyto(dst, 0, [1], 300.5, scale=0.25), backend="aot_eager", fullgraph=True)()
    assert dst.tolist() == [0, 75]


def test_a_traced_list_of_bools_and_numbers_is_no_mask():
    with pytest.raises(TypeError, match="both bools and numbers"):
        torch.vmap(lambda x: restride.index_select(x, 0, [True, 2, True]))(torch.zeros(2, 3))


@pytest.mark.parametrize("index", [np.array([2, 0]), np.array([True, False, True])])
def test_a_compiled_call_takes_numpy_indices(index):
    def doubled(x, index):
        restride.index_copyto(x, 0, index, restride.index_select(x, 0, index) * 2)

    torch.compiler.reset()
    torch.compile(doubled, backend="aot_eager", fullgraph=True)(x := torch.ones(3), index)
    assert x.tolist() == [2, 1, 2]


def test_a_traced_split_checks_every_out_first():
    def split(x):
        outs = [torch.zeros_like(x[:2]), torch.zeros_like(x)]
        with pytest.raises(ValueError, match="out has shape"):
            restride.split_copy(x, 2, out=outs)
        return outs[0]

    assert not torch.vmap(split)(torch.ones(1, 4)).any()
