"""Notes the kernels that host code launches, and compiles them into a bundle's entries."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flydsl.lowering.target import Target
from flydsl.runtime import settings
from flydsl.runtime.bundles.entries import Entry, assumptions
from flydsl.runtime.bundles.fingerprint import fingerprint, name_of
from flydsl.runtime.calls import dry_run
from flydsl.runtime.calls.arguments import constants_of
from flydsl.runtime.compiling.workers import side_by_side
from flydsl.runtime.launch.kernel import Kernel
from flydsl.runtime.launch.specialisations import Specialisation
from flydsl.tracing.trace import Kind


class Noted(NamedTuple):
    kernel: Kernel
    source: str  # the fingerprint
    specialisation: Specialisation


class Recorder:
    def __init__(self) -> None:
        self.noted: dict[Hashable, Noted] = {}
        self.launches = 0
        self._seen: dict[Hashable, Specialisation] = {}

    @contextlib.contextmanager
    def recording(self, target: str) -> Iterator[None]:
        """Inside it, meta tensors stand for tensors on that GPU, and their launches are noted instead of run."""
        before = dry_run.recorder
        dry_run.recorder = self._note
        try:
            with settings.overridden(FLYDSL_TARGET=target, FLYDSL_BUNDLES="", FLYDSL_RUN_ONLY=""):
                yield
        finally:
            dry_run.recorder = before

    def _note(self, kernel: Kernel, kinds: Mapping[str, Kind], target: Target) -> None:
        """Traces at once, as the host code may go on to change what the kernel reads."""
        self.launches += 1
        call = kernel, target.identity, *settings.disabled(), *kinds.values()
        known = self._seen.get(call)
        if known and known.dependencies.unchanged():
            return
        function = kernel._source.function
        source = fingerprint([function, *constants_of(kinds)])  # before the trace, as a host that has none sees it
        found = kernel._specialisations.get(kinds, target)
        self._seen[call] = found
        assumed = assumptions(kinds).values()
        entry = name_of(function), source, kernel._options, found.compiled._target.identity, *assumed
        self.noted.setdefault(entry, Noted(kernel, source, found))


def compile_entries(noted: Sequence[Noted]) -> Iterator[Entry]:
    # The workers leave their results in the cache. What failed there fails again here, with its own error.
    built = side_by_side(lambda each: each.specialisation.compiled.binary, noted)
    with contextlib.closing(built):
        for _, each in zip(built, noted):
            yield _entry(*each)


def _entry(kernel: Kernel, source: str, found: Specialisation) -> Entry:
    compiled = found.compiled
    target = compiled._target
    return Entry(
        name=name_of(kernel._source.function),
        source=source,
        options=kernel._options,
        target=target.name,
        features=target.features,
        arguments=assumptions(found.kinds),
        contract=found.contract,
        program=dataclasses.replace(compiled._thread_program, mlir=""),
        binary=compiled.binary,
        assembly=compiled.asm.encode() if target.portable else None,
    )
