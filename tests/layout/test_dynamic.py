"""Substituting sizes commutes with the algebra: the results are the same function, whichever comes first."""

import pickle
import random
import re

import pytest

from restride import layout as algebra
from restride.layout import Layout, complement, composition, left_inverse, logical_divide, right_inverse, size
from restride.layout.core import flatten, is_static, modes
from restride.layout.expression import evaluate, same, symbol
from restride.layout.marks import Marked

from support.layouts import offsets, random_layout

N, M, STRIDE = symbol("n", 1), symbol("m", 4, divisibility=4), symbol("s", 1, bits=64, signed=True)
VALUES = [{"n": n, "m": m, "s": s} for n, m, s in [(1, 4, 1), (2, 8, -3), (3, 4, 0), (4, 12, 4), (1, 8, 8)]]


def random_dynamic(generator):
    shape = [generator.choice([1, 2, 4, 3, N, N, M, M]) for _ in range(generator.randint(1, 3))]
    stride, step = [0] * len(shape), 1
    for dim in generator.sample(range(len(shape)), len(shape)):
        step = step * generator.choice([1, 1, 1, 2])
        stride[dim] = step if generator.random() < 0.8 else generator.choice([0, 1, 4, STRIDE, N, M])
        step = step * shape[dim]
    return Layout(shape, stride)


def substituted(given, values):
    if isinstance(given, Layout):
        return Layout(substituted(given.shape, values), substituted(given.stride, values))
    if isinstance(given, tuple):
        return tuple(substituted(part, values) for part in given)
    return None if given is None else evaluate(given, values)


def random_tiler(generator):
    return generator.choice([2, 4, (2,), (4, 2), (None, 4), random_layout(generator, 2, (1, 2, 4))])


