"""How published checkpoints name and shape quantised tensors: joining data to scales, and taking them apart again."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from restride.files.blocks import MX_BLOCK, USUAL_BLOCK, WHOLE, Naming, Quantized, Scheme
from restride.files.checkpoint import Checkpoint, Entry, by_name, label
from restride.files.lazy import Constant, Lazy, Narrowed, Stored, Words, has_nonzero, reshaped
from restride.files.quantization_config import Config, described_block, descriptions, has_zero_points, is_understood
from restride.plan.conversion import FLOATS

# The bytes of one block of MXFP4, which are a dim of their own in gpt-oss's files.
_MXFP4_BYTES = 16
# gpt-oss's experts. It computes `x @ weight`, so it quantises them along the dim before the last.
_STACKED_EXPERTS = re.compile(r"(^|\.)experts\.(gate_up_proj|down_proj)$")
# The last part of the name of integers that stand for weights, in any publisher's format.
_CODES = re.compile(r"q?weight(_packed)?|\w+_blocks|\w+_proj|W_q|codes|\w*qdata")
# The same for integers that are certainly something else.
_NOT_CODES = re.compile(r"bias$|mask|ids$|index|indices|zero|idx")
# The last part of the name of a tensor that helps to decode the codes beside it.
_BESIDE_CODES = re.compile(r"scale|zero|absmax|amax|quant_map|quant_state|g_idx|codebook|^SCB$|^biases$|^weight_")
# Such a name that means nothing else, even with no codes beside it.
_SCALES = re.compile(r"weight_(global_)?scale|weight_zero_point|_scale_inv$|_proj_scales?$|^qzeros$|^scale_weight$")


def is_stored_transposed(name: str, rank: int, naming: Naming) -> bool:
    return naming is Naming.GPT_OSS and rank == 3 and bool(_STACKED_EXPERTS.search(name))


def unpaired(checkpoint: Checkpoint) -> dict[str, list[str]]:
    """Each tensor that looks like quantised data but is not joined to scales, with those that look like its scales.

    Scales whose data is missing come under the name "".
    """
    plain = {name: entry for name, entry in checkpoint.entries.items() if isinstance(entry.tensor, Lazy)}
    narrow = {name: entry for name, entry in plain.items() if _may_hold_codes(name, entry)}
    # For a module or a tensor, the others whose names add a few words to its own, or a first part such as "scales".
    named_after = defaultdict(list)
    for name in plain if narrow else ():
        leaf = name.rpartition(".")[2]
        if leaf != "bias" and (name not in narrow or is_beside_codes(leaf)):
            stems = [name[: found.start()] for found in re.finditer(r"[._]", name)][-4:]
            for stem in (*stems, name.partition(".")[2]):
                named_after[stem].append(name)
    found = {}
    for name, entry in narrow.items():
        module, _, leaf = name.rpartition(".")
        is_weight = _is_float8(entry) or bool(_CODES.fullmatch(leaf))
        # A layer has nothing but its weight and bias, so whatever else lies there belongs to the codes.
        is_layer = module and leaf.endswith("weight")
        nearby = [other for other in named_after[module] if is_layer or is_beside_codes(other[len(module) + 1 :])]
        scales = [other for other in dict.fromkeys([*named_after[name], *nearby]) if other != name]
        if scales or is_weight:
            found[name] = scales
    taken = {*found, *(name for names in found.values() for name in names)}
    orphans = [name for name in plain if name not in taken and _SCALES.search(name.rpartition(".")[2])]
    # No format scales its norms and biases. If those are float8 too, the checkpoint was simply cast.
    floats = {name for name, entry in narrow.items() if _is_float8(entry) and not entry.is_packed}
    if any(len(narrow[name].tensor.shape) == 1 for name in floats) and not orphans and not any(found.values()):
        return {name: [] for name in found if name not in floats}
    return found | ({"": orphans} if orphans else {})


def is_beside_codes(leaf: str) -> bool:
    return bool(_BESIDE_CODES.search(leaf))


def _is_float8(entry: Entry) -> bool:
    """Or a float of fewer bits."""
    return entry.is_packed or (isinstance(entry.tensor, Lazy) and entry.tensor.dtype.name.startswith("float8"))


def _may_hold_codes(name: str, entry: Entry) -> bool:
    assert isinstance(entry.tensor, Lazy)
    leaf, dtype = name.rpartition(".")[2], entry.tensor.dtype
    is_integer_matrix = dtype.kind in "iu" and dtype.itemsize <= 4 and len(entry.tensor.shape) >= 2
    return "scale" not in leaf and (_is_float8(entry) or (is_integer_matrix and not _NOT_CODES.search(leaf)))


def pair_up(checkpoint: Checkpoint, block: tuple[int, int] | None) -> None:
    """Make one entry of each tensor's data and scales. `block` overrules the one that is described."""
    replacements: dict[str, list[tuple[str, Entry]]] = {}
    described_in = {shard: found for shard, found in descriptions(checkpoint).items() if is_understood(found)}
    stored = {name: entry.tensor for name, entry in checkpoint.entries.items() if isinstance(entry.tensor, Stored)}
    for name, naming in _named_pairs(stored):
        data_name, scale_name = (name + end for end in naming.value)
        data, scale, entry = stored[data_name], stored[scale_name], checkpoint.entries[data_name]
        described = described_in.get(entry.shard)
        # With these, or zero points other than 0, the values are not simply data times scale.
        extras = [f"{name}_{extra}" for extra in ("g_idx", "offset", "global_scale", "scale_2")]
        zeros = stored.get(f"{name}_zero_point")
        if described is None or entry.is_packed or data_name in replacements or any(map(stored.get, extras)):
            continue
        if has_zero_points(described) if zeros is None else naming is Naming.PACKED or has_nonzero(zeros):
            continue
        if naming is Naming.GPT_OSS:
            tensor = _gpt_oss(name, data, scale)
        elif naming is Naming.PACKED:
            tensor = _packed(data, scale, stored.get(f"{name}_shape"), described, block)
        else:
            tensor = _scaled(data, scale, naming, described, block)
        if tensor is not None:
            paired = Entry(tensor._replace(source_scale_shape=scale.shape), entry.shard, {})
            companions = [scale_name, f"{name}_zero_point", *[f"{name}_shape"] * (naming is Naming.PACKED)]
            replacements |= {other: [] for other in companions} | {data_name: [(name, paired)]}
    checkpoint.replace(replacements)


