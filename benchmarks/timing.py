"""How every benchmark times a call, and the least that reading some bytes can take."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

import flydsl as fly

Call = Callable[[int], Any]  # takes the number of the call, which picks its inputs


def microseconds(call: Call, calls: int = 64, replays: int = 31, cold: bool = False) -> tuple[float, Any]:
    """The median time of one call in a graph of `calls`, and what the last of them returned.

    With `cold`, L2 is emptied before each replay: for calls that read too little to push each other's data out.
    """
    timing = fly.bench(call, sets=[(index,) for index in range(calls)], replays=replays, cold=cold)
    return timing.microseconds, timing.result


def replayed_once(call: Call, calls: int) -> Any:
    """What the last call of such a graph returns, where a second replay would change that."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call(index) for index in range(calls)]
    graph.replay()
    return results[-1]


def quickest(candidates: Iterable[Any], time_of: Callable[[Any], float]) -> Any:
    """The candidate that takes least time. One that cannot be compiled or launched is passed over."""
    times = []
    for candidate in candidates:
        try:
            times.append((time_of(candidate), candidate))
        except Exception as error:
            print(f"  passing over {candidate}: {type(error).__name__}")
    if not times:
        raise RuntimeError("none of the candidates could be compiled and launched")
    return min(times, key=lambda pair: pair[0])[1]


def least(candidates: Iterable[Any], launch: Callable[[Any], Any], time_of: Callable[[Any], float]) -> Any:
    """The quickest, once a launch of each has compiled them side by side."""
    candidates = list(candidates)
    with ThreadPoolExecutor() as pool:
        for candidate in candidates:
            pool.submit(launch, candidate)
    return quickest(candidates, time_of)


def fastest(candidates: Iterable[Any], call_with: Callable[[Any], Call], calls: int = 64, cold: bool = False) -> Any:
    return least(
        candidates,
        lambda candidate: call_with(candidate)(0),
        lambda candidate: microseconds(call_with(candidate), calls, 5, cold)[0],
    )


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return ((actual.double() - expected).norm() / expected.norm()).item()


@fly.kernel(threads=512, dependent_launch=True)
def _read(words: fly.Tensor, out: fly.Tensor, first: int) -> None:
    fly.release_dependents()
    loaded = fly.load(words, first + fly.block_id(0) * 8192 + fly.arange(8192), cache="stream")
    fly.store(out, fly.arange(8192), loaded, mask=loaded == -1)  # never, but the compiler cannot know


def read_floor(size: int, calls: int = 16) -> float:
    """The time of a kernel that only reads `size` bytes, none of them in a cache."""
    blocks = fly.cdiv(size, 4 * 8192)
    spare = torch.empty(8192, dtype=torch.int32, device="cuda")
    turns = fly.cdiv(1 << 30, size)
    words = torch.randint(0, 1 << 30, (turns * blocks * 8192,), dtype=torch.int32, device="cuda")
    return microseconds(lambda i: _read[blocks](words, spare, i % turns * blocks * 8192), calls)[0]
