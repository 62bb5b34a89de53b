"""The loop nests. Each takes the first loops of a table that is made at run time, and counts through the others.

A cell is a few elements whose arrangement is compiled in, such as the channels of a pixel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from restride.export import moves
from restride.export.ir import (
    ADDRESS,
    DESTINATION_POINTER,
    INDEX,
    LOOPS,
    NOTHING,
    SOURCE_POINTER,
    WRITABLE_INTEGERS,
    Number,
    Program,
    Term,
    all_of,
    as_index,
    constant,
    variable,
    word,
)
from restride.export.job import WORD32, Machine
from restride.export.moves import HAS_VECTORS, VECTOR_BYTES, BlockDims, Pointers, Strides, vector_moves
from restride.plan.nest import COEFFICIENT
from restride.plan.plan import Plan

# The side of a square that is finished before the next is begun. Its source and destination fit in 8 KB of cache.
TILE = 32


class KernelLoops:
    """A base for kernels that are called at `place`, on the first `count` of `loops`."""

    def __init__(
        self, program: Program, place: Pointers, loops: Term, count: Term, varying: bool = False, label: str = ""
    ) -> None:
        """`varying` is whether the loops step through scales and biases. `label` goes into each kernel's name."""
        self._program, self._arguments, self.varying, self._label = program, (place, loops, count), varying, label

    def step(self, loops: Term, dim: Number) -> Strides:
        return Strides(
            loops.at(dim, "source"), loops.at(dim, "destination"), loops.at(dim, "coefficient") if self.varying else 0
        )

    def _call(
        self,
        suffix: str,
        purpose: str,
        write: Callable[..., None],
        extra: dict[str, Term] | None = None,
        needs: Term | None = None,
    ) -> None:
        place, loops, count = self._arguments
        passed = {**({"coefficient": place.coefficient} if self.varying else {}), **(extra or {})}

        def unpack(source: Term, destination: Term, loops: Term, count: Term, *rest: Term) -> None:
            write(
                Pointers(source, destination, rest[0] if self.varying else constant(0)),
                loops,
                count,
                *rest[self.varying :],
            )

        parameters = {"source": SOURCE_POINTER, "destination": DESTINATION_POINTER, "loops": LOOPS, "count": INDEX}
        parameters |= dict.fromkeys(passed, INDEX)
        kernel = self._program.define(self._label + suffix, purpose, NOTHING, parameters, unpack, needs=needs)
        self._program.run(kernel(*place[:2], loops, count, *passed.values()))

    @contextmanager
    def _each(self, place: Pointers, loops: Term, count: Term, first: Number) -> Iterator[None]:
        """Repeat the body, moving `place` through the loops from `first` on, and then return."""
        program = self._program
        with program.repeat(all_of()):
            yield
            program.comment("Count on through the outer loops.")
            dim = program.variable("dim", first)
            index, step = loops.at(dim, "index"), self.step(loops, dim)
            with program.repeat(all_of(dim < count, index.equals(loops.at(dim, "extent") - 1))):
                for position, stride in zip(place, step):
                    program.assign(position, position - index * stride)
                program.assign(index, 0)
                program.assign(dim, dim + 1)
            with program.when(dim >= count):
                program.finish()
            program.assign(index, index + 1)
            for position, stride in zip(place, step):
                program.assign(position, position + stride)

    @contextmanager
    def _rows_of_tiles(
        self, place: Pointers, loops: Term, count: Term, width: Term
    ) -> Iterator[tuple[Pointers, Strides, Term, Term]]:
        """Gives a row's start, the step along it, a counter at the tile's left edge, and its right edge."""
        program = self._program
        (columns, along), (rows, down) = self._plane(loops)
        with (
            self._each(place, loops, count, 2),
            self._strips("top", "bottom", rows, TILE) as (top, bottom),
            self._strips("left", "right", columns, width) as (left, right),
            program.loop("row", bottom, top) as row,
        ):
            yield place.moved(row, down).named(program, "row_"), along, program.variable("column", left), right

    def _plane(self, loops: Term) -> list[tuple[Term, Strides]]:
        let = self._program.let
        return [
            (
                let(f"{name}s", loops.at(dim, "extent")),
                Strides(
                    *(let(f"{name}_{side}", as_index(s)) for side, s in zip(Strides._fields, self.step(loops, dim)))
                ),
            )
            for dim, name in enumerate(("column", "row"))
        ]

    @contextmanager
    def _strips(self, first: str, last: str, extent: Term, width: Number) -> Iterator[tuple[Term, Term]]:
        program = self._program
        start = program.variable(first, 0)
        with program.repeat(start < extent):
            stop = program.let(last, (extent - start > width).select(start + width, extent))
            yield start, stop
            program.assign(start, stop)

    @contextmanager
    def _squares(self, name: str, start: Term, stop: Term, extent: Term, lanes: int) -> Iterator[Term]:
        """Whole squares only: the last one is moved back to fit, and overlaps the one before."""
        with self._program.loop(f"next_{name}", stop, start, lanes) as index:
            yield self._program.let(name, index.minimum(extent - lanes))

    @contextmanager
    def _moving_back(self, index: Term, stop: Term, lanes: int) -> Iterator[None]:
        """Enter a loop of whole steps a second time, for one step that ends at `stop`."""
        program = self._program
        with program.when(stop >= lanes), program.repeat(index < stop):
            program.assign(index, index.minimum(stop - lanes))
            yield


