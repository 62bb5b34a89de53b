"""What each rule does to a checkpoint. `restride.rules` checks the arguments, and has the documentation."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from restride.arrays.dtypes import to_dtype
from restride.files import blocks, conventions, lazy
from restride.files.blocks import Quantized, Scheme, Tensor
from restride.files.checkpoint import Checkpoint, Entry, naming
from restride.files.lazy import Lazy
from restride.files.quantization_config import KEY, description, is_understood, model_dtype
from restride.files.type_names import SAFETENSORS_NAMES
from restride.plan.conversion import FLOATS, native


class Rule(NamedTuple):
    """One step of `restride.convert`. The functions of `restride.rules` make these."""

    name: str
    apply: Callable[[Checkpoint], None]
    # The block of the source's scales, if the user gave it.
    source_block: tuple[int, int] | None = None


@dataclass(frozen=True)
class Relayout:
    """A pattern, a cast or both. `dtype` is the input's type. This is the only step that applies to a .npy file."""

    pattern: str | None = None
    axis_lengths: tuple[tuple[str, int], ...] = ()
    cast_to: np.dtype | None = None
    dtype: np.dtype | None = None
    matches: tuple[str, ...] = ()

    def __call__(self, checkpoint: Checkpoint) -> None:
        if self.cast_to is not None and self.cast_to not in SAFETENSORS_NAMES:
            raise TypeError(
                f"--cast {self.cast_to} is not a type that safetensors stores: expected one such as float16"
            )
        # A checkpoint's integers are indices, masks and packed weights, which rounding to a float would ruin.
        spares_integers = not self.matches and self.cast_to is not None and self.cast_to.kind not in "biu"
        uncast = []
        for name in checkpoint.choose(self.matches) if self.matches else list(checkpoint.entries):
            with naming(name, "" if self.matches else "; --match picks the tensors to change"):
                tensor = checkpoint.tensor(name)
                if isinstance(tensor, Quantized):
                    if self.pattern is None and not self.matches:
                        continue
                    raise ValueError("it is quantised, and would no longer fit its scales: dequantize it first")
                if is_spared := spares_integers and tensor.dtype.kind in "biu":
                    uncast.append(name)
                wanted = replace(self, cast_to=None, dtype=None) if is_spared else self
                if not is_spared or self.pattern is not None:
                    checkpoint.update(name, wanted.of(tensor, "it"))
        if uncast:
            checkpoint.notes.append(
                f"The cast left integer and bool tensors alone: {len(uncast)}, such as {uncast[0]!r:.100}. "
                "--match casts those that it names."
            )

    def of(self, tensor: Lazy, name: str) -> Lazy:
        if (dtype := self._input_dtype(tensor.dtype, name)) != tensor.dtype:
            tensor = lazy.retyped(tensor, dtype)
        if self.pattern is not None:
            tensor = lazy.rearranged(tensor, self.pattern, self.axis_lengths, name)
        return tensor if self.cast_to is None else lazy.converted(tensor, self.cast_to)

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


def quantize(checkpoint: Checkpoint, scheme: Scheme, matches: Sequence[str]) -> None:
    _require_all_paired(checkpoint)
    names = checkpoint.choose(matches) if matches else conventions.usually_quantized(checkpoint, scheme)
    if not names:
        advice = "dequantize it first" if checkpoint.quantized else "--match picks the tensors to quantise"
        raise ValueError(
            f"no linear layer's weight can become {scheme.format} in {checkpoint.with_examples('')}: {advice}"
        )
    for name in names:
        with naming(name):
            tensor = checkpoint.tensor(name)
            if isinstance(tensor, Quantized):
                raise ValueError(f"it is {tensor.scheme.format} already: dequantize it first")
            if tensor.dtype not in FLOATS or len(tensor.shape) < 2:
                raise TypeError(f"it is {tensor.dtype} {tensor.shape}: expected floats in two or more dims")
            is_transposed = conventions.is_stored_transposed(name, len(tensor.shape), scheme.format)
            checkpoint.update(name, blocks.quantized(tensor, scheme, is_transposed))
    if "model_type" in checkpoint.config:
        checkpoint.notes += conventions.loading_caveats(checkpoint.quantized)


def dequantize(checkpoint: Checkpoint, dtype: np.dtype | None, matches: Sequence[str]) -> None:
    _require_all_paired(checkpoint)
    if dtype is None:
        dtype = to_dtype(model_dtype(checkpoint.config))
    quantized = checkpoint.quantized
    names = [name for name in (checkpoint.choose(matches) if matches else quantized) if name in quantized]
    if not names:
        raise ValueError(f"nothing {'that matches ' * bool(matches)}is quantised in {checkpoint.with_examples('')}")
    for name in names:
        checkpoint.update(name, blocks.dequantized(quantized[name], dtype))
        # The scale of a layer's input means nothing once the layer is not quantised.
        for scale in ("input_scale", "activation_scale", "input_scale_ub"):
            checkpoint.entries.pop(f"{name.rpartition('.')[0]}.{scale}", None)


