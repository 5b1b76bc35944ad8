"""Checks AMDGPU assembly for faults that arise after the program that the emulator runs.

Each rule carries a state along every path of the control-flow graph, until no block's state changes.
"""

import re
from typing import NamedTuple

_WAVE = 64
_ACROSS_LANES = re.compile(r"v_s?mfma|v_permlane|ds_b?permute|ds_swizzle|s_barrier|\w+_dpp$")
_SCALAR_REGISTER = re.compile(r"s(\d+)|s\[(\d+):(\d+)\]")
_WRITES_NOTHING = ("s_cmp", "s_bitcmp", "s_cbranch", "s_setpc")
_GLOBAL_ACCESSES = ("global_", "flat_", "buffer_load", "buffer_store", "buffer_atomic")


class Miscompiled(AssertionError):
    pass


class Instruction(NamedTuple):
    line: int
    name: str
    operands: list[str]

    def leaves_outstanding(self, counter):
        """If this waits on that counter, how many of its operations may go on. Otherwise None."""
        found = re.search(rf"{counter}\((\d+)\)", self.operands[0]) if self.name == "s_waitcnt" else None
        return int(found[1]) if found else None


class Block(NamedTuple):
    instructions: list[Instruction]
    successors: list[int]


def blocks_of(assembly):
    bodies = [[]]
    labels = {}
    for number, line in enumerate(assembly.partition(".Lfunc_end")[0].splitlines(), 1):
        name, _, rest = line.strip().partition(" ")
        if name.startswith(".LBB"):
            labels[name.rstrip(":")] = len(bodies)
            bodies.append([])
        elif name[:1].isalpha() and not name.endswith(":"):
            bodies[-1].append(Instruction(number, name, rest.split(", ")))
            if name.startswith(("s_branch", "s_cbranch", "s_setpc", "s_endpgm")):
                bodies.append([])
    return [Block(body, _successors(body, index + 1, labels, len(bodies))) for index, body in enumerate(bodies)]


def _successors(body, following, labels, count):
    last = body[-1].name if body else ""
    named = (label for instruction in body for label in re.findall(r"\.LBB\d+_\d+", instruction.operands[-1]))
    jumps = [labels[label] for label in named]  # a far branch adds its label to the program counter
    ends = last in ("s_branch", "s_setpc_b64", "s_endpgm") or following == count
    return jumps if ends else [*jumps, following]


def _violations(blocks, rule):
    entering = {0: rule.start}
    pending = {0}
    found = set()
    while pending:
        index = min(pending)
        pending.remove(index)
        state = entering[index]
        for instruction in blocks[index].instructions:
            if rule.forbids(state, instruction):
                found.add(instruction.line)
            state = rule.after(state, instruction)
        for successor in blocks[index].successors:
            merged = rule.merge(entering[successor], state) if successor in entering else state
            if successor not in entering or merged != entering[successor]:
                entering[successor] = merged
                pending.add(successor)
    return sorted(found)


def _registers(operand):
    """The 32-bit scalar registers in an operand. The first stands for a mask: its upper half goes the same way."""
    if found := _SCALAR_REGISTER.fullmatch(operand):
        return [f"s{number}" for number in range(int(found[1] or found[2]), int(found[1] or found[3]) + 1)]
    return [operand.removesuffix("_lo")]


