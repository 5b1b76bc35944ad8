"""Follows each chain in a function's code to what it ends at, and notes the places on the way. See `reach`."""

from __future__ import annotations

import collections
import functools
import inspect
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import ABSENT, is_inert, is_library, is_shipped, member_of, package_of, same_value
from flydsl.objects.bytecode import APPENDING, Chain, Step, names_in, reads_of
from flydsl.objects.findings import END, LOGS, Findings
from flydsl.objects.holders import Fields
from flydsl.objects.places import Query

_TENSOR_FACTS = ("shape", "dtype", "ndim", "device")
_MAX_INSTALLED = 64  # functions of one installed package, past which it is a framework


class Framework(Exception):
    """The search must start again, with this package as a framework. The argument is its name."""


class Chains:
    def __init__(self, found: Findings, own_package: str) -> None:
        self._found = found
        self._places = found.places
        self._own_package = own_package  # the kernel's, which is never a framework
        self._installed: dict[str, set[types.CodeType]] = collections.defaultdict(set)  # followed, by package
        self._called: set[tuple[int, ...]] = set()

    def call(self, function: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those that are known, such as a method's `self`."""
        is_function = isinstance(function, types.FunctionType)
        is_authors = is_function and self._found.is_authors(function.__globals__.get("__name__"))
        reads = reads_of(function.__code__) if is_authors else None
        if reads is None or reads.reflects or any(chain[0] == Step("global", "super") for chain in reads.chains):
            for name, value in arguments.items():
                self._found.expose(value, name)
        key = id(function), *map(id, arguments.values())
        if reads is None:
            self._found.expose(function, "a function")
        if reads is None or key in self._called:
            return
        self._called.add(key)
        self._count(function)
        self._places.meet(function, *arguments.values())
        self._found.names |= reads.names
        self._found.appended |= reads.appended
        self._found.reflects |= reads.reflects
        self._watch_definition(function)
        self._expose_imports(function, reads.imports)
        keys = {name: value for name, value in arguments.items() if name not in reads.assigned}
        for chain in reads.chains:
            self._follow(self._root(function, chain[0], arguments), chain, keys)

    def _count(self, function: types.FunctionType) -> None:
        package = package_of(function.__globals__.get("__name__"))
        if package != self._own_package and anatomy.is_installed(function):
            self._installed[package].add(function.__code__)
            if len(self._installed[package]) > _MAX_INSTALLED:
                raise Framework(package)

    def _watch_definition(self, function: types.FunctionType) -> None:
        """Reloading a module in a notebook replaces these in place."""
        parts = [part for part in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, part)]
        descriptors = {part: vars(types.FunctionType)[part] for part in parts}
        self._places.add(Fields(function, function.__name__, descriptors), "definition")
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        for name, default in zip(reversed(positional), reversed(function.__defaults__ or ())):
            self._found.expose(default, name)
        self._found.expose(function.__kwdefaults__, f"the defaults of {function.__name__}")

    def _expose_imports(self, function: types.FunctionType, imports: Iterable[str]) -> None:
        package = function.__globals__.get("__package__") or ""
        for name in imports:
            self._found.names |= {name, name.partition(".")[0], package, f"{package}.{name}"}
            self._found.expose(sys.modules, "sys.modules")

    def _root(self, function: types.FunctionType, step: Step, arguments: Mapping[str, Any]) -> Any:
        name = step.value
        code = function.__code__
        if step.kind == "global":
            return self._global(function, name)
        if name not in code.co_freevars:
            return arguments.get(name, END)
        cell = (function.__closure__ or ())[code.co_freevars.index(name)]
        self._places.meet(cell)
        holder = self._places.add(holders.variable(cell, name), "variable")
        return next(iter(holder.read().values), END)

    def _global(self, function: types.FunctionType, name: str) -> Any:
        if name in ("globals", "eval", "exec"):
            self._found.namespaces.setdefault(id(function.__globals__), (function.__globals__, "", set()))
        found = self._places.entry(function.__globals__, function.__globals__, name, "")
        if found is not ABSENT:
            return found
        builtins: Any = getattr(function, "__builtins__")  # noqa: B009  (type checkers do not know it)
        found = builtins.get(name, ABSENT)
        is_pythons_own = isinstance(found, type | types.BuiltinFunctionType) and found.__module__ == "builtins"
        if is_pythons_own:
            return found if name == "__import__" else END
        return self._places.entry(builtins, builtins, name, "")

    def _follow(self, value: Any, chain: Chain, keys: Mapping[str, Any]) -> None:
        name = chain[0].value
        for kind, step in chain[1:]:
            if value is END or is_inert(value):
                break
            self._places.meet(value)
            if kind == "attribute":
                value = self.attribute(value, step, name)
                name = f"{name}.{step}"
            else:
                key = step.value if step.kind == "constant" else keys.get(step.value, ABSENT)
                value = self._item(value, key, name)
                name = f"{name}[{step.value!r}]"
        if type(value) is str:
            self._found.names.update(names_in(value))
        self._found.expose(value, name)

    def _item(self, container: Any, key: Any, name: str) -> Any:
        getter = member_of(type(container), "__getitem__")
        is_plain = not isinstance(getter, types.FunctionType) or is_library(getter.__module__)
        if type(key) in (int, str) and is_plain and not isinstance(container, torch.Tensor | type):
            would_insert = isinstance(container, collections.defaultdict) and key not in container
            if not would_insert:
                return self._query(operator.getitem, container, key, name)
        self._found.expose(container, name)
        return END

    def _query(self, function: Callable[..., Any], owner: Any, key: Any, name: str) -> Any:
        """Where the answer is an error, or a new object each time, the owner is exposed instead."""
        try:
            answer = function(owner, key)
            is_steady = same_value(answer, function(owner, key))
        except Exception:
            is_steady = False
        if not is_steady:
            self._found.expose(owner, name)
            return END
        label = f"{name}.{key}" if function is getattr else f"{name}[{key!r}]"
        self._places.ask(Query(function, (owner, key), answer, label))
        return answer

    def attribute(self, owner: Any, attribute: str, name: str) -> Any:
        kind = type(owner)
        if issubclass(kind, types.ModuleType) and is_shipped(vars(owner).get("__name__")):
            return END
        if kind in LOGS and attribute in APPENDING:
            self._found.logs[id(owner)] = owner, name
            return END
        is_hooked = isinstance(member_of(kind, "__getattribute__"), types.FunctionType)
        is_hooked |= issubclass(kind, (threading.local, *weakref.ProxyTypes))
        if is_hooked or (issubclass(kind, torch.Tensor) and attribute in _TENSOR_FACTS):
            return self._query(getattr, owner, attribute, name)
        own, inherited = self._places.look_up(owner, attribute, name)
        if own is not ABSENT and not inspect.isdatadescriptor(inherited):
            return own
        if inherited is ABSENT:
            has_fallback = hasattr(kind, "__getattr__") or issubclass(kind, type | types.ModuleType)
            is_asked = (has_fallback and not issubclass(kind, torch.nn.Module)) or _has_own_fallback(kind)
            return self._query(getattr, owner, attribute, name) if is_asked else END
        return self._bind(inherited, owner, attribute, name)

    def _bind(self, member: Any, owner: Any, attribute: str, name: str) -> Any:
        """What a member of a class gives for an instance, or for the class itself."""
        is_class = issubclass(type(owner), type)
        if isinstance(member, staticmethod):
            return member.__func__
        if not hasattr(type(member), "__get__") or (is_class and isinstance(member, types.FunctionType | property)):
            return member
        if attribute in anatomy.slots_of(owner):
            return self._places.slot(owner, attribute, name)
        method = member.fget if isinstance(member, property) else member
        if isinstance(member, classmethod):
            method = member.__func__
            owner = owner if is_class else type(owner)
        if _without_func(method) is not method:
            self._found.expose(method, name)
            method = _without_func(method)
        if isinstance(method, types.FunctionType) and method.__code__.co_argcount:
            self.call(method, {method.__code__.co_varnames[0]: owner})
            self._found.mention_reads_of(method)
            return END
        is_computed = isinstance(member, functools.cached_property) or not is_library(type(member).__module__)
        if is_computed or callable(member) or isinstance(member, functools.partialmethod):
            self._found.expose(owner, name)
            return END
        return self._query(getattr, owner, attribute, name)


def _has_own_fallback(kind: type) -> bool:
    fallback = member_of(kind, "__getattr__")
    return isinstance(fallback, types.FunctionType) and not is_library(fallback.__module__)


def _without_func(function: Any) -> Any:
    """The author's own function, if `fly.func` has wrapped it."""
    is_helper = isinstance(function, types.FunctionType) and is_shipped(function.__globals__.get("__name__"))
    return getattr(function, "__wrapped__", function) if is_helper else function
