"""The mixes, such as q4_k_m: which type each tensor gets. The choices are those of llama-quantize, build 9222."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# Each mix, and the type of most of its tensors.
MIXES = {
    "q2_k": "q2_k",
    **dict.fromkeys(["q3_k_s", "q3_k_m", "q3_k_l"], "q3_k"),
    **dict.fromkeys(["q4_k_s", "q4_k_m"], "q4_k"),
    **dict.fromkeys(["q5_k_s", "q5_k_m"], "q5_k"),
    **{name: name for name in ("q6_k", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0")},
}
_ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
_LEFT_OUT = re.compile(r"(iq[1-4]|tq[12])_\w+|q2_k_s|q1_0|mxfp4_moe")
# The k-quants have blocks of 256 values. Rows of another width take one of the types with blocks of 32.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# Matrices that are small, or that llama.cpp can only use as floats: norms, routers, positions and convolutions.
_KEPT_PRECISE = re.compile(
    r"""(_norm|ffn_gate_inp|shortconv\.conv|attn_rel_b|^position_embd|^token_types)\.weight
    |time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight|altup|laurel|per_layer_model_proj|ssm_conv1d
    |\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)""",
    re.VERBOSE,
)
_EMBEDDINGS = "token_embd.weight", "per_layer_token_embd.weight"
_OUTPUT = "output.weight"
_VALUES = re.compile(r"attn_(v|qkv|kv_b)\.weight")
# The depths at which llama.cpp takes a model for one of 70 billion parameters.
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


@dataclass(frozen=True)
class Mix:
    """The step of `rules.quantize` for a mix. Only a GGUF destination can take it, and replaces it with its own."""

    name: str
    matches: tuple[str, ...]

    def __call__(self, checkpoint: object) -> None:
        raise ValueError(f"{self.name} is for GGUF files: expected a destination whose name ends in .gguf")


class Model(NamedTuple):
    """What the choice depends on, beside the tensors. The heads are those of the first layer."""

    architecture: str
    layers: int
    heads: int
    kv_heads: int
    experts: int

    @property
    def is_70b(self) -> bool:
        is_other_llama = self.architecture == "llama" and (self.heads == self.kv_heads or self.experts == 8)
        return self.layers == _LAYERS_OF_70B.get(self.architecture) and not is_other_llama


class Choice(NamedTuple):
    """`type` is not `wanted` if the tensor's rows are not whole blocks of that."""

    wanted: str
    type: str


def mix_name(given: object) -> str | None:
    """The key in `MIXES` of a name as it may be typed, or None if that is not one of GGUF's names at all."""
    name = str(given).strip().lower().replace("-", "_")
    if _LEFT_OUT.fullmatch(name):
        raise ValueError(
            f"{name} is left out, as are all IQ and ternary types and importance matrices: expected one of "
            f"{', '.join(MIXES)}. llama-quantize makes the others from a 16-bit GGUF file"
        )
    if name in MIXES or name in _ALIASES:
        return _ALIASES.get(name, name)
    if re.match(r"q[0-9]", name):
        raise ValueError(f"{given!r:.50} is not one of GGUF's mixes: expected one of {', '.join(MIXES)}")
    if name in ("f16", "bf16", "f32"):
        raise ValueError(f"{name} is a type of floats, and is not quantised: expected --cast {name}")
    return None


def layer_of(name: str) -> int:
    found = re.match(r"blk\.([0-9]{1,9})", name)
    return int(found[1]) if found else -1


def file_order(name: str) -> tuple[int, str]:
    """The key that sorts tensors as llama-quantize visits and writes them."""
    return layer_of(name), name


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    is_matrix = any(extent > 1 for extent in shape[:-1])
    return is_matrix and name.endswith("weight") and not _KEPT_PRECISE.search(name)


def choose_types(mix: str, model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Choice]:
    """For each tensor that the mix quantises."""
    names = [name for name in sorted(shapes, key=file_order) if is_quantizable(name, shapes[name])]
    value_count = sum(bool(_VALUES.search(name)) for name in shapes)
    choices, values_seen, downs_seen = {}, 0, 0
    for name in names:
        wanted, width = MIXES[mix], shapes[name][-1]
        if name == _OUTPUT or (name in _EMBEDDINGS and _OUTPUT not in shapes):
            is_narrow = width % block_values(wanted) != 0
            wanted = "q8_0" if is_narrow or mix == "q8_0" or model.architecture == "falcon" else "q6_k"
        elif _VALUES.search(name):
            wanted = _for_values(mix, model, values_seen, value_count) or wanted
            wanted = "q5_k" if model.is_70b and wanted in ("q3_k", "q4_k") else wanted
            values_seen += 1
        elif "attn_k.weight" in name:
            wanted = "q8_0" if model.experts == 8 else wanted
        elif "attn_output.weight" in name:
            wanted = _for_attention_output(mix, model) or wanted
        elif "ffn_down" in name:
            # A layer with experts may have several of these.
            wanted = _for_down_projection(mix, model, layer_of(name) if model.experts > 1 else downs_seen) or wanted
            downs_seen += 1
        fitting = (each for each in (wanted, _FALLBACKS.get(wanted, wanted)) if width % block_values(each) == 0)
        choices[name] = Choice(wanted, next(fitting, "f16"))
    return choices


def block_values(type: str) -> int:
    return 256 if type in _FALLBACKS else 32


def _is_favoured(index: int, count: int) -> bool:
    """The first and the last eighth of the layers get more bits, and so does every third between them."""
    return index not in range(count // 8, 7 * count // 8) or (index - count // 8) % 3 == 2


def _for_values(mix: str, model: Model, index: int, count: int) -> str | None:
    if model.experts == 8:
        return "q8_0"
    match mix:
        case "q2_k":
            return "q4_k" if 0 < 4 * model.kv_heads <= model.heads else "q3_k"
        case "q3_k_m":
            return "q5_k" if index < 2 else "q4_k"
        case "q3_k_l":
            return "q5_k"
        case "q4_k_s" if index < 4:
            return "q5_k"
        case "q4_k_m" | "q5_k_m" if _is_favoured(index, count):
            return "q6_k"
    return None


def _for_attention_output(mix: str, model: Model) -> str | None:
    if model.architecture == "falcon":
        return "q4_k" if mix == "q3_k_l" else None
    if model.experts == 8:
        return "q5_k" if mix in ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m") else None
    return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(mix)


def _for_down_projection(mix: str, model: Model, layer: int) -> str | None:
    is_falcon, is_favoured = model.architecture == "falcon", _is_favoured(layer, model.layers)
    match mix:
        case "q2_k":
            return "q3_k"
        case "q3_k_m" if layer < model.layers // 16:
            return "q5_k"
        case "q3_k_m" if is_favoured or not is_falcon:
            return "q4_k"
        case "q3_k_l":
            return "q4_k" if is_falcon else "q5_k"
        case "q4_k_s" if layer < model.layers // 8 and not is_falcon:
            return "q5_k"
        case "q4_k_m" if is_favoured:
            return "q5_k" if is_falcon and layer >= model.layers // 16 else "q6_k"
        case "q5_k_m" if is_favoured:
            return "q6_k"
    return None
