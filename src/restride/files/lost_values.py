"""Refusing a conversion that would lose a value, and not merely round it. Each check looks at one tile."""

import math

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.magnitude import STEP_BYTES, load_largest_magnitude
from restride.caches import cached
from restride.dtype_names import float_info
from restride.formats import Format
from restride.ops.assembly import copyto
from restride.plan.conversion import FLOAT8S, FLOATS, Conversion, native, part_of

# Smaller arrays would not repay loading a kernel.
_LEAST_KERNEL_BYTES = 64 << 10


def cast_into(result: np.ndarray, source: np.ndarray, name: str, allows_truncation: bool) -> None:
    """Cast, and refuse a value that is lost. The two arrays share no memory."""
    if narrows_in_one_pass(result, source):
        kernel = load_largest_magnitude(result.itemsize, Conversion(source.dtype, result.dtype))
        if kernel(numpy_address(result), result.nbytes, numpy_address(source)) < _largest_bits(result.dtype):
            return
    copyto(result, source)
    if not is_widening(source.dtype, result.dtype):
        require_cast_kept(source, result, name, allows_truncation)


def narrows_in_one_pass(result: np.ndarray, source: np.ndarray) -> bool:
    """Whether `cast_into` has a kernel that checks each value as it casts it."""
    are_dense = source.flags.c_contiguous and result.flags.c_contiguous
    return are_dense and result.nbytes >= STEP_BYTES and _narrows_floats(source.dtype, result.dtype)


def is_widening(source: np.dtype, result: np.dtype) -> bool:
    """To float32 or float64, which then loses nothing."""
    return result.kind == "f" and result.itemsize >= max(4, 2 * source.itemsize)


@cached
def _narrows_floats(source: np.dtype, result: np.dtype) -> bool:
    return source in FLOATS and result in FLOATS and _largest(source) > _largest(result)


@cached
def _largest_bits(dtype: np.dtype) -> int:
    return int(np.array(_largest(dtype), dtype).view(f"u{dtype.itemsize}"))


def require_cast_kept(source: np.ndarray, result: np.ndarray, name: str, allows_truncation: bool) -> None:
    """`result` is the cast of `source`. With `allows_truncation`, a float may lose its fraction to an integer."""
    if result.dtype.kind in "biu":
        lost = _lost_in_integers(source, result, allows_truncation)
    elif (part := part_of(result.dtype)) is not None:
        lost = np.isfinite(source) & ~np.isfinite(result.view(part)).reshape(*result.shape, 2).all(-1)
    elif _largest(source.dtype) > _largest(result.dtype) and reaches_limit(result):
        # Half a step past the largest value still rounds to it. float8_e4m3fn saturates, even from infinity.
        limit = _largest(result.dtype) + _last_step(result.dtype) / 2
        wide = source.astype(np.float64)
        lost = (abs(wide) > limit) & (np.isfinite(wide) | np.isfinite(result)) | np.isfinite(wide) & np.isinf(result)
    else:
        return
    if np.any(lost):
        at = np.unravel_index(np.argmax(lost), source.shape)
        is_fraction = result.dtype.kind in "biu" and source.dtype.kind not in "biu" and not allows_truncation
        advice = "--quantize stores weights as integers with scales" if is_fraction else "expected a wider type"
        raise ValueError(f"{name} has the value {source[at]}, which {result.dtype} would make {result[at]}: {advice}")


def _lost_in_integers(source: np.ndarray, result: np.ndarray, allows_truncation: bool) -> np.ndarray | bool:
    if result.dtype.kind == "b":
        return not allows_truncation and (source != 0) & (source != 1)
    limits = np.iinfo(result.dtype)
    if source.dtype.kind in "biu":
        fits = limits.min <= int(source.min()) and int(source.max()) <= limits.max
        return not fits and (source < limits.min) | (source > limits.max)
    wide = source if source.dtype.kind == "f" and source.itemsize >= 4 else source.astype(np.float32)
    whole = np.trunc(wide)
    # Both bounds are powers of two or 0, so a float holds them exactly.
    lost = ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
    return np.asarray(lost if allows_truncation else lost | (whole != wide))


@cached
def _largest(dtype: np.dtype) -> float:
    if dtype.kind in "iu":
        return float(np.iinfo(dtype).max) + (dtype.kind == "i")
    return float(float_info(native(dtype)).max) if native(dtype) in FLOATS + FLOAT8S else 1.0


def _last_step(dtype: np.dtype) -> float:
    return math.ldexp(float(float_info(native(dtype)).eps), math.floor(math.log2(_largest(dtype))))


def largest_magnitude(floats: np.ndarray) -> float:
    """NaN if there is one. Without their signs, floats are in the order of their bits."""
    signed, unsigned = (np.dtype(f"{floats.dtype.byteorder}{kind}{floats.itemsize}") for kind in "iu")
    if floats.nbytes >= _LEAST_KERNEL_BYTES and floats.flags.forc and floats.dtype.isnative:
        bits = load_largest_magnitude(floats.itemsize)(numpy_address(floats), floats.nbytes, 0)
    else:
        bits = max(int(floats.view(signed).max()), int(floats.view(unsigned).max()) - (1 << 8 * floats.itemsize - 1))
    return float(np.array(bits, unsigned).view(floats.dtype))


def reaches_limit(floats: np.ndarray) -> bool:
    """Whether a value is the largest of its type, infinite or NaN."""
    return not largest_magnitude(floats) < _largest(floats.dtype)


def require_finite_blocks(scale: np.ndarray, format: Format, name: str) -> None:
    """A block with an infinity or a NaN loses all of its other values, and its scale shows it."""
    if format.has_exponent_scales:
        is_finite = scale.view(np.uint8).max() <= 254 - math.floor(math.log2(format.largest))
    else:
        is_finite = math.isfinite(largest_magnitude(scale))
    if not is_finite:
        raise ValueError(
            f"{name} has a value that is infinite, NaN or too large for float32, and would ruin its whole block: "
            "expected finite weights"
        )
