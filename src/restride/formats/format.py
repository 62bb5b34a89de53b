"""What a quantised format declares: its planes, its statistics, its arithmetic, and the place of each bit.

    quantise:    statistics of a block -> choose -> the planes' entries, and factors -> encode each value -> pack
    dequantise:  the planes' entries -> read -> factors -> unpack -> decode each code

The methods generate code. They get scalars or vectors, for any target, and must give the same bits on all.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from restride.dtype_names import NAMES
from restride.formats.packing import ONE_TO_A_BYTE, Packing
from restride.jit import casts
from restride.jit.code import Type, Value
from restride.jit.target import Target

FLOAT32 = np.dtype(np.float32)
# A float32 scale is at least this, over the largest code.
LEAST_AMAX = float(np.float32(1e-4))
# As the bits of a float32.
INFINITY, NAN = 0x7F800000, 0x7FC00000
# Casts for this target use only integers, which keep the sign and payload of a NaN where a GPU's conversions do not.
PORTABLE = Target("", "")


class Plane(NamedTuple):
    """A number that is stored beside the codes, such as a scale or a zero point. By default each block has its own."""

    dtype: np.dtype
    # One number for the whole tensor. Quantising reads it too, since several tensors may have to share it.
    is_per_tensor: bool = False


class Statistic(NamedTuple):
    """The value of a block that has the largest `key`, so threads can measure parts and take the maximum.

    `key` turns the bits of a float of any width into a signed integer of that width, and `restore` turns that back.
    """

    key: Callable[[Value], Value]
    restore: Callable[[Value], Value]

    def least(self, kind: Type) -> int:
        """A key that no value is below."""
        return 0 if self is AMAX else -(1 << kind.element_bits - 1)

    def widen(self, key: Value, dtype: np.dtype, target: Target) -> Value:
        """From the key of a value of `dtype` to the key of the same value as a float32."""
        if self is AMAX:
            return as_bits(casts.decode(key, dtype, target))
        return self.key(as_bits(casts.decode(self.restore(key), dtype, PORTABLE)))


def magnitude(bits: Value) -> Value:
    return bits & (1 << bits.type.element_bits - 1) - 1


def _in_order(bits: Value) -> Value:
    """Integers that compare as the floats do. This is its own inverse."""
    return (bits < 0).select(bits ^ (1 << bits.type.element_bits - 1) - 1, bits)


# The largest magnitude, with NaN above infinity.
AMAX = Statistic(magnitude, lambda key: key)
# A NaN reaches the first of these if its sign bit is clear, and otherwise the second.
MAXIMUM = Statistic(_in_order, _in_order)
MINIMUM = Statistic(lambda bits: ~_in_order(bits), lambda key: _in_order(~key))


class Format(ABC):
    """`factors` are the float32s that all values of a block are encoded or decoded with: at most one for each plane."""

    # The dtypes that the data may have. A new array gets the first.
    data_dtypes: tuple[np.dtype, ...]
    # Of one field, and nothing else.
    packing: Packing = ONE_TO_A_BYTE
    # The scale comes first.
    planes: tuple[Plane, ...]
    statistics: tuple[Statistic, ...] = (AMAX,)
    # How many elements of the last dim make a block, if the format fixes that.
    block: int | None = None
    # The same if the caller may choose, and does not. None is the whole tensor.
    usual_block: int | None = None
    # The largest magnitude that a code stands for.
    largest: float
    # False for a format that only measures: quantising writes its planes, and never touches the data.
    has_codes = True
    # Such a format, whose scale is this one's plane for the tensor unless the caller gives that.
    tensor_scale: "Format | None" = None

    def __repr__(self) -> str:
        # Part of the key of generated code on disk.
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def for_dtype(self, dtype: np.dtype) -> "Format":
        """The variant that quantises values of `dtype`, or that reads scales of it."""
        return self

    @property
    def data_dtype(self) -> np.dtype:
        return self.data_dtypes[0]

    @property
    def scale_dtype(self) -> np.dtype:
        return self.planes[0].dtype

    @property
    def has_exponent_scales(self) -> bool:
        return bool(NAMES[self.scale_dtype] == "float8_e8m0fnu")

    def data_extent(self, values: int) -> int:
        """How many items of the data hold this many values of the last dim, which make whole packs."""
        return values // self.packing.codes * (self.packing.nbytes // self.data_dtype.itemsize)

    def values_extent(self, items: int) -> int:
        return items // self.data_extent(self.packing.codes) * self.packing.codes

    @abstractmethod
    def choose(self, measured: Sequence[Value], given: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """The bits of a block's entry in each plane that is not per tensor, and the factors for `encode`.

        `measured` are its statistics, as the bits of float32s. `given` are the bits of the planes that are per tensor.
        """

    def is_ordinary(self, measured: Sequence[Value]) -> Value:
        """Whether `encode` may take its shorter path for a block. By default: whether it has no NaN or infinity."""
        finite = magnitude(measured[0]) < INFINITY
        for other in measured[1:]:
            finite &= magnitude(other) < INFINITY
        return finite

    @abstractmethod
    def encode(self, bits: Value, dtype: np.dtype, factors: Sequence[Value], ordinary: bool, target: Target) -> Value:
        """The code of a value, from its `bits` as `dtype`. `ordinary` promises that its block `is_ordinary`."""

    def read(self, entries: Sequence[Value]) -> list[Value]:
        """The factors for `decode`, from the bits of a block's entry in every plane. By default a float32 scale."""
        return [as_float(entries[0])]

    @abstractmethod
    def decode(self, code: Value, factors: Sequence[Value], target: Target) -> Value:
        """The float32 that a code stands for."""

    def decode_as(self, dtype: np.dtype, code: Value, factors: Sequence[Value], target: Target) -> Value:
        """The bits of that float as `dtype`. Every NaN becomes the plain positive one, since devices make others."""
        value = self.decode(code, factors, target)
        bits = casts.narrow_number(value, dtype, target)
        return value.equals(value).select(bits, np.array(math.nan, dtype).view(f"i{dtype.itemsize}").item())


