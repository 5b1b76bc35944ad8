"""The slow path of a replayed call: run it, tape it if that is worth while, and leave a plan for the next."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._device import DeviceContext

from flydsl.objects.reach import places_read_by
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run, torch_hooks
from flydsl.runtime.calls.constants import identity
from flydsl.runtime.calls.torch_hooks import Extent
from flydsl.runtime.calls.tuples import is_record, is_tensor_tuple, with_fields
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Gpu, open_device
from flydsl.runtime.launch.fast_launch import FastPaths
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.replay.history import History, geometry_of
from flydsl.runtime.replay.script import Script
from flydsl.runtime.replay.tape import HostCode, Tape
from flydsl.runtime.replay.tensors import Unrepeatable

_MAX_HISTORIES = 1024


class _OnDevice(NamedTuple):
    """The state of a call under `torch.set_default_device`."""

    device: torch.device
    state: Hashable


class Replayer:
    def __init__(self, code: HostCode) -> None:
        self.code = code
        in_order = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in code.signature.parameters]
        self.paths = FastPaths(
            code.name, inspect.Signature(in_order), self._call_slowly, replays=True, unkeyed=code.handed_on
        )
        self._histories: dict[Hashable, History] = {}
        self._said: set[str] = set()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            settings.log(f"{self.code.name} is {text}")

    def call_watched(self, state: Hashable, *values: Any) -> Any:
        """Under a torch mode, or while notes are taken. Only a default device and `fly.precompile` allow a plan."""
        notes = dry_run.current.get()
        modes = torch_hooks.function_modes()
        has_only_a_device = len(modes) == 1 and type(modes[0]) is DeviceContext
        if (notes and not notes.understudy) or (modes and not has_only_a_device):
            return self._bound(dict(zip(self.code.signature.parameters, values)))()
        paths = notes.understudy(self).paths if notes and notes.understudy else self.paths
        if not modes:
            return paths.launch(state, *values)
        torch._C._pop_torch_function_stack()  # or it would be asked about every tensor's address
        try:
            return paths.launch(_OnDevice(modes[0].device, state), *values)
        finally:
            torch._C._push_on_torch_function_stack(modes[0])

    def _bound(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        bound = inspect.BoundArguments(self.code.signature, arguments)
        return functools.partial(self.code.run, *bound.args, **bound.kwargs)

    def _call_slowly(self, state: Hashable, arguments: dict[str, Any]) -> Any:
        call = self._bound(arguments)
        if isinstance(state, _OnDevice) and not self.code.is_op:  # the dispatcher hides it from an op's function
            call = functools.partial(_with_default_device, state.device, call)
        given = with_fields(arguments)
        inputs = [value for value in given.values() if isinstance(value, torch.Tensor)]
        gpu = _current_gpu(inputs[0].device) if _are_plain(inputs) else None
        history = None if gpu is None else self._history(state, arguments, given)
        if gpu is None or history is None:
            return call()
        geometry = geometry_of(inputs)
        varying = history.meet(geometry)
        if varying is None:
            return call()

        notes = dry_run.current.get()
        real = Tape(self.code, inputs, notes.launcher if notes else Kernel._launch_slowly)
        result = real.run(call)
        try:
            self._check_is_repeatable(real, inputs)
            _check_lists_are_intact(given, with_fields(arguments))
            tape = self._with_symbols(real, call, inputs, varying)
            self._keep(state, arguments, Script(tape, real.calls, inputs, gpu))
            if varying:
                history.note_outcome(generalised=bool(tape.tensors.symbols))
        except Unrepeatable as reason:
            history.give_up(geometry)
            self._say(f"not replayed: {reason}")
        return result

    def _keep(self, state: Hashable, arguments: dict[str, Any], script: Script) -> None:
        path = self.paths.path(arguments)
        path.plans.add(path.place(state, arguments), script.plan())

    def _history(self, state: Hashable, arguments: dict[str, Any], given: Mapping[str, Any]) -> History | None:
        """None if calls like this one can have no plan."""
        try:
            path = self.paths.path(arguments)
            key = path, path.place(state, arguments).key
            if history := self._histories.get(key):
                return history
        except TypeError:  # an argument cannot be hashed
            return None
        for name, value in given.items():
            if _may_change_unseen(value):
                self._say(f"not replayed: its argument {name} is an object that may change")
                return None
        if len(self._histories) >= _MAX_HISTORIES:
            self._histories.clear()
        return self._histories.setdefault(key, History())

    def _check_is_repeatable(self, tape: Tape, inputs: Sequence[torch.Tensor]) -> None:
        if tape.fault:
            raise Unrepeatable(tape.fault)
        reached = Dependencies(places_read_by(self.code.skipped, {})).tensors if self.code.skipped else []
        if any(tensor is given for tensor in reached for given in inputs):  # the tape cannot tell which a launch had
            raise Unrepeatable("it can reach an argument through a global too")

    def _with_symbols(
        self, real: Tape, call: Callable[[], Any], inputs: Sequence[torch.Tensor], varying: set[Extent]
    ) -> Tape:
        """The tape that serves the most calls."""
        while varying or real.reads_addresses:
            tape = Tape(self.code, inputs, None, varying)
            fault = _fault_of_dry_run(tape, call, real)
            if fault and not varying:
                raise Unrepeatable(fault)
            pinned = tape.tensors.pinned()
            if not (fault or pinned):
                return tape
            varying = set() if fault else varying - pinned.keys()
            if not varying:
                reason = fault or f"it needs the size as an int, as len(x) does, at {min(pinned.values())}"
                self._say(f"planned for each size anew: {reason}")
        return real


def _with_default_device(device: torch.device, call: Callable[[], Any]) -> Any:
    with device:
        return call()


def _fault_of_dry_run(tape: Tape, call: Callable[[], Any], real: Tape) -> str | None:
    try:
        tape.run(call)
    except Exception as error:  # which is the symbols' doing, as the real run has succeeded
        return tape.fault or f"with symbols for its sizes and addresses, it raises {error!r}"
    if tape.fault or tape.agrees_with(real):
        return tape.fault
    return "with symbols for its sizes and addresses, it does something else"


def _check_lists_are_intact(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    if before.keys() != after.keys() or any(before[name] is not after[name] for name in before):
        raise Unrepeatable("it changes a list of tensors that it is given")


def _are_plain(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would do nothing with them but call an op, if no gradient is needed."""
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
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_neg() or tensor.is_conj())


def _may_change_unseen(argument: Any) -> bool:
    """Whether it holds an object, such as a module, that stays equal to itself whatever happens to its attributes."""

    def has_object(part: Any) -> bool:
        if type(part) is tuple:
            return any(map(has_object, part))
        hashing: Any = type(part).__hash__
        return hashing is object.__hash__ and not isinstance(part, type | torch.dtype | None)

    is_opened = isinstance(argument, torch.Tensor) or is_tensor_tuple(argument) or is_record(argument)
    return not is_opened and has_object(identity(argument))


def _current_gpu(device: torch.device) -> int | None:
    """Its index, if it is a GPU and the one that new tensors go to."""
    if device.type not in ("cpu", "cuda"):
        return None
    opened = open_device(device)
    if not isinstance(opened, Gpu):
        return None
    current_device, _ = interface.torch_hooks()
    return opened.driver.index if current_device() == opened.driver.index else None
