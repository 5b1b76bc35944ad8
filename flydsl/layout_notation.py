"""Reads layouts as `Layout` prints them."""

from __future__ import annotations

import functools

import lark

from flydsl.errors import CompileError
from flydsl.layouts import Factor, Layout

_GRAMMAR = r"""
    layout: axis ("," axis)*
    axis: (registers | threads)+
    registers: "r" SIZE
    threads: "t" SIZE ("@" SIZE)?
    SIZE: /[1-9][0-9]{0,8}/
    %ignore /\s+/
"""


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, start="layout", parser="lalr")


def parse_layout(text: str) -> Layout:
    """A thread factor with no `@stride` takes the digit above the thread factor to its right."""
    if not isinstance(text, str):
        raise CompileError(f"a layout is a string such as 'r2 t8@4, t4@1 r2', not {text!r}")
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedInput as error:
        raise CompileError(
            f"cannot read the layout {text!r} at column {error.column}: expected factors as in 'r2 t8@4, t4@1 r2'"
        ) from None
    axes = []
    stride = 1
    for axis in reversed(list(tree.find_data("axis"))):
        factors = []
        for node in reversed(axis.children):
            assert isinstance(node, lark.Tree)
            size, *given = (int(str(token)) for token in node.children)
            factors.append(Factor(size, (given[0] if given else stride) if node.data == "threads" else 0))
            stride = factors[-1].stride * size or stride
        axes.append(factors)
    layout = Layout.of(reversed(axes))
    if any(factor.size * max(factor.stride, 1) >= 10**9 for factors in layout.axes for factor in factors):
        raise CompileError(f"cannot read the layout {text!r}: it counts a billion registers or threads")
    return layout
