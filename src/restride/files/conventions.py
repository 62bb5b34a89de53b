"""How published checkpoints name and shape quantised tensors, and which tensors they quantise."""

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from restride.files.blocks import MX_BLOCK, WHOLE, Quantized, Scheme
from restride.files.checkpoint import Checkpoint, Entry, by_name
from restride.files.lazy import Lazy, reshaped
from restride.files.quantization_config import described_block, description, is_understood
from restride.plan.conversion import FLOATS
from restride.plan.formats import FORMATS

# DeepSeek's, and the default of transformers.
_USUAL_BLOCK = (128, 128)
# The bytes of one block of MXFP4, which are a dim of their own in a file.
_MXFP4_BYTES = 16
# gpt-oss's experts. It computes `x @ weight`, so it quantises them along the dim before the last.
_STACKED_EXPERTS = re.compile(r"(^|\.)experts\.(gate_up_proj|down_proj)$")
# Matrices that are no linear layer's, or that publishers keep precise: embeddings, heads and the routers of experts.
_KEPT_PRECISE = re.compile(
    r"emb|norm|router|relative_attention_bias|(^|\.)(wte|wpe|shared|lm_head|gate|\w+_gate|score|classifier)\.weight$"
)


def new_scheme(format: str, block: tuple[int, int] | None = None) -> Scheme:
    block = block or (MX_BLOCK if FORMATS[format].block else (1, WHOLE) if format == "int8" else _USUAL_BLOCK)
    if format == "mxfp4":
        return Scheme(format, block, "_scales")
    # transformers' own method has neither int8 nor a scale for each row. Those follow compressed-tensors.
    return Scheme(format, block, "_scale" if format == "int8" or block == (1, WHOLE) else "_scale_inv")


def is_stored_transposed(name: str, rank: int, format: str) -> bool:
    return format == "mxfp4" and rank == 3 and bool(_STACKED_EXPERTS.search(name))


def usually_quantized(checkpoint: Checkpoint, scheme: Scheme) -> list[str]:
    """The linear layers' weights, going by names and shapes. For MXFP4, only the stacked experts if there are any."""
    entries = checkpoint.entries.items()
    shapes = {name: entry.tensor.shape for name, entry in entries if is_float(entry)}
    if experts := [name for name, shape in shapes.items() if is_stored_transposed(name, len(shape), scheme.format)]:
        return experts
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and name.endswith(".weight") and not _KEPT_PRECISE.search(name)
        if shape[0] != checkpoint.config.get("vocab_size") or re.search(r"\.\d+\.", name)
        if not (scheme.is_microscaled and shape[1] % MX_BLOCK[1])
    ]


def loading_caveats(quantized: Mapping[str, Quantized]) -> list[str]:
    """Warnings about results that are valid, but that transformers refuses or misreads."""
    for name, tensor in quantized.items():
        scheme, shape = tensor.scheme, tensor.stored_shape
        if scheme.format == "mxfp4" and not tensor.is_transposed:
            return [f"transformers reads MXFP4 only in gpt-oss's experts, not in {name!r:.200}. Dequantize to load it."]
        is_ragged = any(extent > size and extent % size for extent, size in zip(shape, scheme.extents(shape)))
        if scheme.scale_suffix == "_scale_inv" and is_ragged:
            return [
                f"Blocks of {scheme.block} do not divide {name!r:.200} of shape {shape}. Without a GPU that has "
                "float8, transformers refuses or misreads such a tensor: use a smaller block, or dequantize to load it."
            ]
    return []


def is_float(entry: Entry) -> bool:
    return isinstance(entry.tensor, Lazy) and entry.tensor.dtype in FLOATS


def scaled_pairs(checkpoint: Checkpoint) -> Iterator[tuple[str, str, str, str]]:
    """Data and scales that `pair_up` has not joined: (joint name, data's name, scales' name, format) for each."""
    plain = {name: entry.tensor for name, entry in checkpoint.entries.items() if isinstance(entry.tensor, Lazy)}
    for name, data in plain.items():
        if data.dtype == FORMATS["float8_e4m3fn"].data_dtype:
            scales = [scale for scale in (f"{name}_scale_inv", f"{name}_scale") if scale in plain]
            yield from ((name, name, scale, "float8_e4m3fn") for scale in scales[:1])
        elif data.dtype == np.int8 and f"{name}_scale" in plain:
            yield name, name, f"{name}_scale", "int8"
        elif name.endswith("_blocks") and f"{(stem := name.removesuffix('_blocks'))}_scales" in plain:
            yield stem, name, f"{stem}_scales", "mxfp4"


