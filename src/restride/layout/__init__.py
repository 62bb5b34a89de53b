"""CuTe's layouts and their algebra. Each operation keeps the law in its docstring, or raises `ValueError`."""

from restride.layout.algebra import (
    coalesce,
    complement,
    composition,
    cosize,
    left_inverse,
    logical_divide,
    logical_product,
    right_inverse,
    size,
    zipped_divide,
)
from restride.layout.core import Layout

__all__ = [
    "Layout",
    "coalesce",
    "complement",
    "composition",
    "cosize",
    "left_inverse",
    "logical_divide",
    "logical_product",
    "right_inverse",
    "size",
    "zipped_divide",
]
