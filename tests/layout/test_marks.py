import pickle
import random

import pytest

from restride.layout.core import leaves
from restride.layout.expression import evaluate, known_divisor
from restride.layout.marks import Marked

from support.cases import outside_cases

MESSAGES = {
    "order_ambiguous": "order of the dims .* is ambiguous",
    "leading_dim_not_unit_stride": "leading_dim=.* has stride",
    "order_not_compact": "not compact",
    "order_differs_from_sorted_strides": "not compact",
    "leading_dim_ambiguous": "leading dim .* is ambiguous",
    "extent_not_divisible": "does not divide",
    "order_entry_out_of_range": "not a permutation",
    "mode_out_of_range": "mode=.* out of range",
    "order_not_permutation": "not a permutation",
    "order_differs_from_earlier_call": "earlier mark",
    "leading_dim_out_of_range": "leading_dim=.* out of range",
    "int32_overflow": "int32",
    "order_wrong_length": "not a permutation",
}


def apply(marked, calls):
    for call in calls:
        marked = getattr(marked, call["fn"])(**{name: value for name, value in call.items() if name != "fn"})
    return marked


def assert_true_of_its_array(marked):
    def admits(leaf, value):
        return evaluate(leaf) == value and (isinstance(leaf, int) or value % known_divisor(leaf) == 0)

    for (extent, stride), own_extent, own_stride in zip(leaves(marked.layout), marked.shape, marked.strides):
        assert admits(extent, own_extent), marked
        assert admits(stride, evaluate(stride) if own_extent == 1 else own_stride), marked


def test_outside_cases():
    for case in outside_cases("dynamic_layouts"):
        marked = Marked.static(case["shape"], case["strides"], case["use_32bit_stride"])
        if case["result"] == "error":
            with pytest.raises(ValueError, match=MESSAGES[case["category"]]):
                apply(marked, case["calls"])
        elif case["result"] == "sound":
            try:
                marked = apply(marked, case["calls"])
            except ValueError:
                continue
            assert_true_of_its_array(marked)
        else:
            marked = apply(marked, case["calls"])
            assert str(marked.layout) == case["result"], case
            assert_true_of_its_array(marked)


def test_no_chain_of_marks_is_false_of_its_array():
    generator = random.Random(0)
    accepted = 0
    for _ in range(3000):
        rank = generator.randint(1, 4)
        shape = [generator.choice([0, 1, 1, 2, 3, 4, 4, 6, 8]) for _ in range(rank)]
        order = generator.sample(range(rank), rank)
        strides, inside = [0] * rank, 1
        for dim in reversed(order):
            strides[dim] = generator.choice([inside] * 12 + [-inside, 0, 1, inside + 1])
            inside *= shape[dim] or generator.randint(0, 1)
        marked = Marked.static(shape, strides)
        for _ in range(3):
            try:
                if generator.random() < 0.3:
                    marked = marked.mark_layout_dynamic(generator.choice([None, order[-1]]))
                else:
                    mode, divisibility = generator.randrange(rank), generator.choice([1, 2, 4])
                    marked = marked.mark_compact_shape_dynamic(mode, generator.choice([None, order]), divisibility)
            except ValueError:
                continue
            accepted += 1
            assert_true_of_its_array(marked)
    assert accepted > 3000


def test_marks_chain_without_changing_the_original():
    static = Marked.static((8, 4, 16, 2), (2, 16, 64, 1))
    marked = static.mark_compact_shape_dynamic(1, divisibility=2).mark_compact_shape_dynamic(3, divisibility=2)
    assert str(static.layout) == "(8,4,16,2):(2,16,64,1)"
    assert str(marked.layout) == "(8,?{div=2},16,?{div=2}):(?{i64 div=2},?{i64 div=16},?{i64 div=32},1)"
    assert [str(stride) for stride in marked.layout.stride] == ["stride0", "stride1", "stride2", "1"]
    assert pickle.loads(pickle.dumps(marked)) == marked


def test_negative_strides_are_dynamic_and_count_towards_the_span():
    assert str(Marked.static((4, 6), (-6, 1), True).mark_layout_dynamic().layout) == "(?,?):(?,1)"
    with pytest.raises(ValueError, match="int32"):
        Marked.static((2, 2), (-(2**31), 1), True).mark_layout_dynamic()


def test_rank_zero():
    assert str(Marked.static((), ()).mark_layout_dynamic().layout) == "():()"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((-1,), IndexError, r"mode=-1 .* \[0, 2\)"),
        ((0.0,), TypeError, "mode=0.0"),
        ((0, 1), TypeError, "stride_order=1"),
        ((0, None, 0), ValueError, "divisibility=0"),
        ((0, None, -2), ValueError, "divisibility=-2"),
        ((0, (1, 0)), ValueError, "dim 0 has stride 6, where that order needs 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Marked.static((4, 6), (6, 1)).mark_compact_shape_dynamic(*arguments)
