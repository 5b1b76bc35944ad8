"""What routing gives, before it is sorted and after.

Each token makes K *choices* of an expert, and a token with one of its choices is a *route*. A sort lists the routes by
expert, as *entries*, and pads each expert's run of entries to whole blocks. With blocks of 2, the ids [[5, 3], [3, 0]]
give:

    expert of the block    0                   3                   5
    (token, choice)        (1, 1)  padding     (0, 1)  (1, 0)      (0, 0)  padding
"""

from __future__ import annotations

from typing import Generic, NamedTuple, TypeVar

import torch

import flydsl as fly

_CHOICE_SHIFT = 24  # an entry is choice << 24 | token

TOKEN_LIMIT = 1 << _CHOICE_SHIFT  # a call has fewer tokens than this
MAX_TOPK = 127  # padding has the choice K, and an entry stays positive
MAX_EXPERTS = 2048
MAX_BLOCK_SIZE = 256

AnyTensor = TypeVar("AnyTensor", torch.Tensor, fly.Tensor)  # on the host, or in a kernel


class Routing(NamedTuple):
    """Each token's choices. A route whose local expert does not exist is dropped."""

    weights: torch.Tensor  # [tokens, K]
    ids: torch.Tensor  # [tokens, K]
    expert_map: torch.Tensor | None = None  # each id's local expert, if that is not the id itself

    def local_tokens(self, experts: int) -> int:
        """How many tokens' routes are likely to be those of a rank with so many experts."""
        all_experts = experts if self.expert_map is None else max(len(self.expert_map), experts)
        return fly.cdiv(self.ids.shape[0] * experts, all_experts)


class SortedRoutes(NamedTuple, Generic[AnyTensor]):
    """aiter calls these sorted_token_ids, sorted_weights, sorted_expert_ids and num_valid_ids."""

    entries: AnyTensor
    weights: AnyTensor  # of each entry
    experts: AnyTensor  # of each block
    counts: AnyTensor  # of the entries that were written, and of the tokens


class Sorting(NamedTuple):
    routes: SortedRoutes[torch.Tensor]
    block_size: int


def entry_of(token: fly.Tile | int, choice: fly.Tile | int) -> fly.Tile | int:
    return choice << _CHOICE_SHIFT | token


def token_of(entry: fly.Tile) -> fly.Tile:
    return entry % TOKEN_LIMIT


def choice_of(entry: fly.Tile) -> fly.Tile:
    return entry >> _CHOICE_SHIFT


def token_unless_padding(entry: fly.Tile, topk: int) -> fly.Tile:
    """For padding it is a token that no call has, so that its loads give zeros and its stores are dropped."""
    return fly.where(choice_of(entry.view(fly.u32)) < topk, token_of(entry), TOKEN_LIMIT)


def allocated_rows(tokens: int, topk: int, experts: int, block_size: int) -> int:
    """The length of `moe_sorting`'s results, as in aiter."""
    return tokens * topk + experts * block_size - min(topk, experts)


def most_blocks(routes: int, experts: int, block_size: int) -> int:
    """No routing fills more sorted blocks than this."""
    full_blocks = routes // block_size
    padded_blocks = min(routes, experts)
    return min(routes, full_blocks + padded_blocks)
