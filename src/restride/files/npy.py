"""NumPy's .npy files: a version, a length, a header that is a Python literal, then one array.

NumPy's public functions for a header alone stop at version 2.0, and its others map or load the whole array.
"""

import ast
import io
import math
import os
import re
import tokenize
import warnings
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from numpy.lib import format as numpy_format

from restride.dtype_names import dtype_named
from restride.files.framing import read_header_bytes, require_remaining
from restride.files.lazy import InputFile, Lazy, Permuted, Stored
from restride.files.writer import Contents

# For each version, the bytes of the header's length and the header's encoding.
_VERSIONS = {b"\1\0": (2, "latin1"), b"\2\0": (4, "latin1"), b"\3\0": (4, "utf8")}
# Room for about 200,000 fields. Parsing a literal takes some hundred times its size in memory.
_MAX_HEADER_BYTES = 4 << 20
# NumPy saves float8_e5m2 as '<f1', which it cannot load.
_E5M2 = re.compile(r"[<>|=]?f1")


def read(file: BinaryIO) -> Lazy:
    shape, fortran_order, dtype = _read_header(file)
    if dtype.hasobject:
        raise ValueError(f"{file.name} holds pickled Python objects: expected an array of plain data")
    require_remaining(file, math.prod(shape) * dtype.itemsize)
    input = InputFile.of(file.name, os.fstat(file.fileno()))
    if fortran_order and shape:
        return Permuted(Stored(input, file.tell(), shape[::-1], dtype), range(len(shape))[::-1])
    return Stored(input, file.tell(), shape, dtype)


def contents(array: Lazy) -> Contents:
    return Contents(_header(array.shape, np.dtype("V1") if array.dtype.name == "float8_e5m2" else array.dtype), [array])


def _read_header(file: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype]:
    version = file.read(numpy_format.MAGIC_LEN).removeprefix(numpy_format.MAGIC_PREFIX)
    if version not in _VERSIONS:
        raise ValueError(f"{file.name} is truncated, or of an unknown .npy version: expected 1.0, 2.0 or 3.0")
    width, encoding = _VERSIONS[version]
    stored = read_header_bytes(file, width, _MAX_HEADER_BYTES)
    try:
        text, is_float8 = _with_loadable_types(stored.decode(encoding))
        # With escapes in its field names, a header of any version is one of version 2.0.
        escaped = text.encode("latin1", "backslashreplace")
        framed = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        # NumPy warns that a file from Python 2 should be saved again, which converting it does.
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = numpy_format.read_array_header_2_0(framed, len(escaped))
        # NumPy checks the shape of this view, which takes no memory. A type such as (3,)f4 adds its own dims.
        shape = np.broadcast_to(False, shape + dtype.shape).shape
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        SyntaxError,
        RecursionError,
        tokenize.TokenError,
    ) as error:
        raise ValueError(f"{file.name} has a damaged header: {error!s:.200}") from None
    return shape, fortran_order, dtype_named("float8_e5m2") if is_float8 else dtype.base


def _with_loadable_types(text: str) -> tuple[str, bool]:
    """The header with plain bytes in place of float8_e5m2, and whether that is the type of the whole array."""
    if not re.search(r"""['"][<>|=]?f1['"]""", text):
        return text, False
    # A header from Python 2 has numbers such as 3L, and no float8.
    with suppress(SyntaxError):
        header = ast.literal_eval(text.strip())
        loadable = _without_float8(header["descr"])
        return repr(header | {"descr": loadable}), loadable == "|V1" != header["descr"]
    return text, False


def _without_float8(described: object) -> object:
    """A type is a string, or a list of fields (name, type) or (name, type, shape). A name may be "f1" too."""
    if isinstance(described, list):
        return [(name, _without_float8(dtype), *shape) for name, dtype, *shape in described]
    return "|V1" if isinstance(described, str) and _E5M2.fullmatch(described) else described


def _header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """The header in the oldest version that can hold it, padded as NumPy does so that an array can grow in place."""
    text = f"{{'descr': {numpy_format.dtype_to_descr(dtype)!r}, 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (numpy_format.GROWTH_AXIS_MAX_DIGITS - len(str(shape[0])) if shape else 0)
    is_short = len(text) + numpy_format.ARRAY_ALIGN < 0xFFFF
    version = b"\3\0" if ord(max(text)) > 0xFF else b"\1\0" if is_short else b"\2\0"
    width, encoding = _VERSIONS[version]
    body = text.encode(encoding)
    body += b" " * (-(numpy_format.MAGIC_LEN + width + len(body) + 1) % numpy_format.ARRAY_ALIGN) + b"\n"
    return numpy_format.MAGIC_PREFIX + version + len(body).to_bytes(width, "little") + body
