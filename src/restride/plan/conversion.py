"""Which casts exist."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from restride.caches import cached
from restride.dtype_names import DTypes, dtype_named

FLOATS = DTypes("float16", "bfloat16", "float32", "float64")
FLOAT8S = DTypes("float8_e4m3fn", "float8_e5m2")
# The complex type for each type of real part. Only recent versions of ml_dtypes have complex32.
_COMPLEX = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}
_PARTS = {whole: np.dtype(part) for part, whole in _COMPLEX.items()}
# For each type of ml_dtypes, the smallest of NumPy's own that holds all its values.
_HOLDERS = {"bfloat16": "float32", **dict.fromkeys(FLOAT8S.names, "float16"), "complex32": "complex64"}


class Conversion(NamedTuple):
    """What happens to each element between the load and the store."""

    source: np.dtype
    destination: np.dtype
    affine: bool = False
    # Whether the scales and biases lie in the device's memory, and do not come from the host with the launch.
    table_on_device: bool = False

    @property
    def working_dtype(self) -> np.dtype:
        """The type in which `x * scale + bias` is computed: float32, if that holds every value of both sides."""
        is_wide = any(
            side.itemsize == 8 or (side.itemsize == 4 and side.kind in "iu") for side in (self.source, self.destination)
        )
        return np.dtype(np.float64 if is_wide else np.float32)

    def __str__(self) -> str:
        return f"{self.source} to {self.destination}" + (", with scale and bias" if self.affine else "")


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def part_of(dtype: np.dtype) -> np.dtype | None:
    """The type of each half of a complex number, in its byte order."""
    part = _PARTS.get(dtype.name)
    return part if part is None or dtype.isnative else part.newbyteorder()


@cached
def find_conversion(source: np.dtype, destination: np.dtype, affine: bool = False) -> Conversion | None:
    """The conversion between two dtypes, or None if the bits move unchanged.

    It may be narrower than the dtypes: the halves of a complex number are cast separately.
    """
    if affine and not (_is_real(source) and _is_real(destination) and destination.kind != "b"):
        raise TypeError(
            f"scale and bias cannot take {source} to {destination}: expected real numbers, and a floating or integer "
            "result (pass dtype= to choose it)"
        )
    if not affine and source == destination:
        return None
    source_part, destination_part = part_of(source), part_of(destination)
    if _is_real(source) and (_is_real(destination) or destination_part is not None):
        return Conversion(source, destination, affine)
    if source_part is not None and destination_part is not None:
        return Conversion(source_part, destination_part)
    part = {"m": 8, "M": 8, "U": 4}.get(source.kind)
    if part and native(source) == native(destination):
        return Conversion(np.dtype(f"{source.byteorder}u{part}"), np.dtype(f"{destination.byteorder}u{part}"))
    raise TypeError(
        f"cannot cast {source} to {destination}: casts run between bool, the integers, float8_e4m3fn, float8_e5m2, "
        "float16, bfloat16, float32 and float64, from any of those or a complex type to a complex one, and between "
        "byte orders"
    )


def _is_real(dtype: np.dtype) -> bool:
    return _is_number(dtype) or native(dtype) in FLOAT8S


def _is_number(dtype: np.dtype) -> bool:
    return (issubclass(dtype.type, (np.bool, np.integer)) and dtype.kind != "m") or native(dtype) in FLOATS


def promote(dtypes: Iterable[np.dtype], are_tensors: bool) -> np.dtype:
    """The dtype of a result that joins arrays of `dtypes`: torch's if all are torch tensors, and otherwise NumPy's."""
    distinct = list(dict.fromkeys(dtypes))
    if len(distinct) > 1:
        distinct = list(dict.fromkeys(map(native, distinct)))
    if len(distinct) == 1:
        return distinct[0]
    return functools.reduce(_promote_as_torch, distinct) if are_tensors else _promote_as_numpy(distinct)


def _promote_as_numpy(dtypes: list[np.dtype]) -> np.dtype:
    """The types of ml_dtypes are widened first, because its rules lose values: int8 and a float8 give the float8."""
    if not all(_is_real(dtype) or dtype.name in _PARTS for dtype in dtypes):
        raise _no_common_dtype(*dtypes)
    # bfloat16 holds every value of a one-byte type.
    if [dtype.name for dtype in dtypes if dtype.itemsize > 1] == ["bfloat16"]:
        return dtype_named("bfloat16")
    # All at once, because the rule is not associative: int8, uint8 and float16 give float16, but in pairs float32.
    return np.result_type(*(_HOLDERS.get(dtype.name, dtype) for dtype in dtypes))


def _promote_as_torch(first: np.dtype, second: np.dtype) -> np.dtype:
    """Complex outranks floating, which outranks any integer."""
    if first == second:
        return first
    parts = _PARTS.get(first.name, first), _PARTS.get(second.name, second)
    if parts != (first, second) and all(map(_is_number, parts)):
        return dtype_named(_COMPLEX[_promote_as_torch(*parts).name])
    floats = [dtype for dtype in (first, second) if dtype in FLOATS]
    if len(floats) == 2:
        return np.dtype(np.float64 if np.float64 in floats else np.float32)
    if _is_number(first) and _is_number(second):
        promoted = floats[0] if floats else np.promote_types(first, second)
        if floats or promoted.kind != "f":
            return promoted
    raise _no_common_dtype(first, second)


def _no_common_dtype(*dtypes: np.dtype) -> TypeError:
    return TypeError(f"no dtype holds {' and '.join(map(str, dtypes))}: pass dtype=, or arrays of one dtype")
