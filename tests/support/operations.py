"""Random operations with an independent answer, for every backend to run.

torch and einops are asked where each element goes, by running them on indices. So any dtype can be checked.
"""

import math
from typing import NamedTuple

import einops
import ml_dtypes  # noqa: F401  (registers bfloat16's name)
import numpy as np
import pytest
import torch

import restride

from support.cases import outside_cases
from support.guarded import assert_same_bits, bits

REFUSALS = (ValueError, IndexError, TypeError)
NAMES = (
    *("contiguous", "permute_copy", "select_copy", "slice_copy", "transpose_copy", "narrow_copy", "expand_copy"),
    *("unfold_copy", "diagonal_copy", "flip", "pixel_shuffle", "pixel_unshuffle", "rearrange"),
)


class Operation(NamedTuple):
    name: str
    args: tuple
    kwargs: dict

    def __call__(self, input, **options):
        return getattr(restride, self.name)(input, *self.args, **self.kwargs, **options)

    def reference(self, tensor):
        """The same operation on a torch tensor, by torch or einops."""
        if self.name == "rearrange":
            return einops.rearrange(tensor, *self.args, **self.kwargs)
        if self.name == "pixel_unshuffle" and tensor.numel() == 0:
            # torch checks the arguments of an empty tensor, but then leaves its shape unchanged.
            torch.pixel_unshuffle(tensor, *self.args)
            (*batch, channels, height, width), (factor,) = tensor.shape, self.args
            return tensor.reshape(*batch, channels * factor**2, height // factor, width // factor)
        return tensor.clone() if self.name == "contiguous" else getattr(torch, self.name)(tensor, *self.args)

    def expected(self, array):
        """The result for a NumPy array, or None if the reference refuses the arguments."""
        try:
            indices = self.reference(torch.arange(array.size).reshape(array.shape)).contiguous().numpy()
        except (RuntimeError, IndexError, ZeroDivisionError):
            return None
        return bits(array).reshape(-1)[indices.reshape(-1)].reshape(indices.shape).view(array.dtype)


def random_operation(random, shape, name=None):
    """Mostly valid for `shape`, and now and then just out of range."""
    name, rank = name or random.choice(NAMES), len(shape)

    def near(low, high):
        return (
            random.randint(low, high) if low <= high and random.random() < 0.95 else random.choice([low - 1, high + 1])
        )

    def any_dim():
        return near(-max(rank, 1), max(rank, 1) - 1)

    def signed(dims):
        return [dim - rank * random.randint(0, 1) for dim in dims]

    dim = any_dim()
    extent = shape[dim] if -rank <= dim < rank else 1
    bound = random.choice([None, None, 2**63 - 1, *(random.randint(-extent - 2, extent + 2) for _ in range(5))])
    start = near(-extent, extent)
    arguments = {
        "contiguous": lambda: (),
        "permute_copy": lambda: (signed(random.sample(range(rank), rank)),),
        "select_copy": lambda: (dim, near(-extent, extent - 1)),
        "slice_copy": lambda: (dim, random.choice([None, start]), bound, near(1, 3)),
        "transpose_copy": lambda: (dim, any_dim()),
        "narrow_copy": lambda: (dim, start, near(0, -start if start < 0 else extent - start)),
        "expand_copy": lambda: (
            [near(1, 3)] * random.randint(0, 1)
            + [random.choice([-1, size, near(1, 5) if size == 1 else size]) for size in shape],
        ),
        "unfold_copy": lambda: (dim, max(0, near(0, min(extent, 5))), near(1, 4)),
        "diagonal_copy": lambda: (random.randint(-3, 3), dim, any_dim()),
        "flip": lambda: (signed(random.sample(range(rank), random.randint(0, rank))),),
        "pixel_shuffle": lambda: (random.choice([1, 2, 2, 3]),),
        "pixel_unshuffle": lambda: (random.choice([1, 2, 2, 3]),),
    }
    return _random_rearrange(random, shape) if name == "rearrange" else Operation(name, arguments[name](), {})


def shape_for(random, name, shape):
    """`shape`, changed so that the pixel shuffles usually accept it."""
    if not name.startswith("pixel") or 0 in shape:
        return shape
    *batch, channels, height, width = (1, 1, 1, *shape)[-max(len(shape), 3) :]
    factor = random.choice([2, 2, 3])
    if name == "pixel_shuffle":
        return (*batch, math.ceil(channels / factor**2) * factor**2, height, width)
    return (*batch, channels, math.ceil(height / factor) * factor, math.ceil(width / factor) * factor)


def _random_rearrange(random, shape):
    left, axes, lengths = [], [], {}
    first = random.randint(0, len(shape))
    hidden = range(first, random.randint(first, len(shape))) if random.random() < 0.3 else None
    for dim, extent in enumerate([*shape, None]):
        if hidden is not None and dim == hidden.start:
            left.append("...")
            axes.append("...")
        if extent is None or (hidden and dim in hidden):
            continue
        if extent == 1 and random.random() < 0.5:
            left.append(random.choice(["1", "()"]))
            continue
        names = [f"a{dim}"]
        if extent and random.random() < 0.4:
            lengths[f"b{dim}"] = random.choice([size for size in range(1, extent + 1) if extent % size == 0])
            names = random.sample([*names, f"b{dim}"], 2)
        left.append(f"({' '.join(names)})" if len(names) > 1 else names[0])
        axes += names
    random.shuffle(axes)
    right = ["1"] * (random.random() < 0.2)
    while axes:
        count = random.choice([1, 1, 2, 3])
        right.append(axes[0] if count == 1 else f"({' '.join(axes[:count])})")
        axes = axes[count:]
    return Operation("rearrange", (f"{' '.join(left)} -> {' '.join(right)}",), lengths)


def check_operation(operation, array, run=None):
    """`run(operation, array)` gives a backend's result as a NumPy array. By default it is the CPU's."""
    run, expected = run or (lambda operation, array: operation(array)), operation.expected(array)
    if expected is None:
        with pytest.raises(REFUSALS):
            run(operation, array)
    else:
        assert_same_bits(run(operation, array), expected)


def view_op_cases():
    """Each outside case as an operation, its input, and its result's shape: None if it must be refused."""
    for case in outside_cases("view_ops"):
        array = np.random.default_rng(0).uniform(0, 120, case["shape"]).astype(case["dtype"])
        yield Operation(case["op"], tuple(case["args"]), {}), array, None if case["error"] else tuple(case["out_shape"])


def check_view_op_cases(run=None):
    for operation, array, shape in view_op_cases():
        assert getattr(operation.expected(array), "shape", None) == shape
        check_operation(operation, array, run)
