"""A stable counting sort of routes by expert, into aiter's padded blocks.

Route r is slot r % K of token r // K. A block of threads takes one chunk of routes, cut into groups. A route's place is

    where its expert's run starts + that expert's routes before its group + those before it within its group

The first two terms come from histograms, and the last from comparing every pair in the group. So the order is fixed,
and the cost hardly depends on the routing. With few routes, every block counts all of them for itself and the sort is
one launch. With many, two launches first count each chunk and sum the counts.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import flydsl as fly

SLOT_SHIFT = 24  # a sorted entry is slot << 24 | token
MAX_TOPK = 127
MAX_EXPERTS = 2048
MAX_BLOCK_SIZE = 256
_SCAN_EXPERTS = 8
_SCAN_CHUNKS = 256
_ZEROING_BLOCKS = 256


class SortedRoutes(NamedTuple):
    sorted_token_ids: torch.Tensor
    sorted_weights: torch.Tensor
    sorted_expert_ids: torch.Tensor
    num_valid_ids: torch.Tensor


class Plan(NamedTuple):
    """What the kernels are compiled for."""

    experts: int
    topk: int
    block_size: int
    threads: int
    span: int  # the routes that each block counts for itself; 0 if earlier launches count them
    groups: int  # in a chunk
    width: int  # of a group

    @property
    def chunk(self) -> int:
        return self.groups * self.width

    @property
    def padded_experts(self) -> int:
        """How many experts' runs one block pads."""
        return max(1024 // self.block_size, 16)

    def needs(self, tokens: Any) -> tuple[Any, Any]:
        """The blocks that placing the routes takes, and that padding does. The same blocks do both."""
        return fly.cdiv(tokens * self.topk, self.chunk), fly.cdiv(self.experts, self.padded_experts)


# Threads, span, groups and width of the sorts that take one launch.
_ONE_LAUNCH = (256, 256, 1, 32), (256, 1024, 1, 32), (1024, 4096, 1, 64), (1024, 8192, 1, 64), (1024, 16384, 2, 64)


def plan_sort(tokens: int, topk: int, experts: int, block_size: int) -> Plan:
    for threads, span, groups, width in _ONE_LAUNCH:
        if tokens * topk <= span:
            return Plan(experts, topk, block_size, threads, span, groups, width)
    return Plan(experts, topk, block_size, 512, 0, 8 if experts <= 1024 else 4, 64)


class Routes(NamedTuple):
    """The routing as a kernel sees it."""

    ids: fly.Tensor
    live: fly.Tile  # how many of the tokens count
    expert_map: fly.Tensor | None

    def experts(self, route: fly.Tile, plan: Plan) -> fly.Tile:
        """Outside [0, plan.experts) for a route that is dropped."""
        token = route // plan.topk
        slot = route % plan.topk
        expert = fly.load(self.ids, (token, slot), mask=token < self.live, other=-1, check=False)
        if self.expert_map is not None:
            expert = fly.load(self.expert_map, expert, other=-1)
        return expert if expert.dtype is fly.i32 else fly.clamp(expert, -1, plan.experts).to(fly.i32)


def _live_routes(ids: fly.Tensor, expert_map: fly.Tensor | None, live: fly.Tensor | None) -> Routes:
    tokens = ids.shape[0] if live is None else fly.clamp(live[0], 0, ids.shape[0])
    return Routes(ids, tokens.to(fly.i32), expert_map)


def _own_routes(plan: Plan) -> fly.Tile:
    return fly.block_id(0).to(fly.i32) * plan.chunk + fly.arange(plan.chunk)


def _rank_in_group(own: fly.Tensor, plan: Plan) -> fly.Tile:
    """For each of a chunk's routes, how many before it in its group have the same expert."""
    member = fly.arange(plan.chunk)[:, None]
    rival = fly.arange(plan.width)
    sharing = plan.threads // plan.chunk
    same = own[member // plan.width * plan.width + rival] == own[member]
    run = min(plan.width // sharing, 4)
    same = fly.with_layout(same, f"t{plan.chunk}, r{plan.width // sharing // run} t{sharing} r{run}")
    return fly.sum(same & (rival < member % plan.width), axis=1)


def _running_sum(counts: fly.Tile) -> fly.Tile:
    """`fly.cumsum` of a tile with a row to each 32 threads, which here share the work of adding up earlier rows."""
    rows = counts.shape[0]
    lane = fly.arange(32)
    counts = fly.with_layout(counts, f"t{rows}, t32 r{counts.shape[1] // 32}")
    sums = fly.shared(rows, fly.i32)
    sums[:] = fly.sum(counts, axis=1)
    within = fly.cumsum(counts, axis=1)
    earlier = fly.with_layout(fly.where(lane < fly.arange(rows)[:, None], sums[lane], 0), f"t{rows}, t32")
    return within + fly.sum(earlier, axis=1, keepdims=True)


def place_chunk(
    routes: Routes,
    weights: fly.Tensor,
    tokens: fly.Tile,
    counted: fly.Tensor | None,
    out: Sequence[fly.Tensor],
    plan: Plan,
) -> None:
    """Writes this block's chunk of routes, and its share of the padding."""
    sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids = out
    block = fly.block_id(0).to(fly.i32)
    size = plan.block_size
    experts = fly.arange(fly.cdiv(plan.experts, plan.threads) * plan.threads).reshape(plan.threads // 32, -1)
    route = _own_routes(plan)
    group = fly.arange(plan.chunk) // plan.width
    token = route // plan.topk
    slot = route % plan.topk

    # One histogram for the routes before this chunk, one for each of its groups, and one for the routes after it.
    table = fly.shared((plan.groups + 2, plan.experts), fly.i32)
    own = fly.shared(plan.chunk, fly.i32)
    table[...] = 0
    expert = routes.experts(route, plan)
    weight = fly.load(weights, (token, slot), mask=token < routes.live, check=False)
    fly.release_dependents()  # once these loads are on their way
    if counted is None:
        every = fly.arange(plan.span)
        row = fly.clamp(every // plan.width + 1 - block * plan.groups, 0, plan.groups + 1)
        fly.atomic_add(table, (row, routes.experts(every, plan)), 1)
        own[:] = expert
        *reached, total = itertools.accumulate(table[row, experts] for row in range(plan.groups + 2))
    else:
        before = counted[block - 1, experts]
        total = counted[counted.shape[0] - 1, experts]
        fly.atomic_add(table, (group + 1, expert), 1)
        own[:] = expert
        reached = list(itertools.accumulate((table[row + 1, experts] for row in range(plan.groups)), initial=before))
    rank = _rank_in_group(own, plan)

    # The table is reused for where each group's routes to each expert start, and then where the expert's padding does.
    padded = (total + size - 1) // size * size
    end = _running_sum(padded)
    for index, count in enumerate([*reached[: plan.groups], total]):
        table[index, experts] = end - padded + count
    is_last = (block == 0) & (experts == plan.experts - 1)
    fly.store(num_valid_ids, 0 * experts, end, mask=is_last, check=False)
    fly.store(num_valid_ids, 1, routes.live, mask=block == 0, check=False)

    place = fly.load(table, (group, expert)) + rank
    kept = (expert >= 0) & (expert < plan.experts)
    padding = table[plan.groups, block * plan.padded_experts + fly.arange(plan.padded_experts)[:, None]]
    fly.store(sorted_token_ids, place, slot << SLOT_SHIFT | token, mask=kept, check=False)
    fly.store(sorted_weights, place, weight, mask=kept, check=False)
    fly.store(sorted_expert_ids, place // size, expert, mask=kept & (place % size == 0), check=False)
    gap = padding + fly.arange(size)
    is_gap = fly.arange(size) < -padding % size
    fly.store(sorted_token_ids, gap, plan.topk << SLOT_SHIFT | tokens.to(fly.i32), mask=is_gap, check=False)
    fly.store(sorted_weights, gap, 0, mask=is_gap, check=False)


@fly.kernel(threads=256, dependent_launch=True)
def number_experts(expert_mask: fly.Tensor, expert_map: fly.Tensor, experts: fly.Constexpr[int]) -> None:
    fly.release_dependents()
    is_local = expert_mask[fly.arange(experts)] != 0
    expert_map[fly.arange(experts)] = fly.where(is_local, fly.cumsum(is_local) - 1, -1)


@fly.kernel(threads=256, dependent_launch=True)
def count_chunks(
    ids: fly.Tensor,
    expert_map: fly.Tensor | None,
    live: fly.Tensor | None,
    counted: fly.Tensor,
    plan: fly.Constexpr[Plan],
) -> None:
    fly.release_dependents()
    counts = fly.shared(plan.experts, fly.i32)
    counts[:] = 0
    fly.atomic_add(counts, _live_routes(ids, expert_map, live).experts(_own_routes(plan), plan), 1)
    counted[fly.block_id(0), fly.arange(plan.experts)] = counts[:]


@fly.kernel(threads=256, dependent_launch=True)
def sum_chunks(counted: fly.Tensor) -> None:
    """In place: each chunk's counts become those of all chunks up to it."""
    fly.release_dependents()
    experts = fly.block_id(0) * _SCAN_EXPERTS + fly.arange(_SCAN_EXPERTS)
    carried = fly.zeros((1, _SCAN_EXPERTS), fly.i32)
    for first in range(0, counted.shape[0], _SCAN_CHUNKS):
        chunks = first + fly.arange(_SCAN_CHUNKS)[:, None]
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
    spare = fly.block_id(0) - fly.maximum(*plan.needs(ids.shape[0]))
    if zeroed is not None and spare >= 0:
        fly.release_dependents()
        for row in range(spare, zeroed.shape[0], _ZEROING_BLOCKS):
            for first in range(0, zeroed.shape[1], 8192):
                zeroed[row, first + fly.arange(8192)] = 0
    else:
        out = sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids
        place_chunk(_live_routes(ids, expert_map, live), weights, ids.shape[0], counted, out, plan)


def launch_sort(
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    block_size: int,
    out: Sequence[torch.Tensor],
    expert_map: torch.Tensor | None = None,
    live: torch.Tensor | None = None,
    zeroed: torch.Tensor | None = None,
) -> None:
    tokens, topk = ids.shape
    plan = plan_sort(tokens, topk, experts, block_size)
    counted = None
    if not plan.span:
        counted = ids.new_empty(fly.cdiv(tokens * topk, plan.chunk), experts, dtype=torch.int32)
        count_chunks[len(counted)](ids, expert_map, live, counted, plan)
        sum_chunks[fly.cdiv(experts, _SCAN_EXPERTS)](counted)
    sorting = max(plan.needs(tokens))
    zeroing = 0 if zeroed is None else min(len(zeroed), _ZEROING_BLOCKS)
    launch = place_routes.options(threads=plan.threads)[sorting + zeroing]
    launch(ids, weights, expert_map, live, counted, *out, zeroed, plan)


def allocated_rows(tokens: int, topk: int, experts: int, block_size: int) -> int:
    """The length of `moe_sorting`'s results, as in aiter."""
    return tokens * topk + experts * block_size - min(topk, experts)


def most_blocks(routes: int, experts: int, block_size: int) -> int:
    """No routing fills more sorted blocks than this."""
    return min(routes, routes // block_size + min(routes, experts))


def sort_routes(
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    block_size: int,
    *,
    expert_map: torch.Tensor | None = None,
    zeroed: torch.Tensor | None = None,
) -> SortedRoutes:
    """Sorts for a caller that has checked the arguments, into `most_blocks` blocks.

    `expert_map` gives each id's local expert. A route whose expert is outside [0, experts) is dropped. The same launch
    fills the matrix `zeroed` with zeros.
    """
    blocks = most_blocks(ids.numel(), experts, block_size)
    rows = blocks * block_size
    empty = functools.partial(ids.new_empty, dtype=torch.int32)
    out = SortedRoutes(empty(rows), empty(rows, dtype=torch.float32), empty(blocks), empty(2))
    launch_sort(ids, weights, experts, block_size, out, expert_map, zeroed=zeroed)
    return out
