"""Writing int4 and NVFP4 checkpoints, and reading those of other makers."""

import json
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import restride
from restride import rules
from restride.files import tiles
from restride.files.global_scale import GlobalScale
from restride.files.lazy import Constant

from support import published
from support.checkpoints import assert_same_tensors, config_of, convert, llama, load_folder, refusal, save_folder
from support.compressed import FOUR_BITS, compress, global_scale_of, scheme_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYER = "model.layers.0.mlp.down_proj"
HEAD = {"lm_head.weight": torch.eye(4).half()}
QKV = ["q_proj", "k_proj", "v_proj"]


def save_layer(path, tensors, described, layer=LAYER, **config):
    tensors = {f"{layer}.{leaf}": tensor for leaf, tensor in tensors.items()} | HEAD
    config |= {"quantization_config": described} if described else {}
    save_folder(path, tensors, 2, torch_dtype="float16", **config)


@pytest.mark.parametrize("tile_bytes", [3000, 1 << 20])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_the_tensors_of_compressed_tensors(monkeypatch, format, tile_bytes):
    monkeypatch.setattr(tiles, "TILE_BYTES", tile_bytes)
    tensors = llama(128, 256) | {"model.layers.0.mlp.up_proj.weight": torch.full((13, 128), 9.0).bfloat16()}
    save_folder("in", tensors)
    stored, restored = dict(tensors), dict(tensors)
    for name in [name for name in tensors if "_proj" in name]:
        outer, leaf, _ = name.rsplit(".", 2)
        joined = next((names for names in (QKV, ["gate_proj", "up_proj"]) if leaf in names), [leaf])
        shared = global_scale_of(*(tensors.get(f"{outer}.{other}.weight", tensors[name]) for other in joined))
        parts, _, restored[name] = compress(stored.pop(name), scheme_of(format), shared if format == "nvfp4" else None)
        stored |= {f"{outer}.{leaf}.{key}": part for key, part in parts.items()}
    convert("in", "small", "--quantize", format)
    assert_same_tensors(load_folder("small"), stored)
    (group,) = config_of("small")["quantization_config"]["config_groups"].values()
    assert type(scheme_of(format))(**group) == scheme_of(format)
    convert("small", "back", "--dequantize")
    assert_same_tensors(load_folder("back"), restored)
    assert config_of("back") == config_of("in")
    convert("small", "copy")
    assert_same_tensors(load_folder("copy"), stored)
    # The destination holds the source in another format, so it is no other model.
    convert("in", "small", "--quantize", "int8")


@pytest.mark.parametrize("format", FOUR_BITS)
def test_empty_matrices_and_zeros(format):
    tensors = {
        f"{name}.weight": torch.zeros(shape).bfloat16() for name, shape in zip("abc", [(0, 32), (4, 0), (4, 32)])
    }
    save_folder("in", tensors)
    convert("in", "small", "--quantize", format)
    convert("small", "back", "--dequantize")
    assert {name: each.tolist() for name, each in load_folder("back").items()} == {
        name: each.tolist() for name, each in tensors.items()
    }


def test_the_group_fits_the_rows():
    save_folder("in", llama(64, 192))
    assert "groups have 64 values" in convert("in", "out", "--quantize", "int4")
    assert "--block 1,64 fits" in refusal("in", "out", "--quantize", "int4", "--block", "128")
    assert "multiple of 8" in refusal("in", "out", "--quantize", "int4", "--block", "32,32")
    assert "always (1, 16)" in refusal("in", "out", "--quantize", "nvfp4", "--block", "32")
    convert("in", "out", "--quantize", "int4", "--block", "-1")
    assert load_folder("out")[f"{LAYER}.weight_scale"].shape == (64, 1)


@pytest.mark.parametrize("kind", published.LAYERS)
def test_other_makers_layers(monkeypatch, kind):
    tensors, weight, described = published.LAYERS[kind]()
    save_layer("in", tensors, described)
    expected = {f"{LAYER}.weight": weight} | HEAD
    convert("in", "direct", "--dequantize", "--quantize", "nvfp4", "--match", "*_proj.weight")
    restride.convert("in", "renamed", rules.rename("mlp", "ffn"))
    moved = {f"model.layers.0.ffn.down_proj.{leaf}": each for leaf, each in tensors.items()}
    assert_same_tensors(load_folder("renamed"), moved | HEAD)
    with monkeypatch.context() as patched:
        patched.setattr(tiles, "TILE_BYTES", 2500)
        convert("in", "out", "--dequantize")
    assert_same_tensors(load_folder("out"), expected)
    assert config_of("out") == {"torch_dtype": "float16"}
    convert("out", "in two steps", "--quantize", "nvfp4", "--match", "*_proj.weight")
    assert_same_tensors(load_folder("direct"), load_folder("in two steps"))


