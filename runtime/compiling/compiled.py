"""One specialisation of a kernel for one target, at each stage of compilation."""

from __future__ import annotations

import linecache
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable

from flydsl.ir import Program
from flydsl.lowering.analysis import occupancy
from flydsl.lowering.binary.tools import Code, Resources
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import SLOW, ThreadProgram
from flydsl.lowering.vendors import vendor_of
from flydsl.runtime import settings
from flydsl.runtime.compiling import cache, keys, locks
from flydsl.runtime.compiling.stages import Assembler, Stages

_DUMP_DIGITS = 8  # of the key, which tell the folders of one kernel's specialisations apart


class CompiledKernel:
    """What `fly.compile` returns. Each stage is read from the cache, or made, when it is first asked for."""

    def __init__(self, program: Program, target: Target, reason: str) -> None:
        self._program = program
        self._target = target
        self._stages = Stages(program.name, target, reason)
        self.name = program.name
        self.target = target.name
        self.ir = str(program)
        self._key = keys.of_thread_program(self.ir, target)
        self._ask_driver: Callable[[], int] | None = None  # for `blocks_per_sm`, if it was compiled for a GPU's tensors
        self._dump("0-tile.ir", self.ir)

    @property
    def schedule(self) -> str:
        """What the planning passes decided."""
        return self._thread_program.schedule

    @property
    def mlir(self) -> str:
        """What one thread runs. The emulator executes exactly this."""
        return self._thread_program.mlir

    @property
    def llvm(self) -> str:
        return self._code.llvm

    @property
    def asm(self) -> str:
        """PTX, or AMDGPU assembly."""
        return self._code.assembly

    @locks.compiled_once
    def binary(self) -> bytes:
        """A cubin, or a linked AMD code object."""
        return self._assembled()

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
    def blocks_per_sm(self) -> int:
        """How many of its blocks a multiprocessor holds at once."""
        return self._ask_driver() if self._ask_driver else self._blocks_per_sm_with(self.registers)

    def _blocks_per_sm_with(self, registers: int) -> int:
        return occupancy.blocks_per_sm(self._target, self.threads, self.shared_bytes, registers)

    @property
    def report(self) -> str:
        """What it needs, and what became of each access, product and change of layout, line by line."""
        needs = f"{self.registers} registers, {self.spilled_bytes:,} bytes spilled, {self.shared_bytes:,} bytes shared"
        lines = [f"{self.name} for {self.target}: {self.threads} threads, {needs}"]
        lines += [f"  warning: {warning}" for warning in self._resources.warnings]
        if self.spilled_bytes:
            lines.append(f"  {SLOW}registers spill: use smaller tiles, more threads, or a lower blocks_per_sm")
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
        found: Resources = vendor_of(self._target).assembler.resources(self.asm, self._target)
        return found

    @locks.compiled_once
    def _thread_program(self) -> ThreadProgram:
        program = self._stages.thread_program(self._program, self._key)
        self._dump("0-tile.schedule", program.schedule)
        self._dump("1-thread.mlir", program.mlir)
        return program

    @locks.compiled_once
    def _code(self) -> Code:
        code = self._stages.code(self._thread_program)
        self._dump("2-llvm.ll", code.llvm)
        self._dump("3-assembly.s", code.assembly)
        return code

    def _assembled(self, driver: Assembler | None = None) -> bytes:
        binary = self._stages.binary(self.asm, driver)
        self._dump("4-binary.bin", binary)
        return binary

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
