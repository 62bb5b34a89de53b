"""Random shapes and memory layouts."""

import math

from hypothesis import strategies as st

from support.guarded import Placement

# Hypothesis favours tiny examples, which reach no vector kernel, so sizes come from a seeded generator.
generators = st.randoms(use_true_random=True)

ITEMSIZES = (1, 1, 2, 2, 4, 4, 8, 16, 3, 5, 6, 12, 24, 32, 70)


def for_details(random):
    """The generator for draws that seldom need a new kernel. A stress run repeats a case with only these changed."""
    return getattr(random, "details", random)


def random_shape(random, elements=20_000, max_rank=6):
    choices = [(1, 1), (2, 4), (2, 4), (5, 20), (16, 16), (21, 70), (64, 64), (65, 400)]
    shape = [random.randint(*random.choice(choices)) for _ in range(random.randint(0, max_rank))]
    while math.prod(shape) > elements:
        shape.pop(random.randrange(len(shape)))
    if shape and random.random() < 0.02:
        shape[random.randrange(len(shape))] = 0
    return tuple(shape)


def random_placement(random, shape, itemsize, writable=False):
    """Dims in any order, some reversed, padded or stepped. A source may also repeat and overlap its elements."""
    order = list(range(len(shape)))[::-1]
    if random.random() < (0.4 if writable else 0.7):
        random.shuffle(order)
    irregular = random.choice([0, 0, 0.15, 0.4])
    strides, span = [0] * len(shape), itemsize
    for dim in order:
        if random.random() < irregular:
            span = random.choice([2 * span, 3 * span, span + itemsize, span + 1])
        strides[dim] = -span if random.random() < irregular else span
        span *= max(shape[dim], 1)
        if not writable and random.random() < irregular / 2:
            strides[dim] = random.choice([0, 0, itemsize])
    random = for_details(random)
    return Placement(shape, tuple(strides), random.random() < 0.5, random.choice([0, 0, 0, 1, 4, 16, 40]))
