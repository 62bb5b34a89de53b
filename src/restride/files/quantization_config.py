"""Keeping config.json true. The keys are those of transformers' FineGrainedFP8Config and Mxfp4Config, and of
compressed-tensors."""

import bisect
import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from restride.arrays.dtypes import to_dtype
from restride.files import loaders
from restride.files.architecture import Role, pattern_of
from restride.files.blocks import WHOLE, Naming, Scheme
from restride.files.checkpoint import Checkpoint
from restride.files.lazy import Lazy
from restride.files.type_names import safetensors_name
from restride.formats import FORMATS
from restride.plan.conversion import FLOATS

KEY = "quantization_config"
# compressed-tensors had the second name, which vLLM still reads.
_KEYS = KEY, "compression_config"
# What other tools put in a file's metadata to describe its quantisation.
METADATA_KEYS = *_KEYS, "_quantization_metadata"
_DTYPE_KEYS = "dtype", "torch_dtype"
_FLOAT_NAMES = FLOATS.names
_COMPRESSED_FORMATS = "int", "float", "naive", "pack", "mxfp8", "mxfp4-pack", "nvfp4-pack"
_MODELOPT_ALGORITHMS = (
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "mxfp8",
    "nvfp4",
    "w4a16_nvfp4",
    "mixed_precision",
)
# The keys under which any maker lists modules.
_LISTS = "ignore", "ignored_layers", "modules_to_not_convert"
_OTHER_LISTS = "exclude_modules", "quantized_layers", "modules_in_block_to_quantize", "dynamic"
# A module with no number in its name. That covers a tied head, whatever an unknown architecture calls it.
_OUTSIDE_LAYERS = r"(?!.*\.[0-9]+(\.|$)).*"

_WORD = re.compile(r"[A-Za-z_]\w*")

Config = dict[str, Any]


def _levels(config: Config) -> Iterator[Config]:
    """A model of text and images may describe each of its parts apart."""
    levels = [config]
    while levels:
        yield from levels
        levels = [inner for level in levels for key, inner in level.items() if type(inner) is dict and key not in _KEYS]


def description(config: Config) -> Config:
    """The quantization_config, which is empty if there is none."""
    found: object = next((level[key] for level in _levels(config) for key in _KEYS if level.get(key)), {})
    if not isinstance(found, dict):
        raise ValueError(f"{KEY} is {found!r:.100}: expected a JSON object")
    return found


def description_in(metadata: dict[str, str]) -> Config:
    """A file that was converted without its config.json describes itself."""
    with suppress(ValueError, RecursionError):
        if isinstance(described := json.loads(metadata.get(KEY, "")), dict):
            return described
    return {}


def descriptions(checkpoint: Checkpoint) -> dict[str, Config]:
    """For each file, its own description, or else the folder's."""
    own = {shard: description_in(checkpoint.metadata(shard)) for shard in checkpoint.rests}
    shared = description(checkpoint.config)
    return {shard: described or shared for shard, described in own.items()}


def model_dtype(config: Config, default: str = "bfloat16") -> str:
    named = (level.get(key) for level in _levels(config) for key in _DTYPE_KEYS)
    return next((str(name) for name in named if name in _FLOAT_NAMES), default)


def loaded_dtype(config: Config, checkpoint: Checkpoint) -> np.dtype:
    """The type in which transformers builds the model: the config's, or else that of the first float tensor."""
    tensors = (checkpoint.entries[name].tensor for name in sorted(checkpoint.entries))
    floats = (tensor.dtype.name for tensor in tensors if isinstance(tensor, Lazy) and tensor.dtype in FLOATS)
    return to_dtype(model_dtype(config, next(floats, "bfloat16")))


def method_of(described: Config) -> str:
    return str(described.get("quant_method")).strip().lower()


def is_modelopt(described: Config) -> bool:
    return method_of(described).startswith("modelopt") or (
        "quant_algo" in described and "quant_method" not in described
    )


