"""Swizzles, and the algebra under them."""

import pickle
import random
import re

import pytest
import tensor_layouts as other

from restride import layout as algebra
from restride.layout import Layout, Swizzle, SwizzledLayout, composition, cosize, recast_layout, size, slice_

from support.layouts import offsets, random_layouts

ATOM = composition(Swizzle(2, 1, 2), Layout((4, 8), (8, 1)))


def random_swizzle(generator):
    bits = generator.randint(0, 3)
    return Swizzle(bits, generator.randint(0, 2), generator.choice([-1, 1]) * generator.randint(bits, 4))


def values(layout):
    return [layout(index) for index in range(size(layout))]


def test_a_swizzle_is_its_own_inverse_and_keeps_the_base():
    generator = random.Random(0)
    for swizzle in (random_swizzle(generator) for _ in range(60)):
        theirs = other.Swizzle(swizzle.bits, swizzle.base, swizzle.shift)
        for offset in generator.sample(range(4096), 40):
            assert swizzle(swizzle(offset)) == offset and (swizzle(offset) ^ offset) % (1 << swizzle.base) == 0
            assert swizzle(offset) == theirs(offset)
    assert (Swizzle(2, 0, 3)(0b11000), Swizzle(2, 0, -3)(0b00011)) == (0b11011, 0b11011)


def test_calling_cosize_and_text():
    generator = random.Random(0)
    for layout in random_layouts(150, max_leaves=3, negative=True):
        swizzle, start = random_swizzle(generator), generator.randrange(3) - min(offsets(layout))
        swizzled, expected = SwizzledLayout(swizzle, start, layout), [swizzle(start + at) for at in offsets(layout)]
        assert values(swizzled) == expected and cosize(swizzled) == max(expected) + 1
        assert Layout.parse(str(swizzled)) == pickle.loads(pickle.dumps(swizzled)) == swizzled
    for text in "Sw<2,1,2> o _0 o (_4,_8):(_8,_1)", "S<2,1,2> o 0 o (4,8):(8,1)", "Sw<2, 1, 2> o (4,8):(8,1)":
        assert Layout.parse(text) == ATOM
    assert cosize(composition(Swizzle(3, 4, 3), Layout((1 << 40, 1 << 40)))) == 1 << 80


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("coalesce", ()),
        ("composition", (Layout(8, 2),)),
        ("group_modes", (0, 2)),
        *((f"{kind}_divide", ((2, 4),)) for kind in ("logical", "zipped", "tiled", "flat")),
        *((f"{kind}_product", (Layout((2, 3)),)) for kind in ("logical", "blocked", "raked")),
    ],
)
def test_the_algebra_works_under_the_swizzle(name, arguments):
    operation = getattr(algebra, name)
    assert operation(ATOM, *arguments) == composition(ATOM.swizzle, operation(ATOM.layout, *arguments))


def test_slices_keep_their_place():
    for row in range(4):
        assert values(slice_(ATOM, (row, None))) == [ATOM(row, column) for column in range(8)]
    assert values(algebra.local_tile(ATOM, (2, 2), (1, 3))) == [ATOM(2, 6), ATOM(3, 6), ATOM(2, 7), ATOM(3, 7)]


def test_recasting_keeps_each_byte_in_its_place():
    row = slice_(ATOM, (3, None))
    assert values(recast_layout(8, 16, row)) == [2 * offset + byte for offset in values(row) for byte in (0, 1)]
    assert values(recast_layout(32, 16, row)) == [offset // 2 for offset in values(row)[::2]]
    assert recast_layout(16, 8, Swizzle(3, 4, 3)) == Swizzle(3, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Swizzle(3, 0, 2), ValueError, "abs(shift) must be 3"),
        (lambda: Swizzle(1, -1, 2), ValueError, "0 or more"),
        (lambda: Swizzle(1, 10**9, 2), ValueError, "limit"),
        (lambda: Swizzle(1.0, 0, 2), TypeError, "bits=1.0"),
        (lambda: Layout.parse("Sw<1,2> o 4:1"), ValueError, "position 6"),
        (lambda: composition(ATOM.swizzle, ATOM), TypeError, "is swizzled"),
        (lambda: composition(Layout(32), ATOM), TypeError, "can only come last"),
        (lambda: algebra.complement(ATOM), TypeError, "is swizzled"),
        (lambda: algebra.right_inverse(ATOM), TypeError, "is swizzled"),
        (lambda: recast_layout(64, 16, ATOM), ValueError, "keeps only 2 elements together"),
        (lambda: recast_layout(8, 24, ATOM), ValueError, "power of two"),
        (lambda: cosize(composition(Swizzle(1, 40, 1), Layout(1 << 40))), ValueError, "limit"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
