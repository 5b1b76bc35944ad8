"""What the benchmarks of the examples share: timing rivals in turn, and choosing examples by name."""

import contextlib
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from figures import optional, record

T = TypeVar("T")

ROUNDS = 3


def time_in_turn(table: str, row: str, rivals: Mapping[str, T], time_of: Callable[[T], float]) -> None:
    """Records each one's median. They take turns, as the clock drops when the card warms up."""
    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        for name, rival in rivals.items():
            with contextlib.nullcontext() if name == "flydsl" else optional(name):
                time = time_of(rival)
                times.setdefault(name, []).append(time)
    for name, each in times.items():
        record(table, row, name, statistics.median(each))


def chosen_cases(examples: Mapping[str, Callable[[], Iterable[T]]]) -> Iterator[T]:
    """Of the examples that the command line names, or else of all."""
    names = sys.argv[1:]
    if unknown := set(names) - set(examples):
        sys.exit(f"No example is named {', '.join(sorted(unknown))}: choose from {', '.join(examples)}.")
    for name in names or examples:
        yield from examples[name]()
