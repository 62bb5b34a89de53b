"""A cast or a quantisation may round a value. One that would lose it is refused, and codes are never cast."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import restride
from restride import rules
from restride.files.lost_values import cast_into, narrows_in_one_pass

from support.checkpoints import assert_same_tensors, config_of, convert, llama, load_folder, refusal, save_folder
from support.guarded import guarded_bytes

WEIGHT = "model.layers.1.mlp.down_proj.weight"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def codes(*shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 448).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("source", "target", "kept", "lost"),
    [
        ("float32", "float16", [65519, -65519, 1e-9, np.inf, np.nan], [65520, -1e5]),
        ("bfloat16", "float16", [65280, -np.inf], [65536, -1e30]),
        (">f8", ">f4", [3.4e38, np.inf], [3.5e38, -1e300]),
        ("float32", "bfloat16", [3.38e38], [np.finfo("f4").min]),
        ("float32", "float8_e4m3fn", [464, -448, np.nan], [465, -1e5, np.inf]),
        ("float16", "float8_e5m2", [57344, np.inf], [-61440]),
        ("int32", "float16", [65519], [-70000]),
        ("complex128", "complex64", [1 + 1e38j], [1 + 1e39j]),
        ("float64", "complex64", [1e38], [1e39]),
        ("int64", "int16", [-32768, 32767], [32768, -70000]),
        ("int8", "uint64", [0, 127], [-1]),
        ("uint64", "int64", [2**63 - 1], [2**63]),
        ("float32", "uint8", [255.9, -0.9], [256, -1, np.nan, np.inf]),
        ("float64", "int64", [-(2.0**63)], [2.0**63]),
    ],
)
def test_a_value_that_the_type_cannot_hold(source, target, kept, lost):
    np.save("in.npy", array := np.array([3, *kept], source))
    options = ["--cast", target, *["--dtype", source] * (source == "bfloat16")]
    convert("in.npy", "out.npy", *options)
    assert np.load("out.npy").tobytes() == restride.contiguous(array, dtype=target).tobytes()
    for value in lost:
        np.save("in.npy", np.array([[3, 4], [value, 5]], source))
        assert "in.npy has the value" in refusal("in.npy", "out.npy", "a b -> b a", *options)


@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float16"), ("float64", "float32")],
)
@pytest.mark.parametrize("count", [64, 65, 1000])
def test_the_cast_that_checks_as_it_goes(source, target, count):
    values, result = (guarded_bytes(count * np.dtype(kind).itemsize, True).view(kind) for kind in (source, target))
    values[:] = np.random.default_rng(count).standard_normal(count)
    assert narrows_in_one_pass(result, values)
    for special in (1.5, -np.inf, np.nan):
        values[count // 2] = special
        cast_into(result, values, "x", False)
        assert result.tobytes() == values.astype(target).tobytes()
    for at in (0, count // 3, count - 1):
        values[:] = np.where(np.arange(count) == at, ml_dtypes.finfo(source).min, 1)
        with pytest.raises(ValueError, match="x has the value"):
            cast_into(result, values, "x", False)


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        (1e5, ["--cast", "float16"], "would make inf"),
        (0.5, ["--cast", "int8", "--match", WEIGHT], "--quantize"),
        (0.5, ["--cast", "bool", "--match", WEIGHT], "--quantize"),
        *(
            (value, ["--quantize", format], "infinite, NaN")
            for format in ("int8", "float8_e4m3fn", "mxfp8", "mxfp4")
            for value in (-np.inf, np.nan)
        ),
    ],
)
def test_the_refusal_names_the_tensor(value, options, cause):
    (tensors := llama())[WEIGHT][-1, -1] = value
    save_folder("in", tensors)
    message = refusal("in", "in", *options)
    assert WEIGHT in message and cause in message


@pytest.mark.parametrize("format", ["int8", "float8_e4m3fn", "mxfp8", "mxfp4"])
def test_huge_finite_weights_are_quantised_but_do_not_become_float16(format):
    (tensors := llama())[WEIGHT][0, 0] = torch.finfo(torch.bfloat16).max
    save_folder("in", tensors)
    convert("in", "small", "--quantize", format)
    assert WEIGHT in refusal("small", "out", "--dequantize", "--cast", "float16")


def test_an_array_may_be_truncated_but_not_to_nothing():
    np.save("in.npy", np.array([0.5, -0.25, 0]))
    assert "--quantize" in refusal("in.npy", "out.npy", "--cast", "int8")
    np.save("in.npy", np.array([0.5, -1.25, 0]))
    convert("in.npy", "out.npy", "--cast", "int8")
    assert np.load("out.npy").tolist() == [0, -1, 0]


UNPAIRED = {
    "another name": {"x.weight": codes(4, 4), "x.step": torch.rand(1, 1)},
    "ComfyUI": {"x.weight": codes(4, 4), "x.scale_weight": torch.rand(())},
    "another block": {"x.weight": codes(6, 6), "x.weight_scale_inv": torch.rand(2, 3)},
    "e5m2": {"x.weight": codes(4, 4).to(torch.float8_e5m2), "x.weight_scale": torch.rand(1)},
    "no scale": {"x.weight": codes(4, 4)},
    "no data": {"x.weight_scale_inv": torch.rand(2, 2)},
    "GPTQ": {"x.qweight": torch.ones(2, 4).int(), "x.qzeros": torch.ones(1, 1).int(), "x.scales": torch.rand(1, 4)},
    "bitsandbytes": {"x.weight": torch.ones(8, 1).byte(), "x.weight.absmax": torch.rand(2)},
    "quanto": {"x.weight._data": torch.ones(4, 4).char(), "x.weight._scale": torch.rand(4, 1)},
    "a suffix": {"x.w1": torch.ones(4, 4).byte(), "x.w1_s": torch.rand(4)},
    "any name": {"x.weight": codes(4, 4), "x.alpha": torch.rand(())},
    "elsewhere": {"x.weight": codes(4, 4), "scales.x.weight": torch.rand(())},
    "NVFP4": {"x.weight": torch.ones(4, 8).byte(), "x.weight_scale": codes(4, 1), "x.weight_scale_3": torch.rand(())},
}


@pytest.mark.parametrize("config", [{}, {"quantization_config": FP8}], ids=["bare", "described"])
@pytest.mark.parametrize("kind", UNPAIRED)
def test_what_looks_quantised_is_never_cast_and_never_left_behind(kind, config):
    others = {"y.weight": codes(4, 4), "y.weight_scale_inv": torch.rand(1, 1)}
    save_folder("in", UNPAIRED[kind] | others | {"norm": torch.ones(2)}, **config)
    assert "look quantised" in convert("in", "out", "--cast", "bfloat16")
    assert_same_tensors(load_folder("out"), UNPAIRED[kind] | others | {"norm": torch.ones(2).bfloat16()})
    for options in (["--dequantize"], ["--dequantize", "--match", "y.*"], ["--dequantize", "--quantize", "int8"]):
        assert "'x." in refusal("in", "new", *options)
    if len(UNPAIRED[kind]) > 1:
        assert "scales" in refusal("in", "new", "--cast", "bfloat16", "--match", "x.*")
        assert "scales" in refusal("in", "new", "a b -> b a", "--match", next(iter(UNPAIRED[kind])))


def test_a_model_that_was_cast_to_float8_is_cast_back():
    save_folder("in", tensors := llama())
    convert("in", "small", "--cast", "float8_e4m3fn")
    convert("small", "out", "--cast", "float32")
    assert_same_tensors(load_folder("out"), {name: t.to(torch.float8_e4m3fn).float() for name, t in tensors.items()})


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_a_matrix_may_not_underflow_to_nothing(dtype):
    save_folder("in", llama() | {"key.bias": torch.full((4,), 1e-9)})
    convert("in", "out", "--cast", dtype)
    save_folder("tiny", llama() | {WEIGHT: torch.full((4, 4), 1e-9)})
    assert WEIGHT in refusal("tiny", "new", "--cast", dtype)


def test_small_int8_experts_survive_scales_in_float16():
    names = [f"model.layers.0.block_sparse_moe.experts.0.w{number}.weight" for number in (1, 2, 3)]
    rows = torch.linspace(-1, 1, 64) * torch.tensor([[4e-6], [5e-5], [1], [0]])
    save_folder("in", dict.fromkeys(names, rows.half()), model_type="mixtral", torch_dtype="float16")
    convert("in", "small", "--quantize", "int8")
    convert("small", "out", "--dequantize")
    assert load_folder("small")[f"{names[0]}_scale"].dtype == torch.float16
    assert ((load_folder("out")[names[0]] - rows.half()).abs() <= rows.amax(1, keepdim=True) / 50).all()


@pytest.mark.parametrize(("kind", "dim"), [("llama4_text", 2), ("qwen3_moe", 1), ("qwen3_vl_moe", None)])
def test_each_rank_gets_some_of_gate_and_up_in_a_stack(kind, dim):
    name, stack = "model.layers.0.mlp.experts.gate_up_proj", torch.arange(32.0).view(2, 4, 4)
    save_folder("in", {name: stack}, model_type=kind)
    restride.convert("in", ["a", "b"], rules.shard(name, dim=0))
    if dim is None:
        with pytest.raises(ValueError, match="expected their ratio"):
            restride.convert("in", ["0", "1"], rules.shard(name, dim=2))
    else:
        restride.convert("in", ["0", "1"], rules.rearrange("e a b -> e b a"), rules.shard(name, dim=3 - dim))
        assert torch.equal(load_folder("0")[name].mT, stack.index_select(dim, torch.tensor([0, 2])))


def test_float8_without_scales_is_cast_when_it_is_named():
    save_file({"x.weight": codes(4, 4)}, "in.safetensors")
    convert("in.safetensors", "out.safetensors", "--cast", "float32", "--match", "*")
    assert_same_tensors(load_file("out.safetensors"), {"x.weight": codes(4, 4).float()})


def test_a_file_that_was_quantised_alone_describes_itself_in_its_folder():
    save_folder("in", {"a.weight": torch.randn(192, 192).bfloat16() * torch.arange(192.0).bfloat16()}, 0)
    path = "in/model.safetensors"
    convert(path, "small.safetensors", "--quantize", "float8_e4m3fn", "--block", "100,100")
    os.replace("small.safetensors", path)
    convert(path, "alone.safetensors", "--dequantize")
    convert("in", "copy")
    assert config_of("copy")["quantization_config"]["weight_block_size"] == [100, 100]
    convert("copy/model.safetensors", "beside.safetensors", "--dequantize")
    assert_same_tensors(load_file("beside.safetensors"), load_file("alone.safetensors"))
    for source in ("in", "copy"):
        convert(source, "out", "--dequantize")
        assert_same_tensors(load_folder("out"), load_file("alone.safetensors"))
        assert not any(b"quantization_config" in file.read_bytes() for file in Path("out").iterdir())
    save_file(load_file(path), "bare.safetensors")
    assert "--block" in refusal("bare.safetensors", "out.safetensors", "--dequantize")


@pytest.mark.parametrize("destination", ["out", "in"])
@pytest.mark.parametrize("key", ["quantization_config", "compression_config", None])
def test_nothing_describes_the_old_format_after_dequantising(key, destination):
    attention = "model.layers.0.self_attn"
    leaves = "input_scale", "input_zero_point", "weight_zero_point", "output_scale", "k_scale"
    tensors = {f"{attention}.k_proj.{leaf}": torch.zeros(1) for leaf in leaves} | {
        f"{attention}.v_scale": torch.ones(())
    }
    tensors |= {f"{attention}.k_proj.weight": codes(4, 4), f"{attention}.k_proj.weight_scale": torch.ones(1)}
    save_folder("in", tensors, **({key: FP8, "llm_config": {key: FP8}} if key else {}))
    for name in ("hf_quant_config.json", "quantize_config.json", "recipe.yaml"):
        Path("in", name).write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    convert("in", destination, "--dequantize")
    assert_same_tensors(load_folder(destination), {f"{attention}.k_proj.weight": codes(4, 4).bfloat16()})
    assert not [name for name in os.listdir(destination) if "quant" in name or "recipe" in name]
    assert config_of(destination) == {"torch_dtype": "bfloat16", **({"llm_config": {}} if key else {})}


def test_a_scale_of_unknown_meaning_is_refused():
    save_folder("in", {"a.weight": codes(4, 4), "a.weight_scale": torch.ones(1), "a.pre_quant_scale": torch.ones(4)})
    assert "pre_quant_scale" in refusal("in", "out", "--dequantize")


@pytest.mark.parametrize(
    ("model_type", "name", "dtypes"),
    [
        ("deepseek_v3", "model.layers.3.mlp.gate.e_score_correction_bias", ["bfloat16", "float16"]),
        ("glm4_moe", "model.layers.3.mlp.gate.e_score_correction_bias", ["bfloat16", "float16"]),
        (None, "blocks.0.scale_shift_table", ["bfloat16", "float16"]),
        ("of_its_own", "layers.3.router.expert_bias", ["bfloat16", "float16"]),
        ("t5", "encoder.block.0.layer.1.DenseReluDense.wo.weight", ["float16"]),
    ],
)
def test_what_the_loader_keeps_in_float32_stays_so(model_type, name, dtypes):
    tensors = {name: torch.linspace(7, 7.25, 256), "norm.weight": torch.ones(2)}
    tensors |= {"a.weight": codes(4, 4), "a.weight_scale_inv": torch.ones(1, 1)}
    save_folder(
        "in",
        tensors,
        model_type=model_type,
        _class_name="WanTransformer3DModel",
        torch_dtype="float32",
        quantization_config=FP8,
    )
    for dtype in ("bfloat16", "float16"):
        convert("in", dtype, "--dequantize", "--cast", dtype)
        assert load_folder(dtype)[name].dtype == getattr(torch, "float32" if dtype in dtypes else dtype)
        assert config_of(dtype)["torch_dtype"] == dtype


@pytest.mark.parametrize(
    "dtype",
    [[(("title", "f1"), "u1"), ("f2", "<i2")], [(("f1", "<f1"), "u1")], [("a", [("x", "u1"), (("t", "|f1"), "u1")])]],
)
def test_a_field_that_is_named_like_a_type_keeps_its_name(dtype):
    np.save("in.npy", np.ones((2, 3), dtype))
    convert("in.npy", "out.npy", "a b -> b a")
    assert np.load("out.npy").dtype == np.dtype(dtype)


def test_a_field_of_float8_e5m2_becomes_bytes():
    np.save("in.npy", np.ones(2, [("f1", ml_dtypes.float8_e5m2), ("b", "u1")]))
    convert("in.npy", "out.npy")
    assert np.load("out.npy").dtype == np.dtype([("f1", "V1"), ("b", "u1")])


@pytest.mark.parametrize("in_one_pass", [True, False])
@pytest.mark.parametrize("is_transposed", [True, False])
def test_each_rank_gets_a_share_of_each_fused_part(in_one_pass, is_transposed):
    save_folder("in", tensors := llama())
    steps = [rules.fuse(["q_proj", "k_proj"], "qk"), rules.fuse(["qk", "v_proj"], "all"), rules.cast("float32")]
    steps += [rules.rearrange("o i -> i o", match="*.all.*")] * is_transposed
    if not in_one_pass:
        restride.convert("in", "in", *steps)
    restride.convert("in", ["0", "1"], *steps * in_one_pass, rules.shard("*.all.*", dim=int(is_transposed)))
    restride.convert("1", ["2", "3"], rules.shard("*.all.*", dim=int(is_transposed)))
    for rank, (ranks, number) in {"0": (2, 0), "1": (2, 1), "3": (4, 3)}.items():
        parts = [tensors[f"model.layers.0.self_attn.{part}_proj.weight"].chunk(ranks)[number] for part in "qkv"]
        found = load_folder(rank)["model.layers.0.self_attn.all.weight"]
        assert torch.equal(found.T if is_transposed else found, torch.cat(parts).float())


def test_tensors_that_were_published_fused():
    rows = torch.arange(8.0).view(8, 1)
    save_file({"a.gate_up_proj.weight": rows, "a.qkv_proj.weight": rows.clone()}, "in.safetensors")
    for ratio, expected in [({}, [0, 1, 4, 5]), ({"ratio": (1,)}, [0, 1, 2, 3])]:
        restride.convert("in.safetensors", ["0", "1"], rules.shard("*gate_up*", dim=0, **ratio))
        assert load_file("0")["a.gate_up_proj.weight"].flatten().tolist() == expected
        with safe_open("0", "pt") as file:
            assert file.metadata() is None
    with pytest.raises(ValueError, match="expected their ratio"):
        restride.convert("in.safetensors", ["0", "1"], rules.shard("*qkv*", dim=0))
    mixed = rules.fuse(["gate_up_proj", "qkv_proj"], "x"), rules.rearrange("(a b) c -> (b a) c", a=2)
    with pytest.raises(ValueError, match="expected their ratio"):
        restride.convert("in.safetensors", ["0", "1"], *mixed, rules.shard("*", dim=0))
