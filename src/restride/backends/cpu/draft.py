"""The planner's decisions for one copy, as it takes them."""

from typing import Annotated

from restride.backends.cpu.indexing import Indexing
from restride.backends.cpu.tuning import Tuning
from restride.backends.nest import MAX_LOOPS, Loop
from restride.jit.structs import Array, Inline, Struct

# The kinds of kernel.
SHUFFLE, TRANSPOSE, ROWS, PLAIN, MEMCPY, GATHER, GENERIC = range(7)
# The ways to write the destination: by the kernel, plainly or streaming; or from scratch, plainly or streaming.
DIRECT, LINES, STAGED, STREAMED = range(4)
# In a shuffle's pattern, the stride of a dim whose indices are read from separate streams.
FAR = 1 << 62
# The source stride of a loop over separate arrays, which steps through a table of offsets. No real stride is this long,
# so the planner treats the arrays as far apart. Large arrays begin on pages, and so does this.
TABLED = (1 << 52) + 4096
# The most steps of such a loop: enough for one-byte elements to fill a line.
MAX_GROUP = 64


class ShortDim(Struct):
    extent: int
    source: int


class Key(Struct):
    """All that the generated code for a copy depends on. The fields that its kind of kernel lacks are 0."""

    conversion: int
    # 1 if the source alone has an index, and 2 if the destination has one.
    indexed: int
    stores: int
    # The fields of `Hints`, in `kernels/stores.py`.
    level: int
    aligns: int
    writes_ahead: int
    # Whether a run's elements are spaced out in the destination, and whether scale and bias change along a run.
    scatter: int
    varying: int
    kind: int
    width: int
    step: int
    # A transposition's tile. A shuffle that has `rows` is the `Interleave` kernel.
    rows: int
    columns: int
    # A shuffle's vectors, and how many indices of its long dim one iteration takes: 0 if there is no such dim.
    # A transposition that has `vector_bytes` is the `Strips` kernel.
    vector_bytes: int
    indices: int
    # The short dims that a shuffle compiles in. The first `inner` lie inside the long dim in the destination.
    inner: int
    short_count: int
    short: Annotated[Array[ShortDim], Inline(16)]


class Tools(Struct):
    """The addresses of the code for a `Key`. Until that is compiled they are 0, and `owed_nanoseconds` adds up."""

    driver: int
    kernel: int
    owed_nanoseconds: int


class DimGroup(Struct):
    """Some dims of the nest, the fastest first."""

    count: int
    dims: Annotated[Array[int], Inline(MAX_LOOPS)]


class Draft(Struct):
    tuning: Tuning
    loops: Array[Loop]
    rank: int
    source_size: int
    destination_size: int
    # The elements of the nest, and of the whole copy: with an index, the nest is only one item.
    elements: int
    all_elements: int
    indexing: Indexing
    destination: int
    turns: int
    # The dim whose stride is `TABLED`, or -1, and its offsets. A piece always has all of that dim.
    tabled: int
    offsets: Array[int]
    # How many dims, from the innermost, walk through the destination without a gap.
    contiguous: int
    # The dims that move through the source, in order of their strides there.
    source_order: Annotated[DimGroup, Inline()]
    # The elements wanted in each run of the destination.
    run_length: int
    # 1 if the kernel takes the innermost dim, contiguous on both sides, as one element. Its elements are `width` bytes.
    folded: int
    width: int
    key: Annotated[Key, Inline()]
    # What the generic kernel would take for the copy. `is_deferred`: it has to, since the best is not compiled yet.
    generic_nanoseconds: int
    is_deferred: int
    # The dim that the kernel loops over itself, or -1; the dims behind its `Piece`'s tables `reads` and `writes`; and a
    # bit for each dim that is folded, compiled in or in those tables.
    long: int
    reads: Annotated[DimGroup, Inline()]
    writes: Annotated[DimGroup, Inline()]
    handled: int
    piece: Annotated[Array[int], Inline(MAX_LOOPS)]
    block: Annotated[Array[int], Inline(MAX_LOOPS)]
    # How many dims, from the innermost, make one run of a piece.
    run_rank: int
    # How many pieces ahead to prefetch; or if `ahead` is not 0, how many bytes.
    lookahead: int
    ahead: int


def start_fit(draft: Draft, kind: int) -> None:
    """Forget the last kernel that was tried."""
    key = draft.key
    key.kind, key.width = kind, draft.width
    key.step = key.rows = key.columns = key.vector_bytes = key.indices = key.inner = key.short_count = 0
    draft.long, draft.reads.count, draft.writes.count, draft.handled = -1, 0, 0, draft.folded
    for dim in range(draft.rank):
        draft.piece[dim] = draft.loops[dim].extent if dim == draft.tabled else 1


def take_whole(draft: Draft, group: DimGroup, dim: int) -> None:
    """Let the kernel handle all of a dim, as part of `group` if that is not null."""
    draft.handled |= 1 << dim
    draft.piece[dim] = draft.loops[dim].extent
    if group:
        group.dims[group.count] = dim
        group.count += 1


def is_large(draft: Draft) -> bool:
    """Whether the result should be streamed. The margin is for the body of a copy whose edges were peeled."""
    least = draft.tuning.stream_bytes
    return draft.all_elements * draft.destination_size >= least - (least >> 3)


def is_cached(draft: Draft) -> bool:
    """Copies that take turns make up a result that is not."""
    nbytes = draft.all_elements * max(draft.source_size, draft.destination_size)
    return nbytes < draft.tuning.cached_bytes and draft.turns == 1


def written_bytes(draft: Draft, nbytes: int) -> int:
    """What the kernel stores for `nbytes` of the source. It casts them itself unless it writes to scratch."""
    casts = draft.key.conversion and draft.key.stores < STAGED
    return nbytes // draft.source_size * draft.destination_size if casts else nbytes


def box_size(box: Array[int], first: int, end: int) -> int:
    size = 1
    for dim in range(first, end):
        size *= box[dim]
    return size


def group_size(draft: Draft, group: DimGroup) -> int:
    size = 1
    for position in range(group.count):
        size *= draft.piece[group.dims[position]]
    return size
