"""Refusing a destination whose own elements share memory."""

from restride.arrays.operand import Description, may_share_memory, view_memory
from restride.layout.core import leaves
from restride.layout.expression import evaluate


def require_distinct_elements(description: Description, name: str) -> None:
    dims = sorted((abs(evaluate(stride)), evaluate(extent)) for extent, stride in leaves(description.layout))
    if description.dtype.itemsize == 0 or any(extent == 0 for _, extent in dims):
        return
    dims = [(stride, extent) for stride, extent in dims if extent > 1]
    span = description.dtype.itemsize
    for count, (stride, extent) in enumerate(dims, start=1):
        if stride < span:
            # Strides that interleave. Only addresses are compared, so the view needs no memory behind it.
            strides, shape = zip(*reversed(dims[:count]))
            part = view_memory(1, Description(shape, strides, description.dtype))
            if stride == 0 or may_share_memory(part[:1], part[1:]):
                raise ValueError(
                    f"{name} ({description}) has elements that share memory: expected a separate place for each"
                )
        span += (extent - 1) * stride
