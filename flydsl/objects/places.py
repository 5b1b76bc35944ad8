"""The places that a kernel can read, among the objects that exist before it is traced. `reach` finds them."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import ABSENT, is_authors_module
from flydsl.objects.holders import Fields, Holder, Namespace

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")  # where `torch.nn.Module` keeps attributes


class Query(NamedTuple):
    """A read that is made again to see if it still gives the same: an item, or an attribute behind a hook."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    answer: Any
    name: str


class Places:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}  # all that lie on the way to them
        self.queries: dict[tuple[Any, ...], Query] = {}
        self._holders: dict[tuple[int, str], Holder] = {}

    @property
    def holders(self) -> list[Holder]:
        return list(self._holders.values())

    def meet(self, *values: Any) -> None:
        self.objects |= {id(value): value for value in values}

    def add(self, holder: Holder, part: str) -> Holder:
        """Unless it has that part of the holder's owner already."""
        return self._holders.setdefault((id(holder.owner), part), holder)

    def ask(self, query: Query) -> None:
        self.queries[query.function, *map(id, query.arguments)] = query

    def entry(self, owner: Any, table: Any, key: str, name: str) -> Any:
        identity = id(owner if isinstance(table, types.MappingProxyType) else table)
        holder = self._holders.setdefault((identity, "names"), Namespace(owner, name, table, set()))
        assert isinstance(holder, Namespace) and holder.only is not None
        holder.only.add(key)
        return table.get(key, ABSENT)

    def slot(self, owner: Any, attribute: str, name: str) -> Any:
        holder = self._holders.setdefault((id(owner), "slots"), Fields(owner, name, {}))
        assert isinstance(holder, Fields)
        holder.descriptors[attribute] = anatomy.slots_of(owner)[attribute]
        return holder.read().as_dict().get(attribute, ABSENT)

    def tables(self, owner: Any, name: str) -> list[Any]:
        """Where an instance or a module keeps its own attributes."""
        if type(owner) is dict:  # a function's globals, or `sys.modules`
            return [owner]
        attributes = anatomy.attributes_of(owner)
        if not anatomy.is_native(type(owner)) and not isinstance(owner, types.ModuleType):
            self._holders.setdefault((id(owner), "identity"), holders.identity_of(owner, name))
        if attributes is None:
            return []
        further = _MODULE_TABLES if isinstance(owner, torch.nn.Module) else ()
        found = [self.entry(owner, attributes, each, name) for each in further]
        return [attributes, *(table for table in found if isinstance(table, dict))]

    def look_up(self, owner: Any, attribute: str, name: str) -> tuple[Any, Any]:
        """The owner's own value, and its class's."""
        is_class = issubclass(type(owner), type)
        tables = [] if is_class or type(owner) is dict else self.tables(owner, name)
        owns = [self.entry(owner, table, attribute, name) for table in tables]
        own = next((each for each in owns if each is not ABSENT), ABSENT)
        for base in (owner if is_class else type(owner)).__mro__:
            if is_authors_module(base.__module__):
                self.entry(base, vars(base), attribute, base.__name__)
            if attribute in vars(base):
                return own, vars(base)[attribute]
        return own, ABSENT
