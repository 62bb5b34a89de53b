"""Random layouts, and their offsets by brute force."""

import itertools
import random

from restride.layout.core import Layout, flatten, from_modes, modes


def offsets(layout):
    extents, strides = list(flatten(layout.shape))[::-1], list(flatten(layout.stride))[::-1]
    return [sum(map(int.__mul__, digits, strides)) for digits in itertools.product(*map(range, extents))]


def theirs(layout):
    """The same layout in the package tensor-layouts."""
    import tensor_layouts

    return tensor_layouts.Layout(layout.shape, layout.stride)


def assert_agree(ours, their_result):
    """In each mode. Their notation differs in dims of size 1 and in tuples of one entry."""
    converted = Layout(their_result.shape, their_result.stride)
    assert list(map(offsets, modes(ours))) == list(map(offsets, modes(converted)))


def random_layout(generator, max_leaves=4, extents=(1, 2, 2, 2, 3, 4, 4, 5, 6), negative=False):
    shape = [generator.choice(extents) for _ in range(generator.randint(1, max_leaves))]
    if generator.random() < 0.5:
        stride = [generator.choice([0, 1, 1, 2, 2, 3, 4, 5, 6, 8, 12]) for _ in shape]
    else:
        stride, step = [0] * len(shape), 1
        for dim in generator.sample(range(len(shape)), len(shape)):
            stride[dim] = step = step * generator.choice([1, 1, 1, 2, 3])
            step *= shape[dim]
    parts = [Layout(n, -d if negative and generator.random() < 0.15 else d) for n, d in zip(shape, stride)]
    if len(parts) > 2 and generator.random() < 0.5:
        start = generator.randrange(len(parts) - 1)
        parts[start : start + 2] = [from_modes(parts[start : start + 2])]
    return parts[0] if len(parts) == 1 else from_modes(parts)


def random_layouts(count, **options):
    generator = random.Random(count)
    return [random_layout(generator, **options) for _ in range(count)]
