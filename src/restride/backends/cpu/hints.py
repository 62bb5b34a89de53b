"""How far ahead a kernel prefetches, into which cache, and whether it aligns its stores."""

from restride.backends.cpu.draft import DIRECT, LINES, ROWS, SHUFFLE, STAGED, TRANSPOSE, Draft, box_size, group_size
from restride.backends.cpu.tuning import LINE

# Aligning a run's stores takes one more step, which a run shorter than this would not repay.
_ALIGNED_RUN_BYTES = 16 * LINE
# How far along its streams a shuffle prefetches, into L1 and into L2.
_NEAR_BYTES, _FAR_BYTES = 1024, 8192
# A tile's rows end in the lines of the next piece, unless they are aligned.
_LEAST_TILES_AHEAD = 3


def has_long_streams(draft: Draft) -> bool:
    """Whether a shuffle reads on and on along its long dim, so that it can prefetch there, whatever the piece."""
    key = draft.key
    is_direct_shuffle = key.kind == SHUFFLE and key.stores < STAGED and draft.long >= 0
    return is_direct_shuffle and draft.loops[draft.long].extent * abs(key.step) >= draft.tuning.block_bytes


def leaves_rows_to_memcpy(draft: Draft) -> bool:
    """Long rows are best left to memcpy while they are in the caches. From memory, the kernel's prefetches win."""
    key, tuning, size = draft.key, draft.tuning, draft.source_size
    is_plain = key.kind == ROWS and key.stores == DIRECT and not key.conversion
    # No hardware foresees where the next item begins.
    least = tuning.piece_bytes if key.indexed else min(tuning.memcpy_row_bytes, tuning.piece_bytes)
    return is_plain and draft.loops[0].extent * size >= least and draft.all_elements * size < tuning.stream_bytes


def choose_hints(draft: Draft) -> None:
    """For a draft whose pieces have been cut."""
    key, tuning = draft.key, draft.tuning
    is_far = draft.all_elements * max(draft.source_size, draft.destination_size) >= tuning.far_bytes
    draft.lookahead, draft.ahead = 1, 0
    if has_long_streams(draft):
        # The hardware prefetcher brings long streams into L2, unless ordinary stores keep it busy.
        is_far &= key.stores != LINES
        draft.ahead = (_FAR_BYTES if is_far else _NEAR_BYTES) * (1 if key.step > 0 else -1)
    elif leaves_rows_to_memcpy(draft):
        is_far, draft.lookahead = False, 0
    elif key.kind == ROWS and not key.indexed and (key.stores == DIRECT or draft.width >= _NEAR_BYTES):
        # The hardware follows long rows.
        is_far, draft.ahead = False, 2 * _NEAR_BYTES if draft.width >= _FAR_BYTES else 0
    elif is_far:
        nearest = abs(draft.loops[draft.source_order.dims[0]].source) if draft.source_order.count else 0
        piece_bytes = box_size(draft.piece, 0, draft.rank) * max(draft.source_size, min(nearest, LINE))
        is_narrow = key.kind == TRANSPOSE and group_size(draft, draft.writes) * draft.width < 4 * LINE
        draft.lookahead = max(tuning.far_ahead_bytes // piece_bytes, _LEAST_TILES_AHEAD if is_narrow else 1)
    key.level, along = 1 + is_far, max(draft.long, 0)
    takes_steps = (key.kind == SHUFFLE and draft.long >= 0) or (key.kind == ROWS and key.conversion)
    run_bytes = draft.piece[along] * draft.loops[along].destination
    key.aligns = takes_steps and key.stores == DIRECT and run_bytes >= _ALIGNED_RUN_BYTES
    is_one_run = box_size(draft.piece, draft.run_rank, draft.rank) == 1
    key.writes_ahead = is_far and key.stores == DIRECT and (key.indexed == 2 or (key.kind == TRANSPOSE and is_one_run))