@pytest.mark.parametrize("format", FOUR_BITS)
def test_every_plane_follows_fusing_sharding_and_merging(format):
    save_folder("in", llama(128, 256))
    restride.convert("in", "small", rules.quantize(format, block=None if format == "nvfp4" else (32,)))
    cuts = [("*qkv*", 0), ("*o_proj*", 1)]
    steps = [rules.fuse(QKV, "qkv"), *(rules.shard(match, dim=dim) for match, dim in cuts)]
    restride.convert("small", ["a0", "a1"], *steps)
    restride.convert("a1", "found", rules.dequantize())
    restride.convert("small", ["b0", "b1"], rules.dequantize(), *steps)
    assert_same_tensors(load_folder("found"), load_folder("b1"))
    merges = [rules.merge(match, dim=dim) for match, dim in cuts]
    restride.convert(["a0", "a1"], "merged", *merges, rules.split("qkv", QKV, ratio=(2, 1, 1)))
    assert_same_tensors(load_folder("merged"), load_folder("small"))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([rules.quantize("nvfp4"), rules.fuse(["q_proj", "o_proj"], "qo")], "global scale of its own"),
        ([rules.quantize("nvfp4", match="*q_proj*"), rules.quantize("nvfp4")], "another global scale"),
        ([rules.quantize("int4", block=(-1,)), rules.split("o_proj", ["a", "b"], dim=1, ratio=(1, 15))], "block of 8"),
    ],
)
def test_rules_that_would_part_data_from_its_scales_are_refused(steps, cause):
    save_folder("in", llama())
    with pytest.raises(ValueError, match=cause):
        restride.convert("in", "out", *steps)


