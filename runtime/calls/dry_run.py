"""Runs host code with its launches left out, to learn what it would launch and which variants it would get."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    launches: list[tuple[Any, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)  # kernels and arguments
    decisions: list[Any] = field(default_factory=list)
    # For `replay`, whose launches do run: what takes each one's kernel, grid and arguments; and why it must not repeat.
    run: Callable[..., None] | None = None
    unrepeatable: str | None = None
    may_tune: bool = False  # for a call that is only watched, and otherwise like any other


current: ContextVar[Notes | None] = ContextVar("rehearsal", default=None)

# While a bundle is built, this is told of each launch's kernel, kinds and target, in every thread.
recorder: Callable[..., None] | None = None


@contextlib.contextmanager
def rehearse() -> Iterator[Notes]:
    token = current.set(notes := Notes())
    try:
        yield notes
    finally:
        current.reset(token)


def forbid_replay(reason: str) -> None:
    if notes := current.get():
        notes.unrepeatable = reason


@contextlib.contextmanager
def always_run() -> Iterator[None]:
    """Launches inside it run even under `fly.explain`. It is for results that outlive the call."""
    forbid_replay("it has results that outlive the call")
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
