"""The opening of a .safetensors file: a length, then JSON that places the tensors' bytes without gaps.

The safetensors library maps the whole file to read this, and of two entries with one name it silently keeps the last.
"""

import json
import math
import re
from collections import Counter
from typing import Any, BinaryIO

from restride.files.framing import read_header_bytes, require_remaining
from restride.files.type_names import PACKED_BITS, SAFETENSORS_DTYPES

Header = dict[str, Any]

METADATA = "__metadata__"
# The size of the header's length, and the alignment of the data.
_LENGTH_BYTES = 8
# The safetensors library's own limit.
_MAX_HEADER_BYTES = 100_000_000
# Only a number of this many digits can be too large for a double.
_LONG_NUMBER, _DIGITS_AS_ZEROS = b"0" * 309, bytes.maketrans(b"123456789", b"0" * 9)
# The first number in a name counts its bits. BOOL has 8.
BITS = {name: int(re.findall(r"\d+|$", name)[0] or 8) for name in SAFETENSORS_DTYPES} | PACKED_BITS


def read_header(file: BinaryIO) -> tuple[Header, list[str]]:
    """The checked header, and its tensors' names in the order of their data."""
    stored = read_header_bytes(file, _LENGTH_BYTES, _MAX_HEADER_BYTES)
    try:
        header = json.loads(
            text := stored.decode(),
            object_pairs_hook=_without_duplicates,
            parse_int=_within_a_double if _LONG_NUMBER in stored.translate(_DIGITS_AS_ZEROS) else int,
            parse_float=_finite,
            parse_constant=_finite,
        )
        names, nbytes = _check(header)
        # Python reads half a surrogate pair, which JSON does not allow. Writing refuses it.
        if "\\u" in text:
            encode_header(header)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file.name} has a damaged header: {error!s:.300}") from None
    require_remaining(file, nbytes)
    return header, names


def encode_header(header: Header) -> bytes:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _within_a_double(digits: str) -> int:
    """The safetensors library refuses a larger number, even under a key that it ignores."""
    if math.isinf(float(digits)):
        raise ValueError(f"a number of {len(digits)} digits is out of range")
    return int(digits)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"the number {text:.20} is out of range for JSON")
    return number


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Header:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r:.100} is a duplicate name, so one of its values would be lost")
    return entries


def _check(header: object) -> tuple[list[str], int]:
    if not isinstance(header, dict):
        raise ValueError("expected a JSON object")
    metadata = {} if header.get(METADATA) is None else header[METADATA]
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError(f"{METADATA} is not a map of strings")
    spans = {name: _span(name, entry) for name, entry in header.items() if name != METADATA}
    names, covered = sorted(spans, key=spans.__getitem__), 0
    for name in names:
        start, end = spans[name]
        if start > covered:
            raise ValueError(f"it does not describe the {start - covered} bytes before tensor {name!r:.100}")
        if start < covered:
            raise ValueError(f"tensor {name!r:.100} overlaps another")
        covered = end
    return names, covered


def _span(name: str, entry: object) -> tuple[int, int]:
    fields: Any = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    is_valid = type(dtype) is str and type(shape) is list and type(offsets) is list and len(offsets) == 2
    for number in shape + offsets if is_valid else ():
        is_valid = is_valid and type(number) is int and 0 <= number < 1 << 64
    if not is_valid:
        raise ValueError(f"tensor {name!r:.100} lacks a valid dtype, shape or data_offsets")
    if dtype not in BITS:
        raise ValueError(f"tensor {name!r:.100} has the unknown dtype {dtype!r:.20}")
    start, end = offsets
    if math.prod(shape) * BITS[dtype] != 8 * (end - start):
        raise ValueError(f"tensor {name!r:.100} has {end - start} bytes, which do not fit {dtype} of shape {shape}")
    return start, end
