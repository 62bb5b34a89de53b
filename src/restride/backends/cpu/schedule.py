"""From a plan to the CPU's decisions: which kernel, and how to cut the copy up.

The copy is cut into blocks, which threads claim, and each block into pieces that fit in L1. A piece is short along the
source and longer along the destination; the pieces of a block then follow the source. A kernel writes a piece either
straight to the destination, or to scratch, from where the flush casts it or streams it.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from restride.backends.cpu.boxes import Loop, ceil_div, cover, enlarge
from restride.backends.cpu.flush import Flush
from restride.backends.cpu.kernels.fit import Fit, Kernel, Problem
from restride.backends.cpu.kernels.moves import fit_moves
from restride.backends.cpu.kernels.shuffle import fit_shuffle
from restride.backends.cpu.kernels.transpose import fit_transpose
from restride.backends.cpu.tuning import LINE, Tuning
from restride.jit.target import Target
from restride.plan.plan import Plan

# Bounds the carry, at 72 bytes a slot.
_MAX_SLOTS = 1 << 13


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    loops: Sequence[Loop]
    fit: Fit
    # Whether the kernel takes the innermost dim, contiguous on both sides, as one wider element.
    folded: bool
    piece: Sequence[int]
    block: Sequence[int]
    # How many dims, from the innermost, make one run of a piece.
    run_rank: int
    flush: Flush | None
    threads: int
    release_gil: bool
    lookahead: int

    def decisions(self) -> dict[str, str]:
        def box(extents: Sequence[int]) -> str:
            return f"({','.join(map(str, extents))})"

        return {
            "kernel": f"{self.fit.kernel.kind}: {self.fit.kernel}",
            "blocking": f"pieces of {box(self.piece)} in blocks of {box(self.block)}",
            "stores": f"through scratch, with {self.flush}" if self.flush else "direct",
        }


def make_schedule(plan: Plan, target: Target, tuning: Tuning, available: Collection[object] | None = None) -> Schedule:
    """Schedule a static plan that is not empty. If `available` is given, use only the kernels and flushes in it."""
    loops = cast(list[Loop], [Loop._make(dim) for dim in plan.dims])  # type: ignore[redundant-cast]
    extents = [loop.extent for loop in loops]
    elements, itemsize = math.prod(extents), plan.source_itemsize
    written = elements * plan.destination_itemsize
    larger_item = max(itemsize, plan.destination_itemsize)
    contiguous = _contiguous_rank(plan, loops)
    scatter = loops[0].destination != plan.destination_itemsize
    varying = any(loop.coefficient for loop in loops[:contiguous])
    longest_run = 0 if scatter else math.prod(extents[:contiguous]) * plan.destination_itemsize

    def usable(part: Kernel | Flush) -> bool:
        return available is None or part in available

    cached, streamed = (Flush(plan.conversion, streaming, scatter, varying) for streaming in (False, True))
    streaming = written >= tuning.stream_bytes and longest_run >= 4 * LINE and usable(streamed)
    run_bytes = tuning.streamed_run_bytes if streaming else tuning.run_bytes
    problem = Problem(loops, itemsize, contiguous, run_bytes * itemsize // plan.destination_itemsize, target)
    fits = _fits(problem, specialise=elements >= tuning.specialise_elements or available is not None)
    fit, folded = next((fit, folded) for fit, folded in fits if usable(fit.kernel))

    piece = list(fit.piece)
    if folded:
        # A row may be cut, but the kernel needs a line of it.
        piece.insert(0, extents[0] if fit.kernel.kind != "rows" else ceil_div(LINE, itemsize))
    source_order = sorted((dim for dim, loop in enumerate(loops) if loop.source), key=lambda dim: abs(loops[dim].source))
    source_item = max(itemsize, abs(loops[source_order[0]].source)) if source_order else itemsize
    staged = plan.conversion is not None or streaming
    if fit.kernel.kind == "transpose" and written >= tuning.stage_bytes and longest_run >= 2 * LINE:
        staged = staged or usable(cached)
    cover(piece, extents, range(contiguous or 1), ceil_div(run_bytes, plan.destination_itemsize))
    cover(piece, extents, source_order, ceil_div(LINE, source_item))
    long_rows = fit.kernel.kind == "rows" and not staged and extents[0] * itemsize >= tuning.piece_bytes
    enlarge(piece, extents, ceil_div(tuning.block_bytes if long_rows else tuning.piece_bytes, larger_item))

    block = list(piece)
    cover(block, extents, source_order, ceil_div(tuning.sweep_bytes, source_item))
    enlarge(block, extents, ceil_div(tuning.block_bytes, larger_item))

    run_rank = next((dim + 1 for dim in range(contiguous) if piece[dim] < extents[dim]), contiguous)
    slots = math.prod(ceil_div(whole, part) * part for whole, part in zip(block[run_rank:], piece[run_rank:]))
    streaming = streaming and slots <= _MAX_SLOTS and math.prod(piece[:run_rank]) * plan.destination_itemsize >= LINE
    return Schedule(
        plan,
        loops,
        fit,
        folded,
        piece,
        block,
        run_rank,
        flush=(streamed if streaming else cached) if staged else None,
        threads=max(1, elements * larger_item // tuning.thread_bytes),
        release_gil=elements * larger_item >= tuning.release_gil_bytes,
        lookahead=0 if long_rows else tuning.lookahead,
    )


def _contiguous_rank(plan: Plan, loops: Sequence[Loop]) -> int:
    """How many dims, from the innermost, a kernel may treat as one run of the destination."""
    # A cast goes through scratch, which is dense even if the destination's elements are spaced out.
    following = loops[0].destination if plan.conversion else plan.destination_itemsize
    for dim, loop in enumerate(loops):
        # Between runs, a change of scale and bias is free.
        if loop.destination != following or (loop.coefficient and dim and following >= 4 * LINE):
            return dim
        following *= loop.extent
    return len(loops)


def _fits(problem: Problem, specialise: bool) -> Iterator[tuple[Fit, bool]]:
    """The kernels that can do the job, best first, each with whether it folds the innermost dim into the element."""
    first, *others = problem.loops
    problems = [(problem, False)]
    if problem.contiguous and first.source == problem.width:
        wider = problem._replace(loops=others, width=first.extent * problem.width, contiguous=problem.contiguous - 1)
        problems.insert(0, (wider, True))
    for candidate, folded in problems:
        for find in (fit_shuffle, fit_transpose) if specialise else ():
            if fit := find(candidate):
                yield fit, folded
        yield fit_moves(candidate), folded
