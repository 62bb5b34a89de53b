"""What HDF5 and zarr keep beside an array's values, and how a pattern or a cast changes it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from restride.files.checkpoint import Entry
from restride.plan.pattern import ELLIPSIS, parse_pattern

# By the CF conventions, which xarray follows, elements that equal one of these attributes are missing.
MASK = "_FillValue"
MISSING_MARKS = (MASK, "missing_value")
_KEY = "array_info"


class Compression(NamedTuple):
    """`name` is "gzip", "zstd", "blosc", "lzf" or "none", or that of a codec which only its own format can keep."""

    name: str = "none"
    level: int | None = None
    is_shuffled: bool = False
    # The compressor within blosc.
    inner: str = "lz4"


class ArrayInfo(NamedTuple):
    # Its path in the source.
    origin: str = ""
    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None
    dim_names: tuple[str | None, ...] | None = None
    # For each dim, the source's dim that it is, or None if a pattern made it.
    source_dims: tuple[int | None, ...] = ()
    # What a chunk that was never written holds.
    fill: np.ndarray | None = None
    attributes: Mapping[str, Any] = {}
    compression: Compression = Compression()
    has_checksum: bool = False
    # Whether it gives the positions along a dim of other arrays.
    is_coordinate: bool = False

    @property
    def header(self) -> dict[str, "ArrayInfo"]:
        return {_KEY: self}

    @property
    def is_rearranged(self) -> bool:
        return self.source_dims != tuple(range(len(self.source_dims)))


def info_of(entry: Entry) -> ArrayInfo | None:
    """None for the array of a .npy file."""
    return entry.header.get(_KEY)


def moved_dims(pattern: str, rank: int) -> list[int | str]:
    """For each dim of a pattern's result, the input's dim that it is, or else a name made of its axes."""
    parsed = parse_pattern(pattern)
    unnamed = [str(number) for number in range(rank - len(parsed.inputs) + 1)]

    def groups(side: tuple[tuple[str, ...] | str, ...]) -> list[tuple[str, ...]]:
        found: list[tuple[str, ...]] = []
        for group in side:
            if isinstance(group, str):
                found += [(name,) for name in unnamed]
            else:
                found.append(tuple(name for axis in group for name in (unnamed if axis == ELLIPSIS else [axis])))
        return found

    inputs = groups(parsed.inputs)
    return [
        inputs.index(axes) if axes and axes in inputs else "_".join(axes) or "dim" for axes in groups(parsed.outputs)
    ]


def rearranged(
    info: ArrayInfo, dims: list[int | str], shape: tuple[int, ...], lengths: dict[str, int], taken: Collection[str]
) -> ArrayInfo:
    """`dims` is from `moved_dims`. A new dim gets a name that is not `taken`, and that `lengths` has for no other."""
    kept = [dim if isinstance(dim, int) else None for dim in dims]

    def moved(values: tuple[Any, ...] | None) -> Any:
        return None if values is None else tuple(None if dim is None else values[dim] for dim in kept)

    def new_name(name: str, length: int, others: Collection[str | None]) -> str:
        while name in taken or name in others or lengths.setdefault(name, length) != length:
            name += "_"
        return name

    names = moved(info.dim_names)
    for at, dim in enumerate(dims):
        if names is not None and isinstance(dim, str):
            names = (*names[:at], new_name(dim, shape[at], names), *names[at + 1 :])
    # The chunks of a dim that was split or merged mean nothing in the result.
    chunks, shards = (None, None) if None in kept else (moved(info.chunks), moved(info.shards))
    return info._replace(chunks=chunks, shards=shards, dim_names=names, source_dims=moved(info.source_dims))


def cast(info: ArrayInfo, source: np.dtype, dtype: np.dtype, name: str, notes: list[str]) -> ArrayInfo:
    """The marks of missing values are cast as the values are, so that they still match."""

    def cast_mark(mark: Any, called: str) -> np.ndarray | None:
        with np.errstate(all="ignore"):
            result = (given := np.asarray(mark)).astype(dtype)
            if dtype.kind not in "biu":
                fits = np.isfinite(result) == np.isfinite(given)
                is_merged = (result == 0) & (given != 0)
            else:
                fits, is_merged = result == given, result == np.trunc(given.astype(np.float64))
        if called in MISSING_MARKS and np.any(is_merged & (result != given) | ~fits & (dtype.kind == "b")):
            raise ValueError(
                f"{name} has {called} {mark}, which {dtype} cannot tell from a value: expected a wider type"
            )
        if np.all(fits):
            return result
        # No such value is in the result either, since the cast would refuse it.
        notes.append(f"{name} loses its {called}, {mark}, which {dtype} cannot hold.")
        return None

    attributes = dict(info.attributes)
    for key in MISSING_MARKS:
        if source.kind in "biuf" and np.asarray(mark := attributes.get(key)).dtype.kind in "biuf":
            if (result := cast_mark(mark, key)) is None:
                del attributes[key]
            else:
                attributes[key] = result[()] if isinstance(mark, np.generic | np.ndarray) else result.tolist()
    fill = None if info.fill is None else cast_mark(info.fill, "fill value")
    return info._replace(attributes=attributes, fill=fill)
