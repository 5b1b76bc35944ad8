"""Has every process of an engine note, in one file, each kernel that it traces and each that it launches."""

import functools
import hashlib
import os
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    process: str
    action: str  # "trace" or "launch"
    kernel: str
    program: str


def digest(compiled):
    return hashlib.sha256(compiled.ir.encode()).hexdigest()


def _note(action, compiled):
    with open(os.environ["KERNEL_LOG"], "a") as log:
        print(os.getpid(), action, compiled._program.name, digest(compiled), file=log)


@functools.cache
def start():
    from flydsl.runtime.compiling.compiled import CompiledKernel
    from flydsl.runtime.launch.emulated import Emulated

    usual_init = CompiledKernel.__init__
    usual_bind = Emulated.bind

    def init(compiled, *arguments):
        usual_init(compiled, *arguments)
        _note("trace", compiled)

    def bind(emulated, *arguments):
        launch = usual_bind(emulated, *arguments)

        def noted(*values):
            _note("launch", emulated._compiled)
            launch(*values)

        return noted

    CompiledKernel.__init__ = init
    Emulated.bind = bind


def take():
    """The events since the last call."""
    log = Path(os.environ["KERNEL_LOG"])
    events = [Event(*line.split()) for line in log.read_text().splitlines()]
    log.write_text("")
    return events
