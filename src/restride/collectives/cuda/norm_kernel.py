"""The GPU's fused all-reduce, residual and RMSNorm. It exchanges data as the all-reduce does, in shares of whole rows.

A block takes `share` rows for each rank that reduces, and they lie `pitch` bytes apart in an inbox. A row longer
than an inbox takes several rounds. Each thread always has the same vectors of a row, whatever the algorithm, so it
reads back only what it wrote itself, and the squares are added in one order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from restride.backends.cuda.block import GLOBAL, Block
from restride.backends.cuda.tuning import THREADS, VECTOR
from restride.collectives.calls import EPS_SHIFT
from restride.collectives.cuda.kernel import INBOX_BYTES, SWEEP_BYTES, AllReduce, Generator
from restride.collectives.reduction import add_residual, inverse_rms, scale_elements
from restride.jit.casts import decode
from restride.jit.code import Type, Value, Variable

_FLOAT = Type("float")
# The threads that each add up some of the others' sums.
_ADDERS = 16


@dataclass(frozen=True)
class AllReduceRmsNorm(AllReduce):
    name = "restride_all_reduce_rms_norm"

    def generate(self, block: Block) -> None:
        _NormGenerator(self, block).run()


class _NormGenerator(Generator):
    def __init__(self, kernel: AllReduce, block: Block) -> None:
        super().__init__(kernel, block)
        self.residual, self.weight, self.out = (block.word(name, GLOBAL) for name in ("residual", "weight", "out"))
        self.rows, self.pitch, self.hidden = map(block.word, ("rows", "pitch", "detail"))
        self.row_bytes = self.hidden * kernel.dtype.itemsize
        self.eps = (block.word("call") >> EPS_SHIFT).resize(32).cast("bitcast", "float")

    def _run_rounds(self) -> None:
        chunk = self.share * (len(self.ranks) if self.kernel.two_shot else 1)
        start, step = self.index * chunk, self.block.count.resize(64) * chunk
        with self.code.loop(self.rows.maximum(1), start=start, step=step) as first:
            with self.code.loop(self.row_bytes.maximum(1), step=INBOX_BYTES) as column:
                self.round.set(self.round.get() + 1)
                (self._add_in_two_shots if self.kernel.two_shot else self._add_in_one_shot)(first, column)
            with self.code.loop(self.rows.minimum(first + chunk), start=first) as row:
                self._normalise(row * self.row_bytes)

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
        after = add_residual([total], before, self.kernel.dtype, self.block.target)
        self._write(self.residual + row, offset, self.row_bytes, after)

    def _normalise(self, row: Value) -> None:
        code, dtype, target = self.code, self.kernel.dtype, self.block.target
        squares = Variable(code.constant(_FLOAT, 0.0))
        with code.loop(self.row_bytes, start=self.thread * VECTOR, step=SWEEP_BYTES) as offset:
            numbers = decode(self._read(self.residual + row, offset, self.row_bytes), dtype, target)
            squared = numbers * numbers
            lanes = [code.emit(_FLOAT, f"extractelement {squared}, i32 {lane}") for lane in range(squared.type.lanes)]
            squares.set(squares.get() + _add_in_pairs(lanes))
        factor = inverse_rms(self._add_over_block(squares.get()), self.hidden, self.eps)
        with code.loop(self.row_bytes, start=self.thread * VECTOR, step=SWEEP_BYTES) as offset:
            values, weights = (
                self._read(array, offset, self.row_bytes) for array in (self.residual + row, self.weight)
            )
            self._write(self.out + row, offset, self.row_bytes, scale_elements(values, factor, weights, dtype, target))

    def _add_over_block(self, own: Value) -> Value:
        """The sum of `own` over the block's threads.

        Two barriers suffice: each shared table is read before the barrier that precedes its next write.
        """
        size = _FLOAT.nbytes
        of_threads, of_adders = self.block.shared("squares", THREADS * size), self.block.shared("sums", _ADDERS * size)
        (of_threads + self.thread * size).store(own, size)
        self.block.barrier()
        with self.code.when(self.thread < _ADDERS):
            places = (of_threads + (self.thread + ahead) * size for ahead in range(0, THREADS, _ADDERS))
            (of_adders + self.thread * size).store(_add_in_pairs([place.load(_FLOAT, size) for place in places]), size)
        self.block.barrier()
        return _add_in_pairs([(of_adders + adder * size).load(_FLOAT, size) for adder in range(_ADDERS)])


def _add_in_pairs(numbers: list[Value]) -> Value:
    half = len(numbers) // 2
    return _add_in_pairs(numbers[:half]) + _add_in_pairs(numbers[half:]) if half else numbers[0]
