"""A program as C99 that is also C++."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from restride.export.ir import (
    COMPARISONS,
    DESTINATION_POINTER,
    LOOP_FIELDS,
    LOOPS,
    UNSIGNED,
    CFunction,
    CType,
    Program,
    Statement,
    Term,
)
from restride.export.job import LIMIT, ExportJob, Status
from restride.export.moves import VECTOR_BYTES, network_steps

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
    return "\n\n".join([*parts, *([cast_function(program.name, job)] if job and writer.casts else []), *bodies]) + "\n"


def _declaration(kind: CType, name: object, constant: bool = False) -> str:
    if kind.type.is_pointer:
        return f"{kind.spelling}{'const ' * constant}{name}"
    return f"{'const ' * constant}{kind.spelling} {name}"


class _CWriter:
    def __init__(self, name: str, affine: bool) -> None:
        self._name, self._affine = name, affine
        self.casts = self.vectors = False

    def function(self, function: CFunction) -> str:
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


# --- Breaking a long line of C where a person would: after the separator that binds least.

WIDTH = 120
INDENT = "    "

_SEPARATORS = (",", ";", "?", ":", "||", "&&", "|", "==", "!=", "<", "<=", ">", ">=", "&", "+", "-", "*", "=")
_TOKENS = re.compile(r"[(\[]|[)\]]|[,;](?= )|(?<= )[-+*?:|&=!<>]+(?= )")


def wrap(line: str, depth: int) -> list[str]:
    breaks, nesting = {}, 0
    for token in _TOKENS.finditer(line):
        nesting += (token[0] in "([") - (token[0] in ")]")
        if token[0] in _SEPARATORS:
            # An assignment keeps the start of its value beside it, if it can.
            breaks[token.end()] = token[0] == "=", nesting, _SEPARATORS.index(token[0])
    lines, start, indent = [], 0, INDENT * depth
    while len(indent) + len(line) - start > WIDTH:
        fitting = [end for end in reversed(breaks) if start < end <= start + WIDTH - len(indent)]
        if not fitting:
            break
        end = min(fitting, key=breaks.__getitem__)
        lines.append(indent + line[start:end])
        start, indent = end + 1, INDENT * (depth + 2)
    return [*lines, indent + line[start:]]


# --- The casts that C has, with the library's rules where C leaves the result undefined.

_C_TYPES = {
    "bool": "uint8_t",
    "float32": "float",
    "float64": "double",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


def require_c_cast(job: ExportJob) -> None:
    if job.plan.conversion and not all(
        dtype.name in _C_TYPES and dtype.isnative for dtype in (job.dtype, job.result_dtype)
    ):
        raise TypeError(
            f"target='c' cannot cast {job.dtype} to {job.result_dtype}: expected bool, integers, float32 or float64 "
            "in native byte order on both sides, or an object target"
        )
    if job.coefficients is not None and not np.isfinite(job.coefficients).all():
        raise ValueError("target='c' cannot spell an infinite or NaN scale or bias: expected finite ones")


def cast_function(name: str, job: ExportJob) -> str:
    source, result = job.dtype, job.result_dtype
    number, output = "(value != 0)" if source.kind == "b" else "value", _C_TYPES[result.name]
    lines = [f"typedef {_C_TYPES[source.name]} RESTRIDE_ACCESS {name}_input;"]
    lines += [f"typedef {output} RESTRIDE_ACCESS {name}_output;", ""]
    parameters, body = f"{_C_TYPES[source.name]} value", [f"return ({output}){number};"]
    if job.coefficients is not None:
        working = job.coefficients.dtype
        real = _C_TYPES[working.name]
        rows = (f"    {{{_literal(scale, working)}, {_literal(bias, working)}}}," for scale, bias in job.coefficients)
        lines += ["/* Scales and biases. */", f"static const {real} {name}_coefficients[][2] = {{", *rows, "};", ""]
        parameters += ", int32_t row"
        total = f"scaled + {name}_coefficients[row][1]"
        body = [
            "/* volatile keeps a compiler from fusing the two roundings into one. */",
            f"const volatile {real} scaled = ({real}){number} * {name}_coefficients[row][0];",
        ]
        if result.kind == "f":
            body.append(f"return {total};" if result == working else f"return ({output})({total});")
        else:
            half = _literal(0.5, working)
            body += [
                f"const volatile {real} sum = {total};",
                *_saturation("sum", working, result, np.iinfo(result).max),
                f"const {output} whole = ({output})sum;",
                f"const {real} rest = sum < 0 ? ({real})whole - sum : sum - ({real})whole;",
                f"if (rest < {half} || (rest == {half} && whole % 2 == 0)) return whole;",
                f"return ({output})(sum < 0 ? whole - 1 : whole + 1);",
            ]
    elif result.kind == "b":
        body = ["return (uint8_t)(value != 0);"]
    elif source.kind == "f" and result.kind != "f":
        body = [*_saturation("value", source, result, np.iinfo(result).max + 1), *body]
    head = f"static inline {output} {name}_cast({parameters})"
    return "\n".join([*lines, head, "{", *(f"    {line}" for line in body), "}"])


def _saturation(value: str, source: np.dtype, result: np.dtype, limit: int) -> list[str]:
    lowest, macro = np.iinfo(result).min, result.name.upper()
    return [
        f"if ({value} != {value}) return 0;",
        f"if ({value} <= {_literal(lowest, source)}) return {f'{macro}_MIN' if lowest else 0};",
        f"if ({value} >= {_literal(limit, source)}) return {macro}_MAX;",
    ]


def _literal(number: float, dtype: np.dtype) -> str:
    return repr(float(number)) + "f" * (dtype.itemsize == 4)


# --- The macros and types that exported C begins with.

PRELUDE = f"""\
#ifndef RESTRIDE_PRELUDE
#define RESTRIDE_PRELUDE

