"""The generated code that measures, encodes or decodes one tile.

for each group:                 # blocks that the tile holds along its other loops
    work out `count` scales
    for each row:               # the loops within a block, but for the first
        for each of `count` blocks:
            for `run` bytes of the data, a vector at a time
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from restride.backends.cpu.tuning import LINE
from restride.backends.cpu.vectors import byte_range
from restride.jit import quantization as arithmetic
from restride.jit.code import BIT, I32, Type, Value, Variable, integers
from restride.jit.record import Fields
from restride.jit.target import Target
from restride.plan.formats import Format
from restride.plan.quantization import AMAX, AMAX_BYTES, DATA, SCALE, VALUES, Stage

# The scales that are worked out in one vector.
SCALE_LANES = 16
_FLOAT = Type("float")


@dataclass(frozen=True)
class TileKernel:
    format: Format
    stage: Stage
    dtype: np.dtype
    # The bytes of data in one step.
    step: int
    # Whether the lanes of a vector lie in different blocks. Then a run is one element.
    varying: bool
    # If not 0, results go past the caches, in stores of this many bytes.
    stream_bytes: int


class TileWriter:
    """`numbers` is room for a float for each of `count` blocks: first its amax, and then its multiplier."""

    def __init__(self, kernel: TileKernel, job: Fields, numbers: Value, target: Target) -> None:
        self._kernel, self._job, self._numbers, self._target, self._code = kernel, job, numbers, target, numbers.code
        self._lanes = kernel.step * kernel.format.per_byte
        self._width = kernel.dtype.itemsize * kernel.format.per_byte
        self._values_type = integers(kernel.dtype.itemsize, self._lanes)
        self._scale_size = kernel.format.scale_dtype.itemsize

    def write(self, tile: list[Value], ahead: Value) -> None:
        """`tile` has each operand's address. The input of the next tile lies `ahead` bytes on."""
        code, stage, self._ahead = self._code, self._kernel.stage, ahead
        with self._job["groups"].each() as offsets:
            self._group = [start + offset for start, offset in zip(tile, offsets)]
            if stage == "dequantize":
                self._read_scales()
                self._decode()
                return
            if stage != "encode":
                self._measure_columns() if self._kernel.varying else self._measure_runs()
            if stage != "quantize":
                with code.loop(self._job.count) as block:
                    shared, own = self._group[AMAX] + block * self._job.amax_step, self._number(block)
                    if stage == "encode":
                        own.store(shared.load(I32))
                    else:
                        with code.when(own.load(I32) > code.emit(I32, f"load atomic i32, {shared} monotonic, align 4")):
                            code.emit(I32, f"atomicrmw max {shared}, {own.load(I32)} monotonic")
            if stage != "measure":
                for ordinary in code.cases(self._choose_scales()):
                    self._encode(ordinary)

    def _number(self, block: Value) -> Value:
        return self._numbers + block * AMAX_BYTES

    def _measure_columns(self) -> None:
        with self._code.overlapping_loop(self._job.count, self._lanes) as block:
            largest = Variable(self._code.constant(self._values_type, 0))
            with self._job["rows"].each() as (row, _):
                self._take_in(largest, self._group[VALUES] + row + block * self._width)
            self._number(block).store(arithmetic.as_amax(largest.get(), self._kernel.dtype, self._target))

    def _measure_runs(self) -> None:
        code, job = self._code, self._job
        with code.loop(job.count) as block:
            start = self._group[VALUES] + block * job.values_step
            largest = Variable(code.constant(self._values_type, 0))
            with job["rows"].each() as (row, _), code.overlapping_loop(job.run, self._kernel.step) as index:
                self._take_in(largest, start + row + index * self._width)
            lanes = largest.get()
            amax = code.call(f"llvm.vector.reduce.smax.{lanes.type.suffix}", Type(lanes.type.element), lanes)
            self._number(block).store(arithmetic.as_amax(amax, self._kernel.dtype, self._target))

    def _take_in(self, largest: Variable, place: Value) -> None:
        if self._kernel.stage == "measure":
            self._prefetch(place, self._values_type.nbytes)
        largest.set(largest.get().maximum(arithmetic.magnitude(place.load(self._values_type))))

    def _choose_scales(self) -> Value:
        """Store the scales, and turn each amax in `numbers` into a multiplier. Gives whether all are ordinary."""
        code, job = self._code, self._job
        self._number(job.count).store(code.constant(integers(4, SCALE_LANES), 0))
        ordinary, spilled = Variable(code.constant(BIT, 1)), code.buffer(4 * SCALE_LANES)
        with code.loop(job.count, step=SCALE_LANES) as first:
            amax = self._number(first).load(integers(4, SCALE_LANES))
            special = (~arithmetic.is_ordinary(amax, self._kernel.format)).bitcast(Type(f"i{SCALE_LANES}"))
            ordinary.set(ordinary.get() & special.equals(0))
            scales, multipliers = arithmetic.choose_scale(amax, self._kernel.format)
            self._number(first).store(multipliers)
            place, left = self._group[SCALE] + first * job.scale_step, job.count - first
            for is_whole in code.cases((left >= SCALE_LANES) & job.scale_step.equals(self._scale_size)):
                (place if is_whole else spilled).store(scales)
                if not is_whole:
                    with code.loop(left.minimum(SCALE_LANES)) as lane:
                        scale = (spilled + lane * self._scale_size).load(integers(self._scale_size))
                        (place + lane * job.scale_step).store(scale)
        return ordinary.get()

    def _read_scales(self) -> None:
        code, job = self._code, self._job
        for is_dense in code.cases((job.count >= SCALE_LANES) & job.scale_step.equals(self._scale_size)):
            lanes = SCALE_LANES if is_dense else 1
            with code.overlapping_loop(job.count, lanes) as block:
                bits = (self._group[SCALE] + block * job.scale_step).load(integers(self._scale_size, lanes))
                self._number(block).store(arithmetic.read_scale(bits, self._kernel.format))

    def _vectors(self) -> Iterator[tuple[Value, Value, Value]]:
        """Generates the loops over a group. Gives where a vector's values and data are, and each lane's factor."""
        code, job, step = self._code, self._job, self._kernel.step
        with job["rows"].each() as offsets:
            values, data = self._group[VALUES] + offsets[VALUES], self._group[DATA] + offsets[DATA]
            if self._kernel.varying:
                with code.overlapping_loop(job.count, step) as block:
                    yield values + block * self._width, data + block, self._number(block).load(Type("float", step))
                return
            with code.loop(job.count) as block:
                number = self._number(block).load(_FLOAT).splat(self._lanes)
                values, data = values + block * job.values_step, data + block * job.data_step
                with code.overlapping_loop(job.run, step) as index:
                    yield values + index * self._width, data + index, number

    def _encode(self, ordinary: bool) -> None:
        format, dtype = self._kernel.format, self._kernel.dtype
        for values, data, multiplier in self._vectors():
            self._prefetch(values, self._values_type.nbytes)
            codes = arithmetic.encode(values.load(self._values_type), multiplier, dtype, format, self._target, ordinary)
            self._store(data, arithmetic.pack(codes, format))

    def _decode(self) -> None:
        format = self._kernel.format
        for values, data, scale in self._vectors():
            self._prefetch(data, self._kernel.step)
            codes = arithmetic.unpack(data.load(integers(1, self._kernel.step)), format)
            self._store(values, arithmetic.decode(codes, scale, self._kernel.dtype, format, self._target))

    def _prefetch(self, place: Value, nbytes: int) -> None:
        for offset in range(0, nbytes, LINE):
            (place + self._ahead + offset).prefetch(level=2)

    def _store(self, place: Value, vector: Value) -> None:
        size = self._kernel.stream_bytes
        if not size:
            place.store(vector)
            return
        # LLVM would fold a narrowing into the store, and make that an ordinary one.
        vector = vector.fenced()
        for offset in range(0, vector.type.nbytes, size):
            (place + offset).stream(byte_range(vector, offset, size))
