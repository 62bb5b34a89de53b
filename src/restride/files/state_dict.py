"""What `torch.save` writes, read without torch: a pickle, and the storages of which its tensors are views.

Since torch 1.6 they are the members of a zip archive that is not compressed. Before, they followed one another.
"""

import io
import math
import os
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from restride.arrays.operand import MAX_RANK
from restride.caches import OnDemand, cached
from restride.dtype_names import dtype_named
from restride.files.checkpoint import Entry
from restride.files.framing import TORCH_OPENING, require_opening
from restride.files.lazy import InputFile, Lazy
from restride.files.pickles import PERSISTENT, Call, Name, unpickle
from restride.files.safetensors_header import METADATA, Header
from restride.files.strided import span_of, strided
from restride.files.type_names import SAFETENSORS_DTYPES, safetensors_name

ZIP_OPENING = b"PK\x03\x04"
DTYPES = OnDemand({f"torch.{name}": name for name in (*SAFETENSORS_DTYPES.names.values(), "complex128")}, dtype_named)
_STORAGES = {
    f"torch.{kind}Storage": f"torch.{dtype}"
    for kind, dtype in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Bool": "bool",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
        "storage.Untyped": "uint8",
    }.items()
}
_VIEWS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))
_PARAMETERS = "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
_TENSORS = *_VIEWS, *_PARAMETERS, _WITH_ATTRIBUTES
_PLAIN = "torch.Size", "torch.device", "builtins.set", "builtins.complex", "builtins.bytearray", "_codecs.encode"
ALLOWED = frozenset([*DTYPES, *_STORAGES, *_TENSORS, *_PLAIN, "torch.Tensor", "torch.nn.parameter.Parameter"])

# A pickle of a million tensors.
_MAX_PICKLE_BYTES = 256 << 20
# A pickle of one tensor. In a distributed checkpoint, all chunks of one shape have the same.
_CHUNK_PICKLE_BYTES = 512
_MAX_DEPTH = 64
# A pickle can refer to one object many times, and so describe far more than its size. This is how much more may be
# named and listed, in characters for each of its bytes. An object counts as `_OBJECT_COST` characters.
_MAX_GROWTH, _LEAST_BUDGET, _OBJECT_COST = 100, 1 << 20, 10
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class StateDict(NamedTuple):
    """Nested keys are joined by dots. Names for one view of one storage, such as tied weights, have one tensor."""

    tensors: dict[str, Lazy]
    values: dict[str, Any]


def torch_header() -> Header:
    """transformers asks a .safetensors file which library's layout its tensors have."""
    return {METADATA: {"format": "pt"}}


def entries_of(tensors: dict[str, Lazy], shard: str) -> dict[str, Entry]:
    return {name: Entry(each, shard, {"dtype": safetensors_name(each.dtype)}) for name, each in tensors.items()}


def read(path: Path) -> StateDict:
    require_opening(path, TORCH_OPENING, "a file of torch.save")
    with open(path, "rb") as file, refusing(path):
        return read_part(file, range(os.fstat(file.fileno()).st_size), "", path.stem)


@contextmanager
def refusing(what: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what} cannot be read: {error}") from None


def read_part(file: BinaryIO, part: range, prefix: str, sole_name: str) -> StateDict:
    """Read the bytes `part` of a file. The names start with `prefix`, or what has no keys is called `sole_name`."""
    window = _Window(file, part)
    is_zip = window.read(len(ZIP_OPENING)) == ZIP_OPENING
    window.seek(0)
    root, length, locate = _read_archive(window) if is_zip else _read_sequence(window)
    flattener = _Flattener(InputFile.of(file.name, os.fstat(file.fileno())), part, locate, length)
    flattener.add(prefix, root, 0)
    tensors, values = ({name or sole_name: each for name, each in found.items()} for found in flattener.found)
    return StateDict(tensors, values)


class _Window:
    """A part of a file, as a file. No length in a damaged one makes it allocate more than is there."""

    def __init__(self, file: BinaryIO, part: range) -> None:
        self.file, self.part = file, part
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: len(self.part)}[whence]
        return self.file.seek(self.part.start + min(max(offset, 0), len(self.part))) - self.part.start

    def tell(self) -> int:
        return self.file.tell() - self.part.start

    def read(self, size: int = -1) -> bytes:
        return self.file.read(self._available(size))

    def readline(self) -> bytes:
        return self.file.readline(self._available(-1))

    def _available(self, size: int) -> int:
        return min(len(self.part) - self.tell(), _MAX_PICKLE_BYTES, size if size >= 0 else _MAX_PICKLE_BYTES)


