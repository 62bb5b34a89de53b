"""Where everything lies in a group's shared segment."""

import mmap

from restride.collectives.tables import MAX_RANKS, NamedLayout
from restride.jit.structs import WORD, Int32, Struct

LINE = 64
# x86 fetches lines in pairs, so words that different ranks write lie this far apart.
LINE_PAIR = 2 * LINE
NOTE_BYTES = 2048

# The start of the segment: what the first rank to arrive expects of the others.
TERMS = ("format", "world_size", "chunk_bytes")
# Changes with the tables or the protocol, so that ranks with different versions refuse each other.
FORMAT = 3

# Whether each rank is ABSENT, JOINED, LEFT or FAILED.
STATES = NamedLayout.of(LINE_PAIR, WORD, rank=MAX_RANKS)
ABSENT, JOINED, LEFT, FAILED = range(4)
# Why a rank failed, as text, for the others to repeat.
NOTES = NamedLayout.of(STATES.stop, NOTE_BYTES, rank=MAX_RANKS)
# The core on which each rank last reached a barrier.
CORES = NamedLayout.of(NOTES.stop, WORD, rank=MAX_RANKS)
# A futex that is 1 while any rank sleeps in a barrier.
BELLS = NamedLayout.of(CORES.stop, LINE_PAIR, parity=2)
# A futex that is 1 while a rank sleeps in a send or a recv.
DOORBELLS = NamedLayout.of(BELLS.stop, LINE_PAIR, rank=MAX_RANKS)
# What a rank that has waited long for a message tells the others: see `deadlock.py`.
WAITS = NamedLayout.of(DOORBELLS.stop, WORD, rank=MAX_RANKS, word=1 + MAX_RANKS)
# Each rank's `Call.refusals`, from which the others learn that it will never come to the call that they wait in.
REFUSALS = NamedLayout.of(WAITS.stop, WORD, rank=MAX_RANKS)


class Header(Struct):
    """The start of a slot. A payload that fits follows in the same line, and a longer one after the pair of lines."""

    # The emitter's flag: the number of the last barrier that it reached.
    step: int
    # A `Call`.
    call: int
    dtype: int
    count: int
    detail: int
    refusals: Int32
    # How the others get at its array: STAGED, SINGLE_COPY, or the number of the window that holds it.
    route: Int32


STAGED, SINGLE_COPY = 0, -1
INLINE_BYTES = LINE - Header.NBYTES
# In place of the call of a rank that has given up waiting.
WITHDRAWN = -1
# The packets that one rank can have on their way to another.
CELLS = 4


def slots(world_size: int, chunk_bytes: int) -> NamedLayout:
    """The parity of a barrier's number picks the slots, so a rank may fill its next while others read its last."""
    start = REFUSALS.stop + -REFUSALS.stop % mmap.PAGESIZE
    return NamedLayout.of(start, LINE_PAIR + chunk_bytes, emitter=world_size, parity=2)


def cell_bytes(world_size: int, chunk_bytes: int) -> int:
    """The data in one packet. All of a rank's packets hold about one chunk."""
    return max(chunk_bytes // (CELLS * max(world_size - 1, 1)) & -LINE_PAIR, LINE_PAIR)


def rings(world_size: int, chunk_bytes: int) -> NamedLayout:
    """A ring from each rank to each other: the count of packets taken from it, then `CELLS` cells for packets.

    Listener 0 is the rank after the emitter, listener 1 the one after that, and so on around the group.
    """
    ring_bytes = LINE_PAIR + CELLS * (LINE_PAIR + cell_bytes(world_size, chunk_bytes))
    start = slots(world_size, chunk_bytes).stop
    return NamedLayout.of(start, ring_bytes, emitter=world_size, listener=max(world_size - 1, 1))
