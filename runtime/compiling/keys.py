"""The cache's keys. Each stage's covers its input and the source that makes it, and no other source.

So an entry cannot be stale, and yet an edit recompiles only the stages that it can reach. After one to a planning
pass, say, every kernel is lowered again, but LLVM runs only for those whose per-thread program came out different.
The tools that a stage runs are the rest of an entry's name: see `cache.Name`.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from flydsl import errors, lowering
from flydsl.lowering.target import Target
from flydsl.lowering.thread.program import ThreadProgram

# An editable install keeps these two apart.
_FOLDERS = {
    "flydsl": Path(errors.__file__).parent,
    "lowering": Path(lowering.__file__).parent,
}

# From tile IR to a per-thread program.
LOWERING = (
    "flydsl/*.py",
    "flydsl/ir/**/*.py",
    "lowering/**/*.py",
)
# From that to assembly. A target is described with the types and the layouts.
EXPANDING = (
    "flydsl/dtypes.py",
    "flydsl/errors.py",
    "flydsl/layouts.py",
    "flydsl/ir/**/*.py",
    "lowering/*.py",
    "lowering/amd/**/*.py",
    "lowering/analysis/occupancy.py",
    "lowering/binary/**/*.py",
    "lowering/nvidia/**/*.py",
    "lowering/thread/**/*.py",
)
# From that to a binary. These hold only the assemblers' command lines, which are as much the tool as its version is.
ASSEMBLING = (
    "lowering/*/assembler.py",
    "lowering/*/toolchain.py",
)


def of_thread_program(ir: str, target: Target) -> str:
    return digest([source_digest(LOWERING), target.identity, ir])


def of_assembly(program: ThreadProgram, target: Target) -> str:
    attributes = dataclasses.replace(program, mlir="", notes=(), slow=None, schedule="")  # those are for people
    return digest([source_digest(EXPANDING), target.identity, repr(attributes), program.mlir])


def of_binary(assembly: str) -> str:
    return digest([source_digest(ASSEMBLING), assembly])


def digest(texts: Iterable[str]) -> str:
    whole = hashlib.sha256()
    for text in texts:
        data = text.encode(errors="surrogatepass")  # as a file's name may need
        whole.update(b"%d:" % len(data))
        whole.update(data)
    return whole.hexdigest()


def source_files(patterns: Iterable[str]) -> list[Path]:
    files = []
    for pattern in patterns:
        folder, _, inside = pattern.partition("/")
        files += sorted(_FOLDERS[folder].glob(inside))
    return files


@functools.cache
def source_digest(patterns: tuple[str, ...]) -> str:
    return digest(map(_file_digest, source_files(patterns)))


@functools.cache
def _file_digest(path: Path) -> str:
    """A process reads each file once, as it imports each once."""
    return hashlib.sha256(path.read_bytes()).hexdigest()
