"""`index_select` and `index_copyto` on CUDA arrays, against NumPy's indexing."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride

from support import indexed
from support.configure import cuda_tuned
from support.gpu.arrays import Foreign, admit, fake_torch_cuda
from support.guarded import Placement, assert_same_bits
from support.strategies import generators

# Nearly every example compiles kernels of its own.
few = settings(max_examples=max(1, settings().max_examples // 6))


def noise(shape, dtype, seed=0):
    return Placement(shape, np.empty(shape, dtype).strides).build(dtype, seed)[0]


def kernels(gpu):
    return [launch.function.name.removeprefix("restride_") for launch in gpu.driver.launches]


class OnGpu:
    """Stands in for restride in the CPU's checks. An index goes to the device at random, unless entries repeat."""

    def __init__(self, gpu, random):
        self._gpu, self._random = gpu, random

    def _index(self, index, may_move=True):
        return self._gpu.ndarray(index) if index is not None and may_move and self._random.random() < 0.6 else index

    def index_select(self, source, dims, index, out=None, **options):
        out = None if out is None else self._gpu.ndarray(out)
        return restride.index_select(self._gpu.ndarray(source), dims, self._index(index), out=out, **options).get()

    def index_copyto(self, dst, dims, index, src, src_index, ignore_index):
        may_move = indexed.is_unique(dst, dims, index, ignore_index)
        rows = self._index(src_index, may_move or ignore_index is None)
        dst, src, index = self._gpu.ndarray(dst), self._gpu.ndarray(src), self._index(index, may_move)
        restride.index_copyto(dst, dims, index, src, src_index=rows, ignore_index=ignore_index)
        dst.get()


@pytest.mark.parametrize("check", [indexed.check_random_selection, indexed.check_random_scatter])
@few
@given(generators)
def test_any_strides(gpu, check, random):
    changes = random.choice([{}, {}, {"OWN_BLOCKS_BYTES": 0, "OWN_KERNEL_BYTES": 0}, {"MAX_32_BIT_SPAN": 0}])
    with cuda_tuned(**changes):
        check(random, OnGpu(gpu, random))


@pytest.mark.parametrize(
    ("shape", "order", "dims", "kernel"),
    [
        ((6, 16, 8, 128), (0, 2, 1, 3), 0, "each_item"),
        ((6, 8, 16, 128), (0, 1, 2, 3), (0, 2), "items"),
        ((4, 8, 16, 16, 8), (0, 1, 2, 3, 4), (0, 3), "items"),
        ((3, 128, 128), (0, 2, 1), 0, "each_item"),
    ],
    ids=["NHD to HND", "slots", "vLLM's keys", "transposed"],
)
def test_a_paged_cache_moves_in_one_launch_of_whole_vectors(emulated, shape, order, dims, kernel):
    cache, front = noise(shape, "u2").transpose(order), dims if isinstance(dims, tuple) else (dims,)
    index = np.random.default_rng(0).permutation(len(indexed.merged(cache, front)))[:32]
    expected, on_gpu = indexed.merged(cache, front)[index], emulated.ndarray(index)
    result = restride.index_select(emulated.ndarray(cache), dims, on_gpu)
    assert_same_bits(result.get(), expected)
    other = emulated.ndarray(noise(shape, "u2", 1).transpose(order))
    restride.index_copyto(other, dims, on_gpu, result)
    assert_same_bits(indexed.merged(other.get(), front)[index], expected)
    assert kernels(emulated) == [kernel] * 2
    assert [traffic.vector_bytes for traffic in emulated.driver.traffic] == [2 * expected.nbytes] * 2
    assert emulated.driver.traffic[0].stored_sector_bytes == expected.nbytes


def test_columns_are_written_in_whole_sectors(emulated):
    matrix, index = noise((40, 100), "u4"), np.random.default_rng(0).integers(0, 100, 64)
    assert_same_bits(
        restride.index_select(emulated.ndarray(matrix), 1, emulated.ndarray(index)).get(), matrix[:, index]
    )
    assert emulated.driver.traffic[0].stored_sector_bytes == 40 * 64 * 4