# Gives the bytes of the window that hold the storage with a key.
_Locate = Callable[[str], range]


def _read_archive(window: Any) -> tuple[Any, int, _Locate]:
    try:
        with zipfile.ZipFile(window) as archive:
            # All members are in one folder, of any name.
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
        raise ValueError(f"it is a zip archive that is truncated or damaged: {error!s:.100}") from None
    if "data.pkl" not in members or "constants.pkl" in members:
        kind = "TorchScript" if "constants.pkl" in members else "another kind, such as an .npz file"
        raise ValueError(f"it is a zip archive of {kind}: expected a state dict from torch.save")
    locate = partial(_locate_member, window, members)

    def contents(name: str) -> bytes:
        if len(span := locate(name)) > _MAX_PICKLE_BYTES:
            raise ValueError(f"its {name} has {len(span) >> 20} MB: expected at most {_MAX_PICKLE_BYTES >> 20}")
        window.seek(span.start)
        return bytes(window.read(len(span)))

    if "byteorder" in members and contents("byteorder") != b"little":
        raise ValueError("it was saved on a big-endian machine: load it with torch, and save it again")
    pickled = contents("data.pkl")
    root = _unpickled_once(pickled) if len(pickled) <= _CHUNK_PICKLE_BYTES else _unpickled(pickled)
    return root, len(pickled), lambda key: locate(f"data/{key}")


def _unpickled(pickled: bytes) -> Any:
    return unpickle(io.BytesIO(pickled), ALLOWED)


_unpickled_once = cached(_unpickled)


def _locate_member(window: _Window, members: dict[str, zipfile.ZipInfo], name: str) -> range:
    if (info := members.get(name)) is None:
        raise ValueError(f"it is damaged: it lacks {name!r:.100}")
    if info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
        raise ValueError("it has been compressed or encrypted: expected the archive as torch.save wrote it")
    window.seek(info.header_offset)
    opening, *lengths = _LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
    start = window.tell() + sum(lengths)
    if opening != ZIP_OPENING or start + info.file_size > len(window.part):
        raise ValueError(f"it is truncated or damaged: {name!r:.100} is not where the archive says")
    return range(start, start + info.file_size)


def _read_sequence(window: _Window) -> tuple[Any, int, _Locate]:
    """Pickles of a magic number, a version, the system, the object and the storages' keys. Then each storage."""
    system = [unpickle(window, ()) for _ in range(3)][-1]
    if not isinstance(system, dict) or system.get("little_endian") is not True:
        raise ValueError("it is damaged, or was saved on a big-endian machine")
    persistent: list[Call] = []
    root, keys = unpickle(window, ALLOWED, persistent), unpickle(window, ())
    dtypes, spans, length = dict(map(_storage, persistent)), {}, window.tell()
    for key in keys if isinstance(keys, list) else [None]:
        if not isinstance(key, str) or key not in dtypes:
            raise ValueError("it is damaged: it lists a storage that no tensor has")
        count = int.from_bytes(field := window.read(8), "little")
        spans[key] = range(window.tell(), window.tell() + count * dtypes[key].itemsize)
        if len(field) < 8 or window.seek(spans[key].stop) != spans[key].stop:
            raise ValueError("it is truncated: it holds less data than its pickle describes")
    if window.tell() < len(window.part):
        raise ValueError("it has trailing bytes, which would be lost: expected nothing after the storages")
    return root, length, lambda key: spans.get(key, range(0))


def _storage(reference: object) -> tuple[str, np.dtype]:
    match reference:
        case Call(name, (("storage", Name(kind), str(key), _, _, *view),)) if name == PERSISTENT:
            if kind in _STORAGES and view in ([], [None]):
                return key, DTYPES[_STORAGES[kind]]
    raise ValueError("it is damaged, or is from a torch before 0.4: a tensor has no valid storage")


def integers(given: object) -> tuple[int, ...]:
    """A shape, strides or offsets."""
    match given:
        case Call("torch.Size", (inner,)):
            given = inner
    if not isinstance(given, tuple | list) or not all(type(each) is int and 0 <= each < 1 << 63 for each in given):
        raise ValueError("it is damaged: a tensor has an invalid shape, stride or offset")
    if len(given) > MAX_RANK:
        raise ValueError(f"a tensor has {len(given)} dims: expected at most {MAX_RANK}")
    return tuple(given)


