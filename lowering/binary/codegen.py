"""From per-thread MLIR to LLVM IR, which the `compiler` of the target's vendor takes further."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from flydsl.lowering.binary.expansion import SHARED_SPACE, SHARED_SYMBOL, Expansions, expand, parse
from flydsl.lowering.thread.dialects import context_for
from flydsl.lowering.thread.program import ThreadProgram

_END_COLUMN = re.compile(r"(?<=\d) to :\d+(?=\))")  # line tables take only points
# The GPU conversions refuse these, expecting calls to a vendor's maths library. A scalar `dot` has thousands of them,
# so they are renamed in the text rather than op by op.
_MATHS = re.compile(r"= llvm\.intr\.(fma|fabs|sqrt|floor|ceil|trunc|roundeven)\(")
# This pattern compares every pair of the values that a loop carries, and LLVM merges such duplicates itself.
_CANONICALIZE = 'canonicalize{disable-patterns="{anonymous}::RemoveDuplicateSuccessorInputUses"}'
# Any more debug information would stop ptxas optimising.
_LINE_TABLES = "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"


@dataclass(frozen=True)
class LlvmLowering:
    """A vendor's part in it."""

    expansions: Expansions
    passes: str  # that convert what is left of MLIR's own ops
    kernel_attributes: Callable[[ThreadProgram, int], dict[str, Any]]  # it is also given the number of parameters


def to_llvm(program: ThreadProgram, lowering: LlvmLowering) -> str:
    text = _END_COLUMN.sub("", program.mlir)
    text = _MATHS.sub(r'= llvm.call_intrinsic "llvm.\1"(', text)
    with context_for(), ir.Location.unknown():
        module = ir.Module.parse(text)
        kernels = module.body.operations[0].operation
        function = kernels.regions[0].blocks[0].operations[0].operation
        expand(function, lowering.expansions)
        function.attributes["convergent"] = ir.UnitAttr.get()
        parameters = len(function.regions[0].blocks[0].arguments)
        for name, value in lowering.kernel_attributes(program, parameters).items():
            function.attributes[name] = value
        with ir.InsertionPoint(function):
            external = ir.Attribute.parse("#llvm.linkage<external>")
            unsized = parse("!llvm.array<0 x i8>")  # the launch gives the size
            llvm.GlobalOp(unsized, SHARED_SYMBOL, external, addr_space=SHARED_SPACE, alignment=1024)
        module.operation.verify()
        PassManager.parse(
            f"builtin.module({_CANONICALIZE}, cse, loop-invariant-code-motion, "
            "convert-scf-to-cf{allow-pattern-rollback=false}, "  # its record of each split block is quadratic
            f"gpu.module({lowering.passes}), reconcile-unrealized-casts, {_LINE_TABLES})"
        ).run(module.operation)
        kernels = module.body.operations[0].operation
        _check_converted(kernels)
        return str(llvm.translate_module_to_llvmir(kernels))


def _check_converted(kernels: Any) -> None:
    """The translation to LLVM IR crashes the process on any other op."""
    left = set()

    def visit(op: Any) -> Any:
        if not op.name.startswith(("llvm.", "nvvm.", "rocdl.", "gpu.module")):
            left.add(op.name)
        return ir.WalkResult.ADVANCE

    kernels.walk(visit)
    if left:
        raise AssertionError(f"this target's `EXPANSIONS` have nothing for {', '.join(sorted(left))}")
