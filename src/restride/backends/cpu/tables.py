"""A schedule as the record of words and offset tables that the driver reads."""

import math
from collections.abc import Sequence
from typing import cast

from restride.backends.cpu.boxes import Loop, ceil_div, destination_offsets, offsets, starts
from restride.backends.cpu.driver import SCHEDULE
from restride.backends.cpu.flush import PADDING
from restride.backends.cpu.schedule import Schedule
from restride.backends.cpu.tuning import LINE
from restride.jit.record import WORD
from restride.plan.plan import Plan


def pack_schedule(schedule: Schedule, plan: Plan, kernel_address: int, driver_address: int) -> list[int]:
    """`plan` is the schedule's own, or a dynamic one of which that is an example.

    Only arithmetic is done on its sizes, so a dynamic plan gives a record of expressions.
    """
    flush, run_rank, loops = schedule.flush, schedule.run_rank, list(map(Loop._make, plan.dims))
    piece = [Loop(extent, *loop[1:]) for extent, loop in zip(schedule.piece, loops)]
    run, between_runs = (piece[:run_rank], piece[run_rank:]) if flush else ([], [])
    run_length, run_count = (math.prod(loop.extent for loop in part) for part in (run, between_runs))
    pitch = _pitch(run_length * plan.source_itemsize)
    pieces, slots = _pieces(schedule, loops, run_count)
    blocks = [
        (ceil_div(loop.extent, extent), extent, loop.extent - extent, *loop[1:])
        for extent, loop in zip(schedule.block, loops)
        if extent != loop.extent
    ]
    pattern = _coefficient_offsets(run) if flush and flush.varying else []
    if not (flush and flush.streaming):
        slots = 0

    words = {
        "driver": driver_address,
        "kernel": kernel_address,
        "source_offset": cast(int, plan.source_offset),
        "destination_offset": cast(int, plan.destination_offset),
        "coefficient_offset": cast(int, plan.coefficient_offset),
        "block_count": math.prod(count for count, *_ in blocks),
        "threads": schedule.threads,
        "release_gil": int(schedule.release_gil),
        "lookahead": min(schedule.lookahead, len(pieces[0])),
        "run_length": run_length if plan.conversion else run_length * plan.source_itemsize,
        "run_step": piece[0].destination,
        "pitch": pitch,
        "slots": slots,
    }
    for side, itemsize in (("source", plan.source_itemsize), ("destination", plan.destination_itemsize)):
        words[f"{side}_low"], words[f"{side}_high"] = words[f"{side}_offset"], words[f"{side}_offset"] + itemsize
        for loop, example in zip(loops, schedule.loops):
            words[f"{side}_{'low' if getattr(example, side) < 0 else 'high'}"] += (loop.extent - 1) * getattr(
                loop, side
            )
    position, expanded = PADDING + run_count * pitch, len(pattern) * WORD
    for part, size in (("carry", slots * LINE), ("tags", slots * WORD), ("scales", expanded), ("biases", expanded)):
        words[part] = ceil_div(position + PADDING, LINE) * LINE
        position = words[part] + size
    words["workspace"] = position + PADDING

    if flush:
        piece = _in_scratch(run, plan.source_itemsize) + _in_scratch(between_runs, pitch)
    width = plan.source_itemsize * (piece[0].extent if schedule.folded else 1)
    return SCHEDULE.pack(
        words,
        blocks=list(zip(*blocks)) or [()],
        pieces=pieces,
        runs=(destination_offsets(between_runs), _coefficient_offsets(between_runs)),
        pattern=[pattern],
        arguments=[schedule.fit.pack(piece[schedule.folded :], width)],
    )


def _pitch(run_bytes: int) -> int:
    """An odd number of lines, so that the runs of a piece spread over all the sets of L1."""
    return run_bytes if run_bytes < LINE else (ceil_div(run_bytes, LINE) | 1) * LINE


def _in_scratch(loops: Sequence[Loop], stride: int) -> list[Loop]:
    dense = []
    for loop in loops:
        dense.append(Loop(loop.extent, loop.source, stride))
        stride *= loop.extent
    return dense


def _coefficient_offsets(loops: Sequence[Loop]) -> list[int]:
    return offsets([index * loop.coefficient for index in range(loop.extent)] for loop in loops if loop.extent > 1)


def _pieces(schedule: Schedule, loops: Sequence[Loop], run_count: int) -> tuple[list[list[int]], int]:
    """The columns of the table of pieces, in source order, and the number of carry slots."""
    columns: list[list[list[int]]] = [[], [], [], []]
    slots = run_count
    for dim in sorted(range(len(loops)), key=lambda dim: abs(schedule.loops[dim].source) or math.inf):
        if schedule.block[dim] == schedule.piece[dim]:
            continue
        positions = starts(schedule.block[dim], schedule.piece[dim])
        for column, stride in zip(columns, loops[dim][1:]):
            column.append([position * stride for position in positions])
        # A step along a run continues it, and so must find the same slots.
        continues = dim < schedule.run_rank
        columns[-1].append([0 if continues else index * slots for index in range(len(positions))])
        slots *= 1 if continues else len(positions)
    return [offsets(column) for column in columns], slots
