"""How names, shapes, targets and token counts may be written. Commands and tables both read them here."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from flydsl import dtypes
from flydsl.lowering.vendors import target_named

Shape = tuple[tuple[str, int | str], ...]  # sorted by name
Names = dict[str, str]  # for each stage, its variant

_MAX_COUNTS = 1 << 20
_TORCH_NAMES = {dtype.name: dtype.torch_name for dtype in dtypes.ALL}
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SPREADSHEET_INTEGER = re.compile(r"(-?[0-9]{1,18})(\.00?)?")  # with three zeros it could be thousands


def is_name(text: str) -> bool:
    """Of an operator, a stage, a variant, or a field of a shape and its value."""
    starts_well = re.match(r"\w", text) is not None
    as_identifier = "_" + re.sub(r"[.+-]", "_", text)  # since it may start with a digit
    return starts_well and as_identifier.isidentifier()


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not is_name(name):
        raise ValueError(f"{what} must be made of letters, digits and _ . + -, got {name!r}")


def check_distinct(what: str, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if seen.setdefault(name.lower(), name) != name:
            raise ValueError(f"{what} {seen[name.lower()]} and {name} differ only in case, which tables ignore")


def meaning(value: object) -> int | str:
    """The same for every spelling of a value: in any case, a type by either name, and 256.0 for 256."""
    text = str(value).lower().removeprefix("torch.")
    number = _SPREADSHEET_INTEGER.fullmatch(text)
    return int(number[1]) if number else _TORCH_NAMES.get(text, text)


def spelled_as(text: str, names: Collection[str]) -> str:
    """The one of the names that the text means, or else the text."""
    if text in names:
        return text
    for name in names:
        if name.lower() == text.lower():
            return name
    for name in names:
        if meaning(name) == meaning(text):
            return name
    return text


def find_operator(text: str, names: Collection[str]) -> str | None:
    """The namespace may be left out if it is flydsl's, or the only one with that name."""
    for whole in (text, f"flydsl::{text}"):
        name = spelled_as(whole, names)
        if name in names:
            return name
    found = [name for name in names if name.lower().endswith(f"::{text.lower()}")]
    return found[0] if len(found) == 1 else None


def read_target(text: str, what: str) -> str:
    return target_named(text.strip().lower(), what).name


def shape_of(fields: Mapping[str, Any]) -> Shape:
    """Types and other values that are not integers go by their names, as in "bfloat16"."""
    for name in fields:
        check_name("a field of a shape", name)
    check_distinct("the fields", fields)
    shape = []
    for name in sorted(fields, key=str.lower):
        text = str(fields[name]).lower().removeprefix("torch.")
        check_name(f"the value of {name}", text.removeprefix("-"))
        shape.append((name, int(text) if _INTEGER.fullmatch(text) else text))
    return tuple(shape)


def shape_meaning(shape: Shape) -> Shape:
    return tuple((name.lower(), meaning(value)) for name, value in shape)


def spell(pairs: Shape | Names) -> str:
    return " ".join(f"{name}={value}" for name, value in dict(pairs).items())


def read_pairs(text: str) -> dict[str, str]:
    """The reverse of `spell`, in lower case."""
    pairs: dict[str, str] = {}
    closed_up = "=".join(part.strip() for part in text.lower().split("="))  # a space beside `=` separates nothing
    for item in closed_up.split():
        name, _, value = item.partition("=")
        if not is_name(name) or not is_name(value.removeprefix("-")):
            raise ValueError(f"expected name=value, got {item[:60]!r}")
        if name in pairs:
            raise ValueError(f"{name} is given twice")
        pairs[name] = value
    return pairs


def whole_number(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15})([.,]00?)?", text)
    if not match or not int(match[1]):
        raise ValueError(f"expected a positive whole number with no separators, got {text[:60]!r}")
    return int(match[1])


def token_ranges(text: str) -> list[range]:
    """From counts and ranges, as in 1-4,16."""
    ranges = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        start = whole_number(first.strip())
        end = whole_number(last.strip()) if dash else start
        counts = range(start, end + 1)
        if not 0 < len(counts) <= _MAX_COUNTS:
            raise ValueError(f"a range must hold 1 to {_MAX_COUNTS:,} counts, got {part!r}")
        ranges.append(counts)
    return ranges


def spell_ranges(ranges: Iterable[range]) -> str:
    return ", ".join(f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else str(counts[0]) for counts in ranges)
