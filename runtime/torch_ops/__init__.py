"""Host functions as torch ops: their signatures and their checks."""
