"""The primitives of the units that run beside the threads, as PTX: `cp.async`, TMA and its barriers, and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir.dialects import llvm, nvvm

from flydsl import dtypes
from flydsl.lowering.binary.expansion import (
    Expansion,
    Expansions,
    Use,
    constant,
    integer,
    offset_by,
    truncated,
)
from flydsl.lowering.nvidia import primitives
from flydsl.lowering.nvidia.inline import BYTE_TYPES, assembly, braced, statement
from flydsl.lowering.target import Target

_WGMMA_TYPES = {**BYTE_TYPES, "f16": "f16", "bf16": "bf16", "f32": "tf32"}


def _shared(pointer: Any, offset: Any) -> Any:
    return llvm.ptrtoint(integer(32), offset_by(pointer, offset))


def _copy(op: Use) -> None:
    size = op.attrs["bytes"]
    cache = "cg" if size == 16 else "ca"
    text = f"cp.async.{cache}.shared.global [$0+{op.attrs['to']}], [$1+{op.attrs['constant']}], {size}"
    places = [_shared(*op.data), op.address(with_constant=False)]
    if op.is_masked:  # it reads this many bytes, and fills the rest with zeros
        assembly(f"{text}, $2;", [*places, llvm.select(op.mask, constant(size), constant(0))])
    else:
        assembly(f"{text};", places)


def tensor_copy(target: Target, op: Use) -> None:
    """On sm_120, a copy that might go to another block of a cluster becomes a call into the driver."""
    tensor_map, ring, start, barriers, barrier, *coordinates = op.operands
    reach = "cta" if op.attrs["blocks"] == 1 and "local_tma" in target.instructions else "cluster"
    name = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::{reach}.global.mbarrier::complete_tx::bytes"
    places = f"[$0], [$1, {braced(3, len(coordinates))}], [$2]"
    if (blocks := op.attrs["blocks"]) > 1:
        name += ".multicast::cluster"
        places += f", {(1 << blocks) - 1}"
    text = f"{name} {places};"
    if op.attrs["cache"] == "stream":
        policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        text = f"{{ {policy} {name}.L2::cache_hint {places}, policy; }}"
    assembly(text, [_shared(ring, start), tensor_map, _shared(barriers, barrier), *coordinates])


def _tensor_prefetch(op: Use) -> None:
    rank = len(op.operands) - 1
    assembly(f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global.tile [$0, {braced(1, rank)}];", op.operands)


def _tensor_store(op: Use) -> None:
    tensor_map, pointer, start, *coordinates = op.operands
    name = f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.bulk_group"
    assembly(f"{name} [$0, {braced(2, len(coordinates))}], [$1];", [tensor_map, _shared(pointer, start), *coordinates])


def _bulk_prefetch(op: Use) -> None:
    """The address and the size must be multiples of 16."""
    rounding = ".reg .b64 start; .reg .b32 size; and.b64 start, $0, -16; and.b32 size, $1, -16;"
    assembly(f"{{ {rounding} cp.async.bulk.prefetch.L2.global [start], size; }}", [op.address(), op.operands[2]])


def _bulk_wait(op: Use) -> None:
    assembly(f"cp.async.bulk.wait_group{'.read' if op.attrs['reads_only'] else ''} {op.attrs['pending']};")


def _cluster_barrier(op: Use) -> None:
    """The first has only the barriers' initialisation to order, for which there is a cheaper fence."""
    arrive = "barrier.cluster.arrive;"
    if op.attrs["is_first"]:
        arrive = "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;"
    assembly(f"{arrive} barrier.cluster.wait;")


def _on_barrier(text: str) -> Expansion:
    return lambda op: assembly(text.format(**op.attrs), [_shared(*op.operands[:2]), *op.operands[2:]])


def _halves(descriptor: Any) -> list[Any]:
    return [truncated(part, 32) for part in (descriptor, llvm.lshr(descriptor, constant(32, 64)))]


