"""The host's path for a warm launch: straight-line code, generated for one kernel and one set of argument types.

It reads what could change a launch's plan, looks the plan up, and passes on the pointers and scalars. Whatever it
does not recognise goes to the function behind it, and in the end to the slow path, which has all the checks.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from flydsl import dtypes
from flydsl.runtime.arguments import identity
from flydsl.tracing.trace import Constant, Kind, TensorKind

Launch = Callable[..., None]
Plan = tuple[Callable[[], bool], Launch]  # whether it is still valid, and what to call

_SIMPLE = (int, bool, str, type(None), dtypes.DType)  # values of these types are their own identity


def _define(name: str, signature: inspect.Signature, body: str, scope: dict[str, Any]) -> Any:
    """A function with the kernel's own signature after the grid, so that Python does the binding."""
    parameters = [inspect.Parameter("_fly_grid", inspect.Parameter.POSITIONAL_ONLY)]
    for parameter in signature.parameters.values():
        parameters.append(parameter.replace(annotation=parameter.empty, default=parameter.empty))
    exec(f"def launch{inspect.Signature(parameters)}:\n{body}", scope)
    function = scope["launch"]
    defaults = [p for p in signature.parameters.values() if p.default is not p.empty]
    function.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY)
    function.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY}
    function.__name__ = function.__qualname__ = name
    return function


def binder(name: str, signature: inspect.Signature, slow: Callable[[Any, dict[str, Any]], None]) -> Launch:
    """Binds the arguments by name, and takes the slow path."""
    table = ", ".join(f"{parameter!r}: {parameter}" for parameter in signature.parameters)
    launch: Launch = _define(name, signature, f" return _fly_slow(_fly_grid, {{{table}}})", {"_fly_slow": slow})
    return launch


def _first_equal(*addresses: int) -> tuple[int, ...]:
    return tuple(map(addresses.index, addresses))


class FastPath:
    def __init__(
        self, signature: inspect.Signature, kinds: Mapping[str, Kind], arguments: Mapping[str, Any], behind: Launch
    ) -> None:
        self.plans: dict[Hashable, Plan] = {}
        scope = {"_fly_plans": self.plans, "_fly_behind": behind, "_fly_type": type, "_fly_len": len}
        scope |= {"_fly_identity": identity, "_fly_first_equal": _first_equal}
        tests, key, pointers, passed = ["True"], ["_fly_grid"], [], []
        for name, kind in kinds.items():
            scope[f"_fly_type_{name}"] = type(arguments[name])
            tests.append(f"_fly_type({name}) is _fly_type_{name}")
            if isinstance(kind, Constant):
                key.append(name if type(arguments[name]) in _SIMPLE else f"_fly_identity({name})")
            elif isinstance(kind, TensorKind):
                pointers.append(f"_fly_at_{name}")
                passed.append(pointers[-1])
                key += [f"{name}.dtype", f"{name}.shape", f"{name}.stride()", f"{name}.get_device()"]
                key.append(f"({pointers[-1]} := {name}.data_ptr()) and {pointers[-1]} & 15 | 16")
            else:
                passed.append(name)
                if kind.passed_as.is_integer:
                    key.append(f"not {name} & 15, -{1 << 31} <= {name} < {1 << 31} or ({name} >> 63,)")
        if len(pointers) > 1:
            listed = ", ".join(pointers)
            key.append(f"_fly_len({{{listed}}}) == {len(pointers)} or _fly_first_equal({listed})")
        forwarded = ", ".join(
            f"{p.name}={p.name}" if p.kind is p.KEYWORD_ONLY else p.name for p in signature.parameters.values()
        )
        body = f"""
 if {" and ".join(tests)}:
  try:
   _fly_valid, _fly_launch = _fly_plans[{", ".join(key)}]
  except Exception:
   pass
  else:
   if _fly_valid():
    return _fly_launch({", ".join(passed)})
 return _fly_behind(_fly_grid, {forwarded})"""
        self.launch: Launch = _define(behind.__name__, signature, body, dict(scope))
        self._key = eval(f"lambda _fly_grid, {', '.join(kinds)}: ({', '.join(key)},)", dict(scope))

    def remember(self, grid: Any, arguments: Mapping[str, Any], plan: Plan, limit: int = 4096) -> None:
        if len(self.plans) >= limit:
            self.plans.clear()
        if isinstance(grid, int | tuple):
            self.plans[self._key(grid, *arguments.values())] = plan
