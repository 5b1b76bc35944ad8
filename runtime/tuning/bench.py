"""`fly.bench`: the time that a call takes on a GPU."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from flydsl.errors import ToolchainError
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.tuning.copies import COLD_BYTES, copies_needed, copy_of, tensors_of
from flydsl.runtime.tuning.dispatch import Arguments, can_time
from flydsl.runtime.tuning.timing import LEAST_CALLS, GraphTimer

_US_PER_S = 1e6


@dataclass(frozen=True)
class Timing:
    """What `fly.bench` returns. The two rates are None unless it was told the bytes."""

    microseconds: float
    bytes_per_second: float | None = None
    bandwidth_share: float | None = None  # of the card's rated bandwidth, from 0 to 1
    result: Any = dataclasses.field(default=None, repr=False, compare=False)  # of the graph's last call

    def __str__(self) -> str:
        parts = [f"{self.microseconds:,.2f} µs"]
        if self.bytes_per_second is not None:
            parts.append(f"{self.bytes_per_second / 1e9:,.0f} GB/s")
        if self.bandwidth_share is not None:
            parts.append(f"{self.bandwidth_share:.0%} of the card's bandwidth")
        return ", ".join(parts)


def bench(
    function: Callable[..., Any],
    /,
    *args: Any,
    bytes: float | None = None,
    cold: bool = True,
    sets: Sequence[Sequence[Any]] | None = None,
    replays: int = 31,
    **kwargs: Any,
) -> Timing:
    """The median time of `function(*args, **kwargs)` on the GPU, in a graph of many calls.

    The calls take turns over copies of the tensors, so that each finds its data `cold`. `bytes` is how many one call
    moves. `sets` has the positional arguments of each call of the graph, in place of `args` and its copies.
    """
    _check_options(function, bytes, replays)
    given = _given(Arguments(args, kwargs), sets)
    device = _device_of(given)
    calls = given if sets is not None else _calls_on_copies(given[0], bytes, cold)
    result = None

    def call(index: int) -> None:
        nonlocal result
        result = function(*calls[index].args, **calls[index].kwargs)

    with torch.cuda.device(device):
        call(0)  # which compiles and tunes, as nothing in a graph may
    torch.cuda.empty_cache()  # a graph has a pool of its own, and cannot take memory back while it is captured
    time = GraphTimer(device, empties_cache=cold).in_one_graph(call, len(calls), replays)
    if bytes is None:
        return Timing(time, result=result)
    rate = bytes * _US_PER_S / time
    rated = _rated_bandwidth(device)
    return Timing(time, rate, rate / rated if rated else None, result)


def _check_options(function: Any, size: Any, replays: Any) -> None:
    if isinstance(function, Kernel):
        raise TypeError(f"a launch needs a grid: write fly.bench({function.__name__}[blocks], ...)")
    if not callable(function):
        raise TypeError(f"fly.bench takes a function and then its arguments, got {type(function).__name__}")
    if size is not None and not (isinstance(size, numbers.Real) and 0 < float(size) < math.inf):
        raise ValueError(f"bytes must be a positive number, got {size!r}")
    if type(replays) is not int or replays < 1:
        raise ValueError(f"replays must be a positive int, got {replays!r}")


def _given(arguments: Arguments, sets: Sequence[Sequence[Any]] | None) -> list[Arguments]:
    if sets is None:
        return [arguments]
    if arguments.args:
        raise TypeError("fly.bench takes the positional arguments of one call, or `sets` of them, but not both")
    if not isinstance(sets, Sequence) or not sets or not all(isinstance(each, tuple | list) for each in sets):
        raise TypeError("sets must be a list with a tuple of arguments for each call")
    return [Arguments(tuple(each), arguments.kwargs) for each in sets]


def _device_of(given: Sequence[Arguments]) -> torch.device:
    if not torch.cuda.is_available():
        raise ToolchainError("fly.bench needs a GPU, and torch finds none. The emulator's time says nothing of a GPU's")
    devices = [tensor.device for tensor in tensors_of(given)]
    if not devices:
        return torch.device("cuda")
    on_gpu = next(filter(can_time, devices), None)
    if on_gpu is None:
        raise ValueError(f"fly.bench needs tensors on a GPU, and these are on {devices[0]}")
    return on_gpu


def _calls_on_copies(arguments: Arguments, moved: float | None, cold: bool) -> list[Arguments]:
    if not cold:
        return [copy_of(arguments)] * LEAST_CALLS
    tensors = [tensor for tensor in tensors_of(arguments) if can_time(tensor.device)]
    if not tensors:
        raise ValueError(
            "fly.bench cannot keep a call's data cold unless it is given the tensors: "
            "write fly.bench(function, x, out), or pass cold=False"
        )
    size = int(min(sum(tensor.nbytes for tensor in tensors), moved or math.inf))
    copies = [copy_of(arguments) for _ in range(min(copies_needed(size), _copies_that_fit(tensors)))]
    if len(copies) * size < COLD_BYTES:  # too little to push itself out of the cache, so each serves once in a replay
        return copies
    return copies * math.ceil(LEAST_CALLS / len(copies))


def _copies_that_fit(tensors: Sequence[torch.Tensor]) -> int:
    """In half of the memory that is free. A view's copy takes as much as its whole storage."""
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(tensors[0].device)
    return max(free // 2 // max(sum(storages.values()), 1), 1)


def _rated_bandwidth(device: torch.device) -> float | None:
    """In bytes a second. The oldest torch that is supported does not tell the memory's clock."""
    card = torch.cuda.get_device_properties(device)
    if not hasattr(card, "memory_clock_rate"):
        return None
    transfers = 4 if torch.version.hip else 2  # in each cycle of the clock, as each vendor reports that
    return float(card.memory_clock_rate * 1e3 * transfers * card.memory_bus_width / 8)
