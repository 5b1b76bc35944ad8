"""Finds the staged tiles that are the same for every block of a cluster, so that one copy can serve them all.

The blocks' producers take turns to copy such a tile into all of their rings. Each must therefore go round its ring just
as the others do, and a stage is empty only when the consumers of every block have released it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from flydsl.ir import Block, Op, Program, Value, ops
from flydsl.lowering.analysis.masks import is_always_true
from flydsl.lowering.analysis.staged_tiles import StagedTile
from flydsl.lowering.plan.shared.storage import Storage
from flydsl.lowering.rewrite import ring_ops


@dataclass(frozen=True)
class Cluster:
    blocks: int = 1
    tiles: frozenset[StagedTile] = frozenset()  # that they share

    def sharing(self, tile: StagedTile) -> int:
        """How many blocks one copy of the tile serves."""
        return self.blocks if tile in self.tiles else 1


def plan_cluster(program: Program, storage: Mapping[StagedTile, Storage]) -> Cluster:
    """A cluster of one block, unless there is something to share."""
    blocks = program.options.cluster
    roles = next(iter(program.body.find(ring_ops.Roles)), None)
    if blocks == 1 or roles is None:
        return Cluster()
    differing = _differing(roles.producer, blocks)
    if not differing.isdisjoint(_steering(roles.producer)):
        return Cluster()
    alike = (copy.tile for copy in roles.producer.find(ring_ops.Copy) if differing.isdisjoint(copy.operands))
    # Only what the matrix unit reads is released once for a wave, which is seldom enough to tell other blocks.
    tiles = frozenset(tile for tile in alike if not storage[tile].is_read_by_threads and is_always_true(tile.load.mask))
    return Cluster(blocks, tiles) if tiles else Cluster()


def _steering(body: Block) -> Iterator[Value]:
    """What decides which way the control flow goes."""
    for op in body.walk():
        if isinstance(op, ops.If):
            yield op.condition
        elif isinstance(op, ops.Loop):
            yield from (op.trips, op.carried[0].argument)


def _differing(body: Block, blocks: int) -> set[Value]:
    """The values that may differ between the blocks of a cluster, as long as they all go the same way."""
    found = {op.result for op in body.find(ops.BlockId) if op.axis == 0}
    flows = [flow for op in body.walk() if not _numbers_clusters(op, blocks) for flow in _flows(op)]
    while reached := {to for source, to in flows if source in found} - found:
        found |= reached
    return found


def _numbers_clusters(op: Op, blocks: int) -> bool:
    """Whether it is `block_id(0) // n`, for an n that whole clusters make up."""
    if not isinstance(op, ops.Binary) or op.kind != "floordiv":
        return False
    divisor = op.b.op
    return isinstance(op.a.op, ops.BlockId) and isinstance(divisor, ops.Constant) and divisor.value % blocks == 0


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """Each value, with one that depends on it."""
    if isinstance(op, ops.Loop):
        for each in op.carried:
            yield from ((each.initial, each.argument), (each.passed, each.argument), (each.argument, each.result))
    elif isinstance(op, ops.If):
        for arm in op.blocks:
            yield from zip(arm.yields, op.results)
    else:
        yield from ((operand, result) for operand in op.operands for result in op.results)
