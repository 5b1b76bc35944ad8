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
from flydsl.lowering.thread.program import SlowBuild, TensorMap, ThreadProgram
from flydsl.lowering.vendors import vendor_of
from flydsl.runtime import settings
from flydsl.runtime.compiling import cache, locks


class Assembler(Protocol):
    """A vendor's module of that name, or a GPU's driver."""

    def identity(self) -> str | None: ...

    def assemble(self, assembly: str, target: Target) -> bytes: ...


def _mlir_identity() -> str | None:
    return identify_package("mlir", "_mlir_libs/lib*")


class CompiledKernel:
    """What `fly.compile` returns. Each stage is read from the cache, or made, when it is first asked for."""

    def __init__(self, program: Program, target: Target, reason: str) -> None:
        self._program = program
        self._target = target
        self._reason = reason
        self._has_built = False  # any stage, rather than found it in the cache
        self.name = program.name
        self.target = target.name
        self.ir = str(program)
        self._key = cache.key(self.ir, target.identity)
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
        return self._assembled(vendor_of(self._target).assembler, "binary")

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
            lines.append(f"  {os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}")
            lines += [f"    {count:4} × {text}" for text, count in texts.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<{self.name} compiled for {self.target}>"

    @locks.compiled_once
    def _resources(self) -> Resources:
        found: Resources = vendor_of(self._target).assembler.resources(self.asm, self._target)
        return found

    @locks.compiled_once
    def _thread_program(self) -> ThreadProgram:
        def build() -> cache.Parts:
            from flydsl.lowering.pipeline import lower  # a hit must not import MLIR

            self._has_built = True
            try:
                fields = dataclasses.asdict(lower(self._program, self._target))
            except CompileError as error:
                raise CompileError(error.message, error.location) from None
            return {"mlir": fields.pop("mlir").encode(), "launch": json.dumps(fields).encode()}

        parts = self._fetch("mlir", self._key, [_mlir_identity()], build)
        self._dump("1-thread.mlir", parts["mlir"])
        fields = json.loads(parts["launch"])
        maps = tuple(TensorMap(*each) for each in fields.pop("tensor_maps"))
        slow = fields.pop("slow")
        return ThreadProgram(parts["mlir"].decode(), **fields, tensor_maps=maps, slow=slow and SlowBuild(*slow))

    def _warn_if_slow(self) -> None:
        """The lowering warns as it goes, so this is for a build that starts from a stage in the cache."""
        slow = self._thread_program.slow
        if slow and not self._has_built:
            slow.warn()
        self._has_built = True

    @locks.compiled_once
    def _code(self) -> cache.Parts:
        program = self._thread_program
        compiler = vendor_of(self._target).compiler

        def build() -> cache.Parts:
            from flydsl.lowering.pipeline import to_llvm

            self._warn_if_slow()
            llvm = compiler.optimise(to_llvm(program, self._target), self._target)
            return {"llvm": llvm.encode(), "asm": compiler.to_assembly(llvm, self._target).encode()}

        parts = self._fetch("asm", self._key, [_mlir_identity(), compiler.identity()], build)
        self._dump("2-llvm.ll", parts["llvm"])
        self._dump("3-assembly.s", parts["asm"])
        return parts

    def _assembled(self, assembler: Assembler, stage: str) -> bytes:
        """What a driver makes is for one model of GPU, so it is a stage apart from `binary`."""
        assembly = self.asm

        def build() -> cache.Parts:
            self._warn_if_slow()
            return {"binary": assembler.assemble(assembly, self._target)}

        binary = self._fetch(stage, cache.key(assembly), [assembler.identity()], build)["binary"]
        self._dump("4-binary.bin", binary)
        return binary

    def _fetch(self, stage: str, key: str, tools: list[str | None], build: Callable[[], cache.Parts]) -> cache.Parts:
        return cache.fetch(cache.Name(self.name, self.target, stage, key, tools), build, self._reason)

    def _dump(self, name: str, content: str | bytes) -> None:
        if (root := settings.dump_folder()) is None:
            return
        folder = root / f"{self.name[:100]}-{self.target}-{self._key[:8]}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        except OSError as error:
            warnings.warn(f"cannot write to FLYDSL_DUMP_DIR: {error}", RuntimeWarning, stacklevel=1)
