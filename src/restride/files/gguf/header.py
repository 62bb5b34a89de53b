"""The header of a GGUF file: its metadata, and the name, shape, type and place of each tensor.

The `gguf` package's reader makes several arrays for each token, which takes seconds for a vocabulary, and it trusts the
header's counts. Here a value is only measured, and is kept as the bytes that the file has.
"""

import math
import os
import struct
from collections.abc import Mapping, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

# Real files have up to 50 MB of header, a million strings, a few hundred keys and a few thousand tensors.
MAX_HEADER_BYTES = 128 << 20
MAX_STRINGS = 1 << 22
MAX_ENTRIES = 1 << 16
MAX_NAME_BYTES = 1 << 10
MAX_ALIGNMENT = 1 << 16
MAX_NESTING = 8
MAX_DIMS = 4

_MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")
_NUMBERS: dict[int, np.dtype] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
# For each type of tensor, such as "q4_k" or "bf16": the values in a block, and its bytes.
BLOCK_SIZES = {kind.name.lower(): sizes for kind, sizes in GGML_QUANT_SIZES.items()}
_TYPE_NAMES = {int(kind): kind.name.lower() for kind in GGML_QUANT_SIZES}


class Field(NamedTuple):
    """A value of the metadata, as the file stores it."""

    kind: int
    encoded: bytes

    @classmethod
    def of(cls, value: bool | int | float | str | list[str] | np.ndarray) -> "Field":
        """llama.cpp reads counts as uint32, other numbers as float32, and arrays of numbers as int32."""
        if isinstance(value, str):
            return cls(GGUFValueType.STRING, _string(value))
        if isinstance(value, list):
            opening = struct.pack("<IQ", GGUFValueType.STRING, len(value))
            return cls(GGUFValueType.ARRAY, opening + b"".join(map(_string, value)))
        if isinstance(value, np.ndarray):
            opening = struct.pack("<IQ", GGUFValueType.INT32, len(value))
            return cls(GGUFValueType.ARRAY, opening + value.astype("<i4").tobytes())
        kind = GGUFValueType["BOOL" if isinstance(value, bool) else "UINT32" if isinstance(value, int) else "FLOAT32"]
        return cls(kind, np.array(value, _NUMBERS[kind]).tobytes())

    @property
    def text(self) -> str | None:
        return self.encoded[8:].decode(errors="replace") if self.kind == GGUFValueType.STRING else None

    @property
    def integer(self) -> int | None:
        """The integer that this is. Of an array, which has one for each layer, the first."""
        kind, data = self
        if kind == GGUFValueType.ARRAY:
            kind, data = int.from_bytes(data[:4], "little"), data[12:20]
        is_integer = kind in _NUMBERS and _NUMBERS[kind].kind in "iu" and data
        return int(np.frombuffer(data, _NUMBERS[kind], 1)[0]) if is_integer else None


Metadata = dict[str, Field]


class TensorInfo(NamedTuple):
    """`shape` counts values, outermost dim first. The file lists the dims the other way round."""

    name: str
    shape: tuple[int, ...]
    type: str

    @property
    def nbytes(self) -> int:
        values, size = BLOCK_SIZES[self.type]
        return math.prod(self.shape) // values * size


def read_header(file: BinaryIO) -> tuple[Metadata, list[tuple[TensorInfo, int]]]:
    """The metadata, and each tensor with its position in the file. The tensors are known to fill the file exactly."""
    reader = _Reader(file)
    _, version = reader.unpack("<II")
    if not reader.data.startswith(_MAGIC):
        raise ValueError(f"{file.name} is of another format: expected a GGUF file")
    if version in (2 << 24, 3 << 24):
        raise ValueError(f"{file.name} is big-endian: expected a little-endian file, which gguf-convert-endian makes")
    if version not in (2, 3):
        raise ValueError(f"{file.name} is of version {version} of GGUF: expected 2 or 3")
    tensor_count, key_count = reader.unpack("<QQ")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise reader.damaged(f"{tensor_count} tensors and {key_count} keys", f"at most {MAX_ENTRIES} of each")
    metadata: Metadata = {}
    for _ in range(key_count):
        if (key := reader.name()) in metadata or not key:
            raise reader.damaged(f"the key {key!r:.100}", "keys that are distinct and not empty")
        metadata[key] = reader.field()
    placed = [reader.tensor() for _ in range(tensor_count)]
    if len({info.name for info, _ in placed}) < len(placed):
        raise reader.damaged("two tensors of one name", "distinct names")
    if not (alignment := alignment_of(metadata)):
        raise reader.damaged(f"a wrong {Keys.General.ALIGNMENT}", f"a power of two up to {MAX_ALIGNMENT}, as uint32")
    start = reader.position + -reader.position % alignment
    end = padded_end = 0
    for info, offset in sorted(placed, key=lambda each: (each[1], each[0].nbytes)):
        if offset != padded_end:
            raise reader.damaged(f"tensor {info.name!r:.100} at offset {offset}", f"it at {padded_end}")
        end = offset + info.nbytes
        padded_end = end + -end % alignment
    if end and reader.file_size < start + end:
        raise ValueError(f"{file.name} is truncated: it holds less data than its header describes")
    if (surplus := reader.file_size - start - padded_end) > 0:
        raise reader.damaged(f"{surplus} trailing bytes that would be lost", "nothing after the last tensor")
    return metadata, [(info, start + offset) for info, offset in placed]


