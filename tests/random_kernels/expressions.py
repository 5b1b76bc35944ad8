"""Writes arithmetic, rearrangements and reductions whose results the language fixes to the bit.

It leaves open the bits of a NaN, which zero is the larger, and the order of a float sum. So NaNs are replaced before
their bits are read, `+ 0.0` follows a float minimum or maximum, and float sums take small whole numbers.
"""

import math

from . import formats
from .accesses import along, counter, load, mask, operand, scattered, small, typed
from .formats import FLOATS, INTEGERS, NIBBLES, SIGNED, STORAGE, UNSIGNED, bits, is_float

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def any_tile(draft, rank=0):
    return draft.read(lambda tile: tile.ndim >= rank) or load(draft, draft.shape(max(rank, draft.between(1, 3))))


def _number(draft, rank=0):
    name = any_tile(draft, rank)
    dtype = draft.names[name].dtype
    choices = FLOATS if dtype in STORAGE else INTEGERS if dtype in ("bool", *NIBBLES) else [dtype]
    return typed(draft, name, draft.dtype(choices))


def _literal(draft, dtype):
    if is_float(dtype):
        return repr(draft.pick((0.0, -0.0, 1.0, -1.0, 0.5, 2, 3, 0.1, -7.25, 1e-3, 1e4, 1e-40, 3e38)))
    top = (1 << bits(dtype) - (dtype in SIGNED)) - 1
    negative = (-1, -2, -3, -8, -top - 1) * (dtype in SIGNED)
    return repr(draft.pick((0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 16, 31, 32, 100, top, top // 2 + 1, *negative)))


def _partner(draft, text):
    """A tile that may be combined with this one, and may make the result larger."""
    tile = draft.value(text)
    shape = tile.shape if tile.shape or draft.chance(0.5) else draft.shape()
    for axis in range(len(shape)):
        if shape[axis] == 1 and math.prod(shape) * (size := draft.pick((2, 3, 8, 16, 33))) <= draft.room:
            shape = (*shape[:axis], size, *shape[axis + 1 :])
    family = next(each for each in (FLOATS, SIGNED, UNSIGNED) if tile.dtype in each)
    return operand(
        draft, shape, tile.dtype if draft.chance(0.75) else draft.pick(family + FLOATS[: draft.between(0, 1)])
    )


def _without_nan(draft, text):
    return f"fly.where(fly.isnan({text}), 1, {text})" if is_float(draft.value(text).dtype) else text


def _one_zero(draft, text):
    return f"{text} + 0.0" if is_float(draft.value(text).dtype) else text


def binary(draft):
    a = _number(draft)
    b = _literal(draft, draft.value(a).dtype) if draft.chance(0.35) else _partner(draft, a)
    floating = is_float(draft.value(f"{a} + {b}").dtype)
    symbols = (
        ("/", "*", "+", draft.pick(("fmin", "fmax")))
        if floating
        else ("&", "|", "^", "//", "//", "%", "%", "<<", ">>", "cdiv")
    )
    rare = ("/", "//", "%") * draft.chance(0.1)
    symbol = draft.pick(("+", "+", "-", "*", "minimum", "maximum", draft.pick(_COMPARISONS), *symbols, *rare))
    if symbol in ("<<", ">>"):
        return draft.let(f"{a} {symbol} {draft.pick((b, f'({b} & 15)', draft.between(0, 9)))}")
    a, b = draft.random.sample((a, b), 2) if draft.chance(0.3) else (a, b)
    draft.let(_one_zero(draft, f"fly.{symbol}({a}, {b})") if symbol.isalpha() else f"{a} {symbol} {b}")


def unary(draft):
    x = _number(draft)
    forms = ["-{}", "fly.abs({})", f"{{}} ** {draft.between(1, 4)}"]
    if draft.value(x).dtype in INTEGERS:
        return draft.let(draft.pick([*forms, "~{}"]).format(x))
    names = ("sqrt", "floor", "ceil", "trunc", "round", "isnan", "isinf")
    form = draft.pick([*forms, *(f"fly.{name}({{}})" for name in names), "fma", "fma", "copysign"])
    if form == "fma":
        b = _partner(draft, x)
        return draft.let(f"fly.fma({x}, {b}, {operand(draft, draft.value(f'{x} * {b}').shape, draft.dtype(FLOATS))})")
    draft.let(f"fly.copysign({x}, {_without_nan(draft, _partner(draft, x))})" if form == "copysign" else form.format(x))


def positions(draft):
    """Integer arithmetic that the compiler can reason about, as it does for indices."""
    shape = draft.shape()

    def term(depth):
        if not depth:
            leaf = along(shape, draft.between(0, len(shape) - 1)) if draft.chance(0.6) else counter(draft)
            return typed(draft, leaf, draft.pick(SIGNED)) if draft.chance(0.2) else leaf
        a = term(depth - 1)
        b = term(draft.between(0, depth - 1))
        number = draft.pick((1, 2, 3, 4, 6, 8, 16, 32, -1, -4))
        forms = [f"({a} {symbol} {number})" for symbol in ("+", "-", "*", "*", "//", "//", "%", "%", "&", "|", "^")]
        forms += [f"({a} {symbol} {b})" for symbol in ("+", "+", "+", "-", "-", "*", "//", "%")]
        forms += [f"({a} {symbol} {draft.between(0, 5)})" for symbol in ("<<", ">>")]
        forms += [f"fly.{name}({a}, {draft.pick((b, number))})" for name in ("minimum", "maximum", "cdiv")]
        return draft.pick([*forms, f"fly.where({a} {draft.pick(_COMPARISONS)} {number}, {a}, {b})"])

    draft.let(term(draft.between(1, 4)))


def select(draft):
    a = any_tile(draft)
    shape = draft.names[a].shape
    dtype = draft.names[a].dtype
    if dtype == "bool" and draft.chance(0.7):
        return draft.let(f"{draft.pick(('', '~'))}{a} {draft.pick('&|^')} {mask(draft, shape)}")
    b = _literal(draft, dtype) if dtype in INTEGERS + FLOATS and draft.chance(0.4) else operand(draft, shape, dtype)
    draft.let(f"fly.where({mask(draft, shape)}, {', '.join(draft.random.sample((a, b), 2))})")


def cast(draft):
    x = any_tile(draft)
    dtype = draft.pick(formats.ALL + NIBBLES)
    tile = draft.names[x]
    grows = bits(tile.dtype) / bits(dtype)
    whole = (tile.shape or (1,))[-1] * grows % 1 == 0 and math.prod(tile.shape) * grows <= draft.room
    if whole and "bool" not in (dtype, tile.dtype) and draft.chance(0.4):
        return draft.let(f"{_without_nan(draft, x)}.view(fly.{dtype})")
    draft.let(f"{x}.to(fly.{dtype})")


def reshape(draft):
    x = any_tile(draft, 1)
    rest = math.prod(draft.names[x].shape)
    sizes = []
    for _ in range(draft.pick((0, 1, 1, 1, 2, 3))):
        sizes.append(draft.pick([size for size in range(1, rest + 1) if rest % size == 0]))
        rest //= sizes[-1]
    draft.let(f"{x}.reshape({tuple(draft.random.sample([*sizes, rest], len(sizes) + 1))})")


def permute(draft):
    x = any_tile(draft, 2)
    rank = draft.names[x].ndim
    draft.let(f"{x}.permute({tuple(draft.random.sample(range(rank), rank)) if rank > 2 else (1, 0)})")


def subscript(draft):
    x = any_tile(draft, 1)
    items = []
    for size in draft.names[x].shape:
        start = draft.pick((0, size // 2, draft.between(0, size - 1)))
        part = f"{start}:{draft.between(start + 1, size)}"
        items.append(
            draft.pick((":", ":", str(start), part, part, f"{start}:", f"{start % 2}::2", "::-1", f"{part}:3"))
        )
    if len(items) < 4 and draft.chance(0.3):
        items.insert(draft.between(0, len(items)), "None")
    draft.let(f"{x}[{', '.join(items)}]")


def enlarge(draft):
    x = draft.read(lambda tile: 2 * math.prod(tile.shape) <= draft.room and tile.ndim < 4)
    if x is None:
        return
    shape = draft.names[x].shape
    dtype = draft.names[x].dtype
    most = draft.room // math.prod(shape)
    axis = draft.between(0, len(shape))
    form = draft.pick(("broadcast", "stack", "concatenate"))
    if form == "broadcast":
        wider = (*shape[:axis], draft.between(2, min(most, 40)), *shape[axis:])
        draft.let(f"fly.broadcast_to({x}[{':, ' * axis}None], {wider})")
    elif form == "stack" or axis == len(shape):
        others = [operand(draft, shape, dtype, whole=True) for _ in range(draft.between(1, min(most - 1, 3)))]
        draft.let(f"fly.stack([{', '.join([x, *others])}], {axis})")
    else:
        other = (*shape[:axis], draft.pick((shape[axis], draft.between(1, shape[axis]))), *shape[axis + 1 :])
        draft.let(f"fly.concatenate([{x}, {operand(draft, other, dtype, whole=True)}], {axis})")


def gather(draft):
    x = any_tile(draft, 1)
    shape = draft.names[x].shape
    axis = draft.between(0, len(shape) - 1)
    count = draft.between(1, shape[axis])
    if draft.chance(0.5):
        return draft.let(f"{x}[{':, ' * axis}{scattered(draft, draft.pick(((), (count,))), shape[axis])}]")
    result = (*shape[:axis], count, *shape[axis + 1 :])
    draft.let(f"fly.take_along_axis({x}, fly.broadcast_to({scattered(draft, result, shape[axis])}, {result}), {axis})")


def with_layout(draft):
    """Deals the binary digits of a thread's number among the axes, and leaves a few to replicate the tile."""
    x = any_tile(draft, 1)
    shape = draft.names[x].shape
    needed = list(shape)
    axes = [[] for _ in shape]
    strides = [1 << bit for bit in range((draft.threads & -draft.threads).bit_length() - 1)]
    for stride in draft.random.sample(strides, len(strides)) if draft.chance(0.3) else strides:
        open_axes = [axis for axis, size in enumerate(needed) if size > 1]
        if open_axes and draft.chance(0.9):
            axis = draft.pick((open_axes[-1], draft.pick(open_axes)))
            axes[axis].insert(0, f"t2@{stride}")
            needed[axis] = -(-needed[axis] // 2)
    if math.prod(needed) > 32:
        return
    for factors, size in zip(axes, needed):
        low = draft.pick([n for n in (1, 2, 3, 4, 8) if n <= size])
        factors.insert(draft.pick((len(factors), draft.between(0, len(factors)))), f"r{low}")
        factors.insert(0, f"r{-(-size // low)}")
    draft.let(f"fly.with_layout({x}, {', '.join(map(' '.join, axes))!r})")


def reduce(draft):
    name = draft.weighted(
        {"sum": 8, "max": 3, "min": 2, "prod": 1, "any": 1, "all": 1, "argmax": 1, "argmin": 1}
        | {"nanmax": 1, "nanmin": 1, "cumsum": 4, "cumprod": 1, "cummax": 1, "cummin": 1}
    )
    x = _number(draft, 1)
    tile = draft.value(x)
    if is_float(tile.dtype) and name.endswith("sum"):
        x = small(draft, x, tile.dtype)
    elif name.endswith("prod"):
        x = f"fly.where({x} < 0, -1.0, 1.0)" if is_float(tile.dtype) else f"({x} | 1)"
    axis = draft.between(0, tile.ndim - 1)
    if not name.startswith("cum"):
        some = axis if name.startswith("arg") else tuple(draft.random.sample(range(tile.ndim), axis + 1))
        axis = f"{draft.pick((axis, axis, axis, some, None))}, keepdims={draft.chance(0.5)}"
    text = f"fly.{name}({x}, {axis})"
    draft.let(_one_zero(draft, text) if name.endswith(("min", "max")) else text)


def topk(draft):
    x = _number(draft, 1)
    shape = draft.value(x).shape
    axis = draft.between(0, len(shape) - 1)
    if math.prod(shape) // shape[axis] > 16:
        return
    pair = draft.fresh("best")
    draft.write(f"{pair} = fly.topk({x}, {draft.between(1, min(shape[axis], 20))}, {axis})")
    draft.let(f"{pair}[0]"), draft.let(f"{pair}[1]")


def extremes(draft):
    """Chains of integer arithmetic near the ends of each type's range, where the compiler's proofs are thinnest."""
    size = draft.pick((2, 8, 33))

    def leaf(dtype):
        edge = draft.pick((1, -1)) * ((1 << draft.pick((0, 4, 7, 15, 31, 31, 32, 62))) - draft.pick((0, 1, 16)))
        wild = f"{draft.tensor(draft.pick(INTEGERS), (size,), 'wild')}[fly.arange({size})]" if draft.chance(0.4) else ""
        return typed(draft, wild or draft.pick((f"fly.arange({size})", "block", None)) or draft.scalar(edge), dtype)

    def term(dtype, depth):
        if not depth:
            return leaf(dtype)
        if draft.chance(0.2):
            return typed(draft, term(draft.pick(INTEGERS), depth - 1), dtype)
        a = term(dtype, depth - 1)
        b = _literal(draft, dtype) if draft.chance(0.5) else term(dtype, draft.between(0, depth - 1))
        forms = [f"({a} {symbol} {b})" for symbol in ("+", "+", "-", "-", "*", "*", "//", "%", "&", "|", "^")]
        forms += [f"({a} {symbol} {draft.pick((b, draft.between(0, bits(dtype))))})" for symbol in ("<<", ">>")]
        forms += [f"({b} - {a})", f"(-{a})", f"fly.abs({a})", f"fly.minimum({a}, {b})", f"fly.maximum({a}, {b})"]
        forms += [f"fly.where({a} {symbol} {b}, {_literal(draft, dtype)}, {a})" for symbol in _COMPARISONS[::2]]
        return draft.pick(forms)

    dtype = draft.pick((*INTEGERS, "i64", "i64", "u64", "i32"))
    a, b = (draft.let(term(dtype, draft.between(1, 3))) for _ in range(2))
    draft.let(draft.pick((*(f"{a} {symbol} {b}" for symbol in _COMPARISONS), f"{a}.to(fly.f32)")))
    draft.unread.update((a, b))
