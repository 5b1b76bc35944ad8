"""Whatever a kernel has read may change between launches, however it got there. What it has not read costs nothing."""

import dataclasses
import decimal
import importlib
import sys
import types

import numpy as np
import pytest
import torch
from harness import poisoned

import flydsl as fly
from flydsl.objects.reach import places_read_by
from flydsl.runtime.bundles.fingerprint import fingerprint
from flydsl.runtime.launch import specialisations

PRELUDE = """
import argparse, array, collections, contextvars, dataclasses, enum, functools, importlib, math, operator, os, sys
import threading, types, weakref, numpy, torch, flydsl as fly, other

class Plain:
    shared = 1
    def __init__(self, own=1): self.own = own
    def method(self): return self.own

def through(value): return value
"""

# What the module defines, what the kernel reads, and a statement that changes that from 1 to 2.
CHANGES = {
    "global": ("X = 1", "X", "X = 2"),
    "shadowed builtin": ("", "abs(1)", "abs = lambda x: 2"),
    "item": ("X = {'key': [[1]]}", "X['key'][0][-1]", "X['key'][0].append(2)"),
    "absent item": ("X = {}", "X.get('key', 1)", "X['key'] = 2"),
    "order": ("X = collections.OrderedDict(a=1, b=2)", "next(iter(X.values()))", "X.move_to_end('a')"),
    "set": ("X = {5}", "len(X)", "X.add(6)"),
    "deque": ("X = collections.deque([Plain(), Plain(2)])", "through(X)[0].own", "X.rotate()"),
    "bytearray": ("X = bytearray([1])", "through(X)[0]", "X[0] = 2"),
    "array": ("X = array.array('i', [1])", "sum(X)", "X[0] = 2"),
    "numpy": ("X = numpy.ones(3)", "X[1]", "X[1] = 2"),
    "tensor": ("X = torch.ones(1)", "X.item()", "X.data[0] = 2"),
    "inference tensor": ("with torch.inference_mode(): X = torch.ones(1)", "float(X[0])", "X.numpy()[0] = 2"),
    "user dict": ("X = collections.UserDict(a=1)", "X.get('a')", "X['a'] = 2"),
    "user list": ("X = collections.UserList([Plain()])", "through(X)[0].own", "X[0] = Plain(2)"),
    "chain map": ("Y = {}; X = collections.ChainMap(Y, {'a': 1})", "through(X)['a']", "Y['a'] = 2"),
    "mapping proxy": ("Y = {'a': 1}; X = types.MappingProxyType(Y)", "through(X)['a']", "Y['a'] = 2"),
    "bound builtin": ("Y = {'a': 1}; X = Y.get", "X('a')", "Y['a'] = 2"),
    "subclass of dict": ("class Y(dict): pass\nX = Y(); X.own = 1", "through(X).own", "X.own = 2"),
    "class attribute": ("X = Plain()", "X.shared", "Plain.shared = 2"),
    "hidden class attribute": ("X = Plain()", "X.shared", "X.shared = 2"),
    "the same, passed on": ("X = Plain()", "through(X).shared", "X.shared = 2"),
    "new override": ("class Y(Plain): pass\nX = Y()", "X.method()", "Y.method = lambda self: 2"),
    "class": ("class Y: shared = 2\nX = Plain()", "X.shared", "X.__class__ = Y"),
    "dictionary": ("X = Plain()", "X.method()", "X.__dict__ = {'own': 2}"),
    "metaclass": ("class M(type): own = 1\nclass X(metaclass=M): pass", "X.own", "M.own = 2"),
    "base's slot": ("class Y: __slots__ = 'own',\nclass Z(Y): __slots__ = ()\nX = Z(); X.own = 1", "X.own", "X.own=2"),
    "property": ("class Y(Plain): p = property(lambda self: self.own)\nX = Y()", "X.p", "X.own = 2"),
    "cached property": ("class Y: p = functools.cached_property(lambda s: 1)\nX = Y(); X.p", "X.p", "X.p = 2"),
    "special method": ("class Y(Plain): __getitem__ = lambda s, i: s.own\nX = Y()", "X[0]", "X.own = 2"),
    "super": ("class Y(Plain):\n def method(self): return super().method()\nX = Y()", "X.method()", "X.own = 2"),
    "getattr hook": ("T = {'a': 1}\nclass Y: __getattr__ = lambda s, n: T.get(n)\nX = Y()", "X.a", "T['a'] = 2"),
    "absent attribute": ("X = Plain()", "getattr(X, 'extra', 1)", "X.extra = 2"),
    "computed name": ("X = argparse.Namespace(a7=1); N = 7", "getattr(X, f'a{N}')", "X.a7 = 2"),
    "vars": ("X = types.SimpleNamespace(a=1)", "sum(vars(X).values())", "X.b = 1"),
    "attrgetter": ("X = Plain(Plain()); G = operator.attrgetter('own.own')", "G(X)", "X.own.own = 2"),
    "asdict": ("X = dataclasses.make_dataclass('Y', ['a'])(1)", "sum(dataclasses.asdict(X).values())", "X.a = 2"),
    "format": ("X = types.SimpleNamespace(a=1)", "int('{0.a}'.format(X))", "X.a = 2"),
    "format in a table": ("X = Plain(); F = ['{0.own}']", "int(through(F)[0].format(X))", "X.own = 2"),
    "pattern": ("X = Plain()\ndef F(x):\n match x:\n  case Plain(own=n): return n", "F(X)", "X.own = 2"),
    "fly.func's call": ("Y = 1\nclass X:\n @fly.func\n def __call__(self): return Y", "X()()", "Y = 2"),
    "descriptor": ("Y = 1\nclass D: __get__ = lambda *_: Y\nclass X: own = D()", "X.own", "Y = 2"),
    "subclass of int": ("Y = 1\nclass I(int): own = lambda self: Y\nX = I()", "X.own()", "Y = 2"),
    "tensor's attribute": ("X = torch.ones(1); X.own = 1", "X.own", "X.own = 2"),
    "forward": ("class Y(torch.nn.Module): forward = lambda s: s.own\nX = Y(); X.own = 1", "X()", "X.own = 2"),
    "globals": ("X = 1", "globals()['X']", "X = 2"),
    "enum": ("X = enum.Enum('X', 'A'); X.A.own = 1", "X.A.own", "X.A.own = 2"),
    "submodule": ("X = torch.nn.ModuleDict({'n': torch.nn.LayerNorm(1, eps=1)})", "X.n.eps", "X.n.eps = 2"),
    "module list": ("X = torch.nn.Sequential(torch.nn.LayerNorm(1, eps=1))", "through(X)[0].eps", "X[0].eps = 2"),
    "parameter": ("X = torch.nn.LayerNorm(1)", "X.weight.item()", "X.weight.data.fill_(2)"),
    "parameter's shape": ("X = torch.nn.LayerNorm(1)", "X.bias.shape[0]", "X.bias.data = torch.ones(2)"),
    "code": ("def X(): return 1", "X()", "X.__code__ = (lambda: 2).__code__"),
    "fly.func's code": ("@fly.func\ndef X(): return 1\ndef Y(): return 2", "X()", "X.__wrapped__.__code__=Y.__code__"),
    "reloaded fly.func": ("X = fly.func(lambda: 1)\nY = fly.func(lambda: 2)", "X()", "vars(X).update(vars(Y))"),
    "default": ("def X(a=1): return a", "X()", "X.__defaults__ = (2,)"),
    "keyword default": ("def X(*, a=1): return a", "X()", "X.__kwdefaults__['a'] = 2"),
    "function attribute": ("def X(): return X.a\nX.a = 1", "X()", "X.a = 2"),
    "closure": ("X = (lambda a: lambda: a)(1)", "X()", "X.__closure__[0].cell_contents = 2"),
    "partial": ("X = functools.partial(through, value=1)", "X()", "X.keywords['value'] = 2"),
    "dispatch": ("X = functools.singledispatch(lambda a: 1)", "X(0)", "X.register(int, lambda a: 2)"),
    "cleared memo": ("Y = 1\nX = functools.cache(lambda: Y)", "X()", "Y = 2; X.cache_clear()"),
    "weak reference": ("Y = Plain(); X = weakref.ref(Y)", "X().own", "Y.own = 2"),
    "context variable": ("X = contextvars.ContextVar('X', default=1)", "X.get()", "X.set(2)"),
    "thread's own": ("X = threading.local(); X.a = 1", "X.a", "X.a = 2"),
    "module": ("", "other.VALUE", "other.VALUE = 2"),
    "import": ("def X():\n from other import VALUE\n return VALUE", "X()", "other.VALUE = 2"),
    "import by name": ("", "importlib.import_module('other').VALUE", "other.VALUE = 2"),
    "sys.modules": ("", "sys.modules['other'].VALUE", "other.VALUE = 2"),
    "environment": ("", "int(os.environ.get('SOME_FACTOR', 1))", "os.environ['SOME_FACTOR'] = '2'"),
    "getenv": ("", "int(os.getenv('SOME_FACTOR'))", "os.environ['SOME_FACTOR'] = '2'"),
    "computed variable": ("N = 'FACTOR'", "int(os.getenv(f'SOME_{N}'))", "os.environ['SOME_FACTOR'] = '2'"),
    "renamed getenv": ("X = os.getenv", "int(X('SOME_FACTOR'))", "os.environ['SOME_FACTOR'] = '2'"),
    "beside a setter": ("X = 1; Y = torch._C._set_grad_enabled", "Y and X", "X = 2"),
    "torch's setting": ("", "torch.get_default_dtype().itemsize // 4", "torch.set_default_dtype(torch.float64)"),
}  # fmt: skip


