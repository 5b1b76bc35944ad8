"""What the subcommands' output has in common."""

from __future__ import annotations

from collections.abc import Sequence

from flydsl.runtime.compiling import cache

BYTES_PER_MB = 1e6


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 row" and "2 rows"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {plural or noun + 's'}"


def amount(entries: Sequence[cache.Stored]) -> str:
    size = sum(entry.size for entry in entries)
    return f"{counted(len(entries), 'entry', 'entries')}, {size / BYTES_PER_MB:.2f} MB"
