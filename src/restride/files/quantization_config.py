"""Keeping config.json true. The keys are those of transformers' FineGrainedFP8Config and Mxfp4Config, and of
compressed-tensors."""

import copy
import json
from contextlib import suppress
from typing import Any

from restride.files.blocks import WHOLE, Quantized, Scheme
from restride.files.checkpoint import Checkpoint
from restride.files.safetensors_header import METADATA, Header
from restride.files.type_names import SAFETENSORS_NAMES
from restride.plan.conversion import FLOATS

KEY = "quantization_config"
_DTYPE_KEYS = "dtype", "torch_dtype"
_FLOAT_NAMES = list(map(str, FLOATS))

Config = dict[str, Any]


def _levels(config: Config) -> list[Config]:
    """The places where transformers looks: a model of text and images may describe its text model apart."""
    return [config, *[inner for inner in [config.get("text_config")] if isinstance(inner, dict)]]


def description(config: Config) -> Config:
    """The quantization_config, which is empty if there is none."""
    found: object = next((level[KEY] for level in _levels(config) if level.get(KEY)), {})
    if not isinstance(found, dict):
        raise ValueError(f"{KEY} is {found!r:.100}: expected a JSON object")
    return found


def model_dtype(config: Config) -> str:
    named = (level.get(key) for level in _levels(config) for key in _DTYPE_KEYS)
    return next((str(name) for name in named if name in _FLOAT_NAMES), "bfloat16")


def is_understood(described: Config) -> bool:
    method = described.get("quant_method")
    if method == "compressed-tensors":
        is_plain = described.get("format") in ("int-quantized", "float-quantized", "naive-quantized")
        return is_plain and len(_weight_groups(described)) == 1 and not described.get("transform_config")
    return not described or method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4")


def _weight_groups(described: Config) -> list[Config]:
    groups = described.get("config_groups")
    found = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)] if type(groups) is dict else []
    )
    return [weights for weights in found if isinstance(weights, dict)]


def described_block(described: Config) -> tuple[int, int] | None:
    weights = next(iter(_weight_groups(described)), {})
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


def updated(before: Checkpoint, after: Checkpoint) -> Config:
    config = copy.deepcopy(before.config)
    if dtype := _new_dtype(after):
        for level in (config, *[inner for inner in config.values() if isinstance(inner, dict)]):
            level.update({key: dtype for key in _DTYPE_KEYS if level.get(key) in _FLOAT_NAMES})
    described, tensors = description(config), after.quantized.values()
    if any(tensor.source_scale_shape is None for tensor in tensors):
        kinds = {f"{t.scheme.format} in blocks of {t.scheme.block} with {t.scale.dtype} scales" for t in tensors}
        if len(schemes := {tensor.scheme for tensor in tensors}) > 1 or len(kinds) > 1:
            found = " and ".join(sorted(kinds))
            raise ValueError(f"the result would have {found}, and {KEY} can describe only one: dequantize first")
        described = _describe(*schemes)
    elif not (described and before.quantized) or _same_names(before, after):
        return config
    for level in _levels(config):
        level.pop(KEY, None)
    if tensors:
        described.pop("ignored_layers", None)
        key = "ignore" if described["quant_method"] == "compressed-tensors" else "modules_to_not_convert"
        config[KEY] = described | {key: _plain_modules(after)}
    return config


def _new_dtype(checkpoint: Checkpoint) -> str | None:
    """The dtype for config.json: that of all float tensors, if they now share one and the rules changed any."""
    types = {
        (entry.tensor.dtype, entry.header.get("dtype"))
        for entry in checkpoint.entries.values()
        if not isinstance(entry.tensor, Quantized) and entry.tensor.dtype in FLOATS
    }
    changed = [str(dtype) for dtype, former in types if SAFETENSORS_NAMES[dtype] != former]
    return changed[0] if changed and len({dtype for dtype, _ in types}) == 1 else None


def _same_names(before: Checkpoint, after: Checkpoint) -> bool:
    return before.entries.keys() == after.entries.keys() and before.quantized.keys() == after.quantized.keys()


def _plain_modules(checkpoint: Checkpoint) -> list[str]:
    """A loader takes every linear layer that is not listed to be quantised, even a head that is tied and not stored."""
    matrices = [name for name, entry in checkpoint.entries.items() if len(entry.tensor.shape) >= 2]
    quantized = {name.rpartition(".")[0] for name in checkpoint.quantized}
    # A name also stands for all that is inside its module.
    around = {module.rsplit(".", depth)[0] for module in quantized for depth in range(module.count(".") + 1)}
    return sorted({"lm_head", *(name.rpartition(".")[0] for name in matrices)} - around - {""})


def _describe(scheme: Scheme) -> Config:
    if scheme.format == "mxfp4":
        return {"quant_method": "mxfp4"}
    is_whole = scheme.block == (WHOLE, WHOLE)
    if scheme.scale_suffix == "_scale_inv":
        return {
            "quant_method": "mxfp8" if scheme.is_microscaled else "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": None if is_whole else list(scheme.block),
            **({"scale_fmt": "ue8m0"} if scheme.is_microscaled else {}),  # codespell:ignore ue
        }
    kind = "int" if scheme.format == "int8" else "float"
    strategy = "tensor" if is_whole else "channel" if scheme.block == (1, WHOLE) else "block"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": False, "strategy": strategy}
    if strategy == "block":
        weights["block_structure"] = list(scheme.block)
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": f"{kind}-quantized"}},
    }


def from_metadata(rest_of_header: Header) -> Config:
    """Where there is no config.json, the metadata says how the tensors are quantised."""
    with suppress(ValueError, RecursionError):
        if isinstance(described := json.loads((rest_of_header.get(METADATA) or {}).get(KEY, "")), dict):
            return {KEY: described}
    return {}


def in_metadata(rest_of_header: Header, former: Config, config: Config) -> Header:
    if config == former:
        return rest_of_header
    metadata = {key: text for key, text in (rest_of_header.get(METADATA) or {}).items() if key not in former}
    return {METADATA: metadata | {key: json.dumps(value) for key, value in config.items()}}