class EveryLane:
    """The state is a set of covers. A cover is a set of registers whose masks, between them, have every lane."""

    message = "needs every lane, and exec may be narrowed"
    start = frozenset({frozenset({"exec"}), frozenset({"-1"})})

    def forbids(self, covers, instruction):
        return {"exec"} not in covers and _ACROSS_LANES.match(instruction.name)

    def merge(self, first, second):
        return frozenset(
            cover for cover in first | second if all(any(own <= cover for own in side) for side in (first, second))
        )

    def after(self, covers, instruction):
        name = instruction.name
        operands = instruction.operands
        if name == "v_writelane_b32":  # a spill
            return self._assign(covers, f"{operands[0]} lane {operands[2]}", "mov", _registers(operands[1])[:1])
        if name == "v_readlane_b32":
            return self._assign(covers, _registers(operands[0])[0], "mov", [f"{operands[1]} lane {operands[2]}"])
        if name.startswith(_WRITES_NOTHING) or not operands[0].startswith(("s", "vcc", "exec")):
            return covers
        written = _registers(operands[0])
        sources = [_registers(operand)[0] for operand in operands[1:]]
        operation = name.split("_")[1] if name.startswith("s_") else None
        if "saveexec" in name:
            covers = self._assign(covers, "source", "mov", sources)
            covers = self._assign(covers, written[0], "mov", ["exec"])
            covers = self._assign(covers, "exec", operation, ["source", written[0]])
            return self._forget(covers, ["source", *written[1:]])
        return self._forget(self._assign(covers, written[0], operation, sources), written[1:])

    def _assign(self, covers, target, operation, sources):
        # Each pair is some operands, and others that with the result have all the lanes of those.
        if operation in ("mov", "or"):
            laws = [(sources, [])]
        elif operation == "xor":
            laws = [(sources[:1], sources[1:]), (sources[1:], sources[:1])]
        elif operation == "andn2":
            laws = [(sources[:1], sources[1:])]
        elif operation == "and":
            laws = [([one], []) for one, other in (sources, sources[::-1]) if {other} in covers]
        else:
            laws = []
        derived = [cover.difference(old).union(new) for old, new in laws for cover in covers if cover.intersection(old)]
        valid = self._forget(covers, [target]) | {cover | {target} for cover in derived if target not in cover}
        return frozenset(cover for cover in valid if not any(other < cover for other in valid))

    def _forget(self, covers, registers):
        return frozenset(cover for cover in covers if cover.isdisjoint(registers))


class SharedMemoryIsSettled:
    """The state is how many LDS instructions have followed the last access, or None once that has been waited for."""

    message = "is reached with an LDS access outstanding"
    start = None

    def forbids(self, later, instruction):
        return later is not None and instruction.name == "s_barrier"

    def merge(self, first, second):
        return min((later for later in (first, second) if later is not None), default=None)

    def after(self, later, instruction):
        if instruction.name.startswith("ds_") and not _ACROSS_LANES.match(instruction.name):
            return 0
        if later is None:
            return None
        if instruction.name.startswith("ds_"):
            return later + 1
        left = instruction.leaves_outstanding("lgkmcnt")
        return None if left is not None and left <= later else later  # they complete in order


class FencesAreComplete:
    """The state is what may still be owed for a write-back or an invalidation: a wait, and then a barrier.

    Each wave has a counter of its own, so one wave's fence says nothing of another's accesses until both have met.
    """

    message = "follows a fence that some wave may not have completed"
    start = frozenset()

    def __init__(self, waves):
        self._owed = frozenset({"wait", "barrier"} if waves > 1 else {"wait"})

    def forbids(self, owed, instruction):
        return owed and instruction.name.startswith(_GLOBAL_ACCESSES)

    def merge(self, first, second):
        return first | second

    def after(self, owed, instruction):
        if instruction.name in ("buffer_wbl2", "buffer_inv"):
            return self._owed
        if instruction.leaves_outstanding("vmcnt") == 0:
            return owed - {"wait"}
        return self.start if instruction.name == "s_barrier" and "wait" not in owed else owed


class InvalidationComesLast:
    """The state is whether a global access is outstanding. An invalidation must not overtake the atomic it is for."""

    message = "is reached with a global access outstanding"
    start = False

    def forbids(self, outstanding, instruction):
        return outstanding and instruction.name == "buffer_inv"

    def merge(self, first, second):
        return first or second

    def after(self, outstanding, instruction):
        if instruction.leaves_outstanding("vmcnt") == 0:
            return False
        return outstanding or instruction.name.startswith(_GLOBAL_ACCESSES)


def faults(assembly):
    """A sentence for each instruction that breaks a rule."""
    threads = int(re.search(r"\.max_flat_workgroup_size: +(\d+)", assembly)[1])
    rules = [EveryLane(), SharedMemoryIsSettled(), FencesAreComplete(threads // _WAVE), InvalidationComesLast()]
    blocks = blocks_of(assembly)
    lines = assembly.splitlines()
    return [
        f"line {line}: {lines[line - 1].strip()} {rule.message}" for rule in rules for line in _violations(blocks, rule)
    ]


def check(assembly):
    if found := faults(assembly):
        symbol = re.search(r"\.globl\s+(\S+)", assembly)[1]
        raise Miscompiled("\n".join([f"in the assembly of {symbol}:", *found[:8]]))
