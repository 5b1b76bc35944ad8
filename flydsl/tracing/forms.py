"""How two values, from the two sides of a branch or the two ends of an iteration, become one.

Their *form* says which parts are run-time values, and which stay Python's. A list, dict or instance that differs
between the two is replaced by a copy, which `aliases` watches.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl import dtypes
from flydsl.builtins.operands import common_dtype, is_literal, natural_dtype
from flydsl.builtins.shapes import full
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Block, Value, builder
from flydsl.layouts import Shape
from flydsl.objects import anatomy, holders
from flydsl.objects.anatomy import same_value
from flydsl.objects.holders import Contents, Holder
from flydsl.tile import Tile
from flydsl.tracing.aliases import Spoilt
from flydsl.tracing.state import Missing, Place, Snapshot, State

Parts = dict[tuple[int, Any], Any]  # of an object: by the number of its holder, and the key there


class Mismatch(Exception):
    """Two values cannot be one. The argument describes them."""


@dataclass
class Carried:
    """One run-time value."""

    dtype: DType
    shape: Shape
    is_number: bool = False  # on some path it is one of Python's


@dataclass(eq=False)
class Kept:
    value: Any


@dataclass(eq=False)
class Group:
    """A tuple or an object, part by part."""

    name: str
    sources: tuple[Any, Any]
    parts: dict[tuple[int, Any], Form] = field(default_factory=dict)
    other_order: list[tuple[int, Any]] | None = None  # of the second source's keys, where that differs
    in_place: bool = False  # it has one source, which no other path can see, so that is filled and not copied

    @property
    def is_copy(self) -> bool:
        return not self.in_place and not isinstance(self.sources[0], tuple)


Form = Carried | Kept | Group
Forms = dict[Place, Form]


@dataclass
class Side:
    """The state at the end of one path."""

    state: State
    snapshot: Snapshot
    block: Block | None = None  # of that path, if it has been left
    copies: dict[int, Parts] = field(default_factory=dict)  # what the copies at the head of a loop held

    def can_see(self, value: Any) -> bool:
        return not isinstance(value, Tile) or value._value.block in (self.block, *builder.current().blocks)

    def parts(self, value: Any) -> Parts | None:
        """An object that the state does not list was made on this path, and nothing has changed it since."""
        if id(value) in self.copies:
            return self.copies[id(value)]
        if not has_parts(value):
            return None
        found = parts_of(value)
        kinds = [type(holder) for holder in holders.holders_of(value, "")]
        for holder in self.state.holders_of(value):
            if type(holder) in kinds and not is_identity(holder):
                number = kinds.index(type(holder))
                now = {(number, key) for key in holder.read().keys}
                then = {(number, key): item for key, item in self.snapshot.contents[holder].as_dict().items()}
                found = {key: item for key, item in found.items() if key not in now} | then
        return found


def is_identity(holder: Holder) -> bool:
    return isinstance(holder, holders.Fields) and "__class__" in holder.descriptors


def has_parts(value: Any) -> bool:
    """A bare `object()` has nothing but its identity, and a tuple's attributes would be lost: neither has a copy."""
    if isinstance(value, tuple):
        return not anatomy.attributes_of(value)
    return anatomy.is_copyable(value) and type(value) is not object


def parts_of(value: Any) -> Parts:
    if isinstance(value, tuple):
        return {(0, index): item for index, item in enumerate(value)}
    contents = (holder.read().as_dict() for holder in holders.holders_of(value, ""))
    return {(number, key): item for number, items in enumerate(contents) for key, item in items.items()}


class Join:
    def __init__(self, first: Side, second: Side) -> None:
        self.first = first
        self.second = second
        self._groups: dict[tuple[int, int], Form] = {}  # one pair of objects stays one object
        self._open: set[tuple[int, int]] = set()  # pairs whose parts are being joined

    def form(self, a: Any, b: Any, name: str, carry_all: bool = False) -> Form:
        """`carry_all` carries even the tiles that are the same on both sides."""
        if isinstance(a, Spoilt) or isinstance(b, Spoilt):
            return Kept(a if isinstance(a, Spoilt) else b)
        if a is Missing.IGNORED or b is Missing.IGNORED:
            value, side = (b, self.second) if a is Missing.IGNORED else (a, self.first)
            return self._one_sided(value, side, name)
        if isinstance(a, Tile) or isinstance(b, Tile):
            is_visible = self.first.can_see(a) and self.second.can_see(b)
            if a is b and not (carry_all and is_visible):
                return Kept(a)
            if not is_visible:
                raise Mismatch("a value that was made inside an earlier run-time `if` or loop, and another")
            return _unify(a, b)
        if a is b and id(a) not in self.first.copies and not (carry_all and isinstance(a, tuple) and has_parts(a)):
            return Kept(a)  # if it changes, that is in its own holders
        if same_value(a, b) and a is not b:
            return Kept(a)
        left = self.first.parts(a)
        right = self.second.parts(b)
        return _unify(a, b) if left is None or right is None else self._group(a, b, name, carry_all)

    def _group(self, a: Any, b: Any, name: str, carry_all: bool) -> Form:
        if (id(a), id(b)) in self._groups:
            return self._groups[id(a), id(b)]
        left = self.first.parts(a) or {}
        right = self.second.parts(b) or {}
        if type(a) is not type(b) or left.keys() != right.keys():
            raise Mismatch(f"a {type(a).__name__} of {len(left)} and a {type(b).__name__} of {len(right)}")
        group = Group(name, (a, b), other_order=None if list(left) == list(right) else list(right))
        if (id(a), id(b)) in self._open:
            raise Mismatch(f"a {type(a).__name__} that leads back to itself and another")
        self._open.add((id(a), id(b)))
        try:
            for key in left:
                group.parts[key] = self.form(left[key], right[key], f"{name}[{key[1]!r}]", carry_all)
        finally:
            self._open.remove((id(a), id(b)))
        is_constant = isinstance(a, tuple) and all(isinstance(part, Kept) for part in group.parts.values())
        self._groups[id(a), id(b)] = found = Kept(a) if is_constant and a is b else group
        return found

    def _one_sided(self, value: Any, side: Side, name: str) -> Form:
        """Only this path's value is ever read, but its tiles must still leave the block that made them."""
        if isinstance(value, Tile):
            return Carried(value.dtype, value.shape) if side.can_see(value) else Kept(value)
        is_old = side.state.has(value) and not isinstance(value, tuple)
        if is_old or (parts := side.parts(value)) is None:
            return Kept(value)
        if (id(value), 0) not in self._groups:
            self._groups[id(value), 0] = Kept(value)  # for a part that leads back to it
            forms = {key: self._one_sided(item, side, name) for key, item in parts.items()}
            if not all(isinstance(form, Kept) for form in forms.values()):
                self._groups[id(value), 0] = Group(name, (value, value), forms, in_place=not isinstance(value, tuple))
        return self._groups[id(value), 0]


