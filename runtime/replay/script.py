"""Writes the plan that repeats a tape.

For `out = torch.empty_like(x); double[fly.cdiv(x.shape[0], 1024)](x, out); return out`, with x's size varying, that is
in outline:

    @lru_cache
    def numbers(n0):
        if n0 % 4: return None     # the kernel was compiled for a multiple of 4
        n1 = -(-n0 // 1024)
        return (n0,), [((n1, 1, 1), (n0, n0))]

    def fits(input0):
        return same_geometry(input0) and numbers(input0.shape[0])

    def replay(found, input0_at, input0):     # `found` is what `fits` returned
        number0, shapes = found
        frame = idle.pop()
        frame.prepare(shapes, current_stream())
        pack0, go0 = frame.functions
        new1 = allocate(number0, (1,), torch.float32)
        pack0(input0_at, new1.data_ptr())
        go0()
        idle.append(frame)
        return new1

The tensors that only kernels see share one allocation.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from flydsl.ir import Parameter
from flydsl.runtime.calls import torch_hooks
from flydsl.runtime.calls.arguments import VECTOR_BYTES, geometry_kind, integer_kind, parameter_value
from flydsl.runtime.calls.grid import check_grid
from flydsl.runtime.calls.symbols import Symbol, text_of, value_of
from flydsl.runtime.calls.tensors import span_bytes
from flydsl.runtime.drivers import interface
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import OnGpu
from flydsl.runtime.launch.kernel import Call
from flydsl.runtime.launch.plans import Plan
from flydsl.runtime.replay.frames import Frame
from flydsl.runtime.replay.tape import Called, Changed, Given, Launched, Tape
from flydsl.runtime.replay.tensors import Unrepeatable, concrete, mapped
from flydsl.runtime.replay.views import Owner, View
from flydsl.tracing.trace import ScalarKind, TensorKind

_ALIGNMENT = 512  # of each tensor in the shared allocation, as torch's own allocator has it
_KEPT_SIZES = 16  # for which a plan remembers what follows from them


class _Launch(NamedTuple):
    new_slot: Callable[[], interface.Slot]
    shape: Any  # its entry in a frame's `Shapes`
    functions: list[str]  # the names that the lines give its part of a frame's
    dependencies: Dependencies


class Script:
    """It keeps no tensor, so its plan can be written long after the call."""

    def __init__(self, tape: Tape, calls: Sequence[Call], inputs: Sequence[torch.Tensor], gpu: int) -> None:
        self._tape = tape
        self._ledger = tape.tensors.ledger
        self._wholes = tape.tensors.wholes
        self._gpu = gpu
        self._inputs = [f"input{index}" for index in range(len(inputs))]
        self._same_geometry = self._ledger.constant(torch_hooks.same_geometry(inputs, tape.tensors.symbols))
        self._allocate = self._ledger.constant(torch_hooks.allocator(inputs[0].device))
        launches = [step for step in tape.steps if isinstance(step, Launched)]
        self._calls = {id(step): call for step, call in zip(launches, calls)}
        for step, call in zip(launches, calls):
            _guard_specialisation(step, call)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._lines: list[str] = []
        self._numbers: dict[str, str] = {}  # the name of each expression that follows from the sizes
        self._written: set[str] = set()  # the names of the tensors and addresses that the lines have made
        self._launches: list[_Launch] = []

    def plan(self, *, launches: bool = True) -> Plan:
        """Without its `launches`, it needs no kernel to be compiled."""
        self._start_afresh()
        for step in self._tape.steps:
            if isinstance(step, Changed):
                self._write_call(Called(torch.autograd.graph.increment_version, (step.view,)))
            elif isinstance(step, Called):
                self._write_call(step)
            elif launches and 0 not in self._calls[id(step)].sizes:
                self._write_launch(step, self._calls[id(step)])
        returned = self._expression(self._tape.result)
        if self._launches:
            self._write_frame()
        self._lines.append(f"return {returned}")
        fits, replay = self._define()
        unchanged = Dependencies.of_all(launch.dependencies for launch in self._launches).unchanged
        current_device, _ = interface.torch_hooks()
        gpu = self._gpu
        return fits, lambda: current_device() == gpu and unchanged(), replay

    def _write_frame(self) -> None:
        """Around the other lines."""
        constant = self._ledger.constant
        new_frame = functools.partial(Frame, [launch.new_slot for launch in self._launches])
        idle = constant([new_frame()])
        _, current_stream = interface.torch_hooks()
        shapes = self._number(tuple(launch.shape for launch in self._launches))
        self._lines[:0] = [
            f"try: frame = {idle}.pop()",
            f"except IndexError: frame = {constant(new_frame)}()",
            f"stream = {constant(current_stream)}({self._gpu})",
            f"if frame.shapes is not {shapes} or frame.stream != stream: frame.prepare({shapes}, stream)",
            f"{', '.join(name for launch in self._launches for name in launch.functions)} = frame.functions",
        ]
        self._lines.append(f"{idle}.append(frame)")

    def _define(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        ledger = self._ledger
        extents = self._tape.tensors.symbols
        address_lines = ledger.lines(of_addresses=True)
        guarded = set(re.findall(r"\w+", " ".join(address_lines)))
        sizes = [each for each in ledger.variables if not each.is_address]
        results = self._numbers | {each.name: each.name for each in sizes if each.name in guarded}
        unpacking = [f"{', '.join(results.values())}, = found"] if results else []
        tensors = ", ".join(self._inputs)

        numbers = [f"def numbers({', '.join(each.name for each in sizes if not each.expression)}):"]
        numbers += [*ledger.lines(of_addresses=False), f"return {', '.join(results) or None},"]

        fits = [f"def fits({tensors}):", f"if not {self._same_geometry}({tensors}): return None"]
        fits.append(f"found = numbers({', '.join(map(_reading, extents))})")
        if address_lines:
            fits += ["if not found: return None", *unpacking]
            fits += [f"{name}_at = {name}.data_ptr()" for name in self._inputs if f"{name}_at" in guarded]
        fits += [*address_lines, "return found"]

        addresses = [f"{name}_at" for name in self._inputs]
        handed_on = [f"given{position}" for position in range(len(self._tape.code.handed_on))]
        replay = [f"def replay(found, {', '.join([*addresses, *self._inputs, *handed_on])}):", *unpacking, *self._lines]

        scope = dict(ledger.scope)
        exec("\n".join("\n ".join(lines) for lines in (numbers, fits, replay)), scope)
        scope["numbers"] = functools.lru_cache(_KEPT_SIZES)(scope["numbers"])
        return scope["fits" if extents or address_lines else self._same_geometry], scope["replay"]

    def _write_call(self, step: Called) -> None:
        listed = ", ".join(map(self._expression, step.arguments))
        self._lines.append(f"{self._ledger.constant(step.function)}({listed})")

    def _write_launch(self, step: Launched, call: Call) -> None:
        kernel = step.kernel
        contract, dependencies, loaded = kernel._prepare(call)
        if contract.messages:
            raise Unrepeatable(f"{kernel!r} prints or asserts")
        assert isinstance(loaded, OnGpu)
        grid = check_grid(step.grid, call.target, kernel._options)
        loaded.check_grid(grid)
        for name, view in step.arguments.items():
            if isinstance(view, View):
                contract.check_geometry(kernel._name, name, view)

        values = [_value(parameter, step.arguments) for parameter in contract.parameters]
        examples = [0 if isinstance(value, View) else value_of(value) for value in values]
        new_slot = loaded.slots(concrete(grid), contract.parameters, examples)
        count = len(contract.changing_parameters)
        listed = [self._pointer(each) if isinstance(each, View) else self._expression(each) for each in values[:count]]
        varies = any(isinstance(number, Symbol) for number in (*grid, *values[count:]))

        index = len(self._launches)
        maps = {f"map{index}_{position}": listed[number] for position, (number, _) in enumerate(new_slot().maps)}
        self._lines += [
            f"pack{index}({', '.join(listed)})",
            *(f"{name}({address})" for name, address in maps.items()),
            f"if status := go{index}(): frame.slots[{index}].recover(status)",
        ]
        shape = (grid, tuple(values[count:])) if varies else None
        self._launches.append(_Launch(new_slot, shape, [f"pack{index}", *maps, f"go{index}"], dependencies))

    def _expression(self, value: Any) -> str:
        if isinstance(value, View):
            return self._tensor(value)
        if isinstance(value, Given):
            return f"{'float' if value.is_float else ''}(given{value.position})"
        if isinstance(value, Symbol):
            return self._number(value)
        if not isinstance(value, tuple | list):
            return self._ledger.constant(value)
        items = "".join(f"{self._expression(item)}, " for item in value)
        if hasattr(value, "_make"):
            return f"{self._ledger.constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _number(self, value: Any) -> str:
        """An integer, or tuples of them. If it follows from the sizes, it is worked out once for each."""
        if isinstance(value, Symbol) and value.variable.is_address:
            raise Unrepeatable("it passes an address on as a number")
        text = _spelled(value)
        if text == _spelled(concrete(value)):
            return self._ledger.constant(concrete(value)) if isinstance(value, tuple) else text
        return self._numbers.setdefault(text, f"number{len(self._numbers)}")

    def _tensor(self, view: View) -> str:
        whole = self._wholes[view.owner]
        name = self._owner(view.owner)
        if view.dtype.itemsize != whole.dtype.itemsize:
            raise Unrepeatable("it needs a view with elements of another size")
        tensor = name if view.dtype is whole.dtype else f"{name}.view({self._expression(view.dtype)})"
        if _geometry(view) == _geometry(whole):
            return tensor
        sizes, strides, offset = map(self._number, (view.sizes, view.strides, view.offset // view.dtype.itemsize))
        return f"{tensor}.as_strided({sizes}, {strides}, {name}.storage_offset() + {offset})"

    def _pointer(self, view: View) -> str:
        if not view.numel():
            return "0"
        if view.owner in self._scratch:
            start, offset = self._shared_allocation(), self._scratch[view.owner] + view.offset
        else:
            start, offset = self._owner(view.owner), view.offset
        if not view.owner.is_input:
            self._write_once(f"{start}_at", f"{start}.data_ptr()")
        return f"{start}_at + {self._number(offset)}".removesuffix(" + 0")

    def _owner(self, owner: Owner) -> str:
        """An allocation is made as late as may be, so that the GPU starts early."""
        if not owner.is_input:
            whole = self._wholes[owner]
            self._write_once(owner.name, self._allocation(whole.sizes, whole.strides, whole.dtype))
        return owner.name

    def _shared_allocation(self) -> str:
        last, start = list(self._scratch.items())[-1]
        self._write_once("scratch", self._allocation((start + span_bytes(self._wholes[last]),), (1,), torch.uint8))
        return "scratch"

    def _allocation(self, sizes: Any, strides: Any, dtype: torch.dtype) -> str:
        return f"{self._allocate}({self._number(sizes)}, {self._number(strides)}, {self._ledger.constant(dtype)})"

    def _write_once(self, name: str, expression: str) -> None:
        if name not in self._written:
            self._written.add(name)
            self._lines.append(f"{name} = {expression}")

    @functools.cached_property
    def _scratch(self) -> dict[Owner, Any]:
        """Where each allocation that is never needed as a tensor starts in the shared one."""
        needed = set()
        whole_uses = [self._tape.result, *(step.arguments for step in self._tape.steps if isinstance(step, Called))]
        mapped(lambda each: needed.add(each.owner) if isinstance(each, View) else None, whole_uses)
        owners = [owner for owner in self._wholes if not owner.is_input and owner not in needed]
        rooms = [(span_bytes(self._wholes[owner]) + (_ALIGNMENT - 1)) & -_ALIGNMENT for owner in owners]
        return dict(zip(owners, itertools.accumulate(rooms, initial=0)))


def _spelled(value: Any) -> str:
    return f"({''.join(f'{_spelled(item)}, ' for item in value)})" if isinstance(value, tuple) else text_of(value)


def _reading(extent: torch_hooks.Extent) -> str:
    index, part, axis = extent
    return f"input{index}.shape[{axis}]" if part == "size" else f"input{index}.stride({axis})"


def _geometry(view: View) -> Any:
    """The same for two views only if they are alike in every call."""
    return _spelled((view.offset, view.sizes, view.strides))


def _value(parameter: Parameter, arguments: dict[str, Any]) -> Any:
    argument = arguments[parameter.argument]
    stays_symbolic = isinstance(argument, Symbol) and parameter.dtype.is_integer
    return argument if parameter.part == "pointer" or stays_symbolic else parameter_value(parameter, arguments)


def _guard_specialisation(step: Launched, call: Call) -> None:
    """Asks of the symbols all that chose the launch's compiled kernel. The key has the inputs' own addresses' part."""
    check_grid(step.grid, call.target, step.kernel._options)
    views = []
    for name, argument in step.arguments.items():
        kind = call.kinds[name]
        if isinstance(kind, TensorKind):
            geometry_kind(argument, kind.dtype)
            int(argument.offset % VECTOR_BYTES)
            views += [argument] if argument.numel() else []
        elif isinstance(kind, ScalarKind) and isinstance(argument, Symbol):
            integer_kind(name, argument)
    for a, b in itertools.combinations(views, 2):
        if a.owner == b.owner:
            bool(a.offset - b.offset)
        elif a.owner.is_input and b.owner.is_input and (a.offset or b.offset):
            bool(a.data_ptr() - b.data_ptr())
