"""NumPy's .npy files. NumPy reads and writes the headers; the maps that it makes on the way are never touched."""

import tokenize
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from restride.arrays.operand import Description
from restride.files.job import Job, Options
from restride.plan.conversion import FLOAT8S

# NumPy's complaints that do not name their cause.
_CAUSES = {
    "greater than file size": "is truncated: it holds less data than its header describes",
    "Python objects": "holds pickled Python objects: expected an array of plain data",
}


def plan(path: Path, options: Options) -> Job:
    if options.matches:
        raise ValueError(f"--match picks tensors of a .safetensors file, and {path} is a .npy file, with one array")
    try:
        with np.errstate(over="raise"):
            array = open_memmap(path, "r")
    except (ValueError, ArithmeticError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        causes = (cause for words, cause in _CAUSES.items() if words in str(error))
        raise ValueError(f"{path} {next(causes, f'has a truncated or damaged header: {error!s:.200}')}") from None
    move = options.move(Description(array.shape, array.strides, array.dtype), array.offset, str(path))
    # NumPy cannot load the name that it gives to float8_e5m2.
    saved_dtype = np.dtype("V1") if move.dtype in FLOAT8S else move.dtype
    return Job(lambda output: int(open_memmap(output, "w+", saved_dtype, move.shape).offset), [move], 1)