@pytest.mark.parametrize("item", [(), (3, 16, 16), (16384,)], ids=["elements", "pixels", "rows"])
@pytest.mark.parametrize(("bad", "dtype"), [(4, "i4"), (-5, "i4"), (1 << 32, "i8"), (-(1 << 63), "i8")])
def test_a_bad_entry_is_skipped_and_reported_by_the_next_call(gpu, item, bad, dtype):
    src, dst = noise((3, *item), "u2"), noise((4, *item), "u2", 1)
    if len(item) == 3:
        dst = np.moveaxis(noise((4, 16, 16, 3), "u2", 1), -1, 1)
    expected, index = dst.copy(), gpu.ndarray(np.array([-1, bad, 1], dtype))
    expected[[3, 1]] = src[[0, 2]]
    restride.index_copyto(on_gpu := gpu.ndarray(dst), 0, index, gpu.ndarray(src))
    assert_same_bits(on_gpu.get(), expected)
    with pytest.raises(IndexError, match=rf"earlier .* entry {bad} .* expected -4 to 3"):
        restride.index_select(on_gpu, 0, [0])
    out = restride.index_select(on_gpu, 0, index, out=gpu.ndarray(noise(src.shape, "u2")))
    assert_same_bits(out.get(), src)
    with pytest.raises(IndexError, match="earlier"):
        restride.index_select(on_gpu, 0, [])
    # The other entry of an ignored item may be anything.
    restride.index_copyto(on_gpu, 0, index[1:2], out, src_index=gpu.ndarray(np.array([7])), ignore_index=7)
    assert_same_bits(on_gpu.get(), expected)
    assert_same_bits(restride.index_select(on_gpu, 0, [0]).get(), expected[:1])


@pytest.mark.parametrize("options", [{}, {"dtype": "f4", "scale": 2, "bias": 1}], ids=["plain", "bias"])
@pytest.mark.parametrize(
    ("shape", "order", "dim", "kernel"),
    [
        ((4,), (0,), 0, "items"),
        ((5, 4, 37), (0, 1, 2), 1, "items"),
        ((4, 16, 16, 3), (0, 3, 1, 2), 0, "items"),
        ((3, 4, 8200), (0, 1, 2), 1, "each_item"),
        ((4, 72, 40), (0, 2, 1), 0, "each_item"),
    ],
    ids=["elements", "short rows", "pixels", "long rows", "transposed"],
)
def test_a_bad_entry_gives_zeros_in_a_new_result(emulated, shape, order, dim, kernel, options):
    source = noise(shape, "u2").transpose(order)
    expected = source.take([3, 0, 1, 0], dim)
    expected = expected * np.float32(2) + np.float32(1) if options else expected
    expected[(slice(None),) * dim + ([1, 3],)] = 0
    index = emulated.ndarray(np.array([-1, 4, 1, -5]))
    assert_same_bits(restride.index_select(emulated.ndarray(source), dim, index, **options).get(), expected)
    assert set(kernels(emulated)) == {kernel}
    with pytest.raises(IndexError, match="earlier"):
        restride.index_select(index, 0, [])


@pytest.mark.parametrize("dims", [0, 1, (0, 1)])
@pytest.mark.parametrize("on_device", [False, True])
def test_only_the_listed_items_of_a_nested_destination_are_written(emulated, dims, on_device):
    layout = restride.Layout(((4, 3), (8, 2)), ((8, 64), (1, 32)))
    places = np.array([[layout(row, column) for column in range(16)] for row in range(12)])
    index, memory = np.array([9, -1, 2]), noise((192,), "u4")
    written = places.ravel()[index] if dims == (0, 1) else places.take(index, dims)
    src, expected = noise(written.shape, "u4", 1), memory.copy()
    expected[written] = src
    tiled = restride.view(flat := emulated.ndarray(memory), layout)
    restride.index_copyto(tiled, dims, emulated.ndarray(index) if on_device else index, emulated.ndarray(src))
    assert_same_bits(flat.get(), expected)
    assert [name for name in kernels(emulated) if name != "upload"] == ["items"]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("scale_shape", [(), (7, 1, 1), (3, 1), (7, 3, 48)])
def test_scale_and_bias(gpu, scale_shape, on_device):
    source, index = noise((5, 3, 48), "u1"), [4, 0, 0, -2, 1, 2, 4]
    scale = np.random.default_rng(0).random(scale_shape, np.float32)
    expected, given = source[index] * scale + np.float32(2), gpu.ndarray(scale) if on_device else scale
    result = restride.index_select(gpu.ndarray(source), 0, index, dtype="f4", scale=given, bias=2)
    assert_same_bits(result.get(), expected)
    dst = gpu.ndarray(np.zeros((3, 3, 3, 48), "f4"))
    restride.index_copyto(dst, (0, 2), range(7), gpu.ndarray(source), src_index=index, scale=given, bias=2)
    assert_same_bits(indexed.merged(dst.get(), (0, 2))[:7], expected)


