"""Data in a thread's registers, tracked byte by byte while generating, so that any rearrangement is a few `prmt`s."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from restride.backends.cuda.kernel import GLOBAL, Block
from restride.jit.casts import convert
from restride.jit.code import I32, I64, Type, Value, integers
from restride.plan.conversion import Conversion


class Byte(NamedTuple):
    word: Value
    position: int


def load(pointer: Value, nbytes: int) -> list[Byte]:
    """One access, aligned to its size."""
    return split(pointer.load(integers(nbytes) if nbytes <= 4 else integers(4, nbytes // 4), nbytes))


def store(pointer: Value, data: Sequence[Byte]) -> None:
    pointer.store(join(data), len(data))


def split(value: Value) -> list[Byte]:
    """The bytes of an integer, or of a vector of 32-bit words."""
    nbytes, code = value.type.nbytes, value.code
    if nbytes <= 4:
        words = [value.resize(32)]
    else:
        vector = value.as_units(4)
        words = [code.emit(I32, f"extractelement {vector}, i32 {lane}") for lane in range(nbytes // 4)]
    return [Byte(words[index // 4], index % 4) for index in range(nbytes)]


def join(data: Sequence[Byte]) -> Value:
    """An integer of up to 4 bytes, or a vector of 32-bit words."""
    if len(data) <= 4:
        return _word(data).resize(8 * len(data))
    code, type = data[0].word.code, integers(4, len(data) // 4)
    vector = Value(code, type, "poison")
    for lane in range(type.lanes):
        vector = code.emit(type, f"insertelement {vector}, {_word(data[4 * lane : 4 * lane + 4])}, i32 {lane}")
    return vector


def _word(data: Sequence[Byte]) -> Value:
    """A word that starts with `data`. Each `prmt` picks four of the eight bytes of two words."""
    result, *others = dict.fromkeys(byte.word for byte in data)
    picks = [byte.position for byte in data]
    if not others and picks == list(range(len(data))):
        return result
    for other in others or [result]:
        picks = [4 + byte.position if byte.word is other else pick for byte, pick in zip(data, picks)]
        selector = result.like(sum(pick << 4 * place for place, pick in enumerate(picks)))
        result, picks = result.code.call("llvm.nvvm.prmt", I32, result, other, selector), list(range(len(data)))
    return result


def accesses(needed: Collection[int], width: int, allowed: Collection[int]) -> Iterator[range]:
    """The fewest aligned accesses of up to `width` bytes that cover the offsets `needed`, and touch only `allowed`."""

    def cover(span: range) -> Iterator[range]:
        parts = [span] if len(span) == 1 else [span[: len(span) // 2], span[len(span) // 2 :]]
        used = [part for part in parts if any(offset in needed for offset in part)]
        if used == parts and all(offset in allowed for offset in span):
            yield span
        else:
            for part in used:
                yield from cover(part)

    for start in sorted({offset - offset % width for offset in needed}):
        yield from cover(range(start, start + width))


def cast(block: Block, element: Sequence[Byte], conversion: Conversion | None, row: Value | None) -> Sequence[Byte]:
    """`row` is the element's row in the table of scales and biases."""
    if conversion is None:
        return element
    bits, coefficients = join(element), None
    if row is not None:
        type = Type("double" if conversion.working_dtype.itemsize == 8 else "float")
        if conversion.table_on_device:
            start = block.table.load(GLOBAL, I64.nbytes) + row.resize(64) * (2 * type.nbytes)
        else:
            start = block.table + row * (2 * type.nbytes)
        coefficients = start.load(type, type.nbytes), (start + type.nbytes).load(type, type.nbytes)
    return split(convert(bits.bitcast(I64) if bits.type.lanes else bits, conversion, block.target, coefficients))
