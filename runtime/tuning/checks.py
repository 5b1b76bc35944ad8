"""All that is wrong with one table: cells that cannot be read, rows that no call gets, and rows that are missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from flydsl.runtime.tuning import reach, tables
from flydsl.runtime.tuning.dispatch import OPERATORS, Tuned
from flydsl.runtime.tuning.sheets import Problem
from flydsl.runtime.tuning.spelling import Shape, find_operator, shape_meaning, shape_of
from flydsl.runtime.tuning.tables import Row


def operator_named(text: str) -> Tuned:
    name = find_operator(text.strip(), OPERATORS)
    if name is None:
        raise ValueError(reach.no_operator(text, OPERATORS))
    return OPERATORS[name]


def _model_counts(operator: Tuned, tag: str, shape: Shape) -> list[int]:
    """The token counts that a model has for a shape."""
    models = {name.lower(): shapes for name, shapes in operator.models.items()}
    found: set[int] = set()
    for fields, counts in models.get(tag, ()):
        if shape_meaning(shape_of(fields)) == shape:
            found.update(counts)
    return sorted(found)


def _missing(operator: Tuned, rows: Sequence[Row], tokens: Sequence[int]) -> Iterator[reach.Fault]:
    """A tag needs the token counts of the model that it names, or else those that are given."""
    groups = defaultdict(list)
    for row in rows:
        if row.tag:
            groups[row.tag.lower(), row.device.lower(), row.key.meaning].append(row)
    for (tag, _, shape), group in groups.items():
        wanted = tokens or _model_counts(operator, tag, shape)
        absent = [count for count in wanted if not any(row.has_count(count) for row in group)]
        if absent:
            message = f"{tag} lacks the token counts {', '.join(map(str, absent))} for this device and shape"
            yield reach.Fault(group[0], "tag", message)


def check_table(path: Path, tokens: Sequence[int] = ()) -> tuple[list[Row], list[Problem]]:
    """The valid rows, and every problem in order."""
    sheet = tables.open_table(path)
    table = tables.parse(sheet)
    by_operator = defaultdict(list)
    unreachable: list[reach.Fault] = []
    for row in table.rows:
        try:
            by_operator[operator_named(row.operator)].append(row)
        except ValueError as error:
            unreachable.append(reach.Fault(row, "operator", str(error)))
    missing: list[reach.Fault] = []
    for operator, rows in by_operator.items():
        unreachable += reach.faults(operator, rows)
        missing += _missing(operator, rows, tokens)
    lost = {fault.row.line for fault in unreachable}
    found = [sheet.problem(row.line, column, reason) for row, column, reason in (*unreachable, *missing)]
    problems = sorted([*table.malformed, *table.passed_over, *table.blemishes, *found])
    return [row for row in table.rows if row.line not in lost], problems
