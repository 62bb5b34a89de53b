"""The layout of a group's shared memory, and the structs that each rank keeps for its native functions."""

from __future__ import annotations

import mmap
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np

from restride.jit.externs import Object
from restride.jit.structs import WORD, Array, Inline, Int32, Struct
from restride.layout.core import Layout, leaves, row_major

MAX_RANKS = 16


class NamedLayout(NamedTuple):
    """A table in shared memory: a flat `Layout` in bytes, with a name for each of its coordinates."""

    names: tuple[str, ...]
    layout: Layout
    start: int
    stop: int

    @staticmethod
    def of(start: int, entry_bytes: int, **extents: int) -> NamedLayout:
        """Entries in C order from `start` on."""
        layout = row_major(tuple(extents.values()), entry_bytes)
        extent, stride = leaves(layout)[0]
        return NamedLayout(tuple(extents), layout, start, start + int(extent * stride))  # type: ignore[arg-type]

    def offset(self, **coordinates: Any) -> Any:
        """Coordinates are integers or generated values, and so is the result."""
        total = self.start
        for name, (_, stride) in zip(self.names, leaves(self.layout), strict=True):
            term = coordinates[name] * stride
            total = total + term if isinstance(term, int) else term + total
        return total


# --- The shared segment.

LINE = 64
# x86 prefetches cache lines in pairs, so words that different ranks write lie this far apart.
LINE_PAIR = 2 * LINE
NOTE_BYTES = 2048

# The start of the segment: what the first rank to arrive expects of the others.
PARAMETERS = ("format", "world_size", "chunk_bytes")
# Changes with the tables or the protocol, so that ranks with different versions refuse each other.
FORMAT = 4

# Whether each rank is ABSENT, JOINED, LEFT or FAILED.
STATES = NamedLayout.of(LINE_PAIR, WORD, rank=MAX_RANKS)
ABSENT, JOINED, LEFT, FAILED = range(4)
# Why a rank failed, as text, for the others to repeat.
NOTES = NamedLayout.of(STATES.stop, NOTE_BYTES, rank=MAX_RANKS)
# The core on which each rank last reached a barrier.
CORES = NamedLayout.of(NOTES.stop, WORD, rank=MAX_RANKS)
# A futex that is 1 while any rank sleeps in a barrier.
BARRIER_FUTEXES = NamedLayout.of(CORES.stop, LINE_PAIR, parity=2)
# A futex that is 1 while a rank sleeps in a send or a recv.
MESSAGE_FUTEXES = NamedLayout.of(BARRIER_FUTEXES.stop, LINE_PAIR, rank=MAX_RANKS)
# What a rank that has waited long for a message tells the others: see `channel.find_deadlock`.
WAITS = NamedLayout.of(MESSAGE_FUTEXES.stop, WORD, rank=MAX_RANKS, word=1 + MAX_RANKS)
# Each rank's `CallSignature.refusals`. From it the others learn that the rank has skipped the call that they wait in.
REFUSALS = NamedLayout.of(WAITS.stop, WORD, rank=MAX_RANKS)


class SlotHeader(Struct):
    """The start of a slot, which is one rank's staging buffer for one barrier.

    A payload of up to `INLINE_BYTES` follows in the same cache line. A longer one starts at `LINE_PAIR`.
    """

    # The sender's flag: the number of the last barrier that it reached.
    step: int
    # A `CallSignature`.
    call: int
    dtype: int
    count: int
    detail: int
    refusals: Int32
    # How the others get at its array: STAGED, SINGLE_COPY, or the number of the window that holds it.
    route: Int32


STAGED, SINGLE_COPY = 0, -1
INLINE_BYTES = LINE - SlotHeader.NBYTES
# In place of the call of a rank that has given up waiting.
WITHDRAWN = -1
# The packets that one rank can have on their way to another.
CELLS = 4


def slots(world_size: int, chunk_bytes: int) -> NamedLayout:
    """Each rank has a slot for even barriers and one for odd, so it can fill one as the other is read."""
    start = REFUSALS.stop + -REFUSALS.stop % mmap.PAGESIZE
    return NamedLayout.of(start, LINE_PAIR + chunk_bytes, sender=world_size, parity=2)


