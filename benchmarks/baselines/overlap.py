"""Dependent launch for the Triton baselines, as the operators use it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def start(OVERLAP: tl.constexpr):
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


def launched(overlap):
    """A launch's keywords. Triton for ROCm refuses `launch_pdl` even when it is False."""
    return {"OVERLAP": True, "launch_pdl": True} if overlap else {"OVERLAP": False}