def test_a_form_that_is_only_read_is_never_written_changed():
    tensors, weight, described = published.gptq()
    save_layer("in", tensors, described | {"modules_in_block_to_quantize": [["mlp.down_proj"]]})
    shard = rules.shard("*_proj.weight", dim=1, ratio=(2, 2, 1))
    for destinations, step, cause in [
        (["a", "b"], rules.shard("*_proj.weight", dim=0), "cannot write"),
        (["a", "b"], shard, "inside a quantised block"),
        ("a", rules.rename("mlp", "ffn"), "may list"),
        ("a", rules.quantize("int8", match="lm_head.weight"), "partly GPTQ"),
    ]:
        with pytest.raises(ValueError, match=cause):
            restride.convert("in", destinations, step)
    restride.convert("in", ["a", "b"], rules.shard("*_proj.weight", dim=0), rules.dequantize())
    assert load_folder("b")[f"{LAYER}.weight"].equal(weight[48:])


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        ("gptq reordered", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True, "sym": True}),
        ("awq", "quant_config.json", {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(kind, file, settings):
    tensors, weight, _ = published.LAYERS[kind]()
    save_layer("in", tensors, None)
    Path("in", file).write_text(json.dumps(settings))
    convert("in", "copy")
    assert config_of("copy") == config_of("in")
    convert("copy", "out", "--dequantize")
    assert load_folder("out")[f"{LAYER}.weight"].equal(weight)
    assert config_of("out") == {"torch_dtype": "float16"} and file not in os.listdir("out")


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_fused_layer_has_one_scale_for_its_input(shape):
    save_folder("in", llama(128, 256))
    restride.convert("in", "small", rules.quantize("nvfp4"))
    names = [f"model.layers.0.self_attn.{part}.input_global_scale" for part in (*QKV, "qkv")]
    tensors = load_folder("small") | {name: torch.full(shape, 3.0) for name in names[:3]}
    save_folder("calibrated", tensors, **config_of("small"))
    restride.convert("calibrated", "fused", rules.fuse(QKV, "qkv"))
    assert load_folder("fused")[names[3]].equal(torch.full(shape, 3.0))
    restride.convert("fused", "back", rules.split("qkv", QKV, ratio=(2, 1, 1)))
    assert_same_tensors(load_folder("back"), tensors)
    save_folder("unequal", tensors | {names[2]: torch.full(shape, 4.0)}, **config_of("small"))
    with pytest.raises(ValueError, match="scale their activations differently"):
        restride.convert("unequal", "out", rules.fuse(QKV, "qkv"))


def test_gptq_of_a_conv1d_is_turned_back():
    tensors, weight, described = published.gptq()
    save_layer("in", tensors, described, "transformer.h.0.mlp.c_proj", model_type="gpt2")
    convert("in", "out", "--dequantize")
    assert load_folder("out")["transformer.h.0.mlp.c_proj.weight"].equal(weight.T)


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "cause"),
    [
        ("gptq", {"g_idx": torch.full((160,), 5)}, {}, "g_idx has 5"),
        ("asymmetric reordered", {"weight_g_idx": torch.arange(160) % 5 - 1}, {}, "g_idx has -1"),
        ("gptq", {"g_idx": torch.zeros(159).int()}, {}, "cannot be read from"),
        ("gptq", {"scales": torch.ones(5, 95)}, {}, "cannot be read from"),
        ("gptq", {"scales": torch.full((5, 96), 6e4)}, {}, "expected a wider type"),
        ("gptq", {}, {"bits": 8}, "cannot be read from"),
        ("gptq", {}, {"group_size": 128}, "cannot be read from"),
        ("gptq", {}, {"quant_method": "awq", "checkpoint_format": None}, "cannot be read from"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "cannot read"),
        ("gptq reordered", {"g_idx": None}, {}, "cannot be read from"),
        ("awq", {}, {"version": "gemv"}, "cannot read"),
        ("awq", {"act.scales": torch.ones(160)}, {}, "scales an activation"),
        ("asymmetric", {"weight_zero_point": None}, {}, "does not scale"),
        ("asymmetric", {"weight_shape": torch.tensor([99, 2**62])}, {}, "does not scale"),
        ("asymmetric reordered", {"weight_g_idx": None}, {}, "does not scale"),
        ("modelopt nvfp4", {"weight_scale_2": None}, {}, "does not scale"),
        ("modelopt nvfp4", {"weight_scale_2": torch.tensor(np.nan)}, {}, "global scale nan"),
        ("modelopt nvfp4", {"pre_quant_scale": torch.ones(96)}, {}, "change its layer's values"),
    ],
)
def test_what_does_not_fit_is_refused(kind, changes, settings, cause):
    tensors, _, described = published.LAYERS[kind]()
    save_layer(
        "in", {leaf: each for leaf, each in (tensors | changes).items() if each is not None}, described | settings
    )
    assert cause in refusal("in", "out", "--dequantize")


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("format", FOUR_BITS)
def test_a_weight_that_is_no_number_is_refused(format, value):
    (tensors := llama())[f"{LAYER}.weight"][3, 5] = value
    save_folder("in", tensors)
    assert "expected finite weights" in refusal("in", "out", "--quantize", format)


def test_experts_must_do_without_a_global_scale():
    names = [f"model.layers.0.block_sparse_moe.experts.0.w{number}.weight" for number in (1, 2, 3)]
    save_folder("in", {name: torch.full((32, 32), 0.5) for name in names}, model_type="mixtral")
    assert "global scales are 1" in convert("in", "out", "--quantize", "nvfp4")
    assert [load_folder("out")[f"{name}_global_scale"].item() for name in names] == [1, 1, 1]
    save_folder("tiny", {name: torch.full((32, 32), 1e-3) for name in names}, model_type="mixtral")
    assert "ignores NVFP4 experts' global scale" in refusal("tiny", "other", "--quantize", "nvfp4")


def test_a_global_scale_is_measured_once_and_pickled_as_a_number():
    class Counted(Constant):
        reads = 0

        def read(self, box):
            self.reads += 1
            return super().read(box)

    scale = GlobalScale({"a": (input := Counted(np.full((4, 16), -2, "f4")))}, False)
    with ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(lambda _: pickle.loads(pickle.dumps(scale)), range(8)))
    assert {copy.read((range(1),)).item() for copy in copies} == {1344} and input.reads == 1
