"""Writes the plan that repeats a tape.

For `out = torch.empty_like(x); double[fly.cdiv(x.shape[0], 1024)](x, out); return out`, with x's size varying, that is
in outline:

    @lru_cache
    def numbers(n0):
        if n0 % 4: return None     # the kernel was compiled for a multiple of 4
        n1 = -(-n0 // 1024)
        return (n0,), ((n1, 1, 1), (n0, n0))

    def fits(input0):
        return same_geometry(input0) and numbers(input0.shape[0])

    def replay(input0_at, input0):
        number0, number1 = numbers(input0.shape[0])
        new1 = allocate(number0, (1,), torch.float32)
        new1_at = new1.data_ptr()
        launch_double(input0_at, new1_at, shape=number1)
        return new1

The tensors that only kernels see share one allocation.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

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
from flydsl.runtime.replay.tape import Called, Changed, Given, Launched, Tape
from flydsl.runtime.replay.tensors import Unrepeatable, concrete, mapped
from flydsl.runtime.replay.views import Owner, View
from flydsl.tracing.trace import ScalarKind, TensorKind

_ALIGNMENT = 512  # of each tensor in the shared allocation, as torch's own allocator has it
_KEPT_SIZES = 1024  # for which a plan remembers what follows from them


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
        self._lines: list[str] = []
        self._numbers: dict[str, str] = {}  # the name of each expression that follows from the sizes
        self._allocated: set[Owner] = set()

    def plan(self, *, launches: bool = True) -> Plan:
        """Without its `launches`, it needs no kernel to be compiled."""
        self._lines = []
        self._numbers = {}
        self._allocated = set()
        dependencies = []
        for step in self._tape.steps:
            if isinstance(step, Changed):
                self._write_call(Called(torch.autograd.graph.increment_version, (step.view,)))
            elif isinstance(step, Called):
                self._write_call(step)
            elif launches and 0 not in self._calls[id(step)].sizes:
                dependencies.append(self._write_launch(step, self._calls[id(step)]))
        self._lines.append(f"return {self._expression(self._tape.result)}")
        fits, replay = self._define()
        unchanged = Dependencies.of_all(dependencies).unchanged
        current_device, _ = interface.torch_hooks()
        gpu = self._gpu
        return fits, lambda: current_device() == gpu and unchanged(), replay

    def _define(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        ledger = self._ledger
        extents = self._tape.tensors.symbols
        address_lines = ledger.lines(of_addresses=True)
        sizes = [each for each in ledger.variables if not each.is_address]
        guarded = _names_in(address_lines)
        results = self._numbers | {each.name: each.name for each in sizes if each.name in guarded}
        wanted = "".join(f"{name}, " for name in results.values())
        look_up = f"numbers({', '.join(map(_reading, extents))})"
        tensors = ", ".join(self._inputs)

        numbers = [f"def numbers({', '.join(each.name for each in sizes if not each.expression)}):"]
        numbers += [*ledger.lines(of_addresses=False), f"return ({''.join(f'{text}, ' for text in results)})"]

        fits = [f"def fits({tensors}):", f"if not {self._same_geometry}({tensors}): return None"]
        fits += [f"if (found := {look_up}) is None: return None"] if extents else []
        fits += [f"{wanted} = found"] if wanted and address_lines else []
        fits += [f"{name}_at = {name}.data_ptr()" for name in self._inputs if f"{name}_at" in guarded]
        fits += [*address_lines, "return True"]

        addresses = [f"{name}_at" for name in self._inputs]
        handed_on = [f"given{position}" for position in range(len(self._tape.code.handed_on))]
        replay = [f"def replay({', '.join([*addresses, *self._inputs, *handed_on])}):"]
        replay += [f"{wanted} = {look_up}"] if wanted else []
        replay += self._lines

        scope = dict(ledger.scope)
        exec("\n".join("\n ".join(lines) for lines in (numbers, fits, replay)), scope)
        scope["numbers"] = functools.lru_cache(_KEPT_SIZES)(scope["numbers"])
        return scope["fits" if extents or address_lines else self._same_geometry], scope["replay"]

    def _write_call(self, step: Called) -> None:
        listed = ", ".join(map(self._expression, step.arguments))
        self._lines.append(f"{self._ledger.constant(step.function)}({listed})")

    def _write_launch(self, step: Launched, call: Call) -> Dependencies:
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
        launch = loaded.launcher(concrete(grid), contract.parameters, examples)
        count = len(contract.changing_parameters)
        listed = [self._pointer(each) if isinstance(each, View) else self._expression(each) for each in values[:count]]
        if any(isinstance(number, Symbol) for number in (*grid, *values[count:])):
            listed.append(f"shape={self._number((grid, tuple(values[count:])))}")
        self._lines.append(f"{self._ledger.constant(launch)}({', '.join(listed)})")
        return dependencies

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
            return text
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
        if view.owner not in self._scratch:
            start, offset = self._owner(view.owner), view.offset
        else:
            start, offset = self._shared_allocation(), self._scratch[view.owner] + view.offset
        return f"{start}_at + {self._number(offset)}".removesuffix(" + 0")

    def _owner(self, owner: Owner) -> str:
        """An allocation is made as late as may be, so that the GPU starts early."""
        if not owner.is_input and owner not in self._allocated:
            self._allocated.add(owner)
            whole = self._wholes[owner]
            self._write_allocation(owner.name, whole.sizes, whole.strides, whole.dtype)
        return owner.name

    def _shared_allocation(self) -> str:
        if self._allocated.isdisjoint(self._scratch):
            self._allocated.update(self._scratch)
            last, start = list(self._scratch.items())[-1]
            self._write_allocation("scratch", (start + span_bytes(self._wholes[last]),), (1,), torch.uint8)
        return "scratch"

    def _write_allocation(self, name: str, sizes: Any, strides: Any, dtype: torch.dtype) -> None:
        geometry = f"{self._number(sizes)}, {self._number(strides)}, {self._ledger.constant(dtype)}"
        self._lines.append(f"{name} = {self._allocate}({geometry})")
        self._lines.append(f"{name}_at = {name}.data_ptr()")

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


def _names_in(lines: Sequence[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(lines)))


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
