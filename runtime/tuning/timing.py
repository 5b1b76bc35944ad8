"""Times calls on a GPU, in graphs, so that the host's share does not count. The tuner and `fly.bench` both use it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

LEAST_CALLS = 16  # in a graph of short calls, to spread the cost of launching the graph
_SHORT_US = 200
_US_PER_MS = 1000
_BALLAST_FLOATS = 1 << 27  # twice the largest cache, which is AMD's

Call = Callable[[int], object]  # is given its number in the graph


class GraphTimer:
    def __init__(self, device: torch.device, empties_cache: bool = False) -> None:
        """One that `empties_cache` does so before each replay."""
        self._device = device
        self._ballast = torch.empty(_BALLAST_FLOATS, device=device) if empties_cache else None
        self._stream: Any = None
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the pool of memory that the graphs share

    def microseconds(self, call: Call, calls: int, replays: int) -> float:
        """As `in_one_graph`, but with more calls if those are few and short."""
        time = self.in_one_graph(call, calls, replays)
        if calls < LEAST_CALLS and time < _SHORT_US:
            rounds = math.ceil(LEAST_CALLS / calls)
            return self.in_one_graph(call, rounds * calls, replays)
        return time

    def in_one_graph(self, call: Call, calls: int, replays: int) -> float:
        """The median time of one call, in a graph of so many."""
        with torch.cuda.device(self._device):
            if self._stream is None:
                self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                graph = self._capture(call, calls)
                graph.replay()  # to warm up
                spans = [self._replay(graph) for _ in range(replays)]
            torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in spans)
        return float(milliseconds) * _US_PER_MS / calls

    def _capture(self, call: Call, calls: int) -> torch.cuda.CUDAGraph:
        pool = self._last.pool() if self._last else None
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool, "thread_local")
        try:
            for index in range(calls):
                call(index)
        finally:
            graph.capture_end()
        self._last = graph
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> tuple[Any, Any]:
        """Returns the events at its start and its end. Nothing waits, so the GPU does not idle between replays."""
        start = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        end = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        if self._ballast is not None:
            self._ballast.sum()
        start.record()
        graph.replay()
        end.record()
        return start, end
