"""The laws of slicing, grouping, tiling and recasting, and a second opinion from the package tensor-layouts."""

import contextlib
import itertools
import random
import re

import pytest
import tensor_layouts as other

from restride.layout import (
    Layout,
    blocked_product,
    flat_divide,
    group_modes,
    idx2crd,
    local_tile,
    logical_product,
    raked_product,
    recast_layout,
    size,
    slice_,
    tiled_divide,
    zipped_divide,
)
from restride.layout.core import flatten, from_modes, modes

from support.layouts import assert_agree, offsets, random_layout, random_layouts, theirs

parse = Layout.parse


def random_selection(generator, layout):
    """A coordinate with Nones, the modes that it keeps, and a function that fills them in."""
    if generator.random() < 0.3:
        return None, [layout], next
    if not isinstance(layout.shape, tuple) or generator.random() < 0.15:
        index = generator.randrange(size(layout))
        return index, [], lambda free: index
    selections, kept, fills = zip(*(random_selection(generator, mode) for mode in modes(layout)))
    return selections, [mode for some in kept for mode in some], lambda free: tuple([fill(free) for fill in fills])


def random_matrix(generator):
    """Its tile, and how many tiles it has in each mode."""
    tile, counts = [generator.randint(1, 3) for _ in range(2)], [generator.randint(1, 3) for _ in range(3)]
    shape = tile[0] * counts[0], tile[1] * counts[1], counts[2]
    return Layout(shape, [generator.randint(0, 20) for _ in shape]), tuple(tile), counts


def test_idx2crd_names_the_same_element():
    for layout in random_layouts(60, negative=True):
        for index, offset in enumerate(offsets(layout)):
            coordinate = idx2crd(index, layout.shape)
            assert sum(map(int.__mul__, flatten(coordinate), flatten(layout.stride))) == offset
            assert coordinate == other.idx2crd(index, layout.shape) == idx2crd(coordinate, layout.shape)
    assert idx2crd((1, 5), (3, (2, 3))) == (1, (1, 2))


def test_a_slice_is_the_layout_less_its_offset():
    generator = random.Random(0)
    for layout in random_layouts(200, negative=True):
        selection, kept, fill = random_selection(generator, layout)
        sliced = slice_(layout, selection)
        assert sliced == (layout if selection is None else from_modes(kept))
        start = layout(fill(itertools.repeat(0)))
        free = [generator.randrange(size(mode)) for mode in kept]
        assert start + sliced(free[0] if selection is None else free) == layout(fill(iter(free)))
        if isinstance(selection, tuple) and kept:
            their_slice, their_start = other.slice_and_offset(selection, theirs(layout))
            assert (offsets(Layout(their_slice.shape, their_slice.stride)), their_start) == (offsets(sliced), start)


def test_group_modes_keeps_the_function():
    for layout in random_layouts(40):
        rank = len(modes(layout))
        for begin, end in itertools.combinations(range(rank + 1), 2):
            grouped = group_modes(layout, begin, end)
            assert offsets(grouped) == offsets(layout) and modes(modes(grouped)[begin]) == modes(layout)[begin:end]
            if end - begin > 1:
                assert_agree(grouped, other.group(theirs(layout), begin, end))
    assert str(group_modes(Layout((2, 3, 5)), -2)) == "(2,(3,5)):(1,(2,6))"


def test_divisions_and_local_tile_name_the_same_elements():
    generator = random.Random(0)
    for _ in range(30):
        matrix, tile, counts = random_matrix(generator)
        tiled, flat = tiled_divide(matrix, tile), flat_divide(matrix, tile)
        assert_agree(tiled, other.tiled_divide(theirs(matrix), tile))
        assert_agree(flat, other.flat_divide(theirs(matrix), tile))
        for i, j, row, column, n in itertools.product(*map(range, (*tile, *counts))):
            expected = matrix(row * tile[0] + i, column * tile[1] + j, n)
            assert tiled((i, j), row, column, n) == flat(i, j, row, column, n) == expected
            assert local_tile(matrix, tile, (row, None))(i, j, column, n) == expected - matrix(row * tile[0], 0, 0)
        assert local_tile(matrix, tile, 0) == modes(zipped_divide(matrix, tile))[0]


