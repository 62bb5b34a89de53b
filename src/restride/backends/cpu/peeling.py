"""Adding a nest to a batch: whole, or for a large transposition, as a body on line boundaries and its edges.

When a pitch is a multiple of a line, all rows share one misalignment. Leaving out a few columns then lets each line of
the source be loaded once, and leaving out a few rows lets each line of the destination be stored whole. The edges are a
line wide, so they overlap the body, and take the same tiles.
"""

from restride.backends.cpu.batch import Batch, append, earlier_schedule
from restride.backends.cpu.schedule import make_schedule
from restride.backends.cpu.tuning import LANE, LINE
from restride.backends.nest import Loop, Nest
from restride.jit.native import lowest_bit


def add_copy(batch: Batch, nest: Nest) -> bool:
    """Plan a normalised nest that is not empty, and add it to the batch. Peeling changes `nest` in place."""
    size, written_size = nest.element.source_size, nest.element.destination_size
    tuning, nbytes, across = batch.tuning, written_size, 0
    for dim in range(nest.rank):
        nbytes *= nest.loops[dim].extent
        across = dim if nest.loops[dim].source == size else across
    is_transposition = across and nest.loops[0].destination == written_size and lowest_bit(size) == size <= LANE
    if is_transposition and nbytes >= tuning.far_bytes:
        # Or-ed together, the pitches have a low bit set if any of them has.
        source_pitches, destination_pitches = 0, 0
        for dim in range(nest.rank):
            source_pitches |= nest.loops[dim].source if dim != across else 0
            destination_pitches |= nest.loops[dim].destination if dim else 0
        if source_pitches % LINE == 0 and not _peel(batch, nest, nest.loops[across], nest.source, size):
            return False
        # What is streamed through scratch needs no peeling of the destination: the carry aligns its stores.
        is_carried = nbytes >= tuning.stream_bytes and (nest.element.conversion or not tuning.line_tiles)
        if destination_pitches % LINE == 0 and not (
            is_carried or _peel(batch, nest, nest.loops[0], nest.destination, written_size)
        ):
            return False
    return _add_whole(batch, nest)


def _peel(batch: Batch, nest: Nest, loop: Loop, start: int, size: int) -> bool:
    """Leave `loop` with whole lines of the side that begins at `start`, and add the rest as copies of its own."""
    extent, line = loop.extent, LINE // size
    if start % size or extent * size < batch.tuning.peeled_bytes:
        return True
    head = (-start & LINE - 1) // size
    tail = (extent - head) % line
    loop.extent = line
    if head and not _add_whole(batch, nest):
        return False
    _advance(nest, loop, extent - line)
    if tail and not _add_whole(batch, nest):
        return False
    _advance(nest, loop, head + line - extent)
    loop.extent = extent - head - tail
    return True


def _advance(nest: Nest, loop: Loop, steps: int) -> None:
    nest.source += steps * loop.source
    nest.destination += steps * loop.destination
    nest.coefficient += steps * loop.coefficient


def _add_whole(batch: Batch, nest: Nest) -> bool:
    schedule = earlier_schedule(batch, nest)
    if not schedule:
        schedule = make_schedule(batch, nest, batch.draft)
    return append(batch, nest, schedule) if schedule else False
