"""Making a custom op from its definition, and calling it.

`torch.library.custom_op` has no forward mode, and `torch.func.grad` rejects its autograd kernel. The kernel here
behaves as those of torch's own operators do: it records for one level, and sends the call on through the dispatcher.
So `torch.func` can nest its transforms around an op, and `torch.compile` sees only the op.

Two trips from the dispatcher into Python take longer than a small copy. So where nothing but reverse-mode autograd is
watching, a call skips the dispatcher, and uses the same definition directly.
"""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.forward_ad import _set_fwd_grad_enabled

from restride.caches import Cache, cached
from restride.ops.torch.tracing import needs_gradient

_LIBRARY = torch.library.Library("restride", "DEF")  # type: ignore[no-untyped-call]

# Saved programs store the ops' own names for their arguments, so those cannot change.
_PUBLIC_NAMES = {"inputs": "arrays", "fill": "value"}

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_parse_form = cached(ast.literal_eval)
_filled_forms = Cache(lambda key: _fill(_parse_form(key[0]), iter(key[1:])))


class OpDefinition:
    """The static methods that define an op with one result. Only its first argument may be a list of tensors.

    Below, `arguments` are the arguments of `run`, whose annotations are the op's schema. `tangents`, `dims` and the
    result of `backward` have an entry for each argument: a list for a list, and None where there is nothing.
    """

    # run(*arguments) gives the result, and fake(*arguments) an empty tensor like it.
    run: ClassVar[Callable[..., Tensor]]
    fake: ClassVar[Callable[..., Tensor]]
    # batch(size, dims, *arguments) gives the result for vmap, with the batch as its first dim.
    batch: ClassVar[Callable[..., Tensor]]
    # tangent(result, tangents, *arguments) gives the result's tangent.
    tangent: ClassVar[Callable[..., Tensor]]
    # save(ctx, *arguments) keeps what backward(ctx, grad) needs. `ctx.wanted` is `needs_input_grad`, by argument.
    save: ClassVar[Callable[..., None]]
    backward: ClassVar[Callable[..., Sequence[Any]]]


