"""A program as LLVM IR, and the targets for which that becomes an object file."""

import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from restride.export.ir import (
    ADDRESS,
    COMPARISONS,
    INDEX,
    LOOP_FIELDS,
    LOOPS,
    REGISTER,
    CType,
    Program,
    Statement,
    Term,
)
from restride.export.job import ExportJob, Machine
from restride.jit import casts
from restride.jit.code import I32, POINTER, Code, Type, Value, Variable, integers
from restride.jit.target import Target

# --- The object targets. LLVM ends the process on some names that it does not know, so only these reach it.


class TargetFamily(NamedTuple):
    """`systems` are ends of triples, such as "none-eabi". `cpus` maps cores to features. Each has its default first."""

    architecture: str
    systems: tuple[str, ...]
    cpus: dict[str, str]
    pointer_bytes: int
    vector_bytes: int = 0
    any_alignment: bool = True


def _cortex(models: str, features: str) -> dict[str, str]:
    return dict.fromkeys(["generic", *(f"cortex-{model}" for model in models.split())], features)


def _riscv(bits: int, *extensions: str) -> dict[str, str]:
    """A RISC-V core is named by its instruction set, whose floating-point registers also settle the ABI."""
    return {
        f"rv{bits}{name}": " ".join(f"+{letter}" for letter in name.replace("g", "imafd")[1:]) for name in extensions
    }


_ELF = ("none-elf", "elf", "none", "linux-gnu", "linux-musl")
FAMILIES = {
    "aarch64": TargetFamily("aarch64", _ELF, _cortex("a35 a53 a55 a57 a72 a73 a76 a78", "+neon"), 8, 16),
    "armv7": TargetFamily(
        "armv7a",
        ("none-eabihf", "none-eabi", "linux-gnueabihf", "linux-gnueabi", "linux-musleabihf"),
        _cortex("a5 a7 a8 a9 a15 a17", "+neon"),
        4,
        16,
    ),
    "thumbv7em": TargetFamily("thumbv7em", ("none-eabi", "none-eabihf"), {"cortex-m4": "", "cortex-m7": ""}, 4),
    "riscv32": TargetFamily("riscv32", _ELF, _riscv(32, "imc", "im", "imac", "imafc", "gc"), 4, any_alignment=False),
    "riscv64": TargetFamily("riscv64", _ELF, _riscv(64, "gc", "imac"), 8, any_alignment=False),
    "x86_64": TargetFamily("x86_64", _ELF, dict.fromkeys(("x86-64", "x86-64-v2", "x86-64-v3"), ""), 8, 16),
}
_ALIASES = {"arm64": "aarch64", "armv7a": "armv7", "amd64": "x86_64"}


class ObjectTarget(NamedTuple):
    family: TargetFamily
    llvm: Target
    name: str

    def machine(self, casts: bool) -> Machine:
        # 32-bit NEON flushes subnormal numbers to zero.
        exact = not casts or self.family.architecture != "armv7a"
        return Machine(self.family.vector_bytes * exact, self.family.any_alignment)


def find_target(target: str, cpu: str | None) -> ObjectTarget:
    first, _, rest = target.strip().lower().replace("x86-64", "x86_64").partition("-")
    name = _ALIASES.get(first, first)
    if name not in FAMILIES:
        raise ValueError(
            f"target={target!r} is unknown: expected 'c', or one of {', '.join(FAMILIES)}, "
            "alone or in a triple such as thumbv7em-none-eabi"
        )
    family = FAMILIES[name]
    system = re.sub("^(unknown|pc)-", "", rest) or family.systems[0]
    if system not in family.systems:
        accepted = ", ".join(f"{name}-{known}" for known in family.systems)
        raise ValueError(f"target={target!r} is unknown: expected one of {name}, {accepted}")
    core = next(iter(family.cpus)) if cpu is None else cpu.strip().lower()
    if core not in family.cpus:
        raise ValueError(f"cpu={cpu!r} is unknown for {name}: expected one of {', '.join(family.cpus)}")
    features = family.cpus[core].split()
    if name == "thumbv7em" and system == "none-eabi":
        features += ["+soft-float", "-fpregs"]  # the core's floating-point unit is optional, and may be off
    elif core == "cortex-m7":
        features += ["-fp64"]  # and so is double precision
    triple = f"{family.architecture}-unknown-{system if '-' in system else 'none-elf'}"
    model = f"generic-{core[:4]}" if name.startswith("riscv") else core
    return ObjectTarget(family, Target(triple, model, frozenset(features)), f"{name}-{system}, {core}")


