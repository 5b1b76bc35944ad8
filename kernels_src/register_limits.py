"""Limits on registers that leave a kernel none to spare."""

from __future__ import annotations

import flydsl as fly


def tight_blocks(blocks: int, gpu: fly.Properties) -> int:
    """For `blocks_per_sm`. So many just fit on the generation with `wgmma`, and the others would spill."""
    return blocks if "wgmma" in gpu.features else max(blocks * 3 // 4, 1)
