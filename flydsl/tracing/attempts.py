"""Traces a kernel as often as it takes to show that its Python state gave the right program.

Numbers and tiles are carried through run-time control flow. Other changes, such as a new key in a dict, cannot be:
after the branch or loop, the state is *in doubt*. The trace goes on with one of the two possibilities, and the kernel
is then traced again with each of the others. If every trace gives the same program, as with a memo or a scratch list,
the doubt did not matter. If not, the kernel is refused.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flydsl import frames
from flydsl.errors import CompileError, Location
from flydsl.ir import Program
from flydsl.objects import anatomy
from flydsl.objects.holders import Contents, Holder, Opaque
from flydsl.tile import Tile
from flydsl.tracing.aliases import Aliases, Origin, Spoilt, Suspect
from flydsl.tracing.state import Host, Walk, read_all, write_all

_MAX_ATTEMPTS = 32  # which settles every combination of five doubts

_current: ContextVar[Attempt] = ContextVar("attempt")


class Doubt(NamedTuple):
    what: str  # cannot happen, as in "`seen` cannot grow or shrink"
    is_memo: bool  # only the keys of dicts differ
    location: Location | None

    def refusal(self) -> CompileError:
        return CompileError(
            f"{self.what} inside a run-time `if` or loop. Only numbers and tiles are carried through those: give it "
            "its final size and type beforehand, or unroll with fly.static_range",
            self.location,
        )


@dataclass
class Attempt:
    host: Host
    answers: Sequence[bool] = ()  # to the first doubts
    otherwise: bool = False  # the answer to the rest
    aliases: Aliases = field(default_factory=lambda: Aliases({}))
    doubts: list[Doubt] = field(default_factory=list)
    iterators: list[Any] = field(default_factory=list)  # of the unrolled loops that are running
    has_control_flow: bool = False
    # For the host's places that have been given run-time values: something of Python's to leave there.
    leftovers: dict[tuple[Holder, Any], Any] = field(default_factory=dict)

    def takes_other(self, what: str, is_memo: bool = False) -> bool:
        """Whether this trace goes on with the less usual of two possibilities."""
        self.doubts.append(Doubt(what, is_memo, frames.caller_location()))
        return self.answers[len(self.doubts) - 1] if len(self.doubts) <= len(self.answers) else self.otherwise

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def tidy_host(self) -> None:
        """A counter that a run-time loop has carried must not stay a tile."""
        for (holder, key), value in self.leftovers.items():
            items = holder.read().as_dict()
            if key not in items or has_tile(items[key], self.host):
                holder.write(Contents.of(items | {key: value}))


def current() -> Attempt:
    return _current.get()


def has_tile(value: Any, host: Host) -> bool:
    reached = [(value, ""), *Walk(host).add([(value, "")]).beyond()]
    return any(isinstance(each, Tile | Spoilt) for each, _ in reached)


def settle(trace: Callable[[], Program], host: Host) -> Program:
    """`trace` runs the kernel once. The host's objects end as one run leaves them, or unchanged after an error."""
    misses = _misses(host)
    try:
        return _settle(trace, host)
    except CompileError:
        is_restored = all(
            holder.read().is_same(then) for holder, then in host.initial.items() if type(holder) is Opaque
        )
        if host.is_changed_under_control_flow and is_restored and _misses(host) == misses:
            # A helper's own flags and counts may be no concern of the kernel's, and plain Python cannot test a tile.
            host.carries = False
            with contextlib.suppress(CompileError):
                return _settle(trace, host)
        raise
    finally:
        host.carries = True


def _misses(host: Host) -> dict[Any, int]:
    return {each: each.cache_info().misses for each in host.objects.values() if anatomy.is_memoised(each)}


def _settle(trace: Callable[[], Program], host: Host) -> Program:
    misses = _misses(host)
    first = Attempt(host)
    final = host.initial
    try:
        with first.running():
            program = trace()
        suspects = first.aliases.suspects()
        first.tidy_host()
        ending = read_all(host.initial)
        checks = _Checks(trace, host, program)
        checks.try_doubts(first.doubts)
        checks.try_spoilt(suspects)
        for function, earlier in misses.items():
            if first.has_control_flow and function.cache_info().misses != earlier:
                checks.try_memoised(function)
        final = ending
    finally:
        write_all(final)
    return program


class _Checks:
    def __init__(self, trace: Callable[[], Program], host: Host, program: Program) -> None:
        self._trace = trace
        self._host = host
        self._program = program

    def _run(self, attempt: Attempt) -> Program | None:
        write_all(self._host.initial)
        with contextlib.suppress(CompileError), attempt.running():
            return self._trace()
        return None

    def _agrees(self, attempt: Attempt) -> bool:
        other = self._run(attempt)
        own = self._program
        return other is not None and _meaning(other) == _meaning(own)

    def try_doubts(self, doubts: Sequence[Doubt]) -> None:
        """Those with the fewest unusual answers first. Memos may be too many for every combination, and are let off."""
        pending = collections.deque(_branches(doubts, []))
        for _ in range(_MAX_ATTEMPTS):
            if not pending:
                return
            answers, doubt = pending.popleft()
            attempt = Attempt(self._host, answers)
            if not self._agrees(attempt):
                raise doubt.refusal()
            pending += _branches(attempt.doubts, answers)
        culprit = next((doubt for doubt in doubts if not doubt.is_memo), None) if pending else None
        if culprit or (pending and not self._agrees(Attempt(self._host, otherwise=True))):
            raise (culprit or doubts[0]).refusal()

    def try_spoilt(self, suspects: Mapping[Origin, Suspect]) -> None:
        if suspects and self._run(Attempt(self._host, aliases=Aliases(dict(suspects)))) is None:
            alone = (Attempt(self._host, aliases=Aliases({origin: which})) for origin, which in suspects.items())
            culprits = (origin for origin, attempt in zip(suspects, alone) if self._run(attempt) is None)
            raise next(culprits, next(iter(suspects))).refusal()

    def try_memoised(self, function: Any) -> None:
        """Its table cannot be put back, but a function that is fit to be memoised gives the same program either way."""
        if not has_tile(anatomy.fixed_parts(function), self._host) and not self._agrees(Attempt(self._host)):
            raise CompileError(
                f"the kernel depends on whether the memoised `{function.__name__}` has run before: a run-time `if` "
                "or loop needs it to have no effects, and its results to stay unchanged",
                self._program.location,
            )


def _branches(doubts: Sequence[Doubt], answers: Sequence[bool]) -> Iterator[tuple[list[bool], Doubt]]:
    """The ways to answer one more of a trace's doubts unusually."""
    for position in range(len(answers), len(doubts)):
        yield [*answers, *[False] * (position - len(answers)), True], doubts[position]


def _meaning(program: Program) -> Any:
    return str(program), program.messages, program.required_bytes
