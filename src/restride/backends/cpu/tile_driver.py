"""The driver for copies that strides cannot describe, such as quantising and swizzles.

    for each tile:    # to the pool, the blocks of a copy
        stage in      # if the body cannot read the input where it is: an ordinary copy into the thread's scratch
        body
        stage out     # likewise from scratch to the result

All tiles have one shape: the last along a loop moves back and overlaps its neighbour. So a body may write an element
twice, and must not add to what is there.
"""

import array
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from restride.arrays.operand import numpy_address
from restride.backends.cpu.batch import Batch, Claim, Copy, Schedule, append_scheduled, open_batch
from restride.backends.cpu.copy_driver import box_origin, driving
from restride.backends.cpu.launch import load_builtin, plan_only
from restride.backends.cpu.pool import run_batch
from restride.backends.cpu.toolbox import Toolbox
from restride.backends.cpu.tuning import LINE, Tuning
from restride.caches import Cache, cached
from restride.jit import cache, compiler
from restride.jit import externs as c
from restride.jit.arena import close_arena
from restride.jit.code import POINTER, VOID, Code, Value, integers
from restride.jit.externs import Object
from restride.jit.native import local, pointer
from restride.jit.structs import WORD, Array, Struct, Table
from restride.jit.target import Target
from restride.layout.core import Layout
from restride.layout.rounding import ceil_div, round_up
from restride.plan.nest import Loop, Nest
from restride.plan.plan import Access, Storage, Transfer
from restride.plan.view import View

# Shorter runs are streamed only if they are whole lines: a line that two tiles share goes to memory in parts.
STREAMED_RUN_BYTES = 1024
# The tables of one plan can take 500 KB.
_CACHED_PLANS = 128
_NEVER = 1 << 60


class TileAddresses(NamedTuple):
    """What the driver gives a body for one tile."""

    # Each operand's first element. That of a staged operand is in scratch.
    operands: list[Value]
    # The input's first element in its own array, staged or not, and how many bytes further on the next tile's is.
    input: Value
    ahead: Value
    scratch: Value
    arguments: Value


class TileBody(Hashable, Protocol):
    """The code for one tile. Its `repr` has all that the code depends on."""

    @property
    def operand_count(self) -> int: ...

    @property
    def sides(self) -> tuple[int, int]:
        """The operand that is the input, and the one that is the result."""

    def generate(self, tile: TileAddresses, target: Target) -> None: ...


class Tiling(NamedTuple):
    """A nest whose strides are in bytes, and a tile's extent along each loop. Tiles follow in the loops' order."""

    nest: Nest
    extents: Sequence[int]

    @property
    def within(self) -> list[Loop]:
        return [Loop(extent, loop.strides) for loop, extent in zip(self.nest.loops, self.extents)]

    def table(self) -> np.ndarray:
        """The rows that `box_origin` takes."""
        rows = [
            (ceil_div(loop.extent, extent), extent, loop.extent - extent, *loop.strides)
            for loop, extent in zip(self.nest.loops, self.extents)
            if extent < loop.extent
        ]
        return np.array(rows, np.int64).reshape(len(rows), 3 + len(self.nest.offsets))


class ScratchCopy(NamedTuple):
    """A tile's way through scratch. `loops` have the array's stride and then scratch's, as `dtypes` their types."""

    loops: Sequence[Loop]
    dtypes: tuple[np.dtype, np.dtype]
    # Whether the whole array is too large for the caches: an input is then prefetched, and a result streamed.
    is_large: bool


class TiledPass(NamedTuple):
    """A body, run on every tile of a tiling."""

    body: TileBody
    tiling: Tiling
    # The body's struct of arguments, and its fields. An array stands for its address.
    arguments: tuple[type[Struct], Mapping[str, int | np.ndarray]]
    stage_in: ScratchCopy | None
    stage_out: ScratchCopy | None
    # The bytes of one element on the wider side, which decide how many threads are worth it.
    element_bytes: int
    scratch_bytes: int = 0
    streams: bool = False


class TilePlan(NamedTuple):
    """`launches` run one after another. Each is words: a count, and the address of that many `Schedule`s."""

    launches: list[bytes]
    # All that those addresses lead to.
    memory: list[np.ndarray]


