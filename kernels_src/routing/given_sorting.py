"""Checks that a sorting which the caller made belongs to the call that it is given to.

Its contents are on the device, and the host must not wait for them. So the operators that sort leave a note of their
sizes. A copy has lost the note: then its lengths are checked, and a kernel finds what they cannot show.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

import flydsl as fly
from flydsl.kernels.routing.routes import (
    MAX_BLOCK_SIZE,
    MAX_EXPERTS,
    SortedRoutes,
    allocated_rows,
    choice_of,
    most_blocks,
)

_CHECKED_ROWS = 1024  # by one block
_SPOILED_COLUMNS = 1024  # at once


class SortSizes(NamedTuple):
    tokens: int
    topk: int
    block_size: int


@fly.on_every_call
def note_sizes(sorted_token_ids: torch.Tensor, sizes: SortSizes) -> None:
    """The note is on the storage, which views share and `torch.save` writes without it."""
    vars(sorted_token_ids.untyped_storage())["sort_sizes"] = sizes


def check_form(sorting: Sequence[torch.Tensor], block_size: int | None, tokens: int) -> None:
    """What can be checked while `torch.compile` traces the call."""
    if not isinstance(sorting, (tuple, list)) or len(sorting) not in (4, 5):
        raise TypeError("sorting must be what moe_sorting returns, or its first four tensors")
    if not isinstance(block_size, int) or not 0 < block_size <= MAX_BLOCK_SIZE:
        raise ValueError(
            f"sorting needs the block_size, up to {MAX_BLOCK_SIZE}, that it was made with, got {block_size}"
        )
    if not all(isinstance(each, torch.Tensor) for each in sorting[:4]):
        raise TypeError("sorting must hold tensors")
    moe_buf = sorting[4] if len(sorting) == 5 else None
    if isinstance(moe_buf, torch.Tensor) and moe_buf.numel() and moe_buf.shape[0] != tokens:
        raise ValueError(f"sorting was made for {moe_buf.shape[0]} tokens, as its moe_buf shows, but x has {tokens}")
    entries, _, block_experts, _ = sorting[:4]
    rows = entries.numel()
    blocks = block_experts.numel()
    if blocks != fly.cdiv(rows, block_size):
        raise ValueError(f"sorting has {rows} rows in {blocks} blocks, so its block_size is not {block_size}")


@fly.on_every_call
def check_sizes(sorted_token_ids: torch.Tensor, call: SortSizes, experts: int) -> None:
    rows = len(sorted_token_ids)
    if rows < call.tokens * call.topk:
        raise ValueError(f"sorting has {rows} rows, too few for {call.tokens} tokens of {call.topk} routes each")
    made: SortSizes | None = vars(sorted_token_ids.untyped_storage()).get("sort_sizes")
    if made is None:
        _check_length(rows, call, experts)
    elif made.block_size != call.block_size:
        raise ValueError(f"sorting was made with block_size={made.block_size}, but the call says {call.block_size}")
    elif made.tokens != call.tokens:
        raise ValueError(f"sorting was made for {made.tokens} tokens, but x has {call.tokens}")
    elif made.topk > call.topk:
        raise ValueError(f"sorting was made for {made.topk} routes of each token, but topk_ids has {call.topk}")


def _check_length(rows: int, call: SortSizes, experts: int) -> None:
    """Whether either operator that sorts could have made so many rows for this call.

    With an `expert_mask`, `moe_sorting` counted more experts than the call has, and has a block of rows for each. So
    only what its length has beyond whole blocks can be compared.
    """
    tokens, topk, block_size = call
    blocks, spare = divmod(rows, block_size)
    fits_route_sort = not spare and blocks >= most_blocks(tokens * topk, experts, block_size)
    lengths = (allocated_rows(tokens, topk, count, block_size) for count in (experts, MAX_EXPERTS))
    fits_sorting = any(length % block_size == spare for length in lengths)
    if not fits_route_sort and not fits_sorting:
        raise ValueError(
            f"sorting has {rows} rows, so it was not made for {tokens} tokens of {topk} routes each "
            f"with block_size={block_size}"
        )


@fly.kernel(threads=256, dependent_launch=True)
def spoil_mismatch(
    entries: fly.Tensor, weights: fly.Tensor, counts: fly.Tensor, out: fly.Tensor, topk: int, block_size: int
) -> None:
    tokens, width = out.shape
    rows = fly.block_id(0) * _CHECKED_ROWS + fly.arange(_CHECKED_ROWS)
    end = counts[0]
    choices = choice_of(entries[rows].view(fly.u32)).to(fly.i32)
    is_route = (rows < end) & (weights[rows] != 0)
    has_more_choices = fly.sum(is_route & (choices >= topk)) > 0
    has_more_blocks = end > tokens * topk * block_size
    has_other_blocks = end % block_size != 0
    if has_more_choices or has_more_blocks or has_other_blocks:
        for token in range(tokens):
            for start in range(0, width, _SPOILED_COLUMNS):
                out[token, start + fly.arange(_SPOILED_COLUMNS)] = math.nan


def spoil_if_mismatched(routes: SortedRoutes[torch.Tensor], call: SortSizes, out: torch.Tensor) -> None:
    """Fills `out` with NaN if the experts' kernels, given the call's sizes, have left out some of the routes."""
    blocks = fly.cdiv(routes.entries.shape[0], _CHECKED_ROWS)
    spoil_mismatch[blocks](routes.entries, routes.weights, routes.counts, out, call.topk, call.block_size)
