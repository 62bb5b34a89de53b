"""`gather` on CUDA: a thread reads one entry, and moves the element that it names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride.arrays.operand import Operand
from restride.backends.cuda import driver, registers, tuning
from restride.backends.cuda.gather import uploaded
from restride.backends.cuda.indexed import report_of
from restride.backends.cuda.kernel import GLOBAL, Block, locate, loop_words
from restride.backends.cuda.problem import ElementKind, Launch, Problem, alignment_of
from restride.backends.cuda.queue import queue_for
from restride.jit.code import integers
from restride.layout.rounding import ceil_div
from restride.plan.conversion import find_conversion
from restride.plan.index import Digit
from restride.plan.nest import DESTINATION, ONCE, SOURCE, Loop, Nest


@dataclass(frozen=True)
class GatherElements:
    """A loop's third stride is the index's. A bad entry's element is skipped, or if the kernel `clears`, is 0."""

    element: ElementKind
    load_bytes: int
    store_bytes: int
    entry_bytes: int
    rank: int
    bits: int
    clears: bool
    name = "restride_gather"
    table_bytes = 0

    def generate(self, block: Block) -> None:
        code, count, extent = block.code, block.word("count", integers(self.bits // 8)), block.word("extent")
        with block.each_share(count, 1) as (first,):
            number = first + block.thread.resize(self.bits)
            with code.when(number < count):
                read, written, place = locate(block, number, "loop", self.rank)
                entry = (block.word("index", GLOBAL) + place).load(integers(self.entry_bytes), self.entry_bytes)
                entry = entry.resize(64, signed=True)
                wrapped, end = (entry < 0).select(entry + extent, entry), block.destination + written
                for fits in code.cases(wrapped.compare("ult", "olt", extent)):
                    if fits:
                        start = block.source + read + wrapped * block.word("stride")
                        offsets = range(0, self.element.source_bytes, self.load_bytes)
                        loaded = [byte for at in offsets for byte in registers.load(start + at, self.load_bytes)]
                        data = registers.cast(block, loaded, self.element.conversion, None)
                    else:
                        registers.store(block.word("report", GLOBAL), registers.split(entry) + registers.split(extent))
                        data = registers.split(code.constant(integers(1), 0)) * self.element.destination_bytes
                    for at in range(0, len(data), self.store_bytes) if fits or self.clears else ():
                        registers.store(end + at, data[at : at + self.store_bytes])


def run(
    loops: Sequence[Loop],
    gathered: Digit,
    operands: Sequence[Operand],
    clears: bool,
    allocate: Callable[[int], Operand | None],
) -> None:
    """`operands` are the source, the destination and the index, which if it is on the host is C-ordered."""
    source, destination, index = operands
    device, dtypes = source.description.device, [side.description.dtype for side in (source, destination)]
    gpu, entry_bytes = driver.device_named(device), index.description.dtype.itemsize
    report, is_on_host = report_of(gpu), index.description.device == "cpu"
    report.raise_any(device)
    if not is_on_host and alignment_of(entry_bytes, index.address, *(loop.strides[2] for loop in loops)) < entry_bytes:
        raise ValueError(f"an index on {device} is misaligned: expected each entry at a multiple of its size")
    conversion = find_conversion(dtypes[SOURCE], dtypes[DESTINATION])
    sizes = [dtype.itemsize for dtype in (conversion or dtypes)[:2]]
    # A conversion may be narrower than the dtypes, such as that of each half of a complex number.
    halves = Loop(dtypes[SOURCE].itemsize // sizes[SOURCE], (*sizes, 0))
    ordered = sorted((loop for loop in (*loops, halves) if loop.extent > 1), key=lambda loop: abs(loop.destination))
    nest = Nest(tuple(ordered), (source.address, destination.address, 0)).merged()
    step = alignment_of(tuning.VECTOR, gathered.stride)
    problem = Problem(nest, ElementKind(sizes[SOURCE], sizes[DESTINATION], conversion)).in_units(step)
    loops, element = problem.loops or (ONCE,), problem.element
    count = math.prod(loop.extent for loop in loops)
    entries = sum(abs(loop.strides[2]) * loop.extent for loop in loops)
    bits = problem.index_bits(count, entries)
    load_bytes = alignment_of(step, problem.alignment(SOURCE), element.source_bytes)
    store_bytes = alignment_of(problem.alignment(DESTINATION), element.destination_bytes)
    kernel = GatherElements(element, load_bytes, store_bytes, entry_bytes, len(loops), bits, clears)
    words = loop_words("loop", loops, bits) | {"count": count, "report": report.on_device, **gathered._asdict()}
    pointers: list[Any] = [side.handle for side in operands[: 2 if is_on_host else 3]]
    on_host: list[np.ndarray] = [index.to_numpy()] if is_on_host else []
    with uploaded(device, on_host, pointers, allocate) as copies:
        words["index"] = [*pointers, *copies][2].address
        blocks = min(ceil_div(count, tuning.THREADS), tuning.MAX_BLOCKS)
        with driver.in_order(gpu, [*pointers, *copies]) as stream:
            launch = Launch(kernel, blocks, words, source.address, destination.address)
            queue_for(device, None).submit_planned(stream, [launch], b"")
