"""Writes the files that users keep, so that a full disk or a killed process leaves the old one whole."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one, which has the old one's permissions."""
    path = path.resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)
