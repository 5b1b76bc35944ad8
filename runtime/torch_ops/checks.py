"""Checks a call against its op's signature, and works out the outputs' shapes and types."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from flydsl.dtypes import DType
from flydsl.runtime.calls.tuples import is_tensor_tuple, members_of, with_members
from flydsl.runtime.torch_ops.signature import LEADING, Parameter, Signature
from flydsl.runtime.torch_ops.sizes import Size, describe, evaluate


class Output(NamedTuple):
    shape: list[Any]
    dtype: torch.dtype


class Checked(NamedTuple):
    outputs: list[Output]
    device: torch.device


def check_kinds(op: str, signature: Signature, given: Mapping[str, Any]) -> None:
    """That each of the inputs that are given is a tensor, or the scalar that it should be."""
    for parameter in signature.inputs:
        if parameter.name not in given:
            continue
        value = given[parameter.name]
        if value is None and parameter.optional:
            continue
        if parameter.is_list:
            _check_is_list(op, parameter.name, value)
            continue
        fits = parameter.accepts_scalar(value) if parameter.scalar else isinstance(value, torch.Tensor)
        if not fits:
            expected = parameter.scalar or "a torch.Tensor"
            raise TypeError(f"{op}: {parameter.name} must be {expected}, got {type(value).__name__}") from None


def _check_is_list(op: str, name: str, value: Any) -> None:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{op}: {name} must be a list of tensors, got {type(value).__name__}") from None
    if not value:
        raise ValueError(f"{op}: {name} must have at least one tensor") from None
    for member, tensor in members_of(name, value).items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{op}: {member} must be a torch.Tensor, got {type(tensor).__name__}") from None


def check_call(op: str, signature: Signature, arguments: Sequence[Any]) -> Checked:
    values = {parameter.name: value for parameter, value in zip(signature.inputs, arguments)}
    unchecked = {name: value for name, value in values.items() if value is None or isinstance(value, list)}
    check_kinds(op, signature, unchecked)  # torch lets None through, and an empty list
    call = _Call(op, signature, values)
    call.check_inputs()
    return Checked([call.output(parameter) for parameter in signature.outputs], call.device)


def _tensors_of(parameter: Parameter, value: Any) -> list[Parameter]:
    """Each member of a list is checked as if it were an input of its own."""
    if parameter.scalar or value is None:
        return []
    if not parameter.is_list:
        return [parameter]
    return [dataclasses.replace(parameter, name=name) for name in members_of(parameter.name, value)]


class _Call:
    def __init__(self, op: str, signature: Signature, values: Mapping[str, Any]) -> None:
        self._op = op
        self._values = with_members(values)
        self._tensors = [tensor for each in signature.inputs for tensor in _tensors_of(each, values[each.name])]
        self.device: torch.device = self._values[self._tensors[0].name].device
        self._sizes = {each.name: values[each.name] for each in signature.inputs if each.scalar == "int"}
        self._sizes |= {each.length: len(values[each.name] or ()) for each in signature.inputs if each.is_list}
        self._sizes[LEADING] = self._leading_axes()

    def _leading_axes(self) -> list[Any]:
        """The first tensor that has them says what they are."""
        for parameter in self._tensors:
            if parameter.leading:
                actual = self._actual_shape(parameter)
                return actual[: max(len(actual) - len(parameter.shape), 0)]
        return []

    def _declared_shape(self, parameter: Parameter) -> tuple[Size, ...]:
        return (*self._sizes[LEADING], *parameter.shape) if parameter.leading else parameter.shape

    def _actual_shape(self, parameter: Parameter) -> list[Any]:
        """In elements, of which torch's FP4 type holds two."""
        tensor = self._values[parameter.name]
        shape = list(tensor.shape)
        if shape and tensor.dtype is torch.float4_e2m1fn_x2:
            shape[-1] = 2 * shape[-1]
        return shape

    def _has_its_rank(self, parameter: Parameter) -> bool:
        return bool(self._values[parameter.name].ndim == len(self._declared_shape(parameter)))

    def check_inputs(self) -> None:
        for parameter in self._tensors:
            self._check_type_and_device(parameter)
            if self._has_its_rank(parameter):
                self._learn_sizes(parameter)
        # A tensor of the wrong rank goes first, as the sizes that it should have given are not known.
        for parameter in sorted(self._tensors, key=self._has_its_rank):
            if not self._has_its_shape(parameter):
                raise ValueError(self._wrong_shape(parameter))

    def _check_type_and_device(self, parameter: Parameter) -> None:
        tensor = self._values[parameter.name]
        allowed = self._types(parameter)
        if allowed and tensor.dtype not in allowed:
            wanted = " or ".join(map(str, allowed))
            if parameter.like:
                wanted += f", like {parameter.like}"
            raise TypeError(f"{self._op}: {parameter.name} must be {wanted}, got {tensor.dtype}")
        if tensor.device != self.device:
            first = self._tensors[0].name
            raise ValueError(f"{self._op}: {parameter.name} is on {tensor.device}, but {first} is on {self.device}")

    def _types(self, parameter: Parameter) -> list[torch.dtype]:
        """Empty for any."""
        if parameter.like:
            model = self._values[parameter.like]
            return [model[0].dtype if is_tensor_tuple(model) else model.dtype]
        return [_torch_dtype(dtype) for dtype in parameter.dtypes]

    def _learn_sizes(self, parameter: Parameter) -> None:
        for size, actual in zip(self._declared_shape(parameter), self._actual_shape(parameter)):
            if isinstance(size, str) and not parameter.is_free(size):
                self._sizes.setdefault(size, actual)

    def _has_its_shape(self, parameter: Parameter) -> bool:
        if not self._has_its_rank(parameter):
            return False
        axes = zip(self._declared_shape(parameter), self._actual_shape(parameter))
        return not any(evaluate(size, self._sizes) != actual for size, actual in axes if not parameter.is_free(size))

    def _wrong_shape(self, parameter: Parameter) -> str:
        axes = [describe(size) for size in parameter.shape]
        if parameter.leading:
            axes.insert(0, LEADING)
        wanted = f"[{', '.join(axes)}]"
        mentioned = re.findall(r"len\(\w+\)|[\w.]+", wanted)
        known = [f"{name} = {value}" for name, value in self._sizes.items() if name in mentioned]
        if known:
            wanted += f" with {', '.join(known)}"
        message = f"{self._op}: {parameter.name} must have shape {wanted}, got {self._actual_shape(parameter)}"
        if self._values[parameter.name].dtype is torch.float4_e2m1fn_x2:
            message += " in FP4 elements, two to a byte"
        return message

    def output(self, parameter: Parameter) -> Output:
        (dtype,) = self._types(parameter)
        shape = [evaluate(size, self._sizes) for size in self._declared_shape(parameter)]
        is_packed = dtype is torch.float4_e2m1fn_x2
        splits_a_byte = is_packed and (not shape or shape[-1] % 2 != 0)
        if splits_a_byte or any(size < 0 for size in shape):
            raise ValueError(f"{self._op}: the output {parameter.name} cannot have shape {shape} and type {dtype}")
        if is_packed:
            shape[-1] = shape[-1] // 2
        return Output(shape, dtype)


def _torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.torch_name)
