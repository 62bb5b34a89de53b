"""Random padding, rolling, repeating and collating, with answers from torch and einops run on indices."""

import einops
import numpy as np
import torch

import restride

from support.guarded import assert_same_bits, bits
from support.operations import random_operation
from support.strategies import ITEMSIZES, random_placement, random_shape


def torch_pad(tensor, pad, mode):
    """One dim at a time, because torch pads only a few ranks in the other modes. The constant is -1."""
    if mode == "constant":
        return torch.nn.functional.pad(tensor, pad, value=-1)
    for from_end, pair in enumerate(zip(pad[::2], pad[1::2]), start=1):
        rows = tensor.movedim(-from_end, -1)
        padded = torch.nn.functional.pad(rows.reshape(1, -1, rows.shape[-1]).double(), pair, mode).long()
        tensor = padded.reshape(*rows.shape[:-1], padded.shape[-1]).movedim(-1, -from_end)
    return tensor


def _pad(random, shape):
    mode, pad = random.choice(["constant", "reflect", "replicate", "circular"]), []
    for extent in shape[::-1][: random.randint(0, 3)]:
        most = (extent - 1) // (2 if mode == "circular" else 1) if mode in ("reflect", "circular") else 20
        pad += [random.choice([0, random.randint(-((extent - 1) // 2), min(most, 70))]) for _ in range(2)]
    return [shape], lambda x, **options: restride.pad(x[0], pad, mode, **options), lambda x: torch_pad(x[0], pad, mode)


def _numpy_pad(random, shape):
    mode = random.choice(["edge", "wrap", "symmetric", "reflect"])
    chosen = random.sample(range(len(shape)), min(len(shape), 2))
    pad = [[random.randint(0, min(3 * n, 12)) * (dim in chosen) for _ in range(2)] for dim, n in enumerate(shape)]
    return (
        [shape],
        lambda x, **options: restride.pad(x[0], pad, mode, **options),
        lambda x: torch.from_numpy(np.pad(x[0].numpy(), pad, mode)) if shape else x[0],
    )


def _roll(random, shape):
    dims = [random.randrange(-len(shape), len(shape)) for _ in range(random.randint(0, 3) if shape else 0)]
    shifts = [random.randint(-300, 300) for _ in dims or [0]]
    return [shape], lambda x, **options: restride.roll(x[0], shifts, dims, **options), lambda x: x[0].roll(shifts, dims)


def _pattern_on_a_list(random, shape):
    count, name = random.choice([1, 2, 4, 6]), random.choice(["rearrange", "repeat"])
    _, (pattern,), lengths = random_operation(random, (count, *shape), "rearrange")
    if name == "repeat":
        left, right = pattern.split("->")
        words = right.replace("(", " ( ").replace(")", " ) ").split()
        words.insert(random.randint(0, len(words)), random.choice(["2", "3", "new"]))
        pattern, lengths = f"{left}-> {' '.join(words)}", lengths | ({"new": 2} if "new" in words else {})
    shapes, chosen = ([shape] * count, slice(None)) if random.random() < 0.7 else ([(count, *shape)], 0)
    return (
        shapes,
        lambda x, **options: getattr(restride, name)(x[chosen], pattern, **lengths, **options),
        lambda x: getattr(einops, name)(x[chosen], pattern, **lengths),
    )


def _collate(random, shape):
    shapes = [
        tuple(random.choice([extent, random.randint(0, extent)]) for extent in shape)
        for _ in range(random.randint(1, 4))
    ]
    pattern = random.choice([None, "... a -> a ...", "a ... -> (... a)"]) if shape else None

    def reference(tensors):
        items = [einops.rearrange(x, pattern) if pattern else x for x in tensors]
        result = torch.full((len(items), *(size or np.max([x.shape for x in items], 0).astype(int))), -1)
        for slot, item in zip(result, items):
            slot[tuple(map(slice, item.shape))] = item
        return result

    size = tuple(extent + 3 for extent in shape) if not pattern and random.random() < 0.5 else None
    return shapes, lambda x, **options: restride.collate(x, pattern, size=size, **options), reference


KINDS = {"pad": _pad, "numpy_pad": _numpy_pad, "roll": _roll, "pattern": _pattern_on_a_list, "collate": _collate}


def random_assembly(random, kind, size=4000):
    """The inputs' shapes, restride's call on a list of arrays, and a function that gives the expected result."""
    shape = tuple(extent or 1 for extent in random_shape(random, size)[:6])
    shapes, call, reference = KINDS[kind](random, shape)

    def expected(inputs):
        starts = np.cumsum([0, *(array.size for array in inputs)])
        indices = [torch.arange(start, start + array.size).reshape(array.shape) for start, array in zip(starts, inputs)]
        elements = np.concatenate([bits(array).reshape(-1) for array in (*inputs, np.zeros(1, inputs[0].dtype))])
        places = reference(indices).contiguous().numpy()
        return elements[places.reshape(-1)].reshape(places.shape).view(inputs[0].dtype)

    return shapes, call, expected


def check_random_assembly(random, kind):
    (shapes, call, expect), dtype = random_assembly(random, kind), np.dtype(f"V{random.choice(ITEMSIZES)}")
    inputs = [random_placement(random, shape, dtype.itemsize).build(dtype, at)[0] for at, shape in enumerate(shapes)]
    expected = expect(inputs)
    assert_same_bits(call(inputs), expected)
    placement = random_placement(random, expected.shape, dtype.itemsize, writable=True)
    (out, memory), (model, model_memory) = placement.build(dtype, 9), placement.build(dtype, 9)
    np.copyto(model, expected)
    assert call(inputs, out=out) is out and np.array_equal(memory, model_memory)
