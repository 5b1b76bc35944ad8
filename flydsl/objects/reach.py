"""Finds all the state that a kernel can read, among the objects that exist before it is traced.

A chain, such as `model.layers[3].eps`, reads only the places that it passes through. Whatever it ends at is *exposed*:
code may do anything with it. An exposed container is read whole. An exposed instance, class or module is read for each
name that any reachable code mentions, or for all its names if that code uses reflection.

An installed package that leads ever further into itself, as `transformers` does, is a *framework*. Its code counts as
a library's, and its instances are read for all their names.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import (
    ABSENT,
    is_inert,
    is_library,
    is_shipped,
    is_special,
    member_of,
    package_of,
    same_value,
)
from flydsl.objects.bytecode import APPENDING, Chain, Step, names_in, reads_of
from flydsl.objects.holders import Fields
from flydsl.objects.places import Places, Query

_END: Any = object()  # of a chain, where nothing is exposed
_LOGS = (list, set, collections.deque, io.StringIO, io.BytesIO)
_TENSOR_FACTS = ("shape", "dtype", "ndim", "device")
_MAX_INSTALLED = 64  # functions of one installed package, past which it is a framework
_DRAWING = ("rand", "normal", "bernoulli", "multinomial")  # how torch's functions for random numbers begin
_MEMOISED_WATCHED = 16  # of a memoised function's latest results, which show that it has not been cleared
# A library's special methods that would mention every attribute, as a model's call does, and give a kernel none.
_UNINFORMATIVE = {"__call__", "__dir__", "__init__", "__repr__", "__getstate__", "__setstate__"}
_UNINFORMATIVE |= {"__getattr__", "__setattr__", "__delattr__", "__init_subclass__"}


def _is_generated(kind: type, member: Any) -> bool:
    """Whether `dataclass` wrote it. Such methods read only the fields."""
    code = getattr(inspect.unwrap(member), "__code__", None) if isinstance(member, types.FunctionType) else None
    return code is not None and code.co_filename == "<string>" and dataclasses.is_dataclass(kind)


def places_read_by(function: Callable[..., Any], constants: Mapping[str, Any]) -> Places:
    frameworks: set[str] = set()
    while True:
        try:
            return _Reach(function, constants, frameworks).places
        except _Framework as found:
            frameworks.add(found.args[0])


class _Framework(Exception):
    """Its argument is the package's name."""


