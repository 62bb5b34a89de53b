"""Compiling native functions: the subset of Python that `native.py` describes, from its source to LLVM IR."""

import ast
import builtins
import inspect
import itertools
import linecache
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from restride.jit import native
from restride.jit.code import BIT, I32, I64, POINTER, VOID, Code, Type, Value, integers
from restride.jit.native import LinkedAddress, Macro, pointer
from restride.jit.structs import WORD, Array, Int32, item_kind, size_of

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "sdiv",
    ast.Mod: "srem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}

Function = Callable[..., Any]


def name_of(function: Function) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def lower(entry: Function, elsewhere: Collection[Function] = ()) -> str:
    """A module with `entry` and all that it calls, except the functions `elsewhere`, which the linker supplies."""
    code = Code()
    _define_all(code, [entry], elsewhere, entry)
    return str(code)


def lower_library(exported: Sequence[Function], elsewhere: Collection[Function]) -> str:
    """As `lower`, for several functions. The module's entry is `exports(table)`, which writes their addresses."""
    code = Code()
    _define_all(code, list(exported), elsewhere, None)
    with code.function("exports", VOID, POINTER) as (table,):
        for position, function in enumerate(exported):
            (table + position * WORD).store(code.symbol(name_of(function)))
    return str(code)


def _define_all(code: Code, functions: list[Function], elsewhere: Collection[Function], entry: Function | None) -> None:
    for function in functions:
        definition, linkage = _definition_of(function), "" if function is entry else "internal"
        with code.function(name_of(function), I64, *[I64] * len(definition.args.args), prefix=linkage) as given:
            body = _Body(code, function, definition, given)
        functions += [callee for callee in body.callees if callee not in functions and callee not in elsewhere]


def _definition_of(function: Function) -> ast.FunctionDef:
    # `inspect.getsource` tokenises the text, which takes longer than compiling it.
    start = function.__code__.co_firstlineno - 1
    first, *rest = linecache.getlines(function.__code__.co_filename, function.__globals__)[start:]
    body = itertools.takewhile(lambda line: line[0] in " )\n", rest)
    return typing.cast(ast.FunctionDef, ast.parse(first + "".join(body)).body[0])


class _Typed(NamedTuple):
    """A word, and what it is: `int`, a struct or an array."""

    word: Value
    kind: Any = int


class _Lvalue(NamedTuple):
    """A field or an item."""

    address: Value
    kind: Any
    nbytes: int
    inline: bool


