"""When a kernel can cast or stream straight from its registers, with no trip through scratch."""

from restride.backends.cpu.draft import ROWS, SHUFFLE, TRANSPOSE, Draft, written_bytes
from restride.backends.cpu.tuning import LANE, LINE
from restride.jit.native import lowest_bit


def can_cast(draft: Draft) -> bool:
    """Whether the kernel can cast in registers. All lanes of a vector must then share one scale and one bias."""
    if draft.key.scatter or not (draft.key.kind == SHUFFLE or (draft.key.kind == ROWS and draft.folded)):
        return False
    # A vector holds the dims up to the long one, or else all that the kernel handles.
    dim = 0
    while dim < draft.rank and (dim <= draft.long if draft.long >= 0 else draft.handled >> dim & 1):
        if draft.loops[dim].coefficient:
            return False
        dim += 1
    return True


def can_stream_lines(draft: Draft) -> bool:
    """Whether every store can be aligned. For short rows, this also settles the size of the stores."""
    key = draft.key
    if key.kind == TRANSPOSE:
        is_whole = key.rows * draft.width == LINE and draft.loops[0].extent * draft.source_size % LINE == 0
        return is_whole and not draft.folded and destination_alignment(draft, 1) == LINE
    if key.kind == SHUFFLE:
        if draft.long < 0:
            return False
        for position in range(draft.writes.count):
            if draft.loops[draft.writes.dims[position]].destination % LINE:
                return False
        # Then some index of the long dim starts a line in all of the places that are written.
        spacing = draft.loops[draft.long].destination
        return key.indices * spacing % LINE == 0 and destination_alignment(draft, draft.long) >= min(
            lowest_bit(spacing), LINE
        )
    if key.kind != ROWS or not draft.folded:
        return False
    if written_bytes(draft, draft.width) >= 4 * draft.tuning.line_run_bytes or key.conversion:
        return not key.conversion or destination_alignment(draft, 0) >= draft.destination_size
    key.step = min(lowest_bit(draft.width), LINE)
    key.vector_bytes = min(key.step, destination_alignment(draft, 1), draft.tuning.vector_bytes)
    return key.vector_bytes >= LANE


def pieces_keep_to_lines(draft: Draft) -> bool:
    """A transposition's tiles do not align themselves, so each piece and block has to begin on a line."""
    return draft.key.kind != TRANSPOSE or (draft.piece[0] | draft.block[0]) * draft.source_size % LINE == 0


def destination_alignment(draft: Draft, first: int) -> int:
    """The alignment, at most a line, that the destination keeps at every step of the dims from `first` on."""
    bits = draft.destination | LINE
    for dim in range(first, draft.rank):
        bits |= draft.loops[dim].destination
    return lowest_bit(bits)
