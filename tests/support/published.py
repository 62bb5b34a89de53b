"""Layers as GPTQ, AWQ, ModelOpt and DeepSeek store them, with the weights that their own code computes from them.

The formulas follow AutoGPTQ 0.7.1, AutoAWQ 0.2.6 and ModelOpt 0.49. Each function gives (tensors, weight, description).
"""

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _random(shape, bits, seed):
    return torch.randint(1 << bits, shape, generator=torch.Generator().manual_seed(seed))


def _words(codes, bits):
    """Each row as a stream of bits, lowest first."""
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=1, bitorder="little").copy().view("<i4"))


def _integers(rows, columns, bits, group, is_reordered=False):
    groups = torch.arange(columns) // (columns if group == -1 else group)
    shape = rows, int(groups[-1]) + 1
    codes, zeros, scales = _random((rows, columns), bits, 0), _random(shape, bits, 1), _random(shape, 10, 2) / 2**16
    if is_reordered:
        groups = groups[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
    return codes, zeros, scales.half(), groups, scales.half()[:, groups] * (codes - zeros[:, groups]).half()


def gptq(bits=4, group=32, is_reordered=False, version="gptq", rows=96, columns=160):
    codes, zeros, scales, groups, weight = _integers(rows, columns, bits, group, is_reordered)
    stored_zeros = _words((zeros.T - int(version == "gptq")) % (1 << bits), bits)
    tensors = {"qweight": _words(codes, bits).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups.int()}
    described = {"bits": bits, "group_size": group, "desc_act": is_reordered, "checkpoint_format": version}
    return tensors, weight, {"quant_method": "gptq", **described}


def awq(group=32):
    codes, zeros, scales, _, weight = _integers(104, 160, 4, group)

    def packed(matrix):
        return _words(matrix.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    described = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, weight, described


def compressed(bits=4, group=32, is_reordered=False, is_packed=True):
    """Asymmetric, with a number of rows that leaves the last word of zero points partly empty."""
    codes, zeros, scales, groups, weight = _integers(99, 160, bits, group, is_reordered)
    codes, zeros = ((each - (1 << bits - 1)).to(torch.int8) for each in (codes, zeros))
    tensors = {"weight": codes, "weight_zero_point": zeros}
    if is_packed:
        tensors = {"weight_packed": pack_to_int32(codes, bits), "weight_zero_point": pack_to_int32(zeros, bits, 0)}
        tensors |= {"weight_shape": torch.tensor(codes.shape)} | (
            {"weight_g_idx": groups.int()} if is_reordered else {}
        )
    weights = {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    weights |= {"num_bits": bits, "type": "int", "symmetric": False, "actorder": "group" if is_reordered else None}
    described = {"quant_method": "compressed-tensors", "format": "pack-quantized" if is_packed else "int-quantized"}
    described["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return tensors | {"weight_scale": scales}, weight, described


def _four_bit_floats():
    codes = _random((40, 96), 4, 0)
    return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8), E2M1[codes]


def modelopt_nvfp4(is_described=True):
    (data, values), second = _four_bit_floats(), torch.tensor(0.37 / 2688)
    scale = (_random((40, 6), 9, 1) * 0.87).to(torch.float8_e4m3fn)
    tensors = {"weight": data, "weight_scale": scale, "weight_scale_2": second, "input_scale": torch.tensor(0.1)}
    weight = values * (scale.float() * second).repeat_interleave(16, 1)
    # Older checkpoints have their description only in hf_quant_config.json.
    described = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]} if is_described else {}
    return tensors, weight.half(), described


def _float8(shape):
    data, scale = (_random((256, 256), 9, 0) - 256).to(torch.float8_e4m3fn), _random(shape, 10, 1) / 77777
    grid = scale.reshape(shape[0] if shape else 1, -1)
    weight = data.float() * grid.repeat_interleave(256 // len(grid), 0).repeat_interleave(256 // grid.shape[1], 1)
    return data, scale, weight.half()


def modelopt_float8(algorithm, shape):
    data, scale, weight = _float8(shape)
    tensors = {"weight": data, "weight_scale": scale, "input_scale": torch.tensor(0.1)}
    return tensors, weight, {"quant_method": "modelopt", "quant_algo": algorithm}


def deepseek(is_expert):
    described = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    if not is_expert:
        data, scale, weight = _float8((2, 2))
        return {"weight": data, "scale": scale}, weight, described
    (data, values), exponents = _four_bit_floats(), _random((40, 3), 3, 1) + 118
    tensors = {"weight": data.view(torch.int8), "scale": exponents.to(torch.uint8).view(torch.float8_e8m0fnu)}
    return tensors, (values * (2.0 ** (exponents - 127)).repeat_interleave(32, 1)).half(), described


LAYERS = {
    "gptq": gptq,
    "gptq v2": lambda: gptq(version="gptq_v2", group=-1),
    "gptq with a partial group": lambda: gptq(group=64),
    "gptq reordered": lambda: gptq(is_reordered=True),
    "gptq 2 bits": lambda: gptq(2),
    "gptq 3 bits": lambda: gptq(3, is_reordered=True),
    "gptq 8 bits": lambda: gptq(8),
    "awq": awq,
    "awq rows": lambda: awq(-1),
    "asymmetric": compressed,
    "asymmetric rows": lambda: compressed(group=-1),
    "asymmetric reordered": lambda: compressed(is_reordered=True),
    "asymmetric 8 bits": lambda: compressed(8),
    "asymmetric bytes": lambda: compressed(8, -1, is_packed=False),
    "modelopt nvfp4": modelopt_nvfp4,
    "modelopt nvfp4 undescribed": lambda: modelopt_nvfp4(False),
    "modelopt float8": lambda: modelopt_float8("FP8", ()),
    "modelopt float8 rows": lambda: modelopt_float8("FP8_PER_CHANNEL_PER_TOKEN", (256,)),
    "modelopt float8 blocks": lambda: modelopt_float8("FP8_PB_WO", (2, 1, 2, 1)),
    "float8 with .scale": lambda: deepseek(False),
    "mxfp4 with .scale": lambda: deepseek(True),
}
