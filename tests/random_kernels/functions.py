"""Writes the builtins that take a function, the random numbers, and the approximate maths."""

from .accesses import counter, operand, small, typed
from .expressions import any_tile
from .formats import FLOATS, INTEGERS

_COMMUTATIVE = ("lambda a, b: a + b", "lambda a, b: a ^ b", "fly.maximum", "lambda a, b: a * b")
_AFFINE = "lambda a, b, c, d: (a * c, b * c + d)"
_LAST_FLAGGED = "lambda flag, x, later_flag, later: (flag | later_flag, fly.where(later_flag, later, x))"
_FIRST_LARGEST = "lambda key, x, its_key, its: (fly.maximum(key, its_key), fly.where(its_key > key, its, x))"

# For each vendor, the same as the function.
_ASSEMBLY = [
    ("i32", "lambda a, b: a + b", "add.s32 $0, $1, $2;", "v_add_u32 $0, $1, $2"),
    ("u16", "fly.minimum", "min.u16 $0, $1, $2;", "v_min_u16 $0, $1, $2"),
    ("f32", "lambda a, b: a * b", "mul.rn.f32 $0, $1, $2;", "v_mul_f32 $0, $1, $2"),
    ("f64", "lambda a, b: a + b", "add.rn.f64 $0, $1, $2;", "v_add_f64 $0, $1, $2"),
]


def _associative(draft, x):
    """Tiles, and a function for them that is exactly associative. Most do not commute."""
    shape = draft.names[x].shape
    dtype = draft.dtype(INTEGERS)
    form = draft.pick(("one", "side", "affine", "affine", "flagged", "largest"))
    if form == "one":
        return [typed(draft, x, dtype)], draft.pick(_COMMUTATIVE)
    if form == "side":
        return [x], f"lambda a, b: {draft.pick('ab')}"
    other = operand(draft, shape, dtype)
    if form == "affine":
        return [f"({other} | 1)", typed(draft, x, dtype)], _AFFINE
    return ([f"({other} % 5 == 0)", x], _LAST_FLAGGED) if form == "flagged" else ([other, x], _FIRST_LARGEST)


def combine(draft):
    x = any_tile(draft, 1)
    tiles, function = _associative(draft, x)
    axis = draft.between(0, draft.names[x].ndim - 1)
    if draft.chance(0.6):
        call = f"associative_scan({{}}, {axis}, {function}, reverse={draft.chance(0.4)})"
    else:
        call = f"reduce({{}}, {draft.pick((axis, axis, None))}, {function}, keepdims={draft.chance(0.5)})"
    results = draft.fresh("combined")
    draft.write(f"{results} = fly.{call.format('(' + ', '.join(tiles) + ',)')}")
    for index in range(draft.between(0, len(tiles) - 1), len(tiles)):
        draft.let(f"{results}[{index}]")


def assemble(draft):
    dtype, meaning, nvidia, amd = draft.pick(_ASSEMBLY)
    a = typed(draft, any_tile(draft), dtype)
    b = operand(draft, draft.value(a).shape, dtype)
    texts = draft.random.sample([f"nvidia={nvidia!r}", f"amd={amd!r}"], draft.between(1, 2))
    draft.let(f"fly.inline_asm({meaning}, {a}, {b}, {', '.join(texts)})")


def randomise(draft):
    """Only the sign of a normal number is fixed to the bit."""
    seed = draft.pick((counter(draft), draft.scalar(draft.between(-(2**63), 2**63 - 1)), draft.between(0, 2**33)))
    offset = typed(draft, any_tile(draft), draft.dtype(INTEGERS))
    name = draft.pick(("randint", "rand", "randn"))
    call = f"fly.{name}4x({seed}, {offset})[{draft.between(0, 3)}]" if draft.chance(0.5) else None
    draft.let((call or f"fly.{name}({seed}, {offset})") + " > 0" * (name == "randn"))


def approximate(draft):
    """On whole numbers up to 3, none of these comes near a tie once it is scaled. So rounding hides the error."""
    x = small(draft, any_tile(draft), draft.pick(FLOATS[:1] * 2 + ("f64",)))
    y = small(draft, operand(draft, draft.value(x).shape), "f32")
    forms = [f"fly.{name}({x})" for name in ("log", "log1p", "expm1", "softplus")] + [f"fly.pow({x}, {y})"]
    draft.let(f"fly.round({draft.pick(forms)} * 16)")
