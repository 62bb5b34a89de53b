"""Each kind of generated code, bit for bit against NumPy and next to guard pages.

This folder runs on every system, and under emulation. So it is short, and needs neither torch nor Hypothesis.
"""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import restride

from support.configure import CPU_LEVELS, configured
from support.guarded import assert_same_bits, guarded_bytes
from support.patterns import PATTERNS

# The host's own instructions, and on x86 the oldest, for which LLVM is likeliest to call a helper that a system lacks.
LEVELS = sorted({CPU_LEVELS[0], CPU_LEVELS[-1]})


def guarded(values, at_end=True):
    array = guarded_bytes(values.nbytes, at_end).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def random_bits(shape, dtype, at_end=True):
    content = np.random.default_rng(0).bytes(np.empty(shape, dtype).nbytes)
    return guarded(np.frombuffer(content, dtype).reshape(shape), at_end)


def numbers(shape, dtype="f4"):
    return guarded(np.random.default_rng(0).uniform(0, 120, shape).astype(dtype))


def check(operation, *arguments, expected, **keywords):
    out = guarded(np.zeros(expected.shape, expected.dtype))
    assert_same_bits(operation(*arguments, out=out, **keywords), expected)


@pytest.mark.parametrize(
    ("pattern", "tuned"),
    [
        ("padded rows", "direct"),
        ("long rows", "lines"),
        ("to planar", "lines"),
        ("to packed", "streamed"),
        ("mirror pixels", "direct"),
        ("1-byte matrix", "staged"),
        ("4-byte matrix", "lines"),
        ("many short dims", "streamed"),
        ("odd elements", "default"),
    ],
)
def test_kernels(pattern, tuned):
    _, shape, dtype, view = PATTERNS[pattern]
    with configured(tuned=tuned, thread_count=3):
        for at_end in False, True:
            source = view(random_bits(shape, dtype, at_end))
            check(restride.contiguous, source, expected=source)


def test_views():
    x = random_bits((4, 4, 6), "u2")
    for result, expected in [
        (restride.transpose_copy(x, 0, 2), x.T),
        (restride.select_copy(x, 1, -1), x[:, -1]),
        (restride.slice_copy(x, 2, 1, None, 2), x[..., 1::2]),
        (restride.narrow_copy(x, 0, 1, 2), x[1:3]),
        (restride.expand_copy(x, (2, 4, 4, 6)), np.stack([x, x])),
        (restride.unfold_copy(x, 2, 3, 1), np.lib.stride_tricks.sliding_window_view(x, 3, 2)),
        (restride.diagonal_copy(x), x.diagonal()),
        (restride.flip(x, (0, 2)), x[::-1, :, ::-1]),
        (restride.pixel_unshuffle(restride.pixel_shuffle(x, 2), 2), x),
        (restride.rearrange(x, "a b c -> c (a b)"), x.reshape(16, 6).T),
        (restride.repeat(x, "a b c -> a b (c 2)"), x.repeat(2, 2)),
        (restride.compile(restride.permute_copy, x, (1, 0, 2))(x), x.swapaxes(0, 1)),
    ]:
        assert_same_bits(result, expected)


@pytest.mark.parametrize("level", LEVELS)
def test_casts(level):
    pairs = [("f4", "f2"), ("f2", "f8"), ("f4", "bfloat16"), ("f4", "float8_e4m3fn"), ("f8", "u8"), (">u8", "f4")]
    image = numbers((20, 30, 3))
    with configured(level):
        for source, result in pairs:
            values = numbers(700, source)
            check(restride.contiguous, values, dtype=result, expected=values.astype(result))
        expected = np.rint(image * np.float32(1.7) + np.float32(3)).astype("u1").transpose(2, 0, 1)
        check(restride.permute_copy, image, (2, 0, 1), scale=1.7, bias=3, expected=expected)


