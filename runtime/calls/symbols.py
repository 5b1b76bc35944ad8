"""Integers that note what host code works out from them, so that one plan can serve many sizes.

A `Symbol` has this call's value, and stands for any call's as `variable * scale + shift`. Arithmetic that leaves that
form defines a new variable in its `Ledger`. A comparison has this call's answer, and leaves a *guard* that a later
call's is the same. With 300 tokens, `min(tokens * 8, 4096) // 48` leaves

    if not 2 <= n0 <= 512: return None
    n1 = (n0 * 8) // 48

Whatever needs a real `int`, as `len`, `range`, a hash and a float do, *pins* the symbol: the guard is its very value.
"""

from __future__ import annotations

import contextlib
import math
import operator
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from flydsl.frames import PACKAGE

T = TypeVar("T")

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lshift": "<<", "rshift": ">>"}
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


@dataclass(eq=False)
class Variable:
    name: str
    value: int
    expression: str | None  # None for one that each call gives
    is_address: bool  # or follows from one
    least: float = -math.inf
    most: float = math.inf
    equal: Variable | None = None  # an earlier one, which stands for it
    pinned_at: str | None = None  # the line that held it to this call's value

    def lines(self) -> list[str]:
        """Those that define it, and guard its bounds."""
        lines = [f"{self.name} = {self.expression}"] if self.expression else []
        bounds = [str(number) for number in (self.least, self.name, self.most) if number not in (-math.inf, math.inf)]
        if self.equal:
            lines.append(f"if {self.name} != {self.equal.name}: return None")
        if len(bounds) > 1:
            lines.append(f"if not {' <= '.join(bounds)}: return None")
        return lines


class Ledger:
    def __init__(self) -> None:
        self.variables: list[Variable] = []
        self.scope: dict[str, Any] = {}  # what the lines name, besides variables
        self.is_guarding = True
        self._defined: dict[str, Variable] = {}
        self._conditions: dict[str, bool] = {}  # guards that are no bounds, and whether each reads an address

    def given(self, value: int, address: str | None = None) -> Symbol:
        """A size, or the address with that name."""
        self.variables.append(Variable(address or f"n{len(self.variables)}", value, None, bool(address)))
        return Symbol(self, self.variables[-1])

    def define(self, expression: str, value: int, is_address: bool) -> Symbol:
        if expression not in self._defined:
            self._defined[expression] = Variable(f"n{len(self.variables)}", value, expression, is_address)
            self.variables.append(self._defined[expression])
        return Symbol(self, self._defined[expression])

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.scope)}"
        self.scope[name] = value
        return name

    def require(self, condition: str, is_address: bool) -> None:
        if self.is_guarding:
            self._conditions[condition] = is_address

    def lines(self, of_addresses: bool) -> list[str]:
        """What depends on sizes alone is kept apart, as only that is worth remembering from call to call."""
        lines = [line for each in self.variables if each.is_address == of_addresses for line in each.lines()]
        conditions = [condition for condition, is_address in self._conditions.items() if is_address == of_addresses]
        return lines + [f"if not {condition}: return None" for condition in conditions]

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """For questions about this call alone."""
        self.is_guarding = False
        try:
            yield
        finally:
            self.is_guarding = True


class Symbol(torch.SymInt):
    """It is a `SymInt` only so that torch, and host code that `torch.compile` can trace, take it for a size."""

    def __init__(self, ledger: Ledger, variable: Variable, scale: int = 1, shift: int = 0) -> None:
        self.ledger = ledger
        self._variable = variable
        self.scale = scale
        self.shift = shift
        self.value = variable.value * scale + shift

    @property
    def variable(self) -> Variable:
        while self._variable.equal:
            self._variable = self._variable.equal
        return self._variable

    def linear(self, scale: int, shift: int) -> Any:
        """Another function of its variable."""
        return Symbol(self.ledger, self.variable, scale, shift) if scale else shift

    def __index__(self) -> int:
        _hold_to_its_sign(self - self.value)
        return self.value

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(int(self))

    def __float__(self) -> float:
        return float(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, specification: str) -> str:
        return format(int(self), specification)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1

    def bit_length(self) -> int:
        return decided_by(int.bit_length, self)


def value_of(number: Any) -> Any:
    """This call's, with no guard."""
    return number.value if isinstance(number, Symbol) else number


def text_of(number: int | Symbol) -> str:
    if not isinstance(number, Symbol):
        return repr(number)
    terms = (f" * {number.scale}" if number.scale != 1 else "") + (f" + {number.shift}" if number.shift else "")
    return f"({number.variable.name}{terms})" if terms else number.variable.name


