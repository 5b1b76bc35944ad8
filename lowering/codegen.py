"""From per-thread MLIR to LLVM IR, and on to the target's assembly."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any

import llvmlite.binding as llvmlite
from mlir import ir
from mlir.dialects import llvm
from mlir.passmanager import PassManager

from flydsl.lowering.emit.builder import new_context
from flydsl.lowering.expansion import SHARED_SYMBOL, expand, parse
from flydsl.lowering.target import Target
from flydsl.lowering.thread_program import ThreadProgram

_lock = threading.Lock()  # LLVM's options and target registry are global
_END_COLUMN = re.compile(r"(?<=\d) to :\d+(?=\))")  # line tables take only points
_LINE_TABLES = (
    "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}"  # more would stop ptxas optimising
)
# Three passes that take quadratic time in a long kernel. Symbolic addresses leave the first two little to do, and the
# last option has CodeGenPrepare revisit only the blocks that it has changed.
_LLVM_OPTIONS = ("-opt-disable=slsr,nary-reassociate", "-cgpp-huge-func=200")


def to_llvm(program: ThreadProgram, target: Target) -> str:
    """Optimised LLVM IR."""
    backend = target.module("backend")
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(_END_COLUMN.sub("", program.mlir))
        kernels = module.body.operations[0].operation
        function = kernels.regions[0].blocks[0].operations[0].operation
        expand(function, target, backend.EXPANSIONS)
        function.attributes["convergent"] = ir.UnitAttr.get()
        for name, value in backend.kernel_attributes(program, target, function).items():
            function.attributes[name] = value
        with ir.InsertionPoint(function):
            external = ir.Attribute.parse("#llvm.linkage<external>")
            llvm.GlobalOp(parse("!llvm.array<0 x i8>"), SHARED_SYMBOL, external, addr_space=3, alignment=1024)
        module.operation.verify()
        PassManager.parse(
            "builtin.module(canonicalize, cse, loop-invariant-code-motion, "
            "convert-scf-to-cf{allow-pattern-rollback=false}, "  # its record of each split block is quadratic
            f"gpu.module({backend.passes(target)}), reconcile-unrealized-casts, {_LINE_TABLES})"
        ).run(module.operation)
        kernels = module.body.operations[0].operation
        _check_converted(kernels)
        text = llvm.translate_module_to_llvmir(kernels)
    with _lock:
        machine = _machine(target)
        parsed = llvmlite.parse_assembly(text, llvmlite.create_context())
        parsed.triple, parsed.data_layout = backend.TRIPLE, str(machine.target_data)
        parsed.verify()
        tuning = llvmlite.create_pipeline_tuning_options(speed_level=3)
        tuning.slp_vectorization = tuning.loop_vectorization = tuning.loop_unrolling = False  # the author chooses
        passes = llvmlite.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        return str(parsed)


def to_assembly(llvm_ir: str, target: Target) -> str:
    with _lock:
        return str(_machine(target).emit_assembly(llvmlite.parse_assembly(llvm_ir, llvmlite.create_context())))


def to_object(llvm_ir: str, target: Target) -> bytes:
    with _lock:
        return bytes(_machine(target).emit_object(llvmlite.parse_assembly(llvm_ir, llvmlite.create_context())))


def _check_converted(kernels: Any) -> None:
    """The translation to LLVM IR crashes the process on any other op."""
    left = set()

    def visit(op: Any) -> Any:
        if not op.name.startswith(("llvm.", "nvvm.", "rocdl.", "gpu.module")):
            left.add(op.name)
        return ir.WalkResult.ADVANCE

    kernels.walk(visit)
    if left:
        raise AssertionError(f"the lowering left {sorted(left)} unconverted")


@functools.cache
def _initialize() -> None:
    llvmlite.initialize_all_targets()
    llvmlite.initialize_all_asmprinters()


@functools.cache
def _machine(target: Target) -> Any:
    _initialize()
    backend = target.module("backend")
    for option in (*_LLVM_OPTIONS, *backend.LLVM_OPTIONS):
        llvmlite.set_option("flydsl", option)
    return llvmlite.Target.from_triple(backend.TRIPLE).create_target_machine(
        cpu=backend.processor(target), features=backend.FEATURES, opt=3, reloc="pic", codemodel="small"
    )
