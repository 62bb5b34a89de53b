""".safetensors files: a length, a JSON header, then the tensors' bytes without gaps.

The safetensors library vouches for the input. It neither gives offsets nor writes a tensor in parts, so those are here.
"""

import fnmatch
import json
from pathlib import Path
from typing import Any, cast

import ml_dtypes
import numpy as np

from restride.arrays.operand import Description
from restride.files.job import Job, Options
from restride.files.tiles import Move, plain_move
from restride.layout.core import row_major

_METADATA = "__metadata__"
# The size of the header's length, and the alignment of the data.
_WORD = 8

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool),
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def plan(path: Path, options: Options) -> Job:
    if options.cast_to is not None and options.cast_to not in _NAMES:
        raise TypeError(f"--cast {options.cast_to} is not a type that safetensors stores: expected one such as float16")
    header, data_offset = _read_header(path)
    names = sorted((name for name in header if name != _METADATA), key=lambda name: header[name]["data_offsets"])
    chosen = _choose(names, options.matches, path)
    moves = {}
    for name in names:
        entry = header[name]
        start, end = entry["data_offsets"]
        if name in chosen:
            moves[name] = move = _plan_tensor(name, entry, data_offset + start, options)
            entry.update(dtype=_NAMES[move.dtype], shape=list(move.shape))
        else:
            moves[name] = plain_move(data_offset + start, end - start)

    # Wide elements go first, which keeps every tensor aligned after a cast.
    names.sort(key=lambda name: -_DTYPES.get(header[name]["dtype"], _DTYPES["U8"]).itemsize)
    end = 0
    for name in names:
        header[name]["data_offsets"] = [end, end := end + moves[name].nbytes]
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _WORD)
    opening = len(text).to_bytes(_WORD, "little") + text
    return Job(lambda output: output.write_bytes(opening), [moves[name] for name in names], len(chosen))


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise ValueError("reading .safetensors files needs the files extra: pip install 'restride[files]'") from None
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(_WORD), "little")
            return json.loads(file.read(length)), _WORD + length
    except SafetensorError as error:
        raise ValueError(f"{path} is a truncated or damaged .safetensors file: {error!s:.200}") from None


def _choose(names: list[str], matches: tuple[str, ...], path: Path) -> set[str]:
    chosen: set[str] = set()
    for match in matches:
        found = [name for name in names if name == match or fnmatch.fnmatchcase(name, match.strip())]
        if not found:
            near = [name for name in names if fnmatch.fnmatchcase(name.lower(), f"*{match.strip().lower()}*")]
            examples = ", ".join(f"{name!r:.100}" for name in (near or names)[:3]) or "none: it is empty"
            raise ValueError(f"--match {match!r} fits no whole name in {path}, which has tensors such as {examples}")
        chosen.update(found)
    return chosen if matches else set(names)


def _plan_tensor(name: str, entry: dict[str, Any], offset: int, options: Options) -> Move:
    try:
        if entry["dtype"] not in _DTYPES:
            raise TypeError(f"it has dtype {entry['dtype']}: expected one whose elements are whole bytes")
        shape, dtype = tuple(entry["shape"]), _DTYPES[entry["dtype"]]
        strides = cast(tuple[int, ...], row_major(shape, dtype.itemsize).stride)
        return options.move(Description(shape, strides, dtype), offset, "it")
    except (ValueError, TypeError) as error:
        hint = "" if options.matches else "; --match picks the tensors to change"
        raise type(error)(f"tensor {name!r:.200}: {error}{hint}") from None
