"""Calls of each operator, good and bad, with torch's result for each."""

import math
from random import Random

import torch
from executorch_kernels.programs import Case
from torch.utils._pytree import tree_map

from support.guarded import guarded_bytes

DTYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64]
HUGE = 2**63 - 1
NAMES = {
    "permute_copy": "out",
    "transpose_copy": "int_out",
    "t_copy": "out",
    "select_copy": "int_out",
    "slice_copy": "Tensor_out",
    "narrow_copy": "out",
    "flip": "out",
    "expand_copy": "out",
    "cat": "out",
    "constant_pad_nd": "out",
    "pixel_shuffle": "out",
    "pixel_unshuffle": "out",
}
EDGE_PADS = [f"{edge}_pad{dims}d" for edge in ("reflection", "replication") for dims in (1, 2, 3)]
# The operators that read through an index, or whose result has several parts.
GATHERING = {
    "index": "Tensor_out",
    **dict.fromkeys(["embedding", "gather", "index_select", "split_with_sizes_copy", "repeat", "stack"], "out"),
    **dict.fromkeys(EDGE_PADS, "out"),
}
NUMBERS = [*DTYPES, torch.int8, torch.int16, torch.int32, torch.float16, torch.float64]


def noise(shape, dtype, channels_last=False, seed=0):
    """Against a guard page. The runtime reads it in place."""
    count = math.prod(shape)
    if not count:
        return torch.empty(shape, dtype=dtype)
    memory = torch.from_numpy(guarded_bytes(count * dtype.itemsize, at_end=seed % 2))
    memory.random_(0, 2 if dtype == torch.bool else 256, generator=torch.Generator().manual_seed(seed))
    if channels_last and len(shape) == 4:
        return memory.view(dtype).view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
    return memory.view(dtype).view(shape)


def in_format(tensor, channels_last):
    last = channels_last and tensor.dim() == 4
    return tensor.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def torchs(name, source, *arguments):
    operator = getattr(torch.ops.aten, name)
    if name in (*EDGE_PADS, "gather"):
        # torch pads only some dtypes, and its gather can change the bits of a NaN. So it moves the elements' positions.
        return source.flatten()[operator(torch.arange(source.numel()).view(source.shape), *arguments)]
    return operator(source, *arguments)


def case(name, *arguments, channels_last=False, rank=None):
    """`rank` is the result's, for a call that may fail and whose result has another rank than its input."""
    operator = f"aten::{name}.{(NAMES | GATHERING)[name]}"
    boxed = (*arguments, *{"expand_copy": [False], "gather": [False], "embedding": [-1, False, False]}.get(name, []))
    try:
        result = torchs(name, *arguments)
        return Case(operator, boxed, tree_map(lambda piece: in_format(piece, channels_last), result))
    except (RuntimeError, IndexError, ValueError):
        # An out that is large enough, and of the right rank, so that only the arguments can be at fault.
        source = arguments[0][0] if name in ("cat", "stack") else arguments[0]
        if name in ("expand_copy", "repeat"):
            rank = len(arguments[1])
        elif rank is None:
            rank = max(source.dim() + {"select_copy": -1, "stack": 1}.get(name, 0), 0)
        side = min(2 * max(source.shape, default=0) + 4, int(1e5 ** (1 / max(rank, 1))))
        out = torch.empty((side,) * rank, dtype=source.dtype)
        return Case(operator, boxed, [out] * len(arguments[1]) if name == "split_with_sizes_copy" else out, fails=True)


def dim_order_copy(name, source, channels_last, dtype=None):
    result = in_format(source.to(dtype or source.dtype), channels_last)
    order = [0, 2, 3, 1] if not result.is_contiguous() else list(range(source.dim()))
    return Case(f"dim_order_ops::{name}.out", (source, False, order), result)