class _Flattener:
    def __init__(self, file: InputFile, part: range, locate: _Locate, pickle_bytes: int) -> None:
        self.file, self.part, self.locate = file, part, locate
        self.budget = _LEAST_BUDGET + _MAX_GROWTH * pickle_bytes
        self.found = StateDict({}, {})
        self.views: dict[tuple[object, ...], Lazy] = {}

    def add(self, name: str, item: Any, depth: int) -> None:
        self._spend(len(name), depth)
        is_branch = isinstance(item, dict) or (isinstance(item, list | tuple) and self._has_tensor(item, depth))
        if is_branch and (item or not depth):
            for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
                part = self._key(key, depth)
                self.add(f"{name}.{part}" if name else part, inner, depth + 1)
        elif name in self.found.tensors or name in self.found.values:
            raise ValueError(f"two things would be named {name!r:.200}, so one would be lost: expected distinct names")
        elif _is_tensor(item):
            self.found.tensors[name] = self._tensor(name, item)
        else:
            self.found.values[name] = self._plain(item, depth)

    def _spend(self, characters: int, depth: int) -> None:
        self.budget -= _OBJECT_COST + characters
        if depth > _MAX_DEPTH:
            raise ValueError(f"it contains itself, or is nested too deeply: expected at most {_MAX_DEPTH} levels")
        if self.budget < 0:
            raise ValueError(f"it repeats its objects too often: expected at most {_MAX_GROWTH} times its own size")

    def _has_tensor(self, item: object, depth: int) -> bool:
        self._spend(0, depth)
        inside = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
        return _is_tensor(item) or any(self._has_tensor(inner, depth + 1) for inner in inside)

    def _key(self, key: object, depth: int) -> str:
        return str(self._plain(key, depth))

    def _plain(self, item: object, depth: int) -> Any:
        """The item in JSON's types. What JSON lacks is spelled out, such as {"torch.device": ["cpu"]} or "inf"."""
        self._spend(len(item) if isinstance(item, str | bytes | bytearray) else 0, depth)
        match item:
            case Name(text):
                return text
            case Call(name, arguments) if name in _PLAIN:
                return {name: self._plain(arguments, depth + 1)}
            case Call():
                raise ValueError("it holds a bare storage, or a tensor in a set or a key: expected a state dict")
            case dict():
                return {self._key(key, depth + 1): self._plain(inner, depth + 1) for key, inner in item.items()}
            case list() | tuple():
                return [self._plain(inner, depth + 1) for inner in item]
            case bytes() | bytearray():
                return {"bytes": item.hex()}
            case float() if not math.isfinite(item):
                return str(item)
            case int() if abs(item) >> 1024:
                raise ValueError("it holds an integer of over 1024 bits: expected a smaller one")
        return item

    def _tensor(self, name: str, item: Any) -> Lazy:
        for _ in range(_MAX_DEPTH):
            match item:
                case Call(function, (data, *_)) if function in _PARAMETERS:
                    item = data
                case Call(function, (Name(inner), _, tuple(arguments), _)) if function == _WITH_ATTRIBUTES:
                    item = Call(inner, arguments)
                case Call(function, (storage, start, shape, strides, *rest)) if function in _VIEWS:
                    key, dtype = _storage(storage)
                    flags = rest[2:]
                    match flags:
                        case [Name(text), *flags] if text in DTYPES:
                            dtype = DTYPES[text]
                    if any(flags):
                        raise ValueError(
                            f"tensor {name!r:.200} is a conjugated or negated view: expected it to be saved after "
                            "resolve_conj() and resolve_neg()"
                        )
                    view = key, integers([start])[0], integers(shape), integers(strides), dtype
                    if view not in self.views:
                        self.views[view] = self._view(name, *view)
                    return self.views[view]
        raise ValueError(f"it is damaged: {name!r:.200} is not a valid tensor")

    def _view(self, name: str, key: str, start: int, shape: Any, strides: Any, dtype: np.dtype) -> Lazy:
        storage, span = self.locate(key), span_of(shape, strides)
        is_valid = len(shape) == len(strides) and math.prod(filter(None, shape)) * dtype.itemsize < 1 << 63
        if not is_valid or (span and (start + span) * dtype.itemsize > len(storage)):
            raise ValueError(f"it is damaged: tensor {name!r:.200} does not fit its storage")
        return strided(self.file, self.part.start + storage.start + start * dtype.itemsize, shape, strides, dtype)


def _is_tensor(item: object) -> bool:
    return isinstance(item, Call) and item.name in _TENSORS
