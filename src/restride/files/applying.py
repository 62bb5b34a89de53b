"""Applying a list of rules, and saying what they did."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from restride.files import conventions, quantization_config
from restride.files.checkpoint import Checkpoint
from restride.files.lazy import Lazy
from restride.files.steps import Relayout, Rule


class Report(NamedTuple):
    summary: str
    notes: Sequence[str] = ()


def apply_rules(rules: Sequence[Rule], before: Checkpoint, ranks: int) -> list[Checkpoint]:
    """The checkpoint after the rules, once for each rank. Only `rules.shard` makes them differ."""
    # With only patterns and casts, and no quantization_config, a tensor that is named like a scale is left unpaired.
    if quantization_config.description(before.config) or not all(isinstance(rule.apply, Relayout) for rule in rules):
        conventions.pair_up(before, next((rule.source_block for rule in rules if rule.source_block), None))
    results = [replace(before, entries=dict(before.entries), rank=rank, ranks=ranks, notes=[]) for rank in range(ranks)]
    for checkpoint in results:
        for rule in rules:
            rule.apply(checkpoint)
    return results


def report_on(checkpoint: Checkpoint) -> Report:
    entries = list(checkpoint.entries.values())
    if len(entries) == 1 and isinstance(only := entries[0].tensor, Lazy):
        return Report(f"{only.dtype} {only.shape}", checkpoint.notes)
    return Report(f"{sum(entry.is_changed for entry in entries)} of {len(entries)} tensors changed", checkpoint.notes)