ARGUMENTS = {
    **{name: lambda layout, generator: (layout,) for name in ("size", "cosize", "coalesce", "right_inverse")},
    **{
        name: lambda layout, generator: (layout, random_tiler(generator))
        for name in ("composition", "logical_divide", "zipped_divide", "flat_divide", "logical_product")
    },
    "complement": lambda layout, generator: generator.choice(
        [(layout, generator.choice([1, 7, 24])), (random_layout(generator, 2), size(layout))]
    ),
    "blocked_product": lambda layout, generator: (layout, Layout((2, 2)))[:: generator.choice([1, -1])],
    "local_tile": lambda layout, generator: (layout, random_tiler(generator), 0),
    "recast_layout": lambda layout, generator: (*generator.sample([8, 16, 32], 2), layout),
    **{name: lambda layout, generator: (layout,) for name in ("filter", "flatten", "nullspace")},
    **{
        name: lambda layout, generator: (layout, random_tiler(generator))
        for name in ("zipped_product", "tiled_product", "flat_product")
    },
    "dice": lambda layout, generator: (layout, tuple(generator.choice([1, None]) for _ in layout.shape)),
    "make_ordered_layout": lambda layout, generator: (
        layout.shape,
        tuple(generator.sample(range(4), len(layout.shape))),
    ),
    "tile_to_shape": lambda layout, generator: (Layout(generator.choice([1, 2, 4])), layout.shape),
    "local_partition": lambda layout, generator: (layout, Layout(generator.choice([2, 4])), 1),
    "idx2crd": lambda layout, generator: (size(layout) - 1, layout.shape),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_substituting_commutes(name):
    generator, operation, answers = random.Random(0), getattr(algebra, name), 0
    for _ in range(80):
        layout = random_dynamic(generator)
        arguments = ARGUMENTS[name](layout, generator)
        try:
            result = operation(*arguments)
        except ValueError:
            continue
        answers += not is_static(layout)
        for values in VALUES:
            early, late = operation(*substituted(arguments, values)), substituted(result, values)
            if not isinstance(early, Layout):
                assert early == late, (layout, values)
            elif name == "recast_layout":
                assert sorted(offsets(early)) == sorted(offsets(late)), (arguments, values)
            elif size(early) < 3000:
                assert offsets(early) == offsets(late), (arguments, values)
                if name.startswith(("logical", "zipped", "blocked")):
                    assert list(map(size, modes(early))) == list(map(size, modes(late)))
    assert answers > 12


def related(layout, generator):
    """A second dynamic layout, which often has enough in common with the first for an answer."""
    shape, order = layout.shape, generator.sample(range(3), len(layout.shape))
    mixed = [generator.choice([stride, stride, 2 * stride, STRIDE]) for stride in layout.stride]
    ordered = algebra.make_ordered_layout(shape, order)
    return generator.choice([layout, ordered, Layout(shape, mixed), Layout(shape[0]), random_dynamic(generator)])


@pytest.mark.parametrize(
    "name", ["composition", "logical_divide", "logical_product", "max_common_layout", "make_layout_tv"]
)
def test_substituting_commutes_when_both_are_dynamic(name):
    generator, operation, answers = random.Random(0), getattr(algebra, name), 0
    for _ in range(100):
        layout = random_dynamic(generator)
        arguments = layout, related(layout, generator)
        try:
            result = operation(*arguments)
        except ValueError:
            continue
        answers += not any(map(is_static, arguments))
        for values in VALUES:
            early, late = operation(*substituted(arguments, values)), substituted(result, values)
            if name == "make_layout_tv":
                assert early[0] == late[0]
                early, late = early[1], late[1]
            assert algebra.coalesce(early) == algebra.coalesce(late), (arguments, values)
    assert answers > 8


def test_a_layout_composes_with_its_own_inverse():
    generator, answers = random.Random(0), 0
    for layout in (random_dynamic(generator) for _ in range(100)):
        try:
            inverse = right_inverse(layout)
        except ValueError:
            continue
        identity = algebra.coalesce(composition(layout, inverse))
        assert same(identity.shape, size(inverse)) and (identity.stride == 1 or identity.shape == 1), layout
        answers += 1
    assert answers > 40


def test_the_sizes_of_two_arrays_are_not_taken_for_each_other():
    first, second = (Marked.static((8, 6), (1, 8)).mark_compact_shape_dynamic(1).layout for _ in range(2))
    assert first == second and str(composition(first, right_inverse(first))) == "?{div=8}:1"
    assert algebra.max_common_vector(first, first) == size(first) and size(first) - size(second) != 0
    assert str(algebra.logical_product(first, second)) == "((8,?),(8,?)):((1,8),(?{div=8},?{div=64}))"
    for call in [
        lambda: composition(first, right_inverse(second)),
        lambda: logical_divide(first, second),
        lambda: algebra.max_common_vector(first, second),
        lambda: algebra.tile_to_shape(first, second.shape),
    ]:
        with pytest.raises(ValueError, match=r"dynamic sizes|not a multiple"):
            call()
    copy, inverse = pickle.loads(pickle.dumps((first, right_inverse(first))))
    assert copy == first and str(composition(copy, inverse)) == "?{div=8}:1"


def test_left_inverse_holds_for_every_size():
    generator, answers = random.Random(0), 0
    for layout in (random_dynamic(generator) for _ in range(60)):
        try:
            inverse = left_inverse(layout)
        except ValueError:
            continue
        answers += 1
        for values in VALUES:
            table, undo = offsets(substituted(layout, values)), offsets(substituted(inverse, values))
            assert [undo[offset] for offset in table] == list(range(len(table)))
    assert answers > 25


def test_the_layouts_of_marks():
    columns = Marked.static((8, 6), (1, 8)).mark_compact_shape_dynamic(1).layout
    assert (str(columns), str(right_inverse(columns))) == ("(8,?):(1,8)", "?{div=8}:1")
    matrix = Marked.static((32, 6), (6, 1)).mark_layout_dynamic().layout
    tiles = algebra.zipped_divide(matrix, (4, 2), extend=True)
    assert str(tiles) == "((4,2),(?,?)):((?{i64},1),(?{i64 div=4},2))"
    assert [evaluate(extent, {"shape0": 9, "shape1": 4}) for extent in flatten(tiles.shape)] == [4, 2, 3, 2]
    rows = Marked.static((32, 6), (6, 1)).mark_compact_shape_dynamic(0, divisibility=16).layout
    assert str(logical_divide(rows, (4,))) == "((4,?{div=4}),6):((6,24),1)"
    for call, message in [
        (lambda: right_inverse(matrix), "the order of its strides depends on the sizes"),
        (lambda: logical_divide(matrix, (4, 2)), "mark a divisibility, or pass extend=True"),
        (lambda: composition(matrix, 4), "may carry"),
        (lambda: composition(columns, matrix), "for every value of the dynamic sizes"),
        (lambda: algebra.nullspace(matrix), "which of its strides are 0"),
        (lambda: complement(Layout(N, 2), 7), "whether it has a gap"),
        (lambda: algebra.cosize(composition(algebra.Swizzle(1, 0, 1), columns)), "is dynamic"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
