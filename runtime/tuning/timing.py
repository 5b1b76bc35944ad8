"""Times calls on a GPU, in graphs, so that the host's share does not count."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch

_LEAST_CALLS = 16  # in a graph of short calls, to spread the cost of launching the graph
_SHORT_US = 200
_US_PER_MS = 1000


class GraphTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the pool of memory that the graphs share

    def microseconds(self, call: Callable[[int], None], calls: int, replays: int) -> float:
        """The median time of one call, in a graph of them. Each is given its number."""
        time = self._time(call, calls, replays)
        if calls < _LEAST_CALLS and time < _SHORT_US:
            rounds = math.ceil(_LEAST_CALLS / calls)
            return self._time(call, rounds * calls, replays)
        return time

    def _time(self, call: Callable[[int], None], calls: int, replays: int) -> float:
        with torch.cuda.device(self._device):
            if self._stream is None:
                self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                graph = self._capture(call, calls)
                events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]  # type: ignore[no-untyped-call]
                for event in events:  # the first replay only warms up
                    graph.replay()
                    event.record()
            torch.cuda.synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return float(milliseconds) * _US_PER_MS / calls

    def _capture(self, call: Callable[[int], None], calls: int) -> torch.cuda.CUDAGraph:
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
