"""llama.cpp's programs, and ggml's reference quantisers through ctypes. `make llama.cpp` installs them."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from support.tools import require

HOME = Path(__file__).resolve().parents[2] / ".venv" / "llama.cpp"
# ggml's number for each type.
_TYPES = {"q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13}
_TYPES |= {"q6_k": 14}


def _installed(path):
    require(path.exists(), f"{path.name} is not installed: run `make llama.cpp`")
    return str(path)


def program(name):
    """The path of a program such as llama-quantize."""
    return _installed(HOME / "bin" / name)


@functools.cache
def libggml():
    """It is built for the oldest x86-64, so it has no fused multiply-adds."""
    return ctypes.CDLL(_installed(HOME / "lib" / "libggml-base.so"))


def block_sizes(name):
    """The values and the bytes of a block."""
    return libggml().ggml_blck_size(_TYPES[name]), libggml().ggml_type_size(_TYPES[name])


def _call(symbol, name, source, result, count):
    function = libggml()[symbol.format(name.replace("k", "K"))]
    function(ctypes.c_void_p(source.ctypes.data), ctypes.c_void_p(result.ctypes.data), ctypes.c_int64(count))
    return result


def reference_quantize(values, name, out=None):
    values, (block, nbytes) = np.require(values, np.float32, "CA"), block_sizes(name)
    data = np.zeros((*values.shape[:-1], values.shape[-1] // block * nbytes), np.uint8) if out is None else out
    return _call("quantize_row_{}_ref", name, values, data, values.size)


def reference_dequantize(data, name, out=None):
    data, (block, nbytes) = np.ascontiguousarray(data), block_sizes(name)
    values = np.zeros((*data.shape[:-1], data.shape[-1] // nbytes * block), np.float32) if out is None else out
    return _call("dequantize_row_{}", name, data, values, values.size)
