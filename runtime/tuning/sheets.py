"""CSV files as people and spreadsheets save them: tuning tables, and lists of shapes to tune.

Reading forgives what a spreadsheet does to a file, and refuses what could be read in two ways.
"""

from __future__ import annotations

import codecs
import csv
import io
import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from flydsl.runtime.files import is_replaceable, locked_for_reading, overwrite_file, replace_file
from flydsl.runtime.tuning.spelling import token_ranges, whole_number

_MB = 1 << 20
MAX_BYTES = 64 * _MB
_TITLE_LINES = 50  # that may stand above the header
_TOP_CHARACTERS = 1 << 16  # among which the header is looked for
_DELIMITERS = ",;\t"


class BlankFile(ValueError):
    pass


class Problem(NamedTuple):
    path: Path
    line: int
    column: int
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.message}"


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
        header = self.header
        below = ((line, cells) for line, cells in self.records.items() if line > self.header_line)
        return {line: cells for line, cells in below if "".join(cells).strip() and _names(cells) != header}

    def problem(self, line: int, column: str, message: str) -> Problem:
        return Problem(self.path, line, self.header.index(column) + 1, f"{column}: {message}")

    def cells(self, record: list[str]) -> dict[str, str]:
        return {name: cell.strip() for name, cell in zip(self.header, record)}

    def save(self) -> None:
        """Under `locked_for_writing`."""
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=self.delimiter, lineterminator="\n").writerows(self.records.values())
        data = text.getvalue().encode("utf-8-sig" if self.has_mark else "utf-8")
        if is_replaceable(self.path):
            replace_file(self.path, data)
        else:
            overwrite_file(self.path, data)


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]


def read_sheet(path: Path, *kinds: Collection[str]) -> Sheet:
    """Each kind is the columns that a file of that kind needs. Raises ValueError if the whole cannot be read."""
    try:
        with locked_for_reading(path) as file:
            return read_open_sheet(path, file, *kinds)
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror}") from None


def read_open_sheet(path: Path, file: BinaryIO, *kinds: Collection[str]) -> Sheet:
    data = _read_bounded(path, file)
    text = _decode(path, data)
    if not text.strip(f"{_DELIMITERS} \r\n"):
        raise BlankFile(f"{path}:1:1: is empty: the header lacks the columns {', '.join(kinds[0])}")
    guess = _likeliest_header(text, kinds)
    records = _records(path, text, guess.delimiter)
    header_line = next((line for line, cells in records.items() if set(_names(cells)) == guess.names), 1)
    _check_header(f"{path}:{header_line}", _names(records.get(header_line, [])), guess.required)
    return Sheet(path, records, header_line, guess.delimiter, has_mark=data.startswith(codecs.BOM_UTF8))


def _read_bounded(path: Path, file: BinaryIO) -> bytes:
    """A pipe or a device has no size to go by."""
    if os.fstat(file.fileno()).st_size <= MAX_BYTES:
        data = file.read(MAX_BYTES + 1)
        if len(data) <= MAX_BYTES:
            return data
    raise ValueError(f"{path}: is over the limit of {MAX_BYTES // _MB} MB for a table")


def _decode(path: Path, data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}:1: is not UTF-8 text: save it as 'CSV UTF-8'") from None


class _Guess(NamedTuple):
    """A line, read as the header of one kind of file."""

    names: set[str]
    delimiter: str
    required: Collection[str]

    def share_found(self) -> float:
        return len(self.names.intersection(self.required)) / len(self.required)


def _likeliest_header(text: str, kinds: Sequence[Collection[str]]) -> _Guess:
    guesses = []
    for line in text[:_TOP_CHARACTERS].splitlines()[:_TITLE_LINES]:
        unquoted = line.replace('"', "")
        for delimiter in _DELIMITERS:
            names = set(_names(unquoted.split(delimiter)))
            guesses += [_Guess(names, delimiter, kind) for kind in kinds]
    return max(guesses, key=_Guess.share_found)


def _records(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    records = {}
    line = 1
    try:
        for cells in reader:
            records[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}:{line}:1: is not valid CSV: {error}") from None
    return records


def _check_header(place: str, header: list[str], required: Collection[str]) -> None:
    missing = [name for name in required if name not in header]
    if missing:
        noun = "columns" if len(missing) > 1 else "column"
        raise ValueError(f"{place}:1: the header lacks the {noun} {', '.join(missing)}")
    for index, name in enumerate(header):
        if name and name in header[:index]:
            raise ValueError(f"{place}:{index + 1}: the column {name} appears twice")


def token_cell(text: str) -> list[range]:
    """What `--tokens` takes. In a spreadsheet, though, a comma may be part of one number."""
    if re.fullmatch(r"[0-9]+,00?", text):
        return token_ranges(str(whole_number(text)))
    if re.fullmatch(r"[0-9]{1,3}(,[0-9]{3})+", text):
        raise ValueError(
            f"expected a positive whole number with no separators, or a list with spaces after its commas, got {text!r}"
        )
    return token_ranges(text)


def measurement(text: str, delimiter: str) -> float | None:
    if not text:
        return None
    foreign = r"\." if delimiter == ";" else ","  # not the decimal mark of the places that use that delimiter
    if re.fullmatch(rf"[1-9][0-9]{{0,2}}{foreign}[0-9]{{3}}", text):
        raise ValueError(f"{text!r} could be thousands or a fraction: write it with no separator, or other decimals")
    is_plain = re.fullmatch(r"([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?", text)
    value = float(text.replace(",", ".")) if is_plain else math.nan
    if not math.isfinite(value):
        raise ValueError(f"expected a number that is not negative, with no unit or separators, got {text[:60]!r}")
    return value


def as_text(text: str) -> str:
    """A spreadsheet would take a cell that does not look like a word for a formula, a number, a date or a truth."""
    months = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\s\d./,-]*"
    is_word = text[:1].isalpha() and not re.fullmatch(f"true|false|{months}", text, re.IGNORECASE)
    return text if is_word or not text else f"'{text}"
