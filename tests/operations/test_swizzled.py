"""Swizzled buffers, bit for bit against indexing with offsets that share no code with the library."""

import itertools
import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import restride
from restride import Layout, copyto, view
from restride.backends.cpu import tile_driver
from restride.layout import Swizzle, SwizzledLayout, cosize, local_tile, slice_
from restride.plan.swizzled import BUFFER
from restride.runtime import swizzled as runtime

from support.configure import CPU_LEVELS, configured
from support.guarded import Placement, assert_same_bits
from support.swizzles import indices, tiled

ROWS = Layout.parse("Sw<3,3,3> o (16,64):(64,1)")


def guarded(shape, dtype, order, at_end=True, step=1, seed=0):
    strides = tuple(stride * step for stride in np.empty(shape, dtype, order).strides)
    return Placement(shape, strides, at_end).build(dtype, seed)


def check_both_ways(layout, dtype, order="C", other=None, at_end=True, step=1):
    places = indices(layout)
    assert cosize(layout) == places.max() + 1
    buffer, memory = guarded((cosize(layout),), dtype, "C", at_end, step, seed=1)
    array, _ = guarded(places.shape, other or dtype, order, at_end)
    if other:
        for side in buffer, array:
            side[...] = np.random.default_rng(0).integers(0, 100, side.shape)
    tensor, original = view(buffer, layout), memory.copy()
    if np.unique(places).size == places.size:
        buffer[places] = array
        expected = memory.copy()
        # The second call finds its plan without Python.
        for _ in range(2):
            memory[:] = original
            copyto(tensor, array)
            assert np.array_equal(memory, expected), layout
        memory[:] = original
    copyto(array, tensor)
    assert_same_bits(array, buffer[places].astype(array.dtype))


@pytest.fixture
def movers(monkeypatch):
    """For each pass that is planned during the test: its body's fields, its direction, and whether it is staged."""
    seen, schedule = [], tile_driver._schedule

    def noting(tiled, *rest):
        is_staged, writes_buffer = bool(tiled.stage_in or tiled.stage_out), tiled.body.sides[1] == BUFFER
        seen.append(SimpleNamespace(**tiled.body._asdict(), is_staged=is_staged, writes_buffer=writes_buffer))
        return schedule(tiled, *rest)

    monkeypatch.setattr(tile_driver, "_schedule", noting)
    tile_driver._plans.clear()
    runtime._recent_plans.clear()
    return seen


def test_the_swizzles_of_shared_memory_move_whole_lines(movers):
    for row_bytes, dtype, rows_first in itertools.product((32, 64, 128), ("u1", "f2", "f4", "f8"), (False, True)):
        check_both_ways(tiled(row_bytes, np.dtype(dtype).itemsize, (19, 6), rows_first), dtype, at_end=rows_first)
    assert {(mover.unit_bytes, mover.is_staged, mover.swizzle) for mover in movers} == {(16, False, None)}
    assert {mover.loads for mover in movers if mover.writes_buffer} == {4}


@pytest.mark.parametrize("level", CPU_LEVELS)
def test_large_copies_prefetch_stream_and_share_threads(level, movers):
    tuned = {"far_bytes": 0, "stream_bytes": 0, "stream_rows": 1, "block_bytes": 16 << 10, "thread_bytes": 64}
    with configured(level, tuned, thread_count=3):
        for order in "CF":
            check_both_ways(tiled(128, 4, (12, 16), rows_first=True), "f4", order)
    assert all(mover.prefetches for mover in movers)
    assert {mover.writes_buffer for mover in movers if mover.streams} == {False, True}


def test_any_layout_under_any_swizzle():
    generator = random.Random(0)
    for _ in range(40):
        shape = [generator.choice([1, 2, 3, 4, 8, 16, 21]) for _ in range(3)]
        stride, step, offset = [0] * 3, 1, generator.choice([0, 0, 4, 37])
        for dim in generator.sample(range(3), 3):
            stride[dim] = step * generator.choice([1, 1, 1, 1, -1, 0])
            offset += max(0, -stride[dim] * (shape[dim] - 1))
            step = step * shape[dim] + generator.choice([0, 0, 0, 1, 8])
        bits = generator.randint(0, 3)
        swizzle = Swizzle(bits, generator.choice([0, 2]), generator.choice([-1, 1]) * generator.randint(bits, 4))
        layout = SwizzledLayout(swizzle, offset, Layout((shape[:2], shape[2]), (stride[:2], stride[2])))
        check_both_ways(
            layout, "u4", generator.choice("CF"), None, generator.random() < 0.5, generator.choice([1, 1, -2])
        )


def test_tiles_that_are_not_swizzled_alike(movers):
    check_both_ways(Layout.parse("Sw<3,2,-6> o 4 o (600,200):(204,1)"), "u4")
    check_both_ways(Layout.parse("Sw<3,2,6> o 3 o (300,200):(1,301)"), "u4", other="f8")
    assert {mover.is_staged for mover in movers if mover.swizzle} == {False, True}


