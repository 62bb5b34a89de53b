"""Reading the layers of GPTQ, AWQ and compressed-tensors, whose integers are packed in int32s.

All compute `(code - zero_point) * scale`, for groups of a row's inputs. With `b` bits, and `g` groups:

                        codes                  zero points         scales
    compressed-tensors  (out, in * b / 32)     (out * b / 32, g)   (out, g)
    GPTQ                (in * b / 32, out)     (g, out * b / 32)   (g, out)
    AWQ                 (in, out * b / 32)     (g, out * b / 32)   (g, out)

Each function gives None for tensors that do not fit together.
"""

import numpy as np

from restride.files.blocks import WHOLE, Naming, Quantized, Scheme
from restride.files.lazy import Lazy, Permuted
from restride.files.packed import AWQ_ORDER, WORD, TransposedAwq, Unpacked
from restride.files.quantization_config import Config, gptq_format
from restride.files.tiles import whole
from restride.layout.rounding import ceil_div
from restride.plan.conversion import FLOATS

# The list of each input's group is held in memory. The widest layers have some 100,000 inputs.
MAX_INPUTS = 1 << 22


def read_gptq(words: Lazy, scale: Lazy, zeros: Lazy, groups: Lazy | None, described: Config) -> Quantized | None:
    if not _are_matrices(words, scale, zeros) or words.shape[1] != scale.shape[1]:
        return None
    (count, rows), bits = scale.shape, zeros.shape[1] * 32 // scale.shape[1]
    if bits not in (2, 3, 4, 8) or zeros.shape[1] * 32 != rows * bits or words.shape[0] * 32 % bits:
        return None
    columns = words.shape[0] * 32 // bits
    block = _group(described, columns, count)
    # GPTQModel's "dynamic" gives some layers other settings. Their shapes and g_idx say all that is needed.
    if described.get("dynamic") and groups is not None:
        block = block or (1, ceil_div(columns, count))
    elif described.get("bits") != bits or (described.get("desc_act") and groups is None and count > 1):
        return None
    if block is None:
        return None
    # The first version stores each zero point less 1.
    zero_point = Unpacked(zeros, 1, bits, rows, added=int(gptq_format(described) == "gptq"))
    return from_words(_transposed(words), bits, columns, _transposed(scale), block, _transposed(zero_point), groups)


def read_awq(words: Lazy, scale: Lazy, zeros: Lazy, described: Config) -> Quantized | None:
    if not _are_matrices(words, scale, zeros):
        return None
    (count, rows), columns = scale.shape, words.shape[0]
    block = _group(described, columns, count)
    if block is None or columns % 8 or (8 * words.shape[1], 8 * zeros.shape[1]) != (rows, rows):
        return None
    zero_point = _transposed(Unpacked(zeros, 1, 4, rows, AWQ_ORDER))
    return from_words(TransposedAwq(words), 4, columns, _transposed(scale), block, zero_point, None)


def from_words(
    words: Lazy, bits: int, columns: int, scale: Lazy, block: tuple[int, int], zeros: Lazy | None, groups: Lazy | None
) -> Quantized | None:
    """From words in compressed-tensors' arrangement, and zero points that are unpacked."""
    if groups is not None:
        if groups.shape != (columns,) or groups.dtype.kind not in "iu" or len(words.shape) != 2 or block[0] != 1:
            return None
        groups = (
            groups
            if _are_reordered(groups, columns if block[1] == WHOLE else min(block[1], columns), scale.shape[-1])
            else None
        )
    is_int4 = bits == 4 and groups is None and columns % 8 == 0 and (block[1] == WHOLE or block[1] % 8 == 0)
    if is_int4:
        scheme = Scheme("int4" if zeros is None else "int4_asymmetric", block, Naming.PACKED)
        return Quantized(words, scale, scheme, zero_point=zeros)
    codes = Unpacked(words, len(words.shape) - 1, bits, columns)
    return Quantized(codes, scale, Scheme("int8", block, Naming.PLAIN), zero_point=zeros, groups=groups)


def _are_reordered(groups: Lazy, size: int, count: int) -> bool:
    if len(inputs := range(groups.shape[0])) > MAX_INPUTS:
        raise ValueError(f"it has {len(inputs)} inputs: expected at most {MAX_INPUTS}")
    numbers = groups.read(whole(groups.shape))
    # compressed-tensors once filled the list with -1 where the order was the plain one.
    if (numbers == -1).all():
        return False
    if (wrong := numbers[(numbers < 0) | (numbers >= count)]).size:
        raise ValueError(f"its g_idx has {wrong[0]}: expected the numbers of its groups, from 0 to {count - 1}")
    return count != ceil_div(len(inputs), size) or not np.array_equal(numbers, np.arange(len(inputs)) // size)


def _are_matrices(words: Lazy, scale: Lazy, zeros: Lazy) -> bool:
    are_filled = all(len(each.shape) == 2 and all(each.shape) for each in (words, scale, zeros))
    return (
        are_filled and words.dtype == zeros.dtype == WORD and scale.dtype in FLOATS and zeros.shape[0] == scale.shape[0]
    )


def _group(described: Config, columns: int, count: int) -> tuple[int, int] | None:
    """The block that the config gives, if it makes `count` groups."""
    size = described.get("group_size", described.get("q_group_size"))
    if type(size) is not int or size == 0 or count != (1 if size < 0 else ceil_div(columns, size)):
        return None
    return 1, WHOLE if count == 1 else size


def _transposed(matrix: Lazy) -> Lazy:
    return Permuted(matrix, (1, 0))
