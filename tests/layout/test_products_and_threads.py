"""The laws of the regrouped products, ordered layouts, dicing and sharing among threads, against brute force."""

import itertools
import random
import re

import numpy as np
import pytest
import tensor_layouts as other
from tensor_layouts import layout_utils

import restride
from restride import layout as algebra
from restride.layout import (
    Layout,
    Swizzle,
    composition,
    dice,
    flat_product,
    flatten,
    local_partition,
    logical_product,
    make_layout_tv,
    make_ordered_layout,
    max_common_layout,
    max_common_vector,
    nullspace,
    size,
    slice_,
    tile_to_shape,
    tiled_product,
    zipped_product,
)
from restride.layout.core import from_modes, leaves, modes

from support.layouts import assert_agree, offsets, random_layouts, theirs

parse = Layout.parse


def random_compact(generator, rank, extents=(1, 2, 3, 4)):
    shape = [generator.choice(extents) for _ in range(rank)]
    return make_ordered_layout(shape, generator.sample(range(rank), rank))


def test_the_products_name_the_same_elements():
    generator = random.Random(0)
    for _ in range(8):
        block, counts = random_compact(generator, 3, (2, 4)), (generator.choice([2, 4]), generator.choice([2, 4]))
        logical = logical_product(block, counts)
        zipped, tiled, flat = (product(block, counts) for product in (zipped_product, tiled_product, flat_product))
        for i, j, k, row, column in itertools.product(*map(range, (*block.shape, *counts))):
            expected = logical((i, row), (j, column), k)
            assert zipped((i, j), (row, column, k)) == tiled((i, j), row, column, k) == expected
            assert flat(i, j, row, column, k) == expected
        pattern = random_compact(generator, 2, (2, 3))
        assert zipped_product(block, pattern) == logical_product(block, pattern)
        for name in "zipped_product", "tiled_product", "flat_product":
            assert_agree(getattr(algebra, name)(block, pattern), getattr(other, name)(theirs(block), theirs(pattern)))


def test_an_ordered_layout_is_compact_in_that_order():
    generator = random.Random(0)
    for layout in random_layouts(80, max_leaves=3):
        rank = len(modes(layout))
        order = generator.sample(range(-2, 9), rank)
        ordered = make_ordered_layout(layout.shape, order)
        by_order = [mode for _, mode in sorted(zip(order, modes(ordered)))]
        assert ordered.shape == layout.shape and offsets(from_modes(by_order)) == list(range(size(layout)))
        assert offsets(make_ordered_layout(layout.shape)) == list(range(size(layout)))
    assert str(make_ordered_layout(((2, 3), 4, 1), ((2, 0), 1, 3))) == "((2,3),4,1):((12,1),3,0)"
    for order in (0, 1, 2), (1, 0, 2), (2, 1, 0):
        assert_agree(make_ordered_layout((2, 3, 5), order), layout_utils.make_ordered_layout((2, 3, 5), order))