def test_products_put_the_block_or_the_pattern_first_in_each_mode():
    generator, answers = random.Random(0), 0
    for _ in range(150):
        block, pattern = (random_layout(generator, 2, (2, 3, 4)) for _ in range(2))
        try:
            places = modes(logical_product(block, pattern))[1]
        except ValueError:
            with pytest.raises(ValueError, match="cannot repeat"):
                blocked_product(block, pattern)
            continue
        blocked, raked = blocked_product(block, pattern), raked_product(block, pattern)
        parts = modes(block), modes(places) if isinstance(pattern.shape, tuple) else [places]
        pairs = list(itertools.zip_longest(*parts, fillvalue=Layout(1, 0)))
        assert list(map(offsets, modes(blocked))) == [offsets(from_modes(pair)) for pair in pairs]
        assert list(map(offsets, modes(raked))) == [offsets(from_modes(pair[::-1])) for pair in pairs]
        if len(modes(block)) == len(modes(pattern)) == 2 and sorted(offsets(block)) == list(range(size(block))):
            assert_agree(blocked, other.blocked_product(theirs(block), theirs(pattern)))
            assert_agree(raked, other.raked_product(theirs(block), theirs(pattern)))
            answers += 1
    assert answers > 3


def test_a_recast_layout_covers_the_same_bits():
    def covered(layout, width):
        return sorted(offset * width + bit for offset in offsets(layout) for bit in range(width))

    generator, answers = random.Random(0), 0
    for layout in random_layouts(600, max_leaves=3, extents=(1, 2, 2, 4, 4, 6, 8), negative=True):
        new, old = generator.sample([1, 2, 3, 4, 8], 2)
        with contextlib.suppress(ValueError):
            recast = recast_layout(new, old, layout)
            assert covered(recast, new) == covered(layout, old) and len(modes(recast)) == len(modes(layout))
            answers += 1
    assert answers > 120
    for layout in map(parse, ["(8,16):(16,1)", "((4,2),8):((1,32),4)", "(2,(2,4)):(2,(1,4))"]):
        assert_agree(recast_layout(32, 8, layout), other.upcast(theirs(layout), 4))
        assert_agree(recast_layout(8, 32, layout), other.downcast(theirs(layout), 4))


def test_results_print_as_in_cute():
    block, pattern = parse("(2,5):(5,1)"), parse("(3,4):(1,3)")
    assert str(blocked_product(block, pattern)) == "((2,3),(5,4)):((5,10),(1,30))"
    assert str(raked_product(block, pattern)) == "((3,2),(4,5)):((10,5),(30,1))"
    assert str(slice_(parse("((3,2),(2,5,2)):((4,1),(2,13,100))"), ((None, 1), (0, None, 1)))) == "(3,5):(4,13)"
    operand = local_tile(Layout((256, 64)), (128, 32, 8), (1, 0, None), proj=(1, None, 1))
    assert str(operand) == "(128,8,8):(1,256,2048)"
    assert str(local_tile(Layout((6, 6)), (4, 4), (1, 1), extend=True)) == "(4,4):(1,6)"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: slice_(Layout((4, 8)), (4, None)), IndexError, "index 4 is outside shape 4"),
        (lambda: slice_(Layout((4, 8)), (None,)), ValueError, "takes 2"),
        (lambda: slice_(Layout((4, 8)), (slice(None), 1)), TypeError, "coordinate holds"),
        (lambda: slice_("(4,8):(1,4)", (None, 1)), TypeError, "not a Layout"),
        (lambda: group_modes(Layout((4, 8)), 1, 1), ValueError, "take none"),
        (lambda: idx2crd(-1, (4, 8)), IndexError, "not in [0, 32)"),
        (lambda: idx2crd((1, 2, 3), (4, 8)), ValueError, "not nested like"),
        (lambda: local_tile(Layout((4, 8)), (2, 4), (0, 2)), IndexError, "index 2 is outside"),
        (lambda: local_tile(Layout((4, 8)), (2, 4), (0, 0), (1, None, 1)), ValueError, "must have 3 entries"),
        (lambda: blocked_product(Layout((4, 8)), (2, 2)), TypeError, "Layout(shape)"),
        (lambda: recast_layout(0, 8, Layout(4)), ValueError, "1 or more"),
        (lambda: recast_layout(32, 8, Layout(6)), ValueError, "multiple of 4"),
        (lambda: recast_layout(32, 8, parse("(4,2):(1,6)")), ValueError, "stride of 2:6"),
        (lambda: recast_layout(8, 32, parse("4:2")), ValueError, "no mode has stride 1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_the_calls_of_cutlass_examples_take_tuples_and_keywords():
    assert slice_((128, 64, 32), (None, 0, None)) == (128, 32)
    assert slice_(src=((2, 3), 4, 5), coord=((0, None), None, 1)) == (3, 4)
    assert group_modes(input=(2, 3, 4, 5), begin=1, end=3) == (2, (3, 4), 5)
    matrix = Layout((8, 6))
    tile = local_tile(matrix, tiler=(4, 5, 2), coord=(1, 0, None), proj=(1, None, 1))
    assert tile == local_tile(matrix, (4, 2), (1, None))
    with pytest.raises(ValueError, match="not nested like"):
        slice_((128, 64), (None, 0, None))
