"""Hugging Face folders that become GGUF files, run in both llama.cpp and transformers."""

import json
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import restride
from restride import rules

from support import gguf_models
from support.gguf_models import AWKWARD_TEXT, PRE_TOKENIZERS, TEMPLATE, edit_json, metadata_in, save_model, types_in

PROMPT = "Hello, world! I said it is 1234567.89 or 42, and we will see what the return of x86_64 is to them. " * 2
_LINEAR = {"rope_type": "linear", "factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 96}
MODELS = {
    "llama": ("llama", "smollm", {"tie_word_embeddings": True, "num_key_value_heads": 4, "rms_norm_eps": 0.1}),
    "llama with biases": ("llama", "gpt-2", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama, llama3": ("llama", "llama-bpe", {"rope_parameters": _LLAMA3 | {"rope_theta": 500.0}}),
    "llama, linear": ("llama", "smaug-bpe", {"rope_parameters": _LINEAR}),
    "llama, yarn": ("llama", "llama-bpe", {"rope_parameters": _YARN | {"attention_factor": 1.5}}),
    "mistral": ("mistral", "tekken", {"head_dim": 32, "sliding_window": None}),
    "mistral, yarn": ("mistral", "tekken", {"rope_parameters": _YARN}),
    "qwen2": ("qwen2", "qwen2", {"rope_theta": 1e6, "tie_word_embeddings": True}),
    "qwen2, linear": ("qwen2", "qwen2", {"rope_parameters": _LINEAR}),
    "qwen2, yarn": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", "qwen2", {}),
    "qwen3, linear": ("qwen3", "qwen2", {"rope_parameters": _LINEAR, "head_dim": 16}),
    "qwen3, yarn": ("qwen3", "qwen2", {"rope_parameters": _YARN, "head_dim": 32}),
}


def convert(*arguments):
    with warnings.catch_warnings(action="ignore"):
        restride.convert(*arguments, progress=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), dtype="bfloat16", hidden_size=256, intermediate_size=256)
    return folder


@pytest.fixture
def model(saved):
    return shutil.copytree(saved, Path("model"))


def error_of(path, folder):
    ours, theirs = gguf_models.logits_in_llama_cpp(path, PROMPT), gguf_models.logits_in_transformers(folder, PROMPT)
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def require_same_tokens(folder):
    convert(folder, "out.gguf")
    expected = transformers.AutoTokenizer.from_pretrained(folder)(AWKWARD_TEXT).input_ids
    assert gguf_models.tokens_in_llama_cpp("out.gguf", AWKWARD_TEXT) == expected


@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_those_of_transformers(name):
    model_type, pre_tokenizer, settings = MODELS[name]
    save_model("model", model_type, pre_tokenizer, **settings)
    convert("model", "out.gguf", rules.cast("float32"))
    assert error_of("out.gguf", "model") < 1e-3


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight"])
def test_a_tied_model_that_stores_its_head(model, dropped):
    edit_json(model / "config.json", {"tie_word_embeddings": True})
    if dropped:
        convert(model, model, rules.drop(dropped))
    convert(model, "out.gguf", rules.cast("float32"))
    assert error_of("out.gguf", model) < 1e-3


def test_rope_as_older_releases_describe_it(model):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_json(model / "config.json", {"rope_parameters": None, "rope_scaling": rope, "rope_theta": 300})
    convert(model, "out.gguf", rules.cast("float32"))
    assert error_of("out.gguf", model) < 1e-3


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_tokens_are_those_of_transformers(model, name):
    gguf_models.save_tokenizer(model, name, adds_bos=name == "tekken")
    require_same_tokens(model)
    assert metadata_in("out.gguf")["tokenizer.ggml.pre"] == name


def test_qwen2_cuts_words_its_own_way_whatever_the_file_says():
    save_model("model", "qwen2", "llama-bpe")
    require_same_tokens("model")


def test_special_tokens_in_the_settings_alone(model):
    tokens = [{"content": "<|nothing|>", "special": True}, {"content": "<think  ", "special": False}]
    count = len(transformers.AutoTokenizer.from_pretrained(model))
    added = {str(count + number): token for number, token in enumerate(tokens)}
    edit_json(model / "tokenizer_config.json", {"added_tokens_decoder": added})
    edit_json(model / "generation_config.json", {"eos_token_id": [count]})
    require_same_tokens(model)
    assert metadata_in("out.gguf")["tokenizer.ggml.eot_token_id"] == count


def test_tokens_in_the_older_file_alone(model):
    count = len(transformers.AutoTokenizer.from_pretrained(model))
    (model / "added_tokens.json").write_text(json.dumps({"<|nothing|>": count}))
    require_same_tokens(model)


def test_the_tokenisers_class_may_be_in_the_config(model):
    edit_json(model / "tokenizer_config.json", lambda settings: settings.pop("tokenizer_class"))
    edit_json(model / "config.json", {"tokenizer_class": "Qwen2Tokenizer"})
    require_same_tokens(model)


@pytest.mark.parametrize(
    ("file", "edit", "note"),
    [
        ("tokenizer_config", {"tokenizer_class": "GPT2Tokenizer"}, "as GPT-2 does"),
        ("tokenizer_config", {"pad_token": "<pad>"}, "'<pad>' has no id"),
        ("tokenizer_config", {"add_bos_token": True}, "add_bos_token"),
        ("generation_config", {"eos_token_id": [0, 1, 2]}, "no room for .'#'"),
    ],
)
def test_where_llama_cpp_may_differ_a_note_says_so(model, file, edit, note):
    edit_json(model / "tokenizer.json", {"post_processor": None})
    edit_json(model / f"{file}.json", edit)
    with pytest.warns(UserWarning, match=note):
        restride.convert(model, "out.gguf")


def test_a_bias_that_the_model_lacks_must_be_zeros(model):
    convert(model, "expected.gguf")
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    tensors["model.layers.0.mlp.up_proj.bias"] = bias = torch.zeros(256, dtype=torch.float16)
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    convert(model, "out.gguf")
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()
    bias[7] = 1
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    with pytest.raises(ValueError, match=r"up_proj\.bias"):
        convert(model, "out.gguf")


def test_chat_templates(model):
    edit_json(model / "tokenizer_config.json", {"chat_template": [{"name": "tool use", "template": "é"}]})
    convert(model, "out.gguf")
    assert metadata_in("out.gguf")["tokenizer.chat_template"] == TEMPLATE
    os.remove(model / "chat_template.jinja")
    convert(model, "out.gguf")
    assert metadata_in("out.gguf")["tokenizer.chat_template.tool_use"] == "é"


def test_one_pass_gives_the_file_of_llama_quantize(model):
    convert(model, "16.gguf")
    assert set(types_in("16.gguf").values()) == {"bf16", "f32"}
    gguf_models.run("llama-quantize", "16.gguf", "theirs.gguf", "q5_k_m", 1)
    convert(model, "ours.gguf", rules.quantize("q5_k_m"))
    assert Path("ours.gguf").read_bytes() == Path("theirs.gguf").read_bytes()
    convert(model, "ours.gguf", rules.quantize("q8_0"))
    assert error_of("ours.gguf", model) < 0.1


def test_a_folder_of_pickled_weights(model):
    convert(model, "expected.gguf", rules.quantize("q4_k_m"))
    torch.save(safetensors.torch.load((model / "model.safetensors").read_bytes()), model / "pytorch_model.bin")
    os.remove(model / "model.safetensors")
    convert(model, "out.gguf", rules.quantize("q4_k_m"))
    assert Path("out.gguf").read_bytes() == Path("expected.gguf").read_bytes()


def test_float32_becomes_float16():
    save_model("model")
    with pytest.warns(UserWarning, match="rounded to float16"):
        restride.convert("model", "out.gguf")
    assert set(types_in("out.gguf").values()) == {"f16", "f32"}


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8", "mxfp4", "int4", "nvfp4"])
def test_a_quantised_folder_takes_one_pass(model, format):
    convert(model, "quantized/", rules.quantize(format))
    with pytest.raises(ValueError, match="--dequantize"):
        convert("quantized", "one.gguf", rules.quantize("q4_k_m"))
    convert("quantized", "one.gguf", rules.dequantize(), rules.quantize("q4_k_m"))
    convert("quantized", "quantized", rules.dequantize())
    convert("quantized", "two.gguf", rules.quantize("q4_k_m"))
    assert Path("one.gguf").read_bytes() == Path("two.gguf").read_bytes()


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config", {"model_type": "gemma"}, "model_type"),
        ("config", {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("config", {"auto_map": {"AutoModelForCausalLM": "a.B"}}, "auto_map"),
        ("config", {"hidden_act": "gelu"}, "hidden_act"),
        ("config", {"sliding_window": 16}, "sliding_window"),
        ("config", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("config", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("config", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("config", {"num_hidden_layers": 1}, "model.layers.1"),
        ("config", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ("config", {"rope_parameters": _YARN | {"beta_fast": 16}}, "beta_fast"),
        ("config", {"rope_parameters": _YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale"),
        ("tokenizer", {"pre_tokenizer": {"type": "Metaspace"}}, "SentencePiece"),
        ("tokenizer", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ("tokenizer", {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ("tokenizer", lambda it: it["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "a"}), "of its own"),
        ("tokenizer", lambda it: it["added_tokens"][0].update(rstrip=True), "rstrip"),
        ("tokenizer_config", {"add_prefix_space": True}, "add_prefix_space"),
        ("tokenizer_config", {"tokenizer_class": "LlamaTokenizer", "split_special_tokens": True}, "split_special"),
        ("tokenizer_config", {"tokenizer_class": "LlamaTokenizer", "fix_mistral_regex": True}, "fix_mistral_regex"),
    ],
)
def test_what_is_not_proved_is_refused_with_a_route(model, file, edit, message):
    edit_json(model / f"{file}.json", edit)
    with pytest.raises(ValueError, match=f"{message}.*convert_hf_to_gguf.py"):
        convert(model, "out.gguf")
    assert os.listdir() == ["model"]


def test_tensors_must_be_those_of_the_config(model):
    with pytest.raises(ValueError, match=r"lacks tensor 'lm_head\.weight'"):
        convert(model, "out.gguf", rules.drop("lm_head.weight"))
    with pytest.raises(ValueError, match="expected a model's whole folder"):
        convert(model / "model.safetensors", "out.gguf")
    with pytest.raises(ValueError, match=r"name ends in \.gguf"):
        convert(model, "out", rules.quantize("q4_k_m"))
    edit_json(model / "config.json", {"intermediate_size": 128})
    with pytest.raises(ValueError, match=r"expected \(128, 256\)"):
        convert(model, "out.gguf")


def test_a_weight_that_is_not_finite_is_refused(model):
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    tensors["model.layers.1.self_attn.k_proj.weight"][3, 5] = float("nan")
    safetensors.torch.save_file(tensors, model / "model.safetensors")
    with pytest.raises(ValueError, match=r"attn_k\.weight' has a value that is infinite or NaN"):
        convert(model, "out.gguf")
