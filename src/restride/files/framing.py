"""Recognising a file, and checking that it holds just what its header describes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from numpy.lib.format import MAGIC_PREFIX

NPY_OPENING = re.escape(MAGIC_PREFIX)
# A header's length, which is far below 2^32, and the start of its JSON.
SAFETENSORS_OPENING = rb".{4}\0{4}[{ \t\r\n]"
# A zip archive, or the pickled magic number with which torch.save began before release 1.6.
TORCH_OPENING = rb"PK\x03\x04|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
# The files of the ranks in a folder of torch.distributed.checkpoint, from its own writer and from Hugging Face's.
DISTRIBUTED_FILES = "*.distcp"
SAFETENSORS_SHARDS = "shard-*-model-*-of-*.safetensors"
_OPENING_BYTES = 4096
# The endings by which programs tell a file's format. A result in another format must not be given one.
_FORMAT_SUFFIX = re.compile(
    r"""\.(npy|npz|safetensors|sft|pt|pth|pt2|pte|ckpt|bin|pkl|pickle|joblib|gguf|ggml|onnx|ort|pb|tflite|keras|mlmodel
    |mlpackage|engine|msgpack|flax|distcp|nemo|pdparams|h5|hdf|hdf5|he5|h5ad|nc|nc4|netcdf|zarr|n5|mat|fits|raw|nii|nrrd
    |mha|mhd|mrc|dcm|vtk|vti|tif|tiff|png|jpg|jpeg|bmp|gif|webp|exr|wav|mp4|csv|tsv|txt|json|jsonl|yaml|xlsx|parquet
    |arrow|feather|zip|tar|gz|tgz|bz2|xz|zst|lz4|7z|b2nd)[.\s]*$""",
    re.IGNORECASE | re.VERBOSE,
)
# How the files begin that are most often mistaken for ours.
_FOREIGN = {
    MAGIC_PREFIX: "a .npy file",
    b"\x80": "a pickle",
    b"PK\x03\x04": "a zip archive, such as an .npz file or a pickled torch checkpoint",
    b"version https://git-lfs": "a Git LFS pointer, without the data",
}


def format_suffix(path: str | Path) -> str | None:
    """The ending of a name, in lower case, if it stands for a format."""
    found = _FORMAT_SUFFIX.search(Path(path).name)
    return f".{found[1].lower()}" if found else None


def opening_of(path: str | Path) -> bytes:
    """The first bytes, which tell a file's format."""
    if not os.path.isfile(path):
        problem = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise ValueError(f"{path} {problem}: expected a file or a folder of tensors")
    with open(path, "rb") as file:
        return file.read(_OPENING_BYTES)


def unknown_format(path: str | Path, opening: bytes, expected: str) -> ValueError:
    known = (kind for prefix, kind in _FOREIGN.items() if opening.startswith(prefix))
    found = next(known, "empty or truncated" if len(opening) < 9 else "of another format")
    return ValueError(f"{path} is {found}: expected {expected}")


def require_opening(path: Path, pattern: bytes, expected: str) -> None:
    if not re.match(pattern, opening := opening_of(path), re.DOTALL):
        raise unknown_format(path, opening, expected)


def require_named_for(suffix: str, source: str, destinations: Sequence[str]) -> None:
    for path in destinations:
        # A file that already has a misleading name may keep it.
        if format_suffix(path) not in (None, suffix) and not (os.path.exists(path) and os.path.samefile(source, path)):
            raise ValueError(f"{path} is named for another format: the result of {source} is a {suffix} file")


def read_header_bytes(file: BinaryIO, width: int, limit: int) -> bytes:
    """The header that follows its own length, a little-endian integer of `width` bytes."""
    field = file.read(width)
    length = int.from_bytes(field, "little")
    if len(field) < width or length > _remaining(file):
        raise ValueError(f"{file.name} is truncated or damaged: it ends inside its header")
    if length > limit:
        raise ValueError(f"{file.name} has a header of {length} bytes: expected at most {limit}")
    return file.read(length)


def require_remaining(file: BinaryIO, described: int) -> None:
    surplus = _remaining(file) - described
    if surplus < 0:
        raise ValueError(f"{file.name} is truncated: it holds less data than its header describes")
    if surplus > 0:
        raise ValueError(
            f"{file.name} has {surplus} trailing bytes that its header does not describe, and that would be lost: "
            "expected nothing after the data, such as a second array"
        )


def _remaining(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size - file.tell()
