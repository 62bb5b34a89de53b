"""Which quantised checkpoints transformers reads rightly, on a CPU and on a float8 GPU, and what vLLM adds to that.

`make test-models` checks these rules against transformers. Those for vLLM come from its source.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from restride.files.architecture import Architecture, Role, pattern_of
from restride.files.blocks import WHOLE, Naming, Quantized, Scheme
from restride.files.checkpoint import Checkpoint, label
from restride.files.global_scale import GlobalScale
from restride.formats import FORMATS

# vLLM joins each of these sets into one layer, so either all of a set are quantised or none.
_FUSED_IN_VLLM = {
    leaf: names
    for names in [
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("wq", "wk", "wv"),
        ("linear_q", "linear_k", "linear_v"),
        ("key_proj", "value_proj"),
        ("gate_proj", "up_proj"),
        ("w1", "w3"),
        ("wq_a", "wkv", "wgate"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
    ]
    for leaf in names
}
# Only some models join these to the layer named. Where they are not joined, sharing a global scale costs nothing.
_SOMETIMES_FUSED = {
    **dict.fromkeys(("q_a_proj", "b_proj", "f_a_proj", "g_proj", "g_a_proj", "output_gate_proj"), "q_proj"),
    **dict.fromkeys(("wk_dv", "wv_dv", "wr_du"), "wq_du"),
    **dict.fromkeys(("key_net", "value_net"), "query_net"),
    "k": "q",
    "v": "q",
    "fc3": "fc1",
    "dense_h_to_4h": "gate_proj",
}


def splits_experts(model: Architecture) -> bool:
    """Whether the loader builds linear layers in place of stacked experts if the checkpoint is compressed-tensors."""
    return "llama4_text" in model.types or model.type == "llama4"


def group_of(name: str) -> str:
    """The same for all the tensors that a loader holds as one layer."""
    if experts := re.match(r"(.*\.)?experts\.(?=[0-9]|\w+$)", name):
        return experts[0]
    outer, _, leaf = name.removesuffix(".weight").rpartition(".")
    return f"{outer}.{_FUSED_IN_VLLM.get(leaf, [leaf])[0]}"


def global_scale_group(name: str) -> str:
    """The same for all the matrices that vLLM may multiply as one, with one global scale."""
    outer, _, leaf = name.removesuffix(".weight").rpartition(".")
    first = _FUSED_IN_VLLM.get(leaf, [leaf])[0]
    return f"{outer}.{_SOMETIMES_FUSED.get(first, first)}"


def is_expert(name: str) -> bool:
    return group_of(name).endswith("experts.")


def ignores_global_scale(model: Architecture, name: str) -> bool:
    """transformers unpacks the experts that it stacks with nothing but their data and their blocks' scales."""
    role = model.role(name)
    is_unknown_expert = role is None and model.has_loader and is_expert(name) and not splits_experts(model)
    return role is Role.EXPERT or is_unknown_expert


def role_obstacle(model: Architecture, name: str, naming: Naming) -> str | None:
    """Why the loader would not read this tensor if it were quantised, whatever its shape."""
    role = model.role(name)
    if not model.has_loader:
        return None
    if naming is Naming.GPT_OSS:
        return (
            None if role is Role.STACK and model.type == "gpt_oss" else "only gpt-oss's experts are read in this form"
        )
    if role is Role.STACK or (is_expert(name) and not name.endswith(".weight")):
        way = "--quantize mxfp4" if model.type == "gpt_oss" else "a float type"
        return f"it is a stack of experts, which transformers reads only in {way} for this model"
    if role in (Role.TIED, Role.USED_DIRECTLY, Role.CONVERTED, Role.OTHER) or not name.endswith(".weight"):
        return f"it is {(role or Role.OTHER).value}, so transformers would take its codes for values"
    if role is None and model.is_in_a_tower(name):
        return "it lies beside the language model, and the name that transformers gives its module is not known"
    if "weight." in name:
        return "transformers would not find the scales of a layer whose own name ends in `weight`"
    # The float8 loader replaces modules whose type is exactly nn.Linear, and every module that is called "experts".
    is_in_other_experts = ".experts." in name and role is not Role.EXPERT and model.is_known
    if naming is Naming.FP8 and (role is Role.SUBCLASS or (is_in_other_experts and (role or splits_experts(model)))):
        return f"it is {(role or Role.LINEAR).value} that transformers' float8 layers do not replace"
    return None


