"""The CPU path's tuned constants. Tests shrink them, to reach every mechanism with small arrays."""

from dataclasses import dataclass

LINE = 64


@dataclass(frozen=True)
class Tuning:
    # Fewer elements than this take the plain loop: a special kernel would never repay its compile time.
    specialise_elements: int = 512
    # A piece is rearranged within L1. Larger ones spread the driver's overhead, but evict themselves.
    piece_bytes: int = 4096
    # Contiguous bytes per destination run of a piece. Longer runs suit DRAM, but need more source rows at once.
    run_bytes: int = 512
    streamed_run_bytes: int = 256
    # A block follows the source this far, which feeds the hardware prefetcher but takes more lines of carry.
    sweep_bytes: int = 4096
    # Threads claim whole blocks. Smaller ones balance better; each costs a few divisions.
    block_bytes: int = 64 << 10
    # How many pieces ahead to prefetch. Further hides more latency, until rows evict each other.
    lookahead: int = 2
    # From here on a transposition goes through scratch: one more copy, but no store straddles two lines.
    stage_bytes: int = 48 << 10
    # From here on stores bypass the caches, which saves reading the destination but leaves it cold.
    stream_bytes: int = 12 << 20
    # Each thread needs this much work to repay waking it.
    thread_bytes: int = 128 << 10
    # From here on the GIL is released. Getting it back can cost far more than a small copy.
    release_gil_bytes: int = 16 << 10


current = Tuning()
