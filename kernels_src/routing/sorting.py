"""The launches that sort routes by expert, into aiter's padded blocks. `placing.py` has the method.

With few routes, every block counts all of them for itself, and the sort is one launch. With more, a launch first counts
each chunk, and every block adds up the counts. With very many, a third launch does that once for all.
"""

from __future__ import annotations

import itertools

import torch

import flydsl as fly
from flydsl.kernels.routing.placing import Choices, Plan, place_chunk
from flydsl.kernels.routing.routes import Routing, SortedRoutes, Sorting, most_blocks

# The tile of counts that `sum_chunks` takes at once.
_SUMMED_EXPERTS = 8
_SUMMED_CHUNKS = 256

_COUNTED_TOGETHER = 8  # chunks, by a block of `count_chunks`
_MOST_TALLIES = 16  # of those blocks' counts, that a block of `place_routes` adds up for itself

_ZEROING_BLOCKS = 256  # at most
_ZEROED_COLUMNS = 8192  # at once

# The sorts that take one launch: the most routes, and then the threads, groups and group size.
_ONE_LAUNCH = (
    (256, 256, 1, 32),
    (1024, 256, 1, 32),
    (4096, 1024, 1, 64),
    (8192, 1024, 1, 64),
    (16384, 1024, 2, 64),
)


def plan_sort(tokens: int, topk: int, experts: int, block_size: int) -> Plan:
    for span, threads, groups, group_size in _ONE_LAUNCH:
        if tokens * topk <= span:
            return Plan(experts, topk, block_size, threads, span, groups, group_size)
    groups = 8 if experts <= 1024 else 4  # each has a histogram in shared memory
    plan = Plan(experts, topk, block_size, threads=512, span=0, groups=groups, group_size=64)
    is_tallied = experts <= 1024 and tokens * topk <= _MOST_TALLIES * _COUNTED_TOGETHER * plan.chunk
    return plan._replace(tallies=_MOST_TALLIES, tallied_chunks=_COUNTED_TOGETHER) if is_tallied else plan


def _live_choices(ids: fly.Tensor, expert_map: fly.Tensor | None, live: fly.Tensor | None) -> Choices:
    tokens = ids.shape[0] if live is None else fly.clamp(live[0], 0, ids.shape[0])
    return Choices(ids, tokens.to(fly.i32), expert_map)


@fly.kernel(threads=256, dependent_launch=True)
def number_experts(expert_mask: fly.Tensor, expert_map: fly.Tensor, experts: fly.Constexpr[int]) -> None:
    """Numbers the marked experts from 0, and gives the others -1."""
    fly.release_dependents()
    is_local = expert_mask[fly.arange(experts)] != 0
    expert_map[fly.arange(experts)] = fly.where(is_local, fly.cumsum(is_local) - 1, -1)


