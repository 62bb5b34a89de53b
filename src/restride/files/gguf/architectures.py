"""A Hugging Face model as llama.cpp describes it: the metadata for its config.json, and its tensors' names and forms.

Only what the tests run in both llama.cpp and transformers is admitted.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from gguf import MODEL_ARCH, MODEL_ARCH_NAMES, Keys, get_tensor_name_map

from restride.files import lazy
from restride.files.checkpoint import Checkpoint, Entry, label
from restride.files.folder import CONFIG
from restride.files.gguf.mixes import file_order
from restride.files.lazy import Constant, Lazy, has_nonzero
from restride.formats import FLOAT32
from restride.plan.conversion import FLOATS


class _Family(NamedTuple):
    """`defaults` are those of transformers, for keys that config.json may leave out."""

    architecture: MODEL_ARCH
    model_class: str
    defaults: dict[str, int]


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES = {
    "llama": _Family(MODEL_ARCH.LLAMA, "LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": _Family(
        MODEL_ARCH.LLAMA,
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": _Family(MODEL_ARCH.QWEN2, "Qwen2ForCausalLM", _QWEN_DEFAULTS),
    "qwen3": _Family(MODEL_ARCH.QWEN3, "Qwen3ForCausalLM", _QWEN_DEFAULTS | {"head_dim": 128}),
}
# Configs collect notes from every tool that saves them. A key with one of these words may change what is computed.
_SHAPES_THE_MODEL = re.compile(
    r"rope|rotary|att(n|ention)|norm|scal(e|ing)|logit|bias|window|expert|head|layer|embed|multiplier|clip|cap|mlp|moe"
    r"|(^|_)act|residual|vision|audio|qk"
)
_UNDERSTOOD = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|implementation)|num_(attention|key_value)_heads|num_hidden_layers|head_dim|hidden_act"
    r"|rms_norm_eps|rope_(theta|scaling|parameters)|(original_)?max_position_embeddings|tie_word_embeddings|layer_types"
    r"|(attention|mlp)_bias|(use_)?sliding_window|max_window_layers|partial_rotary_factor|output_\w+|.*flash.*"
    r"|num_logits_to_keep"
)
# For each kind of rope scaling, the keys that are read.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "finetuned"),
}
# The values that llama.cpp assumes, and reads from no file of these architectures.
_FIXED_ROPE = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_MAX_LAYERS = 512
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

Value = bool | int | float | str


class Model(NamedTuple):
    """`shapes` has each tensor's name in the folder. `rope_factors` divide the frequencies, for Llama 3's scaling."""

    architecture: MODEL_ARCH
    metadata: dict[str, Value]
    shapes: dict[str, tuple[int, ...]]
    layers: int
    head_size: int
    vocabulary_size: int
    is_tied: bool
    rope_factors: np.ndarray | None


def unproved(path: Path | str, found: str, expected: str) -> ValueError:
    return ValueError(
        f"{path} has {found}, which restride does not take to GGUF: expected {expected}. For other models, make a "
        "16-bit file with llama.cpp's convert_hf_to_gguf.py, and quantise that with restride convert"
    )


class _Settings(NamedTuple):
    """config.json, or the part of it about rope."""

    path: Path
    values: dict[str, Any]

    def refusal(self, key: str, expected: str) -> ValueError:
        found = f"{key!r:.60}: {self.values[key]!r:.100}" if key in self.values else f"no {key!r}"
        return unproved(self.path, found, expected)

    def get(self, key: str, default: object = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        if type(value := self.get(key, default)) is not int or not 0 < value <= most:
            raise self.refusal(key, f"an integer from 1 to {most}")
        return value

    def number(self, key: str, default: float | None = None, least: float = 1e-30) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not least <= value <= 1e30:
            raise self.refusal(key, f"a number from {least} to 1e+30")
        return float(value)

    def require(self, key: str, value: object) -> None:
        if self.get(key, value) != value:
            raise self.refusal(key, "no such setting" if value is None else f"{value!r:.100}")


def read(folder: Path, checkpoint: Checkpoint) -> Model:
    if not checkpoint.config or checkpoint.reader or Path(checkpoint.path) != folder:
        raise ValueError(f"{folder} is not a whole model with a {CONFIG}: expected one as transformers saves it")
    given = _Settings(folder / CONFIG, checkpoint.config)
    if not (family := _FAMILIES.get(str(given.get("model_type")))):
        raise given.refusal("model_type", f"one of {', '.join(_FAMILIES)}")
    config = given._replace(values=family.defaults | given.values)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads, head_size = config.size("num_key_value_heads", heads), config.size("head_dim", width // heads)
    layers, context = config.size("num_hidden_layers", most=_MAX_LAYERS), config.size("max_position_embeddings")
    _require_usual(config, family, layers, context)
    if heads % kv_heads:
        raise config.refusal("num_key_value_heads", f"a divisor of the {heads} heads")
    if head_size % 2 or head_size > 1 << 16 or (family.architecture == MODEL_ARCH.QWEN2 and heads * head_size != width):
        raise config.refusal("head_dim", "an even size, and in Qwen2 heads that add up to hidden_size")
    rope, rope_factors = _rope(config, family, head_size, context)
    sizes: dict[str, Value] = {
        Keys.LLM.BLOCK_COUNT: layers,
        Keys.LLM.CONTEXT_LENGTH: context,
        Keys.LLM.EMBEDDING_LENGTH: width,
        Keys.LLM.FEED_FORWARD_LENGTH: config.size("intermediate_size"),
        Keys.LLM.VOCAB_SIZE: (vocabulary_size := config.size("vocab_size", most=1 << 21)),
        Keys.Attention.HEAD_COUNT: heads,
        Keys.Attention.HEAD_COUNT_KV: kv_heads,
        Keys.Attention.KEY_LENGTH: head_size,
        Keys.Attention.VALUE_LENGTH: head_size,
        Keys.Attention.LAYERNORM_RMS_EPS: config.number("rms_norm_eps", 1e-6),
        Keys.Rope.DIMENSION_COUNT: head_size,
    }
    name = MODEL_ARCH_NAMES[family.architecture]
    metadata: dict[str, Value] = {Keys.General.ARCHITECTURE: name, Keys.General.TYPE: "model", **_name_of(folder)}
    metadata |= {key.format(arch=name): value for key, value in (sizes | rope).items()}
    shapes = _shapes(config, family, heads * head_size, kv_heads * head_size, head_size)
    is_tied = bool(config.get("tie_word_embeddings"))
    return Model(family.architecture, metadata, shapes, layers, head_size, vocabulary_size, is_tied, rope_factors)


def _name_of(folder: Path) -> dict[str, str]:
    path = folder.resolve()
    # The hub's cache keeps a model in models--owner--name/snapshots/hash.
    name = path.parent.parent.name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    # llama.cpp changes the special tokens of any model with one of these in its name.
    is_misleading = re.search("phi-?3|modern-bert", name, re.IGNORECASE)
    return {} if is_misleading else {Keys.General.NAME: name.encode(errors="replace").decode()}


def _require_usual(config: _Settings, family: _Family, layers: int, context: int) -> None:
    config.require("architectures", [family.model_class])
    config.require("hidden_act", "silu")
    config.require("is_causal", True)
    config.require("partial_rotary_factor", 1)
    config.require("layer_types", ["full_attention"] * layers)
    if "AutoModel" in str(config.get("auto_map")):
        raise config.refusal("auto_map", "a model that needs no code of its own")
    if family.architecture == MODEL_ARCH.QWEN3:
        config.require("attention_bias", False)
    # llama.cpp attends to the whole context in these architectures.
    may_slide = family.architecture == MODEL_ARCH.LLAMA or (
        config.get("use_sliding_window") and config.get("max_window_layers", 28) not in range(layers, 1 << 16)
    )
    if may_slide and config.size("sliding_window", context) < context:
        raise config.refusal("sliding_window", f"none shorter than the context of {context}")
    for key, value in config.values.items():
        if value and _SHAPES_THE_MODEL.search(key) and not _UNDERSTOOD.fullmatch(key):
            config.require(key, None)


def _rope(config: _Settings, family: _Family, size: int, context: int) -> tuple[dict[str, Value], np.ndarray | None]:
    # transformers 5 renamed the key, and moved rope_theta into it.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := config.get(key, {}), dict):
        raise config.refusal(key, "an object")
    rope = config._replace(values={"rope_type": given.get("type", "default")} | given)
    kind, theta = str(rope.get("rope_type")), rope.number("rope_theta", config.number("rope_theta", 10000))
    kinds = [each for each in _ROPE_KEYS if each != "llama3" or family.architecture == MODEL_ARCH.LLAMA]
    if kind not in kinds:
        raise rope.refusal("rope_type", f"one of {', '.join(kinds)}")
    for name in given:
        if name not in ("type", "rope_type", "rope_theta", "original_max_position_embeddings", *_ROPE_KEYS[kind]):
            rope.require(name, _FIXED_ROPE.get(name))
    metadata: dict[str, Value] = {Keys.Rope.FREQ_BASE: theta}
    if kind == "default":
        return metadata, None
    factor = rope.number("factor", least=1)
    original = config.size("original_max_position_embeddings", rope.size("original_max_position_embeddings", context))
    if kind == "llama3":
        low = rope.number("low_freq_factor")
        high = rope.number("high_freq_factor", least=math.nextafter(low, math.inf))
        # A pair that turns under `low` times in the original context is slowed by `factor`, and one that turns over
        # `high` times is left alone. Those between blend the two frequencies.
        turns = original / (2 * math.pi * theta ** (np.arange(0, size, 2) / size))
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return metadata, (1 / (kept + (1 - kept) / factor)).astype(FLOAT32)
    metadata |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: factor}
    if kind == "yarn":
        metadata[Keys.Rope.SCALING_ORIG_CTX_LEN] = original
        if rope.get("attention_factor") is not None:
            # In llama.cpp it multiplies YaRN's usual factor, and in transformers it replaces that.
            metadata[Keys.Rope.SCALING_ATTN_FACTOR] = rope.number("attention_factor") / (1 + 0.1 * math.log(factor))
    return metadata, None


def _shapes(config: _Settings, family: _Family, queries: int, keys: int, head_size: int) -> dict[str, tuple[int, ...]]:
    width, inner, vocabulary = map(config.size, ("hidden_size", "intermediate_size", "vocab_size"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    mlp = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    is_llama = config.get("model_type") == "llama"
    biased = [*attention] * (is_llama and bool(config.get("attention_bias")))
    biased += [*mlp] * (is_llama and bool(config.get("mlp_bias")))
    biased += ["q", "k", "v"] * (family.architecture == MODEL_ARCH.QWEN2)
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
    }
    for module, projections in (("self_attn", attention), ("mlp", mlp)):
        layer |= {f"{module}.{name}_proj.weight": shape for name, shape in projections.items()}
        layer |= {f"{module}.{name}_proj.bias": shape[:1] for name, shape in projections.items() if name in biased}
    if family.architecture == MODEL_ARCH.QWEN3:
        layer |= {f"self_attn.{name}_norm.weight": (head_size,) for name in "qk"}
    layers = range(config.size("num_hidden_layers"))
    shapes = {f"model.layers.{number}.{name}": shape for number in layers for name, shape in layer.items()}
    return {_EMBEDDING: (vocabulary, width), **shapes, "model.norm.weight": (width,), _HEAD: (vocabulary, width)}


def translate(checkpoint: Checkpoint, model: Model) -> None:
    """Give the tensors the names, the order and the forms that they have in GGUF."""
    # Older releases of transformers stored rope's frequencies, which follow from the config.
    given = {name: entry for name, entry in checkpoint.entries.items() if not name.endswith("rotary_emb.inv_freq")}
    if model.is_tied and _EMBEDDING not in given and _HEAD in given:
        given[_EMBEDDING] = given.pop(_HEAD)
    for name, entry in given.items():
        if not isinstance(entry.tensor, Lazy) or entry.is_packed or entry.tensor.dtype not in FLOATS:
            raise ValueError(f"{label(name)} is quantised: expected floats, or --dequantize too")
    for name in sorted(given.keys() - model.shapes.keys()):
        # AutoGPTQ gives every layer a bias, which is zeros if the model has none.
        if not name.endswith("_proj.bias") or has_nonzero(cast(Lazy, given[name].tensor)):
            raise unproved(checkpoint.path, f"the {label(name)}", f"only those that its {CONFIG} describes")
    names, entries = get_tensor_name_map(model.architecture, model.layers), {}
    for name, shape in model.shapes.items():
        if name not in given and not (name == _HEAD and model.is_tied):
            raise ValueError(f"{checkpoint.path} lacks {label(name)}: expected all that its {CONFIG} describes")
        if name in given:
            entries[str(names.get_name(name, (".weight", ".bias")))] = _in_gguf_form(name, given[name], shape, model)
    if model.rope_factors is not None:
        entries["rope_freqs.weight"] = Entry(Constant(model.rope_factors), "", {}, is_changed=True)
    checkpoint.entries = {name: entries[name] for name in sorted(entries, key=file_order)}


def _in_gguf_form(name: str, entry: Entry, shape: tuple[int, ...], model: Model) -> Entry:
    tensor = entry.tensor
    assert isinstance(tensor, Lazy)
    if tensor.shape != shape:
        raise ValueError(f"{label(name)} has the shape {tensor.shape}: expected {shape}, by {CONFIG}")
    if model.architecture == MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
        # Rope turns a head's values in pairs: neighbours in llama.cpp's Llama, and one from each half in transformers.
        lengths = ("half", 2), ("pair", model.head_size // 2)
        tensor = lazy.rearranged(tensor, "(head half pair) ... -> (head pair half) ...", lengths, name)
    if len(shape) == 1 or tensor.dtype.itemsize > 4:
        tensor = lazy.converted(tensor, FLOAT32, label(name))
    return entry.holding(tensor)
