"""Keeps a block's memory accesses in program order, with barriers and the dependent-launch wait.

While the kernel is emitted, every access is preceded by a barrier and by a wait, and is noted in a tree that mirrors
the control flow. Afterwards, the barriers and waits that order nothing are erased.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flydsl.ir import Buffer
from flydsl.lowering.analysis.probe import Pattern
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Builder


@dataclass(frozen=True)
class _Wait:
    """A place where the kernel may have to wait for the previous one, and then release the next."""

    op: Any
    release: Any

    def keep(self, waits: bool, releases: bool) -> None:
        if not waits:
            self.op.erase()
        if self.release is not None and not (waits and releases):
            self.release.erase()


@dataclass(eq=False)
class _Release:
    wait: _Wait


@dataclass(eq=False)
class _Access:
    buffer: Buffer
    kind: str  # "read", "write", or the name of an update that commutes with others of that name
    pattern: Pattern | None = None
    early: bool = False  # it need not wait for the previous kernel
    wait: _Wait | None = None
    barrier: Any = None
    needs_barrier: bool = False


@dataclass(eq=False)
class Control:
    is_loop: bool
    wait: _Wait | None
    arms: list[list[_Event]] = field(default_factory=list)


_Event = _Access | Control | _Release

# The accesses since the last barrier, by buffer and kind, with the pattern that they all have, if any.
_Pending = dict[tuple[Buffer, str], Pattern | None]


class Ordering:
    def __init__(self, builder: Builder, spans: Mapping[Buffer, range], dependent_launch: bool) -> None:
        """`spans` has the bytes of shared memory that each buffer there takes."""
        self._builder = builder
        self._spans = spans
        self._is_dependent = dependent_launch
        self._root: list[_Event] = []
        self._events = self._root
        self._open_loops = 0
        self._sites = itertools.count(1)
        self._has_released = False
        self.has_used_shared = False  # so far

    @property
    def in_loop(self) -> bool:
        return self._open_loops > 0

    def access(self, buffer: Buffer, kind: str, pattern: Pattern | None = None, early: bool = False) -> int:
        """Notes an access that is about to be emitted, and returns the number of its site."""
        wait = self._wait() if buffer.space == "global" else None
        self._events.append(_Access(buffer, kind, pattern, early, wait, self._builder.barrier()))
        self.has_used_shared |= buffer.space == "shared"
        return next(self._sites)

    def was_read(self, buffer: Buffer) -> None:
        """Notes reads that have been made behind barriers of their own, and matter only to what follows."""
        self._events.append(_Access(buffer, "read"))

    def release(self, before_wait: bool) -> None:
        """Lets the next kernel start."""
        if before_wait or not self._is_dependent:
            self._builder.create(primitives.RELEASE_DEPENDENTS, before_wait=before_wait)
            return
        self._has_released = True
        wait = self._wait()
        assert wait is not None
        self._events.append(_Release(wait))

    def _wait(self) -> _Wait | None:
        if not self._is_dependent:
            return None
        wait = self._builder.create(primitives.WAIT_FOR_PRODUCER)
        release = self._builder.create(primitives.RELEASE_DEPENDENTS, before_wait=False) if self._has_released else None
        return _Wait(wait, release)

    def control(self, is_loop: bool) -> Control:
        control = Control(is_loop, self._wait() if is_loop else None)
        self._events.append(control)
        return control

    @contextlib.contextmanager
    def arm(self, control: Control) -> Iterator[None]:
        outer = self._events
        self._events = []
        control.arms.append(self._events)
        self._open_loops += control.is_loop
        yield
        self._open_loops -= control.is_loop
        self._events = outer

    def finish(self) -> None:
        self._place_barriers(self._root, {})
        for access in _accesses(self._root):
            if access.barrier is not None and not access.needs_barrier:
                access.barrier.erase()
        # The next kernel's wait covers the previous kernel only if this one cannot finish without waiting.
        if self._is_dependent and not _place_waits(self._root, waited=False, owes_release=False, is_outermost=True):
            self._builder.create(primitives.WAIT_FOR_PRODUCER)

    def _place_barriers(self, events: list[_Event], pending: _Pending, again: bool = False) -> _Pending:
        """`again`: the loops among these have already been checked against their own earlier iterations."""
        for event in events:
            if isinstance(event, _Access):
                if event.barrier is not None:
                    event.needs_barrier |= any(self._conflicts(*key, each, event) for key, each in pending.items())
                new = {(event.buffer, event.kind): event.pattern}
                pending = new if event.needs_barrier else _merged(pending, new)
            elif isinstance(event, Control) and event.is_loop:
                (body,) = event.arms
                left = _aged(self._place_barriers(body, pending, again))
                if not again:  # a second pass sees what the first left pending; more barriers can only leave less
                    left = _aged(self._place_barriers(body, _merged(pending, left), again=True))
                pending = _merged(pending, left)
            elif isinstance(event, Control):
                ends = [self._place_barriers(arm, pending, again) for arm in event.arms]
                pending = {}
                for end in ends:
                    pending = _merged(pending, end)
        return pending

    def _conflicts(self, buffer: Buffer, kind: str, pattern: Pattern | None, later: _Access) -> bool:
        other = later.buffer
        if buffer.aliases == other.aliases and buffer.space == other.space:
            commute = kind == later.kind and kind != "write"
            stay_in_thread = pattern is not None and pattern == later.pattern
            return not commute and not stay_in_thread
        if "global" in (buffer.space, other.space):
            return False
        first = self._spans[buffer]
        second = self._spans[other]
        return first.start < second.stop and second.start < first.stop


def _merged(a: _Pending, b: _Pending) -> _Pending:
    return a | {key: pattern if a.get(key, pattern) == pattern else None for key, pattern in b.items()}


def _aged(pending: _Pending) -> _Pending:
    """As a later iteration sees them."""
    return {key: None if pattern and pattern.is_fragile else pattern for key, pattern in pending.items()}


def _accesses(events: list[_Event]) -> Iterator[_Access]:
    for event in events:
        if isinstance(event, _Access):
            yield event
        elif isinstance(event, Control):
            for arm in event.arms:
                yield from _accesses(arm)


def _place_waits(events: list[_Event], waited: bool, owes_release: bool, is_outermost: bool = False) -> bool:
    """Keeps the first wait on each path that needs one, and returns whether every path has waited by the end.

    A release that comes before the wait is put off until after it, so that early loads in between stay early. If the
    arm that it stands in would end first, it waits where it is.
    """
    put_off = []
    for event in events:
        if isinstance(event, _Release):
            if waited:
                event.wait.op.erase()
            else:
                put_off.append(event.wait)
            continue
        is_owed = owes_release or bool(put_off)
        if event.wait is not None:
            is_needed = any(access.wait is not None and not access.early for access in _accesses([event]))
            event.wait.keep(is_needed and not waited, is_owed)
            waited |= is_needed
        if isinstance(event, Control):
            ends = [_place_waits(arm, waited, is_owed) for arm in event.arms]
            if not event.is_loop:  # which may never run
                waited = all(ends)
    for wait in put_off:
        wait.keep(not waited and not is_outermost, releases=True)
    return waited or (bool(put_off) and not is_outermost)
