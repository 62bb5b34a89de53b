"""Time `copyto` into and out of swizzled buffers, as multiples of memcpy's time for the same bytes.

python benchmarks/swizzle.py --megabytes 0.1 1 10 100
"""

import argparse
import itertools
import math

import numpy as np

import restride
from restride.cli.bench.timing import time_in_turns
from restride.layout import Layout, Swizzle, SwizzledLayout, blocked_product, composition, recast_layout, size

ATOM_ROWS = 8


def tiled(row_bytes: int, itemsize: int, nbytes: float, down_first: bool) -> SwizzledLayout:
    """The atom whose rows have `row_bytes`, repeated over a matrix that is about square."""
    swizzle = Swizzle((row_bytes // 16).bit_length() - 1, 4, 3)
    atom = recast_layout(8 * itemsize, 8, composition(swizzle, Layout((ATOM_ROWS, row_bytes), (row_bytes, 1))))
    across = max(1, round(math.sqrt(nbytes * itemsize) / row_bytes))
    down = max(1, round(nbytes / (across * row_bytes * ATOM_ROWS)))
    return blocked_product(atom, Layout((down, across), (1, down) if down_first else (across, 1)))


def over_memcpy(layout: SwizzledLayout, itemsize: int, order: str, budget: float) -> tuple[float, float]:
    """For writing the buffer, and for reading it. `order` is the matrix's."""
    buffer = np.ones(size(layout), f"u{itemsize}")
    tensor = restride.view(buffer, layout)
    matrix = np.ones(tensor.shape, buffer.dtype, order)
    flat = matrix.ravel("K")
    calls = {
        "memcpy in": lambda: np.copyto(buffer, flat),
        "write": lambda: restride.copyto(tensor, matrix),
        "memcpy out": lambda: np.copyto(flat, buffer),
        "read": lambda: restride.copyto(matrix, tensor),
    }
    for call in calls.values():
        call()
    best = time_in_turns(calls, budget)
    return best["write"] / best["memcpy in"], best["read"] / best["memcpy out"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, nargs="+", default=[0.1, 1, 10, 100])
    parser.add_argument("--swizzles", type=int, nargs="+", choices=[32, 64, 128], default=[32, 64, 128])
    parser.add_argument("--widths", type=int, nargs="+", choices=[1, 2, 4, 8], default=[1, 2, 4, 8])
    parser.add_argument("--atoms", choices=["down", "across"], default="down", help="the way that atoms follow first")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--budget", type=float, default=0.05, help="seconds for each rival in each row")
    given = parser.parse_args()
    restride.set_num_threads(given.threads)
    print(f"{'MB':>6} {'swizzle':>8} {'width':>6} {'order':>6} {'write':>6} {'read':>6}")
    for megabytes, row_bytes, itemsize, order in itertools.product(given.megabytes, given.swizzles, given.widths, "CF"):
        layout = tiled(row_bytes, itemsize, megabytes * 1e6, given.atoms == "down")
        write, read = over_memcpy(layout, itemsize, order, given.budget)
        print(f"{megabytes:6g} {row_bytes:7}B {itemsize:6} {order:>6} {write:6.2f} {read:6.2f}", flush=True)


if __name__ == "__main__":
    main()
