"""A mistake in a kernel is a CompileError at the author's line, which each case marks with `# here`."""

import inspect
import linecache
import math
import re
import traceback

import pytest
import torch
from harness import python

import flydsl as fly
from flydsl import hints

MISTAKES = {}


def mistake(message, **options):
    def register(function):
        MISTAKES[function.__name__] = fly.kernel(**options)(function), message
        return function

    return register


@mistake(r"shapes \(8,\) and \(9,\) do not broadcast")
def mismatched_shapes(x):
    x[0, fly.arange(8)] + fly.arange(9)  # here


@mistake("a tensor cannot be compared with a number")
def tensor_compared_as_a_whole(x):
    fly.store(x, (0, 0), 1.0, mask=x != -1)  # here


@mistake("a run-time value cannot be a key")
def run_time_key(x):
    x[0, 0] = {1: 5.0}.get(fly.block_id(0), 0.0)  # here


@mistake("write `start <= i < stop`")
def run_time_value_in_a_range(x):
    x[0, 0] = fly.block_id(0) in range(4)  # here


@mistake(r"x.reshape\(...\) takes a shape")
def view_with_a_shape(x):
    fly.arange(4).view(2, 2)  # here


@mistake("a run-time value never `is` True")
def identity_of_a_run_time_flag(x):
    x[0, 0] = (x[0, 0] > 0) is True  # here


@mistake("`numbers` is a Python iterator")
def iterator_in_a_run_time_loop(x):
    numbers = iter([1.0, 2.0])
    for row in range(2):  # here
        x[row, 0] = next(numbers)


@mistake(r"value has shape \(16,\), which does not broadcast to the indices' \(8,\)")
def store_of_another_shape(x):
    x[0, fly.arange(8)] = fly.zeros(16)  # here


@mistake(r"x\[rows\[:, None\], cols\]")
def two_vectors_as_subscripts(x):
    x[fly.arange(8), fly.arange(8)]  # here


@mistake(r"write x.shape\[axis\] - 1")
def negative_index(x):
    x[0, -1]  # here


@mistake("fly.atomic_add")
def augmented_store(x):
    x[0, fly.arange(8)] += 1.0  # here


@mistake("x has 2 axes")
def too_few_indices(x):
    x[0]  # here


@mistake("an index must be an integer")
def float_index(x):
    x[0, x[0, 0]]  # here


@mistake("not known at compile time: index it with fly.arange")
def whole_run_time_axis(x):
    x[0, :]  # here


@mistake(r"would lose precision of this i64 value: convert it first with .to\(fly.f32\)")
def lossy_store(x):
    x[0, 0] = fly.block_id(0)  # here


@mistake("differ in signedness")
def mixed_signedness(x):
    fly.arange(4) + fly.arange(4).to(fly.u32)  # here


@mistake("no arithmetic on f8e4m3fn")
def fp8_arithmetic(x):
    x[0, 0].to(fly.f8e4m3fn) * 2  # here


@mistake("300 does not fit in u8")
def literal_too_large(x):
    x[0, 0].to(fly.u8) + 300  # here


@mistake(r"the stop of fly.arange must be known at compile time, and x.shape\[1\] is not")
def run_time_shape(x):
    fly.arange(x.shape[1])  # here


@mistake("fly.static_range")
def list_indexed_by_a_loop_variable(x):
    for i in range(2):
        x[0, i] = [1.0, 2.0][i]  # here


@mistake("use fly.where")
def branch_on_a_tile(x):
    if x[0, fly.arange(4)] > 0:  # here
        pass


def undecorated(value):
    return 1 if value > 0 else 2  # here


@mistake("@fly.func")
def helper_that_branches(x):
    undecorated(x[0, 0])


@mistake("`try` is not supported")
def unsupported_statement(x):
    try:  # noqa: SIM105  # here
        x[0, 0] = 1
    except ValueError:
        pass


@mistake("`yield` is not supported")
def generator(x):
    yield x  # here


