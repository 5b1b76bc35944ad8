"""`@fly.op`: a torch op whose checks, outputs, schema and fake implementation all come from one signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch
from torch._subclasses.fake_tensor import is_fake

from flydsl.runtime.calls import dry_run, undeclared_writes
from flydsl.runtime.calls.tuples import named_tensors, tensors_in
from flydsl.runtime.torch_ops import gradients
from flydsl.runtime.torch_ops.checks import Checked, Output, check_call, check_kinds
from flydsl.runtime.torch_ops.signature import Parameter, Signature, parse_signature

DEFINITIONS: dict[str, Definition] = {}  # of every op, by its name

_registrations: dict[str, _Registration] = {}
_MAX_CHECKED = 4096
_MAX_WATCHED = 32  # calls that differ only in their scalars: one that counts steps must not keep launches slow


class Op(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        """As `torch.library.register_autograd`. Without it, a backward pass through the op raises."""


def op(name: str, signature: str) -> Callable[[Callable[..., None]], Op]:
    """Registers a function that launches kernels as the torch op `namespace::name`.

    The function takes the signature's inputs and then its outputs, already allocated, and fills the outputs. What
    the decorator returns takes just the inputs, and returns the outputs: one tensor, a tuple, or None.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"an op's name must look like 'namespace::name', got {name!r}")
    parsed = parse_signature(signature)

    def decorate(function: Callable[..., None]) -> Op:
        definition = Definition(name, parsed, function)
        if name in _registrations:  # defined again, as when a notebook's cell is run twice
            _registrations.pop(name).destroy()
        registration = _Registration(definition)
        _registrations[name] = registration
        DEFINITIONS[name] = definition
        return _public_function(definition, registration)

    return decorate


class Definition:
    """What torch's dispatcher calls."""

    def __init__(self, name: str, signature: Signature, function: Callable[..., object]) -> None:
        expected = [parameter.name for parameter in (*signature.inputs, *signature.outputs)]
        if list(inspect.signature(function).parameters) != expected:
            raise TypeError(f"the function for {name} must take exactly ({', '.join(expected)})")
        self.name = name
        self.signature = signature
        self.function = function
        self.defaults = tuple(parameter.default for parameter in signature.inputs)
        self.mutated = [index for index, parameter in enumerate(signature.inputs) if parameter.mutated]
        self._has_lists = any(parameter.is_list for parameter in signature.inputs)
        self._checked: dict[Any, Checked] = {}
        self._watched: Counter[Any] = Counter()  # calls, by their tensors' part of the key

    def run(self, *given: Any) -> Any:
        arguments = given + self.defaults[len(given) :]  # the dispatcher drops trailing defaults
        key = _key_with_lists(arguments) if self._has_lists else _key(arguments)
        if checked := self._checked.get(key):
            outputs = _allocate(checked.outputs, checked.device)
            returned = self.function(*arguments, *outputs)
        else:
            outputs, returned = self._run_first(key, arguments)
        if returned is not None:
            raise TypeError(f"the function for {self.name} must fill its outputs, and return nothing")
        for index in self.mutated:
            if arguments[index] is not None:
                torch.autograd.graph.increment_version(arguments[index])
        return _returned(outputs)

    def _run_first(self, key: tuple[Any, ...], arguments: Sequence[Any]) -> tuple[list[torch.Tensor], object]:
        """Checks a call unlike any before it, and what it writes. Returns the outputs and the function's result."""
        checked = check_call(self.name, self.signature, arguments)
        outputs = _allocate(checked.outputs, checked.device)
        if not undeclared_writes.can_watch():
            return outputs, self.function(*arguments, *outputs)
        if len(self._checked) > _MAX_CHECKED:
            self._checked.clear()
        if len(self._watched) > _MAX_CHECKED:
            self._watched.clear()
        tensors = tuple(part for parameter, part in zip(self.signature.inputs, key) if not parameter.scalar)
        with contextlib.ExitStack() as stack:
            if self._watched[tensors] < _MAX_WATCHED:
                stack.enter_context(undeclared_writes.watching(self._call(arguments)))
            returned = self.function(*arguments, *outputs)
        self._watched[tensors] += 1
        self._checked[key] = checked
        return outputs, returned

    def _call(self, arguments: Sequence[Any]) -> undeclared_writes.OpCall:
        read_only: dict[str, torch.Tensor] = {}
        mutable = []
        for parameter, value in zip(self.signature.inputs, arguments):
            if parameter.mutated:
                mutable += tensors_in([value])
            else:
                read_only |= named_tensors({parameter.name: value})
        return undeclared_writes.OpCall(self.name, read_only, mutable)

    def fake(self, *given: Any) -> Any:
        if dry_run.recorder and not any(map(is_fake, given)):  # meta tensors, which stand for a GPU's in a build
            return self.run(*given)
        checked = check_call(self.name, self.signature, given + self.defaults[len(given) :])
        return _returned(_allocate(checked.outputs, checked.device))


