"""Laws of the layout algebra, and of symbolic integers."""

import math
import operator

import numpy as np
from hypothesis import given, settings, strategies as st

from flydsl import dtypes
from flydsl.layout_notation import parse_layout
from flydsl.layouts import Factor, Layout, canonical, divide, extent, fit, split_at_wave
from flydsl.lowering.analysis.affine import Affine
from flydsl.lowering.analysis.integers import wrap

THREADS = 192
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("repeatable")


@st.composite
def layouts(draw):
    digits = [*(Factor(2, 1 << bit) for bit in range(6)), Factor(3, 64), Factor(2), Factor(3), Factor(2)]
    axes = [[] for _ in range(draw(st.integers(1, 3)))]
    for factor in draw(st.permutations(digits))[: draw(st.integers(0, len(digits)))]:
        draw(st.sampled_from(range(len(axes))).map(axes.__getitem__)).append(factor)
    return Layout.of(axes)


def holdings(layout):
    """For each axis, the coordinate in every register of every thread."""
    thread, *registers = np.indices((THREADS, *layout.registers))
    return [layout.coordinate(axis, thread, register) for axis, register in enumerate(registers)]


def owned(layout, shape):
    """The flat positions that each thread holds."""
    return np.sort(np.ravel_multi_index(holdings(layout), shape).reshape(THREADS, -1))


def test_the_example_in_the_docstring():
    layout = parse_layout("r2 t256 r8")
    assert [layout.coordinate(0, 3, register) for register in range(16)] == [*range(24, 32), *range(2072, 2080)]


@given(layouts())
def test_locate_undoes_coordinate(layout):
    thread, *registers = np.indices((THREADS, *layout.registers))
    found_thread, found_registers = layout.locate(holdings(layout))
    assert np.all(found_thread == layout.first_replica(thread)) and np.array_equal(found_registers, registers)


@given(layouts())
def test_every_element_is_held_once_by_each_replica(layout):
    assert layout.suits(THREADS, 64)
    assert set(np.bincount(owned(layout, layout.extents).flat)) == {extent(layout.replicas(THREADS))}


@given(layouts())
def test_notation_round_trips(layout):
    assert parse_layout(str(layout)) == layout


@given(layouts(), st.sampled_from([1, 2, 3, 4, 6, 16]))
def test_a_reshape_moves_nothing(layout, columns):
    count = math.prod(layout.extents)
    shape = (count // math.gcd(count, columns), math.gcd(count, columns))
    assert layout.reshape(layout.extents, (count,)) is not None
    if reshaped := layout.reshape(layout.extents, shape):
        assert np.array_equal(owned(reshaped, shape), owned(layout, layout.extents))
        assert reshaped.reshape(shape, layout.extents) == layout


@given(layouts(), st.integers(1, 500))
def test_divide_and_fit(layout, size):
    factors = layout.axes[0]
    if parts := divide(factors, size):
        assert extent(parts[0]) == size and canonical(parts[0] + parts[1]) == factors
    fitted = layout.replace(0, fit(factors, size))
    assert fitted.extents[0] >= size and fitted.suits(THREADS, 64)


@given(layouts(), st.data())
def test_a_permutation_moves_nothing(layout, data):
    order = data.draw(st.permutations(range(len(layout.axes))))
    permuted = layout.permute(order)
    for axis, found in zip(order, holdings(permuted)):
        assert np.array_equal(found, holdings(layout)[axis].transpose(0, *(1 + each for each in order)))
    assert permuted.permute(np.argsort(order)) == layout


@given(layouts(), st.data())
def test_a_projection_broadcasts_without_moving(layout, data):
    shape = tuple(data.draw(st.sampled_from([1, size])) for size in layout.extents)
    projected = layout.project(shape)
    assert projected.extents == shape and projected.project(shape) == projected
    for size, small, large in zip(shape, holdings(projected), holdings(layout)):
        assert np.all(small == large % size)


@given(layouts(), st.data())
def test_a_reshape_with_overhang_keeps_each_element_in_its_thread_and_register(layout, data):
    old = tuple(data.draw(st.sampled_from([size, size, min(size, size // 2 + 2)])) for size in layout.extents)
    new = [math.prod(old)]
    for _ in range(data.draw(st.integers(0, 3))):
        low = data.draw(st.sampled_from([n for n in range(1, new[0] + 1) if new[0] % n == 0]))
        new[:1] = new[0] // low, low

    def places(layout, shape):
        threads, registers = layout.locate(np.unravel_index(np.arange(math.prod(shape)), shape))
        return np.ravel_multi_index(np.broadcast_arrays(threads, *registers), (THREADS, *layout.registers))

    if reshaped := layout.reshape(old, tuple(new)):
        assert all(covered >= size for covered, size in zip(reshaped.extents, new))
        assert np.array_equal(places(reshaped, new), places(layout, old))


@given(layouts(), st.sampled_from([32, 64]))
def test_splitting_at_the_wave_changes_no_digit(layout, wave):
    factors = layout.axes[0]
    split = split_at_wave(factors, wave)
    assert canonical(split) == factors == canonical(factors)
    assert not any(0 < factor.stride < wave < factor.stride * factor.size for factor in split)


@given(layouts())
def test_a_layout_already_fits_its_own_extent(layout):
    assert fit(layout.axes[0], layout.extents[0]) == layout.axes[0]


def value_of(expression, leaves):
    def atom_value(atom):
        if atom.kind == "opaque":
            return leaves[atom]
        a, b = value_of(atom.arguments[0], leaves), atom.arguments[1]
        if atom.kind == "wrap":
            return (a - b.integer_range[0]) % (1 << b.bits) + b.integer_range[0]
        return a * value_of(b, leaves) if atom.kind == "mul" else a // b if atom.kind == "div" else a % b

    return expression.constant + sum(weight * atom_value(atom) for atom, weight in expression.terms)


@settings(max_examples=600)
@given(st.data())
def test_symbolic_integers_agree_with_python(data):
    numbers, pool, leaves = st.sampled_from([1, 2, 3, 4, 7, 8, 12, 16, 32, 100, 256]), [], {}
    for _ in range(3):
        unit, low = data.draw(numbers), data.draw(st.sampled_from([0, 0, -5]))
        high = data.draw(numbers)
        leaf = Affine.leaf("opaque", (), low * unit, high * unit, unit)
        leaves[leaf.sole_atom] = unit * data.draw(st.integers(low, high))
        pool.append((leaf, leaves[leaf.sole_atom]))
    for _ in range(8):
        (a, x), n = data.draw(st.sampled_from(pool)), data.draw(numbers)
        op = data.draw(
            st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, wrap])
        )
        b, y = (n, n) if op in (operator.floordiv, operator.mod) else data.draw(st.sampled_from([(n, n), *pool]))
        result, expected = (wrap(a, dtypes.i8, False), (x + 128) % 256 - 128) if op is wrap else (op(a, b), op(x, y))
        assert value_of(result, leaves) == expected and result.low <= expected <= result.high
        assert math.gcd(expected, result.divisor) == result.divisor
        assert (value_of(result.tightened(), leaves) >= 0) == (expected >= 0)
        pool.append((result, expected))
