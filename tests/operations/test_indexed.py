"""`index_select` and `index_copyto` against NumPy's indexing, bit for bit, between guard pages."""

import math
import sys

import numpy as np
import pytest
import torch
from hypothesis import given

import restride

from support.configure import TUNINGS, configured
from support.guarded import assert_same_bits
from support.indexed import check_random_scatter, check_random_selection
from support.strategies import generators


@pytest.mark.parametrize("tuned", TUNINGS)
@pytest.mark.parametrize("check", [check_random_selection, check_random_scatter])
def test_any_strides(check, tuned):
    @given(generators)
    def copies(random):
        with configured(tuned=tuned, thread_count=random.choice([1, 3])):
            check(random)

    copies()


@pytest.mark.parametrize("tuned", ["default", "streamed", "lines"])
@pytest.mark.parametrize("item", [(), (3,), (64,), (4, 128), (5000,)])
def test_the_last_of_a_repeated_entry_wins_on_any_threads(tuned, item):
    count = 600_000 // (4 * math.prod(item))
    generator = np.random.default_rng(0)
    index, src = generator.integers(-7, 7, count), generator.random((count, *item), np.float32)
    dst, expected = np.zeros((2, 7, *item), np.float32)
    for place, row in zip(index[-200:], src[-200:]):
        expected[place] = row
    with configured(tuned=tuned, thread_count=4):
        restride.index_copyto(dst, 0, index, src)
    assert_same_bits(dst, expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["HND", "NHD"])
