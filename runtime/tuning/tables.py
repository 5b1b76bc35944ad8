"""The tuning tables' format: CSV, with one row for each operator, device, shape and token count.

Writing changes one row, and leaves the rest of the file as its owner had it.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flydsl.runtime.files import locked_for_writing
from flydsl.runtime.tuning import sheets
from flydsl.runtime.tuning.sheets import BlankFile, Problem, Sheet, as_text
from flydsl.runtime.tuning.spelling import Names, find_operator, read_pairs, read_target, shape_of, spell, whole_number
from flydsl.runtime.tuning.variants import Key

VERSION = 1
_REQUIRED = "version", "operator", "device", "target", "shape", "tokens", "variants"
_MEASURED = "us", "fallback_us", "error"
COLUMNS = (*_REQUIRED, *_MEASURED, "tag")
_MAX_LISTED = 10  # rows in one warning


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
    ranges: tuple[range, ...] = ()  # of a row for several token counts, whose key has the first
    path: Path | None = field(default=None, compare=False)
    line: int = field(default=0, compare=False)

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}" if self.path else ""

    @property
    def identity(self) -> tuple[str, str, Key]:
        return self.operator.lower(), self.device.lower(), self.key

    def is_for(self, device: str) -> bool:
        return self.device.lower() == device.lower()

    def has_count(self, tokens: int) -> bool:
        return self.nearest(tokens).key.tokens == tokens

    def nearest(self, tokens: int) -> Row:
        """With whichever of its token counts is nearest, by ratio."""
        if not self.ranges:
            return self
        tokens = max(tokens, 1)
        options = (min(max(tokens, counts[0]), counts[-1]) for counts in self.ranges)
        count = min(options, key=lambda count: max(count / tokens, tokens / count))
        return dataclasses.replace(self, key=dataclasses.replace(self.key, tokens=count))


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    malformed: list[Problem] = field(default_factory=list)  # any of these makes the table unusable
    passed_over: list[Problem] = field(default_factory=list)  # each of these costs its own row
    blemishes: list[Problem] = field(default_factory=list)  # in cells that no choice depends on


def _version(text: str) -> int:
    version = whole_number(text)
    if version > VERSION:
        raise ValueError(f"this row has format {version}, and this flydsl reads up to {VERSION}: upgrade it")
    return version


def _present(text: str) -> str:
    if not text:
        raise ValueError("is empty")
    return text


_READERS: dict[str, Callable[[str], Any]] = {
    "version": _version,
    "operator": lambda text: _present(text).lower(),
    "device": lambda text: _present(" ".join(text.removeprefix("'").split())),
    "shape": lambda text: shape_of(read_pairs(text)),
    "tokens": sheets.token_cell,
    "variants": lambda text: read_pairs(_present(text)),
}


def parse(sheet: Sheet) -> Table:
    """Rows for one token count come first, as they override those for several."""
    table = Table()
    firsts: dict[object, Row] = {}
    for line in sheet.body():
        if not _is_aligned(sheet, line, table):
            continue
        row = _read_row(sheet, line, table)
        if row is None:
            continue
        first = firsts.setdefault((row.identity, row.key.shape, row.ranges), row)
        if first is row:
            table.rows.append(row)
        else:
            message = f"line {first.line} has the same device, shape and tokens"
            table.malformed.append(sheet.problem(line, "tokens", message))
    table.rows.sort(key=lambda row: bool(row.ranges))
    return table


def _is_aligned(sheet: Sheet, line: int, table: Table) -> bool:
    """Whether the cells that matter are under their headings. A stray delimiter pushes the later ones along."""
    header = sheet.header
    filled = (index for index, cell in enumerate(sheet.records[line]) if cell.strip())
    extra = [index for index in filled if index >= len(header) or not header[index]]
    if not extra:
        return True
    message = "this cell has no heading: quote any cell that holds the delimiter, such as a decimal comma"
    # No other cell reads as a valid choice of variants, so up to that one the row is in place.
    is_harmless = max(_REQUIRED, key=header.index) == "variants"
    problems = table.blemishes if is_harmless else table.passed_over
    problems.append(Problem(sheet.path, line, extra[0] + 1, message))
    return is_harmless


def _read_row(sheet: Sheet, line: int, table: Table) -> Row | None:
    """Adds its problems to the table."""
    cells = sheet.cells(sheet.records[line])
    has_variants = "=" in cells.get("variants", "")
    has_version = cells.get("version", "")[:1].isdigit()
    if not has_variants and not has_version:  # a total, units or a note
        table.passed_over.append(sheet.problem(line, "version", "this line has neither a version nor variants"))
        return None
    values = {}
    for column, read in _READERS.items():
        try:
            values[column] = read(cells.get(column, ""))
        except ValueError as error:
            table.malformed.append(sheet.problem(line, column, str(error)))
            return None
    try:
        target = read_target(cells.get("target", ""), "it")
    except ValueError as error:  # as in a table that is shared with a later release
        table.passed_over.append(sheet.problem(line, "target", str(error)))
        return None
    measured = {}
    for column in _MEASURED:
        try:
            measured[column] = sheets.measurement(cells.get(column, ""), sheet.delimiter)
        except ValueError as error:
            table.blemishes.append(sheet.problem(line, column, str(error)))
    ranges = tuple(values["tokens"])
    has_several_counts = sum(map(len, ranges)) > 1
    return Row(
        operator=values["operator"],
        device=values["device"],
        key=Key(target, values["shape"], tokens=ranges[0].start),
        variants=values["variants"],
        us=measured.get("us"),
        fallback_us=measured.get("fallback_us"),
        error=measured.get("error"),
        tag=cells.get("tag", "").removeprefix("'"),
        ranges=ranges if has_several_counts else (),
        path=sheet.path,
        line=line,
    )


def open_table(path: Path) -> Sheet:
    return sheets.read_sheet(path, _REQUIRED)


def usable_rows(sheet: Sheet) -> list[Row]:
    table = parse(sheet)
    if table.malformed:
        raise ValueError(f"{table.malformed[0]} (`flydsl tables check` lists all that is wrong with a table)")
    warn_passed_over(table.passed_over)
    return table.rows


def read_table(path: Path) -> list[Row]:
    try:
        return usable_rows(open_table(path))
    except BlankFile:
        return []


def warn_passed_over(problems: Sequence[object]) -> None:
    """Each problem is a row's place, and why it cannot apply."""
    if not problems:
        return
    lines = [f"no call can get {len(problems)} of the tuning tables' rows:", *map(str, problems[:_MAX_LISTED])]
    if len(problems) > _MAX_LISTED:
        lines.append("and others, which `flydsl tables check` lists")
    warnings.warn("\n  ".join(lines), RuntimeWarning, stacklevel=1)


