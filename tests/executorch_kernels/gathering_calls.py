"""Calls of the operators that index, split, stack, repeat, pad with edges or cast, with torch's result for each."""

import itertools
import math
from random import Random

import torch
from executorch_kernels.calls import (
    DTYPES,
    EDGE_PADS,
    GATHERING,
    HUGE,
    NUMBERS,
    case,
    dim_order_copy,
    in_format,
    noise,
)
from executorch_kernels.programs import Case


class Draw:
    """The arguments of one random call. Operator and rank decide the dtype, which keeps the keys few."""

    def __init__(self, random, name):
        self.random, self.name = random, name
        self.rank = random.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 5])
        if name in EDGE_PADS:
            self.rank = int(name[-2]) + random.choice([1, 2])
        self.dtype = [*DTYPES, torch.complex128][(len(name) + self.rank) % 6]

    def rarely(self):
        return self.random.random() < 0.07

    def shape(self, rank):
        shape = [self.random.choice([0, *[1, 2, 3, 4, 5] * 6]) for _ in range(rank)]
        if shape:
            shape[self.random.randrange(rank)] = self.random.choice([1, 3, 8, self.random.randint(7, 70)])
        return shape

    def tensor(self, shape):
        return noise(shape, self.dtype, self.random.random() < 0.4, self.random.randrange(100))

    def dim(self, rank):
        return self.random.choice([rank + 1, -HUGE]) if self.rarely() else self.random.randint(-rank, max(rank - 1, 0))

    def index(self, shape, extent, negative=False):
        dtype = self.random.choice([torch.int32, torch.int64])
        entries = [self.random.randrange(-extent * negative, max(extent, 1)) for _ in range(math.prod(shape))]
        if entries and self.rarely():
            bad = [extent, -extent * negative - 1, torch.iinfo(dtype).max, torch.iinfo(dtype).min]
            entries[self.random.choice([0, -1])] = self.random.choice(bad)
        return noise(shape, dtype, self.random.random() < 0.4).copy_(torch.tensor(entries, dtype=dtype).view(shape))

    def indices(self, shape):
        """Integers, masks and gaps. A mask has one true element, or as many as the integers' last dim."""
        random, indices, dim = self.random, [], 0
        joint = [random.choice([1, 2, 3, 7]) for _ in range(random.choice([0, 1, 1, 2, 4]))]
        while dim < len(shape) and (dim == 0 or random.random() < 0.6):
            kind = random.choice(["integers", "integers", "mask", None, None])
            covered = shape[dim : dim + (random.randint(1, 4) if kind == "mask" else 1)]
            if kind == "mask":
                mask = torch.zeros(math.prod(covered), dtype=torch.bool)
                chosen = random.choice([1, *joint[-1:] * 4, len(mask) // 2])
                mask[random.sample(range(len(mask)), min(chosen, len(mask)))] = True
                indices.append(in_format(mask.view(covered), random.random() < 0.5))
            elif kind:
                own = [random.choice([extent, extent, 1]) for extent in joint[random.choice([0, 0, 1]) :]]
                indices.append(self.index(own, covered[0], negative=True))
            else:
                indices.append(None)
            dim += len(covered)
        return indices if any(index is not None for index in indices) else [self.index([2], shape[0], negative=True)]


def random_gathering_case(random, name):
    draw = Draw(random, name)
    rank, shape, result_rank = draw.rank, draw.shape(draw.rank), None
    dim = draw.dim(rank)
    along = dim % rank if rank else None
    # torch checks an index only if it reads through it.
    filled = [max(extent, 1) for extent in shape]
    match name:
        case "embedding":
            rows, width = random.randint(1, 9), random.choice([1, 2, 3, 5, 8, 40])
            arguments, result_rank = [draw.tensor([rows, width]), draw.index(shape, rows)], rank + 1
        case "index_select":
            sizes = random.choice([[], [1], [random.randint(0, 40)], [random.randint(2, 9)]])
            arguments = [draw.tensor(filled), dim, draw.index(sizes, filled[along] if rank else 1)]
        case "gather":
            sizes = [random.choice([extent, random.randint(1, extent)]) + draw.rarely() for extent in filled]
            if rank:
                sizes[along] = random.choice([0, 1, 2, 5, 5, 30])
            arguments = [draw.tensor(filled), dim, draw.index(sizes, filled[along] if rank else 1)]
        case "index":
            filled = filled or [4]
            indices = draw.indices(filled)
            masks = [index.dim() for index in indices if index is not None and index.dtype == torch.bool]
            integers = [index.dim() for index in indices if index is not None and index.dtype != torch.bool]
            result_rank = len(filled) - sum(masks) - len(integers) + max([*integers, bool(masks)])
            arguments = [draw.tensor(filled), indices]
        case "split_with_sizes_copy":
            extent = shape[along] if rank else 1
            cuts = [0, *sorted(random.randint(0, extent) for _ in range(random.randrange(5))), extent]
            sizes = [stop - start for start, stop in itertools.pairwise(cuts)]
            sizes[-1] += random.choice([1, -1, -HUGE]) * draw.rarely()
            arguments = [draw.tensor(shape), sizes, dim]
        case "stack":
            inputs = [draw.tensor(shape) for _ in range(random.randint(1, 5))]
            inputs += [draw.tensor([*shape[:-1], 71])] * draw.rarely()
            arguments = [inputs, draw.dim(rank + 1)]
        case "repeat":
            count = max(rank + random.choice([0, 0, 0, 1, 2]) - draw.rarely(), 0)
            arguments = [draw.tensor(shape), [random.choice([0, *[1, 1, 2, 3] * 9]) for _ in range(count)]]
        case _:
            pad = []
            for extent in filled[::-1][: int(name[-2])]:
                before, after = (random.randint(-1, extent - 1) + 3 * draw.rarely() for _ in range(2))
                # torch refuses a dim that is cut to nothing.
                pad += [before, after + (extent + before + after == 0)]
            arguments = [draw.tensor(filled), pad]
    return case(name, *arguments, channels_last=random.random() < 0.3, rank=result_rank)


def random_gathering_cases(seed, count):
    random, names = Random(seed), [*GATHERING, "index", "index"]
    return [random_gathering_case(random, names[index % len(names)]) for index in range(count)]


def cast_cases():
    """Every pair of dtypes, the values that round, and each way in which a cast can reorder."""

    def cast(source, dtype, channels_last=False):
        return dim_order_copy("_to_dim_order_copy", source, channels_last, dtype)

    ramp = torch.arange(-150, 151, dtype=torch.float64).view(7, 43) * 0.7
    limits = [0.0, -0.0, 1e-7, 6e-8, 1e-40, 65519, 65520, 1 + 2**-8, 1 + 2**-11, 1 + 3 * 2**-8, 3.4e38, -math.inf]
    shapes = [(2, 3, 17, 19), (2, 200, 3, 2), (1, 130, 1, 140), (2, 3, 0, 4)]
    images = [noise(shape, torch.uint8, last) for shape in shapes for last in (False, True)]
    pieces = [piece.contiguous().half() for piece in ramp.float().split([1, 0, 20, 22], 1)]
    return [
        *(cast(ramp.to(source), result) for source, result in itertools.permutations(NUMBERS, 2)),
        *(cast(torch.tensor([limits * 3]), dtype) for dtype in (torch.half, torch.bfloat16, torch.bool)),
        *(cast(noise((5, 9), torch.int64), dtype) for dtype in (torch.float32, torch.int16, torch.uint8)),
        *(cast(image, torch.float32, last) for image in images for last in (False, True)),
        cast(torch.tensor(3), torch.float32),
        case("stack", [ramp.float(), ramp.long(), ramp > 0, ramp.half()], 2),
        Case("aten::stack.out", ([ramp.float()], 0), ramp[None].long(), fails=True),
        Case("aten::split_with_sizes_copy.out", (ramp.float(), [1, 0, 20, 22], 1), pieces),
        Case("aten::split_with_sizes_copy.out", (ramp.float(), [43], 1), [ramp.to(torch.complex64)], fails=True),
    ]


def chosen_gathering_cases():
    """Several turns, the most dims, empty tensors, and what the portable kernels accept and torch does not."""
    matrix, long = noise((4, 6), torch.float32), noise((3000, 12), torch.float32)
    pair, none, zero = torch.tensor([1, 0]), torch.empty(0, dtype=torch.int64), torch.tensor(0)
    mask = torch.tensor([0, 7, 0, 255], dtype=torch.uint8)
    return [
        case("split_with_sizes_copy", long, [1, 2, 0, 9], 1),
        case("stack", [long, long.flip(0), long.flip(1)], 1),
        case("repeat", noise((2,) * 10, torch.uint8), [2] * 10),
        case("repeat", noise((3,), torch.uint8), [70, 301]),
        case("repeat", matrix, [-1, 1]),
        case("repeat", matrix, [2**31 - 1, 2**31 - 1]),
        case("repeat", matrix, [HUGE, 1]),
        case("index", long, [long[:, 0].view(torch.int32) > 0]),
        case("index", noise((2,) * 16, torch.uint8), [pair] * 16),
        case("index", matrix, [pair, pair, pair], rank=1),
        case("index", matrix, [pair, torch.tensor([1, 2, 3])], rank=1),
        case("index", matrix, [pair.float()]),
        case("index", matrix, [torch.ones(5, dtype=torch.bool)]),
        case("index", matrix, [none, none]),
        case("index", matrix, [None, torch.zeros(6, dtype=torch.bool)]),
        case("index", torch.empty(0, 6), [None, pair]),
        case("index", torch.empty(0, 6), [pair]),
        Case("aten::index.Tensor_out", (matrix, [mask]), matrix[mask.bool()]),
        Case("aten::index.Tensor_out", (matrix, [None, None]), matrix),
        Case("aten::index.Tensor_out", (matrix, []), matrix),
        case("embedding", torch.empty(4, 0), pair),
        case("embedding", torch.empty(0, 4), none),
        case("embedding", torch.empty(0, 4), pair),
        case("embedding", noise((2, 3, 4), torch.float32), pair, rank=2),
        Case("aten::embedding.out", (long, pair.repeat(9), -1, False, False), matrix, fails=True),
        case("index_select", torch.empty(0, 6), 1, pair),
        case("index_select", matrix, 0, pair[None]),
        case("gather", matrix, 1, none),
        case("gather", matrix, 1, pair, rank=1),
        case("gather", torch.tensor(2.5), 0, zero.repeat(3)),
        case("gather", torch.arange(3.0), 0, zero + 2),
        case("reflection_pad1d", matrix, [-7, 5]),
        case("replication_pad1d", matrix, [9, -8]),
        case("replication_pad2d", matrix[None], [-8, 9, 7, -6]),
        Case("aten::replication_pad1d.out", (matrix, [HUGE, HUGE]), matrix, fails=True),
        case("replication_pad1d", matrix, [1]),
        case("replication_pad1d", torch.empty(4, 0), [1, 1]),
        case("reflection_pad2d", matrix, [1, 1, 1, 1]),
        case("reflection_pad2d", torch.empty(0, 2, 3, 3), [1, 1, 1, 1]),
        Case("aten::reflection_pad1d.out", (matrix, [-2, -4]), torch.empty(4, 0)),
        Case("aten::replication_pad1d.out", (torch.empty(0, 3), [1, 1]), torch.empty(0, 5)),
    ]
