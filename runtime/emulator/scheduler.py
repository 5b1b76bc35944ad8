"""Gives a grid's batches of blocks their turns, and reports a deadlock.

Most batches end in their first turn. More are started beside one that waits, however many a GPU could hold at once.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from flydsl.errors import KernelError, Location
from flydsl.runtime.emulator.control import Threads
from flydsl.runtime.emulator.ordering.polling import Polling

_TURNS_IN_A_ROW = 64  # for a batch that keeps getting somewhere


class Batch(NamedTuple):
    threads: Threads
    polling: Polling


def run(unstarted: Iterator[Batch]) -> None:
    """Taking a batch from the iterator starts it, and gives it its first turn."""
    waiting: list[Batch] = []
    idle_rounds = 0
    patience = 0.0
    while True:
        needs = [_take_turns(batch) for batch in waiting]
        waiting = [batch for batch in waiting if batch.threads.waiters]
        started = list(itertools.islice(unstarted, max(len(waiting), 1)))
        waiting += [batch for batch in started if batch.threads.waiters]
        if not waiting and not started:
            return
        if started or math.inf in needs:
            idle_rounds = 0
            patience = 0.0
            continue
        idle_rounds += 1
        patience = max(patience, *needs)
        if idle_rounds > patience:
            _report_deadlock(waiting)


def _take_turns(batch: Batch) -> float:
    """Runs it for as long as it gets anywhere. Returns how many rounds like this one make a deadlock."""
    for turn in range(_TURNS_IN_A_ROW):
        before = _count_waiting(batch)
        batch.polling.next_turn()
        batch.threads.resume()
        if not batch.threads.waiters:
            break
        if batch.polling.patience < math.inf and _count_waiting(batch) == before:
            return math.inf if turn else batch.polling.patience
    return math.inf


def _count_waiting(batch: Batch) -> int:
    shape = batch.threads.blocks.shape
    return sum(int(np.broadcast_to(waiter.threads, shape).sum()) for waiter in batch.threads.waiters)


def _report_deadlock(batches: Sequence[Batch]) -> NoReturn:
    """A block that polls has its other threads at a barrier, which is not what is wrong with it."""
    stuck: dict[tuple[Location, str], dict[str, None]] = {}
    for threads, _ in batches:
        blocks = threads.blocks
        polls = [waiter for waiter in threads.waiters if waiter.op.name == "poll.iterate"]
        polling = {row for waiter in polls for row in blocks.rows(waiter.threads)}
        for waiter in threads.waiters:
            rows = [row for row in blocks.rows(waiter.threads) if waiter in polls or row not in polling]
            if rows:
                names = stuck.setdefault((waiter.op.location, waiter.wait.complaint), {})
                names.update(dict.fromkeys(map(blocks.name, rows)))
    places = [KernelError(f"{complaint} ({_listed(list(names))})", at) for (at, complaint), names in stuck.items()]
    first, *others = places
    raise KernelError(f"a deadlock: {first.message}", first.location, others)


def _listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"
