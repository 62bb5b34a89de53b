"""What each rule does to a checkpoint. `restride.rules` checks the arguments, and has the documentation."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from restride.arrays.dtypes import to_dtype
from restride.files import activation_scales, array_info, blocks, conventions, fused, lazy, quantizing
from restride.files.blocks import Quantized, Tensor
from restride.files.checkpoint import UNMATCHED, Checkpoint, Entry, FusedParts, NothingToChange, label, naming
from restride.files.lazy import Lazy
from restride.files.quantization_config import descriptions, model_dtype
from restride.files.type_names import safetensors_name
from restride.plan.conversion import native


class Rule(NamedTuple):
    """One step of `restride.convert`. The functions of `restride.rules` make these."""

    name: str
    apply: Callable[[Checkpoint], None]
    # The block of the source's scales, if the user gave it.
    source_block: tuple[int, int] | None = None


@dataclass(frozen=True)
class Relayout:
    """A pattern, a cast or both. `dtype` is the input's type."""

    pattern: str | None = None
    axis_lengths: tuple[tuple[str, int], ...] = ()
    cast_to: np.dtype | None = None
    dtype: np.dtype | None = None
    matches: tuple[str, ...] = ()

    def __call__(self, checkpoint: Checkpoint) -> None:
        if self.matches:
            checkpoint.reasons |= dict.fromkeys(checkpoint.entries, UNMATCHED)
        if checkpoint.holds_weights:
            self._change_weights(checkpoint)
        else:
            self._change_arrays(checkpoint)

    def _change_arrays(self, checkpoint: Checkpoint) -> None:
        is_alone, spared, lengths = len(checkpoint.entries) == 1, [], dict[str, int]()
        infos = {name: array_info.info_of(entry) for name, entry in checkpoint.entries.items()}
        taken = {*checkpoint.entries, *(dim for info in infos.values() if info for dim in info.dim_names or () if dim)}
        for name in checkpoint.choose(self.matches) if self.matches else list(checkpoint.entries):
            entry, info, rule = checkpoint.entries[name], infos[name], self
            tensor = entry.tensor
            assert isinstance(tensor, Lazy)
            if info is None:
                checkpoint.entries[name] = entry.holding(self.of(tensor, checkpoint.path))
                continue
            if (
                self.cast_to is not None
                and not (self.matches or is_alone)
                and (info.is_coordinate or tensor.dtype.kind not in "biufc")
            ):
                spared.append(name)
                checkpoint.reasons[name], rule = "coordinates, or not numbers", replace(self, cast_to=None, dtype=None)
                if self.pattern is None:
                    continue
            with naming(name, "" if self.matches or is_alone else "; --match picks the arrays to change"):
                result, dims = rule._of_chunks(tensor, label(name))
                if self.pattern is not None:
                    info = array_info.rearranged(info, dims, result.shape, lengths, taken)
                if result.dtype != tensor.dtype:
                    info = array_info.cast(info, tensor.dtype, result.dtype, label(name), checkpoint.notes)
            checkpoint.entries[name] = entry.holding(result)._replace(header=info.header)
        if spared:
            checkpoint.notes.append(
                f"The cast left coordinates and what is not numbers alone: {len(spared)}, such as {spared[0]!r:.100}. "
                "--match casts those that it names."
            )

    def _of_chunks(self, tensor: Lazy, name: str) -> tuple[Lazy, list[int | str]]:
        """Like `of`, but what can still be tiled by its chunks stays so. Also gives the pattern's `moved_dims`."""
        casting = replace(self, pattern=None)
        if self.pattern is None:
            return casting.of(tensor, name), []
        # This checks the pattern against the shape, for any type.
        lazy.rearranged(lazy.Constant(np.broadcast_to(False, tensor.shape)), self.pattern, self.axis_lengths, "it")
        dims = array_info.moved_dims(self.pattern, len(tensor.shape))
        if len(order := [dim for dim in dims if isinstance(dim, int)]) == len(dims) == len(tensor.shape):
            return casting.of(lazy.Permuted(tensor, order), name), dims
        if tensor.dtype.hasobject:
            raise TypeError("its elements vary in length: expected a pattern that only permutes its dims")
        return lazy.rearranged(casting.of(tensor, name), self.pattern, self.axis_lengths, name), dims

    def _change_weights(self, checkpoint: Checkpoint) -> None:
        if self.cast_to is not None and not safetensors_name(self.cast_to):
            raise TypeError(
                f"--cast {self.cast_to} is not a type that safetensors stores: expected one such as float16"
            )
        names = checkpoint.choose(self.matches) if self.matches else list(checkpoint.entries)
        unpaired, left = conventions.unpaired(checkpoint), defaultdict(list)
        self._require_scales_to_fit(checkpoint, unpaired, set(names))
        coded = {*unpaired, *itertools.chain(*unpaired.values())}
        for name in names:
            with naming(name, "" if self.matches else "; --match picks the tensors to change"):
                entry = checkpoint.entries[name]
                if (entry.packing or isinstance(entry.tensor, Quantized)) and self.pattern is None and not self.matches:
                    checkpoint.reasons[name] = "a cast leaves quantised tensors alone"
                    continue
                if isinstance(tensor := checkpoint.tensor(name), Quantized):
                    raise ValueError("it is quantised, and would no longer fit its scales: dequantize it first")
                if kind := self._spared_kind(checkpoint, name, tensor.dtype, name in coded):
                    left[kind].append(name)
                entry = entry._replace(is_spared=bool(kind)) if self.cast_to is not None else entry
                checkpoint.reasons[name] = f"a cast leaves {kind} alone" if kind else f"already {tensor.dtype}"
                if not kind or self.pattern is not None:
                    wanted = replace(self, cast_to=None, dtype=None) if kind else self
                    result = wanted.of(tensor, "it", label(name))
                    entry = entry if result is tensor and self.pattern is None else entry.holding(result)
                if self.pattern is not None:
                    parts = fused.after_pattern(fused.parts_of(checkpoint, name), self.pattern, len(tensor.shape))
                    entry = entry._replace(parts=parts)
                checkpoint.entries[name] = entry
        checkpoint.notes += [
            f"The cast left {kind} alone: {len(names)}, such as {names[0]!r:.100}. --match casts those that it names."
            for kind, names in left.items()
        ]

    def _spared_kind(self, checkpoint: Checkpoint, name: str, dtype: np.dtype, is_coded: bool) -> str | None:
        """What a tensor is, if that makes a cast without `matches` pass over it."""
        if self.matches or self.cast_to is None or self.cast_to == dtype:
            return None
        if is_coded:
            return "tensors that look quantised"
        if self.cast_to.kind in "biu":
            return None
        # A checkpoint's integers are indices, masks and packed weights, which rounding to a float would ruin.
        if dtype.kind in "biu":
            return "integer and bool tensors"
        is_kept = self.cast_to.itemsize < 4 and checkpoint.model.keeps_float32(name, self.cast_to.name)
        return "tensors that the model keeps in float32" if is_kept else None

    def _require_scales_to_fit(self, checkpoint: Checkpoint, unpaired: dict[str, list[str]], names: set[str]) -> None:
        """Codes that restride cannot pair may only be permuted together with their scales."""
        is_described = any(descriptions(checkpoint).values())
        for name, scales in unpaired.items():
            if not name or not (scales or is_described) or names.isdisjoint([name, *scales]):
                continue
            is_cast = self.matches and self.cast_to is not None and name in names
            is_permutation = "(" not in (self.pattern or "") and names.issuperset([name, *scales]) and not is_described
            if is_cast or (self.pattern is not None and not is_permutation):
                raise ValueError(f"{label(name)} is quantised, and would no longer fit its scales: dequantize it first")

    def of(self, tensor: Lazy, name: str, owner: str | None = None) -> Lazy:
        """`name` is what an error now calls the tensor. `owner` is for errors while writing, and is None for a .npy."""
        if (dtype := self._input_dtype(tensor.dtype, name)) != tensor.dtype:
            tensor = lazy.retyped(tensor, dtype)
        if self.pattern is not None:
            tensor = lazy.rearranged(tensor, self.pattern, self.axis_lengths, name)
        if self.cast_to is None:
            return tensor
        # An array of measurements may be truncated to integers, as NumPy would. A model's weights may not.
        result = lazy.converted(tensor, self.cast_to, owner or name, allows_truncation=owner is None)
        lazy.require_not_zeroed(tensor, result, owner or name, is_weight=owner is not None)
        return result

    def _input_dtype(self, stored: np.dtype, name: str) -> np.dtype:
        # NumPy saves bfloat16 and float8 as bytes without a type.
        untyped = stored.type is np.void and stored.names is None
        if self.dtype is None and untyped and self.cast_to is not None:
            raise TypeError(f"{name} holds {stored.itemsize}-byte elements of no type: name it with --dtype to cast it")
        if self.dtype is None or native(self.dtype) == native(stored):
            return stored
        if not untyped:
            raise TypeError(f"--dtype {self.dtype} is the input's type, but {name} holds {stored}: --cast converts it")
        if self.dtype.itemsize != stored.itemsize:
            raise TypeError(f"--dtype {self.dtype} does not fit {name}: expected a type of {stored.itemsize} bytes")
        return self.dtype


