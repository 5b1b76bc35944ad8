"""Says when a call that no plan serves is worth taping, and which of its sizes vary."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from flydsl.runtime.calls.torch_hooks import Extent

Geometry = tuple[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]], ...]  # each tensor's type, sizes and strides

_MAX_SIGHTINGS = 1024
_MAX_TAPES = 16  # of one geometry, whose plan something keeps putting out of date
_COMPARED = 16  # of the latest geometries
_MAX_FAILURES = 8  # in a row, to make a plan for many sizes
_MAX_HASTY = 256  # tapes at first sight, as their plans may turn out to serve one size each


def geometry_of(tensors: Sequence[torch.Tensor]) -> Geometry:
    return tuple([(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors])


class History:
    """Of calls that are alike in all but their tensors' geometry."""

    def __init__(self) -> None:
        self._sightings: dict[Geometry, int] = {}
        self._failures = 0
        self._hasty = 0

    def meet(self, geometry: Geometry) -> set[Extent] | None:
        """The sizes and strides to make symbols of, or None if this call is not to be taped.

        A geometry that comes once is worth a tape only if the plan will serve others too.
        """
        earlier = self._sightings.get(geometry, 0)
        if len(self._sightings) >= _MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[geometry] = earlier + 1
        may_generalise = self._failures < _MAX_FAILURES and self._hasty < _MAX_HASTY
        if earlier > _MAX_TAPES or not (earlier or may_generalise):
            return None
        varying = self._varying(geometry)
        if not earlier and not varying:
            return None
        self._hasty += not earlier
        return varying

    def _varying(self, geometry: Geometry) -> set[Extent]:
        """Those in which it differs from the most similar of the latest others."""
        latest = itertools.islice(reversed(list(self._sightings)), _COMPARED)
        comparable = [other for other in latest if other != geometry and _kinds(other) == _kinds(geometry)]
        own = _extents(geometry)
        differences = [{each for each, value in _extents(other).items() if value != own[each]} for other in comparable]
        return {each for each in min(differences, key=len, default=()) if own[each] > 1}

    def note_outcome(self, generalised: bool) -> None:
        self._failures = 0 if generalised else self._failures + 1

    def give_up(self, geometry: Geometry) -> None:
        self._sightings[geometry] = _MAX_TAPES + 1
        self.note_outcome(generalised=False)


def _kinds(geometry: Geometry) -> list[tuple[torch.dtype, int]]:
    return [(dtype, len(sizes)) for dtype, sizes, _ in geometry]


def _extents(geometry: Geometry) -> dict[Extent, int]:
    return {
        Extent(index, part, axis): value
        for index, (_, sizes, strides) in enumerate(geometry)
        for part, values in (("size", sizes), ("stride", strides))
        for axis, value in enumerate(values)
    }
