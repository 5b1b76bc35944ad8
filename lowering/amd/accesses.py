"""The expansions of loads, stores and barriers.

A *buffer* instruction takes a base, a size and an offset in scalar registers, and a 32-bit offset in each lane. Beyond
that size it reads zeros and writes nothing, so a masked lane needs only such an offset, and no branch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import llvm, rocdl

from flydsl.lowering.amd.invariants import Invariants
from flydsl.lowering.binary import expansion
from flydsl.lowering.binary.expansion import (
    Use,
    as_word,
    constant,
    elements,
    integer,
    offset_by,
    parse,
    vector,
)

SCOPES = {"block": "workgroup", "device": "agent", "system": None}

_FOR_SHARED = 0xC07F  # s_waitcnt lgkmcnt(0)
_FOR_EVERYTHING = 0x0070  # s_waitcnt vmcnt(0) lgkmcnt(0)
_FOR_LOADS = 0x0F70  # s_waitcnt vmcnt(0)

_BUFFER_BYTES = 1 << 31  # no bounded access reaches this far
_RAW_BUFFER = 0x27000  # the descriptor's last word: 32-bit data, with no stride and no swizzle
_MAX_IMMEDIATE = 4095
_CACHE_BITS = {"default": 0, "stream": 2, "l2": 16}  # nt, and sc1


def load(op: Use) -> list[Any]:
    """`early` asks for nothing here, as no kernel starts before the previous one has ended."""
    if op.is_shared:
        return expansion.where_enabled(op, lambda op: expansion.plain_load(op, **_apart_from_copies()))
    if op.attrs["cache"] == "l2":
        return expansion.where_enabled(op, _load_past_l1)
    if op.attrs["fixed"] and op.attrs["cache"] == "default":  # so a scalar load, which queues behind no vector
        return expansion.where_enabled(op, lambda op: expansion.plain_load(op, invariant=True))
    return _buffer_load(op) if op.data or (op.is_masked and op.attrs["bounded"]) else expansion.load(op)


def _load_past_l1(op: Use) -> list[Any]:
    """LLVM sets `sc1` on an atomic load of the device's scope, and has none wider than 8 bytes."""
    size = min(op.attrs["bytes"], 8)
    options = {"alignment": size, "ordering": llvm.AtomicOrdering.monotonic, "syncscope": SCOPES["device"]}
    words = []
    for start in range(0, op.attrs["bytes"], size):
        data = llvm.load(integer(8 * size), offset_by(op.address(), constant(start)), **options)
        words += elements(vector([data], "vector<2xi32>")) if size == 8 else [as_word(data)]
    return words


def _buffer_load(op: Use) -> list[Any]:
    size = op.attrs["bytes"]
    kind = parse(f"vector<{size // 4}xi32>") if size > 4 else integer(8 * size)
    cache = constant(_CACHE_BITS[op.attrs["cache"]])
    data = rocdl.raw_ptr_buffer_load(kind, *_buffer_address(op), _common(op.data), cache)
    return elements(data) if size > 4 else [as_word(data)]


def store(op: Use) -> list[Any]:
    if op.is_shared:
        return expansion.store(op, **_apart_from_copies())
    if not (op.is_masked and op.attrs["bounded"]):
        return expansion.store(op)
    data = expansion.stored_value(op)
    cache = constant(_CACHE_BITS["stream"] if op.attrs["cache"] == "stream" else 0)
    rocdl.raw_ptr_buffer_store(data, *_buffer_address(op), constant(0), cache)
    return []


def load_to_shared(op: Use) -> None:
    """The instruction would add an immediate offset to both addresses, so it gets none."""
    ring, start, *common = op.data
    to = offset_by(offset_by(ring, start), constant(op.attrs["to"]))
    size = constant(op.attrs["bytes"])
    descriptor, offset = _buffer_address(op, most_immediate=0)
    cache = constant(_CACHE_BITS[op.attrs["cache"]])
    rocdl.raw_ptr_buffer_load_lds(
        descriptor, to, size, offset, _common(common), constant(0), cache, alias_scopes=_scope("copies")
    )


def read_transposed(op: Use) -> list[Any]:
    halves = rocdl.ds_read_tr16_b64(parse("vector<4xi16>"), op.address(), **_apart_from_copies())
    return elements(vector([halves], "vector<2xi32>"))


