"""What a call costs, by counting bytes, Python calls and launched copies."""

import contextlib
import ctypes
import itertools
import math
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given

import restride
from restride.backends.cpu.batch import Batch, Copy
from restride.runtime import context
from restride.runtime.native.run_parts import _TABLES, _Tables

from support.configure import TUNINGS, configured, python_engine
from support.guarded import Placement, assert_same_bits, bits
from support.strategies import ITEMSIZES, generators, random_placement, random_shape

ENGINES = {"native": contextlib.nullcontext, "Python": python_engine}


def peak_bytes(call):
    """What the second of two calls allocates."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def python_calls(call):
    call(), call()
    events = []
    sys.setprofile(lambda frame, event, _: event == "call" and events.append(frame.f_code.co_name))
    try:
        call()
    finally:
        sys.setprofile(None)
    return events


@contextlib.contextmanager
def listed_copies(kind):
    """Gives, for each call of this kind, the number of its turns and of the copies that each turn visits."""
    context.load_parts(kind)
    prototype, listers, found = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64), _Tables(_TABLES).listers, []
    original = listers[kind]

    @prototype
    def counting(state):
        is_listed, batch = prototype(original)(state), Batch(state)
        copy, count = Copy(batch.first).table if batch.turns > 1 and takes_turns(batch) else batch.first, 0
        while copy:
            copy, count = Copy(copy).next, count + 1
        found.append((batch.turns if count > 1 else 1, count))
        return is_listed

    def takes_turns(batch):
        return Copy(batch.first).table > 1

    listers[kind] = ctypes.cast(counting, ctypes.c_void_p).value
    try:
        yield found
    finally:
        listers[kind] = original


@pytest.mark.parametrize("itemsize", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize("count", [2, 3, 7, 16])
def test_planes_are_interleaved_by_one_copy(itemsize, count):
    placement = Placement((90, 300), (300 * itemsize, itemsize))
    planes = [placement.build(f"V{itemsize}", seed)[0] for seed in range(count)]
    expected = np.stack(planes, -1)
    with listed_copies(context.JOIN) as joins, listed_copies(context.PLACEMENT) as patterns:
        assert_same_bits(restride.stack(planes, -1), expected)
        assert_same_bits(restride.cat([plane[..., None] for plane in planes], -1), expected)
        assert_same_bits(restride.rearrange(planes, "c h w -> h w c"), expected)
    assert joins + patterns == [(1, 1)] * 3


@pytest.mark.parametrize("tuned", TUNINGS)
def test_interleaving_inputs_of_any_strides(tuned):
    @given(generators)
    def copies(random):
        shape, count = (*random_shape(random, 1500, 3), random.choice([1, 1, 2, 3])), random.choice([2, 3, 5, 16, 70])
        dtype, result_dtype = random.choice([[np.dtype(f"V{random.choice(ITEMSIZES)}")] * 2] * 4 + [["u1", "f4"]])
        placements = [random_placement(random, shape, np.dtype(dtype).itemsize) for _ in range(2)]
        inputs = [placements[random.random() < 0.1].build(dtype, seed)[0] for seed in range(count)]
        expected = np.concatenate(inputs, -1).astype(result_dtype)
        placement = random_placement(random, expected.shape, expected.itemsize, writable=True)
        (out, memory), (model, model_memory) = (placement.build(result_dtype, 99) for _ in range(2))
        np.copyto(bits(model), bits(expected))
        with configured(tuned=tuned, thread_count=random.choice([1, 3])):
            assert_same_bits(restride.cat(inputs, -1, dtype=result_dtype), expected)
            restride.cat(inputs, -1, out=out, dtype=result_dtype)
        assert np.array_equal(memory, model_memory)

    copies()


def test_interleaving_with_each_instruction_set(cpu_level):
    for itemsize, count in itertools.product((1, 2, 3, 4, 6, 8, 13, 16), (3, 7, 9, 16)):
        dtype, at_end = f"V{itemsize}", count % 4 != 0
        planes = [Placement((333,), (itemsize,), at_end).build(dtype, seed)[0] for seed in range(count)]
        out, _ = Placement((333, count), (count * itemsize, itemsize), at_end).build(dtype)
        assert_same_bits(restride.stack(planes, 1, out=out), np.stack(planes, 1))


def test_each_interleaved_plane_gets_its_own_scale():
    planes, scale = [np.full((40, 50), value, "u1") for value in (1, 2, 3)], np.float32([0.5, 2, 7])
    result = restride.rearrange(planes, "c h w -> h w c", dtype="f4", scale=scale)
    assert_same_bits(result, np.stack(planes, -1) * scale)


@pytest.mark.parametrize("first", [128, 200_000], ids=["alike", "one large"])
def test_the_visits_to_the_inputs_of_a_cat_are_linear_in_its_size(first):
    for count in (2000, 20_000):
        arrays = [np.ones((4, first), "f4"), *np.arange(count * 512, dtype="f4").reshape(count, 4, 128)]
        with listed_copies(context.JOIN) as found:
            result = restride.cat(arrays, 1)
        assert np.array_equal(result, np.concatenate(arrays, 1))
        assert math.prod(*found) <= max(len(arrays), result.nbytes // 1024)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("ignored", [None, -1, 1 << 40])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("views", "dim"),
    [
        (lambda a: (a, a), 0),
        (lambda a: (a[1:], a[:-1]), 0),
        (lambda a: (a, a.T), 1),
        (lambda a: (a[:, 1:], a[:, 1:]), 1),
    ],
)
def test_a_scatter_within_one_array_takes_memory_for_its_items(views, dim, wrap, ignored, engine, monkeypatch):
    cache = np.arange(1 << 20, dtype="f4").reshape(1024, 1024)
    index, src_index, expected = [5, 7, 9, 5], [7, 5, 1, -3], cache.copy()
    written, read = (np.moveaxis(view, dim, 0) for view in views(expected))
    written[index] = read[src_index]
    if ignored is not None:
        index, src_index = [*index, ignored, 2], [*src_index, 1 << 30, ignored]
    dst, src = views(wrap(cache))
    allocated, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **how: allocated.append(empty(*shape, **how)) or allocated[-1])

    def scatter():
        restride.index_copyto(dst, dim, index, src, src_index=src_index, ignore_index=ignored)

    with ENGINES[engine]():
        scatter()
        assert np.array_equal(cache, expected)
        assert max([peak_bytes(scatter), *(tensor.nbytes for tensor in allocated)]) < cache.nbytes // 50


def test_other_overlaps_take_memory_for_what_is_copied():
    cache = np.zeros((1024, 1024), "f4")
    for call in (
        lambda: restride.index_copyto(cache, 0, [5, 0], cache[4:6]),
        lambda: restride.index_select(cache, 0, [7, 0, 1], out=cache[:3]),
        lambda: restride.select_copy(cache, 1, 0, out=cache[0]),
        lambda: restride.copyto(cache, cache[3]),
    ):
        assert peak_bytes(call) < cache.nbytes // 50


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
@pytest.mark.parametrize("distinct", [(), (3, 1, 1), (600,), (3, 1, 600)])
def test_a_table_has_only_the_distinct_scales(distinct, dtype, engine):
    image, out = np.arange(3 * 500 * 600).astype("u1").reshape(3, 500, 600), np.empty((3, 500, 600), "f4")
    factor = np.broadcast_to(np.arange(2, 2 + math.prod(distinct), dtype=dtype).reshape(distinct), out.shape)
    expected, rows = image * factor.astype("f4") + factor.astype("f4"), [0, 2, 1]
    options, swapped = {"scale": factor, "bias": factor}, image[rows]
    with ENGINES[engine]():
        kernels = []
        assert (
            peak_bytes(lambda: kernels.append(restride.compile(restride.contiguous, image, dtype="f4", **options)))
            < 1e6
        )
        for call in (
            lambda: restride.contiguous(image, out=out, **options),
            lambda: kernels[0](image, out),
            lambda: restride.rearrange([*image], "c h w -> c h w", out=out, **options),
            lambda: restride.index_select(swapped, 0, rows, out=out, **options),
        ):
            out.fill(0)
            assert peak_bytes(call) < 200_000
            assert_same_bits(out, expected)
        with pytest.raises(ValueError, match="does not broadcast"):
            restride.contiguous(image[:, 1:], dtype="f4", **options)


SMALL_CALLS = {
    "view": lambda a, out: restride.permute_copy(a, (1, 0)),
    "view into out": lambda a, out: restride.flip(a, (0,), out=out),
    "scaled": lambda a, out: restride.contiguous(a, out=out, scale=a),
    "pattern": lambda a, out: restride.rearrange(a, "h w -> w h"),
    "copyto": lambda a, out: restride.copyto(out, a),
    "copyto_many": lambda a, out: restride.copyto_many([out], [a]),
    "cat": lambda a, out: restride.cat([a, a]),
    "stack": lambda a, out: restride.stack([a, a], 2),
    "pad": lambda a, out: restride.pad(a, (1, 1)),
    "roll": lambda a, out: restride.roll(a, 1),
    "collate": lambda a, out: restride.collate([a, a], size=(5, 6)),
    "index_select": lambda a, out: restride.index_select(a, 0, [3, 0, 1]),
    "index_copyto": lambda a, out: restride.index_copyto(out, 0, [3, 0, 1, 2], a),
}


@pytest.mark.parametrize("name", SMALL_CALLS)
def test_a_memory_map_or_a_subclass_is_read_natively(name, tmp_path):
    call, plain = SMALL_CALLS[name], np.arange(32.0, dtype="f4").reshape(2, 4, 4)
    mapped = np.memmap(tmp_path / "file", "f4", "w+", shape=plain.shape)
    mapped[:] = plain
    for other in (mapped, plain.copy().view(type("Tagged", (np.ndarray,), {}))):
        assert np.array_equal(call(*other), call(*plain)) and np.array_equal(other, plain)
        assert type(restride.contiguous(other)) is np.ndarray
        ours, theirs = (set(python_calls(partial(call, *arrays))) for arrays in (other, plain))
        assert ours - theirs <= {"is_compiling", "is_dynamo_compiling", "is_traced", "must_record", "__instancecheck__"}
    with pytest.raises(TypeError, match="masked"):
        call(*np.ma.array(plain))


@pytest.mark.parametrize("name", SMALL_CALLS)
def test_any_other_array_is_described_once_and_then_taken_by_the_builtin(name, monkeypatch):
    class Foreign:
        def __init__(self, array):
            self.__array_interface__, self.array, self.shape = array.__array_interface__, array, array.shape

    plain, entries = np.ones((2, 4, 4), "f4"), []
    SMALL_CALLS[name](*plain)
    builtin = context.run_parts
    monkeypatch.setattr(context, "run_parts", lambda *given: entries.append(builtin(*given)) or entries[-1])
    SMALL_CALLS[name](*map(Foreign, plain))
    # Some functions try their arguments as given, and then as they have read them.
    assert [result is None for result in entries] in ([True, False], [True, True, False])
