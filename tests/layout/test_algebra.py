"""Each law against brute force. The references here work on lists of offsets, and share no code with the algebra."""

import ast
import itertools
import math
import random
import re

import pytest

from restride import layout as algebra
from restride.layout import (
    Layout,
    coalesce,
    complement,
    composition,
    cosize,
    left_inverse,
    logical_divide,
    logical_product,
    right_inverse,
    size,
    zipped_divide,
)
from restride.layout.core import flatten, from_modes, leaves, modes

from support.cases import outside_cases
from support.layouts import offsets, random_layout, random_layouts

parse = Layout.parse


def random_pairs(count):
    generator = random.Random(count)
    return [(random_layout(generator, negative=True), random_layout(generator, 2)) for _ in range(count)]


def factorisations(number):
    if number == 1:
        yield ()
    for factor in range(2, number + 1):
        if number % factor == 0:
            yield from ((factor, *rest) for rest in factorisations(number // factor))


def some_layout_has(wanted, shape):
    """Whether any way of splitting the extents of `shape` gives a layout with the offsets `wanted`."""
    for split in itertools.product(*map(factorisations, flatten(shape))):
        extents = sum(split, ())
        strides = tuple(wanted[math.prod(extents[:dim])] for dim in range(len(extents)))
        if offsets(Layout(extents, strides)) == wanted:
            return True
    return False


def refines(fine, coarse):
    if not isinstance(coarse, tuple):
        return math.prod(flatten(fine)) == coarse
    return isinstance(fine, tuple) and len(fine) == len(coarse) and all(map(refines, fine, coarse))


def without_broadcasts(layout):
    return from_modes([Layout(*leaf) for leaf in leaves(layout) if leaf[1]])


def greedy_tiling(tile, cover):
    """The starts of copies of `tile` that fill a range from 0 exactly once. The first hole forces each start."""
    filled, starts = set(), []
    for start in range(4 * (cover + max(tile) + 1)):
        if start >= cover and len(filled) == start:
            return starts
        if start not in filled:
            before = len(filled)
            filled.update(start + offset for offset in tile)
            starts.append(start)
            if len(filled) != before + len(tile):
                return None
    return None


def argument(text):
    if not isinstance(text, str):
        return text
    if text.startswith("<"):
        parts, depth, start = [], 0, 1
        for position, character in enumerate(text):
            depth += (character == "(") - (character == ")")
            if depth == 0 and character in ",>":
                parts.append(parse(text[start:position]))
                start = position + 1
        return tuple(parts)
    return parse(text) if ":" in text else ast.literal_eval(text)


def test_outside_cases():
    for case in outside_cases("layout_algebra"):
        operation = Layout.__call__ if case["op"] == "eval" else getattr(algebra, case["op"])
        arguments = [argument(text) for text in case["args"]]
        if case["result"] == "error":
            with pytest.raises(ValueError):
                operation(*arguments)
        else:
            assert str(operation(*arguments)) == str(case["result"]), case


def test_size_cosize_and_calling():
    for layout in random_layouts(200, negative=True):
        expected = offsets(layout)
        assert size(layout) == len(expected)
        assert cosize(layout) == max(expected) - min(expected) + 1
        assert [layout(index) for index in range(len(expected))] == expected


def test_coalesce_keeps_the_function_with_the_fewest_modes():
    for layout in random_layouts(400, negative=True):
        result, expected = coalesce(layout), offsets(layout)
        assert offsets(result) == expected
        for extents in factorisations(len(expected)):
            if 0 < len(extents) < len(leaves(result)):
                strides = tuple(expected[math.prod(extents[:dim])] for dim in range(len(extents)))
                assert offsets(Layout(extents, strides)) != expected


def test_composition_is_right_and_refuses_only_the_impossible():
    answers = refusals = 0
    for outer, inner in random_pairs(5000):
        table, indices = offsets(outer), offsets(inner)
        if max(indices) >= len(table):
            with pytest.raises(ValueError, match="outside"):
                composition(outer, inner)
            continue
        wanted = [table[index] for index in indices]
        if some_layout_has(wanted, inner.shape):
            result = composition(outer, inner)
            assert offsets(result) == wanted and refines(result.shape, inner.shape), (outer, inner)
            answers += 1
        else:
            with pytest.raises(ValueError, match="carry"):
                composition(outer, inner)
            refusals += 1
    assert answers > 1000 and refusals > 200


def test_extend_lets_the_last_mode_run_on():
    answers = 0
    for outer, inner in random_pairs(600):
        *first, last = (Layout(*leaf) for leaf in leaves(coalesce(outer)))
        longer = from_modes([*first, Layout(cosize(inner), last.stride)])
        wanted = [longer(index) for index in offsets(inner)]
        if some_layout_has(wanted, inner.shape):
            assert offsets(composition(outer, inner, extend=True)) == wanted
            answers += 1
    assert answers > 300
    assert str(logical_divide(parse("6:1"), 4, extend=True)) == "(4,2):(1,4)"
    assert str(zipped_divide(parse("(6,3):(1,6)"), (4, 2), extend=True)) == "((4,2),(2,2)):((1,6),(4,12))"


def test_carries_between_modes():
    with pytest.raises(ValueError, match="carry"):
        composition(parse("(5,4,4):(5,12,1)"), parse("(4,2):(1,4)"))
    # Here the two carries of 3 + 3 cancel.
    assert str(composition(parse("(2,2,2):(1,3,5)"), parse("3:3"))) == "3:4"


def test_complement_is_the_only_exact_tiling():
    generator = random.Random(0)
    answers = 0
    for layout in random_layouts(600, max_leaves=3):
        cover = generator.randint(1, 100)
        starts = greedy_tiling(offsets(without_broadcasts(layout)), cover)
        if starts is None:
            with pytest.raises(ValueError, match="no complement"):
                complement(layout, cover)
        else:
            assert offsets(complement(layout, cover)) == starts, (layout, cover)
            answers += 1
    assert 300 < answers < 550


def test_logical_divide_walks_each_tile_in_turn():
    answers = 0
    for layout, tile in random_pairs(2000):
        table, within = offsets(layout), offsets(tile)
        starts = greedy_tiling(offsets(without_broadcasts(tile)), len(table))
        if starts and starts[-1] + max(within) < len(table):
            wanted = [table[start + index] for start in starts for index in within]
            if len(wanted) > 200:
                continue
            if some_layout_has(wanted, (tile.shape, complement(tile, len(table)).shape)):
                result = logical_divide(layout, tile)
                assert offsets(result) == wanted and refines(result.shape, (tile.shape, len(starts)))
                assert zipped_divide(layout, tile) == result
                answers += 1
                continue
        with pytest.raises(ValueError, match="does not divide"):
            logical_divide(layout, tile)
    assert answers > 300


def test_zipped_divide_cuts_a_matrix_into_blocks():
    generator = random.Random(0)
    for _ in range(50):
        height, width, down, across, batch = (generator.randint(1, 3) for _ in range(5))
        matrix = Layout((height * down, width * across, batch), [generator.randint(-9, 9) for _ in range(3)])
        divided, zipped = logical_divide(matrix, (height, width)), zipped_divide(matrix, (height, width))
        for i, j, row, column, n in itertools.product(*map(range, (height, width, down, across, batch))):
            expected = matrix(row * height + i, column * width + j, n)
            assert divided((i, row), (j, column), n) == zipped((i, j), (row, column, n)) == expected


def test_logical_product_places_copies_in_the_pattern():
    generator = random.Random(0)
    answers = 0
    for _ in range(400):
        layout, pattern = random_layout(generator, 2), random_layout(generator, 2)
        starts = greedy_tiling(offsets(without_broadcasts(layout)), size(layout) * cosize(pattern))
        if starts and some_layout_has(places := [starts[index] for index in offsets(pattern)], pattern.shape):
            first, second = modes(logical_product(layout, pattern))
            assert first == layout and offsets(second) == places
            answers += 1
        else:
            with pytest.raises(ValueError, match="cannot repeat"):
                logical_product(layout, pattern)
    assert answers > 200


def test_right_inverse():
    for layout in random_layouts(500, negative=True):
        table, inverse = offsets(layout), offsets(right_inverse(layout))
        assert [table[index] for index in inverse] == list(range(len(inverse)))
        if len(set(table)) == len(table) and min(table) == 0:
            assert len(inverse) not in table


def test_left_inverse():
    answers = 0
    for layout in random_layouts(800, negative=True):
        table = offsets(layout)
        strides = sorted(stride for extent, stride in leaves(layout) if extent > 1)
        invertible = len(set(table)) == len(table) and min(table) == 0
        try:
            inverse = left_inverse(layout)
        except ValueError:
            assert not invertible or any(larger % smaller for smaller, larger in itertools.pairwise(strides))
        else:
            assert [inverse(offset) for offset in table] == list(range(len(table)))
            answers += 1
    assert answers > 300
    assert str(left_inverse(parse("(4,8):(1,5)"))) == "(5,8):(1,4)"


def test_tilers_take_integers_none_and_nesting():
    layout = parse("(12,(4,8)):(59,(13,1))")
    assert str(composition(layout, (parse("3:4"), parse("8:2")))) == "(3,(2,4)):(236,(26,1))"
    assert str(composition(layout, (None, (2, 4)))) == "(12,(2,4)):(59,(13,1))"
    assert str(zipped_divide(layout, (None, (2,)))) == "((1,(2)),(12,(2,8))):((0,(13)),(59,(26,1)))"
    assert str(logical_product(parse("(2,2):(1,2)"), (3,))) == "((2,3),2):((1,2),2)"


def test_huge_layouts_are_not_enumerated():
    n = 2**40
    matrix = Layout((n, n), (n, 1))
    assert composition(matrix, matrix) == Layout((n, n), (1, n))
    assert zipped_divide(matrix, (8, 8)) == Layout(((8, 8), (n // 8, n // 8)), ((n, 1), (8 * n, 8)))
    assert left_inverse(matrix) == right_inverse(matrix) == matrix
    with pytest.raises(ValueError, match="carry"):
        composition(matrix, Layout((n, 2), (1, 1)))


def test_empty_and_rank_zero():
    empty, scalar = parse("(3,0):(1,3)"), parse("():()")
    assert (size(empty), cosize(empty), size(scalar), cosize(scalar)) == (0, 0, 1, 1)
    assert [size(operation(empty)) for operation in (coalesce, right_inverse, left_inverse)] == [0, 0, 0]
    assert composition(parse("4:2"), empty).shape == (3, 0)
    assert logical_divide(empty, 2).shape == (2, 0)
    assert composition(parse("4:2"), scalar) == scalar
    assert (str(coalesce(scalar)), str(complement(scalar, 4))) == ("1:0", "4:1")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: size("4:1"), TypeError, "Layout.parse"),
        (lambda: composition(parse("4:1"), "2:1"), TypeError, "tiler='2:1'"),
        (lambda: composition(parse("4:1"), (2, 2)), ValueError, "2 entries"),
        (lambda: composition(parse("4:1"), parse("2:-1"), extend=True), ValueError, "index -1"),
        (lambda: composition(parse("0:1"), 1, extend=True), ValueError, "outside"),
        (lambda: logical_divide(parse("6:1"), 4), ValueError, "extend=True"),
        (lambda: complement(parse("4:1"), 0), ValueError, "cover=0"),
        (lambda: complement(parse("4:1"), 8.0), TypeError, "cover=8.0"),
        (lambda: complement(parse("4:-1")), ValueError, "stride -1"),
        (lambda: complement(parse("0:1")), ValueError, "empty"),
        (lambda: left_inverse(parse("(2,2):(1,0)")), ValueError, "share offset 0"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
