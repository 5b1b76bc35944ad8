"""What is kept of a call so that the next one like it is quick. Launches, ops and replayed functions all keep these."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

Launch = Callable[..., Any]
Plan = tuple[Callable[..., Any], Callable[[], bool], Launch]  # whether tensors fit, whether it is valid, what to call

_MAX_PLANS = 4096
_NEIGHBOURS = 8  # on each side, past which a plan is not looked for

_nbytes = operator.attrgetter("nbytes")


class Place(NamedTuple):
    key: Hashable  # all that a plan depends on, but for its tensors' geometry
    size: int


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(map(_nbytes, tensors))


class Plans:
    """Geometry is slow to read from Python, so it is not in the key: each plan says for itself whether tensors fit.

    The one that last served a key is asked first. The others are shelved by the size of the call that they were made
    for, and asked from the nearest outwards, which also finds one that serves a range of sizes.
    """

    def __init__(self) -> None:
        self.latest: dict[Hashable, Plan] = {}
        self._shelves: dict[Hashable, tuple[list[int], list[Plan]]] = {}
        self._count = 0

    def find(self, key: Hashable, *tensors: torch.Tensor) -> tuple[Any, Callable[[], bool], Launch]:
        """The plan that fits, with its test's answer in place of the test."""
        sizes, plans = self._shelves[key]
        size = size_of(tensors)
        start = bisect.bisect_left(sizes, size)
        end = bisect.bisect_right(sizes, size, start)
        for plan in itertools.chain(plans[start:end], _outwards(plans, start, end)):
            fits, is_valid, launch = plan
            if (found := fits(*tensors)) and is_valid():
                self.latest[key] = plan
                return found, is_valid, launch
        raise LookupError

    def add(self, place: Place, plan: Plan) -> None:
        if self._count >= _MAX_PLANS:
            self._count = 0
            self._shelves.clear()
            self.latest.clear()
        self._count += 1
        sizes, plans = self._shelves.get(place.key, ([], []))
        at = bisect.bisect_left(sizes, place.size)
        # New lists, as another thread may be reading the old.
        self._shelves[place.key] = [*sizes[:at], place.size, *sizes[at:]], [*plans[:at], plan, *plans[at:]]
        self.latest[place.key] = plan


def _outwards(plans: list[Plan], start: int, end: int) -> Iterator[Plan]:
    for distance in range(_NEIGHBOURS):
        if distance < start:
            yield plans[start - 1 - distance]
        if end + distance < len(plans):
            yield plans[end + distance]
