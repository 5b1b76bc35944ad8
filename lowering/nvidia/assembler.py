"""ptxas, which counts registers, and makes a cubin with no GPU. A launch has the driver make that instead."""

from __future__ import annotations

import re
import shutil
import sys
import tempfile
from pathlib import Path

from flydsl.errors import ToolchainError
from flydsl.lowering.binary.tools import Resources, Tool, identify, pip_install
from flydsl.lowering.nvidia import processor
from flydsl.lowering.target import Target

_UNSUPPORTED = re.compile(r"option 'gpu-name'|Unsupported \.version")  # by a ptxas that is too new, or too old


def _path() -> Path | None:
    for folder in sys.path:
        packaged = Path(folder, "nvidia/cuda_nvcc/bin/ptxas")
        if packaged.is_file():
            return packaged
    on_the_path = shutil.which("ptxas")
    return Path(on_the_path) if on_the_path else None


def _find() -> Tool:
    remedy = pip_install("nvidia-cuda-nvcc-cu12")
    path = _path()
    if path is None:
        raise ToolchainError(f"counting a kernel's registers, or making a cubin with no GPU, needs ptxas: {remedy}")
    return Tool((str(path),), remedy)


def _run(assembly: str, target: Target, option: str) -> tuple[bytes, str]:
    """The cubin, and what ptxas said."""
    ptxas = _find()
    with tempfile.TemporaryDirectory(prefix="flydsl-") as folder:
        source = Path(folder, "input")
        cubin = Path(folder, "output")
        source.write_bytes(assembly.encode())
        try:
            done = ptxas.run([f"--gpu-name={processor(target)}", option, str(source), "-o", str(cubin)])
        except ToolchainError as error:
            if _UNSUPPORTED.search(str(error)):
                raise ToolchainError(f"{ptxas} does not support {target.name}: {ptxas.remedy}") from None
            raise
        if not cubin.exists():
            raise ptxas.failure("wrote nothing", done.stderr)
        return cubin.read_bytes(), done.stderr.decode()


def assemble(assembly: str, target: Target) -> bytes:
    return _run(assembly, target, "-lineinfo")[0]


def resources(assembly: str, target: Target) -> Resources:
    _, said = _run(assembly, target, "--verbose")
    registers, spilled = (int(re.findall(each, said)[0]) for each in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    warnings = re.findall(r"Potential Performance Loss: (.*?)(?: in the func.*)?$", said, re.M)
    return Resources(registers, spilled, tuple(warnings))


def identity() -> str | None:
    path = _path()
    return None if path is None else identify([path])