class _DriverArguments(Struct):
    """Stored just after the `Schedule`. The `Copy`'s `table` points to the address of each operand's array."""

    # The nest's offsets, and `Tiling.table`.
    offsets: int
    tiles: int
    tile_rank: int
    # The address of the `Copy` that stages a tile, or 0.
    stage_in: int
    stage_out: int
    # Places in the workspace.
    input_scratch: int
    result_scratch: int
    body_scratch: int
    body_arguments: int


# Gives the passes of each launch, for a job whose result begins `phase` bytes past an aligned address.
TilePlanner = Callable[[Any, int, Target, Tuning], Iterable[Sequence[TiledPass]]]


def plan_tiles(planner: TilePlanner, job: Hashable, phase: int, tools: Toolbox) -> TilePlan:
    return _plans[planner, job, phase, tools.target, tools.tuning]  # type: ignore[no-any-return]


def run_tiles(plan: TilePlan, addresses: Sequence[int], tools: Toolbox) -> None:
    for schedules in plan.launches:
        load_builtin(launch_tiles)(tools, schedules, array.array("q", addresses).tobytes())


def launch_tiles(_: Object, arguments: Array[int], count: int) -> Object:
    """`launch_tiles(toolbox, schedules, addresses)` gives True."""
    batch, schedules = local(Batch), cast(Array[int], c.PyBytes_AsString(arguments[1]))
    done = open_batch(batch, arguments[0]) and run_schedules(batch, schedules, c.PyBytes_AsString(arguments[2]))
    return close_arena(batch, c.TRUE if done else 0)


def run_schedules(batch: Batch, schedules: Array[int], addresses: int) -> bool:
    """Run one of a `TilePlan`'s launches on the pool. This is native."""
    for position in range(schedules[0]):
        copy = append_scheduled(batch, cast(Schedule, schedules[1 + position]))
        if not copy:
            return False
        copy.table = addresses
    return run_batch(batch, 0, True)


def offsets_of(loops: Sequence[Loop], operands: int) -> np.ndarray:
    """A row for every step of the loops, with the offsets of the first `operands`."""
    table = np.zeros((1, operands), np.int64)
    for extent, strides in loops:
        table = (np.arange(extent)[:, None, None] * np.array(strides[:operands]) + table).reshape(-1, operands)
    return table


def _plan(planner: TilePlanner, job: Hashable, phase: int, target: Target, tuning: bytes) -> TilePlan:
    plan = TilePlan([], [])
    for passes in planner(job, phase, target, Tuning.unpack(tuning)):
        schedules = [_schedule(each, target, tuning, plan.memory) for each in passes]
        plan.launches.append(array.array("q", [len(schedules), *schedules]).tobytes())
    return plan


_plans = Cache(lambda key: _plan(*key), _CACHED_PLANS)


def _schedule(tiled: TiledPass, target: Target, tuning: bytes, memory: list[np.ndarray]) -> int:
    """The address of a `Schedule`. It and all that it points to are added to `memory`."""

    def address(content: int | bytes | np.ndarray) -> int:
        if not isinstance(content, bytes | np.ndarray):
            return content
        memory.append(np.array(np.frombuffer(content, np.int64) if isinstance(content, bytes) else content, order="C"))
        return numpy_address(memory[-1])

    stages = tiled.stage_in, tiled.stage_out
    copies = [address(_plan_copy(stage, bool(at), target, tuning)) if stage else 0 for at, stage in enumerate(stages)]
    # A thread's workspace: that of the staging copies, then the input's scratch, the result's, and the body's.
    places = [round_up(max(Schedule(copy + Copy.NBYTES).workspace if copy else 0 for copy in copies), LINE)]
    for stage in stages:
        nbytes = Nest(tuple(stage.loops), (0, 0)).span(1)[1] + stage.dtypes[1].itemsize if stage else 0
        places.append(round_up(places[-1] + nbytes, LINE))

    (kind, fields), tiles = tiled.arguments, tiled.tiling.table()
    count = math.prod(tiles[:, 0].tolist())
    head = Schedule.pack(
        driver=_load_driver(tiled.body, target),
        block_count=count,
        streams_lines=tiled.streams,
        work=count * math.prod(tiled.tiling.extents) * tiled.element_bytes,
        workspace=places[2] + tiled.scratch_bytes,
    )
    arguments = _DriverArguments.pack(
        offsets=address(np.array(tiled.tiling.nest.offsets, np.int64)),
        tiles=address(tiles),
        tile_rank=len(tiles),
        stage_in=copies[0],
        stage_out=copies[1],
        input_scratch=places[0],
        result_scratch=places[1],
        body_scratch=places[2],
        body_arguments=address(kind.pack(**{name: address(value) for name, value in fields.items()})),
    )
    return address(head + arguments)