def test_lists_and_padding():
    x, y = random_bits((9, 40), "u4"), random_bits((5, 40), "u4", at_end=False)
    check(restride.cat, [x, y], expected=np.concatenate([x, y]))
    check(restride.stack, [x, x], expected=np.stack([x, x]))
    check(restride.pad, x, (2, 1), value=7, expected=np.pad(x, [(0, 0), (2, 1)], constant_values=7))
    check(restride.pad, x, (0, 0, 3, 3), "reflect", expected=np.pad(x, [(3, 3), (0, 0)], "reflect"))
    check(restride.roll, x, 3, 1, expected=np.roll(x, 3, 1))
    check(restride.collate, [x, y], expected=np.stack([x, np.pad(y, [(0, 4), (0, 0)])]))
    expected = np.concatenate([y, x[5:]])
    restride.copyto_many([x[:2], x[2:5]], [y[:2], y[2:]])
    assert_same_bits(x, expected)


@pytest.mark.parametrize("index_dtype", ["i4", "i8"])
def test_indices(index_dtype):
    table, index = random_bits((50, 40), "u4"), guarded(np.array([7, -1, 30, 7, 0, 2], index_dtype))
    check(restride.index_select, table, 0, index, expected=table[index])
    check(restride.index_select, table, 1, index, expected=table[:, index])
    rows, expected = numbers((6, 40), "u4"), table.copy()
    expected[index] = rows
    with configured(tuned="direct", thread_count=3):
        restride.index_copyto(table, 0, index, rows)
    assert_same_bits(table, expected)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_quantising(format, level):
    values = numbers((16, 32))
    largest = values.max(1, keepdims=True)
    if format == "int8":
        scale = largest / np.float32(127)
        data = np.rint(values * (1 / scale)).astype("i1")
    else:
        power = np.exp2(np.floor(np.log2(largest)) - 8)
        scale, data = power.astype(ml_dtypes.float8_e8m0fnu), np.minimum(values / power, 448).astype("float8_e4m3fn")
    with configured(level):
        for result, expected in zip(restride.quantize(values, format, block=(32,)), (data, scale)):
            assert_same_bits(result, expected)
        expected = data.astype("f4") * scale.astype("f4")
        check(restride.dequantize, data, scale, format, block=(32,), dtype="f4", expected=expected)


def check_swizzle(values):
    buffer, offsets = guarded(np.zeros(1024, values.dtype)), np.arange(1024).reshape(16, 64)
    tensor = restride.view(buffer, "Sw<3,3,3> o (16,64):(64,1)")
    restride.copyto(tensor, values)
    assert_same_bits(buffer[offsets ^ (offsets >> 3 & 0b111000)], values)
    check(restride.contiguous, tensor, expected=values)


def test_swizzles():
    check_swizzle(random_bits((16, 64), "u2"))


def test_a_large_result_owns_its_memory():
    source = random_bits((700, 500), "u4")
    with configured(thread_count=4):
        result = restride.permute_copy(source, (1, 0))
    assert result.flags.owndata and result.ctypes.data % 64 == 0
    result.resize((600, 700), refcheck=False)
    assert_same_bits(result[:500], source.T)


def test_calls_from_many_threads_are_right_and_leak_no_references():
    """The threads share their inputs, the table of repeated calls, the caches and the workers."""
    large, small, values = random_bits((301, 139), "u4"), random_bits((16, 64), "u2"), numbers((16, 32))
    index, start = np.array([5, 1, 9, 1]), threading.Barrier(4)
    quantised, _ = restride.quantize(values, "int8", block=(32,))

    def work(number):
        start.wait()
        for turn in range(20):
            part = large[number + turn % 3 :]
            assert_same_bits(restride.permute_copy(part, (1, 0)), part.T)
            for _ in range(10):
                assert_same_bits(restride.flip(small[: 1 + turn % 3], [0]), small[turn % 3 :: -1])
            assert_same_bits(restride.cat([part, large]), np.concatenate([part, large]))
            assert_same_bits(restride.roll(part, turn, 0), np.roll(part, turn, 0))
            assert_same_bits(restride.index_select(part, 0, index), part[index])
            assert_same_bits(restride.quantize(values, "int8", block=(32,))[0], quantised)
            check_swizzle(small)

    def references():
        return [sys.getrefcount(array) for array in (large, small, values, index)]

    before = references()
    with configured(tuned={"thread_bytes": 1024, "block_bytes": 4096}, thread_count=3), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert references() == before
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()
