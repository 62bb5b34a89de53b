"""The time of an operation with its backward pass, over torch's time for the same result and gradient.

It uses only the public API, so it runs on any version. The two take turns, and each figure is a ratio of medians.
"Known" repeats one shape. "New" gives every call a shape that the process has not seen.
"""

import argparse
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

import restride


class Case(NamedTuple):
    """Two functions of a tensor with three dims, of which the last is even, and of an index into `indexed_dim`."""

    ours: Callable
    torchs: Callable
    indexed_dim: int = 0


CASES = {
    "rearrange a b c -> a c b": Case(
        lambda x, _: restride.rearrange(x, "a b c -> a c b"), lambda x, _: x.permute(0, 2, 1).contiguous()
    ),
    "rearrange a b (c p) -> p (b a) c": Case(
        lambda x, _: restride.rearrange(x, "a b (c p) -> p (b a) c", p=2),
        lambda x, _: x.unflatten(2, (-1, 2)).permute(3, 1, 0, 2).flatten(1, 2),
    ),
    "rearrange with a scale": Case(
        lambda x, _: restride.rearrange(x, "a b c -> a c b", scale=0.5),
        lambda x, _: x.permute(0, 2, 1).contiguous() * 0.5,
    ),
    "rearrange of a list": Case(
        lambda x, _: restride.rearrange([x, x, x], "n a b c -> a c n b"),
        lambda x, _: torch.stack([x, x, x]).permute(1, 3, 0, 2).contiguous(),
    ),
    **{
        f"index_select, dim {dim}": Case(
            lambda x, index, dim=dim: restride.index_select(x, dim, index),
            lambda x, index, dim=dim: torch.index_select(x, dim, index),
            dim,
        )
        for dim in range(3)
    },
    "flip": Case(lambda x, _: restride.flip(x, (0, 2)), lambda x, _: torch.flip(x, (0, 2))),
    "slice_copy": Case(
        lambda x, _: restride.slice_copy(x, 1, 1, None, 2), lambda x, _: torch.slice_copy(x, 1, 1, None, 2)
    ),
    "unfold_copy": Case(lambda x, _: restride.unfold_copy(x, 1, 2, 1), lambda x, _: torch.unfold_copy(x, 1, 2, 1)),
    "repeat": Case(
        lambda x, _: restride.repeat(x, "a b c -> (a 3) b c"),
        lambda x, _: x[:, None].expand(-1, 3, -1, -1).flatten(0, 1),
    ),
    "cat": Case(lambda x, _: restride.cat([x, x], 1), lambda x, _: torch.cat([x, x], 1)),
    "pad": Case(lambda x, _: restride.pad(x, (1, 2, 1, 0)), lambda x, _: F.pad(x, (1, 2, 1, 0))),
    "pad, reflecting": Case(
        lambda x, _: restride.pad(x, (1, 1, 1, 1), "reflect"), lambda x, _: F.pad(x, (1, 1, 1, 1), "reflect")
    ),
    "roll": Case(lambda x, _: restride.roll(x, (1, 1), (1, 2)), lambda x, _: torch.roll(x, (1, 1), (1, 2))),
}
# The least and the greatest extent of a dim, and the number of calls that are timed.
SIZES = {"small": (2, 16, 300), "medium": (24, 56, 100), "large": (100, 200, 9)}


def distinct_shapes(draw: random.Random, least: int, greatest: int, count: int) -> list[tuple[int, ...]]:
    extents = range(least, greatest + 1)
    shapes = itertools.product(extents, extents, extents[::2])
    return draw.sample(list(shapes), count)


def seconds(function: Callable, x: torch.Tensor, index: torch.Tensor, grad: torch.Tensor) -> float:
    start = time.perf_counter()
    torch.autograd.grad(function(x, index), x, grad)
    return time.perf_counter() - start


def ratio(case: Case, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> float:
    ours, torchs = [], []
    for turn, shape in enumerate(shapes):
        x, extent = torch.randn(shape, dtype=dtype, requires_grad=True), shape[case.indexed_dim]
        index = torch.randint(extent, (math.ceil(extent * 0.75),))
        grad = torch.randn_like(case.torchs(x, index))
        for times, function in [(ours, case.ours), (torchs, case.torchs)][:: 1 if turn % 2 else -1]:
            times.append(seconds(function, x, index, grad))
    return statistics.median(ours) / statistics.median(torchs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the cases whose names contain this")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.set_num_threads(options.threads)
    restride.set_num_threads(options.threads)
    draw, dtype = random.Random(options.seed), getattr(torch, options.dtype)

    table = Table("over torch's time", *(f"{size}, {age}" for size in SIZES for age in ("known", "new")))
    for name, case in CASES.items():
        if options.only in name:
            cells = []
            for least, greatest, count in SIZES.values():
                shapes = distinct_shapes(draw, least, greatest, 2 * count)
                # Other shapes of the same kind load the kernels first.
                ratio(case, shapes[count:], dtype)
                typical = sorted(shapes[count:], key=math.prod)[count // 2]
                cells += [ratio(case, [typical] * count, dtype), ratio(case, shapes[:count], dtype)]
            table.add_row(name, *(f"{cell:.2f}" for cell in cells))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
