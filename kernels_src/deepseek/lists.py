"""The rows that a token attends to: a list of slots in the window's cache, and maybe one in a second cache.

The kernels see the lists as joined, the window's first, with each padded to whole *chunks* of rows. So a chunk lies in
one list, and an *entry* is a place in the joined lists.

The op's signature ties the indices and lengths to the tokens from which the grid is made, so a token goes unchecked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

import flydsl as fly

T = TypeVar("T")


class RowList(NamedTuple):
    """On the host, for all the tokens."""

    cache: torch.Tensor  # [blocks, B, 584]
    indices: torch.Tensor  # [tokens, width]
    lengths: torch.Tensor  # [tokens]


class _TokenList(NamedTuple):
    cache: fly.Tensor
    block_size: int
    indices: fly.Tensor
    length: fly.Tile
    start: Any  # its first entry


class JoinedLists(NamedTuple):
    """In a kernel, for one token."""

    token: fly.Tile
    lists: list[_TokenList]

    def end(self) -> fly.Tile:
        """No entry from here on counts."""
        last = self.lists[-1]
        end: fly.Tile = last.start + last.length
        return end

    def slots_at(self, entries: fly.Tile) -> list[fly.Tile]:
        """Each list's slots at these entries, stale or not: the loads need not wait for the lengths."""
        positions = [entries - each.start for each in self.lists]
        slots = []
        for each, position in zip(self.lists, positions):
            is_listed = position < each.indices.shape[1].to(fly.u32)  # unsigned, so it tests both ends
            slots.append(fly.load(each.indices, (self.token, position), mask=is_listed, check=False))
        return slots

    @fly.func
    def read_chunk(
        self, read: Callable[[fly.Tensor, int, fly.Tile], T], first: fly.Tile, rows: fly.Tile, slots: list[fly.Tile]
    ) -> T:
        """Calls `read(cache, block_size, slots)` for the entries `first + rows`, in the list that they lie in.

        `slots` is what `slots_at` gave for them. One that is past the token's length becomes -1.
        """

        def from_list(index: int) -> T:
            each = self.lists[index]
            counts = first + rows - each.start < each.length
            return read(each.cache, each.block_size, fly.where(counts, slots[index], -1))

        is_in_window = len(self.lists) == 1 or first < self.lists[1].start
        return from_list(0) if is_in_window else from_list(1)


def join_lists(
    token: fly.Tile, tensors: Sequence[tuple[Any, Any, Any]], block_sizes: Sequence[int], chunk_rows: int
) -> JoinedLists:
    """`tensors` are each list's cache, indices and lengths. Only the lists that are present have `block_sizes`."""
    lists = []
    start = 0
    for (cache, indices, lengths), block_size in zip(tensors, block_sizes):
        width = indices.shape[1].to(fly.u32)
        stated = fly.load(lengths, token, check=False)
        length = fly.minimum(fly.maximum(stated, 0).to(fly.u32), width)
        lists.append(_TokenList(cache, block_size, indices, length, start))
        start += (width + (chunk_rows - 1)) // chunk_rows * chunk_rows
    return JoinedLists(token, lists)