def is_carried_number(value: Any) -> bool:
    return isinstance(value, Tile) and value._value in builder.current().numbers


def _describe(value: Any) -> str:
    if isinstance(value, Tile):
        return f"{value.dtype}{list(value.shape) or ''}"
    return value.value if isinstance(value, Missing) else f"{value!r:.60}"


def _unify(a: Any, b: Any) -> Carried:
    tiles = [value for value in (a, b) if isinstance(value, Tile)]
    literals = [value for value in (a, b) if is_literal(value)]
    shapes = {tile.shape for tile in tiles if tile.shape}
    if len(tiles) + len(literals) == 2 and len(shapes) < 2:
        with contextlib.suppress(CompileError):
            dtype = common_dtype([a, b])
            if dtype.is_integer and (
                not tiles or any(not dtype.integer_range[0] <= n <= dtype.integer_range[1] for n in literals)
            ):
                dtype = dtypes.i64
            if all(dtypes.holds_exactly(dtype, natural_dtype(tile)) for tile in tiles):
                is_number = not shapes and (bool(literals) or any(map(is_carried_number, tiles)))
                return Carried(dtype, shapes.pop() if shapes else (), is_number)
    raise Mismatch(f"{_describe(a)} and {_describe(b)}")


def _each_once(forms: Forms) -> Iterator[Form]:
    seen: set[Group] = set()
    pending = list(reversed(forms.values()))
    while pending:
        form = pending.pop()
        if isinstance(form, Group) and form in seen:
            continue
        yield form
        if isinstance(form, Group):
            seen.add(form)
            pending += reversed(form.parts.values())


def groups_in(forms: Forms) -> list[Group]:
    return [form for form in _each_once(forms) if isinstance(form, Group)]


def carried_types(forms: Forms) -> list[tuple[DType, Shape]]:
    return [(form.dtype, form.shape) for form in _each_once(forms) if isinstance(form, Carried)]


def outline(forms: Forms) -> Hashable:
    """The forms without their values."""

    def spell(form: Form) -> Hashable:
        if isinstance(form, Group):
            return tuple(form.parts), form.in_place
        return (form.dtype, form.shape) if isinstance(form, Carried) else isinstance(form.value, Missing)

    return tuple(forms), tuple(map(spell, _each_once(forms)))


def flatten(forms: Forms, side: Side) -> list[Value]:
    """The run-time parts of one side's values, converted to the forms' types in the block being traced."""
    found: list[Value] = []
    seen: set[Group] = set()

    def add(form: Form, value: Any) -> None:
        if isinstance(form, Carried):
            tile = full(form.shape, 0 if isinstance(value, Missing | Spoilt) else value, form.dtype)
            builder.current().check_visible([tile._value])
            found.append(tile._value)
        elif isinstance(form, Group) and form not in seen:
            seen.add(form)
            parts = side.parts(value) or {}
            for key, part in form.parts.items():
                add(part, parts.get(key, Missing.IGNORED))

    for place, form in forms.items():
        add(form, side.snapshot[place])
    return found


@dataclass
class Rebuilt:
    values: dict[Place, Any]
    objects: dict[Group, Any]

    @property
    def mutable_objects(self) -> list[Any]:
        return [each for each in self.objects.values() if not isinstance(each, tuple)]


def rebuild(forms: Forms, values: list[Value], second_order: bool = False) -> Rebuilt:
    remaining = iter(values)
    objects: dict[Group, Any] = {}

    def make(form: Form) -> Any:
        if isinstance(form, Carried):
            value = next(remaining)
            if form.is_number:
                builder.current().numbers.add(value)
            return Tile(value)
        if isinstance(form, Kept):
            return form.value
        if form not in objects:
            parts = {key: make(part) for key, part in form.parts.items()}
            order = form.other_order if second_order and form.other_order else parts
            objects[form] = _assemble(form, {key: parts[key] for key in order})
        return objects[form]

    return Rebuilt({place: make(form) for place, form in forms.items()}, objects)


def _assemble(group: Group, parts: Mapping[tuple[int, Any], Any]) -> Any:
    example = group.sources[0]
    if isinstance(example, tuple):
        kind: Any = type(example)
        is_pythons = anatomy.anatomy_of(example).native is tuple  # whose subclasses may take any arguments
        return tuple.__new__(kind, parts.values()) if is_pythons else kind(parts.values())
    made = example if group.in_place else anatomy.blank_like(example)
    for number, holder in enumerate(holders.holders_of(made, group.name)):
        holder.write(Contents.of({key: item for (own, key), item in parts.items() if own == number}))
    return made