def _key(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """All that the checks look at."""
    return tuple([(a.shape, a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in arguments])


def _key_with_lists(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return _key([_key(argument) if isinstance(argument, list) else argument for argument in arguments])


def _allocate(outputs: Sequence[Output], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs]


def _returned(outputs: list[torch.Tensor]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    return tuple(outputs) if outputs else None


def _schema(signature: Signature) -> str:
    """The signature in torch's own notation."""
    inputs = ", ".join(_declaration(index, parameter) for index, parameter in enumerate(signature.inputs))
    outputs = ", ".join("Tensor" for _ in signature.outputs)
    return f"({inputs}) -> ({outputs})"


def _declaration(index: int, parameter: Parameter) -> str:
    if parameter.scalar:
        kind = "SymInt" if parameter.scalar == "int" else parameter.scalar
    else:
        kind = f"Tensor(a{index}!)" if parameter.mutated else "Tensor"
    if parameter.is_list:
        kind += "[]"
    if parameter.optional:
        kind += "?"
    default = f"={parameter.default!r}" if parameter.has_default else ""
    return f"{kind} {parameter.name}{default}"


class _Registration:
    """An op lasts as long as its library. Its gradient has a second one, so that a formula can replace the refusal."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._namespace, name = definition.name.split("::")
        self._library = self._new_library()
        self._library.define(name + _schema(definition.signature), tags=(torch.Tag.pt2_compliant_tag,))
        self._library.impl(name, definition.run, "CompositeExplicitAutograd")
        torch.library.register_fake(definition.name, definition.fake, lib=self._library)
        self.overload = torch_op(definition.name).default
        refusal = gradients.refusing(self.overload, definition.name, definition.mutated)
        self._gradient_library = self._new_library()
        self._gradient_library.impl(name, refusal, "Autograd", with_keyset=True)

    def _new_library(self) -> Any:
        return torch.library.Library(self._namespace, "FRAGMENT")  # type: ignore[no-untyped-call]

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        name = self._definition.name
        if self._definition.mutated:
            raise TypeError(f"{name} writes to an input, and torch takes no formula for such an op")
        self._gradient_library._destroy()
        self._gradient_library = self._new_library()
        torch.library.register_autograd(name, backward, setup_context=setup_context, lib=self._gradient_library)

    def destroy(self) -> None:
        self._gradient_library._destroy()
        self._library._destroy()


def torch_op(name: str) -> Any:
    namespace, own_name = name.split("::")
    return getattr(getattr(torch.ops, namespace), own_name)


def _python_signature(signature: Signature) -> inspect.Signature:
    parameters = []
    for each in signature.inputs:
        default = each.default if each.has_default else inspect.Parameter.empty
        parameters.append(inspect.Parameter(each.name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default))
    return inspect.Signature(parameters)


def _public_function(definition: Definition, registration: _Registration) -> Op:
    overload = registration.overload
    public = _python_signature(definition.signature)

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return overload(*args, **kwargs)
        try:
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*args, **kwargs):
                return overload(*args, **kwargs)
            with torch._C._AutoDispatchBelowAutograd():  # which has a kernel in Python, and nothing to do
                return overload(*args, **kwargs)
        except RuntimeError:
            # The dispatcher refuses an argument of the wrong kind in its own terms.
            check_kinds(definition.name, definition.signature, public.bind(*args, **kwargs).arguments)
            raise

    functools.update_wrapper(call, definition.function)
    del call.__wrapped__  # type: ignore[attr-defined]
    vars(call).update(__signature__=public, register_autograd=registration.register_autograd)
    return cast(Op, call)