/* Words are moved at any address where the core allows it. Define RESTRIDE_ALIGNED_ONLY to forbid that. */
#if !defined(RESTRIDE_ALIGNED_ONLY) && defined(__GNUC__) && \\
    (defined(__x86_64__) || defined(__i386__) || defined(__ARM_FEATURE_UNALIGNED))
#define RESTRIDE_ANY_ALIGNMENT 1
#define RESTRIDE_ACCESS __attribute__((__may_alias__, __aligned__(1)))
#elif defined(__GNUC__)
#define RESTRIDE_ANY_ALIGNMENT 0
#define RESTRIDE_ACCESS __attribute__((__may_alias__))
#else
#define RESTRIDE_ANY_ALIGNMENT 0
#define RESTRIDE_ACCESS
#endif

/* With constant sizes, GCC warns of overflow in loops for leftovers that it then finds are never entered. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Waggressive-loop-optimizations"
#endif

/* A kernel's loops need all of the registers. */
#ifdef __GNUC__
#define RESTRIDE_NOINLINE __attribute__((__noinline__))
#else
#define RESTRIDE_NOINLINE
#endif

/* Elements are rearranged within words only if this is 1. */
#ifndef RESTRIDE_LITTLE_ENDIAN
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define RESTRIDE_LITTLE_ENDIAN 1
#else
#define RESTRIDE_LITTLE_ENDIAN 0
#endif
#endif

#define ALIGNED(bits, bytes) (RESTRIDE_ANY_ALIGNMENT || ((bits) & ((bytes) - 1)) == 0)
#define LOAD(type, address) (*(const type *)(const void *)(address))
#define STORE(type, address) (*(type *)(void *)(address))

typedef uint16_t RESTRIDE_ACCESS word16;
typedef uint32_t RESTRIDE_ACCESS word32;

/* One loop of a copy. Its strides are in bytes, and in rows of the table of scales and biases. */
struct restride_loop {{
    int32_t {", ".join(LOOP_FIELDS)};
}};

#endif"""


def _vectors_of(bits: int) -> str:
    type = f"vector{bits}_t"
    lines = [f"typedef uint{bits}_t {type} __attribute__((__vector_size__({VECTOR_BYTES}))) RESTRIDE_ACCESS;"]
    lines.append(f"#define RESTRIDE_SPLAT{bits}(value) (__extension__({type}){{0}} + (value))")
    for name, lanes in network_steps(8 * VECTOR_BYTES // bits).items():
        body = f"RESTRIDE_SHUFFLE({type}, a, b, {', '.join(map(str, lanes))})"
        lines.append(f"#define RESTRIDE_{name.upper()}{bits}(a, b) \\\n    {body}")
    return "\n".join(lines)


_VECTOR_TYPES = "\n\n".join(map(_vectors_of, (8, 16, 32, 64)))

VECTOR_PRELUDE = f"""\
#ifndef RESTRIDE_VECTOR_PRELUDE
#define RESTRIDE_VECTOR_PRELUDE

/* GCC and Clang move 16 bytes at a time with SSE2 or NEON. Define RESTRIDE_VECTORS as 0 for plain C99. */
#ifndef RESTRIDE_VECTORS
#if RESTRIDE_ANY_ALIGNMENT && (defined(__SSE2__) || defined(__ARM_NEON)) && (defined(__clang__) || __GNUC__ >= 5)
#define RESTRIDE_VECTORS 1
#else
#define RESTRIDE_VECTORS 0
#endif
#endif

/* Whether one instruction puts the bytes of a vector in any order. */
#if RESTRIDE_VECTORS && (defined(__SSSE3__) || defined(__ARM_NEON))
#define RESTRIDE_BYTE_SHUFFLES 1
#else
#define RESTRIDE_BYTE_SHUFFLES 0
#endif

#if RESTRIDE_VECTORS
typedef uint64_t RESTRIDE_ACCESS word64_t;

#ifdef __clang__
#define RESTRIDE_SHUFFLE(type, left, right, ...) __builtin_shufflevector(left, right, __VA_ARGS__)
#else
#define RESTRIDE_SHUFFLE(type, left, right, ...) __builtin_shuffle(left, right, __extension__(type){{__VA_ARGS__}})
#endif

{_VECTOR_TYPES}

#define RESTRIDE_SWAP_HALVES(type, v, bits) ((type)(v) << (bits) | (type)(v) >> (bits))
#define RESTRIDE_REVERSE64(v) RESTRIDE_SHUFFLE(vector64_t, v, v, 1, 0)
#define RESTRIDE_REVERSE32(v) RESTRIDE_SHUFFLE(vector32_t, (vector32_t)(v), (vector32_t)(v), 3, 2, 1, 0)
#define RESTRIDE_REVERSE16(v) ((vector16_t)RESTRIDE_SWAP_HALVES(vector32_t, RESTRIDE_REVERSE32(v), 16))
#define RESTRIDE_REVERSE8(v) ((vector8_t)RESTRIDE_SWAP_HALVES(vector16_t, RESTRIDE_REVERSE16(v), 8))
#endif

#endif"""
