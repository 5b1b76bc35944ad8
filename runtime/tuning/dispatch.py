"""A tuned operator: the one mechanism by which a call gets its variants."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from flydsl.objects.anatomy import is_shipped
from flydsl.runtime import settings
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.descriptions import KnownByName, variables_in
from flydsl.runtime.calls.effects import Effects
from flydsl.runtime.calls.symbols import Symbol, decided_by
from flydsl.runtime.compiling import locks
from flydsl.runtime.launch.devices import is_capturing, target_of
from flydsl.runtime.tuning import catalogue, reach
from flydsl.runtime.tuning.choices import Choices
from flydsl.runtime.tuning.decisions import Decision, Lookup, look_up, why_not_the_others
from flydsl.runtime.tuning.fields import Fields
from flydsl.runtime.tuning.spelling import Names, Shape, shape_of, spelled_as
from flydsl.runtime.tuning.tables import Row, warn_passed_over
from flydsl.runtime.tuning.variants import Admission, Heuristic, Key, Pins, Variant, name_for

OPERATORS: dict[str, Tuned] = {}

Example = Callable[..., Sequence[Sequence[Any]]]  # gives the positional arguments of several calls
Models = Mapping[str, Sequence[tuple[Mapping[str, Any], Sequence[int]]]]  # for each tag, fields and token counts

_Pinned = tuple[tuple[str, str | None], ...]  # the stages that a caller names. With None, it forces nothing

_MAX_SHAPES = 1024


class Arguments(NamedTuple):
    """Of one call, less the stages."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Tuned(KnownByName):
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
    example: Example | None
    models: Models
    table: str | os.PathLike[str] | None
    table_serves_other_shapes: bool
    monotonic: bool
    # What tunes on a first call, if anything does. It returns whether it has recorded a row.
    tuner: Callable[[Tuned, Key, torch.device, Arguments], bool] | None

    def __post_init__(self) -> None:
        self.__name__ = self.function.__name__
        functools.update_wrapper(self, self.function, updated=())
        self._known: dict[Any, Choices] = {}
        self._called: dict[tuple[str, ...], Shape] = {}  # a shape with each set of fields that calls have had
        self._reviewed: object = None  # the state of the tables when their faults were last reported

    @functools.cached_property
    def fields(self) -> Fields:
        return Fields(self.example)

    def __repr__(self) -> str:
        return f"<tuned {self.name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            from flydsl.runtime.calls.graph_nodes import add_call  # which imports torch's compiler

            add_call(self, *args, **kwargs)
            return
        pinned = tuple((stage, _pin(kwargs.pop(stage))) for stage in self.stages if stage in kwargs)
        fields = self.key(*args, **kwargs)
        device = _device_of(self.name, args, kwargs)
        tokens = fields.get("tokens", 1)
        choices = self._choices(fields, device, pinned)
        if self.tuner and not _forced(pinned) and tokens not in choices.tuned:
            if self._tune_if_new(_key_of(fields, device), device, Arguments(args, kwargs)):
                choices = self._choices(fields, device, pinned)  # by the tables as they now are
                choices.tuned.add(int(tokens))
            else:
                dry_run.forbid_replay(f"{self.name} has yet to tune")
        notes = dry_run.current.get()
        if notes and not notes.launcher:  # as under `fly.explain`
            notes.decisions.append(self.decide(device_name(device), _key_of(fields, device), _forced(pinned)))
        names = decided_by(choices.names, tokens if isinstance(tokens, Symbol) else int(tokens))
        self.function(*args, **kwargs, **self.values(names))

    _run = __call__
    _remedy = "name it in fly.autotune's `outputs` or `scratch`"

    def _effects(self, /, *args: Any, **kwargs: Any) -> Effects:
        """For `torch.compile`. With no `outputs`, any tensor may be written."""
        given = inspect.signature(self.function).bind_partial(*args, **kwargs).arguments
        names = (*self.outputs, *self.scratch) if self.outputs else given
        leaves = variables_in([given.get(name) for name in names])
        return Effects([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])

    def _choices(self, fields: Mapping[str, Any], device: torch.device, pinned: _Pinned) -> Choices:
        shape = {**fields, "tokens": 0}
        memo = *shape.items(), device, pinned, settings.dispatch_state(), catalogue.generation
        choices = self._known.get(memo)
        if choices is None:
            if len(self._known) > _MAX_SHAPES:
                self._known.clear()
            choices = self._new_choices(device_name(device), _key_of(shape, device), _forced(pinned))
            self._known[memo] = choices
        return choices

    def _new_choices(self, device: str, key: Key, pinned: Pins) -> Choices:
        def names(tokens: int) -> Names:
            found, admission = self._look_up(device, dataclasses.replace(key, tokens=tokens), pinned)
            return found.variants or self.fallback(admission)

        if not self.monotonic:
            return Choices(names, landmarks=None)
        rows = [] if "tuning_tables" in settings.disabled() else self._stored_rows(key.target)
        rows = [row for row in rows if row.key.target == key.target and self._may_serve(row, key)]
        spans = [span for row in rows for span in row.ranges or [[row.key.tokens]]]
        return Choices(names, landmarks=[count for span in spans for count in (span[0], span[-1])])

    def _tune_if_new(self, key: Key, device: torch.device, arguments: Arguments) -> bool:
        """Returns False if it wants to tune, but must leave that to a later call."""
        if self.tuner is None or not can_time(device) or key.tokens <= 0:
            return True
        if settings.run_only() or settings.disabled() or self.has_row(device_name(device), key):
            return True
        notes = dry_run.current.get()
        if (notes and not notes.may_tune) or is_capturing(device):
            return False
        with locks.tuning, dry_run.always_run():
            if self.has_row(device_name(device), key):  # which another thread has found meanwhile
                return True
            return self.tuner(self, key, device, arguments)

    def values(self, names: Names) -> dict[str, Any]:
        return {stage: self.stages[stage][name].value for stage, name in names.items()}

    def rows(self, key: Key) -> list[Row]:
        return [row.nearest(key.tokens) for row in self._stored_rows(key.target)]

    def _stored_rows(self, target: str) -> list[Row]:
        """A target inherits the user's rows, but not the shipped ones, which are of one card."""
        every = catalogue.rows(self.name, self.table, OPERATORS)
        own = catalogue.rows(self.name, None, OPERATORS) if is_shipped(self.function.__module__) else every
        return [*every, *catalogue.inherited(own, target)]

    def has_row(self, device: str, key: Key) -> bool:
        admission = Admission(self.stages, key)
        exact = (row for row in self.rows(key) if row.key == key and row.is_for(device))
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
        names = admission.by_heuristic(self.heuristic)
        if names is None:
            raise ValueError(f"{self.name}: {admission.dead_end()}")
        return names

    def decide(self, device: str, key: Key, pinned: Pins = ()) -> Decision:
        decision = self._decide_alone(device, key, pinned)
        if not self.monotonic:
            return decision
        choices = self._new_choices(device, key, pinned)
        if choices.names(key.tokens) == decision.variants:
            return decision
        other = dataclasses.replace(key, tokens=choices.deciding_count(key.tokens))
        served = self._decide_alone(device, other, pinned)
        return dataclasses.replace(served, key=key, source=f"what {other.tokens} tokens get, by {served.source}")

    def _decide_alone(self, device: str, key: Key, pinned: Pins) -> Decision:
        found, admission = self._look_up(device, key, pinned)
        variants = found.variants or self.fallback(admission)
        passed_over = why_not_the_others(admission, variants)
        return Decision(self.name, key, variants, found.source, passed_over, found.rows_passed_over)

    def _look_up(self, device: str, key: Key, pinned: Pins) -> tuple[Lookup, Admission]:
        admission = Admission(self.stages, key, settings.disabled(), self._respelled(pinned))
        rows = []
        if "tuning_tables" not in admission.disabled:
            self._review_tables(key.shape)
            rows = [row for row in self.rows(key) if self._may_serve(row, key)]
        return look_up(rows, device, admission), admission

    def _may_serve(self, row: Row, key: Key) -> bool:
        return self.table_serves_other_shapes or row.key.meaning == key.meaning or row.path != self._table_path

    @functools.cached_property
    def _table_path(self) -> Path | None:
        return None if self.table is None else Path(self.table)

    def _respelled(self, pinned: Pins) -> Pins:
        pinned = tuple((stage, spelled_as(name, self.stages[stage])) for stage, name in pinned)
        for stage, name in pinned:
            if name not in self.stages[stage]:
                raise ValueError(f"{self.name}: {stage} must be one of {', '.join(self.stages[stage])}, got {name!r}")
        return pinned


def _pin(given: Any) -> str | None:
    """The name of the variant that a caller forces."""
    return given if given is None or isinstance(given, str) else name_for(given)


def _forced(pinned: _Pinned) -> Pins:
    return tuple((stage, name) for stage, name in pinned if name is not None)


def _key_of(fields: Mapping[str, Any], device: torch.device) -> Key:
    shape = shape_of({name: value for name, value in fields.items() if name != "tokens"})
    return Key(target_of(device), shape, int(fields.get("tokens", 1)))


def _device_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    if args and isinstance(args[0], torch.Tensor):  # as it nearly always is
        return args[0].device
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            return leaf.device
    raise ValueError(f"{name} needs at least one tensor argument, to say which device it runs on")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "emulator"


def can_time(device: torch.device) -> bool:
    return device.type == "cuda"
