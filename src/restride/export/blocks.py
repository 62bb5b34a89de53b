"""Straight-line code for a small block of elements: one at a time, in words, or in vectors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from restride.export.program import Program
from restride.export.terms import UNSIGNED, Kind, Number, Term, as_index, word
from restride.jit.code import integers
from restride.plan.plan import Plan

# Words are loaded this many at a time before they are stored, which hides the loads' latency in few registers.
_WORDS_AT_ONCE = 4


class Strides(NamedTuple):
    """A dim's strides. An `int` is an offset within one run of memory, whose elements may share a load or a store.

    A `Term`, even a constant one, leads to a separate run.
    """

    source: Number
    destination: Number
    coefficient: Number


class Place(NamedTuple):
    """Two byte pointers, and a row of the table of scales and biases."""

    source: Term
    destination: Term
    coefficient: Term

    def moved(self, count: Number, step: Strides) -> Place:
        return Place(*(start + as_index(count) * stride for start, stride in zip(self, step)))

    def named(self, program: Program, stem: str = "") -> Place:
        return Place(*(program.let(stem + name, term) for name, term in zip(("from", "to", "entry"), self)))


# The extent and the strides of each dim of a block.
BlockDims = Sequence[tuple[int, Strides]]


class SourceElement(NamedTuple):
    """Where an element of a block comes from: the start of a run, and an offset in it."""

    run: Term
    offset: int
    coefficient: Term


def source_window(block: BlockDims, itemsize: int) -> range:
    """The bytes that a block takes from each source run."""
    reaches = [(extent - 1) * step.source for extent, step in block if isinstance(step.source, int)]
    return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + itemsize)


def cast_elements(program: Program, plan: Plan, place: Place, block: BlockDims) -> None:
    source = Kind(f"{program.name}_input", integers(plan.source_itemsize))
    destination = Kind(f"{program.name}_output", integers(plan.destination_itemsize))
    for start, elements in runs_of(place, block).items():
        for offset, element in elements.items():
            operands = (element.run + element.offset).load(source), element.coefficient
            program.assign((start + offset).load(destination), Term("cast", destination, operands))


def move_words(
    program: Program, plan: Plan, place: Place, block: BlockDims, units: tuple[int, int], origin: int
) -> None:
    """Load words of `units[0]` bytes, which lie from `origin` on in each run, and store words of `units[1]`."""
    itemsize, (load_unit, store_unit) = plan.source_itemsize, units
    loaded: dict[tuple[Term, int], Term] = {}

    def assemble(elements: dict[int, SourceElement], position: int) -> Term:
        # Bytes that come from one word, and move equally far, share a shift and a mask.
        masks: dict[tuple[Term, int], int] = {}
        for byte in range(store_unit):
            within = (position + byte) % itemsize
            run, offset, _ = elements[position + byte - within]
            found = (offset + within - origin) % load_unit
            key = run, offset + within - found
            if key not in loaded:
                value = (run + key[1]).load(word(load_unit))
                single = len(stores) == 1 and load_unit == store_unit <= itemsize
                loaded[key] = value if single else program.let(f"{'b' if load_unit == 1 else 'w'}{len(loaded)}", value)
            masks[loaded[key], byte - found] = masks.get((loaded[key], byte - found), 0) | 0xFF << 8 * byte
        parts = [_shifted(bits, 8 * distance, mask) for (bits, distance), mask in masks.items()]
        if load_unit == store_unit and list(masks.values()) == [256**store_unit - 1]:
            return next(iter(masks))[0]
        return functools.reduce(operator.or_, parts).to(word(store_unit))

    stores = [
        (start, elements, position)
        for start, elements in runs_of(place, block).items()
        for position in range(0, len(elements) * itemsize, store_unit)
    ]
    for first in range(0, len(stores), _WORDS_AT_ONCE):
        batch = [(start + at, assemble(elements, at)) for start, elements, at in stores[first : first + _WORDS_AT_ONCE]]
        for address, value in batch:
            program.assign(address.load(word(store_unit)), value)


def move_vectors(program: Program, plan: Plan, place: Place, block: BlockDims, window: range) -> None:
    """Load `window` of each source run as one vector, and store each destination run as one."""
    itemsize, runs = plan.source_itemsize, runs_of(place, block)
    lanes = len(window) // itemsize
    starts = list(dict.fromkeys(element.run for elements in runs.values() for element in elements.values()))
    vectors = [
        program.let(f"v{index}", (start + window.start).load(word(itemsize, lanes)))
        for index, start in enumerate(starts)
    ]
    picks = [
        [starts.index(run) * lanes + (offset - window.start) // itemsize for run, offset, _ in elements.values()]
        for elements in runs.values()
    ]
    if lanes.bit_count() == 1 and picks == [list(range(lane, lanes * lanes, lanes)) for lane in range(lanes)]:
        results = _transpose(program, vectors)
    else:
        results = [_shuffle(vectors, pick) for pick in picks]
    for (start, elements), result in zip(runs.items(), results):
        if plan.conversion:
            rows = (element.coefficient for element in elements.values())
            result = Term("cast", word(plan.destination_itemsize, len(elements)), (result, *rows))
        program.assign(start.load(result.kind), result)


def runs_of(place: Place, block: BlockDims) -> dict[Term, dict[int, SourceElement]]:
    """For the start of each destination run, its elements by their offsets, in order."""
    runs: dict[Term, dict[int, SourceElement]] = {}
    for indices in itertools.product(*(range(extent) for extent, _ in reversed(block))):
        starts, offsets, coefficient = [place.source, place.destination], [0, 0], place.coefficient
        for index, (_, step) in zip(indices, reversed(block)):
            coefficient += as_index(index) * step.coefficient
            for side, stride in enumerate(step[:2]):
                if isinstance(stride, int):
                    offsets[side] += index * stride
                else:
                    starts[side] += as_index(index) * stride
        runs.setdefault(starts[1], {})[offsets[1]] = SourceElement(starts[0], offsets[0], coefficient)
    return {start: dict(sorted(elements.items())) for start, elements in runs.items()}


def _shifted(bits: Term, distance: int, mask: int) -> Term:
    wide, ones = bits.to(UNSIGNED), 256**bits.kind.type.nbytes - 1
    moved, kept = (wide << distance, ones << distance) if distance >= 0 else (wide >> -distance, ones >> -distance)
    return moved if kept % (1 << 32) == mask else moved & mask


def _shuffle(vectors: Sequence[Term], lanes: Sequence[int]) -> Term:
    return Term("shuffle", word(vectors[0].kind.type.element_bits // 8, len(lanes)), tuple(vectors), tuple(lanes))


def _transpose(program: Program, rows: list[Term]) -> list[Term]:
    """Transpose n vectors of n lanes: log2(n) rounds, each interleaving the two halves."""
    count, half = len(rows), len(rows) // 2
    halves = [[lane + side for lane in range(start, start + half) for side in (0, count)] for start in (0, half)]
    for round in range(half.bit_length()):
        mixed = [_shuffle(pair, lanes) for pair in zip(rows[:half], rows[half:]) for lanes in halves]
        rows = [program.let(f"v{round}_{index}", vector) for index, vector in enumerate(mixed)]
    return rows
