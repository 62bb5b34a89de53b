"""The operators that the library has, and the calls of each that it takes."""

from typing import NamedTuple

from restride.export.executorch.program import Call

_DIM_ORDER_ARGUMENTS = "(Tensor self, *, bool non_blocking=False, int[]? dim_order=None, Tensor(a!) out) -> Tensor(a!)"
MAX_RANK = 16
# The types to which a pad's value, or an input of cat, can be converted.
_NUMBERS = {"uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "bool"}


class Operator(NamedTuple):
    """`tensors` counts the tensors in a `Call.key`. `arguments` is the signature of an operator that ATen lacks."""

    function: str
    tensors: int = 3
    arguments: str = ""


# A program passes `out` twice: as an argument, and as the result. A list of tensors is no part of a key.
OPERATORS = {
    "aten::permute_copy.out": Operator("permute_copy_out"),
    "aten::transpose_copy.int_out": Operator("transpose_copy_int_out"),
    "aten::t_copy.out": Operator("t_copy_out"),
    "aten::select_copy.int_out": Operator("select_copy_int_out"),
    "aten::slice_copy.Tensor_out": Operator("slice_copy_Tensor_out"),
    "aten::narrow_copy.out": Operator("narrow_copy_out"),
    "aten::flip.out": Operator("flip_out"),
    "aten::expand_copy.out": Operator("expand_copy_out"),
    "aten::cat.out": Operator("cat_out", tensors=2),
    "aten::constant_pad_nd.out": Operator("constant_pad_nd_out"),
    "aten::pixel_shuffle.out": Operator("pixel_shuffle_out"),
    "aten::pixel_unshuffle.out": Operator("pixel_unshuffle_out"),
    "dim_order_ops::_to_dim_order_copy.out": Operator("dim_order_copy_out", arguments=_DIM_ORDER_ARGUMENTS),
    "dim_order_ops::_clone_dim_order.out": Operator("dim_order_copy_out", arguments=_DIM_ORDER_ARGUMENTS),
}


def why_left(call: Call) -> str | None:
    """Why the call is left to ExecuTorch's own kernel, or None if the library takes it."""
    operator = OPERATORS.get(call.operator)
    if operator is None:
        return "restride has no such kernel"
    if len(call.tensors) != operator.tensors:
        return "its arguments are not the operator's"
    if len({tensor.dtype for tensor in call.tensors}) > 1:
        return "it casts"
    dtype = call.tensors[0].dtype
    if not dtype.itemsize or (operator.function == "constant_pad_nd_out" and dtype.name not in _NUMBERS):
        return f"it is on {dtype.name}"
    if max(len(tensor.dim_order) for tensor in call.tensors) > MAX_RANK:
        return f"it has over {MAX_RANK} dims"
    return None
