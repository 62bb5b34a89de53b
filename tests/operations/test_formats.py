"""A format is only a declaration: one that restride does not have runs through the CPU's tile driver."""

import contextlib
import random

import pytest

from restride import Layout
from restride.formats.packing import BitField, Packing

from support.configure import small_tiles
from support.formats import InlineInt5, check_declared_format


@pytest.mark.parametrize("tiles", [contextlib.nullcontext, small_tiles])
def test_any_layout_and_block(cpu_level, tiles):
    generator = random.Random(f"{cpu_level} {tiles.__name__}")
    with tiles():
        for _ in range(4):
            check_declared_format(InlineInt5(), generator, 30_000)


def test_an_order_must_place_every_code_once():
    with pytest.raises(ValueError, match="gaps or overlap"):
        Packing(BitField(4, Layout((2, 4), (2, 1))))
