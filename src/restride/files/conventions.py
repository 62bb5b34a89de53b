"""How published checkpoints name and shape quantised tensors: joining data to scales, and taking them apart again."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from restride.files import packed_integers
from restride.files.architecture import Role
from restride.files.blocks import (
    MODELOPT,
    MX_BLOCK,
    NVFP4_BLOCK,
    USUAL_BLOCK,
    WHOLE,
    Naming,
    Original,
    Quantized,
    Scheme,
)
from restride.files.checkpoint import Checkpoint, Entry, by_name, label
from restride.files.checkpoint import naming as naming_errors
from restride.files.lazy import Constant, Lazy, Narrowed, Stored, Words, has_nonzero, reshaped
from restride.files.packed import WORD, Bytes, PackedRows, Unpacked
from restride.files.quantization_config import (
    Config,
    described_block,
    described_weights,
    descriptions,
    has_zero_points,
    is_modelopt,
    is_understood,
    method_of,
)
from restride.layout.rounding import ceil_div
from restride.plan.conversion import FLOATS

_Block = tuple[int, int]
# Gets a layer, its data and scales, the description, and a block that overrules it. Gives None if they do not fit.
_Reader = Callable[["_Layer", Lazy, Lazy, Config, _Block | None], Quantized | None]

_BYTE, _INT8 = np.dtype(np.uint8), np.dtype(np.int8)
# The bytes of one block. MXFP4's are a dim of their own in gpt-oss's files.
_MXFP4_BYTES, _NVFP4_BYTES = 16, 8
_CONV1D = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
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


class _Layer:
    """The stored tensors that belong to the weight `name`. It remembers which of them have been taken."""

    def __init__(self, stored: dict[str, Lazy], name: str) -> None:
        self._stored, self.name = stored, name
        self.taken: dict[str, Lazy] = {}

    def take(self, name: str) -> Lazy | None:
        if name in self._stored:
            self.taken[name] = self._stored[name]
        return self._stored.get(name)

    def after(self, suffix: str) -> Lazy | None:
        return self.take(self.name + suffix)

    def beside(self, leaf: str) -> Lazy | None:
        return self.take(self.name.removesuffix("weight") + leaf)

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left that would change the values."""
        others = (f"{self.name}_{each}" for each in ("zero_point", "g_idx", "offset", "global_scale", "scale_2"))
        return all(name in self.taken or name not in self._stored for name in others)

    def made_by(self, maker: str, tensor: Quantized | None) -> Quantized | None:
        if tensor is None or not self.name.endswith("weight"):
            return None
        leaves = {name[len(self.name) - len("weight") :]: each for name, each in self.taken.items()}
        return tensor._replace(original=Original(maker, leaves, tensor.data))


def pair_up(checkpoint: Checkpoint, block: tuple[int, int] | None) -> None:
    """Make one entry of each tensor's data and scales. `block` overrules the one that is described."""
    replacements: dict[str, list[tuple[str, Entry]]] = {}
    described_in = {shard: found for shard, found in descriptions(checkpoint).items() if is_understood(found)}
    entries = checkpoint.entries.items()
    stored = {name: entry.tensor for name, entry in entries if isinstance(entry.tensor, Lazy) and not entry.is_packed}
    for name, data_name, scale_name, read in _candidates(stored):
        layer, entry = _Layer(stored, name), checkpoint.entries[data_name]
        if entry.shard not in described_in or data_name in replacements or (name != data_name and name in stored):
            continue
        layer.take(data_name)
        layer.take(scale_name)
        with naming_errors(name):
            tensor = read(layer, stored[data_name], stored[scale_name], described_in[entry.shard], block)
        if tensor is None or not layer.is_complete:
            continue
        # GPTQ transposes the weight of GPT-2's Conv1D, which is (in, out), to that of a linear layer.
        if read is _grouped and checkpoint.model.role(name) is Role.OTHER:
            if not _CONV1D.search(name):
                continue
            tensor = tensor._replace(is_transposed=True)
        paired = Entry(tensor._replace(source_scale_shape=stored[scale_name].shape), entry.shard, {})
        replacements |= {other: [] for other in layer.taken} | {data_name: [(name, paired)]}
    checkpoint.replace(replacements)


def _candidates(stored: dict[str, Lazy]) -> Iterator[tuple[str, str, str, _Reader]]:
    """A weight's name, the names of what may be its data and its scales, and the function that reads those."""
    readers: list[tuple[str, str, str, _Reader]] = [("", *each.value, partial(_named, each)) for each in Naming]
    readers += [("weight", "weight", "scale", _dot_scale), ("weight", "qweight", "scales", _grouped)]
    for data_name in (name for name, tensor in stored.items() if tensor.dtype not in FLOATS):
        for end, data_end, scale_end, read in readers:
            if data_name.endswith(data_end) and (stem := data_name.removesuffix(data_end)) + scale_end in stored:
                yield stem + end, data_name, stem + scale_end, read


