"""Writes control flow, and whole programs."""

import numpy as np

from . import accesses, blocks, expressions, functions, products, tuples
from .accesses import counter, observe, operand, typed
from .draft import Draft
from .formats import FLOATS, INTEGERS

_SIMPLE = {
    accesses.load: 3,
    accesses.store: 2,
    accesses.use_scratch: 4,
    accesses.contend: 1,
    accesses.slide: 2,
    accesses.release: 0.3,
    tuples.load: 1,
    tuples.store: 0.5,
    tuples.use_scratch: 0.7,
    blocks.load_and_store: 1,
    blocks.exchange: 1.5,
    blocks.hand_on: 1,
    expressions.binary: 9,
    expressions.unary: 3,
    expressions.positions: 3,
    expressions.extremes: 3,
    expressions.select: 2,
    expressions.cast: 4,
    expressions.reshape: 4,
    expressions.permute: 3,
    expressions.subscript: 3,
    expressions.enlarge: 3,
    expressions.gather: 1,
    expressions.with_layout: 4,
    expressions.reduce: 7,
    expressions.topk: 0.3,
    functions.combine: 5,
    functions.assemble: 0.5,
    functions.randomise: 0.5,
    functions.approximate: 0.7,
    products.dot: 1.5,
}


def generate(seed):
    draft = Draft(seed)
    with np.errstate(all="ignore"):
        if draft.chance(0.25):
            _pipeline(draft)
            _statements(draft, draft.between(0, 2))
        else:
            accesses.load(draft)
            _statements(draft, draft.between(2, 8))
        _observe_unread(draft, 0)
    return draft.text()


def _statements(draft, count):
    for _ in range(count):
        nested = _NESTED if len(draft.enclosing) < 3 and len(draft.lines) < 30 else {}
        draft.weighted(_SIMPLE | nested)(draft)


def _observe_unread(draft, known):
    for name in draft.tiles[known:]:
        if name in draft.unread:
            observe(draft, name)


def _condition(draft, depth=1):
    if depth and draft.chance(0.25):
        return f"({draft.pick(('', 'not '))}{_condition(draft, 0)} {draft.pick(('and', 'or'))} {_condition(draft, 0)})"
    if draft.chance(0.2) and (name := draft.read(lambda tile: tile.shape)):
        return f"fly.sum({typed(draft, name, 'i32')}) % 2 == 0"
    return f"{counter(draft)} {draft.pick(('<', '>', '>=', '==', '!=', '% 2 =='))} {draft.between(0, 2)}"


def _carried(draft):
    """Copies of some variables, for a branch or loop to assign to."""
    return [draft.let(draft.read() or accesses.load(draft)) for _ in range(draft.pick((0, 1, 1, 2, 3)))]


def _assign(draft, name):
    tile = draft.names[name]
    value = operand(draft, tile.shape, tile.dtype, whole=True)
    if tile.dtype in INTEGERS + FLOATS and draft.chance(0.7):
        value = f"{name} {draft.pick('++-*')} {draft.pick((value, value, value, 1, 2))}"
    draft.write(f"{name} = {value}")


def _leave(draft):
    """A `break`, `continue` or `return`, if the statements around it allow one."""
    loops = [kind for kind in draft.enclosing if kind != "if"]
    ways = ["return"] * ("staged" not in loops) + ["continue"] * bool(loops) + ["break"] * 2 * (loops[-1:] == ["loop"])
    if ways:
        with draft.inside(f"if {_condition(draft)}", "if"):
            draft.write(draft.pick(ways), run=False)


