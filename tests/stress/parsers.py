"""Mutated layouts and patterns."""

import contextlib
import random

import numpy as np

import restride


def parsers(count: int = 200_000):
    """Mutated layouts and patterns must parse or be refused, and a layout that parses must print as itself."""
    generator, array = random.Random(0), np.zeros((2, 4, 6))
    seeds = ["((2,4),8):((1,16),2)", "(_4, _8):(_8, _1)", "a (b p) c -> (a b) p c 1", "... c -> c (...)"]
    alphabet = [*"()(),,::__--0123456789  abcp.…>?{}²٣\0\n", "->", "...", "(" * 200, "9" * 5000]
    for _ in range(count):
        text = list(generator.choice(seeds))
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(text))
            text[at : at + generator.randint(0, 2)] = generator.choices(alphabet, k=generator.randint(0, 2))
        with contextlib.suppress(ValueError):
            layout = restride.Layout.parse("".join(text))
            assert restride.Layout.parse(str(layout)) == layout
        with contextlib.suppress(ValueError):
            assert restride.rearrange(array, "".join(text), **({"p": 2} if "p" in text else {})).size == array.size
    print(f"{count} passed")
