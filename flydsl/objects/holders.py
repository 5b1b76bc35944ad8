"""Python's objects as state: the parts of each that can change, and those that cannot.

A *holder* is one part that can change, such as a list's items or an instance's attributes. An object that is written in
C and is no plain container still has one, which says whether it has changed: so no kind of state goes unseen.
"""

from __future__ import annotations

import collections
import contextvars
import ctypes
import functools
import io
import operator
import threading
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from flydsl.objects.anatomy import ABSENT, VALUE_TYPES, anatomy_of, attributes_of, referents_of, slots_of

_MAX_COMPARED_BYTES = 64 << 10  # of a torch tensor. A larger one goes by its count of writes


class Contents(NamedTuple):
    keys: Sequence[Any]
    values: list[Any]

    @staticmethod
    def of(items: Mapping[Any, Any]) -> Contents:
        return Contents(list(items), list(items.values()))

    def as_dict(self) -> dict[Any, Any]:
        return dict(zip(self.keys, self.values))

    def is_same(self, other: Contents) -> bool:
        return self.keys == other.keys and all(map(operator.is_, self.values, other.values))


@dataclass(eq=False)
class Holder:
    owner: Any
    name: str  # an expression that leads to the owner, for messages

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    @property
    def is_iterator(self) -> bool:
        return hasattr(type(self.owner), "__next__") and not isinstance(self.owner, io.IOBase)

    def name_of(self, key: Any) -> str:
        return f"{self.name}[{key!r}]" if type(key) in VALUE_TYPES else f"{self.name}[…]"


class Items(Holder):
    """Of a list or a deque."""

    @property
    def _base(self) -> Any:
        return list if isinstance(self.owner, list) else collections.deque

    def read(self) -> Contents:
        values = list(self._base.__iter__(self.owner))
        return Contents(range(len(values)), values)

    def write(self, contents: Contents) -> None:
        if self._base.__len__(self.owner) == len(contents.values):  # so that a loop over it may go on
            for index, value in enumerate(contents.values):
                self._base.__setitem__(self.owner, index, value)
        else:
            self._base.clear(self.owner)
            self._base.extend(self.owner, contents.values)


class Members(Holder):
    """Of a set."""

    def read(self) -> Contents:
        members = list(set.__iter__(self.owner))
        return Contents(members, members.copy())

    def write(self, contents: Contents) -> None:
        set.clear(self.owner)
        set.update(self.owner, contents.keys)


class Entries(Holder):
    """Of a dict."""

    @property
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict

    def read(self) -> Contents:
        keys = list(self._base.keys(self.owner))
        return Contents(keys, [dict.get(self.owner, key) for key in keys])

    def write(self, contents: Contents) -> None:
        if list(self._base.keys(self.owner)) != contents.keys:
            self._base.clear(self.owner)
        for key, value in zip(contents.keys, contents.values):
            self._base.__setitem__(self.owner, key, value)


@dataclass(eq=False)
class Namespace(Holder):
    """The attributes of an instance or a class, or a module's globals: all of them, or `only` some."""

    table: Any
    only: set[str] | None = None

    def read(self) -> Contents:
        keys = [key for key in list(self.table) if self.only is None or key in self.only]
        return Contents(keys, [self.table.get(key) for key in keys])

    def write(self, contents: Contents) -> None:
        is_class = isinstance(self.table, types.MappingProxyType)
        put = functools.partial(type.__setattr__, self.owner) if is_class else self.table.__setitem__
        remove = functools.partial(type.__delattr__, self.owner) if is_class else self.table.__delitem__
        for key in set(self.read().keys) - set(contents.keys):
            remove(key)
        for key, value in zip(contents.keys, contents.values):
            if self.table.get(key, ABSENT) is not value:
                put(key, value)

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}".removeprefix(".")


