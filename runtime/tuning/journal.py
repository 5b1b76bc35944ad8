"""What has been measured so far for one row, on disk, so that an interrupted search goes on where it stopped."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from typing import Any, NamedTuple

from flydsl.runtime import settings
from flydsl.runtime.compiling import keys

_MAX_STARTS = 2  # a process may be killed once by chance


class Outcome(NamedTuple):
    us: float | None = None
    error: float | None = None
    failure: str | None = None


class Journal:
    """One line of JSON for each event. Like the cache, it may be unwritable or damaged, and then costs only time.

    An event is a candidate's outcome, or a number to add to the times that it was started.
    """

    def __init__(self, *subject: str) -> None:
        name = keys.digest([keys.source_digest(keys.LOWERING), *subject])  # another compiler gives other times
        self._path = settings.cache_folder() / "tuning" / name
        self.outcomes: dict[str, Outcome] = {}
        with contextlib.suppress(OSError):
            self._read()

    def _read(self) -> None:
        starts: Counter[str] = Counter()
        for line in self._path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):
                candidate, event = json.loads(line)
                if isinstance(event, list):
                    self.outcomes[candidate] = Outcome(*event)
                else:
                    starts[candidate] += event
        for candidate, count in starts.items():
            if count >= _MAX_STARTS:
                self.outcomes.setdefault(candidate, Outcome(failure="the process ended while it ran, twice"))

    def _append(self, candidate: str, event: Any) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "a") as file:
                file.write(f"\n{json.dumps([candidate, event])}")

    def start(self, candidate: str) -> None:
        self._append(candidate, 1)

    def withdraw(self, candidate: str) -> None:
        self._append(candidate, -1)

    def finish(self, candidate: str, outcome: Outcome) -> None:
        self.outcomes[candidate] = outcome
        self._append(candidate, outcome)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
