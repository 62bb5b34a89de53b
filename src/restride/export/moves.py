"""Straight-line code for a small block of elements: one at a time, in words, or in vectors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.export.ir import TRUTH, UNSIGNED, CType, Number, Program, Term, as_index, word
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


class Pointers(NamedTuple):
    """Two byte pointers, and a row of the table of scales and biases."""

    source: Term
    destination: Term
    coefficient: Term

    def moved(self, count: Number, step: Strides) -> Pointers:
        return Pointers(*(start + as_index(count) * stride for start, stride in zip(self, step)))

    def named(self, program: Program, stem: str = "") -> Pointers:
        return Pointers(*(program.let(stem + name, term) for name, term in zip(("from", "to", "entry"), self)))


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


def cast_elements(program: Program, plan: Plan, place: Pointers, block: BlockDims) -> None:
    source = CType(f"{program.name}_input", integers(plan.source_itemsize))
    destination = CType(f"{program.name}_output", integers(plan.destination_itemsize))
    for start, elements in runs_of(place, block).items():
        for offset, element in elements.items():
            operands = (element.run + element.offset).load(source), element.coefficient
            program.assign((start + offset).load(destination), Term("cast", destination, operands))


def move_words(
    program: Program, plan: Plan, place: Pointers, block: BlockDims, units: tuple[int, int], origin: int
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


def move_vectors(program: Program, plan: Plan, place: Pointers, block: BlockDims, window: range) -> None:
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


def runs_of(place: Pointers, block: BlockDims) -> dict[Term, dict[int, SourceElement]]:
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


# --- Rearranges a block in 16-byte vectors, for C compilers that have vector extensions.
#
# Given a shuffle for which the core has no instruction, GCC moves one lane at a time. So this looks for a network of
# zips or unzips, which SSE2 and NEON both have. Those do every transposition, and split or merge any number of
# channels.

VECTOR_BYTES = 16
# What the preprocessor can find: vectors, and vectors with an instruction for any shuffle of bytes.
HAS_VECTORS = Term("macro", TRUTH, (), "RESTRIDE_VECTORS")
HAS_BYTE_SHUFFLES = Term("macro", TRUTH, (), "RESTRIDE_BYTE_SHUFFLES")
# The largest block has 32 cells of bytes, and takes log2(32) rounds of zips.
_MOST_ROUNDS = 5

Lanes = tuple[int, ...]


class _TrackedVector(NamedTuple):
    """How a vector is made, and which of the loaded elements it then holds."""

    term: Term
    holds: Lanes


class VectorMove(NamedTuple):
    """(address, vector) pairs to store, and the macro, such as HAS_BYTE_SHUFFLES, under which they are cheap."""

    stores: list[tuple[Term, Term]]
    needs: Term

    def write(self, program: Program) -> None:
        names: dict[Term, Term] = {}

        def named(term: Term) -> Term:
            if term not in names:
                operands = term.operands if term.operation == "memory" else tuple(map(named, term.operands))
                names[term] = program.let(f"v{len(names)}", Term(term.operation, term.kind, operands, term.detail))
            return names[term]

        for address, value in [(address, named(value)) for address, value in self.stores]:
            program.assign(address.load(value.kind), value)


def vector_moves(itemsize: int, place: Pointers, block: BlockDims, window: range) -> list[VectorMove]:
    """Ways to move a block, given the bytes to load from each source run. The first that the core has is the best."""
    runs, count = runs_of(place, block), VECTOR_BYTES // itemsize
    kind = word(itemsize, count)
    starts = list(dict.fromkeys(element.run for elements in runs.values() for element in elements.values()))
    if any(len(elements) % count for elements in runs.values()):
        return []
    addresses = [start + at * itemsize for start, elements in runs.items() for at in range(0, len(elements), count)]
    if len(starts) == 1 and len(window) == itemsize:
        repeated = Term("vector", kind, ((starts[0] + window.start).load(word(itemsize)),), "splat")
        return [VectorMove([(address, repeated) for address in addresses], HAS_VECTORS)]
    if len(window) % VECTOR_BYTES:
        return []

    loads = [(start + offset).load(kind) for start in starts for offset in window[::VECTOR_BYTES]]
    loaded = [_TrackedVector(load, tuple(range(at * count, (at + 1) * count))) for at, load in enumerate(loads)]
    picks = [
        (starts.index(run) * len(window) + offset - window.start) // itemsize
        for elements in runs.values()
        for run, offset, _ in elements.values()
    ]
    wanted = [tuple(picks[at : at + count]) for at in range(0, len(picks), count)]

    def move(values: Sequence[Term], needs: Term) -> VectorMove:
        return VectorMove(list(zip(addresses, values)), needs)

    direct = [_picked(loaded, lanes) for lanes in wanted]
    cheap = min(_networks(loaded, wanted), key=_instructions, default=None)
    if itemsize >= 4:
        return [move(min(cheap or direct, direct, key=_instructions), HAS_VECTORS)]
    moves = [move(cheap, HAS_VECTORS)] if cheap else []
    if not cheap or _instructions(direct) < _instructions(cheap):
        moves.insert(0, move(direct, HAS_BYTE_SHUFFLES))
    return moves


def network_steps(count: int) -> dict[str, Lanes]:
    """The shuffles of two vectors of `count` lanes that networks are made of."""
    interleaved = tuple(lane + side for lane in range(count) for side in (0, count))
    evens, odds = (tuple(range(first, 2 * count, 2)) for first in (0, 1))
    return {"zip_low": interleaved[:count], "zip_high": interleaved[count:], "evens": evens, "odds": odds}


def _shuffle_pair(left: _TrackedVector, right: _TrackedVector, lanes: Lanes) -> _TrackedVector:
    name = next((name for name, step in network_steps(len(lanes)).items() if step == lanes), None)
    operation, detail = ("vector", name) if name else ("shuffle", lanes)
    term = Term(operation, left.term.kind, (left.term, right.term), detail)
    return _TrackedVector(term, tuple((left.holds + right.holds)[lane] for lane in lanes))


def _zipped(vectors: list[_TrackedVector]) -> list[_TrackedVector]:
    """Interleave the first half of the elements with the second."""
    steps, half = network_steps(len(vectors[0].holds)), len(vectors) // 2
    pairs = zip(vectors[:half], vectors[half:])
    return [_shuffle_pair(*pair, steps[name]) for pair in pairs for name in ("zip_low", "zip_high")]


def _unzipped(vectors: list[_TrackedVector]) -> list[_TrackedVector]:
    """The even elements, and then the odd ones."""
    steps, pairs = network_steps(len(vectors[0].holds)), list(zip(vectors[::2], vectors[1::2]))
    return [_shuffle_pair(*pair, steps[name]) for name in ("evens", "odds") for pair in pairs]


def _reversed(vector: _TrackedVector) -> _TrackedVector:
    return _TrackedVector(Term("vector", vector.term.kind, (vector.term,), "reverse"), vector.holds[::-1])


def _networks(loaded: list[_TrackedVector], wanted: list[Lanes]) -> Iterator[list[Term]]:
    """The wanted vectors from rounds of zips alone, and from rounds of unzips alone, where either makes them all."""
    for mixed in (_zipped, _unzipped):
        vectors = loaded
        for _ in range(1 if len(loaded) % 2 else _MOST_ROUNDS + 1):
            made = {vector.holds: vector.term for vector in (*map(_reversed, vectors), *vectors)}
            if all(lanes in made for lanes in wanted):
                yield [made[lanes] for lanes in wanted]
                break
            vectors = vectors if len(loaded) % 2 else mixed(vectors)


def _picked(loaded: list[_TrackedVector], wanted: Lanes) -> Term:
    """One vector, by taking its lanes from one loaded vector after another."""
    first, *others = [vector for vector in loaded if set(vector.holds) & set(wanted)]
    if first.holds == wanted:
        return first.term

    def joined(left: _TrackedVector, right: _TrackedVector) -> _TrackedVector:
        both = left.holds + right.holds
        return _shuffle_pair(
            left, right, tuple(both.index(at) if at in both else lane for lane, at in enumerate(wanted))
        )

    return functools.reduce(joined, others or [first], first).term


def _instructions(values: Sequence[Term]) -> int:
    """Roughly what SSE takes. It has one instruction for a zip, or for any two lanes of 8 bytes."""
    seen: set[Term] = set()
    pending, total = list(values), 0
    while pending:
        term = pending.pop()
        if term in seen or term.operation == "memory":
            continue
        seen.add(term)
        pending += term.operands
        count = term.kind.type.lanes
        if term.detail == "reverse":
            total += {16: 7, 8: 4}.get(count, 1)
        elif term.detail in ("evens", "odds"):
            total += 3 if count > 4 else 1
        elif term.operation == "vector" or count == 2 or len(set(term.operands)) == 1:
            total += 1
        else:
            total += 3 if count > 4 else 2
    return total