def define(name: str, definition: type[OpDefinition]) -> Callable[..., Tensor]:
    """Register `restride::<name>`, and give the function that calls it. Dynamo traces that function."""
    schema = torch.library.infer_schema(definition.run, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.restride, name).default
    node: Any = type(_title(name), (_Node,), {})
    types = [str(argument.type) for argument in op._schema.arguments]
    takes_list, positions = types[0] == "List[Tensor]", [at for at, type in enumerate(types) if "Tensor" in type]
    record_eagerly = _eager_form(name, definition, len(types) - 1 if takes_list else None)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return op(*arguments)
        tensors = [arguments[at] for at in positions]
        if not (is_eager(*tensors[0], *tensors[1:]) if takes_list else is_eager(*tensors)):
            return op(*arguments)
        if not torch.is_grad_enabled():
            return definition.run(*arguments)
        return record_eagerly(*arguments[0], *arguments[1:]) if takes_list else record_eagerly(*arguments)

    def run(*arguments: Any) -> Tensor:
        with torch.no_grad(), _set_fwd_grad_enabled(False):
            return definition.run(*arguments)

    def record(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        length = len(arguments[0]) if isinstance(arguments[0], list) else None
        send_on = functools.partial(op.redispatch, keys & torch._C._after_autograd_keyset)
        call = _RecordedCall(definition, send_on, length, torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())
        with enable_single_level_autograd_function():
            return node.apply(call, *call.flatten(arguments))

    def batch(info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
        return definition.batch(info.batch_size, dims, *arguments), 0

    _LIBRARY.impl(name, _disable_dynamo(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, record, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(op, refusing_meta(definition.fake, op), lib=_LIBRARY)
    torch.library.register_vmap(op, batch, lib=_LIBRARY)
    return call


def is_eager(*tensors: Any) -> bool:
    """Whether the dispatcher would do nothing for a call on these, other than reverse-mode autograd."""
    core = torch._C
    if (
        torch.compiler.is_dynamo_compiling()
        or core._len_torch_dispatch_stack()
        or core._is_torch_function_mode_enabled()
        or core._are_functorch_transforms_active()
        or core._is_tracing()
        or forward_ad._current_level >= 0
        or torch.is_inference_mode_enabled()
    ):
        return False
    for tensor in tensors:
        # A sparse tensor has no storage, and nor has a wrapper for batching or one that has outlived its transform.
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or not core._has_storage(tensor) or tensor.is_meta):
            return False
    return True


def eager_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Tensor]:
    """The `apply` of an autograd function for calls that are `is_eager`. `backward` may be given None for zeros."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(_title(name), (torch.autograd.function._SingleLevelFunction,), methods)
    # The engine calls this. torch's own only looks for `backward`, at a twentieth of a small call's time.
    function._backward_cls.apply = backward
    return function.apply  # type: ignore[no-any-return]


def _title(name: str) -> str:
    """As torch names a `grad_fn`."""
    return f"Restride{name.title().replace('_', '')}"


def _eager_form(name: str, definition: type[OpDefinition], after_list: int | None) -> Callable[..., Tensor]:
    """An op as an `eager_function`. A list of tensors is spread out, and then `after_list` more arguments follow."""

    def gather(flat: Sequence[Any]) -> Sequence[Any]:
        return (list(flat[:-after_list]), *flat[-after_list:]) if after_list else flat

    def forward(ctx: Any, *flat: Any) -> Tensor:
        arguments, wanted = gather(flat), ctx.needs_input_grad
        result = definition.run(*arguments)
        if any(wanted):
            ctx.set_materialize_grads(False)
            ctx.wanted = gather(wanted)
            definition.save(ctx, *arguments)
        return result

    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        grads = definition.backward(ctx, grad)
        return (*grads[0], *grads[1:]) if after_list else tuple(grads)

    return eager_function(name, forward, backward)


def replace_autograd(op: Any, record: Callable[..., Any]) -> None:
    """For an op of `torch.library.custom_op`: call `record` in its place if a gradient or a tangent is due.

    The op's own kernel would lose them silently, as when a saved program is run on inputs that require grad.
    """

    def kernel(keys: torch.DispatchKeySet, *arguments: Any) -> Any:
        if needs_gradient(arguments):
            return record(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _LIBRARY.impl(op, _disable_dynamo(kernel), key, with_keyset=True)  # type: ignore[no-untyped-call]


def refusing_meta(fake: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """`fake`, for `op`. One meta argument makes torch call that in place of the kernel, even on real tensors."""
    names = [argument.name for argument in op._schema.arguments]

    def checked(*arguments: Any) -> Any:
        refuse_meta(dict(zip(names, arguments)))
        return fake(*arguments)

    return checked


def refuse_meta(arguments: dict[str, Any]) -> None:
    """A meta tensor has no values, so it may only go into a meta result: the first argument must be all meta."""
    tensors = []
    for name, given in arguments.items():
        if isinstance(given, Tensor):
            tensors.append((_PUBLIC_NAMES.get(name, name), given))
        elif isinstance(given, list) and not tensors:
            tensors += [(f"{_PUBLIC_NAMES.get(name, name)}[{at}]", tensor) for at, tensor in enumerate(given)]
    first = next(iter(arguments.values()))
    if not all(tensor.is_meta for tensor in (first if isinstance(first, list) else [first])):
        for name, tensor in tensors:
            if tensor.is_meta:
                raise TypeError(f"{name} is on device meta, and has no values: expected a CPU or CUDA tensor")


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """A view with vmap's `dim` in front. A tensor that has none is repeated."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


class _RecordedCall(NamedTuple):
    definition: type[OpDefinition]
    send_on: Callable[..., Tensor]
    # The length of the first argument if that is a list. Autograd has to be given its tensors one by one.
    length: int | None
    is_grad_enabled: bool
    is_forward_grad_enabled: bool

    def flatten(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments if self.length is None else (*arguments[0], *arguments[1:])

    def gather(self, flat: Sequence[Any]) -> Sequence[Any]:
        return flat if self.length is None else (list(flat[: self.length]), *flat[self.length :])


class _Node(torch.autograd.function._SingleLevelFunction):
    """Autograd switches itself off around `forward` and `jvp`, but the transforms further out still have to record."""

    @staticmethod
    def forward(ctx: Any, call: _RecordedCall, *flat: Any) -> Tensor:
        with (
            torch.set_grad_enabled(call.is_grad_enabled),
            _set_fwd_grad_enabled(call.is_forward_grad_enabled),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            result = call.send_on(*call.gather(flat))
        ctx.call, ctx.constants = call, [None if isinstance(given, Tensor) else given for given in flat]
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(result, *[given if isinstance(given, Tensor) else None for given in flat])
        if any(ctx.needs_input_grad):
            ctx.wanted = call.gather(ctx.needs_input_grad[1:])
            call.definition.save(ctx, *call.gather(flat))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if grads[0] is None:
            return None, *[None] * len(ctx.constants)
        return None, *ctx.call.flatten(ctx.call.definition.backward(ctx, *grads))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        call, (result, *tensors) = ctx.call, ctx.saved_tensors
        if not is_differentiable(result.dtype):
            return None
        with _set_fwd_grad_enabled(True):
            primals = [
                constant if tensor is None else torch._unpack_dual(tensor, 0)[0]
                for constant, tensor in zip(ctx.constants, tensors)
            ]
            return call.definition.tangent(result, call.gather(tangents[1:]), *call.gather(primals))


def to_form(argument: Any, values: list[int]) -> str:
    """Nested arguments as an op can take them: a string, and integers, which may be symbolic. Dynamo traces this.

    The string is a Python literal with `...` for each integer, such as `('h w -> w h',(('h',...,),),)`. The integers
    are appended to `values`.
    """
    if isinstance(argument, tuple):
        return "(" + "".join([to_form(part, values) + "," for part in argument]) + ")"
    if argument is None or isinstance(argument, str):
        return repr(argument)
    values.append(argument)
    return "..."


def from_form(form: str, values: Sequence[int]) -> Any:
    # Symbolic integers cannot be hashed.
    is_plain = torch.SymInt not in map(type, values)
    return _filled_forms[form, *values] if is_plain else _fill(_parse_form(form), iter(values))


def _fill(form: Any, values: Iterator[int]) -> Any:
    if isinstance(form, tuple):
        return tuple([_fill(part, values) for part in form])
    return next(values) if form is ... else form