@mistake("NameError: name 'missing' is not defined")
def python_error(x):
    x[0, 0] = missing  # noqa: F821  # here


@mistake("fly's maths functions")
def python_maths(x):
    math.exp(x[0, 0])  # here


@mistake(r"`y` is f32\[4\] and f32\[8\] before and after an iteration")
def carried_shape_changes(x):
    y = fly.zeros(4)
    for _ in range(x.shape[0]):
        y = fly.concatenate([y, y])  # here


@mistake("`y` is assigned on only one side")
def assigned_on_one_side(x):
    if x[0, 0] > 0:
        y = x[0, 1]
    x[0, 2] = y  # here


@mistake("cannot grow or shrink")
def list_grows_at_run_time(x):
    found = []
    for i in range(x.shape[0]):  # here
        found.append(i)


ESCAPED = {}


@mistake("made inside a run-time `if` or loop")
def value_escapes_its_branch(x):
    if x[0, 0] > 0:
        ESCAPED["value"] = x[0, 1]
    x[0, 2] = ESCAPED["value"]  # here


@mistake("unrolls to more than")
def endless_at_compile_time(x):
    while True:  # here
        pass


@mistake(r"shared memory to 262,144 bytes, and (sm_90 has 232,448|gfx950 has 163,840)")
def too_much_shared_memory(x):
    buffer = fly.shared((256, 256), fly.f32)  # here
    buffer[0, 0] = 1
    x[0, 0] = buffer[0, 0]


@mistake("needs 8192 registers")
def tile_too_large(x):
    x[fly.arange(1024)[:, None], fly.arange(1024)] = 0  # here


@mistake(r"cannot multiply shapes \(16, 32\) and \(16, 8\)")
def dot_of_mismatched_shapes(x):
    fly.dot(fly.zeros((16, 32)), fly.zeros((16, 8)))  # here


@mistake("not i32")
def dot_of_integers(x):
    fly.dot(fly.arange(16), fly.arange(16))  # here


@mistake("fly.atomic_and works on i32, u32, i64, u64, not f32")
def atomic_of_another_type(x):
    fly.atomic_and(x, (0, 0), 1)  # here


@mistake("must cover whole bytes")
def store_of_half_a_byte(x):
    x.view(fly.f4e2m1)[0, 2 * fly.arange(8)] = 1.0  # here


@mistake("does not suit 96 threads|does not suit 128 threads", threads=96)
def layout_for_other_threads(x):
    x[0, fly.arange(256)] = fly.with_layout(fly.zeros(256), "t256")  # here


@mistake("cannot read the layout")
def unreadable_layout(x):
    fly.with_layout(fly.zeros(256), "256:1")  # here


@mistake("cannot be changed in place")
def assignment_into_a_tile(x):
    fly.zeros(4)[0] = 1  # here


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("target", ["sm_90", "gfx950"])
def test_mistake_is_reported_at_its_line(name, target, monkeypatch):
    monkeypatch.setenv("FLYDSL_TARGET", target)
    (kernel, message), x = MISTAKES[name], torch.ones(8, 16)
    with pytest.raises(fly.CompileError, match=message) as caught:
        kernel[1](x)
    where = caught.value.location
    assert where.file == __file__ and linecache.getline(where.file, where.line).endswith("# here\n")
    assert str(caught.value).startswith(f"{__file__}:{where.line}: ") and str(caught.value).endswith("^")
    assert len(traceback.extract_tb(caught.tb)) <= 3 and caught.value.__cause__ is None
    assert (x == 1).all()


OUTSIDE = torch.ones(16)

