"""Every dtype is a NumPy dtype here. ml_dtypes supplies bfloat16 and the float8s."""

import contextlib
import sys
from typing import Any

import numpy as np

from restride.caches import cached
from restride.dtype_names import dtype_named

# torch's spellings, which NumPy lacks or, for float and int, reads as 64 bits.
_AMBIGUOUS_NAMES = {"float": "float32 or float64", "int": "int32 or int64"}


def to_dtype(given: Any, name: str = "dtype") -> np.dtype:
    """The dtype for a name, a NumPy dtype or a torch dtype."""
    torch = sys.modules.get("torch")
    if torch and isinstance(given, torch.dtype):
        return from_torch(given)
    spellings = [given]
    if isinstance(given, str):
        tidy = given.strip().lower().removeprefix("torch.").removeprefix("numpy.").removeprefix("np.")
        if tidy in _AMBIGUOUS_NAMES:
            raise TypeError(f"{name}={given!r} differs between NumPy and torch: write {_AMBIGUOUS_NAMES[tidy]}")
        spellings = [given.strip(), tidy]
    for spelling in spellings:
        try:
            return dtype_named(spelling) if type(spelling) is str else np.dtype(spelling)
        except (TypeError, ValueError, SyntaxError):
            continue
    raise TypeError(f"{name}={given!r} is not a dtype: expected a name such as 'float32', or a NumPy or torch dtype")


def require_plain_bits(dtype: np.dtype, name: str) -> None:
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(f"{name} has dtype {dtype}, which holds references: expected a dtype of fixed-size plain data")


@cached
def from_torch(dtype: Any) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError):
        if (known := dtype_named(name)).itemsize == dtype.itemsize:
            return known
    return np.dtype([(name, f"V{dtype.itemsize}")])


@cached
def to_torch(dtype: np.dtype) -> Any:
    torch = sys.modules["torch"]
    found = getattr(torch, dtype.names[0] if dtype.names else dtype.name, None)
    if not isinstance(found, torch.dtype) or from_torch(found) != dtype:
        raise TypeError(f"dtype={dtype} has no torch equivalent, and the result of a torch tensor is a torch tensor")
    return found


def has_gaps(dtype: np.dtype) -> bool:
    return dtype.names is not None and field_ranges(dtype) != [range(dtype.itemsize)]


def field_ranges(dtype: np.dtype) -> list[range]:
    """The bytes of an element that its fields cover. In a view such as `array[["x", "z"]]`, field y lies in a gap."""
    if dtype.subdtype and len(inner := field_ranges(dtype.base)) and inner != [range(dtype.base.itemsize)]:
        parts = [(start, inner) for start in range(0, dtype.itemsize, dtype.base.itemsize)]
    elif dtype.fields:
        parts = [(field[1], field_ranges(field[0])) for field in dtype.fields.values()]
    else:
        return [range(dtype.itemsize)]
    merged: list[range] = []
    for start, stop in sorted((base + part.start, base + part.stop) for base, ranges in parts for part in ranges):
        if merged and start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
        else:
            merged.append(range(start, stop))
    return merged
