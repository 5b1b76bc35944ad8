"""A kernel's traces: one for each target and each combination of its arguments' kinds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from flydsl.ir import Options
from flydsl.lowering.target import Target
from flydsl.runtime import settings
from flydsl.runtime.calls.contract import Contract
from flydsl.runtime.compiling.compiled import CompiledKernel
from flydsl.runtime.compiling.workers import side_by_side
from flydsl.runtime.launch.dependencies import Dependencies
from flydsl.runtime.launch.devices import Gpu, Loaded, open_device
from flydsl.tracing.source import Source
from flydsl.tracing.trace import Kind, places_of, trace


@dataclass
class Specialisation:
    kinds: Mapping[str, Kind]
    compiled: CompiledKernel
    dependencies: Dependencies
    contract: Contract
    loaded: dict[torch.device, Loaded] = field(default_factory=dict)


class Specialisations:
    """Use it under `locks.compiling`."""

    def __init__(self, source: Source, options: Options) -> None:
        self._source = source
        self._options = options
        self._known: dict[Hashable, Specialisation] = {}

    def get(self, kinds: Mapping[str, Kind], target: Target) -> Specialisation:
        """It is traced if it is new, or if something that the last trace read has changed."""
        target = target.without(settings.disabled())
        key = target.identity, *kinds.values()
        known = self._known.get(key)
        if known and known.dependencies.unchanged():
            return known
        program = trace(self._source, kinds, self._options)
        reason = f"{known.dependencies.changed()} changed" if known else self._novelty(kinds, target)
        compiled = CompiledKernel(program, target, reason)
        dependencies = Dependencies(places_of(self._source, kinds))
        found = Specialisation(kinds, compiled, dependencies, Contract.of(program))
        if known and known.compiled.ir == compiled.ir:
            found.loaded = known.loaded
        self._known[key] = found
        return found

    def _novelty(self, kinds: Mapping[str, Kind], target: Target) -> str:
        """For the log: which arguments set it apart from the nearest that was traced before."""
        earlier = [known.kinds for known in self._known.values() if known.compiled.target == target.name]
        if not earlier:
            return "it was not in the cache"

        def differences(other: Mapping[str, Kind]) -> list[str]:
            return [name for name, kind in kinds.items() if kind != other.get(name)]

        fewest = min(map(differences, earlier), key=len)
        return f"a new specialisation of {', '.join(fewest)}" if fewest else "the target's features differ"


def load_side_by_side(
    missing: Sequence[Specialisation], device: torch.device, on_built: Callable[[], object] = bool
) -> None:
    """On all cores. Whatever fails here is left unloaded, and fails again when it is launched."""
    opened = open_device(device)
    stage = "asm" if isinstance(opened, Gpu) else "mlir"
    loads = []
    outcomes = side_by_side(lambda each: getattr(each.compiled, stage), missing)
    with ThreadPoolExecutor() as threads, contextlib.closing(outcomes):  # the driver's assembler needs no Python
        for each in itertools.compress(missing, outcomes):
            loads.append((each, threads.submit(opened.load, each.compiled)))
            on_built()
    for each, load in loads:
        if not load.exception():
            each.loaded[device] = load.result()
