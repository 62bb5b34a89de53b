"""The GPU's all-reduce kernel, and the tables that it shares with the other ranks and with the host.

Ranks push: each writes into the others' inboxes and reads only its own. So polling stays on the GPU, and a rank whose
kernel has finished is no longer needed. Each block of threads has inboxes, flags and a counter of its own, and works
with the same block of every other rank, one chunk in each round:

- One-shot: send the chunk to everyone, barrier, reduce it.
- Two-shot: send each rank its share, barrier, reduce one's own share and send that to everyone, barrier, collect.

The round's parity picks one of two sets of inboxes and flags. A rank is never more than a round ahead, so no barrier
closes a round. The counter stays on the device, which lets a graph replay the launch unchanged.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from restride.backends.cuda.kernel import GLOBAL, Block
from restride.backends.cuda.tuning import LINE, THREADS, VECTOR
from restride.collectives.host.structs import NamedLayout
from restride.collectives.reduction import add_residual, inverse_rms, reduce_elements, scale_elements
from restride.collectives.signature import EPS_SHIFT, CallSignature
from restride.formats.format import AMAX, Format
from restride.jit.casts import decode, lanes_of, vector_of
from restride.jit.code import BIT, I32, I64, Type, Value, Variable, integers
from restride.jit.structs import WORD

MAX_RANKS = 8
# All blocks must be able to run at once, beside other work. More of them move large arrays faster.
BLOCKS = 32
# What a block sends one rank in a round. More needs fewer barriers, and more memory.
INBOX_BYTES = 32 << 10
# What a block moves with one vector for each thread.
SWEEP_BYTES = THREADS * VECTOR
# Polls before a waiting thread starts to sleep and to ask the host, which takes microseconds.
_QUICK_POLLS, _SLEEP_NANOSECONDS = 1000, 1000

# Words in the host's memory. At `TIMEOUT` the host sets how many nanoseconds a barrier may wait. A barrier that fails
# writes the row of `REPORTS` for the rank at fault: `LATE` if it did not come, or if it came with another
# `CallSignature`, that one from `THEIRS` on and this rank's from `OURS` on.
TIMEOUT = 0
REPORTS = NamedLayout.of(WORD, WORD, rank=MAX_RANKS, word=1 + 2 * len(CallSignature._fields))
LATE, THEIRS, OURS = 0, 1, 1 + len(CallSignature._fields)
# A flag is the number of a round, and then the words of a `CallSignature`.
_ROUND = 0
# In place of the counter of a block whose barrier has failed.
_BROKEN = -1


class DeviceTables(NamedTuple):
    """The layout of each rank's buffer. That rank reads it, and `sender` is the rank that writes an entry."""

    # Set by a rank when it lets go of this buffer.
    released: NamedLayout
    counters: NamedLayout
    flags: NamedLayout
    inboxes: NamedLayout

    @staticmethod
    def of(world_size: int) -> "DeviceTables":
        released = NamedLayout.of(0, LINE, sender=world_size)
        counters = NamedLayout.of(released.stop, LINE, block=BLOCKS)
        flags = NamedLayout.of(counters.stop, WORD, shot=2, parity=2, block=BLOCKS, sender=world_size, word=8)
        inboxes = NamedLayout.of(flags.stop, INBOX_BYTES, shot=2, parity=2, block=BLOCKS, sender=world_size)
        return DeviceTables(released, counters, flags, inboxes)


@dataclass(frozen=True)
class AllReduce:
    dtype: np.dtype
    op: str
    world_size: int
    two_shot: bool
    name = "restride_all_reduce"
    table_bytes = 0

    def generate(self, block: Block) -> None:
        _AllReduceGenerator(self, block).run()


