"""Describes a tile to TMA.

The engine copies a *box* from a strided tensor of up to five axes, densely and first axis first, and fills what lies
outside the tensor with zeros. So each digit of the view becomes an axis, and the shared layout's modes must run through
those axes in order. A digit that the tile covers *whole* needs no bounds, and may be cut up or joined to its neighbour,
which is how 16-byte runs of a preshuffled matrix become long rows. Modes that are left over take one box each.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flydsl.ir import Value, ops
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.masks import is_always_true, small_parts
from flydsl.lowering.analysis.probe import Probe
from flydsl.lowering.analysis.shared_layouts import Mode, SharedLayout
from flydsl.lowering.analysis.staged_tiles import AccessedTile
from flydsl.lowering.emit.context import Context
from flydsl.lowering.emit.transfers.units import Transfer
from flydsl.lowering.plan.shared.storage import EngineCopy
from flydsl.lowering.thread.builder import Reg
from flydsl.lowering.thread.program import Quantity, TensorMap

_MAX_AXES = 5
_MAX_BOX = 256  # along one axis
_MAX_BOXES = 16
_LEAST_BYTES = 1024  # of a box: the threads copy a smaller one just as well
_UNSWIZZLED = 16  # as the width of a row, in bytes


class Axis(NamedTuple):
    stride: Quantity  # in elements
    box: int = 1
    digit: int | None = None  # of the view; None while the axis has only whole digits
    unit: int = 1  # how far along the axis one step of that digit goes


@dataclass(frozen=True)
class Boxes:
    axes: Sequence[Axis]
    left_over: Sequence[Mode]


class _Step(NamedTuple):
    """The digit of the view that a mode moves, and how far."""

    digit: int
    length: int


@dataclass(frozen=True)
class _Walk:
    """How a tile goes through its view."""

    sizes: Sequence[Quantity]  # these three have an item for each digit
    strides: Sequence[Quantity]
    starts: Sequence[Affine]
    steps: dict[Mode, _Step]
    whole: set[int]  # the digits that it covers from end to end


def plan(tile: AccessedTile, layout: SharedLayout) -> EngineCopy | None:
    """For a load. It takes no notice of the mask, so that must be one for which the threads can make up."""
    walk = _walk(tile, layout.modes)
    if walk is None or small_parts(tile.access.mask) is None:
        return None
    boxes = _boxes(layout, walk)
    is_few = math.prod(mode.size for mode in boxes.left_over) <= _MAX_BOXES
    return _mapped(tile, layout, walk, boxes) if is_few else None


def plan_store(tile: AccessedTile, box: SharedLayout, others: Sequence[Mode]) -> EngineCopy | None:
    """A store's box may overhang the tensor's end, if that is at a multiple of 16 bytes, but never its start."""
    walk = _walk(tile, [*box.modes, *others])
    if walk is None or not is_always_true(tile.access.mask):
        return None
    boxes = _boxes(box, walk)
    if boxes.left_over:
        return None
    for axis in boxes.axes:
        start = Affine() if axis.digit is None else walk.starts[axis.digit]
        if start.low < 0 and start.divisor % (axis.box // axis.unit):
            return None
    first = boxes.axes[0]
    length = 0 if first.digit is None else tile.probe.element(tile.access.memory.sizes[first.digit]).divisor
    if length * first.unit * tile.dtype.bits % 128:
        return None
    return _mapped(tile, box, walk, Boxes(boxes.axes, others))


def coordinates(context: Context, transfer: Transfer, corner: Sequence[Affine | int]) -> tuple[Reg, list[Reg]]:
    """Whether the box at a corner of the tile touches the tensor, and if so, where it starts in the map."""
    scalars = context.scalars
    boxes = transfer.copy.method
    assert isinstance(boxes, Boxes)
    indices = transfer.indices_at(corner)
    touches = context.builder.truth(True)
    starts = []
    for number, axis in enumerate(boxes.axes):
        start = Affine()
        if axis.digit is not None:
            size = transfer.sizes[axis.digit]
            reach = axis.box // axis.unit - 1
            touches &= scalars.inside(indices[axis.digit] + reach, size + reach) & scalars.less(Affine(), size)
            start = indices[axis.digit] * axis.unit
        starts.append(scalars.integer(start if number else start * transfer.tile.dtype.bits // 8))  # that is in bytes
    return touches, starts


def _row_bytes(layout: SharedLayout) -> int:
    return _UNSWIZZLED << len(layout.swizzle)


def _mapped(tile: AccessedTile, layout: SharedLayout, walk: _Walk, boxes: Boxes) -> EngineCopy | None:
    access = tile.access
    offset = tile.probe.element(access.memory.offset)
    if access.memory.limit or offset.terms or access.buffer.alignment < 16:
        return None
    if not _suits_shared_memory(boxes, walk, layout) or not _is_aligned(tile, boxes, walk, offset.constant):
        return None

    first, *others = boxes.axes
    sizes = [
        Quantity(None, axis.box) if axis.digit is None else walk.sizes[axis.digit].scaled(axis.unit)
        for axis in boxes.axes
    ]
    sizes[0] = sizes[0].scaled(layout.bits, 8)
    if not all(_fits_32_bits(tile, axis, size) for axis, size in zip(boxes.axes, sizes)):
        return None
    tensor_map = TensorMap(
        parameter=access.buffer.number,
        offset=offset.constant * layout.bits // 8,
        sizes=tuple(sizes),
        strides=tuple(axis.stride.scaled(layout.bits, 8) for axis in others),
        box=(first.box * layout.bits // 8, *(axis.box for axis in others)),
        swizzle=_row_bytes(layout),
    )
    return EngineCopy(tensor_map, boxes)


def _fits_32_bits(tile: AccessedTile, axis: Axis, size: Quantity) -> bool:
    if axis.digit is None or size.parameter is None:
        return size.times // size.over < 1 << 31
    most_elements = tile.probe.element(tile.access.memory.sizes[axis.digit]).high * axis.unit
    return tile.access.buffer.max_bytes is not None or most_elements * max(tile.dtype.bits // 8, 1) < 1 << 31


def _quantity(value: Value) -> Quantity | None:
    """A size or a stride as the host can work it out."""
    match op := value.op:
        case ops.Constant():
            return Quantity(None, op.value)
        case ops.ReadParameter():
            return Quantity(op.number)
        case ops.Binary(kind="mul" | "floordiv"):
            a = _quantity(op.a)
            b = _quantity(op.b)
            if a and b and b.parameter is None:
                return a.scaled(b.times) if op.kind == "mul" else a.scaled(1, b.times)
    return None


def _walk(tile: AccessedTile, modes: Sequence[Mode]) -> _Walk | None:
    """There is one if each mode moves just one digit, the modes of a digit leave no gaps, and the start is uniform."""
    view = tile.access.memory
    sizes = [each for each in map(_quantity, view.sizes) if each]
    strides = [each for each in map(_quantity, view.strides) if each]
    if not len(sizes) == len(strides) == len(view.sizes):
        return None
    atoms = dict(zip(modes, tile.probe.anywhere([mode.size for mode in modes])))
    position = [Affine()] * len(tile.shape)
    for mode, atom in atoms.items():
        position[mode.axis] += atom * mode.worth
    starts = tile.probe.indices(tile.access, position)
    steps = {}
    for mode, atom in atoms.items():
        terms = ((digit, *term) for digit, index in enumerate(starts) for term in index.terms)
        moved = [_Step(digit, weight) for digit, each, weight in terms if each is atom.sole_atom]
        if len(moved) != 1:
            return None
        step = steps[mode] = moved[0]
        starts[step.digit] -= atom * step.length
    if any(map(tile.probe.varies, starts)):
        return None
    first_indices = Probe(is_exact=True).indices(tile.access, [0] * len(tile.shape))
    whole = set()
    for digit, size in enumerate(sizes):
        covered = 1
        for length, count in sorted((step.length, mode.size) for mode, step in steps.items() if step.digit == digit):
            if length != covered:
                return None
            covered *= count
        if first_indices[digit] == Affine() and size == Quantity(None, covered):
            whole.add(digit)
    return _Walk(sizes, strides, starts, steps, whole)


def _boxes(layout: SharedLayout, walk: _Walk) -> Boxes:
    """Takes as many modes into one box as it can."""
    row_bytes = _row_bytes(layout)
    longest_row = (_MAX_BOX if row_bytes == _UNSWIZZLED else row_bytes) * 8 // layout.bits
    axes: list[Axis] = []
    left_over = list(layout.modes)
    while left_over and _extend(axes, left_over[0], walk, longest_row):
        left_over.pop(0)
    used = walk.whole | {axis.digit for axis in axes}
    axes += [Axis(stride, digit=digit) for digit, stride in enumerate(walk.strides) if digit not in used]
    return Boxes(axes, left_over)


def _extend(axes: list[Axis], mode: Mode, walk: _Walk, longest_row: int) -> bool:
    """Has the last axis, or a new one, cover another mode. Returns whether that could be done."""
    digit, length = walk.steps[mode]
    stride = walk.strides[digit].scaled(length)
    continued = None  # the last axis, if the mode goes on where that ends
    if axes:
        last = axes[-1]
        has_room = last.box * mode.size <= (longest_row if len(axes) == 1 else _MAX_BOX)
        continued = last if has_room and stride == last.stride.scaled(last.box) else None
    if digit in walk.whole and stride.parameter is None:
        if not continued or continued.digit is not None:
            axes.append(Axis(stride))
    elif length == 1 and digit not in walk.whole and mode.size <= _MAX_BOX:
        if continued and continued.digit is None:
            axes[-1] = continued._replace(digit=digit, unit=continued.box)
        else:
            axes.append(Axis(stride, digit=digit))
    elif not continued or continued.digit != digit:
        return False
    axes[-1] = axes[-1]._replace(box=axes[-1].box * mode.size)
    return True


def _suits_shared_memory(boxes: Boxes, walk: _Walk, layout: SharedLayout) -> bool:
    row_bytes = _row_bytes(layout)
    if any(walk.steps[mode].digit in walk.whole for mode in boxes.left_over):
        return False
    if not 0 < len(boxes.axes) <= _MAX_AXES:
        return False
    first = boxes.axes[0]
    fills_rows = row_bytes == _UNSWIZZLED or first.box * layout.bits == 8 * row_bytes
    box_bits = math.prod(axis.box for axis in boxes.axes) * layout.bits
    ends_with_swizzle = not boxes.left_over or box_bits % (64 * row_bytes) == 0  # which repeats after eight rows
    return first.stride == Quantity(None) and fills_rows and ends_with_swizzle and box_bits >= 8 * _LEAST_BYTES


def _is_aligned(tile: AccessedTile, boxes: Boxes, walk: _Walk, offset: int) -> bool:
    """Everything that moves the address must move it forwards, by multiples of 16 bytes."""
    first, *others = boxes.axes
    moves = [offset, first.box]
    if first.digit is not None:
        moves.append(walk.starts[first.digit].divisor * first.unit)
    for axis in others:
        if axis.digit is None or axis.unit > 1:
            moves.append(axis.stride.times)
        else:
            moves.append(tile.probe.element(tile.access.memory.strides[axis.digit]).divisor)
    goes_forwards = all(axis.stride.times >= 0 for axis in boxes.axes)
    return goes_forwards and all(move * tile.dtype.bits % 128 == 0 for move in moves)
