"""One random call of each kind, between guard pages. Each check takes a `Draw` and its round's `Types`."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import restride
from restride.layout import Layout, Swizzle, SwizzledLayout

from support.assemblies import random_assembly
from support.casts import DESTINATIONS, SOURCES, assert_same_values, reference_cast
from support.guarded import assert_same_bits, bits, guarded_bytes
from support.indexed import check_random_scatter, check_random_selection
from support.operations import NAMES, check_operation, random_operation, shape_for
from support.quantization import check_random_call
from support.strategies import ITEMSIZES, random_placement, random_shape
from support.swizzles import indices, tiled

_ELEMENTS = 6000


class Draw(random.Random):
    """The draws of a case. Its variants differ in their arrays' contents, alignments, guarded ends and indices."""

    def __init__(self, seed, variant):
        super().__init__(seed)
        self.details = random.Random(variant << 64 | seed)


class Types(NamedTuple):
    """The calls of one round share their dtypes, and so most of their kernels."""

    moved: np.dtype
    cast_from: np.dtype
    cast_to: np.dtype
    quantised: str

    @classmethod
    def draw(cls, generator):
        source = generator.choice(SOURCES)
        destination = generator.choice([name for name in DESTINATIONS if name != source])
        dtypes = map(np.dtype, (f"V{generator.choice(ITEMSIZES)}", source, destination))
        return cls(*dtypes, generator.choice(["bfloat16", "bfloat16", "f2", "f4", "f8", ">f4"]))


def same_place_in(other_memory, array, memory):
    """The array that lies in `other_memory` as `array` lies in `memory`."""
    offset = array.ctypes.data - memory.ctypes.data if array.size else 0
    return np.ndarray(array.shape, array.dtype, other_memory, offset, array.strides)


def _guarded(generator, shape, dtype, writable=False):
    return random_placement(generator, shape, dtype.itemsize, writable).build(dtype, generator.details.getrandbits(32))


def _check_write(out, memory, values, write):
    """`write()` must put `values` into `out`, cast if their dtype is another, and change nothing else of `memory`."""
    model = memory.copy()
    write()
    if values.dtype != out.dtype:
        assert_same_values(out, np.asarray(reference_cast(values, out.dtype)))
        values = out
    np.copyto(bits(same_place_in(model, out, memory)), bits(values))
    assert memory.tobytes() == model.tobytes()


def _view(generator, dtype, result_dtype):
    name = generator.choice(NAMES)
    shape = shape_for(generator, name, random_shape(generator, _ELEMENTS))
    operation, (source, source_memory) = random_operation(generator, shape, name), _guarded(generator, shape, dtype)
    if (dtype == result_dtype and generator.random() < 0.2) or (expected := operation.expected(source)) is None:
        check_operation(operation, source)
        return
    out, memory = _guarded(generator, expected.shape, result_dtype, writable=True)
    if generator.random() < 0.15:
        shared = guarded_bytes(max(memory.size, source_memory.size), at_end=True)
        shared[: source_memory.size] = source_memory
        source, out = same_place_in(shared, source, source_memory), same_place_in(shared, out, memory)
        memory = shared
    _check_write(out, memory, expected, lambda: operation(source, out=out, dtype=result_dtype))


def view(generator, types):
    _view(generator, types.moved, types.moved)


def cast(generator, types):
    _view(generator, types.cast_from, types.cast_to)


def _into_out_or_new(generator, expected, call):
    if generator.random() < 0.3:
        assert_same_bits(call(), expected)
    else:
        out, memory = _guarded(generator, expected.shape, expected.dtype, writable=True)
        _check_write(out, memory, expected, lambda: call(out=out))


