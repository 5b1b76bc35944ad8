"""`@fly.autotune`: the one mechanism by which a call gets its variants."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.torch_hooks import between_graphs
from flydsl.runtime.compiling import locks
from flydsl.runtime.launch.devices import open_device
from flydsl.runtime.tuning import catalogue, reach
from flydsl.runtime.tuning.fields import Fields
from flydsl.runtime.tuning.spelling import Names, Shape, check_distinct, check_name, shape_of, spell, spelled_as
from flydsl.runtime.tuning.tables import Row, warn_passed_over
from flydsl.runtime.tuning.variants import Admission, Call, Key, Variant

OPERATORS: dict[str, Tuned] = {}

Heuristic = Callable[[str, Call], str | None]  # the name of the variant to try first for a stage


@dataclass(frozen=True)
class Decision:
    """Which variants a call gets, and why. Printing it gives the whole account."""

    operator: str
    key: Key
    variants: Names
    source: str
    passed_over: dict[str, dict[str, str]]  # for each stage, the reason for each other variant
    rows_passed_over: list[str]

    def __str__(self) -> str:
        lines = [f"{self.operator} on {self.key.target}, for tokens={self.key.tokens} {spell(self.key.shape)}"]
        lines += [f"  gets {spell(self.variants)}", f"  from {self.source}"]
        lines += [f"  not from {row}" for row in self.rows_passed_over]
        for stage, reasons in self.passed_over.items():
            for reason in dict.fromkeys(reasons.values()):
                lines.append(f"  not {stage}={', '.join(n for n in reasons if reasons[n] == reason)}: {reason}")
        return "\n".join(lines)


@dataclass(eq=False)
class Tuned:
    """What `fly.autotune` returns. Call it like the function, less the stages, unless to force a variant."""

    name: str
    function: Callable[..., None]
    stages: dict[str, dict[str, Variant]]
    key: Callable[..., Mapping[str, Any]]
    heuristic: Heuristic
    reference: Callable[..., None] | None
    outputs: Sequence[str]
    scratch: Sequence[str]
    tolerance: float
    example: Callable[..., Sequence[Sequence[Any]]] | None
    models: Mapping[str, Sequence[tuple[Mapping[str, Any], Sequence[int]]]]
    table: str | os.PathLike[str] | None
    tune_on_first_call: bool

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.function, updated=())
        self._chosen: dict[Any, dict[str, Any]] = {}
        self._called: dict[tuple[str, ...], Shape] = {}  # a shape with each set of fields that calls have had
        self._reviewed: object = None  # the state of the tables when their faults were last reported

    @functools.cached_property
    def fields(self) -> Fields:
        return Fields(self.example)

    def __repr__(self) -> str:
        return f"<tuned {self.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            between_graphs(self, *args, **kwargs)
            return
        pinned = tuple((stage, _pin(kwargs.pop(stage))) for stage in self.stages if stage in kwargs)
        fields = self.key(*args, **kwargs)
        device = _device_of(self.name, args, kwargs)
        memo = *fields.items(), device, pinned, settings.dispatch_state(), catalogue.generation
        if (values := self._chosen.get(memo)) is None or dry_run.current.get():
            values, is_settled = self._choose(fields, device, pinned, args, kwargs)
            if len(self._chosen) > 4096:
                self._chosen.clear()
            if is_settled:
                self._chosen[memo] = values
        self.function(*args, **kwargs, **values)

    def _choose(
        self, fields: Mapping[str, Any], where: torch.device, pinned: Any, args: Any, kwargs: Any
    ) -> tuple[dict[str, Any], bool]:
        """The stages' values, and whether a later call might not tune instead."""
        device = device_name(where)
        shape = shape_of({n: v for n, v in fields.items() if n != "tokens"})
        key = Key(open_device(where).target().name, shape, int(fields.get("tokens", 1)))
        pinned = tuple(pair for pair in pinned if pair[1] is not None)
        notes = dry_run.current.get()
        wants_tuning = self.tune_on_first_call and can_time(where)
        wants_tuning = wants_tuning and key.tokens > 0 and not pinned
        wants_tuning = wants_tuning and not (settings.run_only() or settings.disabled() or self.has_row(device, key))
        if wants_tuning and (not notes or notes.may_tune) and not is_capturing(where):
            from flydsl.runtime.tuning.tuner import tune_for_call  # which most processes never need

            with locks.tuning, dry_run.always_run():  # another thread may have found the row meanwhile
                wants_tuning = not (self.has_row(device, key) or tune_for_call(self, key, where, args, kwargs))
        decision = self.decide(device, key, pinned)
        if notes:
            notes.decisions.append(decision)
        if wants_tuning:
            dry_run.forbid_replay(f"{self.name} has yet to tune")
        return self.values(decision.variants), not wants_tuning

    def values(self, names: Names) -> dict[str, Any]:
        return {stage: self.stages[stage][name].value for stage, name in names.items()}

    def rows(self, tokens: int) -> list[Row]:
        return [row.nearest(tokens) for row in catalogue.rows(self.name, self.table, OPERATORS)]

    def has_row(self, device: str, key: Key) -> bool:
        admission = Admission(self.stages, key)
        exact = (row for row in self.rows(key.tokens) if row.key == key and row.device.lower() == device.lower())
        return any(not admission.first_refusal(admission.respelled(row.variants)) for row in exact)

    def _review_tables(self, shape: Shape) -> None:
        """Warns, once, of the rows that cannot apply."""
        self._called.setdefault(tuple(name for name, _ in shape), shape)
        state = catalogue.generation, settings.tables()
        if state != self._reviewed:
            rows = catalogue.rows(self.name, self.table, OPERATORS)
            warn_passed_over(list(reach.faults(self, rows, list(self._called.values()))))
            reach.report_strays(OPERATORS)
            self._reviewed = state

    def fallback(self, admission: Admission) -> Names:
        """What a call gets when no table serves it."""
        usual = next(dataclasses.replace(admission, disabled=()).completions({}, self.heuristic), {})
        for names in itertools.chain([admission.rolled_back(usual)], admission.completions({}, self.heuristic)):
            if not admission.first_refusal(names):
                return names
        earlier: Names = {}
        for stage, variants in self.stages.items():
            reasons = {name: admission.refusal(stage, name, earlier) for name in variants}
            if all(reasons.values()):
                break
            earlier[stage] = next(name for name, reason in reasons.items() if not reason)
        listed = "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
        raise ValueError(f"{self.name}: no variant of {stage} serves this call ({listed})")

    def decide(self, device: str, key: Key, pinned: tuple[tuple[str, str], ...] = ()) -> Decision:
        pinned = tuple((stage, spelled_as(name, self.stages[stage])) for stage, name in pinned)
        for stage, name in pinned:
            if name not in self.stages[stage]:
                raise ValueError(f"{self.name}: {stage} must be one of {', '.join(self.stages[stage])}, got {name!r}")
        admission = Admission(self.stages, key, settings.disabled(), pinned)
        skipped = []
        rows = []
        if "tuning_tables" not in admission.disabled:
            self._review_tables(key.shape)
            rows = self.rows(key.tokens)
        for row in _nearest_first(rows, device, key):
            names = admission.rolled_back({**admission.respelled(row.variants), **dict(pinned)})
            if not (reason := admission.first_refusal(names)):
                names = {stage: names[stage] for stage in self.stages}
                source = _describe(row, device, key)
                break
            skipped.append(f"{row.place}, as {reason}")
        else:
            names = self.fallback(admission)
            source = "the heuristic"
        passed_over: dict[str, dict[str, str]] = {}
        for index, (stage, variants) in enumerate(self.stages.items()):
            earlier = dict(list(names.items())[:index])
            others = (name for name in variants if name != names[stage])
            passed_over[stage] = {n: admission.refusal(stage, n, earlier) or "admitted, but not chosen" for n in others}
        return Decision(self.name, key, names, source, passed_over, skipped[:5])


