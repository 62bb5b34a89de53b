"""Stacked experts, which transformers reads in quantised form only as a matrix for each expert and projection."""

import re
from collections import defaultdict

import numpy as np

from restride.files import blocks
from restride.files.architecture import Architecture, Role
from restride.files.checkpoint import Checkpoint, Entry, label, naming
from restride.files.lazy import Lazy, Narrowed, Permuted, reshaped
from restride.files.loaders import splits_experts

# Llama 4's stacks, whose matrices are transposed.
_LLAMA4_PARTS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_LLAMA4_MATRIX = re.compile(r"(.*\.experts)\.([0-9]+)\.(gate_proj|up_proj|down_proj)\.weight")


def unstacked(model: Architecture, name: str, entry: Entry) -> dict[str, Entry]:
    """Each expert's matrices, or nothing if this is not a stack that the loader also reads in that form."""
    module, _, leaf = name.rpartition(".")
    stack, is_transposed = entry.tensor, splits_experts(model) and module.endswith(".experts")
    if not isinstance(stack, Lazy) or len(stack.shape) != 3:
        return {}
    parts = _LLAMA4_PARTS.get(leaf, []) if is_transposed else model.expert_parts(name)
    count, rows, columns = stack.shape
    if not parts or (columns if is_transposed else rows) % len(parts):
        return {}
    flat, found = reshaped(stack, (count * rows, columns)), {}
    for number in range(count):
        matrix: Lazy = Narrowed(flat, 0, range(number * rows, (number + 1) * rows))
        matrix = Permuted(matrix, (1, 0)) if is_transposed else matrix
        height = matrix.shape[0] // len(parts)
        for at, part in enumerate(parts):
            piece = Narrowed(matrix, 0, range(at * height, (at + 1) * height))
            found[f"{module}.{number}.{part}.weight"] = entry._replace(tensor=piece, is_changed=True, parts=None)
    return found


def round_scales(checkpoint: Checkpoint, dtype: np.dtype) -> None:
    """transformers unpacks integer experts to the type of their scales, which therefore has to be the model's."""
    packed = {
        name: each for name, each in checkpoint.quantized.items() if each.scheme.is_in_words and not each.original
    }
    if any(checkpoint.model.role(name) is Role.EXPERT for name in packed):
        for name, tensor in packed.items():
            rounded = blocks.with_scale_dtype(tensor, dtype, label(name))
            checkpoint.entries[name] = checkpoint.entries[name]._replace(tensor=rounded)


def arrange_for_loader(checkpoint: Checkpoint) -> None:
    """Llama 4's loader wants all experts apart in a compressed-tensors checkpoint, and stacked in any other."""
    model, entries = checkpoint.model, checkpoint.entries
    if not splits_experts(model):
        return
    if any(tensor.scheme.naming.is_compressed_tensors for tensor in checkpoint.quantized.values()):
        apart = {name: unstacked(model, name, entry) for name, entry in entries.items()}
        checkpoint.replace({name: pieces.items() for name, pieces in apart.items() if pieces})
        return
    counts: dict[str, int] = defaultdict(int)
    for found in filter(None, map(_LLAMA4_MATRIX.fullmatch, entries)):
        counts[found[1]] += found[3] == "down_proj"
    replacements: dict[str, list[tuple[str, Entry]]] = {}
    for module, count in counts.items():
        for leaf, parts in _LLAMA4_PARTS.items():
            names = [[f"{module}.{number}.{part}.weight" for part in parts] for number in range(count)]
            with naming(f"{module}.{leaf}"):
                stack = _stacked(checkpoint, names)
            replacements |= {name: [] for expert in names for name in expert}
            replacements[names[0][0]] = [(f"{module}.{leaf}", entries[names[0][0]].holding(stack))]
    checkpoint.replace(replacements)


def _stacked(checkpoint: Checkpoint, names: list[list[str]]) -> Lazy:
    tensors = [checkpoint.entries[name].tensor for expert in names for name in expert if name in checkpoint.entries]
    is_whole = names and len(tensors) == len(names) * len(names[0]) and len({each.shape for each in tensors}) == 1
    if not is_whole or not isinstance(rows := blocks.joined(tensors, 0), Lazy):
        raise ValueError("its experts cannot be stacked: expected floats of one shape for every expert")
    return Permuted(reshaped(rows, (len(names), rows.shape[0] // len(names), rows.shape[1])), (0, 2, 1))
