"""Rearranges a block in 16-byte vectors, for C compilers that have vector extensions.

Given a shuffle for which the core has no instruction, GCC moves one lane at a time. So this looks for a network of
zips or unzips, which SSE2 and NEON both have. Those do every transposition, and split or merge any number of channels.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.export.blocks import BlockDims, Place, runs_of
from restride.export.program import Program
from restride.export.terms import TRUTH, Term, word

VECTOR_BYTES = 16
# What the preprocessor can find: vectors, and vectors with an instruction for any shuffle of bytes.
HAS_VECTORS = Term("macro", TRUTH, (), "RESTRIDE_VECTORS")
HAS_BYTE_SHUFFLES = Term("macro", TRUTH, (), "RESTRIDE_BYTE_SHUFFLES")
# 32 cells of bytes take five rounds.
_MOST_ROUNDS = 5

Lanes = tuple[int, ...]


class _Vector(NamedTuple):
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


def vector_moves(itemsize: int, place: Place, block: BlockDims, window: range) -> list[VectorMove]:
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
    loaded = [_Vector(load, tuple(range(at * count, (at + 1) * count))) for at, load in enumerate(loads)]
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
    riffled = tuple(lane + side for lane in range(count) for side in (0, count))
    evens, odds = (tuple(range(first, 2 * count, 2)) for first in (0, 1))
    return {"zip_low": riffled[:count], "zip_high": riffled[count:], "evens": evens, "odds": odds}


def _shuffle(left: _Vector, right: _Vector, lanes: Lanes) -> _Vector:
    name = next((name for name, step in network_steps(len(lanes)).items() if step == lanes), None)
    operation, detail = ("vector", name) if name else ("shuffle", lanes)
    term = Term(operation, left.term.kind, (left.term, right.term), detail)
    return _Vector(term, tuple((left.holds + right.holds)[lane] for lane in lanes))


def _zipped(vectors: list[_Vector]) -> list[_Vector]:
    """Riffle the first half of the elements with the second."""
    steps, half = network_steps(len(vectors[0].holds)), len(vectors) // 2
    pairs = zip(vectors[:half], vectors[half:])
    return [_shuffle(*pair, steps[name]) for pair in pairs for name in ("zip_low", "zip_high")]


def _unzipped(vectors: list[_Vector]) -> list[_Vector]:
    """The even elements, and then the odd ones."""
    steps, pairs = network_steps(len(vectors[0].holds)), list(zip(vectors[::2], vectors[1::2]))
    return [_shuffle(*pair, steps[name]) for name in ("evens", "odds") for pair in pairs]


def _reversed(vector: _Vector) -> _Vector:
    return _Vector(Term("vector", vector.term.kind, (vector.term,), "reverse"), vector.holds[::-1])


def _networks(loaded: list[_Vector], wanted: list[Lanes]) -> Iterator[list[Term]]:
    """The wanted vectors from rounds of zips alone, and from rounds of unzips alone, where either makes them all."""
    for mixed in (_zipped, _unzipped):
        vectors = loaded
        for _ in range(1 if len(loaded) % 2 else _MOST_ROUNDS + 1):
            made = {vector.holds: vector.term for vector in (*map(_reversed, vectors), *vectors)}
            if all(lanes in made for lanes in wanted):
                yield [made[lanes] for lanes in wanted]
                break
            vectors = vectors if len(loaded) % 2 else mixed(vectors)


def _picked(loaded: list[_Vector], wanted: Lanes) -> Term:
    """One vector, by taking its lanes from one loaded vector after another."""
    first, *others = [vector for vector in loaded if set(vector.holds) & set(wanted)]
    if first.holds == wanted:
        return first.term

    def joined(left: _Vector, right: _Vector) -> _Vector:
        both = left.holds + right.holds
        return _shuffle(left, right, tuple(both.index(at) if at in both else lane for lane, at in enumerate(wanted)))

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