class RoundedFormat(Format):
    """Its maker computes in the values' own type, `working`: bfloat16, float16, or else float32."""

    def __init__(self, working: np.dtype) -> None:
        self.working = working

    def __repr__(self) -> str:
        return f"{super().__repr__()}({self.working})"

    def for_dtype(self, dtype: np.dtype) -> Format:
        return _variant(type(self), np.dtype(dtype.type) if NAMES[dtype] in ("bfloat16", "float16") else FLOAT32)

    def rounded(self, number: Value, target: Target = PORTABLE) -> Value:
        """A float32 rounded to `working`. What a NaN becomes depends on the device."""
        if self.working.name == "bfloat16":
            return casts.decode(casts.round_to_bfloat(number), self.working, target)
        return casts.decode(casts.encode(number, self.working, target), self.working, target)


# Plans and kernels are cached by a format's identity.
@functools.cache
def _variant(kind: Callable[[np.dtype], Format], working: np.dtype) -> Format:
    return kind(working)


def as_float(bits: Value) -> Value:
    return bits.cast("bitcast", "float")


def as_bits(number: Value) -> Value:
    return number.cast("bitcast", "i32")


def scale_and_reciprocal(amax: Value, scale: Value, divisor: Value) -> tuple[list[Value], list[Value]]:
    """What `choose` gives for a float32 scale. Both are NaN for a block with a NaN."""
    is_number, multiplier = amax <= INFINITY, scale.like(1.0).binary("div", divisor)
    return [is_number.select(as_bits(scale), NAN)], [is_number.select(multiplier, math.nan)]


def round_to_byte(number: Value, offset: int = 0) -> Value:
    """The low byte of the nearest integer plus an even `offset`. Ties go to even. `number` is a float32 below 2^21."""
    # Next to this number a float's last bit is worth 1, so the addition rounds.
    return as_bits(number + (1.5 * 2**23 + offset)).resize(8)
