"""The line of a server's log that says which layers run on the kernels, and why any others do not."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Outcome(NamedTuple):
    """For one layer."""

    name: str
    format: str | None = None  # of the experts, if they are served
    is_routed: bool = False
    refusal: str | None = None


def _numbers(numbers: list[int]) -> str:
    """As in "0-3,7"."""
    runs = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(runs)


def _listed(names: Iterable[str]) -> str:
    """Names that differ only in their number are one, as in "model.layers.{0-47}.mlp.experts"."""
    families: dict[tuple[str, str], list[int]] = defaultdict(list)
    others = []
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d+)(.*)", name):
            families[match[1], match[3]].append(int(match[2]))
        else:
            others.append(name)
    for (before, after), numbers in families.items():
        middle = f"{{{_numbers(sorted(numbers))}}}" if len(numbers) > 1 else numbers[0]
        others.append(f"{before}{middle}{after}")
    return ", ".join(others)


def summary(outcomes: list[Outcome], engine: str) -> str:
    if not outcomes:
        return f"flydsl runs nothing: this model has none of {engine}'s MoE layers"
    groups: dict[str, list[str]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.refusal is not None:
            verdict = f"left to {engine}, as {outcome.refusal}"
        else:
            verdict = f"{outcome.format} experts" + " and routing" * outcome.is_routed
        groups[verdict].append(outcome.name)
    taken = sum(outcome.refusal is None for outcome in outcomes)
    details = "; ".join(f"{_listed(names)}: {verdict}" for verdict, names in groups.items())
    return f"flydsl runs {taken} of {len(outcomes)} MoE layers. {details}"
