"""What every kernel is written with: its thread block and parameters, index arithmetic, and compiling it to PTX.

No kernel divides: the host turns each extent into a multiplier and a shift. Nothing here needs a driver.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from restride.backends.cuda import tuning
from restride.caches import cached
from restride.jit import compiler
from restride.jit.code import I32, I64, POINTER, VOID, Code, Type, Value
from restride.jit.structs import WORD
from restride.jit.target import Target
from restride.plan.nest import Loop

GLOBAL, SHARED = Type("ptr addrspace(1)"), Type("ptr addrspace(3)")


class Block:
    """Every kernel takes two pointers, a struct of named words, and a table if it asks for one."""

    def __init__(self, code: Code, target: Target, parameters: list[Value]) -> None:
        self.code, self.target = code, target
        self.source, self.destination = parameters[:2]
        self._structs = [Value(code, POINTER, parameter.name) for parameter in parameters[2:]]
        self.words: list[str] = []
        self.thread, self.index, self.count = (self._register(name, I32) for name in ("tid.x", "ctaid.x", "nctaid.x"))

    @property
    def table(self) -> Value:
        return self._structs[1]

    def word(self, name: str, type: Type = I64) -> Value:
        """The low bits of the word that each launch gives under `name`."""
        if name not in self.words:
            self.words.append(name)
        return (self._structs[0] + WORD * self.words.index(name)).load(type, WORD)

    def shared(self, name: str, nbytes: int) -> Value:
        self.code.declare(name, f"@{name} = internal addrspace(3) global [{nbytes} x i8] undef, align {tuning.LINE}")
        return Value(self.code, SHARED, f"@{name}")

    @contextmanager
    def each_share(self, count: Value, per_thread: int) -> Iterator[list[Value]]:
        """Generates a grid-stride loop over `count` items, of which each thread takes `per_thread` at a time.

        Gives the items of the block's first thread. Each other thread adds its own index to them.
        """
        per_block = tuning.THREADS * per_thread
        start, step = (blocks.resize(count.type.element_bits) * per_block for blocks in (self.index, self.count))
        with self.code.loop(count, start=start, step=step) as first:
            yield [first + ahead for ahead in range(0, per_block, tuning.THREADS)]

    def barrier(self) -> None:
        self.code.call("llvm.nvvm.barrier0", VOID)

    def nanoseconds(self) -> Value:
        return self._register("globaltimer", I64)

    def sleep(self, nanoseconds: int) -> None:
        self.code.call("llvm.nvvm.nanosleep", VOID, self.code.constant(I32, nanoseconds))

    def _register(self, name: str, type: Type) -> Value:
        return self.code.call(f"llvm.nvvm.read.ptx.sreg.{name}", type)


class KernelSpec(Hashable, Protocol):
    """All that the generated code depends on."""

    @property
    def name(self) -> str: ...

    @property
    def table_bytes(self) -> int: ...

    def generate(self, block: Block) -> None: ...


class Generated(NamedTuple):
    ir: str
    words: tuple[str, ...]


@cached
def generate(kernel: KernelSpec, target: Target) -> Generated:
    code = Code()
    structs = ["%words", f"[{kernel.table_bytes} x i8]"] if kernel.table_bytes else ["%words"]
    types = [GLOBAL, GLOBAL, *(Type(f"ptr byval({struct}) align {WORD}") for struct in structs)]
    with code.function(kernel.name, VOID, *types, prefix="ptx_kernel") as parameters:
        block = Block(code, target, parameters)
        kernel.generate(block)
    code.declare("%words", f"%words = type {{[{len(block.words)} x i64]}}")
    return Generated(str(code), tuple(block.words))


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


# The driver compiles PTX for any later GPU. Only conversions to bfloat16 and float8 need more than the first of these.
ARCHITECTURES = (70, 75, 80, 86, 89, 90)


def target_for(capability: int) -> Target:
    """`capability` is 90 for compute capability 9.0."""
    if capability < ARCHITECTURES[0]:
        raise ValueError(f"the GPU architecture sm_{capability} is too old: expected sm_{ARCHITECTURES[0]} or later")
    architecture = max(known for known in ARCHITECTURES if known <= capability)
    # LLVM takes the oldest PTX that an architecture allows. That lacks nanosleep on sm_70, and float8 from sm_89 on.
    features = {"+ptx63"} if architecture == 70 else {"+ptx81"} if architecture >= 89 else set()
    return Target("nvptx64-nvidia-cuda", f"sm_{architecture}", frozenset(features))


def compile_ptx(ir: str, target: Target) -> bytes:
    return compiler.cached_assembly(ir, target)
