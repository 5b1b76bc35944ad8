"""Tells whether a kernel is still the one that was bundled, without tracing it.

The cache hashes the traced IR, which changes with the compiler. A fingerprint hashes only what is the author's: the
kernel's code, and every helper and value that it can reach. Bundles store what this module and `syntax` spell, so a
change to that is a new version of the format. Version 2 spells more than version 1 did, and the same where there is
no more.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from flydsl.dtypes import DType
from flydsl.frames import PACKAGE, is_compiler_module
from flydsl.objects.anatomy import ANNOTATING, is_library, is_special
from flydsl.runtime.bundles.indirect import Indirect
from flydsl.runtime.bundles.syntax import syntax_of

VERSION = 2  # of the bundles' format

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, range, slice, DType, torch.dtype, np.dtype)


def name_of(function: Callable[..., Any]) -> str:
    """The same whether its file is imported or run, and wherever the file's package is."""
    module = str(function.__module__)
    is_script = module in ("__main__", "__mp_main__")
    stem = Path(function.__code__.co_filename).stem if is_script else module.rpartition(".")[2]
    return f"{stem}.{function.__qualname__}"


def _named(value: Any) -> str:
    """The package is spelled alike under both its import names, so that a bundle serves either."""
    name = str(getattr(value, "__name__", type(value).__name__))
    root, dot, rest = name.partition(".")
    return f"<flydsl{dot}{rest}>" if root == PACKAGE else f"<{name}>"


def spell(
    value: Any,
    other: Callable[[Any], str] = _named,
    within: tuple[int, ...] = (),
    notice: Callable[[Any], None] | None = None,
) -> str:
    """Data as text. `other` spells code, classes and objects. `notice` is shown every value."""
    if id(value) in within:
        return "..."
    if notice:
        notice(value)
    inner = functools.partial(spell, other=other, within=(*within, id(value)), notice=notice)
    if isinstance(value, enum.Enum):
        return f"{other(type(value))}.{value.name}={inner(value.value)}"
    if isinstance(value, np.generic):
        return f"{value.dtype}({value.item()!a})"
    if isinstance(value, _PLAIN):
        return ascii(value)
    if isinstance(value, tuple | list | set | frozenset | dict):
        members = value.items() if isinstance(value, dict) else value
        if notice and isinstance(value, set | frozenset):  # they are numbered as they come, and each process differs
            members = sorted(value, key=spell)
        items = [*map(inner, members)]
        kind = "" if type(value) is tuple else other(type(value))
        return f"{kind}({', '.join(sorted(items) if isinstance(value, set | frozenset) else items)})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (f"{field.name}={inner(getattr(value, field.name, None))}" for field in dataclasses.fields(value))
        return f"{other(value)}({', '.join(fields)})"
    return other(value)


def fingerprint(roots: Iterable[Any], version: int = VERSION) -> str:
    return hashlib.sha256("\n".join(_Walk(roots, version).lines).encode()).hexdigest()