@pytest.mark.parametrize(("dtype", "other"), [("f2", "f4"), ("c8", "c16"), ("V3", None), ("V200", None)])
def test_casts_and_odd_elements(dtype, other):
    check_both_ways(ROWS, dtype, other=other)


def test_torch_tensors():
    buffer, values = torch.zeros(1024), torch.arange(1024.0).reshape(16, 64)
    tensor = view(buffer, ROWS)
    for version in 1, 2:
        copyto(tensor, values)
        assert torch.equal(buffer[indices(ROWS)], values) and buffer._version == version
    assert torch.equal(restride.flip(tensor, (0,)), values.flip(0))
    with pytest.raises(ValueError, match="requires grad"):
        copyto(tensor, values.clone().requires_grad_())
    with pytest.raises(ValueError, match="lazy conjugate"):
        copyto(view(torch.zeros(1024, dtype=torch.complex64).conj(), ROWS), 1)
    buffer.untyped_storage().resize_(16)
    with pytest.raises(TypeError, match="without storage"):
        copyto(tensor, values)


def test_broadcasts_overlaps_and_other_tensors():
    buffer, places = np.arange(1024, dtype=np.float32), indices(ROWS)
    tensor, values = view(buffer, str(ROWS)), buffer.reshape(16, 64).copy()
    copyto(tensor, values)
    copyto(buffer.reshape(16, 64), tensor)
    assert np.array_equal(buffer, values.ravel())
    copyto(tensor, buffer.reshape(16, 64))
    assert np.array_equal(buffer[places], values) and np.array_equal(pickle.loads(pickle.dumps(tensor)), values)
    for text in "((2,8),64):((512,64),1)", "Sw<1,4,2> o (16,64):(1,16)":
        other = view(np.zeros(1024, np.float32), text)
        restride.copyto_many([other, tensor, tensor], [tensor, 0, other])
        assert np.array_equal(other, values) and np.array_equal(buffer[places], values)
    assert np.array_equal(restride.cat([tensor, values]), np.concatenate([values, values]))
    assert np.array_equal(restride.index_select(tensor, 0, [5, 1, 2]), values[[5, 1, 2]])
    copyto(tensor, values[3])
    assert np.array_equal(buffer[places], np.broadcast_to(values[3], (16, 64)))
    copyto(view(buffer, "Sw<1,0,1> o (0,4):(4,1)"), 1)
    copyto(view(buffer, "Sw<1,0,1> o 2 o ():()"), -1)
    assert buffer[3] == -1


@pytest.mark.parametrize("layout", [ROWS, ROWS.layout])
def test_the_tile_of_a_tensor_shares_its_memory(layout):
    buffer = np.zeros(2048, np.float32)[::2]
    tensor, expected = view(buffer, layout), np.zeros((16, 64), np.float32)
    expected[4:8, 32:48] = np.arange(64).reshape(4, 16)
    copyto(local_tile(tensor, (4, 16), (1, 2)), expected[4:8, 32:48])
    assert np.array_equal(tensor, expected)
    assert np.array_equal(slice_(restride.from_dlpack(expected.T), (33, None)), expected[:, 33])
    buffer.flags.writeable = False
    row = np.asarray(slice_(tensor, (5, None)))
    assert np.array_equal(row, expected[5]) and row.flags.writeable == (layout is ROWS)
    with pytest.raises(TypeError, match="could reach outside"):
        local_tile(tensor, (5, 16), (3, 0), extend=True)


def test_refusals_come_before_any_write():
    buffer, values = np.zeros(1024, np.float32), np.ones((16, 64), np.float32)
    tensor = view(buffer, ROWS)
    gapped = np.dtype({"names": ["a"], "formats": ["u1"], "itemsize": 2})
    for call, message in [
        (lambda: view(buffer[:72], "Sw<3,3,3> o 72:1"), "reaches offset 79"),
        (lambda: view(buffer, "Sw<3,3,3> o 4:-1"), "negative offsets"),
        (lambda: copyto(tensor, values[:, :63]), "does not broadcast"),
        (lambda: restride.copyto_many([tensor, tensor], [values, values.T]), "pair 1"),
        (lambda: copyto(view(buffer, "Sw<3,3,3> o (2,64):(0,1)"), 1), "share memory"),
        (lambda: copyto(view(np.lib.stride_tricks.as_strided(buffer, strides=(0,)), ROWS), 1), "share memory"),
        (lambda: copyto(view(np.frombuffer(bytes(4096), np.float32), ROWS), values), "read-only"),
        (lambda: copyto(view(np.zeros(1024, gapped), ROWS), np.zeros((), gapped)), "gaps"),
        (lambda: copyto(view(np.zeros(1024, object), ROWS), values), "object"),
        (lambda: restride.contiguous(values, out=tensor), "only copyto"),
        (lambda: restride.compile(restride.contiguous, tensor), "swizzled"),
        (lambda: restride.explain(tensor), "swizzled"),
        (lambda: np.asarray(tensor, copy=False), "cannot express"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert not buffer.any()
    copyto(tensor, values)
    buffer.resize(512, refcheck=False)
    with pytest.raises(ValueError, match="which is now"):
        copyto(tensor, values)
