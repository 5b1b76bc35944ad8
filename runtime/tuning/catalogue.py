"""The rows that this process knows: the user's tables first, and then an operator's own. Each is read once."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

from flydsl.lowering.vendors import target_named
from flydsl.runtime import settings
from flydsl.runtime.tuning.sheets import BlankFile
from flydsl.runtime.tuning.spelling import find_operator
from flydsl.runtime.tuning.tables import Row, open_table, read_table, usable_rows, write_row

_LITTER = "._", "~$", ".#"  # starts the names of what macOS, Excel and Emacs leave beside a file

generation = 0  # counts the changes, so that decisions are made again
_unsaved: list[Row] = []


@functools.cache
def _read(path: Path, may_be_absent: bool) -> list[Row]:
    if path.is_dir():
        if not os.access(path, os.R_OK):
            warnings.warn(f"the folder of tuning tables {path} cannot be read", RuntimeWarning, stacklevel=1)
        files = [file for file in sorted(path.glob("*.[cC][sS][vV]")) if not file.name.startswith(_LITTER)]
        return [row for file in files for row in _read_found(file)]
    if may_be_absent and not path.exists():
        return []
    return read_table(path)


def _read_found(path: Path) -> list[Row]:
    """A folder may hold other files than tables."""
    try:
        sheet = open_table(path)
    except BlankFile:
        return []
    except ValueError as error:
        warnings.warn(f"passing over a file among the tuning tables: {error}", RuntimeWarning, stacklevel=1)
        return []
    return usable_rows(sheet)


def user_rows() -> list[Row]:
    first, *others = settings.tables()
    found = [*_unsaved, *_read(first, may_be_absent=True)]
    for path in others:
        found += _read(path, may_be_absent=False)
    return found


def rows(operator: str, own: str | os.PathLike[str] | None, others: Collection[str] = ()) -> list[Row]:
    """Of those with one key, the first overrides the rest. A name with no namespace might mean one of the `others`."""
    every = user_rows()
    if own:
        every += _read(Path(own), may_be_absent=True)
    names = [operator, *(name for name in others if name != operator)]
    written = {row.operator for row in every}
    spellings = {text for text in written if find_operator(text, names) == operator}
    return [row for row in every if row.operator in spellings]


def inherited(stored: Iterable[Row], target: str) -> list[Row]:
    """The rows of the target that this one's GPUs formerly ran as, restated as its own."""
    formerly = target_named(target).formerly
    older = (row for row in stored if row.key.target == formerly)
    return [dataclasses.replace(row, key=dataclasses.replace(row.key, target=target)) for row in older]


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
