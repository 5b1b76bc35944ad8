"""The primitives of the units that run beside the threads, as PTX: `cp.async`, TMA and its barriers, and `wgmma`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir.dialects import llvm

from flydsl.lowering.binary.expansion import Expansion, Primitive, constant, integer, intrinsic, is_true, offset_by
from flydsl.lowering.nvidia.inline import assembly

_LETTERS = {"i1": "b", "i32": "r", "i64": "l", "f32": "f"}
_TYPES = {"f8e4m3fn": "e4m3", "f8e5m2": "e5m2"}


def _letters(values: Sequence[Any]) -> list[str]:
    return [_LETTERS.get(str(value.type), "l") for value in values]


def _statement(text: str, *operands: Any) -> None:
    assembly(text, ",".join(_letters(operands)), operands, [], memory=True)


def _shared(pointer: Any, offset: Any) -> Any:
    return llvm.ptrtoint(integer(32), offset_by(pointer, offset))


def _numbers(first: int, count: int) -> str:
    return f"{{{', '.join(f'${first + index}' for index in range(count))}}}"


def _copy(op: Primitive) -> None:
    size, mask, skip = op.attrs["bytes"], op.operands[2], op.attrs["constant"]
    op.attrs["constant"] = 0
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0+{op.attrs['to']}], [$1+{skip}], {size}"
    places = _shared(*op.operands[3:]), op.address()
    if is_true(mask):
        _statement(f"{text};", *places)
    else:
        _statement(f"{text}, $2;", *places, llvm.select(mask, constant(size), constant(0)))


def _tensor_copy(op: Primitive) -> None:
    layout, ring, slot, barriers, barrier, *coordinates = op.operands
    name = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    places = f"[$0], [$1, {_numbers(3, len(coordinates))}], [$2]"
    text = f"{name} {places};"
    if op.attrs["cache"] == "stream":
        policy = ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        text = f"{{ {policy} {name}.L2::cache_hint {places}, policy; }}"
    _statement(text, _shared(ring, slot), layout, _shared(barriers, barrier), *coordinates)


def _tensor_prefetch(op: Primitive) -> None:
    rank = len(op.operands) - 1
    _statement(f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global.tile [$0, {_numbers(1, rank)}];", *op.operands)


def _barrier(text: str) -> Expansion:
    return lambda op: _statement(text.format(**op.attrs), _shared(*op.operands[:2]), *op.operands[2:])


def _pin(op: Primitive) -> list[Any]:
    count = len(op.operands)
    constraints = [*(f"={letter}" for letter in _letters(op.operands)), *map(str, range(count))]
    return assembly("", ",".join(constraints), op.operands, op.types, memory=True)


def _halves(descriptor: Any) -> list[Any]:
    return [llvm.trunc(integer(32), part, 0) for part in (descriptor, llvm.lshr(descriptor, constant(32, 64)))]


def _wgmma(op: Primitive) -> list[Any]:
    """Descriptors are put together here, as ptxas 12.9 can lose the high half of one that a 64-bit addition makes."""
    attrs, count = op.attrs, len(op.types)
    (*a, b), sums = op.operands[: attrs["a_registers"] + 1], op.operands[attrs["a_registers"] + 1 :]
    is_fp8, in_registers = attrs["a"] in _TYPES, attrs["a_registers"] > 1
    inputs = [*_halves(b), *(a if in_registers else _halves(a[0]))]
    setup = f".reg .b64 a, b; mov.b64 b, {_numbers(count, 2)};"
    setup += "" if in_registers else f" mov.b64 a, {_numbers(count + 2, 2)};"
    types = ".".join(_TYPES.get(attrs[side], attrs[side]) for side in "ab")
    transposed = [] if is_fp8 else [attrs[f"{side}_transposed"] for side in ("b" if in_registers else "ab")]
    operands = [_numbers(0, count), _numbers(count + 2, 4) if in_registers else "a", "b", int(bool(sums)), 1, 1]
    name = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{32 if is_fp8 else 16}.f32.{types}"
    text = f"{{ {setup} {name} {', '.join(map(str, operands + transposed))}; }}"
    constraints = ["=f"] * count + _letters(inputs) + [str(index) for index in range(len(sums))]
    return assembly(text, ",".join(constraints), [*inputs, *sums], op.types, memory=True)


EXPANSIONS: dict[str, Expansion] = {
    "nv.copy": _copy,
    "nv.copy.commit": lambda op: _statement("cp.async.commit_group;"),
    "nv.copy.wait": lambda op: _statement(f"cp.async.wait_group {op.attrs['pending']};"),
    "nv.tensor_copy": _tensor_copy,
    "nv.tensor_prefetch": _tensor_prefetch,
    "nv.prefetch_map": lambda op: _statement("prefetch.tensormap [$0];", *op.operands),
    "nv.mbarrier.init": _barrier("mbarrier.init.shared::cta.b64 [$0], {count};"),
    "nv.mbarrier.invalidate": _barrier("mbarrier.inval.shared::cta.b64 [$0];"),
    "nv.mbarrier.expect": _barrier("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
    "nv.mbarrier.wait": _barrier(
        "{{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; @!done bra again; }}"
    ),
    "nv.fence.proxy": lambda op: _statement("fence.proxy.async.shared::cta;"),
    "nv.shared_address": lambda op: llvm.ptrtoint(integer(32), op.operands[0]),
    "nv.pin": _pin,
    "nv.wgmma": _wgmma,
    "nv.wgmma.fence": lambda op: intrinsic("llvm.nvvm.wgmma.fence.sync.aligned"),
    "nv.wgmma.commit": lambda op: intrinsic("llvm.nvvm.wgmma.commit_group.sync.aligned"),
    "nv.wgmma.wait": lambda op: intrinsic(
        "llvm.nvvm.wgmma.wait_group.sync.aligned", [constant(op.attrs["pending"], 64)]
    ),
}
