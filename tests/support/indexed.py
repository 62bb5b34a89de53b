"""Random copies through an index, checked against NumPy's indexing."""

import math

import numpy as np

import restride

from support.casts import assert_same_values, reference_cast
from support.guarded import Placement, assert_same_bits, bits
from support.strategies import ITEMSIZES, for_details, random_placement, random_shape


def merged(array, dims):
    """A copy with `dims` merged at the front."""
    front = np.moveaxis(array, dims, range(len(dims)))
    return front.reshape(math.prod(front.shape[: len(dims)]), *front.shape[len(dims) :]).copy()


def random_indexing(random, size=12_000):
    """A shape, the dims to index, their place in the copy, their extent, and the number of items."""
    shape = tuple(extent or 1 for extent in random_shape(random, size)) or (5,)
    dims = tuple(random.sample(range(len(shape)), min(len(shape), random.choice([1, 1, 1, 2, 3]))))
    extent = math.prod(shape[dim] for dim in dims)
    count = random.randint(0, max(3, min(random.choice([20, 6000]), 2 * size * extent // math.prod(shape))))
    return shape, dims, sum(dim not in dims for dim in range(dims[0])), extent, count


def random_index(random, count, extent, distinct=False):
    dtype = np.dtype(random.choice(["i4", "i8"]))
    index, _ = Placement((count,), (dtype.itemsize * random.choice([1, 1, 2, -1]),)).build(dtype)
    index[:] = np.random.default_rng(for_details(random).getrandbits(32)).integers(-extent, extent, count)
    if distinct and count <= extent:
        index[:] = random.sample(range(extent), count) - extent * (index < 0)
    return index


def is_unique(array, dims, index, ignored):
    """Whether no two entries name one place. Only then does an index on a GPU have one right result."""
    places = index[index != ignored] % math.prod(array.shape[dim] for dim in dims)
    return len(set(places.tolist())) == len(places)


def _dtypes(random, library):
    if random.random() < 0.2:
        return map(np.dtype, random.choice([("u1", "f4"), ("f4", "f2"), ("i2", ">i8")]))
    return [np.dtype(f"V{random.choice(getattr(library, 'itemsizes', ITEMSIZES))}")] * 2


def _check_written(array, memory, before, expected, casts):
    if casts:
        assert_same_values(array, expected)
    window = np.ndarray(
        array.shape, array.dtype, before, array.ctypes.data - memory.ctypes.data if array.size else 0, array.strides
    )
    np.copyto(bits(window), bits(array if casts else expected))
    assert np.array_equal(memory, before)


def _cast(array, dtype):
    return array if array.dtype == dtype else np.asarray(reference_cast(array, dtype.newbyteorder("="))).astype(dtype)


def check_random_selection(random, library=restride):
    (shape, dims, place, extent, count), (dtype, result_dtype) = random_indexing(random), _dtypes(random, library)
    source, _ = random_placement(random, shape, dtype.itemsize).build(dtype)
    index = random_index(random, count, extent)
    expected = np.moveaxis(merged(source, dims)[index], 0, place)
    if random.random() < 0.4:
        assert_same_bits(library.index_select(source, dims, index), expected)
        return
    out, memory = random_placement(random, expected.shape, result_dtype.itemsize, writable=True).build(result_dtype, 1)
    before = memory.copy()
    library.index_select(source, dims, index, out=out, dtype=result_dtype)
    _check_written(out, memory, before, _cast(expected, result_dtype), dtype != result_dtype)


def check_random_scatter(random, library=restride):
    (shape, dims, place, extent, count), (dtype, result_dtype) = random_indexing(random), _dtypes(random, library)
    dst, memory = random_placement(random, shape, result_dtype.itemsize, writable=True).build(result_dtype, 1)
    index, ignored = (
        random_index(random, count, extent, random.random() < 0.5),
        random.choice([None, None, -1, 0, 1 << 30]),
    )
    rows = random.choice([count, random.randint(1, 9)])
    src_index = random_index(random, count, rows) if rows != count else None
    if ignored is not None:
        index[:: random.randint(1, 9)] = ignored
    expected, before = merged(dst, dims), memory.copy()
    src_shape = (*expected.shape[1 : place + 1], rows, *expected.shape[place + 1 :])
    src, _ = random_placement(random, src_shape, dtype.itemsize).build(dtype, 2)
    items = _cast(merged(src, (place,)), result_dtype)
    for entry, row in zip(index, range(count) if src_index is None else src_index):
        if entry != ignored and (src_index is None or row != ignored):
            expected[entry] = items[row]
    library.index_copyto(dst, dims, index, src, src_index=src_index, ignore_index=ignored)
    expected = np.moveaxis(expected.reshape(np.moveaxis(dst, dims, range(len(dims))).shape), range(len(dims)), dims)
    _check_written(dst, memory, before, expected, dtype != result_dtype)
