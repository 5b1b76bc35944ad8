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
from collections.abc import Callable
from typing import NamedTuple

import torch

import flydsl as fly

SLOT_SHIFT = 24  # a sorted entry is slot << 24 | token
MAX_TOPK, MAX_EXPERTS = 127, 2048
_SCAN_EXPERTS, _SCAN_CHUNKS = 8, 256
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

    def blocks(self, tokens: int) -> int:
        return int(max(fly.cdiv(tokens * self.topk, self.chunk), fly.cdiv(self.experts, self.padded_experts)))


@functools.lru_cache(4096)
def plan_sort(tokens: int, topk: int, experts: int, block_size: int) -> Plan:
    for threads, span, groups, width in (
        (256, 256, 1, 32),
        (256, 1024, 1, 32),
        (512, 4096, 1, 64),
        (1024, 8192, 1, 64),
    ):
        if tokens * topk <= span:
            return Plan(experts, topk, block_size, threads, span, groups, width)
    return Plan(experts, topk, block_size, 512, 0, 8 if experts <= 1024 else 4, 64)


def _expert_reader(
    ids: fly.Tensor, expert_map: fly.Tensor | None, tokens: fly.Tile, plan: Plan
) -> Callable[[fly.Tile], fly.Tile]:
    """A function from routes to their local experts, with -1 for a route that is dropped."""

    def expert_of(route: fly.Tile) -> fly.Tile:
        token, slot = route // plan.topk, route % plan.topk
        expert = fly.load(ids, (token, slot), mask=token < tokens, other=-1, check=False)
        if expert_map is not None:
            expert = fly.load(expert_map, expert, other=-1)
        if expert.dtype is fly.i32:
            return expert
        return fly.where((expert >= 0) & (expert < plan.experts), expert, -1).to(fly.i32)

    return expert_of


def _own_routes(plan: Plan) -> fly.Tile:
    return fly.block_id(0).to(fly.i32) * plan.chunk + fly.arange(plan.chunk)


@fly.kernel(threads=256, dependent_launch=True)
def count_chunks(
    ids: fly.Tensor, expert_map: fly.Tensor | None, counted: fly.Tensor, plan: fly.Constexpr[Plan]
) -> None:
    fly.release_dependents()
    counts = fly.shared(plan.experts, fly.i32)
    counts[:] = 0
    fly.atomic_add(counts, _expert_reader(ids, expert_map, ids.shape[0], plan)(_own_routes(plan)), 1)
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


@fly.func
def _fill_zeros(zeroed: fly.Tensor, worker: fly.Tile, workers: fly.Tile) -> None:
    for row in range(worker, zeroed.shape[0], workers):
        for first in range(0, zeroed.shape[1], 8192):
            zeroed[row, first + fly.arange(8192)] = 0


