"""The names of types in safetensors, which count bits, beside those in NumPy, which count bytes."""

import numpy as np

from restride.arrays.dtypes import to_dtype
from restride.caches import OnDemand, cached
from restride.dtype_names import dtype_named

SAFETENSORS_DTYPES = OnDemand(
    {
        "BOOL": "bool",
        **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "C64": "complex64",
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
    },
    dtype_named,
)
_SAFETENSORS_NAMES = {own: name for name, own in SAFETENSORS_DTYPES.names.items()}
# The types whose elements share bytes have no dtype.
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
# Each could count either bits or bytes.
_AMBIGUOUS = {"i4", "u4", "f4", "i8", "u8", "f8"}


@cached
def safetensors_name(dtype: np.dtype) -> str | None:
    return _SAFETENSORS_NAMES.get(dtype.name) if dtype.isnative else None


def parse_type(given: str, option: str, suffix: str) -> np.dtype:
    """The dtype that an option names for a file whose format is `suffix`."""
    name = given.strip()
    if name == "f4" or (name in ("i8", "u8") and suffix == ".npy"):
        return np.dtype(name)
    if name.upper() in PACKED_BITS:
        raise TypeError(f"{option} {name} has {PACKED_BITS[name.upper()]} bits: expected whole bytes, as in float32")
    if name == "F8":
        raise TypeError(f"{option} F8 could count bits or bytes: write F8_E4M3, F8_E5M2 or float64")
    return SAFETENSORS_DTYPES[name.upper()] if name.upper() in SAFETENSORS_DTYPES else to_dtype(given, option)


def is_doubtful(given: str, suffix: str) -> bool:
    """Whether a name has two readings, and the letter case of the other format: I8 for .npy, or i8 for safetensors."""
    return given.strip().lower() in _AMBIGUOUS and given.islower() != (suffix == ".npy")
