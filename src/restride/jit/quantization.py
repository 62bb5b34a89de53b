"""The arithmetic of the quantised formats, for scalars and vectors on any target, with the same bits on all.

An amax, a block's largest magnitude, is kept as the bits of a float32 without its sign. Compared as integers, such bits
are in the order of their floats, with NaN above infinity.
"""

import math

import numpy as np

from restride.jit import casts
from restride.jit.code import Value
from restride.jit.target import Target
from restride.plan.formats import E8M0, LEAST_AMAX, Format, Minifloat

INFINITY, _NAN = 0x7F800000, 0x7FC00000
# Casts for this target use only integers, which keep the sign and payload of a NaN where a GPU's conversions do not.
_PORTABLE = Target("", "")
_LEAST_NORMAL = 2.0**-126
# The reciprocal of a subnormal scale may overflow. Such a scale and its block's values are first multiplied by this,
# which is exact. It is negative, so that `encode` can tell from the multiplier's sign.
_BOOST = -(2.0**32)


def magnitude(bits: Value) -> Value:
    return bits & (1 << bits.type.element_bits - 1) - 1


def as_amax(largest: Value, dtype: np.dtype, target: Target) -> Value:
    """A block's amax, from its largest `magnitude`, which is still in the bits of `dtype`."""
    return casts.decode(largest, dtype, target).cast("bitcast", "i32")


def is_ordinary(amax: Value, format: Format) -> Value:
    """Whether a block has no NaN or infinity, and if it is of integers, no subnormal scale."""
    if format.element:
        return amax < INFINITY
    least = np.float32(format.largest * _LEAST_NORMAL).view(np.int32).item()
    return (amax < INFINITY) & ((amax >= least) | amax.equals(0))


def choose_scale(amax: Value, format: Format) -> tuple[Value, Value]:
    """The bits of a block's scale, and the float by which its values are multiplied."""
    is_number = amax <= INFINITY
    if format.scale_dtype == E8M0:
        exponent = ((amax >> 23) - math.floor(math.log2(format.largest))).maximum(0)
        # As in torchao, the least scale divides by 2^-126 and not by 2^-127, and a NaN scale divides by infinity.
        multiplier = is_number.select((amax.like(254) - exponent.maximum(1)) << 23, 0)
        return is_number.select(exponent, 255).resize(8), _as_float(multiplier)
    floor = float(np.float32(LEAST_AMAX))
    if format.element:
        scale = divisor = _as_float(amax).maximum(floor).binary("div", format.largest)
    else:
        # The largest float's own scale rounds up, and would bring it back as infinity.
        largest = _as_float(amax.differs(INFINITY - 1).select(amax, INFINITY - 2))
        scale = amax.differs(0).select(largest, floor).binary("div", format.largest)
        # A subnormal scale has few digits. Round it up, or the amax could land far past the largest integer.
        is_short = (scale < _LEAST_NORMAL) & (scale * format.largest < largest)
        scale = _as_float(scale.cast("bitcast", "i32") + is_short.resize(32))
        divisor = (scale < _LEAST_NORMAL).select(scale * _BOOST, scale)
    multiplier = scale.like(1.0).binary("div", divisor)
    return is_number.select(scale.cast("bitcast", "i32"), _NAN), is_number.select(multiplier, math.nan)


def encode(bits: Value, multiplier: Value, dtype: np.dtype, format: Format, target: Target, ordinary: bool) -> Value:
    """A byte for each value. `ordinary` promises that the block `is_ordinary`, which halves the work."""
    kind = format.element
    if kind and ordinary:
        product = casts.decode(magnitude(bits), dtype, target) * multiplier
        # Only a power of two can leave amax past the largest element.
        product = product.minimum(kind.ceiling) if format.scale_dtype == E8M0 else product
        return casts.round_magnitude(product, kind) | casts.sign_of(bits, kind.bits)
    value = casts.decode(bits, dtype, target if ordinary else _PORTABLE)
    if kind is None and not ordinary:
        value = (multiplier < 0.0).select(value * _BOOST, value)
    product = value * multiplier
    if kind is None:
        # Next to this number a float's last bit is worth 1, so the addition rounds.
        rounded = (product + 1.5 * 2**23).cast("bitcast", "i32").resize(8)
        return rounded if ordinary else product.equals(product).select(rounded, 0)
    # The NaN that x86 gives, and so torch: an operand's, or a negative one for infinity times 0.
    made = multiplier.equals(multiplier).select(bits.code.constant(value.type.of("i32"), _NAN - (1 << 31)), _NAN)
    nan = value.differs(value).select(value.cast("bitcast", "i32") | _NAN, made)
    rounded = casts.round_magnitude(product.intrinsic("fabs").minimum(kind.ceiling), kind)
    number = rounded | casts.sign_of(product.cast("bitcast", "i32"), kind.bits)
    return product.equals(product).select(number, _encode_nan(nan, kind))


def _encode_nan(nan: Value, kind: Minifloat) -> Value:
    if kind.bits == 8:
        return casts.sign_of(nan) | 0x7F
    # E2M1 has no NaN, and the block's scale says it instead. These are the bits that torchao leaves.
    return casts.sign_of(nan, kind.bits) | ((nan >> 21 & 1) + 3).resize(8)


def read_scale(bits: Value, format: Format) -> Value:
    if format.scale_dtype != E8M0:
        return _as_float(bits)
    exponent = bits.resize(32)
    return _as_float(exponent.differs(255).select((exponent << 23).maximum(1 << 22), _NAN))


def decode(codes: Value, scale: Value, dtype: np.dtype, format: Format, target: Target) -> Value:
    """The bits, as `dtype`, of a byte for each value times its scale. Every NaN is the plain positive one."""
    kind = format.element
    if kind is None:
        element = codes.resize(32, signed=True).cast("sitofp", "float")
    elif kind.bits == 8:
        element = casts.decode(codes, format.data_dtype, target)
    else:
        # Placed in a half's fields, every value is too small by one power of two, subnormals included.
        wide, sign = codes.resize(16), 1 << kind.bits - 1
        half = (wide & sign - 1) << 10 - kind.mantissa_bits | (wide & sign) << 16 - kind.bits
        element = casts.decode(half, np.dtype(np.float16), target) * 2.0 ** (14 + kind.least_exponent)
    product = element * scale
    bits = casts.round_to_bfloat(product) if dtype.name == "bfloat16" else casts.encode(product, dtype, target)
    return product.equals(product).select(bits, np.array(math.nan, dtype).view(f"i{dtype.itemsize}").item())


def pack(codes: Value, format: Format) -> Value:
    """From a vector with a byte for each value to the data's bytes, low half first."""
    if format.per_byte == 1:
        return codes
    pairs = codes.as_units(2)
    return (pairs | pairs >> 4).resize(8)


def unpack(data: Value, format: Format) -> Value:
    if format.per_byte == 1:
        return data
    wide = data.resize(16)
    return ((wide | wide << 4) & 0x0F0F).as_units(1)


def _as_float(bits: Value) -> Value:
    return bits.cast("bitcast", "float")
