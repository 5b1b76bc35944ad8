"""`fly.precompile`: compiles all that some host code can launch up to a token count."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from flydsl.runtime.calls import dry_run
from flydsl.runtime.compiling.progress import progress_bar
from flydsl.runtime.launch.kernel import Call, Kernel
from flydsl.runtime.launch.specialisations import Specialisation, load_side_by_side
from flydsl.runtime.replay.replayer import Replayer
from flydsl.runtime.replay.script import Script
from flydsl.runtime.replay.tensors import Unrepeatable


class _Understudy(Replayer):
    """Takes a replayer's place while nothing is compiled. Its plans launch nothing, and pass by known token counts."""

    def __init__(self, original: Replayer) -> None:
        super().__init__(original.code)
        self._original = original
        self._scripts: list[Any] = []

    def _keep(self, state: Hashable, arguments: dict[str, Any], script: Script) -> None:
        path = self.paths.path(arguments)
        place = path.place(state, arguments)
        path.plans.add(place, script.plan(launches=False))
        self._scripts.append((self._original.paths.path(arguments).plans, place, script))

    def hand_over(self) -> None:
        for plans, place, script in self._scripts:
            with contextlib.suppress(Unrepeatable):
                plans.add(place, script.plan())


class _Rehearsal:
    def __init__(self) -> None:
        self.calls: dict[Hashable, tuple[Kernel, Call]] = {}  # one of each specialisation
        self.missing: dict[torch.device, list[Specialisation]] = defaultdict(list)
        self.understudies: dict[Replayer, _Understudy] = {}

    def note(self, kernel: Kernel, grid: Any, arguments: dict[str, Any]) -> None:
        call = kernel._classify(grid, arguments).without_arguments()
        key = kernel, call.device, *call.kinds.values()
        if key not in self.calls and 0 not in call.sizes:
            self.calls[key] = kernel, call
            if found := kernel._unloaded(call):
                self.missing[call.device].append(found)

    def understudy(self, original: Replayer) -> _Understudy:
        if original not in self.understudies:
            self.understudies[original] = _Understudy(original)
        return self.understudies[original]


def precompile(function: Callable[[int], object], max_tokens: int, *, progress: bool = True) -> int:
    """Compiles and loads every kernel that `function(tokens)` launches, for each count from 1 to `max_tokens`.

    The function runs with its launches left out, so its tensors' contents do not matter and its results mean nothing.
    Returns the number of kernels that were not loaded before.
    """
    if not callable(function):
        raise TypeError(f"fly.precompile takes a function of the token count, got {type(function).__name__}")
    if isinstance(max_tokens, bool) or not hasattr(max_tokens, "__index__"):
        raise TypeError(f"max_tokens must be an int, got {type(max_tokens).__name__}")
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be 1 or more, got {max_tokens}")
    bar = functools.partial(progress_bar, is_shown=progress)

    rehearsal = _Rehearsal()
    counts = [1, *range(1, operator.index(max_tokens) + 1)]  # a single token has a plan to itself, at its second sight
    notes = dry_run.Notes(rehearsal.note, understudy=rehearsal.understudy)
    with dry_run.using(notes), bar("finding kernels", "call", len(counts)) as finding:
        for tokens in counts:
            function(tokens)
            finding.update()

    total = sum(map(len, rehearsal.missing.values()))
    with bar("compiling", "kernel", total) as compiling:
        for device, missing in rehearsal.missing.items():
            load_side_by_side(missing, device, compiling.update)
        for kernel, call in rehearsal.calls.values():  # what failed there fails again here, with its own error
            if kernel._unloaded(call):
                compiling.update()
            kernel._prepare(call)
    for understudy in rehearsal.understudies.values():
        understudy.hand_over()
    return total
