"""The native path against the Python engine: for every operation, the same bits or the same refusal."""

import contextlib
import math
from random import Random

import ml_dtypes
import numpy as np
import pytest
import torch

import restride
from restride.runtime.native.run_parts import add_repeat_cache

from support.assemblies import KINDS, random_assembly
from support.configure import configured, python_engine
from support.guarded import bits
from support.indexed import random_index, random_indexing
from support.operations import NAMES, REFUSALS, random_operation, shape_for
from support.strategies import random_placement, random_shape

SEEDS = 120
DTYPES = ["u1", "i2", "f4", "f4", "f8", "c8", ">i4", "V3", ml_dtypes.bfloat16]
SCALED = ("contiguous", "permute_copy", "rearrange", "index_select", *KINDS)


class Arrays:
    """The arrays of one call. Two of these with one seed hold the same bits, in the same overlaps."""

    def __init__(self, seed):
        self.random, self.memories, self.made = Random(seed), [], []
        self.dtype, self.as_tensors = self.random.choice(DTYPES), self.random.random() < 0.15

    def new(self, shape, dtype=None, writable=False):
        """Now and then one of the wrong shape, dtype or kind, or one in the memory of an earlier array."""
        random, dtype = self.random, np.dtype(dtype or self.dtype)
        if random.random() < 0.03:
            shape = random.choice([(*shape, 2), shape[1:], tuple(extent + 1 for extent in shape)])
        dtype = np.dtype(random.choice(DTYPES)) if random.random() < 0.05 else dtype
        placement = random_placement(random, shape, dtype.itemsize, writable and random.random() < 0.97)
        array, memory = placement.build(dtype, len(self.memories))
        larger = [earlier for earlier in self.memories if earlier.size >= memory.size]
        if larger and array.size and random.random() < 0.3:
            shared, offset = random.choice(larger), array.ctypes.data - memory.ctypes.data
            start = random.randint(0, shared.size - memory.size)
            array = np.ndarray(shape, dtype, shared, start + offset, array.strides)
        elif dtype.kind in "fc" or dtype == ml_dtypes.bfloat16:
            # Which NaN a sum of two gives depends on the kernel.
            memory &= 0xBF
        self.memories.append(memory)
        array.flags.writeable = random.random() > 0.02
        if self.as_tensors and array.flags.writeable and array.flags.aligned:
            with contextlib.suppress(TypeError, ValueError):
                return torch.from_numpy(array)
        return array

    def options(self, name, shape):
        """`shape` is the result's."""
        random, options = self.random, {}
        if random.random() < 0.3:
            options["dtype"] = random.choice(DTYPES)
        if name in SCALED and random.random() < 0.25:
            options["dtype"] = random.choice(["f4", "f8", "u1"])
            options[random.choice(["scale", "bias"])] = self.factor(shape)
        if random.random() < 0.6:
            options["out"] = self.new(shape, options.get("dtype"), writable=True)
        return options

    def factor(self, shape):
        random = self.random
        extents = [random.choice([1, extent]) for extent in shape[random.randint(0, len(shape)) :]]
        values = np.arange(1, 1 + math.prod(extents), dtype=random.choice(["f4", "f8", "i4"])).reshape(extents)
        wrong = np.broadcast_to(np.float32(2), [extent + 1 for extent in shape])
        return random.choice(
            [0.5, values, values, np.broadcast_to(values, shape), np.broadcast_to(values, shape), wrong]
        )


def view_call(arrays, name):
    shape = shape_for(arrays.random, name, random_shape(arrays.random, 1500))
    operation = random_operation(arrays.random, shape, name)
    expected, input = operation.expected(np.zeros(shape, "u1")), arrays.new(shape)
    return operation(input, **arrays.options(name, shape if expected is None else expected.shape))


def assembly_call(arrays, name):
    shapes, call, expect = random_assembly(arrays.random, name, 600)
    inputs = [arrays.new(shape) for shape in shapes]
    return call(inputs, **arrays.options(name, expect([np.zeros(shape, "u1") for shape in shapes]).shape))