def rename(checkpoint: Checkpoint, new_name: Callable[[str], str], wanted: str) -> None:
    renamed = {}
    for name, entry in checkpoint.entries.items():
        if not isinstance(new := new_name(name), str) or not new:
            raise TypeError(f"the new name of {name!r:.200} is {new!r:.100}: expected a string that is not empty")
        if new != name:
            renamed[name] = [(new, entry.holding(entry.tensor))]
    if not renamed:
        raise NothingToChange(f"rename changes no name in {checkpoint.with_examples(wanted)}")
    checkpoint.replace(renamed)


def substituted(name: str, old: str, new: str) -> str:
    """Replace the first `old` that is whole parts of a dotted name: "q" is found in "a.q.b", but not in "a.qk.b"."""
    before, found, after = f".{name}.".partition(f".{old}.")
    return f"{before}.{new}.{after}"[1:-1] if found and new else f"{before}.{after}"[1:-1] if found else name


def _containing(checkpoint: Checkpoint, part: str) -> list[str]:
    if names := [name for name in checkpoint.entries if f".{part}." in f".{name}."]:
        return names
    raise NothingToChange(f"no name has {part!r} between its dots in {checkpoint.with_examples(part)}")


def drop(checkpoint: Checkpoint, matches: Sequence[str]) -> None:
    dropped = dict.fromkeys(checkpoint.choose(matches, is_drop=True), ())
    checkpoint.replace(dropped)
    checkpoint.values = {name: value for name, value in checkpoint.values.items() if name not in dropped}