# Each takes a tensor, a tile and a run-time integer.
HABITS = [
    (lambda x, v, n: fly.program_id(0), "no attribute 'program_id': write fly.block_id(axis)"),
    (lambda x, v, n: v.to(fly.float32), "write fly.f32"),
    (lambda x, v, n: v.sum(), "a tile has no attribute 'sum': it is a function, fly.sum(x, ...)"),
    (lambda x, v, n: v.float(), "write x.to(fly.f32)"),
    (lambda x, v, n: v.astype(fly.f16), "write x.to(dtype)"),
    (lambda x, v, n: v.colour, "a tile has no attribute 'colour'"),
    (lambda x, v, n: fly.max(v, v), "write fly.maximum(a, b)"),
    (lambda x, v, n: fly.max(v, 0.0), "write fly.maximum(a, b)"),
    (lambda x, v, n: fly.min(n, 5), "write fly.minimum(a, b)"),
    (lambda x, v, n: fly.sum(v, 1), "no axis 1 among 1 axis"),
    (lambda x, v, n: fly.load(x + fly.arange(4)), "neither a pointer nor its elements: index it"),
    (lambda x, v, n: v * OUTSIDE, "from outside the kernel: pass it as an argument"),
    (lambda x, v, n: v + None, "got None"),
    (lambda x, v, n: x[[0, 1]], "a list is not a subscript"),
    (lambda x, v, n: x.reshape(128)[0, 0], "x has 1 axis, and takes one index for each axis: got 2"),
    (lambda x, v, n: fly.arange(n), "annotate the parameter n as fly.Constexpr"),
    (lambda x, v, n: fly.zeros(n + 1), "make it a fly.Constexpr argument or a literal"),
    (lambda x, v, n: fly.arange(n, n + 4), "write start + fly.arange(N)"),
    (lambda x, v, n: 2**n, "write 1 << n"),
    (lambda x, v, n: fly.nanmax(v, v), "write fly.fmax(a, b)"),
    (lambda x, v, n: fly.maximum(v, v, propagate_nan=True), "fly.fmax skip it"),
    (lambda x, v, n: fly.cumsum(v, 0, reverse=True), "fly.associative_scan"),
    (lambda x, v, n: x + 4, "neither a pointer nor its elements"),
    (lambda x, v, n: x.size(0), "its sizes are in x.shape"),
    (lambda x, v, n: x.sum(), "load a tile first"),
    (lambda x, v, n: len(x), "write x.shape[0]"),
    (lambda x, v, n: x.dtype.element_ty, "already that of its elements"),
    (lambda x, v, n: fly.sum(v, dim=0), "write axis="),
    (lambda x, v, n: torch.exp(v), "takes fly's functions"),
    (lambda x, v, n: round(v, 2), "takes no digits"),
    (lambda x, v, n: fly.max(v, keep_dims=True), "write keepdims="),
    (lambda x, v, n: fly.range(n, num_stages=3), "write stages="),
    (lambda x, v, n: v.to(fly.i32, bitcast=True), "write x.view(dtype)"),
    (lambda x, v, n: fly.dot(v, v, allow_tf32=True), 'write precision="tf32"'),
    (lambda x, v, n: fly.load(x[0, 0], mask=n > 0), "fly.load(x, (row, cols), mask="),
    (lambda x, v, n: fly.load(x, (0, 0), eviction_policy="evict_first"), 'write cache="stream"'),
    (lambda x, v, n: fly.store(x, (0, 0), 1, cache_modifier=".cs"), 'write cache="stream"'),
    (lambda x, v, n: fly.store(x, (0, 0), 1, cache=".cs"), "cache must be one of 'default', 'stream', 'l2'"),
    (lambda x, v, n: fly.atomic_add(x[0, 0], 1), "fly.atomic_add(x, (row, cols), value"),
    (lambda x, v, n: fly.atomic_add(x, (0, 0), 1, sem="relaxed"), "write order="),
]


@fly.kernel
def indulge(x, n, habit: fly.Constexpr):
    habit(x, x[0, fly.arange(16)], n)


@pytest.mark.parametrize(("habit", "advice"), HABITS)
def test_a_habit_from_elsewhere_gets_advice(habit, advice):
    with pytest.raises(fly.CompileError, match=re.escape(advice)) as caught:
        indulge[1](torch.ones(8, 16), 4, habit)
    assert caught.value.location[:2] == (__file__, habit.__code__.co_firstlineno)


