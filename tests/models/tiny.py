"""Tiny models of transformers' architectures, with random weights, and inputs for them."""

import copy
import warnings
from contextlib import suppress

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

MAX_PARAMETERS = 30_000_000
VOCABULARY = 256
# Each setting is changed only in the configs that have it.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim", "dim", "embedding_size"], 128),
    **dict.fromkeys(["word_embed_proj_dim", "hidden_dim", "lru_width", "attention_hidden_size"], 128),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "dff", "d_inner", "ffn_hidden_size"], 256),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp", "dense_intermediate_size"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 128),
    **dict.fromkeys(["expert_ffn_hidden_size", "moe_shared_expert_intermediate_size", "expert_intermediate_size"], 128),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"], 4),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_key_value_heads"], 4),
    **dict.fromkeys(["num_encoder_attention_heads", "num_decoder_attention_heads"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "index_n_heads"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "d_head", "v_head_dim", "global_head_dim", "kv_channels"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "hidden_size_per_layer_input"], 32),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim"], 16),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "o_lora_rank"], 64),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts", "zero_expert_num"], 4),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups"], 1),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_ssm": 256,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "num_kv_shared_layers": 0,
    "depth": 2,
    "out_hidden_size": 128,
}
LAYERS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"]
LAYERS += ["num_decoder_layers", "num_encoder_layers"]
# What some architectures need besides.
SETTINGS = {
    "bailing_hybrid": {"num_experts": 8, "n_group": 1, "topk_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 128}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling2_loop_text": {"unpadded_vocab_size": VOCABULARY},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 16},
    "luke": {"entity_vocab_size": VOCABULARY},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [64, 64], "axial_pos_shape": [4, 4], "max_position_embeddings": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 256},
    "zamba2": {"attention_hidden_size": 256},
    "zaya": {"num_experts_per_tok": 1},
}
IMAGE_TOKEN = VOCABULARY - 1

# Models whose input is not only text: (model type, class, settings, inputs).
IMAGE = {"image_size": 32, "patch_size": 16}
OTHERS = {
    "vit": ("ViTForImageClassification", IMAGE, "image"),
    "dinov2": ("Dinov2Model", IMAGE, "image"),
    "beit": ("BeitForImageClassification", IMAGE, "image"),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "depths": [1, 1], "num_heads": [2, 4], "window_size": 4},
        "image",
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"hidden_sizes": [32, 64], "depths": [1, 1], "num_stages": 2},
        "image",
    ),
    "clip": ("CLIPModel", {"vision_config": IMAGE}, "image text"),
    "siglip": ("SiglipModel", {"vision_config": IMAGE}, "image text"),
    "whisper": ("WhisperForConditionalGeneration", {"max_source_positions": 8, "num_mel_bins": 8}, "mel decoder"),
    "speech_to_text": ("Speech2TextForConditionalGeneration", {"input_feat_per_channel": 16}, "mel decoder"),
    "wav2vec2": ("Wav2Vec2ForCTC", {"conv_dim": [32] * 7}, "sound"),
    "hubert": ("HubertModel", {"conv_dim": [32] * 7}, "sound"),
    "llava": ("LlavaForConditionalGeneration", {"vision_config": IMAGE}, "image text 4"),
    "paligemma": (
        "PaliGemmaForConditionalGeneration",
        {"vision_config": IMAGE, "projection_dim": 128},
        "image text 4",
    ),
    "gemma3": ("Gemma3ForConditionalGeneration", {"vision_config": IMAGE, "mm_tokens_per_image": 4}, "image text 4"),
    "mistral3": ("Mistral3ForConditionalGeneration", {}, "text"),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {"vision_config": IMAGE | {"vision_output_dim": 128, "projector_input_dim": 128, "projector_output_dim": 128}},
        "text",
    ),
    "qwen2_vl": (
        "Qwen2VLForConditionalGeneration",
        {"text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}}},
        "text",
    ),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", {}, "text"),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", {}, "text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {}, "text"),
}


