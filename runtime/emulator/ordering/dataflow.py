"""What a value of a thread's program depends on, through arithmetic, control flow and memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from flydsl.ir.ops import ENDLESS
from flydsl.runtime.emulator.program import WRITES, Instruction, Region


def around(op: Instruction) -> Iterator[Instruction]:
    """The branches and loops that it is in, from the inside out."""
    while owner := op.region.owner:
        yield owner
        op = owner


def inputs(access: Instruction) -> list[int]:
    """Its operands, and the conditions under which it is made."""
    conditions = (op.operands[0] if op.name == "scf.if" else op.regions[0].yields[0] for op in around(access))
    return [*access.operands, *conditions]


class Dataflow:
    def __init__(self, body: Region) -> None:
        self._ops = list(body.walk())
        self._makers = {number: op for op in self._ops for number in op.results}

    def memory(self, access: Instruction) -> int | None:
        """Its tensor, or None for all of shared memory."""
        pointer = access.operands[0]
        maker = self._makers.get(pointer)
        return None if maker and maker.name == "fly.shared" else pointer

    def is_endless(self, loop: Instruction) -> bool:
        """Whether it has no limit on its trips."""
        return any(map(self._is_always_below, loop.regions[0].instructions))

    def _is_always_below(self, op: Instruction) -> bool:
        limit = self._makers.get(op.operands[1]) if op.name == "arith.cmpi" else None
        return limit is not None and limit.name == "arith.constant" and limit.attrs["value"].item() == ENDLESS

    def behind(self, roots: Iterable[int], loop: Instruction | None = None) -> set[int]:
        """These values and those on which they depend, in one loop or else in the whole kernel."""
        ops = [loop, *(op for region in loop.regions for op in region.walk())] if loop else self._ops
        sources = self._sources(ops)
        found: set[int] = set()
        pending = list(roots)
        while pending:
            number = pending.pop()
            if number not in found:
                found.add(number)
                pending += sources.get(number, ())
        return found

    def _sources(self, ops: list[Instruction]) -> dict[int, list[int]]:
        """What each value depends on directly."""
        written: dict[int | None, list[int]] = defaultdict(list)
        for op in ops:
            if op.name in WRITES:
                written[self.memory(op)] += inputs(op)
        sources: dict[int, list[int]] = {}
        for op in ops:
            if op.name == "scf.while":
                test, body = op.regions
                go, *passed = test.yields
                sources |= {number: list(given) for number, *given in zip(test.arguments, op.operands, body.yields)}
                sources |= {number: [given] for number, given in zip(body.arguments, passed)}
                sources |= {number: [given, go] for number, given in zip(op.results, passed)}
            elif op.name == "scf.if":
                arms = zip(op.results, *(region.yields for region in op.regions))
                sources |= {number: [*given, *op.operands] for number, *given in arms}
            elif "site" in op.attrs:
                sources |= dict.fromkeys(op.results, inputs(op) + written[self.memory(op)])
            elif not self._is_always_below(op):
                sources |= dict.fromkeys(op.results, op.operands)
        return sources
