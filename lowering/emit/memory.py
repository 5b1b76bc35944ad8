"""Loads, stores and atomics, each as wide as the symbolic addresses prove possible."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Buffer, Op
from flydsl.lowering.analysis.affine import Affine, Atom
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.emit.context import Context, Elements, array, each
from flydsl.lowering.thread.builder import Reg

_MAX_BRANCHES = 2  # a store with more masks than this is predicated, or each branch would work out its own address


@dataclass(frozen=True)
class Memory:
    buffer: Buffer
    pointer: Reg
    dtype: DType


@dataclass(frozen=True)
class View:
    memory: Memory
    offset: Affine
    limit: Affine | None
    sizes: Sequence[Affine]
    strides: Sequence[Affine]

    def locate(self, context: Context, indices: Sequence[Elements], mask: Elements, check: bool) -> Places:
        offsets = array([self.offset], ())
        for index, stride in zip(indices, self.strides, strict=True):
            offsets = each(Affine.__add__, offsets, each(Affine.__mul__, index, stride))
        if check:
            mask = each(Reg.__and__, mask, context.inside(indices, self.sizes))
            if self.limit is not None:
                mask = each(Reg.__and__, mask, context.inside([offsets], [self.limit]))
        return Places(self.memory, offsets, mask)


class _Vector(NamedTuple):
    offset: Affine
    mask: Reg
    members: list[list[int]]  # for each element of the vector, the registers that refer to it


@dataclass(frozen=True)
class Places:
    """For each register, an offset in elements and whether to go there."""

    memory: Memory
    offsets: Elements
    masks: Elements

    def vectors(self, shape: Sequence[int], max_bits: int = VECTOR_BITS) -> Iterator[_Vector]:
        """Groups registers that have one mask and consecutive, aligned addresses."""
        groups: dict[tuple[Any, Reg], dict[int, list[int]]] = {}
        places = zip(np.broadcast_to(self.offsets, shape).flat, np.broadcast_to(self.masks, shape).flat)
        for register, (offset, mask) in enumerate(places):
            if mask.constant != 0:
                groups.setdefault((offset.terms, mask), {}).setdefault(offset.constant, []).append(register)
        widest = max(min(max_bits, 8 * self.memory.buffer.alignment) // self.memory.dtype.bits, 1)
        for (terms, mask), members in groups.items():
            step = Affine(0, terms).step
            for start in sorted(members):
                if start in members:
                    width = widest
                    while step % width or start % width or not all(start + i in members for i in range(width)):
                        width //= 2
                    yield _Vector(Affine(start, terms), mask, [members.pop(start + i) for i in range(width)])

    def address(self, context: Context, offset: Affine) -> tuple[list[Reg], dict[str, Any]]:
        """A pointer, a run-time byte offset and a constant one, which the hardware adds for nothing."""
        bits, bound = self.memory.dtype.bits, self.memory.buffer.max_bytes
        position = offset * (bits // 8) if bits >= 8 else offset // (8 // bits)
        constant = position.constant if 0 <= position.constant < 1 << 23 else 0
        rest = position - constant
        # In a small buffer, every access that is made has an offset that fits.
        narrow = bound is not None or rest.fits(32)
        operands = [self.memory.pointer, context.scalars.integer(rest, 32 if narrow else 64)]
        return operands, {"constant": constant, "signed": int(rest.low < 0)}


def _note(context: Context, verb: str, places: Places, size: int) -> None:
    context.note(f"{verb} {size} byte{'s' * (size > 1)} of {places.memory.buffer.name}")


class Caching(NamedTuple):
    """What the author has said of a load. Each vendor's `backend` picks the instruction."""

    cache: str = "default"
    early: bool = False


_PLAIN = Caching()


def cache_of(op: Op) -> Caching:
    return Caching(op.attrs["cache"], op.attrs["early"])


