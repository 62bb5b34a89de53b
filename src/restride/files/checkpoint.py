"""The named tensors of a file or a folder, as rules see and change them."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from restride.files.architecture import Architecture
from restride.files.blocks import Quantized, Tensor
from restride.files.lazy import Lazy
from restride.files.safetensors_header import METADATA, Header
from restride.files.type_names import PACKED_BITS

# The usual reason why a rule passes a tensor over.
UNMATCHED = "--match does not name it"


class NothingToChange(ValueError):
    """A rule found no tensor to work on. That is an error only if it holds for every checkpoint in the folder."""


class FusedParts(NamedTuple):
    """The extents of the tensors that were fused along `dim`, which is None once a pattern has mixed them."""

    dim: int | None
    extents: tuple[int, ...]


class Packing(NamedTuple):
    """What a tensor of bytes stands for, in a format that keeps its scales among its codes."""

    type: str
    shape: tuple[int, ...]
    # Gives the values in a dtype.
    decoded: Callable[[np.dtype], Lazy]


class Entry(NamedTuple):
    """A tensor, the name of the file that it goes to, and its entry in the source's header, unknown keys included."""

    tensor: Tensor
    shard: str
    header: Mapping[str, Any]
    is_changed: bool = False
    parts: FusedParts | None = None
    # Whether a cast passed over it, so that it does not count towards the model's dtype.
    is_spared: bool = False
    packing: Packing | None = None
    # The names in the source of the tensors that it is made from.
    origins: tuple[str, ...] = ()
    # Whether `rules.merge` has joined the ranks' shares.
    is_merged: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether its elements share bytes. Then `tensor` is just those bytes."""
        return self.packing is not None or self.header.get("dtype") in PACKED_BITS

    def holding(self, tensor: Tensor) -> "Entry":
        return self._replace(tensor=tensor, is_changed=True)


@dataclass
class Checkpoint:
    """`config` is config.json, if any. This is what goes to destination number `rank` of `ranks`."""

    path: str
    entries: dict[str, Entry]
    config: dict[str, Any]
    # For each file, all in its header that is not a tensor.
    rests: dict[str, Header]
    # The library that loads it, if that reads none of the quantised formats.
    reader: str | None = None
    rank: int = 0
    ranks: int = 1
    # What the user should be told.
    notes: list[str] = field(default_factory=list)
    # Doubts about the source, which the notes of every result repeat.
    cautions: Sequence[str] = ()
    # The names in the folder's other checkpoints, such as a pipeline's other models.
    names_elsewhere: Collection[str] = ()
    # False for arrays of measurements, which have no quantised forms, and of which a cast spares none.
    holds_weights: bool = True
    # What a state dict holds beside tensors, as JSON's types. One that cannot be read safely is the error that says so.
    values: dict[str, Any] = field(default_factory=dict)
    # Where the source is a list, the checkpoints of the other ranks, until they are merged.
    peers: Sequence["Checkpoint"] = ()
    # What it was before the rules.
    before: "Checkpoint | None" = None
    # For tensors that a rule passed over, why it did.
    reasons: dict[str, str] = field(default_factory=dict)

    @cached_property
    def model(self) -> Architecture:
        return Architecture(self.config)

    def metadata(self, shard: str) -> dict[str, str]:
        return self.rests[shard].get(METADATA) or {}

    @property
    def quantized(self) -> dict[str, Quantized]:
        return {name: entry.tensor for name, entry in self.entries.items() if isinstance(entry.tensor, Quantized)}

    def choose(self, matches: Sequence[str], is_drop: bool = False) -> list[str]:
        """The names that fit any of these shell patterns, each of which must fit some, here or elsewhere."""
        own, option = ([*self.entries, *self.values], "--drop") if is_drop else (list(self.entries), "--match")
        names, chosen = {*own, *self.names_elsewhere}, set[str]()
        for match in matches:
            # Only a wildcard needs a pass over the names, so a list of every name takes linear time.
            found = {match, match.strip()} & names
            if not set(match).isdisjoint("*?["):
                found.update(filter(re.compile(fnmatch.translate(match.strip())).match, names))
            if not found:
                raise ValueError(f"{option} {match!r} fits no whole name in {self.with_examples(match)}")
            chosen |= found
        if chosen.isdisjoint(own):
            raise NothingToChange(f"{option} fits no whole name in {self.with_examples('')}")
        return [name for name in own if name in chosen]

    def with_examples(self, wanted: str) -> str:
        near = [name for name in self.entries if fnmatch.fnmatchcase(name.lower(), f"*{wanted.strip().lower()}*")]
        examples = ", ".join(f"{name!r:.100}" for name in (near or list(self.entries))[:3]) or "none: it is empty"
        return f"{self.path}, which has tensors such as {examples}"

    def tensor(self, name: str) -> Tensor:
        if (entry := self.entries[name]).packing:
            raise ValueError(f"it is quantised as {entry.packing.type}: dequantize it first")
        if entry.is_packed:
            raise TypeError(f"it has dtype {entry.header['dtype']}: expected one whose elements are whole bytes")
        return entry.tensor

    def replace(self, replacements: Mapping[str, Iterable[tuple[str, Entry]]]) -> None:
        """Replace the entry of each name in `replacements` by any number of (name, entry) pairs, keeping the order."""
        kept = self.entries.items()
        self.entries = by_name(new for name, entry in kept for new in replacements.get(name, [(name, entry)]))


def by_name(named: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, entry in named:
        if name in entries or name == METADATA:
            raise ValueError(f"two things would be named {name!r:.200}, so one would be lost: expected distinct names")
        entries[name] = entry
    return entries


def label(name: str) -> str:
    """What an error calls a tensor."""
    return f"tensor {name!r:.200}"


@contextmanager
def naming(tensor: str, hint: str = "") -> Iterator[None]:
    """Say which tensor a refusal is about."""
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        if str(error).startswith(label(tensor)):
            raise
        raise type(error)(f"{label(tensor)}: {error}{hint}") from None