@pytest.fixture
def author(tmp_path, monkeypatch):
    """Runs a module whose kernel stores an expression, and returns its globals."""
    monkeypatch.setitem(sys.modules, "other", other := types.ModuleType("other"))
    monkeypatch.setenv("SOME_FACTOR", "1")
    other.VALUE = 1

    def define(definitions, expression, parameters=""):
        text = f"{PRELUDE}\n{definitions}\n@fly.kernel\ndef kernel(out, {parameters}):\n    out[0] = {expression}\n"
        (path := tmp_path / "author.py").write_text(text)
        exec(compile(text, str(path), "exec", dont_inherit=True), scope := {"__name__": "author"})
        return scope

    yield define
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], specialisations.trace
    monkeypatch.setattr(specialisations, "trace", lambda *arguments: made.append(1) or trace(*arguments))
    return made


def stored(kernel, *constants):
    kernel[1](out := poisoned(1, torch.float32), *constants)
    return out.item()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(author, traces, name):
    definitions, expression, change = CHANGES[name]
    scope = author(definitions, expression)
    assert [stored(scope["kernel"]) for _ in range(3)] == [1, 1, 1] and len(traces) == 1
    exec(change, scope)
    assert stored(scope["kernel"]) == 2


@pytest.mark.parametrize("name", sorted(CHANGES.keys() - {"cached property"}))
def test_a_change_alters_the_fingerprint(author, name):
    definitions, expression, change = CHANGES[name]
    earlier, scope = (author(definitions, expression) for _ in range(2))
    before = fingerprint([earlier["kernel"].__wrapped__])
    assert stored(scope["kernel"]) == 1 and fingerprint([scope["kernel"].__wrapped__]) == before
    exec(change, scope)
    assert fingerprint([scope["kernel"].__wrapped__]) != before


