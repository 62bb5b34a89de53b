import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from restride.torch import accelerate, acceleration
from restride.torch.acceleration import try_copy

from support.processes import run_python


@pytest.fixture
def taken(monkeypatch):
    """The shapes of the copies that restride did."""
    shapes = []

    def spy(destination, source):
        done = try_copy(destination, source)
        shapes.extend([tuple(destination.shape)] * done)
        return done

    monkeypatch.setattr(acceleration, "try_copy", spy)
    return shapes


def overridden():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::copy_", "CPU")


def noise(*shape, dtype=torch.float32):
    """Every bit pattern, NaNs' payloads included."""
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def same_bits(first, second):
    stored = (torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()) for tensor in (first, second))
    return first.stride() == second.stride() and first.dtype == second.dtype and torch.equal(*stored)


@pytest.mark.parametrize("dtype", sorted(acceleration._DTYPES, key=str), ids=str)
def test_unchanged_code_gives_torchs_bits(dtype, taken):
    x = noise(2, 64, 64, 33, dtype=dtype).permute(0, 3, 1, 2)
    calls = [
        lambda: x.contiguous(),
        lambda: x.reshape(2, -1),
        lambda: x.clone(memory_format=torch.contiguous_format).to(memory_format=torch.channels_last),
        lambda: torch.zeros(x.shape, dtype=dtype).copy_(x[0], non_blocking=True),
        lambda: x[0].flatten(1).contiguous().repeat(2, 1).T.contiguous(),
    ]
    for call in calls:
        expected = call()
        taken.clear()
        with accelerate():
            assert same_bits(call(), expected) and taken


@pytest.mark.parametrize("source", sorted({source for source, _ in acceleration._CASTS}, key=str), ids=str)
def test_casts_give_torchs_bits(source, taken):
    x = noise(3, 301, 293, dtype=source)
    if source.is_floating_point:
        x[0, 0, :5] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    for dtype in [dtype for read, dtype in acceleration._CASTS if read == source]:
        # Each pair of dtypes compiles code of its own, so those of two integers take only the plainest copy.
        for view in (x, x.permute(1, 2, 0))[: 1 + dtype.is_floating_point]:
            expected = view.to(dtype, memory_format=torch.contiguous_format)
            taken.clear()
            with accelerate():
                assert same_bits(view.to(dtype, memory_format=torch.contiguous_format), expected) and taken, dtype


def test_random_copies_and_their_errors_are_torchs(taken, monkeypatch):
    monkeypatch.setattr(acceleration, "MIN_BYTES", 8)
    draw = random.Random(0)

    def outcome(memory, views):
        try:
            memory.as_strided(*views[0]).copy_(memory.as_strided(*views[1]))
        except RuntimeError as error:
            return str(error), memory._version, memory.tolist()
        return None, memory._version, memory.tolist()

    for _ in range(600):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
        other = [draw.choice([extent] * 6 + [1, 2]) for extent in shape][draw.randint(0, 1) :]
        other = [1, *other] if draw.random() < 0.1 else other
        views = [
            (side, [draw.choice([0, 1, 1, 2, 4, 5, 16]) for _ in side], draw.choice([0, 3, 150]))
            for side in (shape, other)
        ]
        expected = outcome(torch.arange(320.0), views)
        with accelerate():
            assert outcome(torch.arange(320.0), views) == expected, views
    assert len(taken) > 50


def test_everything_else_is_left_to_torch(taken):
    x, z = torch.randn(512, 512), torch.randn(512, 512, dtype=torch.complex64)
    wide = x.double()
    unnormalised = noise(512, 512, dtype=torch.uint8).view(torch.bool)
    calls = [
        lambda: x[:64, :64].T.contiguous(),
        lambda: x.clone(),
        lambda: x.view(8, 64, 512).transpose(0, 1).contiguous(),
        lambda: x[:, :1].expand(512, 512).contiguous(),
        lambda: x.T.to(torch.bfloat16, memory_format=torch.contiguous_format),
        lambda: x.to(torch.int32),
        lambda: wide.to(torch.float16),
        lambda: z.mH.contiguous(),
        lambda: torch.empty_like(z).conj().copy_(z.T),
        lambda: torch._neg_view(x).T.contiguous(),
        lambda: unnormalised.T.contiguous(),
        lambda: torch.ones(512, 512).copy_(torch._efficientzerotensor(512, 512).T),
    ]
    for call in calls:
        expected = call()
        with accelerate():
            assert same_bits(call(), expected)
    assert not taken


@pytest.mark.parametrize("number", [True, 3, -(2**63), 2**63 + 5, 0.1, 1e300, float("inf"), -0.0, 1 + 2j])
def test_python_numbers_still_work(number):
    def results():
        return [torch.ones(3, dtype=dtype) * number for dtype in (torch.float32, torch.complex64, torch.float64)]

    expected = results()
    with accelerate():
        assert all(map(same_bits, results(), expected))


