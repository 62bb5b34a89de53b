"""Exported copies, run on every machine, against torch and einops, bit for bit and within the stated stack."""

import functools
import itertools
import shutil
from random import Random

import numpy as np
import pytest
from embedded.exports import LONG_RUN, Trial, check_trials, compiled, packed, with_dynamic_dims
from embedded.machines import MACHINES, run

import restride

from support.guarded import Placement
from support.operations import NAMES, Operation, random_operation, shape_for
from support.strategies import ITEMSIZES, random_placement, random_shape

LAYOUTS = ("static", "compact", "dynamic")


def whole_elements(random, shape, itemsize):
    placement = random_placement(random, shape, 1)
    return placement._replace(strides=tuple(stride * itemsize for stride in placement.strides))


def another_shape(random, shape, dims):
    extents = list(shape)
    for dim in dims:
        extents[dim] = random.choice([shape[dim]] * 4 + [1, 2, 6, 12, random.randint(0, shape[dim] + 3)])
    return tuple(extents) if np.prod(extents) < 20_000 else shape


def random_trial(random, name, layout, itemsize):
    dtype = np.dtype(f"V{itemsize}")
    while True:
        shape = shape_for(random, name, random_shape(random, 3000, 5))
        first = packed(shape, dtype) if layout == "compact" else whole_elements(random, shape, itemsize)
        operation, (array, _) = random_operation(random, shape, name), first.build(dtype)
        ambiguous = layout == "dynamic" and first.strides.count(itemsize) > 1
        if operation.expected(array) is not None and not ambiguous and (array.size or layout != "compact"):
            break
    inputs = [first._replace(slack=0), first._replace(at_end=not first.at_end, slack=0), first._replace(slack=1)]
    if layout == "static":
        return Trial(operation, dtype, compiled(operation, array), inputs)
    dims = [dim for dim in range(len(shape)) if layout == "dynamic" or random.random() < 0.6]
    for _ in range(12):
        other = another_shape(random, shape, dims)
        placement = whole_elements(random, other, itemsize)
        fixed = [a if a in (0, itemsize) else b for a, b in zip(first.strides, placement.strides)]
        strides = fixed if layout == "dynamic" else packed(other, dtype).strides
        inputs.append(placement._replace(strides=tuple(strides)))
    example = (
        with_dynamic_dims(array, dims) if layout == "compact" else restride.from_dlpack(array).mark_layout_dynamic()
    )
    return Trial(operation, dtype, compiled(operation, example), inputs)


@functools.cache
def random_trials(seed):
    random = Random(seed)
    pairs = zip(itertools.product(NAMES, LAYOUTS), itertools.cycle(random.sample(ITEMSIZES, len(ITEMSIZES))))
    return [random_trial(random, name, layout, itemsize) for (name, layout), itemsize in pairs]


def permute(*dims):
    return Operation("permute_copy", (dims,), {})


# The function that each must reach. Extents over 4 are dynamic.
PATTERNS = [
    *(("shuffle", size, (2, 9, 12, 3), permute(0, 3, 1, 2)) for size in (1, 4)),
    ("shuffle", 1, (3, 8, 21), permute(1, 2, 0)),
    ("shuffle", 2, (70, 2), permute(1, 0)),
    ("shuffle", 1, (5, 20, 3), Operation("flip", ((2,),), {})),
    ("shuffle", 1, (5, 20, 3), Operation("flip", ((1,),), {})),
    ("shuffle", 1, (44, 4), Operation("narrow_copy", (1, 0, 3), {})),
    *(("transpose", size, (2, 36, 68), permute(0, 2, 1)) for size in (1, 2, 4)),
    ("cells", 1, (35, 37, 3), permute(1, 0, 2)),
    ("cells", 16, (9, 35), permute(1, 0)),
    ("rows", 1, (5, 7, 80), permute(1, 0, 2)),
    ("line", 1, (5, 70), Operation("flip", ((1,),), {})),
    ("line", 2, (5, 70), Operation("slice_copy", (1, 1, None, 2), {})),
    ("strided", 8, (37, 35), permute(1, 0)),
    ("short_loops", 2, (2,) * 16, permute(*range(1, 16, 2), *range(0, 16, 2))),
]


