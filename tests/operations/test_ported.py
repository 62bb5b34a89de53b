"""`gather`, masks and indices of any rank, `split_copy`, `repeat_interleave`, `im2col`, and NumPy's spellings."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import restride

from support.ported import PORTED, Host, check_random_call
from support.strategies import generators

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
INDEX = np.array([[2, 0], [-1, 1]])


@pytest.mark.parametrize("name", PORTED)
@settings(max_examples=max(1, settings().max_examples // 3))
@given(generators)
def test_any_strides(name, random):
    check_random_call(random, name, Host())


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize(("source", "dtype"), [("uint8", "float32"), ("complex64", "complex128")])
def test_casts(convert, source, dtype):
    x, index = X.astype(source), np.arange(24).reshape(2, 3, 4) % 3
    for call in (
        lambda x, **cast: restride.gather(x, 1, convert(index), **cast),
        lambda x, **cast: restride.index_select(x, 1, convert(INDEX), **cast),
        lambda x, **cast: restride.split_copy(x, 3, -1, **cast)[0],
        lambda x, **cast: restride.repeat_interleave(x, convert([1, 0, 2]), 1, **cast),
        lambda x, **cast: restride.im2col(x, 2, padding=1, **cast),
    ):
        np.testing.assert_array_equal(np.asarray(call(convert(x), dtype=dtype)), call(x).astype(dtype), strict=True)


def test_large_calls_and_repeated_ones():
    x = np.random.default_rng(0).integers(0, 700, (1100, 700))
    np.testing.assert_array_equal(restride.gather(x, 1, x), np.take_along_axis(x, x, 1))
    np.testing.assert_array_equal(np.hstack(restride.split_copy(x.reshape(-1, 7), [3, 1, 3], 1)).ravel(), x.ravel())
    for number in range(1100):
        dst, index = X.copy(), (INDEX + number) % 3
        assert np.array_equal(restride.index_select(X, 1, index), X[:, index])
        restride.index_copyto(dst, 2, index[0], X[0, 0, number % 4, ...])
        restride.index_copyto(dst, 1, index[1, :1], number % 2)
        expected = X.copy()
        expected[:, :, index[0]], expected[:, index[1, :1]] = number % 4, number % 2
        assert np.array_equal(dst, expected)


def test_scales_broadcast_against_the_dims_of_the_index():
    for shape in ((4,), (2, 1), (2, 1, 1), (2, 1, 1, 1)):
        scale = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
        np.testing.assert_array_equal(restride.index_select(X, 1, INDEX, scale=scale), X[:, INDEX] * scale)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("dtype", "number", "options", "expected"),
    [("int64", 2.5, {"scale": 4}, 10), ("uint8", 300, {"scale": 0.5}, 150), ("float16", 70000, {"bias": -69999}, 1)],
)
def test_a_number_is_scaled_before_it_is_cast(convert, dtype, number, options, expected):
    dst = convert(np.zeros(2, dtype))
    restride.index_copyto(dst, 0, [1], number, **options)
    assert dst.tolist() == [0, expected]


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "symmetric", "reflect"])
@pytest.mark.parametrize("widths", [3, np.int64(0), ((1, 2),), np.array([[4, 0]])])
def test_one_width_or_pair_pads_every_dim(mode, widths):
    for x in (X, X[0, 0]):
        np.testing.assert_array_equal(restride.pad(x, widths, mode), np.pad(x, widths, mode), strict=True)


def test_out_may_overlap():
    x = np.arange(8)
    restride.gather(x, 0, x[::-1], out=x)
    assert x.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    restride.split_copy(x, 4, out=[x[4:], x[:4]])
    assert x.tolist() == [3, 2, 1, 0, 7, 6, 5, 4]


def test_im2row():
    image, rows = np.arange(60.0).reshape(1, 4, 5, 3), np.empty((1, 20, 27))
    restride.im2col(image.transpose(0, 3, 1, 2), 3, padding=1, out=rows.transpose(0, 2, 1))
    np.testing.assert_array_equal(rows, torch.nn.functional.unfold(torch.tensor(image).permute(0, 3, 1, 2), 3, 1, 1).mT)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (IndexError, r"index\[0, 0, 1\]=3", lambda out: restride.gather(X, 1, [[[0, 3]]], out=out[:1, :1, :2])),
        (IndexError, r"=-4 is out", lambda _: restride.gather(X, 1, np.full((1, 1, 1), -4))),
        (IndexError, "it is empty", lambda _: restride.gather(X[:, :0], 1, np.zeros((1, 1, 1), int))),
        (ValueError, "as many dims", lambda _: restride.gather(X, 1, INDEX)),
        (ValueError, "no larger", lambda _: restride.gather(X, 1, np.zeros((3, 1, 1), int))),
        (TypeError, "integers", lambda _: restride.gather(X, 1, X > 0)),
        (IndexError, "mask has shape", lambda _: restride.index_select(X, 1, [True, False])),
        (ValueError, "no meaning", lambda out: restride.index_copyto(out, 0, [True, True], 1, ignore_index=0)),
        (ValueError, "does not fit", lambda out: restride.index_copyto(out, 0, np.array([0]), 1e300)),
        (ValueError, "add up to 3", lambda _: restride.split_copy(X, [1, 1], 1)),
        (ValueError, "not positive", lambda _: restride.split_copy(X, 0)),
        (ValueError, r"out\[1\]", lambda out: restride.split_copy(X, 1, out=[out[:1], out])),
        (ValueError, "0 or more", lambda _: restride.repeat_interleave(X, [1, -1], 0)),
        (ValueError, "few enough", lambda _: restride.repeat_interleave(X, [1 << 62] * 4, 2)),
        (IndexError, r"index\[0, 1\]=9", lambda _: restride.index_select(X, 1, [[1, 9]])),
        (ValueError, "one count, or 3", lambda _: restride.repeat_interleave(X, [1, 2], 1)),
        (TypeError, "integer", lambda _: restride.repeat_interleave(X, 2.0)),
        (ValueError, "padded input", lambda _: restride.im2col(X, 4)),
        (ValueError, "stride", lambda _: restride.im2col(X, 2, stride=0)),
        (ValueError, "ambiguous", lambda _: restride.pad(X, (1, 2), "edge")),
        (ValueError, "each of the 3 dims", lambda _: restride.pad(X, ((1, 2), (1, 2)))),
        (ValueError, "dim 1 is empty", lambda _: restride.pad(X[:, :0], 1, "wrap")),
        (ValueError, "negative", lambda _: restride.pad(X[0, 0], ((-1, 2),))),
    ],
)
def test_refusals_write_nothing(error, message, call):
    out = np.zeros_like(X)
    for _ in range(2):
        with pytest.raises(error, match=message):
            call(out)
    assert not out.any()
