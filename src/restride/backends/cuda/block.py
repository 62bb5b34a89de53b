"""What a kernel sees of the GPU: its thread and block, the block's barrier and shared memory, and its parameters."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from restride.backends.cuda import tuning
from restride.caches import cached
from restride.jit.code import I32, I64, POINTER, VOID, Code, Type, Value
from restride.jit.structs import WORD
from restride.jit.target import Target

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
