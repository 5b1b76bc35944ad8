"""Notices when something that a trace may have read has changed. `flydsl.objects.reach` says what that is.

Every warm launch asks, so the test is straight-line code, written for the very places that the kernel reads.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import same_value
from flydsl.objects.holders import Entries, Fields, Holder, Items, Members, Namespace
from flydsl.objects.places import Places, Query

_MAX_UNPACKED = 16  # items of a container, up to which naming each is the faster test
_MAX_SEPARATE = 32  # containers, past which one pass over all of them is
_MAX_LOOKED_FOR = 4  # names that must stay absent, past which one test of sets is

_SCOPE = {"is_": operator.is_, "same": same_value, "joined": itertools.chain.from_iterable}


class Dependencies:
    def __init__(self, places: Places | None = None) -> None:
        self._scope: dict[str, Any] = dict(_SCOPE)
        self._tests: dict[str, str] = {}  # lines that return False if something changed, and what that is
        self.tensors: list[torch.Tensor] = []  # that the code can reach
        if places:
            self.tensors = [each for each in places.objects.values() if issubclass(type(each), torch.Tensor)]
            self._watch(places)
        self.unchanged = self._define(self._tests)

    @staticmethod
    def of_all(parts: Iterable[Dependencies]) -> Dependencies:
        whole = Dependencies()
        for part in parts:
            whole._scope |= part._scope
            whole._tests |= part._tests
        whole.unchanged = whole._define(whole._tests)
        return whole

    def changed(self) -> str:
        return next((f"`{name}`" for test, name in self._tests.items() if not self._define([test])()), "a global")

    def _define(self, tests: Iterable[str]) -> Callable[[], bool]:
        lines = "".join(f"\n  {line}" for test in [*tests, "return True"] for line in test.splitlines())
        defined: dict[str, Callable[[], bool]] = {}
        exec(f"def unchanged():\n try:{lines}\n except Exception:\n  return False", self._scope, defined)
        return defined["unchanged"]

    def _name(self, value: Any) -> str:
        self._scope[f"o{id(value)}"] = value
        return f"o{id(value)}"

    def _require(self, condition: str, name: str, first: str = "") -> None:
        self._tests[f"{first}\nif not ({condition}): return False"] = name

    def _is_still(self, expression: str, value: Any) -> str:
        """An equal number is as good as the same one."""
        if anatomy.is_value(value) and value is not None:
            return f"((now := {expression}) is {self._name(value)} or same(now, {self._name(value)}))"
        return f"{expression} is {self._name(value)}"

    def _watch(self, places: Places) -> None:
        containers = [holder for holder in places.holders if isinstance(holder, Items | Members | Entries)]
        if len(containers) > _MAX_SEPARATE:
            self._watch_together([view for holder in containers for view in _views(holder)], containers[0].name)
        for holder in places.holders:
            if isinstance(holder, Namespace):
                self._watch_namespace(holder)
            elif isinstance(holder, Fields):
                self._watch_fields(holder)
            elif isinstance(holder, holders.Opaque):
                self._require(f"{self._name(holder)}.read().is_same({self._name(holder.read())})", holder.name)
            elif len(containers) <= _MAX_SEPARATE:
                self._watch_container(holder)
        for query in places.queries.values():
            self._watch_query(query)

    def _watch_namespace(self, holder: Namespace) -> None:
        table = self._name(holder.table)
        present = holder.read().as_dict()
        for key, value in present.items():
            self._require(self._is_still(f"{table}[{key!r}]", value), holder.name_of(key))
        absent = frozenset(holder.only or ()).difference(present)
        if len(absent) > _MAX_LOOKED_FOR:
            self._require(f"{self._name(holder.table.keys())}.isdisjoint({self._name(absent)})", holder.name)
        else:
            for key in sorted(absent):
                self._require(f"{key!r} not in {table}", holder.name_of(key))

    def _watch_fields(self, holder: Fields) -> None:
        owner = self._name(holder.owner)
        present = holder.read().as_dict()
        for key in holder.descriptors:
            if key in present:
                expression = f"type({owner})" if key == "__class__" else f"{owner}.{key}"
                self._require(self._is_still(expression, present[key]), holder.name_of(key))
            else:
                self._require(f"{key!r} not in {self._name(holder)}.read().keys", holder.name_of(key))

    def _watch_container(self, holder: Holder) -> None:
        for view in _views(holder):
            items = list(view)
            if 0 < len(items) <= _MAX_UNPACKED:
                unpack = f"{''.join(f'item{index}, ' for index in range(len(items)))}= {self._name(view)}"
                tests = (self._is_still(f"item{index}", item) for index, item in enumerate(items))
                self._require(" and ".join(tests), holder.name, unpack)
            else:
                are_same = f" and all(map(is_, {self._name(view)}, {self._name(items)}))" if items else ""
                self._require(f"len({self._name(view)}) == {len(items)}{are_same}", holder.name)

    def _watch_together(self, views: Sequence[Any], name: str) -> None:
        lengths = list(map(len, views))
        items = list(itertools.chain.from_iterable(views))
        self._require(f"list(map(len, {self._name(views)})) == {self._name(lengths)}", name)
        self._require(f"all(map(is_, joined({self._name(views)}), {self._name(items)}))", name)

    def _watch_query(self, query: Query) -> None:
        arguments = [self._name(argument) for argument in query.arguments]
        if query.function is operator.getitem:
            expression = "{}[{}]".format(*arguments)
        else:
            expression = f"{self._name(query.function)}({', '.join(arguments)})"
        self._require(self._is_still(expression, query.answer), query.name)


def _views(holder: Holder) -> list[Any]:
    """What to iterate over, to meet all that a container holds."""
    if not isinstance(holder, Entries):
        return [holder.owner]
    base: Any = collections.OrderedDict if isinstance(holder.owner, collections.OrderedDict) else dict
    return [base.keys(holder.owner), base.values(holder.owner)]