def text_models():
    """(model type, class name) for each causal, masked and sequence-to-sequence language model."""
    mappings = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    )
    found = {kind: name for mapping in mappings for kind, name in mapping.items()}
    return {kind: name for kind, name in sorted(found.items()) if kind not in OTHERS}


def small_settings(config, layers, given):
    """Arguments for the config's class. Lists with an entry for each layer are left to it, or cut short."""
    settings, before = {}, getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            inner = given.get(key, {})
            value = AutoConfig.for_model(inner["model_type"]) if "model_type" in inner else value
            settings[key] = {"model_type": value.model_type} | small_settings(value, layers, inner)
        elif key in LAYERS and type(value) is int:
            settings[key] = layers
        elif key in SIZES and (type(value) is int or (value is None and ("expert" in key or key == "head_dim"))):
            settings[key] = SIZES[key]
        elif key.endswith(("_token_id", "_token_index")) and type(value) is int and value >= VOCABULARY:
            settings[key] = IMAGE_TOKEN if key.startswith("image_token") else 1
        elif key in ("layer_types", "mlp_layer_types", "layers_block_type") and value and len(value) == before:
            kinds = list(dict.fromkeys(value))
            settings[key] = [kinds[0]] * (layers - len(kinds)) + kinds
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    return settings | {
        key: value for key, value in given.items() if not isinstance(vars(config).get(key), PreTrainedConfig)
    }


def inputs_for(model, kinds="text"):
    generator, found = torch.Generator().manual_seed(1), {}
    tokens = torch.randint(3, 100, (2, 16), generator=generator)
    if "4" in kinds:
        tokens[:, 1:5] = IMAGE_TOKEN
    shapes = {
        "image": ("pixel_values", (2, 3, 32, 32)),
        "mel": ("input_features", (2, 8, 16)),
        "sound": ("input_values", (2, 2000)),
    }
    for kind, (name, shape) in shapes.items():
        if kind in kinds:
            found[name] = torch.randn(shape, generator=generator)
    if "text" in kinds:
        found["input_ids"] = tokens
    if "decoder" in kinds or (model.config.is_encoder_decoder and "Causal" not in type(model).__name__):
        found["decoder_input_ids"] = tokens
    return found


def build(kind, dtype=torch.bfloat16, class_name=None, **settings):
    """A model and its inputs, or None if no small one of this type runs."""
    name, usual, kinds = OTHERS.get(kind) or (text_models()[kind], SETTINGS.get(kind, {}), "text")
    # A few architectures do not run in 16 bits.
    for layers, its_dtype in ((2, dtype), (4, dtype), (2, torch.float32)):
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            cls, default = getattr(transformers, class_name or name), AutoConfig.for_model(kind)
            config = AutoConfig.for_model(kind, **small_settings(default, layers, usual | settings))
            config = config if isinstance(config, cls.config_class) else config.get_text_config()
            with torch.device("meta"):
                if cls._from_config(copy.deepcopy(config)).num_parameters() > MAX_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = cls._from_config(config, dtype=its_dtype).eval()
            _make_every_layer_count(model)
            inputs = inputs_for(model, kinds)
            if run(model, inputs).isfinite().all():
                return model, inputs
    return None


def _make_every_layer_count(model):
    """Some initialisers leave a matrix at zero, or so small that a wrong one would not show in the output."""
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if (
                tensor.requires_grad
                and (tensor.ndim == 2 or (tensor.ndim == 3 and "experts" in name))
                and "embed_positions" not in name
            ):
                tensor.normal_(std=0.05)


def run(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        output = model(**{name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()})
    if "image_embeds" in output:
        return torch.cat([output.image_embeds, output.text_embeds]).float()
    return next(value for value in output.values() if isinstance(value, torch.Tensor) and value.ndim > 1).float()
