"""`@fly.autotune` and `fly.explain`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from flydsl.runtime.calls import dry_run
from flydsl.runtime.tuning.decisions import Decision
from flydsl.runtime.tuning.dispatch import OPERATORS, Arguments, Example, Models, Tuned
from flydsl.runtime.tuning.spelling import check_distinct, check_name
from flydsl.runtime.tuning.variants import Call, Heuristic, Key, Variant, name_for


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
    example: Example | None = None,
    models: Models | None = None,
    table: str | os.PathLike[str] | None = None,
    table_serves_other_shapes: bool = True,
    tune_on_first_call: bool = True,
    monotonic: bool = False,
) -> Callable[[Callable[..., None]], Tuned]:
    """Gives a function that launches kernels one variant for each stage, as keywords, from a table or by measuring.

    `docs/tuning.md` describes the arguments.
    """
    dotted = name.replace("::", ".") if isinstance(name, str) else name
    check_name("an operator's name", dotted)
    if not stages:
        raise ValueError("stages must name at least one stage")
    variants = {stage: _by_name(stage, listed) for stage, listed in stages.items()}
    check_distinct("the stages", stages)
    check_distinct("the operators", [*OPERATORS, name])

    def decorate(function: Callable[..., None]) -> Tuned:
        if not inspect.isroutine(function):
            raise TypeError(f"fly.autotune takes a function that launches kernels, got {function!r}")
        parameters = inspect.signature(function).parameters
        for needed in (*stages, *outputs, *scratch):
            if needed not in parameters:
                raise TypeError(f"the function for {name} has no parameter {needed!r}")
        if reference is not None and not outputs:
            raise TypeError("with a reference, `outputs` must name the arguments that are written")
        if reference is None and tune_on_first_call:
            raise TypeError("tuning checks each candidate, so it needs a `reference`, or else tune_on_first_call=False")
        OPERATORS[name] = Tuned(
            name=name,
            function=function,
            stages=variants,
            key=key,
            heuristic=heuristic or _no_preference,
            reference=reference,
            outputs=outputs,
            scratch=scratch,
            tolerance=tolerance,
            example=example,
            models=models or {},
            table=table,
            table_serves_other_shapes=table_serves_other_shapes,
            monotonic=monotonic,
            tuner=_tune_for_call if tune_on_first_call else None,
        )
        return OPERATORS[name]

    return decorate


def _by_name(stage: str, listed: Sequence[Any]) -> dict[str, Variant]:
    """A plain value is a variant that is named after itself."""
    check_name("a stage's name", stage)
    variants = [each if isinstance(each, Variant) else Variant(name_for(each), each) for each in listed]
    named = {variant.name: variant for variant in variants}
    if not variants or len(named) < len(variants):
        raise ValueError(f"the stage {stage} needs one or more variants, each with a name of its own")
    check_distinct("the variants", named)
    return named


def _no_preference(stage: str, call: Call) -> None:
    return None


def _tune_for_call(operator: Tuned, key: Key, device: torch.device, arguments: Arguments) -> bool:
    from flydsl.runtime.tuning import tuner  # which most processes never need

    return tuner.tune_for_call(operator, key, device, arguments)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Decision]:
    """Calls a function with its launches left out, and returns the decision of each tuned operator that it reaches."""
    with dry_run.taking_notes() as notes:
        function(*args, **kwargs)
    return notes.decisions