class _Body:
    def __init__(self, code: Code, function: Function, definition: ast.FunctionDef, arguments: list[Value]) -> None:
        self.callees: dict[Function, None] = {}
        self._code, self._function = code, function
        self._variables: dict[str, tuple[Value, Any]] = {}
        # The labels for `continue` and `break` in each enclosing loop.
        self._loops: list[tuple[str, str]] = []
        for parameter, word in zip(definition.args.args, arguments):
            self._assign(ast.Name(parameter.arg), _Typed(word, function.__annotations__[parameter.arg]))
        self._statements(definition.body)
        code.finish(code.word(0))

    def _statements(self, nodes: list[ast.stmt]) -> None:
        code = self._code
        for node in nodes:
            match node:
                case ast.Expr(ast.Constant()):
                    pass
                case ast.Expr(value):
                    self._value(value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                    for target, typed in zip(targets, list(map(self._value, values)), strict=True):
                        self._assign(target, typed)
                case ast.Assign(targets, value):
                    typed = self._value(value)
                    for target in targets:
                        self._assign(target, typed)
                case ast.AugAssign(target, operator, value):
                    self._assign(target, self._value(ast.BinOp(target, operator, value)))
                case ast.Return(value):
                    code.finish(self._value(value).word if value else code.word(0))
                case ast.If(test, body, otherwise):
                    self._choose(test, body, otherwise, self._statements)
                case ast.While(test, body, []):
                    self._repeat(test, body, [])
                case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                    self._count(name, bounds, body)
                case ast.Continue() | ast.Break():
                    code.jump(self._loops[-1][isinstance(node, ast.Break)])
                    code.label(code.fresh("unreached"))
                case _:
                    raise self._unsupported(node)

    def _count(self, name: str, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        start, stop, *step = bounds if len(bounds) > 1 else (ast.Constant(0), *bounds)
        counter, limit = ast.Name(name), ast.Name(self._code.fresh("stop"))
        by = ast.literal_eval(step[0]) if step else 1
        self._assign(limit, self._value(stop))
        self._assign(counter, self._value(start))
        test = ast.Compare(counter, [ast.Lt() if by > 0 else ast.Gt()], [limit])
        self._repeat(test, body, [ast.AugAssign(counter, ast.Add(), ast.Constant(by))])

    def _repeat(self, test: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        code = self._code
        top, inside, following, after = map(code.fresh, ("while", "do", "next", "done"))
        code.enter(top)
        self._branch(test, inside, after)
        code.label(inside)
        self._loops.append((following, after))
        self._statements(body)
        self._loops.pop()
        code.enter(following)
        self._statements(advance)
        code.jump(top)
        code.label(after)

    def _choose(self, test: ast.expr, if_true: Any, if_false: Any, generate: Callable[[Any], object]) -> None:
        code = self._code
        yes, no, after = map(code.fresh, ("then", "else", "endif"))
        self._branch(test, yes, no if if_false else after)
        for label, arm in ((yes, if_true), (no, if_false))[: 1 + bool(if_false)]:
            code.label(label)
            generate(arm)
            code.jump(after)
        code.label(after)

    def _branch(self, node: ast.expr, yes: str, no: str) -> None:
        code = self._code
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes)
            case ast.BoolOp(operator, [*earlier, last]):
                for value in earlier:
                    undecided = code.fresh("and")
                    self._branch(value, *((undecided, no) if isinstance(operator, ast.And) else (yes, undecided)))
                    code.label(undecided)
                self._branch(last, yes, no)
            case _:
                truth = self._compare(node) if isinstance(node, ast.Compare) else self._value(node).word.differs(0)
                code.statement(f"br {truth}, label %{yes}, label %{no}")

    def _compare(self, node: ast.Compare) -> Value:
        words = [self._value(operand).word for operand in (node.left, *node.comparators)]
        first, *others = (a.compare(_COMPARISONS[type(test)], "", b) for a, test, b in zip(words, node.ops, words[1:]))
        return first & others[0] if others else first

    def _value(self, node: ast.expr) -> _Typed:
        code = self._code
        match node:
            case ast.Name(name) if name in self._variables:
                slot, kind = self._variables[name]
                return _Typed(slot.load(), kind)
            case ast.Constant() | ast.Name() | ast.Attribute() if self._is_constant(node):
                return _Typed(self._word_for(self._constant(node)))
            case ast.Attribute() | ast.Subscript():
                address, kind, nbytes, inline = self._place(node)
                return _Typed(address if inline else pointer(address).load(integers(nbytes)).resize(64, True), kind)
            case ast.BinOp(left, operator, right):
                return _Typed(self._value(left).word.binary(_ARITHMETIC[type(operator)], self._value(right).word))
            case ast.UnaryOp(ast.USub(), operand):
                return _Typed(-self._value(operand).word)
            case ast.Compare():
                return _Typed(self._compare(node).resize(64))
            case ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self._value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, if_true, if_false):
                result = ast.Name(code.fresh("choice"))
                self._choose(test, if_true, if_false, lambda arm: self._assign(result, self._value(arm)))
                return self._value(result)
            case ast.Call(function, arguments, []):
                return self._call(self._constant(function), arguments)
        raise self._unsupported(node)

    def _call(self, function: Any, nodes: list[ast.expr]) -> _Typed:
        code = self._code
        if function is typing.cast:
            return _Typed(self._value(nodes[1]).word, self._constant(nodes[0]))
        if function in (native.local, native.local_words):
            given = self._constant(nodes[0])
            kind, nbytes = (given, given.NBYTES) if function is native.local else (Array[int], given * WORD)
            return _Typed(code.stack(Type(f"[{nbytes} x i8]")).address(), kind)
        if function is native.place_of:
            return _Typed(self._place(nodes[0]).address)
        words = [self._value(node).word for node in nodes]
        if function is native.address:
            return _Typed(words[0])
        if function is abs:
            return _Typed(words[0].maximum(-words[0]))
        if function in (min, max):
            for word in words[1:]:
                words[0] = words[0].minimum(word) if function is min else words[0].maximum(word)
            return _Typed(words[0])
        if isinstance(function, Macro):
            result = function.generate(code, *words)
            return _Typed(code.word(0) if result is None else result.resize(64, result.type != BIT))
        kind = function.__annotations__["return"]
        if hasattr(function, "is_extern"):
            word = code.call(function.__name__, I32 if kind is Int32 else I64, *words).resize(64, signed=True)
            return _Typed(word, int if kind is Int32 else kind)
        self.callees[function] = None
        return _Typed(code.call(name_of(function), I64, *words), kind)

    def _place(self, node: ast.expr) -> _Lvalue:
        assert isinstance(node, ast.Attribute | ast.Subscript)
        start, kind = self._value(node.value)
        if isinstance(node, ast.Attribute) and node.attr in getattr(kind, "FIELDS", ()):
            offset, *field = kind.FIELDS[node.attr]
            return _Lvalue(start + offset if offset else start, *field)
        if isinstance(node, ast.Subscript) and (item := item_kind(kind)) is not kind:
            return _Lvalue(start + self._value(node.slice).word * size_of(item), item, size_of(item), item is not int)
        raise self._unsupported(node)

    def _assign(self, target: ast.expr, typed: _Typed) -> None:
        if isinstance(target, ast.Name):
            slot, kind = self._variables.get(target.id) or (self._code.stack(I64), int)
            self._variables[target.id] = slot, kind if typed.kind is int else typed.kind
            slot.store(typed.word)
            return
        address, _, nbytes, inline = self._place(target)
        if inline:  # a whole struct
            whole = integers(WORD, nbytes // WORD)
            pointer(address).store(pointer(typed.word).load(whole))
        else:
            pointer(address).store(typed.word.resize(8 * nbytes))

    def _is_constant(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self._is_constant(node.value)
        return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id not in self._variables)

    def _constant(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                known = self._function.__globals__
                return known[name] if name in known else getattr(builtins, name)
            case ast.Attribute(owner, name):
                return getattr(self._constant(owner), name)
            case ast.Subscript(generic, item):
                return self._constant(generic)[self._constant(item)]
        raise self._unsupported(node)

    def _word_for(self, constant: Any) -> Value:
        if inspect.isfunction(constant):
            self.callees[constant] = None
            return self._code.symbol(name_of(constant)).address()
        return (
            self._code.symbol(constant.name).address()
            if type(constant) is LinkedAddress
            else self._code.word(int(constant))
        )

    def _unsupported(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"{name_of(self._function)} is native, and cannot have `{ast.unparse(node)}`")
