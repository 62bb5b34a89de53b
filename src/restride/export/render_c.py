"""A program as C99 that is also C++."""

import re
from collections.abc import Iterator, Sequence

from restride.export import casts
from restride.export.job import LIMIT, ExportJob, Status
from restride.export.preludes import PRELUDE, VECTOR_PRELUDE
from restride.export.program import Function, Program, Statement
from restride.export.terms import COMPARISONS, DESTINATION_POINTER, LOOPS, UNSIGNED, Kind, Term
from restride.export.wrapping import INDENT, wrap

# Lower binds tighter. Compilers ask for brackets between most other pairs, so those always get them.
_LEVELS = {"*": 1, "+": 2, "-": 2, **dict.fromkeys(("<<", ">>", "&", "|"), 3), **dict.fromkeys(COMPARISONS, 4)}
_LEVELS |= {"&&": 5, "||": 5, "?": 6}
_LIMITS = {LIMIT: "INT32_MAX", LIMIT // 2: "(INT32_MAX / 2)", -LIMIT: "-INT32_MAX", -LIMIT - 1: "INT32_MIN"}


def render_c(program: Program, banner: str, job: ExportJob | None = None, headers: Sequence[str] = ()) -> str:
    """`job` describes the cast, if the program has one."""
    writer, functions = _CWriter(program.name, bool(job and job.coefficients is not None)), program.functions()
    used = set().union(*(function.uses for function in functions))
    tables = [
        "\n".join(wrap(f"static const int32_t {name}[] = {{{', '.join(map(str, values))}}};", 0))
        for name, values in program.tables.items()
        if name in used
    ]
    bodies = [writer.function(function) for function in functions]
    includes = "\n".join(f"#include <{header}>" for header in ("stddef.h", "stdint.h", *headers))
    parts = [banner, f'#include "{program.name}.h"', includes, PRELUDE, *[VECTOR_PRELUDE] * writer.vectors, *tables]
    return (
        "\n\n".join([*parts, *([casts.cast_function(program.name, job)] if job and writer.casts else []), *bodies])
        + "\n"
    )


def _declaration(kind: Kind, name: object, constant: bool = False) -> str:
    if kind.type.is_pointer:
        return f"{kind.spelling}{'const ' * constant}{name}"
    return f"{'const ' * constant}{kind.spelling} {name}"


class _CWriter:
    def __init__(self, name: str, affine: bool) -> None:
        self._name, self._affine = name, affine
        self.casts = self.vectors = False

    def function(self, function: Function) -> str:
        parameters = ", ".join(_declaration(parameter.kind, parameter.detail) for parameter in function.parameters)
        is_kernel = any(parameter.kind == DESTINATION_POINTER for parameter in function.parameters)
        storage = "" if function.public else "static RESTRIDE_NOINLINE " if is_kernel else "static "
        head = f"{storage}{function.result.spelling} {function.name}({parameters})"
        unused = [f"{INDENT}(void){p.detail};" for p in function.parameters if p.detail not in function.uses]
        comment = [f"/* {function.purpose} */"] if function.purpose else []
        lines = [*comment, *wrap(head, 0), "{", *unused, *self._block(function.body, 1), "}"]
        return "\n".join([f"#if {self._term(function.needs)}", *lines, "#endif"] if function.needs else lines)

    def _block(self, statements: Sequence[Statement], depth: int) -> Iterator[str]:
        for position, statement in enumerate(statements):
            line, body = self._statement(statement), statement.body
            if statement.operation == "comment" and position:
                yield ""
            if statement.operation in ("#if", "#elif"):
                self.vectors = True
                continued = any(following.operation == "#elif" for following in statements[position + 1 :][:1])
                yield f"{statement.operation} {self._term(statement.terms[0])}"
                yield from (*self._block(body, depth), *["#endif"] * (not continued))
                continue
            if statement.operation == "if" and len(body) == 1 and body[0].operation in ("return", "assign"):
                short = wrap(f"{line} {self._statement(body[0])}", depth)
                if len(short) == 1:
                    yield from short
                    continue
            if statement.operation in ("if", "while", "for"):
                yield from (*wrap(line + " {", depth), *self._block(body, depth + 1), INDENT * depth + "}")
            else:
                yield from wrap(line, depth)

    def _statement(self, statement: Statement) -> str:
        text = self._term
        match statement.operation, statement.terms:
            case "let" | "variable", (declared, value):
                return f"{_declaration(declared.kind, declared.detail, statement.operation == 'let')} = {text(value)};"
            case "array", (declared, length):
                item = "struct restride_loop" if declared.kind == LOOPS else "int32_t"
                return f"{item} {declared.detail}[{length.value}];"
            case "assign", (target, value):
                left = self._memory(target, "STORE") if target.operation == "memory" else text(target)
                if value.operation in ("+", "-", "*", "|", ">>") and value.operands[0] == target:
                    if value.operation in "+-" and value.operands[1].value == 1:
                        return f"{left}{value.operation * 2};"
                    return f"{left} {value.operation}= {text(value.operands[1])};"
                return f"{left} = {text(value)};"
            case "run", (call,):
                return f"{text(call)};"
            case "return", results:
                return " ".join(["return", *map(text, results)]) + ";"
            case "while", (condition,) if condition.value:
                return "for (;;)"
            case "if" | "while", (condition,):
                return f"{statement.operation} ({text(condition)})"
            case "for", (index, condition, step, *initial):
                start = f"int32_t {index.detail} = {text(initial[0])}" if initial else ""
                advance = f"{index.detail}++" if step.value == 1 else f"{index.detail} += {text(step)}"
                return f"for ({start}; {text(condition)}; {advance})"
        return f"/* {statement.text} */"

    def _term(self, term: Term) -> str:
        text, operands = self._term, term.operands
        match term.operation:
            case "constant" if term.kind.type.is_pointer:
                return "NULL"
            case "constant" if term.kind != UNSIGNED and term.value in _LIMITS:
                return _LIMITS[term.value]
            case "constant":
                return f"{term.value}{'u' * (term.kind == UNSIGNED)}"
            case "variable" | "macro":
                return str(term.detail)
            case "status":
                return f"{self._name.upper()}_{Status(term.detail).name}"  # type: ignore[arg-type]
            case "aligned":
                return f"ALIGNED({text(operands[0])}, {term.detail})"
            case "call":
                return f"{term.detail}({', '.join(map(text, operands))})"
            case "cast":
                self.casts = True
                return f"{self._name}_cast({', '.join(map(text, operands[: 1 + self._affine]))})"
            case "shuffle":
                lanes = str(term.detail)[1:-1]
                return f"RESTRIDE_SHUFFLE({term.kind.spelling}, {', '.join(map(text, operands))}, {lanes})"
            case "vector":
                macro = f"RESTRIDE_{str(term.detail).upper()}{term.kind.type.element_bits}"
                return f"{macro}({', '.join(map(text, operands))})"
            case "item":
                return f"{text(operands[0])}[{text(operands[1])}]" + (f".{term.detail}" if term.detail else "")
            case "memory":
                return self._memory(term, "LOAD")
            case "convert":
                return f"({term.kind.spelling}){self._tight(operands[0], 0)}"
            case "!":
                return f"!{self._tight(operands[0], 0)}"
            case "?":
                return "{} ? {} : {}".format(*(self._tight(operand, 4) for operand in operands))
        return self._binary(term)

    def _binary(self, term: Term) -> str:
        (left, right), operation = term.operands, term.operation
        if operation == "-" and left.value == 0 and term.kind != UNSIGNED:
            return f"-{self._tight(right, 0)}"
        loosest = {1: 0, 2: 1, 3: 0, 4: 2, 5: 4}[_LEVELS[operation]]
        continues = left.operation == operation and operation in ("*", "|", "&&", "||")
        continues |= _LEVELS[operation] == _LEVELS.get(left.operation) == 2
        first = self._term(left) if continues else self._tight(left, loosest)
        if operation == "&" and term.kind == UNSIGNED and right.value is not None:
            return f"{first} & 0x{right.value:x}u"
        if operation in ("<<", ">>") and right.value is not None:
            return f"{first} {operation} {right.value}"
        return f"{first} {operation} {self._tight(right, loosest)}"

    def _tight(self, term: Term, loosest: int) -> str:
        return self._term(term) if _LEVELS.get(term.operation, 0) <= loosest else f"({self._term(term)})"

    def _memory(self, term: Term, macro: str) -> str:
        type = {"uint16_t": "word16", "uint32_t": "word32", "uint64_t": "word64_t"}.get(
            term.kind.spelling, term.kind.spelling
        )
        address = self._term(term.operands[0])
        if type == "uint8_t" and (parts := re.fullmatch(r"(\w+)(?: \+ | (-) |$)(.*)", address)):
            return f"{parts[1]}[{parts[2] or ''}{parts[3] or 0}]"
        return f"{macro}({type}, {address})"
