"""A tensor's symbolic size may stand in any integer or number argument, and stays symbolic."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import restride as r


def written(write, shape):
    write(out := torch.zeros(shape))
    return out


# Each takes a tensor of shape (n, m), and those two sizes.
CALLS = {
    "roll": lambda x, n, m: r.roll(x, n // 2, 0),
    "roll several": lambda x, n, m: r.roll(x, [m, -n], (0, 1)),
    "roll flat": lambda x, n, m: r.roll(x, n + 1),
    "roll by shape": lambda x, n, m: r.roll(x, x.shape, (1, 0)),
    "pad": lambda x, n, m: r.pad(x, (n, m // 2, 0, -n % 4)),
    "pad reflect": lambda x, n, m: r.pad(x, (m // 2, m % 3), "reflect"),
    "pad replicate": lambda x, n, m: r.pad(x, (n, -1), "replicate"),
    "pad circular": lambda x, n, m: r.pad(x, (m, m // 2), "circular"),
    "pad value": lambda x, n, m: r.pad(x, (1, 1), value=n),
    "pad float value": lambda x, n, m: r.pad(x, (1, 1), value=1 / n),
    "collate": lambda x, n, m: r.collate([x, x.T]),
    "collate size": lambda x, n, m: r.collate([x, x.T], size=(n + m, n + m), value=m),
    "collate one size": lambda x, n, m: r.collate([x[0], x[:, 0]], size=n + m),
    "collate pattern": lambda x, n, m: r.collate([x.flatten()], "(h w) -> w h", h=n),
    "select": lambda x, n, m: r.select_copy(x, 0, n // 2),
    "select negative": lambda x, n, m: r.select_copy(x, 0, -n),
    "slice": lambda x, n, m: r.slice_copy(x, 0, 1, n // 2),
    "slice clamped": lambda x, n, m: r.slice_copy(x, 0, 1, m),
    "slice from the end": lambda x, n, m: r.slice_copy(x, 0, -m),
    "slice step": lambda x, n, m: r.slice_copy(x.flatten(), 0, step=m),
    "narrow": lambda x, n, m: r.narrow_copy(x, 0, 1, n - 2),
    "narrow start": lambda x, n, m: r.narrow_copy(x, 0, n - 3, 2),
    "expand": lambda x, n, m: r.expand_copy(x[:1], (m, n, -1)),
    "unfold": lambda x, n, m: r.unfold_copy(x.flatten(), 0, m, m),
    "diagonal": lambda x, n, m: r.diagonal_copy(x, m - 3),
    "pixel_shuffle": lambda x, n, m: r.pixel_shuffle(x.expand(n * n, n, m), n),
    "pixel_unshuffle": lambda x, n, m: r.pixel_unshuffle(x.repeat(2, n)[None], n),
    "rearrange": lambda x, n, m: r.rearrange(x.flatten(), "(h w) -> w h", h=n),
    "rearrange list": lambda x, n, m: r.rearrange([x.flatten()] * 2, "b (h w) -> w (b h)", h=n),
    "repeat": lambda x, n, m: r.repeat(x, "h w -> (k h) w", k=m),
    "repeat list": lambda x, n, m: r.repeat([x, x], "b h w -> k b h w", k=m),
    "cat": lambda x, n, m: r.cat([x, x[1:]]),
    "scale": lambda x, n, m: r.contiguous(x, scale=n, bias=m**-0.5),
    "scale list": lambda x, n, m: r.contiguous(x[:2], scale=[[n], [0.1]], bias=(1 / m,)),
    "scale in a format": lambda x, n, m: r.contiguous(x.expand(2, 3, n, m), memory_format="channels_last", scale=1 / n),
    "scale list in a format": lambda x, n, m: r.contiguous(
        x.expand(2, 2, n, m), memory_format="channels_last", scale=[[[n]], [[2]]]
    ),
    "index": lambda x, n, m: r.index_select(x, 0, [n - 1, 0, n // 2], scale=m),
    "index tuple": lambda x, n, m: r.index_select(x, (0, 1), (n * m - 1,)),
    "index tensor": lambda x, n, m: r.index_select(x, 0, torch.arange(n - 1)),
    "index_copyto": lambda x, n, m: written(
        lambda out: r.index_copyto(out, 0, [n - 1, n, 0], x, src_index=[0, 1, n - 1], ignore_index=n, bias=m), (n, m)
    ),
    "copyto": lambda x, n, m: written(lambda out: r.copyto(out, n), (n, m)) + x,
    "copyto float": lambda x, n, m: written(lambda out: r.copyto_many([out], [1 / n]), (n, m)) + x,
    "quantize": lambda x, n, m: r.quantize(x.detach(), "int8", block=(2, m))[1],
    "dequantize": lambda x, n, m: r.dequantize(*r.quantize(x.detach(), "int8", block=(n, 2)), "int8", block=(n, 2)),
}
SHAPES = [(6, 9), (11, 7), (8, 8)]


class Model(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x, *x.shape)


@pytest.mark.parametrize("name", CALLS)
def test_compile(name):
    torch.compiler.reset()
    model, backend = Model(CALLS[name]), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in SHAPES:
        x = torch.randn(shape, requires_grad=True)
        result, expected = compiled(x), model(x)
        assert torch.equal(result, expected)
        if expected.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(side, x, expected)[0] for side in (result, expected)))
    assert backend.frame_count == 1


def test_inductor_gives_the_same_numbers():
    def call(x):
        names = "roll", "pad float value", "collate", "slice clamped", "scale list", "index", "index_copyto", "copyto"
        return [CALLS[name](x, *x.shape) for name in names]

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for shape in SHAPES[:2]:
        x = torch.randn(shape, dtype=torch.float64)
        torch.testing.assert_close(compiled(x), call(x), rtol=0, atol=0)


def test_symbolic_dims_are_guarded():
    def call(x):
        dim = x.shape[0] % 2
        pair = dim, 1 - dim
        return (
            *(operation(x, pair) for operation in (r.flip, r.permute_copy)),
            *(operation([x, x], dim) for operation in (r.cat, r.stack)),
            r.roll(x, 1, dim),
            r.index_select(x, pair, [1]),
            written(lambda out: r.index_copyto(out, dim, torch.arange(x.shape[dim]), x), x.shape),
        )

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in SHAPES[:2]:
        x = torch.randn(shape, requires_grad=True)
        torch.testing.assert_close(compiled(x), call(x), rtol=0, atol=0)


def test_sizes_that_depend_on_data():
    def call(x, *_):
        kept = x[x[:, 0] > 0]
        count = kept.shape[0]
        return torch.cat(
            [
                r.roll(kept, count // 2, 0).flatten(),
                r.pad(kept, (0, count), value=count).flatten(),
                r.collate([kept, x]).flatten(),
                r.narrow_copy(x, 0, 0, count).flatten(),
                r.rearrange(kept, "n m -> (m n)", scale=count),
            ]
        )

    loaded = torch.export.export(Model(call), (torch.randn(6, 3),)).module()
    for x in (torch.randn(6, 3), torch.ones(6, 3), -torch.ones(6, 3)):
        assert torch.equal(loaded(x), call(x))


@pytest.mark.parametrize("name", CALLS)
def test_export(name):
    model, sizes = Model(CALLS[name]), {dim: torch.export.Dim(f"size{dim}", min=6, max=64) for dim in (0, 1)}
    program = torch.export.export(model, (torch.randn(SHAPES[0]),), dynamic_shapes=(sizes,))
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for x in map(torch.randn, SHAPES):
        assert torch.equal(loaded(x), model(x))
