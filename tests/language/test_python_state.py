"""Under run-time control flow, Python's objects behave as in Python, or the kernel is refused by their name."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import linecache
import logging
import operator
import random
import sys
import types
import warnings

import numpy as np
import pytest
import random_python
import torch
from harness import poisoned
from random_python import tabulate

import flydsl as fly

RIGHT, REFUSED = [], []
MEMO, NOTES, COUNTS = {}, [], collections.Counter()


def right(function):
    RIGHT.append(fly.func(function))


def refused(message):
    return lambda function: REFUSED.append((fly.func(function), message))


@dataclasses.dataclass(slots=True)
class Sum:
    value: int = 0

    def add(self, amount):
        self.value += amount
        return self.value


class Box:
    def __init__(self, item=None):
        self.item = item

    @functools.cached_property
    def seven(self):
        return 7


def cube(number):
    if number not in MEMO:
        MEMO[number] = number**3
    return MEMO[number]


@functools.lru_cache(maxsize=8)
def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


@contextlib.contextmanager
def scaled_by(box, factor):
    box.item, earlier = factor, box.item
    yield
    box.item = earlier


def scaled(box, value):
    with scaled_by(box, 3):
        return value * box.item


@right
def slots(a, b):
    total = Sum()
    for i in range(a):
        if i != b:
            total.value += i
    return total.value


@right
def closure(a, b):
    seen = {"count": 0}

    def count():
        seen["count"] += 1
        return seen["count"]

    return sum([count() if a > b else 0, count(), a and count()])


@right
def condition_with_effects(a, b):
    cursor, turns = Sum(), 0
    while cursor.add(2) < a + b:
        turns += 1
    return 100 * turns + cursor.value


@right
def chain_that_stops_short(a, b):
    calls = Sum()
    return (10 if 1 < a < calls.add(4) else 0) + calls.value


@right
def delay_line(a, b):
    line, total = collections.deque([0, 0]), 0
    for i in range(a):
        total += line.popleft()
        line.append(i + b)
    return total


@right
def long_delay_line(a, b):
    line = [b] + [0] * 39
    for i in range(12 * a):
        line = [*line[1:], i]
    return line[0]


@right
def choice_that_is_only_read(a, b):
    first, second = [a], [10 * b]
    chosen = first if a > b else second
    total = 0
    for _ in range(b):
        total += chosen[0] + first[0]
    return total


@right
def choice_that_replaces_the_others(a, b):
    first, second = [a], [10 * b]
    chosen = first if a > b else second
    chosen[0] += 1
    return chosen[0]


@right
def names_that_stay_one_object(a, b):
    if a > b:
        first = second = [a]
    else:
        first = second = [b]
    first[0] += 10
    return second[0]


@right
def rebuilt_list_that_grows_afterwards(a, b):
    items = [0]
    for i in range(a):
        items = [items[0] + i]
    items.append(b)
    return sum(items)


@right
def keys_in_either_order(a, b):
    pair = {"x": a, "y": b} if a < b else {"y": 2 * b, "x": a}
    return 10 * pair["x"] + pair["y"]


@right
def choice_of_defaultdicts(a, b):
    table = collections.defaultdict(int, x=a) if a < b else collections.defaultdict(int, x=b)
    return table["x"] + table["absent"]


@right
def memos_and_logs(a, b):
    box, total = Box(), 0
    for i in range(a):
        NOTES.append("in the loop")
        logging.getLogger(__name__).debug("tracing %s", i)
        total += cube(2) + len(divisors(12)) + box.seven + scaled(box, i)
    for number in fly.static_range(10):
        total += cube(number) if number > b else 0
    return total


@right
def scratch_that_is_filled_anew(a, b):
    scratch, box, total = collections.deque(), Box(), 0
    for i in range(a):
        scratch.clear()
        scratch.extend([i, b])
        box.item = i * b
        total += sum(scratch) + box.item
    return total


@right
def iterator_that_one_branch_uses_up(a, b):
    pairs = zip([1, 2], [a, b])
    if a < 2:
        return 0
    return sum(x * y for x, y in pairs)


@right
def break_leaves_the_rest_of_an_iterator(a, b):
    numbers = iter([1, 2, 3, 4])
    for number in numbers:
        if number == 2:
            break
    return a + next(numbers)


@right
def generator_with_a_run_time_break(a, b):
    total, sums = 0, itertools.accumulate([a, b, a])
    for index, value in enumerate(sums):
        if index > b:
            break
        total += value
    return total


@right
def helper_defined_inside(a, b):
    @fly.func
    def larger(x):
        return x if x > b else b

    return larger(a)


@right
def ranges_to_the_ends_of_i64(a, b):
    trips = 0
    for start in range(-a, sys.maxsize - b, 64):
        if start >= 200:
            break
        trips += 1
    for _ in range(a - sys.maxsize, sys.maxsize - b, 1 << 61):
        trips += 10
    for _ in range(sys.maxsize - a, b - sys.maxsize, -(1 << 62) - a):
        trips += 1000
    for _ in range(sys.maxsize - a, b - sys.maxsize):
        return -1
    for start in range(a, 10**30):
        if start > b:
            return trips + 100_000 * start
    return 0


@right
def choice_that_is_read_before_a_write(a, b):
    first, second, total = Box(1), Box(2), 0
    for i in range(a):
        chosen = first if i > b else second
        total += 0 if chosen in (None,) else chosen.item
        first.item += 1
    return total


class Row(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


@right
def choice_of_tuples_with_a_constructor(a, b):
    return sum(Row(a, 1) if a > b else Row(b, 2))


def noted(number):
    COUNTS["calls"] += 1
    if not MEMO.get("warned"):
        MEMO["warned"] = True
    return number


def counts_and_flags(a, b):
    total = 0
    for i in range(a):
        total += noted(i) if i > b else 0
        total += noted(1)
    return total


right(counts_and_flags)


class Base:
    def step(self, a, b):
        return a + b


class Derived(Base):
    __bonus = 30

    @fly.func
    def step(self, a, b):
        if a > 1:
            for _ in range(b):
                a = super().step(a, Derived.__bonus)
        return super().step(a, self.__bonus) if b else a


@pytest.mark.parametrize("program", [*RIGHT, Derived().step], ids=lambda program: program.__name__)
def test_gives_pythons_result(device, program):
    MEMO.clear()
    COUNTS.clear()
    divisors.cache_clear()
    tabulate[5, 4](out := poisoned((5, 4), torch.int64, device), program)
    assert out.tolist() == [[program(a, b) for b in range(4)] for a in range(5)]


@refused("decides whether `first` and another name are one object")
def write_through_a_choice(a, b):
    first, second = [a], [b]
    chosen = first if a > b else second
    chosen[0] = 9
    return first[0]


@refused("decides whether `.*` and another name are one object")
def write_behind_two_choices(a, b):
    first = Box(1)
    middle = first if a > b else Box(2)
    last = middle if a > 2 else Box(3)
    middle = None
    first.item = 9
    return last.item


@refused("decides whether `first` and another name are one object")
def write_that_is_undone(a, b):
    first = [1]
    chosen = first if a > b else [2]
    first[0] = 5
    seen = chosen[0]
    first[0] = 1
    return seen


@refused("decides whether `first` and another name are one object")
def write_in_a_condition(a, b):
    first, seen = Sum(1), 0
    chosen = first if a > b else Sum(2)
    if a > 3:
        seen = 1
    elif first.add(5) > chosen.value:
        return 7
    return seen


@refused("decides whether `first` and another name are one object")
def write_that_the_next_iteration_reads(a, b):
    first, total = [1], 0
    chosen = first if a > b else [2]
    for i in range(a):
        total += chosen[0]
        if i > 1:
            first[0] += 1
    return total


@refused("decides whether `first` and another name are one object")
def write_that_is_tested_for_none(a, b):
    first = [1]
    chosen = first if a > b else [2]
    chosen[0] = None
    return int(first[0] is None)


@refused("a value is <object object .*> and <object object")
def choice_of_sentinels(a, b):
    absent, present = object(), object()
    return int(operator.is_(absent if a > b else present, absent))


@refused("a value is .* on the two sides")
def choice_of_tuples_with_attributes(a, b):
    first, second = Row(1), Row(2)
    first.scale = 3
    return getattr(first if a > b else second, "scale", 1)


@refused("`node` is a Box that leads back to itself")
def ring(a, b):
    node = Box(Box())
    node.item.item = node
    for _ in range(a):
        node = node.item
    return int(node is None)


def is_late():
    COUNTS["late"] += 1
    return 1 if COUNTS["late"] > 20 else 0


@refused("`COUNTS` cannot grow or shrink")
def count_that_shows_only_late(a, b):
    for _ in range(10 * a):
        b += is_late()
    return b


@refused("`torch.default_generator` is a Generator")
def torchs_random_numbers(a, b):
    for _ in range(a):
        b += torch.randint(9, ()).item()
    return b


@refused("whether these are one object depends on a run-time `if`")
def identity_of_a_choice(a, b):
    first, second = Box(1), Box(2)
    return int((first if a > b else second) is first)


@refused("cannot have its keys in two orders")
def order_of_keys(a, b):
    pair = {"x": a, "y": b} if a < b else {"y": b, "x": a}
    return next(iter(pair.values()))


@refused("`seen` cannot grow or shrink")
def set_that_a_branch_adds_to(a, b):
    seen = set()
    if a > b:
        seen.add("larger")
    return int("larger" in seen)


@refused("`history` cannot grow or shrink")
def growth_that_shows_only_late(a, b):
    history, total = [], 0

    def is_late():
        history.append(None)
        return len(history) > 3

    for _ in range(a):
        total += is_late()
    return total


@refused("`box.item` cannot be both 'first' and 'later'")
def text_that_changes(a, b):
    box, total = Box("first"), 0
    for _ in range(a):
        total += box.item == "first"
        box.item = "later"
    return total


@refused("`counts` is a ndarray, which would not change as this loop runs")
def array(a, b):
    counts = np.zeros(1, int)
    for _ in range(a):
        counts[0] += 1
    return int(counts[0])


@refused("is a Random, which would not change as this loop runs")
def random_numbers(a, b):
    for _ in range(a):
        b += random.randint(0, 9)
    return b


@refused("`numbers` is a Python iterator, which only some paths at run time advance")
def iterator_in_a_branch(a, b):
    numbers = iter([1, 2])
    if a > b:
        next(numbers)
    return next(numbers)


@refused("`numbers` is a Python iterator")
def iterator_after_a_run_time_break(a, b):
    numbers = iter([1, 2, 3])
    for number in numbers:
        if number > a:
            break
    return next(numbers, 0)


@refused("taking this loop's next item changes `.*`")
def items_with_effects(a, b):
    taken = Sum()
    for total in map(taken.add, [1, 2, 3]):
        if total > a:
            break
    return taken.value


@fly.func
def positive(number):
    if number <= 0:
        raise ValueError("not positive")
    return number


def positive_or_zero(number):
    try:
        return positive(number)
    except ValueError:
        return 0


@refused("ValueError: not positive")
def exception_that_a_helper_catches(a, b):
    return positive_or_zero(a)


@functools.cache
def counted_once():
    COUNTS["once"] += 1


@refused("whether the memoised `counted_once` has run before")
def memoised_function_with_effects(a, b):
    COUNTS["once"] = 0
    if a > b:
        counted_once()
    return COUNTS["once"]


@pytest.mark.parametrize(("program", "message"), REFUSED, ids=[program.__name__ for program, _ in REFUSED])
def test_is_refused_by_name(program, message):
    with pytest.raises(fly.CompileError, match=message) as caught:
        tabulate[5, 4](torch.zeros(5, 4, dtype=torch.int64), program)
    assert caught.value.location.file in (__file__, random_python.__file__)


def test_the_hosts_objects_are_left_with_no_tiles():
    statistics = types.SimpleNamespace(turns=0)

    @fly.func
    def counted(a, b):
        for _ in range(a):
            statistics.turns += 1
        return statistics.turns

    tabulate[5, 1](out := poisoned((5, 1), torch.int64), counted)
    assert out.flatten().tolist() == [0, 1, 2, 3, 4] and type(statistics.turns) is int


def test_the_hosts_counts_are_left_as_numbers():
    MEMO.clear()
    COUNTS.clear()
    tabulate[5, 4](poisoned((5, 4), torch.int64), fly.func(counts_and_flags))
    assert type(COUNTS["calls"]) is int and MEMO["warned"] is True


@pytest.mark.parametrize(
    ("step", "ending"),
    [
        ("    {elif_} key == {n}:\n        found = {n} * b\n", "    else:\n        found = -1\n    return found\n"),
        ("    if key == {n}:\n        return {n} * b\n", "    return -1\n"),
        ("    {return_} {n} * b if key == {n} else \\\n", "    -1\n"),
    ],
    ids=["elif", "return", "expression"],
)
def test_a_long_flat_chain_is_not_deep(step, ending):
    steps = (step.format(n=n, elif_="elif" if n else "if", return_="" if n else "return") for n in range(100))
    text = f"def program(a, b):\n    key = 25 * a + b\n{''.join(steps)}{ending}"
    file = f"<chain {hash(text)}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), scope := {})
    tabulate[5, 25](out := poisoned((5, 25), torch.int64), fly.func(scope["program"]))
    assert out.tolist() == [[scope["program"](a, b) for b in range(25)] for a in range(5)]


def test_slices_may_descend_and_a_mask_may_be_none(device):
    @fly.kernel
    def backwards(x, out):
        out[0:3] = x[6:0:-2] + fly.load(x, 1, mask=None)
        fly.store(out, slice(3, 6), x[2::-1], mask=None)
        fly.atomic_add(out, 5, 0.5, mask=None)

    backwards[1](torch.arange(8.0, device=device), out := poisoned(6, torch.float32, device))
    assert out.tolist() == [7, 5, 3, 2, 1, 0.5]


@pytest.mark.parametrize("count", [lambda: 8 * fly.arange(2), lambda: 8], ids=["tile", "number"])
def test_a_shift_that_drops_a_narrow_types_bits_warns(count):
    @fly.kernel
    def shifted(x, out):
        out[0:2] = x[0:2] << count()
        out[2:4] = x[0:2] << 4

    with pytest.warns(RuntimeWarning, match=r"a shift of u8 gives u8.*\.to\(fly.i32\)") as caught:
        shifted[1](torch.tensor([1, 2], dtype=torch.uint8), out := poisoned(4, torch.int32))
    assert [warning.filename for warning in caught] == [__file__] and out.tolist()[1:] == [0, 16, 32]


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ("isinstance", "what `isinstance` sees"),
        ("type", "what `type` sees"),
        ("str", "what `str` sees"),
        ("~", "~ of a bool is `not`"),
        ("the same either way", None),
    ],
)
def test_a_carried_number_warns_where_it_differs_from_pythons(question, message):
    @fly.func
    def program(a, b):
        count = 0
        found = False
        for i in range(a):
            count += 1
            if i == b:
                found = True
        if question == "isinstance":
            return isinstance(count, int)
        if question == "type":
            return type(count) is int
        if question == "str":
            return len(str(count))
        if question == "~":
            return ~found
        return ~count + ~(count > 1) + isinstance(count, tuple)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tabulate[5, 4](torch.zeros(5, 4, dtype=torch.int64), program)
    said = {(message in str(each.message), each.filename) for each in caught}
    assert said == ({(True, __file__)} if message else set())


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_random_python(first):
    outcomes = [random_python.outcome(seed) for seed in range(first, first + 40)]
    assert outcomes.count("right") > 20 and "refused" in outcomes
