"""`fused_moe` as an experts implementation of Hugging Face transformers 5. See `docs/serving.md`."""

from __future__ import annotations

import functools
import warnings

import flydsl as fly
from flydsl.kernels.integrations.transformers.forward import NAME, forward

__all__ = ["register"]


def register() -> None:
    """Makes `experts_implementation="flydsl"` available to every transformers model."""
    try:
        from transformers.integrations.moe import ExpertsInterface
    except ImportError as error:
        raise ImportError("the adapter needs transformers 5: pip install 'flydsl-tiles[transformers]'") from error
    ExpertsInterface.register(NAME, forward)
    _join_loading()


@functools.cache
def _join_loading() -> None:
    """Experts of 16 bits need none of this, so a release that has moved something costs only a warning."""
    try:
        from flydsl.kernels.integrations.transformers.hooks import install
    except fly.ToolchainError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
    else:
        install()
