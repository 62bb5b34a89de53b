"""Casts as generated code, for scalars and vectors on any target.

Elements come in and go out as integers of their width. LLVM's own conversions to bfloat16, from double to half, and
of half without hardware support call helpers that do not link, so those are written with integer operations.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from restride.jit.code import Type, Value, integers
from restride.jit.target import Target
from restride.plan.conversion import FLOAT8S, Conversion, native, part_of

_SINGLE_INFINITY = 0x7F800000
_SINGLE_MAGNITUDE = 0x7FFFFFFF
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7, "float8_e4m3fn": 3, "float8_e5m2": 2}


class Minifloat(NamedTuple):
    """A float of a byte or less. Its smallest normal value is 2 ** `least_exponent`."""

    bits: int
    mantissa_bits: int
    least_exponent: int
    # Larger magnitudes become this one. For E5M2 it has the bits of infinity.
    ceiling: float


E4M3, E5M2, E2M1 = Minifloat(8, 3, -6, 448.0), Minifloat(8, 2, -14, 65536.0), Minifloat(4, 1, 0, 6.0)


def convert(
    bits: Value, conversion: Conversion, target: Target, coefficients: tuple[Value, Value] | None = None
) -> Value:
    """Cast each lane. `coefficients` are the scale and the bias of an affine conversion, in its working type."""
    if (part := part_of(conversion.destination)) is not None:
        return _with_zero_imaginary(convert(bits, conversion._replace(destination=part), target))
    source, destination = native(conversion.source), native(conversion.destination)
    bits = _reorder_bytes(bits, conversion.source)
    if (source.name, destination.name) == ("float8_e5m2", "float16") and not coefficients:
        # The same fields, with a longer mantissa.
        bits = bits.resize(16) << 8
    elif source != destination or coefficients:
        number, signed = decode(bits, source, target), source.kind == "i"
        if coefficients:
            scale, bias = coefficients
            number = _to_float(number, signed, scale.type.element) * scale + bias
            if destination.kind in "iu":
                return _reorder_bytes(_round_to_integer(number, destination), conversion.destination)
        if _is_gpu(target) and not coefficients and _converts_nans(source, destination):
            result = (narrow_number if number.type.element == "float" else encode)(number, destination, target)
            result = number.equals(number).select(result, _carried_nan(bits, source, destination))
            return _reorder_bytes(result, conversion.destination)
        result = encode(number, destination, target, signed)
        if destination in FLOAT8S and number.type.is_float:
            # Devices disagree on what arithmetic and widening do to a NaN's sign.
            result = number.equals(number).select(result, 0x7F) if coefficients else result & 0x7F | sign_of(bits)
        bits = result
    return _reorder_bytes(bits, conversion.destination)


def decode(bits: Value, dtype: np.dtype, target: Target) -> Value:
    """The exact value of native-order `bits`: an integer, a float or a double."""
    match dtype.name:
        case "bool":
            return bits.differs(0).resize(8)
        case "float64":
            return bits.cast("bitcast", "double")
        case "float32":
            return bits.cast("bitcast", "float")
        case "bfloat16":
            return (bits.resize(32) << 16).cast("bitcast", "float")
        case "float16":
            return _half_to_single(bits, target)
        case "float8_e5m2":
            return _half_to_single(bits.resize(16) << 8, target)
        case "float8_e4m3fn":
            return _e4m3_to_single(bits, target)
    return bits


def encode(number: Value, dtype: np.dtype, target: Target, signed: bool = True) -> Value:
    """The native-order bits of `number` as `dtype`, rounded once. `signed` says how to read an integer."""
    width = 8 * dtype.itemsize
    match dtype.name:
        case "bool":
            return number.differs(0).resize(8)
        case "float64":
            return _to_float(number, signed, "double").cast("bitcast", "i64")
        case "float32":
            return _to_float(number, signed, "float").cast("bitcast", "i32")
        case "bfloat16":
            return _single_to_bfloat(_to_odd_single(number, signed), target)
        case "float16":
            # An integer that a float rounds is far past float16's largest value anyway.
            single = _to_odd_single(number, signed) if number.type.is_float else _to_float(number, signed, "float")
            return _single_to_half(single, target)
        case "float8_e4m3fn" | "float8_e5m2":
            # As in torch, a double is rounded to a float first.
            return single_to_float8(_to_float(number, signed, "float"), E4M3 if "e4m3" in dtype.name else E5M2, target)
    return _saturate(number, width, dtype.kind == "i") if number.type.is_float else number.resize(width, signed)


def narrow_number(number: Value, dtype: np.dtype, target: Target) -> Value:
    """`encode` for a float that is not NaN, and that is a float32 if `dtype` is bfloat16."""
    return round_to_bfloat(number, target) if dtype.name == "bfloat16" else encode(number, dtype, target)


def encode_plain_nan(number: Value, dtype: np.dtype, target: Target) -> Value:
    """`narrow_number` for any float. Every NaN becomes the positive quiet one without a payload."""
    if not _is_gpu(target):
        return narrow_number(number.equals(number).select(number, math.nan), dtype, target)
    # NVIDIA's conversions replace any NaN by their own, so ours goes in afterwards.
    return number.equals(number).select(narrow_number(number, dtype, target), _quiet_nan(dtype))


def round_magnitude(magnitude: Value, kind: Minifloat, target: Target | None = None) -> Value:
    """The byte for a float from 0 to just past `kind.ceiling`, rounded to nearest even.

    Adding a power of two whose last bit is worth the result's makes the float adder do the rounding, subnormals
    included. The sum's low bits then count units in the last place, and its exponent gives the result's.
    """
    if kind.bits == 8 and _is_gpu(target, since=89):
        byte = _convert_in_pairs(magnitude, f"ff.to.{'e4m3' if kind == E4M3 else 'e5m2'}x2.rn", integers(2))
        # The instruction saturates, where E5M2 rounds to infinity from half way past its largest number.
        return byte if kind == E4M3 else (magnitude < 61440.0).select(byte, 0x7C)
    dropped = 23 - kind.mantissa_bits
    power = (magnitude.cast("bitcast", "i32") & _SINGLE_INFINITY).cast("bitcast", "float")
    power = power.maximum(2.0**kind.least_exponent).cast("bitcast", "i32")
    rebias = -((127 + kind.least_exponent + dropped) << kind.mantissa_bits) % 256
    total = (magnitude + (power + ((dropped << 23) + rebias)).cast("bitcast", "float")).cast("bitcast", "i32")
    return (total + (total >> dropped)).resize(8)


def sign_of(bits: Value, width: int = 8) -> Value:
    """A byte with the top bit of `bits` as the sign of a `width`-bit float."""
    return (bits >> bits.type.element_bits - width).resize(8) & 1 << width - 1


def single_to_float8(single: Value, kind: Minifloat, target: Target | None = None) -> Value:
    rounded = round_magnitude(single.intrinsic("fabs").minimum(kind.ceiling), kind, target)
    return single.equals(single).select(rounded, 0x7F) | sign_of(single.cast("bitcast", "i32"))


def round_to_bfloat(single: Value, target: Target | None = None) -> Value:
    """For a float that is not NaN."""
    if _is_gpu(target, since=80):
        return _convert_in_pairs(single, "ff2bf16x2.rn", Type("bfloat", 2))
    return _round_off(single.cast("bitcast", "i32"), 16).resize(16)


def lanes_of(vector: Value) -> list[Value]:
    element = Type(vector.type.element)
    return [vector.code.emit(element, f"extractelement {vector}, i32 {lane}") for lane in range(vector.type.lanes)]


def vector_of(lanes: list[Value]) -> Value:
    vector = Value(lanes[0].code, Type(lanes[0].type.element, len(lanes)), "poison")
    for position, lane in enumerate(lanes):
        vector = vector.code.emit(vector.type, f"insertelement {vector}, {lane}, i32 {position}")
    return vector


def _is_gpu(target: Target | None, since: int = 0) -> bool:
    """Whether it is one of NVIDIA's, of at least this compute capability."""
    return target is not None and target.triple.startswith("nvptx") and int(target.cpu.removeprefix("sm_")) >= since


