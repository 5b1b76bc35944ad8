"""Writes Python programs that keep their state in many ways, and change it under nested control flow.

    python tests/random_python.py 0 2000

Each runs as plain Python and as a kernel. The kernel must give the same numbers, or be refused. One that keeps only
numbers, in places of a fixed size, must not be refused.
"""

import linecache
import random
import sys
import textwrap
from typing import NamedTuple

import torch

import flydsl as fly

PRELUDE = """
import collections, dataclasses, functools, itertools, operator, types, weakref, numpy, flydsl as fly

@dataclasses.dataclass(slots=True)
class Slotted:
    value: int

class Account:
    def __init__(self, value): self.__value = value
    @property
    def value(self): return self.__value
    def put(self, value):
        self.__value = value
        return value

def enclosed(value):
    def get(): return value
    def put(new):
        nonlocal value
        value = new
    return get, put

def cycle(*values):
    while True:
        yield from values
"""
INPUTS = 5, 4


class Store(NamedTuple):
    """Text in which `#` stands for its number, and `@` for a value."""

    setup: str
    read: str
    write: str
    host: str = ""  # at the top of the module


CARRIED = [
    Store("v# = @", "v#", "v# = @"),
    Store("v# = [1, @]", "v#[1]", "v#[-1] = @"),
    Store("v# = ([{'k': @}],)", "v#[0][0]['k']", "v#[0][0].update(k=@)"),
    Store("v# = types.SimpleNamespace(x=@)", "v#.x", "setattr(v#, 'x', @)"),
    Store("v# = Slotted(@)", "v#.value", "v#.value = @"),
    Store("v# = Account(@)\nput# = v#.put", "v#.value", "put#(@)"),
    Store("get#, put# = enclosed(@)", "get#()", "put#(@)"),
    Store("v# = {'k': @}\ndef put#(x): v#['k'] = x", "v#['k']", "put#(@)"),
    Store("v# = [@]\nput# = functools.partial(operator.setitem, v#, 0)", "v#[0]", "put#(@)"),
    Store("v# = collections.deque([0, 1, @], maxlen=3)", "v#[0]", "v#.append(@)"),
    Store("v# = collections.deque([2, @])", "v#[1]", "v#.rotate()"),
    Store("v# = collections.UserDict(k=@)", "v#['k']", "v#['k'] = @"),
    Store("v# = collections.ChainMap({'k': @})", "v#['k']", "v#['k'] = @"),
    Store("v# = Account(@)\nref# = weakref.ref(v#)", "v#.value", "ref#().put(@)"),
    Store("v# = type('Local', (), {'x': @})", "v#().x", "v#.x = @"),
    Store("def v#(): return v#.x\nv#.x = @", "v#()", "v#.x = @"),
    Store("def v#(x=None, kept=[@]):\n    kept[0] = kept[0] if x is None else x\n    return kept[0]", "v#()", "v#(@)"),
    Store("v# = [0, 1, @]", "v#[0]", "v# = [*v#[1:], @]"),
    Store("v#, w# = [1], [@]", "v#[0]", "w#[0] = @\nv#, w# = w#, v#"),
    Store("v# = Slotted(@)", "v#.value", "v# = Slotted(@)"),
    Store("", "G#['k']", "G#['k'] = @", "G# = {'k': 3}"),
    Store("", "G#", "put#(@)", "G# = 3\ndef put#(x):\n    global G#\n    G# = x"),
    Store("", "C#().x", "C#.put(@)", "class C#:\n    x = 3\n    @classmethod\n    def put(cls, x): cls.x = x"),
    Store("", "G#.value", "G#.put(@)", "G# = Account(3)"),
    Store("", "get#()", "put#(@)", "get#, put# = enclosed(3)"),
    Store("", "1", "LOG#.append(@)", "LOG# = []"),
    Store("", "square#(3)", "square#(2)", "M# = {}\ndef square#(n): return M#.setdefault(n, n * n)"),
    Store("", "square#(3)", "square#(2)", "@functools.cache\ndef square#(n): return n * n"),
]
DOUBTFUL = [
    Store("v# = [@]", "len(v#)", "v#.append(@)"),
    Store("v# = [@]\npush# = v#.append", "int(len(v#) > 2)", "push#(1)"),
    Store("v# = collections.deque([1, 2, 3])", "sum(v#)", "v#.clear()\nv#.append(@)"),
    Store("v# = set()", "len(v#) % 2", "v#.add(?)"),
    Store("v# = set()", "int(1 in v# and 2 not in v#)", "v#.symmetric_difference_update({?})"),
    Store("v# = collections.defaultdict(int)", "v#[1]", "v#[?] += 1"),
    Store("v# = collections.defaultdict(list)", "len(v#[1])", "v#[?].append(1)"),
    Store("v# = collections.OrderedDict(x=1, y=@)", "next(iter(v#.values()))", "v#.move_to_end(next(iter(v#)))"),
    Store("v# = {'x': 1, 'y': @}", "next(iter(v#.values()))", "v# = dict(reversed(v#.items()))"),
    Store("v# = iter([0, 0, 0, 5] * 999)", "next(v#)", "next(v#)"),
    Store("v# = cycle(1, 1, 2)", "next(v#)", "next(v#)"),
    Store("v# = zip([1, 2], [3, 4])", "sum(x * y for x, y in v#)", "list(v#)"),
    Store("v# = numpy.zeros(2, int)", "int(v#[0])", "v#[0] += 1"),
    Store("v# = bytearray(1)", "v#[0]", "v#[0] = ?"),
    Store("v# = Account('x')", "len(v#.value)", "v#.put('y' * ?)"),
    Store("v# = Slotted(None)", "(0 if v#.value is None else v#.value)", "v#.value = @"),
    Store("v# = types.SimpleNamespace()", "getattr(v#, 'x', 0)", "v#.x = ?"),
    Store("v#, w# = [1], [@]\nu# = v#", "(v#[0] + 2 * w#[0])", "u# = v# if @ % 2 else w#\nu#[0] = @"),
    Store("v#, w# = [1], [@]\nu# = v# if a > b else w#", "u#[0]", "v#[0] = @"),
    Store("v#, w# = [1], [@]\nu# = v# if a > b else w#", "u#[0]", "u#[0] = @"),
    Store("v# = w# = [@]", "(v#[0] + 2 * w#[0])", "v#[0] = @\nv# = [?]"),
    Store("v#, w# = [1], [@]", "(v#[0] + 2 * w#[0])", "v#[0] = @\nv# = w# = [?]"),
    Store("v#, w#, u# = [1], [2], [@]", "v#[0]", "u#[0] = @\nu#, w# = w#, v#"),
    Store("v#, w# = Account(1), Account(@)\nu# = v#", "int(u# is v#)", "u# = w#"),
    Store("", "next(G#)", "next(G#)", "G# = itertools.count()"),
    Store("", "len(G#)", "G#.append(1)", "G# = []"),
    Store("", "first#()", "first#()", "M# = {}\ndef first#(): return [int(1 not in M#), M#.setdefault(1)][0]"),
]


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.may_be_refused = seed % 2 == 1
        stores = [self.random.choice(DOUBTFUL)] if self.may_be_refused else []
        stores += self.random.sample(CARRIED, 3 - 2 * len(stores))
        self.stores = [Store(*(text.replace("#", str(n)) for text in store)) for n, store in enumerate(stores)]
        self.numbers = ["a", "b"]
        self.loops = 0

    def fill(self, text, value):
        for mark, make in (("@", value), ("?", lambda: str(self.random.randint(1, 2)))):
            first, *parts = text.split(mark)
            text = first + "".join(make() + part for part in parts)
        return text

    def atom(self):
        reads = [store.read for store in self.stores]
        return self.random.choice([*self.numbers, *reads, *reads, str(self.random.randint(0, 5))])

    def value(self):
        plain = [self.atom(), f"({self.atom()} + 3 * {self.atom()} + 1) % 97"]
        chosen = [f"({self.atom()} if {self.test()} else {self.atom()})", f"({self.atom()} or {self.atom()})"]
        return f"({self.random.choice(plain * 3 + chosen)})"

    def test(self):
        number = self.random.choice(self.numbers)
        forms = "{} > 1", "{} % 2", "{} < {}", "{} > 2 and {} > 1", "not {} or {} % 2", "1 <= {} <= abs({})"
        return self.random.choice(forms).format(number, self.atom())

    def block(self, depth, in_loop):
        return "\n".join(self.statement(depth, in_loop) for _ in range(self.random.randint(1, 2)))

    def nested(self, heading, depth, in_loop):
        return f"{heading}:\n{textwrap.indent(self.block(depth + 1, in_loop), '    ')}"

    def statement(self, depth, in_loop):
        kinds = ["write"] * 4 + ["total"] + ["if", "if", "else", "for", "while", "unrolled", "exit"] * (depth < 2)
        kind = self.random.choice(kinds)
        if kind == "write":
            return self.fill(self.random.choice(self.stores).write, self.value)
        if kind == "total":
            return f"total = (5 * total + {self.value()}) % 1009"
        if kind == "exit":
            leave = self.random.choice(["return total"] + ["break", "continue"] * in_loop)
            return f"if {self.test()}:\n    {leave}"
        if kind in ("if", "else"):
            arms = [f"if {self.test()}", "else"][: 1 + (kind == "else")]
            return "\n".join(self.nested(heading, depth, in_loop) for heading in arms)
        return self.loop(kind, depth)

    def loop(self, kind, depth):
        self.loops += 1
        counter = f"i{self.loops}"
        bound = self.random.choice(["a", "b", "3"])
        heading = {
            "for": f"for {counter} in range({bound})",
            "unrolled": f"for {counter} in (0, 2)",
            "while": f"{counter} = Account(a - a)\nwhile {counter}.put({counter}.value + 1) <= {bound}",
        }[kind]
        self.numbers.append(f"{counter}.value" if kind == "while" else counter)
        text = self.nested(heading, depth, True)
        self.numbers.pop()
        return text

    def module(self):
        setup = [self.fill(store.setup, lambda: self.random.choice(["a", "b", "2"])) for store in self.stores]
        statements = [self.statement(0, False) for _ in range(3)]
        reads = [store.read for store in self.stores if self.random.random() < 0.8]
        result = " + ".join(["total", *(f"{1000 * 100**n} * ({read})" for n, read in enumerate(reads))])
        body = textwrap.indent("\n".join(["total = 0", *setup, *statements, f"return {result}"]), "    ")
        return "\n".join([PRELUDE, *(store.host for store in self.stores), "@fly.func", "def program(a, b):", body, ""])


@fly.kernel(threads=32)
def tabulate(out, program: fly.Constexpr):
    a = fly.block_id(0)
    b = fly.block_id(1)
    out[a, b] = program(a, b)


def outcome(seed):
    """ "right", or "refused" where that is allowed. Anything else is an AssertionError that shows the program."""
    writer = Writer(seed)
    text = writer.module()
    file = f"<random python {seed}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    code = compile(text, file, "exec")

    def fresh():
        exec(code, scope := {"__name__": "generated"})
        return scope["program"]

    expected = [[fresh()(a, b) for b in range(INPUTS[1])] for a in range(INPUTS[0])]
    out = torch.full(INPUTS, -1)
    try:
        tabulate[INPUTS](out, fresh())
    except fly.CompileError as error:
        assert writer.may_be_refused, f"seed {seed} is refused: {error}\n{text.removeprefix(PRELUDE)}"
        return "refused"
    assert out.tolist() == expected, f"seed {seed} is wrong:\n{text.removeprefix(PRELUDE)}"
    return "right"


if __name__ == "__main__":
    outcomes = [outcome(seed) for seed in range(int(sys.argv[1]), int(sys.argv[2]))]
    print({name: outcomes.count(name) for name in ("right", "refused")})