def test_freed_storage_is_not_read():
    x = torch.ones(512, 512).T
    x.untyped_storage().resize_(0)
    assert not try_copy(torch.empty(512, 512), x)


def test_autograd_versions_and_inference_mode(taken):
    x, out = torch.randn(512, 512, requires_grad=True), torch.zeros(512, 512)
    with accelerate():
        out.copy_(x.T)
        assert out._version == 1
        out.backward(weights := torch.randn(512, 512))
        assert torch.equal(x.grad, weights.T)
        with torch.inference_mode():
            frozen = x.T.contiguous()
        assert frozen.is_inference() and torch.equal(frozen, x.T)
        with pytest.raises(RuntimeError, match="inference tensor"):
            frozen.copy_(weights.T)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            x.copy_(weights.T)
    assert len(taken) >= 2


def test_nesting_and_undoing_in_any_order():
    assert not overridden()
    first = accelerate()
    with pytest.raises(KeyError), accelerate():
        first.undo()
        first.undo()
        assert overridden()
        with accelerate():
            pass
        assert overridden()
        raise KeyError
    assert not overridden()


def test_threads_may_start_and_stop_it_while_others_copy(taken):
    x, start = torch.randn(300, 400), threading.Barrier(4)
    expected = x.T.contiguous()

    def work(_):
        start.wait()
        for _ in range(40):
            with accelerate():
                assert torch.equal(x.T.contiguous(), expected)
            assert torch.equal(x.T.contiguous(), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert len(taken) >= 160 and not overridden()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.half(), lambda x: x[:1], lambda x: x.as_subclass(Subclass), torch._neg_view, torch.t],
    ids=["rows", "cast", "broadcast", "subclass", "negative", "restride's own"],
)
def test_another_thread_sees_a_copy_half_done(view):
    source, destination = view(torch.ones(2048, 2048)), torch.zeros(2048, 2048)
    samples, seen, finished = destination.numpy().reshape(-1)[::100_003], threading.Event(), threading.Event()

    def watch():
        # `tolist` and `fill` hold the GIL on so few elements, so only a copy that runs without it can be seen part way.
        while not finished.is_set():
            if len(set(samples.tolist())) > 1:
                return seen.set()

    with ThreadPoolExecutor(1) as pool, accelerate():
        pool.submit(watch)
        try:
            for _ in range(300):
                samples.fill(0)
                destination.copy_(source)
                if seen.is_set():
                    break
        finally:
            finished.set()
    assert seen.is_set()


def test_what_is_left_to_torch_reaches_no_mode_twice():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function)
            return function(*args, **kwargs or {})

    called, source, destination = [], torch.ones(512, 512).half(), torch.zeros(512, 512)
    with accelerate(), Recorder():
        destination.copy_(source)
    assert called == [torch.Tensor.copy_] and destination._version == 1 and destination.all()


def test_an_extensions_kernel_keeps_what_is_left_to_torch():
    source = """
        import torch, restride.torch
        library = torch.library.Library("aten", "IMPL")
        # Past the Python layer's bookkeeping, as a C++ extension registers it.
        library.m.impl("copy_", "CPU", lambda destination, *_: destination.fill_(7), False)
        with restride.torch.accelerate():
            print(torch.zeros(2).copy_(torch.ones(2)).tolist())
    """
    assert run_python(source) == "[7.0, 7.0]"


def test_copies_made_by_torchs_own_threads():
    convolution, x = torch.nn.Conv2d(2, 3, 3).double(), torch.randn(8, 2, 9, 9).double()
    expected = convolution(x)
    with accelerate():
        assert torch.equal(convolution(x), expected)


def test_it_is_not_compiled_by_dynamo(taken):
    graphs, x = [], torch.randn(512, 512)
    outside = torch.compiler.disable(lambda x: x.T.contiguous(), recursive=False)
    with accelerate():
        result = torch.compile(lambda x: outside(x + 1), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert torch.equal(result, x.T + 1) and len(graphs) == 1 and taken


def test_it_keeps_to_torchs_threads_and_may_last_until_exit():
    source = """
        import os, time, torch, restride.torch
        torch.set_num_threads(1)
        x = torch.ones(2000, 2000)
        restride.torch.accelerate()
        before = len(os.listdir("/proc/self/task"))
        x.T.contiguous()
        # The thread that compiled stays listed for a moment after it is joined. A worker would stay for good.
        for _ in range(1000):
            if len(os.listdir("/proc/self/task")) > before:
                time.sleep(0.01)
        print(len(os.listdir("/proc/self/task")) - before, restride.cache_info().kernels > 0)
    """
    assert run_python(source, RESTRIDE_NUM_THREADS=4) == "0 True"


def test_the_import_registers_the_distributed_backend():
    assert "restride" in torch.distributed.Backend.backend_list