def _convert_in_pairs(singles: Value, intrinsic: str, pair: Type) -> Value:
    """Narrow floats with an instruction that takes two, and puts the first into the upper half of its result."""
    code, lanes, results = singles.code, lanes_of(singles) or [singles], []
    width = 16 if pair.lanes else 8
    for low, high in itertools.zip_longest(lanes[::2], lanes[1::2], fillvalue=lanes[0].like(0.0)):
        both = code.call(f"llvm.nvvm.{intrinsic}", pair, high, low).bitcast(Type(f"i{2 * width}"))
        results += [both.resize(width), (both >> width).resize(width)]
    return vector_of(results[: len(lanes)]) if singles.type.lanes else results[0]


def _converts_nans(source: np.dtype, destination: np.dtype) -> bool:
    """Whether a cast takes NaNs through a conversion instruction, and has room for their payloads."""
    names = source.name, destination.name
    is_wide = destination.itemsize > 1 and names != ("bfloat16", "float32")
    return is_wide and all(name in _MANTISSA_BITS for name in names)


def _quiet_nan(dtype: np.dtype) -> int:
    return (1 << 8 * dtype.itemsize - 1) - (1 << _MANTISSA_BITS[dtype.name] - 1)


def _carried_nan(bits: Value, source: np.dtype, destination: np.dtype) -> Value:
    """What a CPU makes of a NaN: it keeps the sign and the top of the payload, and is quiet. NVIDIA's keeps nothing."""
    width, wider = 8 * destination.itemsize, 8 * max(source.itemsize, destination.itemsize)
    shift, wide = _MANTISSA_BITS[destination.name] - _MANTISSA_BITS[source.name], bits.resize(wider)
    payload = (wide << shift if shift > 0 else wide >> -shift).resize(width) & (1 << width - 1) - 1
    sign = (bits >> 8 * source.itemsize - 1).resize(width) << width - 1
    # E4M3 has one NaN of each sign, and so no payload.
    return (sign if source.name == "float8_e4m3fn" else sign | payload) | _quiet_nan(destination)