@fly.kernel(dependent_launch=True)
def place_routes(
    ids: fly.Tensor,
    weights: fly.Tensor,
    expert_map: fly.Tensor | None,
    counted: fly.Tensor | None,
    sorted_token_ids: fly.Tensor,
    sorted_weights: fly.Tensor,
    sorted_expert_ids: fly.Tensor,
    num_valid_ids: fly.Tensor,
    zeroed: fly.Tensor | None,
    zeroing: int,
    plan: fly.Constexpr[Plan],
) -> None:
    fly.release_dependents()
    block, sorting = fly.block_id(0), fly.num_blocks(0) - zeroing
    if zeroed is not None and block >= sorting:
        _fill_zeros(zeroed, block - sorting, zeroing)
        return
    tokens = ids.shape[0]
    expert_of = _expert_reader(ids, expert_map, tokens, plan)
    # One histogram for the routes before this chunk, one for each of its groups, and one for the routes after it.
    table, own = fly.shared((plan.groups + 2, plan.experts), fly.i32), fly.shared(plan.chunk, fly.i32)
    table[...] = 0
    member, route = fly.arange(plan.chunk), _own_routes(plan)
    token, slot, group = route // plan.topk, route % plan.topk, member // plan.width
    expert, weight = expert_of(route), fly.load(weights, (token, slot))
    if counted is None:
        every = fly.arange(plan.span)
        row = fly.clamp(every // plan.width + 1 - block.to(fly.i32) * plan.groups, 0, plan.groups + 1)
        fly.atomic_add(table, (row, expert_of(every)), 1)
    else:
        fly.atomic_add(table, (group + 1, expert), 1)
    own[:] = expert

    experts = fly.arange(plan.experts)
    before = table[0, :] if counted is None else counted[block - 1, experts]
    *reached, total = itertools.accumulate([before, *(table[row + 1, :] for row in range(plan.groups + 1))])
    if counted is not None:
        total = counted[counted.shape[0] - 1, experts]
    rival = fly.arange(plan.width)
    sharing = plan.threads // plan.chunk
    same = own[group[:, None] * plan.width + rival] == own[:][:, None]
    same = fly.with_layout(same, f"t{plan.chunk}, t{sharing} r{plan.width // sharing}")
    rank = fly.sum(same & (rival < member[:, None] % plan.width), axis=1)

    padded = (total + plan.block_size - 1) // plan.block_size * plan.block_size
    end = fly.cumsum(padded)
    for row, count in enumerate([*reached[: plan.groups], total]):
        table[row, :] = end - padded + count
    fly.store(num_valid_ids, 0 * experts, end, mask=(block == 0) & (experts == plan.experts - 1))
    fly.store(num_valid_ids, 1, tokens.to(fly.i32), mask=block == 0)

    place, kept = fly.load(table, (group, expert)) + rank, (expert >= 0) & (expert < plan.experts)
    padding = fly.load(table, (plan.groups, block * plan.padded_experts + fly.arange(plan.padded_experts)[:, None]))
    column = fly.arange(plan.block_size)
    gap = padding // plan.block_size * plan.block_size + column
    is_gap = (padding % plan.block_size > 0) & (gap >= padding)
    fly.store(sorted_token_ids, place, slot << SLOT_SHIFT | token, mask=kept, check=False)
    fly.store(sorted_weights, place, weight, mask=kept, check=False)
    fly.store(sorted_expert_ids, place // plan.block_size, expert, mask=kept & (place % plan.block_size == 0))
    fly.store(sorted_token_ids, gap, plan.topk << SLOT_SHIFT | tokens.to(fly.i32), mask=is_gap, check=False)
    fly.store(sorted_weights, gap, 0, mask=is_gap, check=False)


_with_threads = functools.cache(lambda kernel, threads: kernel.options(threads=threads))


def sort_routes(
    ids: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    block_size: int,
    *,
    expert_map: torch.Tensor | None = None,
    zeroed: torch.Tensor | None = None,
) -> SortedRoutes:
    """Sorts for a caller that has checked the arguments, into as few blocks as any routing could need.

    `expert_map` gives each id's local expert. A route whose expert is outside [0, experts) is dropped. The same launch
    fills the matrix `zeroed` with zeros.
    """
    tokens, topk = ids.shape
    routes, plan = tokens * topk, plan_sort(tokens, topk, experts, block_size)
    blocks = min(routes, routes // block_size + min(routes, experts))
    empty = functools.partial(torch.empty, dtype=torch.int32, device=ids.device)
    rows = blocks * block_size
    out = SortedRoutes(empty(rows), empty(rows, dtype=torch.float32), empty(blocks), empty(2))
    counted = None
    if not plan.span:
        counted = empty(fly.cdiv(routes, plan.chunk), experts)
        count_chunks[len(counted)](ids, expert_map, counted, plan)
        sum_chunks[fly.cdiv(experts, _SCAN_EXPERTS)](counted)
    zeroing = 0 if zeroed is None else min(len(zeroed), _ZEROING_BLOCKS)
    launch = _with_threads(place_routes, plan.threads)[plan.blocks(tokens) + zeroing]
    launch(ids, weights, expert_map, counted, *out, zeroed, zeroing, plan)
    return out
