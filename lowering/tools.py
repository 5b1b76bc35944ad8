"""Runs the external programs that make binaries."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flydsl.errors import ToolchainError


class Resources(NamedTuple):
    """What one thread needs."""

    registers: int
    spilled_bytes: int
    warnings: tuple[str, ...]  # of lost speed


def run_on_file(command: Sequence[str], data: bytes) -> tuple[bytes, str]:
    """Runs `command INPUT -o OUTPUT`, and returns the output and what the program said."""
    with tempfile.TemporaryDirectory(prefix="flydsl-") as folder:
        source, result = Path(folder, "input"), Path(folder, "output")
        source.write_bytes(data)
        done = subprocess.run([*command, str(source), "-o", str(result)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise ToolchainError(f"{' '.join(command)} failed:\n{done.stderr.strip()}")
        return result.read_bytes(), done.stderr


def identify(path: str) -> str:
    """Changes when the program does, and is cheaper than asking it for its version."""
    return f"{Path(path).name} of {Path(path).stat().st_size} bytes"