def pair_up(checkpoint: Checkpoint, block: tuple[int, int] | None) -> None:
    """Make one entry of each tensor's data and scales. `block` overrules the one in quantization_config."""
    described = description(checkpoint.config)
    if not is_understood(described):
        return
    replacements: dict[str, list[tuple[str, Entry]]] = {}
    for name, data_name, scale_name, format in scaled_pairs(checkpoint):
        data, scale = checkpoint.entries[data_name], checkpoint.entries[scale_name]
        assert isinstance(data.tensor, Lazy) and isinstance(scale.tensor, Lazy)
        # With a zero point, group indices or an offset, the values are not simply data times scale.
        if any(f"{name}_{extra}" in checkpoint.entries for extra in ("zero_point", "g_idx", "offset")):
            continue
        if format == "mxfp4":
            tensor = _mxfp4(name, data.tensor, scale.tensor)
        else:
            scheme = Scheme(format, block or described_block(described) or _USUAL_BLOCK, scale_name.removeprefix(name))
            tensor = _scaled(data.tensor, scale.tensor, scheme)
        if tensor is not None:
            paired = Entry(tensor._replace(source_scale_shape=scale.tensor.shape), data.shard, {})
            replacements[data_name], replacements[scale_name] = [(name, paired)], []
    checkpoint.replace(replacements)


def _mxfp4(name: str, data: Lazy, scale: Lazy) -> Quantized | None:
    fits = len(scale.shape) >= 2 and data.shape == (*scale.shape, _MXFP4_BYTES)
    if not fits or data.dtype != np.uint8 or scale.dtype.itemsize != 1:
        return None
    data = reshaped(data, (*scale.shape[:-1], scale.shape[-1] * _MXFP4_BYTES))
    return Quantized(data, scale, new_scheme("mxfp4"), is_stored_transposed(name, len(scale.shape), "mxfp4"))


def _scaled(data: Lazy, scale: Lazy, scheme: Scheme) -> Quantized | None:
    is_exponent = scale.dtype.name in ("uint8", "float8_e8m0fnu")
    if len(data.shape) < 2 or not (is_exponent or scale.dtype in FLOATS):
        return None
    # Other blocks cannot be told from the shapes: 6 scales for 576 columns fit any width from 96 to 115.
    for block in (scheme.block, (WHOLE, WHOLE), (1, WHOLE), *[MX_BLOCK] * is_exponent):
        grid = scheme._replace(block=block).grid(data.shape)
        if scale.shape == grid or math.prod(scale.shape) == math.prod(grid) == 1:
            is_mx = is_exponent and block == MX_BLOCK and data.dtype != np.int8 and data.shape[-1] % MX_BLOCK[1] == 0
            found = Scheme("mxfp8" if is_mx else scheme.format, block, scheme.scale_suffix)
            return Quantized(data, reshaped(scale, grid), found)
    return None


def taken_apart(checkpoint: Checkpoint) -> dict[str, Entry]:
    """The entries as they are stored, with data and scales under names of their own."""
    return by_name(part for name, entry in checkpoint.entries.items() for part in _parts(name, entry))


def _parts(name: str, entry: Entry) -> list[tuple[str, Entry]]:
    if not isinstance(entry.tensor, Quantized):
        return [(name, entry)]
    data, scale, scheme, is_transposed, former = entry.tensor
    if is_transposed != is_stored_transposed(name, len(data.shape), scheme.format):
        raise ValueError(f"the name {name!r:.200} says whether MXFP4 is stored transposed: rename before quantize")
    scale_name = name + scheme.scale_suffix
    if scheme.format == "mxfp4":
        name, data = f"{name}_blocks", reshaped(data, (*scale.shape, _MXFP4_BYTES))
    elif scheme.block == (WHOLE, WHOLE) and scale.shape == (1, 1):
        usual = (1,) if scheme.scale_suffix == "_scale" else ()
        scale = reshaped(scale, former if former is not None and math.prod(former) == 1 else usual)
    return [(name, Entry(data, entry.shard, {})), (scale_name, Entry(scale, entry.shard, {}))]
