"""GGUF's block types on the CPU: the tiles. A side whose blocks are not contiguous, or need a cast, is staged."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.backends.cpu.ggml_body import GgmlArguments, GgmlBody
from restride.backends.cpu.launch import _address, default_toolbox
from restride.backends.cpu.tile_driver import (
    STREAMED_RUN_BYTES,
    ScratchCopy,
    TiledPass,
    Tiling,
    offsets_of,
    plan_tiles,
    run_tiles,
)
from restride.backends.cpu.tuning import LANE, LINE, Tuning
from restride.formats.ggml.format import GgmlFormat
from restride.formats.quantization import DATA, VALUES, Shape, measured_dtype
from restride.jit.target import Target
from restride.layout.rounding import ceil_div, round_up
from restride.plan.conversion import FLOATS
from restride.plan.nest import Loop, Nest

# The values of a tile, unless a batch has more. The next tile is prefetched meanwhile.
TILE_VALUES = 16 << 10
# A staging copy needs longer runs to be fast.
STAGED_TILE_VALUES = 64 << 10
_BYTE = np.dtype(np.uint8)


class GgmlJob(NamedTuple):
    """A checked call. `dtype` and `shape` are those of the floats, which are not empty."""

    format: GgmlFormat
    # False to dequantise.
    encodes: bool
    dtype: np.dtype
    shape: Shape
    # Of the values and of the data, in bytes.
    strides: tuple[Shape, ...]


def run(job: GgmlJob, handles: Sequence[Any]) -> None:
    tools, addresses = default_toolbox(), list(map(_address, handles))
    phase = 0 if job.encodes else addresses[VALUES] % LINE
    run_tiles(plan_tiles(plan_pass, job, phase, tools), addresses, tools)


def plan_pass(job: GgmlJob, phase: int, target: Target, tuning: Tuning) -> list[list[TiledPass]]:
    """`phase` is where in a line the dequantised values begin."""
    format, loops = job.format, _loops_over_blocks(job)
    # For each side: its type in memory and as the body sees it, and the items and bytes of a block there.
    seen = job.dtype if job.dtype in FLOATS and not job.encodes else measured_dtype(job.dtype)
    dtypes, items = ((job.dtype, seen), (_BYTE, _BYTE)), (format.block, format.nbytes)
    sizes = format.block * seen.itemsize, format.nbytes
    staged = [own != wanted or strides[-1] != own.itemsize for (own, wanted), strides in zip(dtypes, job.strides)]
    is_large = math.prod(job.shape) * job.dtype.itemsize >= tuning.stream_bytes

    streams = is_large and not job.encodes and not staged[VALUES]
    stream_bytes = _stream_bytes(loops, sizes[VALUES], phase, min(target.vector_bytes, LANE * seen.itemsize))
    body = GgmlBody(format, job.encodes, seen, target.vector_bytes // 4, stream_bytes if streams else 0)
    extents = _tile_extents(loops, (STAGED_TILE_VALUES if any(staged) else TILE_VALUES) // format.block, body.batch)

    copies: list[ScratchCopy | None] = [None, None]
    columns = [[loop.strides[side] for loop in loops] for side in (VALUES, DATA)]
    for side in itertools.compress((VALUES, DATA), staged):
        dense = list(itertools.accumulate(extents[:-1], operator.mul, initial=sizes[side]))
        within = Loop(items[side], (job.strides[side][-1], dtypes[side][1].itemsize))
        copies[side] = ScratchCopy([within, *map(Loop, extents, zip(columns[side], dense))], dtypes[side], is_large)
        columns[side] = dense
    offsets = offsets_of(list(map(Loop, extents, zip(*columns))), 2)
    offsets = np.pad(offsets, ((0, -len(offsets) % body.batch), (0, 0)), "edge")
    tiled = TiledPass(
        body,
        Tiling(Nest(tuple(loops), (0, 0)), extents),
        (GgmlArguments, {"offsets": offsets, "count": len(offsets)}),
        stage_in=copies[body.sides[0]],
        stage_out=copies[body.sides[1]],
        element_bytes=sizes[VALUES] * (format.cost if job.encodes else 1),
        scratch_bytes=body.scratch_rows * body.batch * 4,
        streams=bool(body.stream_bytes),
    )
    return [[tiled]]


def _loops_over_blocks(job: GgmlJob) -> Sequence[Loop]:
    """In the order of the values in memory."""
    (*outer, last), (values, data), format = job.shape, job.strides, job.format
    loops = [Loop(last // format.block, (values[-1] * format.block, data[-1] * format.nbytes))]
    loops += map(Loop, outer, zip(values, data))
    loops.sort(key=lambda loop: abs(loop.strides[VALUES]) or math.inf)
    return Nest(tuple(loops), (0, 0)).merged().loops or [Loop(1, (0, 0))]


def _tile_extents(loops: Sequence[Loop], blocks: int, batch: int) -> list[int]:
    """A tile of about `blocks` blocks that fills its batches well."""
    extents: list[int] = []
    room = max(blocks, batch)
    for loop in loops:
        # Make the tiles equal, so that the last one, which is moved back to fit, repeats little work.
        extent = ceil_div(loop.extent, ceil_div(loop.extent, room))
        whole_batches = round_up(extent, batch // math.gcd(batch, math.prod(extents)))
        extents.append(min(whole_batches, loop.extent) if room > 1 else 1)
        room = max(room // extents[-1], 1)
    return extents


def _stream_bytes(loops: Sequence[Loop], block_bytes: int, phase: int, widest: int) -> int:
    """The widest streaming store that is aligned everywhere in the values, or 0 for ordinary stores."""
    run = block_bytes * (loops[0].extent if loops[0].strides[VALUES] == block_bytes else 1)
    unit = math.gcd(widest, phase, *(loop.strides[VALUES] for loop in loops))
    return unit if unit >= LANE and run >= STREAMED_RUN_BYTES else 0
