"""PyTorch's own test inputs (its OpInfos) for every operation that restride shares with it.

A program, because importing them changes torch's global settings:

    PYTHONPATH=tests python -m support.opinfo [DTYPE...]

It prints each failure, and how many inputs passed. Without arguments it takes every dtype.
"""

import collections
import functools
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import restride

from support.operations import REFUSALS


def index_copy(input, dim, index, source, out=None):
    result = input.clone(memory_format=torch.contiguous_format) if out is None else out.copy_(input)
    restride.index_copyto(result, dim, index, source)
    return result


def constant_pad(input, pad, value=0, **options):
    return restride.pad(input, pad, value=value, **options)


def split(input, sizes, dim=0, out=None):
    """The pieces are joined again, so that there is one result to compare."""
    pieces = restride.split_copy(input, sizes, dim, out=None if out is None else out.split(sizes, dim))
    assert [piece.shape for piece in pieces] == [piece.shape for piece in input.split(sizes, dim)]
    return torch.cat(pieces, dim)


def tile(input, repeats, **options):
    """`Tensor.repeat`, as a pattern."""
    added = len(repeats) - input.ndim
    axes = [f"a{dim}" if dim >= added else "" for dim in range(len(repeats))]
    pattern = f"{' '.join(axes)} -> " + " ".join(f"(r{dim} {axis})" for dim, axis in enumerate(axes))
    return restride.repeat(input, pattern, **{f"r{dim}": count for dim, count in enumerate(repeats)}, **options)


VIEWS = ("permute", "select", "slice", "transpose", "narrow", "expand", "unfold", "diagonal")
# By the name of the OpInfo. Where torch has both a view and a copy, the inputs of both are used.
OPERATIONS = {
    **{name + ending: getattr(restride, f"{name}_copy") for name in VIEWS for ending in ("", "_copy")},
    **{name: getattr(restride, name) for name in ("contiguous", "flip", "cat", "stack")},
    **{f"nn.functional.{name}": getattr(restride, name) for name in ("pixel_shuffle", "pixel_unshuffle")},
    **{name: getattr(restride, name) for name in ("index_select", "roll", "gather", "repeat_interleave")},
    **dict.fromkeys(("split", "split_with_sizes", "split_with_sizes_copy"), split),
    "nn.functional.unfold": restride.im2col,
    "nn.functional.pad": restride.pad,
    "constant_pad_nd": constant_pad,  # codespell:ignore
    "index_copy": index_copy,
    "repeat": tile,
    "clone": lambda input, memory_format=torch.preserve_format, **options: restride.contiguous(
        input, memory_format=memory_format, **options
    ),
}


# torch 2.13's narrow_copy raises in its backward pass if a negative start and the length add up to 0.
REFERENCES = {"narrow_copy": torch.narrow} | {
    name: lambda input, sizes, dim=0: input.clone() for name, ours in OPERATIONS.items() if ours is split
}


def deliberate_difference(name, sample):
    """Why restride accepts an input that torch refuses, or None."""
    if any(torch.is_tensor(given) and given.dtype == torch.bool for given in sample.args) and name == "narrow":
        return "differ: a bool counts as an integer, as in Python"
    if "out" in sample.kwargs and any(
        torch.is_tensor(given) and given.untyped_storage() is sample.kwargs["out"].untyped_storage()
        for given in tree_leaves([sample.input, sample.args])
    ):
        return "differ: out may overlap an input"
    return None


def bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype), (result.shape, result.dtype)
    assert torch.equal(bits(result), bits(expected)), "the values differ"


def check_sample(info, sample):
    """The values, the order in memory, the same through a strided `out`, and the gradients."""
    # Some inputs are views that were made without autograd.
    given = [sample.input, *sample.args]
    given = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), given)
    ours = functools.partial(OPERATIONS[info.name], *given, **sample.kwargs)
    result, expected = ours(), REFERENCES.get(info.name, info.op)(*given, **sample.kwargs)
    assert_same(result, expected)
    if info.name in ("clone", "contiguous"):
        steps = [
            (step, other) for size, step, other in zip(result.shape, result.stride(), expected.stride()) if size > 1
        ]
        assert not result.numel() or all(step == other for step, other in steps), result.stride()
    else:
        assert result.is_contiguous()
        with torch.no_grad():
            assert_same(ours(out=torch.empty(*expected.shape, 2, dtype=expected.dtype)[..., 1]), expected)
    assert result.requires_grad == expected.requires_grad
    # torch gives a gradient to every item of a repeated index, and restride only to the one that it kept.
    if expected.requires_grad and not (info.name == "index_copy" and given[2].unique().numel() < given[2].numel()):
        leaves = [leaf for leaf in tree_leaves(given) if getattr(leaf, "requires_grad", False)]
        weights = torch.randint(-9, 9, expected.shape).to(expected.dtype)
        grads = (torch.autograd.grad(side, leaves, weights, materialize_grads=True) for side in (result, expected))
        torch.testing.assert_close(*grads, rtol=0, atol=0)


def check_error(info, sample):
    try:
        OPERATIONS[info.name](sample.input, *sample.args, **sample.kwargs)
    except REFUSALS:
        return
    raise AssertionError("it was not refused")


def cases(info, dtypes):
    for dtype in sorted(info.supported_dtypes("cpu"), key=str):
        if not dtypes or str(dtype).removeprefix("torch.") in dtypes:
            options = {"requires_grad": dtype in (torch.float64, torch.complex128) and info.supports_autograd}
            # The reference inputs begin with the sample inputs.
            yield from ((check_sample, sample) for sample in info.reference_inputs("cpu", dtype, **options))
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        yield check_error, error.sample_input


def main(dtypes):
    warnings.simplefilter("ignore")
    counts = collections.Counter(passed=0, failed=0)
    for info in op_db:
        for check, sample in cases(info, dtypes) if info.name in OPERATIONS else ():
            try:
                check(info, sample)
                counts["passed"] += 1
            except Exception as error:
                reason = deliberate_difference(info.name, sample) if check is check_error else None
                counts[reason or "failed"] += 1
                if not reason:
                    given = [sample.input, sample.args, sample.kwargs]
                    print(info.name, tree_map_only(torch.Tensor, lambda x: (x.dtype, *x.shape), given), repr(error))
    print(*(f"{count} of {counts.total()} {outcome}" for outcome, count in counts.items()), sep="\n")
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
