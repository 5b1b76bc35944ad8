"""Tapes one call's allocations and launches, and writes the function that repeats them.

For `out = torch.empty_like(x); double[n](x, out); return out`, that is in outline:

    def replay(input0_at, input0):
        new0 = allocate((5000,), (1,), torch.float32)
        new0_at = new0.data_ptr()
        launch_double(input0_at, new0_at)
        return new0
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from flydsl.runtime.calls import dry_run, torch_hooks
from flydsl.runtime.calls.arguments import parameter_value
from flydsl.runtime.calls.tuples import tensors_in, with_members
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.fast_launch import Launch
from flydsl.runtime.launch.kernel import Kernel, Ready
from flydsl.runtime.torch_ops import ops

_ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}


class Unrepeatable(Exception):
    """Its text says why, for the log."""


class TapedLaunch(NamedTuple):
    launch: Launch
    values: list[Any]  # with a tensor for each pointer
    dependencies: Dependencies


class Tape(TorchDispatchMode):
    """Notes a call's allocations and launches, and whether it asks torch for more than those and views."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations: list[torch.Tensor] = []  # kept, so that each has addresses of its own
        self.mutated: list[torch.Tensor] = []
        self.launches: list[TapedLaunch] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function._schema.name
        if own := ops.DEFINITIONS.get(name):
            self.mutated += tensors_in([args[index] for index in own.mutated if index < len(args)])
            with self:
                return own.run(*args)
        result = function(*args, **(kwargs or {}))
        if name in _ALLOCATIONS:
            self.allocations.append(result)
        elif not function.is_view:
            dry_run.forbid_replay(f"it calls {name}")
        return result

    def launch(self, kernel: Kernel, grid: Any, arguments: dict[str, Any]) -> None:
        """A `dry_run.Launcher`, which runs the launch as well as noting it."""

        def note(ready: Ready, launch: Launch) -> None:
            if ready.contract.messages:
                dry_run.forbid_replay(f"{kernel!r} prints or asserts")
                return
            flat = with_members(arguments)
            values = [
                flat[parameter.argument] if parameter.part == "pointer" else parameter_value(parameter, flat)
                for parameter in ready.contract.changing_parameters
            ]
            self.launches.append(TapedLaunch(launch, values, ready.dependencies))

        kernel._launch_slowly(grid, arguments, note)

    def forget_tensors(self) -> None:
        """Generated functions refer to a tape, and only the collector frees those."""
        self.allocations.clear()
        self.mutated.clear()
        self.launches.clear()


def write_replay(tape: Tape, inputs: Sequence[torch.Tensor], result: Any) -> Launch:
    """A function that takes the inputs' addresses and then the inputs, and does what the tape shows."""
    script = _Script(inputs, tape.allocations)
    for tensor in tape.mutated:
        script.mark_as_changed(tensor)
    for taped in tape.launches:
        script.launch(taped.launch, taped.values)
    return script.finish(result)


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(a.untyped_storage()._cdata == b.untyped_storage()._cdata)


def _is_all_of(view: torch.Tensor, whole: torch.Tensor) -> bool:
    return _share_storage(view, whole) and view.data_ptr() == whole.data_ptr() and _geometry(view) == _geometry(whole)


class _Script:
    def __init__(self, inputs: Sequence[torch.Tensor], allocations: Sequence[torch.Tensor]) -> None:
        self._inputs = inputs
        self._allocations = allocations
        self._scope: dict[str, Any] = {"allocate": torch_hooks.allocator(inputs[0].device)}
        self._lines: list[str] = []
        self._allocated: set[int] = set()

    def mark_as_changed(self, tensor: torch.Tensor) -> None:
        increment = self._constant(torch.autograd.graph.increment_version)
        owner, _ = self._owner(tensor)
        self._lines.append(f"{increment}({owner})")

    def launch(self, launch: Launch, values: Sequence[Any]) -> None:
        listed = ", ".join(map(self._value, values))
        self._lines.append(f"{self._constant(launch)}({listed})")

    def finish(self, result: Any) -> Launch:
        returned = self._returned(result)
        inputs = [f"input{index}" for index in range(len(self._inputs))]
        addresses = [f"{name}_at" for name in inputs]
        lines = [f"def replay({', '.join(addresses + inputs)}):", *self._lines, f"return {returned}"]
        exec("\n ".join(lines), self._scope)
        replay: Launch = self._scope["replay"]
        return replay

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._scope)}"
        self._scope[name] = value
        return name

    def _allocation(self, index: int) -> str:
        """It is made as late as may be, so that the GPU starts early."""
        name = f"new{index}"
        if index not in self._allocated:
            self._allocated.add(index)
            tensor = self._allocations[index]
            if tensor.device != self._inputs[0].device:
                raise Unrepeatable(f"it allocates on {tensor.device}")
            sizes, strides, dtype = _geometry(tensor)
            self._lines.append(f"{name} = allocate({sizes}, {strides}, {self._constant(dtype)})")
            self._lines.append(f"{name}_at = {name}.data_ptr()")
        return name

    def _owner(self, tensor: torch.Tensor) -> tuple[str, int]:
        """The tensor that it is a view of, and how many bytes into that it starts."""
        for index, whole in enumerate(self._allocations):
            if _share_storage(whole, tensor):
                return self._allocation(index), tensor.data_ptr() - whole.data_ptr()
        for index, given in enumerate(self._inputs):
            if given.data_ptr() == tensor.data_ptr():
                return f"input{index}", 0
        raise Unrepeatable("it uses a tensor that is neither new nor at the start of an argument")

    def _value(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return self._constant(value)
        if not value.data_ptr():
            return "0"
        owner, offset = self._owner(value)
        return f"{owner}_at + {offset}" if offset else f"{owner}_at"

    def _returned(self, value: Any) -> str:
        if value is None:
            return "None"
        if type(value) is tuple:
            items = "".join(f"{self._returned(item)}, " for item in value)
            return f"({items})"
        for index, given in enumerate(self._inputs):
            if value is given:
                return f"input{index}"
        if type(value) is torch.Tensor and not vars(value):  # a replay would lose a subclass, or an attribute
            for index, whole in enumerate(self._allocations):
                if _is_all_of(value, whole):
                    return self._allocation(index)
        raise Unrepeatable("it returns something other than its arguments and whole new tensors")
