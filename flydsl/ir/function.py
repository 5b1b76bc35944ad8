"""A function of single elements, which an op applies as often as it needs to."""

from __future__ import annotations

from dataclasses import dataclass

from flydsl.dtypes import DType
from flydsl.ir.graph import Block
from flydsl.ir.printer import Printer


@dataclass(frozen=True, eq=False)
class Function:
    """Its body has only elementwise ops on scalars, and reads nothing but its own arguments.

    The last of those stand for the scalars that it has *captured* from the kernel, which are operands of the op that
    has the function. So it is an attribute and not a block: no pass looks into it, and clones share it.
    """

    body: Block

    @property
    def argument_dtypes(self) -> list[DType]:
        return [value.dtype for value in self.body.arguments]

    @property
    def result_dtypes(self) -> list[DType]:
        return [value.dtype for value in self.body.yields]

    def __str__(self) -> str:
        return Printer().inline(self.body)
