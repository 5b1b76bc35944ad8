"""How many blocks of a kernel a multiprocessor holds at once."""

from __future__ import annotations

from flydsl.lowering.sizes import next_multiple
from flydsl.lowering.target import REGISTER_STEP, SIMD_REGISTERS, Target


def blocks_per_sm(target: Target, threads: int, shared_bytes: int, registers: int) -> int:
    capacity = target.capacity
    waves_by_registers = SIMD_REGISTERS // next_multiple(max(registers, 1), REGISTER_STEP) * target.simds
    by_waves = min(capacity.waves, waves_by_registers) // (threads // target.wave)
    shared = next_multiple(max(shared_bytes + capacity.reserved_bytes, 1), capacity.shared_step)
    by_shared = (target.shared_bytes + capacity.reserved_bytes) // shared
    return min(capacity.blocks, by_waves, by_shared)
