"""What Python's objects are made of, as far as it can be told without running any of their code."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import io
import logging
import operator
import os
import sys
import threading
import types
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch

from flydsl.frames import PACKAGE, is_compiler_module

ABSENT: Any = object()
VALUE_TYPES = (bool, int, float, complex, str, bytes, range, type(None), torch.Size, torch.dtype, torch.device)
ANNOTATING = ("__annotate__", "__annotate_func__")  # which Python 3.14 writes for a class with annotations
_CONTAINERS = (list, collections.deque, dict, set)
_STATELESS = (types.CodeType, types.FrameType, np.generic, np.dtype, np.ufunc, logging.Filterer)
_UNCHANGING = (
    *(object, threading.local, types.SimpleNamespace, types.FunctionType, types.MappingProxyType, slice),
    *(functools.partial, staticmethod, classmethod, property, operator.attrgetter, operator.itemgetter),
)
_MEMOISED = type(functools.cache(int))
# Bits of a class's flags.
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def is_library(module: object) -> bool:
    """Whether a module's code is nobody's to edit. The shipped operators count as an author's."""
    name = str(module)
    root = name.partition(".")[0]
    is_standard = root in sys.stdlib_module_names and root != "__main__"
    # An `assert` that pytest has rewritten leads to every collected test.
    return is_standard or is_compiler_module(name) or root in ("torch", "numpy", "_pytest")


def is_shipped(module: object) -> bool:
    """The operators have nothing that a user rebinds, and watching them would slow each of their launches."""
    return str(module).partition(".")[0] == PACKAGE


def is_authors_module(module: object) -> bool:
    return not is_library(module) and not is_shipped(module)


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def is_installed(function: types.FunctionType) -> bool:
    folders = str(function.__globals__.get("__file__")).split(os.sep)
    return "site-packages" in folders or "dist-packages" in folders


def is_weightless(module: torch.nn.Module) -> bool:
    """Such as an activation, which a kernel may call. A model is only read, and its `forward` leads to every weight."""
    return next(module.parameters(), None) is None


def is_special(name: object) -> bool:
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


def member_of(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def is_value(value: Any) -> bool:
    return type(value) in VALUE_TYPES or issubclass(type(value), np.generic)


def same_value(a: Any, b: Any) -> bool:
    """Whether no trace could tell them apart. Unlike `==`, it does tell 1 from 1.0, and 0.0 from -0.0."""
    return a is b or (is_value(a) and type(a) is type(b) and repr(a) == repr(b))


class Anatomy(NamedTuple):
    native: type  # the nearest class that is written in C
    slots: dict[str, Any]
    dictionary: Any  # the descriptor of `__dict__`, if there is one
    is_inert: bool
    is_opaque: bool


def is_native(kind: type) -> bool:
    has_constructor_in_c = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_constructor_in_c or bool(kind.__flags__ & _IMMUTABLE_TYPE) or not kind.__flags__ & _HEAP_TYPE


def anatomy_of(value: Any) -> Anatomy:
    kind: Any = type(value)
    return _anatomy(kind)


@functools.lru_cache(maxsize=4096)
def _anatomy(kind: type) -> Anatomy:
    native = next(base for base in kind.__mro__ if is_native(base) and base.__basicsize__ >= _native_size(kind))
    slots = {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType) and (not is_native(base) or name == "default_factory")
    }
    descriptors = (vars(base).get("__dict__") for base in kind.__mro__)
    plain_descriptors = types.GetSetDescriptorType, types.MemberDescriptorType
    dictionary = next((each for each in descriptors if isinstance(each, plain_descriptors)), None)
    is_inert = kind in VALUE_TYPES or issubclass(kind, _STATELESS) or is_compiler_module(str(kind.__module__))
    is_hashed_by_value = vars(native).get("__hash__") is not None and native is not contextvars.ContextVar
    is_plain = issubclass(kind, _CONTAINERS) or native in (*_UNCHANGING, _MEMOISED) or is_hashed_by_value
    is_opaque = issubclass(kind, torch.Tensor) or not is_plain
    return Anatomy(native, slots, dictionary, is_inert, is_opaque)


def _native_size(kind: type) -> int:
    return max(base.__basicsize__ for base in kind.__mro__ if is_native(base))


def is_inert(value: Any) -> bool:
    """Whether it neither has state that a kernel could read, nor leads to any. A log or an output stream has none."""
    if issubclass(type(value), io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
        with contextlib.suppress(ValueError):  # it is closed, or detached
            return bool(value.writable())
        return True
    return anatomy_of(value).is_inert or value is ABSENT


def is_memoised(value: Any) -> bool:
    return type(value) is _MEMOISED


def memoised_results(function: Any) -> dict[Any, Any]:
    """The table inside a function that `functools.cache` or `lru_cache` has wrapped. It is only to be read."""
    tables = [each for each in referents_of(function) if type(each) is dict]
    return tables[-1] if tables else {}


def attributes_of(value: Any) -> Any:
    """Its `__dict__` or None, without running any code of its class."""
    if issubclass(type(value), threading.local):  # each thread has its own
        return threading.local.__getattribute__(value, "__dict__")
    descriptor = anatomy_of(value).dictionary
    return None if descriptor is None else descriptor.__get__(value)


def slots_of(value: Any) -> dict[str, Any]:
    return anatomy_of(value).slots


def is_copyable(value: Any) -> bool:
    """Whether a blank object of its class becomes its like when it is given the same contents."""
    kind = type(value)
    natives: tuple[type, ...] = (
        object,
        types.SimpleNamespace,
        list,
        dict,
        collections.OrderedDict,
        collections.defaultdict,
    )
    return anatomy_of(value).native in natives and not is_inert(value) and not str(kind.__module__).startswith("torch")


def blank_like(value: Any) -> Any:
    native: Any = anatomy_of(value).native
    return native.__new__(type(value))


def referents_of(value: Any) -> list[Any]:
    attributes = attributes_of(value)
    return [each for each in gc.get_referents(value) if each is not attributes and each is not type(value)]


def fixed_parts(value: Any) -> list[Any]:
    """What an instance refers to for good, such as a tuple's items or a method's `self`."""
    kind = type(value)
    anatomy = anatomy_of(value)
    if issubclass(kind, tuple):
        return list(tuple.__iter__(value))
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return [value.__sizeof__.__self__]
        return []
    if is_memoised(value):
        table = memoised_results(value)
        is_bounded = value.cache_parameters()["maxsize"] is not None  # its table holds links, and it the results
        return [*(each for each in referents_of(value) if each is not table), *(() if is_bounded else table.values())]
    has_only_attributes = anatomy.native in (object, types.SimpleNamespace, threading.local)
    has_none = has_only_attributes or anatomy.is_opaque or issubclass(kind, _CONTAINERS)
    return [] if has_none else referents_of(value)
