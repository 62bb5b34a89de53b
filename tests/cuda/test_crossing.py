"""Copies between host arrays and CUDA arrays. The mock driver runs each launch as late as a GPU may."""

import contextlib
import gc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride

from support import crossing
from support.assemblies import KINDS, random_assembly
from support.configure import cuda_tuned, python_engine
from support.gpu.arrays import fake_torch_cuda
from support.guarded import Placement, assert_same_bits
from support.strategies import generators

# Nearly every example compiles kernels of its own.
few = settings(max_examples=max(1, settings().max_examples // 12))


@pytest.fixture
def link(gpu):
    """`gpu`, with buffers so small that most copies fill them several times."""
    if gpu.driver:
        gpu.driver.is_lazy = True
    with cuda_tuned(BUFFER_BYTES=2048):
        yield gpu


@pytest.fixture
def lazy(emulated):
    emulated.driver.is_lazy, emulated.streams[0] = True, 7
    return emulated


@pytest.fixture(params=["native", "Python"])
def either_path(request, emulated):
    with python_engine() if request.param == "Python" else contextlib.nullcontext():
        yield


def noise(shape, dtype, seed=0):
    return Placement(shape, np.empty(shape, dtype).strides).build(dtype, seed)[0]


def pinned_like(gpu, array):
    """A copy with the same strides and alignment."""
    low, high = np.lib.array_utils.byte_bounds(array)
    nbytes = low % 16 + high - low + array.itemsize * (not array.size)
    memory = gpu.driver.pin(nbytes) if gpu.driver else torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()
    copy = np.ndarray(array.shape, array.dtype, memory, low % 16 + array.ctypes.data - low, array.strides)
    np.copyto(copy, array)
    return copy


def crossing_for(gpu, random, is_pinned):
    def to_host(array):
        placed = pinned_like(gpu, array) if is_pinned else array
        return placed, lambda: np.copyto(array, placed)

    def to_device(array):
        placed = gpu.ndarray(array)
        return placed, placed.get

    return crossing.Crossing(to_host, to_device, random)


@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
@pytest.mark.parametrize("check", crossing.CHECKS)
@few
@given(generators)
def test_any_strides(link, check, is_pinned, random):
    check(random, crossing_for(link, random, is_pinned))


@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
@few
@given(generators)
def test_assembled_results(link, is_pinned, random):
    (shapes, call, expect), sides = (
        random_assembly(random, random.choice([*KINDS])),
        crossing_for(link, random, is_pinned),
    )
    inputs = [noise(shape, "u2", seed) for seed, shape in enumerate(shapes)]
    expected = expect(inputs)
    out, fetch = sides.write(result := noise(expected.shape, "u2", 9))
    call([sides.read(array)[0] for array in inputs], out=out)
    fetch()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
@pytest.mark.parametrize("width", [8, 1500], ids=["small items", "items larger than a buffer"])
def test_scales_follow_their_items(link, is_pinned, width):
    random = np.random.default_rng(0)
    table, index = random.integers(0, 99, (2, 40, width)).astype("u1"), random.integers(-40, 40, 90 if width < 9 else 3)
    scale, bias = random.integers(1, 9, (len(index), 1)).astype("f4"), np.float32([1, 2]).reshape(2, 1, 1)
    expected, host = table[:, index] * scale + bias, (lambda x: pinned_like(link, x)) if is_pinned else np.array
    options = {"dtype": "float32", "scale": scale, "bias": bias}
    up = restride.index_select(host(table), 1, index, out=link.ndarray(expected * 0), **options)
    down = restride.index_select(link.ndarray(table), 1, link.ndarray(index), out=host(expected * 0), **options)
    assert_same_bits(down, expected)
    assert_same_bits(up.get(), expected)


def test_joins_and_quantising_into_the_other_side(link):
    parts = [np.random.default_rng(seed).normal(size=(16, 64)).astype("f4") for seed in range(3)]
    joined = restride.cat(parts, 1, out=link.empty((16, 192), np.dtype("f4")))
    assert_same_bits(joined.get(), np.concatenate(parts, 1))
    stacked = restride.stack([link.ndarray(part) for part in parts], out=np.empty((3, 16, 64), "f4"))
    assert_same_bits(stacked, np.stack(parts))
    expected = restride.quantize(joined.host, "int8", block=(1, 64))
    out = restride.quantize(joined, "int8", block=(1, 64), out=tuple(map(np.zeros_like, expected)))
    for found, wanted in zip(out, expected):
        assert_same_bits(found, wanted)
    back = restride.dequantize(*expected, "int8", block=(1, 64), dtype="float32", out=joined)
    assert_same_bits(back.get(), restride.dequantize(*expected, "int8", block=(1, 64), dtype="float32"))


@pytest.mark.usefixtures("either_path")
def test_blocks_are_offloaded_to_pinned_memory_in_one_launch(lazy):
    cache, pool = lazy.ndarray(noise((40, 4, 16, 32), "u2")), pinned_like(lazy, noise((50, 16, 4, 32), "u2", 1))
    blocks, slots = np.random.default_rng(0).permutation(40)[:30], np.arange(49, 19, -1)
    restride.copyto_many([pool[slot].swapaxes(0, 1) for slot in slots], [cache[block] for block in blocks])
    assert_same_bits(pool[slots], cache.host[blocks].swapaxes(1, 2))
    pool[:] = 0
    restride.index_copyto(pool.swapaxes(1, 2), 0, lazy.ndarray(slots), cache, src_index=lazy.ndarray(blocks))
    assert_same_bits(pool[slots], cache.host[blocks].swapaxes(1, 2))
    assert [launch.stream for launch in lazy.driver.launches] == [7, 7]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(
    "upload",
    [
        restride.copyto,
        lambda dst, src, **options: restride.copyto_many([dst[:3], dst[3:]], [src[:3], src[3:]], **options),
        lambda dst, src, **options: restride.index_copyto(dst, 0, np.arange(8), src, **options),
    ],
    ids=["copyto", "copyto_many", "index_copyto"],
)
def test_pinned_memory_lives_until_a_queued_copy_is_done(lazy, upload):
    expected, array = noise((8, 64), "f4"), lazy.empty((8, 64), np.dtype("f4"))
    host = pinned_like(lazy, expected)
    memory = weakref.ref(host.base)
    upload(array, host, non_blocking=True)
    del host
    restride.copyto(lazy.empty((8, 64), np.dtype("f4"))[:0], pinned_like(lazy, expected)[:0], non_blocking=True)
    gc.collect()
    assert lazy.driver.queued and memory() is not None
    assert_same_bits(array.get(), expected)
    restride.copyto(array, pinned_like(lazy, expected))
    assert memory() is None and not lazy.driver.queued


def test_the_host_fills_one_buffer_while_the_other_moves(lazy):
    expected = noise((64, 160), "u1")
    host, array, most_queued = expected.copy(), lazy.empty((64, 160), np.dtype("u1")), []
    finish = lazy.driver.finish
    with (
        cuda_tuned(BUFFER_BYTES=1600),
        mock.patch.object(
            lazy.driver, "finish", lambda *numbers: (most_queued.append(len(lazy.driver.queued)), finish(*numbers))
        ),
    ):
        restride.copyto(array, host)
        # The source may change at once, though the last two buffers are still on their way.
        host[:] = 0
        assert len(lazy.driver.queued) == 2
        restride.copyto(host, array)
    assert_same_bits(host, expected)
    assert max(most_queued) == 2 and lazy.driver.calls.count("cuMemHostAlloc") == 2


def test_the_narrower_dtype_crosses(lazy):
    wide, narrow = np.ones((16, 512), "f4"), np.ones((16, 512), "u1")
    with cuda_tuned(BUFFER_BYTES=narrow.nbytes):
        restride.copyto(lazy.ndarray(wide), narrow)
        restride.copyto(lazy.ndarray(np.ones((16, 256), "f2")), wide[:, :256])
        restride.copyto(wide, lazy.ndarray(narrow))
    assert len(lazy.driver.launches) == 3


@pytest.mark.usefixtures("either_path")
def test_a_graph_captures_pinned_memory_and_refuses_pageable(lazy):
    host, array = pinned_like(lazy, np.zeros((8, 64), "f4")), lazy.ndarray(np.ones((64, 8), "f4"))
    with lazy.driver.capture(7) as replay:
        restride.transpose_copy(host, 0, 1, out=array)
        with pytest.raises(RuntimeError, match="expected pinned memory"):
            restride.copyto_many([array[:1], array[1:]], [host.T[:1], np.ones((63, 8), "f4")])
    host[:] = noise((8, 64), "f4")
    replay()
    assert_same_bits(array.get(), host.T)
    assert len(lazy.driver.launches) == 1


@pytest.mark.usefixtures("either_path")
def test_an_array_that_is_only_partly_pinned_is_relayed(lazy):
    host, array = pinned_like(lazy, noise((8, 64), "f4")), lazy.empty((8, 64), np.dtype("f4"))
    lazy.driver.pinned[host.ctypes.data] = 1024, lazy.driver.pinned[host.ctypes.data][1]
    restride.copyto(array, host)
    assert "cuMemHostAlloc" in lazy.driver.calls
    assert_same_bits(array.get(), host)


@pytest.mark.usefixtures("either_path")
def test_pairs_that_depend_on_each_other_run_in_turn(lazy):
    first, array = noise((8, 64), "f4"), lazy.empty((8, 64), np.dtype("f4"))
    pinned, last = pinned_like(lazy, np.zeros_like(first)), np.zeros_like(first)
    restride.copyto_many([array, pinned, last], [first, array, pinned], non_blocking=True)
    assert_same_bits(last, first)


def test_torch_tensors_and_numpy_arrays(lazy):
    host, tensor = noise((48, 64), "i4"), torch.zeros(64, 48, dtype=torch.int32)
    with fake_torch_cuda(lazy.driver, stream=22):
        restride.transpose_copy(host, 0, 1, out=tensor)
        back = restride.transpose_copy(tensor, 0, 1, out=np.zeros_like(host))
    assert_same_bits(back, host)
    assert {launch.stream for launch in lazy.driver.launches} == {22} and tensor._version == 1


def test_refusals_come_before_anything_is_written(lazy):
    host, array = np.zeros((4, 4), "f4"), lazy.ndarray(np.ones((4, 4), "f4"))
    for call, error in [
        (lambda: restride.copyto_many([host, host[1:]], [array, array]), ValueError),
        (lambda: restride.index_copyto(host, 0, [0, 1, 2, 4], array), IndexError),
        (lambda: restride.index_copyto(host, 0, lazy.ndarray(np.array([0, 1, 2, 4])), array), IndexError),
        (lambda: restride.copyto(lazy.ndarray(host, ordinal=1), array), (TypeError, ValueError)),
        (lambda: restride.cat([host, array]), (TypeError, ValueError)),
    ]:
        with pytest.raises(error):
            call()
    lazy.driver.finish()
    assert not host.any()


@pytest.mark.hardware
@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
def test_large_torch_tensors_on_a_stream_of_their_own(is_pinned):
    host = torch.randn(3000, 2100)
    host, back = (host.pin_memory(), host.pin_memory().zero_()) if is_pinned else (host, torch.zeros_like(host))
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.empty(2100, 3000, dtype=torch.bfloat16, device="cuda")
        restride.copyto(tensor, host.T, non_blocking=True)
        restride.copyto(back, (tensor * 2).T)
    assert torch.equal(back, (host.bfloat16() * 2).float())


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("is_pinned", [False, True], ids=["pageable", "pinned"])
def test_a_0d_source_is_read_in_its_turn(lazy, is_pinned):
    host, array = np.zeros((), "f4"), lazy.ndarray(np.zeros(3, "f2"))
    host = pinned_like(lazy, host) if is_pinned else host
    restride.copyto_many([host, array], [np.array(5, "f4"), host])
    assert array.get().tolist() == [5] * 3
    restride.copyto(host, lazy.ndarray(np.array(6, "f4")), non_blocking=True)
    restride.copyto(array, host)
    assert array.get().tolist() == [6] * 3


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("values", [[1, 2], []])
def test_a_graph_captures_the_padding_of_pinned_memory(lazy, values):
    array, out = lazy.ndarray(np.array(values, "f4")), pinned_like(lazy, np.zeros(len(values) + 2, "f4"))
    nothing = lazy.ndarray(np.zeros(0, "i8"))
    with lazy.driver.capture(7) as replay:
        restride.pad(array, (1, 1), value=3, out=out)
        restride.index_select(array, 0, nothing, out=out[:0])
    assert not out.any()
    replay()
    assert out.tolist() == [3, *values, 3]


def test_swizzled_layouts_stay_on_the_cpu(emulated):
    on_host, layout = np.ones(64, np.float32), "Sw<1,2,3> o 64:1"
    on_gpu = emulated.ndarray(np.zeros(64, np.float32))
    for call in (
        lambda: restride.view(on_gpu, layout),
        lambda: restride.copyto(restride.view(on_host, layout), on_gpu),
        lambda: restride.copyto(on_gpu, restride.view(on_host, layout)),
    ):
        with pytest.raises(ValueError, match="expected the CPU"):
            call()
    assert on_host.all() and not on_gpu.get().any()


def test_a_slice_of_a_tensor_on_the_gpu(emulated):
    on_gpu = emulated.ndarray(np.zeros((4, 8), np.float32))
    restride.copyto(restride.layout.slice_(restride.from_dlpack(on_gpu), (2, None)), np.ones(8, np.float32))
    assert on_gpu.get().sum(axis=1).tolist() == [0, 0, 8, 0]
