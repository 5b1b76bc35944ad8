"""Writes accesses to the members of a tuple of tensors, each with sizes, strides and an alignment of its own."""

import math

from . import formats
from .accesses import counter, operand, ramp
from .data import for_numpy


def _new_tuple(draft, dtype, sizes, fill, leading=()):
    """An argument whose members have about these sizes."""
    tidy = draft.pick((0.5, 1))
    members = []
    for _ in range(draft.between(1, 5)):
        own = [max(1, size + draft.pick((0, 0, 0, -1, 3, -size // 3, -size % 16))) for size in sizes]
        member = draft.tensor(dtype, (*leading, *own), fill, tidy)
        members.append(draft.arguments.pop(member))
    name = draft.fresh("xs")
    draft.arguments[name] = members
    draft.names[name] = for_numpy(members)
    return name


def _member(draft, name):
    """Mostly by a run-time index, which may be out of range."""
    count = len(draft.names[name])
    if draft.chance(0.2):
        return f"{name}[{draft.between(-count, count - 1)}]"
    return f"{name}[{counter(draft)}{draft.pick(('', f' % {count}'))}]"


def _ramps(draft, shape):
    """The indices of a tile, and sizes that about hold them."""
    texts, sizes = zip(*(ramp(draft, shape, axis) for axis in range(len(shape))))
    return _ramps(draft, shape) if math.prod(sizes) > 1 << 15 else (", ".join(texts), sizes)


def _shape(draft):
    return draft.shape(draft.pick((1, 1, 2)))


def load(draft):
    indices, sizes = _ramps(draft, _shape(draft))
    dtype = draft.dtype()
    member = _member(draft, _new_tuple(draft, dtype, sizes, draft.pick(("plain", "wild"))))
    other = ", other=1" * (dtype != "bool" and draft.chance(0.3))
    draft.let(f"fly.load({member}, ({indices},){other})")


def store(draft):
    shape = _shape(draft)
    indices, sizes = _ramps(draft, shape)
    dtype = draft.dtype([name for name in formats.ALL if formats.bits(name) >= 8])
    member = _member(draft, _new_tuple(draft, dtype, sizes, "poison", [draft.blocks]))
    draft.write(f"fly.store({member}, (block, {indices}), {operand(draft, shape, dtype)})")


def use_scratch(draft):
    """Writes through one index and reads through another, which may choose the same member."""
    shape = _shape(draft)
    dtype = draft.dtype(("i32", "u32", "i64"))
    name = _new_tuple(draft, dtype, shape, "plain", [draft.blocks])
    for action in draft.pick(("sl", "lsl", "al", "sal")):
        place = f"{_member(draft, name)}, (block, {_ramps(draft, shape)[0]})"
        if action == "l":
            draft.let(f"fly.load({place})")
        elif action == "a":
            draft.let(f"fly.atomic_add({place}, {operand(draft, shape, dtype)})")
        else:
            draft.write(f"fly.store({place}, {operand(draft, shape, dtype)})")
