"""What version 2 of a fingerprint adds: the values that a kernel reaches other than by a global or a plain attribute.

Like the rest of a fingerprint, this is part of the format. It must not depend on a library's internals.
"""

from __future__ import annotations

import collections.abc
import contextlib
import contextvars
import enum
import functools
import importlib
import inspect
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from flydsl.objects.anatomy import is_installed, is_library, is_special, is_weightless, package_of
from flydsl.runtime.bundles.syntax import syntax_of

Finding = tuple[str, Any]  # a label, which is the same in every process, and a value

_DATA = (tuple, list, set, frozenset, dict, int, float, str, enum.Enum)  # whose attributes version 1 leaves out
_LISTING_MODULES = {"children", "named_children", "modules", "named_modules", "get_submodule", "_modules"}
_LISTING_TENSORS = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_IMPORTING = {"modules", "import_module", "__import__"}


class Indirect:
    def __init__(self) -> None:
        self._data: dict[int, Any] = {}  # of subclasses
        self._strings: set[str] = set()
        self._given: set[str] = set()
        self._names: set[str] = set()
        self._globals: set[str] = set()
        self._read_whole: set[str] = set()  # names that code reads for more than a shape or a type
        self._reflects = False
        self._package = ""  # the kernel's

    def notice(self, value: Any) -> None:
        if type(value) is str:
            self._strings.add(value)
        elif isinstance(value, _DATA) and not is_library(type(value).__module__):
            self._data[id(value)] = value

    def more(self, objects: Sequence[Any], unread: Mapping[int, dict[str, Any]], names: set[str]) -> list[Finding]:
        """What it has not given yet. `unread` has the attributes of some objects that no code spells."""
        functions = [each for each in objects if _is_authors_function(each)]
        syntaxes = [syntax_of(function.__code__) for function in functions]
        self._globals = {name for syntax in syntaxes for name in syntax.globals}
        self._names = set(names)
        self._package = _package(functions[0]) if functions else ""
        own = [each for each in functions if self._is_own(each)]
        self._names |= {name.rpartition(".")[2] for each in own for name in syntax_of(each.__code__).imports}
        self._names |= {word for text in names for field in re.findall("{(.*?)}", text) for word in _words(field)}
        self._read_whole = {name for syntax in syntaxes for name in syntax.attributes - syntax.described}
        self._reflects = any(syntax_of(each.__code__).reflects for each in own)
        getters = (each for each in objects if isinstance(each, operator.attrgetter | operator.methodcaller))
        self._names |= {word for getter in getters for word in _words(repr(getter))}
        found = [*self._settings(objects), *self._imported(own)]
        for number, value in enumerate(objects):
            parts = [*self._of_object(value), *self._mentioned(unread.get(number, {}))]
            found += [(f"#{number}:{label}", each) for label, each in parts]
        for number, value in enumerate(self._data.values()):
            attributes = self._mentioned(getattr(value, "__dict__", {}))
            found += [(f"data {number}:{label}", each) for label, each in attributes]
            if isinstance(value, int | float | str) and not isinstance(value, enum.Enum):  # spelt without its class
                found.append((f"data {number} class", type(value)))
        new = [finding for finding in found if finding[0] not in self._given]
        self._given.update(label for label, _ in new)
        return new

    def _is_own(self, function: Any) -> bool:
        """Another installed package's imports and hooks would lead through all of it, and through all that it uses."""
        return _is_authors_function(function) and (not is_installed(function) or _package(function) == self._package)

    def _mentioned(self, table: Mapping[str, Any]) -> Iterator[Finding]:
        for name in sorted(table):
            if not is_special(name) and (name in self._names or self._reflects):
                yield name, table[name]

    def _settings(self, objects: Sequence[Any]) -> Iterator[Finding]:
        strings = self._names | self._strings
        called = self._names | self._globals
        if called & {"environ", "getenv"} or any(each is os.getenv for each in objects):
            prefixes = tuple(text for text in strings if re.fullmatch(r"[A-Z]\w*_", text))  # as in f"APP_{name}"
            names = (name for name in sorted(os.environ) if name in strings or name.startswith(prefixes))
            yield from ((f"${name}", os.environ[name]) for name in names if re.fullmatch(r"_*[^\W_]\w*", name))
        for name in ("get_default_dtype", "get_float32_matmul_precision"):
            if name in called:
                yield f"torch.{name}", getattr(torch, name)()

    def _imported(self, functions: Sequence[Any]) -> Iterator[Finding]:
        """What code can ask for by a string."""
        strings = sorted(self._names | self._strings)
        syntaxes = [syntax_of(each.__code__) for each in functions]
        if any(_IMPORTING & {*syntax.attributes, *syntax.globals} for syntax in syntaxes):
            modules = (name for name in strings if name in sys.modules and not is_library(name))
            yield from ((f"module {name}", sys.modules[name]) for name in modules)
        for number, function in enumerate(functions):
            syntax = syntax_of(function.__code__)
            for name in syntax.imports:
                with contextlib.suppress(ImportError, TypeError, ValueError):
                    module = importlib.import_module(name, function.__globals__.get("__package__"))
                    if not is_library(module.__name__):
                        yield f"import {number} {name}", module
            if {"globals", "eval", "exec"} & set(syntax.globals):
                words = {word for text in strings for word in _words(text)}
                named = sorted(word for word in words & function.__globals__.keys() if not is_special(word))
                yield from ((f"global {number} {name}", function.__globals__[name]) for name in named)

    def _of_object(self, value: Any) -> Iterator[Finding]:
        if isinstance(value, torch.nn.Module):
            yield from self._of_module(value)
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(value)
        elif isinstance(value, type):
            if not is_library(type(value).__module__):
                yield "metaclass", type(value)
            yield from (each for each in sorted(vars(value).items()) if self._is_wrapped_special_method(*each))
        elif isinstance(value, torch.Tensor):
            yield from self._mentioned(vars(value))
        elif isinstance(value, property):
            if self._is_own(_unwrapped(value.fset)):
                yield "setter", value.fset
        elif inspect.ismethoddescriptor(value) and not is_library(type(value).__module__):  # version 1 only names it
            yield "class", type(value)
            yield from self._mentioned(getattr(value, "__dict__", {}))
        elif isinstance(value, types.ModuleType):
            if "__getattr__" in vars(value):
                yield "fallback", vars(value)["__getattr__"]
        elif isinstance(value, types.BuiltinFunctionType):
            if not isinstance(value.__self__, types.ModuleType | type | None):
                yield "self", value.__self__
        elif isinstance(value, functools.partialmethod):
            yield "parts", (value.func, value.args, value.keywords)
        elif isinstance(value, weakref.ref):
            yield "referent", value()
        elif isinstance(value, contextvars.ContextVar):
            with contextlib.suppress(LookupError):
                yield "value", value.get()
        elif _is_librarys_collection(value):
            yield "items", set(value) if isinstance(value, collections.abc.Set) else list(value)

    def _is_wrapped_special_method(self, name: str, member: Any) -> bool:
        """Such as a `__call__` under `fly.func`. Those that Python generates differ by version."""
        inner: Any = _unwrapped(member) if is_special(name) and not _is_authors_function(member) else None
        return self._is_own(inner) and inner.__code__.co_filename != "<string>"

    def _of_function(self, function: Any) -> Iterator[Finding]:
        if _is_authors_function(function):
            yield from self._mentioned(vars(function))
        elif not is_library(function.__module__):  # a library's wrapper of the author's function
            if isinstance(registry := vars(function).get("registry"), Mapping):  # of `functools.singledispatch`
                yield "registry", dict(registry)
            else:
                yield from self._mentioned(vars(function))

    def _of_module(self, module: torch.nn.Module) -> Iterator[Finding]:
        """Weights are often loaded only on the host, so their contents count only where code may read them."""
        is_container = hasattr(module, "__getitem__")
        lists_tensors = bool(self._names & _LISTING_TENSORS) or self._reflects
        is_listed = is_container or lists_tensors or bool(self._names & _LISTING_MODULES)
        if is_weightless(module) and self._is_own(_unwrapped(type(module).forward)):
            yield "forward", type(module).forward
        for name, child in module.named_children():
            if is_listed or name in self._names:
                yield name, child
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if is_container or lists_tensors or name in self._read_whole:
                yield f"{name} contents", tensor
            elif name in self._names:
                yield name, (tensor.dtype, tuple(tensor.shape))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _is_authors_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and not is_library(value.__globals__.get("__name__"))


def _package(function: Any) -> str:
    return package_of(function.__globals__.get("__name__"))


def _unwrapped(member: Any) -> Any:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return inspect.unwrap(function) if isinstance(function, types.FunctionType) else None


def _is_librarys_collection(value: Any) -> bool:
    """Such as a deque. Version 1 has a mapping's items already."""
    kinds = collections.abc.Sequence, collections.abc.Set, collections.abc.ValuesView
    iterator = getattr(type(value), "__iter__", None)
    return isinstance(value, kinds) and is_library(getattr(iterator, "__module__", "builtins"))