def _named(
    naming: Naming, layer: _Layer, data: Lazy, scale: Lazy, described: Config, block: _Block | None
) -> Quantized | None:
    if naming is Naming.GPT_OSS:
        return _gpt_oss(layer.name, data, scale)
    if data.dtype == np.uint8 and scale.dtype.name == "float8_e4m3fn":
        if naming is Naming.PACKED:
            return _nvfp4(data, scale, layer.after("_global_scale"))
        return layer.made_by(MODELOPT, _nvfp4(data, scale, layer.after("_scale_2")))
    if naming is Naming.PACKED:
        return _mxfp4(data, scale) if data.dtype == np.uint8 else _packed(layer, data, scale, described, block)
    if is_modelopt(described):
        # A vector has a scale for each row, and the scales of blocks have a dim of 1 after each of theirs.
        shape = (*scale.shape, 1) if len(scale.shape) == 1 else scale.shape
        shape = shape[::2] if shape[1::2] == (1, 1) else shape
        return layer.made_by(MODELOPT, _scaled(data, reshaped(scale, shape), naming, described, block))
    tensor, zeros = _scaled(data, scale, naming, described, block), layer.after("_zero_point")
    if tensor is None or (zeros is None and has_zero_points(described)):
        return None
    if zeros is None or not has_nonzero(zeros):
        return tensor
    if data.dtype != np.int8 or zeros.dtype != np.int8 or zeros.shape != scale.shape or not has_zero_points(described):
        return None
    return layer.made_by("asymmetric int8", tensor._replace(zero_point=reshaped(zeros, tensor.scale.shape)))


def _dot_scale(layer: _Layer, data: Lazy, scale: Lazy, described: Config, block: _Block | None) -> Quantized | None:
    """DeepSeek's own names. Its experts are MXFP4, in bytes with a sign."""
    if data.dtype in (np.int8, np.uint8) and data.shape:
        return layer.made_by("mxfp4 with .scale", _mxfp4(data if data.dtype == np.uint8 else Bytes(data, _BYTE), scale))
    return layer.made_by("float8 with .scale", _scaled(data, scale, Naming.FP8, described, block))


def _grouped(layer: _Layer, data: Lazy, scale: Lazy, described: Config, block: _Block | None) -> Quantized | None:
    if (zeros := layer.beside("qzeros")) is None:
        return None
    groups, method = layer.beside("g_idx"), method_of(described)
    if method == "gptq":
        return layer.made_by("GPTQ", packed_integers.read_gptq(data, scale, zeros, groups, described))
    if method == "awq" and groups is None:
        return layer.made_by("AWQ", packed_integers.read_awq(data, scale, zeros, described))
    return None


def _gpt_oss(name: str, data: Lazy, scale: Lazy) -> Quantized | None:
    fits = len(scale.shape) >= 2 and data.shape == (*scale.shape, _MXFP4_BYTES)
    if not fits or data.dtype != np.uint8 or scale.dtype.itemsize != 1:
        return None
    data = reshaped(data, (*scale.shape[:-1], scale.shape[-1] * _MXFP4_BYTES))
    scheme = Scheme("mxfp4", MX_BLOCK, Naming.GPT_OSS)
    return Quantized(data, scale, scheme, is_stored_transposed(name, len(scale.shape), scheme.naming))


def _mxfp4(data: Lazy, scale: Lazy) -> Quantized | None:
    fits = len(data.shape) >= 2 and scale.shape == (*data.shape[:-1], data.shape[-1] / _MXFP4_BYTES)
    return Quantized(data, scale, Scheme("mxfp4", MX_BLOCK, Naming.PACKED)) if fits and _is_exponent(scale) else None


def _nvfp4(data: Lazy, scale: Lazy, shared: Lazy | None) -> Quantized | None:
    fits = len(data.shape) >= 2 and scale.shape == (*data.shape[:-1], data.shape[-1] / _NVFP4_BYTES)
    if not fits or shared is None or math.prod(shared.shape) != 1 or shared.dtype not in FLOATS:
        return None
    return Quantized(data, scale, Scheme("nvfp4", NVFP4_BLOCK, Naming.PACKED), global_scale=reshaped(shared, (1,)))