def test_empty_0d_overlapping_nested_and_structured(gpu):
    assert restride.index_select(gpu.ndarray(np.ones((2, 3))), 1, []).shape == (2, 0)
    assert restride.index_select(gpu.ndarray(np.array(5)), 0, gpu.ndarray(np.array(0))).get() == 5
    nothing, one = gpu.ndarray(np.ones(0, int)), gpu.ndarray(np.array([-1]))
    restride.index_copyto(nothing, 0, one, one, ignore_index=-1)
    with pytest.raises(IndexError, match="empty"):
        restride.index_select(nothing, 0, one)
    array = gpu.ndarray(np.array([3, 2, 0, 1]))
    restride.index_copyto(array, 0, array, array)
    assert array.get().tolist() == [0, 1, 2, 3]
    tiled = restride.view(flat := gpu.ndarray(np.arange(8)), "((2,2),2):((1,4),2)")
    restride.index_copyto(tiled, 0, [1], tiled, src_index=[2])
    assert flat.get().tolist() == [0, 4, 2, 6, 4, 5, 6, 7]
    records = np.ones(3, [("a", "i4"), ("b", "i2"), ("c", "i4")])
    dst, src = (gpu.ndarray(each[["a", "c"]]) for each in (records, np.zeros(1, records.dtype)))
    restride.index_copyto(dst, 0, [2], src)
    dst.get()
    assert records.tolist() == [(1, 1, 1), (1, 1, 1), (0, 1, 0)]


def test_refusals_launch_nothing(emulated):
    array = emulated.ndarray(np.zeros(4))
    misaligned = emulated.ndarray(np.ndarray(1, "i4", np.zeros(8, "u1"), 1))
    for error, message, index in [
        (IndexError, r"index\[1\]=4 is out of range", [0, 4]),
        (TypeError, "int32 or int64", emulated.ndarray(np.zeros(1, "i2"))),
        (ValueError, "cuda:1", emulated.ndarray(np.zeros(1, "i4"), 1)),
        (ValueError, "misaligned", misaligned),
    ]:
        with pytest.raises(error, match=message):
            restride.index_select(array, 0, index)
    assert not emulated.driver.launches


@pytest.mark.parametrize("count", [5, 12_000])
def test_a_graph_keeps_an_index_from_the_host(emulated, count):
    source, index = np.arange(9, dtype="u1"), np.arange(count) % 9
    emulated.streams[0], out, on_gpu = 7, emulated.ndarray(np.zeros(count, "u1")), emulated.ndarray(source)
    assert_same_bits(restride.index_select(on_gpu, 0, index).get(), source[index])
    assert ("cuMemcpyHtoDAsync" in emulated.driver.calls) == (count > 5)
    # Like a library during a capture, this keeps what it allocates for the graph.
    kept, empty = [], emulated.empty
    emulated.empty = lambda *arguments: kept.append(empty(*arguments)) or kept[-1]
    with emulated.driver.capture(7) as replay:
        restride.index_select(on_gpu, 0, index, out=out)
    expected, index[:] = source[index], 0
    replay()
    assert_same_bits(out.get(), expected)
    assert {launch.stream for launch in emulated.driver.launches} == {7}


@pytest.mark.parametrize(("count", "ignored", "uploads"), [(3, None, 2), (1017, None, 4), (1017, -1, 6)])
def test_indices_from_the_host_need_no_python(emulated, monkeypatch, count, ignored, uploads):
    random, src, expected = np.random.default_rng(0), noise((9, 4), "u4"), np.zeros((2000, 4), "u4")
    index, rows = (random.permutation(1999) - 2000)[:count][::-1], random.integers(0, 9, 2 * count)[::2]
    expected[index], dst = src[rows], emulated.ndarray(np.zeros_like(expected))
    restride.index_copyto(dst, 0, index[:1], emulated.ndarray(src), src_index=rows[:1])
    emulated.driver.launches.clear()
    monkeypatch.delattr("restride.runtime.indexed.run_items")
    restride.index_copyto(dst, 0, index, emulated.ndarray(src), src_index=rows, ignore_index=ignored)
    assert_same_bits(dst.get(), expected)
    assert kernels(emulated) == ["upload"] * uploads + ["items"]


def test_torch_and_dlpack_arrays(emulated):
    driver, source = emulated.driver, torch.arange(12.0).reshape(4, 3)
    expected = source[[3, 0]]
    with fake_torch_cuda(driver, stream=5):
        results = [restride.index_select(source, 0, index) for index in ([3, 0], torch.tensor([-1, 0]))]
    assert all(torch.equal(result, expected) for result in results)
    assert {launch.stream for launch in driver.launches} == {5}
    dst, src, owned = admit(driver, np.zeros(4)), admit(driver, np.array([1.0, 2, 3])), len(driver.allocations)
    restride.index_copyto(Foreign(dst), 0, [2, 0, 2], Foreign(src))
    assert dst.tolist() == [2, 0, 3, 0]
    assert "cuMemAllocAsync" in driver.calls and len(driver.allocations) == owned