def pattern_trial(itemsize, shape, operation):
    dtype, dims = np.dtype(f"V{itemsize}"), [dim for dim, extent in enumerate(shape) if extent > 4]
    inputs = [
        packed([extent + growth * (dim in dims) for dim, extent in enumerate(shape)], dtype, at_end, slack)
        for growth in ((-4, 0, 1, 2, 3) if dims else (0,))
        for at_end, slack in ((True, 0), (False, 0), (False, 1), (True, 2), (False, 3))
    ]
    return Trial(operation, dtype, compiled(operation, with_dynamic_dims(np.empty(shape, dtype), dims)), inputs)


def high_rank_trial(rank):
    random, dtype = Random(rank), np.dtype("u4")
    operation = permute(*random.sample(range(rank), rank))
    example = restride.from_dlpack(np.empty((2,) * rank + (2,), dtype)[..., 0]).mark_layout_dynamic()
    shapes = [tuple(random.choice([1, 1, 2, 2, 3]) for _ in range(rank)) for _ in range(6)]
    inputs = [packed((2,) * rank, dtype), *(Placement(shape, np.empty(shape, dtype, "F").strides) for shape in shapes)]
    return Trial(operation, dtype, compiled(operation, example), inputs)


@functools.cache
def chosen_trials():
    return [*(pattern_trial(*pattern[1:]) for pattern in PATTERNS), high_rank_trial(7), high_rank_trial(16)]


def share(trials, machine, everything):
    """Every machine in `everything` takes all of the trials, and the others a quarter each."""
    return trials if LONG_RUN or machine in everything else trials[MACHINES.index(machine) % 4 :: 4]


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("seed", range(1 + LONG_RUN // 100))
def test_every_operation_with_static_and_dynamic_layouts(seed, machine, tmp_path):
    check_trials(machine, tmp_path, share(random_trials(seed), machine, ["strict"]))


@pytest.mark.parametrize("machine", MACHINES)
def test_each_kernel_at_every_alignment_and_ranks_to_16(machine, tmp_path):
    check_trials(machine, tmp_path, share(chosen_trials(), machine, ["host", "strict", "xtensa", "aarch64"]))


@functools.cache
def vector_trials():
    """Channels split, merged, reversed and repeated, steps and transpositions, for each width."""
    random, trials = Random(LONG_RUN), []
    for itemsize in (1, 2, 4, 8):
        patterns = [((37, 50), permute(1, 0)), ((5, 70), Operation("flip", ((1,),), {}))]
        patterns.append(((5, 1), Operation("expand_copy", ((-1, 100),), {})))
        for channels in (2, 3, 4):
            patterns += [((70, channels), permute(1, 0)), ((channels, 70), permute(1, 0))]
            patterns += [((70, channels), Operation("flip", ((dim,),), {})) for dim in (0, 1)]
            patterns.append(((5, 150), Operation("slice_copy", (1, 1, None, channels), {})))
            patterns.append(((70, 1), Operation("expand_copy", ((-1, channels),), {})))
            patterns.append(((70, 4), Operation("narrow_copy", (1, 4 - channels, channels - 1), {})))
        chosen = patterns if LONG_RUN else random.sample(patterns, 6)
        trials += [pattern_trial(itemsize, *pattern) for pattern in chosen]
    return trials


@pytest.mark.parametrize("machine", ["host", "ssse3", "neon"])
def test_vector_extensions(machine, tmp_path):
    if machine == "neon" and not shutil.which("clang"):
        pytest.skip("clang is not installed")
    check_trials(machine, tmp_path, vector_trials())


def test_vectors_are_used_unless_they_are_turned_off(tmp_path):
    source, _ = chosen_trials()[0].kernel.export(tmp_path, "copy")
    assert "punpcklbw" in run("gcc", "-O1", "-S", "-o", "-", source)
    assert "xmm" not in run("gcc", "-O1", "-S", "-o", "-", "-DRESTRIDE_VECTORS=0", source)


def test_each_pattern_gets_its_kernel(tmp_path):
    for (kind, *_), trial in zip(PATTERNS, chosen_trials()):
        assert f"void copy_{kind}(" in trial.kernel.export(tmp_path, "copy")[0].read_text()


def test_float32_gets_the_same_code_as_int32(tmp_path):
    for target in ("c", "thumbv7em"):
        examples = (restride.from_dlpack(np.empty((5, 6), dtype)).mark_layout_dynamic() for dtype in ("f4", "i4"))
        single, whole = (compiled(permute(1, 0), x).export(tmp_path, "copy", target)[0].read_bytes() for x in examples)
        assert single.replace(b"float32", b"int32") == whole
