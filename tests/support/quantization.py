"""The quantised formats as formulas in torch, and random calls to check against them."""

import math

import ml_dtypes
import numpy as np
import torch

import restride

from support.casts import assert_same_values, to_float8
from support.guarded import assert_same_bits, bits
from support.strategies import for_details, random_placement, random_shape

FORMATS = ["float8_e4m3fn", "int8", "mxfp8", "mxfp4"]
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.contiguous().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(np.dtype(name))


def _block_of_each(shape, format, block):
    """The number of each element's block, and the shape of the scale."""
    block = (32,) if format.startswith("mx") else [-1] * len(shape) if block is None else block
    steps = [extent if step == -1 else step for extent, step in zip(shape, [1] * (len(shape) - len(block)) + [*block])]
    counts = [math.ceil(extent / step) for extent, step in zip(shape, steps)]
    numbers = torch.arange(math.prod(counts)).view(counts)
    for dim, (extent, step) in enumerate(zip(shape, steps)):
        numbers = numbers.index_select(dim, torch.arange(extent) // step)
    return numbers, counts


def reference_quantize(values, format, block):
    with np.errstate(all="ignore"):
        x = torch.from_numpy(np.array(values, np.float32, order="C"))
    numbers, counts = _block_of_each(x.shape, format, block)
    amax = torch.zeros(math.prod(counts)).scatter_reduce(0, numbers.flatten(), x.abs().flatten(), "amax")
    if format == "float8_e4m3fn":
        scale = amax.clamp(min=1e-4) / 448
        return as_numpy(to_float8(x * (1 / scale)[numbers], format)), as_numpy(scale.view(counts))
    if format == "int8":
        scale = torch.where(amax == 0, 1e-4, amax) / 127
        scale = torch.where(scale.isfinite() & (scale * 127).isinf(), scale.nextafter(torch.zeros(())), scale)
        scale = torch.where((scale < 2**-126) & (scale * 127 < amax), scale + 2**-149, scale)
        boost = torch.where(scale < 2**-126, 2.0**40, 1.0)
        scaled = x * boost[numbers] * (1 / (scale * boost))[numbers]
        return as_numpy(scaled.nan_to_num(0).round().to(torch.int8)), as_numpy(scale.view(counts))
    power = torch.where(amax.isinf(), 128, amax.double().log2().floor()) - (8 if format == "mxfp8" else 2)
    scale = torch.where(amax.isnan(), 255, power.clamp(min=-127) + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    scaled = x / torch.where(amax.isnan(), math.inf, 2 ** power.clamp(min=-126)).float()[numbers]
    if format == "mxfp8":
        return as_numpy(to_float8(scaled, "float8_e4m3fn")), as_numpy(scale.view(counts))
    # Even codes come first, and so win a tie. A NaN leaves what it does in torchao.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = order[(scaled.abs().clamp(max=6)[..., None].double() - _E2M1[order]).abs().argmin(-1)]
    codes = torch.where(scaled.isnan(), 3, nearest) + 8 * scaled.signbit()
    return as_numpy((codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)), as_numpy(scale.view(counts))


def reference_dequantize(data, scale, format, block, dtype):
    if format == "mxfp4":
        codes = torch.from_numpy(np.stack([data & 15, data >> 4], -1).astype(np.int64)).flatten(-2)
        elements = torch.cat([_E2M1, -_E2M1])[codes]
    else:
        elements = torch.from_numpy(np.array(data, np.float32, order="C"))
    numbers, _ = _block_of_each(elements.shape, format, block)
    product = elements * torch.from_numpy(np.array(scale, np.float32, order="C")).flatten()[numbers]
    return as_numpy(product.to(getattr(torch, np.dtype(dtype).name)))


def check_extreme_int8_blocks(upload=lambda array: array, download=lambda array: array):
    """Rows from the least subnormal to the largest float come back to within half a step, which is 1/254 of amax."""
    amax = np.concatenate([[3e-7, 0], 0.7 ** np.arange(290), np.arange(1, 400) * 2.0**-149, [127 * 2.0**-126]])
    amax = np.append(amax, (0x7F7FFFFF - np.arange(9, dtype=np.int32)).view(np.float32))
    values = (amax[:, None] * np.linspace(-1, 1, 64)).astype(np.float32)
    for array, block in [(values, (1, -1)), (np.ascontiguousarray(values.T), (-1, 1))]:
        data, scale = restride.quantize(upload(array), "int8", block=block)
        for result, expected in zip((data, scale), reference_quantize(array, "int8", block)):
            assert_same_bits(download(result), expected)
        back = download(restride.dequantize(data, scale, "int8", block=block, dtype="float32"))
        error = abs(back.astype(np.float64) - array).max(block.index(-1))
        assert (error <= amax / 253 + 2.0**-150).all()


def random_values(generator, shape, special):
    """Neighbours have like magnitudes, and some are ties of the narrow formats."""
    values = generator.normal(size=shape) * 10.0 ** generator.integers(-6, 4)
    values = np.where(generator.random(shape) < 0.3, generator.integers(-64, 64, shape) / 16, values)
    if special:
        rare = generator.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, 3e38], shape)
        values = np.where(generator.random(shape) < 0.01, rare, values)
    return values


