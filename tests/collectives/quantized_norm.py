"""The quantised norm against the two calls that it stands for, on any device."""

import numpy as np
from collectives.reference import norm_inputs, reduced

import restride

from support.guarded import assert_same_bits

# A format, and the global scale that it is given.
OPTIONS = [("float8_e4m3fn", None), ("nvfp4", None), ("nvfp4", 300.5), ("nvfp4", np.float32([7]))]


def flat(result):
    data, scale = result
    return [data, *(scale if isinstance(scale, tuple) else [scale])]


def two_calls(normalised, format, global_scale=None):
    block = None if format == "nvfp4" else (-1,)
    return flat(restride.quantize(normalised, format, block=block, global_scale=global_scale))


def check_quantized(me, group, shape, dtype, format, scale, put, get, algorithm="auto", special=False):
    """`put` copies a NumPy array to where the call wants it, and `get` brings one back."""
    rows, before, weight = norm_inputs(sum(shape), me.world_size, shape, np.dtype(dtype))
    # Only x is shared: every rank has a residual of its own.
    before, bias, eps = np.roll(before, me.rank), weight[::-1].copy(), 0 if special else 1e-6
    if special:
        rows[0, 0, 3], rows[0, 1, -1], rows[:, 2], before[2] = np.nan, -np.inf, 0, -bias
        weight[5], before[3, 5] = 60000, 90
    x, residual = put(rows[me.rank]), put(before)
    plain = group.all_reduce_rms_norm(x, residual, put(weight), eps, bias=put(bias), algorithm=algorithm)
    added = reduced([reduced([reduced(rows, "sum"), bias], "sum"), before], "sum")
    assert_same_bits(get(residual), added)
    expected = two_calls(get(plain), format, scale)

    options = {"quantize": format, "global_scale": put(scale) if isinstance(scale, np.ndarray) else scale}
    outs = [put(np.zeros_like(array)) for array in expected]
    for out in (None, None, (outs[0], outs[1] if len(outs) == 2 else tuple(outs[1:]))):
        residual = put(before)
        results = flat(
            group.all_reduce_rms_norm(
                x, residual, put(weight), eps, out, bias=put(bias), algorithm=algorithm, **options
            )
        )
        for result, array in zip([*results, residual, x], [*expected, added, rows[me.rank]], strict=True):
            assert_same_bits(get(result), array)
    assert all(result is out for result, out in zip(results, outs))