def gptq_format(described: Config) -> str:
    return str(described.get("checkpoint_format") or described.get("format") or "gptq").lower()


def is_understood(described: Config) -> bool:
    method = method_of(described)
    if method in ("compressed-tensors", "compressed_tensors"):
        groups = _weight_groups(described)
        is_plain = described.get("format") in [f"{format}-quantized" for format in _COMPRESSED_FORMATS]
        is_uniform = bool(groups) and all(group == groups[0] for group in groups)
        fills_words = described.get("format") != "pack-quantized" or (
            is_uniform and groups[0].get("num_bits") in (2, 4, 8)
        )
        return is_plain and is_uniform and fills_words and not described.get("transform_config")
    if method == "gptq":
        is_changed = any(described.get(key) for key in ("is_marlin_format", "rotation", "adapter"))
        return gptq_format(described) in ("gptq", "gptq_v2") and not is_changed
    if method == "awq":
        layouts = {str(described.get(key) or "gemm").lower() for key in ("version", "format", "checkpoint_format")}
        is_autoawq = str(described.get("backend")).lower() != "llm-awq"
        return layouts == {"gemm"} and is_autoawq and described.get("bits", described.get("w_bit", 4)) == 4
    if is_modelopt(described):
        inner = described.get("quantization")
        return str((inner if isinstance(inner, dict) else described).get("quant_algo")).lower() in _MODELOPT_ALGORITHMS
    return not described or method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4")


def _weight_groups(described: Config) -> list[Config]:
    groups = described.get("config_groups")
    found = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)] if type(groups) is dict else []
    )
    return [weights for weights in found if isinstance(weights, dict)]


def described_weights(described: Config) -> Config:
    return next(iter(_weight_groups(described)), {})


def has_zero_points(described: Config) -> bool:
    return any(weights.get("symmetric") is False for weights in _weight_groups(described))


def described_block(described: Config) -> tuple[int, int] | None:
    weights = described_weights(described)
    if weights.get("strategy") in ("tensor", "channel"):
        return (WHOLE, WHOLE) if weights["strategy"] == "tensor" else (1, WHOLE)
    group = [1, weights["group_size"]] if weights.get("group_size") else None
    match described.get("weight_block_size") or weights.get("block_structure") or group:
        case None:
            return (WHOLE, WHOLE) if described.get("weight_block_size", 0) is None else None
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
        case other:
            raise ValueError(f"{KEY} has the block {other!r:.100}: expected two positive integers")


def with_dtype(checkpoint: Checkpoint) -> Config:
    """The config, with the dtype of all float tensors if they now share one and the rules changed any."""
    config = copy.deepcopy(checkpoint.config)
    floats = {
        name: (entry.tensor.dtype, entry.header.get("dtype"))
        for name, entry in checkpoint.entries.items()
        if isinstance(entry.tensor, Lazy) and entry.tensor.dtype in FLOATS and not entry.is_spared
    }
    changed = [str(dtype) for dtype, former in floats.values() if safetensors_name(dtype) != former]
    if changed and len({dtype for dtype, _ in floats.values()}) == 1:
        _set_dtype(config, changed[0])
    return config


def _set_dtype(config: Config, dtype: str) -> None:
    for level in _levels(config):
        level.update({key: dtype for key in _DTYPE_KEYS if level.get(key) in _FLOAT_NAMES})


def fit_dtype_to_mx(config: Config, checkpoint: Checkpoint) -> None:
    """compressed-tensors unpacks NVFP4 and the MX formats to bfloat16, and a model of another type then fails to run.

    While it loads, transformers can cast what it unpacks, except for experts.
    """
    described = description(config)
    if str(described.get("format")).startswith(("mx", "nvfp4")) and checkpoint.model.has_loader:
        described["dequantize"] = True
    names = (name for name, tensor in checkpoint.quantized.items() if tensor.format in ("mxfp4", "nvfp4"))
    has_experts = any(checkpoint.model.role(name) is Role.EXPERT for name in names)
    if has_experts and loaded_dtype(config, checkpoint).name != "bfloat16":
        _set_dtype(config, "bfloat16")
        config["dtype"] = "bfloat16"
        checkpoint.notes.append("config.json now says bfloat16, since transformers runs 4-bit float experts only so.")


