"""`tests/sanitize.py`, with its launches left out."""

import sanitize
import torch

from flydsl.runtime.calls import dry_run


def test_it_launches_every_shipped_kernel(monkeypatch):
    monkeypatch.setenv("AITER_SITUV2_A8W4", "0")  # which it changes
    monkeypatch.setattr(sanitize, "codes", lambda *shape, **bounds: torch.empty(shape, dtype=torch.uint8))
    with dry_run.taking_notes() as notes:
        for group in sanitize.GROUPS.values():
            group()
    assert {sanitize.name_of(launch.kernel) for launch in notes.skipped} == sanitize.SHIPPED