class _AllReduceGenerator:
    """The first pointer is the dense array, and the second is the host's words."""

    def __init__(self, kernel: AllReduce, block: Block) -> None:
        self.kernel, self.block, self.code = kernel, block, block.code
        self.tables, self.ranks = DeviceTables.of(kernel.world_size), range(kernel.world_size)
        self.array, self.host = block.source, block.destination
        self.rank, self.nbytes, self.share = map(block.word, ("rank", "nbytes", "share"))
        self.own = block.word("own", GLOBAL)
        self.buffers = [block.word(f"buffer{rank}", GLOBAL) for rank in self.ranks]
        self.thread, self.index = block.thread.resize(64), block.index.resize(64)
        self.verdicts = block.shared("verdicts", MAX_RANKS * I32.nbytes)

    def run(self) -> None:
        self.counter = self.own + self.tables.counters.offset(block=self.index)
        self.round = Variable(self.counter.load(I64, WORD))
        with self.code.when(self.round.get().equals(_BROKEN)):
            self.code.finish()
        self._run_rounds()
        with self.code.when(self.thread.equals(0)):
            self.counter.store(self.round.get(), WORD)

    def _run_rounds(self) -> None:
        chunk_bytes = self.share * (len(self.ranks) if self.kernel.two_shot else 1)
        first, step = self.index * chunk_bytes, self.block.count.resize(64) * chunk_bytes
        # An empty array takes a round too, in which the ranks compare their calls.
        with self.code.loop(self.nbytes.maximum(1), start=first, step=step) as start:
            self.round.set(self.round.get() + 1)
            (self._two_shot if self.kernel.two_shot else self._one_shot)(start)

    def _one_shot(self, start: Value) -> None:
        with self._each_vector(start) as offset:
            self._send(0, self.buffers, offset, self._read(self.array, start + offset, self.nbytes))
        self._barrier(0)
        with self._each_vector(start) as offset:
            self._write(self.array, start + offset, self.nbytes, self._reduce(offset))

    def _two_shot(self, start: Value) -> None:
        shares = [start + self.share * rank for rank in self.ranks]
        for share, buffer in zip(shares, self.buffers):
            with self._each_vector(share) as offset:
                self._send(0, [buffer], offset, self._read(self.array, share + offset, self.nbytes))
        self._barrier(0)
        with self._each_vector(start + self.share * self.rank) as offset:
            self._send(1, self.buffers, offset, self._reduce(offset))
        self._barrier(1)
        for rank, share in enumerate(shares):
            with self._each_vector(share) as offset:
                self._write(self.array, share + offset, self.nbytes, self._receive(1, rank, offset))

    @contextmanager
    def _each_vector(self, start: Value) -> Iterator[Value]:
        length = self.share.minimum(self.nbytes - start)
        with self.code.loop(length, start=self.thread * VECTOR, step=SWEEP_BYTES) as offset:
            yield offset

    def _inbox(self, shot: int, sender: Value | int) -> Value:
        offset: Value = self.tables.inboxes.offset(
            shot=shot, parity=self.round.get() & 1, block=self.index, sender=self.code.word(sender)
        )
        return offset

    def _send(self, shot: int, buffers: list[Value], offset: Value, vector: Value) -> None:
        place = self._inbox(shot, self.rank) + offset
        for buffer in buffers:
            (buffer + place).store(vector.as_units(4), VECTOR)

    def _receive(self, shot: int, sender: int, offset: Value) -> Value:
        vector = (self.own + self._inbox(shot, sender) + offset).load(integers(4, VECTOR // 4), VECTOR)
        return vector.as_units(self.kernel.dtype.itemsize)

    def _reduce(self, offset: Value) -> Value:
        contributions = [self._receive(0, rank, offset) for rank in self.ranks]
        return reduce_elements(contributions, self.kernel.dtype, self.kernel.op, self.block.target)

    def _is_whole(self, array: Value, offset: Value, nbytes: Value, type: Type) -> Value:
        return (array.address() % type.nbytes).equals(0) & (offset + type.nbytes <= nbytes)

    def _elements(self, array: Value, offset: Value, nbytes: Value, type: Type) -> Iterator[tuple[int, Value]]:
        """The lanes of a vector that is misaligned or crosses the array's end, each under its own condition."""
        for lane, ahead in enumerate(range(0, type.nbytes, type.element_bits // 8)):
            with self.code.when(offset + ahead < nbytes):
                yield lane, array + offset + ahead

    def _read(self, array: Value, offset: Value, nbytes: Value) -> Value:
        """A vector of an array of `nbytes`. Lanes past its end are 0."""
        itemsize = self.kernel.dtype.itemsize
        type = integers(itemsize, VECTOR // itemsize)
        vector = Variable(self.code.constant(type, 0))
        for whole in self.code.cases(self._is_whole(array, offset, nbytes, type)):
            if whole:
                vector.set((array + offset).load(integers(4, VECTOR // 4), VECTOR).bitcast(type))
                continue
            for lane, place in self._elements(array, offset, nbytes, type):
                element = place.load(integers(itemsize), itemsize)
                vector.set(self.code.emit(type, f"insertelement {vector.get()}, {element}, i32 {lane}"))
        return vector.get()

    def _write(self, array: Value, offset: Value, nbytes: Value, vector: Value) -> None:
        type, itemsize = vector.type, vector.type.element_bits // 8
        for whole in self.code.cases(self._is_whole(array, offset, nbytes, type)):
            if whole:
                (array + offset).store(vector.as_units(4), type.nbytes)
                continue
            for lane, place in self._elements(array, offset, nbytes, type):
                place.store(self.code.emit(integers(itemsize), f"extractelement {vector}, i32 {lane}"), itemsize)

    def _barrier(self, shot: int) -> None:
        """Wait for the same block of all other ranks, and end the kernel if that fails.

        Thread r sets this rank's flag in the buffer of rank r, with release ordering, and waits for rank r's flag here.
        """
        self.block.barrier()
        with self.code.when(self.thread < len(self.ranks)):
            (self.verdicts + self.thread * I32.nbytes).store(self._wait_for(shot, self.thread), I32.nbytes)
        self.block.barrier()
        failed = self.code.constant(I32, 0)
        for rank in self.ranks:
            failed |= (self.verdicts + rank * I32.nbytes).load(I32, I32.nbytes)
        with self.code.when(failed.differs(0)):
            with self.code.when(self.thread.equals(0)):
                self.counter.store(self.code.word(_BROKEN), WORD)
            self.code.finish()

    def _wait_for(self, shot: int, peer: Value) -> Value:
        """Gives 1, and reports why, if `peer` did not come with the same call."""
        code, round, failed = self.code, self.round.get(), Variable(self.code.constant(I32, 0))
        theirs = self.buffers[0]
        for rank in self.ranks[1:]:
            theirs = peer.equals(rank).select(self.buffers[rank], theirs)

        def flag(buffer: Value, sender: Value, word: int) -> Value:
            flags = self.tables.flags
            return buffer + flags.offset(shot=shot, parity=round & 1, block=self.index, sender=sender, word=word)  # type: ignore[no-any-return]

        def report(word: int, value: Value | int) -> None:
            (self.host + REPORTS.offset(rank=peer, word=word)).atomic_store(value)
            failed.set(1)

        call = {word: self.block.word(name) for word, name in enumerate(CallSignature._fields, THEIRS)}
        for word, value in call.items():
            flag(theirs, self.rank, word).store(value, WORD)
        flag(theirs, self.rank, _ROUND).atomic_store(round)

        polls, since, timeout = Variable(code.word(0)), self.block.nanoseconds(), self.host + TIMEOUT
        with code.forever() as done:
            polls.set(polls.get() + 1)
            gives_up = Variable(code.constant(BIT, 0))
            with code.when(polls.get() > _QUICK_POLLS):
                self.block.sleep(_SLEEP_NANOSECONDS)
                has_left = (self.own + self.tables.released.offset(sender=peer)).atomic_load().differs(0)
                gives_up.set(has_left | (self.block.nanoseconds() - since >= timeout.atomic_load()))
            # Read the flag after `has_left`: once a rank has arrived, it may leave without that being an error.
            done.when(flag(self.own, peer, _ROUND).atomic_load().equals(round))
            with code.when(gives_up.get()):
                report(LATE, 1)
            done.when(gives_up.get())

        with code.when(failed.get().equals(0)):
            heard = {word: flag(self.own, peer, word).load(I64, WORD) for word in call}
            with code.when(functools.reduce(operator.or_, (heard[word].differs(call[word]) for word in call))):
                # Written in reverse, because the host takes a nonzero first word to mean that the report is complete.
                for word in reversed(call):
                    report(word - THEIRS + OURS, call[word])
                    report(word, heard[word])
        with code.when(failed.get().differs(0)):
            # The other blocks may be waiting for rounds that will never come.
            timeout.atomic_store(0)
        return failed.get()


# --- The GPU's fused all-reduce, residual and RMSNorm. It exchanges data as the all-reduce does, in shares of whole
# rows.
#
# A block takes `share` rows for each rank that reduces, and they lie `pitch` bytes apart in an inbox. A row longer than
# an inbox takes several rounds. Each thread always has the same vectors of a row, whatever the algorithm, so it reads
# back only what it wrote itself, and the squares are added in one order.
#
# A quantised row is normalised again for each use, from the cache. A global scale that is measured takes two launches:
# the first leaves each block's amax in a temporary, and the second, which meets no other rank, encodes.

_FLOAT = Type("float")
# The threads that each add up some of the others' sums.
_ADDERS = 16


@dataclass(frozen=True)
class AllReduceRmsNorm(AllReduce):
    has_bias: bool = False
    format: Format | None = None
    # Where the global scale comes from. The first launch of two has "unknown", and the second "measured".
    global_scale: Literal["none", "number", "array", "unknown", "measured"] = "none"
    name = "restride_all_reduce_rms_norm"

    def generate(self, block: Block) -> None:
        _NormGenerator(self, block).run()


class _NormGenerator(_AllReduceGenerator):
    kernel: AllReduceRmsNorm

    def __init__(self, kernel: AllReduceRmsNorm, block: Block) -> None:
        super().__init__(kernel, block)
        self.residual, self.weight, self.out = (block.word(name, GLOBAL) for name in ("residual", "weight", "out"))
        self.rows, self.pitch, self.hidden = map(block.word, ("rows", "pitch", "detail"))
        self.row_bytes = self.hidden * kernel.dtype.itemsize
        self.eps = (block.word("call") >> EPS_SHIFT).resize(32).cast("bitcast", "float")
        # The largest magnitude that this thread has seen, if the global scale is unknown.
        self.amax = Variable(self.code.constant(I32, 0))

    def run(self) -> None:
        source = self.kernel.global_scale
        if source in ("number", "array", "measured"):
            self.global_scale = self._find_global_scale()
            with self.code.when((self.index | self.thread).equals(0)):
                self.block.word("global_scale", GLOBAL).store(self.global_scale, I32.nbytes)
        if source == "measured":
            with self.code.loop(self.rows, start=self.index, step=self.block.count.resize(64)) as row:
                self._normalise(row)
            return
        super().run()
        if source == "unknown":
            amax = self._over_block("amax", self.amax.get(), Value.maximum)
            with self.code.when(self.thread.equals(0)):
                (self.block.word("amaxes", GLOBAL) + self.index * I32.nbytes).store(amax, I32.nbytes)

    def _find_global_scale(self) -> Value:
        kernel, block = self.kernel, self.block
        if kernel.global_scale == "number":
            return block.word("given", I32)
        if kernel.global_scale == "array":
            return block.word("given", GLOBAL).load(I32, I32.nbytes)
        with self.code.loop(block.word("amax_count")) as at:
            self.amax.set(
                self.amax.get().maximum((block.word("amaxes", GLOBAL) + at * I32.nbytes).load(I32, I32.nbytes))
            )
        assert kernel.format and kernel.format.tensor_scale
        return kernel.format.tensor_scale.for_dtype(kernel.dtype).choose([self.amax.get()], [])[0][0]

    def _run_rounds(self) -> None:
        chunk = self.share * (len(self.ranks) if self.kernel.two_shot else 1)
        start, step = self.index * chunk, self.block.count.resize(64) * chunk
        with self.code.loop(self.rows.maximum(1), start=start, step=step) as first:
            with self.code.loop(self.row_bytes.maximum(1), step=INBOX_BYTES) as column:
                self.round.set(self.round.get() + 1)
                (self._add_in_two_shots if self.kernel.two_shot else self._add_in_one_shot)(first, column)
            with self.code.loop(self.rows.minimum(first + chunk), start=first) as row:
                self._normalise(row)

    def _add_in_one_shot(self, first: Value, column: Value) -> None:
        with self._each_part(first, column) as (row, offset, cell):
            self._send(0, self.buffers, cell, self._read(self.array + row, offset, self.row_bytes))
        self._barrier(0)
        with self._each_part(first, column) as (row, offset, cell):
            self._add(row, offset, self._reduce(cell))

    def _add_in_two_shots(self, first: Value, column: Value) -> None:
        shares = [first + self.share * rank for rank in self.ranks]
        for share, buffer in zip(shares, self.buffers):
            with self._each_part(share, column) as (row, offset, cell):
                self._send(0, [buffer], cell, self._read(self.array + row, offset, self.row_bytes))
        self._barrier(0)
        with self._each_part(first + self.share * self.rank, column) as (_, _, cell):
            self._send(1, self.buffers, cell, self._reduce(cell))
        self._barrier(1)
        for rank, share in enumerate(shares):
            with self._each_part(share, column) as (row, offset, cell):
                self._add(row, offset, self._receive(1, rank, cell))

    @contextmanager
    def _each_part(self, first: Value, column: Value) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's vectors of one share: the row's start, the offset in the row, and the offset in an inbox."""
        length = (self.row_bytes - column).minimum(INBOX_BYTES)
        with (
            self.code.loop(self.share.minimum(self.rows - first)) as row,
            self.code.loop(length, start=self.thread * VECTOR, step=SWEEP_BYTES) as offset,
        ):
            yield (first + row) * self.row_bytes, column + offset, row * self.pitch + offset

    def _add(self, row: Value, offset: Value, total: Value) -> None:
        before = self._read(self.residual + row, offset, self.row_bytes)
        bias = self._read(self.block.word("bias", GLOBAL), offset, self.row_bytes) if self.kernel.has_bias else None
        after = add_residual([total], bias, before, self.kernel.dtype, self.block.target)
        self._write(self.residual + row, offset, self.row_bytes, after)

    def _normalise(self, row: Value) -> None:
        code, dtype, target, format = self.code, self.kernel.dtype, self.block.target, self.kernel.format
        residual, squares = self.residual + row * self.row_bytes, Variable(code.constant(_FLOAT, 0.0))
        for offset in self._own_vectors():
            numbers = decode(self._read(residual, offset, self.row_bytes), dtype, target)
            squares.set(squares.get() + _in_pairs(Value.__add__, lanes_of(numbers * numbers)))
        factor = inverse_rms(self._over_block("squares", squares.get(), Value.__add__), self.hidden, self.eps)

        def result_at(offset: Value) -> Value:
            values, weights = (self._read(array, offset, self.row_bytes) for array in (residual, self.weight))
            return scale_elements(values, factor, weights, dtype, target)

        if format is None:
            for offset in self._own_vectors():
                self._write(self.out + row * self.row_bytes, offset, self.row_bytes, result_at(offset))
        elif self.kernel.global_scale == "unknown":
            self._measure(self.amax, result_at)
        elif format.block:
            self._encode_blocks(format, format.block, row, result_at)
        else:
            self._encode_whole_row(format, row, result_at)

    def _own_vectors(self) -> Iterator[Value]:
        with self.code.loop(self.row_bytes, start=self.thread * VECTOR, step=SWEEP_BYTES) as offset:
            yield offset

    def _amax_of(self, bits: Value) -> Value:
        return AMAX.widen(_in_pairs(Value.maximum, lanes_of(AMAX.key(bits))), self.kernel.dtype, self.block.target)

    def _measure(self, amax: Variable, result_at: Callable[[Value], Value]) -> None:
        for offset in self._own_vectors():
            bits = result_at(offset)
            # A lane past the row's end holds 0 times the factor, which is NaN if that is infinite.
            lanes = self.code.constant(integers(4, bits.type.lanes), range(0, VECTOR, self.kernel.dtype.itemsize))
            exists = lanes < (self.row_bytes - offset).minimum(VECTOR).resize(32).splat(bits.type.lanes)
            amax.set(amax.get().maximum(self._amax_of(exists.select(bits, 0))))

    def _encode_whole_row(self, format: Format, row: Value, result_at: Callable[[Value], Value]) -> None:
        code, dtype, size = self.code, self.kernel.dtype, format.scale_dtype.itemsize
        self._measure(own := Variable(code.constant(I32, 0)), result_at)
        measured = [self._over_block("amax", own.get(), Value.maximum)]
        (scale,), factors = format.choose(measured, [])
        with code.when(self.thread.equals(0)):
            (self.block.word("scales", GLOBAL) + row * size).store(scale, size)
        spread = [factor.splat(VECTOR // dtype.itemsize) for factor in factors]
        for ordinary in code.cases(format.is_ordinary(measured)):
            for offset in self._own_vectors():
                codes = format.encode(result_at(offset), dtype, spread, ordinary, self.block.target)
                self._write(self.out + row * self.hidden, offset // dtype.itemsize, self.hidden, codes)

    def _encode_blocks(self, format: Format, block: int, row: Value, result_at: Callable[[Value], Value]) -> None:
        """A thread takes whole blocks. The barriers of the sum of squares let it read what the others have added."""
        dtype, size, packing = self.kernel.dtype, format.scale_dtype.itemsize, format.packing
        count, nbytes, data_bytes = self.hidden // block, block * dtype.itemsize, format.data_extent(block)
        with self.code.loop(count, start=self.thread, step=THREADS) as at:
            bits = _in_pairs(_joined, [result_at(at * nbytes + ahead) for ahead in range(0, nbytes, VECTOR)])
            measured = [self._amax_of(bits)]
            (scale,), factors = format.choose(measured, [self.global_scale])
            (self.block.word("scales", GLOBAL) + (row * count + at) * size).store(scale, size)
            codes = format.encode(bits, dtype, [factor.splat(block) for factor in factors], False, self.block.target)
            data, pitch = vector_of(packing.pack_scalars(lanes_of(codes))), count * data_bytes
            self._write(self.out + row * pitch, at * data_bytes, pitch, data)

    def _over_block(self, name: str, own: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """`own` combined over the block's threads.

        Two barriers suffice: each shared table is read before the barrier that precedes its next write.
        """
        type, size = own.type, own.type.nbytes
        of_threads, of_adders = self.block.shared(name, THREADS * size), self.block.shared(f"{name}_2", _ADDERS * size)
        (of_threads + self.thread * size).store(own, size)
        self.block.barrier()
        with self.code.when(self.thread < _ADDERS):
            places = (of_threads + (self.thread + ahead) * size for ahead in range(0, THREADS, _ADDERS))
            (of_adders + self.thread * size).store(_in_pairs(combine, [at.load(type, size) for at in places]), size)
        self.block.barrier()
        return _in_pairs(combine, [(of_adders + adder * size).load(type, size) for adder in range(_ADDERS)])


def _in_pairs(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    half = len(values) // 2
    return combine(_in_pairs(combine, values[:half]), _in_pairs(combine, values[half:])) if half else values[0]


def _joined(low: Value, high: Value) -> Value:
    return low.shuffle(range(2 * low.type.lanes), high)
