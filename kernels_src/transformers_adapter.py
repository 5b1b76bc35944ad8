"""The documented name of `integrations.transformers`."""

from flydsl.kernels.integrations.transformers import register

__all__ = ["register"]