def load(context: Context, places: Places, shape: Sequence[int], site: int, caching: Caching = _PLAIN) -> Elements:
    dtype, scalars = places.memory.dtype, context.scalars
    loaded = array([scalars.constant(0, dtype)] * int(np.prod(shape)), shape)
    for offset, mask, members in places.vectors(shape):
        size = max(len(members) * dtype.bits // 8, 1)
        operands, attrs = places.address(context, offset)
        types = ["i32"] * max(size // 4, 1)
        _note(context, "loads", places, size)
        words = context.builder.effect(
            "fly.load", [*operands, mask], types, bytes=size, site=site, **caching._asdict(), **attrs
        )
        if len(members) * dtype.bits < 8:
            words = [words[0] >> scalars.integer(offset % 2 * dtype.bits)]
        for element, registers in zip(scalars.unpack(words, dtype, len(members)), members):
            loaded.flat[registers] = element
    return loaded


def store(context: Context, places: Places, values: Elements, site: int, writer: Reg) -> None:
    """`writer` picks one of the replicas. As a branch, it also spares the others whatever only the store needs."""
    dtype, builder = places.memory.dtype, context.builder
    by_mask: dict[Reg, list[_Vector]] = {}
    for vector in places.vectors(values.shape):
        if len(vector.members) * dtype.bits < 8:
            raise CompileError(
                f"a store of {dtype} must cover whole bytes: take consecutive elements from an even index"
            )
        by_mask.setdefault(vector.mask, []).append(vector)

    def write(vectors: list[_Vector], mask: Reg) -> None:
        for offset, _, members in vectors:
            words = context.scalars.pack([values.flat[registers[-1]] for registers in members], dtype)
            operands, attrs = places.address(context, offset)
            size = len(members) * dtype.bits // 8
            _note(context, "stores", places, size)
            builder.create("fly.store", [*operands, mask, *words], bytes=size, site=site, **attrs)

    def write_all() -> None:
        for mask, vectors in by_mask.items():
            if len(by_mask) > _MAX_BRANCHES:
                write(vectors, mask)
            else:
                builder.branch(mask, [], functools.partial(write, vectors, builder.truth(True)))

    builder.branch(writer, [], write_all)


def atomic(
    context: Context, places: Places, values: Sequence[Elements], widest: int, used: bool, **attrs: str | int
) -> Elements:
    """If the result is `used`, returns what each update found, or zero where it was masked."""
    dtype, builder, scalars = places.memory.dtype, context.builder, context.scalars
    found = array([scalars.constant(0, dtype)] * values[0].size, values[0].shape)
    kind = "i64" if dtype.bits == 64 else "i32"
    for offset, mask, members in places.vectors(found.shape, widest):
        if all(len(registers) == 1 for registers in members):
            updates = [(offset, [registers[0] for registers in members])]
        else:
            updates = [(offset + index, [register]) for index, each in enumerate(members) for register in each]
        for start, registers in updates:
            items = [tile.flat[register] for tile in values for register in registers]
            data = [scalars.register(item, dtype) for item in items] if kind == "i64" else scalars.pack(items, dtype)
            operands, address = places.address(context, start)
            details = {"dtype": dtype.name, "bytes": len(registers) * dtype.bits // 8, **address, **attrs}
            _note(context, "updates", places, len(registers) * dtype.bits // 8)
            for old in builder.effect("fly.atomic", [*operands, mask, *data], [kind] * used, **details):
                parts = [scalars.element(old, dtype)] if kind == "i64" else scalars.unpack([old], dtype, len(registers))
                for register, element in zip(registers, parts):
                    found.flat[register] = element
    return found


def check_overflow(context: Context, indices: Sequence[Elements], wanted: Elements) -> None:
    """Has the emulator report arithmetic that wrapped around on its way into an index. It costs a GPU nothing."""
    for index in indices:
        for value, mask in dict.fromkeys(each(lambda i, m: (i.variable, m), index, wanted).flat):
            for atom in _overflows(value, set()):
                exact, dtype, _ = atom.arguments
                low, high = dtype.integer_range
                fits = context.scalars.inside(exact - low, high - low + 1)
                context.builder.create("fly.check_overflow", [mask & ~fits], dtype=dtype.name)


def _overflows(value: Affine, seen: set[Atom]) -> Iterator[Atom]:
    for atom in (atom for atom, _ in value.terms if atom not in seen):
        seen.add(atom)
        if atom.kind == "wrap" and atom.arguments[2] and atom.arguments[0].within(-(1 << 62), 1 << 62):
            yield atom
        if atom.kind in ("mul", "div") or (atom.kind == "wrap" and atom.arguments[2]):  # a remainder forgives
            for part in atom.arguments:
                yield from _overflows(part, seen) if isinstance(part, Affine) else ()
