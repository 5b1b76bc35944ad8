"""The host's path for a warm launch: straight-line code, generated for one kernel and one set of argument types.

It reads what could change a launch's plan, looks the plan up, and passes on the pointers and scalars. Whatever it
does not recognise goes to the function behind it, and in the end to the slow path, which has all the checks.
"""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from flydsl.runtime.calls.arguments import HINTS
from flydsl.runtime.calls.constants import OWN_IDENTITY, identity
from flydsl.runtime.calls.torch_hooks import same_geometry
from flydsl.runtime.compiling import locks
from flydsl.tracing.trace import Kind, ScalarKind

Launch = Callable[..., Any]
Slow = Callable[[Any, dict[str, Any]], Any]  # takes the grid, and the arguments by name
_Plan = tuple[Callable[..., bool], Callable[[], bool], Launch]  # whether it fits and is still valid, and what to call

_MAX_PLANS = 4096
_MAX_PAIRED = 4  # addresses, up to which comparing every pair is quicker than making a set


def define(name: str, signature: inspect.Signature, body: str, scope: dict[str, Any]) -> Any:
    """A function with that very signature, so that Python does the binding: `*args` and `**kwargs` are slow."""
    parameters = signature.parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in parameters])
    exec(f"def _fly_defined{bare}:\n{body}", scope)
    function = scope["_fly_defined"]
    defaults = [p for p in parameters if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    function.__name__ = function.__qualname__ = name
    return function


def forwarded(signature: inspect.Signature) -> str:
    """The text of a call's arguments, which pass each parameter on."""
    return ", ".join(f"{name}={name}" if p.kind is p.KEYWORD_ONLY else name for name, p in signature.parameters.items())


def _as_launch(signature: inspect.Signature) -> inspect.Signature:
    grid = inspect.Parameter("_fly_grid", inspect.Parameter.POSITIONAL_ONLY)
    unknown = inspect.Parameter("_fly_unknown", inspect.Parameter.VAR_KEYWORD)
    return inspect.Signature([grid, *signature.parameters.values(), unknown])


def binder(name: str, signature: inspect.Signature, slow: Slow) -> Launch:
    """Binds the arguments by name, and takes the slow path."""
    table = ", ".join(f"{parameter!r}: {parameter}" for parameter in signature.parameters)
    body = f" return _fly_refuse(*_fly_unknown) if _fly_unknown else _fly_slow(_fly_grid, {{{table}}})"

    def refuse(keyword: str, *others: str) -> None:
        hint = f": {HINTS[keyword]}" if keyword in HINTS else ""
        raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")

    launch: Launch = define(name, _as_launch(signature), body, {"_fly_slow": slow, "_fly_refuse": refuse})
    return launch


def _unusual(*addresses: int) -> tuple[int, ...]:
    """How addresses fall short of being aligned, distinct and not null."""
    return *[address and address & 15 | 16 for address in addresses], *map(addresses.index, addresses)


def _are_usual(pointers: Sequence[str], tensors: Sequence[str]) -> str:
    """The text of a test that reads the tensors' addresses, and finds them aligned, distinct and not null."""
    bits = " | ".join(f"({pointer} := {name}.data_ptr())" for pointer, name in zip(pointers, tensors))
    if len(pointers) > _MAX_PAIRED:
        return f"not ({bits}) & 15 and _fly_len({{0, {', '.join(pointers)}}}) > {len(pointers)}"
    return " and ".join([f"not ({bits}) & 15", *pointers, *map(" != ".join, itertools.combinations(pointers, 2))])


class FastPath:
    """A plan's key has two parts: the tensors' geometry, which is slow to read from Python, and the rest.

    So the rest alone gives the plan that last served it, and one call into torch says whether that still fits.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        kinds: Mapping[str, Kind],
        arguments: Mapping[str, Any],
        behind: Launch,
        replays: bool,
    ) -> None:
        self._plans: dict[Hashable, _Plan] = {}
        self._latest: dict[Hashable, _Plan] = {}
        scope = {"_fly_plans": self._plans, "_fly_latest": self._latest, "_fly_behind": behind}
        scope |= {"_fly_type": type, "_fly_len": len, "_fly_identity": identity, "_fly_unusual": _unusual}
        tests = ["not _fly_unknown"]
        rest = ["_fly_grid"]
        geometry = []
        pointers = []
        passed = []
        self._tensors: list[str] = []
        for name, value in arguments.items():
            scope[f"_fly_type_{name}"] = type(value)
            kind = kinds.get(name)
            tests.append(f"_fly_type({name}) is _fly_type_{name}")
            if isinstance(value, torch.Tensor):
                self._tensors.append(name)
                pointers.append(f"_fly_at_{name}")
                passed.append(pointers[-1])
                geometry += [f"{name}.{part}" for part in ("dtype", "shape", "stride()", "device", "is_neg()")]
            elif isinstance(kind, ScalarKind):
                passed.append(name)
                if kind.passed_as.is_integer:
                    rest.append(f"not {name} & 15, -{1 << 31} <= {name} < {1 << 31} or ({name} >> 63,)")
            elif value is not None:
                rest.append(
                    name if type(value) in OWN_IDENTITY or isinstance(value, enum.Enum) else f"_fly_identity({name})"
                )
        listed = ", ".join(pointers)
        tensors = ", ".join(self._tensors)
        usual = ", ".join(rest)
        unusual = ", ".join([*rest, f"_fly_unusual({listed})"])  # one item makes no tuple
        rest_of_key = f"(({usual}) if {_are_usual(pointers, self._tensors)} else ({unusual}))"
        # A replay passes the dispatcher by, so it needs the same dispatch keys too. A launch does not.
        body = f"""
 if {" and ".join(tests)}:
  try:
   _fly_fits, _fly_valid, _fly_launch = _fly_latest[_fly_rest := {rest_of_key}]
   if not _fly_fits({tensors}):
    _fly_fits, _fly_valid, _fly_launch = _fly_latest[_fly_rest] = _fly_plans[_fly_rest, {", ".join(geometry)}]
    {f"if not _fly_fits({tensors}): raise LookupError" * replays}
  except Exception:
   pass
  else:
   if _fly_valid():
    return _fly_launch({", ".join(passed + self._tensors * replays)})
 return _fly_behind(_fly_grid, {forwarded(signature)}, **_fly_unknown)"""
        self.launch: Launch = define(behind.__name__, _as_launch(signature), body, dict(scope))
        key = f"({rest_of_key}, {', '.join(geometry)})"
        self._key = eval(f"lambda _fly_grid, {', '.join(arguments)}: {key}", dict(scope))

    def key(self, grid: Any, arguments: Mapping[str, Any]) -> Any:
        return self._key(grid, *arguments.values())

    def remember(self, grid: Any, arguments: Mapping[str, Any], is_valid: Callable[[], bool], launch: Launch) -> None:
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
            self._latest.clear()
        if isinstance(grid, int | tuple):
            key = self.key(grid, arguments)
            fits = same_geometry([arguments[name] for name in self._tensors])
            self._plans[key] = self._latest[key[0]] = fits, is_valid, launch


class FastPaths:
    """One for each combination of the arguments' classes, in a chain that ends in the slow path."""

    def __init__(self, name: str, signature: inspect.Signature, slow: Slow, replays: bool = False) -> None:
        self._signature = signature
        self._replays = replays
        self._paths: dict[Hashable, FastPath] = {}
        self.launch = binder(name, signature, slow)

    def path(self, arguments: Mapping[str, Any], kinds: Mapping[str, Kind] | None = None) -> FastPath:
        """An argument that is neither a tensor nor, by its kind, a scalar is part of the key."""
        if (key := tuple(map(type, arguments.values()))) not in self._paths:
            with locks.compiling:
                if key not in self._paths:
                    self._paths[key] = FastPath(self._signature, kinds or {}, arguments, self.launch, self._replays)
                    self.launch = self._paths[key].launch
        return self._paths[key]
