"""The rules that `restride.convert` applies, in order, to the tensors of a checkpoint.

`match` is a shell pattern for whole names, or several. A part of a name, such as "q_proj" or "self_attn.q_proj", is
found only between dots or ends.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from restride.arrays.dtypes import to_dtype
from restride.files import merging, quantizing, steps
from restride.files.blocks import WHOLE
from restride.files.gguf.mixes import MIXES, Mix, mix_name
from restride.files.steps import Relayout, Rule
from restride.formats import format_name
from restride.ops.arguments import integers
from restride.plan.conversion import FLOATS
from restride.plan.pattern import check_lengths, parse_pattern

__all__ = ["Rule", "cast", "dequantize", "drop", "fuse", "merge", "quantize", "rearrange", "rename", "shard", "split"]

_Match = str | Sequence[str]
# The default of `shard` and `merge`. Its identity tells it from a given (1,), which cuts even a fused tensor plainly.
_OWN_PARTS = tuple([1])  # noqa: C409


def rearrange(pattern: str, /, *, match: _Match | None = None, **axis_lengths: int) -> Rule:
    """Apply an einops pattern to the tensors that match, or to all."""
    lengths = {axis: operator.index(length) for axis, length in axis_lengths.items()}
    check_lengths(parse_pattern(pattern), lengths)
    return Rule("rearrange", Relayout(pattern, tuple(lengths.items()), matches=_matches(match)))


def cast(dtype: Any, *, match: _Match | None = None) -> Rule:
    """Cast the tensors that match. By default, all but quantised ones, integers and what is kept in float32."""
    return Rule("cast", Relayout(cast_to=to_dtype(dtype), matches=_matches(match)))


def quantize(format: str, *, block: Sequence[int] | None = None, match: _Match | None = None) -> Rule:
    """Quantise the tensors that match, or the weights of linear layers. A mix such as "q4_k_m" is for a GGUF file."""
    if mix := mix_name(format):
        if block is not None:
            raise ValueError(f"block={block} does not apply to {mix}: GGUF's types have blocks of their own")
        return Rule("quantize", Mix(mix, _matches(match)))
    try:
        name = format_name(format)
    except ValueError as error:
        raise ValueError(f"{error}, or for a GGUF file one of {', '.join(MIXES)}") from None
    extents = _block(block)
    quantizing.check_block(name, extents)
    return Rule("quantize", partial(quantizing.quantize, format=name, block=extents, matches=_matches(match)))


def dequantize(dtype: Any = None, *, block: Sequence[int] | None = None, match: _Match | None = None) -> Rule:
    """Turn quantised tensors into `dtype`: by default the one in config.json, or bfloat16.

    `block` is that of the source's scales, and is needed only if nothing describes them and it is not (128, 128).
    """
    if dtype is not None and (dtype := to_dtype(dtype)) not in FLOATS:
        raise TypeError(f"cannot dequantize to {dtype}: expected float16, bfloat16, float32 or float64")
    return Rule("dequantize", partial(steps.dequantize, dtype=dtype, matches=_matches(match)), _block(block))


def rename(old: str | Callable[[str], str], new: str | None = None) -> Rule:
    """Replace a part of names with another, or with "" to remove it. Or call a function for each tensor's new name."""
    if callable(old) and new is None:
        return Rule("rename", partial(steps.rename, new_name=old, wanted=""))
    if not isinstance(old, str) or not isinstance(new, str):
        raise TypeError(f"rename got {old!r} and {new!r}: expected two strings, or one function")
    (old,) = _parts([old])
    new_name = partial(steps.substituted, old=old, new=new.strip(". "))
    return Rule("rename", partial(steps.rename, new_name=new_name, wanted=old))


def drop(match: _Match) -> Rule:
    """Leave out the tensors that match."""
    return Rule("drop", partial(steps.drop, matches=_strings(match, "match")))


def split(whole: str, parts: Sequence[str], *, dim: int = 0, ratio: Sequence[int] | None = None) -> Rule:
    """Cut each tensor with `whole` in its name along `dim`. The parts' extents are equal, or in this `ratio`."""
    whole, *parts = _parts([whole, *_strings(parts, "parts")])
    ratio = _ratio([1] * len(parts) if ratio is None else ratio)
    if len(ratio) != len(parts):
        raise ValueError(f"ratio={ratio} does not fit {len(parts)} parts: expected a number for each")
    return Rule("split", partial(steps.split, whole=whole, parts=parts, dim=operator.index(dim), ratio=ratio))


def fuse(parts: Sequence[str], whole: str, *, dim: int = 0) -> Rule:
    """Join along `dim` each set of tensors whose names differ only in these parts."""
    whole, *parts = _parts([whole, *_strings(parts, "parts")])
    return Rule("fuse", partial(steps.fuse, parts=parts, whole=whole, dim=operator.index(dim)))


def shard(match: _Match, *, dim: int, ratio: Sequence[int] = _OWN_PARTS) -> Rule:
    """Give each destination an equal share along `dim`. Of a fused tensor, that is a share of each part.

    `ratio` is that of the parts' extents. It is needed only for a tensor that something other than `fuse` joined.
    """
    matches, shares = _strings(match, "match"), None if ratio is _OWN_PARTS else _ratio(ratio)
    return Rule("shard", partial(steps.shard, matches=matches, dim=operator.index(dim), ratio=shares))


def merge(match: _Match, *, dim: int, ratio: Sequence[int] = _OWN_PARTS) -> Rule:
    """Join along `dim` the shares in a list of sources, one for each rank. It undoes a `shard` with these arguments."""
    matches, shares = _strings(match, "match"), None if ratio is _OWN_PARTS else _ratio(ratio)
    return Rule("merge", partial(merging.merge, matches=matches, dim=operator.index(dim), ratio=shares))


def _matches(match: _Match | None) -> tuple[str, ...]:
    return () if match is None else _strings(match, "match")


def _strings(given: _Match, name: str) -> tuple[str, ...]:
    strings = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not strings or not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name}={given!r}: expected a string, or a list of one or more")
    return tuple(map(str, strings))


def _parts(parts: Sequence[str]) -> list[str]:
    stripped = [part.strip(". ") for part in _strings(parts, "parts")]
    if not all(stripped):
        raise ValueError(f"a part of a name is empty in {parts}: expected one such as 'q_proj'")
    return stripped


def _ratio(ratio: Sequence[int]) -> tuple[int, ...]:
    shares = integers(ratio, "ratio")
    if not shares or min(shares) < 1:
        raise ValueError(f"ratio={ratio}: expected positive integers, such as (32, 8, 8)")
    return shares


def _block(block: Sequence[int] | None) -> tuple[int, int] | None:
    if block is None:
        return None
    # As in `restride.quantize`, the extents are those of the last dims.
    block = integers(block, "block")
    match [1] * (len(block) == 1) + list(block):
        case [rows, columns] if min(rows, columns) > 0 or (columns == WHOLE and rows in (1, WHOLE)):
            return rows, columns
    raise ValueError(
        f"a checkpoint cannot describe the block {tuple(block)}: expected rows and columns such as (128, 128), "
        "(1, -1) for each row, or (-1, -1) for each tensor"
    )