def _plan_copy(stage: ScratchCopy, is_result: bool, target: Target, tuning: bytes) -> bytes:
    """A `Copy` and then its `Schedule`."""
    shape = tuple(loop.extent for loop in stage.loops)
    layouts = (Layout(shape, tuple(loop.strides[side] for loop in stage.loops)) for side in range(2))
    outside, scratch = (Access(View.whole(shape), Storage(shape, *each)) for each in zip(layouts, stage.dtypes))
    (plan,) = (Transfer(scratch, outside) if is_result else Transfer(outside, scratch)).plans()
    tools = _staging_toolbox(target, tuning, stage.is_large and is_result, stage.is_large and not is_result)
    _, copy, schedule = plan_only(tools, plan)
    return copy + schedule


@cached
def _staging_toolbox(target: Target, tuning: bytes, streams: bool, prefetches: bool) -> Toolbox:
    """A toolbox whose schedules suit any addresses: it neither peels edges nor streams from registers."""
    tuned = {name: getattr(Tuning.unpack(tuning), name) for name in Tuning.FIELDS}
    tuned |= {"peeled_bytes": _NEVER, "line_tiles": 0, "line_run_bytes": _NEVER}
    # The planner sees one tile, but whether to stream and how far to prefetch depends on the whole array.
    tuned |= {"stream_bytes": 0 if streams else _NEVER, "far_bytes": 0 if prefetches else _NEVER}
    return Toolbox(target, Tuning.pack(**tuned))


def _load_driver(body: TileBody, target: Target) -> int:
    address = compiler.load_generated(repr(body), lambda: str(_generate_driver(body, target)), target, "drive")
    cache.loaded_kernels.add(address)
    return address


def _generate_driver(body: TileBody, target: Target) -> Code:
    code, (read, written) = Code(), body.sides
    with driving(code, None, target) as (copy, _, tile, _, workspace):
        given = _DriverArguments.load(copy.schedule + Schedule.NBYTES)
        tiles = Table(pointer(given.tiles), given.tile_rank, 3 + body.operand_count)
        origin = box_origin(tiles, tile)
        places = [
            (pointer(copy.table) + at * WORD).load(POINTER) + ((pointer(given.offsets) + at * WORD).load() + offset)
            for at, offset in enumerate(origin)
        ]
        seen, ahead = places.copy(), box_origin(tiles, tile + 1)[read] - origin[read]
        seen[read] = given.stage_in.differs(0).select(workspace + given.input_scratch, places[read])
        seen[written] = given.stage_out.differs(0).select(workspace + given.result_scratch, places[written])

        _stage(given.stage_in, places[read], seen[read], workspace)
        scratch, arguments = workspace + given.body_scratch, pointer(given.body_arguments)
        body.generate(TileAddresses(seen, places[read], ahead, scratch, arguments), target)
        _stage(given.stage_out, seen[written], places[written], workspace)
    return code


def _stage(planned_at: Value, source: Value, destination: Value, workspace: Value) -> None:
    """Generate a call of the copy from `_plan_copy`, if there is one. Its addresses are offsets from these two."""
    code, model = planned_at.code, pointer(planned_at)
    with code.when(planned_at.differs(0)):
        copy, claim, planned = code.buffer(Copy.NBYTES), code.buffer(Claim.NBYTES), Copy.load(model)
        copy.store(model.load(integers(1, Copy.NBYTES)))
        Copy.place(copy, "schedule").store(model + Copy.NBYTES)
        Copy.place(copy, "source").store(source + planned.source)
        Copy.place(copy, "destination").store(destination + planned.destination)
        claim.store(code.constant(integers(1, Claim.NBYTES), 0))
        Claim.place(claim, "end_block").store(planned.end_block)
        code.call(pointer(Schedule.load(model + Copy.NBYTES).driver), VOID, copy, claim, workspace)