def test_a_memo_that_is_cleared_later_is_seen(author):
    scope = author("Y = 1\nX = functools.lru_cache(4)(lambda: Y)", "X()")
    assert stored(scope["kernel"]) == 1
    exec("Y = 2", scope)
    assert stored(scope["kernel"]) == 1
    exec("X.cache_clear(); X()", scope)
    assert stored(scope["kernel"]) == 2


@pytest.mark.parametrize(
    ("definitions", "expression", "change"),
    [
        ("X = {'a': 1, 'step': 0}", "X['a']", "X['step'] += 1"),
        ("X = Plain(); X.step = 0", "X.method()", "X.step += 1"),
        ("X = Plain(); X.step = 0", "through(X).own", "X.step += 1"),
        ("X = torch.nn.LayerNorm(1, eps=1)", "through(X).eps", "X.weight.data = torch.randn(1)"),
        ("X = torch.nn.LayerNorm(1)", "X.weight.shape[0]", "X.weight.detach().add_(1)"),
        ("X = 1.0", "X", "X = float('1')"),
        ("X = []", "X.append(0) or 1", "X.clear()"),
        ("X = [[1] for _ in range(5000)]", "X[4000][0]", "X[17][0] += 1"),
    ],
)
def test_a_change_to_what_was_not_read_costs_no_trace(author, traces, definitions, expression, change):
    scope = author(definitions, expression)
    for _ in range(3):
        assert stored(scope["kernel"]) == 1
        exec(change, scope)
    assert len(traces) == 1


