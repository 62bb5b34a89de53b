"""The operations that take an einops pattern."""

from typing import Any

from restride import arrays
from restride.ops.arguments import array_tuple, as_given, pattern_lengths, refuse_ambiguous_keywords
from restride.ops.assembled import assemble
from restride.ops.registry import Operation
from restride.ops.routes import materialize
from restride.plan import pattern as patterns
from restride.plan.assembly import stacked
from restride.runtime.calls import ArrayT

_REARRANGE = Operation(patterns.rearrange, pattern=as_given, axis_lengths=as_given)
_REPEAT = Operation(patterns.repeat, pattern=as_given, axis_lengths=as_given)


def rearrange(
    input: ArrayT | list[ArrayT] | tuple[ArrayT, ...],
    pattern: str,
    /,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    **axis_lengths: int,
) -> ArrayT:
    """Copy `input` as an einops `pattern` says, in one pass. A list of arrays is the first dim.

    >>> restride.rearrange(np.arange(6), "(h p) -> p h", p=2).tolist()
    [[0, 2, 4], [1, 3, 5]]
    """
    return _apply(_REARRANGE, input, pattern, axis_lengths, out, dtype, scale, bias)


def repeat(
    input: ArrayT | list[ArrayT] | tuple[ArrayT, ...],
    pattern: str,
    /,
    *,
    out: ArrayT | None = None,
    dtype: Any = None,
    scale: Any = None,
    bias: Any = None,
    **axis_lengths: int,
) -> ArrayT:
    """As `rearrange`, but the result may have new axes, along which the input repeats.

    >>> restride.repeat(np.arange(2), "w -> h (w 2)", h=2).tolist()
    [[0, 0, 1, 1], [0, 0, 1, 1]]
    """
    return _apply(_REPEAT, input, pattern, axis_lengths, out, dtype, scale, bias)


def _apply(
    operation: Operation,
    input: Any,
    pattern: str,
    axis_lengths: Any,
    out: ArrayT | None,
    dtype: Any,
    scale: Any,
    bias: Any,
) -> ArrayT:
    lengths = pattern_lengths(pattern, axis_lengths) if axis_lengths or type(pattern) is not str else ()
    if "out" in pattern or "dtype" in pattern or "scale" in pattern or "bias" in pattern:
        refuse_ambiguous_keywords(pattern, operation.change.__name__, out=out, dtype=dtype, scale=scale, bias=bias)
    if not isinstance(input, (list, tuple)):
        return materialize(input, operation, (pattern, lengths), out, dtype, scale, bias)
    input = array_tuple(input, "input", may_be_empty=False)
    has_shape = not getattr(input[0], "is_nested", False) and hasattr(input[0], "shape")
    first = input[0].shape if has_shape else arrays.operand(input[0], "input[0]").description.shape
    return assemble(
        input, stacked, (tuple(first), pattern, lengths, int(operation is _REPEAT)), out, dtype, scale, bias
    )
