"""Draws a layout: a cell for each element, which names the first thread that holds it and its register there."""

from __future__ import annotations

import math

from flydsl.layout_notation import parse_layout
from flydsl.layouts import Layout

_WIDTH = 44  # of a cell
_HEIGHT = 28
_MARGIN = 48  # for the labels
_WRAP = 32  # cells in a line of a layout with one axis
_MAX_SIDE = 128
_GOLDEN_ANGLE = 137.5  # keeps neighbouring threads' hues apart


class Picture(str):
    """SVG text, which a notebook shows as a picture."""

    def _repr_svg_(self) -> str:
        return str(self)


def draw_layout(layout: str) -> Picture:
    """The last axis runs across, and the others down. A large layout is cut off after 128 cells each way."""
    parsed = parse_layout(layout)
    *leading, last = parsed.extents
    columns = last if leading else min(last, _WRAP)
    rows = math.prod(leading) if leading else -(-last // columns)
    title = str(parsed) + (" (its first rows and columns)" if max(rows, columns) > _MAX_SIDE else "")
    rows = min(rows, _MAX_SIDE)
    columns = min(columns, _MAX_SIDE)
    parts = [f'<text x="{_MARGIN}" y="16" text-anchor="start" font-size="13">{title}</text>']
    parts += [_label(_MARGIN + (column + 0.5) * _WIDTH, _MARGIN - 6, column) for column in range(columns)]
    for row in range(rows):
        start = [row // math.prod(leading[axis + 1 :]) % size for axis, size in enumerate(leading)]
        top = _MARGIN + row * _HEIGHT
        first = 0 if leading else row * columns
        parts.append(_label(_MARGIN / 2, top + 18, ",".join(map(str, start or [first]))))
        parts += [
            _cell(parsed, [*start, first + column], _MARGIN + column * _WIDTH, top)
            for column in range(min(columns, last - first))
        ]
    width = _MARGIN + max(columns * _WIDTH, 8 * len(title))
    height = _MARGIN + rows * _HEIGHT
    style = 'font-family="monospace" font-size="10" text-anchor="middle"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return Picture("\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"]))


def _label(x: float, y: float, text: object) -> str:
    return f'<text x="{x:g}" y="{y:g}">{text}</text>'


def _cell(layout: Layout, position: list[int], x: int, y: int) -> str:
    thread, registers = layout.locate(position)
    register = sum(index * math.prod(layout.registers[axis + 1 :]) for axis, index in enumerate(registers))
    fill = f"hsl({thread * _GOLDEN_ANGLE % 360:.0f},65%,82%)"
    box = f'<rect x="{x}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" fill="{fill}" stroke="white"/>'
    return f"<g>{box}{_label(x + _WIDTH / 2, y + 12, f't{thread}')}{_label(x + _WIDTH / 2, y + 23, f'r{register}')}</g>"
