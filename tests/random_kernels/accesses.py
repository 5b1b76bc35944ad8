"""Writes operands, indices, loads, stores and atomics.

The result must not depend on the order of threads or blocks. So stores have distinct indices and go to a block's own
row, and atomics with equal indices commute and have their results dropped.
"""

import math

import numpy as np

from . import formats
from .formats import FLOATS, INTEGERS, NIBBLES, UNSIGNED

_WORDS = ("i32", "u32", "i64", "u64")


def fits(shape, within):
    return len(shape) <= len(within) and all(size in (1, room) for size, room in zip(shape[::-1], within[::-1]))


def typed(draft, text, dtype):
    return text if draft.value(text).dtype == dtype else f"{text}.to(fly.{dtype})"


def small(draft, text, dtype):
    """Whole numbers up to 3, whose sums are exact in any order."""
    return f"({typed(draft, text, 'i32')} % 7 - 3).to(fly.{dtype})"


def operand(draft, shape, dtype=None, whole=False):
    """A tile that broadcasts to `shape`, or with `whole` has that shape."""
    name = draft.read(lambda tile: fits(tile.shape, shape)) if draft.chance(0.7) else None
    if name is None:
        part = tuple(size if draft.chance(0.8) else 1 for size in shape[draft.pick((0, 0, 0, 1)) :])
        name = load(draft, shape if whole else part, dtype)
        draft.unread.discard(name)
    name = typed(draft, name, dtype) if dtype else name
    return f"fly.broadcast_to({name}, {shape})" if whole and draft.value(name).shape != shape else name


def along(shape, axis, text=None):
    return (text or f"fly.arange({shape[axis]})") + (
        f"[:{', None' * (len(shape) - 1 - axis)}]" * (axis + 1 < len(shape))
    )


def counter(draft):
    """A scalar from about -3 to 10, of a type that holds any size that it is multiplied by."""
    if draft.chance(0.7):
        return draft.pick(draft.counters[-3:])
    if draft.chance(0.5) and (name := draft.read(lambda tile: not tile.shape)):
        return f"({typed(draft, name, draft.pick(formats.SIGNED[1:]))} % {draft.between(2, 6)})"
    return draft.scalar(draft.between(-2, 6))


def ramp(draft, shape, axis):
    """Distinct positions for one axis, and about how far they reach."""
    size = shape[axis]
    step = draft.pick((1, 1, 1, 1, 1, 2, 3, -1))
    start = draft.pick((0, 0, 0, 0, 1, -2, 8, 16)) + (size - 1) * (step < 0)
    text = along(
        shape, axis, f"fly.arange({start}, {start + size * step}, {step})" if (start, step) != (0, 1) else None
    )
    reach = max(start, start + (size - 1) * step) + 1
    if draft.chance(0.35):
        scale = draft.pick((1, 2, 4, 16, size))
        text = f"({text} + {counter(draft)} * {scale})"
        reach = reach + 2 * scale
    return text, max(reach, 1)


def scattered(draft, shape, size):
    """Positions that depend on data. Some are equal, and some are outside the axis."""
    text = operand(draft, shape, draft.dtype(INTEGERS))
    return f"({text} % {min(size + 1, 127)}{draft.pick(('', ' - 1')) * (draft.value(text).dtype[0] == 'i')})"


def mask(draft, shape):
    if shape and draft.chance(0.6):
        axis = draft.between(0, len(shape) - 1)
        bound = draft.pick((draft.between(0, shape[axis]), f"{shape[axis]} - {counter(draft)}"))
        return f"({along(shape, axis)} {draft.pick(('<', '<', '<=', '>=', '!='))} {bound})"
    return f"({operand(draft, shape, 'i32')} % 3 != 0)"


def _maybe_mask(draft, shape):
    return f", mask={mask(draft, shape)}" if draft.chance(0.3) else ""


def _subscript(indices):
    return f"({', '.join(indices)}{',' * (len(indices) == 1)})"