# --- The IR.

_OPERATIONS = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "<<": "shl", ">>": "lshr"}
_TESTS = {"<": "slt", "<=": "sle", ">": "sgt", ">=": "sge", "==": "eq", "!=": "ne"}

Scope = dict[str, Variable | Value]


def render_llvm(program: Program, job: ExportJob, target: ObjectTarget) -> str:
    code = Code()
    writer = _LlvmWriter(code, job, target)
    tables: Scope = {name: _table(code, name, I32, values) for name, values in program.tables.items()}
    for function in program.functions():
        types = (writer.type(parameter.kind) for parameter in function.parameters)
        prefix = "dso_local signext" if function.public else "internal"
        with code.function(function.name, writer.type(function.result), *types, prefix=prefix) as values:
            scope: Scope = {str(name.detail): Variable(value) for name, value in zip(function.parameters, values)}
            writer.block(function.body, tables | scope)
    return str(code)


def _table(code: Code, name: str, type: Type, values: Sequence[int]) -> Value:
    items = ", ".join(f"{type} {value}" for value in values)
    code.declare(name, f"@{name} = private constant [{len(values)} x {type}] [{items}], align {type.nbytes}")
    return Value(code, POINTER, f"@{name}")


class _LlvmWriter:
    def __init__(self, code: Code, job: ExportJob, target: ObjectTarget) -> None:
        self._code, self._job, self._target = code, job, target
        self._register = integers(target.family.pointer_bytes)

    def type(self, kind: CType) -> Type:
        return self._register if kind.type == REGISTER else kind.type

    def block(self, statements: Sequence[Statement], outer: Scope) -> None:
        code, scope = self._code, dict(outer)
        for statement in statements:
            match statement.operation, statement.terms:
                case "let", (declared, value):
                    scope[str(declared.detail)] = self._value(value, scope)
                case "variable", (declared, value):
                    scope[str(declared.detail)] = Variable(self._value(value, scope))
                case "array", (declared, length):
                    items = cast(int, length.value) * (len(LOOP_FIELDS) if declared.kind == LOOPS else 1)
                    scope[str(declared.detail)] = code.stack(Type(f"[{items} x i32]"), align=4)
                case "assign", (target, value):
                    self._assign(target, self._value(value, scope), scope)
                case "run", (call,):
                    self._value(call, scope)
                case "return", results:
                    code.finish(*(self._value(result, scope) for result in results))
                case "if", (condition,):
                    with code.when(self._value(condition, scope)):
                        self.block(statement.body, scope)
                case "while", (condition,):
                    self._repeat(condition, statement.body, scope)
                case "for", (index, condition, step, *initial):
                    counter: Scope = {str(index.detail): Variable(self._value(start, scope)) for start in initial}
                    advance = Statement("assign", (index, index + step))
                    self._repeat(condition, [*statement.body, advance], scope | counter)

    def _repeat(self, condition: Term, body: Sequence[Statement], scope: Scope) -> None:
        with self._code.when(self._value(condition, scope)), self._code.forever() as done:
            self.block(body, scope)
            done.when(~self._value(condition, scope))

    def _assign(self, target: Term, value: Value, scope: Scope) -> None:
        if target.operation == "variable":
            cast(Variable, scope[str(target.detail)]).set(value)
        elif target.operation == "item":
            self._item(target, scope).store(value.resize(32), align=4)
        else:
            self._value(target.operands[0], scope).store(value, self._alignment(target))

    def _alignment(self, memory: Term) -> int:
        return 1 if self._target.family.any_alignment else memory.kind.type.nbytes

    def _item(self, term: Term, scope: Scope) -> Value:
        array, index = term.operands
        if array.kind == LOOPS:
            index = index * len(LOOP_FIELDS) + LOOP_FIELDS.index(term.detail)
        return self._value(array + index * 4, scope)

    def _value(self, term: Term, scope: Scope) -> Value:
        code, type = self._code, self.type(term.kind)
        match term.operation:
            case "constant" | "status":
                return code.constant(type, int(cast(int, term.detail)))
            case "variable":
                found = scope[str(term.detail)]
                return found.get() if isinstance(found, Variable) else found
            case "item":
                return self._item(term, scope).load(I32, align=4).resize(type.element_bits, signed=True)
            case "&&" | "||":
                result = Variable(self._value(term.operands[0], scope))
                with code.when(result.get() if term.operation == "&&" else ~result.get()):
                    result.set(self._value(term.operands[1], scope))
                return result.get()
            case "cast":
                return self._cast(term, scope)
        operands = [self._value(operand, scope) for operand in term.operands]
        match term.operation:
            case "call":
                return code.call(str(term.detail), type, *operands)
            case "memory":
                return operands[0].load(type, self._alignment(term))
            case "aligned":
                return (operands[0] & cast(int, term.detail) - 1).equals(0)
            case "shuffle":
                return _shuffle(operands, cast(tuple[int, ...], term.detail))
            case "convert" if operands[0].type.is_pointer:
                return operands[0] if type.is_pointer else operands[0].cast("ptrtoint", type.element)
            case "convert":
                return operands[0].resize(type.element_bits, signed=term.kind == INDEX)
            case "!":
                return ~operands[0]
            case "?":
                return operands[0].select(*operands[1:])
        left, right = operands
        if term.operation in COMPARISONS:
            test = _TESTS[term.operation]
            return left.compare(test.replace("s", "u") if term.operands[0].kind == ADDRESS else test, "", right)
        if type.is_pointer:
            return left + right if term.operation == "+" else left - right
        return left.binary(_OPERATIONS[term.operation], right)

    def _cast(self, term: Term, scope: Scope) -> Value:
        """The operands are the bits, and the row of coefficients for each lane."""
        conversion, table, (bits, *rows) = self._job.plan.conversion, self._job.coefficients, term.operands
        assert conversion
        coefficients = None
        if table is not None:
            size, lanes = table.itemsize, term.kind.type.lanes
            start = _table(self._code, "scales.and.biases", integers(size), table.view(f"i{size}").ravel().tolist())
            distinct, type = list(dict.fromkeys(rows)), Type("float" if size == 4 else "double", min(lanes, 1))
            addresses = [start + self._value(row * (2 * size), scope) for row in distinct]
            columns = ([(address + offset).load(type, size) for address in addresses] for offset in (0, size))
            scale, bias = (_shuffle(part, list(map(distinct.index, rows))) if lanes else part[0] for part in columns)
            coefficients = scale, bias
        return casts.convert(self._value(bits, scope), conversion, self._target.llvm, coefficients)


def _shuffle(vectors: list[Value], lanes: Sequence[int]) -> Value:
    """Join the vectors in pairs and pick from the last two: the form that LLVM knows as an interleaved access."""
    while len(vectors) > 2:
        width = vectors[0].type.lanes
        joined = [left.shuffle(range(2 * width), right) for left, right in zip(vectors[::2], vectors[1::2])]
        vectors = joined + [odd.shuffle([*range(width), *[None] * width]) for odd in vectors[2 * len(joined) :]]
    return vectors[0].shuffle(lanes, *vectors[1:])
