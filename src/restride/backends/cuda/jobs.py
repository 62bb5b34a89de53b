"""The jobs that native code hands to a GPU's queue. It is all of this backend that the builtins import."""

from typing import Annotated, cast

from restride.backends.nest import FIRST_LOOP, Loop, Nest
from restride.jit import externs as c
from restride.jit.arena import Arena, reserve
from restride.jit.externs import Object
from restride.jit.native import NULL, address
from restride.jit.structs import Array, Inline, Struct

# What a job is. A copy that may join the batch's kernel becomes a `MEMBER` when the work is queued.
# An `UPLOAD` writes its table to its destination, and its one number says how many bytes.
# A `PLANNED` job has no nest: it comes with its launches.
COPY, MEMBER, FILL, ITEMS, UPLOAD, PLANNED = range(6)


class IndexForm(Struct):
    """What a kernel is specialised on, for one side of a job of `ITEMS`. Without an index, `entry_bytes` is 0."""

    entry_bytes: int
    rank: int
    # For the destination: `Gather.clears`.
    clears: int


class Job(Struct):
    """A `FILL`'s source is its constant, on the host. A table of scales is there too, unless `table_on_device`."""

    next: "Job"
    kind: int
    # The array, if that side is in host memory; or else 0.
    host_source: Object
    host_destination: Object
    # For `ITEMS`: the two sides' forms, and the numbers that `recipes.read_items` reads.
    forms: Annotated[Array[IndexForm], Inline(2)]
    numbers: Array[int]
    number_count: int
    # The outputs of its recipe.
    launches: Array[int]
    # Only the loops that the nest has are allocated, so this field must come last.
    nest: Annotated[Nest, Inline()]


class JobList(Struct):
    stream: int
    # Whether the host waits for copies that touch its memory.
    waits: int
    first: Job
    last: Job
    count: int


class Driver(Struct):
    """Addresses. `queue` is `queue.queue_work`, and the rest are the driver's."""

    queue: int
    context: int
    cuLaunchKernel: int
    cuCtxGetCurrent: int
    cuCtxPushCurrent: int
    cuCtxPopCurrent: int


_NEST = Job.FIELDS["nest"].offset


def start_work(work: JobList) -> None:
    work.stream, work.waits, work.first, work.last, work.count = 0, True, NULL, NULL, 0


def add_job(arena: Arena, work: JobList, kind: int, nest: Nest) -> Job:
    """Append a job with a copy of `nest`, which must be normalised and not empty. NULL if memory runs out."""
    nbytes = FIRST_LOOP + nest.rank * Loop.NBYTES
    job = cast(Job, reserve(arena, _NEST + nbytes))
    if job:
        c.memset(address(job), 0, _NEST)
        c.memcpy(address(job.nest), address(nest), nbytes)
        if work.last:
            work.last.next = job
        else:
            work.first = job
        job.kind, work.last, work.count = kind, job, work.count + 1
    return job
