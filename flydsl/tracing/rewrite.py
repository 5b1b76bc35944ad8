"""Rewrites a function's control flow into calls of `flydsl.tracing.control`, which can trace it.

The body of each `if` and loop becomes a nested function that shares its variables with the enclosing one:

    if n > 0:                    def _fly_body():
        x = x + 1        ->          nonlocal x
                                     x = x + 1
                                 _fly.choose(n > 0, _fly_body, _fly_else)

`return`, `break` and `continue` set flags, and whatever follows them runs only while those flags are clear.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from flydsl.tracing.merges import FLAG, RESULT, RETURNED

_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "unequal",
    ast.In: "among",
    ast.NotIn: "not_among",
    ast.Is: "same",
    ast.IsNot: "not_same",
}
_UNARY = {ast.Not: "negate", ast.Invert: "invert"}
_INQUIRIES = {"isinstance": 2, "type": 1, "str": 1, "repr": 1}  # and their arguments: with three, `type` makes a class
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_NESTED = 12  # `elif`s in a chain, or early exits in a block, that become branches inside each other


def rewrite(definition: ast.FunctionDef) -> ast.FunctionDef:
    rewritten: ast.FunctionDef = _Expressions().visit(definition)
    return rewritten


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _assign(name: str, value: ast.expr | bool | None) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value if isinstance(value, ast.expr) else ast.Constant(value))


def _parameters(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def define(name: str, parameters: Sequence[str], body: list[ast.stmt]) -> ast.FunctionDef:
    definition = ast.parse(f"def {name}(): pass").body[0]  # its fields differ between versions of Python
    assert isinstance(definition, ast.FunctionDef)
    definition.args = _parameters(parameters)
    definition.body = body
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
    return _tuple(ast.Constant(name) for name in sorted(names))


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


class _Ladder(ast.stmt):
    """A long chain of `elif`s, side by side. No branch has an `else` of its own."""

    _fields = "branches", "orelse"
    branches: list[ast.If]
    orelse: list[ast.stmt]


def _tuple(items: Iterable[ast.expr]) -> ast.expr:
    return ast.Tuple(list(items), ast.Load())


class _Expressions(ast.NodeTransformer):
    def visit_If(self, node: ast.If) -> ast.AST:
        chain = [node]
        while len(chain[-1].orelse) == 1 and isinstance(following := chain[-1].orelse[0], ast.If):
            chain.append(following)
        if len(chain) <= _MAX_NESTED:
            return self.generic_visit(node)
        ladder = ast.copy_location(_Ladder(), node)
        ladder.branches = [ast.copy_location(ast.If(each.test, each.body, []), each) for each in chain]
        ladder.orelse = chain[-1].orelse
        return self.generic_visit(ladder)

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
        chain = [node]
        while isinstance(following := chain[-1].orelse, ast.IfExp):
            chain.append(following)
        if len(chain) <= _MAX_NESTED:
            self.generic_visit(node)
            return _call("choose", node, node.test, _lazy(node.body), _lazy(node.orelse))
        tests = [_lazy(self.visit(each.test)) for each in chain]
        arms = [_lazy(self.visit(value)) for value in (*(each.body for each in chain), chain[-1].orelse)]
        return _call("choose_among", node, _tuple(tests), _tuple(arms))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        name = "both" if isinstance(node.op, ast.And) else "either"
        return functools.reduce(lambda left, right: _call(name, node, left, _lazy(right)), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        name = _UNARY.get(type(node.op))
        return _call(name, node, node.operand) if name else node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        has_calls = any(isinstance(part, ast.Call) for later in node.comparators[1:] for part in ast.walk(later))
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _compared(node, node.left, node.ops[0], node.comparators[0])
        links = []
        for op, right in zip(node.ops, node.comparators):
            links += [_lazy(_compared(node, _name("a"), op, _name("b")), "a", "b"), _lazy(right)]
        return _call("chain", node, ast.Constant(has_calls), node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max"):
            node.func = _call("traceable", node.func, node.func)
        elif isinstance(node.func, ast.Name) and _INQUIRIES.get(node.func.id) == len(node.args):
            node.func = _call("inquiring", node.func, node.func)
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
        """What follows an exit stands inside a branch. After many, a new run of those begins beside the first."""
        runs: list[list[tuple[ast.stmt, _Rewritten]]] = [[]]
        for statement in statements:
            if sum(bool(flags) for _, (_, flags) in runs[-1]) == _MAX_NESTED:
                runs.append([])
            runs[-1].append((statement, self.statement(statement, loop)))
        done, flags = self.nest(runs[0])
        for run in runs[1:]:
            body, more = self.nest(run)
            done += self.unless(flags, body, run[0][0])
            flags = flags | more
        return done, flags

    def nest(self, run: Sequence[tuple[ast.stmt, _Rewritten]]) -> _Rewritten:
        done: list[ast.stmt] = []
        for position, (statement, (rewritten, flags)) in enumerate(run):
            done += [ast.copy_location(new, statement) for new in rewritten]
            if flags:
                rest, more = self.nest(run[position + 1 :])
                return done + self.unless(flags, rest, statement), flags | more
        return done, set()

    def unless(self, flags: set[str], body: list[ast.stmt], at: ast.stmt) -> list[ast.stmt]:
        if not body:
            return []
        call = ast.Expr(_call("unless", at, _strings(flags), _name("_fly_body")))
        return [ast.copy_location(new, at) for new in (self.nested("_fly_body", body, flags), call)]

    def nested(self, name: str, body: list[ast.stmt], flags: set[str], *parameters: str) -> ast.stmt:
        shared = sorted({*_bound_names(body), *flags})
        return define(name, parameters, [ast.Nonlocal(shared) if shared else ast.Pass(), *body])

    def statement(self, node: ast.stmt, loop: int | None) -> _Rewritten:
        if isinstance(node, ast.Return):
            return [_assign(RESULT, node.value), _assign(RETURNED, True)], {RETURNED}
        if isinstance(node, ast.Break | ast.Continue):
            flag = f"{FLAG}{type(node).__name__}{loop}"
            return [_assign(flag, True)], {flag}
        if isinstance(node, ast.If):
            body, flags = self.block(node.body, loop)
            orelse, more = self.block(node.orelse, loop)
            call = _call("choose", node.test, node.test, _name("_fly_body"), _name("_fly_else"))
            arms = [self.nested("_fly_body", body, flags), self.nested("_fly_else", orelse, more)]
            return [*arms, ast.Expr(call)], flags | more
        if isinstance(node, _Ladder):
            return self.ladder(node, loop)
        if isinstance(node, ast.For | ast.While):
            return self.loop(node, loop)
        return [ast.Expr(_call("begin_statement", node, ast.Constant(node.lineno))), node], set()

    def ladder(self, node: _Ladder, loop: int | None) -> _Rewritten:
        bodies = [self.block(body, loop) for body in (*(branch.body for branch in node.branches), node.orelse)]
        names = [f"_fly_arm{number}" for number in range(len(bodies))]
        arms = [self.nested(name, body, flags) for name, (body, flags) in zip(names, bodies)]
        tests = _tuple(_lazy(branch.test) for branch in node.branches)
        call = _call("choose_among", node.branches[0].test, tests, _tuple(map(_name, names)))
        return [*arms, ast.Expr(call)], set().union(*(flags for _, flags in bodies))

    def loop(self, node: ast.For | ast.While, outer: int | None) -> _Rewritten:
        number = next(self.loops)
        broke = f"{FLAG}Break{number}"
        continued = f"{FLAG}Continue{number}"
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
            mentioned = (_name(part.id) for part in ast.walk(items) if isinstance(part, ast.Name) and stops)
            heading = _lazy(ast.copy_location(_tuple(mentioned), items))
            call = _call("for_loop", items, items, heading, _name("_fly_body"), _strings(stops))
        orelse, more = self.block(node.orelse, outer)
        done = [function, ast.Expr(call), *self.unless(stops, orelse, node)]
        if broke in flags:
            done = [_assign(broke, False), *done, ast.Delete([ast.Name(broke, ast.Del())])]
        return done, stops - {broke} | more
