"""How many blocks of a kernel a multiprocessor holds at once."""

from __future__ import annotations

from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.target import Target

_SIMD_REGISTERS = 512  # for each lane, on every target
_REGISTER_STEP = 8
_FEW_REGISTERS = 16
_FEW_BLOCKS = 2


def blocks_within_reach(target: Target, threads: int, shared_bytes: int, registers: int) -> int | None:
    """One more block than fits, if few fit and a few registers fewer would let it."""
    fitting = blocks_per_sm(target, threads, shared_bytes, registers)
    could_fit = blocks_per_sm(target, threads, shared_bytes, max(registers - _FEW_REGISTERS, 1))
    return fitting + 1 if fitting < could_fit and fitting <= _FEW_BLOCKS else None


def blocks_per_sm(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    capacity = target.capacity
    waves_by_registers = _SIMD_REGISTERS // next_multiple(max(registers, 1), _REGISTER_STEP) * target.simds
    by_waves = min(capacity.waves, waves_by_registers) // (threads // target.wave)
    shared = next_multiple(max(shared_bytes + capacity.reserved_bytes, 1), capacity.shared_step)
    by_shared = (target.shared_bytes + capacity.reserved_bytes) // shared
    return min(capacity.blocks, by_waves, by_shared)
