"""Writes `fly.dot`, alone and in pipelined loops. Operands are small whole numbers, so every sum is exact."""

from .accesses import counter, load, mask, operand, small

_OPERANDS = ("f16", "f16", "bf16", "bf16", "bf16", "f32", "f8e4m3fn", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f4e2m1")
_BYTES = ("i8", "i8", "u8")
_SIDES = (1, 3, 8, 8, 16, 16, 16, 17, 24, 32, 32, 40, 64, 64, 64, 128)
_DEPTHS = (1, 5, 8, 16, 16, 24, 32, 32, 32, 48, 64, 64, 64, 128, 128)


def _problem(draft):
    """Sizes and types that leave each thread little to do, even where there is no matrix instruction for them."""
    a = draft.pick(_OPERANDS)
    b = a if draft.chance(0.6) else draft.pick(_OPERANDS)
    if draft.chance(0.15):
        a = draft.pick(_BYTES)
        b = draft.pick(_BYTES)
    if draft.threads % 128 == 0 and "f32" not in (a, b) and draft.chance(0.4):  # sizes that suit `wgmma`
        sides = draft.pick((64, 64, 128)), draft.pick((8, 16, 24, 32, 64))
        return *draft.random.sample(sides, 2), draft.pick((32, 64, 64, 128)), a, b
    while True:
        rows = draft.pick(_SIDES)
        columns = draft.pick(_SIDES)
        depth = draft.pick(_DEPTHS)
        work = rows * columns * depth * (8 if "f32" in (a, b) else 1)
        if work <= 512 * draft.threads and (rows + columns) * depth <= min(48 * draft.threads, 8192):
            return rows, columns, depth, a, b


def _precision(draft, types):
    return ", precision='tf32'" * draft.chance(0.5 if "f32" in types else 0.05)


def _sums(draft, types):
    return draft.pick(("i32", "i32", "f32")) if types[0] in _BYTES else "f32"


def _group(draft, depth, types):
    """How many elements a scale covers, if there is to be one."""
    if {"f64", *_BYTES} & set(types):
        return None
    groups = [size for size in (16, 32, 32, 32, 48, 64, 128) if depth % size == 0]
    return draft.pick(groups) if groups and draft.chance(0.25) else None


def dot(draft):
    rows, columns, depth, *types = _problem(draft)
    batch = (draft.between(2, 3),) if rows * columns * depth <= 8192 and draft.chance(0.3) else ()
    shapes = [(*batch[: draft.between(0, 1)], rows, depth), (*batch[: draft.between(0, 1)], depth, columns)]
    if draft.chance(0.15):
        shapes[draft.between(0, 1)] = (depth,)
    if "f32" in types and draft.chance(0.3):
        types[types.index("f32")] = "f64"
    operands = []
    options = _precision(draft, types)
    for side, shape, dtype in zip("ab", shapes, types):
        loaded = draft.chance(0.7)
        operands.append(
            load(draft, shape, dtype, "small") if loaded else small(draft, operand(draft, shape, whole=True), dtype)
        )
        if group := _group(draft, depth, types):
            axis = len(shape) - 1 if side == "a" else max(len(shape) - 2, 0)
            sizes = (*shape[:axis], depth // group, *shape[axis + 1 :])
            exponent = f"{operand(draft, sizes, 'i32', whole=True)} % 3"
            options += f", {side}_scale=(({exponent} + 126) << 23).view(fly.f32).to(fly.{draft.pick(('e8m0', 'f32'))})"
    draft.unread -= set(operands)
    if draft.chance(0.4):
        shape = draft.value(f"fly.dot({', '.join(operands)})").shape
        operands.append(small(draft, operand(draft, shape), _sums(draft, types)))
    draft.let(f"fly.dot({', '.join(operands)}{options})")


def _side(draft, size):
    """The positions of an operand's rows or columns, and the tensor's size there."""
    text = f"fly.arange({size})"
    reach = size
    if draft.chance(0.5):
        text = f"(block * {size} + {text})"
        reach = size * draft.blocks
    elif draft.chance(0.3):
        text = f"({operand(draft, (size,), 'i32', whole=True)} % {size + 1})"
    name = draft.fresh("side")
    draft.write(f"{name} = {text}")
    return name, max(1, reach - draft.pick((0, 0, 0, 1, 5)))


def pipeline(draft, extra):
    """The main loop of a matrix product. `extra` writes whatever else stands in it."""
    rows, columns, depth, *types = _problem(draft)
    length = max(1, depth * draft.between(1, 5) - draft.pick((0, 0, 0, 1, depth // 2)))
    sides = [_side(draft, rows), _side(draft, columns)]
    groups = [_group(draft, depth, types), _group(draft, depth, types)]
    total = draft.fresh("total")
    start = draft.fresh("start")
    draft.write(f"{total} = fly.full({(rows, columns)}, {draft.between(0, 2)}, fly.{_sums(draft, types)})")
    stop = draft.pick((length, length, draft.scalar(length), draft.scalar(length), f"{counter(draft)} * {depth}"))
    at = draft.fresh("at") if draft.chance(0.2) else start  # a counter in place of the loop's variable
    first = draft.pick((0, 0, 0, depth, f"block * {depth}"))

    def fetch(side, dtype, fill, group=1):
        across, size = sides[side]
        deep = f"({at} // {group} + fly.arange({depth // group}))".replace(" // 1 ", " ")
        indices = [f"{across}[:, None]", deep] if side == 0 else [across, f"{deep}[:, None]"]
        sizes = [size, -(-length // group)]
        if draft.chance(0.3):
            indices.reverse(), sizes.reverse()
        tensor = draft.tensor(dtype, sizes, fill, tidy=0.85, order=(0, 1))
        shape = (rows, depth // group) if side == 0 else (depth // group, columns)
        options = f", mask={mask(draft, shape)}" if draft.chance(0.15) else ""
        options += ", cache='stream'" * draft.chance(0.2) + ", other=1" * (fill == "scales" or draft.chance(0.05))
        options += ", early=True" * draft.chance(0.2)
        return f"fly.load({tensor}, ({', '.join(indices)}){options})"

    if at != start:
        draft.write(f"{at} = block * 0 + {first}")
    with draft.inside(f"for {start} in fly.range({first}, {stop}, {depth}, {draft.stages()})", "staged"):
        draft.names[start] = draft.names["block"]
        known = len(draft.tiles)
        a, b = (draft.let(fetch(side, dtype, "small")) for side, dtype in enumerate(types))
        draft.unread -= {a, b}
        if types[0] not in _BYTES and draft.chance(0.15):
            a = f"{a}.to(fly.{draft.pick(('f16', 'bf16'))})"
        scales = "".join(
            f", {'ab'[side]}_scale={fetch(side, draft.pick(('e8m0', 'e8m0', 'f32')), 'scales', group)}"
            for side, group in enumerate(groups)
            if group
        )
        product = draft.pick(
            ("fly.dot({}, {}, {total}{})", "fly.dot({}, {}, {total}{})", "{total} + fly.dot({}, {}{})")
        )
        draft.write(f"{total} = {product.format(a, b, scales + _precision(draft, types), total=total)}")
        if at != start:
            draft.write(f"{at} += {depth}")
        extra(known)
    draft.let(total)
