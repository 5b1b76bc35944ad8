"""An operator's variants for one shape, at any token count."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable

from flydsl.runtime.tuning.spelling import Names

_MAX_REMEMBERED = 4096
_FEW_TOKENS = 16  # up to which every count is decided for itself


class Choices:
    """A decision reads the tables and runs the operator's rules, which takes far longer than a launch.

    So a *monotonic* operator decides only at landmarks: the powers of two, and its rows' counts. A count between two
    that agree gets their choice. Where they differ, the gap is halved until the count's own part agrees.
    """

    def __init__(self, decide: Callable[[int], Names], landmarks: Iterable[int] | None) -> None:
        """With no `landmarks`, every count is decided for itself."""
        self._decide = functools.lru_cache(_MAX_REMEMBERED)(decide)
        self._landmarks = None if landmarks is None else sorted({*landmarks, *(1 << power for power in range(64))})
        self.names = functools.lru_cache(_MAX_REMEMBERED)(lambda tokens: self._decide(self.deciding_count(tokens)))
        self.tuned: set[int] = set()  # counts that need no more measuring

    def deciding_count(self, tokens: int) -> int:
        """The one whose decision serves this one."""
        if self._landmarks is None or tokens <= _FEW_TOKENS:
            return tokens
        above = bisect.bisect_left(self._landmarks, tokens)
        low, high = self._landmarks[above - 1 : above + 1]
        while high != tokens:
            if self._agree(low, high):
                return high
            middle = (low + high + 1) // 2
            low, high = (low, middle) if tokens <= middle else (middle, high)
        return tokens

    def _agree(self, low: int, high: int) -> bool:
        try:
            return self._decide(low) == self._decide(high)
        except ValueError:  # nothing serves one of them
            return False
