"""Reads the fields of a shape as a function takes them: an operator's `example`, or a recipe of `flydsl build`.

Its keywords say which fields there are, and their annotations which values.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from flydsl.runtime.tuning.spelling import Shape, meaning, shape_of, spell, spelled_as

Function = Callable[..., Any]

_TRUTHS: dict[int | str, bool] = {"true": True, "false": False}


class Fields:
    def __init__(self, function: Function | None) -> None:
        self._parameters = dict(inspect.signature(function).parameters) if function else {}
        self._keywords = {name: each for name, each in self._parameters.items() if each.kind is each.KEYWORD_ONLY}
        try:
            self._hints = typing.get_type_hints(function)
        except (NameError, TypeError):  # there is no function, or its annotations are not for run time
            self._hints = {}

    @property
    def are_declared(self) -> bool:
        return bool(self._keywords)

    def arguments(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """With the function's own spelling of each name and value."""
        named = {spelled_as(name, self._parameters): value for name, value in fields.items()}
        return {name: _argument(name, value, self._hints.get(name)) for name, value in named.items()}

    def shape(self, fields: Mapping[str, Any]) -> Shape:
        """A field with no annotation is an integer if it can be read as one."""
        arguments = self.arguments(fields)
        for name, value in arguments.items():
            if name not in self._hints and isinstance(meaning(value), int):
                arguments[name] = meaning(value)
        return shape_of(arguments)

    def check_names(self, operator: str, shape: Shape) -> None:
        """A field whose default is None is one that the key has only for some calls."""
        optional = [name for name, parameter in self._keywords.items() if parameter.default is None]
        needed = self._keywords.keys() - optional
        given = {name for name, _ in shape}
        if self.are_declared and not needed <= given <= self._keywords.keys():
            listed = ", ".join([*sorted(needed), *(f"optionally {name}" for name in optional)])
            raise ValueError(f"a shape of {operator} has the fields {listed}, got '{spell(shape)}'")


def _argument(name: str, value: Any, hint: object) -> Any:
    meant = meaning(value)
    if typing.get_origin(hint) is typing.Literal:
        choices = {str(choice): choice for choice in typing.get_args(hint)}
        chosen = spelled_as(str(value), choices)
        if chosen not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value}")
        return choices[chosen]
    if hint in (int, int | None) and meant != "none":
        if not isinstance(meant, int):
            raise ValueError(f"{name} must be a whole number with no separators, got {value}")
        return meant
    if hint is bool and meant in _TRUTHS:
        return _TRUTHS[meant]
    if hint is str and meant in _TRUTHS:  # which the command line may have read as a bool
        return meant
    return value
