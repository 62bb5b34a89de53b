"""Making one checkpoint of those of several ranks: `rules.merge` joins some tensors, and the rest must be equal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from restride.files import blocks, fused
from restride.files.blocks import WHOLE, Quantized, Tensor
from restride.files.checkpoint import Checkpoint, Entry, FusedParts, label, naming
from restride.files.lazy import Lazy, reshaped
from restride.files.steps import sections, wrapped
from restride.files.tiles import Box, dense

_ADVICE = "expected a rules.merge that names it, or a rules.drop"


class Replicated(Lazy):
    """Copies of one tensor, which are compared as they are read. In `complaint`, {} is the one that differs."""

    def __init__(self, copies: Sequence[Lazy], name: str, complaint: str) -> None:
        first = copies[0]
        super().__init__(first.shape, first.dtype, first.order, 2 * max(each.element_bytes for each in copies))
        self.copies, self.name, self.complaint = copies, name, complaint

    def read(self, box: Box) -> np.ndarray:
        first = dense(self.copies[0].read(box))
        for number, copy in enumerate(self.copies[1:], 1):
            if not np.array_equal(first.view(np.uint8), dense(copy.read(box)).view(np.uint8)):
                raise ValueError(f"{self.name} {self.complaint.format(number)}")
        return first


def replicated(copies: Sequence[Lazy], name: str, complaint: str) -> Lazy:
    if len(copies) == 1 or not copies[0].nbytes:
        return copies[0]
    # A box has at least one dim.
    shape = copies[0].shape
    return reshaped(Replicated([reshaped(copy, shape or [1]) for copy in copies], name, complaint), shape)


def merge(checkpoint: Checkpoint, matches: Sequence[str], dim: int, ratio: Sequence[int] | None) -> None:
    ranks = [checkpoint, *checkpoint.peers]
    for name in checkpoint.choose(matches):
        with naming(name):
            entry = _entries(ranks, name)[0]
            if entry.is_merged:
                raise ValueError("it has been merged already: expected one rules.merge to name it")
            tensors = [rank.tensor(name) for rank in ranks]
            axes = [wrapped(tensor, dim) for tensor in tensors]
            cuts = [
                sections(tensor.shape[axis], ratio or fused.extents_along(rank, name, axis))
                for rank, tensor, axis in zip(ranks, tensors, axes)
            ]
            if len(set(map(len, cuts))) > 1:
                raise ValueError("it has other fused parts on other ranks: expected their ratio")
            parts = [list(map(blocks.narrowed, tensors, axes, shares)) for shares in zip(*cuts)]
            entry = entry.holding(_joined([share for part in parts for share in part], axes[0], name))
            if entry.parts and entry.parts.dim == axes[0]:
                extents = tuple(sum(map(len, shares)) for shares in zip(*cuts))
                entry = entry._replace(parts=FusedParts(axes[0], extents) if len(extents) > 1 else None)
            for rank in ranks:
                rank.entries[name] = entry._replace(is_merged=True)


def _joined(tensors: Sequence[Tensor], dim: int, name: str) -> Tensor:
    """Where a block spans the whole dim, `shard` gave every rank the same scales."""
    first, parts = tensors[0], [tensor for tensor in tensors if isinstance(tensor, Quantized)]
    if isinstance(first, Quantized) and len(parts) == len(tensors) and len(set(map(_beside_data, parts))) == 1:
        block = (*[1] * (len(first.shape) - 2), *first.scheme.block)
        if block[first.dims[dim]] == WHOLE and all(part.scheme == first.scheme for part in parts):
            complaint = "has other scales on other ranks: dequantize first, and quantize last"
            planes: dict[str, Any] = {
                field: replicated([getattr(part, field) for part in parts], label(name), complaint)
                for field in _planes(first).keys() - {"data"}
            }
            planes["data"] = blocks.joined([part.data for part in parts], first.dims[dim])
            return first._replace(**planes)
    return blocks.joined(tensors, dim)


def unite(checkpoint: Checkpoint) -> None:
    """Have done with the other ranks, whose tensors are either merged by now or copies of this one's."""
    ranks = [checkpoint, *checkpoint.peers]
    for name in dict.fromkeys(name for rank in ranks for name in rank.entries):
        with naming(name):
            entries = _entries(ranks, name)
            if not entries[0].is_merged:
                tensor = _the_same([entry.tensor for entry in entries], name)
                checkpoint.entries[name] = entries[0]._replace(tensor=tensor)
    for number, peer in enumerate(checkpoint.peers, 1):
        if peer.config != checkpoint.config:
            checkpoint.notes.append(f"The ranks' configs differ. The result has that of {checkpoint.path}.")
        for name, value in peer.values.items():
            if checkpoint.values.setdefault(name, value) != value:
                checkpoint.values[f"{name}@rank{number}"] = value
    checkpoint.peers = ()


def _entries(ranks: Sequence[Checkpoint], name: str) -> list[Entry]:
    for rank in ranks:
        if name not in rank.entries:
            raise ValueError(f"it is not in {rank.path}: expected it on every rank, or a rules.drop")
    return [rank.entries[name] for rank in ranks]


def _the_same(tensors: Sequence[Tensor], name: str) -> Tensor:
    first = tensors[0]
    for number, tensor in enumerate(tensors):
        if _form(tensor) != _form(first):
            raise ValueError(f"it is {_form(first)} on rank 0 and {_form(tensor)} on rank {number}: {_ADVICE}")
    complaint = f"differs between ranks 0 and {{}}: {_ADVICE}"
    if isinstance(first, Lazy):
        return replicated([tensor for tensor in tensors if isinstance(tensor, Lazy)], label(name), complaint)
    planes: dict[str, Any] = {
        field: replicated([getattr(tensor, field) for tensor in tensors], label(name), complaint)
        for field in _planes(first)
    }
    return first._replace(**planes)


def _planes(tensor: Quantized) -> dict[str, Lazy]:
    return {field: plane for field, plane in tensor._asdict().items() if isinstance(plane, Lazy)}


def _beside_data(tensor: Quantized) -> tuple[str, ...]:
    return tuple(f"{field} {_form(plane)}" for field, plane in _planes(tensor).items() if field != "data")


def _form(tensor: Tensor) -> str:
    if isinstance(tensor, Lazy):
        return f"{tensor.dtype} {tensor.shape}"
    return f"{tensor.scheme} ({', '.join(map(_form, _planes(tensor).values()))})"