def _require_all_paired(checkpoint: Checkpoint) -> None:
    """Refuse quantised data that `pair_up` did not join to scales: the new quantization_config would leave it out."""
    described = description(checkpoint.config)
    if not is_understood(described):
        raise ValueError(
            f"{checkpoint.path} has a {KEY} of {described.get('quant_method')!r:.50} that restride cannot read: "
            "expected block float8, MXFP8, MXFP4, or one kind of symmetric 8-bit weights"
        )
    for name, _, scale, _ in conventions.scaled_pairs(checkpoint):
        raise ValueError(
            f"{scale!r:.200} of shape {checkpoint.entries[scale].tensor.shape} does not scale {name!r:.200} in a "
            "known way: expected symmetric scales in blocks of (128, 128), or of the size in config.json or --block"
        )
    for name, entry in checkpoint.entries.items() if described else ():
        is_narrow = isinstance(entry.tensor, Lazy) and entry.tensor.dtype.itemsize == 1
        if is_narrow and name.endswith((".weight", "_blocks")):
            raise ValueError(f"{name!r:.200} is quantised, but has no scales under a name such as weight_scale_inv")


def rename(checkpoint: Checkpoint, new_name: Callable[[str], str], wanted: str) -> None:
    renamed = {}
    for name, entry in checkpoint.entries.items():
        if not isinstance(new := new_name(name), str) or not new:
            raise TypeError(f"the new name of {name!r:.200} is {new!r:.100}: expected a string that is not empty")
        if new != name:
            renamed[name] = [(new, entry.holding(entry.tensor))]
    if not renamed:
        raise ValueError(f"rename changes no name in {checkpoint.with_examples(wanted)}")
    checkpoint.replace(renamed)


def substituted(name: str, old: str, new: str) -> str:
    """Replace the first `old` that is whole parts of a dotted name: "q" is found in "a.q.b", but not in "a.qk.b"."""
    before, found, after = f".{name}.".partition(f".{old}.")
    return f"{before}.{new}.{after}"[1:-1] if found and new else f"{before}.{after}"[1:-1] if found else name


def _containing(checkpoint: Checkpoint, part: str) -> list[str]:
    if names := [name for name in checkpoint.entries if f".{part}." in f".{name}."]:
        return names
    raise ValueError(f"no name has {part!r} between its dots in {checkpoint.with_examples(part)}")


def drop(checkpoint: Checkpoint, matches: Sequence[str]) -> None:
    checkpoint.replace(dict.fromkeys(checkpoint.choose(matches), ()))


def split(checkpoint: Checkpoint, whole: str, parts: Sequence[str], dim: int, ratio: Sequence[int]) -> None:
    replacements = {}
    for name in _containing(checkpoint, whole):
        with naming(name):
            tensor, entry = checkpoint.tensor(name), checkpoint.entries[name]
            axis = _wrapped(tensor, dim)
            replacements[name] = [
                (substituted(name, whole, part), entry.holding(blocks.narrowed(tensor, axis, section)))
                for part, section in zip(parts, _sections(tensor.shape[axis], ratio))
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
            fused = checkpoint.entries[name].holding(blocks.joined(tensors, _wrapped(tensors[0], dim)))
            replacements |= {other: [] for other in names} | {name: [(substituted(name, part, whole), fused)]}
    checkpoint.replace(replacements)


def shard(checkpoint: Checkpoint, matches: Sequence[str], dim: int, ratio: Sequence[int]) -> None:
    for name in checkpoint.choose(matches):
        with naming(name):
            tensor, pieces = checkpoint.tensor(name), []
            axis = _wrapped(tensor, dim)
            for section in _sections(tensor.shape[axis], ratio):
                share = _sections(len(section), [1] * checkpoint.ranks)[checkpoint.rank]
                pieces.append(blocks.narrowed(tensor, axis, section[share.start : share.stop]))
            checkpoint.update(name, blocks.joined(pieces, axis))


def _wrapped(tensor: Tensor, dim: int) -> int:
    if not -len(tensor.shape) <= dim < len(tensor.shape):
        raise IndexError(f"dim={dim} is out of range for its shape, {tensor.shape}")
    return dim % len(tensor.shape)


def _sections(extent: int, ratio: Sequence[int]) -> list[range]:
    shares = sum(ratio) // math.gcd(*ratio)
    if extent % shares:
        wanted = f"{len(ratio)} equal parts" if shares == len(ratio) else f"the ratio {':'.join(map(str, ratio))}"
        raise ValueError(f"an extent of {extent} does not divide into {wanted}: expected a multiple of {shares}")
    edges = [extent * total // sum(ratio) for total in itertools.accumulate(ratio, initial=0)]
    return list(itertools.starmap(range, itertools.pairwise(edges)))
