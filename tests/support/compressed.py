"""int4 and NVFP4 by the compressed-tensors package, called as llm-compressor calls it."""

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import restride

from support.casts import assert_same_values
from support.guarded import assert_same_bits, bits
from support.quantization import as_numpy, random_values
from support.strategies import random_placement

FOUR_BITS = ["int4", "int4_asymmetric", "nvfp4"]


def scheme_of(format, group=128, num_bits=4):
    if format == "nvfp4":
        weights = {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    else:
        weights = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights = QuantizationArgs(num_bits=num_bits, symmetric="asymmetric" not in format, **weights)
    stored_as = "nvfp4-pack-quantized" if format == "nvfp4" else "pack-quantized"
    return QuantizationScheme(targets=["Linear"], weights=weights, format=stored_as)


def global_scale_of(*weights):
    return min(generate_gparam(weight.min(), weight.max()) for weight in weights)


def compress(weight, scheme, global_scale=None):
    """A layer's stored tensors, its zero points before they are packed, and the weight that those stand for."""
    state, groups = {"weight": weight}, weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    if scheme.weights.type == "float":
        state["weight_global_scale"] = global_scale = global_scale_of(weight) if global_scale is None else global_scale
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, global_scale)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    return stored, zero, compressor.decompress(stored, scheme)["weight"]


def check_against_the_package(weight, format, group, place=None, upload=lambda array: array, download=lambda x: x):
    """`place` gives an array of a shape and dtype, and a function that checks the memory around it."""
    place = place or (lambda shape, dtype: (np.empty(shape, dtype), lambda: None))
    stored, zero, back = compress(weight, scheme_of(format, group))
    second = {"int4_asymmetric": zero, "nvfp4": stored.get("weight_global_scale")}.get(format)
    expected = [
        as_numpy(each) for each in (stored["weight_packed"], stored["weight_scale"], second) if each is not None
    ]
    block, (values, _) = None if format == "nvfp4" else (group,), place(weight.shape, as_numpy(weight).dtype)
    values[...] = as_numpy(weight)
    outs = [place(array.shape, array.dtype) for array in (*expected, as_numpy(back))]
    data, *planes, restored = (upload(out) for out, _ in outs)
    scale = planes[0] if second is None else tuple(planes)
    restride.quantize(upload(values), format, block=block, out=(data, scale))
    restride.dequantize(data, scale, format, block=block, dtype=back.dtype, out=restored)
    for result, (out, check_around), array in zip((data, *planes, restored), outs, (*expected, None)):
        download(result)
        check_around()
        assert_same_values(out, as_numpy(back)) if array is None else assert_same_bits(out, array)


def check_random_layout(random, format, *transfers):
    """Guarded arrays with any strides. Nothing else of their memory may change."""
    group, seed = 16 if format == "nvfp4" else random.choice([8, 24, 32, 128, -1]), random.randrange(1000)
    shape = random.choice([1, 5, 40]), random.choice([1, 3, 17, 70 if group < 128 else 2]) * max(group, 8)
    values = random_values(np.random.default_rng(seed), shape, special=False)
    values[0, :2] = -0.0, 1
    # Rows of one sign, so that 0 is neither statistic, and one of zeros.
    values[1:2], values[2:3], values[3:4] = abs(values[1:2]) + 1, -abs(values[2:3]) - 1, 0

    def place(shape, dtype):
        placement = random_placement(random, tuple(shape), dtype.itemsize, writable=True)
        if random.random() < 0.6:
            placement = placement._replace(strides=np.empty(shape, dtype, random.choice("CCF")).strides, slack=0)
        (out, memory), (model, model_memory) = placement.build(dtype, seed), placement.build(dtype, seed)

        def check_around():
            np.copyto(bits(model), bits(out))
            assert np.array_equal(memory, model_memory)

        return out, check_around

    dtype = random.choice([torch.bfloat16, torch.float16, torch.float32])
    check_against_the_package(torch.from_numpy(values).to(dtype), format, group, place, *transfers)