def alignment_of(metadata: Mapping[str, Field]) -> int:
    """0 if it is not valid."""
    field = metadata.get(Keys.General.ALIGNMENT, Field.of(GGUF_DEFAULT_ALIGNMENT))
    alignment = (field.integer or 0) if field.kind == GGUFValueType.UINT32 else 0
    return alignment if alignment.bit_count() == 1 and alignment <= MAX_ALIGNMENT else 0


def encode_header(metadata: Mapping[str, Field], tensors: Sequence[TensorInfo]) -> bytes:
    """For a file in which the header and each tensor are padded to the alignment."""
    parts, offset = [_MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))], 0
    alignment = alignment_of(metadata)
    for key, field in metadata.items():
        parts += [_string(key), struct.pack("<I", field.kind), field.encoded]
    for info in tensors:
        rank, kind = len(info.shape), GGMLQuantizationType[info.type.upper()]
        parts += [_string(info.name), struct.pack(f"<I{rank}QIQ", rank, *reversed(info.shape), kind, offset)]
        offset += info.nbytes + -info.nbytes % alignment
    return b"".join([*parts, bytes(-sum(map(len, parts)) % alignment)])


def _string(text: str) -> bytes:
    encoded = text.encode(errors="surrogateescape")
    return _LENGTH.pack(len(encoded)) + encoded


class _Reader:
    """Walks a header, whose length only the walk can tell. `data` is as much of the file as has been read."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.file_size = file, os.fstat(file.fileno()).st_size
        self.data, self.position = bytearray(), 0
        self.strings = self.arrays = 0

    def damaged(self, found: str, expected: str) -> ValueError:
        return ValueError(f"{self.file.name} is damaged: it has {found}: expected {expected}")

    def skip(self, size: int) -> None:
        self.position += size
        if self.position <= len(self.data):
            return
        if MAX_HEADER_BYTES < self.position <= self.file_size:
            raise self.damaged(f"a header of {self.position} bytes or more", f"at most {MAX_HEADER_BYTES}")
        if self.position <= self.file_size:
            self.data += self.file.read(self.position - len(self.data) + (1 << 20))
        if self.position > len(self.data):
            raise ValueError(f"{self.file.name} is truncated or damaged: it ends inside its header")

    def unpack(self, format: str) -> tuple[int, ...]:
        start = self.position
        self.skip(struct.calcsize(format))
        return struct.unpack_from(format, self.data, start)

    def name(self) -> str:
        (length,) = self.unpack("<Q")
        if length > MAX_NAME_BYTES:
            raise self.damaged(f"a name of {length} bytes", f"at most {MAX_NAME_BYTES}")
        self.skip(length)
        return self.data[self.position - length : self.position].decode(errors="surrogateescape")

    def field(self) -> Field:
        (kind,), start = self.unpack("<I"), self.position
        self._skip_values(kind, 1, 0)
        return Field(kind, bytes(memoryview(self.data)[start : self.position]))

    def _skip_values(self, kind: int, count: int, depth: int) -> None:
        if kind in _NUMBERS:
            self.skip(count * _NUMBERS[kind].itemsize)
        elif kind == GGUFValueType.STRING:
            self._skip_strings(count)
        elif kind != GGUFValueType.ARRAY:
            raise self.damaged(f"a value of type {kind}", f"a type from 0 to {max(GGUFValueType)}")
        else:
            self.arrays += count
            if self.arrays > MAX_ENTRIES or depth == MAX_NESTING:
                raise self.damaged("too many arrays", f"at most {MAX_ENTRIES}, nested at most {MAX_NESTING} deep")
            for _ in range(count):
                inner_kind, length = self.unpack("<IQ")
                self._skip_values(inner_kind, length, depth + 1)

    def _skip_strings(self, count: int) -> None:
        self.strings += count
        if self.strings > MAX_STRINGS:
            raise self.damaged(f"{self.strings} strings or more", f"at most {MAX_STRINGS}")
        length_at, data = _LENGTH.unpack_from, self.data
        while count:
            self.skip(self.unpack("<Q")[0])
            # A vocabulary spends its time in this loop, which goes as far as has been read.
            position, last, count = self.position, len(data) - 8, count - 1
            while count and position <= last:
                position += 8 + length_at(data, position)[0]
                count -= 1
            self.skip(position - self.position)

    def tensor(self) -> tuple[TensorInfo, int]:
        name, (rank,) = self.name(), self.unpack("<I")
        if rank > MAX_DIMS:
            raise self.damaged(f"tensor {name!r:.100} of {rank} dims", f"at most {MAX_DIMS}")
        *dims, kind, offset = self.unpack(f"<{rank}QIQ")
        if kind not in _TYPE_NAMES:
            raise self.damaged(f"tensor {name!r:.100} of type {kind}", "a type that the gguf package knows")
        info = TensorInfo(name, tuple(reversed(dims)), _TYPE_NAMES[kind])
        # A dim of 0 leaves the size of the file no say over the others.
        if math.prod(filter(None, dims)) >= 1 << 60 or (dims or [1])[0] % BLOCK_SIZES[info.type][0]:
            found = f"tensor {name!r:.100} of shape {info.shape} in {info.type}"
            raise self.damaged(found, "rows of whole blocks, and under 2^60 values")
        return info, offset