def _with_zero_imaginary(real: Value) -> Value:
    size, lanes = real.type.element_bits // 8, max(real.type.lanes, 1)
    reals = real.bitcast(integers(size, lanes))
    pairs = reals.shuffle([index for lane in range(lanes) for index in (lane, lanes)], reals.like(0))
    return pairs.bitcast(integers(2 * size, real.type.lanes))


def _reorder_bytes(bits: Value, dtype: np.dtype) -> Value:
    return bits if dtype.isnative or dtype.itemsize == 1 else bits.intrinsic("bswap")


def _to_float(number: Value, signed: bool, element: str) -> Value:
    if number.type.is_float:
        return number.cast("fpext" if element == "double" else "fptrunc", element)
    if number.type.element_bits < 32:
        number, signed = number.resize(32, signed), True
    return number.cast("sitofp" if signed else "uitofp", element)


def _to_odd_single(number: Value, signed: bool) -> Value:
    """Round to a float whose last bit says that something was dropped, so that a second rounding is correct."""
    if number.type.element_bits < 32 or number.type.element == "float":
        return _to_float(number, signed, "float")
    if number.type.element == "i64":
        # A double holds 53 bits, so first fold the lowest 11 into one bit that says whether any was set.
        sticky = (number | ((number & 0x7FF) + 0x7FF)) & ~0x7FF
        fits = ((number + (1 << 53)) >> 54 if signed else number >> 53).equals(0)
        number = fits.select(number, sticky)
    exact = _to_float(number, signed, "double")
    nearest = exact.cast("fptrunc", "float")
    size, rounded_size = exact.intrinsic("fabs"), nearest.cast("fpext", "double").intrinsic("fabs")
    toward_zero = nearest.cast("bitcast", "i32") - (rounded_size > size).resize(32)
    return (toward_zero | rounded_size.compare("", "one", size).resize(32)).cast("bitcast", "float")