def join_call(arrays, name):
    random, shape = arrays.random, random_shape(arrays.random, 800) or (3,)
    dim, count = random.choice([-1, random.randint(-len(shape), len(shape) - 1)]), random.randint(1, 6)
    extents = [random.choice([shape[dim], shape[dim], 0, 1]) if name == "cat" else shape[dim] for _ in range(count)]
    shapes = [tuple(extent if at == dim % len(shape) else old for at, old in enumerate(shape)) for extent in extents]
    joined = (np.concatenate if name == "cat" else np.stack)([np.zeros(shape, "u1") for shape in shapes], dim)
    inputs, dim = [arrays.new(shape) for shape in shapes], dim + 9 * (random.random() < 0.03)
    return getattr(restride, name)(inputs, dim, **arrays.options(name, joined.shape))


def pairs_call(arrays, name):
    random, dsts, srcs = arrays.random, [], []
    for _ in range(1 if name == "copyto" else random.randint(1, 4)):
        shape = random_shape(random, 1500)
        dsts.append(arrays.new(shape, random.choice([None, None, random.choice(DTYPES)]), writable=True))
        srcs.append(arrays.new(tuple(random.choice([1, extent, extent]) for extent in shape[random.randint(0, 1) :])))
    return restride.copyto(*dsts, *srcs) if name == "copyto" else restride.copyto_many(dsts, srcs)


def indexed_call(arrays, name):
    random = arrays.random
    shape, dims, place, extent, count = random_indexing(random, 1500)
    index, whole = random_index(random, count, extent + (random.random() < 0.05)), arrays.new(shape, writable=True)
    copied = [size for dim, size in enumerate(shape) if dim not in dims]
    copied.insert(place, count)
    if name == "index_select":
        return restride.index_select(whole, dims, index, **arrays.options(name, tuple(copied)))
    options = {
        "ignore_index": random.choice([None, -1, 0]),
        "scale": random.choice([None] * 5 + [arrays.factor(copied)]),
    }
    if random.random() < 0.5:
        return restride.index_copyto(whole, dims, index, arrays.new(tuple(copied)), **options)
    source = random.choice([whole, arrays.new(shape)])
    return restride.index_copyto(whole, dims, index, source, src_index=random_index(random, count, extent), **options)


CALLS = {
    **dict.fromkeys(NAMES, view_call),
    **dict.fromkeys(KINDS, assembly_call),
    **dict.fromkeys(["cat", "stack"], join_call),
    **dict.fromkeys(["copyto", "copyto_many"], pairs_call),
    **dict.fromkeys(["index_select", "index_copyto"], indexed_call),
}


def outcome(name, seed):
    """What the call gives or raises, and all the memory of its arrays afterwards."""
    arrays = Arrays(f"{name} {seed}")
    try:
        result = CALLS[name](arrays, name)
    except REFUSALS as error:
        return "refused", type(error), [memory.tobytes() for memory in arrays.memories]
    if isinstance(result, torch.Tensor):
        result = "tensor", result.shape, result.dtype, result.flatten().clone().view(torch.uint8).numpy().tobytes()
    elif result is not None:
        result = type(result), result.shape, result.dtype, bits(result).tobytes()
    return "done", result, [memory.tobytes() for memory in arrays.memories]


@pytest.mark.parametrize("name", CALLS)
def test_both_engines_agree(name):
    # The plain kernel serves every size, which keeps compiling short. Other tests try each kernel.
    with configured(tuned={"specialise_elements": 1 << 30}):
        with python_engine() as reached:
            expected = [outcome(name, seed) for seed in range(SEEDS)]
        add_repeat_cache()
        for seed in range(SEEDS):
            # The third time, a small call comes from the cache of repeats.
            for attempt in range(3):
                assert outcome(name, seed) == expected[seed], f"seed {seed}, attempt {attempt}"
    done = sum(verdict == "done" for verdict, *_ in expected)
    assert SEEDS // 8 <= done < SEEDS and len(reached) >= done