def with_description(config: Config, described: Config) -> Config:
    config = copy.deepcopy(config)
    for level in _levels(config):
        for key in _KEYS:
            level.pop(key, None)
    # MLX's and Mistral's name for it.
    if isinstance(config.get("quantization"), dict):
        del config["quantization"]
    return config | ({KEY: described} if described else {})


def is_outdated(before: Checkpoint, after: Checkpoint) -> bool:
    """Whether what described the source's quantisation would be untrue of the result."""
    former, quantized = before.quantized, after.quantized
    is_new = any(tensor.source_scale_shape is None for tensor in quantized.values())
    if original := next((tensor.original for tensor in quantized.values() if tensor.original), None):
        floats = (entry for name, entry in after.entries.items() if name not in quantized)
        if is_new or any(origin in former for entry in floats for origin in entry.origins):
            raise ValueError(f"restride cannot describe a result that is partly {original.maker}: dequantize it all")
        _require_lists_true(before, after, original.maker)
        return False
    is_renamed = before.entries.keys() != after.entries.keys() and any(descriptions(before).values())
    return is_new or (bool(former) and (is_renamed or former.keys() != quantized.keys()))


def _require_lists_true(before: Checkpoint, after: Checkpoint, maker: str) -> None:
    """A description that restride cannot write stays as it is, so no module that it may list can get a new name."""
    renamed = {origin for name, entry in after.entries.items() for origin in entry.origins if origin != name}
    lists = [each.get(key) for each in descriptions(before).values() for key in (*_LISTS, *_OTHER_LISTS)]
    # Entries are names, shell patterns or regular expressions, so only their words are compared.
    listed = {str(entry).removeprefix("re:") for each in lists if isinstance(each, list | dict) for entry in each}
    patterns = {frozenset(_WORD.findall(entry)) for entry in listed} - {frozenset()}
    for words, name in {frozenset(_WORD.findall(name)): name for name in sorted(renamed)}.items():
        if any(pattern <= words for pattern in patterns):
            raise ValueError(f"{maker}'s {KEY} may list {name!r:.200}, and would miss its new name: dequantize first")


def describe(checkpoint: Checkpoint) -> Config:
    """The description of a result. It refuses one that its loader would not read."""
    if not (quantized := checkpoint.quantized):
        return {}
    # The scales of int4 have the type of each layer's weights.
    forms = {(tensor.scheme, None if tensor.scheme.is_int4 else tensor.scale.dtype) for tensor in quantized.values()}
    kinds = [f"{scheme} with {dtype} scales" if dtype else str(scheme) for scheme, dtype in forms]
    if len(kinds) > 1:
        found = " and ".join(sorted(kinds))
        raise ValueError(f"the result would have {found}, and {KEY} can describe only one: dequantize first")
    name, tensor = next(iter(quantized.items()))
    scheme = tensor.scheme
    loaders.require_readable(checkpoint, scheme)
    if checkpoint.model.has_loader and (cause := loaders.vllm_refusal(checkpoint, scheme, quantized)):
        checkpoint.notes.append(f"transformers reads this result. vLLM does not: {cause}.")
    # A publisher's description may say more than the tensors show, such as how the layers' inputs are scaled.
    is_published = all(each.source_scale_shape is not None for each in quantized.values())
    described = copy.deepcopy(descriptions(checkpoint)[checkpoint.entries[name].shard]) if is_published else {}
    described = described or _method(scheme, any(map(loaders.is_expert, quantized)))
    for key in _LISTS:
        described.pop(key, None)
    if "config_groups" in described and checkpoint.model.has_loader and not is_published:
        # Otherwise transformers dequantises at the model's first `forward`, which is too late for an encoder in
        # `generate`, and for initialisers that read `weight`.
        described["dequantize"] = True
    return described | _exclusions(checkpoint, described)


