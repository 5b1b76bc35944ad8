"""A stable counting sort of routes by expert: what one block of threads does.

Route r is choice r % K of token r // K. A block takes one *chunk* of routes, cut into *groups*. A route's place is

    where its expert's run starts + that expert's routes before its group + those before it within its group

The first two terms come from histograms, and the last from comparing every pair in the group. So the order is fixed,
and the cost hardly depends on the routing.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, TypeVar

import flydsl as fly
from flydsl.kernels.routing.routes import SortedRoutes, entry_of

_LANES = 32  # threads that share a row of experts
_PADDED_ENTRIES = 1024  # about how many one block may have to pad

Count = TypeVar("Count", int, fly.Tile)  # on the host, or in a kernel


class Plan(NamedTuple):
    """What the sort's kernels are compiled for."""

    experts: int
    topk: int
    block_size: int
    threads: int
    span: int  # the routes that each block counts for itself; 0 if earlier launches count them
    groups: int  # in a chunk
    group_size: int
    tallied_chunks: int = 1  # that an earlier launch counts together, as a *tally*
    tallies: int = 0  # that each block adds up for itself; 0 if an earlier launch does

    @property
    def chunk(self) -> int:
        return self.groups * self.group_size

    @property
    def padded_experts(self) -> int:
        """How many experts' runs one block pads."""
        return max(_PADDED_ENTRIES // self.block_size, 16)

    def blocks_needed(self, tokens: Count) -> tuple[Count, int]:
        """For placing the routes, and for padding. The same blocks do both, so a launch needs the larger count."""
        return fly.cdiv(tokens * self.topk, self.chunk), fly.cdiv(self.experts, self.padded_experts)


class Choices(NamedTuple):
    """The tokens' choices, as a kernel sees them."""

    ids: fly.Tensor
    live: fly.Tile  # how many of the tokens count
    expert_map: fly.Tensor | None

    def expert_of(self, route: fly.Tile, plan: Plan) -> fly.Tile:
        """In i32, and outside [0, plan.experts) for a route that is dropped."""
        token = route // plan.topk
        choice = route % plan.topk
        expert = fly.load(self.ids, (token, choice), mask=token < self.live, other=-1, check=False)
        if self.expert_map is not None:
            expert = fly.load(self.expert_map, expert, other=-1)
        if expert.dtype is fly.i32:
            return expert
        return fly.clamp(expert, -1, plan.experts).to(fly.i32)  # so that a wide id does not wrap into the range


def _own_routes(plan: Plan) -> fly.Tile:
    """The numbers of those in this block's chunk."""
    return fly.block_id(0).to(fly.i32) * plan.chunk + fly.arange(plan.chunk)


def _rank_in_group(chunk_experts: fly.Tensor, plan: Plan) -> fly.Tile:
    """For each of a chunk's routes, how many before it in its group have the same expert."""
    member = fly.arange(plan.chunk)[:, None]
    rival = fly.arange(plan.group_size)
    group_start = member // plan.group_size * plan.group_size
    is_same = chunk_experts[group_start + rival] == chunk_experts[member]

    # A member's threads are neighbours, so that its sum stays in one wave, and each reads up to 4 rivals at once.
    member_threads = plan.threads // plan.chunk
    thread_rivals = plan.group_size // member_threads
    run = min(thread_rivals, 4)
    is_same = fly.with_layout(is_same, f"t{plan.chunk}, r{thread_rivals // run} t{member_threads} r{run}")

    is_earlier = rival < member % plan.group_size
    return fly.sum(is_same & is_earlier, axis=1)


def _running_sum(counts: fly.Tile) -> fly.Tile:
    """A running sum through a whole tile that has a row to each 32 threads.

    Unlike in `fly.cumsum`, a row's threads share the work of adding up the earlier rows, one row each.
    """
    rows, columns = counts.shape
    lane = fly.arange(_LANES)
    counts = fly.with_layout(counts, f"t{rows}, t{_LANES} r{columns // _LANES}")
    row_sums = fly.shared(rows, fly.i32)
    row_sums[:] = fly.sum(counts, axis=1)
    within_row = fly.cumsum(counts, axis=1)
    earlier_rows = fly.where(lane < fly.arange(rows)[:, None], row_sums[lane], 0)
    return within_row + fly.sum(earlier_rows, axis=1, keepdims=True)


def _read_counts(counted: fly.Tensor, experts: fly.Tile, plan: Plan) -> tuple[fly.Tile, fly.Tile]:
    """Each expert's routes before this block's chunk, and in all."""
    block = fly.block_id(0).to(fly.i32)
    if not plan.tallies:
        return counted[block - 1, experts], counted[counted.shape[0] - 1, experts]  # zeros for the first chunk
    before = fly.load(counted, (block - 1, experts), mask=block % plan.tallied_chunks > 0)
    total = fly.zeros(experts.shape, fly.i32)
    for tally in range(plan.tallies):
        end = (tally + 1) * plan.tallied_chunks
        counts = fly.load(counted, (end - 1, experts), mask=experts < plan.experts, check=False)
        before += fly.where(end <= block, counts, 0)
        total += counts
    return before, total


def place_chunk(
    choices: Choices,
    weights: fly.Tensor,
    tokens: fly.Tile,
    counted: fly.Tensor | None,
    out: SortedRoutes[fly.Tensor],
    plan: Plan,
) -> None:
    """Writes this block's chunk of routes, and its share of the padding.

    `counted` has, for each chunk and expert, the routes up to the chunk's end, from the start of its tally if those
    are still to be added up. Without it, the block counts them.
    Every place is within `out`, whose length the callers have checked against the most that a routing can fill.
    """
    block = fly.block_id(0).to(fly.i32)
    block_size = plan.block_size
    thread_experts = fly.cdiv(plan.experts, plan.threads)
    experts = fly.arange(thread_experts * plan.threads).reshape(plan.threads // _LANES, -1)
    route = _own_routes(plan)
    group = fly.arange(plan.chunk) // plan.group_size
    token = route // plan.topk
    choice = route % plan.topk

    # One histogram for the routes before this chunk, one for each of its groups, and one for the routes after it.
    histograms = plan.groups + 2
    table = fly.shared((histograms, plan.experts), fly.i32)
    chunk_experts = fly.shared(plan.chunk, fly.i32)
    table[...] = 0
    expert = choices.expert_of(route, plan)
    weight = fly.load(weights, (token, choice), mask=token < choices.live, check=False)
    fly.release_dependents()  # once these loads are on their way

    # For each expert: its routes before each of the chunk's groups, and in all.
    if counted is None:
        every_route = fly.arange(plan.span)
        histogram = fly.clamp(every_route // plan.group_size + 1 - block * plan.groups, 0, histograms - 1)
        fly.atomic_add(table, (histogram, choices.expert_of(every_route, plan)), 1)
        chunk_experts[:] = expert
        *before_groups, total = itertools.accumulate(table[row, experts] for row in range(histograms))
    else:
        before_chunk, total = _read_counts(counted, experts, plan)
        fly.atomic_add(table, (group + 1, expert), 1)
        chunk_experts[:] = expert
        in_groups = (table[row + 1, experts] for row in range(plan.groups))
        before_groups = list(itertools.accumulate(in_groups, initial=before_chunk))
    rank = _rank_in_group(chunk_experts, plan)

    # The table is reused for where each group's routes to each expert start, and then where the expert's padding does.
    run_length = (total + block_size - 1) // block_size * block_size
    run_end = _running_sum(run_length)
    for row, before in enumerate([*before_groups[: plan.groups], total]):
        table[row, experts] = run_end - run_length + before
    ends_last_run = (block == 0) & (experts == plan.experts - 1)
    fly.store(out.counts, fly.zeros(experts.shape, fly.i32), run_end, mask=ends_last_run, check=False)
    fly.store(out.counts, 1, choices.live, mask=block == 0, check=False)

    place = fly.load(table, (group, expert)) + rank
    is_kept = (expert >= 0) & (expert < plan.experts)
    experts_to_pad = block * plan.padded_experts + fly.arange(plan.padded_experts)[:, None]
    padding_start = table[plan.groups, experts_to_pad]
    fly.store(out.entries, place, entry_of(token, choice), mask=is_kept, check=False)
    fly.store(out.weights, place, weight, mask=is_kept, check=False)
    sorted_block = place // block_size
    opens_block = is_kept & (place % block_size == 0)
    fly.store(out.experts, sorted_block, expert, mask=opens_block, check=False)

    padding = padding_start + fly.arange(block_size)
    is_padding = fly.arange(block_size) < -padding_start % block_size
    fly.store(out.entries, padding, entry_of(tokens.to(fly.i32), plan.topk), mask=is_padding, check=False)
    fly.store(out.weights, padding, 0, mask=is_padding, check=False)
