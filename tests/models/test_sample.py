"""A sample of `make test-models`, and what it does not try: `--match`, other classes, dtypes and `generate`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.utils import is_match

import restride
from restride import rules
from restride.files.architecture import TABLE

from models import experiment, tiny
from support.checkpoints import config_of, convert, llama, load_folder, refusal, save_folder

pytestmark = pytest.mark.filterwarnings("ignore")
FLOAT8 = "float8_e4m3fn"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(kind, original_format=True, **settings):
    model, inputs = tiny.build(kind, **settings)
    model.save_pretrained("source", save_original_format=original_format)
    return lambda *steps, cls=None: experiment.verdict(cls or type(model), "source", inputs, *steps)


def size(folder):
    return Path(folder, "model.safetensors").stat().st_size


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe", "llama4_text", "roberta", "whisper", "llava"])
def test_every_format_loads_and_is_right(kind):
    verdicts = experiment.trial((kind, torch.bfloat16, experiment.FORMATS))[1]
    assert verdicts == dict.fromkeys(experiment.FORMATS, "right")


@pytest.mark.parametrize(("kind", "dtype"), [("mixtral", torch.float32), ("bert", torch.float16)])
def test_models_of_other_types(kind, dtype):
    verdict = saved(kind, dtype=dtype)
    assert [verdict(rules.quantize(format)) for format in ("int8", "mxfp8", "mxfp4", "int4", "nvfp4")] == ["right"] * 5


def test_a_cast_after_quantising_keeps_packed_experts_loadable():
    verdict = saved("mixtral")
    assert [verdict(rules.quantize(format), rules.cast("float32")) for format in ("int8", "int4")] == ["right"] * 2


@pytest.mark.parametrize(("kind", "expected"), [("llama", "right"), ("mixtral", "without their zero points")])
def test_zero_points(kind, expected):
    assert expected in saved(kind)(rules.quantize("int4_asymmetric"))


@pytest.mark.parametrize("kind", ["falcon", "t5"])
def test_layers_that_a_float8_gpu_does_not_replace(kind):
    verdict = saved(kind)
    assert verdict(rules.quantize(FLOAT8)) == verdict(rules.quantize(FLOAT8, block=(64, 64))) == "right"


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("gpt2", "not the weight of an nn.Linear"), ("gpt_oss", "--quantize mxfp4"), ("dinov2", "fails to load any")],
)
def test_what_the_loader_would_misread_is_refused(kind, cause):
    verdict = saved(kind)
    for step in (rules.quantize(FLOAT8, block=(1, -1)), rules.quantize(FLOAT8), rules.quantize("int8")):
        assert cause in verdict(step)


def test_gpt_oss_in_its_own_format():
    assert saved("gpt_oss")(rules.quantize("mxfp4")) == "right" and size("result") < size("source") / 2


@pytest.mark.parametrize("format", [FLOAT8, "int8", "mxfp4"])
def test_stacked_experts_shrink(format):
    assert saved("qwen3_moe", original_format=False)(rules.quantize(format)) == "right"
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_folder("source") and size("result") < 0.6 * size("source")


@pytest.mark.parametrize(("width", "block"), [(192, [64, 64]), (160, [32, 32]), (144, None)])
def test_the_default_block_fits_and_one_that_does_not_is_refused(width, block):
    verdict = saved("llama", hidden_size=width)
    assert verdict(rules.quantize(FLOAT8)) == "right"
    assert config_of("result")["quantization_config"].get("weight_block_size") == block
    assert "--block {},{} fits".format(*block or (1, -1)) in verdict(rules.quantize(FLOAT8, block=(128, 128)))


@pytest.mark.parametrize(
    ("kind", "match", "expected"),
    [
        ("llava", "*vision_tower*fc1.weight", "right"),
        ("llava", "*language_model*.1.*_proj.weight", "right"),
        ("vit", "*.0.*query.weight", "right"),
        ("llama", "lm_head.weight", "right"),
        ("llama4_text", "*self_attn*_proj.weight", "right"),
        ("llama", "*embed_tokens*", "not the weight of an nn.Linear"),
        ("mixtral", "*experts.0.*", "refused"),
    ],
)
@pytest.mark.parametrize("format", [FLOAT8, "int8"])
def test_a_match_keeps_the_config_true(kind, match, expected, format):
    assert expected in saved(kind)(rules.quantize(format, match=match))


@pytest.mark.parametrize("kind", ["qwen2_vl", "gemma3"])
def test_only_the_language_model_is_quantised_by_default(kind):
    assert saved(kind)(rules.quantize("int8")) == "right"
    scales = [name for name in load_folder("result") if name.endswith("weight_scale")]
    assert len(scales) == 14 and not [name for name in scales if "vis" in name]


def test_precise_experts_beside_quantised_attention():
    verdict = saved("mixtral")
    assert verdict(rules.quantize(FLOAT8, match="*self_attn*")) == "right"
    assert "cannot do that to floats" in verdict(rules.quantize("int8", match="*self_attn*"))


@pytest.mark.parametrize("format", [FLOAT8, "int8"])
def test_other_classes_and_parts_of_other_types(format):
    verdict = saved("bert")
    assert verdict(rules.quantize(format), cls=transformers.BertModel) == "right"
    Path("source/model.safetensors").unlink()
    text = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    assert saved("llava", text_config=text)(rules.quantize(format)) == "right"


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_an_encoder_runs_before_the_models_first_forward(format):
    assert saved("t5", decoder_start_token_id=0)(rules.quantize(format)) == "right"
    models = [transformers.AutoModelForSeq2SeqLM.from_pretrained(name) for name in ("result", "restored")]
    assert len({model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=1)[0, -1].item() for model in models}) == 1


def test_a_model_that_joins_two_others():
    (encoder, image), (decoder, _) = tiny.build("vit", class_name="ViTModel"), tiny.build("trocr")
    transformers.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder).save_pretrained("source")
    inputs = image | {"decoder_input_ids": torch.arange(32).view(2, 16)}
    for step in (rules.quantize("int8"), rules.quantize(FLOAT8, match="decoder.*fc1.weight")):
        assert experiment.verdict(transformers.VisionEncoderDecoderModel, "source", inputs, step) == "right"


def test_an_unknown_architecture_converts_the_usual_names_and_spares_any_head():
    others = {f"model.layers.1.{name}.weight": torch.ones(64, 64) for name in ("eh_proj", "c_attn", "mystery")}
    save_folder("in", llama() | others, model_type="not_yet_invented")
    assert "12 of 20" in convert("in", "out", "--quantize", "int8")
    ignored = config_of("out")["quantization_config"]["ignore"]
    for name, is_listed in [
        ("proj_out", True),
        ("model.layers.1.eh_proj", True),
        ("model.layers.1.mlp.down_proj", False),
    ]:
        assert is_match(name, torch.nn.Linear(1, 1), ignored) == is_listed
    assert "1 of 20" in convert("in", "out", "--quantize", "int8", "--match", "*mystery*")


@pytest.mark.parametrize("format", experiment.FORMATS)
def test_what_vllm_needs(format):
    """vLLM needs a GPU. These are the conditions in its quantisation configs and its expert layers."""
    layer = "model.layers.0"
    shapes = {f"{layer}.mlp.experts.0.{part}_proj.weight": (128, 128) for part in ("gate", "up", "down")}
    name, block = experiment.FORMATS[format]
    for kind, experts in [("llama", {}), ("deepseek_v3", shapes)]:
        tensors = llama(256, 256) | {key: torch.ones(shape) for key, shape in experts.items()}
        save_folder(kind, tensors | {f"{layer}.eh_proj.weight": torch.ones(128, 256)}, model_type=kind)
        restride.convert(kind, kind, rules.quantize(name, block=block))
        described, stored = config_of(kind)["quantization_config"], load_folder(kind)
        assert stored[f"{layer}.eh_proj.weight"].dtype == torch.float32
        if described["quant_method"] != "compressed-tensors":
            assert format == "float8" or (experts and f"{layer}.eh_proj" in described["ignored_layers"])
            continue
        group = described["config_groups"]["group_0"]
        assert f"{layer}.mlp.down_proj.weight_scale" in stored
        needs_inputs = group["format"] == "int-quantized" or (experts and group["format"] == "float-quantized")
        strategy = "tensor" if format == "float8 tensor" else "token"
        assert group.get("input_activations", {}).get("strategy") == (strategy if needs_inputs else None)


def test_the_table_covers_this_release_and_what_it_could_not_build_is_refused():
    table = json.loads(TABLE.read_text())
    assert set(tiny.text_models()) - {"encoder-decoder"} <= table.keys()
    save_folder("in", llama(), model_type=next(kind for kind, record in table.items() if not record))
    assert "does not know" in refusal("in", "out", "--quantize", "int8")
