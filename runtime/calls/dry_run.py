"""Runs host code with its launches left out, to learn what it would launch and which variants it would get.

`fly.explain` and the tuner make plain dry runs. A replay's tape and an op's first call use the same hook to watch
launches that do run, and `fly.precompile` to collect those that would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Launcher = Callable[[Any, Any, dict[str, Any]], None]  # takes a kernel, its grid, and its arguments by name


class SkippedLaunch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Notes:
    launcher: Launcher | None  # if there is one, it gets each launch, and none is skipped
    may_tune: bool = False  # for a call that is only watched, and otherwise like any other
    skipped: list[SkippedLaunch] = field(default_factory=list)
    decisions: list[Any] = field(default_factory=list)  # of the tuned operators
    unrepeatable: str | None = None  # why the call must not be replayed
    tape: Any = None  # if the call is being taped
    understudy: Callable[[Any], Any] | None = None  # under `fly.precompile`, what takes each replayer's place


current: ContextVar[Notes | None] = ContextVar("dry_run", default=None)

# While a bundle is built, this is told of each launch's kernel, kinds and target, in every thread.
recorder: Callable[..., None] | None = None


@contextlib.contextmanager
def using(notes: Notes | None) -> Iterator[None]:
    token = current.set(notes)
    try:
        yield
    finally:
        current.reset(token)


@contextlib.contextmanager
def taking_notes(launcher: Launcher | None = None) -> Iterator[Notes]:
    notes = Notes(launcher)
    with using(notes):
        yield notes


def forbid_replay(reason: str) -> None:
    if notes := current.get():
        notes.unrepeatable = reason


@contextlib.contextmanager
def always_run() -> Iterator[None]:
    """Launches inside it run even under `fly.explain`. It is for results that outlive the call."""
    forbid_replay("it has results that outlive the call")
    with using(None):
        yield