def _buffer_address(op: Use, most_immediate: int = _MAX_IMMEDIATE) -> tuple[Any, Any]:
    """The descriptor and the lane's offset.

    Each condition of the mask goes where it costs least. One that the whole wave shares empties the buffer. One that a
    loop does not change is applied before the loop, if the offset is known there. Neighbours that have the same mask
    and differ by a constant have the same offset, and the instruction adds the constant.
    """
    loop = Invariants(op.operation)
    conditions = loop.conditions(op.mask)
    of_wave = [each for each in conditions if getattr(each.owner, "name", "") == "rocdl.readfirstlane"]
    of_lane = [each for each in conditions if each not in of_wave]
    fixed = [each for each in of_lane if loop.has(each) and loop.has(op.operands[1])]
    changing = [each for each in of_lane if each not in fixed]

    immediate = 0 if op.attrs["signed"] else op.attrs["constant"] & most_immediate
    offset = llvm.add(op.operands[1], constant(op.attrs["constant"] - immediate), 0)
    # LLVM would merge these two choices if they had the same alternative.
    offset = _if_all(fixed, offset, constant(_BUFFER_BYTES + _MAX_IMMEDIATE + 1))
    offset = _if_all(changing, offset, constant(_BUFFER_BYTES))
    descriptor = _descriptor(op.operands[0], [each.owner.operands[0] for each in of_wave])
    return descriptor, llvm.add(offset, constant(immediate), 0)


def _if_all(conditions: Sequence[Any], value: Any, otherwise: Any) -> Any:
    return llvm.select(functools.reduce(llvm.and_, conditions), value, otherwise) if conditions else value


def _descriptor(base: Any, conditions: Sequence[Any]) -> Any:
    """LLVM might not see that all lanes have the same size, or the same pointer if that is chosen at run time."""
    size = _if_all(conditions, constant(_BUFFER_BYTES), constant(0))
    size = llvm.zext(integer(64), rocdl.readfirstlane(size.type, size))
    if not isinstance(base.owner, ir.Block):
        base = rocdl.readfirstlane(base.type, base)
    return rocdl.make_buffer_rsrc(parse("!llvm.ptr<8>"), base, constant(0, 16), size, constant(_RAW_BUFFER))


def _common(offsets: Sequence[Any]) -> Any:
    """The scalar offset. It cannot bring a masked lane back into the buffer, as the check comes before it is added."""
    return rocdl.readfirstlane(integer(32), *offsets) if offsets else constant(0)


def shared(op: Use) -> Any:
    """A kernel has no other LDS than the launch gives it, which so starts at 0. LLVM would add a symbol's address."""
    return llvm.inttoptr(op.types[0], constant(op.attrs["offset"]))


def _scope(name: str) -> Any:
    return ir.Attribute.parse(f'[#llvm.alias_scope<id = "{name}", domain = <id = "shared memory">>]')


def _apart_from_copies() -> dict[str, Any]:
    """A ring waits for its own copies. Without this, LLVM would wait for all of them at each access to LDS."""
    return {"alias_scopes": _scope("threads"), "noalias_scopes": _scope("copies")}


def wait_for_loads(op: Use) -> None:
    """The counter's six bits lie in two fields."""
    high, low = divmod(op.attrs["pending"], 16)
    _wait(_FOR_LOADS | high << 14 | low)


def _wait(counters: int) -> None:
    """LLVM 22 drops a fence's own wait at the head of a loop, if the first iteration has no need of it. This stays."""
    rocdl.s_waitcnt(counters)


def barrier(op: Use) -> None:
    """A block's waves share a first-level cache, so only LDS needs a wait, and the fences only hold LLVM back.

    At the block's scope, they would also wait for every copy that is under way.
    """
    llvm.fence(llvm.AtomicOrdering.release, syncscope="wavefront")
    _wait(_FOR_SHARED)
    rocdl.s_barrier()
    llvm.fence(llvm.AtomicOrdering.acquire, syncscope="wavefront")


def fence(op: Use) -> None:
    """A barrier follows, and the other waves then count on this one's write-back or invalidation being complete."""
    if op.attrs["scope"] == "block":  # the barrier does all that this scope needs
        return
    if op.attrs["order"] == "acquire":
        _wait(_FOR_EVERYTHING)
    llvm.fence(getattr(llvm.AtomicOrdering, op.attrs["order"]), syncscope=SCOPES[op.attrs["scope"]])
    _wait(_FOR_EVERYTHING)
