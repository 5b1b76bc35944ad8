"""A build back end that makes the project's wheel with the import name `flydsl_tiles`, as AMD's FlyDSL has `flydsl`.

Only import statements and the lists of packages change. So the source imports itself as `from flydsl… import …` or as
`import flydsl as fly`, and takes its own name from `frames.PACKAGE`.
"""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from setuptools import build_meta

NAME = "flydsl_tiles"
_ROOT = Path(__file__).resolve().parents[1]
_FOLDERS = "flydsl", "lowering", "runtime", "kernels_src"
_FILES = "LICENSE", "README.md", "pyproject.toml", "pytest_flydsl.py", "flydsl_command.py", "flydsl_plugins.py"
_IMPORT = re.compile(r"^( *(?:from|import) )flydsl\b", re.MULTILINE)
_PYPROJECT = {
    r'^( *")flydsl(?=[."])': rf"\1{NAME}",  # the packages' names, where they are listed or are keys
    r'^(version = "[^"]*)': r"\1+beside.aiter",  # so that pip tells the two wheels apart, and keeps only one
}


def _copy_renamed(folder: Path) -> None:
    left_out = shutil.ignore_patterns("__pycache__")
    for name in _FOLDERS:
        shutil.copytree(_ROOT / name, folder / name, symlinks=True, ignore=left_out)
    for name in _FILES:
        shutil.copy(_ROOT / name, folder)
    for path in folder.rglob("*.py"):
        path.write_bytes(_IMPORT.sub(rf"\1{NAME}", path.read_bytes().decode()).encode())
    settings = (folder / "pyproject.toml").read_bytes().decode()
    for pattern, replacement in _PYPROJECT.items():
        settings = re.sub(pattern, replacement, settings, flags=re.MULTILINE)
    (folder / "pyproject.toml").write_bytes(settings.encode())


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    destination = Path(wheel_directory).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _copy_renamed(Path(folder))
        return build_meta.build_wheel(str(destination), config_settings)
