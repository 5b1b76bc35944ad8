"""Has TMA fetch a staged tile.

The engine copies a *box* from a strided tensor of up to five axes, densely and first axis first, and fills what lies
outside the tensor with zeros. So each digit of the view becomes an axis, and the arrangement's modes must run through
those axes in order. A digit that the tile covers *whole* needs no bounds, and may be cut up or joined to its neighbour,
which is how 16-byte runs of a preshuffled matrix become long rows. Modes that are left over take one box each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flydsl.ir import Op, Value
from flydsl.lowering.analysis.accesses import buffer_of, indices_of, view_of, view_parts
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.coordinates import source_coordinates
from flydsl.lowering.emit import memory
from flydsl.lowering.emit.context import array
from flydsl.lowering.plan.rings import Arrangement, Mode, StagedTile
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.program import Quantity, TensorMap

if TYPE_CHECKING:
    from flydsl.lowering.emit.kernel import KernelEmitter

_MAX_AXES, _MAX_BOX, _MAX_BOXES = 5, 256, 16
_LEAST_BYTES = 1024  # of a box: the threads copy a smaller one just as well


@dataclass
class _Axis:
    stride: Quantity  # in elements
    box: int = 1
    digit: int | None = None  # of the view; None while the axis has only whole digits
    unit: int = 1  # how far along the axis one step of that digit goes


@dataclass(frozen=True)
class TensorCopy:
    map: TensorMap
    axes: Sequence[_Axis]
    left_over: Sequence[Mode]


def _quantity(value: Value) -> Quantity | None:
    """A size or a stride as the host can work it out."""
    op = value.op
    if op is None:
        return None
    if op.name in ("constant", "parameter"):
        return (None, op.attrs["value"], 1) if op.name == "constant" else (op.attrs["slot"], 1, 1)
    a, b = map(_quantity, op.operands) if op.name in ("mul", "floordiv") else (None, None)
    if not a or not b or b[0] is not None:
        return None
    return (a[0], a[1] * b[1], a[2]) if op.name == "mul" else (a[0], a[1], a[2] * b[1])


def _steps(tile: StagedTile, modes: Sequence[Mode]) -> tuple[list[Affine], dict[Mode, tuple[int, int]]] | None:
    """Where the tile starts in each digit of the view, and for each mode the digit that it moves, and how far."""
    probe, steps = tile.probe, {}
    atoms = dict(zip(modes, probe.anywhere([mode.size for mode in modes])))
    position = [
        sum((a * m.worth for m, a in atoms.items() if m.axis == axis), Affine()) for axis in range(len(tile.shape))
    ]
    starts = probe.indices(tile.load, position)
    for mode, atom in atoms.items():
        moved = [(digit, w) for digit, index in enumerate(starts) for a, w in index.terms if a is atom.sole_atom]
        if len(moved) != 1:
            return None
        digit, step = steps[mode] = moved[0]
        starts[digit] -= atom * step
    return None if any(map(probe.varies, starts)) else (starts, steps)


def plan(tile: StagedTile, arrangement: Arrangement) -> TensorCopy | None:
    load, probe, bits, view = tile.load, tile.probe, arrangement.bits, view_of(tile.load)
    offset, _, size_values, stride_values = view_parts(view)
    start, mask = probe.element(offset, ()), load.operands[1].op
    sizes, strides = ([found for found in map(_quantity, values) if found] for values in (size_values, stride_values))
    is_plain = mask and mask.attrs.get("value") == 1 and not view.attrs["limited"] and not start.terms
    if not is_plain or len(sizes) + len(strides) < 2 * len(size_values) or buffer_of(load).alignment < 16:
        return None
    if not (found := _steps(tile, arrangement.modes)):
        return None
    starts, steps = found
    whole = set()
    for digit, size in enumerate(sizes):
        own = sorted((step, mode.size) for mode, (moved, step) in steps.items() if moved == digit)
        *expected, count = itertools.accumulate((size for _, size in own), lambda a, b: a * b, initial=1)
        if [step for step, _ in own] != expected:
            return None
        if starts[digit] == Affine() and size == (None, count, 1):
            whole.add(digit)

    width = 16 << len(arrangement.swizzle)
    axes, left_over = _box(arrangement.modes, steps, strides, whole, (width if width > 16 else _MAX_BOX) * 8 // bits)
    if any(steps[mode][0] in whole for mode in left_over) or math.prod(mode.size for mode in left_over) > _MAX_BOXES:
        return None
    used = whole | {axis.digit for axis in axes}
    axes += [_Axis(stride, 1, digit) for digit, stride in enumerate(strides) if digit not in used]
    first, row_bits, box_bits = axes[0], axes[0].box * bits, math.prod(axis.box for axis in axes) * bits
    if len(axes) > _MAX_AXES or first.stride != (None, 1, 1) or (width > 16 and row_bits != 8 * width):
        return None
    # Everything that moves the address must move it by multiples of 16 bytes, and every coordinate must fit 32 bits.
    moves = [start.constant, first.box, 0 if first.digit is None else starts[first.digit].divisor * first.unit]
    moves += [
        a.stride[1] if a.digit is None or a.unit > 1 else _divisor(tile, stride_values[a.digit]) for a in axes[1:]
    ]
    lengths = [(None, a.box, 1) if a.digit is None else _times(sizes[a.digit], a.unit, 1) for a in axes]
    lengths[0] = _times(lengths[0], bits, 8)
    bounded = all(
        times // over < 1 << 31 if slot is None else buffer_of(load).max_bytes for slot, times, over in lengths
    )
    if any(move * bits % 128 for move in moves) or not bounded or any(axis.stride[1] < 0 for axis in axes):
        return None
    if box_bits < 8 * _LEAST_BYTES or (left_over and box_bits % (64 * max(width, 16))):
        return None
    in_bytes = tuple(_times(axis.stride, bits, 8) for axis in axes[1:])
    box = (row_bits // 8, *(axis.box for axis in axes[1:]))
    layout = TensorMap(buffer_of(load).number, start.constant * bits // 8, tuple(lengths), in_bytes, box, width)
    return TensorCopy(layout, axes, left_over)


def _times(quantity: Quantity, times: int, over: int) -> Quantity:
    return quantity[0], quantity[1] * times, quantity[2] * over


def _divisor(tile: StagedTile, value: Value) -> int:
    return tile.probe.element(value, ()).divisor


def _box(
    modes: Sequence[Mode], steps: dict[Mode, tuple[int, int]], strides: Sequence[Quantity], whole: set[int], row: int
) -> tuple[list[_Axis], Sequence[Mode]]:
    """The axes that one box covers, the first with `row` elements at most, and the modes that it does not."""
    axes: list[_Axis] = []
    for index, mode in enumerate(modes):
        digit, step = steps[mode]
        stride, last = _times(strides[digit], step, 1), axes[-1] if axes else None
        has_room = last is not None and last.box * mode.size <= (_MAX_BOX if axes[1:] else row)
        follows = last is not None and has_room and stride == _times(last.stride, last.box, 1)
        if digit in whole and stride[0] is None:
            if not (last and follows and last.digit is None):
                axes.append(_Axis(stride))
        elif step == 1 and digit not in whole and mode.size <= _MAX_BOX:
            if last and follows and last.digit is None:
                last.digit, last.unit = digit, last.box
            else:
                axes.append(_Axis(stride, 1, digit))
        elif not (last and follows and last.digit == digit):
            return axes, modes[index:]
        axes[-1].box *= mode.size
    return axes, ()


def issue(emitter: KernelEmitter, op: Op, ring: Reg, slot: Affine, barrier: list[Reg]) -> None:
    """One thread runs this."""
    tile, builder = op.attrs["tile"], emitter.builder
    builder.create("nv.mbarrier.expect", barrier, bytes=tile.bytes)
    for corner, coordinates in _boxes(emitter, op):
        where = emitter.context.scalars.integer(slot + tile.arrangement.unswizzled(corner) * tile.arrangement.bits // 8)
        operands = [emitter.parameters[tile.tensor_copy[1]], ring, where, *barrier, *coordinates]
        builder.create("nv.tensor_copy", operands, cache=op.attrs["cache"])


def prefetch(emitter: KernelEmitter, op: Op) -> None:
    for _, coordinates in _boxes(emitter, op):
        emitter.builder.create(
            "nv.tensor_prefetch", [emitter.parameters[op.attrs["tile"].tensor_copy[1]], *coordinates]
        )


def _boxes(emitter: KernelEmitter, op: Op) -> Iterator[tuple[list[int], list[Reg]]]:
    """Where each box starts in the tile, and in the tensor."""
    tile, context, builder = op.attrs["tile"], emitter.context, emitter.builder
    copy, bits = tile.tensor_copy[0], tile.arrangement.bits
    scalars, sizes = context.scalars, emitter.views[op.operands[0]].sizes
    for digits in itertools.product(*(range(mode.size) for mode in copy.left_over)):
        corner = [0] * len(tile.shape)
        for mode, digit in zip(copy.left_over, digits):
            corner[mode.axis] += digit * mode.worth
        indices = [emitter.evaluate(index, source_coordinates(op, index, corner)) for index in indices_of(op)]
        memory.check_overflow(context, indices, array([builder.truth(True)], ()))
        coordinates = []
        for axis, box in zip(copy.axes, copy.map.box):
            if axis.digit is None:
                coordinates.append(builder.constant(0))
                continue
            first, size = indices[axis.digit].flat[0], sizes[axis.digit]
            reach = axis.box // axis.unit - 1
            touches = scalars.inside(first + reach, size + reach) & scalars.less(Affine(), size)
            position = first * axis.unit if coordinates else first * (axis.unit * bits) // 8
            coordinates.append(touches.select(scalars.integer(position), -box))  # -box is outside, and fits 32 bits
        yield corner, coordinates