def _wgmma(op: Use, a: Sequence[Any], b: Any, sums: Sequence[Any]) -> list[Any]:
    """Descriptors are put together here, as ptxas 12.9 can lose the high half of one that a 64-bit addition makes."""
    count = len(op.types)
    dtype = dtypes.BY_NAME[op.attrs["a"]]
    inputs = _halves(b)
    setup = f".reg .b64 a, b; mov.b64 b, {braced(count, 2)};"
    if len(a) == 1:
        inputs += _halves(a[0])
        setup += f" mov.b64 a, {braced(count + 2, 2)};"
        a_text = "a"
        transposes = [op.attrs["a_transposed"], op.attrs["b_transposed"]]
    else:
        inputs += a
        a_text = braced(count + 2, len(a))
        transposes = [op.attrs["b_transposed"]]
    adds_to_sums = 1 if sums else 0
    signs = [1, 1] if dtype.is_float else []
    operands = [braced(0, count), a_text, "b", adds_to_sums, *signs, *(transposes if dtype.bits == 16 else [])]
    types = ".".join(["f32" if dtype.is_float else "s32", *(_WGMMA_TYPES[op.attrs[side]] for side in "ab")])
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{256 // dtype.bits}.{types}"
    return assembly(f"{{ {setup} {name} {', '.join(map(str, operands))}; }}", inputs, op.types, initial=sums)


EXPANSIONS: Expansions = {
    primitives.COPY: _copy,
    primitives.COPY_COMMIT: statement("cp.async.commit_group;"),
    primitives.COPY_WAIT: statement("cp.async.wait_group {pending};"),
    primitives.TENSOR_PREFETCH: _tensor_prefetch,
    primitives.TENSOR_STORE: _tensor_store,
    primitives.BULK_PREFETCH: _bulk_prefetch,
    primitives.BULK_COMMIT: statement("cp.async.bulk.commit_group;"),
    primitives.BULK_WAIT: _bulk_wait,
    primitives.MBARRIER_ARRIVE: _on_barrier("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];"),
    primitives.MBARRIER_ARRIVE_AT: _on_barrier(
        "{{ .reg .b32 there; @$1 mapa.shared::cluster.u32 there, $0, $2; "
        "@$1 mbarrier.arrive.shared::cluster.b64 _, [there]; }}"
    ),
    primitives.CLUSTER_BARRIER: _cluster_barrier,
    primitives.PREFETCH_MAP: lambda op: assembly("prefetch.tensormap [$0];", op.operands),
    primitives.MBARRIER_INIT: _on_barrier("mbarrier.init.shared::cta.b64 [$0], {count};"),
    primitives.MBARRIER_INVALIDATE: _on_barrier("mbarrier.inval.shared::cta.b64 [$0];"),
    primitives.MBARRIER_EXPECT: _on_barrier("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
    primitives.MBARRIER_WAIT: _on_barrier(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra again; }}"
    ),
    primitives.FENCE_PROXY: statement("fence.proxy.async.shared::cta;"),
    primitives.SHARED_ADDRESS: lambda op: llvm.ptrtoint(integer(32), op.operands[0]),
    primitives.PIN: lambda op: assembly("", [], op.types, initial=op.operands),
    primitives.WGMMA: lambda op: _wgmma(op, op.operands[:1], op.operands[1], op.operands[2:]),
    primitives.WGMMA_REGISTERS: lambda op: _wgmma(op, op.operands[:4], op.operands[4], op.operands[5:]),
    primitives.WGMMA_FENCE: lambda op: nvvm.wgmma_fence_aligned(),
    primitives.WGMMA_COMMIT: lambda op: nvvm.wgmma_commit_group_sync_aligned(),
    primitives.WGMMA_WAIT: lambda op: nvvm.wgmma_wait_group_sync_aligned(op.attrs["pending"]),
}
