"""Keeps a block's memory accesses in program order: places barriers, shared memory, and the dependent-launch wait.

While the kernel is emitted, every access is preceded by a barrier and noted in a tree that mirrors the control flow.
Afterwards shared buffers get their addresses, and the barriers that order nothing are erased.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from flydsl.errors import CompileError, Location
from flydsl.ir import Buffer
from flydsl.lowering.thread.builder import Builder, Reg

_ROOMY_BYTES = 16 << 10  # saving less shared memory than this gains nothing, unless another block then fits
_RESERVED_BYTES = 1 << 10  # by the hardware, for each block


class OutOfSharedMemory(CompileError):
    pass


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
    pattern: Hashable  # accesses with one pattern, unless it is None, give each element to the same thread
    fragile: bool  # the pattern does not outlast an iteration
    early: bool
    barrier: Any
    wait: _Wait | None
    needs_barrier: bool = False


@dataclass(eq=False)
class _Control:
    is_loop: bool
    wait: _Wait | None
    arms: list[list[_Event]] = field(default_factory=list)


_Event = _Access | _Control | _Release


@dataclass
class _Allocation:
    op: Any
    location: Location
    size: int
    alignment: int
    depth: int  # of the loops around its declaration
    start: int
    end: int = 0
    offset: int = 0


# The accesses since the last barrier, by buffer and kind: the pattern that they all have, if any, and its fragility.
_Pending = dict[tuple[Buffer, str], tuple[Hashable, bool]]


class Ordering:
    def __init__(self, builder: Builder, dependent_launch: bool) -> None:
        self._builder, self._dependent = builder, dependent_launch
        self._root: list[_Event] = []
        self._events = self._root
        self._loops: list[set[Buffer]] = []  # for each open loop, the buffers that must outlive it
        self._allocations: dict[Buffer, _Allocation] = {}
        self._clock = itertools.count(1)
        self._has_released = False
        self.has_used_shared = False  # so far

    @property
    def in_loop(self) -> bool:
        return bool(self._loops)

    def allocate(self, buffer: Buffer, for_good: bool = False) -> Reg:
        """Declares a shared buffer here. One that is `for_good` shares its place with no other."""
        size = -(-(buffer.max_bytes or 0) // 16) * 16
        op = self._builder.create("fly.shared", [], ["shared"], bytes=size)
        life = (0, sys.maxsize) if for_good else (next(self._clock),) * 2
        self._allocations[buffer] = _Allocation(
            op, self._builder.source, size, buffer.alignment, len(self._loops), *life
        )
        return Reg(self._builder, op.result, "shared")

    def scratch(self, size: int, alignment: int = 16) -> Buffer:
        number = -next(self._clock)
        return Buffer("shared memory", "shared", number, number, alignment, size)

    def access(
        self,
        buffer: Buffer,
        kind: str,
        pattern: Hashable = None,
        fragile: bool = False,
        early: bool = False,
        ordered: bool = False,
    ) -> int:
        """Notes an access that is about to be emitted, and returns a number for it.

        One that is `ordered` has been made already, behind barriers of its own, and matters only to what follows.
        """
        wait = self._wait() if buffer.space == "global" else None
        barrier = None if ordered else self._builder.create("gpu.barrier")
        self._events.append(_Access(buffer, kind, pattern, fragile, early, barrier, wait))
        self.has_used_shared |= buffer.space == "shared"
        now = next(self._clock)
        if allocation := self._allocations.get(buffer):
            allocation.end = now
            if len(self._loops) > allocation.depth:
                self._loops[allocation.depth].add(buffer)
        return now

    def _wait(self) -> _Wait | None:
        if not self._dependent:
            return None
        wait = self._builder.create("fly.wait_for_producer")
        return _Wait(wait, self._builder.create("fly.release_dependents") if self._has_released else None)

    def release(self, before_wait: bool) -> None:
        """Lets the next kernel start."""
        if before_wait or not self._dependent:
            self._builder.create("fly.release_dependents", before_wait=before_wait)
            return
        self._has_released = True
        wait = self._wait()
        assert wait is not None
        self._events.append(_Release(wait))

    def control(self, is_loop: bool) -> _Control:
        control = _Control(is_loop, self._wait() if is_loop else None)
        self._events.append(control)
        return control

    @contextlib.contextmanager
    def arm(self, control: _Control) -> Iterator[None]:
        outer, self._events = self._events, []
        control.arms.append(self._events)
        if control.is_loop:
            self._loops.append(set())
        yield
        self._events = outer
        for buffer in self._loops.pop() if control.is_loop else ():
            self._allocations[buffer].end = next(self._clock)

    def finish(self, shared_limit: int, target_name: str) -> int:
        """Returns how much shared memory the kernel needs."""
        size = self._place_buffers(shared_limit, target_name)
        self._place_barriers(self._root, {})
        for access in _accesses(self._root):
            if access.barrier is not None and not access.needs_barrier:
                access.barrier.erase()
        # The next kernel's wait covers the previous kernel only if this one cannot finish without waiting.
        if self._dependent and not _place_waits(self._root, False, False, is_outermost=True):
            self._builder.create("fly.wait_for_producer")
        return size

    def _place_buffers(self, limit: int, target_name: str) -> int:
        """Buffers that share a place need barriers between them, so they do only where that saves enough."""
        packed, apart = self._lay_out(reuse=True), self._lay_out(reuse=False)
        resident = {(limit + _RESERVED_BYTES) // (size + _RESERVED_BYTES) for size in (packed, apart)}
        is_roomy = apart <= _ROOMY_BYTES or (apart - packed <= _ROOMY_BYTES and len(resident) == 1)
        size = apart if is_roomy else self._lay_out(reuse=True)
        for each in self._allocations.values():
            if each.offset + each.size > limit:
                raise OutOfSharedMemory(
                    f"this takes the block's shared memory to {each.offset + each.size:,} bytes, and {target_name} has "
                    f"{limit:,} (shared tiles, top-k and changes of layout all use it): use smaller tiles",
                    each.location,
                )
            each.op.attributes["offset"] = self._builder.attribute(each.offset)
        return size

    def _lay_out(self, reuse: bool) -> int:
        placed: list[_Allocation] = []
        for new in self._allocations.values():
            new.offset = 0
            for other in sorted(placed, key=lambda allocation: allocation.offset):
                if (not reuse or other.end >= new.start) and new.offset + new.size > other.offset:
                    new.offset = max(new.offset, -(-(other.offset + other.size) // new.alignment) * new.alignment)
            placed.append(new)
        return max((allocation.offset + allocation.size for allocation in placed), default=0)

    def _place_barriers(self, events: list[_Event], pending: _Pending, again: bool = False) -> _Pending:
        """`again`: the loops among these have already been checked against their own earlier iterations."""
        for event in events:
            if isinstance(event, _Release):
                continue
            if isinstance(event, _Access):
                if event.barrier is not None:
                    event.needs_barrier |= any(self._conflicts(*key, own, event) for key, (own, _) in pending.items())
                new = {(event.buffer, event.kind): (event.pattern, event.fragile)}
                pending = new if event.needs_barrier else _merged(pending, new)
            elif event.is_loop:
                left = _aged(self._place_barriers(event.arms[0], pending, again))
                if not again:  # a second pass sees what the first left pending; more barriers can only leave less
                    left = _aged(self._place_barriers(event.arms[0], _merged(pending, left), True))
                pending = _merged(pending, left)
            else:
                pending = functools.reduce(_merged, [self._place_barriers(a, pending, again) for a in event.arms], {})
        return pending

    def _conflicts(self, buffer: Buffer, kind: str, pattern: Hashable, later: _Access) -> bool:
        other = later.buffer
        if buffer.aliases == other.aliases and buffer.space == other.space:
            return not kind == later.kind != "write" and (pattern is None or pattern != later.pattern)
        if "global" in (buffer.space, other.space):
            return False
        first, second = self._allocations.get(buffer), self._allocations.get(other)
        return bool(first and second and -first.size < first.offset - second.offset < second.size)


def _merged(a: _Pending, b: _Pending) -> _Pending:
    return a | {key: found if a.get(key, found) == found else (None, False) for key, found in b.items()}


def _aged(pending: _Pending) -> _Pending:
    """As a later iteration sees them."""
    return {key: (None if fragile else pattern, False) for key, (pattern, fragile) in pending.items()}


def _accesses(events: list[_Event]) -> Iterator[_Access]:
    for event in events:
        if isinstance(event, _Access):
            yield event
        elif isinstance(event, _Control):
            yield from (access for arm in event.arms for access in _accesses(arm))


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
        if isinstance(event, _Control):
            waited = all([_place_waits(arm, waited, is_owed) for arm in event.arms])  # noqa: C419  (each is visited)
    for wait in put_off:
        wait.keep(not waited and not is_outermost, True)
    return waited or (bool(put_off) and not is_outermost)
