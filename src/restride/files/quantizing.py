"""The rules `quantize` and `dequantize`: which tensors they take, and in which form those are stored."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from restride.arrays.dtypes import to_dtype
from restride.files import activation_scales, blocks, conventions, experts, loaders
from restride.files.architecture import Role, pattern_of
from restride.files.blocks import MX_BLOCK, NVFP4_BLOCK, USUAL_BLOCK, WHOLE, Naming, Quantized, Scheme
from restride.files.checkpoint import UNMATCHED, Checkpoint, Entry, NothingToChange, label, naming
from restride.files.global_scale import GlobalScale
from restride.files.lazy import Lazy
from restride.files.quantization_config import KEY, descriptions, is_understood, model_dtype
from restride.formats import FLOAT32, FORMATS
from restride.plan.conversion import FLOATS

Block = tuple[int, int]

# Embeddings, heads, the routers of experts and other small layers that decide much. Publishers keep them precise, and
# vLLM builds many of them, such as DeepSeek's `eh_proj`, as layers that cannot be quantised.
_KEPT_PRECISE = re.compile(
    r"""emb|norm|router|relative_attention_bias|lora_|indexer|compressor|_res_proj|hc_fn|hc_head|_mix_weight|altup
    |(^|\.)(wte|wpe|shared|lm_head|shared_head\.head|gate|\w+_gate|wg|score|classifier|eh_proj|weights_proj
    |mtp_linear_proj|in_proj_a|in_proj_b|in_proj_ba|wo_ud|gate\.\w+)\.weight$""",
    re.VERBOSE,
)
# What is taken for a linear layer where the survey has nothing to say. GPT-2's `c_attn` and the like are not.
_USUAL_PROJECTION = re.compile(
    r"""\.((q|k|v|o|qkv|out|gate|up|down|gate_up|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|w[qkvo123]|wqkv|W_pack|qkv
    |fc[12]|query|key|value|query_key_value|dense|dense_h_to_4h|dense_4h_to_h|to_[qkv])\.weight$""",
    re.VERBOSE,
)
# The groups for which vLLM has int4 kernels. Larger ones take less space.
_INT4_GROUPS = 128, 64, 32
# A form is passed over if another would quantise more than this many times as much.
_WORTH_ANOTHER_FORM = 1.1


class _Choice(NamedTuple):
    """What a scheme can take of the wanted tensors, how many values that is, and why it leaves the others."""

    scheme: Scheme
    names: list[str]
    size: int
    obstacles: dict[str, str]


def check_block(format: str, block: Block | None) -> None:
    if block is None:
        return
    if (own := FORMATS[format].block) and block != (1, own):
        raise ValueError(f"block={block} does not apply to {format}, whose blocks are always {(1, own)}")
    if format.startswith("int4") and (block[0] != 1 or (block[1] != WHOLE and block[1] % 8)):
        raise ValueError(
            f"block={block} does not apply to {format}: expected a group of a row that is a multiple of 8, such as "
            "(1, 128), or (1, -1) for whole rows"
        )


def quantize(checkpoint: Checkpoint, format: str, block: Block | None, matches: Sequence[str]) -> None:
    names = checkpoint.choose(matches) if matches else _usual_names(checkpoint, format)
    _require_all_paired(checkpoint)
    if checkpoint.reader:
        raise ValueError(
            f"{checkpoint.path} is for {checkpoint.reader}, which reads none of these formats: for a program that "
            "does, quantise the .safetensors file to another name"
        )
    if not names:
        advice = "dequantize it first" if checkpoint.quantized else "--match picks the tensors to quantise"
        raise NothingToChange(
            f"no linear layer's weight can become {format} in {checkpoint.with_examples('')}: {advice}"
        )
    for name in names:
        with naming(name):
            if isinstance(tensor := checkpoint.tensor(name), Quantized):
                raise ValueError(f"it is {tensor.format} already: dequantize it first")
            if tensor.dtype not in FLOATS or len(tensor.shape) < 2:
                raise TypeError(f"it is {tensor.dtype} {tensor.shape}: expected floats in two or more dims")
    # Each wanted tensor as it would be stored: a stack of experts may become many matrices.
    entries = checkpoint.entries
    wanted = {name: experts.unstacked(checkpoint.model, name, entries[name]) or {name: entries[name]} for name in names}
    choice = _choose(checkpoint, wanted, format, block, is_explicit=bool(matches))
    pieces = {piece: entry for name in choice.names for piece, entry in wanted[name].items()}
    shared = _global_scales(checkpoint, pieces) if format == "nvfp4" else {}
    made = {name: _quantized(name, entry, choice.scheme, shared.get(name)) for name, entry in pieces.items()}
    checkpoint.replace({name: [(piece, made[piece]) for piece in wanted[name]] for name in choice.names})
    for name in entries.keys() - choice.names:
        reason = choice.obstacles.get(name) or (UNMATCHED if matches else _why_precise(checkpoint, name, entries[name]))
        checkpoint.reasons[name] = reason
    if block is None and choice.scheme.is_int4 and (size := choice.scheme.block[1]) != _INT4_GROUPS[0]:
        checkpoint.notes.append(f"The groups have {size} values, since {_INT4_GROUPS[0]} does not divide the rows.")
    if left := [name for name in choice.obstacles if name not in choice.names]:
        first = max(left, key=lambda name: math.prod(entries[name].tensor.shape))
        checkpoint.notes.append(
            f"Layers that stay precise: {len(left)}, such as {first!r:.200}: {choice.obstacles[first]}."
        )


def _quantized(name: str, entry: Entry, scheme: Scheme, global_scale: Lazy | None) -> Entry:
    assert isinstance(entry.tensor, Lazy)
    is_transposed = conventions.is_stored_transposed(name, len(entry.tensor.shape), scheme.naming)
    with naming(name):
        return entry.holding(blocks.quantized(entry.tensor, scheme, is_transposed, label(name), global_scale))


def _global_scales(checkpoint: Checkpoint, entries: dict[str, Entry]) -> dict[str, GlobalScale]:
    groups: dict[tuple[str, bool], dict[str, Lazy]] = defaultdict(dict)
    for name, entry in entries.items():
        assert isinstance(entry.tensor, Lazy)
        is_fixed = loaders.ignores_global_scale(checkpoint.model, name)
        # An expert that is never chosen may have tiny weights, so it is a layer's experts together that have to suit.
        groups[loaders.group_of(name) if is_fixed else loaders.global_scale_group(name), is_fixed][name] = entry.tensor
    found: dict[str, GlobalScale] = {}
    for (_, is_fixed), tensors in groups.items():
        found |= dict.fromkeys(tensors, GlobalScale({label(name): each for name, each in tensors.items()}, is_fixed))
    if any(is_fixed for _, is_fixed in groups):
        checkpoint.notes.append(
            "The experts' global scales are 1, since transformers ignores them. That costs precision."
        )
    return found


def _why_precise(checkpoint: Checkpoint, name: str, entry: Entry) -> str:
    if not isinstance(entry.tensor, Lazy):
        return "it is quantised already"
    if len(entry.tensor.shape) < 2 or entry.tensor.dtype not in FLOATS:
        return "it is not a matrix of floats"
    if _KEPT_PRECISE.search(checkpoint.model.key(name)):
        return "embeddings, heads and routers stay precise"
    return "it is not one of the linear layers that are quantised without --match"


def _usual_names(checkpoint: Checkpoint, format: str) -> list[str]:
    """The large matrices of the layers, including those that the loader will turn out not to read if quantised."""
    model, floats = checkpoint.model, {}
    for name, entry in checkpoint.entries.items():
        # The key lacks the base model's name, which may be one such as "rembert".
        is_kept = _KEPT_PRECISE.search(model.key(name))
        if isinstance(entry.tensor, Lazy) and entry.tensor.dtype in FLOATS and not is_kept:
            floats[name] = entry.tensor.shape
    if format == "mxfp4" and (model.type == "gpt_oss" or not model.has_loader):
        stacks = [name for name in floats if conventions.is_stored_transposed(name, len(floats[name]), Naming.GPT_OSS)]
        if stacks:
            return stacks

    def is_usual(name: str, shape: tuple[int, ...]) -> bool:
        is_stack = len(shape) == 3 and (loaders.is_expert(name) or model.role(name) is Role.STACK)
        if not (is_stack or (len(shape) == 2 and name.endswith(".weight"))):
            return False
        if "#" not in pattern_of(name):
            return not model.has_loader and shape[0] != checkpoint.config.get("vocab_size")
        is_known = is_stack or model.role(name) or _USUAL_PROJECTION.search(name)
        return not model.has_loader or (bool(is_known) and not model.is_in_a_tower(name))

    return [name for name, shape in floats.items() if is_usual(name, shape)]


def _schemes(checkpoint: Checkpoint, names: Sequence[str], format: str, block: Block | None) -> list[Scheme]:
    """The ways to store a format, best first."""
    model, rows = checkpoint.model, (1, WHOLE)
    if format == "mxfp4":
        ranks = {name: len(checkpoint.entries[name].tensor.shape) for name in names}
        has_stacks = any(conventions.is_stored_transposed(name, rank, Naming.GPT_OSS) for name, rank in ranks.items())
        is_gpt_oss = has_stacks and (model.type == "gpt_oss" or not model.has_loader)
        found = [(MX_BLOCK, Naming.GPT_OSS if is_gpt_oss else Naming.PACKED)]
    elif format == "nvfp4":
        found = [(NVFP4_BLOCK, Naming.PACKED)]
    elif format.startswith("int4"):
        found = [(block, Naming.PACKED)] if block else [((1, size), Naming.PACKED) for size in _INT4_GROUPS]
    elif format == "mxfp8":
        found = [(MX_BLOCK, Naming.PLAIN), (MX_BLOCK, Naming.FP8)]
    elif format == "int8":
        # Both loaders read experts only if they are packed, and vLLM parts of rows too.
        is_group = block is not None and block[0] == 1 and block != rows
        prefers_packed = model.has_loader and (is_group or any(map(loaders.is_expert, names)))
        namings = [Naming.PACKED, Naming.PLAIN] if prefers_packed else [Naming.PLAIN, Naming.PACKED]
        found = [(block or rows, each) for each in namings]
    elif block is not None:
        found = [(block, Naming.PLAIN)] if WHOLE in block else [(block, Naming.FP8), (block, Naming.PLAIN)]
    else:
        found = [(each, Naming.FP8) for each in (USUAL_BLOCK, (64, 64), (32, 32))] + [(rows, Naming.PLAIN)]
    schemes = [Scheme(format, *each) for each in found]
    # A checkpoint has one scheme, so what is quantised already decides.
    existing = {tensor.scheme for tensor in checkpoint.quantized.values() if not tensor.original}
    return [each for each in existing if each.format == format and block in (None, each.block)] or schemes


def _choose(
    checkpoint: Checkpoint, wanted: dict[str, dict[str, Entry]], format: str, block: Block | None, is_explicit: bool
) -> _Choice:
    def choices(block: Block | None) -> list[_Choice]:
        schemes = _schemes(checkpoint, list(wanted), format, block)
        return [_try(checkpoint, wanted, scheme, is_explicit, block is None) for scheme in schemes]

    def best(found: list[_Choice]) -> _Choice:
        most = max(choice.size for choice in found)
        return next(choice for choice in found if choice.size * _WORTH_ANOTHER_FORM >= most)

    choice = best(choices(block))
    if not choice.obstacles:
        return choice
    usual = choice if block is None else best(choices(None))
    sizes = {name: math.prod(checkpoint.entries[name].tensor.shape) for name in wanted}
    fits_better = usual.size > choice.size * _WORTH_ANOTHER_FORM
    # A result in which most of the layers' weights stay as they were is not what was asked for.
    if choice.names and 2 * choice.size >= sum(sizes.values()) and not fits_better:
        return choice
    name = max(choice.obstacles, key=sizes.__getitem__)
    advice = f". --block {','.join(map(str, usual.scheme.block))} fits" if fits_better else ""
    raise ValueError(f"{label(name)} cannot become {format}: {choice.obstacles[name]}{advice}")


def _try(
    checkpoint: Checkpoint, wanted: dict[str, dict[str, Entry]], scheme: Scheme, is_explicit: bool, is_our_block: bool
) -> _Choice:
    model, obstacles = checkpoint.model, {}
    # Most names differ only in their numbers.
    causes: dict[tuple[str, tuple[int, ...]], str | None] = {}
    for name, pieces in wanted.items():
        for piece, entry in pieces.items():
            shape = entry.tensor.shape
            if conventions.is_stored_transposed(piece, len(shape), scheme.naming):
                shape = (shape[0], shape[2], shape[1])
            if (key := (pattern_of(piece), shape)) not in causes:
                causes[key] = loaders.role_obstacle(model, piece, scheme.naming) or loaders.shape_obstacle(
                    model, piece, shape, scheme, allows_partial=not is_our_block
                )
            if cause := causes[key]:
                obstacles[name] = cause
    blocked = {loaders.group_of(name): cause for name, cause in obstacles.items()}
    for name in wanted:
        if name not in obstacles and loaders.group_of(name) in blocked:
            obstacles[name] = "loaders join it to a layer that cannot be quantised"
    names = [] if is_explicit and obstacles else [name for name in wanted if name not in obstacles]
    stored = {*checkpoint.quantized, *names, *(piece for name in names for piece in wanted[name])}
    if names and (cause := loaders.model_obstacle(checkpoint, scheme, stored)):
        names, obstacles = [], dict.fromkeys(wanted, cause)
    return _Choice(scheme, names, sum(math.prod(checkpoint.entries[name].tensor.shape) for name in names), obstacles)


def dequantize(checkpoint: Checkpoint, dtype: np.dtype | None, matches: Sequence[str]) -> None:
    quantized, chosen = checkpoint.quantized, checkpoint.choose(matches) if matches else checkpoint.entries
    _require_all_paired(checkpoint)
    if not (names := [name for name in chosen if name in quantized]):
        raise NothingToChange(
            f"nothing {'that matches ' * bool(matches)}is quantised in {checkpoint.with_examples('')}"
        )
    dtype = to_dtype(model_dtype(checkpoint.config)) if dtype is None else dtype
    for name in names:
        is_spared = dtype.itemsize < 4 and checkpoint.model.keeps_float32(name, dtype.name)
        values = blocks.dequantized(quantized[name], FLOAT32 if is_spared else dtype, label(name))
        checkpoint.entries[name] = checkpoint.entries[name].holding(values)._replace(is_spared=is_spared)
    # AutoAWQ divides the output of some activations by these, and multiplies the next layer's weights by them.
    if any(quantized[name].format == "AWQ" for name in names):
        for name in (name for name in checkpoint.entries if name.endswith(".scales")):
            raise ValueError(f"{label(name)} scales an activation for AWQ, and a model of floats has no place for it")
    activation_scales.drop(checkpoint, {name.rpartition(".")[0] for name in names})


def _require_all_paired(checkpoint: Checkpoint) -> None:
    """Refuse quantised data that `pair_up` did not join to scales: the new quantization_config would leave it out."""
    for described in descriptions(checkpoint).values():
        if not is_understood(described):
            raise ValueError(
                f"{checkpoint.path} has a {KEY} of {described.get('quant_method')!r:.50} that restride cannot read: "
                "expected float8, MXFP8, MXFP4, plain GPTQ, AWQ's gemm, ModelOpt's float8 or NVFP4, or one kind of "
                "weights of compressed-tensors"
            )
    for name, scales in conventions.unpaired(checkpoint).items():
        if not name:
            raise ValueError(f"{label(scales[0])} is a scale, but its data is missing: expected the whole folder")
        if not scales:
            raise ValueError(
                f"{label(name)} is quantised, but has no scales under a name such as weight_scale_inv: expected the "
                "whole folder. If it holds plain values, --cast with --match converts it"
            )
        if name.endswith("qweight"):
            shapes = ", ".join(
                f"{each.rpartition('.')[2]!r:.50} {checkpoint.entries[each].tensor.shape!r:.50}"
                for each in (name, *scales[:4])
            )
            raise ValueError(
                f"{label(name)} cannot be read from {shapes}: expected a qweight, qzeros and scales that fit the "
                f"quant_method, bits, group_size and desc_act of a {KEY} in config.json"
            )
        raise ValueError(
            f"{scales[0]!r:.200} of shape {checkpoint.entries[scales[0]].tensor.shape} does not scale {name!r:.200} "
            "in a known way: expected scales under a name such as weight_scale that fit the bits, the block and the "
            "symmetric or other form in config.json, or --block"
        )
