"""Rewrites a function's control flow into calls of `flydsl.tracing.control`, which can trace it.

The body of each `if` and loop becomes a nested function that shares its variables with the enclosing one:

    if n > 0:                    def _fly_body():
        x = x + 1        ->          nonlocal x
                                     x = x + 1
                                 _fly.choose(n > 0, _fly_body, _fly_else)

`return`, `break` and `continue` set flags, and whatever follows them runs only while those flags are clear.
"""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import inspect
import itertools
import linecache
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from flydsl.errors import CompileError, Location
from flydsl.tracing import builder, control
from flydsl.tracing.variables import FLAG, RESULT, RETURNED

P = ParamSpec("P")
T = TypeVar("T")

_UNSUPPORTED = {
    "`try`": (ast.Try, ast.TryStar),
    "`with`": (ast.With,),
    "`match`": (ast.Match,),
    "`yield`": (ast.Yield, ast.YieldFrom),
    "`async`": (ast.AsyncFunctionDef, ast.Await),
    "`class`": (ast.ClassDef,),
    "`import`": (ast.Import, ast.ImportFrom),
    "`global`": (ast.Global,),
    "`nonlocal`": (ast.Nonlocal,),
    "`:=`": (ast.NamedExpr,),
}
_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "unequal",
    ast.In: "among",
    ast.NotIn: "not_among",
    ast.Is: "same",
    ast.IsNot: "not_same",
}
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Source:
    """A function with its text as it was when it was defined, in case the file is edited afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, got {function!r}")
        self.function = function
        linecache.checkcache(function.__code__.co_filename)
        self._lines = linecache.getlines(function.__code__.co_filename, function.__globals__)

    @functools.cached_property
    def rewritten(self) -> Callable[..., Any]:
        """The traceable function; or, with no text, the original, which serves until it branches at run time."""
        original, code = self.function, self.function.__code__
        definition = self._parse()
        if definition is None:
            return original
        for node in ast.walk(definition):
            for name, kinds in _UNSUPPORTED.items():
                if isinstance(node, kinds):
                    end = node.end_col_offset if node.end_lineno == node.lineno else 0
                    where = Location(code.co_filename, node.lineno, node.col_offset, end or 0)
                    raise CompileError(f"{name} is not supported in a kernel", where)
        assert isinstance(definition, ast.FunctionDef)
        # The outer function is never run. It only makes the original's closure variables free in the new code.
        outer = _define("_fly_outer", ["_fly", *code.co_freevars], [_Expressions().visit(definition)])
        if definition.name not in code.co_freevars:
            outer.body.insert(0, ast.Global([definition.name]))
        module = ast.fix_missing_locations(ast.Module([outer], []))
        compiled = compile(module, code.co_filename, "exec", __future__.annotations.compiler_flag)
        for name in ("_fly_outer", definition.name):
            compiled = next(c for c in compiled.co_consts if isinstance(c, types.CodeType) and c.co_name == name)
        cells = {**dict(zip(code.co_freevars, original.__closure__ or ())), "_fly": types.CellType(control)}
        closure = tuple(cells[name] for name in compiled.co_freevars)
        function = types.FunctionType(compiled, original.__globals__, None, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
        return function

    def _parse(self) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        code = self.function.__code__
        if code.co_name == "<lambda>" or len(self._lines) < code.co_firstlineno:
            return None
        text = "".join(inspect.getblock(self._lines[code.co_firstlineno - 1 :]))
        indented = text[:1].isspace()
        try:
            node: Any = ast.parse("if 1:\n" * indented + text).body[0]
        except (SyntaxError, IndexError):
            return None
        node = node.body[0] if indented else node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or node.name != code.co_name:
            return None
        ast.increment_lineno(node, code.co_firstlineno - 1 - indented)
        node.decorator_list = []
        return node


def func(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a helper that branches or loops on run-time values. Other helpers need no decorator."""
    source = Source(function)

    @functools.wraps(function)
    def helper(*args: P.args, **kwargs: P.kwargs) -> T:
        chosen: Callable[P, T] = source.rewritten if builder.is_tracing() else function
        return chosen(*args, **kwargs)

    return helper


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr | bool | None) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value))


