"""Finds the rows that read well, but that no call can get."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from flydsl.runtime import settings
from flydsl.runtime.tuning import catalogue
from flydsl.runtime.tuning.fields import Fields
from flydsl.runtime.tuning.spelling import Shape, find_operator, meaning, spell
from flydsl.runtime.tuning.tables import Row, warn_passed_over
from flydsl.runtime.tuning.variants import Admission, Key, Variant

_LIKENESS = 0.9  # from which a name is taken for a misspelling of another


class Operator(Protocol):
    """As much of a tuned operator as says which rows it can use."""

    @property
    def name(self) -> str: ...

    @property
    def stages(self) -> Mapping[str, Mapping[str, Variant]]: ...

    @property
    def fields(self) -> Fields: ...


class Fault(NamedTuple):
    row: Row
    column: str
    reason: str

    def __str__(self) -> str:
        return f"{self.row.place}: {self.column}: {self.reason}"


def no_operator(text: str, names: Collection[str]) -> str:
    return f"there is no {text!r}: the operators are {', '.join(names)}, and --import loads others"


def faults(operator: Operator, rows: Sequence[Row], called: Sequence[Shape] = ()) -> Iterator[Fault]:
    """Of one operator's rows. Without an example, only the shapes that it was `called` with tell its fields."""
    firsts: dict[object, Row] = {}
    for row in rows:
        first = firsts.setdefault((row.path, row.device.lower(), row.key, row.ranges), row)
        if first is not row:
            yield Fault(row, "tokens", f"line {first.line} has the same device, shape and tokens")
            continue
        try:
            key = dataclasses.replace(row.key, shape=_shape_as_called(operator, row.key, called))
            admission = Admission(operator.stages, key)
            reason = admission.first_refusal(admission.respelled(row.variants))
        except Exception as error:  # also from the operator's own rules, which expect the shapes of real calls
            yield Fault(row, "shape", str(error))
            continue
        if reason:
            yield Fault(row, "variants", reason)


def _shape_as_called(operator: Operator, key: Key, called: Sequence[Shape]) -> Shape:
    """Spelled as the operator's rules expect it."""
    shape = operator.fields.shape(dict(key.shape))
    for each in called:
        own = {name.lower(): value for name, value in each}
        if own.keys() == {name.lower() for name, _ in shape}:
            return tuple((name, _as_own(name, value, own[name.lower()])) for name, value in shape)
    if called and not operator.fields.are_declared:
        listed = ", ".join(name for name, _ in called[-1]) or "none"
        raise ValueError(f"a call of {operator.name} has the fields {listed}, got '{spell(shape)}'")
    operator.fields.check_names(operator.name, shape)
    return shape


def _as_own(name: str, value: int | str, own: int | str) -> int | str:
    """`own` is the field's value in a real call."""
    if isinstance(own, int) and re.fullmatch(r"[0-9.]+", str(value)) and not isinstance(meaning(value), int):
        raise ValueError(f"{name} must be a whole number with no separators, got {value}")
    return own if meaning(own) == meaning(value) else value


def strays(names: Collection[str]) -> list[Fault]:
    """The user's rows for operators other than these."""
    rows = catalogue.user_rows()
    written = {row.operator for row in rows}
    unknown = {text for text in written if not find_operator(text, names)}
    return [Fault(row, "operator", no_operator(row.operator, names)) for row in rows if row.operator in unknown]


def report_strays(names: Collection[str]) -> None:
    """Programs share tables, so a row in another's namespace is only logged."""
    mistakes = []
    for fault in strays(names):
        if _looks_mistaken(fault.row.operator, names):
            mistakes.append(fault)
        else:
            settings.log(f"{fault.row.place} is for {fault.row.operator}, which this program has not defined")
    warn_passed_over(mistakes)


def _looks_mistaken(text: str, names: Collection[str]) -> bool:
    namespace = text.rpartition("::")[0]
    if not namespace:
        return True
    if namespace == "flydsl":  # the shipped operators are imported together
        return any(name.startswith("flydsl::") for name in names)
    return bool(difflib.get_close_matches(text, [name.lower() for name in names], cutoff=_LIKENESS))
