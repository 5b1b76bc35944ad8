"""What a search for a kernel's state has found so far. `reach` explains the search."""

from __future__ import annotations

import collections
import io
import types
from collections.abc import Collection
from typing import Any

from flydsl.objects.anatomy import is_inert, is_library, is_shipped, package_of
from flydsl.objects.bytecode import names_in, reads_of
from flydsl.objects.places import Places

END: Any = object()  # of a chain, where nothing is exposed
LOGS = (list, set, collections.deque, io.StringIO, io.BytesIO)  # which are no state while they are only appended to


class Findings:
    def __init__(self, frameworks: Collection[str]) -> None:
        self.frameworks = frameworks
        self.places = Places()
        self.names: set[str] = set()  # of the attributes that reachable code may read, on any object
        self.appended: set[str] = set()  # of those that it only appends to
        self.reflects = False
        self.pending: list[tuple[Any, str]] = []  # exposed, and yet to be visited
        self.namespaces: dict[int, tuple[Any, str, set[str]]] = {}  # exposed, each with the names done so far
        self.logs: dict[int, tuple[Any, str]] = {}  # so far only appended to
        self._exposed: set[int] = set()

    def is_library(self, module: object) -> bool:
        return is_library(module) or package_of(module) in self.frameworks

    def is_authors(self, module: object) -> bool:
        return not self.is_library(module) and not is_shipped(module)

    def expose(self, value: Any, name: str) -> None:
        if type(value) is str and "{" in value:
            self.names.update(names_in(value))
        if id(value) not in self._exposed and value is not END and not is_inert(value):
            self._exposed.add(id(value))
            self.places.meet(value)
            self.pending.append((value, name))

    def mention_reads_of(self, member: Any) -> None:
        """A library's method cannot change, but it reads attributes that can."""
        function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        if isinstance(function, types.FunctionType):
            self.names |= reads_of(function.__code__).names