def shape_obstacle(
    model: Architecture, name: str, shape: Sequence[int], scheme: Scheme, allows_partial: bool = True
) -> str | None:
    """Why a tensor of this stored shape could not be written, or would not be read.

    `allows_partial` admits a dim that is shorter than a block, which vLLM refuses in the layers that it joins.
    """
    multiple = FORMATS[scheme.format].block or (4 if scheme.is_in_words else 1)
    multiple = max(scheme.block[1], 8) if scheme.is_int4 else multiple
    if shape[-1] % multiple:
        groups = f" in groups of {multiple}" * (scheme.is_int4 and scheme.block[1] != WHOLE)
        return f"it has rows of {shape[-1]} values: {scheme.format}{groups} needs a multiple of {multiple}"
    if not model.has_loader or scheme.naming is Naming.GPT_OSS:
        return None
    if len(shape) != 2:
        return f"it has {len(shape)} dims, and transformers reads only quantised matrices"
    # Without a float8 GPU transformers infers the block from the shapes, and so reads 128 + 64 as 2 x 96. A single
    # partial block is read rightly, unless the loader joins the matrix to another.
    may_be_partial = allows_partial and scheme.naming is Naming.FP8 and not is_expert(name)
    for extent, size in zip(shape, scheme.block):
        if size != WHOLE and extent % size and not (may_be_partial and extent < size):
            return f"blocks of {scheme.block} do not divide its shape {tuple(shape)}, so transformers would misread it"
    if model.role(name) is Role.EXPERT and scheme.naming is Naming.PLAIN:
        if scheme.format == "int8":
            return "transformers reads integer experts only if they are packed"
        if WHOLE not in scheme.block:
            return "transformers reads compressed-tensors' float8 experts only with a scale for each row or tensor"
    return None


def model_obstacle(checkpoint: Checkpoint, scheme: Scheme, quantized: set[str]) -> str | None:
    """Why the loader would not read a checkpoint in which just these tensors are quantised."""
    model = checkpoint.model
    if model.is_unsurveyed:
        return f"restride does not know which layers transformers builds for this {model.type!r:.100} model"
    if "conversions" in model.failures:
        return f"transformers fails to load any quantised {model.type} model, because it splits one of its tensors"
    if "float8_experts" in model.failures and scheme.naming is Naming.FP8 and any(map(is_expert, quantized)):
        return f"transformers' float8 experts do not fit a {model.type} model"
    if scheme.format == "int4_asymmetric" and any(model.role(name) is Role.EXPERT for name in quantized):
        return "transformers reads experts without their zero points"
    if scheme.naming is Naming.FP8 and model.has_loader:
        for name in (name for name in checkpoint.entries if name.endswith(".scale")):
            return f"transformers' float8 loader would take {label(name)} for the scale of a weight"
    experts = {group_of(name) for name in quantized if is_expert(name)} if model.has_loader else set()
    # With these formats, the loader drops a tensor that it should stack or split unless that is packed.
    drops_precise = scheme.naming.is_compressed_tensors and scheme.format not in ("float8_e4m3fn", "mxfp8")
    for name in (name for name in checkpoint.entries if name not in quantized and name.endswith(".weight")):
        role = model.role(name)
        if drops_precise and role and model.needs_packing(name):
            return f"{label(name)} is {role.value}, and beside {scheme.format} transformers cannot do that to floats"
        if role is Role.EXPERT and group_of(name) in experts:
            return f"{label(name)} is {role.value}: expected all of a layer's experts to be quantised, or none"
    return None


def require_readable(checkpoint: Checkpoint, scheme: Scheme) -> None:
    model, quantized = checkpoint.model, checkpoint.quantized
    for name, tensor in quantized.items():
        cause = role_obstacle(model, name, scheme.naming) or shape_obstacle(model, name, tensor.stored_shape, scheme)
        is_measured = isinstance(tensor.global_scale, GlobalScale) and not tensor.global_scale.is_fixed
        if is_measured and ignores_global_scale(model, name):
            cause = "it became an expert after it was quantised, and transformers would ignore its global scale"
        if cause:
            raise ValueError(f"{label(name)} cannot be {scheme.format} in the result: {cause}")
    _require_shared_global_scales(quantized)
    if cause := model_obstacle(checkpoint, scheme, set(quantized)):
        raise ValueError(f"the result of {checkpoint.path} cannot be {scheme.format}: {cause}")


