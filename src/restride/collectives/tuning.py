"""Every tuned constant of the collectives."""

# A size that no array reaches.
NEVER = (1 << 63) - 1

# What a rank stages between two barriers. More needs fewer barriers; less keeps the buffers in the L2 cache.
CHUNK_BYTES = 128 << 10

# By the least number of ranks: the size from which `auto` takes two-shot, which has one more barrier but less to
# read and to add. 16-bit floats cost more to add, so they switch sooner.
TWO_SHOT_BYTES = {2: 256 << 10, 3: 16 << 10, 5: 8 << 10}
TWO_SHOT_BYTES_16_BIT_FLOATS = {2: 16 << 10, 3: 8 << 10, 5: 4 << 10}

# The size from which a reduction reads the other ranks' arrays with process_vm_readv, where the system allows it. Such
# a "single copy" saves staging, but costs system calls, pinning each page and a closing barrier.
SINGLE_COPY_BYTES = 512 << 10
# Reductions gain from single copies only where cache lines move slowly between cores, as on AMD Zen. So a new group
# times an all-reduce of this size by both routes, this many times each. With 0 turns, it takes single copies untimed.
TRIAL_BYTES, TRIAL_TURNS = 1 << 20, 3
# As `SINGLE_COPY_BYTES`, for what one rank sends another in a call that only moves data.
SINGLE_COPY_MOVE_BYTES = 64 << 10
# What an all-reduce reads with one system call. More needs fewer calls; less keeps the data in the L2 cache.
SINGLE_COPY_CHUNK_BYTES = 512 << 10

# The size from which arrays of `Group.empty` are read in place, which costs a closing barrier. Up to 16 bytes fit in
# the cache line of the slot's header, so staging them is free.
WINDOW_BYTES = 17
# What an all-reduce on arrays of `Group.empty` reduces at a time, and then copies to the other ranks while it is still
# in the L1 cache.
WINDOW_BLOCK_BYTES = 8 << 10

# How often a background thread advances the sends and recvs that nobody is waiting for.
PROGRESS_SECONDS = 0.001

# Polls, of some tens of ns each, before a waiting rank sleeps. Fewer waste less CPU time, but waking takes tens of us.
SPINS = 4000
# `SPINS` where spinning may keep the awaited rank from running: it last ran on this core, or cores are too few.
CROWDED_SPINS = 20

# How long a rank sleeps before it looks for dead ranks, the timeout and Ctrl-C.
SLEEP_SECONDS = 0.05

# How far ahead a reduction prefetches the other ranks' data: the hardware's own prefetcher stops at every page.
PREFETCH_BYTES = 1024
# How much of its next slot a rank prefetches for writing as a call ends. Other cores still hold those cache lines, and
# the next call would otherwise stall on invalidating them.
RECLAIM_BYTES = 2048


def two_shot_bytes(world_size: int, is_16_bit_float: bool) -> int:
    table = TWO_SHOT_BYTES_16_BIT_FLOATS if is_16_bit_float else TWO_SHOT_BYTES
    return table[max(least for least in table if least <= max(world_size, 2))]


def norm_two_shot_bytes(world_size: int, is_16_bit_float: bool) -> int:
    """Every rank needs the whole sum to normalise it, so with two ranks, two-shot moves as many bytes as one-shot."""
    return two_shot_bytes(world_size, is_16_bit_float) if world_size > 2 else NEVER