def _shape_distance(row: Key, call: Key) -> float:
    """Sizes are compared by their ratio. Everything else must be the same, a call's 2.0 included."""
    if [name for name, _ in row.meaning] != [name for name, _ in call.meaning]:
        return math.inf
    fields = zip(row.meaning, call.meaning, call.shape)
    return sum(_ratio(size, given) for (_, size), (_, meant), (_, given) in fields if size != meant)


def _ratio(a: int | str, b: int | str) -> float:
    return abs(math.log(a / b)) if isinstance(a, int) and isinstance(b, int) and a * b > 0 else math.inf


def _nearest_first(rows: Sequence[Row], device: str, key: Key) -> Iterator[Row]:
    """Of rows that are equally near, the one for more tokens comes first, and then the one from the earlier table."""

    def distance(row: Row) -> tuple[float, bool, float, int]:
        tokens = _ratio(max(row.key.tokens, 1), max(key.tokens, 1))
        return _shape_distance(row.key, key), row.device.lower() != device.lower(), tokens, -row.key.tokens

    ranked = sorted(((distance(row), index) for index, row in enumerate(rows) if row.key.target == key.target))
    return (rows[index] for (shape, *_), index in ranked if shape < math.inf)


def _describe(row: Row, device: str, key: Key) -> str:
    if row.key == key:
        kind = "the exact row"
    elif row.key.meaning == key.meaning:
        kind = f"the nearest token count, {row.key.tokens}"
    else:
        kind = f"the nearest shape, tokens={row.key.tokens} {spell(row.key.shape)}"
    return f"{kind}{'' if row.device.lower() == device.lower() else f', measured on {row.device}'}: {row.place}"


