"""The tuning tables' format: CSV, with one row for each operator, device, shape and token count.

Reading forgives what a spreadsheet does to a file, and refuses what could be read in two ways. Writing changes one row
and leaves the rest of the file as its owner had it.
"""

from __future__ import annotations

import csv
import io
import math
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flydsl.lowering.target import target_named
from flydsl.runtime.files import replace_file
from flydsl.runtime.tuning.variants import Key, Names, read_pairs, shape_of, spell

VERSION = 1
MAX_BYTES = 64 << 20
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
_TITLE_LINES = 50  # that may stand above the header


class Problem(NamedTuple):
    path: Path
    line: int
    column: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.message}"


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


@dataclass
class Sheet:
    """A CSV file's cells. Columns are known by their names, in lower case."""

    path: Path
    records: dict[int, list[str]]  # by the line on which each starts
    header_line: int
    delimiter: str = ","
    has_mark: bool = False  # a byte-order mark, without which a spreadsheet would not take the file for UTF-8

    @property
    def header(self) -> list[str]:
        return _names(self.records[self.header_line])

    def body(self) -> dict[int, list[str]]:
        """The records below the header that are not blank, nor the header again."""
        header, below = self.header, ((line, cells) for line, cells in self.records.items() if line > self.header_line)
        return {line: cells for line, cells in below if "".join(cells).strip() and _names(cells) != header}

    def problem(self, line: int, column: str, message: str) -> Problem:
        return Problem(self.path, line, self.header.index(column) + 1, f"{column}: {message}")

    def cells(self, record: list[str]) -> dict[str, str]:
        return {name: cell.strip() for name, cell in zip(self.header, record)}


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def read_sheet(path: Path, *kinds: Collection[str]) -> Sheet:
    """Each kind is the columns that a file of that kind needs. Raises ValueError if the whole cannot be read."""
    try:
        with open(path, "rb") as file:
            data = b"" if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None
    if max(size, len(data)) > MAX_BYTES:
        raise ValueError(f"{path}: is over the limit of {MAX_BYTES >> 20} MB for a table")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}:1: is not UTF-8 text: save it as 'CSV UTF-8'") from None
    top = text[: 1 << 16].splitlines()[:_TITLE_LINES]
    options = [(set(_names(line.replace('"', "").split(mark))), mark) for line in top for mark in ",;\t"]
    choices = [(*option, kind) for option in options or [(set(), ",")] for kind in kinds]
    names, delimiter, required = max(choices, key=lambda choice: len(choice[0] & set(choice[2])) / len(choice[2]))
    reader, records, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True), {}, 1
    try:
        for cells in reader:
            records[line], line = cells, reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line}:1: is not valid CSV: {error}") from None
    header_line = next((line for line, cells in records.items() if set(_names(cells)) == names), 1)
    header = _names(records.get(header_line, []))
    if missing := [name for name in required if name not in header]:
        raise ValueError(
            f"{path}:{header_line}:1: the header lacks the column{'s' * (len(missing) > 1)} {', '.join(missing)}"
        )
    for index, name in enumerate(header):
        if name and name in header[:index]:
            raise ValueError(f"{path}:{header_line}:{index + 1}: the column {name} appears twice")
    return Sheet(path, records, header_line, delimiter, data.startswith(b"\xef\xbb\xbf"))


def whole_number(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,15})([.,]00?)?", text)) or not int(match[1]):
        raise ValueError(f"expected a positive whole number with no separators, got {text[:60]!r}")
    return int(match[1])


def _measurement(text: str, delimiter: str) -> float | None:
    if not text:
        return None
    foreign = r"\." if delimiter == ";" else ","
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}{foreign}[0-9]{{3}}", text):
        raise ValueError(f"{text!r} could be thousands or a fraction: write it with no separator, or other decimals")
    plain = re.fullmatch(r"([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?", text)
    if not plain or not math.isfinite(value := float(text.replace(",", "."))):
        raise ValueError(f"expected a number that is not negative, with no unit or separators, got {text[:60]!r}")
    return value


def _version(text: str) -> int:
    if (version := whole_number(text)) > VERSION:
        raise ValueError(f"this row has format {version}, and this flydsl reads up to {VERSION}: upgrade it")
    return version


def _present(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


def _as_text(text: str) -> str:
    """A spreadsheet would take a cell that does not look like a word for a formula, a number, a date or a truth."""
    months = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s\d./,-]*"
    is_word = text[:1].isalpha() and not re.fullmatch(f"true|false|{months}", text, re.IGNORECASE)
    return text if is_word or not text else f"'{text}"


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
        **dict.fromkeys(("us", "fallback_us", "error"), lambda text: _measurement(text, sheet.delimiter)),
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
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=sheet.delimiter, lineterminator="\n").writerows(sheet.records.values())
        replace_file(path, text.getvalue().encode("utf-8-sig" if sheet.has_mark else "utf-8"))


def _cells(row: Row, point: str) -> dict[str, str]:
    numbers = (row.us, ".2f"), (row.fallback_us, ".2f"), (row.error, ".1e")
    measured = ["" if value is None else format(value, form).replace(".", point) for value, form in numbers]
    key = row.key.target, spell(row.key.shape), str(row.key.tokens)
    listed = str(VERSION), row.operator, _as_text(row.device), *key, spell(row.variants), *measured, _as_text(row.tag)
    return dict(zip(COLUMNS, listed))
