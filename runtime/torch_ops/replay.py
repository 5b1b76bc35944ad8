"""`@fly.replayed`: a warm call skips the host code, and repeats just its allocations and launches.

The second call with some arguments' geometry is taped. What the tape shows becomes straight-line code, which
`fast_launch` looks up as it does a kernel's plan. A call that does anything else is never replayed.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flydsl.objects.reach import places_read_by
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run, torch_hooks
from flydsl.runtime.calls.arguments import overlaps, slot_value
from flydsl.runtime.calls.constants import identity
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Gpu, open_device
from flydsl.runtime.launch.fast_launch import FastPaths, Launch, define, forwarded
from flydsl.runtime.torch_ops import ops
from flydsl.runtime.tuning import catalogue

P = ParamSpec("P")
T = TypeVar("T")

_ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}
_MAX_SIGHTINGS = 4096
_MAX_TAPES = 16  # of one call, whose replay something keeps putting out of date


class _Unrepeatable(Exception):
    pass


class _Watcher(TorchDispatchMode):
    """Notes a call's allocations, and whether it asks torch for more than those and views."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations: list[torch.Tensor] = []  # kept, so that each has addresses of its own
        self.mutated: list[torch.Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function._schema.name
        if own := ops.DEFINITIONS.get(name):
            self.mutated += [args[index] for index in own.mutated if index < len(args) and args[index] is not None]
            with self:
                return own.run(*args)
        result = function(*args, **kwargs or {})
        if name in _ALLOCATIONS:
            self.allocations.append(result)
        elif not function.is_view:
            dry_run.forbid_replay(f"it calls {name}")
        return result


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


class _Script:
    """The text of a function that takes the inputs' addresses and then the inputs, and does what the tape shows."""

    def __init__(self, inputs: Sequence[torch.Tensor], watcher: _Watcher) -> None:
        self._inputs = inputs
        self._allocations = watcher.allocations
        self._scope: dict[str, Any] = {"allocate": torch_hooks.allocator(inputs[0].device)}
        self._lines: list[str] = []
        self._allocated: set[int] = set()
        for tensor in watcher.mutated:
            self._lines.append(f"{self._constant(torch.autograd.graph.increment_version)}({self._owner(tensor)[0]})")

    def _constant(self, value: Any) -> str:
        self._scope[name := f"constant{len(self._scope)}"] = value
        return name

    def _allocation(self, index: int) -> str:
        """As late as may be, so that the GPU starts early."""
        if index not in self._allocated:
            self._allocated.add(index)
            if (tensor := self._allocations[index]).device != self._inputs[0].device:
                raise _Unrepeatable(f"it allocates on {tensor.device}")
            sizes, strides, dtype = _geometry(tensor)
            self._lines.append(f"new{index} = allocate({sizes}, {strides}, {self._constant(dtype)})")
            self._lines.append(f"new{index}_at = new{index}.data_ptr()")
        return f"new{index}"

    def _owner(self, tensor: torch.Tensor) -> tuple[str, int]:
        """The tensor that it is a view of, and how many bytes into that it starts."""
        for index, whole in enumerate(self._allocations):
            if whole.untyped_storage()._cdata == tensor.untyped_storage()._cdata:
                return self._allocation(index), tensor.data_ptr() - whole.data_ptr()
        for index, given in enumerate(self._inputs):
            if given.data_ptr() == tensor.data_ptr():
                return f"input{index}", 0
        raise _Unrepeatable("it uses a tensor that is neither new nor at the start of an argument")

    def _value(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return self._constant(value)
        if not value.data_ptr():
            return "0"
        owner, offset = self._owner(value)
        return f"{owner}_at + {offset}" if offset else f"{owner}_at"

    def launch(self, launch: Launch, values: Sequence[Any]) -> None:
        listed = ", ".join(map(self._value, values))
        self._lines.append(f"{self._constant(launch)}({listed})")

    def _returned(self, value: Any) -> str:
        if value is None:
            return "None"
        if type(value) is tuple:
            return f"({''.join(f'{self._returned(each)}, ' for each in value)})"
        for index, given in enumerate(self._inputs):
            if value is given:
                return f"input{index}"
        for index, whole in enumerate(self._allocations if type(value) is torch.Tensor and not vars(value) else []):
            is_same = whole.untyped_storage()._cdata == value.untyped_storage()._cdata
            if is_same and (whole.data_ptr(), _geometry(whole)) == (value.data_ptr(), _geometry(value)):
                return self._allocation(index)
        raise _Unrepeatable("it returns something other than its arguments and whole new tensors")

    def finish(self, result: Any) -> Launch:
        returned = self._returned(result)
        names = [f"input{index}" for index in range(len(self._inputs))]
        parameters = ", ".join([*(f"{name}_at" for name in names), *names])
        exec("\n ".join([f"def replay({parameters}):", *self._lines, f"return {returned}"]), self._scope)
        replay: Launch = self._scope["replay"]
        return replay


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
        inputs = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
        if not _is_plain(inputs) or (index := _current_gpu(inputs[0].device)) is None:
            return call()
        path = self.paths.path(arguments)
        try:
            count = self._sightings.get(key := path.key(state, arguments), 0)
        except TypeError:  # an argument cannot be hashed
            return call()
        if others := [name for name, value in arguments.items() if _may_change_unseen(value)]:
            self._decline(f"its argument {others[0]} is an object that may change")
            return call()
        if len(self._sightings) >= _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[key] = count + 1
        # The first call may tune, and many shapes come only once.
        if not 0 < count <= _MAX_TAPES or _overlap_in_part(inputs):
            return call()
        launches: list[tuple[Launch, list[Any], Dependencies]] = []
        with dry_run.rehearse() as notes, _Watcher() as watcher:
            notes.run = functools.partial(_launch_and_note, launches)
            result = call()
        try:
            if notes.unrepeatable:
                raise _Unrepeatable(notes.unrepeatable)
            if _is_any_shared(Dependencies(places_read_by(self._function, {})).tensors, inputs):
                raise _Unrepeatable("it can reach an argument's memory through a global too")
            script = _Script(inputs, watcher)
            for launch, values, _ in launches:
                script.launch(launch, values)
            unchanged = Dependencies.of_all(each for *_, each in launches).unchanged
            current_device = interface.torch_hooks()[0]
            path.remember(state, arguments, lambda: current_device() == index and unchanged(), script.finish(result))
        except _Unrepeatable as reason:
            self._sightings[key] = _MAX_TAPES + 1
            self._decline(str(reason))
        launches.clear()  # generated functions refer to it, and only the collector frees those
        return result


def _launch_and_note(launches: list[Any], kernel: Any, grid: Any, arguments: Any) -> None:
    def note(ready: Any, launch: Launch) -> None:
        if ready.contract.messages:
            dry_run.forbid_replay(f"{kernel!r} prints or asserts")
            return
        slots = (slot for slot in ready.contract.slots if not slot.is_geometry)
        values = [arguments[s.argument] if s.part == "pointer" else slot_value(s, arguments) for s in slots]
        launches.append((launch, values, ready.dependencies))

    kernel._launch_slowly(grid, arguments, note)


def _is_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing with them but call the op."""
    if not tensors or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return False
    return not torch._C._are_functorch_transforms_active() and all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.device == tensors[0].device
        and each.layout == torch.strided
        and not (each.is_nested or each.is_meta or (each.requires_grad and torch.is_grad_enabled()))
        for each in tensors
    )


def _may_change_unseen(argument: Any) -> bool:
    """Whether it holds an object, such as a module, that stays equal to itself whatever happens to its attributes."""

    def has_object(part: Any) -> bool:
        if type(part) is tuple:
            return any(map(has_object, part))
        hashing: Any = type(part).__hash__
        return hashing is object.__hash__ and not isinstance(part, type | torch.dtype | None)

    return not isinstance(argument, torch.Tensor) and has_object(identity(argument))


def _current_gpu(device: torch.device) -> int | None:
    """Its index, if it is a GPU and the one that new tensors go to."""
    if device.type not in ("cpu", "cuda") or not isinstance(opened := open_device(device), Gpu):
        return None
    return opened.driver.index if interface.torch_hooks()[0]() == opened.driver.index else None


def _is_any_shared(reached: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> bool:
    """Then the tape cannot tell which of the two a launch was given."""
    return any(_is_plain([tensor.detach()]) and overlaps(tensor, given) for tensor in reached for given in inputs)


def _overlap_in_part(tensors: Sequence[torch.Tensor]) -> bool:
    """Then a view that starts where one does might have been made of another. One given twice fails the guard."""
    pairs = itertools.combinations(tensors, 2)
    return any(a is b or (a.data_ptr() != b.data_ptr() and overlaps(a, b)) for a, b in pairs)


_CALL = """
 if _fly_is_compiling() or _fly_has_mode() or _fly_is_profiled() or _fly_rehearsed() or _fly_rehearsal.recorder:
  return _fly_function({arguments})
 _fly_state = {readings}, _fly_catalogue.generation, _fly_is_deterministic(), _fly_has_grad()
 return _fly_paths.launch(_fly_state, {arguments})"""
_CALL_SCOPE = settings.READING_SCOPE | {
    "_fly_is_compiling": torch.compiler.is_dynamo_compiling,  # other tracers have modes, or tensors of their own
    "_fly_has_mode": torch._C._is_torch_function_mode_enabled,
    "_fly_is_profiled": torch._C._autograd._profiler_enabled,
    "_fly_rehearsed": dry_run.current.get,
    "_fly_rehearsal": dry_run,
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
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in signature.parameters.values()):
            raise TypeError(f"{function.__name__} must name each of its parameters, to be replayed")
        body = _CALL.format(arguments=forwarded(signature), readings=readings)
        scope = _CALL_SCOPE | {"_fly_function": function, "_fly_paths": _Replayer(function, signature).paths}
        return functools.wraps(function)(define(function.__name__, signature, body, scope))

    return decorate if function is None else decorate(function)
