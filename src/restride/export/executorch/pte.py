"""Reads the calls of a .pte file, which is a FlatBuffer. The weights are never touched.

ExecuTorch's own reader is private, loads all of the file, and takes seconds to import. The schema only ever gains
fields at the end of a table, so the positions here hold for every release that has the same identifier.
"""

import functools
import mmap
import struct
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

# From ExecuTorch's schema/program.fbs and schema/extended_header.h.
_IDENTIFIER = b"ET12"
_EXTENDED_HEADER = struct.Struct("<4sIQQ")
_KERNEL_CALL, _DELEGATE_CALL, _TENSOR = 1, 2, 5
_FIELDS = {
    f"{table}.{field}": position
    for table, fields in {
        "Program": {"execution_plan": 1, "segments": 4},
        "DataSegment": {"offset": 0, "size": 1},
        "ExecutionPlan": {"values": 2, "chains": 5, "operators": 6, "delegates": 7},
        "Operator": {"name": 0, "overload": 1},
        "BackendDelegate": {"id": 0},
        "Chain": {"instructions": 2},
        "KernelCall": {"op_index": 0, "args": 1},
        "DelegateCall": {"delegate_index": 0},
        "Tensor": {"scalar_type": 0, "sizes": 2, "dim_order": 3},
        "union": {"kind": 0, "member": 1},
    }.items()
    for field, position in fields.items()
}


class ScalarType(NamedTuple):
    """`itemsize` is 0 for a type whose elements are not whole bytes, or that is newer than this table."""

    code: int
    name: str
    itemsize: int


_SCALAR_TYPES = {
    code: ScalarType(code, name, itemsize)
    for itemsize, names in {
        1: {
            0: "uint8",
            1: "int8",
            11: "bool",
            12: "qint8",
            13: "quint8",
            23: "float8_e5m2",
            24: "float8_e4m3fn",
            25: "float8_e5m2fnuz",
            26: "float8_e4m3fnuz",
        },
        2: {2: "int16", 5: "float16", 15: "bfloat16", 22: "bits16", 27: "uint16"},
        4: {3: "int32", 6: "float32", 8: "complex32", 14: "qint32", 28: "uint32"},
        8: {4: "int64", 7: "float64", 9: "complex64", 29: "uint64"},
        16: {10: "complex128"},
    }.items()
    for code, name in names.items()
}
_REFERENCE_BYTES = 4
_LONGEST_NAME = 100


class TensorType(NamedTuple):
    dtype: ScalarType
    dim_order: tuple[int, ...]


class KernelCall(NamedTuple):
    """What ExecuTorch looks a kernel up by: a name, and the arguments that are tensors."""

    operator: str
    tensors: tuple[TensorType, ...]

    @property
    def key(self) -> str:
        return "v1/" + "|".join(f"{dtype.code};{','.join(map(str, order))}" for dtype, order in self.tensors)


class ProgramCalls(NamedTuple):
    """How often each call is made, and each delegate called, over all methods."""

    calls: Counter[KernelCall]
    delegates: Counter[str]