def _body(draft, carried):
    known = len(draft.tiles)
    lines = len(draft.lines)
    steps = [lambda: _statements(draft, 1)] * draft.between(0, 3) + [lambda: _leave(draft)] * draft.chance(0.3)
    steps += [lambda name=name: _assign(draft, name) for name in carried if draft.chance(0.8)]
    for step in draft.random.sample(steps, len(steps)) if draft.chance(0.5) else steps:
        step()
    for name in draft.tiles[known:]:
        if name in draft.unread and carried and draft.chance(0.5):  # so that every iteration shows in the result
            total = draft.pick(carried)
            if draft.names[total].dtype in INTEGERS + FLOATS:
                digest = f"(fly.sum({typed(draft, name, 'i32')}) % 61).to(fly.{draft.names[total].dtype})"
                draft.write(f"{total} = {total} + {digest}")
    _observe_unread(draft, known)
    if len(draft.lines) == lines:
        draft.write("pass")


def _branch(draft):
    carried = _carried(draft)
    for header in (f"if {_condition(draft)}", "else")[: draft.between(1, 2)]:
        with draft.inside(header, "if"):
            _body(draft, carried)
    draft.unread.update(carried)


def _loop(draft):
    carried = _carried(draft)
    index = draft.fresh("i")
    low, high = (draft.pick((number, counter(draft))) for number in (draft.between(-1, 1), draft.between(0, 4)))
    bounds = draft.pick((f"{high}", "3", f"{low}, {high} + 2", f"{low}, {high} + 4, 2", f"{high}, {low} - 2, -1"))
    form = draft.pick(("for", "for", "for", "staged", "staged", "while", "static"))
    draft.names[index] = draft.names["block"]
    if form == "while":
        draft.write(f"{index} = block * 0")
    header = {
        "for": f"for {index} in range({bounds})",
        "staged": f"for {index} in fly.range({bounds}, {draft.stages()})",
        "while": f"while {index} < {high}",
        "static": f"for {index} in fly.static_range(2)",
    }[form]
    with draft.inside(header, "staged" if form == "staged" else "loop"):
        if form == "while":
            draft.write(f"{index} = {index} + 1")
        elif form == "static":
            draft.write(f"{index} = fly.full((), {index}, fly.i64)", run=False)
        draft.counters += [index] * 2
        known = len(draft.tiles)
        if form == "staged" and draft.chance(0.4):
            draft.counters.append(draft.fresh("c"))
            draft.write(f"{draft.counters[-1]} = {draft.tensor('i32', (6,), 'small')}[{index}]")
        if form == "staged":
            accesses.load(draft, draft.names[carried[0]].shape if carried else None)
        _body(draft, carried)
        _observe_unread(draft, known)
    draft.unread.update(carried)


def _sweep(draft):
    """A loop that only updates memory in place, so that no other statement's barrier hides a missing one."""
    index = draft.fresh("i")
    staged = draft.chance(0.5)
    draft.names[index] = draft.names["block"]
    bounds = f"{draft.pick((3, draft.scalar(4)))}, {draft.stages()}" if staged else "3"
    with draft.inside(f"for {index} in fly.range({bounds})", "staged"):
        draft.counters += [index] * 3
        known = len(draft.tiles)
        accesses.slide(draft)
        draft.unread -= set(draft.tiles[known:])


def _guard(draft):
    """Both arms make comparisons that the condition decides, or just fails to."""
    a = counter(draft)
    b = draft.pick((counter(draft), draft.between(0, 2)))
    symbols = ("<", "<=", ">", ">=")
    for header in (f"if {draft.pick(('', 'not '))}{a} {draft.pick(symbols)} {b}", "else"):
        with draft.inside(header, "if"):
            observe(draft, draft.let(f"{a} + fly.arange(-1, 2)[{draft.between(0, 2)}] {draft.pick(symbols)} {b}"))
            observe(draft, draft.let(f"fly.stack([{', '.join(f'{a} {symbol} {b}' for symbol in symbols)}], 0)"))


def _pipeline(draft):
    def extra(known):
        _statements(draft, draft.pick((0, 0, 0, 1, 2)))
        _observe_unread(draft, known)

    products.pipeline(draft, extra)


_NESTED = {_branch: 5, _guard: 1.5, _loop: 6, _sweep: 2, _pipeline: 0.3}
