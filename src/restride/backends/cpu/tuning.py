"""The CPU path's tuned constants. Tests shrink them, to reach every mechanism with small arrays."""

from restride.jit.structs import Struct

LINE = 64
PAGE = 4096
L1_WAYS = 8
# x86 shuffles are cheap within, and costly across, lanes of this many bytes. It is also NEON's vector.
LANE = 16
# How far ahead of sequential stores to ask for their lines.
WRITE_AHEAD = 4 * LINE
# The flush loads whole vectors across both ends of a run, so scratch has this many bytes to spare on each side.
PADDING = 8 * LINE


class Tuning(Struct):
    # Copied from the `Target`.
    vector_bytes: int = LANE
    two_source_unit: int = LANE
    # Fewer elements than this take the plain loop: a special kernel would never repay its compile time.
    specialise_elements: int = 256
    # A kernel is compiled once the generic one has spent about this long in its place. Compiling takes 15 to 60 ms.
    compile_nanoseconds: int = 10_000_000
    # No kernel could gain much on a copy that takes the generic one less than this.
    tiny_nanoseconds: int = 80
    # Up to this size, a few contiguous rows go straight to memcpy: choosing a kernel would take longer.
    memcpy_bytes: int = 16 << 10
    # Rows this long go to memcpy whatever their number, unless the copy is large enough to stream.
    memcpy_row_bytes: int = 4096
    # From this many moves on, an index of evenly spaced entries becomes a loop. Such a call is planned anew each time.
    sliced_moves: int = 1024
    # Past this many kernels, at about 60 KB each, a new pattern takes the nearest one that is loaded.
    max_kernels: int = 1024
    # A piece is rearranged within L1. Larger ones spread the driver's overhead, but evict themselves.
    piece_bytes: int = 4096
    # Contiguous bytes per destination run of a piece. Longer runs need more source rows at once.
    run_bytes: int = 512
    staged_run_bytes: int = 256
    # The carry joins streamed runs, so they can be short enough to keep to `source_pages`.
    least_streamed_run_bytes: int = 128
    most_streamed_run_bytes: int = 512
    # How many pages of the source the hardware prefetcher follows at once.
    source_pages: int = 32
    # A block follows the source this far, which feeds the hardware prefetcher but takes more lines of carry.
    sweep_bytes: int = 8192
    # Threads claim whole blocks. Smaller ones balance better; each costs a few divisions.
    block_bytes: int = 64 << 10
    # Addresses this far apart share a set of L1. A transposition that would thrash one goes through scratch.
    cache_way_bytes: int = 4096
    # From here on stores bypass the caches, which saves reading the destination but leaves it cold.
    stream_bytes: int = 8 << 20
    # From here on the source is prefetched into L2, and this far ahead. A smaller one is near enough for L1.
    # Prefetching a large one into L1 makes a transposition take half as long again.
    far_bytes: int = 2 << 20
    far_ahead_bytes: int = 32 << 10
    # A copy under this size is taken to lie in the caches, where the limit is instructions and not memory.
    cached_bytes: int = 2 << 20
    # Rows and transpositions under this size prefetch nothing. On Intel, stores that miss L1 are otherwise slow.
    prefetch_bytes: int = 48 << 10
    # The strips kernel takes this many bytes of each source row at a time, and up to this many rows.
    band_bytes: int = 256
    band_rows: int = 256
    # A copy that writes fewer rows than this at a time keeps ordinary stores whatever its size.
    stream_rows: int = 1
    # If not 0, transpositions stream lines straight from registers, with this many rows of the source in flight.
    line_tiles: int = 0
    # A row needs this many bytes to repay copying its misaligned ends apart.
    peeled_bytes: int = 2048
    # A run needs this many to be streamed from registers, because the lines at its ends are not written whole.
    line_run_bytes: int = 4096
    # The one candidate that the planner must take, or -1. It lets benchmarks and tests try each candidate.
    forced: int = -1
    # Each thread needs this much work to repay waking it.
    thread_bytes: int = 96 << 10
    # From here on the GIL is released. Getting it back can cost far more than a small copy.
    release_gil_bytes: int = 16 << 10


def tuning_for(cpu: str) -> dict[str, int]:
    """Where a family of CPUs differs from the defaults."""
    if cpu in ("skylake-avx512", "cascadelake", "cooperlake"):
        # On these CPUs one core streams no faster than it writes with the hardware prefetcher's help.
        # Nor do their stores of 64 bytes beat memcpy's, which leave the clock at full speed.
        return {"stream_rows": 128, "memcpy_row_bytes": 512}
    if cpu == "icelake-server":
        # Streaming from registers saves a quarter of a transposition's time, if the prefetcher can follow its rows.
        return {"line_tiles": 32, "far_ahead_bytes": 8 << 10}
    if cpu.startswith("znver"):
        # On AMD Zen, short streamed runs cost more than reading many source rows at once does, and L3 is fast.
        zen = {
            "least_streamed_run_bytes": 512,
            "stream_bytes": 12 << 20,
            "cached_bytes": 5 << 20,
            "prefetch_bytes": 5 << 20,
            "memcpy_row_bytes": 512,
        }
        # Up to Zen 3, lines that are streamed to scattered places take twice as long as runs of 512 bytes.
        return zen | {"line_tiles": 0 if cpu <= "znver3" else 256}
    return {}
