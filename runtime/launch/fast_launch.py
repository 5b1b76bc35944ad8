"""The host's path for a warm launch or replay: straight-line code, generated for one set of argument types.

It reads what could change a call's plan, looks the plan up, and passes on the pointers and scalars. Whatever it
does not recognise goes to the function behind it, and in the end to the slow path, which has all the checks.

For `scale[grid](x, n, SIZE)`, with a tensor, an integer and a constant, it is in outline:

    def scale(grid, x, n, SIZE):
        if type(x) is Tensor and type(n) is int and type(SIZE) is int:
            key = grid, n % 16 == 0, n fits in i32, SIZE       # and more, if an address is unusual
            fits, is_valid, launch = plans.latest[key]
            if not fits(x):
                _, is_valid, launch = plans.find(key, x)
            if is_valid():
                return launch(x.data_ptr(), n)
        return behind(grid, x, n, SIZE)

The real one's own names start with `_fly_`, to keep clear of the kernel's parameters. It is timed to fractions of a
microsecond by `benchmarks/host.py`, so measure any change to its text.
"""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from flydsl.runtime.calls.arguments import I32_LIMIT, INTEGER_DIVISOR, VECTOR_BYTES
from flydsl.runtime.calls.constants import OWN_IDENTITY, identity
from flydsl.runtime.calls.grid import cannot_change
from flydsl.runtime.calls.torch_hooks import same_geometry
from flydsl.runtime.calls.tuples import is_record, is_tensor_tuple, with_fields, with_members
from flydsl.runtime.compiling import locks
from flydsl.runtime.launch.options import HINTS
from flydsl.runtime.launch.plans import Launch, Place, Plans, size_of
from flydsl.tracing.trace import Kind, ScalarKind

Slow = Callable[[Any, dict[str, Any]], Any]  # takes the grid, and the arguments by name

_MAX_PAIRED = 4  # addresses, up to which comparing every pair is quicker than making a set
_MISALIGNMENT = VECTOR_BYTES - 1  # the bits of an address that show it


def is_variadic(signature: inspect.Signature) -> bool:
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values())


def define(name: str, signature: inspect.Signature, body: str, scope: dict[str, Any]) -> Any:
    """A function with that very signature, so that Python does the binding: `*args` and `**kwargs` are slow."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in parameters])
    exec(f"def _fly_defined{bare}:\n{body}", scope)
    function = scope["_fly_defined"]
    optional = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    function.__name__ = name
    function.__qualname__ = name
    return function


def forwarded(signature: inspect.Signature) -> str:
    """The text of a call's arguments, which pass each parameter on."""
    parameters = signature.parameters.items()
    return ", ".join(f"{name}={name}" if each.kind is each.KEYWORD_ONLY else name for name, each in parameters)


def _as_launch(signature: inspect.Signature, takes_unknown: bool = True) -> inspect.Signature:
    """Unknown keywords are taken in order to refuse them with a hint."""
    grid = inspect.Parameter("_fly_grid", inspect.Parameter.POSITIONAL_ONLY)
    unknown = inspect.Parameter("_fly_unknown", inspect.Parameter.VAR_KEYWORD)
    return inspect.Signature([grid, *signature.parameters.values(), *([unknown] if takes_unknown else [])])


def binder(name: str, signature: inspect.Signature, slow: Slow) -> Launch:
    """Binds the arguments by name, and takes the slow path."""

    def refuse(keyword: str, *others: str) -> None:
        hint = f": {HINTS[keyword]}" if keyword in HINTS else ""
        raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")

    table = ", ".join(f"{parameter!r}: {parameter}" for parameter in signature.parameters)
    body = f" return _fly_refuse(*_fly_unknown) if _fly_unknown else _fly_slow(_fly_grid, {{{table}}})"
    launch: Launch = define(name, _as_launch(signature), body, {"_fly_slow": slow, "_fly_refuse": refuse})
    return launch


def _unusual(*addresses: int) -> tuple[int, ...]:
    """How addresses fall short of being aligned, distinct and not null."""
    alignments = [VECTOR_BYTES | (address & _MISALIGNMENT) if address else 0 for address in addresses]
    return *alignments, *map(addresses.index, addresses)