def _round_off(bits: Value, dropped: int) -> Value:
    """Shift right, rounding to nearest even."""
    return (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped


def _single_to_bfloat(single: Value, target: Target) -> Value:
    if _is_gpu(target, since=80):
        return round_to_bfloat(single, target)
    bits = single.cast("bitcast", "i32")
    return single.differs(single).select((bits >> 16) | 0x40, _round_off(bits, 16)).resize(16)


def _single_to_half(single: Value, target: Target) -> Value:
    if target.has_half_conversions:
        return single.cast("fptrunc", "half").cast("bitcast", "i16")
    bits = single.cast("bitcast", "i32")
    magnitude = bits & _SINGLE_MAGNITUDE
    normal = _round_off(magnitude - ((127 - 15) << 23), 13).minimum(0x7C00)
    # Next to 0.5, a float's last bit is worth half's smallest subnormal, so the addition does the rounding.
    subnormal = (magnitude.cast("bitcast", "float") + 0.5).cast("bitcast", "i32") & 0x7FF
    finite = (magnitude < (127 - 14) << 23).select(subnormal, normal)
    half = (magnitude > _SINGLE_INFINITY).select(((magnitude >> 13) & 0x3FF) | 0x7E00, finite)
    return (half | ((bits >> 16) & 0x8000)).resize(16)


def _half_to_single(bits: Value, target: Target) -> Value:
    if target.has_half_conversions:
        return bits.cast("bitcast", "half").cast("fpext", "float")
    wide = bits.resize(32)
    magnitude = wide & 0x7FFF
    subnormal = (magnitude.cast("sitofp", "float") * 2.0**-24).cast("bitcast", "i32")
    finite = (magnitude < 0x400).select(subnormal, (magnitude << 13) + ((127 - 15) << 23))
    single = (magnitude >= 0x7C00).select((magnitude << 13) | _SINGLE_INFINITY, finite)
    return (single | ((wide & 0x8000) << 16)).cast("bitcast", "float")


def _e4m3_to_single(bits: Value, target: Target) -> Value:
    # Placed in a half's fields, every value is 2^8 too small, subnormals included. Only all ones is NaN.
    wide = bits.resize(16)
    magnitude = wide & 0x7F
    half = magnitude.differs(0x7F).select(magnitude << 7, 0x7E00) | ((wide & 0x80) << 8)
    return _half_to_single(half, target) * 256.0


def _round_to_integer(number: Value, dtype: np.dtype) -> Value:
    """Round to nearest even, clamp, and make NaN zero. Without SSE4.1, LLVM's own rounding calls the C library."""
    bits, limits = number.type.element_bits, np.iinfo(dtype)
    # From here on a float's last bit is worth 1, so adding it rounds.
    whole = 2.0 ** (23 if bits == 32 else 52)
    if limits.bits < 32:
        clamped = number.equals(number).select(number, 0.0).maximum(float(limits.min)).minimum(float(limits.max))
        return (clamped + 1.5 * whole).cast("bitcast", f"i{bits}").resize(limits.bits)
    size = number.intrinsic("fabs")
    rounded = (size < whole).select(size + whole - whole, size).intrinsic("copysign", number)
    return _saturate(rounded, limits.bits, dtype.kind == "i")


def _saturate(number: Value, width: int, signed: bool) -> Value:
    """Truncate towards zero, clamp, and make NaN zero. LLVM's saturating intrinsics become scalar code on x86."""
    lowest, limit = (-(1 << width - 1), 1 << width - 1) if signed else (0, 1 << width)
    clamped = number.equals(number).select(number, 0.0).maximum(float(lowest))
    if width < 32:
        return clamped.minimum(float(limit - 1)).cast("fptosi", "i32").resize(width)
    fits = clamped < float(limit)
    whole = fits.select(clamped, 0.0).cast("fptosi" if signed else "fptoui", f"i{width}")
    return fits.select(whole, limit - 1 if signed else -1)
