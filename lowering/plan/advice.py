"""Finds the decisions in a schedule that cost speed, and that the author could have changed. They go in the report."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from flydsl.errors import Location
from flydsl.ir import ops
from flydsl.lowering.plan.schedule import Schedule
from flydsl.lowering.rewrite.ring_ops import Copy
from flydsl.lowering.rewrite.stageable import replayable
from flydsl.lowering.sizes import cdiv
from flydsl.lowering.thread.program import Note

_LEAST_REPEATS = 8
_LEAST_WASTED = 256  # operations of one thread

_Advice = Iterator[tuple[Location, str]]


def advise(schedule: Schedule) -> list[Note]:
    finders = _on_dots, _on_staging, _on_unstaged_loops, _on_cluster, _on_repeated_work
    found = dict.fromkeys(each for finder in finders for each in finder(schedule))
    return [Note.advising(location, text) for location, text in found]


def _on_dots(schedule: Schedule) -> _Advice:
    return ((dot.location, plan.advice) for dot, plan in schedule.dots.items() if plan.advice)


def _on_staging(schedule: Schedule) -> _Advice:
    return ((tile.load.location, storage.advice) for tile, storage in schedule.storage.items() if storage.advice)


def _on_unstaged_loops(schedule: Schedule) -> _Advice:
    for loop in schedule.program.body.find(ops.Loop):
        if loop.stages == 1 or loop in schedule.rings or loop.body.find(Copy):  # as a producer's has
            continue
        loads = (op for op in replayable(loop) if isinstance(op, ops.Load) and op.shape)
        if size := sum(math.prod(load.shape) * load.dtype.bits // 8 for load in loads):
            cause = f"shared memory has too little room for stages of {size:,} bytes"
            yield loop.location, f"this loop is not pipelined, as {cause}: use smaller tiles"


def _on_cluster(schedule: Schedule) -> _Advice:
    program = schedule.program
    blocks = program.options.cluster
    if "producer_waves" not in schedule.target.features or blocks == schedule.cluster.blocks:
        return
    needs = "a producer wave"
    if schedule.producer:
        needs = f"a dot's unmasked operand, and loops, that depend only on block_id(0) // {blocks}"
    yield program.location, f"the blocks of a cluster share nothing, for which they need {needs}"


def _on_repeated_work(schedule: Schedule) -> _Advice:
    """If most of the arithmetic is that of replicas, this names the line that has the most."""
    wasted: Counter[Location] = Counter()
    total = 0
    for op, placements in schedule.layouts.placements.items():
        if not isinstance(op, ops.Elementwise) or not op.result.shape:
            continue
        held = sum(math.prod(each.result.registers) for each in placements)
        share = cdiv(math.prod(op.result.shape), schedule.threads)
        total += held
        if held >= _LEAST_REPEATS * share:
            wasted[op.location] += held - share
    if wasted.total() >= max(_LEAST_WASTED, total / 2):
        ((location, _),) = wasted.most_common(1)
        remedy = "work it out before it meets a larger tile, or spread it with fly.with_layout"
        yield location, f"many threads repeat the work on this small tile: {remedy}"