@dataclass
class _Text:
    """The pieces of a fast path's code."""

    tests: list[str] = field(default_factory=list)  # that the call is for this path
    keyed: list[str] = field(default_factory=lambda: ["_fly_grid"])
    tensors: list[str] = field(default_factory=list)
    pointers: list[str] = field(default_factory=list)  # the variables that get the tensors' addresses
    passed: list[str] = field(default_factory=list)  # to the plan's launch
    classes: dict[str, type] = field(default_factory=dict)  # that the tests name

    def add(self, name: str, value: Any, kind: Kind | None, is_keyed: bool) -> None:
        """The name is that of a parameter, or of a part, such as `xs[0]`."""
        expected = f"_fly_class_{len(self.classes)}"
        self.classes[expected] = type(value)
        self.tests.append(f"{name} is None" if value is None else f"_fly_type({name}) is {expected}")
        if is_tensor_tuple(value):
            self.tests.append(f"_fly_len({name}) == {len(value)}")
        elif isinstance(value, torch.Tensor):
            pointer = f"_fly_at_{len(self.pointers)}"
            self.tensors.append(name)
            self.pointers.append(pointer)
            self.passed.append(pointer)
        elif isinstance(kind, ScalarKind):
            self.passed.append(name)
            if kind.passed_as.is_integer:
                is_multiple = f"not {name} & {INTEGER_DIVISOR - 1}"
                width = f"-{I32_LIMIT} <= {name} < {I32_LIMIT} or ({name} >> 63,)"  # another for what passes 64 bits
                self.keyed += [is_multiple, width]
        elif type(value) is float and is_keyed:
            self.keyed.append(f"{name}.hex()")
        elif value is not None and is_keyed:
            is_own_identity = type(value) in OWN_IDENTITY or isinstance(value, enum.Enum)
            self.keyed.append(name if is_own_identity else f"_fly_identity({name})")

    def key(self) -> str:
        """Evaluating it also sets the pointers."""
        usual = ", ".join(self.keyed)
        unusual = f"{usual}, _fly_unusual({', '.join(self.pointers)})"
        return f"(({usual}) if {self._addresses_are_usual()} else ({unusual}))"

    def _addresses_are_usual(self) -> str:
        """A test that reads the tensors' addresses, and finds them aligned, distinct and not null."""
        pointers = self.pointers
        bits = " | ".join(f"({pointer} := {name}.data_ptr())" for pointer, name in zip(pointers, self.tensors))
        are_aligned = f"not ({bits}) & {_MISALIGNMENT}"
        if len(pointers) > _MAX_PAIRED:
            return f"{are_aligned} and _fly_len({{0, {', '.join(pointers)}}}) > {len(pointers)}"
        differences = [f"{a} != {b}" for a, b in itertools.combinations(pointers, 2)]
        return " and ".join([are_aligned, *pointers, *differences])

    def body(self, chain: FastPaths) -> str:
        tensors = ", ".join(self.tensors)
        passed = ["_fly_found", *self.passed, *self.tensors, *chain.unkeyed] if chain.replays else self.passed
        tests = self.tests if chain.replays else ["not _fly_unknown", *self.tests]
        rest = "" if chain.replays else ", **_fly_unknown"
        return f"""
 if {" and ".join(tests)}:
  try:
   _fly_fits, _fly_valid, _fly_launch = _fly_latest[_fly_key := {self.key()}]
   if not (_fly_found := _fly_fits({tensors})):
    _fly_found, _fly_valid, _fly_launch = _fly_find(_fly_key, {tensors})
  except Exception:
   pass
  else:
   if _fly_valid():
    return _fly_launch({", ".join(passed)})
 return _fly_behind(_fly_grid, {forwarded(chain.signature)}{rest})"""


class FastPath:
    def __init__(self, chain: FastPaths, arguments: Mapping[str, Any], kinds: Mapping[str, Kind]) -> None:
        """It goes in front of what the chain has so far."""
        self.plans = Plans()
        scope: dict[str, Any] = {
            "_fly_find": self.plans.find,
            "_fly_latest": self.plans.latest,
            "_fly_behind": chain.launch,
            "_fly_type": type,
            "_fly_len": len,
            "_fly_identity": identity,
            "_fly_unusual": _unusual,
        }
        text = _Text()
        for name, value in chain.parts_of(arguments).items():
            is_opened = chain.replays and is_record(value)  # so its fields follow it
            text.add(name, value, kinds.get(name), is_keyed=not is_opened and name not in chain.unkeyed)
        scope |= text.classes
        body = text.body(chain)
        self.launch: Launch = define(
            chain.name, _as_launch(chain.signature, takes_unknown=not chain.replays), body, dict(scope)
        )
        both = f"{text.key()}, [{', '.join(text.tensors)}]"
        self._key_and_tensors = eval(f"lambda _fly_grid, {', '.join(arguments)}: ({both})", dict(scope))

    def place(self, grid: Any, arguments: Mapping[str, Any]) -> Place:
        key, tensors = self._key_and_tensors(grid, *arguments.values())
        return Place(key, size_of(tensors))

    def remember(self, grid: Any, arguments: Mapping[str, Any], is_valid: Callable[[], bool], launch: Launch) -> None:
        """A plan for just this geometry."""
        if cannot_change(grid):
            key, tensors = self._key_and_tensors(grid, *arguments.values())
            self.plans.add(Place(key, size_of(tensors)), (same_geometry(tensors), is_valid, launch))


class FastPaths:
    """One for each combination of the arguments' classes, in a chain that ends in the slow path."""

    def __init__(
        self, name: str, signature: inspect.Signature, slow: Slow, replays: bool = False, unkeyed: Sequence[str] = ()
    ) -> None:
        """A replay takes its test's answer, its tensors' addresses, the tensors, and the `unkeyed` arguments."""
        self.unkeyed = unkeyed
        self.name = name
        self.signature = signature
        self.replays = replays
        self.parts_of = with_fields if replays else with_members
        self._paths: dict[Hashable, FastPath] = {}
        self.launch = binder(name, signature, slow)

    def path(self, arguments: Mapping[str, Any], kinds: Mapping[str, Kind] | None = None) -> FastPath:
        """An argument that is no tensor, tuple of tensors or, by its kind, scalar is part of the key."""
        classes: tuple[Any, ...] = tuple((name, type(value)) for name, value in self.parts_of(arguments).items())
        if classes not in self._paths:
            with locks.compiling:
                if classes not in self._paths:  # still, now that no other thread can add it
                    path = FastPath(self, arguments, kinds or {})
                    self._paths[classes] = path
                    self.launch = path.launch
        return self._paths[classes]
