"""Loops that wait for other blocks: finding them, giving way in them, and telling when they wait in vain.

A loop *polls* if whether it goes on depends on what an atomic finds, or if it is endless but for what a load finds.
Three instructions that only the emulator knows are put into it, which compare each iteration with the one before.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.control import Handler, Wait
from flydsl.runtime.emulator.ordering.dataflow import Dataflow, around, inputs
from flydsl.runtime.emulator.program import ATOMICS, WRITES, Instruction, Lanes, Region

_FAIR_SHARE = 64  # iterations, after which even a loop that keeps finding something new gives way

# How many turns may pass with nothing new in any block, before that is a deadlock.
_WHEN_REPEATING = 3  # the loop is exactly where it was an iteration ago
_WHEN_CIRCLING = 8  # for each block, if a loop around it is: they may be taking a lock in turn, to look behind it
_WHEN_COUNTING = 1 << 16  # it finds what it found before and does nothing else, but counts, and so may give up


@dataclass(eq=False)
class Poll:
    loop: Instruction
    finders: list[Instruction]  # the loads and atomics that decide whether it goes on
    state: list[int]  # and the carried values that do
    has_atomic: bool  # among its finders
    does_other_work: bool
    outer: Sequence[Poll] = ()  # those that it is inside


def instrument(body: Region) -> list[Poll]:
    """Finds the loops that poll, and puts the instructions into them that `Polling` handles."""
    flow = Dataflow(body)
    polled = {op.operands[0] for op in body.walk() if op.name in ATOMICS and op.results}
    polls = [poll for op in body.walk() if op.name == "scf.while" and (poll := _as_poll(op, flow, polled))]
    for poll in polls:
        poll.outer = [other for other in polls if other.loop in around(poll.loop)]
        loop = poll.loop
        loop.region.insert(loop.region.instructions.index(loop), _marker("poll.enter", loop, [], poll))
        loop.regions[1].insert(0, _marker("poll.iterate", loop, poll.state, poll))
    for finder in {finder for poll in polls for finder in poll.finders}:
        marker = _marker("poll.find", finder, finder.results, finder)
        marker.last_uses, finder.last_uses = finder.last_uses, []
        finder.region.insert(finder.region.instructions.index(finder) + 1, marker)
    return polls


def _marker(name: str, beside: Instruction, operands: list[int], subject: Any) -> Instruction:
    return Instruction(name, operands, [], [], {"subject": subject}, beside.location, [])


def _as_poll(loop: Instruction, flow: Dataflow, polled: set[int]) -> Poll | None:
    """`polled` has the tensors from which an atomic of the kernel's reads."""
    test, body = loop.regions
    accesses = [op for op in body.walk() if "site" in op.attrs]
    in_tensors = [op for op in accesses if flow.memory(op) is not None]
    candidates = [op for op in in_tensors if op.results and (op.name in ATOMICS or flow.is_endless(loop))]
    deciding = flow.behind(test.yields[:1], loop) if candidates else set()
    awaited = [op for op in candidates if not deciding.isdisjoint(op.results)]
    if not awaited:
        return None
    # What it tells the other blocks may end their wait, and so in the end its own.
    signals = [op for op in in_tensors if op.name in WRITES and op.operands[0] in polled]
    deciding |= flow.behind((number for op in signals for number in inputs(op)), loop)
    return Poll(
        loop,
        finders=[op for op in accesses if not deciding.isdisjoint(op.results)],
        state=[number for number in body.arguments if number in deciding],
        has_atomic=any(op.name in ATOMICS for op in awaited),
        does_other_work=any(op.name not in ATOMICS for op in in_tensors),
    )


class _History:
    """Of one loop, for each block."""

    def __init__(self, count: int) -> None:
        self.iterations = np.zeros(count, np.int64)
        self.findings = np.zeros(count, np.uint64)
        self.state = np.zeros(count, np.uint64)
        self.patience = np.full(count, math.inf)


class Polling:
    """The polls of a batch of blocks. A block that finds nothing new waits for the batch's next turn."""

    def __init__(self, blocks: Blocks) -> None:
        self.patience = 0.0  # how many turns like this one make a deadlock: infinitely many, if a block got anywhere
        self._blocks = blocks
        self._turn = 0
        count = blocks.shape[0]
        self._findings: dict[Instruction, Lanes] = defaultdict(lambda: np.zeros(count, np.uint64))
        self._histories: dict[Poll, _History] = defaultdict(lambda: _History(count))
        self.handlers: dict[str, Handler] = {
            "poll.enter": self._enter,
            "poll.find": self._find,
            "poll.iterate": self._iterate,
        }

    def next_turn(self) -> None:
        self._turn += 1
        self.patience = 0.0

    def _enter(self, op: Instruction) -> list[Any]:
        history = self._histories[op.attrs["subject"]]
        history.iterations[self._blocks.present] = 0
        return []

    def _find(self, op: Instruction, *found: Lanes) -> list[Any]:
        np.copyto(self._findings[op.attrs["subject"]], self._digest(found), where=self._blocks.present)
        return []

    def _iterate(self, op: Instruction, *carried: Lanes) -> Wait | list[Any]:
        poll = op.attrs["subject"]
        here = self._blocks.present
        history = self._histories[poll]
        findings = functools.reduce(_mixed, (self._findings[finder] for finder in poll.finders))
        state = self._digest(carried)
        finds_the_same = (history.iterations > 0) & (findings == history.findings)
        repeats = finds_the_same & (state == history.state)
        counts = finds_the_same & poll.has_atomic
        only_counts = counts & (not poll.does_other_work)
        patience = np.select([repeats, only_counts], [_WHEN_REPEATING, _WHEN_COUNTING], math.inf)
        for kept, now in ((history.findings, findings), (history.state, state), (history.patience, patience)):
            np.copyto(kept, now, where=here)
        history.iterations += here
        for outer in poll.outer:
            patience = np.minimum(patience, np.maximum(self._histories[outer].patience, _WHEN_CIRCLING * len(here)))
        self.patience = max(self.patience, patience[here].max())

        gives_way = here & (repeats | counts | (poll.has_atomic & (history.iterations % _FAIR_SHARE == 0)))
        if not np.any(gives_way):
            return []
        turn = self._turn
        return Wait("this waits for a change that never comes", lambda: (~gives_way | (self._turn > turn))[:, None])

    def _digest(self, values: Sequence[Lanes]) -> Lanes:
        """A hash of each block's active threads' values."""
        count, threads = self._blocks.shape
        weights = _weights(threads) * self._blocks.active
        sums = ((value.view(f"u{value.itemsize}") * weights).sum(1) for value in values)
        return functools.reduce(_mixed, sums, np.zeros(count, np.uint64))


def _mixed(digest: Lanes, more: Lanes) -> Lanes:
    mixed: Lanes = digest * np.uint64(0x9E3779B97F4A7C15) + more
    return mixed


@functools.cache
def _weights(threads: int) -> Lanes:
    return np.random.default_rng(threads).integers(1 << 64, size=(1, threads), dtype=np.uint64)