# The most offsets that the kernel for short loops keeps. Each takes four bytes of stack.
TABLE_LENGTH = 64
_UNROLL = 4
# The side of a tile that is transposed with C's vector extensions, in bytes. TILE is the side without, in elements.
_VECTOR_TILE_BYTES = 128


class Kernels(KernelLoops):
    """Each method defines a kernel, and calls it at `place` on the first `count` of `loops`."""

    def __init__(
        self, program: Program, plan: Plan, machine: Machine, place: Pointers, loops: Term, count: Term, label: str = ""
    ) -> None:
        varying = any(loop.coefficient != 0 for loop in plan.loops) or plan.nest.offsets[COEFFICIENT] != 0
        super().__init__(program, place, loops, count, varying, label)
        self._plan, self._machine, self._itemsize = plan, machine, plan.source_itemsize
        # Whether to rearrange elements with shifts and masks in 32-bit words. That needs narrow ones, and no cast.
        self._packs = not machine.vector_bytes and not plan.conversion and self._itemsize < WORD32
        # Whether there is code for C's vector extensions, in front of the plain code.
        self.extended = machine.is_c and not plan.conversion

    @property
    def tile_lanes(self) -> int:
        """The side of a square that is transposed in registers, or 0 if that gains nothing."""
        if self._machine.vector_bytes:
            return max(4, min(8, self._machine.vector_bytes // self._itemsize))
        return 0 if self._plan.conversion or self._itemsize > WORD32 else 4

    @property
    def vector_tile_lanes(self) -> int:
        return max(4, VECTOR_BYTES // self._itemsize)

    def can_transpose(self, in_vectors: bool = False) -> Term:
        place, loops, _ = self._arguments
        extents, lanes = [loops.at(dim, "extent") for dim in (0, 1)], self._side(in_vectors)
        fits = [loops.at(1, "source").equals(self._itemsize), *(extent >= lanes for extent in extents)]
        if in_vectors or not self._packs:
            return all_of(*fits)
        # The last square of a row or column is moved back to fit, so the ends must be word-aligned too.
        ends = [extent * self._itemsize for extent in extents]
        strides = self._or_strides("source", (0,)), self._or_strides("destination", (1,))
        return all_of(*fits, self._machine.little_endian, self._machine.aligned(WORD32, *place[:2], *ends, *strides))

    def can_move_words(self, unit: int, both_sides: bool = False) -> Term:
        """Without `both_sides`, the destination's strides are known to be multiples of `unit`."""
        strides = [self._or_strides(side, (0, 1)) for side in ("source", "destination")[: 1 + both_sides]]
        return self._machine.aligned(unit, *self._arguments[0][:2], *strides)

    def line(self, suffix: str, cell: BlockDims, step: Strides) -> None:
        """Cells along the first loop, whose strides are the integers in `step`."""
        program, stride = self._program, step.source
        assert isinstance(stride, int)
        # Strides within the cell that are not constant become parameters.
        passed = list(dict.fromkeys(s for _, steps in cell for s in steps if isinstance(s, Term) and s.value is None))

        def write(place: Pointers, loops: Term, count: Term, *received: Term) -> None:
            rename: dict[Number, Number] = dict(zip(passed, received))
            own = [(extent, Strides(*(rename.get(stride, stride) for stride in steps))) for extent, steps in cell]
            length = program.let("length", loops.at(0, "extent"))
            with self._each(place, loops, count, 1):
                index = program.variable("index", 0)
                if self.extended:
                    self._vector_bulk(place, own, step, index, length)
                self._bulk(place, own, step, index, length)
                with program.loop(index, length):
                    self._move(place.moved(index, step).named(program), own)

        size = math.prod(extent for extent, _ in cell)
        what = f"groups of {size} elements" if cell else "elements"
        extra = {f"pitch{index}": term for index, term in enumerate(passed)}
        self._call(
            suffix, f"Lines of {what}, with a source stride of {stride} byte{'s' * (abs(stride) != 1)}.", write, extra
        )

    def transpose(self, in_vectors: bool = False) -> None:
        program, lanes = self._program, self._side(in_vectors)
        tile = _VECTOR_TILE_BYTES // self._itemsize if in_vectors else TILE

        def write(place: Pointers, loops: Term, count: Term) -> None:
            (columns, along), (rows, down) = self._plane(loops)
            along, down = (
                along._replace(destination=self._plan.destination_itemsize),
                down._replace(source=self._itemsize),
            )
            with (
                self._each(place, loops, count, 2),
                self._strips("top", "bottom", rows, tile) as (top, bottom),
                self._strips("left", "right", columns, tile) as (left, right),
                self._squares("row", top, bottom, rows, lanes) as row,
                self._squares("column", left, right, columns, lanes) as column,
            ):
                corner = place.moved(row, down).moved(column, along).named(program)
                square, window = [(lanes, along), (lanes, down)], range(lanes * self._itemsize)
                if in_vectors:
                    vector_moves(self._itemsize, corner, square, window)[-1].write(program)
                else:
                    self._move_wide(corner, square, window)

        purpose = f"Transposes the first two loops, {lanes} by {lanes} elements at a time."
        self._call("_vector" * in_vectors + "_transpose", purpose, write, needs=HAS_VECTORS if in_vectors else None)

    def strided(self, suffix: str, cell: BlockDims, unit: int, width: Term) -> None:
        """Any strides in the first two loops, in strips of `width`. A cell is contiguous, and aligned to `unit`."""
        program = self._program

        def move(place: Pointers, block: BlockDims) -> None:
            if cell and self._machine.vector_bytes and len(block) == len(cell):
                self._move_wide(place, block, moves.source_window(cell, self._itemsize))
            else:
                self._move(place, block, unit)

        def write(place: Pointers, loops: Term, count: Term, width: Term) -> None:
            with self._rows_of_tiles(place, loops, count, width) as (start, along, column, right):
                if not cell:
                    with program.loop(column, right - (_UNROLL - 1), step=_UNROLL):
                        move(start.moved(column, along).named(program), [(_UNROLL, along)])
                with program.loop(column, right):
                    move(start.moved(column, along).named(program), cell)

        what = f"groups of {cell[0][0]} elements" if cell else "elements"
        self._call(suffix, f"Moves {what} with any strides, in tiles of the first two loops.", write, {"width": width})

    def short_loops(self, inner: Term) -> None:
        """The first `inner` loops, which are short, through a table of their source offsets."""
        program = self._program

        def write(place: Pointers, loops: Term, count: Term, inner: Term) -> None:
            offsets, length = program.array("offsets", WRITABLE_INTEGERS, TABLE_LENGTH), program.variable("length", 1)
            program.assign(offsets.at(0), 0)
            with program.loop("level", inner) as level:
                total = program.let("total", length * loops.at(level, "extent"))
                with program.loop("index", total, length) as index:
                    program.assign(offsets.at(index), offsets.at(index - length) + loops.at(level, "source"))
                program.assign(length, total)

            def move(index: Term, stem: str) -> None:
                element = place.moved(index, Strides(0, self._plan.destination_itemsize, 0))
                self._move(element._replace(source=place.source + offsets.at(index)).named(program, stem), [])

            with self._each(place, loops, count, inner):
                index = program.variable("at", 0)
                if self._itemsize <= WORD32 and not self._plan.conversion:
                    with program.loop(index, length - (_UNROLL - 1), step=_UNROLL):
                        for ahead in range(_UNROLL):
                            move(index + ahead, f"element{ahead}_")
                with program.loop(index, length):
                    move(index, "")

        self._call("_short_loops", "Takes several loops as one, through a table of offsets.", write, {"inner": inner})

    def bytewise(self) -> None:
        program = self._program

        def write(place: Pointers, loops: Term, count: Term) -> None:
            with self._each(place, loops, count, 0), program.loop("byte", self._itemsize) as byte:
                program.assign((place.destination + byte).load(word(1)), (place.source + byte).load(word(1)))

        self._call("_bytewise", "For pointers that are not aligned even for one element.", write)

    def _or_strides(self, side: str, dims: Sequence[int]) -> Term:
        """One side's strides in `dims` and in every loop after the second, or-ed together."""
        program, (_, loops, count) = self._program, self._arguments

        def write(loops: Term, count: Term) -> None:
            bits = program.variable("bits", 0)
            with program.loop("dim", count, 2) as dim:
                program.assign(bits, bits | loops.at(dim, side))
            program.finish(bits)

        purpose = f"The {side} strides of the outer loops, or-ed together."
        bits = program.define(f"_{side}_bits", purpose, INDEX, {"loops": LOOPS, "count": INDEX}, write)(loops, count)
        for dim in dims:
            bits |= loops.at(dim, side)
        return bits

    def _side(self, in_vectors: bool) -> int:
        return self.vector_tile_lanes if in_vectors else self.tile_lanes

    def _window(self, cell: BlockDims, step: Strides, lanes: int) -> tuple[range, int]:
        """The bytes to load for `lanes` cells; and 1 if they run on past the last cell, so that another must follow."""
        stride = step.source
        assert isinstance(stride, int)
        needed = moves.source_window([*cell, (lanes, step)], self._itemsize)
        spare = max(0, lanes * abs(stride) - len(needed))
        return range(needed.start - spare * (stride < 0), needed.stop + spare * (stride > 0)), int(spare > 0)

    def _vector_bulk(self, place: Pointers, cell: BlockDims, step: Strides, index: Term, length: Term) -> None:
        """As `_bulk`, with C's vector extensions. The last step moves back, which leaves at most one cell."""
        program, count = self._program, VECTOR_BYTES // self._itemsize
        size = math.prod(extent for extent, _ in cell)
        # Rounds of zips need an even number of vectors.
        stages = [4 * count, count] if not cell and step.source in (0, self._itemsize) else [count * (1 + size % 2)]
        # With a stride of 0, the source pointer keeps its own name.
        source = variable("from", SOURCE_POINTER) if step.source != 0 else place.source
        here = Pointers(source, variable("to", DESTINATION_POINTER), place.coefficient)
        for lanes in stages:
            loaded, spare = self._window(cell, step, lanes)
            for position, move in enumerate(vector_moves(self._itemsize, here, [*cell, (lanes, step)], loaded)):
                with (
                    program.only_with(move.needs, otherwise=position > 0),
                    self._moving_back(index, length - spare, lanes) if lanes == stages[-1] else nullcontext(),
                    program.loop(index, length - (lanes - 1 + spare), step=lanes),
                ):
                    place.moved(index, step).named(program)
                    move.write(program)

    def _bulk(self, place: Pointers, cell: BlockDims, step: Strides, index: Term, length: Term) -> None:
        """Advance `index` along a line by several cells at a time, for as long as that is possible."""
        program, stride = self._program, step.source
        assert isinstance(stride, int)
        stages = self._stages(math.prod(extent for extent, _ in cell), stride)

        usable = aligned = all_of()
        if self._packs and stages:
            here = place.moved(index, step)
            far = [stride for _, steps in cell for stride in steps[:2] if isinstance(stride, Term)]
            sources = (
                [here.source.to(ADDRESS) + self._window(cell, step, stages[0])[0].start % WORD32] if stride else []
            )
            aligned = self._machine.aligned(WORD32, *sources, here.destination, *far)
            usable = all_of(self._machine.little_endian, aligned) if cell or stride != self._itemsize else aligned
            with program.repeat(all_of(index < WORD32 - 1, index < length - 1, aligned.negated())):
                self._move(here.named(program), cell)
                program.assign(index, index + 1)
        with program.when(usable):
            for lanes in stages:
                loaded, spare = self._window(cell, step, lanes)
                with program.loop(index, length - (lanes - 1 + spare), step=lanes):
                    self._move_wide(place.moved(index, step).named(program), [*cell, (lanes, step)], loaded)

    def _stages(self, cell_size: int, stride: int) -> list[int]:
        """How many cells a line takes at a time, first and then for what is left."""
        plain = cell_size == 1 and stride == self._itemsize
        if vector := self._machine.vector_bytes:
            lanes = max(2, (vector if cell_size <= 4 else vector // 2) // self._itemsize)
            return [4 * lanes, lanes] if plain and not self._plan.conversion else [lanes]
        least = WORD32 // self._itemsize if self._packs else 1
        if plain and not self._plan.conversion:
            return [lanes for lanes in (8 * WORD32 // self._itemsize, least) if lanes > 1]
        return [lanes for lanes in (_UNROLL if cell_size == 1 else least,) if lanes > 1]

    def _move(self, place: Pointers, block: BlockDims, unit: int = 0) -> None:
        """Element by element, or in words of `unit` bytes."""
        if self._plan.conversion:
            moves.cast_elements(self._program, self._plan, place, block)
        else:
            unit = unit or min(self._itemsize, 8 if self._machine.vector_bytes else WORD32)
            moves.move_words(self._program, self._plan, place, block, (unit, unit), 0)

    def _move_wide(self, place: Pointers, block: BlockDims, window: range) -> None:
        if self._machine.vector_bytes:
            moves.move_vectors(self._program, self._plan, place, block, window)
        elif self._packs:
            units = WORD32 if block[-1][1].source != 0 else self._itemsize, WORD32
            moves.move_words(self._program, self._plan, place, block, units, window.start)
        else:
            self._move(place, block)