def test_a_paged_cache_in_torch(order):
    cache = torch.zeros([(20, 8, 16, 128)[dim] for dim in order], dtype=torch.bfloat16).permute(order)
    slots, keys = torch.randperm(320)[:100].int(), torch.randn(100, 8, 128)
    version = cache._version
    restride.index_copyto(cache, (0, 2), slots, keys)
    assert torch.equal(cache[slots // 16, :, slots % 16], keys.bfloat16()) and cache._version > version
    assert torch.equal(restride.index_select(cache, (0, 2), slots), keys.bfloat16())
    other = torch.zeros_like(cache)
    restride.index_copyto(other, (0, 2), [5, 17], cache, src_index=slots[:2])
    assert torch.equal(other[[0, 1], :, [5, 1]], keys[:2].bfloat16())


@pytest.mark.parametrize("shape", [(50, 3), (50, 300)])
@pytest.mark.parametrize("dim", [0, 1])
def test_scale_along_the_items_or_within_them(shape, dim):
    source, index = np.random.default_rng(0).integers(0, 255, shape, np.uint8), [2, 0, 1, 2] * 5
    taken = source.take(index, dim).astype("f4")
    for scale in (np.float32(0.5), np.arange(len(taken), dtype="f4")[:, None], np.arange(taken.shape[1], dtype="f4")):
        out = restride.index_select(source, dim, index, out=np.empty_like(taken), scale=scale, bias=1)
        assert_same_bits(out, taken * scale + np.float32(1))
        dst, expected = np.zeros((2, *shape), "f4")
        restride.index_copyto(dst, dim, index, taken, scale=scale, ignore_index=1)
        for position, entry in enumerate(index):
            if entry != 1:
                expected.swapaxes(0, dim)[entry] = (taken * scale).swapaxes(0, dim)[position]
        assert_same_bits(dst, expected)


@pytest.mark.parametrize("index", [[1, 0], (1, 0), range(1, -1, -1), np.array([1, 0], ">i4"), np.uint8([1, 0])])
def test_spellings_of_an_index(index):
    assert restride.index_select(np.arange(3), -1, index).tolist() == [1, 0]


def test_empty_and_0d():
    assert restride.index_select(np.ones((2, 3)), 1, []).shape == (2, 0)
    assert restride.index_select(np.ones((0, 3)), 1, [2]).shape == (0, 1)
    assert restride.index_select(np.arange(3), 0, np.array(2)).tolist() == [2]
    assert restride.index_select(np.array(5), 0, [0]).tolist() == 5
    restride.index_copyto(scalar := np.array(1), 0, [0], np.array(7))
    restride.index_copyto(np.ones(0), 0, [-1], np.ones(1), ignore_index=-1)
    assert scalar == 7


def test_overlaps_are_as_if_copied_first():
    array = np.array([3, 2, 0, 1])
    restride.index_copyto(array, 0, array, array)
    assert array.tolist() == [0, 1, 2, 3]
    array = np.array([3, 2, 0, 1])
    assert restride.index_select(array, 0, array, out=array).tolist() == [1, 0, 3, 2]


def test_nested_interleaved_and_structured_destinations():
    flat = np.arange(8)
    tiled = restride.view(flat, "((2,2),2):((1,4),2)")
    assert restride.index_select(tiled, 0, [2]).tolist() == [[4, 6]]
    restride.index_copyto(tiled, 0, [1], np.array([[-1, -3]]))
    assert flat.tolist() == [0, -1, 2, -3, 4, 5, 6, 7]
    memory = np.zeros(8, "u1")
    restride.index_copyto(np.ndarray((3, 2), "u1", memory, 0, (2, 3)), 0, [1], np.uint8([[1, 2]]))
    assert memory.tolist() == [0, 0, 1, 0, 0, 2, 0, 0]
    records = np.ones(3, [("a", "i4"), ("b", "i2"), ("c", "i4")])
    restride.index_copyto(records[["a", "c"]], 0, [2], np.zeros(1, records.dtype)[["a", "c"]])
    assert records.tolist() == [(1, 1, 1), (1, 1, 1), (0, 1, 0)]


@pytest.mark.parametrize(
    ("error", "message", "dim", "index", "options"),
    [
        (IndexError, r"index\[1\]=4 is out of range", 0, [0, 4], {}),
        (IndexError, r"index\[1\]=-5", 0, np.int32([0, -5]), {"ignore_index": -1}),
        (IndexError, r"src_index\[0\]=2", 0, [0, 1], {"src_index": [2, 0]}),
        (IndexError, "64 bits", 0, [0, 1 << 70], {}),
        (IndexError, "dim=2", 2, [0, 1], {}),
        (ValueError, r"expected \(2, 1, 3\)", 0, [[0], [1]], {}),
        (TypeError, "integers", 0, [0.0, 1.0], {}),
        (IndexError, r"mask has shape \(2,\)", 0, np.array([True, False]), {}),
        (TypeError, "None", 0, None, {}),
        (ValueError, "repeats", (0, -2), [0, 1], {}),
        (ValueError, r"expected \(3, 3\)", 0, [0, 1, 2], {}),
        (ValueError, r"expected \(4, 2\)", 1, [0, 1], {}),
        (ValueError, "src_index has 1", 0, [0, 1], {"src_index": [0]}),
    ],
)
def test_refusals_write_nothing(error, message, dim, index, options):
    dst = np.zeros((4, 3))
    for _ in range(2):
        with pytest.raises(error, match=message):
            restride.index_copyto(dst, dim, index, np.ones((2, 3)), **options)
        restride.index_copyto(dst, 0, [0], dst[1:2])
    assert not dst.any()


def test_none_is_no_destination_and_no_index():
    values = np.ones((2, 3))
    restride.index_copyto(np.zeros((2, 3)), 0, [0, 1], values)
    with pytest.raises(TypeError, match="dst is a NoneType"):
        restride.index_copyto(None, 0, [0, 1], values)
    with pytest.raises(TypeError, match="index is None: expected an array or a list of integers"):
        restride.index_copyto(np.zeros((2, 3)), 0, None, values, src_index=[0, 1])


def test_a_list_may_mix_signed_and_unsigned_entries():
    assert restride.index_select(np.arange(5), 0, [np.uint64(1), -1]).tolist() == [1, 4]


@pytest.mark.parametrize("width", ["i4", "i8"])
@pytest.mark.parametrize("gap", [1, 2])
@pytest.mark.parametrize("bad", [-11, 10, -(2**31), 2**31 - 1])
def test_a_bad_entry_is_found_wherever_it_stands(width, gap, bad):
    for position in range(19):
        index, dst = np.random.default_rng(position).integers(-10, 10, 19 * gap, width)[::gap], np.zeros(10)
        index[position] = bad
        with pytest.raises(IndexError, match=str(bad)):
            restride.index_copyto(dst, 0, index, np.ones(19))
        assert not dst.any()


@pytest.mark.parametrize("index", [[2, 1, 0], [-1, -3, -5], [1, 1, 1], [-2, -1, 0], [4], [0, 2, 4, 5], [1, 0, 2]])
@pytest.mark.parametrize("dim", [0, 1])
def test_few_and_evenly_spaced_entries(index, dim):
    source = np.moveaxis(np.arange(6 * 701, dtype="u2").reshape(6, 701), 0, dim).copy()
    taken = source.take(index, dim)
    assert_same_bits(restride.index_select(source, dim, index), taken)
    dst, expected = np.zeros((2, *source.shape), "u2")
    written = np.arange(taken.size, dtype="u2").reshape(taken.shape)
    restride.index_copyto(dst, dim, index, written)
    for position, entry in enumerate(index):
        expected.swapaxes(0, dim)[entry] = written.swapaxes(0, dim)[position]
    assert_same_bits(dst, expected)


@pytest.mark.parametrize("lazy", [torch.conj, torch._neg_view])
def test_a_partial_write_keeps_the_rest_of_a_lazy_tensor(lazy):
    dst, row = lazy(torch.arange(8.0).reshape(4, 2) * (1 + 2j)), torch.full((1, 2), 5 + 7j)
    expected = dst.clone().index_copy_(0, torch.tensor([1]), row)
    restride.index_copyto(dst, 0, [1], row)
    assert torch.equal(dst, expected)
    with pytest.raises(ValueError, match="lazy conjugate or negative"):
        restride.copyto(restride.view(dst, "2:2"), row[0])
    with pytest.raises(ValueError, match="lazy conjugate or negative"):
        restride.index_copyto(restride.view(dst, "(4,2):(2,1)"), 0, [1], row)
    assert torch.equal(dst, expected)
    restride.copyto(restride.view(dst, "(2,4):(1,2)"), expected.T * 2)
    assert torch.equal(dst, expected * 2)


@pytest.mark.parametrize("layout", ["((2,3),(2,2)):((1,8),(4,2))", "(6,4):(4,5)"], ids=["nested", "interleaved"])
@pytest.mark.parametrize(("dim", "index"), [(0, [4, 9, -1, 4]), (1, [2, 9, 1, 1]), ((1, 0), [7, 9, -3, 20])])
def test_a_scatter_leaves_other_items_to_other_threads(layout, dim, index):
    flat = np.zeros(40, int)
    tensor, expected = restride.view(flat, layout), np.zeros((6, 4), int)
    src = np.arange(1, 1 + (rows := restride.index_select(expected, dim, [0] * 4)).size).reshape(rows.shape)
    expected[0, 0] = -5
    restride.index_copyto(expected, dim, index, src, ignore_index=9)

    def write_meanwhile(frame, event, function):
        if event == "c_return" and function.__name__ == "run_parts" and frame.f_code.co_name == "copy":
            flat[0] -= 5 * (flat[0] == 0)

    sys.setprofile(write_meanwhile)
    try:
        restride.index_copyto(tensor, dim, index, src, ignore_index=9)
    finally:
        sys.setprofile(None)
    assert np.array_equal(tensor, expected)
