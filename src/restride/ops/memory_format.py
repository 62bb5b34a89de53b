"""`contiguous` with torch's `memory_format=`: a permuted copy, seen with its dims put back. Dynamo traces this code."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from restride import arrays
from restride.arrays.torch import TORCH
from restride.ops.routes import Probe
from restride.ops.torch.tracing import is_traced
from restride.runtime.coefficients import read_coefficient

# The dims, from the outermost in memory to the innermost.
_CHANNELS_LAST = {"channels_last": (0, 2, 3, 1), "channels_last_3d": (0, 2, 3, 4, 1)}
_FORMATS = ("contiguous_format", *_CHANNELS_LAST, "preserve_format")


def format_name(given: Any) -> str:
    torch = sys.modules.get("torch")
    for name in _FORMATS if torch and isinstance(given, torch.memory_format) else ():
        if given == getattr(torch, name):
            return name
    name = given.strip().lower().removeprefix("torch.") if isinstance(given, str) else ""
    if name not in _FORMATS:
        error = ValueError if isinstance(given, str) else TypeError
        raise error(f"memory_format={given!r} is unknown: expected torch's {', '.join(_FORMATS)}, or such a name")
    return name


def copy_in_format(permute_copy: Callable[..., Any], input: Any, name: str, out: Any, dtype: Any, *factors: Any) -> Any:
    if type(input) is Probe:
        raise TypeError(f"a kernel's result is C-ordered: in place of memory_format={name}, give its calls an out=")
    order = _dim_order(input, name)
    rank = len(order)
    if is_traced(input):
        from restride.ops.torch import calls

        # They may hold symbolic sizes, which NumPy cannot.
        factors = calls.coefficient(factors[0], "scale"), calls.coefficient(factors[1], "bias")
    scale, bias = [_in_order(given, keyword, order) for given, keyword in zip(factors, ("scale", "bias"))]
    stored = None
    if out is not None:
        stored = _permuted(out, order, "out") if len(getattr(out, "shape", order)) == rank else None
        if stored is None or not (stored.is_contiguous() if TORCH.accepts(out) else stored.flags.c_contiguous):
            raise ValueError(f"out is not laid out as memory_format={name} says: expected that, or no memory_format=")
    result = permute_copy(input, order, out=stored, dtype=dtype, scale=scale, bias=bias)
    return _permuted(result, tuple([order.index(dim) for dim in range(rank)]), "the result") if out is None else out


def _dim_order(input: Any, name: str) -> tuple[int, ...]:
    if name in _CHANNELS_LAST:
        order = _CHANNELS_LAST[name]
        rank = len(input.shape if hasattr(input, "shape") else arrays.operand(input).description.shape)
        if rank != len(order):
            raise ValueError(f"input has {rank} dims: memory_format={name} needs {len(order)}")
        return order
    if TORCH.accepts(input):
        return tuple(input.dim_order())
    shape, strides, *_ = arrays.operand(input).description
    dims = range(len(shape))
    if not isinstance(strides, tuple) or 0 in strides:
        return tuple(dims)
    return tuple(sorted(dims, key=lambda dim: -abs(strides[dim])))


def _in_order(given: Any, name: str, order: tuple[int, ...]) -> Any:
    """A scale or a bias, for the permuted result."""
    if given is None or isinstance(given, (int, float)):
        return given
    if isinstance(given, (list, tuple)):
        given = np.asarray(given)
    elif not hasattr(given, "reshape") or not hasattr(given, "transpose"):
        given = read_coefficient(given, name)
    if given.ndim > len(order):
        raise ValueError(f"{name} has {given.ndim} dims: expected at most the result's {len(order)}")
    given = given.reshape((1,) * (len(order) - given.ndim) + tuple(given.shape))
    return given.permute(order) if TORCH.accepts(given) else given.transpose(order)


def _permuted(array: Any, order: tuple[int, ...], name: str) -> Any:
    if TORCH.accepts(array):
        return array.permute(order)
    if not hasattr(array, "strides") or not hasattr(array, "flags"):
        raise TypeError(
            f"{name} is a {type(array).__name__}, which cannot be viewed with other strides: memory_format= needs "
            "arrays of torch, NumPy or CuPy"
        )
    return array.transpose(order)