def random_case(random, size):
    format = random.choice(FORMATS)
    if random.random() < 0.5:
        shape = [random.choice([1, 2, 17, 32, 64, 100, 130]), random.choice([6, 32, 48, 64, 70, 128, 200])]
        shape[0] = min(shape[0], size // shape[1])
    else:
        shape = [max(extent, 1) for extent in random_shape(random, size, max_rank=4)]
    if format.startswith("mx"):
        *outer, last = shape or [1]
        return format, (*outer, last + last % 2 if format == "mxfp4" else last), None
    extents = [random.choice([1, 1, -1, 2, 3, 16, 32, 50, 128]) for _ in range(random.randint(0, len(shape)))]
    return format, tuple(shape), random.choice([None, tuple(extents), tuple(extents), tuple(extents)])


def check_random_call(random, size, dtypes, upload=lambda array: array, download=lambda array: array):
    """Quantise and dequantise between guarded arrays with any strides. Nothing else of their memory may change."""
    format, shape, block = random_case(random, size)
    dtype, seed = np.dtype(random.choice(dtypes)), for_details(random).randrange(1000)

    def placed(shape, dtype):
        placement = random_placement(random, shape, dtype.itemsize, writable=True)
        if random.random() < 0.4:
            placement = placement._replace(strides=np.empty(shape, dtype, random.choice("CCF")).strides, slack=0)
        return placement.build(dtype, seed), placement.build(dtype, seed)

    def check(placements, expected):
        (out, memory), (model, model_memory) = placements
        if expected.dtype in (np.uint8, np.int8, ml_dtypes.float8_e8m0fnu):
            assert_same_bits(out, expected)
        else:
            assert_same_values(out.astype(expected.dtype), expected)
        np.copyto(bits(model), bits(out))
        assert np.array_equal(memory, model_memory)

    (values, _), _ = placed(shape, dtype)
    with np.errstate(all="ignore"):
        values[...] = random_values(np.random.default_rng(seed), shape, special=random.random() < 0.3)
    expected = reference_quantize(values, format, block)
    outs = [placed(array.shape, array.dtype) for array in expected]
    pair = tuple(upload(out[0][0]) for out in outs)
    for result in restride.quantize(upload(values), format, block=block, out=pair):
        download(result)
    for out, array in zip(outs, expected):
        check(out, array)
    back = placed(shape, dtype)
    download(restride.dequantize(*pair, format, block=block, dtype=dtype, out=upload(back[0][0])))
    check(back, reference_dequantize(*expected, format, block, dtype))
