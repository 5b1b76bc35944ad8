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
_MEASURED = "us", "fallback_us", "error"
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
    if (version := whole_number(text)) > VERSION:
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
        if not _is_aligned(sheet, line, table) or not (row := _read_row(sheet, line, table)):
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
    if "=" not in cells.get("variants", "") and not cells.get("version", "")[:1].isdigit():  # a total, units or a note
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
    ranges = tuple(values["tokens"])
    key = Key(target, values["shape"], ranges[0][0])
    optional: dict[str, Any] = {"tag": cells.get("tag", "").removeprefix("'")}
    if sum(map(len, ranges)) > 1:
        optional["ranges"] = ranges
    for column in _MEASURED:
        try:
            optional[column] = sheets.measurement(cells.get(column, ""), sheet.delimiter)
        except ValueError as error:
            table.blemishes.append(sheet.problem(line, column, str(error)))
    return Row(values["operator"], values["device"], key, values["variants"], path=sheet.path, line=line, **optional)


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
            sheet = Sheet(path, {1: list(COLUMNS)}, 1)
        replaced = (old.line for old in parse(sheet).rows if not old.ranges and is_for_same_call(old, row))
        line = next(replaced, max(sheet.records) + 1)
        sheet.records[sheet.header_line] += [name for name in COLUMNS if name not in sheet.header]
        cells = sheet.cells(sheet.records.get(line, [])) | _cells(row, "," if sheet.delimiter == ";" else ".")
        sheet.records[line] = [cells.get(name, "") for name in sheet.header]
        if all(each.line != line for each in parse(sheet).rows):
            raise ValueError(f"{row.operator}: a table cannot hold tokens={row.key.tokens} {spell(row.key.shape)}")
        sheet.save()


def is_for_same_call(old: Row, new: Row) -> bool:
    """An old row with no namespace might be another program's, unless it has the same stages too."""
    if old.key != new.key or old.device.lower() != new.device.lower():
        return False
    has_same_stages = old.variants.keys() == {stage.lower() for stage in new.variants}
    is_short_name = has_same_stages and find_operator(old.operator, [new.operator]) is not None
    return is_short_name or old.operator == new.operator.lower()


def _cells(row: Row, point: str) -> dict[str, str]:
    numbers = (row.us, ".2f"), (row.fallback_us, ".2f"), (row.error, ".1e")
    measured = ["" if value is None else format(value, form).replace(".", point) for value, form in numbers]
    key = row.key.target, spell(row.key.shape), str(row.key.tokens)
    listed = str(VERSION), row.operator, as_text(row.device), *key, spell(row.variants), *measured, as_text(row.tag)
    return dict(zip(COLUMNS, listed))
