"""The three stages of compilation, each of which is an entry in the cache.

    tile IR  →  the per-thread program  →  LLVM IR and assembly  →  a binary

A hit must import neither MLIR nor LLVM, so whatever does is imported only where an entry is built.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from flydsl.errors import CompileError
from flydsl.ir import Program
from flydsl.lowering.binary import registers
from flydsl.lowering.binary.tools import Code, identify_package
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import SlowBuild, TensorMap, ThreadProgram
from flydsl.lowering.vendors import vendor_of
from flydsl.runtime.compiling import cache, keys


class Assembler(Protocol):
    """A vendor's module of that name, or a GPU's driver."""

    def identity(self) -> str | None: ...

    def assemble(self, assembly: str, target: Target) -> bytes: ...


@dataclass
class Stages:
    kernel: str
    target: Target
    reason: str  # why the kernel is being compiled, for the log
    _unsaid: SlowBuild | None = None  # the warning that lowering would have given, had it not been in the cache

    def thread_program(self, program: Program, key: str) -> ThreadProgram:
        was_built = False

        def build() -> cache.Parts:
            from flydsl.lowering.pipeline import lower

            nonlocal was_built
            was_built = True
            try:
                return _as_parts(lower(program, self.target))
            except CompileError as error:
                raise CompileError(error.message, error.location) from None

        lowered = _from_parts(self._fetch("mlir", key, [_mlir_identity()], build))
        self._unsaid = None if was_built else lowered.slow
        return lowered

    def code(self, program: ThreadProgram) -> Code:
        vendor = vendor_of(self.target)
        asks_assembler = registers.are_in_doubt(program, self.target)

        def build() -> cache.Parts:
            self._warn_if_slow()
            if asks_assembler:
                code = registers.corrected(program, self.target, vendor.assembler, self._compile)
            else:
                code = self._compile(program)
            return {"llvm": code.llvm.encode(), "asm": code.assembly.encode()}

        tools = [_mlir_identity(), vendor.compiler.identity()]
        if asks_assembler:
            tools.append(vendor.assembler.identity())
        parts = self._fetch("asm", keys.of_assembly(program, self.target), tools, build)
        return Code(parts["llvm"].decode(), parts["asm"].decode())

    def _compile(self, program: ThreadProgram) -> Code:
        from flydsl.lowering.pipeline import to_llvm

        compiler = vendor_of(self.target).compiler
        llvm = compiler.optimise(to_llvm(program, self.target), self.target)
        return Code(llvm, compiler.to_assembly(llvm, self.target))

    def binary(self, assembly: str, driver: Assembler | None = None) -> bytes:
        """What a driver makes is for one model of GPU, so it is kept apart from what the vendor's assembler makes."""
        assembler: Assembler = driver or vendor_of(self.target).assembler
        stage = "loadable" if driver else "binary"

        def build() -> cache.Parts:
            self._warn_if_slow()
            return {"binary": assembler.assemble(assembly, self.target)}

        return self._fetch(stage, keys.of_binary(assembly), [assembler.identity()], build)["binary"]

    def _warn_if_slow(self) -> None:
        if self._unsaid:
            self._unsaid.warn()
            self._unsaid = None

    def _fetch(self, stage: str, key: str, tools: list[str | None], build: Callable[[], cache.Parts]) -> cache.Parts:
        name = cache.Name(self.kernel, self.target.name, stage, key, tools)
        return cache.fetch(name, build, self.reason)


def _mlir_identity() -> str | None:
    return identify_package("mlir", "_mlir_libs/lib*")


def _as_parts(program: ThreadProgram) -> cache.Parts:
    fields = dataclasses.asdict(program)
    mlir = fields.pop("mlir")
    return {"mlir": mlir.encode(), "launch": json.dumps(fields).encode()}


def _from_parts(parts: cache.Parts) -> ThreadProgram:
    fields = json.loads(parts["launch"])
    fields["tensor_maps"] = tuple(TensorMap(*each) for each in fields["tensor_maps"])
    fields["slow"] = fields["slow"] and SlowBuild(*fields["slow"])
    return ThreadProgram(parts["mlir"].decode(), **fields)