def test_the_module_shows_its_public_names_and_advises_on_others():
    assert set(dir(fly)) == {*fly.__all__, "__version__"} and all(hasattr(fly, name) for name in dir(fly))
    with pytest.raises(AttributeError, match=r"write @fly\.kernel"):
        fly.jit  # noqa: B018


def test_advice_names_only_what_exists_and_concerns_only_what_does_not():
    advice = " ".join([*hints.MODULE.values(), *hints.TILE.values(), *hints.TENSOR.values()])
    assert set(re.findall(r"\bfly\.(\w+)", advice)) <= set(fly.__all__)
    assert not hints.MODULE.keys() & fly.__all__ and not hints.TILE.keys() & dir(fly.Tile)


def test_lists_of_indices_and_half_powers_are_no_mistakes(device):
    @fly.kernel
    def roots(x, n):
        cols = fly.arange(16)
        fly.store(x, [1, cols], fly.load(x, [0, cols]) ** 0.5 * n**-0.5)
        fly.atomic_add(x, [1, cols], 1.0)

    x = torch.rand(2, 16, device=device)
    roots[1](x, 64)
    torch.testing.assert_close(x[1], x[0].sqrt() / 8 + 1)


def test_the_caret_is_under_the_expression():
    with pytest.raises(fly.CompileError) as caught:
        fly.compile(MISTAKES["assigned_on_one_side"][0], torch.ones(8, 16))
    assert str(caught.value).splitlines()[1:] == ["    x[0, 2] = y  # here", "              ^"]


def test_the_caret_counts_characters_and_not_bytes():
    with pytest.raises(fly.CompileError) as caught:
        fly.compile(fly.kernel(lambda x: ("µs, µs", x[-1], "µs")), torch.ones(8))
    _, code, caret = str(caught.value).splitlines()
    assert code[caret.index("^") : len(caret)] == "x[-1]"


def test_a_block_that_the_target_cannot_hold():
    @fly.kernel(threads=2048)
    def wide(x):
        x[0] = 1

    with pytest.raises(fly.CompileError, match="at most 1024 threads") as caught:
        wide[1](torch.ones(1))
    assert caught.value.location.line == inspect.getsourcelines(wide)[1]


def test_a_kernel_returns_nothing():
    with pytest.raises(fly.CompileError, match="cannot return a value"):
        fly.kernel(lambda x: x[0])[1](torch.ones(1))


def test_builtins_need_a_kernel():
    with pytest.raises(fly.CompileError, match=r"inside a @fly\.kernel"):
        fly.arange(4)


def test_without_source_text_a_kernel_works_until_it_branches():
    scope, x = {"fly": fly}, torch.zeros(2)
    exec("@fly.kernel\ndef plain(x):\n    for i in range(2):\n        x[i] = i + 1", scope)
    exec("@fly.kernel\ndef branching(x):\n    if x[0] > 0:\n        x[0] = 5", scope)
    scope["plain"][1](x)
    assert x.tolist() == [1, 2]
    with pytest.raises(fly.CompileError, match="define it in a file or a notebook"):
        scope["branching"][1](x)


def test_a_notebooks_cell_is_source_enough():
    cell, name = "@fly.kernel\ndef branching(x):\n    if x[0] > 0:\n        x[0] = 5\n", "<ipython-input-7>"
    linecache.cache[name] = len(cell), None, cell.splitlines(True), name  # what IPython does
    scope, x = {"fly": fly}, torch.ones(1)
    exec(compile(cell, name, "exec"), scope)
    scope["branching"][1](x)
    assert x.item() == 5


def test_editing_the_file_after_import_does_not_change_the_kernel(tmp_path):
    script = """
        import pathlib, torch, flydsl as fly
        @fly.kernel
        def fill(x):
            if x[0] == 0:
                x[0] = 11
        own = pathlib.Path(__file__)
        own.write_text(own.read_text().replace("= 11", "= 222"))
        x = torch.zeros(1)
        fill[1](x)
        print(x.item())
    """
    assert python(script, tmp_path).stdout == "11.0\n"
