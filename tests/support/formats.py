"""A format that restride does not have: a declaration, and beside it the same arithmetic in NumPy."""

import numpy as np

from restride import Layout, arrays
from restride.formats.format import PORTABLE, Format, Plane, as_float, round_to_byte
from restride.formats.packing import BitField, Packing
from restride.jit import casts
from restride.runtime.quantization import run_format

from support.guarded import assert_same_bits, bits
from support.strategies import random_placement

BYTE, HALF = np.dtype(np.uint8), np.dtype(np.float16)


def _unsigned(code):
    return code.resize(32).cast("sitofp", "float")


class InlineInt5(Format):
    """`x = (code - 16) * scale`, laid out as GGUF's Q5_0: a float16 scale, the 32 top bits, and 32 low nibbles."""

    data_dtypes = (BYTE,)
    packing = Packing(BitField(4, Layout((16, 2), (2, 1)), start=6), BitField(1, Layout(32, 1), start=2))
    planes = (Plane(HALF, start_in_pack=0),)
    block = 32

    def choose(self, measured, given):
        scale = as_float(measured[0]).maximum(2.0**-8).binary("div", 15.0)
        return [casts.encode(scale, HALF, PORTABLE)], [scale]

    def encode(self, bits, dtype, factors, ordinary, target):
        return round_to_byte(casts.decode(bits, dtype, target).binary("div", factors[0]) + 16.0)

    def read(self, entries):
        return [casts.decode(entries[0], HALF, PORTABLE)]

    def decode(self, code, factors, target):
        return (_unsigned(code) - 16.0) * factors[0]

    def reference(self, values, blocks):
        scale = np.maximum(blocks.reduce(np.maximum, abs(values)), np.float32(2**-8)) / np.float32(15)
        codes = np.rint(values / blocks.spread(scale) + 16).astype(BYTE)
        packs = codes.reshape(*scale.shape, 32)
        fields = (
            scale.astype(HALF)[..., None].view(BYTE),
            np.packbits(packs >> 4, axis=-1, bitorder="little"),
            packs[..., :16] & 15 | packs[..., 16:] << 4,
        )
        back = (codes - np.float32(16)) * blocks.spread(scale.astype(HALF).astype(np.float32))
        return np.concatenate(fields, axis=-1).reshape(*values.shape[:-1], -1), [], back


class _Blocks:
    def __init__(self, shape, block):
        self._shape, self._steps = shape, [extent if step == -1 else step for extent, step in zip(shape, block)]

    def reduce(self, function, values):
        for dim, step in enumerate(self._steps):
            values = function.reduceat(values, np.arange(0, self._shape[dim], step), axis=dim)
        return np.ascontiguousarray(values)

    def spread(self, plane):
        return plane[np.ix_(*(np.arange(extent) // step for extent, step in zip(self._shape, self._steps)))]


def check_declared_format(format, random, size, upload=lambda array: array, download=lambda array: array):
    """Quantise and dequantise between guarded arrays with any strides. Nothing else of their memory may change."""
    codes, seed = format.packing.codes, random.randrange(1000)
    shape = [random.choice([1, 3]), random.choice([1, 5, 40, 130]), codes * random.choice([1, 3, 16, 21, 70])]
    shape[1] = max(1, min(shape[1], size // shape[0] // shape[2]))
    block = (random.choice([1, 1, -1]), random.choice([1, 1, 16, -1]), random.choice([codes, 4 * codes, 128, -1]))
    block, dtype = (1, 1, format.block) if format.block else block, np.dtype(random.choice(["bfloat16", "f2", "f4"]))

    def placed(shape, dtype):
        placement = random_placement(random, shape, dtype.itemsize, writable=True)
        if random.random() < 0.6:
            placement = placement._replace(strides=np.empty(shape, dtype, random.choice("CCF")).strides, slack=0)
        return placement.build(dtype, seed), placement.build(dtype, seed)

    def run(encodes, *given):
        values, data, *planes = (arrays.operand(array, write=True) for array in given)
        run_format(format, block, values, data, planes, encodes)

    def check(placements, uploaded, expected):
        (out, memory), (model, model_memory) = placements
        download(uploaded)
        assert_same_bits(out, expected)
        np.copyto(bits(model), bits(out))
        assert np.array_equal(memory, model_memory)

    # Some rows have values of one sign only, so that 0 is neither statistic.
    generator, ((values, _), _) = np.random.default_rng(seed), placed(shape, dtype)
    values[...] = generator.normal(size=shape) + generator.choice([-9, 0, 0, 9], (*shape[:2], 1))
    data, planes, back = format.reference(np.array(values, np.float32, order="C"), _Blocks(shape, block))
    outs = [placed(array.shape, array.dtype) for array in (data, *planes)]
    results = [upload(out[0][0]) for out in outs]
    run(True, upload(values), *results)
    for each in zip(outs, results, (data, *planes)):
        check(*each)
    restored = placed(shape, dtype)
    run(False, uploaded := upload(restored[0][0]), *results)
    check(restored, uploaded, back.astype(dtype))
