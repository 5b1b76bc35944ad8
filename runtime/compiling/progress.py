"""A progress bar that suits a log as well as a terminal."""

from __future__ import annotations

import sys
from typing import Any

# Between two updates.
_TERMINAL_SECONDS = 0.1
_LOG_SECONDS = 10


def progress_bar(title: str, unit: str, total: int, is_shown: bool = True) -> Any:
    from tqdm import tqdm  # which a host that only launches from bundles need not have

    interval = _TERMINAL_SECONDS if sys.stderr.isatty() else _LOG_SECONDS
    return tqdm(desc=title, unit=unit, total=total, dynamic_ncols=True, mininterval=interval, disable=not is_shown)
