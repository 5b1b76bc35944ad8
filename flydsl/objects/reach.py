"""Finds all the state that a kernel can read, among the objects that exist before it is traced.

A chain, such as `model.layers[3].eps`, reads only the places that it passes through. Whatever it ends at is *exposed*:
code may do anything with it. An exposed container is read whole. An exposed instance, class or module is read for each
name that any reachable code mentions, or for all its names if that code uses reflection.

An installed package that leads ever further into itself, as `transformers` does, is a *framework*. Its code counts as
a library's, and its instances are read for all their names.

`chains` follows the chains, and this module visits what they expose. Both add to the search's `findings`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import is_shipped, is_special, package_of
from flydsl.objects.bytecode import APPENDING
from flydsl.objects.chains import Chains, Framework
from flydsl.objects.findings import LOGS, Findings
from flydsl.objects.places import Places, Query

_DRAWING = ("rand", "normal", "bernoulli", "multinomial")  # how torch's functions for random numbers begin
_MEMOISED_WATCHED = 16  # of a memoised function's latest results, which show that it has not been cleared
# A library's special methods that would mention every attribute, as a model's call does, and give a kernel none.
_UNINFORMATIVE = {"__call__", "__dir__", "__init__", "__repr__", "__getstate__", "__setstate__"}
_UNINFORMATIVE |= {"__getattr__", "__setattr__", "__delattr__", "__init_subclass__"}


def places_read_by(function: Callable[..., Any], constants: Mapping[str, Any]) -> Places:
    frameworks: set[str] = set()
    while True:
        found = Findings(frameworks)
        chains = Chains(found, package_of(function.__module__))
        try:
            chains.call(function, constants)
            _Visitor(found, chains).visit_all()
        except Framework as framework:
            frameworks.add(framework.args[0])
        else:
            return found.places


def _is_generated(kind: type, member: Any) -> bool:
    """Whether `dataclass` wrote it. Such methods read only the fields."""
    code = getattr(inspect.unwrap(member), "__code__", None) if isinstance(member, types.FunctionType) else None
    return code is not None and code.co_filename == "<string>" and dataclasses.is_dataclass(kind)


class _Visitor:
    def __init__(self, found: Findings, chains: Chains) -> None:
        self._found = found
        self._places = found.places
        self._chains = chains

    def visit_all(self) -> None:
        """A visit may mention more names, and reading those may expose more objects."""
        pending = self._found.pending
        self._read_names()
        while pending:
            while pending:
                self._visit(*pending.pop())
            self._read_names()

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
                self._found.namespaces[id(value)] = value, name, set()
        else:
            self._visit_instance(value, name)

    def _visit_function(self, function: types.FunctionType, name: str) -> None:
        module = function.__globals__.get("__name__")
        if self._found.is_authors(module):
            self._chains.call(function, {})
        elif self._found.is_library(module):
            self._visit_library_function(function, name)
        if vars(function).keys() - {"__wrapped__"} and not is_shipped(function.__module__):
            self._found.namespaces[id(function)] = function, name, set()

    def _visit_library_function(self, function: types.FunctionType, name: str) -> None:
        if function is os.getenv:
            self._found.expose(os.environ, "os.environ")
        elif function is importlib.import_module:
            self._found.expose(sys.modules, "sys.modules")
        self._ask_torch(function, name)
        if self._found.is_authors(function.__module__):  # it wraps the author's
            self._found.expose(self._places.entry(function, vars(function), "__wrapped__", name), name)
        if not is_shipped(function.__globals__.get("__name__")):
            for cell in function.__closure__ or ():
                for value in holders.variable(cell, name).read().values:
                    self._found.expose(value, name)

    def _visit_builtin(self, function: Any, name: str) -> None:
        owner = function.__self__
        if function.__name__ == "__import__":
            self._found.expose(sys.modules, "sys.modules")
        elif type(owner) in LOGS and function.__name__ in APPENDING:
            self._found.logs[id(owner)] = owner, name
            self._places.meet(owner)
        elif not isinstance(owner, types.ModuleType):
            self._found.expose(owner, name)
        self._ask_torch(function, name)

    def _ask_torch(self, function: Any, name: str) -> None:
        """Its settings, such as the default type, are kept in C++ behind functions that take nothing."""
        is_torchs = str(function.__module__).partition(".")[0] == "torch"
        is_setting = function.__name__.startswith(("get_default_", "get_float32_", "are_"))
        if is_torchs and function.__name__.startswith(_DRAWING):
            self._found.expose(torch.default_generator, "torch.default_generator")
        is_switch = function.__name__.endswith("_enabled") and "set_" not in function.__name__
        if is_torchs and (is_setting or is_switch):
            with contextlib.suppress(TypeError):  # it does take something
                self._places.ask(Query(function, (), function(), f"{name}()"))

    def _visit_class(self, kind: type) -> None:
        if is_shipped(kind.__module__) or anatomy.is_native(kind):
            return
        if package_of(kind.__module__) in self._found.frameworks and not issubclass(kind, torch.nn.Module):
            return  # its instances are read whole, whatever its methods mention
        self._found.namespaces[id(kind)] = kind, kind.__name__, set()
        for base in (*kind.__bases__, type(kind)):
            self._found.expose(base, base.__name__)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            self._found.names.add(field.name)
            if field.default_factory is not dataclasses.MISSING:
                self._found.expose(field.default_factory, field.name)
        for attribute, member in list(vars(kind).items()):  # Python calls these without their being named
            is_method = isinstance(member, types.FunctionType | staticmethod | classmethod)
            if is_special(attribute) and is_method and not _is_generated(kind, member):
                if attribute in anatomy.ANNOTATING:
                    continue
                if self._found.is_authors(kind.__module__):
                    self._found.expose(self._places.entry(kind, vars(kind), attribute, kind.__name__), kind.__name__)
                elif attribute not in _UNINFORMATIVE:
                    self._found.mention_reads_of(member)

    def _visit_instance(self, value: Any, name: str) -> None:
        kind = type(value)
        self._found.reflects |= kind in (operator.attrgetter, operator.methodcaller)
        if container := holders.container_of(value, name):
            self._places.add(container, "contents")
            contents = container.read()
            keys = contents.keys if isinstance(container, holders.Entries) else ()
            for part in (*keys, *contents.values):
                self._found.expose(part, f"{name}[…]".replace("[…][…][…]", "[…][…]"))
        for part in anatomy.fixed_parts(value):
            self._found.expose(part, name)
        if anatomy.is_memoised(value):
            self._found.expose(value.__wrapped__, name)
            results = anatomy.memoised_results(value)
            for key in list(results)[-_MEMOISED_WATCHED:]:
                self._places.ask(Query(results.get, (key,), results.get(key), name))
        elif anatomy.attributes_of(value) is not None or anatomy.slots_of(value):
            self._found.namespaces[id(value)] = value, name, set()
        if issubclass(kind, torch.nn.Module) and anatomy.is_weightless(value):
            self._chains.attribute(value, "forward", name)
        self._found.expose(kind, kind.__name__)

    def _read_names(self) -> None:
        """Reads the names that have come up since the last time, on everything that is exposed."""
        count = -1
        while count != len(self._found.names):
            count = len(self._found.names)
            for owner, name, done in list(self._found.namespaces.values()):
                self._read_namespace(owner, name, done)
        read = {id(query.arguments[0]) for query in self._places.queries.values() if query.arguments}
        for identity in self._found.logs.keys() & read:
            self._found.expose(*self._found.logs[identity])

    def _read_namespace(self, owner: Any, name: str, done: set[str]) -> None:
        is_class = issubclass(type(owner), type)
        is_module = issubclass(type(owner), types.ModuleType)
        home = owner.__module__ if is_class else vars(owner).get("__name__") if is_module else None
        is_foreign = owner is sys.modules or (home is not None and not self._found.is_authors(home))
        if not self._found.names and not self._found.appended and not self._found.reflects:
            return
        tables = [vars(owner)] if is_class else self._places.tables(owner, name)
        slots = {} if is_class else anatomy.slots_of(owner)
        wanted = self._found.names
        if (self._found.reflects or self._is_frameworks_data(owner)) and not is_foreign:
            wanted = wanted | {key for table in (*tables, slots) for key in table if not is_special(key)}
            self._watch_size(tables, name)
        for attribute in (wanted | self._found.appended) - done:
            if is_foreign and is_class:
                self._found.mention_reads_of(vars(owner).get(attribute) if attribute not in _UNINFORMATIVE else None)
                done.add(attribute)
                continue
            present = [table for table in tables if attribute in table or not is_foreign]
            found = [self._places.entry(owner, table, attribute, name) for table in present]
            found += [self._places.slot(owner, attribute, name)] if attribute in slots else []
            for value in found:
                if attribute in wanted or type(value) not in LOGS:
                    self._found.expose(value, f"{name}.{attribute}".removeprefix("."))
                else:
                    self._found.logs[id(value)] = value, f"{name}.{attribute}"
            if attribute in wanted:
                done.add(attribute)

    def _is_frameworks_data(self, value: Any) -> bool:
        """Code that is not followed may read any of its attributes. A model has too many for that."""
        if not self._found.frameworks or issubclass(type(value), type | torch.nn.Module):
            return False
        return any(package_of(base.__module__) in self._found.frameworks for base in type(value).__mro__)

    def _watch_size(self, tables: Iterable[Any], name: str) -> None:
        """Reflection would find an attribute that is added."""
        for table in tables:
            if isinstance(table, dict):
                self._places.ask(Query(len, (table,), len(table), name))
