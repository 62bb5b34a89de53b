"""`collate_fn`, which puts `restride.collate` into a DataLoader."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, get_worker_info

from restride.arrays.dtypes import to_dtype
from restride.backends.cpu.threads import get_num_threads, set_num_threads
from restride.ops.assembly import collate
from restride.plan.pattern import ELLIPSIS, parse_pattern

_CHANNEL_NAMES = "c", "channel", "channels"


def collate_fn(
    field: int | str | None = 0,
    pattern: str | None = None,
    *,
    mean: Any = None,
    std: Any = None,
    scale: float | None = None,
    size: Sequence[int] | None = None,
    value: Any = 0,
    dtype: Any = None,
    **axis_lengths: int,
) -> Callable[[Sequence[Any]], Any]:
    """A picklable function for a DataLoader: `restride.collate` for one field of each sample, torch's for the rest.

    `field` is a position, a key or a name, or None if a sample is one array. It becomes `(x * scale - mean) / std`.
    With `mean` or `std`, the default `scale` is 1 / 255 for uint8, as in torchvision, and otherwise 1.

    >>> import restride.torch
    >>> collate = restride.torch.collate_fn(0, "h w c -> c h w", mean=0.5, std=0.5)
    >>> collate([(np.full((1, 2, 1), 255, np.uint8), 7)])
    [tensor([[[[1., 1.]]]]), tensor([7])]
    """
    if not (field is None or isinstance(field, int | str)):
        raise TypeError(
            f"field={reprlib.repr(field)} is not a position, a key or None; "
            "give a DataLoader the result of a call, as in collate_fn=restride.torch.collate_fn(0)"
        )
    if isinstance(field, str) and "->" in field:
        raise ValueError(f"field={field!r} is a pattern: expected the field first, as in collate_fn(0, {field!r})")
    if not (pattern is None or isinstance(pattern, str)):
        raise ValueError(f"pattern={reprlib.repr(pattern)}: expected text such as 'h w c -> c h w'")
    # A mistake in either would otherwise show only in a worker, at the first batch.
    names = [] if pattern is None else parse_pattern(pattern).names
    if dtype is not None:
        to_dtype(dtype)
    for name in axis_lengths:
        if name in ("out", "bias") or name not in names:
            raise TypeError(f"{name}= is not a keyword of collate_fn: expected a length for an axis of the pattern")
    options = {"size": size, "value": value, "dtype": dtype, **axis_lengths}
    if mean is None and std is None and scale is None:
        return _FieldCollator(field, pattern, None, options)
    normalization = _Normalization(
        _finite(0 if mean is None else mean, "mean"),
        _finite(1 if std is None else std, "std"),
        None if scale is None else _finite(scale, "scale"),
    )
    if not normalization.std.all():
        raise ValueError(f"std={reprlib.repr(std)} holds a 0, which nothing can be divided by")
    try:
        normalization.shape  # noqa: B018
    except ValueError:
        raise ValueError(
            "mean, std and scale have different lengths: expected one number, or one for each channel"
        ) from None
    return _FieldCollator(field, pattern, normalization, {**options, "dtype": "float32" if dtype is None else dtype})


@dataclass(frozen=True, eq=False)
class _Normalization:
    mean: np.ndarray
    std: np.ndarray
    scale: np.ndarray | None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(self.mean.shape, self.std.shape, np.shape(self.scale))  # type: ignore[arg-type]

    def coefficients(self, items: list[Any], pattern: str | None) -> dict[str, Any]:
        """The `scale` and `bias` for `restride.collate`."""
        scale = self._default_scale(items) if self.scale is None else self.scale
        shape = self.shape
        trailing = _dims_after_channels(items, pattern, shape[0]) if len(shape) == 1 and shape[0] > 1 else 0
        return {
            name: np.broadcast_to(numbers, shape).reshape(shape + (1,) * trailing)
            for name, numbers in (("scale", scale / self.std), ("bias", -self.mean / self.std))
        }

    def _default_scale(self, items: list[Any]) -> float:
        are_bytes = {item.dtype is torch.uint8 or item.dtype == np.uint8 for item in items}
        if len(are_bytes) > 1:
            raise TypeError(
                "only some of the samples are uint8, which is divided by 255: expected one dtype, or scale="
            )
        if True not in are_bytes:
            return 1
        if self.mean.max() > 1 or self.std.max() > 1:
            raise ValueError(
                "mean or std is above 1, but uint8 is first divided by 255: "
                "pass scale=1 if they count from 0 to 255, or else scale=1 / 255"
            )
        return 1 / 255


@dataclass(frozen=True, eq=False)
class _FieldCollator:
    field: int | str | None
    pattern: str | None
    normalization: _Normalization | None
    options: dict[str, Any]

    def __call__(self, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("the batch is empty: expected at least one sample")
        if self.field is None:
            return self._collate(samples)
        first = samples[0]
        keys = _keys(first)
        chosen = self._key_in(first, keys)
        for number, sample in enumerate(samples):
            if set(_keys(sample)) != set(keys):
                raise ValueError(f"sample {number} has the fields {_keys(sample)}: expected {keys}, as in sample 0")
        columns = {
            key: (self._collate if key == chosen else default_collate)([sample[key] for sample in samples])
            for key in keys
        }
        # The containers are those that torch's default gives, which turns a plain tuple into a list.
        if isinstance(first, MutableMapping):
            batch = copy.copy(first)
            batch.update(columns)
            return batch
        if isinstance(first, Mapping):
            return columns
        return type(first)(*columns.values()) if hasattr(first, "_fields") else list(columns.values())

    def _key_in(self, sample: Any, keys: list[Any]) -> Any:
        names = getattr(sample, "_fields", ())
        if self.field in names:
            return names.index(self.field)
        if self.field in keys:
            return self.field
        if isinstance(self.field, int) and not isinstance(sample, Mapping) and -len(keys) <= self.field < 0:
            return keys[self.field]
        raise ValueError(f"field={self.field!r} is not in the samples: expected one of {list(names) or keys}")

    def _collate(self, given: Sequence[Any]) -> torch.Tensor:
        # Workers already fill the cores, which is why torch gives each of them one thread.
        if get_worker_info() is not None and get_num_threads() > torch.get_num_threads():
            set_num_threads(torch.get_num_threads())
        image_modes = {item.mode for item in given if _is_pil_image(item)}
        if len(image_modes) > 1:
            raise ValueError(f"the images have the modes {sorted(image_modes)}: expected one, as after .convert('RGB')")
        if image_modes & {"P", "PA"} and self.normalization:
            raise ValueError("the images hold indices into a palette: expected colours, as after .convert('RGB')")
        items = list(map(self._as_array, given))
        # NumPy takes an empty list for float64, which would turn a batch of token ids into floats.
        if typed := [item for item, original in zip(items, given) if not _is_empty_list(original)]:
            items = [_empty_like(typed[0]) if _is_empty_list(each) else item for item, each in zip(items, given)]
        coefficients = self.normalization.coefficients(items, self.pattern) if self.normalization else {}
        batch = collate(items, self.pattern, **self.options, **coefficients)
        if isinstance(batch, torch.Tensor):
            return batch
        native = batch.astype(batch.dtype.newbyteorder("="), copy=False)
        if native.dtype.type.__module__ == "numpy":
            return torch.from_numpy(native)
        # torch does not take ml_dtypes' bfloat16 or float8, so they cross as integers.
        return torch.from_numpy(native.view(f"i{native.itemsize}")).view(getattr(torch, native.dtype.name))

    def _as_array(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item
        array = np.asarray(item)
        if array.dtype.kind in "OSU":
            raise TypeError(f"field={self.field!r} holds {reprlib.repr(item)}: expected an array, a tensor or an image")
        if not _is_pil_image(item):
            return array
        # PIL's True is the byte 255, and torch takes only 1 for it.
        array = array.view(np.uint8) != 0 if array.dtype == bool else array
        # A grey image has no dim for its one channel.
        lacks_channels = array.ndim == 2 and self.pattern and len(parse_pattern(self.pattern).inputs) == 3
        return array[..., None] if lacks_channels else array


def _keys(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample)
    if isinstance(sample, tuple | list):
        return list(range(len(sample)))
    raise TypeError(f"a sample is of type {type(sample).__name__}: expected a tuple, a list or a dict, or field=None")


def _is_empty_list(item: Any) -> bool:
    return isinstance(item, list | tuple) and not item


def _empty_like(model: Any) -> Any:
    """An array with the dtype and the rank of `model`, and no elements."""
    shape = (0,) * max(model.ndim, 1)
    return model.new_empty(shape) if isinstance(model, torch.Tensor) else np.empty(shape, model.dtype)


def _is_pil_image(item: Any) -> bool:
    return hasattr(item, "getbands")


def _finite(given: Any, name: str) -> np.ndarray:
    try:
        numbers = np.array(given.tolist() if isinstance(given, torch.Tensor) else given, np.float64)
    except (TypeError, ValueError):
        raise TypeError(f"{name}={reprlib.repr(given)}: expected a number, or one for each channel") from None
    if numbers.size == 0 or not np.isfinite(numbers).all():
        raise ValueError(f"{name}={reprlib.repr(given)}: expected one or more finite numbers")
    return numbers


def _dims_after_channels(items: list[Any], pattern: str | None, channels: int) -> int:
    """How many dims of a collated item follow the one that has an entry of `mean` for each index."""
    rank = items[0].ndim
    if pattern is None:
        ends = {0, rank - 1} if rank and all(item.ndim == rank for item in items) else set()
        found = [dim for dim in ends if all(item.shape[dim] == channels for item in items)]
        if len(found) == 1:
            return int(rank - 1 - found[0])
        raise ValueError(
            f"mean and std have {channels} channels, which must fit either the first dim of every sample or the last, "
            f"and sample 0 has shape {tuple(items[0].shape)}; a pattern can name the dim, as in 'c h w -> c h w'"
        )
    before, after = parse_pattern(pattern)
    dim = next((dim for dim in after if len(dim) == 1 and dim[0].lower() in _CHANNEL_NAMES), None)
    if dim is None:
        raise ValueError(
            f"mean and std have {channels} channels, but the result of {pattern!r} has no dim c: "
            f"name it so, or give them a shape that broadcasts against the batch, such as ({channels}, 1, 1)"
        )
    if dim in before:
        place = before.index(dim)
        place -= len(before) if ELLIPSIS in before[:place] else 0
        for number, item in enumerate(items):
            fits = item.ndim >= len(before) - 1 if ELLIPSIS in before else item.ndim == len(before)
            # Padding would otherwise make up the missing channels.
            if fits and item.shape[place] != channels:
                raise ValueError(
                    f"sample {number} has shape {tuple(item.shape)}: expected {dim[0]}={channels}, as mean and std have"
                )
    following = after[after.index(dim) + 1 :]
    return len(following) + (int(rank) - len(before) if ELLIPSIS in following else 0)