class _Reach:
    def __init__(self, function: Callable[..., Any], constants: Mapping[str, Any], frameworks: Collection[str]) -> None:
        self.places = Places()
        self._frameworks = frameworks
        self._own_package = package_of(function.__module__)
        self._installed: dict[str, set[types.CodeType]] = collections.defaultdict(set)  # followed, by package
        self._exposed: set[int] = set()
        self._pending: list[tuple[Any, str]] = []
        self._called: set[tuple[int, ...]] = set()
        self._names: set[str] = set()
        self._appended: set[str] = set()
        self._reflects = False
        self._namespaces: dict[int, tuple[Any, str, set[str]]] = {}  # exposed, each with the names done so far
        self._logs: dict[int, tuple[Any, str]] = {}  # so far only appended to
        self._call(function, constants)
        self._read_names()
        while self._pending:
            while self._pending:
                self._visit(*self._pending.pop())
            self._read_names()

    def _is_library(self, module: object) -> bool:
        return is_library(module) or package_of(module) in self._frameworks

    def _is_authors(self, module: object) -> bool:
        return not self._is_library(module) and not is_shipped(module)

    def _expose(self, value: Any, name: str) -> None:
        if type(value) is str and "{" in value:
            self._names.update(names_in(value))
        if id(value) not in self._exposed and value is not _END and not is_inert(value):
            self._exposed.add(id(value))
            self.places.meet(value)
            self._pending.append((value, name))

    # Code.

    def _call(self, function: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those that are known, such as a method's `self`."""
        is_authors = isinstance(function, types.FunctionType) and self._is_authors(function.__globals__.get("__name__"))
        reads = reads_of(function.__code__) if is_authors else None
        if reads is None or reads.reflects or any(chain[0] == Step("global", "super") for chain in reads.chains):
            for name, value in arguments.items():
                self._expose(value, name)
        key = id(function), *map(id, arguments.values())
        if reads is None:
            self._expose(function, "a function")
        if reads is None or key in self._called:
            return
        self._called.add(key)
        self._count(function)
        self.places.meet(function, *arguments.values())
        self._names |= reads.names
        self._appended |= reads.appended
        self._reflects |= reads.reflects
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
                raise _Framework(package)

    def _watch_definition(self, function: types.FunctionType) -> None:
        """Reloading a module in a notebook replaces these in place."""
        parts = [part for part in ("__code__", "__defaults__", "__kwdefaults__") if getattr(function, part)]
        descriptors = {part: vars(types.FunctionType)[part] for part in parts}
        self.places.add(Fields(function, function.__name__, descriptors), "definition")
        positional = function.__code__.co_varnames[: function.__code__.co_argcount]
        for name, default in zip(reversed(positional), reversed(function.__defaults__ or ())):
            self._expose(default, name)
        self._expose(function.__kwdefaults__, f"the defaults of {function.__name__}")

    def _expose_imports(self, function: types.FunctionType, imports: Iterable[str]) -> None:
        package = function.__globals__.get("__package__") or ""
        for name in imports:
            self._names |= {name, name.partition(".")[0], package, f"{package}.{name}"}
            self._expose(sys.modules, "sys.modules")

    def _root(self, function: types.FunctionType, step: Step, arguments: Mapping[str, Any]) -> Any:
        name = step.value
        code = function.__code__
        if step.kind == "global":
            return self._global(function, name)
        if name not in code.co_freevars:
            return arguments.get(name, _END)
        cell = (function.__closure__ or ())[code.co_freevars.index(name)]
        self.places.meet(cell)
        holder = self.places.add(holders.variable(cell, name), "variable")
        return next(iter(holder.read().values), _END)

    def _global(self, function: types.FunctionType, name: str) -> Any:
        if name in ("globals", "eval", "exec"):
            self._namespaces.setdefault(id(function.__globals__), (function.__globals__, "", set()))
        found = self.places.entry(function.__globals__, function.__globals__, name, "")
        if found is not ABSENT:
            return found
        builtins: Any = getattr(function, "__builtins__")  # noqa: B009  (type checkers do not know it)
        found = builtins.get(name, ABSENT)
        is_pythons_own = isinstance(found, type | types.BuiltinFunctionType) and found.__module__ == "builtins"
        if is_pythons_own:
            return found if name == "__import__" else _END
        return self.places.entry(builtins, builtins, name, "")

    # Chains.

    def _follow(self, value: Any, chain: Chain, keys: Mapping[str, Any]) -> None:
        name = chain[0].value
        for kind, step in chain[1:]:
            if value is _END or is_inert(value):
                break
            self.places.meet(value)
            if kind == "attribute":
                value = self._attribute(value, step, name)
                name = f"{name}.{step}"
            else:
                key = step.value if step.kind == "constant" else keys.get(step.value, ABSENT)
                value = self._item(value, key, name)
                name = f"{name}[{step.value!r}]"
        if type(value) is str:
            self._names.update(names_in(value))
        self._expose(value, name)

    def _item(self, container: Any, key: Any, name: str) -> Any:
        getter = member_of(type(container), "__getitem__")
        is_plain = not isinstance(getter, types.FunctionType) or is_library(getter.__module__)
        if type(key) in (int, str) and is_plain and not isinstance(container, torch.Tensor | type):
            would_insert = isinstance(container, collections.defaultdict) and key not in container
            if not would_insert:
                return self._query(operator.getitem, container, key, name)
        self._expose(container, name)
        return _END

    def _query(self, function: Callable[..., Any], owner: Any, key: Any, name: str) -> Any:
        """Where the answer is an error, or a new object each time, the owner is exposed instead."""
        try:
            answer = function(owner, key)
            is_steady = same_value(answer, function(owner, key))
        except Exception:
            is_steady = False
        if not is_steady:
            self._expose(owner, name)
            return _END
        label = f"{name}.{key}" if function is getattr else f"{name}[{key!r}]"
        self.places.ask(Query(function, (owner, key), answer, label))
        return answer

    def _attribute(self, owner: Any, attribute: str, name: str) -> Any:
        kind = type(owner)
        if issubclass(kind, types.ModuleType) and is_shipped(vars(owner).get("__name__")):
            return _END
        if kind in _LOGS and attribute in APPENDING:
            self._logs[id(owner)] = owner, name
            return _END
        is_hooked = isinstance(member_of(kind, "__getattribute__"), types.FunctionType)
        is_hooked |= issubclass(kind, (threading.local, *weakref.ProxyTypes))
        if is_hooked or (issubclass(kind, torch.Tensor) and attribute in _TENSOR_FACTS):
            return self._query(getattr, owner, attribute, name)
        own, inherited = self.places.look_up(owner, attribute, name)
        if own is not ABSENT and not inspect.isdatadescriptor(inherited):
            return own
        if inherited is ABSENT:
            has_fallback = hasattr(kind, "__getattr__") or issubclass(kind, type | types.ModuleType)
            is_asked = (has_fallback and not issubclass(kind, torch.nn.Module)) or _has_own_fallback(kind)
            return self._query(getattr, owner, attribute, name) if is_asked else _END
        return self._bind(inherited, owner, attribute, name)

    def _bind(self, member: Any, owner: Any, attribute: str, name: str) -> Any:
        """What a member of a class gives for an instance, or for the class itself."""
        is_class = issubclass(type(owner), type)
        if isinstance(member, staticmethod):
            return member.__func__
        if not hasattr(type(member), "__get__") or (is_class and isinstance(member, types.FunctionType | property)):
            return member
        if attribute in anatomy.slots_of(owner):
            return self.places.slot(owner, attribute, name)
        method = member.fget if isinstance(member, property) else member
        if isinstance(member, classmethod):
            method = member.__func__
            owner = owner if is_class else type(owner)
        if _without_func(method) is not method:
            self._expose(method, name)
            method = _without_func(method)
        if isinstance(method, types.FunctionType) and method.__code__.co_argcount:
            self._call(method, {method.__code__.co_varnames[0]: owner})
            self._expose_library_method(method)
            return _END
        is_computed = isinstance(member, functools.cached_property) or not is_library(type(member).__module__)
        if is_computed or callable(member) or isinstance(member, functools.partialmethod):
            self._expose(owner, name)
            return _END
        return self._query(getattr, owner, attribute, name)

    # What is exposed.

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind is types.FunctionType:
            self._visit_function(value, name)
        elif kind is types.BuiltinFunctionType:
            self._visit_builtin(value, name)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif value is sys.modules or issubclass(kind, types.ModuleType):
            if value is sys.modules or not is_shipped(vars(value).get("__name__")):
                self._namespaces[id(value)] = value, name, set()
        else:
            self._visit_instance(value, name)

    def _visit_function(self, function: types.FunctionType, name: str) -> None:
        module = function.__globals__.get("__name__")
        if self._is_authors(module):
            self._call(function, {})
        elif self._is_library(module):
            self._visit_library_function(function, name)
        if vars(function).keys() - {"__wrapped__"} and not is_shipped(function.__module__):
            self._namespaces[id(function)] = function, name, set()

    def _visit_library_function(self, function: types.FunctionType, name: str) -> None:
        if function is os.getenv:
            self._expose(os.environ, "os.environ")
        elif function is importlib.import_module:
            self._expose(sys.modules, "sys.modules")
        self._ask_torch(function, name)
        if self._is_authors(function.__module__):  # it wraps the author's
            self._expose(self.places.entry(function, vars(function), "__wrapped__", name), name)
        if not is_shipped(function.__globals__.get("__name__")):
            for cell in function.__closure__ or ():
                for value in holders.variable(cell, name).read().values:
                    self._expose(value, name)

    def _visit_builtin(self, function: Any, name: str) -> None:
        owner = function.__self__
        if function.__name__ == "__import__":
            self._expose(sys.modules, "sys.modules")
        elif type(owner) in _LOGS and function.__name__ in APPENDING:
            self._logs[id(owner)] = owner, name
            self.places.meet(owner)
        elif not isinstance(owner, types.ModuleType):
            self._expose(owner, name)
        self._ask_torch(function, name)

    def _ask_torch(self, function: Any, name: str) -> None:
        """Its settings, such as the default type, are kept in C++ behind functions that take nothing."""
        is_torchs = str(function.__module__).partition(".")[0] == "torch"
        is_setting = function.__name__.startswith(("get_default_", "get_float32_", "are_"))
        if is_torchs and function.__name__.startswith(_DRAWING):
            self._expose(torch.default_generator, "torch.default_generator")
        is_switch = function.__name__.endswith("_enabled") and "set_" not in function.__name__
        if is_torchs and (is_setting or is_switch):
            with contextlib.suppress(TypeError):  # it does take something
                self.places.ask(Query(function, (), function(), f"{name}()"))

    def _visit_class(self, kind: type) -> None:
        if is_shipped(kind.__module__) or anatomy.is_native(kind):
            return
        if package_of(kind.__module__) in self._frameworks and not issubclass(kind, torch.nn.Module):
            return  # its instances are read whole, whatever its methods mention
        self._namespaces[id(kind)] = kind, kind.__name__, set()
        for base in (*kind.__bases__, type(kind)):
            self._expose(base, base.__name__)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            self._names.add(field.name)
            if field.default_factory is not dataclasses.MISSING:
                self._expose(field.default_factory, field.name)
        for attribute, member in list(vars(kind).items()):  # Python calls these without their being named
            is_method = isinstance(member, types.FunctionType | staticmethod | classmethod)
            if is_special(attribute) and is_method and not _is_generated(kind, member):
                if attribute in anatomy.ANNOTATING:
                    continue
                if self._is_authors(kind.__module__):
                    self._expose(self.places.entry(kind, vars(kind), attribute, kind.__name__), kind.__name__)
                elif attribute not in _UNINFORMATIVE:
                    self._expose_library_method(member)

    def _expose_library_method(self, member: Any) -> None:
        """It cannot change, but it reads attributes that can."""
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            self._names |= reads_of(function.__code__).names

    def _visit_instance(self, value: Any, name: str) -> None:
        kind = type(value)
        self._reflects |= kind in (operator.attrgetter, operator.methodcaller)
        if container := holders.container_of(value, name):
            self.places.add(container, "contents")
            contents = container.read()
            keys = contents.keys if isinstance(container, holders.Entries) else ()
            for part in (*keys, *contents.values):
                self._expose(part, f"{name}[…]".replace("[…][…][…]", "[…][…]"))
        for part in anatomy.fixed_parts(value):
            self._expose(part, name)
        if anatomy.is_memoised(value):
            self._expose(value.__wrapped__, name)
            results = anatomy.memoised_results(value)
            for key in list(results)[-_MEMOISED_WATCHED:]:
                self.places.ask(Query(results.get, (key,), results.get(key), name))
        elif anatomy.attributes_of(value) is not None or anatomy.slots_of(value):
            self._namespaces[id(value)] = value, name, set()
        if issubclass(kind, torch.nn.Module) and anatomy.is_weightless(value):
            self._attribute(value, "forward", name)
        self._expose(kind, kind.__name__)

    def _read_names(self) -> None:
        """Reads the names that have come up since the last time, on everything that is exposed."""
        count = -1
        while count != len(self._names):
            count = len(self._names)
            for owner, name, done in list(self._namespaces.values()):
                self._read_namespace(owner, name, done)
        read = {id(query.arguments[0]) for query in self.places.queries.values() if query.arguments}
        for identity in self._logs.keys() & read:
            self._expose(*self._logs[identity])

    def _read_namespace(self, owner: Any, name: str, done: set[str]) -> None:
        is_class = issubclass(type(owner), type)
        is_module = issubclass(type(owner), types.ModuleType)
        home = owner.__module__ if is_class else vars(owner).get("__name__") if is_module else None
        is_foreign = owner is sys.modules or (home is not None and not self._is_authors(home))
        if not self._names and not self._appended and not self._reflects:
            return
        tables = [vars(owner)] if is_class else self.places.tables(owner, name)
        slots = {} if is_class else anatomy.slots_of(owner)
        wanted = self._names
        if (self._reflects or self._is_frameworks_data(owner)) and not is_foreign:
            wanted = wanted | {key for table in (*tables, slots) for key in table if not is_special(key)}
            self._watch_size(tables, name)
        for attribute in (wanted | self._appended) - done:
            if is_foreign and is_class:
                self._expose_library_method(vars(owner).get(attribute) if attribute not in _UNINFORMATIVE else None)
                done.add(attribute)
                continue
            present = [table for table in tables if attribute in table or not is_foreign]
            found = [self.places.entry(owner, table, attribute, name) for table in present]
            found += [self.places.slot(owner, attribute, name)] if attribute in slots else []
            for value in found:
                if attribute in wanted or type(value) not in _LOGS:
                    self._expose(value, f"{name}.{attribute}".removeprefix("."))
                else:
                    self._logs[id(value)] = value, f"{name}.{attribute}"
            if attribute in wanted:
                done.add(attribute)

    def _is_frameworks_data(self, value: Any) -> bool:
        """Code that is not followed may read any of its attributes. A model has too many for that."""
        if not self._frameworks or issubclass(type(value), type | torch.nn.Module):
            return False
        return any(package_of(base.__module__) in self._frameworks for base in type(value).__mro__)

    def _watch_size(self, tables: Iterable[Any], name: str) -> None:
        """Reflection would find an attribute that is added."""
        for table in tables:
            if isinstance(table, dict):
                self.places.ask(Query(len, (table,), len(table), name))


def _has_own_fallback(kind: type) -> bool:
    fallback = member_of(kind, "__getattr__")
    return isinstance(fallback, types.FunctionType) and not is_library(fallback.__module__)


def _without_func(function: Any) -> Any:
    """The author's own function, if `fly.func` has wrapped it."""
    is_helper = isinstance(function, types.FunctionType) and is_shipped(function.__globals__.get("__name__"))
    return getattr(function, "__wrapped__", function) if is_helper else function
