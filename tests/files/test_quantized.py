"""Quantised checkpoints: their names, their bits and their quantization_config."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import restride
from restride import rules
from restride.files import blocks, tiles

from support.checkpoints import assert_same_tensors, config_of, convert, llama, load_folder, refusal, save_folder
from support.quantization import as_numpy, reference_dequantize, reference_quantize

PLAIN = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "modules_to_not_convert": PLAIN}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
BY_TOKEN = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": True, "strategy": "token"}


def compressed(format, inputs=None, **strategy):
    kind = "int" if format == "int" else "float"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": False, **strategy}
    group = {"targets": ["Linear"], "weights": weights, "format": f"{format}-quantized"}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{format}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | ({"input_activations": inputs} if inputs else {})},
        "ignore": PLAIN,
    }


def as_torch(array):
    dtype = getattr(torch, array.dtype.name.replace("float8_e8m0fnu", "uint8"))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def round_trip(tensor, format, block, dtype="bfloat16"):
    pair = reference_quantize(as_numpy(tensor), format, block)
    return *map(as_torch, pair), as_torch(reference_dequantize(*pair, format, block, dtype))


@pytest.mark.parametrize("tile_bytes", [3000, 1 << 20])
@pytest.mark.parametrize(
    ("format", "option", "block", "suffix", "described"),
    [
        ("float8_e4m3fn", None, (128, 128), "_scale_inv", FP8 | {"weight_block_size": [128, 128]}),
        ("float8_e4m3fn", "24, 50", (24, 50), "_scale_inv", FP8 | {"weight_block_size": [24, 50]}),
        ("float8_e4m3fn", "-1,-1", (-1, -1), "_scale", compressed("float", strategy="tensor")),
        ("float8_e4m3fn", "1,-1", (1, -1), "_scale", compressed("float", strategy="channel")),
        ("int8", None, (1, -1), "_scale", compressed("int", BY_TOKEN, strategy="channel")),
        ("int8", "32", (1, 32), "_scale", compressed("int", strategy="block", block_structure=[1, 32])),
        ("mxfp8", None, None, "_scale", compressed("mxfp8", **MX)),
        ("mxfp4", None, None, "_scale", compressed("mxfp4-pack", num_bits=4, **MX)),
    ],
)
def test_there_and_back(monkeypatch, tile_bytes, format, option, block, suffix, described):
    monkeypatch.setattr(tiles, "TILE_BYTES", tile_bytes)
    save_folder("in", tensors := llama())
    stored, restored = {}, dict(tensors)
    for name, tensor in tensors.items():
        if "_proj" not in name:
            stored[name] = tensor
            continue
        data, scale, restored[name] = round_trip(tensor, format, block)
        stored[f"{name}_packed" if format == "mxfp4" else name] = data
        stored[name + suffix] = scale[0] if block == (-1, -1) else scale
    assert "12 of 17" in convert("in", "small", "--quantize", format, *(["--block", option] if option else []))
    assert_same_tensors(load_folder("small"), stored)
    assert config_of("small") == config_of("in") | {"quantization_config": described}
    # Here the scales lie in other shards than their data, as they do in DeepSeek's checkpoints.
    save_folder("published", stored, **config_of("small"))
    convert("published", "back", "--dequantize")
    assert_same_tensors(load_folder("back"), restored)
    assert config_of("back") == config_of("in")
    convert("published", "copy")
    assert_same_tensors(load_folder("copy"), stored)


def test_stacked_experts_are_stored_transposed_in_mxfp4():
    name, other = "model.layers.0.mlp.experts.down_proj", "model.layers.0.self_attn.q_proj.weight"
    tensors = {
        name: torch.randn(3, 64, 10, generator=torch.Generator().manual_seed(0)).bfloat16(),
        other: torch.eye(32),
    }
    save_folder("in", tensors, 0, model_type="gpt_oss")
    assert "transformers" not in convert("in", "small", "--quantize", "mxfp4")
    data, scale, values = round_trip(tensors[name].mT, "mxfp4", None)
    expected = {f"{name}_blocks": data.view(3, 10, 2, 16), f"{name}_scales": scale, other: tensors[other]}
    assert_same_tensors(load_folder("small"), expected)
    restride.convert("small", ["a", "b"], rules.shard("*down_proj", dim=1), rules.dequantize())
    assert_same_tensors(load_folder("b"), tensors | {name: values.mT[:, 32:]})
    with pytest.raises(ValueError, match="stored transposed"):
        restride.convert("small", "c", rules.rename("experts", "stack"))


@pytest.mark.parametrize(
    ("suffix", "shape", "dtype", "block"),
    [
        ("_scale_inv", (2, 3), torch.bfloat16, (128, 128)),
        ("_scale_inv", (2, 3), torch.float8_e8m0fnu, (128, 128)),
        ("_scale", (), torch.float32, None),
        ("_scale", (130, 1), torch.float16, (1, -1)),
    ],
)
def test_other_publishers_scales(suffix, shape, dtype, block):
    generator = torch.Generator().manual_seed(0)
    data, scale = (
        torch.randn(130, 260, generator=generator).to(torch.float8_e4m3fn),
        torch.rand(shape, generator=generator).to(dtype),
    )
    tensors = {"a.weight": data, f"a.weight{suffix}": scale, "a.input_scale": torch.ones(())}
    save_folder("in", tensors, torch_dtype="float16", text_config={"quantization_config": {"quant_method": "fp8"}})
    convert("in", "out", "--dequantize")
    expected = reference_dequantize(as_numpy(data), scale.float().numpy(), "float8_e4m3fn", block, "float16")
    assert_same_tensors(load_folder("out"), {"a.weight": as_torch(expected)})
    assert config_of("out") == {"torch_dtype": "float16", "text_config": {}}


def test_the_description_follows_each_change():
    save_folder("in", llama(), model_type="llama")
    convert("in", "in", "--quantize", "float8_e4m3fn")
    convert("in", "in", "--dequantize", "--match", "*0.mlp.down*")
    skipped = config_of("in")["quantization_config"]["modules_to_not_convert"]
    assert {*PLAIN, "model.layers.0.mlp.down_proj"} <= set(skipped) and "model.layers.1.mlp.down_proj" not in skipped
    assert "only one" in refusal("in", "in", "--quantize", "int8")
    assert "already" in refusal("in", "in", "--quantize", "int8", "--match", "*q_proj*")
    assert "dequantize it first" in refusal("in", "in", "a b -> b a", "--match", "*q_proj*")
    convert("in", "in", "--cast", "float16")
    assert {t.dtype for name, t in load_folder("in").items() if "scale" in name} == {torch.float32}
    restride.convert("in", "in", rules.rename("gate", "router"))
    assert "model.layers.1.mlp.router" in config_of("in")["quantization_config"]["modules_to_not_convert"]
    convert("in", "in", "--dequantize", "--quantize", "mxfp4")
    assert config_of("in")["quantization_config"].keys() == {*compressed("mxfp4-pack"), "dequantize"}


def test_a_single_file_describes_itself_in_its_metadata():
    save_file({"a.weight": (weight := llama()["model.embed_tokens.weight"])}, "in.safetensors")
    convert("in.safetensors", "small.safetensors", "a b -> b a", "--quantize", "float8_e4m3fn", "--block", "20,20")
    expected = {"a.weight": round_trip(weight.T, "float8_e4m3fn", (20, 20), "float32")[2]}
    convert("small.safetensors", "out.safetensors", "--dequantize", "--cast", "float32")
    assert_same_tensors(load_file("out.safetensors"), expected)
    assert b"quantization_config" not in Path("out.safetensors").read_bytes()
    save_file(load_file("small.safetensors"), "bare.safetensors")
    assert "--block" in refusal("bare.safetensors", "out.safetensors", "--dequantize")
    convert("bare.safetensors", "out.safetensors", "--dequantize", "--block", "20,20", "--cast", "float32")
    assert_same_tensors(load_file("out.safetensors"), expected)
    assert "2 of 2" in convert("bare.safetensors", "out.safetensors", "a b -> b a")
    np.save("in.npy", np.ones((2, 2)))
    assert "one array" in refusal("in.npy", "out.npy", "--quantize", "int8")


@pytest.mark.parametrize(
    ("described", "extra", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "cannot read"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, {}, "cannot read"),
        ({"quant_method": "fp8", "weight_block_size": [0]}, {}, "two positive"),
        ({"quant_method": "fp8"}, {"a.weight_zero_point": torch.ones(1)}, "symmetric"),
        ({"quant_method": "fp8"}, {"b.weight": torch.ones(2, 2, dtype=torch.int8)}, "has no scales"),
    ],
)
def test_what_would_be_misread_is_refused(described, extra, cause):
    tensors = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(1), **extra}
    save_folder("in", tensors, quantization_config=described)
    assert cause in refusal("in", "out", "--dequantize") and cause in refusal("in", "out", "--quantize", "int8")


def test_limits_of_blocks(monkeypatch):
    save_folder("in", llama(inner=40))
    assert "multiple of 32" in refusal("in", "out", "--quantize", "mxfp8", "--match", "*down_proj*")
    convert("in", "out", "--quantize", "mxfp8")
    assert "model.layers.0.mlp.down_proj" in json.dumps(config_of("out"))
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 1000)
    assert "a block takes" in refusal("in", "out", "--quantize", "int8", "--block", "-1,-1")


@pytest.mark.parametrize(
    ("format", "block"), [("float8_e4m3fn", (16, 16)), ("int8", (16, 8)), ("mxfp8", None), ("mxfp4", None)]
)
def test_scales_follow_their_data_through_fusing_and_sharding(monkeypatch, format, block):
    monkeypatch.setattr(tiles, "TILE_BYTES", 2000)
    save_folder("in", llama())
    quantize = rules.quantize(format, block=block)
    steps = [
        rules.fuse(["q_proj", "k_proj", "v_proj"], "qkv"),
        rules.shard("*qkv*", dim=0, ratio=(2, 1, 1)),
        rules.shard("*o_proj*", dim=-1),
    ]
    restride.convert("in", "small", quantize)
    restride.convert("small", ["a0", "a1"], *steps)
    restride.convert("in", ["b0", "b1"], *steps, quantize)
    restride.convert("in", ["c0", "c1"], quantize, *steps)
    for path in ("a0", "a1", "c0", "c1"):
        assert_same_tensors(load_folder(path), load_folder(f"b{path[1]}"))
        assert config_of(path) == config_of("b0")
    with pytest.raises(ValueError, match="inside a quantised block"):
        restride.convert("small", list("0123456789abcdef"), steps[2])


def test_a_scale_for_each_row_is_shared_by_shards_of_the_columns():
    save_folder("in", llama())
    steps = rules.shard("*o_proj*", dim=1), rules.dequantize()
    restride.convert("in", ["a0", "a1"], rules.quantize("int8"), *steps)
    restride.convert("in", ["b0", "b1"], rules.quantize("int8"), *steps[::-1])
    assert_same_tensors(load_folder("a1"), load_folder("b1"))
    with pytest.raises(ValueError, match="scale of its own"):
        restride.convert("in", "out", rules.quantize("int8"), rules.fuse(["q_proj", "o_proj"], "qo", dim=1))
