"""Tracers other than Dynamo record every kind of call, and not just the allocation of its result."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import restride as r

INDEX = torch.tensor([2, 0])


def written(write):
    def call(x):
        result = torch.zeros_like(x)
        write(result, x)
        return result

    return call


CALLS = {
    "view": lambda x: r.permute_copy(x, (1, 0)),
    "out": written(lambda out, x: r.flip(x, 0, out=out)),
    "copyto": written(r.copyto),
    "broadcast": written(lambda out, x: r.copyto(out, x[0])),
    "copyto_many": written(lambda out, x: r.copyto_many([out[0], out[2]], [x[1], x[0]])),
    "cat": lambda x: r.cat([x, x[:1]]),
    "pad": lambda x: r.pad(x, (1, 2), "reflect"),
    "index_select": lambda x: r.index_select(x, 0, INDEX),
    "index_copyto": written(lambda out, x: r.index_copyto(out, 0, INDEX, x[:2])),
    "gather": lambda x: r.gather(x, 1, INDEX[None]),
    "split_copy": lambda x: r.split_copy(x, 2)[1],
    "repeat_interleave": lambda x: r.repeat_interleave(x, 2, 0),
    "im2col": lambda x: r.im2col(x[None], 2),
    "quantize": lambda x: r.dequantize(*r.quantize(x, "int8"), "int8"),
}
TRACERS = {
    "make_fx": lambda call, x: make_fx(call)(x),
    "pre-dispatch": lambda call, x: make_fx(call, pre_dispatch=True)(x),
    "jit": lambda call, x: torch.jit.trace(call, x, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", CALLS)
def test_a_trace_follows_other_values(name, tracer):
    call, example, other = CALLS[name], torch.ones(3, 4), torch.arange(12.0).reshape(3, 4) + 2
    traced = TRACERS[tracer](lambda x: call(x), example)
    assert torch.equal(traced(other), call(other))
