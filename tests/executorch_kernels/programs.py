"""Programs of one call each, written with ExecuTorch's own serialiser, so that a call can have any arguments."""

import math
from typing import NamedTuple

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum


class Case(NamedTuple):
    """`result` is an example of the result, or of what `out` is if the call must fail."""

    operator: str
    arguments: tuple
    result: torch.Tensor
    fails: bool = False

    @property
    def inputs(self):
        return self.arguments[0] if isinstance(self.arguments[0], list) else [self.arguments[0]]

    def __repr__(self):
        inputs = [(tuple(x.shape), x.dtype, dim_order(x)) for x in self.inputs]
        return f"{self.operator} {inputs} {self.arguments[1:]}"


def dim_order(tensor):
    last = tensor.dim() == 4 and not tensor.is_contiguous()
    return [0, 2, 3, 1] if last else list(range(tensor.dim()))


def method(name, case, slack, repeats):
    """Each tensor may grow by `slack` in every dim, so the kernel has to resize `out`. `out` has a buffer to itself."""
    values = []

    def add(value):
        values.append(schema.EValue(value))
        return len(values) - 1

    def tensor(example, allocation=None):
        dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND if slack else schema.TensorShapeDynamism.STATIC
        sizes, dtype = [extent + slack for extent in example.shape], scalar_type_enum(example.dtype)
        return add(schema.Tensor(dtype, 0, sizes, dim_order(example), False, 0, 0, allocation, dynamism))

    def argument(value):
        if isinstance(value, list):
            return add(schema.IntList([argument(item) for item in value]))
        kinds = {bool: schema.Bool, int: schema.Int, float: schema.Double}
        return add(schema.Null() if value is None else kinds[type(value)](value))

    inputs = [tensor(example) for example in case.inputs]
    first = add(schema.TensorList(inputs)) if isinstance(case.arguments[0], list) else inputs[0]
    arguments = [first, *map(argument, case.arguments[1:])]
    out = tensor(case.result, schema.AllocationDetails(1, 0, 0))
    call = schema.Instruction(schema.KernelCall(0, [*arguments, out, out]))
    nbytes = math.prod(extent + slack for extent in case.result.shape) * case.result.itemsize
    operator = schema.Operator(*case.operator.split("."))
    chain, metadata = schema.Chain([], [], [call] * repeats, None), schema.ContainerMetadata("", "")
    return schema.ExecutionPlan(name, metadata, values, inputs, [out], [chain], [operator], [], [0, nbytes + 16])


def program_bytes(cases, slack=1, repeats=None):
    """Case n is the method that is named n."""
    methods = [method(str(index), case, slack, repeats[index] if repeats else 1) for index, case in enumerate(cases)]
    program = schema.Program(0, methods, [schema.Buffer(b"")], [], [], schema.SubsegmentOffsets(0, []))
    return bytes(serialize_pte_binary(PTEFile(program)))
