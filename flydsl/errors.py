"""Source locations, and the two errors that point at a kernel's source."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from typing import NamedTuple


class Location(NamedTuple):
    """A span on one line of the author's source. Columns count bytes of UTF-8 from zero, as Python's do."""

    file: str
    line: int
    column: int = 0
    end_column: int = 0

    def excerpt(self) -> str:
        """The source line with a caret under the span, or nothing if the text is unavailable."""
        text = linecache.getline(self.file, self.line).rstrip()
        code = text.lstrip()
        if not code:
            return ""
        indent = len(text) - len(code)

        def characters_before(column: int) -> int:
            return len(text.encode()[indent:column].decode(errors="ignore"))

        start = characters_before(self.column)
        end = characters_before(self.end_column) if self.end_column > self.column else len(code)
        return f"\n    {code}\n    {' ' * start}{'^' * max(end - start, 1)}"


class _LocatedError(Exception):
    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        return f"{self.location.file}:{self.location.line}: {self.message}{self.location.excerpt()}"


class CompileError(_LocatedError):
    """A mistake in a kernel, found before it runs."""


class KernelError(_LocatedError):
    """A fault that the emulator caught while running a kernel."""

    def __init__(self, message: str, location: Location | None = None, others: Sequence[KernelError] = ()) -> None:
        super().__init__(message, location)
        self._others = others  # the other lines that have a part in it

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(str, self._others)])


class ToolchainError(RuntimeError):
    """A tool or driver that the compiler needs is missing, or has failed."""
