"""Takes each emulated launch on to a binary, so that the back ends see the same programs as the emulator.

That is a third of the suite's time. So `make test` does it for a sample of the tests, and leaves the others' programs
in a backlog, which `make sweep` works off without emulating anything again.
"""

import contextlib
import pickle
import zlib
from typing import NamedTuple

from random_kernels import amd_assembly

from flydsl.lowering.thread.program import ThreadProgram
from flydsl.lowering.vendors import target_named
from flydsl.runtime.compiling import cache, keys
from flydsl.runtime.compiling.stages import Stages

SAMPLE = 10  # one test in this many is not put off

_checked = set()


def check_assembly(target, assembly):
    if target.startswith("gfx") and hash(assembly) not in _checked:
        amd_assembly.check(assembly)
        _checked.add(hash(assembly))


def check_entries(folder, used_since):
    """The AMD assembly in any cache under this folder. Reading an entry marks it as used."""
    for path in folder.rglob("*-gfx*.asm"):
        with contextlib.suppress(FileNotFoundError):  # another run may be pruning
            parts = path.stat().st_mtime >= used_since and cache.read(path)  # None for a lock, which has the same name
            if parts:
                check_assembly("gfx", parts["asm"].decode())


def check_binary(binary):
    assert binary.startswith(b"\x7fELF")


def is_in_the_sample(test):
    """By its name, so that every run takes the same tests."""
    return zlib.crc32(test.encode()) % SAMPLE == 0


class Deferred(NamedTuple):
    test: str
    kernel: str
    target: str
    disabled: frozenset[str]
    program: ThreadProgram

    def check(self):
        stages = Stages(self.kernel, target_named(self.target).without(self.disabled), "it was in the backlog")
        try:
            check_binary(stages.binary(stages.code(self.program).assembly))
        except Exception as error:
            error.add_note(f"{self.kernel} for {self.target} was launched by {self.test}")
            raise


class Backlog:
    """A folder with a file for each distinct program, which any number of workers may add to."""

    def __init__(self, folder):
        self._folder = folder

    def add(self, test, compiled):
        program = compiled._thread_program
        disabled = target_named(compiled.target).features - compiled._target.features
        path = self._folder / f"{keys.of_assembly(program, compiled._target)}.pickle"
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(path, "xb") as file:
            pickle.dump(Deferred(test, compiled.name, compiled.target, disabled, program), file)

    def part(self, index, parts):
        paths = sorted(self._folder.glob("*.pickle"))
        assert paths, f"{self._folder} is empty: `make test` fills it"
        return (pickle.loads(path.read_bytes()) for path in paths[index::parts])
