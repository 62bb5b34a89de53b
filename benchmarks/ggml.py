"""GGUF's block types on one thread, beside libggml's reference functions and the gguf package.

It needs `make llama.cpp`. Every rival reads or writes float32, and restride and ggml write into arrays that exist.
"""

import argparse
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

import restride
from restride.cli.bench.timing import time_in_turns
from restride.formats.ggml import GGML_NAMES

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.llama_cpp import reference_dequantize, reference_quantize


def measure(name, values, budget):
    """The seconds of each rival to quantise, and to dequantise."""
    data, _ = restride.quantize(values, name)
    if not np.array_equal(data, reference_quantize(values, name)):
        sys.exit(f"error: restride and ggml differ for {name}")
    back, narrow, kind = (
        np.empty_like(values),
        values.astype(ml_dtypes.bfloat16),
        gguf.GGMLQuantizationType[name.upper()],
    )
    forth = {
        "restride": lambda: restride.quantize(values, name, out=(data, None)),
        "with bfloat16": lambda: restride.quantize(narrow, name, out=(data, None)),
        "ggml": lambda: reference_quantize(values, name, data),
    }
    reverse = {
        "restride": lambda: restride.dequantize(data, None, name, dtype="float32", out=back),
        "with bfloat16": lambda: restride.dequantize(data, None, name, out=narrow),
        "ggml": lambda: reference_dequantize(data, name, back),
        "gguf": lambda: gguf.dequantize(data, kind),
    }
    for call in (*forth.values(), *reverse.values()):
        call()
    return time_in_turns(forth, budget), time_in_turns(reverse, budget)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=GGML_NAMES, default=GGML_NAMES)
    parser.add_argument("--rows", type=int, default=1024, help="of 4096 values each")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each rival")
    options = parser.parse_args()
    restride.set_num_threads(1)
    values = np.random.default_rng(0).standard_normal((options.rows, 4096), np.float32) / 50
    print("ns a value, and (times restride's with float32)")
    for name in options.types:
        for action, seconds in zip(("quantise", "dequantise"), measure(name, values, options.seconds)):
            cells = (
                f"{rival} {time / values.size * 1e9:6.2f} ({time / seconds['restride']:4.1f})"
                for rival, time in seconds.items()
            )
            print(f"{name} {action:10}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main()
