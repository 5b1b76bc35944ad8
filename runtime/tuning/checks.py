"""What can be wrong with a table that reads well: rows that no call would get, and rows that are missing."""

from __future__ import annotations

import inspect
import typing
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from flydsl.runtime.tuning import tables
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.sheets import Problem, Sheet
from flydsl.runtime.tuning.tables import Row
from flydsl.runtime.tuning.variants import Admission, Shape, shape_of, spell


def operator_named(name: str) -> Tuned:
    """The shipped operators need no prefix."""
    if found := OPERATORS.get(name) or OPERATORS.get(f"flydsl::{name}"):
        return found
    raise ValueError(f"there is no operator {name!r}: there are {', '.join(OPERATORS)}, and --import loads others")


def check_fields(operator: Tuned, shape: Shape) -> None:
    """An operator's example says which fields its shapes have, and by `Literal` which values they take.

    A field whose default is None is one that the key has only for some calls.
    """
    parameters = inspect.signature(operator.example).parameters.values() if operator.example else []
    fields = {each.name: each.default is None for each in parameters if each.kind is each.KEYWORD_ONLY}
    needed = {name for name, is_optional in fields.items() if not is_optional}
    if fields and not needed <= dict(shape).keys() <= fields.keys():
        listed = ", ".join([*sorted(needed), *(f"optionally {name}" for name in fields if name not in needed)])
        raise ValueError(f"a shape of {operator.name} has the fields {listed}, got '{spell(shape)}'")
    hints = field_hints(operator)
    for name, value in shape:
        check_literal(name, value, hints.get(name))


def field_hints(operator: Tuned) -> dict[str, object]:
    try:
        return typing.get_type_hints(operator.example)
    except (NameError, TypeError):  # there is no example, or its annotations are not for run time
        return {}


def check_literal(name: str, value: object, hint: object) -> None:
    """Any other kind of annotation admits every value."""
    if typing.get_origin(hint) is typing.Literal and value not in (choices := typing.get_args(hint)):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value}")


def _unreachable(row: Row) -> tuple[str, str] | None:
    """The column at fault, and why."""
    if row.operator not in OPERATORS:
        return "operator", f"there is no {row.operator!r}: there are {', '.join(OPERATORS)}, and --import loads others"
    operator = OPERATORS[row.operator]
    try:
        check_fields(operator, row.key.shape)
        reason = Admission(operator.stages, row.key).first_refusal(row.variants)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        return "shape", str(error)
    return ("variants", reason) if reason else None


def _missing(sheet: Sheet, rows: Sequence[Row], tokens: Sequence[int]) -> Iterator[Problem]:
    """A tag needs the token counts of the model that it names, or else those that are given."""
    groups = defaultdict(list)
    for row in rows:
        if row.tag:
            groups[row.tag.lower(), row.operator, row.device.lower(), row.key.shape].append(row)
    for (tag, name, _, shape), group in groups.items():
        model = OPERATORS[name].models.get(tag, ()) if name in OPERATORS else ()
        wanted = tokens or [count for fields, counts in model if shape_of(fields) == shape for count in counts]
        if absent := sorted(set(wanted) - {row.key.tokens for row in group}):
            message = f"{tag} lacks the token counts {', '.join(map(str, absent))} for this device and shape"
            yield sheet.problem(group[0].line, "tag", message)


def check_table(path: Path, tokens: Sequence[int] = ()) -> tuple[list[Row], list[Problem]]:
    """The valid rows, and every problem in order."""
    sheet = tables.open_table(path)
    (rows, problems), valid = tables.parse(sheet), []
    for row in rows:
        if fault := _unreachable(row):
            problems.append(sheet.problem(row.line, *fault))
        else:
            valid.append(row)
    return valid, sorted([*problems, *_missing(sheet, rows, tokens)])
