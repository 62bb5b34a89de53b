"""Each operation against torch or einops."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride

from support.configure import TUNINGS, configured
from support.guarded import assert_same_bits, bits
from support.operations import NAMES, REFUSALS, check_operation, check_view_op_cases, random_operation, shape_for
from support.strategies import generators, random_placement, random_shape


def test_outside_cases():
    check_view_op_cases()


@pytest.mark.parametrize("name", NAMES)
@given(generators)
def test_against_the_reference(name, random):
    shape, dtype = (
        shape_for(random, name, random_shape(random, 3000)),
        np.dtype(random.choice(["u1", ">f2", "f4", "c16"])),
    )
    array, _ = random_placement(random, shape, dtype.itemsize).build(dtype)
    operation = random_operation(random, shape, name)
    with configured(tuned=random.choice(list(TUNINGS))):
        check_operation(operation, array)
        if (expected := operation.expected(array)) is not None:
            placement = random_placement(random, expected.shape, dtype.itemsize, writable=True)
            (out, memory), (model, model_memory) = placement.build(dtype), placement.build(dtype)
            assert operation(array, out=out) is out
            np.copyto(bits(model), bits(expected))
            assert np.array_equal(memory, model_memory)


@pytest.mark.parametrize("name", NAMES)
def test_sizes_that_share_a_plan(name):
    """From the second size on, a family's plan is evaluated instead of made, guards included."""

    @settings(max_examples=25)
    @given(generators)
    def series(random):
        shape = [random.choice([2, 3, 4]) for _ in range(random.randint(0, 2))]
        long = [random.randint(0, len(shape)) for _ in range(random.randint(1, 2))]
        operation = None
        with configured(tuned=random.choice(["direct", "streamed"])):
            for _ in range(4):
                sized = list(shape)
                for dim in long:
                    sized.insert(dim, random.randint(66, 84) if len(long) == 2 else random.randint(2100, 2400))
                array = np.frombuffer(random.randbytes(int(np.prod(sized))), np.uint8).reshape(sized)
                operation = operation or random_operation(random, array.shape, name)
                check_operation(operation, array)

    series()


def test_a_shared_plan_does_not_rely_on_a_dynamic_extent_of_1():
    with configured():
        for length in (70, 71, 120):
            array = np.arange(40 * length * 5, dtype=np.uint32).reshape(40, length, 5)
            assert_same_bits(restride.slice_copy(array, 1, step=100, dtype="f4"), array[:, ::100].astype("f4"))
            assert_same_bits(
                restride.unfold_copy(array, 1, 3, 100), np.stack([array[:, at::100] for at in range(3)], -1)
            )


@pytest.mark.parametrize("name", ["cat", "stack"])
@given(generators)
def test_joins_against_torch(name, random):
    shape = random_shape(random, 500, max_rank=4)
    dim = random.randint(-len(shape) - 1, len(shape))
    dtypes = random.choice(
        [["float32"], ["uint8"], ["uint8", "int8", "bool"], ["float16", "int32", "float32", "float64"]]
    )
    parts = []
    for _ in range(random.randint(1, 4)):
        own = list(shape)
        if -len(shape) <= dim < len(shape) and random.random() < (0.7 if name == "cat" else 0.03):
            own[dim] = random.randint(0, 9)
        own = [0] if random.random() < 0.05 else own
        part = np.random.default_rng(len(parts)).integers(0, 100, own[::-1]).astype(random.choice(dtypes)).T
        parts.append(np.asarray(part))
    try:
        expected = getattr(torch, name)([torch.from_numpy(part) for part in parts], dim).numpy()
    except (RuntimeError, IndexError, ValueError):
        with pytest.raises(REFUSALS):
            getattr(restride, name)(parts, dim)
        return
    expected = expected.astype(np.result_type(*parts))
    if all(part.shape == (0,) for part in parts) and name == "cat":
        dim = 0  # torch does not look at it
    assert_same_bits(getattr(restride, name)(parts, dim), expected)
    out, _ = random_placement(random, expected.shape, expected.itemsize, writable=True).build(expected.dtype)
    assert_same_bits(getattr(restride, name)(parts, dim, out=out), expected)


def test_a_join_may_overlap_its_inputs():
    array = np.arange(1000)
    restride.cat([array[600:], array[:600]], out=array)
    assert array.tolist() == np.roll(np.arange(1000), 400).tolist()


def test_a_join_checks_every_input_before_writing():
    out = np.zeros(4, np.float32)
    with pytest.raises(TypeError, match="complex64"):
        restride.cat([np.ones(2, np.float32), np.ones(2, np.complex64)], out=out, dtype="float32")
    assert not out.any()


@pytest.mark.parametrize(
    ("pattern", "lengths", "message"),
    [
        ("batch chan -> chan bacth", {}, "did you mean 'batch'"),
        ("h w -> w H", {}, "did you mean 'h'"),
        ("(h patch) w -> h w patch", {"pach": 2}, "did you mean 'patch'"),
        ("h w", {}, "one '->'"),
        ("h w -> h h w", {}, "position 9 is repeated"),
        ("h ((w)) -> h w", {}, "do not nest"),
        ("h (w -> h w", {}, "still open"),
        ("h, w -> w h", {}, "unexpected 'h,'"),
        ("h w -> h w 2", {}, "unexpected '2'"),
        ("(...) -> ...", {}, "parentheses on the left"),
        ("h w c -> c h w", {}, r"2 dims: expected 3 \(input is float64 \(4,6\):\(6,1\)\)"),
        ("(h p) w -> h w p", {}, "cannot infer"),
        ("(h p) w -> h w p", {"p": 3}, "needs a multiple of 3"),
        ("h w -> w h", {"h": 5}, "needs 5"),
        ("h " * 2000, {}, "at most 2000"),
    ],
)
def test_bad_patterns(pattern, lengths, message):
    with pytest.raises(ValueError, match=message):
        restride.rearrange(np.zeros((4, 6)), pattern, **lengths)


def test_an_axis_may_be_named_like_a_keyword_until_that_is_passed():
    array = np.arange(6.0).reshape(2, 3)
    assert_same_bits(restride.rearrange(array, " out\tscale->scale  out "), array.T)
    assert restride.rearrange(array, "(input pattern) w -> w pattern input", input=1, pattern=2).shape == (3, 2, 1)
    for keyword in ("out", "scale"):
        with pytest.raises(ValueError, match=f"axis named '{keyword}'"):
            restride.rearrange(array, "out scale -> scale out", **{keyword: 2})