def test_tile_to_shape_lays_whole_atoms_in_order():
    generator = random.Random(0)
    for _ in range(40):
        atom, counts = random_compact(generator, 2), [generator.randint(1, 3) for _ in range(3)]
        (height, width), order = atom.shape, generator.sample(range(3), 3)
        shape = height * counts[0], width * counts[1], counts[2]
        tiled, copies = tile_to_shape(atom, shape, order), make_ordered_layout(counts, order)
        assert tuple(map(size, modes(tiled))) == shape
        for i, j, k in itertools.product(*map(range, shape)):
            assert tiled(i, j, k) == atom(i % height, j % width) + size(atom) * copies(i // height, j // width, k)
        assert offsets(tile_to_shape(atom, (shape[0] - height + 1, *shape[1:]), order, extend=True)) == offsets(tiled)
    atom = parse("(2,4):(4,1)")
    assert_agree(tile_to_shape(atom, (6, 8)), layout_utils.tile_to_shape(theirs(atom), (6, 8)))
    swizzled = tile_to_shape(parse("Sw<3,3,3> o (8,64):(64,1)"), (128, 64, 3))
    assert str(swizzled) == "Sw<3,3,3> o 0 o ((8,16),(64,1),(1,3)):((64,512),(1,0),(0,8192))"


def test_threads_share_out_every_tile():
    generator = random.Random(0)
    for _ in range(25):
        threads = random_compact(generator, 3, (1, 2, 3))
        height, width, depth = threads.shape
        array = np.arange(height * 2 * width * 3 * 2).reshape(height * 2, width * 3, 2)
        tensor = restride.from_dlpack(array)
        for i, j, k in itertools.product(range(height), range(width), range(depth)):
            part = local_partition(tensor, threads, threads(i, j, k), (1, 1, None))
            assert np.array_equal(part, array[i::height, j::width])
    nested, array = parse("((2,2),3):((1,8),2)"), np.arange(48).reshape(8, 6)
    for i, j in itertools.product(range(4), range(3)):
        assert np.array_equal(local_partition(restride.from_dlpack(array), nested, nested(i, j)), array[i::4, j::3])
    assert np.array_equal(local_partition(restride.from_dlpack(array), (2, 3), 3), array[1::2, 1::3])
    assert np.array_equal(local_partition(restride.from_dlpack(array), Layout(4), 3), array[3::4])
    assert str(local_partition(Layout((5, 6)), (2, 3), 0, extend=True)) == "(3,2):(2,15)"


def test_each_thread_gets_one_block_of_values():
    generator = random.Random(0)
    for _ in range(40):
        threads, values = random_compact(generator, 2), random_compact(generator, 2)
        tile, layout = make_layout_tv(threads, values)
        height, width = values.shape
        assert tile == (threads.shape[0] * height, threads.shape[1] * width)
        for i, j in itertools.product(*map(range, tile)):
            assert layout(threads(i // height, j // width), values(i % height, j % width)) == i + tile[0] * j
    tile, layout = make_layout_tv(parse("(4,32):(32,1)"), parse("(4,8):(8,1)"))
    assert (tile, str(layout)) == ((16, 256), "((32,4),(8,4)):((128,4),(16,1))")


def test_filter_and_nullspace_split_a_layout():
    for layout in random_layouts(150, negative=True):
        table, kept, null = offsets(layout), algebra.filter(layout), nullspace(layout)
        moving, still = (offsets(Layout(layout.shape, strides)) for strides in marks_of(layout))
        assert offsets(kept) == [offset for offset, steps in zip(table, still) if steps == 0]
        assert offsets(null) == [index for index, steps in enumerate(moving) if steps == 0]
        assert kept == algebra.coalesce(kept) and not any(table[index] for index in offsets(null))
        their_null = other.nullspace(theirs(layout))
        assert offsets(null) == offsets(Layout(their_null.shape, their_null.stride))
    assert size(algebra.filter(Layout((0, 4), (0, 1)))) == size(nullspace(Layout((0, 4), (1, 0)))) == 0


def marks_of(layout):
    """Strides that count the steps along the modes that move, and along those of stride 0."""

    def mark(stride, wanted):
        return [mark(part, wanted) for part in stride] if isinstance(stride, tuple) else int((stride == 0) == wanted)

    return mark(layout.stride, False), mark(layout.stride, True)


def test_flatten_keeps_the_function_and_dice_what_a_slice_drops():
    generator = random.Random(0)
    for layout in random_layouts(100, negative=True):
        flat = flatten(layout)
        assert [(mode.shape, mode.stride) for mode in modes(flat)] == leaves(layout)
        assert flat.shape == flatten(layout.shape)
        assert_agree(flat, other.flatten(theirs(layout)))
        dicer = tuple(generator.choice([None, 0]) for _ in modes(layout))
        diced = dice(layout, dicer)
        assert modes(diced) == [mode for mode, entry in zip(modes(layout), dicer) if entry is not None]
        assert sorted(offsets(from_modes([diced, slice_(layout, dicer)]))) == sorted(offsets(layout))
        assert dice(dicer, layout) == diced and dice(layout, 1) == layout
        if len(dicer) > 1 and 0 in dicer:
            their_dice = other.dice_modes(dicer, theirs(layout))
            assert offsets(diced) == offsets(Layout(their_dice.shape, their_dice.stride))
    assert dice(((2, 3), 4, 5), ((None, 1), 7, None)) == (3, 4)
    array = np.arange(24).reshape(2, 3, 4)
    assert np.array_equal(dice(restride.from_dlpack(array), (1, None, 1)), array[:, 0])


def test_the_common_run_is_common_and_cannot_grow():
    layouts, long_runs = random_layouts(90, max_leaves=3, negative=True), 0
    tables = list(map(offsets, layouts))
    for (a, first), (b, second) in itertools.combinations_with_replacement(zip(layouts, tables), 2):
        run = offsets(max_common_layout(a, b))
        assert [first[index] for index in run] == [second[index] for index in run] == list(range(len(run)))
        if all(min(table) == 0 and len(set(table)) == len(table) for table in (first, second)):
            assert (len(run), len(run)) not in zip(first, second)
        long_runs += len(run) > 2
    assert long_runs > 50
    generator = random.Random(0)
    for _ in range(40):
        shape = [generator.choice([2, 4]) for _ in range(3)]
        a, b = (make_ordered_layout(shape, generator.sample(range(3), 3)) for _ in range(2))
        assert max_common_vector(a, b) == max_common_vector(b, a) == other.max_common_vector(theirs(a), theirs(b))


def test_a_swizzle_ends_the_common_run():
    rows = parse("(8,64):(64,1)")
    swizzled = composition(Swizzle(3, 3, 3), rows)
    assert str(max_common_layout(swizzled, rows)) == str(max_common_layout(rows, swizzled)) == "8:8"
    assert max_common_vector(restride.view(np.zeros(512), swizzled), restride.from_dlpack(np.zeros((8, 64)))) == 8
    assert max_common_vector(composition(Swizzle(0, 3, 3), rows), rows) == 512
    assert max_common_vector(composition(Swizzle(2, 0, 2), rows), rows) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make_ordered_layout((2, 3), (0, 0)), ValueError, "repeats an entry"),
        (lambda: make_ordered_layout((2, 3), (0, 1, 2)), ValueError, "not nested like"),
        (lambda: tile_to_shape(Layout((2, 4)), (6, 6)), ValueError, "6 is not a multiple of 4"),
        (lambda: tile_to_shape(Layout((2, 4)), 8), ValueError, "at least as many"),
        (lambda: tile_to_shape(Layout(0), 8), ValueError, "empty"),
        (lambda: tile_to_shape(restride.view(np.zeros(4), "4:1"), 8), TypeError, "could reach outside"),
        (lambda: zipped_product(restride.view(np.zeros(4), "4:1"), 2), TypeError, "could reach outside"),
        (lambda: dice(restride.from_dlpack(np.zeros((0, 4))), (None, 1)), TypeError, "could reach outside"),
        (lambda: dice(Layout((2, 3)), (1, None, 1)), ValueError, "not nested like"),
        (lambda: local_partition(Layout((4, 4)), Layout((2, 2)), 4), IndexError, "not a thread"),
        (lambda: local_partition(Layout((4, 4)), parse("(2,2):(1,3)"), 2), IndexError, "not a thread"),
        (lambda: local_partition(Layout((4, 4)), parse("(2,2):(1,1)"), 1), ValueError, "share offset"),
        (lambda: local_partition(Layout((5, 4)), Layout((2, 2)), 0), ValueError, "does not divide"),
        (lambda: make_layout_tv(parse("(2,2):(1,4)"), Layout(2)), ValueError, "thr_layout=(2,2):(1,4) must give"),
        (lambda: make_layout_tv(Layout(2), (2, 2)), TypeError, "not a Layout"),
        (lambda: nullspace(parse("Sw<1,0,1> o 4:1")), TypeError, "swizzled"),
        (lambda: max_common_vector(parse("Sw<1,2,1> o 1 o 4:1"), Layout(4)), ValueError, "an offset that 4 divides"),
        (lambda: max_common_vector(Layout(4), "4:1"), TypeError, "not a Layout"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
