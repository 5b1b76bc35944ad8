"""Compiles, checks and times the candidates for one call, on tensors of its own."""

from __future__ import annotations

import contextlib
import inspect
import math
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.arguments import overlaps
from flydsl.runtime.compiling.workers import side_by_side
from flydsl.runtime.launch.devices import open_device
from flydsl.runtime.tuning.dispatch import Tuned
from flydsl.runtime.tuning.spelling import Names

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_COLD_BYTES = 256 << 20  # several times the largest cache
_MAX_COPIES = 128
_LEAST_CALLS = 16
_SHORT_US = 200


def copy_of(arguments: Arguments) -> Arguments:
    """With the same strides and alignment, and the same sharing of memory between its tensors."""
    storages: dict[int, Any] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = storage.clone()  # type: ignore[no-untyped-call]
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    copied: Arguments = tree_map_only(torch.Tensor, copy, arguments)
    return copied


def cold_copies(arguments: Arguments) -> list[Arguments]:
    """Enough that a call's tensors have left the cache by the time that it comes round again."""
    size = sum(leaf.nbytes for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
    return [copy_of(arguments) for _ in range(min(-(-_COLD_BYTES // max(size, 1)), _MAX_COPIES))]


def _error(actual: torch.Tensor, expected: torch.Tensor, initial: torch.Tensor) -> float:
    """That of the worst row, relative to what the call is meant to write or to add."""
    if not expected.is_floating_point() or expected.element_size() == 1:
        return 0.0 if torch.equal(_bytes(actual), _bytes(expected)) else math.inf
    if not expected.numel():
        return 0.0
    actual, expected, initial = (
        x.double().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (actual, expected, initial)
    )
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    wrong = torch.where(agree, 0, actual - expected).nan_to_num(math.inf).norm(dim=1)
    sizes = torch.minimum(*(x.nan_to_num(0, 0, 0).norm(dim=1) for x in (expected, expected - initial)))
    return float(torch.where(wrong == 0, 0, wrong / sizes.clamp(min=float(sizes.mean()))).max())


def _comparable(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.uint8) if x.element_size() == 1 else x.double()


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.uint8) if x.element_size() == 1 else x).contiguous().view(-1).view(torch.uint8)


def _tensors(operator: Tuned, arguments: Arguments) -> list[tuple[str, torch.Tensor]]:
    """Each with the name of the parameter that holds it."""
    given = inspect.signature(operator.function).bind_partial(*arguments[0], **arguments[1]).arguments
    for name in (name for name in (*operator.outputs, *operator.scratch) if given.get(name) is not None):
        if not all(isinstance(leaf, torch.Tensor | None) for leaf in tree_leaves(given[name])):  # it was not copied
            raise TypeError(f"{operator.name}: the output {name} must be a tensor, or a tuple, list or dict of them")
    return [(name, x) for name, value in given.items() for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


class Trial:
    """`sets` are alike but for their tensors, which may all be overwritten. Candidates are checked on the last."""

    def __init__(self, operator: Tuned, device: torch.device, sets: Sequence[Arguments]) -> None:
        assert operator.reference is not None
        self.operator = operator
        self.device = device
        self.sets = list(sets)
        tensors = _tensors(operator, sets[-1])
        self.outputs = [x for name, x in tensors if name in operator.outputs]
        generator = torch.Generator(device).manual_seed(0)
        for output in self.outputs:  # so that no candidate passes on what was there already
            if output.is_floating_point() and output.element_size() > 1:
                output.uniform_(1, 2, generator=generator)
        self._kept = [(name, x, copy) for (name, x), (_, copy) in zip(tensors, _tensors(operator, copy_of(sets[-1])))]
        self.initial = [copy for name, _, copy in self._kept if name in operator.outputs]
        operator.reference(*sets[-1][0], **sets[-1][1])
        self.expected = [output.clone() for output in self.outputs]
        self._timer = _GraphTimer(device)

    def can_tell(self) -> bool:
        """Whether a wrong candidate would show. It would not if the reference wrote only zeros, NaN or nothing new."""
        pairs = (map(_comparable, pair) for pair in zip(self.expected, self.initial))
        return any(bool(((expected != initial) & (expected.abs() > 0)).any()) for expected, initial in pairs)

    def _run(self, names: Names, index: int) -> None:
        args, kwargs = self.sets[index % len(self.sets)]
        self.operator.function(*args, **kwargs, **self.operator.values(names))

    def error(self, names: Names) -> float:
        for _, tensor, copy in {each[1].untyped_storage().data_ptr(): each for each in self._kept}.values():
            tensor.untyped_storage().copy_(copy.untyped_storage())
        self._run(names, -1)
        return max(map(_error, self.outputs, self.expected, self.initial), default=0.0)

    def overwritten_input(self) -> str | None:
        """After `error`. A real call's caller would lose that tensor."""
        written = [x for name, x, _ in self._kept if name in (*self.operator.outputs, *self.operator.scratch)]
        inputs = (each for each in self._kept if not any(overlaps(each[1], x) for x in written) and each[1].numel())
        return next((name for name, x, copy in inputs if not torch.equal(_bytes(x), _bytes(copy))), None)

    def microseconds(self, names: Names, replays: int) -> float:
        return self._timer.microseconds(lambda index: self._run(names, index), len(self.sets), replays)

    def compile(self, candidates: Sequence[Names]) -> None:
        """Side by side. Whatever fails here fails again, and is reported, when its candidate runs."""
        found = {}
        for names in candidates:
            with contextlib.suppress(Exception), dry_run.rehearse() as notes:
                self._run(names, -1)
                for kernel, args, kwargs in notes.launches:
                    each = kernel._specialise_for(args, kwargs, open_device(self.device).target())
                    found[id(each)] = each
        new = [each for each in found.values() if self.device not in each.loaded]
        built = [each for ok, each in zip(list(side_by_side(lambda each: each.compiled.asm, new)), new) if ok]
        with contextlib.suppress(Exception), ThreadPoolExecutor() as threads:  # the driver's assembler needs no Python
            for each, loaded in zip(built, threads.map(open_device(self.device).load, [x.compiled for x in built])):
                each.loaded[self.device] = loaded


class _GraphTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the pool of memory that the graphs share

    def microseconds(self, call: Callable[[int], None], calls: int, replays: int) -> float:
        """The median time of one call, in a graph of them."""
        time = self._replay(call, calls, replays)
        rounds = -(-_LEAST_CALLS // calls)  # spread the cost of launching the graph
        return self._replay(call, rounds * calls, replays) if rounds > 1 and time < _SHORT_US else time

    def _replay(self, call: Callable[[int], None], calls: int, replays: int) -> float:
        with torch.cuda.device(self._device):
            if self._last is None:
                self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._last.pool() if self._last else None, "thread_local")
                try:
                    for index in range(calls):
                        call(index)
                finally:
                    graph.capture_end()
                self._last = graph
                events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]  # type: ignore[no-untyped-call]
                for event in events:  # the first replay only warms up
                    graph.replay()
                    event.record()
            torch.cuda.synchronize()
        return float(statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:]))) * 1e3 / calls  # noqa: RUF007