def _exclusions(checkpoint: Checkpoint, described: Config) -> Config:
    model, taken = checkpoint.model, loaders.quantized_modules(checkpoint)
    modules, towers = loaders.precise_modules(checkpoint, taken), loaders.precise_towers(checkpoint, taken)
    is_open = model.has_loader and not model.is_known and all("#" in pattern_of(name) for name in taken)
    outside = [_OUTSIDE_LAYERS] * is_open
    if "config_groups" in described:
        patterns = [
            *(f"{_regex(name)}$" for name in modules if "#" in name),
            *(rf"{_regex(name)}\." for name in towers),
        ]
        return {"ignore": [name for name in modules if "#" not in name] + [f"re:{each}" for each in patterns + outside]}
    # transformers reads each entry as a regular expression for a module and all inside it, and as the end of a name.
    starts, ends = sorted(taken), sorted(name[::-1] for name in taken)
    skipped = []
    for name in sorted({*modules, *towers}):
        covers_more = _has_prefix(starts, f"{name}.") or _has_prefix(ends, name[::-1])
        is_plain = re.fullmatch(r"[\w.]+", name) and not covers_more
        skipped.append(name if is_plain else f"{_regex(name)}$")
    # vLLM compares whole names, and prefers this key. For MXFP8 it reads no other.
    is_apart = described["quant_method"] == "mxfp8" or (skipped != sorted({*modules, *towers}) and model.has_loader)
    return {"modules_to_not_convert": skipped + outside} | ({"ignored_layers": modules} if is_apart else {})


def _regex(name: str) -> str:
    return r"\.".join("[0-9]+" if part == "#" else re.escape(part) for part in name.split("."))


def _has_prefix(ordered: list[str], prefix: str) -> bool:
    at = bisect.bisect_left(ordered, prefix)
    return at < len(ordered) and ordered[at].startswith(prefix)


def _method(scheme: Scheme, has_experts: bool) -> Config:
    if scheme.naming is Naming.GPT_OSS:
        return {"quant_method": "mxfp4"}
    if scheme.naming is Naming.FP8:
        return {
            "quant_method": "mxfp8" if scheme.is_microscaled else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": None if scheme.block == (WHOLE, WHOLE) else list(scheme.block),
            **({"scale_fmt": "ue8m0"} if scheme.is_microscaled else {}),  # codespell:ignore ue
        }
    kind, (rows, columns) = "int" if scheme.format.startswith("int") else "float", scheme.block
    bits = FORMATS[scheme.format].packing.fields[0].bits
    numbers = {"num_bits": bits, "type": kind, "symmetric": scheme.format != "int4_asymmetric"}
    if columns == WHOLE:
        weights: Config = {"strategy": "tensor" if rows == WHOLE else "channel"}
    elif scheme.format == "nvfp4":
        weights = {"strategy": "tensor_group", "group_size": columns, "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme.is_microscaled:
        weights = {"strategy": "group", "group_size": columns, "scale_dtype": "torch.uint8"}
    elif scheme.is_in_words and rows == 1:
        weights = {"strategy": "group", "group_size": columns}
    else:
        weights = {"strategy": "block", "block_structure": [rows, columns]}
    own_stems = {"mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack", "mxfp8": "mxfp8"}
    stem = own_stems.get(scheme.format, "pack" if scheme.is_in_words else kind)
    format = f"{stem}-quantized"
    group: Config = {"targets": ["Linear"], "weights": numbers | {"dynamic": False} | weights, "format": format}
    # For these, vLLM only has kernels that also quantise the layer's input as it arrives.
    if (stem == "int" and columns == WHOLE) or (stem == "float" and has_experts):
        inputs: Config = {"strategy": "tensor" if rows == WHOLE and stem == "float" else "token"}
        inputs = inputs if columns == WHOLE else {"strategy": "group", "group_size": columns}
        group["input_activations"] = numbers | {"dynamic": True} | inputs
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
    }
