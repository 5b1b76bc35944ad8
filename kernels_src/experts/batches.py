"""Each expert on a batch of tokens of its own, as expert parallelism delivers them. The grouped kernels serve."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.experts.cuts import SortedWork
from flydsl.kernels.experts.grouped import GroupedPlan, launch_projections
from flydsl.kernels.experts.projections import Experts, Result
from flydsl.kernels.experts.tokens import Tokens
from flydsl.kernels.routing.routes import SortedRoutes, Sorting, entry_of

_LISTED_AT_ONCE = 256


class Batches(NamedTuple):
    counts: torch.Tensor  # of each expert's tokens. One that is beyond its batch counts as the batch's end
    expected: int  # what a count is likely to be


@fly.kernel(threads=256, dependent_launch=True)
def list_batches(
    counts: fly.Tensor,
    routes: tuple[fly.Tensor, ...],
    capacity: int,
    experts: fly.Constexpr[int],
    block_size: fly.Constexpr[int],
) -> None:
    """One block for each expert. It lists the batch's tokens as a sort would, each with one choice of weight 1."""
    fly.release_dependents()
    out = SortedRoutes(*routes)
    expert = fly.block_id(0)
    others = fly.arange(experts)
    blocks = fly.cdiv(fly.clamp(counts[others], 0, capacity), block_size).to(fly.i32)
    first_row = block_size * fly.sum(fly.where(others < expert, blocks, 0))
    count = fly.clamp(counts[expert], 0, capacity)
    padded = fly.cdiv(count, block_size) * block_size
    for first in range(0, padded, _LISTED_AT_ONCE):
        tokens = first + fly.arange(_LISTED_AT_ONCE)
        rows = first_row + tokens
        entries = fly.where(tokens < count, entry_of(tokens, 0), entry_of(0, 1))
        fly.store(out.entries, rows, entries.to(fly.i32), mask=tokens < padded)
        fly.store(out.weights, rows, 1.0, mask=tokens < padded)
        fly.store(
            out.experts, rows // block_size, expert.to(fly.i32), mask=(tokens < padded) & (rows % block_size == 0)
        )
    fly.store(out.counts, 0, (first_row + padded).to(fly.i32), mask=expert == experts - 1)


def run_batched_experts(x: Tokens, experts: Experts, batches: Batches, plan: GroupedPlan, result: Result) -> None:
    counts = batches.counts
    capacity = x.values.shape[1]
    block_size = plan.block_size
    blocks = experts.number * fly.cdiv(capacity, block_size)
    routes = SortedRoutes(
        entries=counts.new_empty(blocks * block_size, dtype=torch.int32),
        weights=counts.new_empty(blocks * block_size, dtype=torch.float32),
        experts=counts.new_empty(blocks, dtype=torch.int32),
        counts=counts.new_empty(1, dtype=torch.int32),
    )
    list_batches[experts.number](counts, tuple(routes), capacity, experts.number, block_size)
    most_routes = experts.number * capacity
    work = SortedWork(Sorting(routes, block_size), 1, most_routes, experts.number * batches.expected, counts=counts)
    launch_projections(x, experts, work, plan, result)