def dequantize(checkpoint: Checkpoint, dtype: np.dtype | None, matches: Sequence[str]) -> None:
    checkpoint.reasons |= dict.fromkeys(checkpoint.entries, UNMATCHED if matches else "not quantised")
    if not any(entry.packing for entry in checkpoint.entries.values()):
        quantizing.dequantize(checkpoint, dtype, matches)
        return
    dtype = to_dtype(model_dtype(checkpoint.config)) if dtype is None else dtype
    for name in checkpoint.choose(matches) if matches else list(checkpoint.entries):
        if packing := (entry := checkpoint.entries[name]).packing:
            checkpoint.entries[name] = entry.holding(packing.decoded(dtype))._replace(packing=None)


def split(checkpoint: Checkpoint, whole: str, parts: Sequence[str], dim: int, ratio: Sequence[int]) -> None:
    replacements = {}
    for name in _containing(checkpoint, whole):
        with naming(name):
            tensor, entry = checkpoint.tensor(name), checkpoint.entries[name]
            if activation_scales.is_for_whole_layer(name, tensor):
                replacements[name] = [(substituted(name, whole, part), entry.holding(tensor)) for part in parts]
                continue
            axis = wrapped(tensor, dim)
            entry = entry._replace(parts=None) if entry.parts and entry.parts.dim in (axis, None) else entry
            replacements[name] = [
                (substituted(name, whole, part), entry.holding(blocks.narrowed(tensor, axis, section)))
                for part, section in zip(parts, sections(tensor.shape[axis], ratio))
            ]
    checkpoint.replace(replacements)


def fuse(checkpoint: Checkpoint, parts: Sequence[str], whole: str, dim: int) -> None:
    replacements: dict[str, list[tuple[str, Entry]]] = {}
    members = [(part, name) for part in parts for name in _containing(checkpoint, part)]
    for part, name in members:
        if name in replacements:
            continue
        with naming(name):
            names = [substituted(name, part, other) for other in parts]
            if missing := [other for other in names if other not in checkpoint.entries]:
                raise ValueError(f"there is no {missing[0]!r:.200} to fuse it with")
            tensors = [checkpoint.tensor(other) for other in names]
            entry, joined = checkpoint.entries[name], [checkpoint.entries[other] for other in names]
            if activation_scales.is_for_whole_layer(name, tensors[0]):
                entry = entry.holding(activation_scales.shared_by(tensors))
            else:
                axis = wrapped(tensors[0], dim)
                entry = entry.holding(blocks.joined(tensors, axis))._replace(parts=fused.joined(joined, axis))
            if len({each.is_merged for each in joined}) > 1:
                raise ValueError("only some of the parts are merged: expected rules.merge to name all or none")
            origins = tuple(dict.fromkeys(origin for each in joined for origin in each.origins))
            entry = entry._replace(origins=origins)
            replacements |= {other: [] for other in names} | {name: [(substituted(name, part, whole), entry)]}
    checkpoint.replace(replacements)


def shard(checkpoint: Checkpoint, matches: Sequence[str], dim: int, ratio: Sequence[int] | None) -> None:
    for name in checkpoint.choose(matches):
        with naming(name):
            tensor, pieces = checkpoint.tensor(name), []
            axis = wrapped(tensor, dim)
            for section in sections(tensor.shape[axis], ratio or fused.extents_along(checkpoint, name, axis)):
                share = sections(len(section), [1] * checkpoint.ranks)[checkpoint.rank]
                pieces.append(blocks.narrowed(tensor, axis, section[share.start : share.stop]))
            entry = checkpoint.entries[name].holding(blocks.joined(pieces, axis))
            if entry.parts and entry.parts.dim == axis:
                shares = tuple(piece.shape[axis] for piece in pieces)
                entry = entry._replace(parts=FusedParts(axis, shares) if len(shares) > 1 else None)
            checkpoint.entries[name] = entry


def wrapped(tensor: Tensor, dim: int) -> int:
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise IndexError(f"dim={dim} is out of range for its shape, {tensor.shape}")
    return dim % len(tensor.shape)


def sections(extent: int, ratio: Sequence[int]) -> list[range]:
    shares = sum(ratio) // math.gcd(*ratio)
    if extent % shares:
        wanted = f"{len(ratio)} equal parts" if shares == len(ratio) else f"the ratio {':'.join(map(str, ratio))}"
        raise ValueError(f"an extent of {extent} does not divide into {wanted}: expected a multiple of {shares}")
    edges = [extent * total // sum(ratio) for total in itertools.accumulate(ratio, initial=0)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))