class _Walk:
    """Numbers each function, class and object as it is reached, and gives it lines of its own."""

    def __init__(self, roots: Iterable[Any], version: int) -> None:
        self._indirect = Indirect() if version > 1 else None
        self._numbers: dict[int, int] = {}
        self._objects: list[Any] = []
        self._attributes: set[str] = set()  # every name that the functions mention
        self._namespaces: dict[int, dict[str, Any]] = {}  # which count for just those names
        self.lines = [self._spell(tuple(roots))]
        visited = 0
        while True:
            while visited < len(self._objects):
                self.lines.append(f"#{visited} {self._spell(self._parts(visited, self._objects[visited]))}")
                visited += 1
            for number, namespace in self._namespaces.items():
                for name in sorted(self._attributes & namespace.keys()):
                    self.lines.append(f"#{number}.{name} {self._spell(namespace.pop(name))}")
            if visited == len(self._objects) and not self._add_indirect():
                break

    def _add_indirect(self) -> bool:
        """Whether there was any. It comes after all that version 1 spells."""
        if self._indirect is None:
            return False
        found = self._indirect.more(self._objects, self._namespaces, self._attributes)
        self.lines += [f"{label} {self._spell(value)}" for label, value in found]
        return bool(found)

    def _spell(self, value: Any) -> str:
        return spell(value, self._refer, notice=self._indirect.notice if self._indirect else None)

    def _refer(self, value: Any) -> str:
        if isinstance(value, types.ModuleType | type) and is_library(getattr(value, "__module__", value.__name__)):
            return _named(value)
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._objects)
            self._objects.append(value)
        return f"#{self._numbers[id(value)]}"

    def _parts(self, number: int, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property | functools.cached_property):
            return value.fget if isinstance(value, property) else value.func
        if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
            return value.__wrapped__
        if isinstance(value, np.ndarray | torch.Tensor):
            return str(value.dtype), tuple(value.shape), _contents(value)
        if isinstance(value, type):
            return self._class(number, value)
        if isinstance(value, types.ModuleType):
            self._namespaces[number] = {name: item for name, item in vars(value).items() if not is_special(name)}
            return "module"
        if is_compiler_module(type(value).__module__) or inspect.isroutine(value):
            return _named(value)
        return self._instance(number, value)

    def _function(self, function: types.FunctionType) -> Any:
        wrapped = getattr(function, "__wrapped__", None)
        if is_library(function.__globals__.get("__name__")):
            return function.__name__, None if is_library(function.__module__) else wrapped
        syntax = syntax_of(function.__code__)
        self._attributes |= syntax.attributes
        read = {name: function.__globals__[name] for name in syntax.globals if name in function.__globals__}
        enclosed = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            try:
                enclosed[name] = cell.cell_contents
            except ValueError:  # not assigned yet, so a trace could not read it
                continue
        return syntax.text, read, enclosed, function.__defaults__, function.__kwdefaults__, wrapped

    def _class(self, number: int, kind: type) -> Any:
        """Python calls special methods without their being named. Those that it generates differ by version."""
        members = vars(kind)
        is_data = dataclasses.is_dataclass(kind)
        self._namespaces[number] = {
            name: member
            for name, member in members.items()
            if not is_special(name) and (isinstance(member, property) or not inspect.isdatadescriptor(member))
        }
        special = {
            name: member
            for name, member in sorted(members.items())
            if is_special(name)
            and isinstance(member, types.FunctionType)
            and not is_library(member.__globals__.get("__name__"))
            and not (self._indirect and name in ANNOTATING)
            and not (is_data and member.__code__.co_filename == "<string>")
        }
        fields = [
            (field.name, *(each for each in (field.default, field.default_factory) if each is not dataclasses.MISSING))
            for field in (dataclasses.fields(kind) if is_data else ())
        ]
        named_tuple = members.get("_fields"), members.get("_field_defaults")
        return kind.__name__, kind.__bases__, special, fields, named_tuple

    def _instance(self, number: int, value: Any) -> Any:
        kind = type(value)
        slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if not is_special(name)]
        state = {**{name: getattr(value, name, None) for name in slots}, **getattr(value, "__dict__", {})}
        self._namespaces[number] = {
            name: item
            for name, item in state.items()
            if not isinstance(getattr(kind, name, None), functools.cached_property)  # which a trace may have filled
        }
        if isinstance(value, Mapping):
            return kind, dict(value)
        is_opaque = is_library(kind.__module__) and not hasattr(value, "__dict__") and " at 0x" not in repr(value)
        return kind, repr(value) if is_opaque else None  # such as a Fraction


def _contents(array: Any) -> str | None:
    if isinstance(array, torch.Tensor):
        if array.is_meta:
            return None
        array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return hashlib.sha256(array.tobytes()).hexdigest()
