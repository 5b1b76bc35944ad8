"""All the Python state that a run-time branch or loop can change: its own variables, and whatever they lead to.

A rewritten body is a nested function, so its closure's cells are exactly the variables that it mentions. What existed
before the trace is the *host's*, and `reach` has found it already. What the kernel has made since is found here.
"""

from __future__ import annotations

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl import frames
from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import is_inert, is_library, is_shipped
from flydsl.objects.holders import Contents, Holder, Namespace, Opaque
from flydsl.objects.places import Places

Place = str | tuple[Holder, Any]  # one of the body's variables, or a key of a holder
Named = tuple[Any, str]  # an object, and an expression that leads to it


class Missing(enum.Enum):
    UNBOUND = "no value"
    IGNORED = "any value will do, as nothing reads it on this path"


def name_of(place: Place) -> str:
    return place if isinstance(place, str) else place[0].name_of(place[1])


@dataclass
class Snapshot:
    variables: dict[str, Any] = field(default_factory=dict)
    contents: dict[Holder, Contents] = field(default_factory=dict)

    def __getitem__(self, place: Place) -> Any:
        if isinstance(place, str):
            return self.variables[place]
        holder, key = place
        contents = self.contents[holder]
        return contents.values[contents.keys.index(key)]


def read_all(among: Iterable[Holder]) -> dict[Holder, Contents]:
    return {holder: holder.read() for holder in among}


def write_all(contents: Mapping[Holder, Contents]) -> None:
    for holder, wanted in contents.items():
        if not isinstance(holder, Opaque) and not holder.read().is_same(wanted):
            holder.write(wanted)


class Host:
    """What a kernel can read of the objects that were there before its trace, and what they held then."""

    def __init__(self, places: Places) -> None:
        self.objects = places.objects
        self.initial = read_all(places.holders)
        self.is_changed_under_control_flow = False
        self.carries = True  # whether its numbers may become run-time values
        self.by_owner: dict[int, list[Holder]] = {}
        for holder in self.initial:
            self.by_owner.setdefault(id(holder.owner), []).append(holder)

    def additions(self) -> Iterator[Named]:
        """What the kernel has put into them so far."""
        for holder, initial in self.initial.items():
            if not (now := holder.read()).is_same(initial):
                yield from ((value, holder.name_of(key)) for key, value in zip(now.keys, now.values))


class Walk:
    """The objects that some others lead to, short of the host's."""

    def __init__(self, host: Host) -> None:
        self.objects: dict[int, Any] = {}
        self.by_owner: dict[int, list[Holder]] = {}
        self._host = host

    def add(self, roots: Iterable[Named], only_data: bool = False) -> Walk:
        """With `only_data`, it passes through nothing but tuples, lists, dicts and plain instances."""
        pending = list(roots)
        while pending:
            value, name = pending.pop()
            if id(value) in self.objects or id(value) in self._host.objects or is_inert(value):
                continue
            if only_data and not isinstance(value, tuple) and not anatomy.is_copyable(value):
                continue
            self.objects[id(value)] = value
            found, parts = _inside(value, name)
            self.by_owner[id(value)] = found
            pending += parts
            for holder in found:
                pending += _named_contents(holder)
        return self

    def beyond(self) -> list[Named]:
        """Everything that the objects so far refer to."""
        named = (each for found in self.by_owner.values() for holder in found for each in _named_contents(holder))
        return [*named, *(each for value in self.objects.values() for each in _inside(value, _A_VALUE)[1])]


_A_VALUE = "a value"


def _named_contents(holder: Holder) -> list[Named]:
    contents = holder.read()
    keys = contents.keys if isinstance(holder, holders.Entries) else ()
    names = map(holder.name_of, contents.keys) if len(contents.keys) == len(contents.values) else None
    values = zip(contents.values, names) if names else ((value, holder.name) for value in contents.values)
    return [*((key, holder.name) for key in keys), *values]