@fly.kernel(dependent_launch=True)
def count_chunks(
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    live: fly.Tensor | None,
    counted: fly.Tensor,
    plan: fly.Constexpr[Plan],
) -> None:
    """One block for each tally. Each of its chunks gets the routes to each expert from the tally's start to its end."""
    fly.release_dependents()
    counts = fly.shared((plan.tallied_chunks, plan.experts), fly.i32)
    counts[...] = 0
    first_chunk = fly.block_id(0).to(fly.i32) * plan.tallied_chunks
    members = fly.arange(plan.tallied_chunks * plan.chunk)
    chosen = _live_choices(ids, expert_map, live).expert_of(first_chunk * plan.chunk + members, plan)
    fly.atomic_add(counts, (members // plan.chunk, chosen), 1)
    experts = fly.arange(plan.experts)
    for chunk, so_far in enumerate(itertools.accumulate(counts[row, experts] for row in range(plan.tallied_chunks))):
        counted[first_chunk + chunk, experts] = so_far


@fly.kernel(threads=256, dependent_launch=True)
def sum_chunks(counted: fly.Tensor) -> None:
    """In place: each chunk's counts become those of all chunks up to it."""
    fly.release_dependents()
    experts = fly.block_id(0) * _SUMMED_EXPERTS + fly.arange(_SUMMED_EXPERTS)
    carried = fly.zeros((1, _SUMMED_EXPERTS), fly.i32)
    for first in range(0, counted.shape[0], _SUMMED_CHUNKS):
        chunks = first + fly.arange(_SUMMED_CHUNKS)[:, None]
        counts = counted[chunks, experts]
        counted[chunks, experts] = carried + fly.cumsum(counts, axis=0)
        carried += fly.sum(counts, axis=0, keepdims=True)


@fly.kernel(dependent_launch=True)
def place_routes(
    ids: fly.Tensor,
    weights: fly.Tensor,
    expert_map: fly.Tensor | None,
    live: fly.Tensor | None,
    counted: fly.Tensor | None,
    sorted_token_ids: fly.Tensor,
    sorted_weights: fly.Tensor,
    sorted_expert_ids: fly.Tensor,
    num_valid_ids: fly.Tensor,
    zeroed: fly.Tensor | None,
    plan: fly.Constexpr[Plan],
) -> None:
    """The first blocks sort. Any spare ones fill the matrix `zeroed` with zeros."""
    tokens = ids.shape[0]
    spare = fly.block_id(0) - fly.maximum(*plan.blocks_needed(tokens))
    if zeroed is not None and spare >= 0:
        fly.release_dependents()
        for row in range(spare, zeroed.shape[0], _ZEROING_BLOCKS):
            for first in range(0, zeroed.shape[1], _ZEROED_COLUMNS):
                zeroed[row, first + fly.arange(_ZEROED_COLUMNS)] = 0
    else:
        out = SortedRoutes(sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids)
        place_chunk(_live_choices(ids, expert_map, live), weights, tokens, counted, out, plan)


def launch_sort(
    routing: Routing,
    experts: int,
    out: Sorting,
    *,
    live: torch.Tensor | None = None,
    zeroed: torch.Tensor | None = None,
) -> None:
    """`live` holds how many of the tokens count. The last launch also fills the matrix `zeroed` with zeros."""
    weights, ids, expert_map = routing
    tokens, topk = ids.shape
    plan = plan_sort(tokens, topk, experts, out.block_size)
    counted = None
    if not plan.span:
        tallies = plan.tallies or fly.cdiv(tokens * topk, plan.chunk)
        counted = ids.new_empty(tallies * plan.tallied_chunks, experts, dtype=torch.int32)
        count_chunks.options(threads=1024 if plan.tallies else 256)[tallies](ids, expert_map, live, counted, plan)
        if not plan.tallies:
            sum_chunks[fly.cdiv(experts, _SUMMED_EXPERTS)](counted)
    sorting_blocks = max(plan.blocks_needed(tokens))
    zeroing_blocks = 0 if zeroed is None else min(zeroed.shape[0], _ZEROING_BLOCKS)
    kernel = place_routes.options(threads=plan.threads)
    kernel[sorting_blocks + zeroing_blocks](ids, weights, expert_map, live, counted, *out.routes, zeroed, plan)


def sort_routes(routing: Routing, experts: int, block_size: int, *, zeroed: torch.Tensor | None = None) -> Sorting:
    """Sorts for a caller that has checked the arguments, into `most_blocks` new blocks."""
    ids = routing.ids
    blocks = most_blocks(ids.numel(), experts, block_size)
    entries = ids.new_empty(blocks * block_size, dtype=torch.int32)
    weights = ids.new_empty(blocks * block_size, dtype=torch.float32)
    # In whole vectors, or every kernel that takes it would be compiled for either case.
    block_experts = ids.new_empty(fly.cdiv(blocks, 4) * 4, dtype=torch.int32)
    counts = ids.new_empty(2, dtype=torch.int32)
    out = Sorting(SortedRoutes(entries, weights, block_experts, counts), block_size)
    launch_sort(routing, experts, out, zeroed=zeroed)
    return out