@dataclass(eq=False)
class Fields(Holder):
    """What lies in the object itself, behind descriptors: its slots, its class, or a closure's variable."""

    descriptors: dict[str, Any]

    def read(self) -> Contents:
        found = {}
        for key, descriptor in self.descriptors.items():
            try:
                found[key] = descriptor.__get__(self.owner)
            except (AttributeError, ValueError):  # it has no value yet
                continue
        return Contents.of(found)

    def write(self, contents: Contents) -> None:
        old = self.read().as_dict()
        for key in old.keys() - set(contents.keys):
            self.descriptors[key].__delete__(self.owner)
        for key, value in zip(contents.keys, contents.values):
            if old.get(key, ABSENT) is not value:
                self.descriptors[key].__set__(self.owner, value)

    def name_of(self, key: Any) -> str:
        return self.name if isinstance(self.owner, types.CellType) else f"{self.name}.{key}"


class Opaque(Holder):
    """The state of an iterator, an array, a generator of random numbers and the like. It cannot be put back."""

    def read(self) -> Contents:
        owner = self.owner
        if isinstance(owner, torch.Tensor):
            return Contents(_tensor_state(owner), [])
        if isinstance(owner, np.ndarray):
            objects = list(owner.flat) if owner.dtype == object else []
            return Contents((owner.shape, owner.dtype, owner.tobytes()), objects)
        if isinstance(owner, contextvars.ContextVar):
            return Contents((), [owner.get(ABSENT), *referents_of(owner)])
        return Contents((*_outside_state(owner), _own_bytes(owner)), referents_of(owner))

    def write(self, contents: Contents) -> None:
        pass

    def name_of(self, key: Any) -> str:
        return self.name


def _tensor_state(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Writes through `.data` or NumPy are not counted, so the contents are compared where that is cheap."""
    writes = None if tensor.is_inference() else tensor._version
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return (writes,)
    data = b""
    if tensor.is_cpu and 0 < tensor.nbytes <= _MAX_COMPARED_BYTES and tensor.data_ptr():
        dense = tensor.contiguous()
        data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
    return writes, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, data


def _outside_state(value: Any) -> tuple[Any, ...]:
    """What an object keeps outside its own structure."""
    if isinstance(value, types.GeneratorType):
        return (value.gi_frame and value.gi_frame.f_lasti,)
    if isinstance(value, torch.Generator):
        return (value.get_state().numpy().tobytes(),)
    if isinstance(value, io.StringIO | io.BytesIO):
        return () if value.closed else (value.getvalue(),)
    try:
        return (memoryview(value).tobytes(),)
    except (TypeError, ValueError):
        return ()


def _own_bytes(value: Any) -> bytes:
    """Its C structure, after the count of references and the class. An iterator has its position there."""
    native = anatomy_of(value).native
    return ctypes.string_at(id(value), native.__basicsize__)[object.__basicsize__ :]


def variable(cell: types.CellType, name: str) -> Fields:
    return Fields(cell, name, {"cell_contents": vars(types.CellType)["cell_contents"]})


def class_of(value: Any, name: str) -> Fields:
    return Fields(value, name, {"__class__": vars(object)["__class__"]})


def identity_of(value: Any, name: str) -> Fields:
    """An instance's class and its `__dict__`, either of which may be replaced."""
    dictionary = None if issubclass(type(value), threading.local) else anatomy_of(value).dictionary
    descriptors = {"__class__": vars(object)["__class__"], "__dict__": dictionary}
    return Fields(value, name, {key: each for key, each in descriptors.items() if each is not None})


def container_of(value: Any, name: str) -> Holder | None:
    """Whatever it holds besides its attributes."""
    kind = type(value)
    if issubclass(kind, list | collections.deque):
        return Items(value, name)
    if issubclass(kind, dict):
        return Entries(value, name)
    if issubclass(kind, set):
        return Members(value, name)
    return Opaque(value, name) if anatomy_of(value).is_opaque else None


def holders_of(value: Any, name: str) -> list[Holder]:
    """Of an instance, with every attribute."""
    found = [container] if (container := container_of(value, name)) else []
    if (attributes := attributes_of(value)) is not None:
        found.append(Namespace(value, name, attributes))
    if slots := slots_of(value):
        found.append(Fields(value, name, slots))
    return found
