"""Writes atomic loads and stores, and tiles that pass between blocks."""

import contextlib

from . import formats
from .accesses import along, mask, operand, ramp

_ATOMIC_TYPES = ("i32", "u32", "i64", "u64", "f32")
_TRIES = 1 << 22  # so that no program can hang a GPU


def _whole(shape):
    return ", ".join(along(shape, axis) for axis in range(len(shape)))


def _some(draft, shape):
    return ", ".join(ramp(draft, shape, axis)[0] for axis in range(len(shape)))


def _manner(draft, order):
    return f", order={order!r}" * draft.chance(0.4) + f", scope={draft.pick(('block', 'system'))!r}" * draft.chance(0.3)


def load_and_store(draft):
    """Atomically and plainly by turns, in the block's own row."""
    shape = draft.shape(draft.pick((1, 1, 2)))
    dtype = draft.dtype(_ATOMIC_TYPES)
    tensor = draft.tensor(dtype, (draft.blocks, *shape), "plain")
    for action in draft.pick(("L", "SL", "sL", "Sl", "LSL", "lSsL")):
        place = f"{tensor}, (block, {_some(draft, shape)})"
        options = f", mask={mask(draft, shape)}" if draft.chance(0.3) else ""
        if action.isupper():
            options += _manner(draft, "acquire" if action == "L" else "release")
        prefix = "atomic_" * action.isupper()
        if action in "Ll":
            draft.let(f"fly.{prefix}load({place}{options})")
        else:
            draft.write(f"fly.{prefix}store({place}, {operand(draft, shape, dtype)}{options})")


def _cooperate(draft):
    """Makes the kernel cooperative, if every block is sure to get here."""
    if draft.enclosing or any(line.strip() == "return" for line in draft.lines):
        return False
    draft.options += ", cooperative=True" * ("cooperative" not in draft.options)
    return True


def _mailboxes(draft):
    shape = draft.shape(draft.pick((1, 2, 2)))
    dtype = draft.dtype([name for name in formats.ALL if formats.bits(name) >= 8])
    return draft.tensor(dtype, (draft.blocks, *shape), "plain"), shape, dtype


def exchange(draft):
    """Each block reads what another has stored before a grid barrier, once or in a loop."""
    if not _cooperate(draft):
        return
    tensor, shape, dtype = _mailboxes(draft)
    tile = draft.let(operand(draft, shape, dtype, whole=True))
    loop = f"for _ in fly.range({draft.pick((3, draft.scalar(2)))}, {draft.stages()})"
    with draft.inside(loop, "staged") if draft.chance(0.5) else contextlib.nullcontext():
        draft.write(f"fly.store({tensor}, (block, {_whole(shape)}), {tile})")
        draft.write("fly.grid_barrier()")
        draft.write(f"{tile} = fly.load({tensor}, ((block + 1) % {draft.blocks}, {_some(draft, shape)}))")
        if draft.enclosing:
            draft.write("fly.grid_barrier()")


def hand_on(draft):
    """Each block waits for a flag from the one before it, and reads what that one has stored."""
    if not _cooperate(draft):
        return
    tensor, shape, dtype = _mailboxes(draft)
    flags = draft.tensor("i32", (draft.blocks,), "small")
    value = operand(draft, shape, dtype)
    with draft.inside(f"for _ in range({_TRIES})", "loop"):
        has_come = f'fly.atomic_load({flags}, block - 1, order="acquire") == 9'
        with draft.inside(f"if block == 0 or {has_come}", "if"):
            draft.write("break", run=False)
    draft.let(f"fly.load({tensor}, (block - 1, {_some(draft, shape)}))")
    draft.write(f"fly.store({tensor}, (block, {_whole(shape)}), {value})")
    draft.write(f'fly.atomic_store({flags}, block, 9, order="release")')