def _inside(value: Any, name: str) -> tuple[list[Holder], list[Named]]:
    """An object's holders, and what else it refers to. A function's globals are the host's."""
    kind = type(value)
    if kind is types.CellType:
        return [holders.variable(value, name)], []
    if kind is types.FunctionType:
        cells = zip(value.__closure__ or (), value.__code__.co_freevars)
        defaults = (value.__defaults__, name), (value.__kwdefaults__, name)
        return [Namespace(value, name, vars(value))], [*cells, *defaults]
    if issubclass(kind, types.ModuleType):
        return [], []
    if issubclass(kind, type):
        if anatomy.is_native(value) or is_library(value.__module__) or is_shipped(value.__module__):
            return [], []
        return [Namespace(value, value.__name__, vars(value))], [(base, name) for base in value.__bases__]
    found = holders.holders_of(value, name)
    if not anatomy.is_native(kind):
        found.append(holders.class_of(value, name))
    return found, [(part, name) for part in anatomy.fixed_parts(value)]


def variables_of(function: Callable[..., Any]) -> dict[str, types.CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell for name, cell in cells if name != "_fly"}


class State:
    def __init__(self, host: Host, *bodies: Callable[..., Any], roots: Iterable[Named] = ()) -> None:
        self.host = host
        self.cells = {name: cell for body in bodies for name, cell in variables_of(body).items()}
        named = [(self[name], name) for name in self.cells]
        self._walk = Walk(host)
        self._walk.objects |= {id(cell): cell for cell in self.cells.values()}
        self._walk.add(named, only_data=True)
        # A loop carries the tiles among these from the start. Others cost it another trace, if they do change.
        self.data = [holder for found in self._walk.by_owner.values() for holder in found]
        self._walk.add([*roots, *host.additions(), *self._walk.beyond(), *named])
        own = {id(cell) for cell in self.cells.values()}
        self.holders = [holder for found in self._walk.by_owner.values() for holder in found]
        self.holders += [holder for holder in host.initial if id(holder.owner) not in own]

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            return Missing.UNBOUND

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, Missing):
            with contextlib.suppress(ValueError):
                del self.cells[name].cell_contents
        else:
            self.cells[name].cell_contents = value

    def has(self, value: Any) -> bool:
        """Whether an object was there before the branch or loop."""
        return id(value) in self._walk.objects or id(value) in self.host.objects

    def holders_of(self, value: Any) -> list[Holder]:
        return self._walk.by_owner.get(id(value)) or self.host.by_owner.get(id(value), [])

    def hosts_place(self, place: Place) -> tuple[Holder, Any] | None:
        """The same place as the host knows it, if it is one of the host's."""
        if isinstance(place, tuple):
            return place if place[0] in self.host.initial else None
        found = self.host.by_owner.get(id(self.cells.get(place)))
        return (found[0], "cell_contents") if found else None

    def save(self) -> Snapshot:
        return Snapshot({name: self[name] for name in self.cells}, read_all(self.holders))

    def restore(self, snapshot: Snapshot) -> None:
        for name in self.cells:
            self[name] = snapshot.variables[name]
        write_all(snapshot.contents)

    def assign(self, values: Mapping[Place, Any]) -> None:
        changes: dict[Holder, dict[Any, Any]] = {}
        for place, value in values.items():
            if isinstance(place, tuple):
                changes.setdefault(place[0], {})[place[1]] = value
            elif place in self.cells:
                self[place] = value
        for holder, items in changes.items():
            holder.write(Contents.of(holder.read().as_dict() | items))

    def variables_leading_to(self, value: Any) -> list[str]:
        return [name for name in self.cells if id(value) in Walk(self.host).add([(self[name], name)]).objects]


def still_in_use(host: Host, others: Iterable[Any]) -> dict[int, Any]:
    """Every object that the author's running functions, or these others, could still read, short of the host's."""
    roots = [*host.additions(), *((value, _A_VALUE) for value in others)]
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and not frames.is_outermost(frame):
        if frames.is_authors(frame):
            roots += [(value, name) for name, value in frame.f_locals.items()]
        frame = frame.f_back
    return Walk(host).add(roots).objects
