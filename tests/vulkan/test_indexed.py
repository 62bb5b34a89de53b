"""The copies through an index and the padded ones, on buffers and on each packing."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings

import restride
from restride.vulkan import upload

from support import indexed
from support.assemblies import KINDS, random_assembly
from support.guarded import assert_same_bits, bits
from support.strategies import generators
from support.vulkan import DTYPES, PACKINGS, assert_holds, fits, noise, put, small_bindings

pytestmark = pytest.mark.usefixtures("device")

few = settings(max_examples=max(1, settings().max_examples // 2))


def anywhere(random, device, array):
    return put(array, random.choice([None, *PACKINGS]) if fits(device, array.shape) else None)


def index_anywhere(random, device, index):
    return anywhere(random, device, index) if random.random() < 0.6 else index


def some_bindings(random, device, array, count):
    """Now and then, too small for the array but not for an index."""
    small = 272 + max(16, 8 * count, array.nbytes // random.randint(2, 4))
    return small_bindings(device, small if random.random() < 0.3 else device.binding_bytes)


@few
@given(generators)
def test_selecting(device, random):
    shape, dims, place, extent, count = indexed.random_indexing(random, 1500)
    array, index = noise(shape, random.choice(DTYPES)), indexed.random_index(random, count, extent)
    expected = np.moveaxis(indexed.merged(bits(array), dims)[index], 0, place).view(array.dtype)
    source, entries = anywhere(random, device, array), index_anywhere(random, device, index)
    out = anywhere(random, device, noise(expected.shape, array.dtype, 1))
    with some_bindings(random, device, max(array, expected, key=np.size), count):
        result = restride.index_select(
            source, dims, entries, out=out if count % 4 or not fits(device, expected.shape) else None
        )
    assert_holds(result, expected)


@few
@given(generators)
def test_scattering(device, random):
    shape, dims, place, extent, count = indexed.random_indexing(random, 1500)
    array, ignored = noise(shape, random.choice(DTYPES)), random.choice([None, None, -1, 0, 1 << 30])
    index, rows = indexed.random_index(random, count, extent, random.random() < 0.6), random.choice([count, 5])
    src_index = indexed.random_index(random, count, rows) if rows != count else None
    if ignored is not None:
        index[:: random.randint(1, 9)] = ignored
    expected = indexed.merged(bits(array), dims)
    items = noise((rows, *expected.shape[1:]), array.dtype, 1)
    for entry, row in zip(index, range(count) if src_index is None else src_index):
        if entry != ignored and (src_index is None or row != ignored):
            expected[entry] = bits(items)[row]
    dst, src = (anywhere(random, device, each) for each in (array, np.moveaxis(items, 0, place)))
    if indexed.is_unique(array, dims, index, ignored):
        index, src_index = (
            each if each is None else index_anywhere(random, device, each) for each in (index, src_index)
        )
    with some_bindings(random, device, max(array, items, key=np.size), count):
        restride.index_copyto(dst, dims, index, src, src_index=src_index, ignore_index=ignored)
    front = range(len(dims))
    assert_holds(
        dst, np.moveaxis(expected.reshape(np.moveaxis(array, dims, front).shape), front, dims).view(array.dtype)
    )


@pytest.mark.parametrize("packed_dim", PACKINGS)
def test_items_that_share_a_word_or_a_texel(packed_dim):
    array = noise((2, 7, 9, 11), "u1")
    for dims in [*itertools.combinations(range(4), 1), (0, 1), (3, 2)]:
        items = indexed.merged(array, dims)
        index, place = np.random.default_rng(0).permutation(len(items)), sum(at not in dims for at in range(dims[0]))
        taken = restride.index_select(put(array, packed_dim), dims, upload(index))
        assert_holds(taken, np.moveaxis(items[index], 0, place))
        restride.index_copyto(dst := put(~array, packed_dim), dims, upload(index), taken)
        assert_holds(dst, array)


def test_views_of_buffers():
    longer, index = upload(np.full(12, 7, "u1")), restride.view(upload(np.int32([1, 9, 0, 9])), "(2):(2)")
    restride.index_select(upload(np.uint8([[1, 2, 3]])), 0, [0], out=restride.view(longer, "(1,3):(3,1)"))
    restride.index_copyto(restride.view(longer, "(2):(9)"), 0, index, upload(np.uint8([8, 9])))
    assert longer.numpy().tolist() == [9, 2, 3, 7, 7, 7, 7, 7, 7, 8, 7, 7]
    tiled = restride.view(flat := upload(np.arange(8)), "((2,2),2):((1,4),2)")
    restride.index_copyto(tiled, 0, [1], tiled, src_index=[2])
    assert flat.numpy().tolist() == [0, 4, 2, 6, 4, 5, 6, 7]


@pytest.mark.parametrize("packed_dim", [None, -1])
@pytest.mark.parametrize(("bad", "dtype"), [(4, "i4"), (-5, "i4"), (1 << 32, "i8"), (1 - (1 << 32), "i8")])
def test_a_bad_entry_is_skipped_and_reported_by_the_next_download(packed_dim, bad, dtype):
    dst, index = put(np.float32([1, 2, 3, 4]), packed_dim), upload(np.array([-1, bad, 1], dtype))
    restride.index_copyto(dst, 0, index, out := put(np.float32([5, 6, 7]), packed_dim))
    with pytest.raises(IndexError, match=rf"earlier .* entry {bad} .* expected -4 to 3"):
        dst.numpy()
    assert dst.numpy().tolist() == [1, 7, 3, 5]
    restride.index_select(put(np.float32([1, 2, 3, 4]), packed_dim), 0, index, out=out)
    with pytest.raises(IndexError, match="earlier"):
        out.numpy()
    restride.index_copyto(dst, 0, index, out, src_index=upload(np.array([7, 7, 7])), ignore_index=7)
    assert (out.numpy().tolist(), dst.numpy().tolist()) == ([4, 6, 2], [1, 7, 3, 5])
    new = restride.index_select(dst, 0, index)
    with pytest.raises(IndexError, match="earlier"):
        new.numpy()
    assert new.numpy().tolist() == [5, 0, 7]


@pytest.mark.parametrize("packed_dim", [None, -1])
def test_scale_and_bias(packed_dim):
    array, index = noise((5, 6), "u1"), [4, 0, 0, -2, 1]
    for dim, shape in itertools.product((0, 1), [(), (5, 1), (5,)]):
        taken = array[:, :5].take(index, dim)
        scale = np.random.default_rng(0).random(shape, np.float32)
        result = restride.index_select(put(array[:, :5], packed_dim), dim, index, dtype="f4", scale=scale, bias=2)
        assert_holds(result, taken * scale + np.float32(2))
        restride.index_copyto(result, dim, range(4, -1, -1), put(taken, packed_dim), scale=scale)
        assert_holds(result, np.flip(taken * scale, dim))


def test_empty_0d_overlapping_and_refused(device):
    assert restride.index_select(upload(np.array(5)), 0, upload(np.array(0, "i4"), "texture")).numpy() == 5
    restride.index_copyto(upload(np.ones(0)), 0, upload(np.array([-1])), upload(np.ones(1)), ignore_index=-1)
    array = upload(np.array([3, 2, 0, 1]))
    restride.index_copyto(array, 0, array, array)
    with pytest.raises(IndexError, match=r"index\[0\]=4"):
        restride.index_select(array, 0, [4])
    with pytest.raises(TypeError, match="on Vulkan"):
        restride.index_select(array, 0, [0], dtype="f4")
    with small_bindings(device, 512), pytest.raises(ValueError, match="limit"):
        restride.index_select(array, 0, [0] * 200)
    assert array.numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=max(1, settings().max_examples // 5))
@given(generators)
def test_assembling(device, kind, random):
    (shapes, call, expect), dtype = random_assembly(random, kind, 1000), random.choice(DTYPES)
    arrays = [noise(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    expected, inputs = expect(arrays), [anywhere(random, device, array) for array in arrays]
    if fits(device, expected.shape):
        assert_holds(call(inputs), expected)
    assert_holds(call(inputs, out=anywhere(random, device, noise(expected.shape, dtype, 9))), expected)


@pytest.mark.parametrize("packed_dim", PACKINGS)
def test_a_constant_that_shares_words_and_texels_with_the_input(device, packed_dim):
    array, widths = noise((2, 3, 5), "u1"), [(1, 1), (2, 1), (1, 3)]
    source = put(array, packed_dim)
    assert_holds(restride.pad(source, (1, 3, 2, 1, 1, 1), value=9), np.pad(array, widths, constant_values=9))
    scaled = restride.pad(source, (1, 3, 2, 1, 1, 1), value=-1, dtype="f4", scale=0.5)
    assert_same_bits(scaled.numpy(), np.pad(array * np.float32(0.5), widths, constant_values=-1))
