"""Takes threads through branches and loops in step, and sets aside those that must wait until they can go on.

A model makes threads wait by returning a `Wait` in place of its results:

    def _wait_for_flag(self, op):
        return Wait("this waits for a flag that nothing sets", until=lambda: self.flags[:, None])

The other threads run on without them, into the other arm of an `if` or out of a loop, until they end or wait too. The
model is called once for each arrival, so it may count that. Threads that go on from one instruction together are in
step again.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flydsl.runtime.emulator.blocks import Blocks
from flydsl.runtime.emulator.program import Instruction, Lanes, Region

Handler = Callable[..., Any]  # takes an instruction and its operands, and gives its results or a `Wait`
Values = dict[int, Any]


@dataclass(frozen=True)
class Wait:
    complaint: str  # what a deadlock says of this line
    until: Callable[[], Lanes]  # the threads that may go on. It is asked often, and must not depend on `blocks.active`
    then: Callable[[], Any] = list  # gives the results. It is called for each group that goes on, which is then active


@dataclass(eq=False)
class Waiter:
    op: Instruction
    wait: Wait
    threads: Lanes
    values: Values


class _AllWaiting(Exception):
    """Leaves a region in which no thread is active any longer."""


class Threads:
    """All the threads of a batch of blocks."""

    def __init__(self, blocks: Blocks, handlers: Mapping[str, Handler]) -> None:
        self.blocks = blocks
        self.waiters: list[Waiter] = []
        self._handlers: dict[str, Handler] = {**handlers, "scf.if": self._if, "scf.while": self._while}
        self._values: Values = {}

    def start(self, body: Region, values: Values) -> None:
        """Runs until every thread has ended or is waiting."""
        self._values = dict(values)
        with contextlib.suppress(_AllWaiting):
            self._run(body)
        self.resume()

    def resume(self) -> None:
        """The same, from wherever the threads wait."""
        while op := next((each.op for each in self.waiters if np.any(each.threads & each.wait.until())), None):
            self._wake(op)
            with contextlib.suppress(_AllWaiting):
                self._go_on_after(op)

    def _run(self, region: Region, arguments: Sequence[Any] = (), first: int = 0) -> list[Any]:
        values = self._values
        handlers = self._handlers
        values.update(zip(region.arguments, arguments))
        for op in region.instructions[first:]:
            made = handlers[op.name](op, *[values[number] for number in op.operands])
            if isinstance(made, Wait):
                made = self._wait(op, made)
            _define(values, op, made)
        return [values[number] for number in region.yields]

    def _if(self, op: Instruction, condition: Lanes) -> list[Any]:
        outer = self.blocks.active
        arms = []
        for region, taken in zip(op.regions, (condition, ~condition)):
            self.blocks.active = outer if np.all(taken) else outer & taken
            if np.any(self.blocks.active):
                with contextlib.suppress(_AllWaiting):
                    arms.append(self._run(region))
        self._rejoin(outer)
        return arms[0] if len(arms) == 1 else [np.where(condition, a, b) for a, b in zip(*arms)]

    def _while(self, op: Instruction, *carried: Lanes) -> list[Any]:
        blocks = self.blocks
        outer = blocks.active
        test, body = op.regions
        state = list(carried)
        with contextlib.suppress(_AllWaiting):
            while True:
                go, *state = self._run(test, state)
                if not np.all(go):
                    blocks.active = blocks.active & go
                if not np.any(blocks.active):
                    break
                after = self._run(body, state)
                if blocks.active is not outer:  # the threads that have left keep what they had
                    after = [np.where(blocks.active, new, old) for new, old in zip(after, state)]
                state = after
        self._rejoin(outer)
        return state

    def _rejoin(self, threads: Lanes) -> None:
        """Makes active those of these threads that are not waiting."""
        if not self.waiters:
            self.blocks.active = threads
            return
        self.blocks.active = _narrowed(threads & ~self.blocks.waiting)
        if not np.any(self.blocks.active):
            raise _AllWaiting

    def _wait(self, op: Instruction, wait: Wait) -> Any:
        """Where others wait already, these join them first, so that they all go on in step."""
        arriving = self.blocks.active
        staying = arriving if any(each.op is op for each in self.waiters) else arriving & ~wait.until()
        if np.any(staying):
            self.waiters.append(Waiter(op, wait, staying, dict(self._values)))
            self.blocks.waiting = self.blocks.waiting | staying
            self._rejoin(arriving)
        return wait.then()

    def _wake(self, op: Instruction) -> None:
        """Finishes the instruction for the threads that may go on from it, and makes them the active ones."""
        verdicts = [(each, each.threads & each.wait.until()) for each in self.waiters if each.op is op]
        groups = []
        for waiter, going in verdicts:
            if np.any(going):
                waiter.threads = waiter.threads & ~going
                self.blocks.active = going
                values = dict(waiter.values)
                _define(values, op, waiter.wait.then())
                groups.append((going, values))
        self.waiters = [each for each in self.waiters if np.any(each.threads)]
        threads, self._values = functools.reduce(_merged, groups)
        self.blocks.active = _narrowed(threads)
        self.blocks.waiting = self.blocks.waiting & ~threads

    def _go_on_after(self, op: Instruction) -> None:
        """To the kernel's end, from the inside out. No thread is in another arm, or has left a loop before these."""
        while True:
            region = op.region
            made = self._run(region, first=region.instructions.index(op) + 1)
            if region.owner is None:
                return
            op = region.owner
            if op.name == "scf.while":
                assert region is op.regions[1], "a thread waits in a loop's body, and not in its test"
                made = self._while(op, *made)
            _define(self._values, op, made)


def _define(values: Values, op: Instruction, made: Any) -> None:
    if isinstance(made, list):
        values.update(zip(op.results, made))
    elif op.results:
        values[op.results[0]] = made
    for number in op.last_uses:
        del values[number]


def _narrowed(threads: Lanes) -> Lanes:
    """With one column if the threads of each block agree."""
    return threads[:, :1] if np.all(threads == threads[:, :1]) else threads


def _merged(first: tuple[Lanes, Values], second: tuple[Lanes, Values]) -> tuple[Lanes, Values]:
    """What only one group has is left over from a region that it was taken out of. Pointers are the same in both."""
    threads, ours = first
    others, theirs = second
    threads = _narrowed(threads)
    values = {number: value for number, value in ours.items() if number in theirs}
    for number, value in values.items():
        if value is not theirs[number] and isinstance(value, np.ndarray):
            values[number] = np.where(threads, value, theirs[number])
    return threads | others, values
