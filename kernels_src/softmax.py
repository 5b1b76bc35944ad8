"""The constants of a running softmax, and the check of its scale."""

import math

LOG2_E = math.log2(math.e)  # which takes scores to base 2
LOWEST = -3e38  # the peak of no scores. It is finite, so that differences from it are never NaN


def check_scale(operator: str, scale: float) -> None:
    if not abs(scale * LOG2_E) < -LOWEST:
        raise ValueError(f"{operator}: scale must be finite as an f32, got {scale!r}")
