import copy
import pickle
import random
import re

import numpy as np
import pytest

from restride.layout import Layout
from restride.layout.core import modes, row_major
from restride.layout.expression import symbol
from restride.layout.notation import MAX_NESTING, MAX_TEXT_LENGTH

NESTED = Layout(((2, 4), 8), ((1, 16), 2))


def test_a_layout_is_a_value():
    same = Layout([[np.int64(2), 4], 8], ([1, np.uint8(16)], 2))
    assert same == NESTED and hash(same) == hash(NESTED) and repr(same) == "Layout(((2, 4), 8), ((1, 16), 2))"
    assert pickle.loads(pickle.dumps(NESTED)) == copy.deepcopy(NESTED) == NESTED
    assert Layout(4, 1) != Layout((4,), (1,))
    with pytest.raises(AttributeError):
        NESTED.shape = 4


def test_the_default_stride_is_compact():
    assert str(Layout(((2, 3), 4))) == "((2,3),4):((1,2),6)"


def test_the_planners_layouts():
    rows = symbol("rows", 8, divisibility=4)
    assert repr(row_major((3, rows), 2)) == "<Layout (3,?{div=4}):(?{div=8},2)>"
    assert len(modes(Layout((1,) * 500, (-1,) * 500))) == 500
    with pytest.raises(ValueError, match="dynamic"):
        row_major((3, rows))(0)


@pytest.mark.parametrize(
    ("shape", "stride", "error", "message"),
    [
        ((4, 8), (1,), ValueError, "not nested like"),
        ((4, 8), ((1, 2), 4), ValueError, "not nested like"),
        (4, (1,), ValueError, "not nested like"),
        ((4, -8), (1, 4), ValueError, "negative"),
        ((4, 8.0), (1, 4), TypeError, "shape holds 8.0"),
        ((4, 8), (True, 4), TypeError, "stride holds True"),
        ("4:1", None, TypeError, "Layout.parse"),
    ],
)
def test_bad_shapes_and_strides(shape, stride, error, message):
    with pytest.raises(error, match=message):
        Layout(shape, stride)


def test_every_form_of_a_coordinate():
    assert NESTED(((1, 2), 3)) == NESTED((1, 2), 3) == NESTED(5, 3) == NESTED([5, 3]) == NESTED(np.int32(29)) == 39
    assert Layout((), ())() == Layout((), ())(0) == 0
    assert Layout(4, 2)((3,)) == 6


@pytest.mark.parametrize(
    ("coordinate", "error"),
    [(64, IndexError), (-1, IndexError), (((2, 0), 0), IndexError), ((0, 0, 0), ValueError), (1.0, TypeError)],
)
def test_bad_coordinates(coordinate, error):
    with pytest.raises(error):
        NESTED(coordinate)


def test_an_empty_layout_has_no_offsets():
    with pytest.raises(IndexError, match="empty"):
        Layout((2, 0), (1, 2))(0)


@pytest.mark.parametrize("text", ["4:1", "(4):(1)", "():()", "(0,3):(-3,0)", "((2,(4)),(),8):((1,(16)),(),2)"])
def test_printing_undoes_parsing(text):
    assert str(Layout.parse(text)) == text


@pytest.mark.parametrize(
    "text", [" ( (2, 4) ,8 ) :\t((1,16), 2)\n", "((_2,_4),8):((_1,_16),_2)", "((2,4,),8,):((1,16),2,)"]
)
def test_text_as_people_paste_it(text):
    assert Layout.parse(text) == NESTED


@pytest.mark.parametrize(
    ("text", "position"),
    [
        ("", 0),
        ("(4,8)", 5),
        ("(4,8:(8,1)", 4),
        ("(4 8):(8,1)", 3),
        ("(4,,8):(8,1)", 3),
        ("(4,8):(8)", 8),
        ("(4,8):(8,1,2)", 11),
        ("(4,8):((8,2),1)", 7),
        ("(4,-8):(8,1)", 3),
        ("(?,8):(8,1)", 1),
        ("4:1.5", 3),
        ("4:1 x", 4),
        ("1_0:1", 1),
        ("\N{SUPERSCRIPT TWO}:1", 0),
    ],
)
def test_malformed_text_names_the_position(text, position):
    with pytest.raises(ValueError, match=f"at position {position} "):
        Layout.parse(text)


def test_damaged_text_is_read_faithfully_or_refused():
    generator = random.Random(0)
    for _ in range(2000):
        characters = list(str(NESTED))
        for _ in range(generator.randint(1, 2)):
            characters[generator.randrange(len(characters))] = generator.choice(["", *"(),:_- 7x"])
        text = "".join(characters)
        try:
            layout = Layout.parse(text)
        except ValueError as error:
            assert "position" in str(error)
        else:
            assert str(layout) == re.sub("[ _]", "", text).replace(",)", ")")


def test_limits():
    deepest = "(" * MAX_NESTING + "2" + ")" * MAX_NESTING
    layout = Layout.parse(f"{deepest}:{deepest}")
    assert layout(1) == 2
    for text in f"({deepest}):({deepest})", "(" * 5000, " " * MAX_TEXT_LENGTH + "4:1", "9" * 5000 + ":1":
        with pytest.raises(ValueError, match="limit"):
            Layout.parse(text)
    with pytest.raises(ValueError, match="limit"):
        Layout((layout.shape,), (layout.stride,))