def read_program(path: Path) -> ProgramCalls:
    with path.open("rb") as file:
        identifier = file.read(8)[4:]
        if identifier != _IDENTIFIER:
            raise ValueError(
                f"{path} is not an ExecuTorch program: expected a .pte file, marked {_IDENTIFIER.decode()}"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _PteReader(data).read()
            except (struct.error, LookupError, TypeError, OverflowError):
                cause = "it refers to something that is not there"
            except ValueError as error:
                cause = str(error)
    raise ValueError(f"{path} is damaged: {cause}")


class _PteReader:
    def __init__(self, data: mmap.mmap) -> None:
        import flatbuffers  # comes with the extra, which the other commands do without

        self._data = data
        # Lists that overlap could make the work grow with the square of the size. In a sound file they do not.
        self._bytes_left = len(data)
        self._table = functools.partial(flatbuffers.Table, data)
        self._contents = ProgramCalls(Counter(), Counter())

    def read(self) -> ProgramCalls:
        program = self._table(struct.unpack_from("<I", self._data)[0])
        magic, _, program_size, segments_start = _EXTENDED_HEADER.unpack_from(self._data, 8)
        if magic == b"eh00":
            segments = self._tables(program, "Program.segments")
            ends = (
                self._number(s, "DataSegment.offset", "Q") + self._number(s, "DataSegment.size", "Q") for s in segments
            )
            size = max(program_size, segments_start + max(ends, default=0))
            if size > len(self._data):
                raise ValueError(f"it has {len(self._data)} bytes, and its header describes {size}")
        methods = self._tables(program, "Program.execution_plan")
        if not methods:
            raise ValueError("it has no method")
        for method in methods:
            self._read_method(method)
        return self._contents

    def _read_method(self, method: Any) -> None:
        # Dictionaries, so that a negative index is an error.
        operators = {
            index: ".".join(filter(None, (self._name(operator, f"Operator.{part}") for part in ("name", "overload"))))
            for index, operator in enumerate(self._tables(method, "ExecutionPlan.operators"))
        }
        delegates = dict(enumerate(self._tables(method, "ExecutionPlan.delegates")))
        values = dict(enumerate(map(self._tensor, self._tables(method, "ExecutionPlan.values"))))
        for chain in self._tables(method, "ExecutionPlan.chains"):
            for kind, call in map(self._member, self._tables(chain, "Chain.instructions")):
                if kind == _KERNEL_CALL:
                    tensors = filter(None, (values[index] for index in self._numbers(call, "KernelCall.args", "i")))
                    operator = operators[self._number(call, "KernelCall.op_index", "i")]
                    self._contents.calls[KernelCall(operator, tuple(tensors))] += 1
                elif kind == _DELEGATE_CALL:
                    delegate = delegates[self._number(call, "DelegateCall.delegate_index", "i")]
                    self._contents.delegates[self._name(delegate, "BackendDelegate.id")] += 1

    def _tensor(self, value: Any) -> TensorType | None:
        kind, tensor = self._member(value)
        if kind != _TENSOR:
            return None
        code, order = self._number(tensor, "Tensor.scalar_type", "b"), self._numbers(tensor, "Tensor.dim_order", "B")
        if sorted(order) != list(range(len(self._numbers(tensor, "Tensor.sizes", "i")))):
            raise ValueError("a tensor's dim order is not an order of its dims")
        return TensorType(_SCALAR_TYPES.get(code, ScalarType(code, f"type {code}", 0)), order)

    def _member(self, table: Any) -> tuple[int, Any]:
        """The kind and the table of a union, which is all that an EValue or an Instruction holds."""
        offset = _offset(table, "union.member")
        return (
            (self._number(table, "union.kind", "B"), self._table(table.Indirect(table.Pos + offset)))
            if offset
            else (0, None)
        )

    def _number(self, table: Any, field: str, code: str) -> int:
        offset = _offset(table, field)
        return int(struct.unpack_from(f"<{code}", self._data, table.Pos + offset)[0]) if offset else 0

    def _numbers(self, table: Any, field: str, code: str) -> tuple[int, ...]:
        start, length = self._vector(table, field, struct.calcsize(code))
        return struct.unpack_from(f"<{length}{code}", self._data, start)

    def _tables(self, table: Any, field: str) -> list[Any]:
        start, length = self._vector(table, field, _REFERENCE_BYTES)
        return [self._table(table.Indirect(start + _REFERENCE_BYTES * index)) for index in range(length)]

    def _name(self, table: Any, field: str) -> str:
        """Safe to print: control characters and bytes past ASCII are escaped."""
        offset = _offset(table, field)
        start, length = (table.Vector(offset), min(table.VectorLen(offset), _LONGEST_NAME)) if offset else (0, 0)
        return repr(self._data[start : start + length])[2:-1]

    def _vector(self, table: Any, field: str, itemsize: int) -> tuple[int, int]:
        offset = _offset(table, field)
        start, length = (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)
        self._bytes_left -= length * itemsize
        if self._bytes_left < 0 or start + length * itemsize > len(self._data):
            raise ValueError("its lists are longer than the file")
        return start, length


def _offset(table: Any, field: str) -> int:
    """0 if the field is absent. A table's index of fields begins with two sizes."""
    return int(table.Offset(2 * (2 + _FIELDS[field])))


# --- The operators that the library has, and the calls of each that it takes.

_DIM_ORDER_ARGUMENTS = "(Tensor self, *, bool non_blocking=False, int[]? dim_order=None, Tensor(a!) out) -> Tensor(a!)"
MAX_RANK = 16
# The types to which a pad's value can be converted, and between which a kernel casts.
_NUMBERS = {"uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "bool"}


class CoveredOperator(NamedTuple):
    """`tensors` counts those in a `KernelCall.key`. `arguments` is the signature of an operator that ATen lacks.

    If `indexed`, the key's second tensor is an index. If `casts`, the input and the result may differ in dtype.
    """

    function: str
    tensors: int = 3
    arguments: str = ""
    indexed: bool = False
    casts: bool = False


# A program passes `out` twice: as an argument, and as the result. A list of tensors is no part of a key.
OPERATORS = {
    "aten::permute_copy.out": CoveredOperator("permute_copy_out"),
    "aten::transpose_copy.int_out": CoveredOperator("transpose_copy_int_out"),
    "aten::t_copy.out": CoveredOperator("t_copy_out"),
    "aten::select_copy.int_out": CoveredOperator("select_copy_int_out"),
    "aten::slice_copy.Tensor_out": CoveredOperator("slice_copy_Tensor_out"),
    "aten::narrow_copy.out": CoveredOperator("narrow_copy_out"),
    "aten::flip.out": CoveredOperator("flip_out"),
    "aten::expand_copy.out": CoveredOperator("expand_copy_out"),
    "aten::cat.out": CoveredOperator("cat_out", tensors=2),
    "aten::stack.out": CoveredOperator("stack_out", tensors=2),
    "aten::split_with_sizes_copy.out": CoveredOperator("split_with_sizes_copy_out", tensors=1),
    "aten::repeat.out": CoveredOperator("repeat_out"),
    "aten::embedding.out": CoveredOperator("embedding_out", tensors=4, indexed=True),
    "aten::gather.out": CoveredOperator("gather_out", tensors=4, indexed=True),
    "aten::index_select.out": CoveredOperator("index_select_out", tensors=4, indexed=True),
    "aten::index.Tensor_out": CoveredOperator("index_Tensor_out"),
    **{
        f"aten::{edge}_pad{dims}d.out": CoveredOperator(f"{edge}_pad{dims}d_out")
        for edge in ("reflection", "replication")
        for dims in (1, 2, 3)
    },
    "aten::constant_pad_nd.out": CoveredOperator("constant_pad_nd_out"),
    "aten::pixel_shuffle.out": CoveredOperator("pixel_shuffle_out"),
    "aten::pixel_unshuffle.out": CoveredOperator("pixel_unshuffle_out"),
    "dim_order_ops::_to_dim_order_copy.out": CoveredOperator(
        "dim_order_copy_out", arguments=_DIM_ORDER_ARGUMENTS, casts=True
    ),
    "dim_order_ops::_clone_dim_order.out": CoveredOperator("dim_order_copy_out", arguments=_DIM_ORDER_ARGUMENTS),
}


def why_left(call: KernelCall) -> str | None:
    """Why the call is left to ExecuTorch's own kernel, or None if the library takes it."""
    operator = OPERATORS.get(call.operator)
    if operator is None:
        return "restride has no such kernel"
    if len(call.tensors) != operator.tensors:
        return "its arguments are not the operator's"
    dtypes = [tensor.dtype.name for tensor in call.tensors]
    if operator.indexed and (index := dtypes.pop(1)) not in ("int32", "int64"):
        return f"its index is {index}"
    if len(set(dtypes)) > 1 and not (operator.casts and _NUMBERS.issuperset(dtypes)):
        return f"it casts {dtypes[0]} to {dtypes[-1]}"
    dtype = call.tensors[0].dtype
    if not dtype.itemsize or (operator.function == "constant_pad_nd_out" and dtype.name not in _NUMBERS):
        return f"it is on {dtype.name}"
    if max(len(tensor.dim_order) for tensor in call.tensors) > MAX_RANK:
        return f"it has over {MAX_RANK} dims"
    return None
