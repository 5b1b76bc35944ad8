"""The rows that this process knows: the user's tables first, and then an operator's own. Each is read once."""

from __future__ import annotations

import functools
import os
import warnings
from pathlib import Path

from flydsl.runtime import settings
from flydsl.runtime.tuning.tables import Row, read_table, write_row

generation = 0  # counts the changes, so that decisions are made again
_unsaved: list[Row] = []


@functools.cache
def _read(path: Path, may_be_absent: bool) -> list[Row]:
    if path.is_dir():
        return [row for file in sorted(path.glob("*.csv")) for row in read_table(file)]
    return [] if may_be_absent and not (path.exists() and path.stat().st_size) else read_table(path)


def rows(operator: str, own: str | os.PathLike[str] | None) -> list[Row]:
    """Of those with one key, the first overrides the others."""
    first, *others = settings.tables()
    tables = [
        _unsaved,
        _read(first, True),
        *(_read(path, False) for path in others),
        _read(Path(own), True) if own else [],
    ]
    return [row for table in tables for row in table if row.operator == operator]


def destination() -> Path:
    """Where measurements go."""
    first = settings.tables()[0]
    return first / "tuned.csv" if first.is_dir() else first


def forget() -> None:
    global generation
    generation += 1
    _read.cache_clear()


def record(row: Row) -> None:
    """A table that cannot be written costs a warning: the row still serves this process."""
    try:
        write_row(destination(), row)
    except OSError as error:
        _unsaved.insert(0, row)
        message = f"cannot write to {destination()} ({error.strerror}), so every process will tune afresh"
        warnings.warn(f"{message}: set FLYDSL_TABLES to a writable file", RuntimeWarning, stacklevel=1)
    forget()