def decided_by(function: Callable[[int], T], number: int | Symbol) -> T:
    """`function(number)`. For a symbol, the guard is that the function gives the same again."""
    answer = function(value_of(number))
    if isinstance(number, Symbol):
        ledger = number.ledger
        condition = f"{ledger.constant(function)}({text_of(number)}) == {ledger.constant(answer)}"
        ledger.require(condition, number.variable.is_address)
    return answer


def _is_integer(operand: Any) -> bool:
    return type(operand) in (int, bool, Symbol)


def _calculate(name: str, left: Any, right: Any) -> Any:
    function = getattr(operator, f"__{name}__")
    if not (name in _SIGNS and _is_integer(left) and _is_integer(right)):
        return function(*(int(each) if isinstance(each, Symbol) else each for each in (left, right)))
    if name in ("floordiv", "mod"):
        bool(right)  # for the guard, as the definition must not raise
    if name in ("lshift", "rshift"):
        right = int(right)
    symbols = [each for each in (left, right) if isinstance(each, Symbol)]
    if not symbols:
        return function(left, right)
    if symbols[0].ledger is not symbols[-1].ledger:
        raise TypeError("a size was kept from an earlier call")
    if len({each.variable for each in symbols}) == 1 and (linear := _linear(name, left, right)):
        return symbols[0].linear(*linear)
    expression = f"{text_of(left)} {_SIGNS[name]} {text_of(right)}"
    is_address = any(each.variable.is_address for each in symbols)
    return symbols[0].ledger.define(expression, function(value_of(left), value_of(right)), is_address)


def _linear(name: str, left: Any, right: Any) -> tuple[int, int] | None:
    """The result's scale and shift, if it has them. The operands have one variable between them."""
    (a, b), (c, d) = (
        (each.scale, each.shift) if isinstance(each, Symbol) else (0, int(each)) for each in (left, right)
    )
    if name == "add":
        return a + c, b + d
    if name == "sub":
        return a - c, b - d
    if name == "mul" and not (a and c):
        return a * d + c * b, b * d
    if name in ("floordiv", "mod") and not c and a % d == 0:
        return (a // d, b // d) if name == "floordiv" else (0, b % d)
    return None


def _compare(name: str, left: Symbol, right: Any) -> Any:
    function = getattr(operator, name)
    if type(right) is float and math.isinf(right):
        return function(0, right)
    if not _is_integer(right):
        return function(int(left), right) if hasattr(right, "__float__") else NotImplemented
    holds = function(left.value, value_of(right))
    if name in ("eq", "ne"):
        if not (left.value == value_of(right) and _unify(left, right)):
            _hold_to_its_sign(left - right)
    else:
        margin = left - right if name in ("lt", "ge") else right - left
        _hold_at_zero_or_more(margin if value_of(margin) >= 0 else -1 - margin)
    return holds


def _unify(left: Symbol, right: Any) -> bool:
    """Two sizes that are found equal become one variable."""
    if not (isinstance(right, Symbol) and left.ledger.is_guarding):
        return False
    first, second = sorted((left.variable, right.variable), key=left.ledger.variables.index)
    are_sizes = not any(each.expression or each.is_address for each in (first, second))
    if not are_sizes or first is second or (left.scale, left.shift) != (right.scale, right.shift):
        return False
    second.equal = first
    first.pinned_at = first.pinned_at or second.pinned_at
    return True


def _hold_to_its_sign(number: Any) -> None:
    """That is more than a test for zero needs, but bounds are quick to check. Only addresses change sides at random."""
    if not isinstance(number, Symbol) or not number.ledger.is_guarding:
        return
    if not number.value:
        _hold_at_zero_or_more(number)
        _hold_at_zero_or_more(-number)
        number.variable.pinned_at = number.variable.pinned_at or _host_codes_line()
    elif number.variable.is_address:
        number.ledger.require(text_of(number), is_address=True)
    else:
        _hold_at_zero_or_more(number - 1 if number.value > 0 else -1 - number)


def _host_codes_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith((f"{PACKAGE}.runtime", "torch")):
            return f"{frame.f_code.co_filename}:{line}"
    return "a signature"


def _hold_at_zero_or_more(number: Any) -> None:
    if not isinstance(number, Symbol) or not number.ledger.is_guarding:
        return
    variable = number.variable
    if number.scale > 0:
        variable.least = max(variable.least, -(number.shift // number.scale))
    else:
        variable.most = min(variable.most, number.shift // -number.scale)


def _define_operators() -> None:
    for name in [*_SIGNS, "truediv", "pow"]:
        setattr(Symbol, f"__{name}__", lambda self, other, name=name: _calculate(name, self, other))
        setattr(Symbol, f"__r{name}__", lambda self, other, name=name: _calculate(name, other, self))
    for name in _COMPARISONS:
        setattr(Symbol, f"__{name}__", lambda self, other, name=name: _compare(name, self, other))


_define_operators()
