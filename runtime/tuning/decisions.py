"""Which variants a call gets: those of the nearest row that is admitted, or else the heuristic's."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.runtime.tuning.spelling import Names, spell
from flydsl.runtime.tuning.tables import Row
from flydsl.runtime.tuning.variants import Admission, Key

_MAX_LISTED = 5  # of the rows that were passed over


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
        lines = [
            f"{self.operator} on {self.key.target}, for tokens={self.key.tokens} {spell(self.key.shape)}",
            f"  gets {spell(self.variants)}",
            f"  from {self.source}",
            *(f"  not from {row}" for row in self.rows_passed_over),
        ]
        for stage, reasons in self.passed_over.items():
            by_reason = defaultdict(list)
            for name, reason in reasons.items():
                by_reason[reason].append(name)
            lines += [f"  not {stage}={', '.join(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(lines)


class Lookup(NamedTuple):
    variants: Names | None  # None if no row serves
    source: str
    rows_passed_over: list[str]


def look_up(rows: Sequence[Row], device: str, admission: Admission) -> Lookup:
    passed_over: list[str] = []
    for row in _nearest_first(rows, device, admission.key):
        asked = {**admission.respelled(row.variants), **dict(admission.pinned)}
        names = admission.rolled_back(asked)
        reason = admission.first_refusal(names)
        if not reason:
            in_order = {stage: names[stage] for stage in admission.stages}
            return Lookup(in_order, _describe(row, device, admission.key), passed_over)
        if len(passed_over) < _MAX_LISTED:
            passed_over.append(f"{row.place}, as {reason}")
    return Lookup(None, "the heuristic", passed_over)


def why_not_the_others(admission: Admission, chosen: Names) -> dict[str, dict[str, str]]:
    """For each stage, a reason for each of its other variants."""
    reasons: dict[str, dict[str, str]] = {}
    earlier: Names = {}
    for stage, variants in admission.stages.items():
        reasons[stage] = {}
        for name in variants:
            if name != chosen[stage]:
                reasons[stage][name] = admission.refusal(stage, name, earlier) or "admitted, but not chosen"
        earlier[stage] = chosen[stage]
    return reasons


class _Distance(NamedTuple):
    """Of a row from a call. Each field matters only where those before it are equal."""

    shape: float
    is_other_device: bool
    tokens: float
    fewness: int  # so that of rows that are equally near, the one for more tokens comes first


def _nearest_first(rows: Sequence[Row], device: str, key: Key) -> list[Row]:
    """Of rows that are alike in all that, the one from the earlier table comes first."""

    def distance(row: Row) -> _Distance:
        return _Distance(
            shape=_shape_distance(row.key, key),
            is_other_device=not row.is_for(device),
            tokens=_ratio(max(row.key.tokens, 1), max(key.tokens, 1)),
            fewness=-row.key.tokens,
        )

    ranked = sorted((distance(row), index) for index, row in enumerate(rows) if row.key.target == key.target)
    return [rows[index] for how_far, index in ranked if how_far.shape < math.inf]


def _shape_distance(row: Key, call: Key) -> float:
    """Sizes are compared by their ratio. Everything else must be the same, a call's 2.0 included."""
    if [name for name, _ in row.meaning] != [name for name, _ in call.meaning]:
        return math.inf
    fields = zip(row.meaning, call.meaning, call.shape)
    return sum(_ratio(size, given) for (_, size), (_, meant), (_, given) in fields if size != meant)


def _ratio(a: int | str, b: int | str) -> float:
    """As a logarithm, so that ratios add up."""
    if isinstance(a, int) and isinstance(b, int) and a * b > 0:
        return abs(math.log(a / b))
    return math.inf


def _describe(row: Row, device: str, key: Key) -> str:
    if row.key == key:
        kind = "the exact row"
    elif row.key.meaning == key.meaning:
        kind = f"the nearest token count, {row.key.tokens}"
    else:
        kind = f"the nearest shape, tokens={row.key.tokens} {spell(row.key.shape)}"
    if not row.is_for(device):
        kind += f", measured on {row.device}"
    return f"{kind}: {row.place}"
