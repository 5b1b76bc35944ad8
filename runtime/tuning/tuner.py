"""The search for one row of a table.

Each variant of the first stage starts from the heuristic's choice for the others, which are then improved one at a
time. A candidate is timed only once its result has matched the reference.
"""

from __future__ import annotations

import inspect
import linecache
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from flydsl.errors import ToolchainError
from flydsl.runtime import settings
from flydsl.runtime.tuning import catalogue
from flydsl.runtime.tuning.copies import cold_copies, copy_of
from flydsl.runtime.tuning.dispatch import Arguments, Tuned, device_name
from flydsl.runtime.tuning.journal import Journal, Outcome
from flydsl.runtime.tuning.spelling import Names, spell
from flydsl.runtime.tuning.tables import Row
from flydsl.runtime.tuning.trial import Trial
from flydsl.runtime.tuning.variants import Admission, Call, Key

_SEARCH_REPLAYS = 3
_FINAL_REPLAYS = 9
_FINALISTS = 3
_MAX_LISTED = 5  # failures in one error


class Progress(NamedTuple):
    done: int  # candidates
    total: int  # about how many there are
    candidate: str  # the last
    outcome: Outcome


Report = Callable[[Progress], None]


class _Result(NamedTuple):
    variants: Names  # the fastest
    outcome: Outcome
    fallback: Outcome  # that of the heuristic's choice


class DeviceLost(ToolchainError):
    """A candidate faulted, and the GPU serves this process no longer. A new process will pass it over."""


def _text_of_file(operator: Tuned) -> str:
    """Of the one that defines it. What was measured before an edit to that may no longer hold."""
    code = getattr(inspect.unwrap(operator.function), "__code__", None)
    return "".join(linecache.getlines(code.co_filename)) if code else ""


class _Search:
    def __init__(self, trial: Trial, key: Key, report: Report) -> None:
        operator = trial.operator
        self.operator = operator
        self.trial = trial
        self.report = report
        self.admission = Admission(operator.stages, key, settings.disabled())
        self.stages = list(operator.stages)
        self.journal = Journal(operator.name, _text_of_file(operator), device_name(trial.device), repr(key))
        self.seen: dict[str, Names] = {}
        self.expected = 0

    def neighbours(self, names: Names, stage: str) -> Iterator[Names]:
        """With each admitted variant of one stage, and as few changes after it as need be."""
        earlier = {each: names[each] for each in self.stages[: self.stages.index(stage)]}

        def prefer(later: str, call: Call) -> str | None:
            return names.get(later) or self.operator.heuristic(later, call)

        for name in self.operator.stages[stage]:
            if not self.admission.refusal(stage, name, earlier):
                found = next(self.admission.completions({**earlier, stage: name}, prefer), None)
                if found:
                    yield found

    def time(self, names: Names) -> float:
        """Infinite for a candidate that fails. Each is measured once."""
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
            done = len(self.seen)
            self.report(Progress(done, max(self.expected, done), candidate, outcome))
        return outcome.us or math.inf

    def attempt(self, names: Names, replays: int) -> Outcome:
        try:
            error = self.trial.error(names)
            if math.isnan(error) or error > self.operator.tolerance:
                return Outcome(failure=f"its error is {error:.1e}, and the tolerance {self.operator.tolerance:.1e}")
            if name := self.trial.overwritten_input():
                return Outcome(failure=f"it overwrites {name}, which is in neither `outputs` nor `scratch`")
            return Outcome(self.trial.microseconds(names, replays), error)
        except Exception as problem:
            first_line = str(problem).strip().partition("\n")[0]
            outcome = Outcome(failure=f"{type(problem).__name__}: {first_line}")
        if not _is_usable(self.trial.device):
            self.journal.finish(spell(names), outcome)
            raise DeviceLost(f"{self.operator.name} with {spell(names)} faulted on the GPU: {outcome.failure}")
        return outcome

    def run(self) -> _Result:
        fallback = self.operator.fallback(self.admission)
        starts = list(self.neighbours({}, self.stages[0]))
        self.compile_near(starts)
        self.time(fallback)
        for start in starts:
            self.improve(start)
        return self.final_round(fallback)

    def compile_near(self, starts: list[Names]) -> None:
        """Nearly every candidate that the search will meet is a start, or one stage away from one."""
        nearby = list(starts)
        for start in starts:
            for stage in self.stages[1:]:
                nearby += self.neighbours(start, stage)
        self.expected = len(set(map(spell, nearby)))
        self.trial.compile([names for names in nearby if spell(names) not in self.journal.outcomes])

    def improve(self, start: Names) -> None:
        self.time(start)
        best = start
        for stage in self.stages[1:]:
            best = min([best, *self.neighbours(best, stage)], key=self.time)

    def final_round(self, fallback: Names) -> _Result:
        """The least of many noisy times flatters, so the leaders are measured again, for longer."""
        passed = sorted((names for names in self.seen.values() if self.time(names) < math.inf), key=self.time)
        finalists = {spell(names): names for names in [*passed[:_FINALISTS], fallback] if names in passed}
        final = {candidate: self.attempt(names, _FINAL_REPLAYS) for candidate, names in finalists.items()}
        if not any(outcome.us for outcome in final.values()):
            self.journal.discard()
            failures = list({**self.journal.outcomes, **final}.items())
            listed = "; ".join(f"{name}: {outcome.failure}" for name, outcome in failures[:_MAX_LISTED])
            raise ValueError(f"{self.operator.name}: no candidate ran and matched the reference ({listed})")
        winner = min(final, key=lambda candidate: final[candidate].us or math.inf)
        return _Result(finalists[winner], final[winner], final.get(spell(fallback), Outcome()))


def _is_usable(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def tune(trial: Trial, key: Key, report: Report, save: Callable[[Row], None], tag: str = "") -> Row:
    """The measurements are kept until the row is saved, so a full disk costs none of them."""
    search = _Search(trial, key, report)
    with torch.no_grad():
        result = search.run()
    row = Row(
        operator=trial.operator.name,
        device=device_name(trial.device),
        key=key,
        variants=result.variants,
        us=result.outcome.us,
        fallback_us=result.fallback.us,
        error=result.outcome.error,
        tag=tag,
    )
    save(row)
    search.journal.discard()
    return row


def tune_for_call(operator: Tuned, key: Key, device: torch.device, arguments: Arguments) -> bool:
    """Adds the row for a call, having touched only copies of its tensors, unless its data could hide a wrong kernel."""

    def report(progress: Progress) -> None:
        result = progress.outcome.failure or f"{progress.outcome.us:.2f} µs"
        settings.log(f"tuning {operator.name}, {progress.done} of {progress.total}: {progress.candidate}: {result}")

    with torch.no_grad():
        trial = Trial(operator, device, [copy_of(arguments)])
        if not trial.can_tell():
            return False
        trial.sets = cold_copies(arguments)[1:] + trial.sets
    tune(trial, key, report, catalogue.record)
    return True
