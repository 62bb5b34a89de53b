"""The transposing kernel: a block reads a tile along the source's rows, and writes it along the destination's.

Every dim belongs to one of two axes: x starts with the source's fastest dims, and y with the destination's. So any
copy is a matrix, in which an element's offset is the sum of one for its x and one for its y. A block first works
those out for its tile, into small tables.

The tile crosses shared memory as cells of at least 4 bytes, a row of them for each x. A thread loads a vector from each
of the 2 or 4 rows whose 16- or 8-bit elements make up one cell, and so packs them in its registers. The cells of a row
are permuted by an exclusive or that depends on x, which keeps both writing and reading free of bank conflicts. Where
elements move one by one, as with odd extents, rows are padded by a cell instead, so that addresses differ by constants.

Its weak spot is a dim that is fastest on both sides but cannot be one element, such as the 3 bytes of a pixel: that
goes to x, and the stores then have gaps.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from restride.backends.cuda import registers, tuning
from restride.backends.cuda.kernel import Block, divide, divisor_words, locate, loop_words
from restride.backends.cuda.problem import ElementKind, Launch, Problem, alignment_of, make_launch, reach_of
from restride.jit.code import Value, integers
from restride.jit.recipes import smaller
from restride.layout.rounding import ceil_div
from restride.plan.nest import COEFFICIENT, DESTINATION, SOURCE, Loop, Nest

_BANK_BYTES = 4
# The factors that are tried, in turn, when a dim is shared between the axes.
_FACTORS = (16, 4, 2, 2, 9, 3, 5, 5, 7, 11, 13)

# Gives an operand's offset for a place along one axis of the tile.
_Table = Callable[[int, Value], Value]


@dataclass(frozen=True)
class TileKernel:
    """A load takes `load_lanes` elements along x, and a store `store_lanes` along y."""

    element: ElementKind
    load_lanes: int
    store_lanes: int
    x_rank: int
    y_rank: int
    bits: int
    name = "restride_tile"

    @property
    def table_bytes(self) -> int:
        return self.element.table_bytes

    @property
    def cell_bytes(self) -> int:
        return max(_BANK_BYTES, self.element.destination_bytes)

    @property
    def packed(self) -> int:
        """How many elements one cell holds."""
        return min(self.store_lanes, self.cell_bytes // self.element.destination_bytes)

    @property
    def team(self) -> int:
        """The threads whose cells shared memory serves at once, if they lie in different banks."""
        return tuning.LINE // self.cell_bytes

    @property
    def team_rows(self) -> int:
        """The cells along y that a team loads. The rest of it spreads along x."""
        return min(self.load_lanes, tuning.VECTOR // self.cell_bytes)

    @property
    def shape(self) -> tuple[int, int]:
        """The tile's width along x and height along y, in elements."""
        width, cells = self.team // self.team_rows * self.load_lanes, self.team
        while width * cells * self.cell_bytes < tuning.TILE_BYTES:
            width, cells = (width, 2 * cells) if cells * self.packed <= width else (2 * width, cells)
        return width, cells * self.packed

    @property
    def is_padded(self) -> bool:
        return self.load_lanes == self.store_lanes == 1

    def __str__(self) -> str:
        return (
            f"tile: {self.shape[0]} x {self.shape[1]} of {self.element.source_bytes} bytes through shared memory, "
            f"{self.load_lanes * self.element.source_bytes}-byte loads, "
            f"{self.store_lanes * self.element.destination_bytes}-byte stores, {self.bits}-bit offsets"
        )

    def generate(self, block: Block) -> None:
        (width, height), type = self.shape, integers(self.bits // 8)
        cells = block.shared("cells", tuning.TILE_BYTES + self.is_padded * width * self.cell_bytes)
        first, step = block.index.resize(self.bits), block.count.resize(self.bits)
        with block.code.loop(block.word("tiles", type), start=first, step=step) as tile:
            across, down = divide(block, tile, "down")
            x_start, y_start = across * width, down * height
            x_table = self._tabulate(block, "x", x_start, 0, self.x_rank, self.load_lanes)
            y_table = self._tabulate(block, "y", y_start, 1, self.y_rank, self.store_lanes)
            block.barrier()
            self._read(block, cells, x_table, y_table)
            block.barrier()
            x_left, y_left = block.word("x.count", type) - x_start, block.word("y.count", type) - y_start
            self._write(block, cells, x_table, y_table, x_left, y_left)
            block.barrier()

    def _tabulate(self, block: Block, axis: str, start: Value, which: int, rank: int, lanes: int) -> _Table:
        """Fill the tables of offsets for one axis of the tile: x if `which` is 0, and y if it is 1.

        Places past the matrix's edge repeat its last vector, so that loads need no branches.
        """
        length, nbytes = self.shape[which], self.bits // 8
        operands = (SOURCE, DESTINATION, COEFFICIENT) if self.table_bytes else (SOURCE, DESTINATION)
        tables = [block.shared(f"{axis}_offsets{operand}", length * nbytes) for operand in operands]
        # The two axes take threads from opposite ends of the block.
        place = block.thread - which * (tuning.THREADS - length)
        with block.code.when((place >= 0) & (place < length)):
            last = block.word(f"{axis}.count", start.type) - lanes + (place % lanes).resize(self.bits)
            offsets = locate(block, (start + place.resize(self.bits)).minimum(last), axis, rank)
            for table, offset in zip(tables, offsets):
                (table + place * nbytes).store(offset, nbytes)
        return lambda operand, place: (tables[operand] + place * nbytes).load(start.type, nbytes)

    def _read(self, block: Block, cells: Value, x_table: _Table, y_table: _Table) -> None:
        (width, height), (nbytes, _, conversion) = self.shape, self.element
        vector, first_cell, step = self._assign(block, width // self.load_lanes, self.team_rows)
        xs = [vector * self.load_lanes + lane for lane in range(self.load_lanes)]
        start = block.source + x_table(SOURCE, xs[0])
        aheads = range(0, height // self.packed, step)
        ys = [[(first_cell + ahead) * self.packed + row for row in range(self.packed)] for ahead in aheads]
        loaded = {y: registers.load(start + y_table(SOURCE, y), len(xs) * nbytes) for rows in ys for y in rows}
        for ahead, rows in zip(aheads, ys):
            for lane, x in enumerate(xs):
                data: list[registers.Byte] = []
                for y in rows:
                    row = None
                    if self.table_bytes:
                        row = x_table(COEFFICIENT, x) + y_table(COEFFICIENT, y)
                        row += block.word("row", row.type)
                    data += registers.cast(block, loaded[y][lane * nbytes : (lane + 1) * nbytes], conversion, row)
                registers.store(self._cell(cells, x, first_cell, cells_ahead=ahead), data)

    def _write(
        self, block: Block, cells: Value, x_table: _Table, y_table: _Table, x_left: Value, y_left: Value
    ) -> None:
        (width, height), per_store = self.shape, self.store_lanes // self.packed
        vector, first_x, step = self._assign(block, height // self.store_lanes, per_store)
        y, nbytes = vector * self.store_lanes, self.packed * self.element.destination_bytes
        with block.code.when(y.resize(self.bits) < y_left):
            start = block.destination + y_table(DESTINATION, y)

            def store(ahead: int) -> None:
                places = [self._cell(cells, first_x, vector * per_store, ahead, cell) for cell in range(per_store)]
                data = [byte for place in places for byte in registers.load(place, nbytes)]
                registers.store(start + x_table(DESTINATION, first_x + ahead), data)

            # A test for each store would cost as much as a store of one element, so whole tiles go without.
            for is_whole in block.code.cases(x_left >= width) if self.is_padded else [False]:
                for ahead in range(0, width, step):
                    with nullcontext() if is_whole else block.code.when((first_x + ahead).resize(self.bits) < x_left):
                        store(ahead)

    def _assign(self, block: Block, vectors: int, team_rows: int) -> tuple[Value, Value, int]:
        """Spread the threads over rows of `vectors`. Gives this one's vector, its first row, and the rows' step."""
        member, team = block.thread % self.team, block.thread // self.team
        team_vectors = self.team // team_rows
        abreast = vectors // team_vectors
        vector = team % abreast * team_vectors + member % team_vectors
        return vector, team // abreast * team_rows + member // team_vectors, tuning.THREADS // vectors

    def _cell(self, cells: Value, x: Value, cell: Value, x_ahead: int = 0, cells_ahead: int = 0) -> Value:
        rows, pitch = self.team_rows, self.shape[1] // self.packed + self.is_padded
        if self.is_padded:
            return cells + (x * pitch + cell) * self.cell_bytes + (x_ahead * pitch + cells_ahead) * self.cell_bytes
        x, cell = x + x_ahead, cell + cells_ahead
        twist = x // self.load_lanes % (self.team // rows) * rows + x % rows
        return cells + (x * pitch + cell.binary("xor", twist)) * self.cell_bytes


def fit_tile(problem: Problem) -> Launch:
    """For a problem of two dims or more, whose elements are aligned."""
    element, (x, y) = problem.element, _axes(problem.loops)
    nest = Nest((*x, *y), problem.nest.offsets)
    for position, loop in enumerate(x):
        # Along x only the source needs to run forwards.
        nest = nest.reversed(position) if loop.source < 0 else nest
    problem, x, (source, destination, _) = Problem(nest, element), list(nest.loops[: len(x)]), nest.offsets
    load_lanes = _lanes(x, y, SOURCE, source, element.source_bytes, element.widest_load)
    store_lanes = _lanes(y, x, DESTINATION, destination, element.destination_bytes, tuning.VECTOR)
    width, height = _count(x), _count(y)
    kernel = TileKernel(element, load_lanes, store_lanes, len(x), len(y), problem.index_bits(width, height))
    across, down = map(ceil_div, (width, height), kernel.shape)
    words = {"tiles": across * down, "x.count": width, "y.count": height, **divisor_words("down", down, kernel.bits)}
    words |= loop_words("x", x, kernel.bits) | loop_words("y", y, kernel.bits)
    return make_launch(kernel, problem, across * down, words)


def _axes(loops: Sequence[Loop]) -> tuple[list[Loop], list[Loop]]:
    """Assign each loop to the axis x or y.

    Whichever is shorter takes the next: x the source's fastest, y the destination's. Once y is long, x takes all the
    rest.
    """
    left = list(loops)
    x: list[Loop] = []
    y: list[Loop] = []
    while left:
        if _count(y) < smaller(_count(x), tuning.LONG_AXIS):
            y.append(left.pop(0))
        else:
            x.append(min(left, key=lambda loop: reach_of(loop.source)))
            left.remove(x[-1])
    short, long = sorted((x, y), key=_count)
    if _count(short) < tuning.LONG_AXIS:
        _share(long, short)
    return x, y


def _share(long: list[Loop], short: list[Loop]) -> None:
    """Give the short axis the outer part of the long one's last dim, if that has a factor which leaves it long."""
    last = long[-1]
    kept, least = last.extent, ceil_div(tuning.LONG_AXIS, _count(long[:-1]))
    if kept < 2 * least:
        return
    unit = alignment_of(tuning.VECTOR, kept)
    for factor in _FACTORS:
        # 1 if the factor divides what is kept and leaves it long, or else 0. An `if` would give the recipe a branch for
        # every set of factors.
        is_taken = smaller(kept // (factor * least), 1 - smaller(kept % (factor * unit), 1))
        kept //= 1 + is_taken * (factor - 1)
    if kept < last.extent:
        long[-1] = last._replace(extent=kept)
        short.append(last.outside(kept))


def _lanes(along: Sequence[Loop], other: Sequence[Loop], operand: int, address: int, itemsize: int, widest: int) -> int:
    """The most elements that one aligned access can take along an axis."""
    run, rest = itemsize, list(along)
    while rest and rest[0].strides[operand] == run:
        run *= rest.pop(0).extent
    return alignment_of(widest, run, address, *(loop.strides[operand] for loop in (*rest, *other))) // itemsize


def _count(axis: Sequence[Loop]) -> int:
    return math.prod(loop.extent for loop in axis)
