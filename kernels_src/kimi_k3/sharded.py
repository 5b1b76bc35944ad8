"""A module that holds one rank's share of some of a checkpoint's tensors, arranged as its kernels read them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from flydsl.kernels.kimi_k3.checkpoint import Shapes as Shapes, refuse


class Sharded(torch.nn.Module):
    """`load_state_dict` takes what `state_dict` returned, or the checkpoint's tensors, together or not at all."""

    shard: torch.Tensor  # saved with the weights, as another rank's have the same shapes

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | str | None) -> None:
        super().__init__()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that this rank belongs to, got {group!r}")
        self.group = group
        self.rank = 0 if group is None else group.rank()
        self.ranks = 1 if group is None else group.size()
        self.register_buffer("shard", torch.tensor([self.rank, self.ranks], device=device))

    def _add_zeros(self, name: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> None:
        self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=self.shard.device))

    def _summed(self, part: torch.Tensor) -> torch.Tensor:
        """Over the ranks, in place."""
        if self.ranks > 1:
            dist.all_reduce(part, group=self.group)
        return part

    def _needed_shapes(self) -> Shapes:
        """Of the checkpoint's tensors that this rank reads, by name."""
        raise NotImplementedError

    def _known_shapes(self) -> Shapes:
        """Of those that any rank reads."""
        return self._needed_shapes()

    def _buffers_from(self, given: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to` moves the weights but keeps their types: a rounded router bias would pick other experts."""

        def in_its_own_type(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(in_its_own_type, recurse)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        """What it leaves in `state` goes on to its children."""
        missing, _, errors = reports
        given = {name: state.pop(prefix + name) for name in self._known_shapes() if prefix + name in state}
        saved = state.get(f"{prefix}shard")
        needed = self._needed_shapes()
        if given:
            missing += [prefix + name for name in needed if name not in given]
            if refusal := refuse(given, needed):
                errors.append(prefix + refusal)
                return
            device = next(iter(given.values())).device if self.shard.is_meta else self.shard.device
            buffers = self._buffers_from(given, device)
            buffers["shard"] = torch.tensor([self.rank, self.ranks], device=device)
            state = state | {prefix + name: tensor for name, tensor in buffers.items()}
        elif saved is not None and saved.tolist() != [self.rank, self.ranks]:
            rank, ranks = saved.tolist()
            errors.append(f"rank {self.rank} of {self.ranks} cannot load the state of rank {rank} of {ranks}")
            return
        elif not any(prefix + name in state for name in self._buffers):
            missing += [prefix + name for name in needed]
            return
        super()._load_from_state_dict(state, prefix, metadata, strict, *reports)
