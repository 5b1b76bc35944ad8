"""The ways in which an operator can run, and the rules that admit them."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from flydsl.runtime import settings
from flydsl.runtime.tuning.spelling import Names, Shape, check_name, shape_meaning, spelled_as


class Call(types.SimpleNamespace):
    """What a rule may look at: `target`, `tokens`, the key's other fields, and each earlier stage's value."""

    def __getattr__(self, name: str) -> Any:
        field = spelled_as(name, vars(self))  # a table's or a command's shape is in lower case
        if field not in vars(self):
            raise AttributeError(f"the shape has no field {name!r}")
        return vars(self)[field]


Heuristic = Callable[[str, Call], str | None]  # the name of the variant to try first for a stage
Pins = tuple[tuple[str, str], ...]  # the stages that a caller forces, each with its variant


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
            settings.fast_paths.add(self.fast_path.lower())


def name_for(value: Any) -> str:
    """The name of the variant that a plain value stands for, such as "64x32" for (64, 32)."""
    if isinstance(value, Mapping):
        return "-".join(f"{name}{name_for(item)}" for name, item in value.items()).lower()
    if isinstance(value, tuple | list):
        return "x".join(map(name_for, value))
    return str(value).lower()


@dataclass(frozen=True, eq=False)
class Key:
    """Keys are equal however their shapes are spelled."""

    target: str
    shape: Shape
    tokens: int

    @functools.cached_property
    def meaning(self) -> Shape:
        return shape_meaning(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[str, Shape, int]:
        return self.target, self.meaning, self.tokens


@dataclass(frozen=True)
class Admission:
    """Which variants may serve one call."""

    stages: Mapping[str, Mapping[str, Variant]]
    key: Key
    disabled: Sequence[str] = ()
    pinned: Pins = ()  # these override FLYDSL_DISABLE

    def call(self, earlier: Names) -> Call:
        values = {stage: self.stages[stage][name].value for stage, name in earlier.items()}
        fields = {**dict(self.key.shape), **values, "target": self.key.target, "tokens": self.key.tokens}
        return Call(**fields)

    def respelled(self, names: Names) -> Names:
        """A row's stages and variants, as the operator spells them."""
        by_stage = {spelled_as(stage, self.stages): name for stage, name in names.items()}
        return {stage: spelled_as(name, self.stages.get(stage, ())) for stage, name in by_stage.items()}

    def refusal(self, stage: str, name: str, earlier: Names) -> str | None:
        """Why a variant cannot serve the call, after these choices for the earlier stages, if it cannot."""
        variant = self.stages[stage].get(name)
        if variant is None:
            return "there is no such variant"
        asked = dict(self.pinned).get(stage, name)
        if asked != name:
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
        with_nothing_disabled = dataclasses.replace(self, disabled=())
        for stage, variants in self.stages.items():
            usable = [name for name, variant in variants.items() if not self._is_disabled(stage, variant)]
            if names.get(stage) in variants and names[stage] not in usable:
                options = ({**names, stage: name} for name in usable)
                names = next((each for each in options if not with_nothing_disabled.first_refusal(each)), names)
        return names

    def _is_disabled(self, stage: str, variant: Variant) -> bool:
        is_named = variant.fast_path is not None and variant.fast_path.lower() in self.disabled
        return is_named and stage not in dict(self.pinned)

    def completions(self, earlier: Names, prefer: Heuristic) -> Iterator[Names]:
        """Every admitted way to choose the remaining stages, those that are preferred first."""
        if len(earlier) == len(self.stages):
            yield earlier
            return
        stage = list(self.stages)[len(earlier)]
        preferred = prefer(stage, self.call(earlier))
        for name in dict.fromkeys([preferred, *self.stages[stage]]):
            if name is not None and not self.refusal(stage, name, earlier):
                yield from self.completions({**earlier, stage: name}, prefer)

    def by_heuristic(self, heuristic: Heuristic) -> Names | None:
        """Its usual choice, with as little rolled back as may be. None if no choice is admitted."""
        with_nothing_disabled = dataclasses.replace(self, disabled=())
        usual = self.rolled_back(next(with_nothing_disabled.completions({}, heuristic), {}))
        if not self.first_refusal(usual):
            return usual
        return next(self.completions({}, heuristic), None)

    def dead_end(self) -> str:
        """Where no choice is admitted: a stage that has no variant left, and the reason for each."""
        earlier: Names = {}
        for stage, variants in self.stages.items():
            reasons = {name: self.refusal(stage, name, earlier) for name in variants}
            if all(reasons.values()):
                break
            earlier[stage] = next(name for name, reason in reasons.items() if not reason)
        listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        return f"no variant of {stage} serves this call ({listed})"