def test_thousands_of_lists_are_watched_and_not_traced_again(author, traces):
    scope = author("X = [[1] for _ in range(5000)]", "sum(map(sum, X))")
    assert [stored(scope["kernel"]) for _ in range(3)] == [5000] * 3 and len(traces) == 1
    scope["X"][4321][0] = 2
    assert stored(scope["kernel"]) == 5001


def test_a_large_installed_package_is_not_followed_but_its_objects_are_watched(author, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    steps = "".join(f"def step{n}(): return step{n + 1}()\n" for n in range(200))
    config = (
        "class Config:\n def __repr__(self): return step0()\n def size(self): return vars(self)['wid' + 'th'[:9]]\n"
    )
    (folder / "framework.py").write_text(f"{steps}def step200(): import lazily_loaded\n{config}")
    (folder / "lazily_loaded.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(folder)
    framework = importlib.import_module("framework")
    scope = author("import framework\nX = framework.Config(); X.width = 1", "through(X).size()")
    assert stored(scope["kernel"]) == 1 and fingerprint([scope["kernel"].__wrapped__])
    assert id(framework.step199) not in places_read_by(scope["kernel"].__wrapped__, {}).objects
    scope["X"].width = 2
    assert stored(scope["kernel"]) == 2


@pytest.mark.parametrize(
    ("definitions", "expression", "change"),
    [
        ("X = torch.nn.LayerNorm(1)", "X.bias is None", "X.bias.data.fill_(3)"),
        ("X = '_'", "os.getenv('SOME_FACTOR', X)", "os.environ['_'] = 'another shell'"),
        ("class H(type): __hash__ = lambda c: 0\nA, B = H('A', (), {}), H('B', (), {})\nX = {A, B}", "X", "X = {B, A}"),
    ],
)
def test_a_fingerprint_leaves_out_what_differs_by_process(author, monkeypatch, definitions, expression, change):
    monkeypatch.setenv("_", "a shell")
    scope = author(definitions, expression)
    before = fingerprint([scope["kernel"].__wrapped__])
    exec(change, scope)
    assert fingerprint([scope["kernel"].__wrapped__]) == before


def test_a_constants_attributes_and_the_items_that_it_picks_are_watched(author, traces):
    scope = author("X = [Plain(), Plain()]", "given.own * X[n].own", "given: fly.Constexpr, n: fly.Constexpr")
    given, results = scope["Plain"](), []
    for changed in (scope["X"][0], scope["X"][1], given):
        results.append(stored(scope["kernel"], given, 1))
        changed.own += 1
    assert [*results, stored(scope["kernel"], given, 1)] == [1, 1, 2, 4] and len(traces) == 3


@dataclasses.dataclass(frozen=True)
class Derived:
    seed: dataclasses.InitVar[int]

    def __post_init__(self, seed):
        object.__setattr__(self, "table", np.full(2, seed))

    def __repr__(self):
        return "d" * int(self.table[0])


class Labelled(tuple):
    def __new__(cls, label):
        made = super().__new__(cls)
        made.label = label
        return made

    def __repr__(self):
        return self.label


class Caseless:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text.strip() == other.text.strip()

    def __hash__(self):
        return hash(self.text.strip())

    def __repr__(self):
        return self.text


def test_constants_that_compare_equal_are_told_apart():
    @fly.kernel
    def describe(out, value: fly.Constexpr):
        out[0] = len(repr(value))

    values = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), [1, 2], {"a": True}, {1: 0}, {True: 0}, None]
    values += [np.float32(0), np.float32(-0.0), frozenset({1}), frozenset({1.0}), range(0), range(10, 10)]
    values += [decimal.Decimal("1.0"), decimal.Decimal("1.00"), Derived(1), Derived(2), Labelled("a"), Labelled("ab")]
    for value in [*values, Caseless("a"), Caseless("a ")] * 2:
        assert stored(describe, value) == len(repr(value))
