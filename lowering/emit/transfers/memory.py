"""Loads, stores and atomics, each as wide as the symbolic addresses prove possible."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flydsl.dtypes import DType
from flydsl.errors import CompileError
from flydsl.ir import Buffer, ops
from flydsl.lowering.analysis.affine import Affine, Atom, Terms
from flydsl.lowering.analysis.probe import VECTOR_BITS
from flydsl.lowering.emit.context import Context, Elements, array, each, single
from flydsl.lowering.thread import primitives
from flydsl.lowering.thread.builder import Reg

_MANY_ACCESSES = 32
_MAX_BRANCHES = 2  # a store with more masks than this is predicated, or each branch would work out its own address
_MAX_IMMEDIATE = 1 << 23
_ATOMICS = {
    "load": (primitives.ATOMIC_LOAD, "atomically loads"),
    "store": (primitives.ATOMIC_STORE, "atomically stores"),
}


@dataclass(frozen=True)
class Memory:
    buffer: Buffer
    pointer: Reg
    dtype: DType
    is_scratch: bool = False  # its order is the compiler's choice, on which no author can be advised


@dataclass(frozen=True)
class View:
    memory: Memory
    offset: Affine
    limit: Affine | None
    sizes: Sequence[Affine]
    strides: Sequence[Affine]

    def locate(self, context: Context, indices: Sequence[Elements], mask: Elements, check: bool) -> Places:
        offsets = single(self.offset)
        for index, stride in zip(indices, self.strides, strict=True):
            offsets = each(Affine.__add__, offsets, each(Affine.__mul__, index, stride))
        if check:
            mask = each(Reg.__and__, mask, context.inside(indices, self.sizes))
            if self.limit is not None:
                mask = each(Reg.__and__, mask, context.inside([offsets], [self.limit]))
        return Places(self.memory, offsets, mask)

    def locate_in_parts(self, context: Context, indices: Sequence[Elements], mask: Elements, check: bool) -> Places:
        """The same, with what all threads add alike set apart. In a loop, that is often all that changes."""
        whole = self.locate(context, indices, mask, check)
        starts = [_common_start(context, index) for index in indices]
        rest = [each(Affine.__sub__, index, start) for index, start in zip(indices, starts)]
        never_negative = check or all(position.low >= 0 for index in rest for position in index.flat)
        never_negative &= all(value.low >= 0 for value in (self.offset, *self.strides))
        common = sum((start * stride for start, stride in zip(starts, self.strides)), Affine())
        has_whole_bytes = common.divisor * self.memory.dtype.bits % 8 == 0
        if not (common.terms and never_negative and has_whole_bytes and self.memory.buffer.max_bytes):
            return whole
        return Places(self.memory, self.locate(context, rest, mask, check=False).offsets, whole.masks, common)


def _common_start(context: Context, index: Elements) -> Affine:
    """A part of every element of an index that all threads share, and that leaves nothing negative."""
    first: Affine = index.flat[0]
    start = Affine(0, tuple(term for term in first.terms if term[0] in context.common_atoms))
    return start if start.low >= 0 and all((position - start).low >= 0 for position in index.flat) else Affine()


class Vector(NamedTuple):
    offset: Affine
    mask: Reg
    members: list[list[int]]  # for each element of the vector, the registers that refer to it


class Address(NamedTuple):
    """A pointer, a run-time offset in bytes, and a constant one, which the hardware adds for nothing."""

    pointer: Reg
    offset: Reg
    constant: int
    signed: bool  # whether the run-time offset may be negative
    common: tuple[Reg, ...] = ()  # a further offset that all threads share, if there is one

    @staticmethod
    def at(context: Context, pointer: Reg, offset: Affine) -> Address:
        """So many bytes into shared memory."""
        return Address(pointer, context.scalars.integer(offset.variable), offset.constant, signed=True)

    def operands(self, *others: Reg) -> list[Reg]:
        return [self.pointer, self.offset, *others]

    def attributes(self, size: int, site: int) -> dict[str, Any]:
        return {"constant": self.constant, "signed": self.signed, "bytes": size, "site": site}


@dataclass(frozen=True)
class Places:
    """For each register, an offset in elements and whether to go there."""

    memory: Memory
    offsets: Elements
    masks: Elements
    common: Affine | None = None  # a further offset that all threads share

    def vectors(self, shape: Sequence[int], max_bits: int = VECTOR_BITS) -> Iterator[Vector]:
        """Groups registers that have one mask and consecutive, aligned addresses."""
        groups: dict[tuple[Terms, Reg], dict[int, list[int]]] = {}
        places = zip(np.broadcast_to(self.offsets, shape).flat, np.broadcast_to(self.masks, shape).flat)
        for register, (offset, mask) in enumerate(places):
            if mask.constant != 0:
                groups.setdefault((offset.terms, mask), {}).setdefault(offset.constant, []).append(register)
        widest = max(min(max_bits, 8 * self.memory.buffer.alignment) // self.memory.dtype.bits, 1)
        for (terms, mask), members in groups.items():
            step = math.gcd(Affine(0, terms).step, self.common.divisor if self.common else 0)
            for start in sorted(members):
                if start not in members:  # an earlier vector has taken it
                    continue
                width = widest
                while step % width or start % width or not all(start + i in members for i in range(width)):
                    width //= 2
                yield Vector(Affine(start, terms), mask, [members.pop(start + i) for i in range(width)])

    def is_bounded(self, shape: Sequence[int]) -> bool:
        return bool(shape) and self.memory.buffer.max_bytes is not None

    def address(self, context: Context, offset: Affine) -> Address:
        bits = self.memory.dtype.bits
        position = _in_bytes(offset, bits)
        constant = position.constant if 0 <= position.constant < _MAX_IMMEDIATE else 0
        rest = position - constant
        # In a small buffer, every access that is made has an offset that fits.
        is_narrow = self.memory.buffer.max_bytes is not None or rest.fits(32)
        own = context.scalars.integer(rest, 32 if is_narrow else 64)
        common = (context.scalars.integer(_in_bytes(self.common, bits)),) if self.common else ()
        if common and self.memory.buffer.space == "shared":
            # The optimiser would merge a stage's start with each constant, which may then be too large to come free.
            return Address(self.memory.pointer, own + context.intrinsics.pinned(*common), constant, rest.low < 0)
        return Address(self.memory.pointer, own, constant, rest.low < 0, common)


def _in_bytes(offset: Affine, bits: int) -> Affine:
    return offset * (bits // 8) if bits >= 8 else offset // (8 // bits)


class Caching(NamedTuple):
    """What is known of a load. Each vendor's `accesses` picks the instruction."""

    cache: ops.Cache = "default"
    early: bool = False
    fixed: bool = False
    hint: bool = False


