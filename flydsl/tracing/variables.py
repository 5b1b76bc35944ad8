"""The Python variables that a run-time branch or loop can change, and how their values merge.

A rewritten body is a nested function, so its closure's cells are exactly the variables that it mentions. Lists,
dicts and plain objects reachable from those can be changed in place, so each of their items counts as a variable too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from flydsl import dtypes
from flydsl.builtins.operands import common_dtype, is_literal, natural_dtype
from flydsl.builtins.shapes import full
from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Value
from flydsl.layouts import Shape
from flydsl.tile import Tile
from flydsl.tracing import builder

RESULT = "_fly_result"
FLAG = "_fly_flag_"  # the prefix of the flags that `return`, `break` and `continue` set
RETURNED = f"{FLAG}Return"


class Missing(enum.Enum):
    UNBOUND = "no value"
    IGNORED = "any value will do, as nothing reads it on this path"


class Mismatch(Exception):
    """Two values cannot be one variable. The argument describes them."""


def _table(value: Any) -> Any:
    """The list or dict that holds a mutable container's items, or None."""
    if isinstance(value, list | dict):
        return value
    kind: Any = type(value)
    plain = isinstance(value, types.SimpleNamespace) or kind.__new__ is object.__new__
    foreign = builder.is_compiler_module(kind.__module__) or kind.__module__.startswith("torch")
    return getattr(value, "__dict__", None) if plain and not foreign else None


def _items(value: Any) -> dict[Any, Any] | None:
    table = value if isinstance(value, tuple) else _table(value)
    return None if table is None else dict(table if isinstance(table, dict) else enumerate(table))


class Snapshot:
    """Some values, and what the containers among them held at the time."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = list(values)
        self.containers: dict[int, tuple[Any, dict[Any, Any]]] = {}
        pending = list(values)
        while pending:
            value = pending.pop()
            if id(value) not in self.containers and (items := _items(value)) is not None:
                self.containers[id(value)] = value, items
                pending += items.values()

    def items(self, value: Any) -> dict[Any, Any] | None:
        return self.containers[id(value)][1] if id(value) in self.containers else None


@dataclass
class Carried:
    """A part of a variable that is one run-time value."""

    dtype: DType
    shape: Shape


@dataclass(eq=False)
class Kept:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kept) and isinstance(self.value, Missing) == isinstance(other.value, Missing)


@dataclass
class Group:
    example: Any = dataclasses.field(compare=False)
    parts: dict[Any, Form]


Form = Carried | Kept | Group


class Variables:
    def __init__(self, *bodies: Callable[..., Any]) -> None:
        self.cells = {
            name: cell
            for body in bodies
            for name, cell in zip(body.__code__.co_freevars, body.__closure__ or ())
            if name != "_fly"
        }
        reachable = Snapshot([self[name] for name in self.cells]).containers
        self.tables = {key: (_table(value), items) for key, (value, items) in reachable.items()}
        self.tables = {key: entry for key, entry in self.tables.items() if entry[0] is not None}
        self.names: list[str | None] = [*self.cells, *(None for _, items in self.tables.values() for _ in items)]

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

    def save(self) -> Snapshot:
        values = [self[name] for name in self.cells]
        for table, items in self.tables.values():
            if len(table) != len(items) or (isinstance(table, dict) and table.keys() != items.keys()):
                raise CompileError("a list or dict cannot grow or shrink inside a run-time `if` or loop")
            values += [table[key] for key in items]
        return Snapshot(values)

    def restore(self, values: Sequence[Any]) -> None:
        remaining = iter(values)
        for name in self.cells:
            self[name] = next(remaining)
        for table, items in self.tables.values():
            for key in items:
                table[key] = next(remaining)

    def join(self, a: Any, first: Snapshot, b: Any, second: Snapshot, carry_all: bool = False) -> Form:
        """The form that can hold both values. `carry_all` carries even the tiles that are the same in both."""
        if Missing.IGNORED is a or Missing.IGNORED is b:
            value, snapshot = (b, second) if a is Missing.IGNORED else (a, first)
            return Kept(value) if value is Missing.IGNORED else self.join(value, snapshot, value, snapshot, True)
        left, right = first.items(a), second.items(b)
        if left is not None and right is not None and not (a is b and id(a) in self.tables):
            if type(a) is not type(b) or left.keys() != right.keys():
                raise Mismatch(f"{_describe(a, left)} and {_describe(b, right)}")
            parts = {key: self.join(left[key], first, right[key], second, carry_all) for key in left}
            return Kept(a) if a is b and all(isinstance(part, Kept) for part in parts.values()) else Group(a, parts)
        if isinstance(a, Tile) or isinstance(b, Tile):
            return Kept(a) if a is b and not carry_all else _unify(a, b)
        if a is b or (isinstance(a, int | float | str) and type(a) is type(b) and repr(a) == repr(b)):
            return Kept(a)
        return _unify(a, b)


def _describe(value: Any, items: dict[Any, Any] | None = None) -> str:
    if isinstance(value, Tile):
        return f"{value.dtype}{list(value.shape) or ''}"
    if isinstance(value, Missing):
        return value.value
    return repr(value) if items is None else f"a {type(value).__name__} of {len(items)}"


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
                return Carried(dtype, shapes.pop() if shapes else ())
    raise Mismatch(f"{_describe(a)} and {_describe(b)}")


def carried_types(form: Form) -> Iterator[tuple[DType, Shape]]:
    if isinstance(form, Carried):
        yield form.dtype, form.shape
    elif isinstance(form, Group):
        for part in form.parts.values():
            yield from carried_types(part)


def flatten(form: Form, value: Any, snapshot: Snapshot) -> Iterator[Value]:
    """The run-time parts of a value, converted to the form's types in the block being traced."""
    if isinstance(form, Carried):
        tile = full(form.shape, 0 if isinstance(value, Missing) else value, form.dtype)
        builder.current().check_visible([tile._value])
        yield tile._value
    elif isinstance(form, Group):
        items = snapshot.items(value) or {}
        for key, part in form.parts.items():
            yield from flatten(part, items.get(key, Missing.IGNORED), snapshot)


def rebuild(form: Form, values: Iterator[Value]) -> Any:
    if isinstance(form, Carried):
        return Tile(next(values))
    if isinstance(form, Kept):
        return form.value
    kind: Any = type(form.example)
    parts = {key: rebuild(part, values) for key, part in form.parts.items()}
    if isinstance(form.example, list | tuple):
        return getattr(kind, "_make", kind)(parts.values())
    made = kind.__new__(kind)
    _table(made).update(parts)
    return made
