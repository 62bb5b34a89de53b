"""What a conversion may remove, what it must not leave beside its result, and what an interrupt leaves."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import restride
from restride import rules

from support.checkpoints import assert_same_tensors, config_of, convert, llama, load_folder, refusal, save_folder, tree

DIFFUSION = "diffusion_pytorch_model"


def save_shards(folder, tensors, shard_names, index_name):
    os.makedirs(folder, exist_ok=True)
    weight_map = {name: shard_names[number % len(shard_names)] for number, name in enumerate(tensors)}
    for shard in shard_names:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, Path(folder, shard))
    if index_name:
        Path(folder, index_name).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("shards", [0, 3])
def test_an_adapter_never_removes_the_base_model(shards):
    save_folder("base", llama(), shards)
    save_shards("lora", {"a.lora_A.weight": torch.ones(2, 2)}, ["adapter_model.safetensors"], None)
    for name in ("adapter_config.json", "config.json"):
        Path("lora", name).write_text("{}")
    before = tree()
    assert "another model" in refusal("lora", "base", "--cast", "float16")
    convert("lora", "base", "--cast", "float16", "--overwrite")
    assert "still holds other weights" in convert("lora", "base", "--cast", "float16")
    assert before.items() <= tree().items()
    assert "peft" in refusal("lora", "small", "--quantize", "int8", "--match", "*")
    assert load_file("base/adapter_model.safetensors")["a.lora_A.weight"].dtype == torch.float16


@pytest.mark.parametrize("first", [["--cast", "float16"], ["--quantize", "int8"], ["--quantize", "mxfp4"], []])
def test_only_weights_that_the_source_can_give_again_are_replaced(first):
    save_folder("in", tensors := llama(), model_type="llama")
    tensors["model.layers.1.mlp.down_proj.weight"][-1, -1] += 4
    save_folder("tuned", tensors, model_type="llama")
    for options in (first, first, ["--quantize", "float8_e4m3fn"], first):
        convert("in", "out", *options)
        assert "--overwrite" in refusal("tuned", "out", *options)
    restride.convert("tuned", "out", overwrite=True)
    assert_same_tensors(load_folder("out"), tensors)


def test_the_same_rules_run_again_but_a_quantised_copy_does_not_replace_its_original():
    save_folder("in", llama())
    for _ in range(2):
        restride.convert("in", ["0", "1"], rules.fuse(["q_proj", "k_proj"], "qk"), rules.shard("*qk*", dim=0))
    convert("in", "small", "--quantize", "int8")
    assert "another model" in refusal("small", "in", "--dequantize")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.gguf", "model.safetensors", "model_index.json"])
def test_a_model_in_any_form_counts(name):
    save_folder("in", llama())
    os.mkdir("out")
    Path("out", name).write_text("weights")
    assert name in refusal("in", "out")


@pytest.mark.parametrize("source", ["in", f"in/{DIFFUSION}.safetensors"])
def test_no_earlier_index_hides_a_single_file(source):
    shards = [f"{DIFFUSION}-0000{number}-of-00002.safetensors" for number in (1, 2)]
    save_shards("out", {"a": torch.zeros(2), "b": torch.zeros(2)}, shards, f"{DIFFUSION}.safetensors.index.json")
    save_shards("in", tensors := {"a": torch.ones(2), "b": torch.ones(2)}, [f"{DIFFUSION}.safetensors"], None)
    assert "--overwrite" in refusal(source, source.replace("in", "out", 1))
    convert(source, source.replace("in", "out", 1), "--overwrite")
    assert os.listdir("out") == [f"{DIFFUSION}.safetensors"]
    assert_same_tensors(load_folder("out"), tensors)


def test_a_single_file_keeps_the_config_beside_it_true():
    save_folder("in", tensors := llama(), 0, model_type="llama")
    save_file(tensors, "plain.safetensors")
    convert("in", "whole", "--quantize", "int8")
    assert "now describes" in convert("in/model.safetensors", "in/model.safetensors", "--quantize", "int8")
    assert config_of("in") == config_of("whole")
    convert("plain.safetensors", "in/model.safetensors")
    assert "quantization_config" not in config_of("in")
    convert("whole/model.safetensors", "in/model.safetensors")
    assert config_of("in") == config_of("whole")
    save_folder("sharded", tensors, model_type="llama")
    shard = "sharded/model-00001-of-00003.safetensors"
    assert "whole folder" in refusal(shard, shard, "--quantize", "int8")


def test_no_earlier_config_or_weights_stay_in_force():
    save_folder("out", tensors := llama(), 0)
    save_shards("bare", tensors, ["model.safetensors"], None)
    assert "would misdescribe" in refusal("bare", "out", "--quantize", "int8")
    save_folder("in", tensors, 0)
    os.rename("in/model.safetensors", "in/weights.safetensors")
    convert("in", "out", "--quantize", "int8", "--overwrite")
    assert set(os.listdir("out")) == set(os.listdir("in"))


def test_no_other_copy_of_the_weights_hides_the_result():
    save_folder("in", tensors := llama(), 0)
    expected = {*os.listdir("in"), "value_head.safetensors"}
    os.mkdir("in/original")
    for name in ("consolidated.safetensors", "original/consolidated-00001-of-00001.safetensors"):
        save_file({"tok_embeddings.weight": torch.ones(2, 2)}, f"in/{name}")
    save_file(tensors, "in/earlier.safetensors")
    save_file({"value": torch.ones(2)}, "in/value_head.safetensors")
    for name in ("params.json", "pytorch_model.bin"):
        Path("in", name).write_text("{}")
    assert "left out: 5 files" in convert("in", "out", "--quantize", "int8")
    assert set(os.listdir("out")) == expected
    convert("in", "copy")
    Path("copy/hf_quant_config.json").write_text("{}")
    convert("in", "copy", "--cast", "float16")
    assert not [
        name
        for name in tree()
        if name.startswith("copy") and ("consolidated" in name or "quant" in name or "earlier" in name)
    ]
    assert "vLLM would load" in refusal("in", "in", "--cast", "float16")
    convert("in", "in", "--cast", "float16", "--overwrite")
    assert not [name for name in tree() if "consolidated" in name]


@pytest.mark.parametrize(
    ("shards", "index"),
    [
        (["model.fp16.safetensors"], None),
        ([f"model.fp16-0000{number}-of-00002.safetensors" for number in (1, 2)], "model.safetensors.index.fp16.json"),
        ([f"model-0000{number}-of-00002.fp16.safetensors" for number in (1, 2)], "model.safetensors.fp16.index.json"),
    ],
)
@pytest.mark.parametrize("main_shards", [0, 2])
def test_a_variant_is_converted_beside_the_main_files(shards, index, main_shards):
    save_folder("in", tensors := llama(), main_shards)
    save_shards("in", {name: tensor.half() for name, tensor in tensors.items()}, shards, index)
    for _ in range(2):
        assert "24 of 34" in convert("in", "out", "--quantize", "int8")
    assert set(os.listdir("out")) == set(os.listdir("in"))
    for path in Path("out").glob("*.safetensors"):
        assert torch.int8 in {tensor.dtype for tensor in load_file(path).values()}
    assert index is None or len(json.loads(Path("out", index).read_text())["weight_map"]) == 17 + 12


def test_each_component_of_a_pipeline_is_converted():
    os.makedirs("in/scheduler")
    Path("in/scheduler/scheduler_config.json").write_text("{}")
    Path("in/model_index.json").write_text(json.dumps(dict.fromkeys(["scheduler", "text_encoder", "unet"], ("", ""))))
    save_folder("in/text_encoder", llama(), model_type="llama")
    for name in (f"unet/{DIFFUSION}.safetensors", f"unet/{DIFFUSION}.fp16.safetensors", "all-in-one.safetensors"):
        save_shards(Path("in", name).parent, {"blocks.0.to_q.weight": torch.ones(4, 4)}, [Path(name).name], None)
    Path("in/unet/config.json").write_text('{"_class_name": "UNet2DModel"}')
    for _ in range(2):
        assert "20 of 20" in convert("in", "out", "--cast", "float16")
    assert [name[2:] for name in sorted(tree()) if name[:2] == "in"] == [
        name[3:] for name in sorted(tree()) if name[:3] == "out"
    ]
    assert {t.dtype for path in Path("out").rglob("*.safetensors") for t in load_file(path).values()} == {torch.float16}
    assert config_of("out/text_encoder")["torch_dtype"] == "float16"
    assert "diffusers, which reads none" in refusal("in", "small", "--quantize", "int8")
    assert "2 of 20" in convert("in", "small", "--quantize", "int8", "--match", "*o_proj*")
    assert "2 of 20" in convert("small", "back", "--dequantize")
    assert "5 of 20" in convert("in", "turned", "a b -> b a", "--match", "*o_proj*", "--match", "*to_q*")
    assert "fits no whole name" in refusal("in", "new", "a b -> b a", "--match", "*o_proj*", "--match", "*to_k*")


@pytest.mark.parametrize("name", ["m.ggml", "o.H5", "o.zarr", "o.zarr/", "o.nii.gz", "o.onnx ", "pytorch_model.bin"])
def test_a_result_is_not_named_for_another_format(name):
    save_folder("in", llama(), 0)
    np.save("in.npy", np.ones(2))
    is_volume = name.startswith(("o.H5", "o.zarr"))
    for source in ("in", "in/model.safetensors", *["in.npy"] * (not is_volume)):
        assert "named" in refusal(source, name)
    convert("in", "model-1.5b.v2")


@pytest.mark.parametrize("destination", [{"a": 0, "b": 1}, {"a", "b"}, b"a", None, ["a", 1], {"a": 0}.keys()])
def test_a_destination_is_a_path_or_a_list_of_them(destination):
    save_folder("in", llama())
    with pytest.raises(TypeError, match="expected a path"):
        restride.convert("in", destination)
    assert os.listdir() == ["in"]


PROGRAMS = {
    "command": "from restride.cli import app; app(['convert', path, path, 'a b -> b a'])",
    "python": "restride.convert(path, path, restride.rules.rearrange('a b -> b a'))",
}


def interrupted(program, path, function, number):
    """Sends a signal just after the first call of one of `os`'s functions."""
    source = (
        f"import os, signal, restride; path = {path!r}; real = os.{function}; once = iter([True]);"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"os.{function} = lambda *given: (real(*given), next(once, False) and os.kill(os.getpid(), {int(number)}))[0];"
    )
    return subprocess.run([sys.executable, "-c", source + PROGRAMS[program]], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("program", "path", "function", "number"),
    [
        ("command", "in", "rename", signal.SIGINT),
        ("command", "in/model.safetensors", "replace", signal.SIGTERM),
        ("python", "in/model.safetensors", "replace", signal.SIGINT),
        ("python", "in", "rename", signal.SIGTERM),
    ],
)
def test_an_interrupt_after_the_commit_says_that_it_finished(program, path, function, number):
    save_folder("in", {"a": torch.ones(2, 3)}, 0)
    result = interrupted(program, path, function, number)
    assert "already finished" in result.stdout + result.stderr and (result.returncode == 0) == (program == "command")
    assert load_folder("in")["a"].shape == (3, 2) and not [name for name in tree() if "partial" in name]


@pytest.mark.parametrize("path", ["in", "in/model.safetensors"])
def test_termination_of_a_python_program_leaves_everything_as_it_was(path):
    save_folder("in", {"a": torch.ones(2, 3)}, 0)
    before = tree()
    assert interrupted("python", path, "pwrite", signal.SIGTERM).returncode == 128 + signal.SIGTERM
    assert tree() == before
    restride.convert(path, path)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
