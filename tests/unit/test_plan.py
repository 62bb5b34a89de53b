"""The planner's passes, each alone."""

import numpy as np
import pytest
from hypothesis import given

from restride import Layout
from restride.backends.cpu.boxes import cut, starts
from restride.layout.expression import evaluate, evaluator, known_divisor, maximum, minimum, symbol
from restride.plan.plan import Dim, make_plan, merge_adjacent, refine
from restride.plan.storage import Access, NotALayoutError, Storage
from restride.plan.view import View

from support.strategies import generators

BYTE = np.dtype("u1")


def plan_of(view, storage):
    return make_plan(Access(view, storage), Access(view.destination(), Storage.compact(view.shape, BYTE)))


def test_dims_are_dropped_made_forward_sorted_and_merged():
    shape = (4, 1, 5, 6)
    source = Storage(shape, Layout(shape, (1, 99, 24, 4)), BYTE)
    destination = Storage(shape, Layout(shape, (-30, 7, 6, 1)), BYTE)
    plan = make_plan(Access(View.whole(shape), source), Access(View.whole(shape), destination))
    assert plan.dims == (Dim(30, 4, 1), Dim(4, -1, 30))
    assert (plan.source_offset, plan.destination_offset) == (3, -90)


def test_dims_merge_only_if_adjacent_in_every_table():
    assert merge_adjacent([Dim(3, 1, 1), Dim(5, 3, 3)]) == (Dim(15, 1, 1),)
    assert len(merge_adjacent([Dim(3, 1, 1, 1), Dim(5, 3, 3, 0)])) == 2


def test_nestings_are_refined_or_refused():
    assert list(refine([(16, 1), (4, 100)], [(64, 7)], 0)) == [Dim(16, 1, 7), Dim(4, 100, 112)]
    with pytest.raises(NotALayoutError):
        list(refine([(2, 1), (3, 10)], [(3, 1), (2, 10)], 0))


def test_a_stepped_slice_of_a_packed_dim_is_no_layout():
    packed = Storage((5, 3), Layout(((4, 2), 3), ((1, 12), 4)), BYTE)
    with pytest.raises(NotALayoutError):
        plan_of(View.whole((5, 3)).slice(0, None, None, 3), packed)


def test_dynamic_dims_merge_and_keep_their_guards():
    height, width = symbol("h", 10), symbol("w", 20)
    shape = (height, width, 3)
    plan = plan_of(View.whole(shape).permute((2, 0, 1)), Storage.compact(shape, BYTE))
    assert plan.dims == (Dim(height * width, 3, 1), Dim(3, 1, height * width))
    last = View.whole(shape).select(0, -2)
    assert last.origin[0] == height - 2
    assert [(guard.margin, guard.error) for guard in last.guards] == [(height - 2, IndexError)]


@given(generators)
def test_expressions_agree_with_integers(random):
    values = {"a": 4 * random.randint(-9, 9), "b": random.randint(-9, 9)}
    pool = [(symbol("a", 4, divisibility=4), values["a"]), (symbol("b", 1), values["b"]), (3, 3), (-2, -2)]
    for _ in range(6):
        divisor = random.randint(1, 4)
        operation = random.choice(
            [
                *(lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, minimum, maximum),
                *(lambda x, _, d=divisor: x // d, lambda x, _, d=divisor: x % d),
            ]
        )
        pool.append(tuple(map(operation, random.choice(pool), random.choice(pool))))
    sizes, numbers = zip(*pool)
    assert [evaluate(size, values) for size in sizes] == list(numbers) == evaluator(sizes, values)(*values.values())
    assert all(number % (known_divisor(size) or 1) == 0 for size, number in pool)


@given(generators)
def test_boxes_cover_a_dim_and_hold_a_tile(random):
    extent, wanted, inner, tile = (random.randint(1, most) for most in (5000, 300, 9, 64))
    size = cut(extent, wanted, inner, tile)
    assert size * inner >= min(tile, extent * inner)
    assert {index for start in starts(extent, size) for index in range(start, start + size)} == set(range(extent))