def _require_shared_global_scales(quantized: Mapping[str, Quantized]) -> None:
    """vLLM only warns if they differ, and then computes with the largest. A publisher's own are left as they are."""
    first: dict[str, str] = {}
    for name, tensor in quantized.items():
        other = first.setdefault(global_scale_group(name), name) if tensor.global_scale else name
        scales = tensor.global_scale, quantized[other].global_scale
        measured = [each for each in scales if isinstance(each, GlobalScale)]
        if scales[0] is not scales[1] and measured and [each.is_fixed for each in measured] != [True, True]:
            raise ValueError(
                f"{label(name)} has another global scale than {other!r:.200}, to which vLLM joins it: expected both to "
                "be quantised by one rule, under these names"
            )


def vllm_refusal(checkpoint: Checkpoint, scheme: Scheme, quantized: Mapping[str, Quantized]) -> str | None:
    """Why vLLM would stop with an error on a result that transformers reads."""
    has_experts = any(map(is_expert, quantized))
    if scheme.format == "mxfp8" and scheme.naming is Naming.FP8:
        return "its MXFP8 experts' scales have another name than transformers'"
    if any(checkpoint.model.role(name) is Role.HEAD or name.endswith("lm_head.weight") for name in quantized):
        return "it does not quantise the output layer"
    if scheme.format == "float8_e4m3fn" and WHOLE not in scheme.block and scheme.block[0] != scheme.block[1]:
        return "its float8 kernels expect square blocks"
    is_group = scheme.is_in_words and scheme.block in [(1, 32), (1, 64), (1, 128)]
    if scheme.is_int4 and not (is_group or scheme.block == (1, WHOLE)):
        return f"its int4 kernels expect groups of 32, 64 or 128, or whole rows, and not {scheme.block[1]}"
    if scheme.format == "int8" and not (is_group or scheme.block == (1, WHOLE)):
        is_tensor = scheme.block == (WHOLE, WHOLE) and not (has_experts or scheme.is_in_words)
        return None if is_tensor else f"it has no int8 kernel for blocks of {scheme.block}"
    groups = {group_of(name) for name in quantized}
    apart = (name for name in checkpoint.entries if name.endswith(".weight") and name not in quantized)
    name = next((name for name in apart if group_of(name) in groups), None)
    return name and f"it joins {name!r:.200}, which is not quantised, to a layer that is"


def precise_modules(checkpoint: Checkpoint, taken: set[str]) -> list[str]:
    """The modules that are not `taken`, by their stored names and by the loader's. A # stands for any number.

    A loader takes every linear layer that is not listed to be quantised, even one that the checkpoint lacks.
    """
    model, quantized = checkpoint.model, checkpoint.quantized
    names = set(model.heads if model.is_known else ["lm_head"])
    for name, entry in checkpoint.entries.items():
        if len(entry.tensor.shape) >= 2 and name not in quantized:
            names.add(name.rpartition(".")[0])
            is_layer = name.endswith(".weight") and len(entry.tensor.shape) == 2
            if model.is_known and (model.role(name) or is_layer):
                names.update(model.module_names(name))
    patterns = set(map(pattern_of, taken))
    # A tensor that is no layer's weight may belong to a module around the layers.
    names -= {*taken, *_around(taken), *patterns, ""}
    if model.has_loader:
        names |= {name[: found.end()] for name in names if (found := re.search(r"\.experts(?=\.)", name))} - taken
    return sorted(names)


def quantized_modules(checkpoint: Checkpoint) -> set[str]:
    model, names = checkpoint.model, checkpoint.quantized
    stored = {name.rpartition(".")[0] for name in names}
    return stored.union(*map(model.module_names, names)) if model.is_known else stored


def precise_towers(checkpoint: Checkpoint, taken: set[str]) -> list[str]:
    """Their kind is the config's choice, so the survey may not know the names inside them."""
    around = set(_around(taken))
    return [tower for tower in checkpoint.model.towers if tower not in around]


def _around(modules: set[str]) -> Iterator[str]:
    while modules := {name.rpartition(".")[0] for name in modules} - {""}:
        yield from modules
