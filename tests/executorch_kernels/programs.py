"""Programs of one call each, written with ExecuTorch's own serialiser, so that a call can have any arguments."""

import math
from typing import NamedTuple

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from torch.utils._pytree import tree_leaves, tree_map_only


class Case(NamedTuple):
    """`result` is an example of the result, or of what `out` is if the call must fail."""

    operator: str
    arguments: tuple
    result: torch.Tensor | list[torch.Tensor]
    fails: bool = False

    @property
    def inputs(self):
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    @property
    def results(self):
        return tree_leaves(self.result)

    def __repr__(self):
        arguments = tree_map_only(torch.Tensor, lambda x: f"{tuple(x.shape)} {x.dtype} {dim_order(x)}", self.arguments)
        return f"{self.operator} {arguments}"


def dim_order(tensor):
    last = tensor.dim() == 4 and not tensor.is_contiguous()
    return [0, 2, 3, 1] if last else list(range(tensor.dim()))


def method(name, case, slack, repeats):
    """Each tensor may grow by `slack` in every dim, so the kernel has to resize `out`. No buffer is shared."""
    values, inputs = [], []

    def add(value):
        values.append(schema.EValue(value))
        return len(values) - 1

    def tensor(example, allocation=None):
        dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND if slack else schema.TensorShapeDynamism.STATIC
        sizes, dtype = [extent + slack for extent in example.shape], scalar_type_enum(example.dtype)
        return add(schema.Tensor(dtype, 0, sizes, dim_order(example), False, 0, 0, allocation, dynamism))

    def argument(value):
        if isinstance(value, torch.Tensor):
            inputs.append(tensor(value))
            return inputs[-1]
        if isinstance(value, list) and case.operator == "aten::index.Tensor_out":
            return add(schema.OptionalTensorList([-1 if item is None else argument(item) for item in value]))
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            return add(schema.TensorList([argument(item) for item in value]))
        if isinstance(value, list):
            return add(schema.IntList([argument(item) for item in value]))
        kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
        return add(schema.Null() if value is None else kinds[type(value)](value))

    arguments = [argument(value) for value in case.arguments]
    outputs = [tensor(result, schema.AllocationDetails(at, 0, 0)) for at, result in enumerate(case.results, 1)]
    out = add(schema.TensorList(outputs)) if isinstance(case.result, list) else outputs[0]
    call = schema.Instruction(schema.KernelCall(0, [*arguments, out, out]))
    buffers = [math.prod(extent + slack for extent in x.shape) * x.itemsize + 16 for x in case.results]
    operator = schema.Operator(*case.operator.split("."))
    chain, metadata = schema.Chain([], [], [call] * repeats, None), schema.ContainerMetadata("", "")
    return schema.ExecutionPlan(name, metadata, values, inputs, outputs, [chain], [operator], [], [0, *buffers])


def program_bytes(cases, slack=1, repeats=None):
    """Case n is the method that is named n."""
    methods = [method(str(index), case, slack, repeats[index] if repeats else 1) for index, case in enumerate(cases)]
    program = schema.Program(0, methods, [schema.Buffer(b"")], [], [], schema.SubsegmentOffsets(0, []))
    return bytes(serialize_pte_binary(PTEFile(program)))
