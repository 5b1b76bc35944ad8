"""Signals between a kernel and the next, on targets where the two may run at once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

from flydsl.lowering.emit.builder import Reg
from flydsl.lowering.emit.context import Context, Fragment

_MAX_POLLS = 64  # after which a wave waits for the whole kernel, so that no value and no mistake can make it hang


def signal(context: Context, name: str) -> None:
    if "dependent_launch" not in context.target.features:
        return
    if name == "publish":
        context.builder.create("fly.fence", scope="device")
        context.builder.create("gpu.barrier")
    else:
        context.builder.create("fly.release_dependents")


def _is_reserved(word: Reg, bits: int) -> Reg:
    """Whether an element in this word may have all its bits set."""
    if bits > 16:
        return word.compare("eq", -1)
    return (~word - 0x00010001 & word & 0x80008000).compare("ne", 0)


def poll(context: Context, blank: Fragment, load: Callable[[], Fragment]) -> Fragment:
    """Each wave loads its part of a tile again until none of it is reserved."""
    builder, scalars, dtype, count = context.builder, context.scalars, blank.dtype, blank.elements.size
    initial = [builder.constant(0), *[builder.constant(-1)] * -(-count * dtype.bits // 32)]
    types = ["i32"] * len(initial)
    context.note("polls until the previous kernel has stored these elements")
    loop = builder.create("scf.while", initial, types, regions=2)
    with builder.region(loop, 0, types) as (polls, *words):
        reserved = functools.reduce(operator.or_, (_is_reserved(word, dtype.bits) for word in words))
        votes = builder.pure("fly.ballot", [reserved], f"i{context.wave}")
        builder.create("scf.condition", [votes.compare("ne", 0) & polls.compare("ule", _MAX_POLLS), polls, *words])
    with builder.region(loop, 1, types) as (polls, *_):
        builder.branch(polls.compare("eq", _MAX_POLLS), [], lambda: builder.effect("fly.wait_for_producer"))
        builder.create("scf.yield", [polls + 1, *scalars.pack(load().in_packing_order(), dtype)])
    return blank.refilled(scalars.unpack(builder.wrap(loop.results, types)[1:], dtype, count), dtype)
