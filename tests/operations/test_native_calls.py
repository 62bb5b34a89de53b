"""Calls on NumPy arrays and CPU tensors run in native code, which must notice every difference between them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given

import restride
from restride.caches import BOUND
from restride.jit import recipes
from restride.runtime import context
from restride.runtime.execute import prepared
from restride.runtime.native import run_parts

from support.operations import NAMES, check_operation, random_operation, shape_for
from support.strategies import generators


def calls_of_size(size, kernel):
    """Pairs of a result and what it should be."""
    array = np.arange(size * (size + 2) * 3.0).reshape(size, size + 2, 3)
    crop, tensor, scale = array[1:, 2:, ::-1], torch.from_numpy(array), np.array([1, 2, 4], "f4").reshape(3, 1, 1)
    out = np.empty((3, size + 2, 2 * size), "f4")[:, :, ::2]
    yield restride.permute_copy(array, [2, 1, 0]), array.T
    yield restride.rearrange(array, "".join(["a b c", " -> c b a"]), out=out, dtype="float32", a=size), array.T
    yield restride.permute_copy(crop, (2, 1, 0), dtype=np.float32, scale=scale, bias=1), crop.T * scale + 1
    yield restride.narrow_copy(array, 1, size // 2, size // 3), array[:, size // 2 :][:, : size // 3]
    yield restride.expand_copy(array[0], (size, -1, 3)), array[[0] * size]
    yield kernel(array), array.T
    yield restride.permute_copy(tensor, (2, 1, 0), dtype=torch.float32), array.T
    yield restride.cat([tensor, tensor[:, :1]], 1), np.concatenate([array, array[:, :1]], 1)
    yield restride.stack([crop, crop.astype("f4")], -1), np.stack([crop, crop], -1)
    yield restride.copyto(torch.from_numpy(out), tensor.permute(2, 1, 0)) or out, array.T


def test_a_new_size_takes_no_planning_in_python(monkeypatch):
    kernel = restride.compile(
        restride.permute_copy, restride.from_dlpack(np.ones((2, 2, 3))).mark_layout_dynamic(), (2, 1, 0)
    )
    list(calls_of_size(6, kernel))
    monkeypatch.delattr(restride.arrays, "operand")
    monkeypatch.delattr(recipes, "extend")
    for size in (7, 8, 31, 100):
        for result, expected in calls_of_size(size, kernel):
            assert result.tolist() == expected.tolist()


def test_other_kinds_of_array_and_overlaps_take_no_plan_for_each_size(tmp_path):
    prepared.clear()
    for size in (5, 9):
        array = np.arange(size * size).reshape(size, size)
        mapped, expected = np.memmap(tmp_path / "file", int, "w+", shape=array.shape), array.T.tolist()
        restride.copyto(mapped, array)
        subclassed = torch.from_numpy(array).as_subclass(type("Image", (torch.Tensor,), {}))
        for input in (mapped, restride.from_dlpack(array), subclassed):
            assert restride.transpose_copy(input, 0, 1).tolist() == expected
            assert restride.stack([input, input], 2)[..., 1].tolist() == array.tolist()
        assert restride.transpose_copy(array, 0, 1, out=array).tolist() == expected
        restride.copyto(array, array.T)
        assert array.T.tolist() == expected
    assert not prepared


@pytest.mark.parametrize("name", NAMES)
def test_one_recipe_serves_calls_that_take_different_branches(name):
    @given(generators)
    def calls(random):
        for _ in range(10):
            shape = shape_for(random, name, tuple(random.randint(0, 5) for _ in range(3)))
            check_operation(random_operation(random, shape, name), np.arange(np.prod(shape), dtype="u2").reshape(shape))

    calls()


def test_a_recipe_that_grows_too_long_starts_afresh(monkeypatch):
    monkeypatch.setattr(recipes, "_MAX_STEPS", 50)
    array = np.arange(24).reshape(1, 2, 3, 4)
    for dims in [np.random.default_rng(seed).permutation(4).tolist() for seed in range(40)]:
        assert np.array_equal(restride.permute_copy(array, dims), array.transpose(dims))


def test_sizes_that_overflow_a_word_are_left_to_python():
    array = np.arange(6.0)
    restride.slice_copy(array, 0, 1, None, 2), restride.expand_copy(array, (2, 2, 6))
    assert restride.slice_copy(array, 0, 1, None, (1 << 63) - 1).tolist() == [1]
    assert restride.slice_copy(array, 0, 1, None, 1 << 61).tolist() == [1]
    with pytest.raises(ValueError, match="too large"):
        restride.expand_copy(array, (1 << 40, 1 << 40, 6))


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: restride.view(array, "((2,2)):((2,1))")])
def test_a_result_never_gets_the_dtype_object_of_another_call(wrap):
    tagged, fields = np.dtype("i1", metadata={"unit": "m"}), [("a", "i1"), ("b", "i1")]
    copies = [
        restride.contiguous,
        lambda array: restride.cat([array, array]),
        lambda array: restride.contiguous(array, dtype=array.dtype),
        restride.compile(restride.contiguous, wrap(np.zeros(4, tagged))),
    ]
    for copy in copies:
        assert copy(wrap(np.zeros(4, tagged))).dtype.metadata == {"unit": "m"}
        assert copy(wrap(np.zeros(4, "i1"))).dtype.metadata is None
    assert restride.contiguous(wrap(np.zeros(4)), dtype=tagged).dtype.metadata == {"unit": "m"}
    assert restride.contiguous(wrap(np.zeros(4)), dtype=np.dtype("i1")).dtype.metadata is None
    for copy in copies[:3]:
        first, second = np.zeros(4, fields), np.zeros(4, fields)
        kept = copy(wrap(first))
        copy(wrap(second)).dtype.names = "x", "y"
        assert first.dtype.names == kept.dtype.names == copy(wrap(np.zeros(4, fields))).dtype.names == ("a", "b")


def test_calls_that_differ_in_one_thing():
    base = np.arange(16, dtype="<i4").reshape(4, 4)
    views = [base, base.T, base[::-1], base[:3], base.view("<f4"), base.view(">i4"), base[None]]
    for _ in range(2):
        for view in views:
            for end in (None, 1, 2, -1, 1 << 64, (1 << 64) + 1, -(1 << 64)):
                for dtype in (None, "float64", np.float32, float):
                    result, expected = restride.slice_copy(view, 0, 0, end, dtype=dtype), view[:end]
                    expected = expected.astype(dtype or view.dtype)
                    assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


def test_every_call_checks_its_memory():
    array, out = np.arange(9.0).reshape(3, 3), np.zeros((3, 3))
    expected = array.T.tolist()
    restride.transpose_copy(array, 0, 1, out=out)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        restride.transpose_copy(array, 0, 1, out=out)
    assert restride.transpose_copy(array, 0, 1, out=array).tolist() == expected

    tensor = torch.arange(9.0).reshape(3, 3)
    assert restride.transpose_copy(torch._neg_view(-tensor), 0, 1).tolist() == expected
    assert restride.transpose_copy(tensor, 0, 1, out=tensor).tolist() == expected
    tensor.untyped_storage().resize_(32)
    with pytest.raises(TypeError, match="without storage"):
        restride.transpose_copy(tensor, 0, 1)


def test_keys_that_cannot_be_written():
    tall = np.ones((1,) * 64)
    for _ in range(2):
        assert restride.permute_copy(tall, range(64), out=tall.copy()).sum() == 1
        assert restride.rearrange(np.ones(2), "é" * 900 + "->" + "é" * 900 + " " * 190).tolist() == [1, 1]
        with pytest.raises(ValueError):
            restride.rearrange(np.ones(2), "\ud800 -> a")


def test_references_balance_and_a_failed_allocation_raises():
    array, out = np.ones((3, 3), ">f8"), np.empty((3, 3), ">f8")
    tensor = torch.ones(3, 3)
    watched = (array, out, array.dtype, tensor, context.shared)

    def calls():
        restride.contiguous(array), restride.contiguous(array, out=out), restride.contiguous(out, out=out)
        restride.stack([array, array]), restride.copyto_many([out, out], [array, array])
        (
            restride.contiguous(tensor, scale=array[0], bias=[1, 2, 3][:1]),
            restride.cat([tensor] * 2, out=tensor.repeat(2, 1)),
        )
        with pytest.raises(MemoryError):
            restride.expand_copy(array, (1 << 50, 3, 3))

    # The second time, the cache of repeats takes its references.
    run_parts.add_repeat_cache(), calls(), calls()
    before = [*map(sys.getrefcount, watched)]
    for _ in range(50):
        calls()
    assert [*map(sys.getrefcount, watched)] == before


def test_the_recipes_are_bounded_while_other_threads_use_them():
    large = np.arange(1 << 16).reshape(256, 256)

    def work(first):
        for index in range(first, 2 * BOUND, 2):
            assert restride.rearrange(large[0, index % 9 :], f"a{index} -> a{index}")[0] == index % 9
            assert restride.transpose_copy(large, 0, 1)[1, 0] == 1

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert len(context.shared.recipes) == BOUND
