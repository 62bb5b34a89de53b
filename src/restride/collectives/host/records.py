"""One rank's private structs, which Python fills in and native functions work on."""

from typing import Annotated, TypeVar

import numpy as np

from restride.collectives.host.tables import Header
from restride.collectives.tables import MAX_RANKS
from restride.jit.externs import Object
from restride.jit.structs import Array, Inline, Struct

Kind = TypeVar("Kind", bound=Struct)

IDLE, RUNNING, BROKEN = range(3)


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


class State(Struct):
    status: int
    closed: int
    step: int
    # See `Call.refusals`.
    refusals: int
    rank: int
    world_size: int
    chunk_bytes: int
    spins: int
    segment: int
    descriptor: int
    slots: int
    emitter_stride: int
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
    # Whether a tensor that is written gets a new version.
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


class Deal(Struct):
    """What this rank sends one rank, and takes from it. An address of 0 stands for a strided array."""

    source: int
    sent: int
    destination: int
    expected: int


class Job(Struct):
    """One rank's side of a call in progress. `nbytes` is the size of the source."""

    state: State
    call_spec: CallSpec
    header: Annotated[Header, Inline()]
    may_postpone: int
    outcome: int
    source: int
    destination: int
    nbytes: int
    itemsize: int
    residual: int
    weight: int
    row_bytes: int
    # Where data starts in a slot.
    payload: int
    window: Window
    # Unless the call is staged, each rank's source: mapped here, or for a single copy, as that rank addresses it.
    origins: Annotated[Array[int], Inline(MAX_RANKS)]
    # The addresses that a reducing kernel reads, one for each rank.
    operands: Annotated[Array[int], Inline(MAX_RANKS)]
    deals: Annotated[Array[Deal], Inline(MAX_RANKS)]