def _packed(layer: _Layer, data: Lazy, scale: Lazy, described: Config, given: _Block | None) -> Quantized | None:
    """compressed-tensors' integers."""
    rank, shape, weights = len(data.shape), layer.after("_shape"), described_weights(described)
    if rank < 2 or data.dtype != WORD or shape is None or shape.shape != (rank,) or shape.dtype.kind != "i":
        return None
    # A row is padded to whole words.
    *outer, columns = shape.read((range(rank),)).tolist()
    fitting = (bits for bits in (8, 4, 2) if (*outer, ceil_div(columns * bits, 32)) == data.shape and columns >= 0)
    if not (bits := next((bits for bits in fitting if weights.get("num_bits", bits) == bits), 0)):
        return None
    zeros, groups = layer.after("_zero_point"), layer.after("_g_idx")
    if bits == 8 and zeros is None and groups is None and not has_zero_points(described):
        stored = isinstance(data, Stored) and Stored(data.file, data.offset, (*outer, 4 * data.shape[-1]), _INT8)
        as_bytes: Lazy = stored or Bytes(data, _INT8)
        as_bytes = Narrowed(as_bytes, len(outer), range(columns)) if columns % 4 else as_bytes
        return _scaled(as_bytes, scale, Naming.PACKED, described, given)
    # With no description, groups are taken to be whole, as compressed-tensors demands.
    count = scale.shape[-1] if scale.shape else 0
    usual = (1, WHOLE if count == 1 else columns // count) if count and columns and not columns % count else None
    block = given or described_block(described) or usual
    if block is None or scale.dtype not in FLOATS or (groups is not None and not columns):
        return None
    grid = Scheme("int8", block, Naming.PACKED).grid((*outer, columns))
    if scale.shape != grid and not math.prod(scale.shape) == math.prod(grid) == 1:
        return None
    if (
        zeros is not None
        and zeros.dtype == WORD
        and zeros.shape == (*grid[:-2], ceil_div(grid[-2] * bits, 32), grid[-1])
    ):
        zeros = Unpacked(zeros, rank - 2, bits, grid[-2])
    elif zeros is not None and (zeros.dtype != np.int8 or zeros.shape != scale.shape):
        return None
    # Early releases of the package also stored the zeros of a symmetric layer.
    if described and not has_zero_points(described) and zeros is not None and not has_nonzero(zeros):
        zeros = None
    is_reordered = weights.get("actorder") in (True, "group", "dynamic")
    if (described and has_zero_points(described) != (zeros is not None)) or (is_reordered and groups is None):
        return None
    zeros = zeros and reshaped(zeros, grid)
    tensor = packed_integers.from_words(data, bits, columns, reshaped(scale, grid), block, zeros, groups)
    if tensor and tensor.scheme.is_int4 and groups is None and block[0] == 1:
        return tensor
    return layer.made_by(f"{'asymmetric ' * bool(zeros)}{'reordered ' * bool(groups)}packed int{bits}", tensor)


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
    if entry.tensor.original:
        return _original_parts(name, entry, entry.tensor, entry.tensor.original)
    data, scale, scheme, is_transposed, former, zero_point, global_scale, _, _ = entry.tensor
    if is_transposed != is_stored_transposed(name, len(data.shape), scheme.naming):
        raise ValueError(f"the name {name!r:.200} says whether MXFP4 is stored transposed: rename before quantize")
    extra: dict[str, Lazy] = {}
    if scheme.naming is Naming.GPT_OSS:
        data = reshaped(data, (*scale.shape, _MXFP4_BYTES))
    elif scheme.is_int4:
        extra = {"_shape": _shape_tensor(name, entry.tensor.shape)}
        extra |= {"_zero_point": PackedRows(zero_point)} if zero_point else {}
    elif global_scale:
        extra = {"_global_scale": global_scale}
    elif scheme.is_in_words:
        if data.shape[-1] % 4:
            raise ValueError(
                f"{label(name)} would have rows of {data.shape[-1]} packed bytes: expected a multiple of 4"
            )
        data, extra = Words(data), {"_shape": _shape_tensor(name, data.shape)}
    if scheme.block == (WHOLE, WHOLE) and scale.shape == (1, 1):
        usual = () if scheme.naming is Naming.FP8 else (1,)
        scale = reshaped(scale, former if former is not None and math.prod(former) == 1 else usual)
    planes = dict(zip(scheme.naming.value, (data, scale))) | extra
    return [(name + end, Entry(plane, entry.shard, {})) for end, plane in planes.items()]


def _shape_tensor(name: str, shape: tuple[int, ...]) -> Lazy:
    # An empty tensor may claim any extent.
    if max(shape) >= 1 << 63:
        raise ValueError(f"{label(name)} has an extent of {max(shape)}: expected one that an int64 holds")
    return Constant(np.array(shape, "<i8"))


def _original_parts(name: str, entry: Entry, tensor: Quantized, original: Original) -> list[tuple[str, Entry]]:
    if tensor.data is not original.data or not name.endswith("weight"):
        raise ValueError(
            f"{label(name)} is {original.maker}, which restride reads but cannot write once a rule has changed it: "
            "dequantize first, and quantize last"
        )
    stem = name.removesuffix("weight")
    return [(stem + leaf, Entry(each, entry.shard, {})) for leaf, each in original.tensors.items()]
