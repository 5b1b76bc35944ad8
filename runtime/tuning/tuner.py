"""The search for one row of a table.

Each variant of the first stage starts from the heuristic's choice for the others, which are then improved one at a
time. A candidate is timed only once its result has matched the reference.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flydsl.errors import ToolchainError
from flydsl.runtime import settings
from flydsl.runtime.tuning import catalogue
from flydsl.runtime.tuning.dispatch import Tuned, device_name
from flydsl.runtime.tuning.journal import Journal, Outcome
from flydsl.runtime.tuning.spelling import Names, spell
from flydsl.runtime.tuning.tables import Row
from flydsl.runtime.tuning.trial import Trial, cold_copies, copy_of
from flydsl.runtime.tuning.variants import Admission, Key

Report = Callable[[int, int, str, Outcome], None]  # candidates done, about how many there are, the last, its outcome

_SEARCH_REPLAYS = 3
_FINAL_REPLAYS = 9
_FINALISTS = 3


class DeviceLost(ToolchainError):
    """A candidate faulted, and the GPU serves this process no longer. A new process will pass it over."""


class _Search:
    def __init__(self, operator: Tuned, key: Key, trial: Trial, report: Report) -> None:
        self.operator = operator
        self.trial = trial
        self.report = report
        self.admission = Admission(operator.stages, key, settings.disabled())
        self.stages = list(operator.stages)
        self.journal = Journal(operator.name, device_name(trial.device), repr(key))
        self.seen: dict[str, Names] = {}
        self.expected = 0

    def neighbours(self, names: Names, stage: str) -> Iterator[Names]:
        """With each admitted variant of one stage, and as few changes after it as need be."""
        earlier = {each: names[each] for each in self.stages[: self.stages.index(stage)]}

        def prefer(later: str, call: Any) -> str | None:
            return names.get(later) or self.operator.heuristic(later, call)

        for name in self.operator.stages[stage]:
            if not self.admission.refusal(stage, name, earlier):
                found = next(self.admission.completions({**earlier, stage: name}, prefer), None)
                yield from [found] if found else []

    def time(self, names: Names) -> float:
        candidate = spell(names)
        if candidate not in self.journal.outcomes:
            self.journal.start(candidate)
            try:
                outcome = self.attempt(names, _SEARCH_REPLAYS)
            except KeyboardInterrupt:
                self.journal.withdraw(candidate)
                raise
            self.journal.finish(candidate, outcome)
        outcome = self.journal.outcomes[candidate]
        if candidate not in self.seen:
            self.seen[candidate] = names
            self.report(len(self.seen), max(self.expected, len(self.seen)), candidate, outcome)
        return outcome.us or math.inf

    def attempt(self, names: Names, replays: int) -> Outcome:
        try:
            if not (error := self.trial.error(names)) <= self.operator.tolerance:
                return Outcome(failure=f"its error is {error:.1e}, and the tolerance {self.operator.tolerance:.1e}")
            if name := self.trial.overwritten_input():
                return Outcome(failure=f"it overwrites {name}, which is in neither `outputs` nor `scratch`")
            return Outcome(self.trial.microseconds(names, replays), error)
        except Exception as problem:
            outcome = Outcome(failure=f"{type(problem).__name__}: {str(problem).strip().partition(chr(10))[0]}")
        if not _is_usable(self.trial.device):
            self.journal.finish(spell(names), outcome)
            raise DeviceLost(f"{self.operator.name} with {spell(names)} faulted on the GPU: {outcome.failure}")
        return outcome

    def run(self) -> tuple[Names, Outcome, Outcome]:
        """The fastest candidate, its outcome, and that of the fallback."""
        fallback = self.operator.fallback(self.admission)
        starts = list(self.neighbours({}, self.stages[0]))
        nearby = [*starts, *(each for start in starts for s in self.stages[1:] for each in self.neighbours(start, s))]
        self.expected = len(set(map(spell, nearby)))
        self.trial.compile([names for names in nearby if spell(names) not in self.journal.outcomes])
        self.time(fallback)
        for best in starts:
            self.time(best)
            for stage in self.stages[1:]:
                best = min([best, *self.neighbours(best, stage)], key=self.time)
        # The least of many noisy times flatters, so the leaders are measured again, for longer.
        passed = sorted((names for names in self.seen.values() if self.time(names) < math.inf), key=self.time)
        finalists = {spell(names): names for names in [*passed[:_FINALISTS], fallback] if names in passed}
        final = {candidate: self.attempt(names, _FINAL_REPLAYS) for candidate, names in finalists.items()}
        if not any(outcome.us for outcome in final.values()):
            self.journal.discard()
            failures = {**self.journal.outcomes, **final}
            listed = "; ".join(f"{name}: {outcome.failure}" for name, outcome in list(failures.items())[:5])
            raise ValueError(f"{self.operator.name}: no candidate ran and matched the reference ({listed})")
        winner = min(final, key=lambda candidate: final[candidate].us or math.inf)
        return finalists[winner], final[winner], final.get(spell(fallback), Outcome())


def _is_usable(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def tune(trial: Trial, key: Key, report: Report, save: Callable[[Row], None], tag: str = "") -> Row:
    """The measurements are kept until the row is saved, so a full disk costs none of them."""
    search = _Search(trial.operator, key, trial, report)
    with torch.no_grad():
        names, outcome, fallback = search.run()
    row = Row(trial.operator.name, device_name(trial.device), key, names, outcome.us, fallback.us, outcome.error, tag)
    save(row)
    search.journal.discard()
    return row


def tune_for_call(operator: Tuned, key: Key, device: torch.device, args: Any, kwargs: Any) -> bool:
    """Adds the row for a call, having touched only copies of its tensors, unless its data could hide a wrong kernel."""

    def report(done: int, total: int, candidate: str, outcome: Outcome) -> None:
        settings.log(
            f"tuning {operator.name}, {done} of {total}: {candidate}: {outcome.failure or f'{outcome.us:.2f} µs'}"
        )

    with torch.no_grad():
        if not (trial := Trial(operator, device, [copy_of((args, kwargs))])).can_tell():
            return False
        trial.sets[:0] = cold_copies((args, kwargs))[1:]
    tune(trial, key, report, catalogue.record)
    return True
