"""Which values of a thread's MLIR stay the same throughout a loop."""

from __future__ import annotations

from typing import Any

from mlir import ir

_MAX_DEPTH = 64
_STEADY = ("arith.", "llvm.mlir.constant")


class Invariants:
    """Of the innermost loop around an operation. If there is no loop, nothing counts as one."""

    def __init__(self, operation: Any) -> None:
        self._loop = _loop_around(operation)
        self._known: dict[Any, bool] = {}

    def has(self, value: Any, depth: int = 0) -> bool:
        if self._loop is None or depth > _MAX_DEPTH:
            return False
        if value not in self._known:
            self._known[value] = self._is_invariant(value, depth)
        return self._known[value]

    def _is_invariant(self, value: Any, depth: int) -> bool:
        maker = value.owner
        if isinstance(maker, ir.Block):
            return not self._contains(maker.owner.operation)
        if not self._contains(maker.operation):
            return True
        return maker.name.startswith(_STEADY) and all(self.has(operand, depth + 1) for operand in maker.operands)

    def _contains(self, operation: Any) -> bool:
        while operation is not None and operation != self._loop:
            operation = operation.parent
        return operation is not None

    def conditions(self, mask: Any) -> list[Any]:
        """Those that all hold just when the mask does. An invariant one is not taken apart."""
        found: dict[Any, None] = {}
        pending = [mask]
        while pending:
            condition = pending.pop()
            if getattr(condition.owner, "name", "") == "arith.andi" and not self.has(condition):
                pending += condition.owner.operands
            else:
                found[condition] = None
        return list(found)


def _loop_around(operation: Any) -> Any:
    while operation is not None and operation.name != "scf.while":
        operation = operation.parent
    return operation
