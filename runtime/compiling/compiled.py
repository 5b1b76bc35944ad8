"""One specialisation of a kernel for one target, at each stage of compilation."""

from __future__ import annotations

import dataclasses
import json
import linecache
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Protocol

from flydsl.errors import CompileError
from flydsl.ir import Program
from flydsl.lowering.binary.tools import Resources, identify_package
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import TensorMap, ThreadProgram
from flydsl.runtime import settings
from flydsl.runtime.compiling import cache, keys, locks

_DUMP_DIGITS = 8  # of the key, which tell the folders of one kernel's specialisations apart


class Assembler(Protocol):
    """A vendor's module of that name, or a GPU's driver."""

    def identity(self) -> str | None: ...

    def assemble(self, assembly: str, target: Target) -> bytes: ...


def _mlir_identity() -> str | None:
    return identify_package("mlir", "_mlir_libs/lib*")


def _as_parts(program: ThreadProgram) -> cache.Parts:
    fields = dataclasses.asdict(program)
    mlir = fields.pop("mlir")
    return {"mlir": mlir.encode(), "launch": json.dumps(fields).encode()}


def _from_parts(parts: cache.Parts) -> ThreadProgram:
    fields = json.loads(parts["launch"])
    fields["tensor_maps"] = tuple(TensorMap(*each) for each in fields["tensor_maps"])
    return ThreadProgram(parts["mlir"].decode(), **fields)


class CompiledKernel:
    """What `fly.compile` returns. Each stage is read from the cache, or made, when it is first asked for."""

    def __init__(self, program: Program, target: Target, reason: str) -> None:
        self._program = program
        self._target = target
        self._reason = reason
        self.name = program.name
        self.target = target.name
        self.ir = str(program)
        self._key = keys.of_thread_program(self.ir, target)
        self._dump("0-tile.ir", self.ir)

    @property
    def mlir(self) -> str:
        """What one thread runs. The emulator executes exactly this."""
        return self._thread_program.mlir

    @property
    def llvm(self) -> str:
        return self._code["llvm"].decode()

    @property
    def asm(self) -> str:
        """PTX, or AMDGPU assembly."""
        return self._code["asm"].decode()

    @locks.compiled_once
    def binary(self) -> bytes:
        """A cubin, or a linked AMD code object."""
        return self._assembled(self._target.module("assembler"), "binary")

    @property
    def threads(self) -> int:
        return self._thread_program.threads

    @property
    def shared_bytes(self) -> int:
        return self._thread_program.shared_bytes

    @property
    def registers(self) -> int:
        return self._resources.registers

    @property
    def spilled_bytes(self) -> int:
        return self._resources.spilled_bytes

    @property
    def report(self) -> str:
        """What it needs, and what became of each access, product and change of layout, line by line."""
        needs = f"{self.registers} registers, {self.spilled_bytes:,} bytes spilled, {self.shared_bytes:,} bytes shared"
        lines = [f"{self.name} for {self.target}: {self.threads} threads, {needs}"]
        lines += [f"  warning: {warning}" for warning in self._resources.warnings]
        by_line: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        for file, line, text in self._thread_program.notes:
            by_line[file, line][text] += 1
        for (file, line), texts in by_line.items():
            source = linecache.getline(file, line).strip()
            lines.append(f"  {os.path.basename(file)}:{line}  {source}")
            lines += [f"    {count:4} × {text}" for text, count in texts.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<{self.name} compiled for {self.target}>"

    @locks.compiled_once
    def _resources(self) -> Resources:
        found: Resources = self._target.module("assembler").resources(self.asm, self._target)
        return found

    @locks.compiled_once
    def _thread_program(self) -> ThreadProgram:
        def build() -> cache.Parts:
            from flydsl.lowering.pipeline import lower  # a hit must not import MLIR

            try:
                return _as_parts(lower(self._program, self._target))
            except CompileError as error:
                raise CompileError(error.message, error.location) from None

        parts = self._fetch("mlir", self._key, [_mlir_identity()], build)
        self._dump("1-thread.mlir", parts["mlir"])
        return _from_parts(parts)

    @locks.compiled_once
    def _code(self) -> cache.Parts:
        program = self._thread_program
        compiler = self._target.module("compiler")

        def build() -> cache.Parts:
            from flydsl.lowering.binary import codegen

            llvm = compiler.optimise(codegen.to_llvm(program, self._target), self._target)
            assembly = compiler.to_assembly(llvm, self._target)
            return {"llvm": llvm.encode(), "asm": assembly.encode()}

        key = keys.of_assembly(program, self._target)
        parts = self._fetch("asm", key, [_mlir_identity(), compiler.identity()], build)
        self._dump("2-llvm.ll", parts["llvm"])
        self._dump("3-assembly.s", parts["asm"])
        return parts

    def _assembled(self, assembler: Assembler, stage: str) -> bytes:
        """What a driver makes is for one model of GPU, so it is a stage apart from `binary`."""
        assembly = self.asm

        def build() -> cache.Parts:
            return {"binary": assembler.assemble(assembly, self._target)}

        binary = self._fetch(stage, keys.of_binary(assembly), [assembler.identity()], build)["binary"]
        self._dump("4-binary.bin", binary)
        return binary

    def _fetch(self, stage: str, key: str, tools: list[str | None], build: Callable[[], cache.Parts]) -> cache.Parts:
        name = cache.Name(self.name, self.target, stage, key, tools)
        return cache.fetch(name, build, self._reason)

    def _dump(self, name: str, content: str | bytes) -> None:
        root = settings.dump_folder()
        if root is None:
            return
        folder = root / f"{self.name[: cache.MAX_NAME_LENGTH]}-{self.target}-{self._key[:_DUMP_DIGITS]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        except OSError as error:
            warnings.warn(f"cannot write to FLYDSL_DUMP_DIR: {error}", RuntimeWarning, stacklevel=1)
