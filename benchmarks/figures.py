"""The figures that benchmarks measure, and their tables."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

LOG = "FLYDSL_BENCH_LOG"  # names the file that `run.py` reads
TIMELINE = "A layer with "  # starts the heading of a table that is only drawn


class Figure(NamedTuple):
    table: str  # the heading of its first column
    row: str
    column: str
    value: float


def record(table: str, row: object, column: object, value: float) -> None:
    figure = Figure(table, *(f"{name:,}" if isinstance(name, int) else str(name) for name in (row, column)), value)
    print(f"{figure.table} | {figure.row} | {figure.column}: {spelled(value)}", flush=True)
    if path := os.environ.get(LOG):
        with open(path, "a") as log:
            print(json.dumps(figure), file=log)


def read(path: Path) -> list[Figure]:
    return [Figure(*json.loads(line)) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def optional(baseline: str) -> Iterator[None]:
    """A baseline that this GPU or its software cannot run leaves a gap. Wrong results still end the run."""
    try:
        yield
    except AssertionError:
        raise
    except Exception as error:
        print(f"leaving out {baseline}: {type(error).__name__}: {str(error)[:200]}", flush=True)


def spelled(value: float) -> str:
    """To three significant digits, or the nearest whole number."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def markdown(figures: Iterable[Figure]) -> str:
    tables: dict[str, dict[str, dict[str, float]]] = {}
    for table, row, column, value in figures:
        if not table.startswith(TIMELINE):
            tables.setdefault(table, {}).setdefault(row, {})[column] = value
    return "\n\n".join(_table(*each) for each in tables.items())


def _table(heading: str, rows: dict[str, dict[str, float]]) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if all(column.replace(",", "").isdigit() for column in columns):
        columns.sort(key=lambda column: int(column.replace(",", "")))
    body = [
        [name, *(spelled(row[column]) if column in row else "" for column in columns)] for name, row in rows.items()
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in [[heading, *columns], *body]]
    return "\n".join([lines[0], "|---" * (len(columns) + 1) + "|", *lines[1:]])
