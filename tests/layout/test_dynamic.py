"""Substituting sizes commutes with the algebra: the results are the same function, whichever comes first."""

import random
import re

import pytest

from restride import layout as algebra
from restride.layout import Layout, complement, composition, left_inverse, logical_divide, right_inverse, size
from restride.layout.core import flatten, is_static, modes
from restride.layout.expression import evaluate, symbol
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
        (lambda: composition(columns, matrix), "one of the two must be static"),
        (lambda: complement(Layout(N, 2), 7), "whether it has a gap"),
        (lambda: algebra.cosize(composition(algebra.Swizzle(1, 0, 1), columns)), "is dynamic"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()
