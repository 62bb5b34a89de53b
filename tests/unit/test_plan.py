"""The planner's passes, each alone."""

import itertools

import numpy as np
import pytest
from hypothesis import given

from restride import Layout
from restride.layout.expression import evaluate, known_divisor, maximum, minimum, symbol
from restride.plan import changes
from restride.plan.nest import Loop, Nest
from restride.plan.nesting import TooManyPartsError
from restride.plan.plan import Access, Storage, Transfer
from restride.plan.view import View

from support.strategies import generators

BYTE = np.dtype("u1")


def nests_of(view, storage):
    transfer = Transfer(Access(view, storage), Access(view.destination(), Storage.compact(view.shape, BYTE)))
    return [plan.nest for plan in transfer.plans()]


def places(nest):
    """Each element's offset in the source and in the destination."""
    for indices in itertools.product(*(range(loop.extent) for loop in nest.loops)):
        yield tuple(
            nest.offsets[side] + sum(index * loop.strides[side] for index, loop in zip(indices, nest.loops))
            for side in (0, 1)
        )


def test_loops_are_dropped_made_forward_sorted_and_merged():
    nest = Nest(tuple(map(Loop, (4, 1, 5, 6), ((1, -30), (99, 7), (24, 6), (4, 1)))), (0, 0))
    assert nest.normalised() == Nest((Loop(30, (4, 1)), Loop(4, (-1, 30))), (3, -90))


def test_loops_merge_only_if_adjacent_for_every_operand():
    assert Nest((Loop(3, (1, 1)), Loop(5, (3, 3))), (0, 0)).merged().loops == (Loop(15, (1, 1)),)
    assert len(Nest((Loop(3, (1, 1, 1)), Loop(5, (3, 3, 0))), (0, 0, 0)).merged().loops) == 2


def test_spans_parts_and_units():
    nest = Nest((Loop(6, (2, 2, 0)), Loop(5, (-40, 12, 0))), (200, 0, 0))
    assert (nest.span(0), nest.span(1)) == ((40, 210), (0, 58))
    assert nest.part(1, range(1, 5, 2)) == Nest((Loop(6, (2, 2, 0)), Loop(2, (-80, 24, 0))), (160, 12, 0))
    assert nest.in_units(2, 4).loops == (Loop(3, (4, 4, 0)), Loop(5, (-40, 12, 0)))


@given(generators)
def test_any_view_of_a_nested_dim_becomes_nests(random):
    extents = tuple(random.randint(1, 7) for _ in range(random.randint(2, 3)))
    layout = Layout((extents,), (tuple(random.randint(-99, 99) for _ in extents),))
    size = int(np.prod(extents))
    start, step = random.randrange(size), random.randint(1, 9)
    view, indices = View.whole((size,)).slice(0, start, None, step), np.arange(size)[start::step]
    if random.random() < 0.5:
        view, indices = changes.flip(view, [0]), indices[::-1]
    if random.random() < 0.5:
        window = random.randint(1, len(indices))
        view = changes.unfold(view, 0, window, 2)
        indices = np.lib.stride_tricks.sliding_window_view(indices, window)[::2]
    found = sorted(place[::-1] for nest in nests_of(view, Storage((size,), layout, BYTE)) for place in places(nest))
    assert found == list(enumerate(map(layout, indices.ravel())))


def test_a_range_of_a_tiled_dim_takes_few_parts_and_a_hopeless_view_is_refused():
    tiled = Storage((1024,), Layout(((128, 8),), ((1, 1000),)), BYTE)
    assert len(nests_of(View.whole((1024,)), tiled)) == 1
    assert len(nests_of(View.whole((1024,)).slice(0, 100, 1000, 1), tiled)) <= 4
    shape = (6,) * 12
    sides = (Storage(shape, Layout((split,) * 12, ((1, 9),) * 12), BYTE) for split in ((2, 3), (3, 2)))
    with pytest.raises(TooManyPartsError):
        Transfer(*(Access(View.whole(shape), side) for side in sides)).plans()


def test_dynamic_dims_merge_and_keep_their_guards():
    height, width = symbol("h", 10), symbol("w", 20)
    shape = (height, width, 3)
    (nest,) = nests_of(View.whole(shape).permute((2, 0, 1)), Storage.compact(shape, BYTE))
    assert nest.loops == (Loop(height * width, (3, 1, 0)), Loop(3, (1, height * width, 0)))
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
    assert [evaluate(size, values) for size in sizes] == list(numbers)
    assert all(number % (known_divisor(size) or 1) == 0 for size, number in pool)
