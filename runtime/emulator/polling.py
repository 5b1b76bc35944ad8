"""Loops that wait for other blocks: finding them, giving way in them, and telling when they wait in vain.

A loop *polls* if whether it goes on depends on what an atomic finds, or if it is endless but for what a load finds.
Three instructions that only the emulator knows are put into it, which compare each iteration with the one before.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.control import Handler, Wait
from flydsl.runtime.emulator.program import Instruction, Lanes, Region

_ENDLESS = 1 << 48  # trips, as a `while` loop has them
_WRITES = ("fly.store", "fly.atomic")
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
    outer: list[Poll]  # those that it is inside


def instrument(body: Region) -> list[Poll]:
    """Finds the loops that poll, and puts the instructions into them that `Polling` handles."""
    loops = [op for op in body.walk() if op.name == "scf.while"]
    flow = _Dataflow(body) if loops else None
    polls = [poll for loop in loops if flow and (poll := flow.poll(loop))]
    for poll in polls:
        poll.outer = [other for other in polls if other.loop in _around(poll.loop)]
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


def _around(op: Instruction) -> Iterator[Instruction]:
    while owner := op.region.owner:
        yield owner
        op = owner


class _Dataflow:
    def __init__(self, body: Region) -> None:
        ops = list(body.walk())
        self._makers = {number: op for op in ops for number in op.results}
        self._polled = {op.operands[0] for op in ops if op.name == "fly.atomic" and op.results}

    def poll(self, loop: Instruction) -> Poll | None:
        test, body = loop.regions
        in_tensors = [op for op in body.walk() if "site" in op.attrs and self._memory(op) is not None]
        if not any(op.results and (op.name == "fly.atomic" or self._is_endless(loop)) for op in in_tensors):
            return None
        deciding = self._deciding(loop, [test.yields[0]])
        finders = [op for op in in_tensors if not deciding.isdisjoint(op.results)]
        has_atomic = any(op.name == "fly.atomic" for op in finders)
        if not has_atomic and not (finders and self._is_endless(loop)):
            return None
        # What it tells the other blocks may end their wait, and so in the end its own.
        signals = [op for op in in_tensors if op.name in _WRITES and self._memory(op) in self._polled]
        deciding |= self._deciding(loop, [number for op in signals for number in _inputs(op)])
        finders = [op for op in body.walk() if "site" in op.attrs and not deciding.isdisjoint(op.results)]
        state = [number for number in body.arguments if number in deciding]
        return Poll(loop, finders, state, has_atomic, any(op.name != "fly.atomic" for op in in_tensors), [])

    def _memory(self, access: Instruction) -> int | None:
        """Its tensor, or None for all of shared memory."""
        pointer = access.operands[0]
        maker = self._makers.get(pointer)
        return None if maker and maker.name == "fly.shared" else pointer

    def _is_endless(self, loop: Instruction) -> bool:
        return any(map(self._is_always_below, loop.regions[0].instructions))

    def _is_always_below(self, op: Instruction) -> bool:
        limit = self._makers.get(op.operands[1]) if op.name == "arith.cmpi" else None
        return limit is not None and limit.name == "arith.constant" and limit.attrs["value"].item() == _ENDLESS

    def _deciding(self, loop: Instruction, roots: Sequence[int]) -> set[int]:
        """The values in a loop on which these depend."""
        sources = self._sources(loop)
        found: set[int] = set()
        pending = list(roots)
        while pending:
            number = pending.pop()
            if number not in found:
                found.add(number)
                pending += sources.get(number, ())
        return found

    def _sources(self, loop: Instruction) -> dict[int, list[int]]:
        """What each value in a loop depends on directly."""
        ops = [loop, *(op for region in loop.regions for op in region.walk())]
        written: dict[int | None, list[int]] = defaultdict(list)
        for op in ops:
            if op.name in _WRITES:
                written[self._memory(op)] += _inputs(op)
        sources: dict[int, list[int]] = {}
        for op in ops:
            if op.name == "scf.while":
                test, body = op.regions
                go, *passed = test.yields
                sources |= {number: list(given) for number, *given in zip(test.arguments, op.operands, body.yields)}
                sources |= {number: [given] for number, given in zip(body.arguments, passed)}
                sources |= {number: [given, go] for number, given in zip(op.results, passed)}
            elif op.name == "scf.if":
                arms = zip(op.results, *(region.yields for region in op.regions))
                sources |= {number: [*given, *op.operands] for number, *given in arms}
            elif "site" in op.attrs:
                sources |= dict.fromkeys(op.results, _inputs(op) + written[self._memory(op)])
            elif not self._is_always_below(op):
                sources |= dict.fromkeys(op.results, op.operands)
        return sources


def _inputs(access: Instruction) -> list[int]:
    """Its operands, and the conditions under which it is made."""
    conditions = (op.operands[0] if op.name == "scf.if" else op.regions[0].yields[0] for op in _around(access))
    return [*access.operands, *conditions]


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