def _named_pairs(stored: dict[str, Stored]) -> Iterator[tuple[str, Naming]]:
    for data_name in stored:
        for naming in Naming:
            data_end, scale_end = naming.value
            if data_name.endswith(data_end) and (name := data_name.removesuffix(data_end)) + scale_end in stored:
                yield name, naming


def _gpt_oss(name: str, data: Lazy, scale: Lazy) -> Quantized | None:
    fits = len(scale.shape) >= 2 and data.shape == (*scale.shape, _MXFP4_BYTES)
    if not fits or data.dtype != np.uint8 or scale.dtype.itemsize != 1:
        return None
    data = reshaped(data, (*scale.shape[:-1], scale.shape[-1] * _MXFP4_BYTES))
    scheme = Scheme("mxfp4", MX_BLOCK, Naming.GPT_OSS)
    return Quantized(data, scale, scheme, is_stored_transposed(name, len(scale.shape), scheme.naming))


def _packed(
    data: Stored, scale: Lazy, shape: Lazy | None, described: Config, block: tuple[int, int] | None
) -> Quantized | None:
    if len(data.shape) < 2:
        return None
    if data.dtype == np.uint8:
        fits = scale.shape == (*data.shape[:-1], data.shape[-1] / _MXFP4_BYTES) and _is_exponent(scale)
        return Quantized(data, scale, Scheme("mxfp4", MX_BLOCK, Naming.PACKED)) if fits else None
    if data.dtype != np.int32 or shape is None or shape.shape != (len(data.shape),) or shape.dtype.kind != "i":
        return None
    # The shape tells 8 bits from fewer. A row is padded to whole words.
    *outer, columns = shape.read((range(len(data.shape)),)).tolist()
    if (*outer, (columns + 3) // 4) != data.shape:
        return None
    as_bytes: Lazy = Stored(data.file, data.offset, (*outer, 4 * data.shape[-1]), np.dtype(np.int8))
    as_bytes = Narrowed(as_bytes, len(outer), range(columns)) if columns % 4 else as_bytes
    return _scaled(as_bytes, scale, Naming.PACKED, described, block)


def _is_exponent(scale: Lazy) -> bool:
    return scale.dtype.name in ("uint8", "float8_e8m0fnu")


def _scaled(
    data: Lazy, scale: Lazy, naming: Naming, described: Config, given: tuple[int, int] | None
) -> Quantized | None:
    format, is_exponent = data.dtype.name, _is_exponent(scale)
    # Float8 checkpoints may keep pairs of 4-bit floats in int8.
    may_be_integers = not described or "config_groups" in described
    is_format = format == "float8_e4m3fn" or (format == "int8" and naming is not Naming.FP8 and may_be_integers)
    if not is_format or len(data.shape) < 2 or not (is_exponent or scale.dtype in FLOATS):
        return None
    block = given or described_block(described)
    if block is None and (described or not _fits_other_blocks(data.shape[-2:])):
        block = USUAL_BLOCK
    # Other blocks cannot be told from the shapes: 6 scales for 576 columns fit any width from 96 to 115.
    for each in filter(None, (block, (WHOLE, WHOLE), (1, WHOLE), *[MX_BLOCK] * is_exponent)):
        grid = Scheme(format, each, naming).grid(data.shape)
        if scale.shape == grid or math.prod(scale.shape) == math.prod(grid) == 1:
            is_mx = is_exponent and each == MX_BLOCK and format != "int8" and data.shape[-1] % MX_BLOCK[1] == 0
            return Quantized(data, reshaped(scale, grid), Scheme("mxfp8" if is_mx else format, each, naming))
    return None


def _fits_other_blocks(shape: tuple[int, ...]) -> bool:
    """Whether smaller, equal blocks give as many scales as the usual ones do: 192 may be 2 x 96, or 128 + 64."""
    counts = [math.ceil(extent / size) for extent, size in zip(shape, USUAL_BLOCK)]
    return any(
        count > 1 and extent % size and not extent % count for extent, size, count in zip(shape, USUAL_BLOCK, counts)
    )


def taken_apart(checkpoint: Checkpoint) -> dict[str, Entry]:
    """The entries as they are stored, with data and scales under names of their own."""
    return by_name(part for name, entry in checkpoint.entries.items() for part in _parts(name, entry))


def _parts(name: str, entry: Entry) -> list[tuple[str, Entry]]:
    if not isinstance(entry.tensor, Quantized):
        return [(name, entry)]
    data, scale, scheme, is_transposed, former = entry.tensor
    if is_transposed != is_stored_transposed(name, len(data.shape), scheme.naming):
        raise ValueError(f"the name {name!r:.200} says whether MXFP4 is stored transposed: rename before quantize")
    extra: dict[str, Lazy] = {}
    if scheme.naming is Naming.GPT_OSS:
        data = reshaped(data, (*scale.shape, _MXFP4_BYTES))
    elif scheme.is_in_words:
        if data.shape[-1] % 4:
            raise ValueError(
                f"{label(name)} would have rows of {data.shape[-1]} packed bytes: expected a multiple of 4"
            )
        data, extra = Words(data), {"_shape": Constant(np.array(data.shape, "<i8"))}
    if scheme.block == (WHOLE, WHOLE) and scale.shape == (1, 1):
        usual = () if scheme.naming is Naming.FP8 else (1,)
        scale = reshaped(scale, former if former is not None and math.prod(former) == 1 else usual)
    planes = dict(zip(scheme.naming.value, (data, scale))) | extra
    return [(name + end, Entry(plane, entry.shard, {})) for end, plane in planes.items()]
