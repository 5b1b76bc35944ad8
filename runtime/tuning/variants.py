"""The ways in which an operator can run, and the rules that admit them."""

from __future__ import annotations

import dataclasses
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from flydsl.runtime import settings

Shape = tuple[tuple[str, int | str], ...]  # sorted by name
Names = dict[str, str]  # for each stage, its variant

NAME = re.compile(r"[a-z0-9_][a-z0-9_.+-]*")  # of a stage, a variant, or a field of a shape and its value


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError(f"{what} must be made of lower-case letters, digits and _ . + -, got {name!r}")


class Call(types.SimpleNamespace):
    """What a rule may look at: `target`, `tokens`, the key's other fields, and each earlier stage's value."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the shape has no field {name!r}")


@dataclass(frozen=True)
class Variant:
    """One way to run a stage of an operator. `value` is what the operator's function is given.

    `refuse` gives the reason why it cannot serve a call, or None. A `fast_path` is a name that FLYDSL_DISABLE takes.
    """

    name: str
    value: Any = None
    _: KW_ONLY
    refuse: Callable[[Call], str | None] | None = None
    fast_path: str | None = None

    def __post_init__(self) -> None:
        check_name("a variant's name", self.name)
        if self.fast_path is not None:
            check_name("a fast path's name", self.fast_path)
            settings.fast_paths.add(self.fast_path)


@dataclass(frozen=True)
class Key:
    target: str
    shape: Shape
    tokens: int


def shape_of(fields: Mapping[str, Any]) -> Shape:
    """Types and other values that are not integers go by their names, as in "bfloat16"."""
    shape = []
    for name, value in sorted(fields.items()):
        text = str(value).lower().removeprefix("torch.")
        check_name("a field of a shape", name)
        check_name(f"the value of {name}", text.removeprefix("-"))
        shape.append((name, int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text))
    return tuple(shape)


def spell(pairs: Shape | Names) -> str:
    return " ".join(f"{name}={value}" for name, value in dict(pairs).items())


def read_pairs(text: str) -> dict[str, str]:
    """The reverse of `spell`."""
    pairs: dict[str, str] = {}
    for item in "=".join(part.strip() for part in text.lower().split("=")).split():
        name, _, value = item.partition("=")
        if not NAME.fullmatch(name) or not NAME.fullmatch(value.removeprefix("-")):
            raise ValueError(f"expected name=value, got {item[:60]!r}")
        if name in pairs:
            raise ValueError(f"{name} is given twice")
        pairs[name] = value
    return pairs


@dataclass(frozen=True)
class Admission:
    """Which variants may serve one call."""

    stages: Mapping[str, Mapping[str, Variant]]
    key: Key
    disabled: Sequence[str] = ()
    pinned: tuple[tuple[str, str], ...] = ()  # by the caller, which overrides FLYDSL_DISABLE

    def call(self, earlier: Names) -> Call:
        values = {stage: self.stages[stage][name].value for stage, name in earlier.items()}
        return Call(**{**dict(self.key.shape), **values, "target": self.key.target, "tokens": self.key.tokens})

    def refusal(self, stage: str, name: str, earlier: Names) -> str | None:
        if (variant := self.stages[stage].get(name)) is None:
            return "there is no such variant"
        if (asked := dict(self.pinned).get(stage)) not in (None, name):
            return f"the call needs {stage}={asked}"
        if self._is_disabled(stage, variant):
            return f"FLYDSL_DISABLE names {variant.fast_path}"
        return variant.refuse(self.call(earlier)) if variant.refuse else None

    def first_refusal(self, names: Names) -> str | None:
        """Why this choice for every stage cannot serve the call, if it cannot."""
        if names.keys() != self.stages.keys():
            return f"the stages are {', '.join(self.stages)}"
        earlier: Names = {}
        for stage in self.stages:
            if reason := self.refusal(stage, names[stage], earlier):
                return f"{stage}={names[stage]}: {reason}"
            earlier[stage] = names[stage]
        return None

    def rolled_back(self, names: Names) -> Names:
        """With each disabled variant replaced by the first that suits the other stages' choices, if one does."""
        anything = dataclasses.replace(self, disabled=())
        for stage, variants in self.stages.items():
            usable = [name for name, variant in variants.items() if not self._is_disabled(stage, variant)]
            if names.get(stage) in variants and names[stage] not in usable:
                options = ({**names, stage: name} for name in usable)
                names = next((each for each in options if not anything.first_refusal(each)), names)
        return names

    def _is_disabled(self, stage: str, variant: Variant) -> bool:
        return variant.fast_path in self.disabled and stage not in dict(self.pinned)

    def completions(self, earlier: Names, prefer: Callable[[str, Call], str | None]) -> Iterator[Names]:
        """Every admitted way to choose the remaining stages, those that are preferred first."""
        if len(earlier) == len(self.stages):
            yield earlier
            return
        stage = list(self.stages)[len(earlier)]
        for name in dict.fromkeys([prefer(stage, self.call(earlier)), *self.stages[stage]]):
            if name is not None and not self.refusal(stage, name, earlier):
                yield from self.completions({**earlier, stage: name}, prefer)
