"""The arithmetic on elements. Every rank, algorithm and device uses these definitions, and so gets the same bits."""

from collections.abc import Callable, Sequence

import numpy as np

from restride.jit.casts import decode, encode, encode_plain_nan, narrow_number
from restride.jit.code import Value
from restride.jit.target import Target

OPS = ("sum", "avg", "min", "max", "product")
FLOATS = ("float16", "bfloat16", "float32", "float64")


def is_reducible(dtype: np.dtype, op: str) -> bool:
    return dtype.name in FLOATS or (dtype.kind in "iu" and op != "avg")


def require_reducible(dtype: np.dtype, op: str) -> None:
    if is_reducible(dtype, op):
        return
    if dtype.kind in "iu":
        raise TypeError(f"op='avg' would round x, which has dtype {dtype}: expected a floating dtype, or op='sum'")
    raise TypeError(f"x has dtype {dtype}, which cannot be reduced: expected {', '.join(FLOATS)} or an integer dtype")


def reduce_elements(contributions: Sequence[Value], dtype: np.dtype, op: str, target: Target) -> Value:
    """Reduce the ranks' elements in the order given. They are scalars or vectors, as integers of the dtype's width."""
    total = decode(contributions[0], dtype, target)
    for bits in contributions[1:]:
        total = _combine(total, decode(bits, dtype, target), op, signed=dtype.kind == "i")
    if op == "avg":
        total = total.binary("div", float(len(contributions)))
    return round_element(total, dtype, target)


def round_element(total: Value, dtype: np.dtype, target: Target) -> Value:
    # Which NaN's payload survives depends on the device and on the instruction that LLVM picks, so none does.
    return (encode_plain_nan if total.type.is_float else encode)(total, dtype, target)


def _combine(total: Value, number: Value, op: str, signed: bool) -> Value:
    if op in ("sum", "avg"):
        return total + number
    if op == "product":
        return total * number
    order = "lt" if op == "min" else "gt"
    wins = number.compare(f"{'s' if signed else 'u'}{order}", f"o{order}", total)
    return (wins | number.differs(number) if number.type.is_float else wins).select(number, total)


def alternate_lanes(bits: Value) -> tuple[Value, Value]:
    """The even and the odd lanes of 16-bit elements. As bfloat16s, each widens with one shift or mask."""
    words = bits.as_units(4)
    return words.resize(16), (words >> 16).resize(16)


def by_alternate_lanes(compute: Callable[..., Value], dtype: np.dtype, *vectors: Value) -> Value:
    """`compute(*vectors)`, which works lane by lane, in the way that is fastest on a CPU."""
    if dtype.name != "bfloat16" or vectors[0].type.lanes < 2:
        return compute(*vectors)
    even, odd = (compute(*half).resize(32) for half in zip(*map(alternate_lanes, vectors)))
    return (even | odd << 16).as_units(2)


def add_residual(
    contributions: Sequence[Value], bias: Value | None, residual: Value, dtype: np.dtype, target: Target
) -> Value:
    """The first half of `all_reduce_rms_norm`. The sum over the ranks is rounded, and so is each addition after it."""
    total = decode(contributions[0], dtype, target)
    for bits in contributions[1:]:
        total += decode(bits, dtype, target)
    for count, bits in enumerate([residual] if bias is None else [bias, residual], len(contributions)):
        if count > 1:
            # On a CPU, a NaN that comes of bfloat16s has no bits below theirs, and so stays one when it is rounded.
            rounded = (encode if target.triple.startswith("nvptx") else narrow_number)(total, dtype, target)
            total = decode(rounded, dtype, target)
        total += decode(bits, dtype, target)
    return round_element(total, dtype, target)


def inverse_rms(squares: Value, hidden: Value, eps: Value) -> Value:
    """From the sum of a row's squares. The root and the divisions are exact, where an estimate would vary by device."""
    mean = squares.binary("div", hidden.cast("sitofp", "float"))
    return squares.like(1.0).binary("div", (mean + eps).intrinsic("sqrt"))


def scale_elements(residual: Value, factor: Value, weight: Value, dtype: np.dtype, target: Target) -> Value:
    """The second half of `all_reduce_rms_norm`. `factor` is a scalar from `inverse_rms`."""
    return round_element(weighted(residual, factor, weight, dtype, target), dtype, target)


def weighted(residual: Value, factor: Value, weight: Value, dtype: np.dtype, target: Target) -> Value:
    """`scale_elements` before it rounds."""
    factor = factor.splat(residual.type.lanes) if residual.type.lanes else factor
    return decode(residual, dtype, target) * factor * decode(weight, dtype, target)
