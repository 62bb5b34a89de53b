"""Every tuned constant of the collectives."""

# What a rank stages between two barriers. More needs fewer barriers; less keeps the buffers in the L2 cache.
CHUNK_BYTES = 128 << 10

# By the least number of ranks: the size from which `auto` takes two-shot, which has one more barrier but less to
# read and to add. 16-bit floats cost more to add, so they switch sooner.
TWO_SHOT_BYTES = {2: 256 << 10, 3: 16 << 10, 5: 8 << 10}
TWO_SHOT_BYTES_16_BIT_FLOATS = {2: 16 << 10, 3: 8 << 10, 5: 4 << 10}

# Polls, of some tens of ns each, before a waiting rank sleeps. Fewer waste less CPU time, but waking takes tens of us.
SPINS = 4000
# The same where spinning may keep the awaited rank from running: it last ran on this core, or cores are too few.
CROWDED_SPINS = 20

# How long a rank sleeps before it looks for dead ranks, the timeout and Ctrl-C.
SLEEP_SECONDS = 0.05

# How far ahead a reduction asks for the other ranks' lines: the hardware's own prefetcher stops at every page.
PREFETCH_BYTES = 1024
# How much of its next buffer a rank takes back from the other cores' caches as a call ends, rather than in the next.
RECLAIM_BYTES = 2048


def two_shot_bytes(world_size: int, is_16_bit_float: bool) -> int:
    table = TWO_SHOT_BYTES_16_BIT_FLOATS if is_16_bit_float else TWO_SHOT_BYTES
    return table[max(least for least in table if least <= max(world_size, 2))]
