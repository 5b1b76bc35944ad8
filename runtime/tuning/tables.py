"""The tuning tables' format: CSV, with one row for each operator, device, shape and token count.

Writing changes one row, and leaves the rest of the file as its owner had it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flydsl.lowering.target import target_named
from flydsl.runtime.tuning.sheets import Problem, Sheet, as_text, measurement, read_sheet, whole_number
from flydsl.runtime.tuning.variants import Key, Names, read_pairs, shape_of, spell

VERSION = 1
COLUMNS = (
    "version",
    "operator",
    "device",
    "target",
    "shape",
    "tokens",
    "variants",
    "us",
    "fallback_us",
    "error",
    "tag",
)
_REQUIRED = COLUMNS[:7]


@dataclass(frozen=True)
class Row:
    operator: str
    device: str
    key: Key
    variants: Names
    us: float | None = None
    fallback_us: float | None = None
    error: float | None = None
    tag: str = ""
    place: str = field(default="", compare=False)
    line: int = field(default=0, compare=False)

    @property
    def identity(self) -> tuple[str, str, Key]:
        return self.operator, self.device.lower(), self.key


def _version(text: str) -> int:
    if (version := whole_number(text)) > VERSION:
        raise ValueError(f"this row has format {version}, and this flydsl reads up to {VERSION}: upgrade it")
    return version


def _present(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


def parse(sheet: Sheet) -> tuple[list[Row], list[Problem]]:
    """The valid rows, and what is wrong with the others."""
    readers: dict[str, Callable[[str], Any]] = {
        "version": _version,
        "operator": lambda text: _present(text).lower(),
        "device": lambda text: _present(" ".join(text.removeprefix("'").split())),
        "target": lambda text: target_named(text.lower(), "it").name,
        "shape": lambda text: shape_of(read_pairs(text)),
        "tokens": whole_number,
        "variants": lambda text: read_pairs(_present(text)),
        **dict.fromkeys(("us", "fallback_us", "error"), lambda text: measurement(text, sheet.delimiter)),
        "tag": lambda text: text.removeprefix("'"),
    }
    rows: dict[Any, Row] = {}
    problems, header = [], sheet.header
    for line, record in sheet.body().items():
        if extra := [
            index for index, cell in enumerate(record) if cell.strip() and not "".join(header[index : index + 1])
        ]:
            message = "this cell has no heading: quote any cell that holds the delimiter, such as a decimal comma"
            problems.append(Problem(sheet.path, line, extra[0] + 1, message))
            continue
        cells, values = dict(zip(header, record)), {}
        for column, read in readers.items():
            try:
                values[column] = read(cells.get(column, "").strip())
            except ValueError as error:
                problems.append(sheet.problem(line, column, str(error)))
                break
        else:
            _, operator, device, target, shape, tokens, *rest = values.values()
            row = Row(operator, device, Key(target, shape, tokens), *rest, place=f"{sheet.path}:{line}", line=line)  # type: ignore[misc]
            if (first := rows.setdefault(row.identity, row)) is not row:
                problems.append(
                    sheet.problem(line, "tokens", f"line {first.line} has the same device, shape and tokens")
                )
    return list(rows.values()), problems


def open_table(path: Path) -> Sheet:
    return read_sheet(path, _REQUIRED)


def read_table(path: Path) -> list[Row]:
    rows, problems = parse(open_table(path))
    if problems:
        raise ValueError(f"{problems[0]} (`flydsl tables check` lists all that is wrong with a table)")
    return rows


def write_row(path: Path, row: Row) -> None:
    """Adds a row, or replaces the one with its key. Other processes see the old file or the new one."""
    import filelock  # slow to import

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        is_new = not path.exists() or not path.stat().st_size
        sheet = Sheet(path, {1: list(COLUMNS)}, 1) if is_new else open_table(path)
        line = next((old.line for old in parse(sheet)[0] if old.identity == row.identity), max(sheet.records) + 1)
        sheet.records[sheet.header_line] += [name for name in COLUMNS if name not in sheet.header]
        cells, old = _cells(row, "," if sheet.delimiter == ";" else "."), sheet.cells(sheet.records.get(line, []))
        sheet.records[line] = [cells.get(name, old.get(name, "")) for name in sheet.header]
        if all(each.line != line for each in parse(sheet)[0]):
            raise ValueError(f"{row.operator}: a table cannot hold tokens={row.key.tokens} {spell(row.key.shape)}")
        sheet.save()


def _cells(row: Row, point: str) -> dict[str, str]:
    numbers = (row.us, ".2f"), (row.fallback_us, ".2f"), (row.error, ".1e")
    measured = ["" if value is None else format(value, form).replace(".", point) for value, form in numbers]
    key = row.key.target, spell(row.key.shape), str(row.key.tokens)
    listed = str(VERSION), row.operator, as_text(row.device), *key, spell(row.variants), *measured, as_text(row.tag)
    return dict(zip(COLUMNS, listed))
