"""Notices when something that a trace may have read has changed: a global, a closure variable, or what they lead to."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from flydsl.tracing.builder import is_compiler_module

_MAX_CHECKS = 4096  # a kernel that can reach more than this is retraced on every call
_MAX_UNPACKED = 16  # items of a list or dict, which is the faster way to check a few
_ABSENT = object()


def is_library(module: object) -> bool:
    name = str(module)
    root = name.partition(".")[0]
    return (
        is_compiler_module(name)
        or root in ("torch", "numpy", "_pytest")  # an `assert` that pytest has rewritten leads to every collected test
        or (root in sys.stdlib_module_names and root != "__main__")
    )


def _is_fixed(module: object) -> bool:
    """The shipped operators have nothing that a user rebinds, and watching them would slow each of their launches."""
    return is_library(module) or str(module).partition(".")[0] == "flydsl"


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # for getattr
            yield constant


class Dependencies:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.roots = list(roots)
        self.tensors: list[torch.Tensor] = []  # that they lead to
        self._objects: dict[str, Any] = {"is_": operator.is_}
        self._checks: dict[str, str] = {}  # lines that return False if something changed, and what it is about
        self._seen: set[int] = set()
        self._attributes: dict[str, None] = {}  # every name that the functions mention
        self._namespaces: list[Any] = []  # modules, classes and instances, which are watched for just those names
        self._pending = list(self.roots)
        while self._pending and len(self._checks) < _MAX_CHECKS:
            while self._pending:
                self._visit(self._pending.pop())
            for namespace in self._namespaces:
                self._watch_items(namespace, self._attributes)
        self.unchanged = self._define(self._checks if len(self._checks) < _MAX_CHECKS else ["return False"])

    def _define(self, checks: Iterable[str]) -> Callable[[], bool]:
        lines = "".join(f"\n  {line}" for check in [*checks, "return True"] for line in check.splitlines())
        defined: dict[str, Callable[[], bool]] = {}
        exec(f"def unchanged():\n try:{lines}\n except (KeyError, ValueError):\n  return False", self._objects, defined)
        return defined["unchanged"]

    def changed(self) -> str:
        return next((what for check, what in self._checks.items() if not self._define([check])()), "a global")

    def _require(self, test: str, what: str, first: str = "") -> None:
        self._checks[f"{first}\nif not ({test}): return False"] = what

    def _name(self, value: Any) -> str:
        self._objects[f"o{id(value)}"] = value
        return f"o{id(value)}"

    def _watch(self, expression: str, value: Any, what: str) -> None:
        self._require(f"{expression} is {self._name(value)}", what)
        self._pending += [value] * (id(value) not in self._seen)

    def _watch_all(self, view: str) -> None:
        items = list(eval(view, self._objects))
        if 0 < len(items) <= _MAX_UNPACKED:
            tests = " and ".join(f"item{index} is {self._name(item)}" for index, item in enumerate(items))
            self._require(tests, "a list or dict", f"{''.join(f'item{n}, ' for n in range(len(items)))}= {view}")
        else:
            same = f"all(map(is_, {view}, {self._name(items)}))"
            self._require(f"len({view}) == {len(items)} and {same}", "a list or dict")
        self._pending += items

    def _watch_items(self, table: Any, names: Iterable[str]) -> None:
        for name in names:
            if (value := table.get(name, _ABSENT)) is not _ABSENT:
                self._watch(f"{self._name(table)}[{name!r}]", value, f"`{name}`")

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        own = self._name(value)
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property) or hasattr(type(value), "cache_info"):
            self._pending.append(value.fget if isinstance(value, property) else value.__wrapped__)
        elif isinstance(value, list | set | dict):
            for view in (own, f"{own}.values()") if isinstance(value, dict) else (own,):
                self._watch_all(view)
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, np.ndarray):
            self._require(f"{own}.tobytes() == {self._name(value.tobytes())}", "an array")
        elif isinstance(value, torch.Tensor):
            self.tensors.append(value)
            if not value.is_inference():
                self._require(f"{own}._version == {value._version}", "a tensor")
        elif isinstance(value, types.ModuleType | type):
            if not _is_fixed(value.__module__ if isinstance(value, type) else value.__name__):
                self._namespaces.append(vars(value))
                self._pending += getattr(value, "__bases__", ())
        elif not is_compiler_module(type(value).__module__):
            self._pending.append(type(value))
            self._namespaces += [vars(value)] if hasattr(value, "__dict__") else []
            for name in getattr(type(value), "__slots__", ()):
                self._watch(f"getattr({own}, {name!r}, None)", getattr(value, name, None), f"`{name}`")

    def _visit_function(self, function: types.FunctionType) -> None:
        self._pending.append(getattr(function, "__wrapped__", None))
        if _is_fixed(function.__globals__.get("__name__")):
            return
        names = dict.fromkeys(["__call__", "__init__", *_names(function.__code__)])
        self._attributes |= names
        self._watch_items(function.__globals__, names)
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                self._watch(f"{self._name(cell)}.cell_contents", cell.cell_contents, f"`{name}`")
            except ValueError:  # not assigned yet, so the trace did not read it
                continue
