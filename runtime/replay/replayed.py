"""`@fly.replayed`: a warm call skips the host code, and repeats just its allocations and launches."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch

from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.launch.fast_launch import define, forwarded, is_variadic
from flydsl.runtime.replay.replayer import Replayer
from flydsl.runtime.replay.tape import HostCode
from flydsl.runtime.tuning import catalogue

P = ParamSpec("P")
T = TypeVar("T")

# The state takes the place of a launch's grid, as the first part of the key.
_CALL = """
 if {bypasses}:
  return _fly_run({arguments})
 _fly_state = {readings}, _fly_catalogue.generation, _fly_is_deterministic(), _fly_has_grad()
 if _fly_has_mode() or _fly_current_notes():
  return _fly_replayer.call_watched(_fly_state, {in_order})
 return _fly_paths.launch(_fly_state, {in_order})"""
_CALL_SCOPE = settings.READING_SCOPE | {
    "_fly_is_compiling": torch.compiler.is_dynamo_compiling,  # other tracers have modes, or tensors of their own
    "_fly_has_mode": torch._C._is_torch_function_mode_enabled,
    "_fly_is_profiled": torch._C._autograd._profiler_enabled,
    "_fly_current_notes": dry_run.current.get,
    "_fly_dry_run": dry_run,
    "_fly_catalogue": catalogue,
    "_fly_is_deterministic": torch._C._get_deterministic_algorithms,
    "_fly_any_requires_grad": torch._C._any_requires_grad,
    "_fly_has_grad": torch.is_grad_enabled,
}


def replaying(code: HostCode, environment: Sequence[str] = (), *, is_dispatched: bool = False) -> Callable[..., Any]:
    """Has the code's signature. Where the dispatcher calls it, a profiler and autograd have had their turn."""
    arguments = forwarded(code.signature)
    in_order = ", ".join(code.signature.parameters)
    bypasses = ["_fly_is_compiling()", "_fly_dry_run.recorder"]
    if not is_dispatched:
        bypasses.append("_fly_is_profiled()")
    if code.is_op and not is_dispatched:
        bypasses.append(f"_fly_has_grad() and _fly_any_requires_grad({arguments})")
    readings = settings.readings([*settings.DISPATCH_VARIABLES, *environment])
    body = _CALL.format(bypasses=" or ".join(bypasses), arguments=arguments, in_order=in_order, readings=readings)
    replayer = Replayer(code)
    scope = _CALL_SCOPE | {"_fly_run": code.run, "_fly_replayer": replayer, "_fly_paths": replayer.paths}
    function: Callable[..., Any] = define(code.name, code.signature, body, scope)
    return function


@overload
def replayed(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def replayed(*, environment: Sequence[str] = ()) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def replayed(function: Callable[..., Any] | None = None, /, *, environment: Sequence[str] = ()) -> Any:
    """For host code that checks its arguments, allocates and launches, and whose time matters in eager mode.

    What it does must depend only on its tensors' types, shapes, strides and devices, on its other arguments, and on
    the `environment` variables.
    """
    if isinstance(environment, str):
        raise TypeError("environment must be a list of names, not one name")

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not inspect.isroutine(function):
            raise TypeError(f"fly.replayed takes a function, got {type(function).__name__}")
        signature = inspect.signature(function, follow_wrapped=False)
        if is_variadic(signature):
            raise TypeError(f"{function.__name__} must name each of its parameters, to be replayed")
        code = HostCode(function.__name__, signature, function, skipped=function)
        return functools.wraps(function)(replaying(code, environment))

    return decorate if function is None else decorate(function)


def on_every_call(function: Callable[P, None]) -> Callable[P, None]:
    """Marks a part of replayed host code that reads or changes other state. A replay calls it too, in its turn.

    It takes its arguments by position, and returns nothing.
    """

    @functools.wraps(function)
    def call(*args: Any) -> None:
        notes = None if torch.compiler.is_dynamo_compiling() else dry_run.current.get()
        if notes and notes.tape:
            notes.tape.call(function, args)
        else:
            function(*args)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]
