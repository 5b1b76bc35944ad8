"""`@fly.op`: a torch op whose checks, outputs, schema and fake implementation all come from one signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

import torch
from torch._subclasses.fake_tensor import is_fake

from flydsl.runtime.calls import dry_run, undeclared_writes
from flydsl.runtime.calls.symbols import Symbol
from flydsl.runtime.calls.tuples import is_tensor_tuple, named_tensors, tensors_in
from flydsl.runtime.replay import tape
from flydsl.runtime.replay.replayed import replaying
from flydsl.runtime.torch_ops import gradients
from flydsl.runtime.torch_ops.checks import Output, check_call, check_kinds
from flydsl.runtime.torch_ops.signature import Parameter, Signature, parse_signature
from flydsl.runtime.torch_ops.sizes import names_in

DEFINITIONS: dict[str, Definition] = {}  # of every op, by its name

_registrations: dict[str, _Registration] = {}
_MAX_GEOMETRIES = 4096
_MAX_WATCHED = 32  # calls that differ only in their scalars: one that counts steps must not keep launches slow


class Op(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None
    ) -> None:
        """As `torch.library.register_autograd`. Without it, a backward pass through the op raises."""


def op(name: str, signature: str, *, replayed: bool = False) -> Callable[[Callable[..., None]], Op]:
    """Registers a function that launches kernels as the torch op `namespace::name`.

    The function takes the signature's inputs and then its outputs, already allocated, and fills the outputs. What
    the decorator returns takes just the inputs, and returns the outputs: one tensor, a tuple, or None.

    A warm call skips the checks and torch's dispatcher. If the op is `replayed` it skips the function too, which must
    then keep to the rules of `fly.replayed`.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"an op's name must look like 'namespace::name', got {name!r}")
    parsed = parse_signature(signature)

    def decorate(function: Callable[..., None]) -> Op:
        definition = Definition(name, parsed, function, replayed)
        if name in _registrations:  # defined again, as when a notebook's cell is run twice
            _registrations.pop(name).destroy()
        registration = _Registration(definition)
        _registrations[name] = registration
        DEFINITIONS[name] = definition
        tape.OPS[name] = definition.bind
        return _public_function(definition, registration)

    return decorate


class Definition:
    """What torch's dispatcher calls."""

    def __init__(self, name: str, signature: Signature, function: Callable[..., object], replayed: bool) -> None:
        expected = [parameter.name for parameter in (*signature.inputs, *signature.outputs)]
        if list(inspect.signature(function).parameters) != expected:
            raise TypeError(f"the function for {name} must take exactly ({', '.join(expected)})")
        self.name = name
        self.signature = signature
        self.function = function
        self.defaults = tuple(parameter.default for parameter in signature.inputs)
        self.mutated = [index for index, parameter in enumerate(signature.inputs) if parameter.mutated]
        code = tape.HostCode(name, _python_signature(signature), self._run_as_written, function, is_op=True)
        self.code = code if replayed else code._replace(skipped=None, handed_on=_numbers_besides_sizes(signature))
        # It has the signature's defaults, as the dispatcher drops trailing arguments that equal theirs.
        self.run = replaying(self.code, is_dispatched=True)
        self._watched: dict[Any, set[Any]] = {}  # for each geometry of the tensors, the scalars that came with it

    def _run_as_written(self, *arguments: Any) -> Any:
        checked = check_call(self.name, self.signature, arguments)
        outputs = _allocate(checked.outputs, checked.device)
        notes = dry_run.current.get()
        taping: tape.Tape | None = notes.tape if notes else None
        with self._watching(arguments):
            if taping and not taping.code.skipped:
                taping.call(self._call_function, (*arguments, *outputs), list(self.code.signature.parameters))
            else:
                self._call_function(*arguments, *outputs)
        mark_as_changed = taping.mark_as_changed if taping else torch.autograd.graph.increment_version
        for tensor in tensors_in(arguments[index] for index in self.mutated):
            mark_as_changed(tensor)
        return _returned(outputs)

    def _call_function(self, *arguments: Any) -> None:
        if torch.is_grad_enabled():
            with torch._C._AutoDispatchBelowAutograd():  # as under the dispatcher, which a replay passes by
                returned = self.function(*arguments)
        else:
            returned = self.function(*arguments)
        if returned is not None:
            raise TypeError(f"the function for {self.name} must fill its outputs, and return nothing")

    @contextlib.contextmanager
    def _watching(self, arguments: Sequence[Any]) -> Iterator[None]:
        """What a call writes, if it is unlike any before it."""
        if not undeclared_writes.can_watch():
            yield
            return
        geometry = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors_in(arguments))
        scalars = tuple(value for value in arguments if not isinstance(value, torch.Tensor | list))
        if len(self._watched) > _MAX_GEOMETRIES:
            self._watched.clear()
        earlier = self._watched.setdefault(geometry, set())
        if scalars in earlier or len(earlier) >= _MAX_WATCHED:
            yield
            return
        with undeclared_writes.watching(self._call(arguments)):
            yield
        earlier.add(scalars)

    def bind(self, *args: Any, **kwargs: Any) -> Callable[[], Any] | None:
        """The call that the dispatcher would make, for a tape. None if it would have more to do, or would refuse."""
        try:
            bound = self.code.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = list(map(_as_dispatched, self.signature.inputs, bound.args))
        except TypeError:
            return None
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments))
        return None if needs_gradient else functools.partial(self._run_as_written, *arguments)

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


def _numbers_besides_sizes(signature: Signature) -> tuple[str, ...]:
    sizes = {name for each in (*signature.inputs, *signature.outputs) for size in each.shape for name in names_in(size)}
    return tuple(each.name for each in signature.inputs if each.scalar in ("int", "float") and each.name not in sizes)


def _as_dispatched(parameter: Parameter, value: Any) -> Any:
    """Raises TypeError for a value that only the dispatcher knows how to convert."""
    if value is None and parameter.optional:
        return None
    if parameter.is_list and is_tensor_tuple(value):
        return list(value)
    if parameter.scalar == "float" and type(value) in (int, float, Symbol):
        return float(value)
    is_scalar = type(value).__name__ == parameter.scalar or (parameter.scalar == "int" and type(value) is Symbol)
    if is_scalar or (isinstance(value, torch.Tensor) and not parameter.scalar and not parameter.is_list):
        return value
    raise TypeError(parameter.name)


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
    public = definition.code.signature

    def dispatch(*args: Any) -> Any:
        if torch.compiler.is_compiling():
            return overload(*args)
        try:
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
                return overload(*args)
            with torch._C._AutoDispatchBelowAutograd():  # which has a kernel in Python, and nothing to do
                return overload(*args)
        except RuntimeError:
            # The dispatcher refuses an argument of the wrong kind in its own terms.
            check_kinds(definition.name, definition.signature, public.bind(*args).arguments)
            raise

    call = replaying(definition.code._replace(run=dispatch))
    functools.update_wrapper(call, definition.function)
    del call.__wrapped__  # type: ignore[attr-defined]
    vars(call).update(register_autograd=registration.register_autograd)
    return cast(Op, call)