def write_row(path: Path, row: Row) -> None:
    """Adds a row, or replaces the one with its key. Other processes see the old file or the new one."""
    with locked_for_writing(path) as file:
        try:
            sheet = sheets.read_open_sheet(path, file, _REQUIRED)
        except BlankFile:
            sheet = Sheet(path, records={1: list(COLUMNS)}, header_line=1)
        replaced = (old.line for old in parse(sheet).rows if not old.ranges and is_for_same_call(old, row))
        line = next(replaced, max(sheet.records) + 1)
        sheet.records[sheet.header_line] += [name for name in COLUMNS if name not in sheet.header]
        decimal_mark = "," if sheet.delimiter == ";" else "."
        cells = sheet.cells(sheet.records.get(line, []))  # so that the owner's own columns are kept
        cells.update(_cells(row, decimal_mark))
        sheet.records[line] = [cells.get(name, "") for name in sheet.header]
        if all(each.line != line for each in parse(sheet).rows):
            raise ValueError(f"{row.operator}: a table cannot hold tokens={row.key.tokens} {spell(row.key.shape)}")
        sheet.save()


def is_for_same_call(old: Row, new: Row) -> bool:
    """An old row with no namespace might be another program's, unless it has the same stages too."""
    if old.key != new.key or not old.is_for(new.device):
        return False
    has_same_stages = old.variants.keys() == {stage.lower() for stage in new.variants}
    is_short_name = has_same_stages and find_operator(old.operator, [new.operator]) is not None
    return is_short_name or old.operator == new.operator.lower()


def _cells(row: Row, decimal_mark: str) -> dict[str, str]:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form).replace(".", decimal_mark)

    return {
        "version": str(VERSION),
        "operator": row.operator,
        "device": as_text(row.device),
        "target": row.key.target,
        "shape": spell(row.key.shape),
        "tokens": str(row.key.tokens),
        "variants": spell(row.variants),
        "us": number(row.us, ".2f"),
        "fallback_us": number(row.fallback_us, ".2f"),
        "error": number(row.error, ".1e"),
        "tag": as_text(row.tag),
    }
