"""A layer's routed experts: their weights, their kernels, and `fused_moe`."""

# Pickles that the first release wrote look for the class here.
from flydsl.kernels.experts.prepared import PreparedExperts

__all__ = ["PreparedExperts"]
