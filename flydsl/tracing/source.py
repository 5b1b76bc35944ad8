"""A function's text, and the traceable function that is compiled from it."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import itertools
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from flydsl.errors import CompileError, Location
from flydsl.ir import builder
from flydsl.objects.bytecode import nested_code
from flydsl.tracing import control
from flydsl.tracing.rewrite import define, rewrite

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


class Source:
    """A function with its text as it was when it got its code, in case the file is edited afterwards."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a Python function, got {function!r}")
        self.function = function
        self._text = _Text(function)

    @property
    def rewritten(self) -> Callable[..., Any]:
        """The traceable function; or, with no text, the original, which serves until it branches at run time."""
        original = self.function
        if self._text.code is not original.__code__:  # as when a notebook reloads its module
            self._text = _Text(original)
        if (code := self._text.rewritten) is None:
            return original
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or ()))
        cells["_fly"] = types.CellType(control)
        closure = tuple(cells[name] for name in code.co_freevars)
        function = types.FunctionType(code, original.__globals__, None, original.__defaults__, closure)
        function.__kwdefaults__ = original.__kwdefaults__
        return function


def func(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a helper that branches or loops on run-time values. Other helpers need no decorator."""
    source = Source(function)

    @functools.wraps(function)
    def helper(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal source
        if source.function is not (latest := vars(helper)["__wrapped__"]):  # reloading a module replaces it
            source = Source(latest)
        chosen: Callable[P, T] = source.rewritten if builder.is_tracing() else source.function
        return chosen(*args, **kwargs)

    return helper


class _Text:
    def __init__(self, function: types.FunctionType) -> None:
        self.code = function.__code__
        linecache.checkcache(self.code.co_filename)
        self._lines = linecache.getlines(self.code.co_filename, function.__globals__)

    @functools.cached_property
    def rewritten(self) -> types.CodeType | None:
        code = self.code
        definition = self._parse()
        if definition is None:
            return None
        _check_supported(definition, code.co_filename)
        assert isinstance(definition, ast.FunctionDef)
        if "__class__" in code.co_freevars:
            _spell_out_super(definition)
        statement: ast.FunctionDef | ast.ClassDef = rewrite(definition)
        if owner := _enclosing_class(code):  # for Python to give `self.__private` its full name
            enclosing = ast.parse(f"class {owner}: pass").body[0]
            assert isinstance(enclosing, ast.ClassDef)
            enclosing.body = [statement]
            statement = enclosing
        # The outer function is never run. It only makes the original's closure variables free in the new code.
        outer = define("_fly_outer", list(dict.fromkeys(["_fly", *code.co_freevars])), [statement])
        if statement.name not in code.co_freevars:
            outer.body.insert(0, ast.Global([statement.name]))
        module = ast.fix_missing_locations(ast.Module([outer], []))
        compiled = compile(module, code.co_filename, "exec", __future__.annotations.compiler_flag)
        functions = (each for each in nested_code(compiled) if each.co_flags & inspect.CO_NEWLOCALS)
        return next(each for each in functions if each.co_name == definition.name)

    def _parse(self) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        code = self.code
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


def _check_supported(definition: ast.AST, file: str) -> None:
    for node in ast.walk(definition):
        for name, kinds in _UNSUPPORTED.items():
            if isinstance(node, kinds):
                end = node.end_col_offset if node.end_lineno == node.lineno else 0
                where = Location(file, node.lineno, node.col_offset, end or 0)
                raise CompileError(f"{name} is not supported in a kernel", where)


def _enclosing_class(code: types.CodeType) -> str | None:
    """In a qualified name, only functions are followed by `<locals>`."""
    names = code.co_qualname.split(".")
    classes = [name for name, after in itertools.pairwise(names) if name.isidentifier() and after != "<locals>"]
    return classes[-1] if classes else None


def _spell_out_super(method: ast.FunctionDef) -> None:
    """`super()` takes the first argument of the function that it stands in, and a branch's body has none."""
    parameters = [*method.args.posonlyargs, *method.args.args]
    for call in _own_calls(method) if parameters else ():
        if isinstance(call.func, ast.Name) and call.func.id == "super" and not call.args:
            call.args = [ast.Name(name, ast.Load()) for name in ("__class__", parameters[0].arg)]


def _own_calls(function: ast.AST) -> Iterator[ast.Call]:
    pending = list(ast.iter_child_nodes(function))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            yield node
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
