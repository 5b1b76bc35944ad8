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

from flydsl import dtypes
from flydsl.runtime.calls import dry_run, undeclared_writes
from flydsl.runtime.torch_ops import gradients
from flydsl.runtime.torch_ops.signature import (
    NO_DEFAULT,
    Parameter,
    Signature,
    Size,
    describe,
    evaluate,
    parse_signature,
)

DEFINITIONS: dict[str, Definition] = {}  # of every op, by its name

_libraries: dict[str, list[Any]] = {}  # an op lasts as long as its library, and its gradient as long as the second
_Output = tuple[list[Any], torch.dtype]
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
    return lambda function: _register(Definition(name, parsed, function))


class Definition:
    def __init__(self, name: str, signature: Signature, function: Callable[..., object]) -> None:
        self.name = name
        self.function = function
        self.inputs = signature.inputs
        self.outputs = signature.outputs
        expected = [parameter.name for parameter in (*self.inputs, *self.outputs)]
        if list(inspect.signature(function).parameters) != expected:
            raise TypeError(f"the function for {name} must take exactly ({', '.join(expected)})")
        self.defaults = tuple(parameter.default for parameter in self.inputs)
        self.mutated = [index for index, parameter in enumerate(self.inputs) if parameter.mutated]
        self._checked: dict[Any, tuple[list[_Output], torch.device]] = {}
        self._watched: Counter[Any] = Counter()  # calls, by their tensors' part of the key

    def schema(self) -> str:
        def declare(index: int, parameter: Parameter) -> str:
            kind = {"int": "SymInt", None: f"Tensor(a{index}!)" if parameter.mutated else "Tensor"}
            default = "" if parameter.default is NO_DEFAULT else f"={parameter.default!r}"
            return f"{kind.get(parameter.scalar, parameter.scalar)}{'?' * parameter.optional} {parameter.name}{default}"

        inputs = ", ".join(declare(index, parameter) for index, parameter in enumerate(self.inputs))
        return f"({inputs}) -> ({', '.join('Tensor' for _ in self.outputs)})"

    def run(self, *given: Any) -> Any:
        arguments = given + self.defaults[len(given) :]  # the dispatcher drops trailing defaults
        key = tuple([(a.shape, a.dtype, a.device) if isinstance(a, torch.Tensor) else a for a in arguments])
        if found := self._checked.get(key):
            outputs = _allocate(*found)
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
        found = self.check(arguments)
        outputs = _allocate(*found)
        if not undeclared_writes.can_watch():
            return outputs, self.function(*arguments, *outputs)
        if len(self._checked) > _MAX_CHECKED:
            self._checked.clear()
        if len(self._watched) > _MAX_CHECKED:
            self._watched.clear()
        tensors = tuple(part for parameter, part in zip(self.inputs, key) if not parameter.scalar)
        is_watched = self._watched[tensors] < _MAX_WATCHED
        with undeclared_writes.watching(self._call(arguments)) if is_watched else contextlib.nullcontext():
            returned = self.function(*arguments, *outputs)
        self._watched[tensors] += 1
        self._checked[key] = found
        return outputs, returned

    def _call(self, arguments: Sequence[Any]) -> undeclared_writes.OpCall:
        tensors = [(p, value) for p, value in zip(self.inputs, arguments) if isinstance(value, torch.Tensor)]
        read_only = {parameter.name: tensor for parameter, tensor in tensors if not parameter.mutated}
        mutable = [tensor for parameter, tensor in tensors if parameter.mutated]
        return undeclared_writes.OpCall(self.name, read_only, mutable)

    def fake(self, *given: Any) -> Any:
        if dry_run.recorder and not any(map(is_fake, given)):  # meta tensors, which stand for a GPU's in a build
            return self.run(*given)
        return _returned(_allocate(*self.check(given + self.defaults[len(given) :])))

    def check_kinds(self, given: dict[str, Any]) -> None:
        for parameter in (parameter for parameter in self.inputs if parameter.name in given):
            value = given[parameter.name]
            fits = parameter.accepts_scalar(value) if parameter.scalar else isinstance(value, torch.Tensor)
            if not fits and not (value is None and parameter.optional):
                expected = parameter.scalar or "a torch.Tensor"
                raise TypeError(
                    f"{self.name}: {parameter.name} must be {expected}, got {type(value).__name__}"
                ) from None

    def check(self, arguments: Sequence[Any]) -> tuple[list[_Output], torch.device]:
        """Returns the outputs' shapes and types, and the device."""
        values = {parameter.name: value for parameter, value in zip(self.inputs, arguments)}
        tensors = [(p, values[p.name]) for p in self.inputs if not p.scalar and values[p.name] is not None]
        self.check_kinds({name: value for name, value in values.items() if value is None})  # torch lets None through
        sizes = {p.name: values[p.name] for p in self.inputs if p.scalar == "int"}
        first = tensors[0][0].name
        device = tensors[0][1].device
        sizes["..."] = next((_in_elements(t)[: max(t.ndim - len(p.shape), 0)] for p, t in tensors if p.leading), [])
        for parameter, tensor in tensors:
            allowed = [values[parameter.like].dtype] if parameter.like else list(map(_torch_dtype, parameter.dtypes))
            if allowed and tensor.dtype not in allowed:
                wanted = " or ".join(map(str, allowed)) + (f", like {parameter.like}" if parameter.like else "")
                raise TypeError(f"{self.name}: {parameter.name} must be {wanted}, got {tensor.dtype}")
            if tensor.device != device:
                raise ValueError(f"{self.name}: {parameter.name} is on {tensor.device}, but {first} is on {device}")
            for size, actual in zip(shape := _shape(parameter, sizes), _in_elements(tensor)):
                if isinstance(size, str) and tensor.ndim == len(shape):
                    sizes.setdefault(size, actual)
        for parameter, tensor in sorted(tensors, key=lambda pair: pair[1].ndim == len(_shape(pair[0], sizes))):
            shape = _shape(parameter, sizes)
            actual = _in_elements(tensor)
            if len(actual) != len(shape) or any(evaluate(size, sizes) != n for size, n in zip(shape, actual)):
                raise ValueError(self._wrong_shape(parameter, tensor, sizes))
        return [self._output(parameter, values, sizes) for parameter in self.outputs], device

    def _wrong_shape(self, parameter: Parameter, tensor: torch.Tensor, sizes: dict[str, Any]) -> str:
        wanted = f"[{', '.join(['...'] * parameter.leading + [describe(size) for size in parameter.shape])}]"
        known = ", ".join(f"{name} = {sizes[name]}" for name in sizes if name in re.findall(r"[\w.]+", wanted))
        unit = " in FP4 elements, two to a byte" if tensor.dtype is torch.float4_e2m1fn_x2 else ""
        wanted += f" with {known}" if known else ""
        return f"{self.name}: {parameter.name} must have shape {wanted}, got {_in_elements(tensor)}{unit}"

    def _output(self, parameter: Parameter, values: dict[str, Any], sizes: dict[str, Any]) -> _Output:
        dtype = values[parameter.like].dtype if parameter.like else _torch_dtype(parameter.dtypes[0])
        shape = [evaluate(size, sizes) for size in _shape(parameter, sizes)]
        is_packed = dtype is torch.float4_e2m1fn_x2
        if any(size < 0 for size in shape) or (is_packed and (not shape or shape[-1] % 2 != 0)):
            raise ValueError(f"{self.name}: the output {parameter.name} cannot have shape {shape} and type {dtype}")
        return [*shape[:-1], shape[-1] // 2] if is_packed else shape, dtype


def _shape(parameter: Parameter, sizes: dict[str, Any]) -> tuple[Size, ...]:
    return (*sizes["..."], *parameter.shape) if parameter.leading else parameter.shape


def _torch_dtype(dtype: dtypes.DType) -> Any:
    return getattr(torch, dtype.torch_name)


def _in_elements(tensor: torch.Tensor) -> list[Any]:
    shape = list(tensor.shape)
    return [*shape[:-1], 2 * shape[-1]] if shape and tensor.dtype is torch.float4_e2m1fn_x2 else shape


def _allocate(outputs: Sequence[_Output], device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in outputs]


def _returned(outputs: list[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _new_library(namespace: str) -> Any:
    return torch.library.Library(namespace, "FRAGMENT")  # type: ignore[no-untyped-call]


def _register(definition: Definition) -> Op:
    namespace, name = definition.name.split("::")
    for old in reversed(_libraries.get(definition.name, [])):  # defined again, as when a notebook's cell is run twice
        old._destroy()
    libraries = _libraries[definition.name] = [_new_library(namespace), _new_library(namespace)]
    library = libraries[0]
    library.define(name + definition.schema(), tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, definition.run, "CompositeExplicitAutograd")
    torch.library.register_fake(definition.name, definition.fake, lib=library)
    DEFINITIONS[definition.name] = definition
    overload = getattr(getattr(torch.ops, namespace), name).default
    libraries[1].impl(
        name, gradients.refusing(overload, definition.name, definition.mutated), "Autograd", with_keyset=True
    )
    public = inspect.Signature(
        [
            inspect.Parameter(
                p.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                **({} if p.default is NO_DEFAULT else {"default": p.default}),
            )
            for p in definition.inputs
        ]
    )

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
            definition.check_kinds(public.bind(*args, **kwargs).arguments)
            raise

    def register_autograd(backward: Callable[..., Any], *, setup_context: Callable[..., None] | None = None) -> None:
        if definition.mutated:
            raise TypeError(f"{definition.name} writes to an input, and torch takes no formula for such an op")
        libraries[1]._destroy()
        libraries[1] = _new_library(namespace)
        torch.library.register_autograd(definition.name, backward, setup_context=setup_context, lib=libraries[1])

    functools.update_wrapper(call, definition.function)
    del call.__wrapped__  # type: ignore[attr-defined]
    vars(call).update(__signature__=public, register_autograd=register_autograd)
    return cast(Op, call)
