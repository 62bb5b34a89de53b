"""What only a GPU can show, with no stand-in: CuPy, JAX, CUDA graphs, gradients and `torch.compile`."""

import importlib
import importlib.util
import os

import numpy as np
import pytest
import torch
from collectives.quantized_norm import flat
from collectives.ranks import run_ranks

import restride
from restride.formats import FORMATS

from support.guarded import assert_same_bits
from support.tools import require

pytestmark = pytest.mark.hardware

DEVICE = "cuda"
SHAPE = (4, 6, 32)
# A call on an array of `SHAPE` and an index of that shape with entries below 4, and the same in torch.
CALLS = {
    "permute_copy": (lambda x, _: restride.permute_copy(x, (2, 0, 1)), lambda x, _: x.permute(2, 0, 1)),
    "flip": (lambda x, _: restride.flip(x, [1]), lambda x, _: x.flip(1)),
    "cat": (lambda x, _: restride.cat([x, x], 1), lambda x, _: torch.cat([x, x], 1)),
    "pad": (lambda x, _: restride.pad(x, (1, 2)), lambda x, _: torch.nn.functional.pad(x, (1, 2))),
    "index_select": (lambda x, at: restride.index_select(x, 1, at[0, 0]), lambda x, at: x.index_select(1, at[0, 0])),
    "gather": (lambda x, at: restride.gather(x, 1, at), lambda x, at: x.gather(1, at)),
    "split_copy": (lambda x, _: restride.split_copy(x, [5, 27], 2)[1], lambda x, _: x[..., 5:]),
    "repeat_interleave": (lambda x, _: restride.repeat_interleave(x, 3, 1), lambda x, _: x.repeat_interleave(3, 1)),
    "im2col": (lambda x, _: restride.im2col(x, 3, padding=1), lambda x, _: torch.nn.functional.unfold(x, 3, padding=1)),
}
each_call = pytest.mark.parametrize(("ours", "theirs"), CALLS.values(), ids=list(CALLS))


def library(name):
    require(importlib.util.find_spec(name), f"{name} is not installed")
    return importlib.import_module(name)


def inputs(seed=0):
    """Whole numbers, so that a gradient's sums are exact in any order."""
    random = torch.Generator().manual_seed(seed)
    return torch.randint(-99, 99, SHAPE, generator=random).float(), torch.randint(4, SHAPE, generator=random)


def on_device(tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


def same_bytes(result, expected):
    pairs = zip(flat(result), flat(expected), strict=True)
    return all(torch.equal(left.cpu().view(torch.uint8), right.cpu().view(torch.uint8)) for left, right in pairs)


@each_call
def test_gradients_eagerly_and_compiled(ours, theirs):
    torch.compiler.reset()
    (x, index), results = on_device(inputs()), []
    for call in (theirs, ours, torch.compile(ours, fullgraph=True)):
        result = call(x.requires_grad_(), index)
        results.append((result.detach(), *torch.autograd.grad(result, x, result.detach())))
    assert all(torch.equal(*pair) for other in results[1:] for pair in zip(other, results[0]))


@each_call
def test_a_graph_of_torch_replays_on_new_values(ours, theirs):
    given, graph = on_device(inputs()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ours(*given)
    for seed in (1, 2):
        for tensor, values in zip(given, inputs(seed)):
            tensor.copy_(values)
        graph.replay()
        assert torch.equal(result.cpu(), theirs(*inputs(seed)))


@pytest.mark.parametrize("format", FORMATS.names)
def test_quantising_in_a_graph_and_compiled(format):
    torch.compiler.reset()
    values = inputs()[0].bfloat16().reshape(6, 128)
    expected, given, graph = restride.quantize(values, format), values.to(DEVICE), torch.cuda.CUDAGraph()
    assert same_bytes(torch.compile(lambda x: restride.quantize(x, format), fullgraph=True)(given), expected)
    with torch.cuda.graph(graph):
        result = restride.quantize(given, format)
    graph.replay()
    assert same_bytes(result, expected)


@each_call
def test_cupy_on_a_stream_of_its_own(ours, theirs):
    cupy = library("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(2):  # the first call is Python's, and the second the builtin's
            result = ours(*(cupy.asarray(tensor.numpy()) for tensor in inputs()))
            assert np.array_equal(result.get(), theirs(*inputs()).numpy())


@pytest.mark.parametrize("format", FORMATS.names)
def test_cupy_holds_every_format(format):
    cupy, values = library("cupy"), inputs()[0].reshape(6, 128).numpy()
    expected, pair = (restride.quantize(array, format) for array in (values, cupy.asarray(values)))
    for result, array in zip(flat(pair), flat(expected), strict=True):
        assert result.dtype == array.dtype and result.view("u1").get().tobytes() == array.tobytes()
    back = restride.dequantize(*pair, format, dtype="float32").get()
    assert_same_bits(back, restride.dequantize(*expected, format, dtype="float32"))


def test_a_capture_survives_cupy_on_another_stream():
    cupy, values = library("cupy"), inputs()[0]
    array, out, graph = cupy.asarray(values.numpy()), torch.zeros(SHAPE, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="only one is being captured"):
            restride.copyto(out, array)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            restride.copyto(out, array)
    graph.replay()
    assert torch.equal(out.cpu(), values)


def test_jax_arrays(monkeypatch):
    # Or else JAX takes most of the GPU's memory from the other parts of the check.
    monkeypatch.setitem(os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, values = library("jax"), inputs()[0]
    array, out = jax.device_put(values.numpy(), jax.devices("gpu")[0]) * 2, torch.zeros(SHAPE, device=DEVICE)
    restride.flip(array, [1], out=out)
    assert torch.equal(out.cpu(), 2 * values.flip(1))


def replays_a_norm(me):
    x, residual = on_device(inputs(seed)[0].bfloat16() for seed in (me.rank, 9))
    weight, bias, graph = residual[0, 0].clone(), residual[0, 1].clone(), torch.cuda.CUDAGraph()
    with me.group() as group:
        expected = restride.quantize(group.all_reduce_rms_norm(x, residual.clone(), weight, bias=bias), "nvfp4")
        with torch.cuda.graph(graph):
            result = group.all_reduce_rms_norm(x, residual.clone(), weight, bias=bias, quantize="nvfp4")
        for _ in range(3):
            graph.replay()
            assert same_bytes(result, expected)
        group.barrier()


def test_all_reduce_in_a_graph_of_torch():
    assert run_ranks(replays_a_norm, 2) == [None] * 2
