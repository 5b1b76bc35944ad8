"""`@fly.replayed`: a warm call skips the host code, and repeats just its allocations and launches.

The second call with some arguments' geometry is taped. What the tape shows becomes straight-line code, which
`fast_launch` looks up as it does a kernel's plan. A call that does anything else is never replayed.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch

from flydsl.objects.reach import places_read_by
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.constants import identity
from flydsl.runtime.calls.tensors import overlaps
from flydsl.runtime.calls.tuples import tensors_in, with_members
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Gpu, open_device
from flydsl.runtime.launch.fast_launch import FastPaths, define, forwarded, is_variadic
from flydsl.runtime.torch_ops.tape import Tape, Unrepeatable, write_replay
from flydsl.runtime.tuning import catalogue

P = ParamSpec("P")
T = TypeVar("T")

_MAX_SIGHTINGS = 4096
_MAX_TAPES = 16  # of one call, whose replay something keeps putting out of date


class _Replayer:
    def __init__(self, function: Callable[..., Any], signature: inspect.Signature) -> None:
        self._function = function
        self._signature = signature
        self._sightings: dict[Hashable, int] = {}  # how often a call like it has come this way
        self._reasons: set[str] = set()
        self.paths = FastPaths(function.__name__, self._signature, self._call_slowly, replays=True)

    def _decline(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            settings.log(f"{self._function.__name__} is not replayed: {reason}")

    def _call_slowly(self, state: Hashable, arguments: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self._signature, arguments)
        call = functools.partial(self._function, *bound.args, **bound.kwargs)
        inputs = tensors_in(arguments.values())
        if not _are_plain(inputs):
            return call()
        gpu = _current_gpu(inputs[0].device)
        if gpu is None:
            return call()
        key = self._sight(state, arguments)
        if key is None or _overlap_in_part(inputs):
            return call()
        tape = Tape()
        given = with_members(arguments)
        with dry_run.taking_notes(tape.launch) as notes, tape:
            result = call()
        try:
            _check_lists_are_intact(given, with_members(arguments))
            self._check_is_repeatable(notes, inputs)
            replay = write_replay(tape, inputs, result)
            self.paths.path(arguments).remember(state, arguments, _validity(tape, gpu), replay)
        except Unrepeatable as reason:
            self._sightings[key] = _MAX_TAPES + 1
            self._decline(str(reason))
        tape.forget_tensors()
        return result

    def _sight(self, state: Hashable, arguments: dict[str, Any]) -> Hashable | None:
        """Counts a call, and returns its key if it is one to tape."""
        path = self.paths.path(arguments)
        try:
            key: Hashable = path.key(state, arguments)
            earlier = self._sightings.get(key, 0)
        except TypeError:  # an argument cannot be hashed
            return None
        for name, value in arguments.items():
            if _may_change_unseen(value):
                self._decline(f"its argument {name} is an object that may change")
                return None
        if len(self._sightings) >= _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[key] = earlier + 1
        # Not the first call: that may tune, and many shapes come only once.
        return key if 0 < earlier <= _MAX_TAPES else None

    def _check_is_repeatable(self, notes: dry_run.Notes, inputs: Sequence[torch.Tensor]) -> None:
        if notes.unrepeatable:
            raise Unrepeatable(notes.unrepeatable)
        reached = Dependencies(places_read_by(self._function, {})).tensors
        if _is_any_shared(reached, inputs):
            raise Unrepeatable("it can reach an argument's memory through a global too")


def _check_lists_are_intact(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    if before.keys() != after.keys() or any(before[name] is not after[name] for name in before):
        raise Unrepeatable("it changes a list of tensors that it is given")


def _validity(tape: Tape, gpu: int) -> Callable[[], bool]:
    """A replay serves while that GPU is current, and nothing that its kernels read has changed."""
    unchanged = Dependencies.of_all(taped.dependencies for taped in tape.launches).unchanged
    current_device, _ = interface.torch_hooks()
    return lambda: current_device() == gpu and unchanged()


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing with them but call the op."""
    if not tensors or _is_intercepted():
        return False
    return all(_is_plain(tensor) and tensor.device == tensors[0].device for tensor in tensors)


def _is_intercepted() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta or needs_gradient)


def _may_change_unseen(argument: Any) -> bool:
    """Whether it holds an object, such as a module, that stays equal to itself whatever happens to its attributes."""

    def has_object(part: Any) -> bool:
        if type(part) is tuple:
            return any(map(has_object, part))
        hashing: Any = type(part).__hash__
        return hashing is object.__hash__ and not isinstance(part, type | torch.dtype | None)

    return not tensors_in([argument]) and has_object(identity(argument))


def _current_gpu(device: torch.device) -> int | None:
    """Its index, if it is a GPU and the one that new tensors go to."""
    if device.type not in ("cpu", "cuda"):
        return None
    opened = open_device(device)
    if not isinstance(opened, Gpu):
        return None
    current_device, _ = interface.torch_hooks()
    return opened.driver.index if current_device() == opened.driver.index else None


def _is_any_shared(reached: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    """Then the tape cannot tell which of the two a launch was given."""
    return any(_are_plain([tensor.detach()]) and overlaps(tensor, given) for tensor in reached for given in inputs)


def _overlap_in_part(tensors: Sequence[torch.Tensor]) -> bool:
    """Then a view that starts where one does might have been made of another. One given twice fails the guard."""
    pairs = itertools.combinations(tensors, 2)
    return any(a is b or (a.data_ptr() != b.data_ptr() and overlaps(a, b)) for a, b in pairs)


# The body of what `replayed` returns. The state takes the place of a launch's grid, as the first part of the key.
_CALL = """
 if _fly_is_compiling() or _fly_has_mode() or _fly_is_profiled() or _fly_has_notes() or _fly_dry_run.recorder:
  return _fly_function({arguments})
 _fly_state = {readings}, _fly_catalogue.generation, _fly_is_deterministic(), _fly_has_grad()
 return _fly_paths.launch(_fly_state, {arguments})"""
_CALL_SCOPE = settings.READING_SCOPE | {
    "_fly_is_compiling": torch.compiler.is_dynamo_compiling,  # other tracers have modes, or tensors of their own
    "_fly_has_mode": torch._C._is_torch_function_mode_enabled,
    "_fly_is_profiled": torch._C._autograd._profiler_enabled,
    "_fly_has_notes": dry_run.current.get,
    "_fly_dry_run": dry_run,
    "_fly_catalogue": catalogue,
    "_fly_is_deterministic": torch._C._get_deterministic_algorithms,
    "_fly_has_grad": torch.is_grad_enabled,
}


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
    readings = settings.readings([*settings.DISPATCH_VARIABLES, *environment])

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not inspect.isroutine(function):
            raise TypeError(f"fly.replayed takes a function, got {type(function).__name__}")
        signature = inspect.signature(function, follow_wrapped=False)
        if is_variadic(signature):
            raise TypeError(f"{function.__name__} must name each of its parameters, to be replayed")
        body = _CALL.format(arguments=forwarded(signature), readings=readings)
        replayer = _Replayer(function, signature)
        scope = _CALL_SCOPE | {"_fly_function": function, "_fly_paths": replayer.paths}
        return functools.wraps(function)(define(function.__name__, signature, body, scope))

    return decorate if function is None else decorate(function)
