"""Calls a user's `fly.op` on meta tensors, made from its signature and the fields of a command."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from flydsl import dtypes
from flydsl.runtime.torch_ops.ops import DEFINITIONS, torch_op
from flydsl.runtime.torch_ops.signature import Parameter
from flydsl.runtime.torch_ops.sizes import evaluate
from flydsl.runtime.tuning.spelling import meaning


def call_op(name: str, fields: Mapping[str, Any], tokens: int) -> None:
    """The fields are sizes, scalars, and the types of tensors. An optional tensor is passed if its type is given.

    Leading axes, `...`, become one axis of tokens.
    """
    inputs = _Inputs(name, fields, tokens)
    try:
        arguments = inputs.arguments()
    except KeyError as error:
        (field,) = error.args
        raise ValueError(f"{name} needs a value for {field}, as in '{name} {field}=...'") from None
    torch_op(name)(*arguments)


class _Inputs:
    def __init__(self, op: str, fields: Mapping[str, Any], tokens: int) -> None:
        parameters = DEFINITIONS[op].signature.inputs
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._tokens = tokens
        sizes = {size for parameter in parameters for size in parameter.named_sizes}
        unknown = fields.keys() - self._parameters.keys() - sizes
        if unknown:
            raise ValueError(f"{op} has no size or input {min(unknown)}")
        self._known = {each.name: each.default for each in parameters if each.scalar and each.has_default}
        for field, value in fields.items():
            self._known[field] = tokens if value == "tokens" else value

    def arguments(self) -> list[Any]:
        """Raises KeyError for a field that is needed and was not given."""
        return [self._argument(parameter) for parameter in self._parameters.values()]

    def _argument(self, parameter: Parameter) -> Any:
        if parameter.optional and self._known.get(parameter.name) is None:
            return None
        if parameter.scalar:
            return self._known[parameter.name]
        if parameter.is_list:
            raise ValueError(
                f"fields cannot describe the list {parameter.name}: name a function that calls the op, "
                "as FILE.py:FUNCTION"
            )
        shape = [evaluate(size, self._known) for size in parameter.shape]
        if parameter.leading:
            shape.insert(0, self._tokens)
        dtype = self._type_of(parameter)
        if dtype is dtypes.f4e2m1:  # which torch holds in pairs
            shape[-1] //= 2
        return torch.empty(shape, dtype=getattr(torch, dtype.torch_name), device="meta")

    def _type_of(self, parameter: Parameter) -> dtypes.DType:
        if parameter.like:
            return self._type_of(self._parameters[parameter.like])
        if len(parameter.dtypes) == 1 and parameter.name not in self._known:
            return parameter.dtypes[0]
        given = str(self._known[parameter.name])
        found = dtypes.BY_TORCH_NAME.get(f"torch.{meaning(given)}")
        if found is None:
            raise ValueError(f"{parameter.name} must be one of {', '.join(dtypes.BY_NAME)}, got {given}")
        return found
