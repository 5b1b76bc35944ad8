"""Each program runs as plain Python, for the answer, and as a kernel."""

import collections
import types

import pytest
import torch
from harness import poisoned

import flydsl as fly

Pair = collections.namedtuple("Pair", "low high")


@fly.func
def while_inside_two_ifs(a, b):
    steps = 0
    if a > 0:
        if b != 2:
            while a != 1:
                a = a // 2 if a % 2 == 0 else 3 * a + 1
                steps += 1
        else:
            steps = -1
    elif b < 0:
        steps = b
    return steps


@fly.func
def ranges(a, b):
    total = 0
    for i in range(a):
        for j in range(i, b, 2):
            total += i * j + 1
    for i in range(a, b, -3):
        total -= i
    for i in range(-5, 5, b if b else 1):
        total += 100 * i
    for i in range(4):
        total = 3 * total + i
    return total


@fly.func
def early_returns(a, b):
    if a < 0:
        return -1
    for i in range(a):
        if i * i == b + 5:
            return i
        while i > 5:
            if b == 3:
                return 1000 + i
            i -= 4
    if b > 0:
        return a
    else:
        return b


@fly.func
def break_continue_and_else(a, b):
    total = 0
    for i in range(10):
        if i == a:
            continue
        if i > b + 3:
            break
        total += i
    else:
        total += 1000
    for i in fly.static_range(4):
        if i == b:
            break
        if i == a:
            continue
        total += 10_000
    while True:
        total += 7
        if total % 5 == 0:
            break
    return total


@fly.func
def endless_loop_left_by_return(a, b):
    while True:
        a += 3
        if a > 2 * b:
            return a


@fly.func
def boolean_operators(a, b):
    flag = (a > 0 and b > 0) or not (-2 <= a < b)
    return (a or 5) + (b and 7) + (10 if flag else 20) + min(a, b, 3) * max([a, 0]) + abs(b)


@fly.func
def containers(a, b):
    items, pair, table, state = [0, 1, [2, 3]], Pair(a, b), {"sum": 0}, types.SimpleNamespace(count=0)
    alias = items
    for i in range(a):
        items[0] += i
        if i % 2:
            items[2][1] *= 2
            pair = Pair(pair.high, pair.low + 1)
            state.count += 1
        else:
            items[2] = [items[2][1], i]
        table["sum"] += items[1]
    return alias[0] + 10 * alias[2][0] + 100 * alias[2][1] + 1000 * pair.low - pair.high + table["sum"] * state.count


@fly.func
def values_that_become_run_time_late(a, b):
    x, y, z = 0, 0, 1
    for _ in range(a):
        x, y, z = y, z, y + z
    return x


@fly.func
def membership_and_tuples(a, b):
    found = (1 if a in (1, 3, b) else 0) + (2 if b not in {0, 2} else 0) + (4 if (a, b) in [(1, 2), (4, 4)] else 0)
    found += 8 if (a, [b, 1]) == (2, [a, 1]) else 0
    found += 16 if (a, b) != (0, 0) != (a,) else 0
    return found + (32 if None in (a, None) and (a, 1) != (a, 2) else 0)


@fly.func
def nested_functions(a, b):
    def sign(x):
        if x < 0:
            return -1
        return 1 if x else 0

    return sum([sign(a - i) for i in range(3)]) + 10 * early_returns(b, a)


@fly.kernel(threads=64)
def tabulate(out, program: fly.Constexpr):
    a, b = fly.block_id(0), fly.block_id(1)
    out[a, b] = program(a - 3, b - 3)


@pytest.mark.parametrize(
    "program",
    [
        while_inside_two_ifs,
        ranges,
        early_returns,
        break_continue_and_else,
        endless_loop_left_by_return,
        boolean_operators,
        containers,
        values_that_become_run_time_late,
        nested_functions,
        membership_and_tuples,
    ],
    ids=lambda program: program.__name__,
)
def test_gives_pythons_result(device, program):
    out = poisoned((14, 12), torch.int64, device)
    tabulate[14, 12](out, program)
    assert out.tolist() == [[program(a - 3, b - 3) for b in range(12)] for a in range(14)]


def test_tiles_are_carried_through_branches_and_loops(device):
    @fly.kernel
    def running(x, lengths, out):
        row = fly.block_id(0)
        if row >= lengths.shape[0]:
            return
        columns, total, latest = fly.arange(200), 0, fly.zeros(200, fly.bf16)
        for _ in range(0, lengths[row], 200):
            chunk = fly.load(x, (row, columns), mask=columns < lengths[row])
            columns += 200
            if fly.max(chunk) > 2.5:
                latest = chunk
            total += chunk.to(fly.f32)
        out[row, fly.arange(200)] = total + latest

    x, lengths = torch.randn(4, 1000).bfloat16(), torch.tensor([0, 1000, 433, 200])
    out = torch.full((6, 200), 9.0, device=device)
    running[6](x.to(device), lengths.to(device), out)
    for row, length in enumerate(lengths):
        chunks = torch.where(torch.arange(1000) < length, x[row], 0).float().view(5, 200)
        latest = [torch.zeros(200), *(chunk for chunk in chunks if chunk.max() > 2.5)][-1]
        torch.testing.assert_close(out[row].cpu(), chunks.sum(0) + latest)
    assert (out[4:] == 9).all()


def test_a_temporary_may_change_type_if_it_is_not_read(device):
    @fly.kernel
    def reuse(out, n: int):
        scratch = fly.zeros(3)
        for i in range(n):
            scratch = fly.arange(8) + i
            out[scratch] = scratch

    out = poisoned(10, torch.int64, device)
    reuse[1](out, 3)
    assert out.tolist() == list(range(10))


def test_compile_time_branches_trace_one_side_only():
    @fly.kernel
    def optional(x, bias, out, double: fly.Constexpr[bool]):
        value = x[0]
        if bias is not None:
            value += bias[0]
        out[0] = value * 2 if double else value

    x, out = torch.tensor([3.0]), torch.empty(1)
    for bias, double, expected in ((None, False, 3), (x, False, 6), (None, True, 6), (x, True, 12)):
        optional[1](x, bias, out, double)
        assert out.item() == expected


def test_shapes_compare_at_run_time_and_types_equal_torchs():
    @fly.kernel
    def compare(x, y, out, T: fly.Constexpr):
        out[0], out[1] = x.shape == y.shape, x.dtype == torch.float32 and T is torch.half
        out[2], out[3] = x.dtype in {torch.half, torch.float32}, x.dtype is not torch.float32 or torch.half != T

    for shape in ((2, 3), (2, 4), (2,)):
        compare[1](torch.zeros(2, 3), torch.zeros(shape), out := poisoned(4, torch.int32), torch.half)
        assert out.tolist() == [shape == (2, 3), 1, 1, 0]