def _near(draft, reach):
    return max(1, draft.pick((reach, reach, reach, reach - 1, reach + 3, -(-reach // 16) * 16, reach * 2 // 3)))


def _view(draft, dtype, sizes, fill):
    """A tensor with these sizes, or a view of a flat one."""
    if dtype in NIBBLES:
        words = draft.pick(UNSIGNED)
        shape = (*sizes[:-1], -(-sizes[-1] * 4 // formats.bits(words)))
        return f"{draft.tensor(words, shape, 'wild', tidy=1, order=range(len(shape)))}.view(fly.{dtype})"
    if dtype == "f4e2m1" or not sizes or draft.chance(0.8):
        return draft.tensor(dtype, sizes, fill)
    if dtype != "bool" and fill in ("wild", "poison") and sizes[-1] * formats.bits(dtype) % 128 == 0:
        other = draft.pick(UNSIGNED)
        shape = (*sizes[:-1], sizes[-1] * formats.bits(dtype) // formats.bits(other))
        if fill == "wild" or dtype in INTEGERS:  # the bits of a stored NaN are not fixed
            return f"{draft.tensor(other, shape, fill, tidy=1, order=range(len(shape)))}.view(fly.{dtype})"
    flat = draft.tensor(dtype, (math.prod(sizes) + 8,), fill, tidy=1)
    if draft.chance(0.4):
        return f"{flat}.reshape{_subscript([str(size) for size in sizes])}"
    digits = [
        (size // low, low) for size in sizes for low in [draft.pick([n for n in (1, 2, 3, 4, 8) if size % n == 0])]
    ]
    strides = {}
    stride = 1
    for axis, place in draft.random.sample([(a, p) for a in range(len(sizes)) for p in (0, 1)], 2 * len(sizes)):
        strides[axis, place] = stride
        stride = stride * digits[axis][place]
    nested = tuple((strides[axis, 0], strides[axis, 1]) for axis in range(len(sizes)))
    offset = draft.between(0, 8)
    return f"{flat}.as_strided({tuple(digits)}, {nested}, {draft.scalar(offset) if draft.chance(0.3) else offset})"


def load(draft, shape=None, dtype=None, fill=None):
    shape = draft.shape() if shape is None else shape
    dtype = dtype or draft.dtype(formats.ALL + NIBBLES)
    fill = fill or draft.pick(("plain", "plain", "small", "wild"))
    axes = [ramp(draft, shape, axis) for axis in range(len(shape))]
    if len(axes) > 1 and draft.chance(0.15):  # two axes of the tile share one of the tensor
        (high, rows), (low, columns) = axes[-2:]
        axes[-2:] = [(f"({high} * {columns} + {low})", rows * columns)]
    elif axes and draft.chance(0.1):  # or the other way round
        text, reach = axes.pop()
        radix = draft.pick((2, 3, 4, 8))
        axes += [(f"{text} // {radix}", -(-reach // radix)), (f"{text} % {radix}", radix)]
    if not axes or draft.chance(0.3):
        axes.insert(0, (scattered(draft, shape, 4) if draft.tiles and draft.chance(0.4) else counter(draft), 4))
    if draft.chance(0.15):
        draft.random.shuffle(axes)
    if math.prod(reach for _, reach in axes) > 1 << 17:
        return load(draft, shape, dtype, fill)
    tensor = _view(draft, dtype, [_near(draft, reach) for _, reach in axes], fill)
    options = _maybe_mask(draft, shape) if draft.tiles else ""
    options += f", other={draft.pick((1, 2))}" * (dtype != "bool" and draft.chance(0.2))
    options += f", cache={draft.pick(('stream', 'l2'))!r}" * draft.chance(0.15)
    options += ", early=True" * draft.chance(0.15)
    return draft.let(f"fly.load({tensor}, {_subscript([text for text, _ in axes])}{options})")


def observe(draft, name, plainly=True):
    """Stores a variable in a new output."""
    draft.unread.discard(name)
    shape = draft.names[name].shape
    dtype = draft.names[name].dtype
    if dtype == "f4e2m1" and shape and shape[-1] % 2 == 0:
        plainly = True  # so that the store covers whole bytes
    elif dtype == "f4e2m1":
        name = f"{name}.to(fly.f16)"
        dtype = "f16"
    elif dtype in NIBBLES:
        name = f"{name}.to(fly.i8)"
        dtype = "i8"
    axes = [(along(shape, axis), size) if plainly else ramp(draft, shape, axis) for axis, size in enumerate(shape)]
    sizes = [reach if plainly else _near(draft, reach) for _, reach in axes]
    if math.prod(sizes) > 1 << 16:
        return observe(draft, draft.let(name))
    out = (draft.tensor if plainly else lambda *args: _view(draft, *args))(dtype, (draft.blocks, *sizes), "poison")
    indices = _subscript(["block", *(text for text, _ in axes)])
    options = "" if plainly else _maybe_mask(draft, shape)
    options += f", cache={draft.pick(('stream', 'l2'))!r}" * draft.chance(0.15)
    draft.write(f"fly.store({out}, {indices}, {name}{options})")


def store(draft):
    observe(draft, draft.read() or load(draft), plainly=False)


def _new_scratch(draft):
    shape = draft.shape(draft.pick((1, 2, 2, 3)))
    dtype = draft.dtype(formats.ALL[:-1])
    if draft.chance(0.4) or math.prod(shape) * formats.bits(dtype) > 1 << 16:
        draft.scratch.append((draft.tensor(dtype, (draft.blocks, *shape), "plain"), ["block"], shape))
        return
    name = draft.fresh("s")
    value = operand(draft, shape, dtype)
    draft.write(f"{name} = fly.shared({shape}, fly.{dtype})")
    draft.write(f"fly.store({name}, {_subscript([along(shape, axis) for axis in range(len(shape))])}, {value})")
    draft.scratch.append((name, [], shape))


def use_scratch(draft):
    """Reads and writes memory that other threads of the block have written."""
    if not draft.scratch or draft.chance(0.15):
        _new_scratch(draft)
    name, leading, sizes = draft.pick(draft.scratch)
    dtype = draft.names[name].dtype
    for action in draft.pick(("l", "s", "sl", "sl", "ls", "lsl", "al", "a", "ssl")):
        order = draft.random.sample(range(len(sizes)), len(sizes))
        shape = tuple(draft.pick((sizes[axis], sizes[axis], draft.between(1, sizes[axis]))) for axis in order)
        indices = [ramp(draft, shape, order.index(axis))[0] for axis in range(len(sizes))]
        if action == "l" and draft.chance(0.3):
            indices[-1] = scattered(draft, shape, sizes[-1])
        shape = np.broadcast_shapes(*(draft.value(index).shape for index in indices))
        place = f"{name}, {_subscript(leading + indices)}"
        options = _maybe_mask(draft, shape)
        if action == "l":
            draft.let(f"fly.load({place}{options})")
        elif action == "a" and dtype in _WORDS:
            kind = draft.pick(("add", "min", "max", "and", "or", "xor", "exchange", "cas"))
            values = [operand(draft, shape, dtype) for _ in range(1 + (kind == "cas"))]
            draft.let(f"fly.atomic_{kind}({place}, {', '.join(values)}{options}{_ordering(draft)})")
        else:
            draft.write(f"fly.store({place}, {operand(draft, shape, dtype)}{options})")


def slide(draft):
    """Updates a window of a tensor in place. Whether that needs a barrier depends on how the window moves."""
    size = draft.shape(1)[0]
    dtype = draft.dtype(("f32", "i32", "bf16", "i8"))
    tensor = draft.tensor(dtype, (draft.blocks, 6 * size), "plain", tidy=0.8)
    total = "1"
    starts = [f"{counter(draft)} * {draft.pick((1, size, size, size, max(size // 2, 1)))}" for _ in range(2)]
    starts = starts[: draft.between(1, 2)]
    for _ in range(draft.pick((1, 1, 2, 3))):
        read, written = (f"{tensor}[block, {draft.pick(starts)} + fly.arange({size})]" for _ in range(2))
        total = draft.let(f"{read} + {total}")
        draft.write(f"{written} = {total}")


def release(draft):
    publish = draft.chance(0.5)
    draft.write(f"fly.release_dependents(publish={publish}, before_wait={not publish and draft.chance(0.3)})")


def _ordering(draft):
    order = draft.pick(("acquire", "release", "acq_rel"))
    scope = draft.pick(("device", "system"))
    return f", order={order!r}, scope={scope!r}" * draft.chance(0.2)


def contend(draft):
    """An atomic that threads and blocks aim at the same elements."""
    dtype = draft.dtype((*_WORDS, *FLOATS))
    kinds = ("add", "min", "max", "and", "or", "xor")
    kind = draft.pick(kinds if dtype in _WORDS else kinds[:3] if dtype in ("f32", "f64") else kinds[:1])
    shape = draft.shape()
    size = draft.between(1, 40)
    if dtype in ("f16", "bf16"):
        if draft.enclosing:  # the sums would grow past what these types hold exactly
            return
        shape = (draft.between(1, 24),)
    value = operand(draft, shape, dtype if dtype in _WORDS else None, whole=True)
    value = value if dtype in _WORDS else small(draft, value, dtype)
    index = scattered(draft, shape, size) if draft.chance(0.7) else along(shape, len(shape) - 1)
    options = _maybe_mask(draft, shape) + _ordering(draft)
    draft.write(f"fly.atomic_{kind}({draft.tensor(dtype, (size,), 'small')}, {index}, {value}{options})")
