"""`pad`, `roll`, `collate`, `repeat`, and patterns on lists."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given

import restride

from support.assemblies import KINDS, check_random_assembly, torch_pad
from support.configure import configured, python_engine
from support.guarded import assert_same_bits
from support.strategies import generators


@pytest.fixture(params=["native", "tasks"])
def route(request):
    """GPUs and nested storage take the second."""
    with python_engine() if request.param == "tasks" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_any_strides(route, kind):
    @given(generators)
    def copies(random):
        with configured(tuned=random.choice(["default", "lines"]), thread_count=random.choice([1, 3])):
            check_random_assembly(random, kind)

    copies()


@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 1), (4, 1, 6, 1, 1), (1, 5, 1), (1, 1)])
@pytest.mark.parametrize("stride", [0, 3, 1000])
def test_a_flat_roll_ignores_the_strides_of_dims_of_extent_1(route, shape, stride):
    dense = torch.arange(float(np.prod(shape))).reshape(shape)
    tensor = dense.as_strided(shape, [stride if extent == 1 else step for extent, step in zip(shape, dense.stride())])
    array = np.lib.stride_tricks.as_strided(dense.numpy(), shape, [4 * step for step in tensor.stride()])
    assert restride.roll(tensor, 5).tolist() == restride.roll(array, 5).tolist() == dense.roll(5).tolist()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
def test_every_small_pad_is_torchs(mode):
    row = torch.arange(4)
    for pad in itertools.product(range(-6, 7), repeat=2):
        try:
            expected = torch_pad(row, pad, mode)
        except RuntimeError:
            expected = None
        # There torch wraps around what it has cropped away, and reads memory that it never wrote.
        if mode == "circular" and max(pad) > 4 + min(pad):
            expected = None
        try:
            assert restride.pad(row, pad, mode, -1 if mode == "constant" else None).tolist() == (
                [] if expected is None else expected.tolist()
            )
        except ValueError:
            assert expected is None or not len(expected)


def test_scale_and_bias_leave_the_padding_alone(route):
    images = [np.full((2, 3, 3), 10, np.uint8), np.full((4, 1, 3), 20, np.uint8)]
    scale = np.float32([1, 2, 3]).reshape(3, 1, 1)
    expected = np.full((2, 3, 4, 3), -0.5, np.float32)
    expected[0, :, :2], expected[1, :, :, :1] = 10 * scale + 1, 20 * scale + 1
    assert_same_bits(restride.collate(images, "h w c -> c h w", dtype="f4", scale=scale, bias=1, value=-0.5), expected)
    ramp = np.arange(5, dtype="f4")
    padded = restride.pad(np.ones(3, "u1"), (1, 1), value=9, out=np.empty(5, "f4"), scale=ramp)
    assert padded.tolist() == [9, 1, 2, 3, 9]
    assert restride.roll(ramp, 2, scale=ramp).tolist() == [0, 4, 0, 3, 8]


def test_lists_promote_and_keep_their_library(route):
    result = restride.collate([torch.ones(2, dtype=torch.int8), torch.ones(1, dtype=torch.float16)], size=3, value=2.5)
    assert result.dtype == torch.float16 and result.tolist() == [[1, 1, 2.5], [1, 2.5, 2.5]]


def test_in_place_and_nested():
    array = np.arange(6).reshape(2, 3)
    assert restride.roll(array, 1, 1, out=array).tolist() == [[2, 0, 1], [5, 3, 4]]
    tiled = restride.view(np.arange(8), "((2,2),2):((1,4),2)")
    assert restride.pad(tiled, (0, 1, -1, 1), " Reflect").T.tolist() == [[1, 4, 5, 4], [3, 6, 7, 6], [1, 4, 5, 4]]


def test_a_flat_roll_owns_its_result(route):
    array = np.arange(24).reshape(2, 3, 4)
    for shift in (0, 5, -31):
        assert_same_bits(result := restride.roll(array, shift), np.roll(array, shift))
    assert result.flags.owndata and not restride.roll(torch.from_numpy(array), 1)._is_view()


def test_a_view_as_the_scale_is_read_through_its_layout():
    scale = restride.view(np.arange(6.0), "(2,3):(1,2)")
    assert restride.pad(np.ones((2, 3)), (), scale=scale).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_only_operations_on_one_array_are_compiled():
    def collate(array):
        return restride.flip(array, [0])

    assert restride.compile(collate, ROW)(np.arange(3.0)).tolist() == [2, 1, 0]
    for operation in (restride.collate, restride.roll, lambda array: restride.roll(array, 1)):
        with pytest.raises(TypeError, match="cannot be compiled"):
            restride.compile(operation, ROW)


def test_a_repeat_can_be_compiled():
    upsample = restride.compile(
        restride.repeat, restride.from_dlpack(np.empty((2, 3))).mark_layout_dynamic(), "h w -> h (w 2)"
    )
    assert upsample(np.arange(2.0)[None]).tolist() == [[0, 0, 1, 1]]


ROW, BYTES = np.ones(3), np.ones(3, np.uint8)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "a pair for each", lambda: restride.pad(ROW, (1,))),
        (ValueError, "a pair for each", lambda: restride.pad(ROW, (1, 1, 1, 1))),
        (ValueError, "at most 2", lambda: restride.pad(ROW, (3, 0), "reflect")),
        (ValueError, "at most 0", lambda: restride.pad(ROW[:0], (1, 0), "replicate")),
        (ValueError, "mode='mean'", lambda: restride.pad(ROW, (1, 1), "mean")),
        (ValueError, "no effect", lambda: restride.pad(ROW, (1, 1), "reflect", 3)),
        (ValueError, "does not fit", lambda: restride.pad(BYTES, (1, 1), value=256)),
        (ValueError, "does not fit", lambda: restride.pad(BYTES, (0, 0), value=float("nan"))),
        (ValueError, "does not fit", lambda: restride.pad(ROW, (1, 1), value=1000, dtype="float8_e4m3fn")),
        (ValueError, "does not fit", lambda: restride.pad(ROW, (1, 1), value=-np.inf, dtype="float8_e4m3fn")),
        (ValueError, "does not fit", lambda: restride.pad(ROW, (1, 1), value=-3.402e38, dtype="bfloat16")),
        (ValueError, "does not fit", lambda: restride.pad(np.array(["ab"]), (1, 1), value="abc")),
        (ValueError, "ambiguous", lambda: restride.collate([ROW], "(scale h) -> scale h", scale=3, h=1)),
        (TypeError, "not a number", lambda: restride.pad(ROW, (1, 1), value="1")),
        (ValueError, "too large", lambda: restride.pad(ROW, (1 << 62, 1 << 62))),
        (ValueError, "4096 parts", lambda: restride.roll(np.ones((2,) * 13), (1,) * 13, range(13))),
        (ValueError, "one shift, without dims", lambda: restride.roll(ROW, (1, 2))),
        (IndexError, "dim=1", lambda: restride.roll(ROW, 1, 1)),
        (ValueError, "empty", lambda: restride.collate([])),
        (TypeError, "list or tuple", lambda: restride.collate(ROW)),
        (ValueError, r"fits in \(2,\).*array 1", lambda: restride.collate([ROW[:2], ROW], size=(2,))),
        (ValueError, "same number", lambda: restride.collate([ROW, ROW[None]])),
        (
            ValueError,
            "like the first",
            lambda: restride.rearrange([np.ones((2, 3)), np.ones((3, 2))], "a b c -> (a b c)"),
        ),
        (ValueError, "'n' is new", lambda: restride.repeat(ROW, "a -> a n")),
        (ValueError, "only on the left", lambda: restride.repeat(ROW, "a -> 3")),
        (ValueError, "unexpected '2'", lambda: restride.rearrange(ROW, "a -> a 2")),
    ],
)
def test_refusals(error, message, call):
    with pytest.raises(error, match=message):
        call()
