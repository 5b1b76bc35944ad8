"""A ledger's guards hold only for sizes at which the code that left them does the same."""

import random

import pytest

from flydsl.runtime.calls.symbols import Ledger, text_of, value_of

OPERATIONS = [
    *(f"{{}} {sign} {{}}" for sign in ("+", "-", "*", "&", "|", "^")),
    *(f"{{}} {sign} ({{}} or 7)" for sign in ("//", "%")),
    *(f"{{}} if {{}} {sign} {{}} else 3" for sign in ("<", "<=", "==", "!=", ">", ">=")),
    "min({}, {})", "max({}, {})", "-({})", "({}) >> 2", "({}).bit_length()", "int({} / 3)", "len(range({} % 5))",
]  # fmt: skip


def random_expression(generator, depth):
    if not depth:
        return generator.choice(["a", "a", "b", str(generator.randrange(-4, 20))])
    operands = [f"({random_expression(generator, generator.randrange(depth))})" for _ in range(3)]
    return generator.choice(OPERATIONS).format(*operands)


@pytest.mark.parametrize("seed", range(3))
def test_random_arithmetic(seed):
    generator = random.Random(seed)
    others_served = 0
    for _ in range(150):
        function = eval(f"lambda a, b: {random_expression(generator, 4)}")
        example = generator.randrange(12), generator.randrange(12)
        ledger = Ledger()
        result = function(*map(ledger.given, example))
        assert value_of(result) == function(*example)
        lines = ["def planned(n0, n1):", *ledger.lines(of_addresses=False), f"return {text_of(result)}"]
        exec("\n ".join(lines), ledger.scope)
        planned = ledger.scope["planned"]
        assert planned(*example) is not None
        for sizes in ((a, b) for a in range(14) for b in range(14) if planned(a, b) is not None):
            assert planned(*sizes) == function(*sizes)
            others_served += sizes != example
    assert others_served > 10_000