def _assembly(kind):
    def check(generator, types):
        shapes, call, expect = random_assembly(generator, kind, _ELEMENTS // 3)
        inputs = [_guarded(generator, shape, types.moved)[0] for shape in shapes]
        _into_out_or_new(generator, expect(inputs), lambda **options: call(inputs, **options))

    return check


def _uneven_shapes(generator):
    """A dim, and shapes that differ only along it."""
    shape = random_shape(generator, _ELEMENTS // 3) or (7,)
    dim = generator.randrange(len(shape))
    extents = [generator.choice([shape[dim], generator.randint(0, shape[dim])]) for _ in range(generator.randint(1, 4))]
    return dim, [(*shape[:dim], extent, *shape[dim + 1 :]) for extent in extents]


def cat(generator, types):
    dim, shapes = _uneven_shapes(generator)
    inputs = [_guarded(generator, shape, types.moved)[0] for shape in shapes]
    _into_out_or_new(generator, np.concatenate(inputs, dim), lambda **options: restride.cat(inputs, dim, **options))


def stack(generator, types):
    shape = random_shape(generator, _ELEMENTS // 3)
    dim = generator.randint(-len(shape) - 1, len(shape))
    inputs = [_guarded(generator, shape, types.moved)[0] for _ in range(generator.randint(1, 4))]
    _into_out_or_new(generator, np.stack(inputs, dim), lambda **options: restride.stack(inputs, dim, **options))


def copyto_many(generator, types):
    """The destinations are windows of one array. They may overlap, and one may be the source of another."""
    dim, shapes = _uneven_shapes(generator)
    starts = [0, *itertools.accumulate(shape[dim] for shape in shapes)]
    whole, memory = _guarded(generator, (*shapes[0][:dim], starts[-1], *shapes[0][dim + 1 :]), types.moved, True)

    def window(start, extent):
        start = generator.randint(0, starts[-1] - extent) if start is None or generator.random() < 0.15 else start
        return whole[(slice(None),) * dim + (slice(start, start + extent),)]

    destinations = [window(start, shape[dim]) for start, shape in zip(starts, shapes)]
    model, sources = memory.copy(), []
    for shape, destination in zip(shapes, destinations):
        if generator.random() < 0.15:
            source = window(None, shape[dim])
            values = same_place_in(model, source, memory).copy()
        else:
            source = values = _guarded(generator, shape[generator.choice([0, 0, 0, 1]) :], types.moved)[0]
        np.copyto(same_place_in(model, destination, memory), values)
        sources.append(source)
    restride.copyto_many(destinations, sources)
    assert memory.tobytes() == model.tobytes()


def _random_swizzled_layout(generator, itemsize):
    """No two of its elements share an offset."""
    if itemsize in (1, 2, 4, 8) and generator.random() < 0.4:
        tiles = generator.randint(1, 6), generator.randint(1, 3)
        return tiled(generator.choice([32, 64, 128]), itemsize, tiles, generator.random() < 0.5)
    shape = [generator.choice([1, 2, 3, 4, 8, 16, 21]) for _ in range(3)]
    stride, step, offset = [0] * 3, 1, generator.choice([0, 0, 4, 37])
    for dim in generator.sample(range(3), 3):
        stride[dim] = step * generator.choice([1, 1, 1, 1, -1])
        offset += max(0, -stride[dim] * (shape[dim] - 1))
        step = step * shape[dim] + generator.choice([0, 0, 0, 1, 8])
    width = generator.randint(0, 3)
    swizzle = Swizzle(width, generator.choice([0, 2, 3]), generator.choice([-1, 1]) * generator.randint(width, 4))
    return SwizzledLayout(swizzle, offset, Layout((shape[:2], shape[2]), (stride[:2], stride[2])))


def swizzled(generator, types):
    dtypes = (types.cast_from, types.cast_to) if generator.random() < 0.15 else (types.moved, types.moved)
    writes_buffer = generator.random() < 0.5
    array_dtype, buffer_dtype = dtypes if writes_buffer else dtypes[::-1]
    layout = _random_swizzled_layout(generator, buffer_dtype.itemsize)
    places, stride = indices(layout), buffer_dtype.itemsize * generator.choice([1, 1, 1, -2])
    placement = random_placement(generator, (), 1)._replace(shape=(int(places.max()) + 1,), strides=(stride,))
    buffer, buffer_memory = placement.build(buffer_dtype, generator.details.getrandbits(32))
    array, memory = _guarded(generator, places.shape, array_dtype, writable=not writes_buffer)
    tensor = restride.view(buffer, layout)
    if not writes_buffer:
        _check_write(array, memory, bits(buffer)[places].view(buffer_dtype), lambda: restride.copyto(array, tensor))
        return
    model = buffer_memory.copy()
    restride.copyto(tensor, array)
    written = bits(buffer)[places]
    if array_dtype != buffer_dtype:
        assert_same_values(written.view(buffer_dtype), np.asarray(reference_cast(array, buffer_dtype)))
    bits(same_place_in(model, buffer, buffer_memory))[places] = bits(array) if array_dtype == buffer_dtype else written
    assert buffer_memory.tobytes() == model.tobytes()


class Kind(NamedTuple):
    """`weight` is its share of the cases."""

    check: Callable
    weight: int
    calls: int = 1


KINDS = {
    "view": Kind(view, 28),
    "cast": Kind(cast, 8),
    "pad": Kind(_assembly("pad"), 9),
    "roll": Kind(_assembly("roll"), 5),
    "collate": Kind(_assembly("collate"), 4),
    "pattern on a list": Kind(_assembly("pattern"), 2),
    "cat": Kind(cat, 5),
    "stack": Kind(stack, 5),
    "copyto_many": Kind(copyto_many, 6),
    "swizzled": Kind(swizzled, 4),
    "index_select": Kind(lambda generator, _: check_random_selection(generator), 12),
    "index_copyto": Kind(lambda generator, _: check_random_scatter(generator), 8),
    "quantize and dequantize": Kind(
        lambda generator, types: check_random_call(generator, _ELEMENTS, [types.quantised]), 2, calls=2
    ),
}