def _device_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    for leaf in args if args and isinstance(args[0], torch.Tensor) else tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            return leaf.device
    raise ValueError(f"{name} needs at least one tensor argument, to say which device it runs on")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "emulator"


def can_time(device: torch.device) -> bool:
    return device.type == "cuda"


def is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def autotune(
    name: str,
    *,
    stages: Mapping[str, Sequence[Any]],
    key: Callable[..., Mapping[str, Any]],
    reference: Callable[..., None] | None = None,
    outputs: Sequence[str] = (),
    scratch: Sequence[str] = (),
    tolerance: float = 2e-2,
    heuristic: Heuristic | None = None,
    example: Callable[..., Sequence[Sequence[Any]]] | None = None,
    models: Mapping[str, Sequence[tuple[Mapping[str, Any], Sequence[int]]]] | None = None,
    table: str | os.PathLike[str] | None = None,
    tune_on_first_call: bool = True,
) -> Callable[[Callable[..., None]], Tuned]:
    """Gives a function that launches kernels one variant for each stage, as keywords, from a table or by measuring.

    `docs/tuning.md` describes the arguments.
    """
    check_name("an operator's name", name.replace("::", ".") if isinstance(name, str) else name)
    if not stages:
        raise ValueError("stages must name at least one stage")
    variants = {stage: _by_name(stage, listed) for stage, listed in stages.items()}
    check_distinct("the stages", stages)
    check_distinct("the operators", [*OPERATORS, name])

    def decorate(function: Callable[..., None]) -> Tuned:
        if not inspect.isroutine(function):
            raise TypeError(f"fly.autotune takes a function that launches kernels, got {function!r}")
        parameters = inspect.signature(function).parameters
        if missing := [each for each in (*stages, *outputs, *scratch) if each not in parameters]:
            raise TypeError(f"the function for {name} has no parameter {missing[0]!r}")
        if reference is not None and not outputs:
            raise TypeError("with a reference, `outputs` must name the arguments that are written")
        if reference is None and tune_on_first_call:
            raise TypeError("tuning checks each candidate, so it needs a `reference`, or else tune_on_first_call=False")
        options = reference, outputs, scratch, tolerance, example, models or {}, table, tune_on_first_call
        OPERATORS[name] = Tuned(name, function, variants, key, heuristic or (lambda stage, call: None), *options)
        return OPERATORS[name]

    return decorate


def _by_name(stage: str, listed: Sequence[Any]) -> dict[str, Variant]:
    """A plain value is a variant that is named after itself."""
    check_name("a stage's name", stage)
    variants = [each if isinstance(each, Variant) else Variant(_name_for(each), each) for each in listed]
    named = {variant.name: variant for variant in variants}
    if not variants or len(named) < len(variants):
        raise ValueError(f"the stage {stage} needs one or more variants, each with a name of its own")
    check_distinct("the variants", named)
    return named


def _name_for(value: Any) -> str:
    if isinstance(value, Mapping):
        return "-".join(f"{name}{_name_for(item)}" for name, item in value.items()).lower()
    return "x".join(map(_name_for, value)) if isinstance(value, tuple | list) else str(value).lower()


def _pin(given: Any) -> str | None:
    return given if given is None or isinstance(given, str) else _name_for(given)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Decision]:
    """Calls a function with its launches left out, and returns the decision of each tuned operator that it reaches."""
    with dry_run.rehearse() as notes:
        function(*args, **kwargs)
    return notes.decisions
