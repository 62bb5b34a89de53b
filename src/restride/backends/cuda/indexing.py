"""From a flat index to offsets. The host turns each extent into a multiplier and a shift, so no kernel divides."""

from collections.abc import Sequence

from restride.backends.cuda.block import Block
from restride.jit.code import Value
from restride.plan.nest import Loop


def multiplier_and_shift(divisor: int, bits: int) -> tuple[int, int]:
    shift = (divisor - 1).bit_length()
    # Long division, in digits that keep every dividend within a recipe's 64 bits.
    quotient, rest, digit_bits = 0, (1 << shift) - divisor, 32 if bits == 32 else 16
    for _ in range(bits // digit_bits):
        quotient, rest = quotient << digit_bits | (rest << digit_bits) // divisor, rest << digit_bits
        rest = rest % divisor if digit_bits < bits else 0
    return quotient + 1, shift


def divide_by(index: Value, divisor: Value, multiplier: Value, shift: Value) -> tuple[Value, Value]:
    """The quotient and remainder of an index whose top bit is clear, by Granlund and Montgomery's method."""
    bits = index.type.element_bits
    product = index.resize(2 * bits) * multiplier.resize(2 * bits)
    quotient = ((product >> bits).resize(bits) + index) >> shift
    return quotient, index - quotient * divisor


def divisor_words(name: str, divisor: int, bits: int) -> dict[str, int]:
    multiplier, shift = multiplier_and_shift(divisor, bits)
    return {f"{name}.extent": divisor, f"{name}.multiplier": multiplier, f"{name}.shift": shift}


def divide(block: Block, index: Value, name: str) -> tuple[Value, Value]:
    """The quotient and remainder of `index` by the divisor that the launch passes as `divisor_words(name, ...)`."""
    return divide_by(index, *(block.word(f"{name}.{part}", index.type) for part in ("extent", "multiplier", "shift")))


def loop_words(name: str, loops: Sequence[Loop], bits: int) -> dict[str, int]:
    words: dict[str, int] = {}
    for position, loop in enumerate(loops):
        words |= divisor_words(f"{name}{position}", loop.extent, bits)
        words |= {f"{name}{position}.{operand}": stride for operand, stride in enumerate(loop.strides)}
    return words


def locate(block: Block, index: Value, name: str, rank: int, operands: int = 3) -> list[Value]:
    """Each operand's offset at a flat index into the loops that `loop_words` was given, fastest first."""
    offsets = [index.like(0)] * operands
    for position in range(rank):
        index, step = divide(block, index, f"{name}{position}") if position < rank - 1 else (index, index)
        for operand in range(operands):
            offsets[operand] += step * block.word(f"{name}{position}.{operand}", index.type)
    return offsets
