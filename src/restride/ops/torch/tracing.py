"""Telling when torch has to see a call. Dynamo traces this code, and nothing here imports torch."""

import sys
from typing import Any


def is_compiling() -> bool:
    """Whether Dynamo is tracing. The builtin declines tensors that anything else has to see, and checks faster."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def is_traced(tensor: Any) -> bool:
    """Whether `tensor` is torch's, and a graph is being traced or a transform of `torch.func` is running."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return False
    # A tracer that saw only the allocation of the result would replay just that.
    core = torch._C
    return bool(
        torch.compiler.is_dynamo_compiling()
        or core._len_torch_dispatch_stack()
        or core._are_functorch_transforms_active()
        or core._is_tracing()
        or core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
    )


def is_known(condition: Any) -> bool:
    """False also where a tracer cannot tell, as for the number of places that a mask selects."""
    torch = sys.modules["torch"]
    if is_compiling() or isinstance(condition, torch.SymBool):
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)  # type: ignore[no-any-return]
    return condition  # type: ignore[no-any-return]


def must_record(tensor: Any, others: Any) -> bool:
    """Whether `tensor` is traced, or is torch's and a gradient is due to it or to one of `others`."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return False
    return (tensor.requires_grad and torch.is_grad_enabled()) or is_traced(tensor) or needs_gradient((tensor, *others))


def needs_gradient(given: Any) -> bool:
    """Whether any of `given` is a tensor that autograd follows, in reverse or forward mode."""
    torch = sys.modules["torch"]
    forward_ad = torch.autograd.forward_ad
    for tensor in given:
        if tensor is not None and isinstance(tensor, torch.Tensor):
            if tensor.requires_grad and torch.is_grad_enabled():
                return True
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
                return True
    return False