def cell_bytes(world_size: int, chunk_bytes: int) -> int:
    """The data in one packet. All of a rank's packets hold about one chunk."""
    return max(chunk_bytes // (CELLS * max(world_size - 1, 1)) & -LINE_PAIR, LINE_PAIR)


def rings(world_size: int, chunk_bytes: int) -> NamedLayout:
    """A ring from each rank to each other: the count of packets taken from it, then `CELLS` cells for packets.

    Receiver 0 is the rank after the sender, receiver 1 the one after that, and so on around the group.
    """
    ring_bytes = LINE_PAIR + CELLS * (LINE_PAIR + cell_bytes(world_size, chunk_bytes))
    start = slots(world_size, chunk_bytes).stop
    return NamedLayout.of(start, ring_bytes, sender=world_size, receiver=max(world_size - 1, 1))


# --- One rank's private structs. Python fills them in, and native functions work on them.

Kind = TypeVar("Kind", bound=Struct)

IDLE, RUNNING, BROKEN = range(3)
# The blocks of a quantised norm whose scales are worked out in one vector.
BLOCKS_AT_ONCE = 16


def new_struct(kind: type[Kind]) -> tuple[Kind, np.ndarray]:
    """A struct of zeros, and its memory, which is what builtins take."""
    memory = np.zeros(kind.NBYTES, np.uint8)
    return kind(memory.ctypes.data, memory), memory


class Peer(Struct):
    """A rank's process, and where it keeps a random word that tells it from any other with that pid."""

    pid: int
    token_at: int
    token: int


class Window(Struct):
    """This rank's part of an array of `Group.empty`. The next rank's lies `stride` further on.

    A row of the table of windows is free if its `nbytes` is 0.
    """

    start: int
    nbytes: int
    stride: int
    number: int


class ChannelState(Struct):
    status: int
    closed: int
    step: int
    # See `CallSignature.refusals`.
    refusals: int
    rank: int
    world_size: int
    chunk_bytes: int
    spins: int
    segment: int
    descriptor: int
    slots: int
    sender_stride: int
    parity_stride: int
    barrier: int
    # Python's callables: for a long wait or calls that differ, for a failed read of another rank, for pieces whose
    # sizes differ, and to pack or unpack part of a strided array.
    inspect: Object
    refuse_read: Object
    refuse_sizes: Object
    move: Object
    # `Channel.call_specs`: key -> dtype -> `CallSpec`.
    call_specs: Object
    # Whether writing a torch tensor increments its version counter.
    counts_versions: int
    # Sizes named as in `tuning.py`. A threshold is `NEVER` if the group does not use that route.
    single_copy_bytes: int
    single_copy_move_bytes: int
    single_copy_chunk_bytes: int
    window_bytes: int
    # Room for one chunk from each rank, of `chunk_bytes` or of `single_copy_chunk_bytes`.
    scratch: int
    windows: Array[Window]
    window_count: int
    peers: Annotated[Array[Peer], Inline(MAX_RANKS)]
    # The messages that have been finished with each rank, in both directions.
    finished: Annotated[Array[int], Inline(MAX_RANKS)]


class CallSpec(Struct):
    """A collective call without its arrays: which collective it is, its options, and its kernels."""

    kind: int
    call: int
    dtype: int
    root: int
    two_shot_bytes: int
    # Kernels. For a norm: add all ranks' elements to the residual, add their finished sum to it, and finish a row.
    reduce: int
    add_all: int
    add_sum: int
    normalise: int
    # For a quantised norm, and otherwise 0. `normalise` then measures a row, and `encode` finishes it. There is a
    # `choose_scale` only if the global scale is to be measured.
    encode: int
    choose_scale: int
    # Its format. A `block` of 0 is the whole row.
    block: int
    codes_per_byte: int
    data_dtype: Object
    scale_dtype: Object
    global_scale_dtype: Object


class PeerTransfer(Struct):
    """What this rank sends one rank, and takes from it. An address of 0 stands for a strided array."""

    source: int
    sent: int
    destination: int
    expected: int


class ActiveCall(Struct):
    """One rank's side of a call in progress. `nbytes` is the size of the source."""

    state: ChannelState
    call_spec: CallSpec
    header: Annotated[SlotHeader, Inline()]
    may_postpone: int
    outcome: int
    source: int
    destination: int
    nbytes: int
    itemsize: int
    residual: int
    weight: int
    bias: int
    row_bytes: int
    # The `Strided`s that a norm writes, or 0: the residual, the destination, the scales and the global scale.
    written: Annotated[Array[int], Inline(4)]
    # For a quantised norm. A pitch is the bytes of one row, and `amax` and `global_scale` are the bits of float32s.
    data_pitch: int
    scales: int
    scales_pitch: int
    row_scratch: int
    amax: int
    global_scale: int
    global_scale_out: int
    # Where data starts in a slot.
    payload: int
    window: Window
    # Unless the call is staged, each rank's source: mapped here, or for a single copy, as that rank addresses it.
    origins: Annotated[Array[int], Inline(MAX_RANKS)]
    # The addresses that a reducing kernel reads, one for each rank.
    operands: Annotated[Array[int], Inline(MAX_RANKS)]
    transfers: Annotated[Array[PeerTransfer], Inline(MAX_RANKS)]