class Update(NamedTuple):
    op: ops.Atomic
    registers: Sequence[int]
    widest: int  # in bits
    site: int


_PLAIN = Caching()


def _note(context: Context, verb: str, places: Places, size: int) -> None:
    amount = "1 byte" if size == 1 else f"{size} bytes"
    context.note(f"{verb} {amount} of {places.memory.buffer.name}")


def _advise_if_narrow(context: Context, places: Places, vectors: Sequence[Vector]) -> None:
    singles = sum(len(vector.members) == 1 for vector in vectors)
    if singles >= _MANY_ACCESSES and places.memory.dtype.bits < 32 and not places.memory.is_scratch:
        remedy = "let the axis that is summed over, or else the last, run along a stride of 1 in aligned rows"
        context.advise(f"each thread takes {singles} elements of {places.memory.buffer.name} one by one: {remedy}")


def _zeros(context: Context, dtype: DType, shape: Sequence[int]) -> Elements:
    return array([context.scalars.constant(0, dtype)] * math.prod(shape), shape)


def load(context: Context, places: Places, shape: Sequence[int], site: int, caching: Caching = _PLAIN) -> Elements:
    dtype = places.memory.dtype
    loaded = _zeros(context, dtype, shape)
    vectors = list(places.vectors(shape))
    _advise_if_narrow(context, places, vectors)
    for offset, mask, members in vectors:
        bits = len(members) * dtype.bits
        size = max(bits // 8, 1)
        address = places.address(context, offset)
        _note(context, "loads", places, size)
        attributes = address.attributes(size, site) | caching._asdict() | {"bounded": places.is_bounded(shape)}
        words = context.builder.effect(
            primitives.LOAD, address.operands(mask, *address.common), ["i32"] * max(size // 4, 1), **attributes
        )
        if bits < 8:  # it may be the upper half of its byte
            words = [words[0] >> context.scalars.integer(offset % 2 * dtype.bits)]
        for element, registers in zip(context.scalars.unpack(words, dtype, len(members)), members):
            loaded.flat[registers] = element
    return loaded


def store(
    context: Context, places: Places, values: Elements, site: int, writer: Reg, cache: ops.Cache = "default"
) -> None:
    """`writer` picks one of the replicas. As a branch, it also spares the others whatever only the store needs."""
    dtype = places.memory.dtype
    builder = context.builder
    by_mask: dict[Reg, list[Vector]] = {}
    every_vector = list(places.vectors(values.shape))
    _advise_if_narrow(context, places, every_vector)
    for vector in every_vector:
        if len(vector.members) * dtype.bits < 8:
            raise CompileError(
                f"a store of {dtype} must cover whole bytes: take consecutive elements from an even index"
            )
        by_mask.setdefault(vector.mask, []).append(vector)

    def write(vectors: list[Vector], mask: Reg) -> None:
        for offset, _, members in vectors:
            words = context.scalars.pack([values.flat[registers[-1]] for registers in members], dtype)
            address = places.address(context, offset)
            size = len(members) * dtype.bits // 8
            _note(context, "stores", places, size)
            attributes: dict[str, Any] = address.attributes(size, site) | {"bounded": places.is_bounded(values.shape)}
            builder.create(primitives.STORE, address.operands(mask, *words), cache=cache, **attributes)

    def write_all() -> None:
        for mask, vectors in by_mask.items():
            if len(by_mask) > _MAX_BRANCHES:
                write(vectors, mask)
            else:
                builder.branch(mask, [], functools.partial(write, vectors, builder.truth(True)))

    builder.branch(writer, [], write_all)


def atomic(context: Context, places: Places, values: Sequence[Elements], update: Update) -> Elements:
    """What each update found, if the op returns that, and zero where it was masked."""
    op, shape, widest, site = update
    dtype = op.dtype
    scalars = context.scalars
    is_wide = dtype.bits == 64
    has_result = op.returns_old or not op.writes
    results = ["i64" if is_wide else "i32"] if has_result else []
    primitive, verb = _ATOMICS.get(op.kind, (primitives.ATOMIC, "updates"))
    meaning: dict[str, str] = {"scope": op.scope, "order": op.order}
    if primitive is primitives.ATOMIC:
        meaning |= {"kind": op.kind, "dtype": dtype.name}
    found = _zeros(context, dtype, shape)
    for vector in places.vectors(shape, widest):
        for start, registers in _without_repeats(vector):
            items = [tile.flat[register] for tile in values for register in registers]
            data = [scalars.register(x, dtype).bitcast("i64") for x in items] if is_wide else scalars.pack(items, dtype)
            address = places.address(context, start)
            size = len(registers) * dtype.bits // 8
            _note(context, verb, places, size)
            attributes = address.attributes(size, site) | meaning
            for old in context.builder.effect(primitive, address.operands(vector.mask, *data), results, **attributes):
                words = [old.resize(32), (old >> 32).resize(32)] if is_wide else [old]
                parts = scalars.unpack(words, dtype, len(registers))
                for register, element in zip(registers, parts):
                    found.flat[register] = element
    return found


def _without_repeats(vector: Vector) -> list[tuple[Affine, list[int]]]:
    """Each register's update counts, so where several go to one place they go one at a time."""
    if all(len(registers) == 1 for registers in vector.members):
        return [(vector.offset, [register for (register,) in vector.members])]
    members = enumerate(vector.members)
    return [(vector.offset + index, [register]) for index, registers in members for register in registers]


def check_overflow(context: Context, indices: Sequence[Elements], wanted: Elements) -> None:
    """Has the emulator report arithmetic that wrapped around on its way into an index. It costs a GPU nothing."""
    for index in indices:
        distinct = dict.fromkeys(each(lambda value, mask: (value.variable, mask), index, wanted).flat)
        for value, mask in distinct:
            for atom in _overflows(value, set()):
                exact, dtype, _ = atom.arguments
                low, high = dtype.integer_range
                fits = context.scalars.inside(exact - low, high - low + 1)
                context.builder.create(primitives.CHECK_OVERFLOW, [mask & ~fits], dtype=dtype.name)


def _overflows(value: Affine, seen: set[Atom]) -> Iterator[Atom]:
    for atom, _ in value.terms:
        if atom in seen:
            continue
        seen.add(atom)
        is_mistake = atom.kind == "wrap" and atom.arguments[2]
        if is_mistake and atom.arguments[0].within(-(1 << 62), 1 << 62):
            yield atom
        if is_mistake or atom.kind in ("mul", "div"):  # a remainder forgives
            for part in atom.arguments:
                if isinstance(part, Affine):
                    yield from _overflows(part, seen)
