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
# Each element of a sweep may take a slot, and these should stay in L2.
_MAX_SWEEP = 1 << 11
_L1_WAYS = 8
_PAGE = 4096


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
    # How many pieces ahead to prefetch.
    lookahead: int

    @property
    def run_bytes(self) -> int:
        return math.prod(self.piece[: self.run_rank]) * self.plan.destination_itemsize

    @property
    def rows_in_flight(self) -> int:
        """How many separate runs of the destination a block writes."""
        boxes = zip(self.block[self.run_rank :], self.piece[self.run_rank :])
        return math.prod(ceil_div(block, piece) * piece for block, piece in boxes)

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
    return next(filter(None, _candidates(plan, target, tuning, available)))


def _candidates(
    plan: Plan, target: Target, tuning: Tuning, available: Collection[object] | None
) -> Iterator[Schedule | None]:
    """The ways to write the destination that suit the plan, best first: streamed, staged, direct."""
    loops = list(map(Loop._make, plan.dims))
    contiguous = _contiguous_rank(plan, loops)
    scatter = loops[0].destination != plan.destination_itemsize
    varying = any(loop.coefficient for loop in loops[:contiguous])
    longest_run = 0 if scatter else math.prod(loop.extent for loop in loops[:contiguous]) * plan.destination_itemsize

    def using(flush: Flush | None) -> Schedule | None:
        usable = flush is None or available is None or flush in available
        return _schedule(plan, loops, contiguous, flush, target, tuning, available) if usable else None

    large = cast(int, plan.elements) * plan.destination_itemsize >= tuning.stream_bytes
    # Scratch holds at least one element.
    if large and longest_run >= 4 * LINE and plan.source_itemsize <= tuning.block_bytes:
        streamed = using(Flush(plan.conversion, True, scatter, varying))
        if streamed and tuning.stream_rows <= streamed.rows_in_flight <= _MAX_SLOTS and streamed.run_bytes >= LINE:
            yield streamed
    staged = Flush(plan.conversion, False, scatter, varying)
    direct = None if plan.conversion else using(None)
    if direct is None or (longest_run >= 2 * LINE and _aliases(direct, tuning)):
        yield using(staged)
    yield direct


def last_resorts(plan: Plan, target: Target) -> set[Kernel | Flush]:
    """What `available` must hold to serve any strides with the dtypes of `plan`."""
    parts: set[Kernel | Flush] = {fit_moves(Problem([], plan.source_itemsize, 0, 0, False, target, None)).kernel}
    if conversion := plan.conversion:
        parts |= {
            Flush(conversion, False, scatter, varying)
            for scatter in (False, True)
            for varying in {False, conversion.affine}
        }
    return parts


def _aliases(direct: Schedule, tuning: Tuning) -> bool:
    """Whether the destination rows of a piece would evict each other from L1 before their lines are full."""
    rows, way = zip(direct.piece[direct.run_rank :], direct.loops[direct.run_rank :]), tuning.cache_way_bytes
    in_one_set = math.prod(max(1, extent * math.gcd(loop.destination, way) // way) for extent, loop in rows)
    return direct.fit.kernel.kind == "transpose" and in_one_set > _L1_WAYS


def _schedule(
    plan: Plan,
    loops: list[Loop],
    contiguous: int,
    flush: Flush | None,
    target: Target,
    tuning: Tuning,
    available: Collection[object] | None,
) -> Schedule:
    extents, itemsize = [loop.extent for loop in loops], plan.source_itemsize
    elements, larger_item = math.prod(extents), max(itemsize, plan.destination_itemsize)
    streaming = flush is not None and flush.streaming
    source_order = sorted(
        (dim for dim, loop in enumerate(loops) if loop.source), key=lambda dim: abs(loops[dim].source)
    )
    nearest = source_order[0] if source_order else 0
    if streaming:
        run_length = _streamed_run_length(loops, contiguous, nearest, plan.destination_itemsize, tuning)
    else:
        run_length = ceil_div(tuning.staged_run_bytes if flush else tuning.run_bytes, plan.destination_itemsize)
    problem = Problem(loops, itemsize, contiguous, run_length * itemsize, flush is not None, target, available)
    fits = _fits(problem, specialise=elements >= tuning.specialise_elements)
    fit, folded = next((fit, folded) for fit, folded in fits if available is None or fit.kernel in available)

    piece = list(fit.piece)
    if folded:
        # A row may be cut, but the kernel needs a line of it.
        piece.insert(0, ceil_div(LINE, itemsize) if fit.kernel.kind == "rows" else extents[0])
    source_item = max(itemsize, abs(loops[nearest].source))
    cover(piece, extents, range(contiguous or 1), run_length)
    cover(piece, extents, source_order, ceil_div(LINE, source_item))
    # Long rows are left to memcpy and the hardware prefetcher.
    long_rows = fit.kernel.kind == "rows" and not flush and extents[0] * itemsize >= tuning.piece_bytes
    piece_bytes = tuning.block_bytes if long_rows else tuning.streamed_piece_bytes if streaming else tuning.piece_bytes
    enlarge(piece, extents, ceil_div(piece_bytes, larger_item))

    block = list(piece)
    cover(block, extents, source_order, min(ceil_div(tuning.sweep_bytes, source_item), _MAX_SWEEP))
    enlarge(block, extents, ceil_div(tuning.block_bytes, larger_item))
    return Schedule(
        plan,
        loops,
        fit,
        folded,
        piece,
        block,
        run_rank=next((dim + 1 for dim in range(contiguous) if piece[dim] < extents[dim]), contiguous),
        flush=flush,
        threads=max(1, elements * larger_item // tuning.thread_bytes),
        release_gil=elements * larger_item >= tuning.release_gil_bytes,
        lookahead=0 if long_rows else 2 if streaming else 1,
    )


def _streamed_run_length(loops: Sequence[Loop], contiguous: int, nearest: int, itemsize: int, tuning: Tuning) -> int:
    """As many elements as lie in few enough pages of the source, within the tuned bounds."""
    least, most = (ceil_div(nbytes, itemsize) for nbytes in tuning.streamed_run_bytes)
    row = math.prod(loop.extent for loop in loops[:nearest])
    if nearest < contiguous and row <= most:
        # Whole rows that follow each other make one long run. Cut, each would begin and end within a line.
        return most
    length, pages = 1, 1.0
    for extent, stride, *_ in loops[:contiguous]:
        pages_per_index = min(1, max(1, abs(stride)) / _PAGE)
        count = min(extent, max(1, int(tuning.source_pages / pages / pages_per_index)))
        length, pages = length * count, pages * max(1, count * pages_per_index)
        if count < extent:
            break
    return min(max(length, least), most)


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
