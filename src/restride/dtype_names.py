"""Dtypes by name. ml_dtypes, which supplies bfloat16 and the float8s, takes half a second to import.

So it is imported only when one of its types is asked for. To recognise one needs only its name.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.caches import Cache, cached
from restride.locks import import_late

# Every name in ml_dtypes has this form, and none of NumPy's own does.
_ML_DTYPES_NAME = re.compile(r"bfloat16|float[468]_e\dm\d\w*|u?int[124]|b?complex32")
# NumPy takes several microseconds to work out a dtype's name.
NAMES = Cache(lambda dtype: dtype.name)


@cached
def dtype_named(name: str) -> np.dtype:
    """`np.dtype(name)`, which also knows the types of ml_dtypes."""
    if _ML_DTYPES_NAME.fullmatch(name):
        import_late("ml_dtypes")
    return np.dtype(name)


@cached
def float_info(dtype: np.dtype) -> Any:
    """`np.finfo`, which also knows the types of ml_dtypes."""
    return (import_late("ml_dtypes") if _ML_DTYPES_NAME.fullmatch(dtype.name) else np).finfo(dtype)


class DTypes(Sequence[np.dtype]):
    """Some dtypes in native byte order. Testing for one imports nothing."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and dtype.isnative and NAMES[dtype] in self.names

    def __getitem__(self, position: Any) -> Any:
        return DTypes(*self.names[position]) if isinstance(position, slice) else dtype_named(self.names[position])

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, others: "DTypes") -> "DTypes":
        return DTypes(*self.names, *others.names)
