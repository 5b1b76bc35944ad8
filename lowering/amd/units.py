"""AMD's side of `emit.transfers.units`."""

from __future__ import annotations

from flydsl.lowering.amd import primitives
from flydsl.lowering.emit.transfers.memory import Address
from flydsl.lowering.emit.transfers.units import DirectLoad
from flydsl.lowering.thread.builder import Builder, Reg

_MOST_PENDING = 63  # that `vmcnt` counts


class LoadsToLds:
    name = "loads straight to LDS"
    sizes = (16, 4)

    def load(self, builder: Builder, load: DirectLoad, site: int) -> None:
        operands = load.source.operands(load.mask, *load.destination.operands(), *load.source.common)
        attributes = load.source.attributes(load.bytes, site)
        builder.create(primitives.LOAD_TO_LDS, operands, to=load.destination.constant, cache=load.cache, **attributes)

    def wait(self, builder: Builder, pending: int) -> None:
        builder.create(primitives.WAIT_FOR_LOADS, pending=min(pending, _MOST_PENDING))


def read_transposed(builder: Builder, address: Address, site: int) -> list[Reg]:
    return builder.effect(primitives.READ_TRANSPOSED, address.operands(), ["i32"] * 2, **address.attributes(8, site))