def random_case(random, name):
    rank = random.choice([0, 1, 2, 2, 3, 3, 4, 4, 4, 5])
    rank = {"t_copy": min(rank, 3), "pixel_shuffle": max(rank, 2), "pixel_unshuffle": max(rank, 2)}.get(name, rank)
    shape = [random.choice([0, *[1, 2, 3, 4, 5, 6] * 4]) for _ in range(rank)]
    for dim in random.sample(range(rank), min(rank, 2)):
        shape[dim] = random.choice([shape[dim], 12, 36, random.randint(7, 70)])
    dtype = random.choice(DTYPES)

    def tensor(shape, dtype=dtype):
        return noise(shape, dtype, random.random() < 0.4, random.randrange(100))

    def dim():
        return (
            random.choice([rank, -rank - 1, -HUGE])
            if random.random() < 0.06
            else random.randint(-rank, max(rank - 1, 0))
        )

    def index():
        return random.choice([0, 1, -1, random.randint(-8, 8), random.randint(-40, 40), random.choice([HUGE, -HUGE])])

    source = tensor(shape)
    match name:
        case "permute_copy":
            dims = [at - rank * random.randrange(2) for at in random.sample(range(rank), rank)]
            arguments = [dims if random.random() < 0.9 else [dim() for _ in range(rank)]]
        case "transpose_copy":
            arguments = [dim(), dim()]
        case "select_copy":
            arguments = [dim(), index()]
        case "slice_copy":
            bounds = [random.choice([None, index()]) for _ in range(2)]
            arguments = [dim(), *bounds, random.choice([1, 1, 1, 2, 2, 3, 4, 7, 0, -1, 2**40])]
        case "narrow_copy":
            arguments = [dim(), random.randint(-3, 3), random.randint(-1, 4)]
        case "flip":
            arguments = [[dim() for _ in range(random.randint(0, 2))]]
        case "expand_copy":
            source = tensor([random.choice([extent, 1]) for extent in shape])
            sizes = [random.choice([extent] * 16 + [-1, -1, -2, 3]) for extent in shape]
            arguments = [[random.choice([0, 1, 2, 2, 3, -1]) for _ in range(random.choice([0, 0, 1]))] + sizes]
        case "cat":
            arguments = [joined := dim()]
            resized = (
                [random.choice([0, 1, 2, 9, e]) if at == joined % rank else e for at, e in enumerate(shape)]
                for _ in range(4)
            )
            source = [source, *map(tensor, list(resized)[: random.randrange(5)]), *[tensor([0])] * random.randrange(2)]
        case "constant_pad_nd":
            pad = [random.choice([0, 0, 1, 1, 2, 9, -1, -3]) for _ in range(2 * random.randint(0, rank))]
            arguments = [pad, random.choice([0, 1, True, 2.5, 7, 7, 300, -1e300, -math.inf])]
        case "pixel_shuffle" | "pixel_unshuffle":
            arguments = [factor := random.choice([0, 1, 2, 2, 2, 3, 4])]
            scales = [factor**2, 1, 1] if name == "pixel_shuffle" else [1, factor, factor]
            # torch's pixel_unshuffle gives an empty input back unchanged, where the exported graph changes its shape.
            shape = [extent or int(name == "pixel_unshuffle") for extent in shape]
            source = tensor(shape)
            if rank >= 3 and factor and random.random() < 0.9:
                source = tensor(shape[:-3] + [min(extent, 20) * scale for extent, scale in zip(shape[-3:], scales)])
        case "t_copy":
            arguments = []
        case _:
            return dim_order_copy(name, source, random.random() < 0.5)
    return case(name, source, *arguments, channels_last=random.random() < 0.3)


def random_cases(seed, count):
    random, names = Random(seed), [*NAMES, "_to_dim_order_copy", "_clone_dim_order"]
    return [random_case(random, names[index % len(names)]) for index in range(count)]


def chosen_cases():
    """What the random ones miss: several turns or threads, inputs of other dtypes, and the most dims."""
    image, ramp = noise((2, 5, 90, 70), torch.float32), torch.arange(-60, 60).reshape(4, 30)
    order = list(range(0, 16, 2)) + list(range(1, 16, 2))
    return [
        *(case("constant_pad_nd", image, [1, 2, 3, -4], 0.5, channels_last=last) for last in (False, True)),
        *(case("cat", [image, image[..., :3].contiguous(), image], -1, channels_last=last) for last in (False, True)),
        case("cat", [image, noise(image.shape, torch.float32, True)], 1, channels_last=True),
        case("cat", [ramp.float() / 3, ramp, ramp > 0, ramp.to(torch.bfloat16), ramp.to(torch.int8)], 1),
        case("permute_copy", noise((3, 170, 190), torch.float32), [2, 1, 0]),
        case("cat", [ramp, ramp.to(torch.uint8)], 0),
        case("cat", [ramp, ramp[:3].contiguous()], 1),
        case("cat", [torch.empty(0, 3), torch.empty(0, 4)], 1),
        Case("aten::cat.out", ([ramp.float()], 0), ramp, fails=True),
        Case("aten::cat.out", ([ramp.float(), ramp.to(torch.uint16)], 0), torch.empty(8, 30), fails=True),
        Case("aten::permute_copy.out", (ramp, [1, 0]), ramp[:2].contiguous(), fails=True),
        case("constant_pad_nd", ramp, [1], 0),
        case("constant_pad_nd", ramp.to(torch.bfloat16), [1, 1], -1e300),
        case("constant_pad_nd", ramp, [HUGE, HUGE], 0),
        case(
            "expand_copy",
            ramp[:1, :1].contiguous(),
            [2**31 - 1, 2**31 - 1, 2**31 - 1],
        ),
        case("permute_copy", noise((2,) * 15 + (1,), torch.float32), order),
        case("pixel_shuffle", noise((1,) * 12 + (2, 8, 3, 9), torch.float32), 2),
    ]
