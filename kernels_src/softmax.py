"""The constants of a running softmax."""

import math

LOG2_E = math.log2(math.e)  # which takes scores to base 2
LOWEST = -3e38  # the peak of no scores. It is finite, so that differences from it are never NaN
