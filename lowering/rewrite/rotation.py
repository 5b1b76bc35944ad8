"""Puts off a loop's last dot until the next iteration's first has begun, so that it overlaps the arithmetic between.

Attention's loop is: scores, softmax, values. Each step needs the one before, so the matrix unit idles in the softmax.
Rotated, the loop has the unit multiply one iteration's values while the threads work on the next one's softmax:

    scores 0; softmax 0
    for i from 1:
        begin scores i; begin values i - 1; softmax i
    values of the last

This is for rings that a producer fills, as only there can a tile stay in its stage beyond its iteration.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from flydsl import dtypes
from flydsl.ir import Block, Op, Value, ops
from flydsl.lowering.rewrite import ring_ops

_Copies = dict[Value, Value]


class Parts(NamedTuple):
    """Of a loop's body."""

    head: Sequence[Op]  # ends with the first dot
    middle: Sequence[Op]
    tail: Sequence[Op]  # the last dot, and the reading of its tiles

    @property
    def handed_on(self) -> list[Value]:
        """What the tail takes from the rest of its iteration."""
        body = self.head[-1].result.block
        taken = (value for op in self.tail for value in op.operands)
        return list(dict.fromkeys(value for value in taken if value.block is body and value.op not in self.tail))

    @property
    def words_held(self) -> int:
        """By all the threads together, while both dots run."""
        values = [self.head[-1].result, *self.handed_on]
        return sum(math.prod(value.shape) * value.dtype.bits // 32 for value in values)


def split(loop: ops.Loop, tiles_read: Mapping[ops.Dot, Sequence[object]]) -> Parts | None:
    """None unless nothing but the next iteration needs the last dot. `tiles_read` has the dots that can overlap."""
    body = [op for op in loop.body.ops if not isinstance(op, ring_ops.Commit)]
    dots = loop.body.find(ops.Dot)
    if len(dots) < 2 or any(dot not in tiles_read or dot not in body for dot in dots) or loop.body.find(ops.Loop):
        return None
    first, *_, last = dots
    tail: list[Op] = []
    for op in body:
        is_its_tile = isinstance(op, ring_ops.ReadStaged) and op.tile in tiles_read[last]
        if op is last or is_its_tile or any(value.op in tail for value in _all_operands(op)):
            tail.append(op)
    allowed = ring_ops.ReadStaged | ops.Permute | ops.Reshape
    if any(op is not last and not isinstance(op, allowed) for op in tail):
        return None
    if sum(isinstance(op, ring_ops.ReadStaged) for op in tail) != len(tiles_read[last]):
        return None
    front = [op for op in body if op not in tail]
    end = front.index(first) + 1
    delayed = {each.argument for each in loop.carried if each.passed.op in tail}
    if any(value in delayed for op in front[:end] for value in _all_operands(op)):
        return None
    parts = Parts(front[:end], front[end:], tail)
    has_work_between = any(isinstance(op, ops.Reduce | ops.Execute) for op in parts.middle)
    return parts if has_work_between and delayed.isdisjoint([*parts.handed_on, *loop.body.yields]) else None


def _all_operands(op: Op) -> list[Value]:
    inner = (value for block in op.blocks for each in block.ops for value in _all_operands(each))
    return [*op.operands, *inner, *(value for block in op.blocks for value in block.yields)]


def rotate(loop: ops.Loop, parts: Parts) -> dict[Op, Op]:
    """Returns the op that each new one is a copy of."""
    return _Rotation(loop, parts).run()


class _Rotation:
    def __init__(self, loop: ops.Loop, parts: Parts) -> None:
        self._loop = loop
        self._parts = parts
        self._iteration = loop.iteration
        self._carried = loop.carried
        self._delayed = [each for each in loop.carried if each.passed.op in parts.tail]
        self._prompt = [each for each in loop.carried if each not in self._delayed]
        self._originals: dict[Op, Op] = {}

    def run(self) -> dict[Op, Op]:
        loop = self._loop
        outer = loop.results[0].block
        position = outer.ops.index(loop)
        following = outer.ops[position + 1 :]
        del outer.ops[position:]
        has_trips = self._add(outer, ops.Compare("lt", self._number(outer, 0), loop.trips))
        is_entered = self._add(outer, ops.Binary("and", has_trips, loop.initial[0]))
        branch = ops.If(is_entered, Block(), Block(yields=list(loop.initial)))
        branch.location = loop.location
        branch.results = loop.results
        for result in branch.results:
            result.op = branch
        self._fill(branch.then)
        outer.ops += [branch, *following]
        return self._originals

    def _add(self, block: Block, op: Op) -> Value:
        return block.add(op, self._loop.location)

    def _number(self, block: Block, number: int) -> Value:
        return self._add(block, ops.Constant(number, dtypes.i64))

    def _copy(self, block: Block, originals: Sequence[Op], copies: _Copies) -> None:
        for op in originals:
            block.ops.append(op.clone(block, copies))
            self._originals[block.ops[-1]] = op

    def _state(self, copies: _Copies) -> list[Value]:
        """What one round of the new loop passes to the next."""
        values = [*(each.passed for each in self._prompt), *self._parts.handed_on]
        return [copies.get(value, value) for value in values]

    def _tail(self, block: Block, state: Sequence[Value]) -> list[Value]:
        """Returns the delayed values."""
        copies = dict(zip(self._parts.handed_on, state[len(self._prompt) :]))
        self._copy(block, self._parts.tail, copies)
        return [copies[each.passed] for each in self._delayed]

    def _fill(self, block: Block) -> None:
        loop = self._loop
        copies = {self._iteration: self._number(block, 0)} | {each.argument: each.initial for each in self._carried}
        self._copy(block, [*self._parts.head, *self._parts.middle], copies)
        loop.initial = self._state(copies)
        loop.trips = self._add(block, ops.Binary("sub", loop.trips, self._number(block, 1)))
        loop.body = self._body(loop.initial)
        block.ops.append(loop.place(block, loop.location))
        results = dict(zip(self._prompt, loop.results))
        results.update(zip(self._delayed, self._tail(block, loop.results)))
        block.yields = [results[each] for each in self._carried]

    def _body(self, initial: Sequence[Value]) -> Block:
        body = Block()
        count = Value(dtypes.i64, (), body)
        state = [Value(value.dtype, value.shape, body) for value in initial]
        body.arguments = [count, *state]
        copies = {each.argument: value for each, value in zip(self._prompt, state)}
        copies[self._iteration] = self._add(body, ops.Binary("add", count, self._number(body, 1)))
        self._copy(body, self._parts.head, copies)
        copies.update(zip((each.argument for each in self._delayed), self._tail(body, state)))
        self._copy(body, self._parts.middle, copies)
        body.yields = self._state(copies)
        return body