def _parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _define(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    definition = ast.parse(f"def {name}(): pass").body[0]  # its fields differ between versions of Python
    assert isinstance(definition, ast.FunctionDef)
    definition.args, definition.body = _parameters(parameters), body
    return definition


def _lazy(expression: ast.expr, *parameters: str) -> ast.expr:
    return ast.copy_location(ast.Lambda(_parameters(parameters), expression), expression)


def _call(function: str, at: ast.AST, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Attribute(_name("_fly"), function, ast.Load()), list(arguments), [])
    return ast.copy_location(call, at)


def _compared(at: ast.AST, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if type(op) not in _COMPARISONS:
        return ast.copy_location(ast.Compare(left, [op], [right]), at)
    module = ast.Attribute(_name("_fly"), "comparisons", ast.Load())
    return ast.copy_location(ast.Call(ast.Attribute(module, _COMPARISONS[type(op)], ast.Load()), [left, right], []), at)


def _strings(names: Iterable[str]) -> ast.expr:
    return ast.Tuple([ast.Constant(name) for name in sorted(names)], ast.Load())


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("_fly_"):
            yield from (name for inner in node.body if isinstance(inner, ast.Nonlocal) for name in inner.names)
        elif isinstance(node, ast.FunctionDef):
            yield node.name
        elif not isinstance(node, _SCOPES):
            yield from _bound_names(ast.iter_child_nodes(node))


class _Expressions(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        ending = [] if _never_ends(node.body) else [ast.copy_location(ast.Return(None), node.body[-1])]
        body, _ = _Statements().block([*node.body, *ending], None)
        # A bare annotation makes a name local without giving it a value, so that `nonlocal` finds it.
        declared = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1)
            for name in sorted({RESULT, *_bound_names(body)})
        ]
        result = ast.copy_location(ast.Return(_name(RESULT)), node.body[-1])
        node.body = [*declared, _assign(RETURNED, False), *body, result]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _call("asserted", node, node.test, _lazy(copy.deepcopy(node.msg) or _strings([])))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        return _call("choose", node, node.test, _lazy(node.body), _lazy(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return functools.reduce(lambda left, right: _call(name, node, left, _lazy(right)), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _compared(node, node.left, node.ops[0], node.comparators[0])
        links = []
        for op, right in zip(node.ops, node.comparators):
            links += [_lazy(_compared(node, _name("a"), op, _name("b")), "a", "b"), _lazy(right)]
        return _call("chain", node, node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.func = _call("traceable", node.func, node.func)
        return node


def _never_ends(body: Sequence[ast.stmt]) -> bool:
    """Whether the statements end in `while True`, left only by `return`."""
    last = body[-1]
    endless = isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and bool(last.test.value)
    return endless and not any(isinstance(node, ast.Break) for node in ast.walk(last))


_Rewritten = tuple[list[ast.stmt], set[str]]  # statements, and the flags that they may set


class _Statements:
    """Rewrites the statements of one function. `loop` is the number of the innermost loop."""

    def __init__(self) -> None:
        self.loops = itertools.count()

    def block(self, statements: Sequence[ast.stmt], loop: int | None) -> _Rewritten:
        done: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            rewritten, flags = self.statement(statement, loop)
            done += [ast.copy_location(new, statement) for new in rewritten]
            if flags:
                rest, more = self.block(statements[position + 1 :], loop)
                return done + self.unless(flags, rest, statement), flags | more
        return done, set()

    def unless(self, flags: set[str], body: list[ast.stmt], at: ast.stmt) -> list[ast.stmt]:
        if not body:
            return []
        call = ast.Expr(_call("unless", at, _strings(flags), _name("_fly_body")))
        return [ast.copy_location(new, at) for new in (self.nested("_fly_body", body, flags), call)]

    def nested(self, name: str, body: list[ast.stmt], flags: set[str], *parameters: str) -> ast.stmt:
        shared = sorted({*_bound_names(body), *flags})
        return _define(name, parameters, [ast.Nonlocal(shared) if shared else ast.Pass(), *body])

    def statement(self, node: ast.stmt, loop: int | None) -> _Rewritten:
        if isinstance(node, ast.Return):
            return [_assign(RESULT, node.value), _assign(RETURNED, True)], {RETURNED}
        if isinstance(node, ast.Break | ast.Continue):
            flag = f"{FLAG}{type(node).__name__}{loop}"
            return [_assign(flag, True)], {flag}
        if isinstance(node, ast.If):
            (body, flags), (orelse, more) = self.block(node.body, loop), self.block(node.orelse, loop)
            call = _call("choose", node.test, node.test, _name("_fly_body"), _name("_fly_else"))
            arms = [self.nested("_fly_body", body, flags), self.nested("_fly_else", orelse, more)]
            return [*arms, ast.Expr(call)], flags | more
        if isinstance(node, ast.For | ast.While):
            return self.loop(node, loop)
        return [node], set()

    def loop(self, node: ast.For | ast.While, outer: int | None) -> _Rewritten:
        number = next(self.loops)
        broke, continued = f"{FLAG}Break{number}", f"{FLAG}Continue{number}"
        body, flags = self.block(node.body, number)
        stops = flags - {continued}
        if continued in flags:
            body = [_assign(continued, False), *body, ast.Delete([ast.Name(continued, ast.Del())])]
        if isinstance(node, ast.While):
            function = self.nested("_fly_body", body, stops)
            call = _call("while_loop", node.test, _lazy(node.test), _name("_fly_body"), _strings(stops))
        else:
            items = node.iter
            if isinstance(items, ast.Call) and isinstance(items.func, ast.Name) and items.func.id == "range":
                items.func = _call("traceable", items.func, items.func)
            unpack = ast.copy_location(ast.Assign([node.target], _name("_fly_item")), node.target)
            function = self.nested("_fly_body", [unpack, *body], stops, "_fly_item")
            call = _call("for_loop", items, items, _name("_fly_body"), _strings(stops))
        orelse, more = self.block(node.orelse, outer)
        done = [function, ast.Expr(call), *self.unless(stops, orelse, node)]
        if broke in flags:
            done = [_assign(broke, False), *done, ast.Delete([ast.Name(broke, ast.Del())])]
        return done, stops - {broke} | more
