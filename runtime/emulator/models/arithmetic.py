"""Models of the ops that every target shares and that touch no memory. Integers are held unsigned."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from flydsl.ir import instructions
from flydsl.lowering.thread.builder import INTEGER_PREDICATES
from flydsl.runtime.emulator.models.fused import fma
from flydsl.runtime.emulator.program import Instruction, Lanes

Model = Callable[..., Any]  # takes the instruction, then its operands

HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
_F16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)  # a look-up beats converting
_FLOAT_PREDICATES = {1: operator.eq, 4: operator.lt, 5: operator.le, 13: operator.ne}


def signed(x: Lanes) -> Lanes:
    return x.view(f"i{x.itemsize}")


def unpack_halves(word: Lanes, dtype: str) -> list[Lanes]:
    """The two 16-bit floats of a word, the low one first, as f32."""
    if dtype == "bf16":
        return [(word << 16).view(np.float32), (word & 0xFFFF0000).view(np.float32)]
    return [np.take(_F16, half) for half in (word & 0xFFFF, word >> 16)]


def pack_halves(low: Lanes, high: Lanes, dtype: str) -> Lanes:
    first, second = (x.astype(HALVES[dtype]).view(np.uint16).astype(np.uint32) for x in (low, high))
    packed: Lanes = first | second << 16
    return packed


def extreme(pick: Any, a: Lanes, b: Lanes) -> Any:
    """IEEE 754's minimum or maximum: NaN wins, and -0.0 is below 0.0."""
    zeros = (operator.or_ if pick is np.minimum else operator.and_)(signed(a), signed(b))
    return np.where(a == b, zeros.view(a.dtype), pick(a, b))


def _skipping_nan(pick: Any) -> Model:
    """IEEE 754's minimumNumber or maximumNumber."""
    return lambda op, a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, extreme(pick, a, b)))


def _declared(instruction: instructions.Instruction) -> Model:
    """Its own model sees each integer as signed or unsigned, as it is declared."""

    def model(op: Instruction, *operands: Lanes) -> Lanes:
        typed = [signed(x) if dtype.kind == "int" else x for x, dtype in zip(operands, instruction.operands)]
        return np.asarray(instruction.model(*typed)).astype(op.types[0])

    return model


def _compare_integers(op: Instruction, a: Lanes, b: Lanes) -> Any:
    name = INTEGER_PREDICATES[op.attrs["predicate"]]
    return getattr(operator, name[-2:])(*((signed(a), signed(b)) if name[0] == "s" else (a, b)))


def _to_integer(op: Instruction, x: Lanes) -> Any:
    kind = np.dtype(f"{'i' if op.attrs['signed'] else 'u'}{np.dtype(op.types[0]).itemsize}")
    limits = np.iinfo(kind)
    whole = np.trunc(np.nan_to_num(x.astype(np.float64)))
    fits = (whole > limits.min) & (whole < float(limits.max + 1))
    saturated = np.where(whole <= limits.min, kind.type(limits.min), kind.type(limits.max))
    return np.where(fits, np.where(fits, whole, 0).astype(kind), saturated).view(op.types[0])


def _permute_bytes(op: Instruction, a: Lanes, b: Lanes) -> Any:
    picks = [op.attrs["selector"] >> 4 * index & 7 for index in range(4)]
    return sum(((a, b)[pick // 4] >> 8 * (pick % 4) & 0xFF) << 8 * index for index, pick in enumerate(picks))


def _pairwise(op: Instruction, a: Lanes, b: Lanes) -> Lanes:
    (a_low, a_high), (b_low, b_high) = (unpack_halves(word, op.attrs["dtype"]) for word in (a, b))
    operation = getattr(operator, op.attrs["kind"])
    return pack_halves(operation(a_low, b_low), operation(a_high, b_high), op.attrs["dtype"])


def _plain(function: Callable[..., Any]) -> Model:
    return lambda op, *operands: function(*operands)


def _signed(function: Callable[..., Any]) -> Model:
    return lambda op, *operands: function(*map(signed, operands)).view(op.types[0])


def _converted(op: Instruction, x: Lanes) -> Lanes:
    return x.astype(op.types[0])


_PLAIN: dict[str, Callable[..., Any]] = {
    **{f"arith.{name}{kind}": getattr(operator, name) for name in ("add", "sub", "mul") for kind in "if"},
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrui": operator.rshift,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.minui": np.minimum,
    "arith.maxui": np.maximum,
    "arith.select": np.where,
    "arith.divf": operator.truediv,
    "arith.negf": operator.neg,
    "llvm.intr.fma": fma,
    **{f"llvm.intr.{name}": getattr(np, name) for name in ("fabs", "sqrt", "floor", "ceil", "trunc")},
    "llvm.intr.roundeven": np.rint,
}

MODELS: dict[str, Model] = {
    **{name: _plain(function) for name, function in _PLAIN.items()},
    "arith.constant": lambda op: op.attrs["value"],
    "arith.shrsi": _signed(operator.rshift),
    "arith.minsi": _signed(np.minimum),
    "arith.maxsi": _signed(np.maximum),
    "arith.minimumf": lambda op, a, b: extreme(np.minimum, a, b),
    "arith.maximumf": lambda op, a, b: extreme(np.maximum, a, b),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": lambda op, a, b: _FLOAT_PREDICATES[op.attrs["predicate"]](a, b),
    "arith.extui": _converted,
    "arith.extf": _converted,
    "arith.truncf": _converted,
    "arith.uitofp": _converted,
    "arith.extsi": lambda op, x: _converted(op, signed(x)),
    "arith.sitofp": lambda op, x: _converted(op, signed(x)),
    "arith.trunci": lambda op, x: _converted(op, x & 1 if op.types[0] is np.bool_ else x),
    "arith.bitcast": lambda op, x: x.view(op.types[0]),
    "llvm.intr.ctpop": lambda op, x: _converted(op, np.bitwise_count(x)),
    **{name: _declared(instruction) for name, instruction in instructions.DECLARED.items()},
    "fly.assembly": lambda op, *words: list(words[-len(op.results) :]),
    "fly.fmin": _skipping_nan(np.minimum),
    "fly.fmax": _skipping_nan(np.maximum),
    "fly.to_integer": _to_integer,
    "fly.permute_bytes": _permute_bytes,
    "fly.narrow_pair": lambda op, low, high: pack_halves(low, high, op.attrs["dtype"]),
    "fly.pairwise": _pairwise,
    "fly.widen_f16": lambda op, word: unpack_halves(word, "f16")[0],
}
